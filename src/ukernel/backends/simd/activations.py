"""Vector bodies for the activations, each named as its operator is.

16-bit floats and quantized data go through the reference's tables, so they need no body here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel import vector as v
from ukernel.backends.simd import halves
from ukernel.backends.simd.arithmetic import squared_difference
from ukernel.backends.simd.rows import add_rows, plain
from ukernel.codegen.targets import BYTE_TABLES
from ukernel.core.dtypes import HALF_FLOATS, QUANTIZED, bits, limits, short_name
from ukernel.core.problem import Problem
from ukernel.ops import activations as ops
from ukernel.ops.unary import ACTIVATIONS, PER_TENSOR, Activation, rounded_parameters
from ukernel.registry.rows import Registry
from ukernel.selectors import Selector, cpu, dtype, param
from ukernel.vector import Formula, Lookup, Vec
from ukernel.vector.formula import Unrolled
from ukernel.vector.rows import native_half

_Body = Callable[..., Vec]
_BODIES: list[tuple[Any, _Body, Selector | None]] = []
_ON_HALVES: list[tuple[Any, _Body, Selector]] = [
    (ops.exp, halves.exp, dtype("float16")),
    (ops.sigmoid, halves.sigmoid, dtype("float16")),
    (ops.tanh, halves.tanh, dtype("float16") & param(alpha=1, beta=1)),
]
_WIDE = cpu("avx512f")  # with narrower registers, the table of 65,536 entries is faster
_LARGEST = float(np.finfo(np.float32).max)


def _body(operator: Any, when: Selector | None = None) -> Callable[[_Body], _Body]:
    def decorate(function: _Body) -> _Body:
        _BODIES.append((operator, function, when))
        return function

    return decorate


def _finite_if_zero(factor: Vec, x: Vec) -> Vec:
    """x, with its infinities reined in where they would turn a product with 0 into NaN."""
    bound = v.where(factor == 0, _LARGEST, factor * 0 + math.inf)
    return v.clamp(x, -bound, bound)


@_body(ops.exp)
def exp(x: Vec) -> Vec:
    return v.exp(x)


@_body(ops.expm1)
def expm1(x: Vec) -> Vec:
    return v.expm1(x)


@_body(ops.log)
def log(x: Vec) -> Vec:
    return v.log(x)


@_body(ops.log1p)
def log1p(x: Vec) -> Vec:
    return v.log1p(x)


@_body(ops.sin)
def sin(x: Vec) -> Vec:
    return v.sin(x)


@_body(ops.cos)
def cos(x: Vec) -> Vec:
    return v.cos(x)


@_body(ops.erf)
def erf(x: Vec) -> Vec:
    return v.erf(x)


@_body(ops.sigmoid)
def sigmoid(x: Vec) -> Vec:
    return v.sigmoid(x)


@_body(ops.tanh, when=param(alpha=1, beta=1))
def tanh(x: Vec, alpha: Vec, beta: Vec) -> Vec:
    return v.tanh(x)


@_body(ops.tanh, when=~param(alpha=1, beta=1))
def tanh_scaled(x: Vec, alpha: Vec, beta: Vec) -> Vec:
    # In float32, beta·x can underflow, and two more roundings would pass 4 ULP.
    x, alpha, beta = (value.to("float64") for value in (_finite_if_zero(beta, x), alpha, beta))
    return (alpha * v.coarse_tanh(beta * x)).to("float32")


@_body(ops.relu)
def relu(x: Vec) -> Vec:
    return v.at_least(x, 0)


@_body(ops.relu6)
def relu6(x: Vec) -> Vec:
    return v.clamp(x, 0, 6)


@_body(ops.clamp)
def clamp(x: Vec, low: Vec, high: Vec) -> Vec:
    return v.clamp(x, low.to(x.dtype), high.to(x.dtype))


@_body(ops.linear)
def linear(x: Vec, alpha: Vec, beta: Vec) -> Vec:
    return v.fma(alpha, _finite_if_zero(alpha, x), beta)


@_body(ops.abs)
def absolute(x: Vec) -> Vec:
    return abs(v.at_least(x, -limits(x.dtype)[1]) if x.is_signed else x)


@_body(ops.square)
def square(x: Vec) -> Vec:
    return x * x if x.is_float else squared_difference(x, x - x, saturate=True)


@_body(ops.sqrt)
def sqrt(x: Vec) -> Vec:
    return v.sqrt(x)


@_body(ops.leaky_relu)
def leaky_relu(x: Vec, alpha: Vec) -> Vec:
    return v.where(x > 0, x, alpha * _finite_if_zero(alpha, x))


@_body(ops.elu)
def elu(x: Vec, alpha: Vec) -> Vec:
    return v.where(x >= 0, x, alpha * v.expm1(x))


@_body(ops.softplus)
def softplus(x: Vec) -> Vec:
    return v.softplus(x)


@_body(ops.swish)
def swish(x: Vec, alpha: Vec) -> Vec:
    gate = v.sigmoid(alpha * _finite_if_zero(alpha, x))
    return gate * v.where(gate == 0, v.copysign(1, x), x)


@_body(ops.hard_swish)
def hard_swish(x: Vec) -> Vec:
    return v.at_least(x, -3) * (v.clamp(x + 3, 0, 6) * (1 / 6))


@_body(ops.gelu)
def gelu(x: Vec, approximate: str) -> Vec:
    return v.gelu_tanh(x) if approximate == "tanh" else v.gelu(x)


# The bodies that have float64's accuracy too.
_IN_FLOAT64 = {exp, expm1, log, log1p, sin, cos, erf, sigmoid, tanh, gelu}


def look_up(x: Vec, table: Callable[[Vec], Vec]) -> Vec:
    return table(x)


def interpolate(q: Vec, start: Callable[[Vec], Vec], end: Callable[[Vec], Vec]) -> Vec:
    index = (q >> 7) + 256
    first, last = start(index), end(index)
    return first + (v.widen(last - first) * v.widen(q & 127) + 64 >> 7).wrap("int16")


def _computed(body: _Body, problem: Problem) -> Formula:
    return Formula(body, **rounded_parameters(problem.inputs[0], problem.params))


def _unrolled(body: _Body, problem: Problem) -> Formula:
    return Unrolled(body)


def _tabulated(activation: Activation, problem: Problem) -> Formula:
    return Formula(look_up, table=Lookup(activation.table(problem)))


def _interpolated(activation: Activation, problem: Problem) -> Formula:
    entries = activation.entries(problem)
    return Formula(interpolate, start=Lookup(entries[:-1]), end=Lookup(entries[1:]))


def register(registry: Registry) -> None:
    for operator, body, condition in _BODIES:
        activation, formula = ACTIVATIONS[operator], functools.partial(_computed, body)
        label = body.__name__ if condition is not None else operator.name
        floats = ["float32", "float64"] if body in _IN_FLOAT64 else ["float32"]
        for name in activation.dtypes if activation.exact else floats:
            when = plain(name) if condition is None else plain(name) & condition
            row = f"{short_name(name)}_{label}"
            add_rows(registry, operator, row, when, formula, specialties=native_half(name))
    for operator, body, when in _ON_HALVES:
        formula = functools.partial(_unrolled, body)
        add_rows(registry, operator, f"f16_{operator.name}", when, formula, prefer=_WIDE)
    for operator, activation in ACTIVATIONS.items():
        if activation.interpolates_int16:
            row, when = f"qi16_{operator.name}_interpolated", dtype("int16") & PER_TENSOR
            formula = functools.partial(_interpolated, activation)
            add_rows(registry, operator, row, when, formula, prefer=_WIDE)
        formula = functools.partial(_tabulated, activation)
        for name in () if activation.exact else HALF_FLOATS:
            add_rows(
                registry, operator, f"{short_name(name)}_{operator.name}_lut", dtype(name), formula
            )
        for name in QUANTIZED:
            row, when = f"q{short_name(name)}_{operator.name}_lut", dtype(name) & PER_TENSOR
            specialties = [BYTE_TABLES] if bits(name) == 8 else []
            add_rows(registry, operator, row, when, formula, specialties=specialties)
