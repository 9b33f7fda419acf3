"""The product of a few rows, which is bound by memory.

Nothing is gained by copying weights, so they are read in the order in which they lie. The sums are
those of `tiles`, bit for bit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.finish import Finish, writers
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.rows import Rows
from ukernel.backends.simd.product.runs import added, loader, runs, sums_of_run
from ukernel.backends.simd.product.weights import Weights
from ukernel.vector import Span, Target, Vec, View

COLUMNS = 3072  # at a time, so that their sums stay in the first cache
FEW_ROWS = 4
_LOOKAHEAD = 4096  # bytes
_LINES_AT_ONCE = 8


@v.routine
def few_rows(
    rows: Rows,
    weights: Weights,
    out: View,
    finish: Finish,
    room: View,
    *,
    form: Format,
    target: Target,
) -> None:
    """`out` is (batch, rows, columns). Weights are plain floats, or else packed and for one row.

    `room` has two lines of `COLUMNS` sums for each row, which would be too much for a stack.
    """
    totals, columns = room[0], out.shape[2]
    for batch in v.loop(out.shape[0]):
        x = rows.values[batch, 0 : out.shape[1]]
        if weights.layout != "panels":
            x = x.loading(lambda term: term.to(form.arithmetic.sums))
        for first in v.loop(0, columns, COLUMNS):
            count = v.at_most(columns - first, COLUMNS)
            first_panel, panels = first // form.width, (count + (form.width - 1)) // form.width
            if weights.layout == "panels":
                _by_panels(x[0], weights, batch, first_panel, panels, totals[0], form, target)
            elif weights.layout == "columns":
                _by_columns(x, weights, weights.values[batch, first:], count, room, form)
            else:
                _by_lines(x, weights, weights.values[batch, :, first:], count, room, form)
            for panel in v.loop(panels):
                own, place = weights.of_panel(batch, first_panel + panel), panel * form.width
                for write in writers(out, batch, first + place, finish, rows, own, form):
                    for row in v.loop(x.shape[0]):
                        write(row, totals[row, Span(place, form.width)])


def _by_panels(
    x: View,
    weights: Weights,
    batch: Vec,
    first_panel: Vec,
    count: Vec,
    totals: View,
    form: Format,
    target: Target,
) -> None:
    """Several panels at once give several streams from memory, and hide each sum's latency."""
    line_bytes = form.line * toolkit.bits(weights.values.dtype) // 8
    panel_bytes = weights.values.strides[1]
    for first, together in v.runs(count, *sorted({form.panels_for_one_row, 1}, reverse=True)):
        panels = [first_panel + first + k for k in range(together)]
        owns = [weights.of_panel(batch, panel) for panel in panels]
        so_far = v.Tile(together, v.constant(0, form.arithmetic.sums, form.width))
        for run in runs(weights, form):
            streams = [weights.lines(batch, panel, form)[run.first_step :] for panel in panels]
            loads = [loader(*pair, run, form, target) for pair in zip(streams, owns, strict=True)]

            # Near its end, a stream goes on in the panel that will take its place.
            is_ending = (run.first_step + run.steps // 2) * line_bytes + _LOOKAHEAD > panel_bytes
            ahead = _LOOKAHEAD + v.where(is_ending, (together - 1) * panel_bytes, 0)
            load = functools.partial(_joined_lines, streams, loads, ahead)
            sums = sums_of_run([x[run.start :]] * form.arithmetic.rows, load, run, form, *owns)
            for k, part in enumerate(v.split(sums[0], form.width)):
                so_far[k] = added(so_far[k], part, owns[k], run, form)
        for k, total in enumerate(so_far):
            totals[Span((first + k) * form.width, form.width)] = total


def _joined_lines(
    streams: Sequence[View], loads: Sequence[Callable[[Vec], Vec]], ahead: Vec, step: Vec
) -> Vec:
    for lines in streams:
        length: Any = lines.shape[1]
        lines.prefetch(step, Span(0, length), ahead=ahead)
    return v.join(*(load(step) for load in loads))


def _by_columns(
    x: View, weights: Weights, matrix: View, count: Vec, room: View, form: Format
) -> None:
    """Squares of weights are transposed in registers. Two take turns, to hide a sum's latency."""
    side, dtype, totals, sums = form.lanes, form.arithmetic.sums, room[0], room[1]
    is_short = weights.depth <= 8 * side  # so that the next columns are needed soon
    ahead = v.where(is_short, 4 * side * matrix.strides[0], 2 * side * matrix.strides[1])
    for left_edge in v.loop(0, count, 2 * side):
        pair, stop = Span(left_edge, 2 * side), v.at_most(left_edge + 2 * side, count)
        for row in v.loop(x.shape[0]):
            totals[row, pair] = sums[row, pair] = 0
        for run in runs(weights, form):
            for span in v.over(run.length, side):
                terms = x[:, run.start + span.start :]
                if span.count is not None:  # a term beyond the end is 0·0, which changes nothing
                    terms = v.stack(dtype, FEW_ROWS, side)
                    for row in v.loop(x.shape[0]):
                        terms[row, Span(0, side)] = x[row, span + run.start]
                for first in v.loop(left_edge, stop, side):
                    columns = [v.at_most(first + k, count - 1) for k in range(side)]
                    for k in columns:
                        matrix.prefetch(k, run.start + span.start, ahead=ahead)
                    square = v.transpose([matrix[k, span + run.start].to(dtype) for k in columns])
                    for row in v.loop(x.shape[0]):
                        part = sums[row, Span(first, side)]
                        for step, line in enumerate(square):
                            part = v.fma(terms[row, step], line, part)
                        sums[row, Span(first, side)] = part
            _end_run(room, x.shape[0], pair)


def _by_lines(
    x: View, weights: Weights, matrix: View, count: Vec, room: View, form: Format
) -> None:
    """A few whole lines at a time are added to sums in memory."""
    lanes, totals, sums = form.lanes, room[0], room[1]
    ahead = v.where(count < 256, 2 * _LINES_AT_ONCE * matrix.strides[0], 0)
    for row in v.loop(x.shape[0]):
        for first in v.loop(0, count, lanes):
            sums[row, Span(first, lanes)] = totals[row, Span(first, lanes)] = 0
    for run in runs(weights, form):
        for top, height in v.runs(run.length, _LINES_AT_ONCE, 1):
            depths = [run.start + top + k for k in range(height)]
            for row in v.loop(x.shape[0]):
                terms = [x[row, depth] for depth in depths]
                for span in v.over(count, lanes):
                    part = sums[row, Span(span.start, lanes)]
                    for term, depth in zip(terms, depths, strict=True):
                        part = v.fma(term, matrix[depth, span].to(part.dtype), part)
                    sums[row, Span(span.start, lanes)] = part
                    # The rows share the fetching of the next lines.
                    for k in range(min(height, 3)):
                        matrix.prefetch(depths[-1] + 1 + 3 * row + k, span.start, ahead=ahead)
        for first in v.loop(0, count, lanes):
            _end_run(room, x.shape[0], Span(first, lanes))


def _end_run(room: View, rows: Any, span: Span) -> None:
    for row in v.loop(rows):
        room[0, row, span] += room[1, row, span]
        room[1, row, span] = 0
