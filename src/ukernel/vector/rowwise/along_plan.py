"""The plans whose vectors run along rows: whole rows at a time, or long ones in parts.

An operand that is split, or whose rows lie side by side, is first packed into a buffer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.core.sizes import Bool, Int, is_open, least, maybe, most, surely
from ukernel.core.strided import Strided
from ukernel.planning.partition import ceil_div
from ukernel.planning.tiling import closest_axis
from ukernel.vector.rowwise import across, along
from ukernel.vector.rowwise.order import BLOCK, GROUP, LANES, Extreme, Search, block_at, blocks_in
from ukernel.vector.rowwise.packing import RowPacker
from ukernel.vector.rowwise.work import (
    MAX_BUFFER_BYTES,
    Work,
    has_contiguous_rows,
    lies_side_by_side,
    quick_steps,
    row_stride,
)

# The elements that are packed at once, or that a thread takes of a long row. They stay in the
# second-level cache, and are enough to repay the tape's steps.
_PART = 16 * BLOCK
# A transposition is efficient if it reads this many elements of each column: a few cache lines.
_GOOD_COLUMN = 64
# The elements of an interleaved part. Each is in a cache line of its own, and all must stay cached.
_INTERLEAVED_PART = 4 * BLOCK


def plan_along(work: Work) -> None:
    """Go along rows whose strides are known, with code for those strides."""
    packed = [k for k, x in enumerate(work.operands) if x.core and needs_packing(work, x)]
    _plan(work, packed, is_specialized=True)


def plan_along_any_stride(work: Work) -> None:
    """Go along rows whose strides are open. All are made contiguous, so that one code serves."""
    packed = [
        k
        for k, x in enumerate(work.operands)
        if x.core > 1 or (x.core and not has_contiguous_rows(x) and maybe(x.strides[-1] != 0))
    ]
    _plan(work, packed, is_specialized=False)


def needs_packing(work: Work, x: Strided) -> bool:
    """Whether an operand is split, or lies side by side where another one's rows are contiguous."""
    if x.core > 1:
        return True
    if has_contiguous_rows(x) or surely(x.strides[-1] == 0) or maybe(row_stride(x) != x.itemsize):
        return False
    return has_mixed_layouts(work) and maybe(work.rows > max(QUICK_STEPS))


def has_mixed_layouts(work: Work) -> bool:
    """Given an operand whose rows lie side by side, whether another has contiguous ones."""
    return any(has_contiguous_rows(x) and maybe(row_stride(x) != 0) for x in work.operands)


def _plan(work: Work, packed: Sequence[int], is_specialized: bool) -> None:
    planner, length = work.planner, work.length
    # Rows that lie side by side are packed together, so that whole cache lines are read.
    transposes = any(lies_side_by_side(work.operands[k]) for k in packed)
    min_height = least(work.rows, LANES) if transposes else 1
    in_parts: Bool = False
    if maybe(work.is_worth_sharing):
        min_tiles = planner.threads if packed else 2 * planner.threads  # parts pack for each pass
        has_few_tiles = work.all_rows <= (min_tiles - 1) * min_height
        in_parts = work.is_worth_sharing & has_few_tiles & (length > _PART)
    if packed:
        itemsize = max(work.operands[k].itemsize for k in packed)
        max_tile = _PART if _reads_rows_once(work) else MAX_BUFFER_BYTES // itemsize
        in_parts = in_parts | ((min_height * length > max_tile) & (length > BLOCK))
    prefetches = is_specialized and not packed and work.prefetches
    for is_in_parts in planner.cases(in_parts):
        if not is_in_parts:
            _whole_rows(work, packed, prefetches, is_specialized)
        elif is_specialized and not packed:
            _Parts(work, packed, min_height, prefetches).plan()
        else:  # a kept value would be lost with the buffer that holds a part of the output
            without_kept = replace(work, passes=work.passes.without_kept)
            _Parts(without_kept, packed, min_height, prefetches).plan()


def _reads_rows_once(work: Work) -> bool:
    """Whether there is just one pass over all of a row, so that cutting it costs nothing."""
    passes = work.passes
    searches = sum(passes.follows(number) is not None for number in range(len(passes.reducing)))
    return passes.usual_count - searches == 1


def _as_given_to_routines(operands: Sequence[Strided]) -> tuple[Strided, ...]:
    """Make each per-row operand a column, so that no code is specialized on its stride."""
    return tuple(x if x.core else x.with_axes([0, None]) for x in operands)


