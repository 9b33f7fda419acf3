"""Routines whose lanes run along a row. Operands are (rows, length), or (rows,)."""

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
from ukernel.core.dtypes import FLOATS
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.order import (
    BLOCK,
    GROUP,
    LANES,
    NOWHERE,
    Running,
    Search,
    Total,
    block_at,
)
from ukernel.vector.rowwise.passes import Passes, Reader
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.statements import as_long_as, constant, lane_numbers, loop, over

CACHED = 1 << 17  # elements that a later pass should still find in the cache
PAGE = 4096  # bytes; the CPU's own prefetcher stops at the end of each


def with_steps(operands: Sequence[View], steps: Sequence[int | None]) -> list[View]:
    """The operands, with those last strides that are known, in bytes, as constants."""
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
    longest: int | None,
    prefetches: bool,
    steps: Sequence[int | None],
    target: Target,
) -> None:
    """Every pass over each row in turn. `longest` is a bound on the length, if there is one."""
    operands = with_steps(operands, steps)
    for index in loop(operands[0].shape[0]):
        row = _Row(Reader(passes, data.start, length), operands, index, longest, prefetches, target)
        for number in range(len(passes.reducing)):
            for results in row.reader.finding(number, row.per_row, lanes=None):
                for k, total in row.totals(number, line).items():
                    results[k] = passes.reductions[k].finished(total, length)
        if passes.writes_rows:
            for first, count in row.blocks():
                row.write(first, count)
        row.write_per_row()


