"""What a backend needs to know about dtypes, and about the built-in operators' parameters."""

from ukernel.core.dtypes import (
    FLOATS,
    HALF_FLOATS,
    INTEGERS,
    Array,
    bits,
    limits,
    short_name,
)
from ukernel.ops.common import ACTIVATION_BOUNDS

__all__ = [
    "ACTIVATION_BOUNDS",
    "FLOATS",
    "HALF_FLOATS",
    "INTEGERS",
    "Array",
    "bits",
    "limits",
    "short_name",
]
