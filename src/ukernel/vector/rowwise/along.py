"""The routines of a row-wise kernel whose vectors run along a row.

An operand is (rows, length), or (rows, 1) if it has one value for each row.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.control import Variable, when
from ukernel.codegen.lanes import any_lane, lane, lowest_bit, mask_bits
from ukernel.codegen.memory import Index
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, where
from ukernel.codegen.views import View
from ukernel.core.dtypes import FLOATS, bits
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.order import (
    BLOCK,
    GROUP,
    LANES,
    NOT_FOUND,
    Extreme,
    Reduction,
    Running,
    Search,
    Total,
    block_at,
)
from ukernel.vector.rowwise.passes import Passes, Reader
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.statements import as_long_as, constant, lane_numbers, loop, over

#: A later pass should still find this many elements in the second-level cache.
CACHED_ELEMENTS = 1 << 17
#: The CPU's own prefetcher stops at the end of each page, so software looks one page ahead.
PREFETCH_DISTANCE = 4096
_MAX_MASK_LANES = 64  # `mask_bits` gives a uint64
# Folding the lanes at the end of a block costs as much as reading a kilobyte, so the extreme of
# integers takes longer blocks. They are shorter if a search will read the best one again.
_EXTREME_BLOCK_BYTES = 16 << 10
_SEARCHED_BLOCK_BYTES = 4 << 10


def with_steps(operands: Sequence[View], steps: Sequence[int | None]) -> list[View]:
    """Return the operands, with those last strides that are known, in bytes, as constants."""
    return [
        x if step is None else replace(x, strides=(*x.strides[:-1], step))
        for x, step in zip(operands, steps, strict=True)
    ]


@routine
def whole_rows(
    operands: Sequence[View],
    data: View,
    length: Vec,
    line: Vec,
    *,
    passes: Passes,
    max_length: int | None,
    prefetches: bool,
    steps: Sequence[int | None],
    target: Target,
) -> None:
    """Run every pass over each row in turn. A `max_length` spares the code for longer rows."""
    operands = with_steps(operands, steps)
    for index in loop(operands[0].shape[0]):
        reader = Reader(passes, data.start, length)
        row = _Row(reader, operands, index, max_length, prefetches, target)
        for number in range(len(passes.reducing)):
            with row.reader.running_pass(number, row.per_row, lanes=None) as results:
                for k, total in row.totals(number, line).items():
                    results[k] = passes.reductions[k].finished(total, length)
        if passes.writes_rows:
            for first, count in row.blocks():
                row.write(first, count)
        row.write_per_row()


@routine
def part_of_rows(
    operands: Sequence[View],
    data: View,
    length: Vec,
    line: Vec,
    start: Vec,
    stop: Vec,
    found: Sequence[View | None],
    partials: Sequence[View],
    *,
    passes: Passes,
    number: int,
    prefetches: bool,
    steps: Sequence[int | None],
    target: Target,
) -> None:
    """Run one pass over the blocks from `start` up to `stop` of each row.

    `found` has the results of the earlier passes. Those of the blocks go to `partials`, which are
    (blocks, rows).
    """
    operands = with_steps(operands, steps)
    for index in loop(operands[0].shape[0]):
        row = _Row(Reader(passes, data.start, length), operands, index, None, prefetches, target)
        row.load_found(found)
        if number < len(passes.reducing):
            with when(row.reader.needs(number, row.per_row)):
                for block in loop(start, stop):
                    results = row.reduce(number, *block_at(block, line, at_most)).values()
                    for partial, result in zip(partials, results, strict=True):
                        partial[block, index] = result
            continue
        if passes.writes_rows:
            for block in loop(start, stop):
                row.write(*block_at(block, line, at_most))
        with when(start == 0):
            row.write_per_row()


@routine
def any_row_needs(
    operands: Sequence[View],
    data: View,
    length: Vec,
    found: Sequence[View | None],
    answer: View,
    *,
    passes: Passes,
    number: int,
    target: Target,
) -> None:
    """Store 1 if any of the rows needs a rare pass, and otherwise 0."""
    answer[0] = 0
    for index in loop(operands[0].shape[0]):
        row = _Row(Reader(passes, data.start, length), operands, index, None, False, target)
        row.load_found(found)
        with when(row.reader.needs(number, row.per_row)):
            answer[0] = 1


@routine
def survey_blocks(partials: View, answers: View, *, reduction: Reduction) -> None:
    """Look at the results of some blocks, which are (blocks, rows).

    The answers are the number of the block that decides the last row's result, and 1 if no later
    block could change the result of any row.
    """
    are_final = Variable(constant(True, "bool"))
    for row in loop(partials.shape[1]):
        total = Total(reduction, None)
        for block in loop(partials.shape[0]):
            total.add(partials[block, row], block)
        answers[0] = total.place.value
        is_final = reduction.is_final(total.value)
        are_final.value &= False if is_final is None else is_final
    answers[1] = are_final.value.wrap("int64")


class _Row:
    """One row of every operand, and what has been found about it."""

    def __init__(
        self,
        reader: Reader,
        operands: Sequence[View],
        index: Index,
        max_length: int | None,
        prefetches: bool,
        target: Target,
    ) -> None:
        self.reader, self._passes, self._target = reader, reader.passes, target
        self._operands, self._index = operands, index
        self._input_count = len(reader.passes.body.inputs)
        self._max_length, self._prefetches = max_length or NOT_FOUND, prefetches
        self._best_blocks: dict[int, Variable[Vec]] = {}
        self._unrolled_lanes = 4 * target.lanes("float32")  # to hide the latency of a long body
        inputs = enumerate(self._passes.body.inputs)
        self.per_row = {k: operands[k][index, 0] for k, operand in inputs if not operand.is_row}
        self._kept_output = None
        if self._passes.kept is not None:
            out = operands[self._input_count + self._passes.kept.output]
            # A short row's stores would not have landed by the time that they were read back.
            if self._max_length >= GROUP * LANES and out.is_contiguous:
                self._kept_output = out

    def load_found(self, found: Sequence[View | None]) -> None:
        """Give the reader this row's results of the passes that earlier calls have run."""
        self.reader.found = {k: x[self._index] for k, x in enumerate(found) if x is not None}

    def blocks(self) -> Iterator[tuple[Index, Vec]]:
        """Loop over the row's blocks, giving the first element and the count of each."""
        length = self.reader.length
        if self._max_length <= BLOCK:
            yield 0, length
            return
        for first in loop(0, length, BLOCK):
            yield first, at_most(length - first, BLOCK)

    def totals(self, number: int, line: Vec) -> dict[int, Vec]:
        """Run a reducing pass over the row, exiting early if it can, and return its totals."""
        passes, length = self._passes, self.reader.length
        if self._max_length <= BLOCK:
            return self.reduce(number, 0, length)
        totals = {k: Total(passes.reductions[k], None) for k in passes[number].finds}
        self._best_blocks |= {k: total.place for k, total in totals.items()}
        first = Variable(constant(0, "int64"))
        stop = Variable(length)
        line_end = Variable(line)
        if (followed := passes.follows(number)) is not None:
            first.value, line_end.value = self._best_blocks[followed].value, length
        with as_long_as(lambda: first.value < stop.value):
            count = at_most(line_end.value - first.value, self._block_length(number))
            for k, result in self.reduce(number, first.value, count).items():
                totals[k].add(result, first.value if passes.is_followed(k) else None)
            first.value += count
            line_end.value += where(first.value == line_end.value, line, 0)
            sole = passes.sole_reduction(number)
            if sole and (is_final := sole.is_final(totals[k].value)) is not None:
                with when(is_final, rarely=True):
                    stop.value = first.value
        return {k: total.value for k, total in totals.items()}

    def reduce(self, number: int, first: Index, count: Vec) -> dict[int, Vec]:
        """Run a reducing pass over one block, and return its results."""
        block, lanes = self._block(number, first), self._lanes(number)
        reductions = {k: self._passes.reductions[k] for k in self._passes[number].finds}
        if isinstance(self._passes.sole_reduction(number), Search):
            return {k: self._search(number, block, first, count) for k in reductions}
        running = {k: Running(reduction, lanes) for k, reduction in reductions.items()}
        for span in self._spans(count, GROUP * lanes, lanes):
            terms: dict[int, list[Vec]] = {k: [] for k in reductions}
            for part in span.parts(min(span.lanes, max(lanes, self._unrolled_lanes))):
                trace = self._trace(number, block, first, part)
                for k, reduction in reductions.items():
                    term = part.filled(trace.term(k), reduction.identity)
                    terms[k] += reduction.split_terms(term, lanes)
            for k in reductions:
                running[k].add(terms[k], is_a_group=span.lanes > lanes)
        return {k: running[k].value for k in reductions}

    def write(self, first: Index, count: Vec) -> None:
        """Run the last pass, which stores the outputs that are rows, over one block."""
        number = len(self._passes.reducing)
        block, outputs = self._block(number, first), self._operands[self._input_count :]
        for span in self._spans(count, self._unrolled_lanes, LANES):
            results = self._trace(number, block, first, span).outputs
            for k, operand in enumerate(self._passes.body.outputs):
                if operand.is_row:
                    outputs[k][self._index, span + first] = results[k]

    def write_per_row(self) -> None:
        """Store the outputs that have one value for each row."""
        for k, value in self.reader.per_row(self.per_row).items():
            self._operands[self._input_count + k][self._index, 0] = lane(value, 0)

    def _search(self, number: int, block: dict[int, View], first: Index, count: Vec) -> Vec:
        """Return the first position in a block at which a pass's mask holds, or `NOT_FOUND`."""
        (k,) = self._passes[number].finds
        done = Variable(constant(0, "int64"))

        def hits_in(span: Span) -> Vec:
            return span.filled(self._trace(number, block, first, span).operands[k], False)

        # The loop stops at the first vector with a hit, or else at the last, which may be partial.
        lanes = min(self._target.width, _MAX_MASK_LANES, 1 << (self._max_length - 1).bit_length())
        if lanes < self._max_length:
            stop = Variable((count - 1) & -lanes)
            with as_long_as(lambda: done.value < stop.value):
                with when(any_lane(hits_in(Span(done.value, lanes))), rarely=True):
                    stop.value = done.value = done.value - lanes  # which the next line adds again
                done.value += lanes
        hits = mask_bits(hits_in(Span(done.value, lanes, at_most(count - done.value, lanes))))
        return where(hits != 0, first + done.value + lowest_bit(hits), NOT_FOUND)

    def _block_length(self, number: int) -> int:
        """Return the terms in a pass's blocks. The extreme of integers is the same for any."""
        sole = self._passes.sole_reduction(number)
        if isinstance(sole, Extreme) and sole.given not in FLOATS:
            (k,) = self._passes[number].finds
            is_searched = self._passes.is_followed(k)
            block_bytes = _SEARCHED_BLOCK_BYTES if is_searched else _EXTREME_BLOCK_BYTES
            return max(BLOCK, 8 * block_bytes // bits(sole.working))
        return BLOCK

    def _spans(self, count: Vec, widest: int, lanes: int) -> Iterator[Span]:
        return over(count, lanes) if self._max_length < widest else over(count, widest, lanes)

    def _lanes(self, number: int) -> int:
        """Return a pass's accumulator lanes. Integers take any order, so they fill a register."""
        dtypes = [self._passes.reductions[k].working for k in self._passes[number].finds]
        if set(dtypes) & set(FLOATS):
            return LANES
        return max(LANES, min(map(self._target.lanes, dtypes)))

    def _block(self, number: int, first: Index) -> dict[int, View]:
        """Return each row that a pass reads, from a block's first element on."""
        rows = sorted(self._passes[number].reads - self.per_row.keys())
        return {k: self._operands[k][self._index, first:] for k in rows}

    def _trace(self, number: int, block: dict[int, View], first: Index, span: Span) -> Trace:
        """Trace the body on a span of a block, and store or load its kept value."""
        if self._prefetches:
            self._prefetch(number, block, span + first)
        values = self.per_row | {k: view[span] for k, view in block.items()}
        position = lane_numbers("int64", span.lanes) + (span.start + first)
        kept = None if self._kept_output is None else self._kept_output[self._index, first:]
        return self.reader.trace_keeping(number, values, position, kept, span)

    def _prefetch(self, number: int, inputs: Iterable[int], span: Span) -> None:
        """The first pass prefetches ahead. The second, with memory idle, fetches the next row."""
        for x in (self._operands[k] for k in inputs):
            if number == 0:
                x.prefetch(self._index, span, ahead=PREFETCH_DISTANCE)
            elif number == 1:
                fits_the_cache = self.reader.length <= CACHED_ELEMENTS
                x.prefetch(fits_the_cache.wrap("int64") + self._index, span)
