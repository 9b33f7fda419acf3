"""The product of a few rows, which is bound by memory.

Nothing is gained by copying weights, so they are read in the order in which they lie. The sums are
those of `tiles`, bit for bit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.epilogue import Epilogue, row_writers
from ukernel.backends.simd.product.few_sums import by_runs, by_squares, piece_of, side_by_side
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.left import LeftBlock
from ukernel.backends.simd.product.runs import line_loader, runs, sums_of_run, with_run_added
from ukernel.backends.simd.product.weights import Weights
from ukernel.toolkit import CACHE_LINE, FLOAT_RUN
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

FEW_ROWS = 4
_COLUMNS = 3072  # at a time, so that their sums stay in the first cache
_LOOKAHEAD = 4096  # bytes
_LINES_AT_ONCE = 8
_STREAMS = 16  # columns at once; more would evict each other at some strides
_SHORT = 8  # a depth up to which each has code of its own
_UNCACHED = 16 << 20  # bytes


def plan_few_rows(
    planner: Planner,
    operands: tuple[LeftBlock, Weights, Strided, Epilogue],
    shape: Any,
    form: Format,
) -> None:
    """Plan a part of a product whose whole output has this `shape`."""
    (batch, rows, columns), weights = shape, operands[1]
    way, span, depth = weights.layout, 0, weights.depth
    if way == "column-major":  # whichever transposes fewer vectors
        groups = (depth - 1) // (form.lanes * FLOAT_RUN) + 1
        by_columns = ((columns - 1) // _STREAMS + 1) * _STREAMS * depth // form.lanes
        has_few_sums = 0 < 2 * groups * FLOAT_RUN * (rows + columns) <= by_columns
        if planner.variant("squares", has_few_sums, False):
            way = "one square" if planner.variant("one square", columns == 1, False) else "squares"
        is_short = (
            0 < depth <= _SHORT and weights.values.strides[1] == depth * weights.values.itemsize
        )
        if span := planner.variant("short", int(depth) if is_short else 0, 0):
            way = "short"
    elif way == "row-major" and planner.variant("runs", columns <= form.lanes, False):
        way, span = "runs", planner.variant("narrow", columns <= 4, False) * 4 or form.lanes
    room = planner.workspace(form.arithmetic.sums, 2, FEW_ROWS, form.lanes * FLOAT_RUN + _COLUMNS)
    size = batch * columns * depth * weights.values.itemsize
    height = 1 if way == "packed" else planner.variant("height", int(rows), FEW_ROWS)
    few_rows(planner, *operands, room, size, form=form, way=way, height=height, span=span)


@v.routine
def few_rows(
    rows: LeftBlock,
    weights: Weights,
    out: View,
    epilogue: Epilogue,
    room: View,
    size: Vec,
    *,
    form: Format,
    way: str,
    height: int,
    span: int,
    target: Target,
) -> None:
    """`out` is (batch, rows, columns). Weights are plain floats, or else packed and for one row.

    The code is for a `height` of rows, of which the last stands in for any that are missing. `room`
    has two lines of sums for each. `size` is the bytes of the whole product's weights. `span` is
    the lanes of "runs", or the depth of "short" columns.
    """
    totals, (batches, last, columns) = room[0], out.shape
    for batch in v.loop(batches):
        x, matrix = rows.values[batch], weights.values[batch]
        if way != "packed":
            x = x.loading(lambda term: term.to(form.arithmetic.sums))
        each = [x[v.at_most(v.constant(row, "int64"), last - 1)] for row in range(height)]
        for first in v.loop(0, columns, _COLUMNS):
            count = v.at_most(columns - first, _COLUMNS)
            first_panel, panels = first // form.width, (count + (form.width - 1)) // form.width
            if way == "packed":
                _by_panels(x[0], weights, batch, first_panel, panels, totals[0], form, target)
            elif way == "column-major":
                _by_columns(each, weights, matrix[first:], count, totals, form, size >= _UNCACHED)
            elif way == "short":
                _by_short_columns(each, matrix[first:], count, totals, form, depth=span)
            elif way == "row-major":
                _by_lines(each, weights, matrix[:, first:], count, room, form)
            elif way == "runs":
                by_runs(each, matrix, Span(0, span, count), totals, form)
            else:
                spare = room[1] if way == "squares" else None
                by_squares(each, matrix[first : first + count], totals, spare, form)
            for panel in v.loop(panels):
                own, place = weights.of_panel(batch, first_panel + panel), panel * form.width
                for write in row_writers(out, batch, first + place, epilogue, rows, own, form):
                    for row in v.loop(last):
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
            loads = [
                line_loader(*pair, run, form, target) for pair in zip(streams, owns, strict=True)
            ]

            # Near its end, a stream goes on in the panel that will take its place.
            is_ending = (run.first_step + run.steps // 2) * line_bytes + _LOOKAHEAD > panel_bytes
            ahead = _LOOKAHEAD + v.where(is_ending, (together - 1) * panel_bytes, 0)
            load = functools.partial(_joined_lines, streams, loads, ahead)
            sums = sums_of_run([x[run.start :]] * form.arithmetic.rows, load, run, form, *owns)
            for k, part in enumerate(v.split(sums[0], form.width)):
                so_far[k] = with_run_added(so_far[k], part, owns[k], run, form)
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
    rows: Sequence[View],
    weights: Weights,
    matrix: View,
    count: Vec,
    totals: View,
    form: Format,
    is_large: Vec,
) -> None:
    """Weights are transposed in registers."""
    dtype, size = form.arithmetic.sums, toolkit.bits(matrix.dtype) // 8
    # The CPU follows one stream from memory better than many, so the next columns are read as one.
    gap = matrix.strides[0] - weights.depth * size
    prefetches = is_large & (abs(gap) <= CACHE_LINE)
    for left_edge in v.loop(0, count, _STREAMS):
        columns = [matrix[v.at_most(left_edge + k, count - 1)] for k in range(_STREAMS)]
        so_far = v.Tile(len(rows), v.constant(0, dtype, _STREAMS))
        for run in runs(weights, form):
            sums = v.Tile(len(rows), v.constant(0, dtype, _STREAMS))
            for first, steps in v.runs(run.length, piece_of(form.lanes, dtype), 1):
                span = Span(run.start + first, steps)
                with v.when(prefetches):
                    for line in range(0, steps * _STREAMS * size, CACHE_LINE):
                        ahead = span.start * (_STREAMS * size) + line
                        matrix.prefetch(left_edge + _STREAMS, ahead=ahead)
                for step, terms in enumerate(side_by_side(columns, span, dtype)):
                    for r, row in enumerate(rows):
                        sums[r] = v.fma(row[span.start + step], terms, sums[r])
            for r, part in enumerate(sums):
                so_far[r] += part
        for r, total in enumerate(so_far):
            totals[r, Span(left_edge, _STREAMS)] = total


def _by_short_columns(
    rows: Sequence[View], matrix: View, count: Vec, totals: View, form: Format, depth: int
) -> None:
    """Columns that follow each other with no gap are loaded as one run, and then dealt out."""
    lanes, dtype, flat = form.lanes, form.arithmetic.sums, matrix.reshaped(count * depth)
    terms = [[row[step] for step in range(depth)] for row in rows]
    for span in v.over(count, lanes):
        held = None if span.count is None else span.count * depth
        parts = Span(span.start * depth, lanes * depth, held).parts(lanes)
        run = v.join(*(flat[part].to(dtype) for part in parts))
        for r, own in enumerate(terms):
            sums = v.constant(0, dtype, lanes)
            for step, term in enumerate(own):
                sums = v.fma(term, run.pick(range(step, lanes * depth, depth)), sums)
            totals[r, Span(span.start, lanes)] = sums + 0


def _by_lines(
    rows: Sequence[View], weights: Weights, matrix: View, count: Vec, room: View, form: Format
) -> None:
    """A few whole lines at a time are with_run_added to sums in memory."""
    lanes, totals, sums = form.lanes, room[0], room[1]
    at_once = _LINES_AT_ONCE if len(rows) * _LINES_AT_ONCE <= lanes else _LINES_AT_ONCE // 2
    ahead = v.where(count < 256, 2 * _LINES_AT_ONCE * matrix.strides[0], 0)
    for first in v.loop(0, count, lanes):
        for r in range(len(rows)):
            sums[r, Span(first, lanes)] = totals[r, Span(first, lanes)] = 0
    for run in runs(weights, form):
        for top, height in v.runs(run.length, at_once, 1):
            depths = [run.start + top + k for k in range(height)]
            terms = [[row[depth] for depth in depths] for row in rows]
            for span in v.over(count, lanes):
                lines = [matrix[depth, span].to(form.arithmetic.sums) for depth in depths]
                for r, own in enumerate(terms):
                    part = sums[r, Span(span.start, lanes)]
                    for term, line in zip(own, lines, strict=True):
                        part = v.fma(term, line, part)
                    sums[r, Span(span.start, lanes)] = part
                for k in range(min(height, 3)):
                    matrix.prefetch(depths[-1] + 1 + k, span.start, ahead=ahead)
        for first in v.loop(0, count, lanes):
            for r in range(len(rows)):
                totals[r, Span(first, lanes)] += sums[r, Span(first, lanes)]
                sums[r, Span(first, lanes)] = 0
