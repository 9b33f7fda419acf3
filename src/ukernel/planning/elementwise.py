"""The plan that gives an elementwise loop long contiguous runs, whatever the layout.

Where rows are long and contiguous, the loop runs on the arrays themselves. Otherwise the work is
cut into tiles, and each operand that the loop cannot take as it lies passes through a buffer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ukernel.codegen.targets import Target
from ukernel.core.errors import ValidationError
from ukernel.core.sizes import Bool, Int, least, maybe, negated, select, surely
from ukernel.core.strided import Axis, Strided, merged_axes
from ukernel.core.tensor_info import broadcasts_to
from ukernel.planning.launch import Launch
from ukernel.planning.packer import Packer
from ukernel.planning.partition import (
    MAX_OPEN_AXES,
    coalesced,
    length_of,
    moved_by,
    partition,
    swapped_if,
)
from ukernel.planning.tiling import (
    LONG_ROW,
    SHORT_ROW,
    TILE,
    Tiling,
    is_packed,
    specialised_if_strided,
    tilings,
)
from ukernel.runtime.prepared import NativeLoop

_FEW_ROWS = 4  # setting up a buffer takes longer than running so many short rows as they are
_TILES_THAT_REPAY_A_BUFFER = 4  # one that is filled once, with a row that is repeated
_PACKING_COST = 3  # the time with packing, over the loop's own


def plan_elementwise(
    loop: NativeLoop,
    target: Target,
    outputs: int,
    takes_scalars: bool,
    launch: Launch,
    *arrays: Strided,
) -> None:
    """Run a loop over arrays of one shape. If it `takes_scalars`, an input's step may be 0."""
    shape = arrays[-1].shape
    for array in loop.constants:
        if not broadcasts_to(array.shape, shape):
            raise ValidationError(
                f"wanted a constant that broadcasts to the output's {shape}; given {array.shape}"
            )
    constants = [launch.keep(array).broadcast_to(shape) for array in loop.constants]
    operands = [*arrays[:-outputs], *constants, *arrays[-outputs:]]
    with specialised_if_strided(launch, operands):
        _ElementwisePlan(loop, target, launch, operands, outputs, takes_scalars).trace()


def bytes_touched(arrays: Sequence[Strided], axes: Sequence[Axis]) -> Int:
    """The memory that a run reads and writes."""
    return sum(
        array.itemsize * math.prod(axis.length for axis in axes if maybe(axis.strides[k] != 0))
        for k, array in enumerate(arrays)
    )


@dataclass(frozen=True)
class _Buffered:
    """An operand that reaches the loop through a buffer, unless at run time it is `in_place`.

    An input that `is_periodic` is the same in every row, so it is packed once for a whole strip.
    """

    packer: Packer
    pitch: Int
    in_place: Bool
    is_periodic: bool

    def copy(self, launch: Launch, source: Int, destination: Int, rows: Int, width: Int) -> None:
        for in_place in launch.cases(self.in_place):
            if not in_place:
                self.packer.copy(source, destination, rows, width)


