"""What fusing a step saves over NumPy, in nanoseconds. The figures are rough ones for Zen 1."""

import math
from collections.abc import Mapping

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.tensor_info import Shape
from ukernel.fusion.graph import primitives
from ukernel.fusion.graph.nodes import Computed, Node
from ukernel.fusion.graph.steps import COSTLY, Gather, NumPyCall, Rearrange, Reduce

_CACHED_BYTES = 1 << 19  # up to which NumPy's temporaries stay in the cache, and are reused
_PER_CACHED_BYTE, _PER_BYTE = 0.03, 0.1
# For each element of a costly step, in float32 and otherwise. NumPy has vector code for a few.
_PER_ELEMENT: dict[object, tuple[float, float]] = {
    **dict.fromkeys([np.exp, np.log, np.tanh], (1.2, 3.5)),
    **dict.fromkeys([np.sin, np.cos], (1.2, 8.0)),
    **dict.fromkeys([np.floor_divide, np.remainder, np.fmod], (3.0, 3.0)),
    primitives.raised: (8.0, 12.0),  # NumPy takes a cube as it takes any power
}
_PER_ELEMENT_OTHERWISE = 6.0, 6.0
_PER_CHOICE = 0.8  # of a `where` or a gather
_PER_RUN, _PER_MASKED = 9.0, 0.3  # where NumPy selects by a mask: for each run, and each element
_PER_TERM = 0.1  # of a reduction
_PER_ROW = 8.0  # NumPy starts a new inner loop for each, where it reduces or broadcasts


def of_bytes(nbytes: int) -> float:
    """What is saved by not storing an array."""
    cached = min(nbytes, _CACHED_BYTES)
    return _PER_CACHED_BYTE * cached + _PER_BYTE * (nbytes - cached)


def of_a_step(step: Computed, shapes: Mapping[Node, Shape]) -> float:
    """What is saved by doing a step in a loop, and not storing its result."""
    action, shape = step.action, shapes[step]
    if not action.cost:
        return 0.0
    saving = of_bytes(size_of(shape) * step.dtype.itemsize)
    if isinstance(action, Reduce):
        terms: Node = step.operands[0]
        while isinstance(terms, Computed) and isinstance(terms.action, Rearrange):
            terms = terms.operands[0]
        rows = size_of(shapes[terms][:-1]) if shape else 0
        return saving + _PER_TERM * size_of(shapes[terms]) + _PER_ROW * rows
    if not isinstance(action, NumPyCall | Gather):  # an operator is as quick by itself
        return saving
    if any(shapes[x] not in (shape, ()) for x in step.operands):
        saving += _PER_ROW * size_of(shape[:-1])
    return saving + _per_element(step) * size_of(shape)


def of_a_mask(mask: Array, *, by_indices: bool = False) -> float:
    """What is saved by not selecting with a mask as NumPy does: `by_indices`, or not at all."""
    runs = primitives.count_of_runs(mask)
    if by_indices:
        return _PER_RUN * max(runs - mask.size / primitives.SHORT_RUN, 0)
    return _PER_RUN * runs + _PER_MASKED * mask.size


def size_of(shape: Shape) -> int:
    """The number of elements, with any open size taken as 1."""
    return math.prod(n for n in shape if n is not None)


def _per_element(step: Computed) -> float:
    action = step.action
    if not isinstance(action, NumPyCall) or action.function is np.where:
        return _PER_CHOICE
    if action.cost < COSTLY and action.function not in _PER_ELEMENT:
        return 0.0
    in_float32, otherwise = _PER_ELEMENT.get(action.function, _PER_ELEMENT_OTHERWISE)
    return in_float32 if step.dtype == np.float32 else otherwise
