"""Vector bodies for the activations, each named as its operator is.

16-bit floats and quantized data go through the reference's tables, so they need no body here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd import halves
from ukernel.backends.simd.arithmetic import squared_difference
from ukernel.backends.simd.registration import PRIORITY, add_rows
from ukernel.selectors import Selector, cpu, dtype, param
from ukernel.toolkit import (
    ACTIVATIONS,
    FLOATS,
    HALF_FLOATS,
    INTEGERS,
    PER_TENSOR,
    QUANTIZED,
    Activation,
    bits,
    limits,
    rounded_parameters,
    short_name,
)
from ukernel.vector import BYTE_TABLES, Formula, Lookup, Unrolled, Vec

_Body = Callable[..., Vec]
_IMPLEMENTATIONS = v.Rows()
_WIDE_FLOATS = ("float32", "float64")
# The float16 functions that have a body of their own, as well as a lookup table.
_ON_HALVES: list[tuple[uk.Operator[..., Any], _Body, Selector]] = [
    (uk.exp, halves.exp, dtype("float16")),
    (uk.hard_swish, halves.hard_swish, dtype("float16")),
    (uk.sigmoid, halves.sigmoid, dtype("float16")),
    (uk.tanh, halves.tanh, dtype("float16") & param(alpha=1, beta=1)),
]
# With narrower registers than these, a table of 65,536 entries is faster than computing.
_WIDE_REGISTERS = cpu("avx512f")


def _rounded(problem: uk.Problem) -> dict[str, Any]:
    return rounded_parameters(problem.inputs[0], problem.params)


body = functools.partial(
    v.body, registry=_IMPLEMENTATIONS, arguments=_rounded, kind=v.OfParameters, priority=PRIORITY
)


def _finite_if_zero(factor: Vec, x: Vec) -> Vec:
    """x, made finite where `factor` is 0, so that their product is not NaN for an infinity."""
    bound = v.where(factor == 0, float(np.finfo(x.dtype).max), factor * 0 + math.inf)
    return v.clamp(x, -bound, bound)


# The language has these functions as they are.
body(uk.exp, *_WIDE_FLOATS)(v.exp)
body(uk.expm1, *_WIDE_FLOATS)(v.expm1)
body(uk.log, *_WIDE_FLOATS)(v.log)
body(uk.log1p, *_WIDE_FLOATS)(v.log1p)
body(uk.sin, *_WIDE_FLOATS)(v.sin)
body(uk.cos, *_WIDE_FLOATS)(v.cos)
body(uk.erf, *_WIDE_FLOATS)(v.erf)
body(uk.sigmoid, *_WIDE_FLOATS)(v.sigmoid)
body(uk.sqrt, *FLOATS)(v.sqrt)


@body(uk.tanh, *_WIDE_FLOATS, when=param(alpha=1, beta=1))
def tanh(x: Vec, alpha: Vec, beta: Vec) -> Vec:
    return v.tanh(x)


@body(uk.tanh, *_WIDE_FLOATS, when=~param(alpha=1, beta=1))
def tanh_scaled(x: Vec, alpha: Vec, beta: Vec) -> Vec:
    if x.dtype == "float64":
        return alpha * v.tanh(beta * _finite_if_zero(beta, x))
    # In float32, beta·x can underflow, and two more roundings would pass 4 ULP.
    x, alpha, beta = (value.to("float64") for value in (_finite_if_zero(beta, x), alpha, beta))
    return (alpha * v.coarse_tanh(beta * x)).to("float32")


@body(uk.relu, *FLOATS, *INTEGERS)
def relu(x: Vec) -> Vec:
    return v.at_least(x, 0)


@body(uk.relu6, *FLOATS, *INTEGERS)
def relu6(x: Vec) -> Vec:
    return v.clamp(x, 0, 6)


@body(uk.clamp, *FLOATS, *INTEGERS, takes=uk.clamp.new)
def clamp(x: Vec, low: Vec, high: Vec) -> Vec:
    return v.clamp(x, low.to(x.dtype), high.to(x.dtype))


@body(uk.linear, *_WIDE_FLOATS)
def linear(x: Vec, alpha: Vec, beta: Vec) -> Vec:
    return v.fma(alpha, _finite_if_zero(alpha, x), beta)


@body(uk.abs, *FLOATS, *INTEGERS, name="abs")
def absolute(x: Vec) -> Vec:
    return abs(v.at_least(x, -limits(x.dtype)[1]) if x.is_signed else x)


@body(uk.square, *FLOATS, *INTEGERS)
def square(x: Vec) -> Vec:
    return x * x if x.is_float else squared_difference(x, x - x, saturate=True)


@body(uk.leaky_relu, *_WIDE_FLOATS)
def leaky_relu(x: Vec, alpha: Vec) -> Vec:
    return v.where(x > 0, x, alpha * _finite_if_zero(alpha, x))


@body(uk.elu, *_WIDE_FLOATS)
def elu(x: Vec, alpha: Vec) -> Vec:
    result = v.Variable(x)
    with v.when(v.any_lane(~(x >= 0))):
        result.value = v.where(x >= 0, x, alpha * v.expm1(x))
    return result.value


@body(uk.softplus, *_WIDE_FLOATS)
def softplus(x: Vec) -> Vec:
    if x.dtype == "float64":
        return v.at_least(x, 0) + v.log1p(v.exp(-abs(x)))
    return v.softplus(x)


@body(uk.swish, *_WIDE_FLOATS)
def swish(x: Vec, alpha: Vec) -> Vec:
    gate = v.sigmoid(alpha * _finite_if_zero(alpha, x))
    return gate * v.where(gate == 0, v.copysign(1, x), x)


@body(uk.hard_swish, *_WIDE_FLOATS)
def hard_swish(x: Vec) -> Vec:
    return v.at_least(x, -3) * (v.clamp(x + 3, 0, 6) * (1 / 6))


@body(uk.gelu, *_WIDE_FLOATS, takes=uk.gelu.new)
def gelu(x: Vec, approximate: str) -> Vec:
    return v.gelu_tanh(x) if approximate == "tanh" else v.gelu(x)


def look_up(x: Vec, table: Callable[[Vec], Vec]) -> Vec:
    return table(x)


def interpolate(q: Vec, start: Callable[[Vec], Vec], end: Callable[[Vec], Vec]) -> Vec:
    """The high 9 bits of q choose an interval of the table, and the low 7 a point within it."""
    index = (q >> 7) + 256
    first, last = start(index), end(index)
    rise = v.widen(last - first) * v.widen(q & 127)
    return first + ((rise + 64) >> 7).wrap("int16")


def _unrolled(function: _Body, problem: uk.Problem) -> Formula:
    return Unrolled(function)


def _tabulated(activation: Activation, problem: uk.Problem) -> Formula:
    return Formula(look_up, table=Lookup(activation.table(problem)))


def _interpolated(activation: Activation, problem: uk.Problem) -> Formula:
    entries = activation.entries(problem)
    return Formula(interpolate, start=Lookup(entries[:-1]), end=Lookup(entries[1:]))


def register(registry: uk.Registry) -> None:
    _IMPLEMENTATIONS.add_to(registry)
    for operator, on_halves, when in _ON_HALVES:
        formula = functools.partial(_unrolled, on_halves)
        add_rows(registry, operator, f"f16_{operator.name}", when, formula, prefer=_WIDE_REGISTERS)
    for operator, activation in ACTIVATIONS.items():
        _register_tables(registry, operator, activation)


def _register_tables(
    registry: uk.Registry, operator: uk.Operator[..., Any], activation: Activation
) -> None:
    if activation.interpolates_int16:
        name, when = f"qi16_{operator.name}_interpolated", dtype("int16") & PER_TENSOR
        formula = functools.partial(_interpolated, activation)
        add_rows(registry, operator, name, when, formula, prefer=_WIDE_REGISTERS)
    formula = functools.partial(_tabulated, activation)
    if not activation.exact:
        for half in HALF_FLOATS:
            name = f"{short_name(half)}_{operator.name}_lut"
            add_rows(registry, operator, name, dtype(half), formula)
    for codes in QUANTIZED:
        name, when = f"q{short_name(codes)}_{operator.name}_lut", dtype(codes) & PER_TENSOR
        capabilities = [BYTE_TABLES] if bits(codes) == 8 else []
        add_rows(registry, operator, name, when, formula, capabilities=capabilities)
