"""Write an elementwise kernel once, as a function of vectors, and get it for every target.

The built-in `simd` backend is written with what is here.
"""

from ukernel.codegen.control import usually
from ukernel.codegen.instructions import nearest
from ukernel.codegen.operations import (
    at_least,
    at_most,
    clamp,
    copysign,
    floor,
    fma,
    isnan,
    maximum,
    minimum,
    polynomial,
    rint,
    saturating_add,
    saturating_subtract,
    sqrt,
    trunc,
    widen,
)
from ukernel.codegen.values import Vec, where
from ukernel.vector.formula import Formula, Lookup
from ukernel.vector.functions import exp, expm1, normal_tail, sigmoid, softplus, tanh
from ukernel.vector.rows import add_rows, body

__all__ = [
    "Formula",
    "Lookup",
    "Vec",
    "add_rows",
    "at_least",
    "at_most",
    "body",
    "clamp",
    "copysign",
    "exp",
    "expm1",
    "floor",
    "fma",
    "isnan",
    "maximum",
    "minimum",
    "nearest",
    "normal_tail",
    "polynomial",
    "rint",
    "saturating_add",
    "saturating_subtract",
    "sigmoid",
    "softplus",
    "sqrt",
    "tanh",
    "trunc",
    "usually",
    "where",
    "widen",
]
