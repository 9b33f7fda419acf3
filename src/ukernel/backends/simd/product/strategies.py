"""The table that chooses how a product is computed. The first strategy that suits it is taken.

All of them give the same bits, so the choice may depend on any size. Where sizes are open, each
condition that may hold is a branch on the tape, and its strategy's code is built at `configure`.
"""

from collections.abc import Callable
from typing import NamedTuple

from ukernel.backends.simd.product import few_rows, few_sums, tiles
from ukernel.backends.simd.product.few_rows import MAX_ROWS, MAX_SHORT_DEPTH
from ukernel.backends.simd.product.operands import ProductOperands, has_contiguous_axis
from ukernel.backends.simd.product.weights import COLUMN_MAJOR, PACKED, ROW_MAJOR
from ukernel.toolkit import FLOAT_RUN
from ukernel.vector import Bool, Planner, Strided, Target, least, maybe, select, surely

_MIN_DOT_PRODUCTS = 6  # with fewer, too many lanes would be idle
# A column-major left operand is read in place, if it fills the lanes and the output is narrow.
_MIN_ROWS_TO_TRANSPOSE, _MAX_COLUMNS_TO_TRANSPOSE = 16, 63
_DEPTH_PER_STRIDED_COLUMN = 12  # terms, which repay storing one more column lane by lane
# Up to such a depth, a tile's sums in registers beat whole rows' in memory. Reading a tile's
# weights takes a stream for each term, and the CPU follows only a few streams out of its cache.
_SHALLOW_IN_CACHE, _SHALLOW_OUT_OF_CACHE = 64, 8
_CACHED_WEIGHTS = 1 << 18
_LONG_COLUMN = 8 * FLOAT_RUN  # which has enough runs to fill the lanes
_MAX_OPEN_LONG_COLUMNS = 3  # the code for open sizes transposes the rows again for each column


class Strategy(NamedTuple):
    """`plan` may assume that `suits` holds, and that no earlier strategy's condition does."""

    name: str
    suits: Callable[[ProductOperands, Target], Bool]
    plan: Callable[[Planner, ProductOperands], None]


def plan_product(planner: Planner, product: ProductOperands) -> None:
    """Add a product to a plan, by the first strategy that suits it."""
    conditions = ((each, each.suits(product, planner.target)) for each in STRATEGIES)
    for strategy in planner.first_of(conditions):
        strategy.plan(planner, product)


def _plan_transposed(planner: Planner, product: ProductOperands) -> None:
    """Lanes run along the columns, so this makes them run along the rows."""
    plan_product(planner, product.transposed(planner))


def _changes_in_a_loop(product: ProductOperands, target: Target) -> Bool:
    return product.max_shape is not None


def _is_batch_of_dot_products(product: ProductOperands, target: Target) -> Bool:
    has_epilogue = any(step is not None for step in product.epilogue)
    if has_epilogue or not product.is_plain or product.layout == PACKED or product.is_transposed:
        return False
    if not maybe(product.columns == 1):
        return False
    return (product.columns == 1) & (product.rows == 1) & (product.batch >= _MIN_DOT_PRODUCTS)


def _has_column_major_left(product: ProductOperands, target: Target) -> Bool:
    left = product.left
    if not (_can_swap(product) and isinstance(left, Strided)):
        return False
    if maybe(left.strides[2] == left.itemsize) or not surely(left.strides[1] == left.itemsize):
        return False
    is_narrow = product.columns <= least(product.depth - 1, _MAX_COLUMNS_TO_TRANSPOSE)
    return (product.rows >= _MIN_ROWS_TO_TRANSPOSE) & is_narrow


def _has_one_integer_column(product: ProductOperands, target: Target) -> Bool:
    if not (_can_swap(product) and product.arithmetic.is_integer):
        return False
    if not (isinstance(product.left, Strided) and has_contiguous_axis(product.left)):
        return False  # since it must be copied anyway
    return (product.columns == 1) & (product.rows > 1)


def _can_swap(product: ProductOperands) -> bool:
    """Whether the right operand could be the left one of a product of any number of rows."""
    return product.right_quant is None and product.layout != PACKED and not product.is_transposed


