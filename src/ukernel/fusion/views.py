"""Views of pending values. A slice of an elementwise step is that step on slices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.fusion import joins, meanings
from ukernel.fusion.actions import COSTLY, rearranged
from ukernel.fusion.calls import Meaning
from ukernel.fusion.standins import StandIn
from ukernel.fusion.trace import Trace
from ukernel.fusion.values import Value
from ukernel.native.recording import placeholder

REARRANGE = Meaning(meanings.rearranged, rearranged)

_WHOLE = slice(None)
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
    if any(each != _WHOLE for each in slices):
        if not (trace.has_data and order):
            return NotImplemented
        shape = _sliced_shape(value.shape, slices)
        # A stencil on a costly value would compute it once for each neighbour.
        is_most = 2 * math.prod(shape) > value.size
        if 0 in shape or (is_most and value.cost >= COSTLY and not value.is_spread):
            return NotImplemented
        value = _sliced(trace, value, slices, {})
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


def _sliced_shape(shape: Sequence[int], slices: Sequence[slice]) -> tuple[int, ...]:
    return tuple(len(range(*each.indices(n))) for each, n in zip(slices, shape, strict=True))


def _sliced(trace: Trace, source: Any, slices: Sequence[slice], done: dict[Any, Any]) -> Any:
    """A part of an array or a value, with as many axes. `done` has those that were found so far."""
    if type(source) is Value and source.array is not None:
        source = source.array
    if all(each == _WHOLE for each in slices):
        return source
    key = id(source), repr(slices)
    if key not in done:
        done[key] = (
            source,
            source[(*slices,)]
            if type(source) is np.ndarray
            else _pushed(trace, source, slices, done),
        )
    return done[key][1]


def _pushed(trace: Trace, value: Value, slices: Sequence[slice], done: dict[Any, Any]) -> Any:
    call, shape = value.call, _sliced_shape(value.shape, slices)
    bounds = [each.indices(n) for each, n in zip(slices, value.shape, strict=True)]
    if call is None and all(step == 1 for _, _, step in bounds):
        return joins.joined([value], [tuple(-start for start, _, _ in bounds)], shape, value.order)
    part = functools.partial(_sliced, trace, done=done)
    if call is not None and call.meaning is REARRANGE:
        (source,), order = value.sources, dict(call.options)["order"]
        sources = [
            part(
                source,
                [
                    slices[order.index(k)] if k in order else _WHOLE
                    for k in range(len(source.shape))
                ],
            )
        ]
    elif call is not None and call.is_elementwise:
        sources = [
            part(
                x,
                [
                    slices[k] if x.shape[k] == value.shape[k] else _WHOLE
                    for k in range(-len(x.shape), 0)
                ],
            )
            if type(x) in (Value, np.ndarray)
            else x
            for x in value.sources
        ]
    else:
        trace.compute([value])
        return value.array[(*slices,)]
    result = trace.value_of(
        call, sources, [x for x in sources if type(x) in (Value, np.ndarray)], shape
    )
    result.order, result.line = value.order, value.line
    return result
