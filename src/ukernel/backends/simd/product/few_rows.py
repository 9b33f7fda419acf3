"""The product of a few rows, whose speed is that of reading the weights.

Packing the weights would gain nothing, so there is a loop for each layout, which reads them in the
order in which they lie. Here is the routine around those loops, and the loops for many columns.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.counts import ceil_div
from ukernel.backends.simd.product.chunks import MAX_COLUMNS, Chunks
from ukernel.backends.simd.product.epilogue import Epilogue, row_writers
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.left import LeftBlock
from ukernel.backends.simd.product.operands import ProductOperands
from ukernel.backends.simd.product.runs import (
    LineLoader,
    line_loader,
    runs,
    sums_of_run,
    with_run_added,
)
from ukernel.backends.simd.product.weights import (
    COLUMN_MAJOR,
    PACKED,
    ROW_MAJOR,
    PackedWeights,
    WeightViews,
    lines_of,
    panel_of,
)
from ukernel.toolkit import CACHE_LINE, FLOAT_RUN
from ukernel.vector import Planner, Span, Target, Tile, Vec, View, known, maybe

MAX_ROWS = 4
MAX_SHORT_DEPTH = 8  # up to which each depth has code of its own
COLUMNS_AT_ONCE = 16  # of column-major weights; more would evict each other at some strides

_LINES_AT_ONCE = 8  # of row-major weights
_SHORT_LINE = 256  # columns; below that, lines further down are prefetched
_LOOKAHEAD = 4096  # bytes
_UNCACHED_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class ColumnBlock:
    """What a loop is given. It adds the products of `rows` and `count` columns to `totals`.

    `matrix` has those columns of one batch item's weights, unless these are packed. `totals` and
    `scratch` each have a line for each row, with room for a whole last vector.
    """

    rows: Sequence[View]
    weights: WeightViews
    matrix: View
    batch: Vec
    first_panel: Vec
    count: Vec
    totals: View
    scratch: View
    is_uncached: Vec
    form: Format
    target: Target

    def start(self, row: int, columns: Span) -> Vec:
        """The totals before this slab's first term."""
        if self.weights.slab is None:
            return v.constant(0, self.totals.dtype, columns.lanes)
        return v.where(self.weights.slab.terms_before == 0, 0, self.totals[row, columns])

    def start_tile(self, columns: Span) -> Tile:
        """The same for all the rows, in registers."""
        tile = v.Tile(len(self.rows), v.constant(0, self.totals.dtype, columns.lanes))
        for row in range(len(self.rows)):
            tile[row] = self.start(row, columns)
        return tile


@functools.cache
def with_options(loop: Callable[..., None], **options: Hashable) -> Callable[[ColumnBlock], None]:
    """Bind a loop's options. Equal options give the same function, and so the same code."""
    return functools.partial(loop, **options)


