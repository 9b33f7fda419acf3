"""Routines whose lanes run across the batch. Operands are (length, rows), or (rows,)."""

from collections.abc import Sequence
from typing import cast

from ukernel.codegen.control import Variable, when
from ukernel.codegen.lanes import join
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span
from ukernel.codegen.values import Vec
from ukernel.codegen.views import View
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.along import PREFETCH_DISTANCE, with_steps
from ukernel.vector.rowwise.order import GROUP, LANES, Reduction, Total
from ukernel.vector.rowwise.passes import Passes, Reader
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.statements import constant, loop, over

QUARTER = LANES // 4
_SHARING = 8  # elements of a row that share its finishing steps, such as a reciprocal root


@routine
def short_rows(
    operands: Sequence[View],
    data: View,
    rows: Vec,
    *,
    passes: Passes,
    length: int,
    lanes: int,
    prefetches: bool,
    steps: Sequence[int | None],
) -> None:
    """Every pass over rows that are shorter than a group, with all their elements at hand.

    An operand whose rows follow each other with no gap is given as one flat axis.
    """
    body, operands = passes.body, with_steps(operands, steps)
    inputs, outputs = operands[: len(body.inputs)], operands[len(body.inputs) :]
    for span in over(rows, lanes):
        reader = Reader(passes, data.start, constant(length, "int64"))
        per_row = {k: x[span] for k, x in enumerate(inputs) if not body.inputs[k].is_row}
        columns = {
            k: _columns(x, span, length, prefetches)
            for k, x in enumerate(inputs)
            if k not in per_row
        }
        elements = [per_row | {k: x[i] for k, x in columns.items()} for i in range(length)]
        for number, reducing in enumerate(passes.reducing):
            with reader.running_pass(number, per_row, lanes) as results:
                traces = _traces(reader, elements)
                for k in reducing.finds:
                    reduction = passes.reductions[k]
                    total = reduction.of_few([trace.term(k) for trace in traces], lanes)
                    results[k] = reduction.finished(total, reader.length)
        traces = _traces(reader, elements) if passes.writes_rows else []
        for k, out in enumerate(outputs):
            if body.outputs[k].is_row:
                _store_columns(out, span, [trace.outputs[k] for trace in traces])
        for k, value in reader.per_row(per_row).items():
            outputs[k][span] = value


def _traces(reader: Reader, elements: Sequence[dict[int, Vec]]) -> list[Trace]:
    return [reader.trace(values, constant(i, "int64")) for i, values in enumerate(elements)]


def _columns(x: View, span: Span, length: int, prefetches: bool) -> list[Vec]:
    if x.ndim == 2:
        return [x[i, span] for i in range(length)]
    if prefetches:
        x.prefetch(Span(span.start * length, span.lanes * length), ahead=PREFETCH_DISTANCE)
    flat = join(*(x[part] for part in _flat_parts(span, length)))
    return [flat.pick(range(i, span.lanes * length, length)) for i in range(length)]


def _store_columns(out: View, span: Span, columns: Sequence[Vec]) -> None:
    lanes, length = span.lanes, len(columns)
    if out.ndim == 2:
        for i, column in enumerate(columns):
            out[i, span] = column
        return
    # LLVM 20 aborts if narrow elements are shuffled in an odd number of vectors.
    padded = [*columns, *[columns[0]] * ((1 << (length - 1).bit_length()) - length)]
    by_column = join(*(column.to(out.dtype).spread(lanes) for column in padded))
    places = [i * lanes + row for row in range(lanes) for i in range(length)]
    for k, part in enumerate(_flat_parts(span, length)):
        out[part] = by_column.pick(places[k * lanes : (k + 1) * lanes])


def _flat_parts(span: Span, length: int) -> list[Span]:
    count = None if span.count is None else span.count * length
    return Span(span.start * length, span.lanes * length, count).parts(span.lanes)


@routine
def reduce_block(
    operands: Sequence[View],
    data: View,
    length: Vec,
    first: Vec,
    stop: Vec,
    found: Sequence[View | None],
    running: Sequence[View],
    results: Sequence[View],
    *,
    passes: Passes,
    number: int,
    lanes: int,
    has_groups: bool,
    is_packed: bool,
    is_whole: bool,
    steps: Sequence[int | None],
) -> None:
    """One pass over one block of a strip of rows. If it `is_whole`, the `results` are finished.

    `running` has a line for each of the order's lanes and `QUARTER` more, padded to whole spans.
    Lanes are worked on a few at a time, so that memory is read in a few long streams.
    """
    strip = _Strip(Reader(passes, data.start, length), with_steps(operands, steps), found, number)
    with when(strip.is_needed(lanes)):
        _reduce_block(strip, first, stop, running, results, lanes, has_groups, is_packed, is_whole)


def _reduce_block(
    strip: "_Strip",
    first: Vec,
    stop: Vec,
    running: Sequence[View],
    results: Sequence[View],
    lanes: int,
    has_groups: bool,
    is_packed: bool,
    is_whole: bool,
) -> None:
    passes, length = strip.reader.passes, strip.reader.length
    reductions = [passes.reductions[k] for k in passes[strip.number].finds]
    grouped = stop - (stop - first) % (GROUP * LANES) if has_groups else first
    halved = [held[LANES:] for held in running]
    if is_packed:
        running = [held.reshaped(LANES, strip.rows) for held in running]
    if has_groups:
        _take_groups(strip, reductions, running, first, grouped, lanes, is_packed)
    for j in loop(QUARTER):
        for span in over(strip.rows, lanes):
            padded, quarters = Span(span.start, lanes), []
            for own in (j + k for k in range(0, LANES, QUARTER)):
                totals = [Variable(reduction.identity_value(lanes)) for reduction in reductions]
                for i in loop(grouped + own, stop, LANES):
                    terms = strip.terms(i, span)
                    for reduction, total, term in zip(reductions, totals, terms, strict=True):
                        total.value = reduction.combine(total.value, term)
                for reduction, total, held in zip(reductions, totals, running, strict=True):
                    if has_groups:
                        total.value = reduction.combine(held[own, padded], total.value)
                quarters.append([total.value for total in totals])
            for reduction, held, *four in zip(reductions, halved, *quarters, strict=True):
                held[j, padded] = reduction.by_halves(four)
    for reduction, held, result in zip(reductions, halved, results, strict=True):
        for start in loop(0, strip.rows, LANES):
            span = Span(start, LANES)
            block = reduction.by_halves([held[j, span] for j in range(QUARTER)])
            result[span] = reduction.finished(block, length) if is_whole else block


