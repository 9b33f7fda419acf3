"""Views of pending values. A slice of an elementwise step is that step on slices."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.fusion.arrays import joins
from ukernel.fusion.arrays.proxies import StandIn
from ukernel.fusion.arrays.trace import Trace
from ukernel.fusion.arrays.values import Value
from ukernel.fusion.graph import promotion
from ukernel.fusion.graph.calls import Rule
from ukernel.fusion.graph.steps import COSTLY, rearranged
from ukernel.runtime.fast_path import placeholder

REARRANGE = Rule(promotion.rearranged, rearranged)

_WHOLE = slice(None)
_ARRAYS = (Value, np.ndarray)
_BYTE = np.dtype(np.uint8)


def of_axes(trace: Trace, x: StandIn, function: Callable[[Any], Any]) -> Any:
    """`function(x)`, which only moves axes, adds them or drops those of length 1."""
    shape = x.value.shape
    if len(shape) > 8 or not shape:
        return NotImplemented
    probe = placeholder([1 if n == 1 else axis + 2 for axis, n in enumerate(shape)], _BYTE)
    try:
        seen = function(probe)
    except Exception:  # which NumPy will raise again, of the real array
        return NotImplemented
    if seen is probe:
        return x
    order = [None if n == 1 else n - 2 for n in seen.shape]
    return _view(trace, x, x.source(), order, function) if order else NotImplemented


def indexed(trace: Trace, x: StandIn, index: tuple[Any, ...]) -> Any:
    """`x[index]`, for an index of integers, slices, `None` and an ellipsis."""
    value, order = x.source(), []
    slices: list[slice] = []
    ndim, taken = len(value.shape), sum(item is not None and item is not ... for item in index)
    if taken > ndim or index.count(...) > 1 or not ndim:
        return NotImplemented
    at = index.index(...) if ... in index else len(index)
    for item in (*index[:at], *[_WHOLE] * (ndim - taken), *index[at + 1 :]):
        if item is None or type(item) is slice:
            order.append(None if item is None else len(slices))
            slices += [] if item is None else [item]
        elif trace.has_data and -(length := value.shape[len(slices)]) <= item < length:
            slices.append(slice(item % length, item % length + 1))
        else:
            return NotImplemented
    if slices.count(_WHOLE) < ndim:
        if not (trace.has_data and order):
            return NotImplemented
        box = _Box.of(slices, value.shape)
        if 0 in box.shape or not (value.is_spread or _is_better_sliced(value, box, trace.least)):
            return NotImplemented
        value = _sliced(trace, value, box, {})
    return _view(trace, x, value, order, operator.itemgetter(index))


def _view(trace: Trace, x: StandIn, source: Any, order: Sequence[int | None], function: Any) -> Any:
    if trace.has_data and x.source() is not x.value:  # it had to be computed after all
        return NotImplemented
    if type(source) is not Value:
        source = Value.at_hand(source, source.shape, source.dtype)
    if list(order) != list(range(len(source.shape))):
        moved = trace.apply(REARRANGE, [source], (("order", tuple(order)),))
        if moved is NotImplemented:
            return moved
        source = moved.value
    x.has_views = True
    return StandIn(trace, source, x, function)


class _Box(NamedTuple):
    """A slice for each axis, and the shape that they leave."""

    slices: tuple[slice, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, slices: Sequence[slice], shape: Sequence[int]) -> "_Box":
        return cls(tuple(slices), tuple(map(len, map(operator.getitem, map(range, shape), slices))))


def _is_better_sliced(value: Value, box: _Box, least: int) -> bool:
    """Slicing a step takes Python as long as storing `least` bytes takes a loop.

    And a stencil on a costly value would compute it once for each neighbour.
    """
    size = value.size
    is_repeated = 2 * math.prod(box.shape) > size and value.cost >= COSTLY
    return not is_repeated and size * value.dtype.itemsize >= value.cost * least


def _sliced(trace: Trace, source: Any, box: _Box, done: dict[Any, Any]) -> Any:
    """A part of an array or a value, with as many axes. `done` has those that were found so far."""
    array = source if type(source) is np.ndarray else source.array
    key = id(source), id(box)
    if key not in done:
        part = _pushed(trace, source, box, done) if array is None else array[box.slices]
        done[key] = part, source, box  # which keeps their identities apart
    return done[key][0]


def _pushed(trace: Trace, value: Value, box: _Box, done: dict[Any, Any]) -> Any:
    call, slices = value.call, box.slices
    if call is None and all(each.step in (None, 1) for each in slices):
        corner = tuple(-each.indices(n)[0] for each, n in zip(slices, value.shape, strict=True))
        return joins.joined([value], [corner], box.shape, value.order)
    if call is None or not (call.is_elementwise or call.meaning is REARRANGE):
        trace.compute([value])
        return value.array[slices]

    def part(x: Any) -> Any:
        if call.is_elementwise and x.shape == value.shape:
            return _sliced(trace, x, box, done)
        if call.is_elementwise:
            own = [
                slices[k] if x.shape[k] == value.shape[k] else _WHOLE
                for k in range(-len(x.shape), 0)
            ]
        else:
            own = [
                slices[call.axes.index(k)] if k in call.axes else _WHOLE
                for k in range(len(x.shape))
            ]
        return (
            x if own.count(_WHOLE) == len(own) else _sliced(trace, x, _Box.of(own, x.shape), done)
        )

    # A step is younger than its sources, so these are made first.
    sources = [part(x) if type(x) in _ARRAYS else x for x in value.sources]
    result = value.twin()
    result.sources, result.shape = sources, box.shape
    trace.load += call.cost + 1
    return result