def plan(
    planner: Planner,
    product: ProductOperands,
    layout: str,
    loop: Callable[[ColumnBlock], None],
    open_heights: Sequence[int],
) -> None:
    """Plan a product around one loop.

    A known number of rows gets code of its own. An open one gets code only for the `open_heights`,
    since each takes time to compile. The highest of those is repeated if there are more rows.
    """
    if isinstance(product.right, PackedWeights):
        form = product.right.form
    else:
        lanes = planner.target.lanes(product.arithmetic.sums)
        form = Format(product.arithmetic, MAX_ROWS, max(COLUMNS_AT_ONCE // lanes, 1), lanes)
    # After transposing, the few rows are what were the weights, which are best read once.
    chunks = Chunks(planner, product, form, layout, reads_any_left=product.is_transposed)
    exact_height = known(product.rows)
    *lower, highest = open_heights if exact_height is None else [exact_height]
    weight_count = product.batch * product.columns * product.depth

    for chunk in chunks:
        line = form.lanes * FLOAT_RUN + MAX_COLUMNS
        workspace = planner.workspace(form.arithmetic.sums, 2, MAX_ROWS, line)
        for left, weights in chunks.slabs(chunk):
            heights = [*((height, product.rows <= height) for height in lower), (highest, True)]
            for height in planner.first_of(heights):
                few_rows(
                    planner,
                    left,
                    weights,
                    chunk.out,
                    chunk.epilogue,
                    workspace,
                    weight_bytes=weight_count * weights.values.itemsize,
                    loop=loop,
                    form=form,
                    height=height,
                    repeats=maybe(product.rows > height),
                )


@v.routine
def few_rows(
    left: LeftBlock[View],
    weights: WeightViews,
    out: View,
    epilogue: Epilogue[View],
    workspace: View,
    weight_bytes: Vec,
    *,
    loop: Callable[[ColumnBlock], None],
    form: Format,
    height: int,
    repeats: bool,
    target: Target,
) -> None:
    """Compute `out`, which is (batch, rows, columns). `weight_bytes` are the whole product's.

    The code is for `height` rows. If there are fewer, the last is read again in their place. There
    may be more only if the loop `repeats`.
    """
    totals, scratch, (batches, rows, columns) = workspace[0], workspace[1], out.shape
    block_columns = MAX_COLUMNS // form.width * form.width
    for batch in v.loop(batches):
        x, matrix = left.values[batch], weights.values[batch]
        if weights.layout != PACKED:
            x = x.loading(lambda term: term.to(form.arithmetic.sums))
        for first in v.loop(0, columns, block_columns):
            count, first_panel = v.at_most(columns - first, block_columns), first // form.width
            for top in v.loop(0, rows, height) if repeats else [v.constant(0, "int64")]:
                block = ColumnBlock(
                    rows=[x[v.at_most(top + row, rows - 1)] for row in range(height)],
                    weights=weights,
                    matrix=matrix[:, first:] if weights.layout == ROW_MAJOR else matrix[first:],
                    batch=batch,
                    first_panel=first_panel,
                    count=count,
                    totals=totals[top:],
                    scratch=scratch,
                    is_uncached=weight_bytes >= _UNCACHED_BYTES,
                    form=form,
                    target=target,
                )
                loop(block)
            panels = ceil_div(count, form.width)
            if weights.slab is not None:
                panels = v.where(weights.slab.terms_after == 0, panels, 0)
            for index in v.loop(panels):
                panel = panel_of(weights, batch, first_panel + index)
                place = index * form.width
                for write in row_writers(out, batch, first + place, epilogue, left, panel, form):
                    for row in v.loop(rows):
                        write(row, totals[row, Span(place, form.width)])


def plan_by_panels(planner: Planner, product: ProductOperands) -> None:
    """Plan one row times packed weights of any kind."""
    plan(planner, product, PACKED, _by_panels, open_heights=[1])


def _by_panels(block: ColumnBlock) -> None:
    """Several panels at once give several streams from memory, and hide each sum's latency."""
    weights, form, (x,) = block.weights, block.form, block.rows
    line_bytes = form.line * toolkit.bits(weights.values.dtype) // 8
    panel_bytes = weights.values.strides[1]
    count = ceil_div(block.count, form.width)
    for first, together in v.runs(count, form.panels_for_one_row, 1):
        indices = [block.first_panel + first + k for k in range(together)]
        panels = [panel_of(weights, block.batch, index) for index in indices]
        places = [Span((first + k) * form.width, form.width) for k in range(together)]
        totals = [v.Variable(block.start(0, place)) for place in places]
        for run in runs(weights, form):
            streams = [lines_of(weights, block.batch, k, form)[run.first_step :] for k in indices]
            loaders = [
                line_loader(lines, panel, run, form, block.target)
                for lines, panel in zip(streams, panels, strict=True)
            ]
            # Near its end, a stream prefetches from the panel that will take its place.
            is_ending = (run.first_step + run.steps // 2) * line_bytes + _LOOKAHEAD > panel_bytes
            ahead = _LOOKAHEAD + v.where(is_ending, (together - 1) * panel_bytes, 0)
            load = functools.partial(_joined_lines, streams, loaders, form.line, ahead)
            rows = [x[run.start :]] * form.arithmetic.rows
            sums = v.split(sums_of_run(rows, load, run, form, *panels)[0], form.width)
            for total, part, panel in zip(totals, sums, panels, strict=True):
                total.value = with_run_added(total.value, part, panel, run, form)
        for place, total in zip(places, totals, strict=True):
            block.totals[0, place] = total.value


def _joined_lines(
    streams: Sequence[View], loaders: Sequence[LineLoader], line: int, ahead: Vec, step: Vec
) -> Vec:
    for lines in streams:
        lines.prefetch(step, Span(0, line), ahead=ahead)
    return v.join(*(load(step) for load in loaders))


def plan_by_columns(planner: Planner, product: ProductOperands) -> None:
    """Plan a few rows times column-major weights."""
    plan(planner, product, COLUMN_MAJOR, _by_columns, open_heights=[2])


def _by_columns(block: ColumnBlock) -> None:
    """Each lane has a column, so the weights are transposed in registers."""
    matrix, depth = block.matrix, block.weights.depth
    size = toolkit.bits(matrix.dtype) // 8
    # The CPU follows one stream from memory better than many, so the next columns are read as one.
    gap = matrix.strides[0] - depth * size
    prefetches = block.is_uncached & (abs(gap) <= CACHE_LINE)

    def left_terms(first: Vec, span: Span) -> list[list[Vec]]:
        with v.when(prefetches):
            for line in range(0, span.lanes * COLUMNS_AT_ONCE * size, CACHE_LINE):
                ahead = span.start * (COLUMNS_AT_ONCE * size) + line
                matrix.prefetch(first + COLUMNS_AT_ONCE, ahead=ahead)
        return [[row[span.start + step] for step in range(span.lanes)] for row in block.rows]

    for first in v.loop(0, block.count, COLUMNS_AT_ONCE):
        columns = [matrix[v.at_most(first + k, block.count - 1)] for k in range(COLUMNS_AT_ONCE)]
        place = Span(first, COLUMNS_AT_ONCE)
        totals = block.start_tile(place)
        add_side_by_side(totals, functools.partial(left_terms, first), columns, depth, block.target)
        for r, total in enumerate(totals):
            block.totals[r, place] = total


def add_side_by_side(
    totals: Tile,
    left_terms: Callable[[Span], Sequence[Sequence[Vec]]],
    columns: Sequence[View],
    depth: Vec | int,
    target: Target,
) -> None:
    """Add to each row of `totals` its products with contiguous columns, one in each lane.

    `left_terms(span)` gives each row's terms for some steps of the depth.
    """
    dtype = totals[0].dtype
    # Loads of half a register do a part of the transposing.
    piece = min(max(target.lanes(dtype) // 2, 128 // toolkit.bits(dtype)), len(columns))
    for start in v.loop(0, depth, FLOAT_RUN):
        sums = v.Tile(len(totals), v.constant(0, dtype, len(columns)))
        for first, steps in v.runs(v.at_most(depth - start, FLOAT_RUN), piece, 1):
            span = Span(start + first, steps)
            terms = left_terms(span)
            for step, weights in enumerate(side_by_side(columns, span, dtype)):
                for r, row in enumerate(terms):
                    sums[r] = v.fma(row[step], weights, sums[r])
        for r, part in enumerate(sums):
            totals[r] += part


def side_by_side(streams: Sequence[View], span: Span, dtype: str) -> list[Vec]:
    """For each step of a span, a vector that has every stream's term."""
    pieces = [stream[span] for stream in streams]
    return v.transpose([v.join(*pieces[k :: span.lanes]).to(dtype) for k in range(span.lanes)])


def plan_by_short_columns(planner: Planner, product: ProductOperands) -> None:
    """Plan a few rows times short columns that follow each other with no gap."""
    depth = known(product.depth)
    depths = tuple(range(1, MAX_SHORT_DEPTH + 1)) if depth is None else (depth,)
    loop = with_options(_by_short_columns, depths=depths)
    plan(planner, product, COLUMN_MAJOR, loop, open_heights=[1])


def _by_short_columns(block: ColumnBlock, depths: Sequence[int]) -> None:
    """A vector's worth of columns is loaded as one piece of memory, and shuffled into steps."""
    lanes, dtype, count = block.form.lanes, block.form.arithmetic.sums, block.count
    flat = block.matrix.reshaped(count * block.weights.depth)
    # The last few columns are copied, so that each depth needs code only for whole vectors.
    last_columns, whole = v.stack(flat.dtype, lanes * MAX_SHORT_DEPTH), count - count % lanes
    rest = flat[whole * block.weights.depth :]
    for span in v.over(rest.shape[0], lanes):
        last_columns[Span(span.start, lanes)] = rest[span]

    for depth in depths:
        with v.when(block.weights.depth == depth):
            terms = [[row[step] for step in range(depth)] for row in block.rows]
            for first in v.loop(0, count, lanes):
                source = flat[first * depth :].unless(first == whole, last_columns)
                parts = Span(0, lanes * depth).parts(lanes)
                piece = v.join(*(source[part].to(dtype) for part in parts))
                for r, row in enumerate(terms):
                    sums = v.constant(0, dtype, lanes)
                    for step, term in enumerate(row):
                        sums = v.fma(term, piece.pick(range(step, lanes * depth, depth)), sums)
                    block.totals[r, Span(first, lanes)] = sums + 0  # which turns −0 into 0


def plan_by_rows(planner: Planner, product: ProductOperands) -> None:
    """Plan a few rows times row-major weights."""
    plan(planner, product, ROW_MAJOR, _by_rows, open_heights=[1, MAX_ROWS])


def _by_rows(block: ColumnBlock) -> None:
    """A few whole lines of the weights at a time are added to sums in memory."""
    rows, matrix, count, lanes = block.rows, block.matrix, block.count, block.form.lanes
    totals, sums = block.totals, block.scratch
    terms_fit_in_registers = len(rows) * _LINES_AT_ONCE <= lanes
    at_once = _LINES_AT_ONCE if terms_fit_in_registers else _LINES_AT_ONCE // 2
    ahead = v.where(count < _SHORT_LINE, 2 * _LINES_AT_ONCE * matrix.strides[0], 0)
    for first in v.loop(0, count, lanes):
        for r in range(len(rows)):
            totals[r, Span(first, lanes)] = block.start(r, Span(first, lanes))
            sums[r, Span(first, lanes)] = 0
    for run in runs(block.weights, block.form):
        for top, height in v.runs(run.length, at_once, 1):
            steps = [run.start + top + k for k in range(height)]
            terms = [[row[step] for step in steps] for row in rows]
            for span in v.over(count, lanes):
                lines = [matrix[step, span].to(sums.dtype) for step in steps]
                for r, row in enumerate(terms):
                    part = sums[r, Span(span.start, lanes)]
                    for term, line in zip(row, lines, strict=True):
                        part = v.fma(term, line, part)
                    sums[r, Span(span.start, lanes)] = part
                for k in range(min(height, 3)):
                    matrix.prefetch(steps[-1] + 1 + k, span.start, ahead=ahead)
        for first in v.loop(0, count, lanes):
            for r in range(len(rows)):
                totals[r, Span(first, lanes)] += sums[r, Span(first, lanes)]
                sums[r, Span(first, lanes)] = 0
