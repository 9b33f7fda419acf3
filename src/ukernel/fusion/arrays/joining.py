"""The recipes for NumPy's calls that put arrays together from pieces, such as `roll` and `pad`.

Each gives a join, which a loop can read piece by piece: see `joins`.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.fusion.arrays import joins
from ukernel.fusion.arrays.proxies import ARRAY_CLASSES, Pack, source_of_array, unwrapped
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy, is_in_c_order, strides_of
from ukernel.fusion.graph import promotion, table
from ukernel.fusion.graph.calls import Rule
from ukernel.fusion.graph.nodes import NUMBERS

ALL = slice(None)
#: The length of an axis that a loop takes apart in registers, such as a pixel's channels.
SHORT = 4
_MAX_PIECES = 16

_INTERLEAVED = Rule(
    promotion.interleaved, lambda places, *arrays: np.stack(arrays, -1), "C", is_one_pass=True
)


def listed(arrays: Any) -> list[Any]:
    """The items of a list, a tuple or a pack. Anything else is left to NumPy."""
    items = arrays.items if type(arrays) is Pack else arrays
    if type(items) not in (list, tuple):
        raise TypeError
    return list(map(unwrapped, items))


def is_worth_joining(trace: Tracer, arrays: Sequence[Any]) -> bool:
    """Whether these are arrays of real numbers, and large enough that copying them matters."""
    if not (trace.has_data and all(type(x) in ARRAY_CLASSES and x.size for x in arrays)):
        return False
    is_large = sum(x.nbytes for x in arrays) >= trace.threshold
    return is_large and all(x.ndim and x.dtype.kind in "fiub" and x.dtype.isnative for x in arrays)


def _are_joinable(trace: Tracer, arrays: Sequence[Any]) -> bool:
    if not (1 < len(arrays) <= _MAX_PIECES and is_worth_joining(trace, arrays)):
        return False
    return all(is_in_c_order(source_of_array(x)) for x in arrays)


def concatenate(trace: Tracer, arrays: Any, /, axis: int = 0) -> Any:
    """`np.concatenate`, of arrays in C order."""
    items, axis = listed(arrays), operator.index(axis)
    return along_an_axis(trace, items, axis) if _are_joinable(trace, items) else NotImplemented


def along_an_axis(trace: Tracer, arrays: Sequence[Any], axis: int) -> Any:
    """The join of these arrays, in C order."""
    dtype, first = np.result_type(*(x.dtype for x in arrays)), arrays[0].shape
    if not -len(first) <= axis < len(first):
        return NotImplemented
    axis %= len(first)
    if {(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in arrays} != {
        (len(first), *first[:axis], *first[axis + 1 :])
    }:
        return NotImplemented
    typed = [x if x.dtype == dtype else trace.apply(*table.astype(x, dtype)) for x in arrays]
    if any(x is NotImplemented for x in typed):
        return NotImplemented
    *starts, length = itertools.accumulate((x.shape[axis] for x in arrays), initial=0)
    corners = [tuple(start if k == axis else 0 for k in range(len(first))) for start in starts]
    shape = (*first[:axis], length, *first[axis + 1 :])
    return trace.proxy(joins.joined(list(map(source_of_array, typed)), corners, shape, None))


def stack(trace: Tracer, arrays: Any, axis: int = 0) -> Any:
    """`np.stack`, of arrays in C order."""
    items, axis = listed(arrays), operator.index(axis)
    if not _are_joinable(trace, items) or len({x.shape for x in items}) > 1:
        return NotImplemented
    ndim = items[0].ndim + 1
    if not -ndim <= axis < ndim:
        return NotImplemented
    if axis % ndim == ndim - 1 and len(items) <= SHORT and len({x.dtype for x in items}) == 1:
        return trace.apply(_INTERLEAVED, [np.arange(len(items), dtype=np.int32), *items])
    index = (*[ALL] * (axis % ndim), None)
    return along_an_axis(trace, [trace.item(x, index) for x in items], axis)


def _stacking(by_rank: dict[int, tuple[Callable[..., Any], int]]) -> Callable[..., Any]:
    """`by_rank` has, for the arrays' number of axes, what joins them and along which axis."""

    def recipe(trace: Tracer, arrays: Any, /) -> Any:
        ranks = {x.ndim if type(x) in ARRAY_CLASSES else 0 for x in listed(arrays)}
        if len(ranks) != 1 or (found := by_rank.get(ranks.pop())) is None:
            return NotImplemented
        join, axis = found
        return join(trace, arrays, axis)

    return recipe


class _Span(NamedTuple):
    """Along one axis, a part of a result: where it starts, its length, and where it is from."""

    start: int
    length: int
    origin: Any


