"""The built-in operators: what each means, what it accepts, and its reference."""

from ukernel.ops import (
    activations,
    arithmetic,
    conversion,
    convolution,
    norms,
    packing,
    pooling,
    products,
    ranges,
    reductions,
    winograd,
)
from ukernel.runtime.operator import Operator

_FAMILIES = (
    arithmetic,
    activations,
    conversion,
    ranges,
    reductions,
    norms,
    products,
    packing,
    winograd,
    convolution,
    pooling,
)
_OPERATORS = {
    name: value
    for family in _FAMILIES
    for name, value in vars(family).items()
    if isinstance(value, Operator)
}

globals().update(_OPERATORS)
__all__ = list(_OPERATORS)
