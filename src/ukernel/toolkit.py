"""What a backend needs to know about dtypes, and about the built-in operators' parameters."""

from ukernel.core.dtypes import (
    CODES,
    FLOATS,
    HALF_FLOATS,
    INTEGERS,
    NARROW_INTEGERS,
    QUANTIZED,
    Array,
    bits,
    limits,
    short_name,
)
from ukernel.ops.arithmetic import WIDE_NUMBERS
from ukernel.ops.common import ACTIVATION_BOUNDS
from ukernel.ops.conversion import BY_BLOCK, quantized_input, scale_and_zero
from ukernel.ops.linear import FLOAT_RUN
from ukernel.ops.products import dense_in_numpy
from ukernel.ops.unary import ACTIVATIONS, PER_TENSOR, Activation, rounded_parameters

__all__ = [
    "ACTIVATIONS",
    "ACTIVATION_BOUNDS",
    "BY_BLOCK",
    "CODES",
    "FLOATS",
    "FLOAT_RUN",
    "HALF_FLOATS",
    "INTEGERS",
    "NARROW_INTEGERS",
    "PER_TENSOR",
    "QUANTIZED",
    "WIDE_NUMBERS",
    "Activation",
    "Array",
    "bits",
    "dense_in_numpy",
    "limits",
    "quantized_input",
    "rounded_parameters",
    "scale_and_zero",
    "short_name",
]
