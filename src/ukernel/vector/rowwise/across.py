"""The routines of a row-wise kernel whose vectors run across rows.

An operand is (length, rows), or (rows,) if it has one value for each row. A split row has a stride
of 0, and comes with the `offsets` of the elements that the call works on.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ukernel.codegen.control import Variable, when
from ukernel.codegen.memory import Index
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span
from ukernel.codegen.values import Vec
from ukernel.codegen.views import View
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.along import with_steps
from ukernel.vector.rowwise.order import GROUP, LANES, Reduction, Total
from ukernel.vector.rowwise.passes import Passes, Reader
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.statements import as_long_as, constant, loop, over

_QUARTER = LANES // 4
#: A strip's accumulators have a line for each of the order's lanes, and then one for each of the
#: lanes that are left after halving twice.
ACCUMULATOR_LINES = LANES + _QUARTER
# So many elements of a row share the steps that finish its results, such as a reciprocal root.
_ELEMENTS_PER_FINISH = 8


class BlockShape(NamedTuple):
    """What `reduce_block` is specialized for."""

    #: Whether the block may have a whole group of terms.
    has_groups: bool
    #: Whether the strip's elements have no gaps, so that a vector may run on into the next element.
    is_one_run: bool
    #: Whether the block is the whole row, so that its results can be finished at once.
    is_whole_row: bool
    #: Whether the body is unrolled, which is a little faster, and several times slower to compile.
    is_unrolled: bool


def element_of_rows(x: View, offsets: View | None, i: Index, first: Index) -> View:
    """Return element i of every row. If the rows are split, `offsets` start at element `first`."""
    element: View = x[i]
    return element if offsets is None else replace(element, start=x.start + offsets[i - first])


@routine
def list_offsets(
    offsets: View, shape: Sequence[Vec], strides: Sequence[Vec], first: Vec, count: Vec
) -> None:
    """List the offsets in bytes of `count` elements of a split row, from element `first` on."""
    done = Variable(constant(0, "int64"))
    with as_long_as(lambda: done.value < count):
        start = done.value
        place, indices = first + start, []
        for length in reversed(shape[1:]):
            indices.append(place % length)
            place = place // length
        indices.append(place)
        offset = sum(index * stride for index, stride in zip(indices, strides[::-1], strict=True))
        rest_of_line = at_most(shape[-1] - indices[0], count - start)
        for j in loop(rest_of_line):
            offsets[start + j] = offset + j * strides[-1]
        done.value = start + rest_of_line


@routine
def reduce_block(
    operands: Sequence[View],
    offsets: Sequence[View | None],
    data: View,
    length: Vec,
    first: Vec,
    stop: Vec,
    found: Sequence[View | None],
    accumulators: Sequence[View],
    results: Sequence[View],
    *,
    passes: Passes,
    number: int,
    lanes: int,
    shape: BlockShape,
    steps: Sequence[int | None],
) -> None:
    """Run one reducing pass over the elements from `first` up to `stop` of a strip of rows.

    The lines of `accumulators` are padded to whole spans. The order's lanes are worked on one at a
    time, so that memory is read in a few long streams.
    """
    reader = Reader(passes, data.start, length)
    strip = _Strip(reader, with_steps(operands, steps), found, number, offsets, first)
    with when(strip.is_needed(lanes)):
        add = _add_unrolled if shape.is_unrolled else _add_in_a_loop
        lanes_left = add(strip, accumulators, first, stop, lanes, shape)
        for reduction, lines, result in zip(strip.reductions, lanes_left, results, strict=True):
            for start in loop(0, strip.rows, LANES):
                span = Span(start, LANES)
                total = reduction.by_halves([line[span] for line in lines])
                result[span] = reduction.finished(total, length) if shape.is_whole_row else total


def _add_in_a_loop(
    strip: "_Strip",
    accumulators: Sequence[View],
    first: Vec,
    stop: Vec,
    lanes: int,
    shape: BlockShape,
) -> list[list[View]]:
    """Add a block's terms to the accumulators. Returns each reduction's lanes, to be halved."""
    reductions = strip.reductions
    for group in loop(first, stop, GROUP * LANES):
        for j in loop(LANES):
            for span in over(strip.rows, lanes):
                padded, per_row = Span(span.start, lanes), strip.per_row(span)
                totals = [Variable(reduction.identity_value(lanes)) for reduction in reductions]
                for i in loop(group + j, at_most(group + GROUP * LANES, stop), LANES):
                    terms = strip.terms(strip.element(i), span, per_row)
                    for reduction, total, term in zip(reductions, totals, terms, strict=True):
                        total.value = reduction.combine(total.value, term)
                for reduction, total, lines in zip(reductions, totals, accumulators, strict=True):
                    with when(group > first):
                        total.value = reduction.combine(lines[j, padded], total.value)
                    lines[j, padded] = total.value
    return [[lines[j] for j in range(LANES)] for lines in accumulators]


def _add_unrolled(
    strip: "_Strip",
    accumulators: Sequence[View],
    first: Vec,
    stop: Vec,
    lanes: int,
    shape: BlockShape,
) -> list[list[View]]:
    """Do the same with separate code for whole groups, and leave only a quarter of the lanes."""
    quarters = [x[LANES:] for x in accumulators]
    if not shape.has_groups:
        _add_last_group(strip, None, quarters, first, first, stop, lanes)
    else:
        if shape.is_one_run:
            accumulators = [x.reshaped(LANES, strip.rows) for x in accumulators]
        groups_stop = stop - (stop - first) % (GROUP * LANES)
        with when(groups_stop > first):
            _add_groups(strip, accumulators, first, groups_stop, lanes, shape.is_one_run)
        _add_last_group(strip, accumulators, quarters, first, groups_stop, stop, lanes)
    return [[lines[j] for j in range(_QUARTER)] for lines in quarters]


def _add_groups(
    strip: "_Strip",
    accumulators: Sequence[View],
    first: Vec,
    stop: Vec,
    lanes: int,
    is_one_run: bool,
) -> None:
    """Fill the accumulators with the sums of a block's whole groups: step 2 of the order."""
    lines_at_once = LANES if is_one_run else 1
    widths = (GROUP * LANES, LANES) if is_one_run else (lanes,)
    for reduction, lines in zip(strip.reductions, accumulators, strict=True):
        for j in loop(0, LANES, lines_at_once):
            for start in loop(0, lines_at_once * strip.rows, widths[-1]):
                lines[j, Span(start, widths[-1])] = reduction.identity_value(widths[-1])
    for group in loop(first, stop, GROUP * LANES):
        for j in loop(0, LANES, lines_at_once):
            elements = [strip.element(group + j + i * LANES) for i in range(GROUP)]
            for span in over(lines_at_once * strip.rows, *widths):
                padded, per_row = Span(span.start, span.lanes), strip.per_row(span)
                by_element = [strip.terms(element, span, per_row) for element in elements]
                for k, (reduction, lines) in enumerate(
                    zip(strip.reductions, accumulators, strict=True)
                ):
                    total = reduction.in_order([terms[k] for terms in by_element])
                    lines[j, padded] = reduction.combine(lines[j, padded], total)


