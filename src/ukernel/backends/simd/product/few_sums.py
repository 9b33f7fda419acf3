"""The product of a few rows and a few columns.

Each of its long sums is a chain, in which a term waits for the one before. But the runs of a sum
are independent, and so are the items of a batch, so these loops keep several of those under way.
"""

import itertools
from collections.abc import Sequence

from ukernel import vector as v
from ukernel.backends.simd.counts import ceil_div
from ukernel.backends.simd.product import few_rows
from ukernel.backends.simd.product.epilogue import whole_or_partial
from ukernel.backends.simd.product.few_rows import MAX_ROWS, ColumnBlock, with_options
from ukernel.backends.simd.product.formats import Format, floats
from ukernel.backends.simd.product.operands import ProductOperands
from ukernel.backends.simd.product.weights import COLUMN_MAJOR, ROW_MAJOR
from ukernel.toolkit import FLOAT_RUN
from ukernel.vector import Planner, Span, Strided, Target, Vec, View, least, surely

_SUMS_AT_ONCE = 8  # which hide the latency of a multiply-add
_NARROW_LANES = 4  # whose partial loads are quicker than a whole register's
_DOT_PRODUCTS_AT_ONCE = 16  # threads divide the batch in multiples of this, to fill their lanes
_TERMS_PER_NANOSECOND = 4


def plan_by_runs(planner: Planner, product: ProductOperands) -> None:
    """Plan a few rows times row-major weights whose columns fit in one register."""
    lanes = planner.target.lanes(product.arithmetic.sums)
    lanes = _NARROW_LANES if surely(product.columns <= _NARROW_LANES) else lanes
    loop = with_options(_by_runs, lanes=lanes)
    few_rows.plan(planner, product, ROW_MAJOR, loop, open_heights=[MAX_ROWS])


def _by_runs(block: ColumnBlock, lanes: int) -> None:
    """Each lane has a column, and each of several registers has a run."""
    rows, depth = block.rows, block.weights.depth
    zeros, columns = v.constant(0, block.form.arithmetic.sums, lanes), Span(0, lanes, block.count)
    totals = block.start_tile(Span(0, lanes))

    def add_runs(starts: Sequence[Vec], length: Vec | int) -> None:
        tiles = [v.Tile(len(rows), zeros) for _ in starts]
        for step in v.loop(length):
            for start, sums in zip(starts, tiles, strict=True):
                line = block.matrix[start + step, columns].to(zeros.dtype)
                for r, row in enumerate(rows):
                    sums[r] = v.fma(row[start + step], line, sums[r])
        for sums, r in itertools.product(tiles, range(len(rows))):
            totals[r] += sums[r]

    for first, together in v.runs(depth // FLOAT_RUN, _SUMS_AT_ONCE // len(rows), 2, 1):
        add_runs([(first + k) * FLOAT_RUN for k in range(together)], FLOAT_RUN)
    add_runs([depth // FLOAT_RUN * FLOAT_RUN], depth % FLOAT_RUN)
    for r, total in enumerate(totals):
        block.totals[r, Span(0, lanes)] = total


def plan_by_squares(planner: Planner, product: ProductOperands) -> None:
    """Plan a few rows times a few long, contiguous columns."""
    loop = with_options(_by_squares, keeps_rows=surely(product.columns > 1))
    few_rows.plan(planner, product, COLUMN_MAJOR, loop, open_heights=[1])


def _by_squares(block: ColumnBlock, keeps_rows: bool) -> None:
    """Each lane has a run, so both operands are transposed, a square at a time.

    With `keeps_rows`, the rows are transposed once for all the columns, into the scratch space.
    """
    rows, form, totals = block.rows, block.form, block.totals
    side, whole = form.lanes, Span(0, form.lanes)
    kept = block.scratch.reshaped(len(rows), FLOAT_RUN, side)

    def terms_of(r: int, group: Span, step: Vec) -> list[Vec]:
        if keeps_rows:
            return [kept[r, step + k, whole] for k in range(side)]
        return _square(rows[r], group, step, form)

    for first in v.loop(0, block.count, side):
        for r in range(len(rows)):
            totals[r, Span(first, side)] = block.start(r, Span(first, side))
    for group in v.over(block.weights.depth, side * FLOAT_RUN):
        for r, row in enumerate(rows if keeps_rows else ()):
            for step in v.loop(0, FLOAT_RUN, side):
                for k, terms in enumerate(_square(row, group, step, form)):
                    kept[r, step + k, whole] = terms
        for column in v.loop(block.count):
            sums = v.Tile(len(rows), v.constant(0, form.arithmetic.sums, side))
            for step in v.loop(0, FLOAT_RUN, side):
                weights = _square(block.matrix[column], group, step, form)
                for r in range(len(rows)):
                    for a, b in zip(terms_of(r, group, step), weights, strict=True):
                        sums[r] = v.fma(a, b, sums[r])
            for r, by_run in enumerate(sums):
                in_order = (v.lane(by_run, k) for k in range(side))
                totals[r, column] = sum(in_order, totals[r, column])


def _square(terms: View, group: Span, step: Vec, form: Format) -> list[Vec]:
    """For as many steps as there are lanes, a vector of the term of each run of a group.

    A term beyond the end is 0, which adds nothing.
    """
    side, lines = form.lanes, []
    for run in range(side):
        terms.prefetch(group.start + group.lanes + (step + run) * side)
        place, count = step + run * FLOAT_RUN, None
        if group.count is not None:
            place = v.at_most(place, group.count)
            count = v.at_most(group.count - place, side)
        lines.append(terms[Span(group.start + place, side, count)].to(form.arithmetic.sums))
    return v.transpose(lines)


def plan_dot_products(planner: Planner, product: ProductOperands) -> None:
    """Plan a batch of products of one row and one column, with no epilogue."""
    left, right, batch = product.left, product.right, product.batch
    assert isinstance(left, Strided) and isinstance(right, Strided)
    operands = left.at(1, 0), right.at(1, 0), product.out.at(1, 0).at(1, 0)
    groups = ceil_div(batch, _DOT_PRODUCTS_AT_ONCE)
    nanoseconds = batch * product.depth // _TERMS_PER_NANOSECOND
    for first_group, group_count in planner.shares(groups, nanoseconds):
        first = first_group * _DOT_PRODUCTS_AT_ONCE
        count = least(group_count * _DOT_PRODUCTS_AT_ONCE, batch - first)
        dot_products(planner, *(x.sliced(0, first, count) for x in operands))


@v.routine
def dot_products(left: View, right: View, out: View, *, target: Target) -> None:
    """Both operands are (batch, depth). Each lane has an item of the batch."""
    dtype, (count, depth) = floats(left.dtype).sums, left.shape
    lanes = target.lanes(dtype)
    for first in v.loop(0, count, lanes):
        items = [v.at_most(first + k, count - 1) for k in range(lanes)]
        rows, columns = [left[k] for k in items], [right[k] for k in items]

        def left_terms(span: Span, rows: Sequence[View] = rows) -> list[list[Vec]]:
            return [few_rows.side_by_side(rows, span, dtype)]

        totals = v.Tile(1, v.constant(0, dtype, lanes))
        few_rows.add_side_by_side(totals, left_terms, columns, depth, target)
        for span in whole_or_partial(count - first, lanes):
            out[span + first] = totals[0]
