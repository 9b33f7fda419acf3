"""NumPy's calls that are written with views, joins and other steps."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays import joins
from ukernel.fusion.arrays.proxies import Pack, StandIn
from ukernel.fusion.arrays.trace import COPY, Trace
from ukernel.fusion.arrays.values import Value, is_in_c_order, strides_of
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.graph import promotion, reductions
from ukernel.fusion.graph.bodies import body_of
from ukernel.fusion.graph.calls import Options, Rule
from ukernel.fusion.graph.nodes import NUMBERS, Node, Number

_ARRAYS = (np.ndarray, StandIn)
_SHORT = 4  # the depth of a product, or the length of a gathered row, that is done in a loop
_MOST_PIECES = 16
_ALL = slice(None)

_C_COPY = Rule(promotion.astype, lambda x, **how: x.astype(order="C", **how), "C")
_GATHER = Rule(promotion.gathered, lambda table, *indices: table[indices], "C")
_LOWEST, _HIGHEST = (
    Rule(functools.partial(reductions.reducing, meaning), function)
    for meaning, function in ((reductions.lowest, np.min), (reductions.highest, np.max))
)


def on_a_source(recipe: Callable[..., Any]) -> Callable[..., Any]:
    """For a recipe that has nothing to do unless its array is pending."""

    def checked(trace: Trace, a: Any, *args: Any, **keywords: Any) -> Any:
        is_pending = type(a) is StandIn and type(a.source()) is Value
        return recipe(trace, a, *args, **keywords) if is_pending else NotImplemented

    return checked


@functools.lru_cache(1024)
def meaning_of(function: np.ufunc) -> Rule | None:
    """Another library's ufunc may do anything."""
    homes = np, sys.modules.get("scipy.special")
    if not any(getattr(home, function.__name__, None) is function for home in homes):
        return None

    def build(*operands: Any, output: int | None = None, dtype: Any = None) -> Any:
        result = promotion.ufunc(function, *operands, dtype=dtype)
        return result if output is None else result[output]

    def one_output(*operands: Any, output: int, **options: Any) -> Any:
        return function(*operands, **options)[output]

    return Rule(build, function if function.nout == 1 else one_output)


def is_known(function: np.ufunc) -> bool:
    return meaning_of(function) is not None


def ufunc_step(
    trace: Trace, function: np.ufunc, operands: Sequence[Any], options: Options = ()
) -> Any:
    """One result of a ufunc."""
    if function is np.power and not options:
        return power(trace, function, *operands)
    if (meaning := meaning_of(function)) is None:
        return NotImplemented
    first = operands[0]
    if issubclass(type(first), np.generic):
        body = body_of(function)
        if body and not body.is_exact:  # a scalar gets the bits that it would in an array
            operands = [np.asarray(first), *operands[1:]]
    return trace.apply(meaning, operands, options)


def _raised(function: Any, base: Any, exponent: Any = None, by: Any = None) -> Node:
    """`by` is an exponent that is part of the chain's structure, with its class."""
    node = promotion.power(function, base, exponent if by is None else Number(by[1]))
    if (
        getattr(getattr(node, "action", None), "function", None) is np.power
        and node.dtype.kind == "i"
    ):
        raise cannot_fuse(
            "an exponent that is an array of signed integers", "NumPy refuses a negative one"
        )
    return node


_POWERS = {
    function: Rule(
        functools.partial(_raised, function),
        lambda base, exponent=None, by=None, f=function: f(base, exponent if by is None else by[1]),
    )
    for function in (operator.pow, np.power)
}
_ANY_POWER = {f: Rule(functools.partial(promotion.power, f), f) for f in _POWERS}


def power(trace: Trace, function: Any, base: Any, exponent: Any) -> Any:
    """`**` or `np.power`."""
    if (
        type(exponent) in (int, float)
        and exponent in promotion.SHORT_POWERS
        and not trace.may_change(exponent)
    ):
        return trace.apply(_POWERS[function], [base], (("by", (type(exponent), exponent)),))
    if trace.has_data:
        return trace.apply(_POWERS[function], [base, exponent])
    return trace.with_exponent(trace.apply(_ANY_POWER[function], [base, exponent]), exponent)


def convert(trace: Trace, a: Any, dtype: Any, order: str = "K", casting: str = "unsafe") -> Any:
    """`astype`, which makes a new array."""
    if order not in ("K", "C") or type(a) not in _ARRAYS:
        return NotImplemented
    return trace.apply(
        COPY if order == "K" else _C_COPY, [a], (("dtype", dtype), ("casting", casting))
    )


def _short_product(a: Node, b: Node) -> Node:
    left = a if b.ndim == 1 else promotion.rearranged(a, [*range(a.ndim - 1), None, a.ndim - 1])
    terms = promotion.ufunc(
        np.multiply, left, b if b.ndim == 1 else promotion.rearranged(b, [1, 0])
    )
    return reductions.reducing(reductions.total, terms, -1)


