"""Whether lanes run along rows or across them, and how threads share the work."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.spans import QUICK_STEPS
from ukernel.core.dtypes import name_of
from ukernel.core.sizes import least, most
from ukernel.core.strided import Axis, Strided, merged_axes
from ukernel.planning import batches
from ukernel.vector.planner import Planner
from ukernel.vector.rowwise import across, along
from ukernel.vector.rowwise.order import (
    BLOCK,
    GROUP,
    LANES,
    MIN_LINE,
    block_at,
    blocks_in,
)
from ukernel.vector.rowwise.parts import TURN, along_in_parts
from ukernel.vector.rowwise.passes import Passes

_LARGE = 4 << 20  # bytes, from which the data is unlikely to be in a near cache
_TO_TURN, _TO_END_A_PASS = 3, 24  # cycles
_STREAMS = 24  # places in memory that can be read at once without evicting each other
_QUICKLY_COMPILED = 256  # instructions for a whole short row, which take about 50 ms
_MOST_WRITTEN_OUT = 4000  # instructions, likewise
_MANY_ROWS = 8192
_STRIP = 2048  # rows, at most; a strip's running values should stay in the cache


def _cycles_to_load(stride: Any, itemsize: int) -> int:
    """For 16 lanes. It is rough, but it only has to tell one direction from the other."""
    if stride == 0 or stride == itemsize:
        return 1
    if any(stride == step * itemsize for step in QUICK_STEPS):
        return 4
    return LANES if abs(stride) < CACHE_LINE else 3 * LANES


class Work:
    """The operands as (rows, length) or (rows,), at each place along the `outer` axes."""

    def __init__(
        self, passes: Passes, data: Strided, planner: Planner, arrays: Sequence[Strided]
    ) -> None:
        self.passes, self.data, self.planner = passes, data, planner
        self.lead = lead_among(arrays)
        lead = arrays[self.lead]
        self.length = math.prod(lead.shape[lead.ndim - lead.core :])
        #: The terms that are cut into blocks by themselves.
        self.line = line_of(passes, arrays) or most(self.length, 1)
        self.blocks = self.length // self.line * blocks_in(self.line)
        axes = [Axis(length, steps[:-1]) for length, steps in merged_axes([*arrays, lead])]
        inner = axes.pop(self._inner(axes))
        self.rows, self.outer = inner.length, axes
        self.places = math.prod(axis.length for axis in axes)
        self.operands = [
            replace(
                x,
                shape=(inner.length, *x.shape[x.ndim - x.core :]),
                strides=(stride, *x.strides[x.ndim - x.core :]),
            )
            for x, stride in zip(arrays, inner.strides, strict=True)
        ]
        picoseconds = 5 * lead.itemsize * passes.usual_count + passes.instructions
        time = self.places * self.rows * (self.length + LANES) * picoseconds // 1000
        is_large = self.places * self.rows * self.length * lead.itemsize >= _LARGE
        self.is_large = planner.variant("prefetches", is_large, True)
        self.is_shared = planner.is_worth_sharing(time)

    def plan(self) -> None:
        """Lanes run along a row or across the rows, whichever takes fewer cycles."""
        planner, lead = self.planner, self.operands[self.lead]
        is_contiguous = lead.strides[1] == lead.itemsize
        longest = min(
            LANES if is_contiguous else _STREAMS,
            _MOST_WRITTEN_OUT // (self.passes.instructions + 1),
        )
        is_short = 0 < self.length <= max(longest, max(QUICK_STEPS))
        is_short = planner.variant("short rows", is_short, False) and self.rows >= LANES
        is_across = self.rows > 1 and self.length > 1
        lies_across = is_across and abs(lead.strides[0]) < abs(lead.strides[1])
        is_across = is_across and not self._lies_along()
        is_across = is_across and self._cycles(True) < self._cycles(False)
        is_across = planner.variant("across", is_across, lies_across)
        if is_short and (not is_contiguous or self.repays_code_for_its_length()):
            self.short_rows()
        elif is_across:
            self.across()
        elif (
            self.is_shared and self.rows * self.places < 2 * planner.threads and self.length > TURN
        ):
            along_in_parts(self)
        else:
            self.along()

    def _lies_along(self) -> bool:
        """Whether the rows are in C order. Those get the same code at any size."""
        rows = [x for x in self.operands if x.core]
        return all(x.strides[1] in (0, x.itemsize) and x.strides[0] for x in rows)

    def _cycles(self, across: bool) -> Any:
        rows = [x for x in self.operands if x.core]
        loads = sum(
            _TO_TURN
            if not across and self._is_turned(x)
            else _cycles_to_load(x.strides[not across], x.itemsize)
            for x in rows
        )
        lines, length = (self.length, self.rows) if across else (self.rows, self.length)
        vectors = (length + (LANES - 1)) // LANES
        ends = self.passes.usual_count * _TO_END_A_PASS * (vectors if across else lines)
        return (
            lines * vectors * (loads * self.passes.usual_count + self.passes.instructions // 2)
            + ends
        )

    def _is_turned(self, x: Strided) -> bool:
        """Whether rows that lie side by side are first transposed, to be gone along."""
        if not (x.core and self.rows > max(QUICK_STEPS)):
            return False
        is_mixed = any(
            y.core and y.strides[0] and y.strides[1] == y.itemsize for y in self.operands
        )
        return bool(is_mixed and x.strides[0] == x.itemsize and x.strides[1] not in (0, x.itemsize))

    def steps(self, operands: Sequence[Strided]) -> tuple[int | None, ...]:
        """The last strides that are worth code of their own."""
        steps = tuple(
            next((k * x.itemsize for k in QUICK_STEPS if x.strides[-1] == k * x.itemsize), None)
            for x in operands
        )
        return self.planner.variant("steps", steps, (None,) * len(steps))

    def _inner(self, axes: Sequence[Axis]) -> int:
        """The batch axis for the routines to loop over: the closest in memory, unless tiny."""
        if len(axes) == 1 or axes[-1].length >= LANES or axes[-1].length * self.length >= BLOCK:
            return -1
        return max(range(len(axes)), key=lambda k: axes[k].length)

    def repays_code_for_its_length(self) -> bool:
        """Attention meets every length, and rows that fill half a vector gain little."""
        longest = max(_QUICKLY_COMPILED // max(self.passes.instructions, 1), LANES // 2)
        return bool(self.length <= longest or self.rows * self.places >= _MANY_ROWS)

    def turns(self, rows: Any, shared: bool) -> Iterator[list[Strided]]:
        """The operands, up to this many rows at a time."""
        per_place = (self.rows + rows - 1) // rows
        for turn in self.planner.repeat(self.places * per_place, shared):
            place, first = (
                (turn // per_place, turn % per_place * rows) if self.outer else (0, turn * rows)
            )
            operands = [x.sliced(0, first, least(rows, self.rows - first)) for x in self.operands]
            for length, strides in reversed(self.outer):
                place, index = divmod(place, length)
                operands = [
                    replace(x, address=x.address + index * stride)
                    for x, stride in zip(operands, strides, strict=True)
                ]
            yield operands

    def _whole_rows(self) -> Iterator[list[Strided]]:
        if not self.is_shared:
            starts = [x.address for x in self.operands]
            for here in batches.along(self.planner._launch, starts, self.outer):
                yield [replace(x, address=at) for x, at in zip(self.operands, here, strict=True)]
            return
        rows = TURN // (self.length + 1) + 1
        yield from self.turns(rows if self.length > LANES else _padded(rows), shared=True)

    def short_rows(self) -> None:
        length, lanes = int(self.length), self.planner.target.lanes("float32")

        def arranged(x: Strided) -> Strided:
            if x.core and x.strides == (length * x.itemsize, x.itemsize):
                return replace(x, shape=(x.shape[0] * length,), strides=x.strides[1:])
            return _rows_last(x)

        for operands in self._whole_rows():
            turned = tuple(map(arranged, operands))
            across.short_rows(
                self.planner,
                operands=turned,
                steps=self.steps(turned),
                data=self.data,
                rows=operands[0].shape[0],
                passes=self.passes,
                length=length,
                prefetches=self.is_large,
                lanes=lanes,
            )

    def along(self) -> None:
        planner, count = self.planner, len(self.passes.body.inputs)
        longest = BLOCK if planner.variant("within a block", self.blocks <= 1, False) else None
        if planner.variant("within a group", self.length < GROUP * LANES, True, False):
            longest = GROUP * LANES - 1
        turned = [k for k, x in enumerate(self.operands) if self._is_turned(x)]
        height = least(most(TURN // (self.length + 1) // LANES, 1) * LANES, self.rows)
        for given in self.turns(height, self.is_shared) if turned else self._whole_rows():
            operands = list(given)
            for k in turned:
                room = planner.workspace(name_of(given[k].dtype), height, self.length + LANES)
                operands[k] = replace(room, shape=given[k].shape, core=1)
                if k < count:
                    planner.turn_over(given[k], operands[k])
            along.whole_rows(
                planner,
                operands=tuple(operands),
                steps=self.steps(operands),
                data=self.data,
                length=self.length,
                line=self.line,
                passes=self.passes,
                max_length=longest,
                prefetches=self.is_large and not turned,
            )
            for k in (k for k in turned if k >= count):
                planner.turn_over(_rows_last(operands[k]), _rows_last(given[k]))

    def across(self) -> None:
        """Strips of rows. Threads share the strips, or if those are few, each pass over each."""
        planner, passes = self.planner, self.passes
        register = planner.target.lanes("float32")
        lanes = 4 * register if self.rows >= 4 * register else register
        lanes = planner.variant("lanes", lanes, 4 * register)
        width = _STRIP
        if passes.usual_count > 1:
            width = least(width, most(along.CACHED_ELEMENTS // (self.length + 1), 256))
        by_blocks = self.is_shared and self.places * self.rows < 128 * planner.threads
        by_blocks = by_blocks and self.length > BLOCK
        if self.is_shared and not by_blocks:
            width = least(width, self.places * self.rows // planner.threads + 1)
        strips = (self.rows + width - 1) // width
        width = _padded((self.rows + strips - 1) // strips)
        for strip in self.turns(width, shared=self.is_shared and not by_blocks):
            found: list[Any] = [None] * len(passes.reductions)
            common = {
                "operands": (operands := tuple(map(_rows_last, strip))),
                "steps": self.steps(operands),
                "data": self.data,
                "length": self.length,
                "passes": passes,
                "lanes": lanes,
            }
            for number in range(len(passes.reducing)):
                self._reduce_strip(number, found, width, by_blocks, common)
            if passes.writes_rows:
                for first, count in planner.blocks(self.length, BLOCK, by_blocks):
                    part = {"start": first, "stop": first + count, "writes_rows": True}
                    across.write_strip(planner, found=tuple(found), **part, **common)
            if not all(output.is_row for output in passes.body.outputs):
                part = {"start": 0, "stop": 0, "writes_rows": False}
                across.write_strip(planner, found=tuple(found), **part, **common)

    def _reduce_strip(
        self, number: int, found: list[Any], width: Any, shared: bool, common: dict[str, Any]
    ) -> None:
        variant = self.planner.variant
        is_whole = variant("one block", self.blocks <= 1, False)
        has_groups = variant("groups", self.length >= GROUP * LANES, True)
        is_packed = variant(f"packed {number}", self._is_packed(number, width), False)
        results = (
            self._each(number, "result", 1, width) if is_whole else self.partials(number, width)
        )
        for block in self.planner.repeat(1 if is_whole else self.blocks, shared):
            first, count = (0, self.length) if is_whole else block_at(block, self.line, least)
            across.reduce_block(
                self.planner,
                first=first,
                stop=first + count,
                found=tuple(found),
                running=self._each(number, "working", LANES + across.QUARTER, width + LANES),
                results=tuple(x.at(0, block) for x in results),
                number=number,
                has_groups=has_groups,
                is_packed=has_groups and is_packed,
                is_whole=is_whole,
                **common,
            )
        if not is_whole:
            self.combine(number, results, found, width, LANES)
            return
        for k, result in zip(self.passes[number].finds, results, strict=True):
            found[k] = result.at(0, 0)

    def _is_packed(self, number: int, width: Any) -> bool:
        """Whether a pass can take a strip as one run of memory, as in a sum down (N, 3)."""
        reading = self.passes[number]
        if (
            not reading.reads_only_elements
            or self.rows > width
            or (self.passes.kept or (None,))[0] == number
        ):
            return False
        inputs = [self.operands[k] for k in reading.reads]
        return all(x.strides == (x.itemsize, self.rows * x.itemsize) for x in inputs)

    def partials(self, number: int, width: Any) -> tuple[Any, ...]:
        return self._each(number, "working", self.blocks, width)

    def _each(self, number: int, dtype: str, *shape: Any) -> tuple[Any, ...]:
        """Workspace for each reduction that a pass finds, in the dtype with this role."""
        reductions = [self.passes.reductions[k] for k in self.passes[number].finds]
        return tuple(self.planner.workspace(getattr(each, dtype), *shape) for each in reductions)

    def combine(
        self, number: int, partials: Sequence[Strided], found: list[Any], width: Any, lanes: int
    ) -> None:
        for k, blocks in zip(self.passes[number].finds, partials, strict=True):
            reduction = self.passes.reductions[k]
            found[k] = self.planner.workspace(reduction.result, width)
            across.combine_blocks(
                self.planner, blocks, found[k], self.length, reduction=reduction, lanes=lanes
            )


def lead_among(arrays: Sequence[Strided]) -> int:
    """The operand whose layout is followed: the first row that is not broadcast, if any is."""
    rows = [k for k, x in enumerate(arrays) if x.core]

    def is_whole(x: Strided) -> bool:
        return all(
            stride != 0 or size == 1 for size, stride in zip(x.shape, x.strides, strict=True)
        )

    return rows[0] if len(rows) == 1 else next((k for k in rows if is_whole(arrays[k])), rows[0])


def line_of(passes: Passes, arrays: Sequence[Strided]) -> Any:
    """The length of a line, where rows have several axes and sums end a block with each; or 0."""
    lines = (x.line for x in arrays if passes.depends_on_order and x.core and x.line >= MIN_LINE)
    return next(lines, 0)


def _rows_last(x: Strided) -> Strided:
    return x.with_axes([*range(1, x.ndim), 0])


def _padded(rows: Any) -> Any:
    """Rounded up to whole spans of the widest kind."""
    return (rows + 63) // 64 * 64
