"""The kernel language: write a kernel once, in Python, and get it for every target.

A `body` is an elementwise function of vectors, and a `kernel` one of whole rows. A `routine` has
its own loops over arrays, and is called by a plan. The built-in `simd` backend is written with
these names, as any other backend can be.

The transcendental functions take any float, are within 4 ULP, and have C99's special values, unless
they say otherwise. 16-bit floats are computed in float32.

`HALF_ARITHMETIC`, `BYTE_TABLES`, `BYTE_DOT_PRODUCTS` and `BYTE_MATRICES` are the capabilities of
the built-in `Target`s. `Int` and `Bool` annotate a plan's sizes and conditions.
"""

from ukernel.codegen.control import Variable, usually, when
from ukernel.codegen.conversions import in_any_order
from ukernel.codegen.instructions import nearest, scale_by_any_power_of_two
from ukernel.codegen.lanes import (
    any_lane,
    fold,
    instruction,
    join,
    lane,
    lowest_bit,
    mask_bits,
    reinterpret,
    split,
    transpose,
)
from ukernel.codegen.operations import (
    at_least,
    at_most,
    bitwise_count,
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
from ukernel.codegen.spans import Span
from ukernel.codegen.targets import (
    BYTE_DOT_PRODUCTS,
    BYTE_MATRICES,
    BYTE_TABLES,
    HALF_ARITHMETIC,
    Intrinsic,
    Target,
)
from ukernel.codegen.values import Vec, where
from ukernel.codegen.views import View
from ukernel.core.sizes import (
    Bool,
    Int,
    estimate,
    is_open,
    known,
    least,
    maybe,
    most,
    negated,
    select,
    surely,
)
from ukernel.core.strided import Strided
from ukernel.vector.formula import Formula, Lookup, OfParameters, OfQuantization, Unrolled
from ukernel.vector.functions.angles import arccos, arcsin, arctan, arctan2
from ukernel.vector.functions.exponential import (
    coarse_tanh,
    cosh,
    exp,
    exp2,
    expm1,
    sigmoid,
    sinh,
    softplus,
    tanh,
    whole_part,
)
from ukernel.vector.functions.gaussian import erf, gelu, gelu_tanh, normal_tail
from ukernel.vector.functions.logarithm import log, log1p, log2, log10, logaddexp
from ukernel.vector.functions.powers import power
from ukernel.vector.functions.roots import cbrt, hypot
from ukernel.vector.functions.trigonometry import cos, sin, tan
from ukernel.vector.inlining import formula_of
from ukernel.vector.planner import Planner, run_plan
from ukernel.vector.plans import add_plans
from ukernel.vector.registration import Rows, add_rows, body, plain, targets
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.reductions import (
    argmax,
    argmin,
    first,
    kept,
    length,
    max,
    mean,
    min,
    only_where,
    position,
    sum,
)
from ukernel.vector.rowwise.rows import RowPlan, kernel
from ukernel.vector.statements import (
    Tile,
    as_long_as,
    constant,
    lane_numbers,
    loop,
    over,
    runs,
    stack,
)

__all__ = [
    "BYTE_DOT_PRODUCTS",
    "BYTE_MATRICES",
    "BYTE_TABLES",
    "HALF_ARITHMETIC",
    "Bool",
    "Formula",
    "Int",
    "Intrinsic",
    "Lookup",
    "OfParameters",
    "OfQuantization",
    "Planner",
    "RowPlan",
    "Rows",
    "Span",
    "Strided",
    "Target",
    "Tile",
    "Unrolled",
    "Variable",
    "Vec",
    "View",
    "add_plans",
    "add_rows",
    "any_lane",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "argmax",
    "argmin",
    "as_long_as",
    "at_least",
    "at_most",
    "bitwise_count",
    "body",
    "cbrt",
    "clamp",
    "coarse_tanh",
    "constant",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "estimate",
    "exp",
    "exp2",
    "expm1",
    "first",
    "floor",
    "fma",
    "fold",
    "formula_of",
    "gelu",
    "gelu_tanh",
    "hypot",
    "in_any_order",
    "instruction",
    "is_open",
    "isnan",
    "join",
    "kept",
    "kernel",
    "known",
    "lane",
    "lane_numbers",
    "least",
    "length",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "loop",
    "lowest_bit",
    "mask_bits",
    "max",
    "maximum",
    "maybe",
    "mean",
    "min",
    "minimum",
    "most",
    "nearest",
    "negated",
    "normal_tail",
    "only_where",
    "over",
    "plain",
    "polynomial",
    "position",
    "power",
    "reinterpret",
    "rint",
    "routine",
    "run_plan",
    "runs",
    "saturating_add",
    "saturating_subtract",
    "scale_by_any_power_of_two",
    "select",
    "sigmoid",
    "sin",
    "sinh",
    "softplus",
    "split",
    "sqrt",
    "stack",
    "sum",
    "surely",
    "tan",
    "tanh",
    "targets",
    "transpose",
    "trunc",
    "usually",
    "when",
    "where",
    "whole_part",
    "widen",
]