_PRODUCT = Rule(_short_product, np.matmul, "C")


def matmul(trace: Trace, a: Any, b: Any) -> Any:
    """A product of floats whose depth is short. Any other is quicker in NumPy's BLAS."""
    if type(a) not in _ARRAYS or type(b) not in _ARRAYS or a.ndim < 2 or b.ndim not in (1, 2):
        return NotImplemented
    (*_, depth), (others, *_) = (x.value.shape if type(x) is StandIn else x.shape for x in (a, b))
    is_short = depth is not None and depth == others and depth <= _SHORT
    are_floats = a.dtype.char in "fd" and b.dtype.char in "fd"
    return trace.apply(_PRODUCT, [a, b]) if is_short and are_floats else NotImplemented


def gather(trace: Trace, table: Any, indices: Sequence[Any]) -> Any:
    """`table[indices]`, for arrays of integers. It is here and now that they are checked."""
    sources = [x.source() if type(x) is StandIn else x for x in indices]
    are_integers = all(
        type(x) in (np.ndarray, Value) and x.dtype.kind in "iu" and x.shape for x in sources
    )
    if not (trace.has_data and are_integers and len(indices) <= table.ndim):
        return NotImplemented
    row = table.shape[len(indices) :]
    is_large = max(x.size for x in sources) * 8 >= max(trace.least, 1) and 0 < table.size < 2**31
    if not (
        is_large
        and all(map(_is_in_c_order, sources))
        and len(row) <= 1
        and math.prod(row) <= _SHORT
    ):
        return NotImplemented
    if not (table := trace.real(table)).flags.c_contiguous:
        return NotImplemented
    doubtful = [
        (x, n) for x, n in zip(indices, table.shape, strict=False) if x.dtype != np.uint8 or n < 256
    ]
    bounds = trace.real(
        Pack([trace.apply(end, [x]) for x, _ in doubtful for end in (_LOWEST, _HIGHEST)])
    )
    for (_, length), low, high in zip(doubtful, bounds[::2], bounds[1::2], strict=True):
        if low is NotImplemented or not -length <= int(low) <= int(high) < length:
            return NotImplemented
    if row:
        indices = [
            *(trace.item(x, (..., None)) for x in indices),
            np.arange(row[0], dtype=np.uint8),
        ]
    return trace.apply(_GATHER, [table, *indices])


def _take(trace: Trace, a: Any, indices: Any, axis: Any = None) -> Any:
    is_by_rows = type(a) in _ARRAYS and (axis == 0 or (axis is None and a.ndim == 1))
    return gather(trace, a, [indices]) if is_by_rows else NotImplemented


def listed(arrays: Any) -> Sequence[Any]:
    items = arrays.items if type(arrays) is Pack else arrays
    if type(items) not in (list, tuple):
        raise TypeError
    return items  # type: ignore[no-any-return]


def _is_in_c_order(source: Any) -> bool:
    return source.order is None if type(source) is Value else is_in_c_order(source)


def _can_be_joined(trace: Trace, arrays: Sequence[Any]) -> bool:
    if not (
        trace.has_data
        and 1 < len(arrays) <= _MOST_PIECES
        and all(type(x) in _ARRAYS and x.size for x in arrays)
    ):
        return False
    is_large = sum(x.size * x.itemsize for x in arrays) >= 2 * trace.least
    return is_large and all(x.dtype.kind in "fiub" and x.dtype.isnative for x in arrays)


def _concatenated(trace: Trace, arrays: Sequence[Any], axis: int, order: Any = None) -> Any:
    dtype, first = np.result_type(*(x.dtype for x in arrays)), arrays[0].shape
    if not -len(first) <= axis < len(first):
        return NotImplemented
    axis %= len(first)
    if any(
        x.ndim != len(first) or (*x.shape[:axis], first[axis], *x.shape[axis + 1 :]) != first
        for x in arrays
    ):
        return NotImplemented
    typed = [x if x.dtype == dtype else convert(trace, x, dtype) for x in arrays]
    if any(x is NotImplemented for x in typed):
        return NotImplemented
    *starts, length = itertools.accumulate((x.shape[axis] for x in arrays), initial=0)
    corners = [tuple(start * (k == axis) for k in range(len(first))) for start in starts]
    shape = (*first[:axis], length, *first[axis + 1 :])
    return trace.stand_in(joins.joined(_sources(typed), corners, shape, order))


def _sources(arrays: Sequence[Any]) -> list[Any]:
    return [x.source() if type(x) is StandIn else x for x in arrays]


def concatenate(trace: Trace, arrays: Any, axis: int = 0) -> Any:
    items = listed(arrays)
    if not (
        _can_be_joined(trace, items)
        and all(x.ndim for x in items)
        and all(map(_is_in_c_order, _sources(items)))
    ):
        return NotImplemented
    return _concatenated(trace, items, operator.index(axis))