def _add_last_group(
    strip: "_Strip",
    accumulators: Sequence[View] | None,
    quarters: Sequence[View],
    block_first: Vec,
    first: Vec,
    stop: Vec,
    lanes: int,
) -> None:
    """Add the terms that follow the whole groups, and halve the lanes twice into `quarters`."""
    reductions = strip.reductions
    for j in loop(_QUARTER):
        for span in over(strip.rows, lanes):
            padded = Span(span.start, lanes)
            by_lane = []
            for lane in (j + k for k in range(0, LANES, _QUARTER)):
                totals = [Variable(reduction.identity_value(lanes)) for reduction in reductions]
                for i in loop(first + lane, stop, LANES):
                    terms = strip.terms(strip.element(i), span, strip.per_row(span))
                    for reduction, total, term in zip(reductions, totals, terms, strict=True):
                        total.value = reduction.combine(total.value, term)
                if accumulators is not None:
                    with when(first > block_first):
                        for k, total in enumerate(totals):
                            earlier = accumulators[k][lane, padded]
                            total.value = reductions[k].combine(earlier, total.value)
                by_lane.append([total.value for total in totals])
            for k, reduction in enumerate(reductions):
                quarters[k][j, padded] = reduction.by_halves([values[k] for values in by_lane])


@routine
def combine_blocks(
    partials: View, results: View, length: Vec, *, reduction: Reduction, lanes: int
) -> None:
    """Combine the results of blocks, which are (blocks, rows), and finish them."""
    for span in over(results.shape[0], lanes):
        total = Total(reduction, lanes)
        for block in loop(partials.shape[0]):
            total.add(partials[block, span])
        results[span] = reduction.finished(total.value, length)


