"""The packer: it copies tiles between strided memory and a buffer whose rows are contiguous.

A tile has rows, and its columns may span several axes. The tile's strides choose the strategy, and
every strategy is right at every size, so a packer never splits a tape. None of them reads or
writes anything but the tile's own memory.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, cast

import numpy as np

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.codegen.targets import Target
from ukernel.core.dtypes import Array
from ukernel.core.sizes import Int, changes_in_a_run, known, least, maybe, most, surely
from ukernel.core.strided import Axis, Strided, as_one_dimension
from ukernel.planning import copy_kernels as kernels
from ukernel.planning.launch import Launch
from ukernel.planning.partition import ceil_div, hoist, length_of

#: Copies a tile, given the source's address, the destination's, the rows and the width in elements.
_Copy: TypeAlias = Callable[[Int, Int, Int, Int], None]

_WORDS = (1, 2, 4, 8)  # the sizes of the elements that a vector's lanes can hold
_MIN_TO_TRANSPOSE = 4  # rows or columns


class Packer:
    """Packs the tiles of one operand into a buffer, or with `unpacks`, copies them out of one.

    `tile` is the largest that will be copied, as (rows, columns...); its address is not used. The
    buffer's rows are `pitch` bytes apart. A tile may have fewer rows than the largest, and if it
    `is_cut`, fewer places along the first axis of its columns.

    If the tile's own lengths change inside a loop, `max_width` must bound the elements of a row.

    Make a packer outside the loop over its tiles, since it may first list the columns' offsets.
    """

    def __init__(
        self,
        launch: Launch,
        target: Target,
        tile: Strided,
        pitch: Int,
        *,
        is_cut: bool = False,
        unpacks: bool = False,
        max_width: int | None = None,
    ) -> None:
        self._launch, self._target, self._pitch = launch, target, pitch
        self._is_cut, self._unpacks, self._max_width = is_cut, unpacks, max_width
        self._itemsize, self._rows, self._row_stride = tile.itemsize, tile.shape[0], tile.strides[0]
        axes = [Axis(tile.shape[k], (tile.strides[k],)) for k in range(1, tile.ndim)]
        self._columns = as_one_dimension(axes, tile.itemsize)
        self._width, self._column_stride = length_of(self._columns), self._columns[-1].strides[0]
        #: Whether the packed rows lie end to end.
        self._is_dense = not is_cut and surely(pitch == self._width * tile.itemsize)
        strategies = self._as_one_row, self._shuffling, self._deinterleaving, self._transposing
        offers = (strategy() for strategy in strategies)
        self._copy = next((copy for copy in offers if copy is not None), None) or self._by_runs()

    def copy(self, source: Int, destination: Int, rows: Int, width: Int | None = None) -> None:
        """Copy one tile between these addresses. A cut tile has a `width`, counted in elements."""
        if width is None or not self._is_cut:
            width = self._width
        self._copy(source, destination, rows, width)

    def _as_one_row(self) -> _Copy | None:
        """All the tile's elements are evenly spaced, at a step that vectors can load."""
        if not self._is_dense or len(self._columns) > 1:
            return None
        stride = self._row_stride if surely(self._width == 1) else self._column_stride
        is_even = surely(self._row_stride == stride * self._width)
        if not (is_even and (surely(stride == self._itemsize) or self._quick_step(stride))):
            return None
        row = Strided(0, (1, self._rows * self._width), (0, stride), np.dtype(f"V{self._itemsize}"))
        packer = Packer(self._launch, self._target, row, 0, is_cut=True, unpacks=self._unpacks)
        return lambda source, destination, rows, width: packer.copy(
            source, destination, 1, rows * width
        )

    def _shuffling(self) -> _Copy | None:
        """Rows are so short and so close that one register holds several."""
        instruction = self._target.intrinsics.get("shuffle")
        if instruction is None or self._unpacks or not self._is_dense:
            return None
        register, stride, pitch = instruction.width, self._row_stride, self._pitch
        is_close = surely(stride > 0) and surely(stride <= register) and maybe(pitch <= register)
        if not is_close or any(maybe(axis.strides[0] < 0) for axis in self._columns):
            return None
        reach = self._itemsize + sum((n - 1) * step for n, (step,) in self._columns)
        together = least(register // most(pitch, 1), (register - reach) // stride + 1)
        is_one_run = len(self._columns) == 1 and surely(self._column_stride == self._itemsize)
        gains = together >= (2 if is_one_run else 1)
        if not maybe(gains) or (pattern := self._shuffle_pattern(register)) is None:
            return None
        kernel = self._launch.function(kernels.shuffle_bytes, self._target)
        # A whole register is loaded and stored, and neither may pass the end of the tile.
        rows_loaded = ceil_div(register - reach, stride) + 1
        rows_stored = ceil_div(register, most(pitch, 1))
        spare_rows = most(rows_loaded, rows_stored) - together
        steps = [together * stride, together * pitch]
        hoist(self._launch, gains, spare_rows, pattern, *steps)
        copy_the_rest = self._by_runs()

        def copy(source: Int, destination: Int, rows: Int, width: Int) -> None:
            for shuffles in self._launch.cases(gains):
                if not shuffles:
                    copy_the_rest(source, destination, rows, width)
                    continue
                count = most(rows - spare_rows, 0) // together
                self._launch.call(kernel, [source, destination], [count], steps, pattern)
                read, write = source + count * steps[0], destination + count * steps[1]
                copy_the_rest(read, write, rows - count * together, width)

        return copy

    def _deinterleaving(self) -> _Copy | None:
        """A row's elements are evenly spaced, at a step that vectors can load."""
        if len(self._columns) > 1 or surely(self._width <= kernels.FEW_RUNS):
            return None
        if not (step := self._quick_step(self._column_stride)):
            return None
        kernel = self._launch.function(kernels.deinterleave, self._target, self._itemsize, step)
        return lambda source, destination, rows, width: self._launch.call(
            kernel, [source, destination], [rows, width], [self._row_stride, self._pitch]
        )

    def _transposing(self) -> _Copy | None:
        """The columns are contiguous."""
        size, is_listed = self._itemsize, len(self._columns) > 1
        if size not in _WORDS or not surely(self._row_stride == size):
            return None
        if surely(self._column_stride == 0) or (is_listed and self._unpacks):
            return None
        # The kernel's rows are those that it writes.
        written, read = (self._width, self._rows) if self._unpacks else (self._rows, self._width)
        side = kernels.square_side(self._target, size)
        if surely(written < _MIN_TO_TRANSPOSE) or surely(read < _MIN_TO_TRANSPOSE):
            return None
        height = side
        while surely(written < height):
            height //= 2
        may_be_low, may_be_narrow = maybe(written < height), maybe(read < side)
        kind = kernels.Transposition(size, is_listed, height, may_be_low, may_be_narrow)
        kernel = self._launch.function(kernels.transpose_block, self._target, kind)
        offsets = self._listed(self._columns) if is_listed else 0

        def copy(source: Int, destination: Int, rows: Int, width: Int) -> None:
            dims, steps = [rows, width], [self._column_stride, self._pitch]
            if self._unpacks:
                dims, steps = dims[::-1], steps[::-1]
            self._launch.call(kernel, [source, destination], dims, steps, offsets)

        return copy

    def _by_runs(self) -> _Copy:
        """Any tile is made of runs: of contiguous elements, of one that is repeated, or of one."""
        size = self._itemsize
        repeats = size in _WORDS and not self._unpacks and surely(self._column_stride == 0)
        if repeats or surely(self._column_stride == size):
            listed, run = self._columns[:-1], self._columns[-1].length
        else:
            listed, run = self._columns, 1
        # A run that is the whole of a cut row can have any length up to that of the largest.
        longest = run * size
        shortest = size if self._is_cut and not listed else longest
        pieces = tuple(
            piece
            for piece in kernels.PIECES
            if maybe(longest >= piece)
            and (piece == kernels.PIECES[-1] or (size < 2 * piece and maybe(shortest < 2 * piece)))
        )
        is_one_piece = len(pieces) == 1 and surely(longest == pieces[0])
        side: Literal["source", "destination"] = "destination" if self._unpacks else "source"
        runs = kernels.Runs(pieces, is_one_piece, side if listed else None, size * repeats)
        kernel = self._launch.function(kernels.copy_runs, self._target, runs)
        offsets = self._listed(listed) if listed else 0
        hoist(self._launch, longest, self._width // most(run, 1), self._row_stride, self._pitch)
        steps = [self._row_stride, self._pitch]
        if self._unpacks:
            steps.reverse()

        def copy(source: Int, destination: Int, rows: Int, width: Int) -> None:
            dims = [rows, width // most(run, 1), longest] if listed else [rows, 1, width * size]
            self._launch.call(kernel, [source, destination], dims, steps, offsets)

        return copy

    def _quick_step(self, stride: Int) -> int | None:
        """The stride in elements, if `deinterleave` can pack at it."""
        if self._unpacks or self._itemsize not in _WORDS:
            return None
        return next((step for step in QUICK_STEPS if surely(stride == step * self._itemsize)), None)

    def _shuffle_pattern(self, register: int) -> Int | None:
        """The address of a list of where in the tile each of the first packed bytes lies.

        If the columns' first axis has an open length, there is a list for each that a register can
        hold. If anything else about the layout is open, this gives `None`.
        """
        first, *inner = self._columns
        lengths = [known(axis.length) for axis in inner]
        strides = [known(self._row_stride), *(known(axis.strides[0]) for axis in self._columns), 1]
        if None in lengths or None in strides:
            return None

        def pattern(length: int) -> Array:
            shape = (register, length, *lengths, self._itemsize)
            indices = np.unravel_index(np.arange(register), cast("list[int]", shape))
            return np.array(np.dot(cast("list[int]", strides), indices)).astype(np.uint8)

        if (length := known(first.length)) is not None:
            return self._launch.keep(pattern(length)).address
        patterns = np.stack([pattern(length) for length in range(1, register + 1)])
        index = least(most(first.length, 1), register) - 1
        return self._launch.keep(patterns).address + index * register

    def _listed(self, axes: Sequence[Axis]) -> Int:
        """The address of a list, made at each run, of the offset of each place on these axes."""
        places = length_of(axes)
        if self._max_width is not None and changes_in_a_run(places):
            places = self._max_width
        offsets = self._launch.memory(8 * places)
        kernel = self._launch.function(kernels.list_offsets, self._target)
        count: Int = 1
        for length, strides in reversed(axes):
            self._launch.call(kernel, [offsets], [count, length], strides)
            count *= length
        return offsets
