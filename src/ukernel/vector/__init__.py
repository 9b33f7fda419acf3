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
from ukernel.vector.functions.exponential import coarse_tanh, exp, expm1, sigmoid, softplus, tanh
from ukernel.vector.functions.gaussian import erf, gelu, gelu_tanh, normal_tail
from ukernel.vector.functions.logarithm import log, log1p, log2, log10
from ukernel.vector.functions.powers import power
from ukernel.vector.functions.trigonometry import cos, sin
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
    "coarse_tanh",
    "copysign",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fma",
    "gelu",
    "gelu_tanh",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "maximum",
    "minimum",
    "nearest",
    "normal_tail",
    "polynomial",
    "power",
    "rint",
    "saturating_add",
    "saturating_subtract",
    "sigmoid",
    "sin",
    "softplus",
    "sqrt",
    "tanh",
    "trunc",
    "usually",
    "where",
    "widen",
]
