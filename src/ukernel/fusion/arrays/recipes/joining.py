"""The recipes for NumPy's calls that put arrays together from pieces, such as `roll` and `pad`.

Each gives a join, which a loop can read piece by piece: see `joins`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.fusion.arrays import joins
from ukernel.fusion.arrays.joins import Corner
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
    nbytes = 0
    for x in map(source_of_array, arrays):
        if type(x) not in (np.ndarray, Lazy) or not (trace.has_data and x.shape and x.size):
            return False
        if x.dtype.kind not in "fiub" or not x.dtype.isnative:
            return False
        nbytes += x.nbytes
    return nbytes >= trace.threshold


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
    return trace.assembled(joins.joined(list(map(source_of_array, typed)), corners, shape, None))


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
    origin: slice | None


class _Tiling(NamedTuple):
    """A result's pieces: one for each choice of a span along every axis."""

    corners: tuple[Corner, ...]
    shapes: tuple[Corner, ...]
    origins: tuple[Any, ...]


def _tiling(spans: Iterable[Sequence[_Span]]) -> _Tiling:
    boxes = itertools.product(*([x for x in along if x.length] for along in spans))
    return _Tiling(*zip(*(zip(*box, strict=True) for box in boxes), strict=True))


def _roll(trace: Tracer, a: Any, shift: Any, axis: Any = None) -> Any:
    if not is_worth_joining(trace, [a]) or (axis is None and a.ndim != 1):
        return NotImplemented
    tiling = _rolled(a.shape, _integers(shift), _integers(0 if axis is None else axis))
    if tiling is None:
        return NotImplemented
    if len(tiling.corners) == 1:
        return trace.apply(*table.astype(a, a.dtype))

    whole, order = source_of_array(a), None
    if not joins.is_joined(whole):
        whole = trace.materialize(a)
    if not is_in_c_order(whole):
        strides = strides_of(whole)
        order = tuple(sorted(range(a.ndim), key=lambda k: -strides[k]))
    if type(whole) is Lazy:
        pieces = [
            joins.joined([whole], [tuple(-x.start for x in origin)], shape, order)
            for origin, shape in zip(tiling.origins, tiling.shapes, strict=True)
        ]
    else:
        pieces = [whole[origin] for origin in tiling.origins]
    return trace.assembled(joins.joined(pieces, tiling.corners, a.shape, order))


@functools.lru_cache(256)
def _rolled(shape: Corner, shifts: tuple[int, ...], axes: tuple[int, ...]) -> _Tiling | None:
    if len(shifts) == 1:
        shifts *= len(axes)
    if len(axes) != len(shifts) or not all(-len(shape) <= k < len(shape) for k in axes):
        return None
    moves = [0] * len(shape)
    for k, distance in zip(axes, shifts, strict=True):
        moves[k] = (moves[k] + distance) % shape[k]
    return _tiling(
        [_Span(0, move, slice(n - move, n)), _Span(move, n - move, slice(0, n - move))]
        for n, move in zip(shape, moves, strict=True)
    )


def _integers(given: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, given if type(given) in (tuple, list) else [given]))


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
        widths = np.asarray(pad_width)
    except ValueError:
        return NotImplemented
    if widths.dtype.kind != "i":
        return NotImplemented
    tiling = _padded(array.shape, widths.shape, tuple(widths.ravel().tolist()), mode)
    if tiling is None or not is_in_c_order(array := trace.materialize(array)):
        return NotImplemented
    constant = np.zeros(1, array.dtype)
    if type(filler) is not int or filler:  # so that it is converted as NumPy would
        constant = np.pad(constant[:0], (1, 0), constant_values=filler)
    pieces = []
    for origin, shape in zip(tiling.origins, tiling.shapes, strict=True):
        if None in origin:
            piece = np.ndarray(shape, array.dtype, constant, strides=[0] * len(shape))
        else:
            piece = array[origin]
        pieces.append(piece if piece.shape == shape else np.broadcast_to(piece, shape))
    whole = tuple(map(operator.add, tiling.corners[-1], tiling.shapes[-1]))
    return trace.assembled(joins.joined(pieces, tiling.corners, whole, None))


@functools.lru_cache(256)
def _padded(shape: Corner, given_as: Corner, widths: tuple[int, ...], mode: str) -> _Tiling | None:
    """The `widths` were given as an array of the shape `given_as`."""
    try:
        pairs = np.broadcast_to(np.reshape(widths, given_as), (len(shape), 2))
    except ValueError:
        return None
    if not (pairs.any() and pairs.min() >= 0 and (pairs.max(axis=1) < shape).all()):
        return None
    spans = []
    for n, (before, after) in zip(shape, pairs.tolist(), strict=True):
        first, last = _MARGINS[mode](n, before, after)
        spans.append(
            [_Span(0, before, first), _Span(before, n, ALL), _Span(before + n, after, last)]
        )
    return _tiling(spans)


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