def _has_few_columns(product: ProductOperands, target: Target) -> Bool:
    is_few = product.columns <= min(MAX_ROWS, target.lanes(product.arithmetic.sums) // 2)
    if product.is_transposed or not product.is_plain or not maybe(is_few):
        return False
    is_deep = product.depth > _DEPTH_PER_STRIDED_COLUMN * (product.columns - 1)
    return is_few & (product.rows > MAX_ROWS) & is_deep


def _has_many_rows(product: ProductOperands, target: Target) -> Bool:
    if product.layout == PACKED:
        return product.rows > 1
    return product.rows > MAX_ROWS if product.is_plain else True


def _is_packed(product: ProductOperands, target: Target) -> Bool:
    return product.layout == PACKED


def _is_shallow(product: ProductOperands, target: Target) -> Bool:
    if product.layout != ROW_MAJOR or not maybe(product.depth <= _SHALLOW_IN_CACHE):
        return False
    is_cached = product.depth * product.columns <= _CACHED_WEIGHTS
    return product.depth <= select(is_cached, _SHALLOW_IN_CACHE, _SHALLOW_OUT_OF_CACHE)


def _has_one_long_column(product: ProductOperands, target: Target) -> Bool:
    right = product.right
    if not isinstance(right, Strided) or not maybe(product.columns == 1):
        return False
    is_contiguous = right.strides[2] == right.itemsize
    return (product.columns == 1) & is_contiguous & (product.depth >= _LONG_COLUMN)


def _has_short_columns(product: ProductOperands, target: Target) -> Bool:
    right, depth = product.right, product.depth
    if product.layout != COLUMN_MAJOR or product.copies_right or not isinstance(right, Strided):
        return False
    if not (maybe(depth <= MAX_SHORT_DEPTH) and surely(right.strides[1] == depth * right.itemsize)):
        return False
    return (depth > 0) & (depth <= MAX_SHORT_DEPTH)


def _has_few_long_columns(product: ProductOperands, target: Target) -> Bool:
    """Whether a run in each lane takes under half the transposing of a column in each lane."""
    if product.layout != COLUMN_MAJOR:
        return False
    lanes, streams = target.lanes(product.arithmetic.sums), few_rows.COLUMNS_AT_ONCE
    groups = (product.depth - 1) // (lanes * FLOAT_RUN) + 1
    by_squares = groups * FLOAT_RUN * (product.rows + product.columns)
    by_columns = ((product.columns - 1) // streams + 1) * streams * product.depth // lanes
    is_quicker = (product.depth > 0) & (2 * by_squares <= by_columns)
    if surely(is_quicker) or not maybe(is_quicker):
        return is_quicker
    return is_quicker & (product.columns <= _MAX_OPEN_LONG_COLUMNS)


def _is_column_major(product: ProductOperands, target: Target) -> Bool:
    return product.layout == COLUMN_MAJOR


def _is_narrow(product: ProductOperands, target: Target) -> Bool:
    return product.columns <= target.lanes(product.arithmetic.sums)


def _always(product: ProductOperands, target: Target) -> Bool:
    return True


STRATEGIES = (
    Strategy("rows that change in a loop", _changes_in_a_loop, tiles.plan),
    Strategy("dot products", _is_batch_of_dot_products, few_sums.plan_dot_products),
    Strategy("column-major left", _has_column_major_left, _plan_transposed),
    Strategy("one integer column", _has_one_integer_column, _plan_transposed),
    Strategy("few columns", _has_few_columns, _plan_transposed),
    Strategy("many rows", _has_many_rows, tiles.plan),
    # The rest have one row of packed weights, or a few rows of plain floats.
    Strategy("packed weights", _is_packed, few_rows.plan_by_panels),
    Strategy("shallow", _is_shallow, tiles.plan),
    Strategy("one long column", _has_one_long_column, few_sums.plan_by_squares),
    Strategy("short columns", _has_short_columns, few_rows.plan_by_short_columns),
    Strategy("few long columns", _has_few_long_columns, few_sums.plan_by_squares),
    Strategy("column-major", _is_column_major, few_rows.plan_by_columns),
    Strategy("narrow row-major", _is_narrow, few_sums.plan_by_runs),
    Strategy("row-major", _always, few_rows.plan_by_rows),
)
