"""The plan that goes along long rows in parts: for threads to share, or to pack little at once."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.core.sizes import Int, least, most, surely
from ukernel.core.strided import Strided
from ukernel.planning.tiling import closest_axis
from ukernel.vector.rowwise import across, along
from ukernel.vector.rowwise.order import BLOCK, Extreme, Search, block_at, blocks_in
from ukernel.vector.rowwise.packing import RowPacker
from ukernel.vector.rowwise.work import (
    MAX_BUFFER_BYTES,
    Work,
    have_one_shape,
    quick_steps,
    with_columns,
)

#: The elements that are packed at once, or that a thread takes of a long row. They stay in the
#: second-level cache, and are enough to repay the tape's steps.
PART = 16 * BLOCK
# A transposition is efficient if it reads this many bytes of each column: a few cache lines.
_GOOD_COLUMN_BYTES = 256


def part_length(work: Work, packed: Sequence[int], height: Int) -> Int:
    """Choose the elements of each row in a part. A transposed row needs many to pack quickly."""
    length = most(PART // height, BLOCK)
    if packed and surely(height == 1):
        x = work.operands[packed[0]]
        if (axis := _transposed_axis(x)) is not None and not _needs_segments(x, axis):
            good_length = _good_column(x, axis) * math.prod(x.shape[axis + 1 :])
            return most(least(good_length, MAX_BUFFER_BYTES // x.itemsize), length)
    return length


def _transposed_axis(x: Strided) -> int | None:
    """Return a split row's closest axis, counted from the end, unless that is its last."""
    axis = closest_axis(x.shape[-x.core :], x.strides[-x.core :]) - x.core
    return axis if axis < -1 else None


