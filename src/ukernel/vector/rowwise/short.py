"""The plans and routines for short rows, which are held whole, with one row in each lane.

Code that is unrolled for one length holds a row's elements in registers. For open sizes there is
also one routine that serves every length and layout, on rows that are transposed into a buffer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.control import Variable, when
from ukernel.codegen.lanes import join
from ukernel.codegen.memory import choose, word
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span, is_known
from ukernel.codegen.values import Vec, where
from ukernel.codegen.views import View
from ukernel.core.dtypes import FLOATS, name_of
from ukernel.core.sizes import Int, most, surely
from ukernel.core.strided import Strided
from ukernel.vector.planner import Planner
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.across import element_of_rows
from ukernel.vector.rowwise.across_plan import list_offsets, with_rows_last
from ukernel.vector.rowwise.along import PREFETCH_DISTANCE, with_steps
from ukernel.vector.rowwise.order import LANES, Reduction
from ukernel.vector.rowwise.passes import Body, Passes, Reader
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.rowwise.work import Work, has_contiguous_rows, quick_steps, row_stride
from ukernel.vector.statements import as_long_as, constant, loop, over

# The elements that are transposed at a time. A few such buffers stay in the first-level cache.
_TILE = 4096


def is_dense(x: Strided) -> bool:
    """Whether an operand's rows are contiguous, and follow each other with no gap."""
    return has_contiguous_rows(x) and surely(row_stride(x) == x.shape[-1] * x.itemsize)


def plan_short_length(work: Work, length: int, pads_the_tail: bool = False) -> None:
    """Plan rows of this length, with code that is unrolled for it.

    If it `pads_the_tail`, the rows after the last whole vector are copied to scratch memory, where
    the same code runs on them. That is a little slower than masks, but compiles far sooner.
    """
    planner, lanes = work.planner, work.planner.target.lanes("float32")
    offsets = list_offsets(work, work.operands, 0, length)
    for tile in work.tiles(None, work.is_worth_sharing):
        rows = tile[0].shape[0]
        operands = tuple(
            Strided.packed(x.address, [rows * length], x.dtype)
            if is_dense(x)
            else with_rows_last(x)
            for x in tile
        )
        scratch = None
        if pads_the_tail:
            scratch = tuple(planner.workspace(name_of(x.dtype), length * lanes) for x in tile)
        _rows_of_one_length(
            planner,
            operands=operands,
            steps=(None,) * len(tile) if pads_the_tail else quick_steps(operands),
            offsets=offsets,
            scratch=scratch,
            data=work.data,
            rows=rows,
            passes=work.passes,
            length=length,
            prefetches=work.prefetches,
            lanes=lanes,
        )


def plan_any_short_length(work: Work) -> None:
    """Plan rows of any length up to `LANES`. The operands pass through transposed buffers."""
    planner, input_count = work.planner, len(work.passes.body.inputs)
    lanes = 2 * planner.target.lanes("float32")
    max_rows = _TILE // most(work.length, 1) // lanes * lanes
    pitch = max_rows + lanes  # the padding keeps the lines in different sets of the cache
    transposers = {}
    for k, x in enumerate(work.operands):
        is_output = k >= input_count
        is_broadcast = x.core == 1 and surely(row_stride(x) == 0)  # it is read where it lies
        if is_output or not is_broadcast:
            transposers[k] = _Transposer(planner, x, max_rows, pitch, unpacks=is_output)
    for tile in work.tiles(max_rows, work.is_worth_sharing):
        operands = [with_rows_last(x) for x in tile]
        for k, transposer in transposers.items():
            operands[k] = planner.workspace(name_of(tile[k].dtype), work.length, pitch)
            if k < input_count:
                transposer.copy(tile[k], operands[k])
        terms = [planner.workspace(each.working, LANES, lanes) for each in work.passes.reductions]
        _rows_of_any_length(
            planner,
            operands=tuple(operands),
            data=work.data,
            rows=tile[0].shape[0],
            length=work.length,
            terms=tuple(terms),
            passes=work.passes,
            lanes=lanes,
        )
        for k, transposer in transposers.items():
            if k >= input_count:
                transposer.copy(tile[k], operands[k])


