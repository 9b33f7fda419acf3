"""Transcendental functions on vectors, to float32's accuracy.

Each polynomial is a minimax fit, with its coefficients rounded to float32 one at a time and the
rest fitted again. `scripts/sweep.py` measures the results on every input.
"""

import math

from ukernel.codegen.instructions import ROUNDER, scale_by_power_of_two
from ukernel.codegen.operations import at_least, clamp, fma, polynomial
from ukernel.codegen.values import Vec, in_float32, where

_LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693147182464599609375  # the nearest float32
_LN2_LOW = math.log(2) - _LN2_HIGH

# (bits of fraction, exponent bias, the integer of the same size)
_FORMATS = {"float32": (23, 127, "int32"), "float64": (52, 1023, "int64")}

_EXP = (1, 1, 0.4999999, 0.16666521, 0.0416689, 0.008368685, 0.001378866)  # |r| ≤ ln 2 / 2
_EXP2 = (1, 0.693147, 0.24022247, 0.05550711, 0.009671291, 0.0013269521)  # |r| ≤ 1/2
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366265, 0.0013870678)  # (eʳ − 1 − r) / r²
_EXP_OF_MINUS = (1, -0.9999997, 0.49999148, -0.16667638, 0.0418981, -0.00829027)
_TANH = (1, -0.3333127, 0.13110514)  # tanh(r) / r in r², for |r| ≤ ln 2 / 4
# fmt: off
_LOG1P = (  # (ln(1 + e) − e) / e² on [0, 1]
    -0.49999648, 0.3332133, -0.24857217, 0.19153848,
    -0.13754188, 0.07920883, -0.0300683, 0.0053654225,
)
_LOG2_TAIL = (  # log₂ Φ(−a), fitted on [0, 6.5] and falling steeply beyond
    -1, -1.1511067, -0.45918968, -0.052569095, 0.0071932254,
    -0.00025513745, -0.0001294481, 2.5811318e-05, -1.5692509e-06,
)
# fmt: on


@in_float32
def exp(x: Vec) -> Vec:
    """eˣ, within 1 ULP."""
    return _exp_within_range(clamp(x, -104, 89))


@in_float32
def expm1(x: Vec) -> Vec:
    """eˣ − 1, accurate near zero."""
    within = clamp(x, -18, 88)
    n, power = whole_part(within, _LOG2_E)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, within))
    return where(x > 88, exp(x), fma(fma(r * polynomial(r, *_EXPM1), r, r), power, power - 1))


@in_float32
def sigmoid(x: Vec) -> Vec:
    """1 / (1 + e⁻ˣ)."""
    # Both sides of the fraction are scaled down, so that e⁻ˣ is finite until the result is 0.
    x = clamp(_only_float32(x), -104, 20)
    n, power = whole_part(x, -_LOG2_E, shift=-32)
    r = fma(n, _LN2_LOW, fma(n, _LN2_HIGH, x))
    return 2.0**-32 / fma(polynomial(r, *_EXP_OF_MINUS), power, 2.0**-32)


@in_float32
def tanh(x: Vec) -> Vec:
    """The hyperbolic tangent. It also takes float64, to spare rounding errors, not for digits."""
    # By the formula for a sum: tanh(n·ln 2 / 2) is (2ⁿ − 1) / (2ⁿ + 1), and the rest is small.
    x = clamp(x, -10, 10)
    n, power = whole_part(x, 2 * _LOG2_E)
    r = fma(n, -math.log(2) / 2, x)
    rest = r * polynomial(r * r, *_TANH)
    below, above = -(1 - power), 1 + power  # negated, to keep the sign of a zero
    return fma(above, rest, below) / fma(below, rest, above)


@in_float32
def softplus(x: Vec) -> Vec:
    """ln(1 + eˣ)."""
    e = _exp_within_range(at_least(-abs(x), -104))
    return at_least(x, 0) + fma(e * polynomial(e, *_LOG1P), e, e)


@in_float32
def normal_tail(a: Vec) -> Vec:
    """Φ(−a) for a from 0 to 12, where it reaches 0. The error is absolute, about 2⁻²³."""
    power = polynomial(_only_float32(a), *_LOG2_TAIL)
    n = power + ROUNDER - ROUNDER
    return scale_by_power_of_two(polynomial(power - n, *_EXP2), n)


def whole_part(x: Vec, factor: float, shift: int = 0) -> tuple[Vec, Vec]:
    """The whole number n nearest to x·factor, and 2^(n + shift), which must be a normal number."""
    fraction_bits, bias, integer = _FORMATS[x.dtype]
    rounder = 1.5 * 2**fraction_bits + bias + shift
    biased = fma(x, factor, rounder)
    return biased - rounder, (biased.view(integer) << fraction_bits).view(x.dtype)


def _exp_within_range(x: Vec) -> Vec:
    n = fma(_only_float32(x), _LOG2_E, ROUNDER) - ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return scale_by_power_of_two(polynomial(r, *_EXP), n)


def _only_float32(x: Vec) -> Vec:
    if x.dtype != "float32":
        raise TypeError(f"this function has float32's accuracy, so it does not take {x.dtype}")
    return x