def _good_column(x: Strided, axis: int) -> Int:
    return least(x.shape[axis], _GOOD_COLUMN_BYTES // x.itemsize)


def _needs_segments(x: Strided, axis: int) -> bool:
    """Whether a buffer is too small for a cache line's worth of places on the closest axis."""
    column_bytes = least(x.shape[axis] * x.itemsize, CACHE_LINE)
    return surely(column_bytes * math.prod(x.shape[axis + 1 :]) > MAX_BUFFER_BYTES)


class LongRows:
    """Plans each pass over `height` long rows as parts, which are runs of whole blocks.

    Threads share the parts, and only a part is packed at a time. A pass stores the result of each
    block, and these are combined in order afterwards, so the parts may be taken in any order.
    """

    def __init__(self, work: Work, packed: Sequence[int], height: Int, prefetches: bool) -> None:
        self._work, self._planner, self._passes = work, work.planner, work.passes
        self._height, self._prefetches = height, prefetches
        width = part_length(work, packed, height)
        self._segments: _Segments | None = None
        arrays = [work.operands[k] for k in packed]
        if arrays and surely(height == 1) and have_one_shape(arrays):
            axis = _transposed_axis(arrays[0])
            if axis is not None and _needs_segments(arrays[0], axis):
                self._segments = _Segments(work, packed, axis)
        self._blocks_in_a_part = width // least(work.line, BLOCK)
        input_count = len(self._passes.body.inputs)
        self._packers = {
            k: RowPacker(work.planner, work.operands[k], height, width, unpacks=k >= input_count)
            for k in packed
        }

    def plan(self) -> None:
        """Plan all the passes over each tile of rows in turn."""
        for operands in self._work.tiles(self._height, shared=False):
            found: list[Strided | None] = [None] * len(self._passes.reductions)
            partials: dict[int, Strided] = {}
            for number in range(len(self._passes.reducing)):
                self._reduce(number, operands, found, partials)
            stop = self._work.blocks if self._passes.writes_rows else 1
            for first, last in self._in_order(0, stop):
                self._run(len(self._passes.reducing), operands, found, (), first, last)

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
        parts = self._in_order(first, stop)
        if self._segments is not None:
            read = self._passes[number].reads
            for packed, start, end in self._segments.parts(operands, read, first, stop):
                flat = [packed.get(k, x) for k, x in enumerate(self._flattened(operands))]
                self._call(number, flat, found, blocks, start, end)
            parts = self._segments.straddling_blocks(first, stop)
        for start, end in parts:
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
        self._call(number, flat, found, partials, first_block, stop_block)
        for k in written:
            self._packers[k].copy(operands[k], flat[k], first, stop)

    def _call(
        self,
        number: int,
        operands: Sequence[Strided],
        found: Sequence[Strided | None],
        partials: tuple[Strided, ...],
        first_block: Int,
        stop_block: Int,
    ) -> None:
        given = with_columns(operands)
        along.part_of_rows(
            self._planner,
            operands=given,
            steps=quick_steps(given),
            data=self._work.data,
            length=self._work.length,
            line=self._work.line,
            start=first_block,
            stop=stop_block,
            found=tuple(found),
            partials=partials,
            passes=self._passes,
            number=number,
            prefetches=self._prefetches,
        )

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
        given = with_columns(self._flattened(operands))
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
        return self._planner.read(answer)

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


class _Segments:
    """Packs a transposed row of which a buffer cannot hold a cache line's worth of places.

    A segment is one place on the row's closest `axis`, with all of the axes after it. Neighbouring
    segments share cache lines, so the same range of each is packed together, as if they were rows.
    """

    def __init__(self, work: Work, packed: Sequence[int], axis: int) -> None:
        self._work, self._core = work, -axis - 1
        x = work.operands[packed[0]]
        self._length = math.prod(x.shape[axis + 1 :])
        self._height = _good_column(x, axis)
        width = most(least(MAX_BUFFER_BYTES // (self._height * x.itemsize), PART), 2 * BLOCK)
        self._part = width - BLOCK  # a block that starts in a part may end beyond it
        self._packers = {
            k: RowPacker(work.planner, self._as_rows(work.operands[k]), self._height, width, False)
            for k in packed
        }

    def parts(
        self, operands: Sequence[Strided], read: Collection[int], first: Int, stop: Int
    ) -> Iterator[tuple[dict[int, Strided], Int, Int]]:
        """Loop over those of these blocks that lie within a segment, a part at a time.

        Gives the packed operands that are `read`, the part's first block, and its stop.
        """
        planner, length = self._work.planner, self._length
        numbers = [k for k in self._packers if k in read]
        model = operands[next(iter(self._packers))]
        # In an array of bytes at address 0, an element's address is its position in the row.
        positions = self._as_rows(Strided.packed(0, model.shape, "uint8"))
        arrays = [positions, *(self._as_rows(operands[k]) for k in numbers)]
        pending = length * least(stop - first, 1)
        shared = self._work.is_worth_sharing
        for origins, *tiles in planner.partition(arrays, [self._height]):
            for offset, count in planner.blocks(pending, self._part, shared):
                end = least(offset + count + BLOCK, length)
                buffers = {}
                for k, tile in zip(numbers, tiles, strict=True):
                    buffers[k] = self._packers[k].allocate(tile.shape[0], offset)
                    self._packers[k].copy(tile, buffers[k], offset, end)
                for index in planner.repeat(origins.shape[0]):
                    origin = origins.at(0, index).address
                    rows = {k: self._as_the_row(x, index, origin) for k, x in buffers.items()}
                    part_first = self._block_from(origin + offset)
                    part_stop = self._block_from(origin + offset + count)
                    part_stop = least(part_stop, self._block_of(origin + length))
                    yield rows, most(part_first, first), least(part_stop, stop)

    def straddling_blocks(self, first: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the others, which reach from one segment into the next, as (first, stop)."""
        for index in self._work.planner.repeat(self._work.length // self._length - 1):
            end = (index + 1) * self._length
            block = most(self._block_of(end), first)
            yield block, most(least(self._block_from(end), stop), block)

    def _as_rows(self, x: Strided) -> Strided:
        return replace(x, core=self._core)

    def _as_the_row(self, buffer: Strided, index: Int, origin: Int) -> Strided:
        """View one segment of a buffer as the whole row, in which it starts at `origin`."""
        return buffer.sliced(0, index, 1).sliced(1, -origin, self._work.length)

    def _block_of(self, element: Int) -> Int:
        """Return the number of the block that has this element."""
        lines, within = divmod(element, self._work.line)
        return lines * blocks_in(self._work.line) + within // BLOCK

    def _block_from(self, element: Int) -> Int:
        """Return the number of the first block that starts at this element or after it."""
        return self._block_of(element - 1) + 1