@routine
def write_rows(
    operands: Sequence[View],
    offsets: Sequence[View | None],
    data: View,
    length: Vec,
    first: Vec,
    stop: Vec,
    found: Sequence[View | None],
    *,
    passes: Passes,
    lanes: int,
    steps: Sequence[int | None],
) -> None:
    """Run the last pass over the elements from `first` up to `stop` of a strip of rows."""
    reader = Reader(passes, data.start, length)
    strip = _Strip(reader, with_steps(operands, steps), found, len(passes.reducing), offsets, first)
    for top in loop(first, stop, _ELEMENTS_PER_FINISH):
        for span in over(strip.rows, lanes):
            per_row = strip.per_row(span)
            for i in loop(top, at_most(top + _ELEMENTS_PER_FINISH, stop)):
                element = strip.element(i)
                results = strip.trace(element, span, per_row).outputs
                for k, result in enumerate(results, len(passes.body.inputs)):
                    if k in element.operands:
                        element.operands[k][span] = result


@routine
def write_per_row(
    operands: Sequence[View],
    data: View,
    length: Vec,
    found: Sequence[View | None],
    *,
    passes: Passes,
    lanes: int,
    steps: Sequence[int | None],
) -> None:
    """Store the outputs that have one value for each row of a strip."""
    operands = with_steps(operands, steps)
    strip = _Strip(Reader(passes, data.start, length), operands, found, len(passes.reducing))
    outputs = operands[len(passes.body.inputs) :]
    for span in over(strip.rows, lanes):
        for k, value in strip.reader.per_row(strip.per_row(span)).items():
            outputs[k][span] = value


class _Element(NamedTuple):
    """One position in the rows of a strip, and by operand, a view of all the rows there."""

    position: Vec
    operands: dict[int, View]


class _Strip:
    """Some rows of every operand, during one pass."""

    def __init__(
        self,
        reader: Reader,
        operands: Sequence[View],
        found: Sequence[View | None],
        number: int,
        offsets: Sequence[View | None] = (),
        first: Index = 0,
    ) -> None:
        passes = reader.passes
        self.reader, self.rows = reader, operands[0].shape[-1]
        self.reductions = [passes.reductions[k] for k in passes[number].finds]
        self._operands, self._found, self._number = operands, found, number
        self._offsets, self._first = offsets, first
        self._reads = sorted(passes[number].reads)

    def element(self, i: Vec) -> _Element:
        rows = [(k, x) for k, x in enumerate(self._operands) if x.ndim > 1]
        views = {k: element_of_rows(x, self._offsets[k], i, self._first) for k, x in rows}
        return _Element(i, views)

    def per_row(self, span: Span) -> dict[int, Vec]:
        """Load some rows' per-row inputs, and give the reader those rows' results so far."""
        self.reader.found = {k: x[span] for k, x in enumerate(self._found) if x is not None}
        return {k: self._operands[k][span] for k in self._reads if self._operands[k].ndim == 1}

    def is_needed(self, lanes: int) -> Vec:
        """Whether any of these rows needs this pass."""
        if not self.reader.passes[self._number].is_rare:
            return constant(True, "bool")
        needed = Variable(constant(False, "bool"))
        for span in over(self.rows, lanes):
            needed.value |= self.reader.needs(self._number, self.per_row(span))
        return needed.value

    def terms(self, element: _Element, span: Span, per_row: dict[int, Vec]) -> list[Vec]:
        """Return what one element of some rows contributes to each of this pass's reductions."""
        trace = self.trace(element, span, per_row)
        return [trace.term(k) for k in self.reader.passes[self._number].finds]

    def trace(self, element: _Element, span: Span, per_row: dict[int, Vec]) -> Trace:
        """Trace the body on one element of some rows."""
        passes = self.reader.passes
        values = per_row | {k: element.operands[k][span] for k in self._reads if k not in per_row}
        kept_values = None
        if passes.kept is not None:
            kept_values = element.operands[len(passes.body.inputs) + passes.kept.output]
        return self.reader.trace_keeping(self._number, values, element.position, kept_values, span)