@routine
def part_of_a_row(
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
    """One pass over some blocks of the first row, by number. Their results go to `partials`."""
    operands = with_steps(operands, steps)
    row = _Row(Reader(passes, data.start, length), operands, 0, None, prefetches, target)
    row.reader.found = {k: result[0] for k, result in enumerate(found) if result is not None}
    if number < len(passes.reducing):
        with when(row.reader.needs(number, row.per_row)):
            for block in loop(start, stop):
                results = row.reduce(number, *block_at(block, line, at_most)).values()
                for partial, result in zip(partials, results, strict=True):
                    partial[block, 0] = result
        return
    if passes.writes_rows:
        for block in loop(start, stop):
            row.write(*block_at(block, line, at_most))
    with when(start == 0):
        row.write_per_row()


class _Row:
    """One row of every operand, and what has been found about it."""

    def __init__(
        self,
        reader: Reader,
        operands: Sequence[View],
        index: Index,
        longest: int | None,
        prefetches: bool,
        target: Target,
    ) -> None:
        self.reader, self._passes, self._target = reader, reader.passes, target
        self._operands, self._index = operands, index
        self._inputs = len(reader.passes.body.inputs)
        self._longest, self._prefetches = longest or NOWHERE, prefetches
        self._best_blocks: dict[int, Variable[Vec]] = {}
        self._at_once = 4 * target.lanes("float32")  # which hides the latency of a long body
        self.per_row = {k: x[index] for k, x in enumerate(operands[: self._inputs]) if x.ndim == 1}
        # A short row's stores would not have landed by the time that they were read back.
        self._kept = self._passes.kept if self._longest >= GROUP * LANES else None
        if self._kept and not operands[self._inputs + self._kept[1]].is_contiguous:
            self._kept = None

    def blocks(self) -> Iterator[tuple[Index, Vec]]:
        """(first, count) for each block."""
        length = self.reader.length
        if self._longest <= BLOCK:
            yield 0, length
            return
        for first in loop(0, length, BLOCK):
            yield first, at_most(length - first, BLOCK)

    def totals(self, number: int, line: Vec) -> dict[int, Vec]:
        """The totals of a pass over the whole row, or over as much as decides them."""
        passes, length = self._passes, self.reader.length
        if self._longest <= BLOCK:
            return self.reduce(number, 0, length)
        totals = {k: Total(passes.reductions[k], None) for k in passes[number].finds}
        self._best_blocks |= {k: total.place for k, total in totals.items()}
        first, stop, end = Variable(constant(0, "int64")), Variable(length), Variable(line)
        if (followed := passes.follows(number)) is not None:
            first.value, end.value = self._best_blocks[followed].value, length
        with as_long_as(lambda: first.value < stop.value):
            count = at_most(end.value - first.value, BLOCK)
            for k, result in self.reduce(number, first.value, count).items():
                totals[k].add(result, first.value if passes.is_followed(k) else None)
            first.value += count
            end.value += where(first.value == end.value, line, 0)
            lone = passes.lone(number)
            if lone and (is_settled := lone.is_settled(totals[k].value)) is not None:
                with when(is_settled, rarely=True):
                    stop.value = first.value
        return {k: total.value for k, total in totals.items()}

    def reduce(self, number: int, first: Index, count: Vec) -> dict[int, Vec]:
        """The results of a pass over one block."""
        block, lanes = self._block(number, first), self._lanes(number)
        reductions = {k: self._passes.reductions[k] for k in self._passes[number].finds}
        if isinstance(self._passes.lone(number), Search):
            return {k: self._search(number, block, first, count) for k in reductions}
        running = {k: Running(reduction, lanes) for k, reduction in reductions.items()}
        for span in self._spans(count, GROUP * lanes, lanes):
            terms: dict[int, list[Vec]] = {k: [] for k in reductions}
            for part in span.parts(min(span.lanes, max(lanes, self._at_once))):
                trace = self._trace(number, block, first, part)
                for k, reduction in reductions.items():
                    terms[k] += reduction.dealt(
                        part.filled(trace.term(k), reduction.identity), lanes
                    )
            for k in reductions:
                running[k].add(terms[k], is_a_group=span.lanes > lanes)
        return {k: running[k].value for k in reductions}

    def write(self, first: Index, count: Vec) -> None:
        """The last pass over one block."""
        number = len(self._passes.reducing)
        block, outputs = self._block(number, first), self._operands[self._inputs :]
        for span in self._spans(count, self._at_once, LANES):
            for out, result in zip(
                outputs, self._trace(number, block, first, span).outputs, strict=True
            ):
                if out.ndim > 1:
                    out[self._index, span + first] = result

    def write_per_row(self) -> None:
        """The outputs that are not rows."""
        for k, value in self.reader.per_row(self.per_row).items():
            self._operands[self._inputs + k][self._index] = lane(value, 0)

    def _search(self, number: int, block: dict[int, View], first: Index, count: Vec) -> Vec:
        (k,) = self._passes[number].finds
        done = Variable(constant(0, "int64"))

        def look(span: Span) -> Vec:
            return span.filled(self._trace(number, block, first, span).operands[k], False)

        lanes = self._target.width
        if lanes < self._longest:
            searched = Variable(count - 1 & -lanes)
            with as_long_as(lambda: done.value < searched.value):
                with when(any_lane(look(Span(done.value, lanes))), rarely=True):
                    searched.value = done.value = done.value - lanes
                done.value += lanes
        hits = mask_bits(look(Span(done.value, lanes, at_most(count - done.value, lanes))))
        return where(hits != 0, first + done.value + lowest_bit(hits), NOWHERE)

    def _spans(self, count: Vec, widest: int, lanes: int) -> Iterator[Span]:
        return over(count, lanes) if self._longest < widest else over(count, widest, lanes)

    def _lanes(self, number: int) -> int:
        """Integers are exact in any order, so they may fill the registers."""
        dtypes = [self._passes.reductions[k].working for k in self._passes[number].finds]
        if set(dtypes) & set(FLOATS):
            return LANES
        return max(LANES, min(map(self._target.lanes, dtypes)))

    def _block(self, number: int, first: Index) -> dict[int, View]:
        """Each row that a pass reads, from a block's start."""
        rows = sorted(self._passes[number].reads - self.per_row.keys())
        return {k: self._operands[k][self._index, first:] for k in rows}

    def _trace(self, number: int, block: dict[int, View], first: Index, span: Span) -> Trace:
        if self._prefetches:
            self._prefetch(number, block, span + first)
        values = self.per_row | {k: view[span] for k, view in block.items()}
        position = lane_numbers("int64", span.lanes) + (span.start + first)
        if self._kept is None or number < self._kept[0]:
            return self.reader.trace(values, position)
        holder = self._operands[self._inputs + self._kept[1]][self._index, first:]
        if number > self._kept[0]:
            return self.reader.trace(values, position, recalled=holder[span])
        trace = self.reader.trace(values, position)
        holder[span] = trace.kept
        return trace

    def _prefetch(self, number: int, inputs: Iterable[int], span: Span) -> None:
        """The first pass looks ahead. The second, with memory idle, fetches the next row."""
        for x in (self._operands[k] for k in inputs):
            if number == 0:
                x.prefetch(self._index, span, ahead=PAGE)
            elif number == 1:
                fits_the_cache = self.reader.length <= CACHED
                x.prefetch(fits_the_cache.wrap("int64") + self._index, span)