def _interleaved(channels: Node, *arrays: Node) -> Node:
    """A stack along a new last axis, as a choice by the place on it."""
    result, *others = (promotion.rearranged(x, [*range(x.ndim), None]) for x in arrays)
    for place, other in enumerate(others, 1):
        result = promotion.where(promotion.ufunc(np.equal, channels, Number(place)), other, result)
    return result


_INTERLEAVED = Rule(_interleaved, lambda channels, *arrays: np.stack(arrays, -1), "C")


def stack(trace: Trace, arrays: Any, axis: int = 0) -> Any:
    items = listed(arrays)
    if not _can_be_joined(trace, items) or len({x.shape for x in items}) > 1:
        return NotImplemented
    ndim = items[0].ndim + 1
    if not (ndim > 1 and -ndim <= axis < ndim and all(map(_is_in_c_order, _sources(items)))):
        return NotImplemented
    index = (*[_ALL] * (axis % ndim), None)
    if axis % ndim == ndim - 1 and len(items) <= _SHORT and len({x.dtype for x in items}) == 1:
        return trace.apply(_INTERLEAVED, [np.arange(len(items), dtype=np.int32), *items])
    return _concatenated(trace, [trace.item(x, index) for x in items], axis)


def _stacking(ways: dict[int, tuple[Callable[..., Any], int]]) -> Callable[..., Any]:
    """By the arrays' number of axes, what joins them and along which."""

    def recipe(trace: Trace, arrays: Any) -> Any:
        ranks = {getattr(x, "ndim", 0) for x in listed(arrays)}
        if len(ranks) != 1 or (way := ways.get(ranks.pop())) is None:
            return NotImplemented
        return way[0](trace, arrays, way[1])

    return recipe


def _roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Any:
    if not _can_be_joined(trace, [a, a]) or (axis is None and a.ndim != 1):
        return NotImplemented
    given: Any = axis or 0, shift
    axes, shifts = ([*x] if type(x) in (tuple, list) else [x] for x in given)
    shifts *= len(axes) if len(shifts) == 1 else 1
    if len(axes) != len(shifts) or not all(type(n) is int for n in (*axes, *shifts)):
        return NotImplemented
    if not all(-a.ndim <= k < a.ndim for k in axes):
        return NotImplemented
    whole = _sources([a])[0]
    whole = whole if joins.is_joined(whole) else trace.real(a)
    strides = strides_of(whole)
    order = (
        None if _is_in_c_order(whole) else tuple(sorted(range(a.ndim), key=lambda k: -strides[k]))
    )
    moves = [
        sum(n for n, k in zip(shifts, axes, strict=True) if k % a.ndim == axis) % length
        for axis, length in enumerate(a.shape)
    ]
    if not any(moves):
        return convert(trace, a, a.dtype)
    # Along each axis, where each part starts, its length, and where it goes.
    parts = [
        [(n - move, move, 0), (0, n - move, move)][not move :]
        for n, move in zip(a.shape, moves, strict=True)
    ]
    pieces, corners = [], []
    for box in itertools.product(*parts):
        start, shape, corner = zip(*box, strict=True)
        is_joined = type(whole) is Value
        pieces.append(
            joins.joined([whole], [tuple(-k for k in start)], shape, order)
            if is_joined
            else joins.part_of(whole, start, shape)
        )
        corners.append(corner)
    return trace.stand_in(joins.joined(pieces, corners, a.shape, order))


# For each mode, the slices that give so many elements before an axis of a length, and after it.
_MARGINS: dict[str, Callable[[int, int, int], tuple[Any, Any]]] = {
    "constant": lambda n, before, after: (None, None),
    "edge": lambda n, before, after: (slice(0, 1), slice(n - 1, n)),
    "wrap": lambda n, before, after: (slice(n - before, n), slice(0, after)),
    "reflect": lambda n, before, after: (slice(before, 0, -1), slice(-2, -2 - after, -1)),
    "symmetric": lambda n, before, after: (slice(before - 1, None, -1), slice(-1, -1 - after, -1)),
}