def _whole_rows(work: Work, packed: Sequence[int], prefetches: bool, is_specialized: bool) -> None:
    planner, input_count = work.planner, len(work.passes.body.inputs)
    height, packers = None, {}
    if packed:
        height = most(_PART // (work.length + 1), 1)
        if any(lies_side_by_side(work.operands[k]) for k in packed):
            height = most(height // LANES, 1) * LANES
        height = least(height, work.rows)
        for k in packed:
            unpacks = k >= input_count
            packers[k] = RowPacker(planner, work.operands[k], height, None, unpacks)
    for tile in work.tiles(height, work.is_worth_sharing):
        operands = list(tile)
        for k, packer in packers.items():
            operands[k] = packer.allocate(rows=tile[k].shape[0])
            if k < input_count:
                packer.copy(tile[k], operands[k])
        given = _as_given_to_routines(operands)
        for max_length in planner.first_of(_max_lengths(work)) if is_specialized else [None]:
            along.whole_rows(
                planner,
                operands=given,
                steps=quick_steps(given),
                data=work.data,
                length=work.length,
                line=work.line,
                passes=work.passes,
                max_length=max_length,
                prefetches=prefetches,
            )
        for k, packer in packers.items():
            if k >= input_count:
                packer.copy(tile[k], operands[k])


def _max_lengths(work: Work) -> Iterator[tuple[int | None, Bool]]:
    """List the bounds on a row's length that have code of their own, each with its condition."""
    searches = any(isinstance(each, Search) for each in work.passes.reductions)
    if searches and is_open(work.length):  # a known length this short would have been unrolled
        yield LANES, work.length <= LANES
    yield GROUP * LANES - 1, work.length < GROUP * LANES
    yield (BLOCK if surely(work.blocks <= 1) else None), True


class _Parts:
    """Plans each pass over `height` long rows as parts, which are runs of whole blocks.

    Threads share the parts, and only a part is packed at a time. A pass stores the result of each
    block, and these are combined in order afterwards, so the parts may be taken in any order.
    """

    def __init__(self, work: Work, packed: Sequence[int], height: Int, prefetches: bool) -> None:
        self._work, self._planner, self._passes = work, work.planner, work.passes
        self._height, self._prefetches = height, prefetches
        width = most(_PART // height, BLOCK)
        #: If the parts are interleaved, the elements between two that are neighbours in memory.
        self._period: Int | None = None
        if (transposed := self._transposed_core(packed)) is not None:
            column, period, itemsize = transposed
            max_width = MAX_BUFFER_BYTES // itemsize
            if surely(least(column, LANES) * period > max_width):
                self._period, width = period, _INTERLEAVED_PART + BLOCK
            else:
                width = most(least(least(column, _GOOD_COLUMN) * period, max_width), width)
        self._blocks_in_a_part = width // least(work.line, BLOCK)
        input_count = len(self._passes.body.inputs)
        self._packers = {
            k: RowPacker(work.planner, work.operands[k], height, width, unpacks=k >= input_count)
            for k in packed
        }

    def plan(self) -> None:
        for operands in self._work.tiles(self._height, shared=False):
            found: list[Strided | None] = [None] * len(self._passes.reductions)
            partials: dict[int, Strided] = {}
            for number in range(len(self._passes.reducing)):
                self._reduce(number, operands, found, partials)
            stop = self._work.blocks if self._passes.writes_rows else 1
            for first, last in self._in_order(0, stop):
                self._run(len(self._passes.reducing), operands, found, (), first, last)

    def _transposed_core(self, packed: Sequence[int]) -> tuple[Int, Int, int] | None:
        """Find a split row whose closest axis is not its last.

        Returns the length of that axis, the elements in one place on it, and the item size.
        """
        for x in (self._work.operands[k] for k in packed):
            shape, strides = x.shape[-x.core :], x.strides[-x.core :]
            closest = closest_axis(shape, strides)
            if closest < x.core - 1 and surely(self._height == 1):
                return shape[closest], math.prod(shape[closest + 1 :]), x.itemsize
        return None

    def _reduce(
        self,
        number: int,
        operands: Sequence[Strided],
        found: list[Strided | None],
        partials: dict[int, Strided],
    ) -> None:
        """Run a reducing pass. Its results go to `found`, and those of its blocks to `partials`."""
        work, finds = self._work, self._passes[number].finds
        rows = operands[0].shape[0]
        results = [x.sliced(0, 0, rows) for x in work.workspaces(number, "result", self._height)]
        if (followed := self._passes.follows(number)) is not None:
            self._search(number, operands, found, partials[followed], results[0])
            found[finds[0]] = results[0]
            return
        blocks = work.workspaces(number, "working", work.blocks, self._height)
        blocks = tuple(x.sliced(1, 0, rows) for x in blocks)
        first, stop = 0, work.blocks * self._is_needed(number, operands, found)
        if isinstance(self._passes.sole_reduction(number), Extreme | Search):
            first = least(self._blocks_in_a_part, stop)  # the first part may decide the result
            self._run(number, operands, found, blocks, 0, first)
            _, is_final = self._survey(finds[0], blocks[0].sliced(0, 0, first))
            stop -= is_final * (stop - first)
        parts = self._in_order if self._period is None else self._interleaved
        for start, end in parts(first, stop):
            self._run(number, operands, found, blocks, start, end)
        for k, partial, result in zip(finds, blocks, results, strict=True):
            partials[k], found[k] = partial.sliced(0, 0, stop), result
            self._combine(k, partials[k], result)

    def _search(
        self,
        number: int,
        operands: Sequence[Strided],
        found: Sequence[Strided | None],
        extremes: Strided,
        results: Strided,
    ) -> None:
        """Find the position of each row's extreme, in the one block that is known to have it."""
        (k,), followed = self._passes[number].finds, self._passes.follows(number)
        assert followed is not None
        (position,) = self._work.workspaces(number, "working", 1, 1)
        for row in self._planner.repeat(1 if surely(self._height == 1) else operands[0].shape[0]):
            block, _ = self._survey(followed, extremes.sliced(1, row, 1))
            own = [x.sliced(0, row, 1) for x in operands]
            own_found = [None if x is None else x.sliced(0, row, 1) for x in found]
            stop = block + self._is_needed(number, own, own_found)
            self._run(number, own, own_found, (position.sliced(0, -block, 1),), block, stop)
            self._combine(k, position, results.sliced(0, row, 1))

    def _in_order(self, first: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the parts among these blocks, giving each one's first block and its stop."""
        shared = self._work.is_worth_sharing
        for start, count in self._planner.blocks(stop - first, self._blocks_in_a_part, shared):
            yield first + start, first + start + count

    def _interleaved(self, first: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """Do the same, taking in turn the parts that share cache lines, which lie a period apart.

        That is for a row so large that a buffer cannot hold enough periods to transpose them.
        """
        period, line = self._period, self._work.line
        assert period is not None

        def first_block_from(element: Int) -> Int:
            lines, within = divmod(element, line)
            return least(most(lines * blocks_in(line) + ceil_div(within, BLOCK), first), stop)

        pending = period * least(stop - first, 1)
        shared = self._work.is_worth_sharing
        for offset, count in self._planner.blocks(pending, _INTERLEAVED_PART, shared):
            for index in self._planner.repeat(self._work.length // period):
                start = index * period + offset
                yield first_block_from(start), first_block_from(start + count)

    def _run(
        self,
        number: int,
        operands: Sequence[Strided],
        found: Sequence[Strided | None],
        partials: tuple[Strided, ...],
        first_block: Int,
        stop_block: Int,
    ) -> None:
        """Run a pass over one part, packing the inputs that it reads and the outputs it writes."""
        work, passes = self._work, self._passes
        is_last = number == len(passes.reducing)
        read = passes[number].reads if passes.writes_rows or not is_last else frozenset()
        written = [k for k in self._packers if k >= len(passes.body.inputs) and is_last]
        first, _ = block_at(first_block, work.line, least)
        stop, _ = block_at(stop_block, work.line, least)
        flat = self._flattened(operands)
        for k, packer in self._packers.items():
            if k in read or k in written:
                flat[k] = packer.allocate(operands[k].shape[0], first)
            if k in read:
                packer.copy(operands[k], flat[k], first, stop)
        given = _as_given_to_routines(flat)
        along.part_of_rows(
            self._planner,
            operands=given,
            steps=quick_steps(given),
            data=work.data,
            length=work.length,
            line=work.line,
            start=first_block,
            stop=stop_block,
            found=tuple(found),
            partials=partials,
            passes=passes,
            number=number,
            prefetches=self._prefetches,
        )
        for k in written:
            self._packers[k].copy(operands[k], flat[k], first, stop)

    def _flattened(self, operands: Sequence[Strided]) -> list[Strided]:
        """Give the operands that are to be packed the shape of their buffers, but no memory."""
        shape = (operands[0].shape[0], self._work.length)
        return [
            replace(Strided.packed(0, shape, x.dtype), core=1) if k in self._packers else x
            for k, x in enumerate(operands)
        ]

    def _is_needed(
        self, number: int, operands: Sequence[Strided], found: Sequence[Strided | None]
    ) -> Int:
        """Return 0 if no row needs a rare pass, so that nothing is packed for it; or else 1."""
        if not (self._passes[number].is_rare and self._packers):
            return 1
        answer = self._planner.workspace("int64", 1)
        given = _as_given_to_routines(self._flattened(operands))
        work = self._work
        along.any_row_needs(
            self._planner,
            given,
            work.data,
            work.length,
            tuple(found),
            answer,
            passes=self._passes,
            number=number,
        )
        is_needed: Int = self._planner.read(answer)
        return is_needed

    def _survey(self, k: int, partials: Strided) -> tuple[Int, Int]:
        """Return the block that decides the last row's result, and 1 if all results are final."""
        answers = self._planner.workspace("int64", 2)
        along.survey_blocks(self._planner, partials, answers, reduction=self._passes.reductions[k])
        return self._planner.read(answers.at(0, 0)), self._planner.read(answers.at(0, 1))

    def _combine(self, k: int, partials: Strided, results: Strided) -> None:
        reduction = self._passes.reductions[k]
        length = self._work.length
        across.combine_blocks(
            self._planner, partials, results, length, reduction=reduction, lanes=1
        )
