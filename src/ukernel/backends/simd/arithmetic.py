"""Vector bodies for the operators on two inputs. One body serves floats and integers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.conversion import dequantizing, quantizing
from ukernel.backends.simd.registration import add_rows
from ukernel.selectors import Selector, dtype, quantized
from ukernel.toolkit import (
    FLOATS,
    INTEGERS,
    NARROW_INTEGERS,
    QUANTIZED,
    WIDE_NUMBERS,
    bits,
    limits,
    short_name,
)
from ukernel.vector import Formula, Unrolled, Vec, plain

_Body = Callable[..., Vec]


def add(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    return v.saturating_add(a, b) if saturate else a + b


def subtract(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    return v.saturating_subtract(a, b) if saturate else a - b


def multiply(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    if not saturate:
        return a * b
    if bits(a.dtype) < 32 or a.lanes is None:
        return _saturated_product(a, b)
    # Most factors fit in half of the bits, and then their product cannot overflow.
    half = bits(a.dtype) // 2
    offset = 1 << (half - 1) if a.is_signed else 0  # moves such factors into the low half
    doubt = ((a + offset) | (b + offset)).view(f"uint{2 * half}") >> half
    if half == 32:  # few targets multiply 64 bits, but all can widen a product of 32
        narrow = a.dtype.replace("64", "32")
        guess = a.wrap(narrow).wrap(a.dtype) * b.wrap(narrow).wrap(a.dtype)
    else:
        guess = a * b
    return v.usually(doubt, guess, lambda: _saturated_product(a, b))


def _saturated_product(a: Vec, b: Vec) -> Vec:
    if bits(a.dtype) < 64:
        return (v.widen(a) * v.widen(b)).to(a.dtype)
    # A product that has wrapped is 2⁶⁴ or more from the true one, which floats can tell.
    wrapped, rough = a * b, a.to("float64") * b.to("float64")
    low, high = limits(a.dtype)
    limit = v.where(rough < 0, low, v.constant(high, a.dtype))
    return v.where(abs(rough - wrapped.to("float64")) > 2.0**63, limit, wrapped)


def divide(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    if a.is_float:
        return a / b
    # No target divides integers. A float with twice the digits never rounds across a whole number.
    exact = "float32" if bits(a.dtype) <= 16 else "float64"
    floored = v.floor(a.to(exact) / b.to(exact)).to(a.dtype)
    if a.is_signed and not saturate:
        floored = v.where(b == -1, -a, floored)
    return v.where(b == 0, 0, floored)


def minimum(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    return v.minimum(a, b)


def maximum(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    return v.maximum(a, b)


def squared_difference(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    if not saturate:
        return (a - b) * (a - b)
    _, highest = limits(a.dtype)
    distance = v.maximum(a, b) - v.minimum(a, b)
    overflows = distance.view(f"uint{bits(a.dtype)}") > math.isqrt(highest)
    return v.where(overflows, highest, distance * distance)


def prelu(a: Vec, b: Vec, saturate: bool = False) -> Vec:
    return v.where(a > 0, a, multiply(a, b, saturate))


def with_a_wide_number(a: Vec, b: Vec, operate: _Body, dtype: str, weak: int) -> Vec:
    """Operate on integers of `dtype` and a number that it cannot hold, which is input `weak`."""
    number, integers = (b, a) if weak else (a, b)
    if number.is_float:
        return operate(a.to(number.dtype), b.to(number.dtype)).to(dtype)
    # Clipping the number below changes nothing: it saturates the same results either way.
    if operate is multiply and dtype.startswith("u"):
        return multiply(a.to(dtype), b.to(dtype), saturate=True)
    wide = f"int{2 * bits(dtype)}"
    if operate is multiply:
        reach = -limits(dtype)[0]
        return (integers.to(wide) * v.clamp(number.to(wide), -reach, reach)).to(dtype)
    return operate(a.to(wide), b.to(wide), saturate=True).to(dtype)


def requantized(
    a: Vec, b: Vec, real_a: _Body, real_b: _Body, operate: _Body, to_codes: _Body
) -> Vec:
    """Dequantize both inputs, operate on their real values, and quantize the result."""
    return to_codes(operate(real_a(a), real_b(b)))


def folded_sum(a: Vec, b: Vec, gain_a: Vec, gain_b: Vec, offset: Vec) -> Vec:
    """A sum of codes, with all scales and zero points folded into two gains and an offset."""
    steps = v.fma(a.to("float32"), gain_a, v.fma(b.to("float32"), gain_b, offset))
    return v.nearest(steps).to(a.dtype)


# Each operator's body, and the integers that it takes.
_BODIES: dict[uk.Operator[..., Any], tuple[_Body, tuple[str, ...]]] = {
    uk.add: (add, INTEGERS),
    uk.subtract: (subtract, INTEGERS),
    uk.multiply: (multiply, INTEGERS),
    uk.divide: (divide, NARROW_INTEGERS),
    uk.minimum: (minimum, INTEGERS),
    uk.maximum: (maximum, INTEGERS),
    uk.squared_difference: (squared_difference, INTEGERS),
    uk.prelu: (prelu, INTEGERS),
}
_SIGNS = {uk.add: 1, uk.subtract: -1}

# Up to this gain, float32's rounding stays under 0.02 of a step, folded or not.
_MAX_GAIN = 128


def _scales(problem: uk.Problem) -> list[Any]:
    return [info.quant.scale if info.quant else None for info in problem.operands]


def _can_fold(problem: uk.Problem) -> bool:
    a, b, out = scales = _scales(problem)
    ordinary = all(isinstance(scale, float) and 1e-30 < scale < 1e30 for scale in scales)
    return ordinary and bool(a + b <= _MAX_GAIN * out)


_FOLDABLE = Selector(
    f"input scales that sum to at most {_MAX_GAIN} output scales",
    _can_fold,
    lambda problem: f"given {', '.join(str(info.quant or 'plain') for info in problem.operands)}",
)


def _plain(body: _Body, problem: uk.Problem) -> Formula:
    is_integer = problem.output.dtype_name in INTEGERS
    return Formula(body, saturate=is_integer and problem.params["overflow"] == "saturate")


def _widened(body: _Body, problem: uk.Problem) -> Formula:
    weak = [info.weak for info in problem.inputs].index(True)
    return Formula(with_a_wide_number, operate=body, dtype=problem.output.dtype_name, weak=weak)


def _power(problem: uk.Problem) -> Formula:
    # Its steps wait for each other, and two registers of float32 leave the CPU half idle.
    return Formula(v.power) if problem.output.dtype_name == "float64" else Unrolled(v.power)


def _requantized(body: _Body, problem: uk.Problem) -> Formula:
    real_a, real_b = map(dequantizing, problem.inputs)
    to_codes = quantizing(problem.output)
    return Formula(requantized, real_a=real_a, real_b=real_b, operate=body, to_codes=to_codes)


def _folded(sign: int, problem: uk.Problem) -> Formula:
    quants: list[Any] = [info.quant for info in problem.operands]
    a, b, out = quants
    gain_a, gain_b = np.float32(a.scale / out.scale), np.float32(sign * b.scale / out.scale)
    offset = np.float32(
        out.zero_point - a.zero_point * float(gain_a) - b.zero_point * float(gain_b)
    )
    return Formula(folded_sum, gain_a=gain_a, gain_b=gain_b, offset=offset)


def register(registry: uk.Registry) -> None:
    for name in FLOATS:
        add_rows(registry, uk.power, f"{short_name(name)}_power", plain(name), _power)
    for operator, (body, integers) in _BODIES.items():
        _register_plain(registry, operator, body, integers)
        _register_quantized(registry, operator, body)


def _register_plain(
    registry: uk.Registry, operator: uk.Operator[..., Any], body: _Body, integers: tuple[str, ...]
) -> None:
    for each in FLOATS + integers:
        name, formula = f"{short_name(each)}_{operator.name}", functools.partial(_plain, body)
        capabilities = [v.HALF_ARITHMETIC] if each == "float16" else []
        add_rows(registry, operator, name, plain(each), formula, capabilities=capabilities)
    if "wide_numbers" in operator.new:
        for each in NARROW_INTEGERS:
            name = f"{short_name(each)}_{operator.name}_wide"
            when = dtype(each, operand="out") & WIDE_NUMBERS
            add_rows(registry, operator, name, when, functools.partial(_widened, body))


def _register_quantized(
    registry: uk.Registry, operator: uk.Operator[..., Any], body: _Body
) -> None:
    for codes in QUANTIZED:
        name, when = f"q{short_name(codes)}_{operator.name}", dtype(codes) & quantized()
        if operator in _SIGNS and bits(codes) == 8:
            folded = functools.partial(_folded, _SIGNS[operator])
            add_rows(registry, operator, f"{name}_folded", when & _FOLDABLE, folded)
            when &= ~_FOLDABLE  # the two may differ at a tie, so no problem matches both
        add_rows(registry, operator, name, when, functools.partial(_requantized, body))
