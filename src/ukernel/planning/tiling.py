"""How elementwise work and copies are cut into tiles, when the operands' layouts are awkward.

A tile's columns are the output's last axes, as many as make a long row. Its rows run along the next
axis; or, if an input is transposed, along the axis on which that input's elements are closest, so
that whole cache lines are both read and written.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ukernel.codegen.targets import Target
from ukernel.core.dtypes import DType
from ukernel.core.sizes import (
    Bool,
    Int,
    changes_in_a_run,
    is_open,
    least,
    maybe,
    most,
    select,
    surely,
)
from ukernel.core.strided import Axis, Strided, is_farther, merged_axes
from ukernel.planning.launch import Launch
from ukernel.planning.packer import Packer
from ukernel.planning.partition import ceil_div, hoist, length_of, partition, round_up

#: The elements of a tile. A few operands' tiles fit in the first cache together.
TILE = 2048
#: The columns take in further axes until they have about this many elements.
LONG_ROW = 256
#: Rows that are shorter than this are worth joining, if an operand has to be packed anyway.
SHORT_ROW = 64
_COLUMN_BYTES = 256  # what a transposing tile reads of each column: a few cache lines
_MIN_TILE_BYTES = 8192  # of a transposing tile, so that narrow elements too repay its overhead
_SQUARE = 16  # a multiple of the side of the squares that every target transposes
_REUSES = 4  # a packed row that serves so many of the output's is cheap, however it is gathered
_MAX_OPEN_COLUMN_AXES = 4  # each costs a branch on the tape


@dataclass(frozen=True)
class Tiling:
    """Tiles of up to `height` places along `rows`, and all of the `columns`.

    With `places`, a tile has only that many along the first of the columns, which is then among
    the `outer` axes too. If the tiling `is_flat`, a packed tile is taken as one long row.
    """

    outer: Sequence[Axis]
    rows: Axis
    columns: Sequence[Axis]
    height: Int
    is_flat: bool
    #: The elements that a packed tile can have, whatever the sizes.
    capacity: int = TILE
    places: Int | None = None

    @property
    def is_cut(self) -> bool:
        """Whether a tile has only part of the columns."""
        return self.places is not None

    def packer(
        self, launch: Launch, target: Target, operand: int, dtype: DType, pitch: Int, unpacks: bool
    ) -> Packer:
        """The packer of one operand's tiles, whose packed rows are `pitch` bytes apart."""
        shape = [self.height, *(axis.length for axis in self.columns)]
        if self.places is not None:
            shape[1] = self.places
        strides = [axis.strides[operand] for axis in (self.rows, *self.columns)]
        tile = Strided(0, tuple(shape), tuple(strides), dtype)
        return Packer(
            launch, target, tile, pitch, is_cut=self.is_cut, unpacks=unpacks, max_width=TILE
        )

    def buffer(self, launch: Launch, itemsize: int) -> Int:
        """The address of memory for one packed tile. In a shared loop, each thread has its own."""
        size = self.height * self.pitch(itemsize)
        address = launch.memory(self.capacity * itemsize if changes_in_a_run(size) else size)
        hoist(launch, address)
        return address

    def pitch(self, itemsize: int) -> Int:
        """The bytes between a buffer's rows. Padding keeps a column's lines in different sets."""
        width = length_of(self.columns)
        if self.places is not None:
            width = self.places * length_of(self.columns[1:]) + _SQUARE
        return width * itemsize

    def strips(
        self, launch: Launch, addresses: Sequence[Int], shared: Bool
    ) -> Iterator[tuple[list[Int], Int, Int]]:
        """Loop over the strips of tiles that lie below each other: (addresses, rows, width)."""
        block = [self.places if self._is_cut(axis) else 1 for axis in self.outer]
        axes = [*self.outer, self.rows]
        for here, lengths in partition(launch, addresses, axes, [*block, None], shared):
            width = length_of(self.columns)
            for axis, length in zip(self.outer, lengths, strict=False):
                if self._is_cut(axis):
                    width = length * length_of(self.columns[1:])
            yield here, lengths[-1], width

    def tiles(
        self, launch: Launch, addresses: Sequence[Int], rows: Int
    ) -> Iterator[tuple[list[Int], Int]]:
        """Loop over the tiles of a strip that has so many rows: (addresses, height)."""
        strip = self.rows._replace(length=rows)
        for here, (height,) in partition(launch, addresses, [strip], [self.height]):
            yield here, height

    def _is_cut(self, axis: Axis) -> bool:
        return self.is_cut and axis is self.columns[0]


