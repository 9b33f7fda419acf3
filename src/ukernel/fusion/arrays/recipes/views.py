"""Views of pending values. A slice of an elementwise step is that step on slices."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.fusion.arrays import joins
from ukernel.fusion.arrays.proxies import Proxy
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.graph import promotion, table
from ukernel.fusion.graph.calls import Rule
from ukernel.fusion.graph.steps import COSTLY, rearranged
from ukernel.runtime.fast_path import placeholder

REARRANGE = Rule(promotion.rearranged, rearranged)

_MAX_SLICED_COST = 144  # of the steps that a slice is pushed through, by recursion
_WHOLE = slice(None)
_ARRAYS = (Lazy, np.ndarray)
_BYTE = np.dtype(np.uint8)


def of_axes(trace: Tracer, x: Proxy, function: Callable[[Any], Any]) -> Any:
    """`function(x)`, which only moves axes, adds them or drops those of length 1."""
    shape = x.value.shape
    if len(shape) > 8 or not shape:
        return NotImplemented
    probe = placeholder([1 if n == 1 else axis + 2 for axis, n in enumerate(shape)], _BYTE)
    try:
        seen = function(probe)
    except (TypeError, ValueError, IndexError):  # which NumPy will raise again, of the real array
        return NotImplemented
    if seen is probe:
        return x
    order = [None if n == 1 else n - 2 for n in seen.shape]
    return _view(trace, x, x.source(), order, function) if order else NotImplemented


def indexed(trace: Tracer, x: Proxy, index: tuple[Any, ...]) -> Any:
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
        try:
            box = _Box.of(slices, value.shape)
        except (TypeError, ValueError):  # NumPy has its own words for these
            return NotImplemented
        if 0 in box.shape or not _is_better_sliced(value, box, trace.threshold):
            return NotImplemented
        value = _sliced(trace, value, box, {})
    return _view(trace, x, value, order, operator.itemgetter(index))


def _view(trace: Tracer, x: Proxy, source: Any, order: Sequence[int | None], function: Any) -> Any:
    if trace.has_data and x.source() is not x.value:  # it had to be computed after all
        return NotImplemented
    if type(source) is not Lazy:
        source = Lazy.at_hand(source, source.shape, source.dtype)
    if list(order) != list(range(len(source.shape))):
        moved = trace.apply(REARRANGE, [source], (("order", tuple(order)),))
        if moved is NotImplemented:
            return moved
        source = moved.value
    return trace.view(x, source, function)


def complex_part(trace: Tracer, z: Proxy, part: Callable[[Any], Any]) -> Any:
    """`np.real` or `np.imag`."""
    if z.dtype.kind != "c":
        return z if part is np.real and z.ndim else NotImplemented
    result = trace.apply(table.PARTS[part], [z])
    is_a_view = type(result) is Proxy and trace.has_data
    return trace.view(z, result.value, part) if is_a_view else result


class _Box(NamedTuple):
    """A slice for each axis, and the shape that they leave."""

    slices: tuple[slice, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, slices: Sequence[slice], shape: Sequence[int]) -> "_Box":
        return cls(tuple(slices), tuple(map(len, map(operator.getitem, map(range, shape), slices))))


def _is_better_sliced(value: Lazy, box: _Box, threshold: int) -> bool:
    """Slicing a step takes Python as long as storing `threshold` bytes takes a loop.

    And a stencil on a costly value would compute it once for each neighbour.
    """
    if value.cost > _MAX_SLICED_COST:
        return False
    is_repeated = 2 * math.prod(box.shape) > value.size and value.cost >= COSTLY
    return value.is_broadcast or (not is_repeated and value.nbytes >= value.cost * threshold)


def _sliced(trace: Tracer, source: Any, box: _Box, done: dict[Any, Any]) -> Any:
    """A part of an array or a value, with as many axes. `done` has those that were found so far."""
    array = source if type(source) is np.ndarray else source.array
    key = id(source), id(box)
    if key not in done:
        part = _pushed(trace, source, box, done) if array is None else array[box.slices]
        done[key] = part, source, box  # which keeps their identities apart
    return done[key][0]


def _pushed(trace: Tracer, value: Lazy, box: _Box, done: dict[Any, Any]) -> Any:
    call, slices = value.call, box.slices
    if call is None and all(each.step in (None, 1) for each in slices):
        corner = tuple(-each.indices(n)[0] for each, n in zip(slices, value.shape, strict=True))
        return joins.joined([value], [corner], box.shape, value.order)
    if call is None or not (call.is_elementwise or call.rule is REARRANGE):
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
    result.saving *= result.size / value.size
    trace.load += call.cost + 1
    return result