class _ElementwisePlan:
    """The trace of one run. The operands are the inputs, the loop's constants and the outputs."""

    def __init__(
        self,
        loop: NativeLoop,
        target: Target,
        launch: Launch,
        operands: Sequence[Strided],
        outputs: int,
        takes_scalars: bool,
    ) -> None:
        self._loop, self._target, self._launch = loop, target, launch
        self._operands, self._takes_scalars = operands, takes_scalars
        self._addresses = [x.address for x in operands]
        self._inputs = len(operands) - outputs
        self._data = loop.data if launch.numbers is None else launch.numbers
        self._merged = merged_axes(operands)
        self._touched = bytes_touched(operands, self._merged)

    def trace(self) -> None:
        """Use tiles if rows are to be joined, or if the loop cannot walk an operand's rows."""
        axes = coalesced(self._merged)
        awkward = [k for k, stride in enumerate(axes[-1].strides) if not self._takes(k, stride)]
        joins = self._joins_rows(axes, awkward)
        for is_tiled in self._launch.cases(bool(awkward) or joins):
            if not is_tiled:
                self._directly(axes)
            elif maybe(length_of(self._merged) != 0):
                for tiling in tilings(self._launch, self._operands, axes, self._inputs, joins):
                    self._in_tiles(tiling)

    def _takes(self, operand: int, stride: Int) -> bool:
        """Whether the loop can walk an operand at this stride."""
        itemsize = self._operands[operand].itemsize
        if surely(stride == itemsize):
            return True
        return self._takes_scalars and surely((stride == 0) | (stride == itemsize))

    def _joins_rows(self, axes: Sequence[Axis], awkward: Sequence[int]) -> Bool:
        """Whether to run the loop on several rows as if they were one.

        Short rows are joined. So are middling ones, if only a repeated input must be packed for it.
        """
        *outer, row = axes
        if not outer or surely(row.length > LONG_ROW):
            return False
        width = min(self._loop.width, LONG_ROW)
        if any(maybe(outer[-1].strides[k] != 0) for k in awkward):  # each row is packed anyway
            is_small_tile = len(outer) > 1 and length_of(axes[-2:]) < LONG_ROW
            return (row.length < max(width, SHORT_ROW)) | is_small_tile
        joins = (row.length < width) & (length_of(outer) > _FEW_ROWS)
        if surely(joins):
            return True
        is_cheap = length_of(axes[-2:]) >= _TILES_THAT_REPAY_A_BUFFER * TILE
        is_cheap &= row.length <= LONG_ROW
        for pitch, stride in zip(outer[-1].strides, row.strides, strict=True):
            if not surely(pitch == 0):
                is_cheap &= pitch == stride * row.length
        return joins | is_cheap

    def _is_worth_sharing(self, cost: int) -> Bool:
        element_bytes = sum(x.itemsize for x in self._operands)
        nanoseconds = self._loop.nanoseconds(length_of(self._merged) * element_bytes * cost)
        return self._launch.is_worth_sharing(nanoseconds)

    def _directly(self, axes: Sequence[Axis]) -> None:
        """Run the loop on the arrays themselves, on the last two axes at a time."""
        *outer, row = axes
        if len(outer) > 1 and maybe(outer[-1].length == 1):
            outer = _with_a_long_axis_last(outer)
            outer[-1], row = coalesced([outer[-1], row])
        block = [None, None] if outer else [None]
        launch, axes = self._launch, [*outer, row]
        # The branch spares a short run the arithmetic of chunks.
        for shared in launch.cases(self._is_worth_sharing(cost=1)):
            for here, lengths in partition(launch, self._addresses, axes, block, shared):
                rows = outer[-1]._replace(length=lengths[0]) if outer else None
                self._call(here, row._replace(length=lengths[-1]), rows, self._touched)

    def _in_tiles(self, tiling: Tiling) -> None:
        """For each tile, pack the inputs that need it, run the loop, and unpack such outputs."""
        launch = self._launch
        steps, buffered = self._buffering(tiling)
        periodic = [k for k in buffered if buffered[k].is_periodic]
        moving = [k for k in buffered if k not in periodic]
        pitches = list(tiling.rows.strides)
        needs_packing: Bool = False
        for k in moving:
            pitches[k] = select(buffered[k].in_place, pitches[k], buffered[k].pitch)
            needs_packing |= negated(buffered[k].in_place)

        def as_given(addresses: Sequence[Int], buffers: dict[int, Int]) -> list[Int]:
            return [
                select(buffered[k].in_place, address, buffers[k]) if k in buffered else address
                for k, address in enumerate(addresses)
            ]

        shared = self._is_worth_sharing(_PACKING_COST if moving else 1)
        for starts, rows, width in tiling.strips(launch, self._addresses, shared):
            buffers = {k: tiling.buffer(launch, self._operands[k].itemsize) for k in buffered}
            repeats = least(tiling.height, rows) if tiling.is_flat else 1
            for k in periodic:
                buffered[k].copy(launch, starts[k], buffers[k], repeats, width)

            if tiling.is_flat and not surely(needs_packing):
                count = select(needs_packing, 0, rows // tiling.height)
                self._call_on_tiles(tiling, as_given(starts, buffers), count, width, steps)
                starts = moved_by(starts, tiling.rows, count * tiling.height)
                rows -= count * tiling.height

            for here, height in tiling.tiles(launch, starts, rows):
                for k in moving:
                    if k < self._inputs:
                        buffered[k].copy(launch, here[k], buffers[k], height, width)
                given = as_given(here, buffers)
                if tiling.is_flat:
                    self._call(given, Axis(height * width, steps), None, touched=0)
                else:
                    self._call(given, Axis(width, steps), Axis(height, tuple(pitches)), touched=0)
                for k in moving:
                    if k >= self._inputs:
                        buffered[k].copy(launch, buffers[k], here[k], height, width)

    def _call_on_tiles(
        self, tiling: Tiling, addresses: list[Int], count: Int, width: Int, steps: tuple[Int, ...]
    ) -> None:
        """If nothing is packed from tile to tile, `count` flat tiles are the rows of one call."""
        tile = Axis(tiling.height * width, steps)
        tiles = Axis(count, tuple(tiling.height * stride for stride in tiling.rows.strides))
        for has_tiles in self._launch.cases(count > 0):
            if has_tiles:
                self._call(addresses, tile, tiles, self._touched)

    def _buffering(self, tiling: Tiling) -> tuple[tuple[Int, ...], dict[int, _Buffered]]:
        """Each operand's step in the loop; and the operands that may need a buffer, by index."""
        row = [tiling.rows, *tiling.columns] if tiling.is_flat else tiling.columns
        steps, buffered = [], {}
        for k, operand in enumerate(self._operands):
            is_input = k < self._inputs
            if is_input and self._takes_scalars and all(surely(x.strides[k] == 0) for x in row):
                steps.append(0)
                continue
            steps.append(operand.itemsize)
            in_place = is_packed(row, k, operand.itemsize)
            if surely(in_place):
                continue
            pitch = tiling.pitch(operand.itemsize)
            packer = tiling.packer(
                self._launch, self._target, k, operand.dtype, pitch, unpacks=not is_input
            )
            is_periodic = is_input and surely(tiling.rows.strides[k] == 0)
            buffered[k] = _Buffered(packer, pitch, not is_periodic and in_place, is_periodic)
        return tuple(steps), buffered

    def _call(self, addresses: Sequence[Int], row: Axis, rows: Axis | None, touched: Int) -> None:
        """Run the loop on one row, or on several. `touched` is 0 for work on buffers."""
        if rows is not None and not self._loop.two_dimensional:
            for here, _ in partition(self._launch, addresses, [rows]):
                self._call(here, row, None, touched)
            return
        count, pitches = rows or (1, [0] * len(addresses))
        dims, steps = [row.length, count, touched], [*row.strides, *pitches]
        self._launch.call(self._loop.address, addresses, dims, steps, self._data)


def _with_a_long_axis_last(axes: Sequence[Axis]) -> list[Axis]:
    """Reorder axes at run time, so that the last is longer than 1 if any of the inner ones is."""
    first = max(len(axes) - MAX_OPEN_AXES, 0)
    result = list(axes[: first + 1])
    for inner in axes[first + 1 :]:
        outer = result.pop()
        result += swapped_if(inner.length == 1, outer, inner)
    return result