def tilings(
    launch: Launch, operands: Sequence[Strided], axes: Sequence[Axis], inputs: int, joins: Bool
) -> Iterator[Tiling]:
    """Give the tiling that suits the layout, in a branch of its own if open sizes decide that.

    The first `inputs` operands are read. `joins` says whether the last axis is too short to be
    taken by itself.
    """
    if len(axes) == 1:
        yield _in_order(axes, column_axes=0, is_flat=True)
        return
    leads = [(k, _is_transposed(axes, k, operands[k].itemsize)) for k in range(inputs)]
    lead, is_transposed = next(((k, holds) for k, holds in leads if maybe(holds)), (0, False))
    options = [
        ("transposed", is_transposed),
        ("short rows", joins),
        ("long rows", axes[-1].length >= TILE),
        ("whole rows", True),
    ]
    for kind in launch.first_of(options):
        if kind == "transposed":
            yield _transposing(operands, axes, inputs, lead)
        elif kind == "short rows":
            yield from _joining(launch, axes, column_axes=1)
        elif kind == "long rows":
            yield _in_order(axes, column_axes=0, is_flat=True)
        else:
            yield _in_order(axes, column_axes=1, is_flat=False)


def specialised_if_strided(
    launch: Launch, operands: Sequence[Strided]
) -> AbstractContextManager[None]:
    """A context in which to plan for the run's actual sizes, if an operand's rows are strided.

    The packer is many times quicker on such a layout if it knows which axes are short. Operands
    whose rows are contiguous or broadcast keep one trace for every size.
    """
    if not any(map(is_open, operands[-1].shape)):
        return nullcontext()
    strides = merged_axes(operands)[-1].strides
    pairs = zip(strides, operands, strict=True)
    if all(surely(stride == x.itemsize) or surely(stride == 0) for stride, x in pairs):
        return nullcontext()
    return launch.on_actual_sizes()


def closest_axis(lengths: Sequence[Int], strides: Sequence[Int]) -> int:
    """The axis along which an array moves least, if it moves; or else the last."""
    moving = [
        k for k in range(len(lengths)) if not (surely(lengths[k] == 1) or surely(strides[k] == 0))
    ]
    closest = moving[-1] if moving else len(lengths) - 1
    for k in reversed(moving[:-1]):
        if is_farther(strides[closest], strides[k]):
            closest = k
    return closest


def outermost_first(strides: Sequence[Int]) -> list[int]:
    """The numbers of the axes that have these strides, in the order in which they lie in memory."""

    def compare(a: int, b: int) -> int:
        return -1 if is_farther(strides[a], strides[b]) else 0

    return sorted(range(len(strides)), key=functools.cmp_to_key(compare))


def is_packed(axes: Sequence[Axis], operand: int, itemsize: int) -> Bool:
    """Whether an operand is contiguous along these axes."""
    holds: Bool = True
    pitch: Int = itemsize
    for axis in reversed(axes):
        if not surely(axis.strides[operand] == pitch):
            holds = holds & ((axis.strides[operand] == pitch) | (axis.length == 1))
        pitch *= axis.length
    return holds


def _closest(axes: Sequence[Axis], operand: int) -> int:
    return closest_axis([axis.length for axis in axes], [axis.strides[operand] for axis in axes])