def _take_groups(
    strip: "_Strip",
    reductions: Sequence[Reduction],
    running: Sequence[View],
    first: Vec,
    stop: Vec,
    lanes: int,
    is_packed: bool,
) -> None:
    # With no gap between a packed strip's elements, a vector may run on from one lane to the next.
    together, widths = (LANES, (GROUP * LANES, LANES)) if is_packed else (1, (lanes,))
    for reduction, held in zip(reductions, running, strict=True):
        for j in loop(0, LANES, together):
            for start in loop(0, together * strip.rows, widths[-1]):
                held[j, Span(start, widths[-1])] = reduction.identity_value(widths[-1])
    for group in loop(first, stop, GROUP * LANES):
        for j in loop(0, LANES, together):
            for span in over(together * strip.rows, *widths):
                padded = Span(span.start, span.lanes)
                each = [strip.terms(group + j + i * LANES, span) for i in range(GROUP)]
                for reduction, held, *terms in zip(reductions, running, *each, strict=True):
                    held[j, padded] = reduction.combine(held[j, padded], reduction.in_order(terms))


@routine
def combine_blocks(
    partials: View, results: View, length: Vec, *, reduction: Reduction, lanes: int
) -> None:
    """Finished results from those of the blocks, which are (blocks, rows)."""
    for span in over(results.shape[0], lanes):
        total = Total(reduction, lanes)
        for block in loop(partials.shape[0]):
            total.add(partials[block, span])
        results[span] = reduction.finished(total.value, length)


@routine
def survey_blocks(partials: View, notes: View, *, reduction: Reduction) -> None:
    """For one row: the number of the block that decides its result, and 1 if that is settled."""
    total = Total(reduction, None)
    for block in loop(partials.shape[0]):
        total.add(partials[block, 0], block)
    is_final = reduction.is_final(total.value)
    notes[0], notes[1] = total.place.value, 0 if is_final is None else is_final.wrap("int64")


@routine
def write_strip(
    operands: Sequence[View],
    data: View,
    length: Vec,
    start: Vec,
    stop: Vec,
    found: Sequence[View | None],
    *,
    passes: Passes,
    lanes: int,
    writes_rows: bool,
    steps: Sequence[int | None],
) -> None:
    """The last pass over some elements of a strip; or else the outputs that are not rows."""
    operands = with_steps(operands, steps)
    strip = _Strip(Reader(passes, data.start, length), operands, found, len(passes.reducing))
    outputs = operands[len(passes.body.inputs) :]
    if not writes_rows:
        for span in over(strip.rows, lanes):
            for k, value in strip.reader.per_row(strip.per_row(span)).items():
                outputs[k][span] = value
        return
    for top in loop(start, stop, _SHARING):
        for span in over(strip.rows, lanes):
            per_row = strip.per_row(span)
            for i in loop(top, at_most(top + _SHARING, stop)):
                for out, value in zip(outputs, strip.trace(i, span, per_row).outputs, strict=True):
                    if out.ndim > 1:
                        out[i, span] = value


class _Strip:
    """Some rows of every operand, during one pass."""

    def __init__(
        self, reader: Reader, operands: Sequence[View], found: Sequence[View | None], number: int
    ) -> None:
        self.reader, self.rows = reader, operands[0].shape[-1]
        self._operands, self._found, self.number = operands, found, number
        self._reads = sorted(reader.passes[number].reads)

    def per_row(self, span: Span) -> dict[int, Vec]:
        """The inputs that are not rows. The reader is given these rows' results too."""
        self.reader.found = {k: x[span] for k, x in enumerate(self._found) if x is not None}
        return {k: self._operands[k][span] for k in self._reads if self._operands[k].ndim == 1}

    def is_needed(self, lanes: int) -> Vec:
        """Whether any of these rows needs this pass."""
        is_rare = self.reader.passes[self.number].is_rare
        needed = Variable(constant(not is_rare, "bool"))
        for span in over(self.rows, lanes) if is_rare else ():
            needed.value |= self.reader.needs(self.number, self.per_row(span))
        return needed.value

    def terms(self, i: Vec, span: Span) -> list[Vec]:
        """What element i of some rows adds to each of this pass's reductions."""
        trace = self.trace(i, span, self.per_row(span))
        return [trace.term(k) for k in self.reader.passes[self.number].finds]

    def trace(self, i: Vec, span: Span, per_row: dict[int, Vec]) -> Trace:
        """The body on element i of some rows."""
        passes = self.reader.passes
        values = per_row | {k: self._operands[k][i, span] for k in self._reads if k not in per_row}
        if passes.kept is None or self.number < passes.kept[0]:
            return self.reader.trace(values, i)
        holder = self._operands[len(passes.body.inputs) + passes.kept[1]][i]
        if self.number > passes.kept[0]:
            return self.reader.trace(values, i, recalled=holder[span])
        trace = self.reader.trace(values, i)
        holder[span] = cast(Vec, trace.kept)
        return trace