class _Transposer:
    """Copies up to `max_rows` short rows of an operand to a buffer of (length, pitch), or back."""

    def __init__(
        self, planner: Planner, x: Strided, max_rows: Int, pitch: Int, unpacks: bool
    ) -> None:
        self._planner, self._pitch, self._unpacks = planner, pitch, unpacks
        line, stride = (x.shape[-1], x.strides[-1]) if x.core else (1, 0)
        largest = Strided(0, (line, max_rows), (stride, row_stride(x)), x.dtype)
        self._packer = planner.packer(largest, pitch * x.itemsize, is_cut=True, unpacks=unpacks)

    def copy(self, x: Strided, buffer: Strided) -> None:
        """Copy a tile, a line of its rows at a time. A per-row operand counts as one element."""
        rows = x.shape[0]
        x = x.with_axes([*range(1, x.ndim), 0] if x.core else [None, 0])
        in_buffer = Strided.packed(buffer.address, (*x.shape[:-1], self._pitch), x.dtype)
        ends = [in_buffer, x] if self._unpacks else [x, in_buffer]
        for source, sink in self._planner.partition([replace(y, core=1) for y in ends], [None]):
            self._packer.copy(source.address, sink.address, source.shape[0], rows)


@routine
def _rows_of_one_length(
    operands: Sequence[View],
    offsets: Sequence[View | None],
    scratch: Sequence[View] | None,
    data: View,
    rows: Vec,
    *,
    passes: Passes,
    length: int,
    lanes: int,
    prefetches: bool,
    steps: Sequence[int | None],
) -> None:
    """Run every pass over rows that are shorter than a group, with all their elements at hand.

    An operand is (length, rows), or (rows,); or one flat axis, if its rows are dense.
    """
    body, operands = passes.body, with_steps(operands, steps)
    count = len(body.inputs)
    if scratch is None:
        spans: Iterator[tuple[Sequence[View], Span]] = (
            (operands, span) for span in over(rows, lanes)
        )
    else:
        spans = _with_a_padded_tail(body, operands, scratch, rows, length, lanes)
    for views, span in spans:
        inputs, outputs = views[:count], views[count:]
        reader = Reader(passes, data.start, constant(length, "int64"))
        per_row = {k: x[span] for k, x in enumerate(inputs) if not body.inputs[k].is_row}
        columns = {
            k: _load_columns(x, offsets[k], span, length, prefetches)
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
                _store_columns(out, offsets[count + k], span, [each.outputs[k] for each in traces])
        for k, value in reader.per_row(per_row).items():
            outputs[k][span] = value


def _with_a_padded_tail(
    body: Body,
    operands: Sequence[View],
    scratch: Sequence[View],
    rows: Vec,
    length: int,
    lanes: int,
) -> Iterator[tuple[Sequence[View], Span]]:
    """Loop over the whole vectors of rows, and then once over a padded copy of the other rows."""
    rest = rows % lanes
    whole = rows - rest
    copies, tails = {}, {}
    for k, (x, operand) in enumerate(zip(operands, (*body.inputs, *body.outputs), strict=True)):
        if not is_known(x.strides[-1], 0):  # what all rows share needs no padding
            width = length if operand.is_row and x.ndim == 1 else 1  # a dense row lies along it
            lines = (length,) if x.ndim == 2 else ()
            copies[k] = scratch[k].reshaped(*lines, width * lanes)
            tails[k] = x[:, whole:rows] if lines else x[whole * width : rows * width]

    for phase in loop(where(rest > 0, constant(2, "int64"), 1)):
        is_tail = phase == 1
        with when(is_tail):
            for k in (k for k in copies if k < len(body.inputs)):
                _copy_padding(tails[k], copies[k])
        views = [
            _select(is_tail, copies[k], x) if k in copies else x for k, x in enumerate(operands)
        ]
        for first in loop(0, where(is_tail, lanes, whole), lanes):
            yield views, Span(first, lanes)
        with when(is_tail):
            for k in (k for k in copies if k >= len(body.inputs)):
                _copy_padding(copies[k], tails[k])


def _copy_padding(source: View, sink: View) -> None:
    """Fill the sink element by element. Where its last axis is longer, the source's end repeats."""
    if sink.ndim == 2:
        for i in loop(sink.shape[0]):
            _copy_padding(source[i], sink[i])
        return
    for i in loop(sink.shape[0]):
        sink[i] = source[at_most(i, source.shape[0] - 1)]


def _select(condition: Vec, a: View, b: View) -> View:
    """Return view a if a scalar condition holds, and otherwise b. Equal strides stay constants."""
    strides = tuple(
        x if isinstance(x, int) and is_known(y, x) else where(condition, word(condition.fn, x), y)
        for x, y in zip(a.strides, b.strides, strict=True)
    )
    return replace(b, start=choose(condition, a.start, b.start), strides=strides)


def _traces(reader: Reader, elements: Sequence[dict[int, Vec]]) -> list[Trace]:
    return [reader.trace(values, constant(i, "int64")) for i, values in enumerate(elements)]


def _load_columns(
    x: View, offsets: View | None, span: Span, length: int, prefetches: bool
) -> list[Vec]:
    """Load a vector for each element of some rows."""
    if x.ndim == 2:
        return [element_of_rows(x, offsets, i, first=0)[span] for i in range(length)]
    if prefetches:
        x.prefetch(Span(span.start * length, span.lanes * length), ahead=PREFETCH_DISTANCE)
    flat = join(*(x[part] for part in _flat_parts(span, length)))
    return [flat.pick(range(i, span.lanes * length, length)) for i in range(length)]


def _store_columns(out: View, offsets: View | None, span: Span, columns: Sequence[Vec]) -> None:
    lanes, length = span.lanes, len(columns)
    if out.ndim == 2:
        for i, column in enumerate(columns):
            element_of_rows(out, offsets, i, first=0)[span] = column
        return
    # LLVM 20 aborts if narrow elements are shuffled in an odd number of vectors.
    power_of_two = 1 << (length - 1).bit_length()
    padded = [*columns, *[columns[0]] * (power_of_two - length)]
    by_column = join(*(column.to(out.dtype).spread(lanes) for column in padded))
    places = [i * lanes + row for row in range(lanes) for i in range(length)]
    for k, part in enumerate(_flat_parts(span, length)):
        out[part] = by_column.pick(places[k * lanes : (k + 1) * lanes])


def _flat_parts(span: Span, length: int) -> list[Span]:
    """Return the spans that cover all the elements of some dense rows."""
    count = None if span.count is None else span.count * length
    return Span(span.start * length, span.lanes * length, count).parts(span.lanes)


@routine
def _rows_of_any_length(
    operands: Sequence[View],
    data: View,
    rows: Vec,
    length: Vec,
    terms: Sequence[View],
    *,
    passes: Passes,
    lanes: int,
) -> None:
    """Run every pass over rows of up to `LANES` elements.

    The operands are buffers of (length, rows), padded to whole spans. One that has a value for each
    row has it as element 0. `terms` has scratch memory for each reduction.
    """
    body = passes.body
    inputs, outputs = operands[: len(body.inputs)], operands[len(body.inputs) :]

    def trace(reader: Reader, number: int, i: Vec, span: Span) -> Trace:
        values = {k: x[i if body.inputs[k].is_row else 0, span] for k, x in enumerate(inputs)}
        kept = None if passes.kept is None else outputs[passes.kept.output][i]
        return reader.trace_keeping(number, values, i, kept, span)

    for first in loop(0, rows, lanes):
        span = Span(first, lanes)
        reader = Reader(passes, data.start, length)
        per_row = {k: x[0, span] for k, x in enumerate(inputs) if not body.inputs[k].is_row}
        for number, reducing in enumerate(passes.reducing):
            with reader.running_pass(number, per_row, lanes) as results:
                totals = {
                    k: _FewTerms(passes.reductions[k], terms[k], lanes) for k in reducing.finds
                }
                for i in loop(length):
                    traced = trace(reader, number, i, span)
                    for k, total in totals.items():
                        total.add(i, traced.term(k))
                for k, total in totals.items():
                    results[k] = passes.reductions[k].finished(total.value(length), length)
        if passes.writes_rows:
            for i in loop(length):
                traced = trace(reader, len(passes.reducing), i, span)
                for k, out in enumerate(outputs):
                    if body.outputs[k].is_row:
                        out[i, span] = traced.outputs[k]
        for k, value in reader.per_row(per_row).items():
            outputs[k][0, span] = value


class _FewTerms:
    """Does what `Reduction.of_few` does, for a number of terms that is known only at run time.

    Floats wait in scratch memory, to be combined by halves. Integers are exact in any order.
    """

    def __init__(self, reduction: Reduction, scratch: View, lanes: int) -> None:
        self._reduction, self._span = reduction, Span(0, lanes)
        self._terms = scratch.reshaped(LANES, lanes) if reduction.working in FLOATS else None
        self._total = Variable(reduction.identity_value(lanes))

    def add(self, i: Vec, term: Vec) -> None:
        if self._terms is None:
            self._total.value = self._reduction.combine(self._total.value, term)
        else:
            self._terms[i, self._span] = term

    def value(self, length: Vec) -> Vec:
        terms, span, combine = self._terms, self._span, self._reduction.combine
        if terms is None:
            return self._total.value
        half = Variable(constant(LANES // 2, "int64"))
        with as_long_as(lambda: half.value > 0):
            for j in loop(at_most(length - half.value, half.value)):
                terms[j, span] = combine(terms[j, span], terms[j + half.value, span])
            half.value //= 2
        return combine(self._total.value, terms[0, span])