def _pad(trace: Trace, array: Any, pad_width: Any, mode: Any = "constant", **more: Any) -> Any:
    filler = more.pop("constant_values", 0) if mode == "constant" else 0
    if (
        more
        or type(filler) not in NUMBERS
        or mode not in _MARGINS
        or not _can_be_joined(trace, [array] * 2)
    ):
        return NotImplemented
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i" or widths.shape not in ((), (2,), (array.ndim, 2)):
        return NotImplemented
    pairs = np.broadcast_to(widths, (array.ndim, 2)).tolist()
    is_narrow = all(
        0 <= min(pair) <= max(pair) < n for pair, n in zip(pairs, array.shape, strict=True)
    )
    if not (is_narrow and widths.any() and _is_in_c_order(array := trace.real(array))):
        return NotImplemented
    constant = np.empty((), array.dtype)
    constant[()] = filler
    parts = []
    for n, (before, after) in zip(array.shape, pairs, strict=True):
        first, last = _MARGINS[mode](n, before, after)
        parts.append(
            [x for x in ((0, before, first), (before, n, _ALL), (before + n, after, last)) if x[1]]
        )
    pieces, corners = [], []
    for box in itertools.product(*parts):
        corner, shape, index = zip(*box, strict=True)
        piece = constant if None in index else array[index]
        pieces.append(piece if piece.shape == shape else np.broadcast_to(piece, shape))
        corners.append(corner)
    whole = tuple(n + sum(pair) for n, pair in zip(array.shape, pairs, strict=True))
    return trace.stand_in(joins.joined(pieces, corners, whole, None))


def _along(trace: Trace, a: Any, axis: int, start: Any, stop: Any) -> Any:
    return trace.item(a, (*[_ALL] * (axis % a.ndim), slice(start, stop)))


def _diff(trace: Trace, a: Any, n: int = 1, axis: int = -1) -> Any:
    is_small = type(a) is np.ndarray and a.nbytes < trace.least
    if type(a) not in _ARRAYS or is_small or not (0 < n <= 4 and -a.ndim <= axis < a.ndim):
        return NotImplemented
    function = np.not_equal if a.dtype == np.bool_ else np.subtract
    for _ in range(n):
        a = ufunc_step(
            trace, function, [_along(trace, a, axis, 1, None), _along(trace, a, axis, None, -1)]
        )
        if a is NotImplemented:
            break
    return a


def _gradient(trace: Trace, f: Any, *spacings: Any, axis: Any = None) -> Any:
    """At an even spacing."""
    if not _can_be_joined(trace, [f, f]) or f.dtype.char not in "fd" or min(f.shape, default=0) < 3:
        return NotImplemented
    axes = range(f.ndim) if axis is None else [axis]
    steps = spacings * len(axes) if len(spacings) == 1 else spacings or [1.0] * len(axes)
    if len(steps) != len(axes) or not all(type(h) in (int, float) for h in steps):
        return NotImplemented
    if not all(type(k) is int and -f.ndim <= k < f.ndim for k in axes) or not _is_in_c_order(
        f := trace.real(f)
    ):
        return NotImplemented

    def along(k: int, h: float) -> Any:
        differences = [
            ((1, 2), (0, 1), h),
            ((2, None), (None, -2), 2.0 * h),
            ((-1, None), (-2, -1), h),
        ]
        pieces = [
            ufunc_step(
                trace,
                np.divide,
                [
                    ufunc_step(
                        trace,
                        np.subtract,
                        [_along(trace, f, k, *ahead), _along(trace, f, k, *behind)],
                    ),
                    span,
                ],
            )
            for ahead, behind, span in differences
        ]
        return (
            NotImplemented
            if any(x is NotImplemented for x in pieces)
            else _concatenated(trace, pieces, k)
        )

    results = list(map(along, axes, steps))
    if any(x is NotImplemented for x in results):
        return NotImplemented
    return results[0] if len(results) == 1 else Pack(tuple(results))


def outer(trace: Trace, function: np.ufunc, a: Any, b: Any) -> Any:
    """A ufunc's `outer`."""
    if type(a) not in _ARRAYS or type(b) not in _ARRAYS or not (a.ndim and function.nout == 1):
        return NotImplemented
    return ufunc_step(trace, function, [trace.item(a, (..., *[None] * b.ndim)), b])


def _flip(trace: Trace, a: Any, axis: int) -> Any:
    if not -a.ndim <= axis < a.ndim:
        return NotImplemented
    return trace.item(a, (*[_ALL] * (axis % a.ndim), slice(None, None, -1)))


RECIPES: dict[str, Callable[..., Any]] = {
    "concatenate": concatenate,
    "stack": stack,
    "vstack": _stacking({1: (stack, 0), 2: (concatenate, 0), 3: (concatenate, 0)}),
    "hstack": _stacking({1: (concatenate, 0), 2: (concatenate, 1), 3: (concatenate, 1)}),
    "dstack": _stacking({2: (stack, 2), 3: (concatenate, 2)}),
    "column_stack": _stacking({1: (stack, 1), 2: (concatenate, 1)}),
    "roll": _roll,
    "pad": _pad,
    "diff": _diff,
    "gradient": _gradient,
    "flip": on_a_source(_flip),
    "take": _take,
    "dot": matmul,
    "outer": lambda trace, a, b: (
        outer(trace, np.multiply, a, b) if a.ndim == b.ndim == 1 else NotImplemented
    ),
}
