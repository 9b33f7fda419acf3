"""Selections by a mask, `x[mask]`, which often need never be made.

A reduction of one reads all of x, and passes over what the mask leaves out. A store of one under
the same mask is a choice between the old values and the new. Either may come after elementwise
steps, which are then done on all the elements.
"""

import functools
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.fusion.arrays.proxies import ARRAY_CLASSES, Proxy, source_of_array
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy, is_pending, pending_under
from ukernel.fusion.graph import reductions, table
from ukernel.fusion.graph.calls import Rule

_MIN_SHARE = 0.25  # of the elements. Below it, selecting them first is quicker.
_CHUNK = 1 << 16  # elements, whose indices stay in the cache
_SHORT_RUN = 12  # elements
_SAVED_PER_ELEMENT = 3.0  # nanoseconds that NumPy takes to select, by a mask with no long runs


def is_a_mask_for(x: Any, index: Any) -> bool:
    """Whether an index is a mask with one element for each of an array's."""
    if type(index) not in ARRAY_CLASSES or index.dtype != np.bool_ or not x.ndim:
        return False
    return bool(source_of_array(index).shape == source_of_array(x).shape)


def selected(trace: Tracer, x: Any, mask: Any) -> Any:
    """`x[mask]`. The mask is computed and counted now, so that the result has a shape."""
    if not (trace.has_data and x.nbytes >= max(trace.threshold, 1) and x.dtype.kind in "fiubc"):
        return NotImplemented
    mask = trace.materialize(mask)
    count = int(np.count_nonzero(mask))
    if count < _MIN_SHARE * mask.size or not x.dtype.isnative:
        return NotImplemented
    value = Lazy((source_of_array(x), mask), (count,), x.dtype)
    value.reach, trace.has_selections = count, True
    trace.arrays_seen[id(mask)] = mask.nbytes + x.nbytes
    return trace.proxy(value)


def _reduction_rule(function: Any) -> Rule:
    def in_numpy(x: Array, mask: Array, count: Array, **options: Any) -> Any:
        return function(x[mask], **options)

    name = function.__name__.removeprefix("a")  # amax and amin
    return Rule(functools.partial(reductions.of_a_subset, name), in_numpy)


_REDUCTIONS = {
    table.REDUCTIONS[function]: _reduction_rule(function)
    for function in (np.sum, np.mean, np.var, np.std, np.max, np.min, np.amax, np.amin)
}


def reduced(trace: Tracer, call: table.Bound) -> Any:
    """A call's result, if it reduces a selection to one number."""
    x = call.operands[0]
    has_no_axis = all(name in ("dtype", "ddof") for name, _ in call.options)
    if call.rule not in _REDUCTIONS or type(x) is not Proxy or not has_no_axis:
        return NotImplemented
    if (found := unselected(trace, x.value)) is None:
        return NotImplemented
    whole, mask = found
    result = trace.apply(_REDUCTIONS[call.rule], [whole, mask, np.array(x.size)], call.options)
    if type(result) is Proxy:
        _credit(trace, result.value, mask)
    return result


def unselected(trace: Tracer, value: Lazy, mask: Array | None = None) -> tuple[Any, Array] | None:
    """An array or a value, and a mask that selects this value from it; or `None` if there are none.

    Given a `mask`, it must be that one.
    """
    wholes: dict[Lazy, Any] = {}
    steps = _elementwise_steps(value)
    for leaf in [value, *(x for step in steps for x in step.sources)]:
        if not getattr(leaf, "shape", ()) or (type(leaf) is Lazy and leaf in steps):
            continue
        if not (is_pending(leaf) and leaf.call is None and leaf.places is None):
            return None
        wholes[leaf], own_mask = leaf.sources
        mask = own_mask if mask is None else mask
        if own_mask is not mask and not np.array_equal(own_mask, mask):
            return None
    for step in sorted(steps, key=lambda x: x.serial):
        sources = [wholes.get(x, x) if type(x) is Lazy else x for x in step.sources]
        result = trace.apply(step.call.rule, sources, step.call.options)
        if result is NotImplemented:
            return None
        wholes[step] = source_of_array(result)
    return (wholes[value], mask) if value in wholes and mask is not None else None


def store(trace: Tracer, target: Array, mask: Array, whole: Any) -> None:
    """`target[mask] = whole[mask]`. It writes no other element, which may be another thread's."""
    trace.before_writing(target)
    if is_pending(whole):
        _credit(trace, whole, mask)
    values = trace.array_of(whole)
    if np.may_share_memory(mask, target):
        mask = mask.copy()
    arrays = target, mask, values
    if np.may_share_memory(values, target) or not all(x.flags.c_contiguous for x in arrays):
        np.copyto(target, values, where=mask)
        return
    for start in range(0, mask.size, _CHUNK):
        sink, chosen, source = (x.reshape(-1)[start : start + _CHUNK] for x in arrays)
        # NumPy copies run by run, which is slow if they are short.
        if np.count_nonzero(chosen[1:] != chosen[:-1]) * _SHORT_RUN > _CHUNK:
            places = np.flatnonzero(chosen)
            sink[places] = source.take(places)
        else:
            np.copyto(sink, source, where=chosen)


def _credit(trace: Tracer, step: Lazy, mask: Array) -> None:
    saving = _SAVED_PER_ELEMENT * mask.size
    step.saving += saving
    trace.gain += saving


def _elementwise_steps(value: Lazy) -> set[Lazy]:
    """The pending steps of a value's shape from which only elementwise ones lead to it."""
    steps, wanted = set(), {value}
    for step in reversed(pending_under([value])):
        is_elementwise = step.array is None and step.call and step.call.is_elementwise
        if step in wanted and is_elementwise and step.shape == value.shape:
            steps.add(step)
            wanted.update(x for x in step.sources if type(x) is Lazy)
    return steps
