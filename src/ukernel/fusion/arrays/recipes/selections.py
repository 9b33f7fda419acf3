"""Selections by a mask, `x[mask]`, which often need never be made.

A reduction of one reads all of x, and passes over what the mask leaves out. A store of one under
the same mask, into a pending array, is a choice between the old values and the new. Either may come
after elementwise steps, which are then done on all the elements.
"""

import functools
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.fusion.arrays.proxies import ARRAY_CLASSES, Proxy, source_of_array
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy, is_pending, pending_under
from ukernel.fusion.graph import primitives, reductions, savings, table
from ukernel.fusion.graph.calls import Rule
from ukernel.fusion.graph.steps import COSTLY

_MIN_SHARE = 0.25  # of the elements. Below it, selecting them first is quicker.
_MIN_SHARE_IF_COSTLY = 0.75  # where very costly steps would be done on all the elements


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
    return trace.assembled(value)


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
    return credit(trace, result, mask)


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
    if mask is None or (value.cost >= 3 * COSTLY and value.size < _MIN_SHARE_IF_COSTLY * mask.size):
        return None
    for step in sorted(steps, key=lambda x: x.serial):
        trace.gain -= step.saving  # the step on all the elements takes its place
        sources = [wholes.get(x, x) if type(x) is Lazy else x for x in step.sources]
        result = trace.apply(step.call.rule, sources, step.call.options)
        if result is NotImplemented:
            return None
        wholes[step] = source_of_array(result)
    return (wholes[value], mask) if value in wholes else None


def store(trace: Tracer, target: Array, mask: Array, values: Array) -> None:
    """`target[mask] = values`. It writes no other element, which may be another thread's."""
    trace.before_writing(target)
    trace.gain += savings.of_a_mask(mask, by_indices=True)
    primitives.store_selected(target, mask, values)


def credit(trace: Tracer, result: Any, mask: Array) -> Any:
    """A step's result, once the cost model knows that the step spares selecting by this mask."""
    if type(result) is Proxy:
        saving = savings.of_a_mask(mask)
        result.value.saving += saving
        trace.gain += saving
    return result


def _elementwise_steps(value: Lazy) -> set[Lazy]:
    """The pending steps of a value's shape from which only elementwise ones lead to it."""
    steps, wanted = set(), {value}
    for step in reversed(pending_under([value])):
        is_elementwise = step.array is None and step.call and step.call.is_elementwise
        if step in wanted and is_elementwise and step.shape == value.shape:
            steps.add(step)
            wanted.update(x for x in step.sources if type(x) is Lazy)
    return steps