def _roll(trace: Tracer, a: Any, shift: Any, axis: Any = None) -> Any:
    if not is_worth_joining(trace, [a]) or (axis is None and a.ndim != 1):
        return NotImplemented
    axes, shifts = _integers(0 if axis is None else axis), _integers(shift)
    if len(shifts) == 1:
        shifts *= len(axes)
    if len(axes) != len(shifts) or not all(-a.ndim <= k < a.ndim for k in axes):
        return NotImplemented
    moves = [0] * a.ndim
    for k, distance in zip(axes, shifts, strict=True):
        moves[k] = (moves[k] + distance) % a.shape[k]
    if not any(moves):
        return trace.apply(*table.astype(a, a.dtype))

    whole = source_of_array(a)
    if not joins.is_joined(whole):
        whole = trace.materialize(a)
    strides = strides_of(whole)
    order = (
        None if is_in_c_order(whole) else tuple(sorted(range(a.ndim), key=lambda k: -strides[k]))
    )
    spans = [
        [_Span(0, move, origin=n - move), _Span(move, n - move, origin=0)]
        for n, move in zip(a.shape, moves, strict=True)
    ]

    def piece(origin: tuple[int, ...], shape: tuple[int, ...]) -> Any:
        if type(whole) is Lazy:
            return joins.joined([whole], [tuple(-k for k in origin)], shape, order)
        return joins.part_of(whole, origin, shape)

    return trace.proxy(_of_spans(spans, piece, order))


def _integers(given: Any) -> list[int]:
    return list(map(operator.index, given if type(given) in (tuple, list) else [given]))


def _of_spans(spans: Sequence[Sequence[_Span]], piece: Callable[..., Any], order: Any) -> Lazy:
    """The join that has `piece(origins, shape)` for each choice of a span along every axis."""
    pieces, corners = [], []
    for box in itertools.product(*([x for x in along if x.length] for along in spans)):
        corner, shape, origins = zip(*box, strict=True)
        pieces.append(piece(origins, shape))
        corners.append(corner)
    whole = tuple(sum(x.length for x in along) for along in spans)
    return joins.joined(pieces, corners, whole, order)


# For each mode, the slices that give so many elements before an axis of a length, and after it.
_MARGINS: dict[str, Callable[[int, int, int], tuple[Any, Any]]] = {
    "constant": lambda n, before, after: (None, None),
    "edge": lambda n, before, after: (slice(0, 1), slice(n - 1, n)),
    "wrap": lambda n, before, after: (slice(n - before, n), slice(0, after)),
    "reflect": lambda n, before, after: (slice(before, 0, -1), slice(-2, -2 - after, -1)),
    "symmetric": lambda n, before, after: (slice(before - 1, None, -1), slice(-1, -1 - after, -1)),
}


def _pad(trace: Tracer, array: Any, pad_width: Any, mode: Any = "constant", **more: Any) -> Any:
    filler = more.pop("constant_values", 0) if mode == "constant" else 0
    if more or type(filler) not in NUMBERS or mode not in _MARGINS:
        return NotImplemented
    if type(pad_width) not in (*NUMBERS, tuple, list) or not is_worth_joining(trace, [array]):
        return NotImplemented
    try:
        pairs = np.broadcast_to(pad_width, (array.ndim, 2))
    except ValueError:
        return NotImplemented
    if pairs.dtype.kind != "i" or not pairs.any():
        return NotImplemented
    is_narrow = pairs.min() >= 0 and (pairs.max(axis=1) < array.shape).all()
    if not (is_narrow and is_in_c_order(array := trace.materialize(array))):
        return NotImplemented
    constant = np.pad(np.empty(0, array.dtype), (1, 0), constant_values=filler).reshape(())
    spans = []
    for n, (before, after) in zip(array.shape, pairs.tolist(), strict=True):
        first, last = _MARGINS[mode](n, before, after)
        spans.append(
            [_Span(0, before, first), _Span(before, n, ALL), _Span(before + n, after, last)]
        )

    def piece(index: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        part = constant if None in index else array[index]
        return part if part.shape == shape else np.broadcast_to(part, shape)

    return trace.proxy(_of_spans(spans, piece, None))


RECIPES: dict[Any, Callable[..., Any]] = {
    np.concatenate: concatenate,
    np.stack: stack,
    np.vstack: _stacking({1: (stack, 0), 2: (concatenate, 0), 3: (concatenate, 0)}),
    np.hstack: _stacking({1: (concatenate, 0), 2: (concatenate, 1), 3: (concatenate, 1)}),
    np.dstack: _stacking({2: (stack, 2), 3: (concatenate, 2)}),
    np.column_stack: _stacking({1: (stack, 1), 2: (concatenate, 1)}),
    np.roll: _roll,
    np.pad: _pad,
}
