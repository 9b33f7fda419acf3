"""The built-in operators: what each means, what it accepts, and its reference."""

from ukernel.ops import activations, arithmetic, conversion, convolution, packing, ranges, winograd
from ukernel.runtime.operator import Operator

_OPERATORS = {
    name: value
    for family in (arithmetic, activations, conversion, ranges, packing, winograd, convolution)
    for name, value in vars(family).items()
    if isinstance(value, Operator)
}

globals().update(_OPERATORS)
__all__ = list(_OPERATORS)