def _is_transposed(axes: Sequence[Axis], operand: int, itemsize: int) -> Bool:
    """Whether tiles in the output's order would use only part of each cache line that they read."""
    stride = axes[-1].strides[operand]
    if maybe(stride == 0) or surely(stride == itemsize):
        return False
    above = axes[-2]
    if surely(above.strides[operand] == 0) and maybe(above.length >= _REUSES):
        return False
    closest = _closest(axes, operand)
    width = length_of(axes[closest + 1 :])
    return (width >= _SQUARE) & (axes[closest].length * width >= LONG_ROW)


def _transposing(
    operands: Sequence[Strided], axes: Sequence[Axis], inputs: int, lead: int
) -> Tiling:
    """Tiles whose rows run along the `lead` input's closest axis, in the order of its memory."""
    closest = _closest(axes, lead)

    def outputs_are_packed(first: int) -> bool:
        outputs = range(inputs, len(operands))
        return all(surely(is_packed(axes[first:], k, operands[k].itemsize)) for k in outputs)

    first = len(axes) - 1
    while first > closest + 1 and surely(length_of(axes[first:]) < LONG_ROW):
        if not outputs_are_packed(first - 1):
            break
        first -= 1
    rows, columns = axes[closest], axes[first:]
    outer = [axis for axis in axes[:first] if axis is not rows]
    width = most(length_of(columns), 1)
    usual_height = max(_COLUMN_BYTES // operands[lead].itemsize, 1)
    max_height = max(usual_height, TILE // _SQUARE)  # narrow tiles are taller
    height = _even_share(rows.length, least(most(usual_height, TILE // width), max_height))

    is_flat = first == closest + 1 and surely(width < SHORT_ROW) and outputs_are_packed(closest)
    places = None
    if not is_flat:
        area = max(TILE, _MIN_TILE_BYTES // operands[lead].itemsize)
        widest = least(most(area // height, LONG_ROW // 2), TILE)
        places = _even_share(columns[0].length, most(widest // most(length_of(columns[1:]), 1), 1))
        outer.append(columns[0])

    outer = [outer[k] for k in outermost_first([axis.strides[lead] for axis in outer])]
    capacity = max_height * (LONG_ROW + _SQUARE)
    return Tiling(outer, rows, columns, height, is_flat, capacity, places)


def _joining(launch: Launch, axes: Sequence[Axis], column_axes: int) -> Iterator[Tiling]:
    """Flat tiles, whose columns take in one axis after another as long as they stay short."""
    can_grow: Bool = False
    if column_axes + 1 < len(axes):
        can_grow = length_of(axes[-column_axes - 1 :]) < LONG_ROW
    if column_axes >= _MAX_OPEN_COLUMN_AXES:
        can_grow = surely(can_grow)
    for grows in launch.cases(can_grow):
        if grows:
            yield from _joining(launch, axes, column_axes + 1)
        else:
            yield _in_order(axes, column_axes, is_flat=True)


def _in_order(axes: Sequence[Axis], column_axes: int, is_flat: bool) -> Tiling:
    """Tiles that follow the output's memory. The last `column_axes` must fit in a tile."""
    first = len(axes) - column_axes
    rows, columns = axes[first - 1], axes[first:]
    height = TILE // most(length_of(columns), 1)
    if is_flat:  # such a tile is then a whole number of vectors, or nearly
        multiple = select(height >= 64, 64, 8)
        height = height // multiple * multiple
    return Tiling(axes[: first - 1], rows, columns, most(least(height, rows.length), 1), is_flat)


def _even_share(total: Int, longest: Int) -> Int:
    """The length of each of as few equal parts as can be, rounded up to whole squares."""
    each = ceil_div(total, most(ceil_div(total, longest), 1))
    return most(least(least(round_up(each, _SQUARE), longest), total), 1)
