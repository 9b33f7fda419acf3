"""eˣ and its relatives. Each takes a whole multiple of ln 2 out of x, and fits what is left."""

import math
from collections.abc import Mapping, Sequence

from ukernel.codegen.control import usually
from ukernel.codegen.instructions import FLOAT_LAYOUTS, scale_by_power_of_two
from ukernel.codegen.operations import at_least, at_most, clamp, copysign, fma, polynomial, rint
from ukernel.codegen.values import Vec, alike, in_float32, where
from ukernel.vector.functions.polynomials import estrin

LOG2_E = math.log2(math.e)

#: ln 2 as the nearest float, and the remainder.
LN2 = {
    "float32": (0.693147182464599609375, -1.904654299957768e-09),
    "float64": (0.6931471805599453, 2.3190468138462996e-17),
}
#: Outside these, eˣ rounds to 0 or to ∞.
EXP_RANGE = {"float32": (-104, 89), "float64": (-746, 710)}
_NORMAL_WITHIN = {"float32": 87, "float64": 708}

# fmt: off
_EXPM1 = {  # (eʳ − 1 − r) / r², for |r| ≤ ln 2 / 2
    "float32": (0.49999997, 0.16666546, 0.041667435, 0.008366265, 0.0013870678),
    "float64": (
        0.5000000000000006, 0.1666666666666665, 0.04166666666657631, 0.008333333333360535,
        0.0013888888931370635, 0.0001984126976903664, 2.480150563796187e-05,
        2.7557370778727314e-06, 2.762587615479743e-07, 2.5063572546429416e-08,
    ),
}
_FINEST_EXPM1 = _EXPM1 | {
    "float32": (0.5, 0.16666666, 0.041666493, 0.008333547, 0.0013932314, 0.00019760954),
}
_EXP = {
    "float32": (1, 1, 0.4999999, 0.16666521, 0.0416689, 0.008368685, 0.001378866),
    "float64": (1, 1, *_EXPM1["float64"]),
}
_EXP_OF_MINUS = {
    "float32": (1, -0.9999997, 0.49999148, -0.16667638, 0.0418981, -0.00829027),
    "float64": tuple(-c if k % 2 else c for k, c in enumerate(_EXP["float64"])),
}
_TANH = {  # tanh(r) / r in r², for |r| ≤ ln 2 / 4
    "float32": (1, -0.3333127, 0.13110514),
    "float64": (
        1, -0.3333333333333249, 0.13333333332785155, -0.05396825278433098, 0.02186937087838937,
        -0.008857313971382981, 0.0034448989165556674,
    ),
}
_LOG1P = (  # (ln(1 + e) − e) / e² on [0, 1]
    -0.49999648, 0.3332133, -0.24857217, 0.19153848,
    -0.13754188, 0.07920883, -0.0300683, 0.0053654225,
)
# fmt: on

# Beyond this, e⁻ˣ is lost beside 1.
_NEGLIGIBLE = {"float32": 20, "float64": 40}


@in_float32
def exp(x: Vec) -> Vec:
    """eˣ, within 1 ULP."""
    underflow, overflow = EXP_RANGE[x.dtype]
    if x.lanes is None or f"scale {x.dtype}" in x.fn.target.intrinsics:
        return _exp_within_range(clamp(x, underflow, overflow))

    def of_any_size() -> Vec:
        is_zero = x < underflow  # as under a softmax's mask; a product that underflows is slow
        return where(is_zero, 0, _exp_within_range(where(is_zero, 0, at_most(x, overflow))))

    # A normal result needs no bounds and no products: n is added to its exponent's field.
    _, bias, unsigned = FLOAT_LAYOUTS[x.dtype]
    r, _, field = _reduced(x, shift=-bias)
    normal = (_series(r, _EXP).view(unsigned) + field.view(unsigned)).view(x.dtype)
    magnitude, limit = (each.view(unsigned) for each in alike(abs(x), _NORMAL_WITHIN[x.dtype]))
    return usually(magnitude > limit, normal, of_any_size)  # by its bits, NaN is the largest


@in_float32
def expm1(x: Vec) -> Vec:
    """eˣ − 1, accurate near zero."""
    _, overflow = EXP_RANGE[x.dtype]
    rest, n, power = expm1_in_parts(clamp(x, -_NEGLIGIBLE[x.dtype], overflow))
    # At the very top, 2ⁿ overflows before the result does.
    at_the_top = scale_by_power_of_two(rest + 1, n)
    return copysign(where(x > overflow - 1, at_the_top, fma(rest, power, power - 1)), x)


@in_float32
def exp2(x: Vec) -> Vec:
    """2ˣ, which is exact for whole numbers."""
    x = clamp(x, *(bound * LOG2_E for bound in EXP_RANGE[x.dtype]))
    return scale_by_power_of_two(_series((x - rint(x)) * math.log(2), _EXP), rint(x))


@in_float32
def sinh(x: Vec) -> Vec:
    """The hyperbolic sine."""
    rest, n, power = expm1_in_parts(at_most(abs(x), EXP_RANGE[x.dtype][1] + 1))
    less_one = fma(rest, power, power - 1)
    moderate = (less_one + less_one / (less_one + 1)) * 0.5
    is_large = abs(x) > _NEGLIGIBLE[x.dtype]
    return copysign(where(is_large, scale_by_power_of_two(rest + 1, n - 1), moderate), x)


@in_float32
def cosh(x: Vec) -> Vec:
    """The hyperbolic cosine."""
    r, n, _ = _reduced(at_most(abs(x), EXP_RANGE[x.dtype][1] + 1))
    half = scale_by_power_of_two(_series(r, _EXP), n - 1)
    return half + 0.25 / half


@in_float32
def sigmoid(x: Vec) -> Vec:
    """1 / (1 + e⁻ˣ)."""
    underflow, _ = EXP_RANGE[x.dtype]
    ln2_high, ln2_low = LN2[x.dtype]
    x = clamp(x, underflow, _NEGLIGIBLE[x.dtype])
    # Both sides of the fraction are scaled down, so that e⁻ˣ is finite until the result is 0.
    shift = -32 if x.dtype == "float32" else -64
    n, power = whole_part(x, -LOG2_E, shift)
    r = fma(n, ln2_low, fma(n, ln2_high, x))
    return 2.0**shift / fma(_series(r, _EXP_OF_MINUS), power, 2.0**shift)


@in_float32
def tanh(x: Vec) -> Vec:
    """The hyperbolic tangent."""
    return _tanh(x, accuracy=x.dtype)


@in_float32
def coarse_tanh(x: Vec) -> Vec:
    """`tanh` with only float32's accuracy, which in float64 is quicker than `tanh`."""
    return _tanh(x, accuracy="float32")


@in_float32
def softplus(x: Vec) -> Vec:
    """ln(1 + eˣ), for floats of up to 32 bits."""
    if x.dtype != "float32":
        raise TypeError(f"this function has float32's accuracy, so it does not take {x.dtype}")
    e = exp(-abs(x))
    return at_least(x, 0) + fma(e * polynomial(e, *_LOG1P), e, e)


def whole_part(x: Vec, factor: float, shift: int = 0) -> tuple[Vec, Vec]:
    """The whole number n nearest to x·factor, and 2^(n + shift), which must be a normal number."""
    fraction_bits, bias, unsigned = FLOAT_LAYOUTS[x.dtype]
    rounder = 1.5 * 2**fraction_bits + bias + shift
    biased = fma(x, factor, rounder)
    return biased - rounder, (biased.view(unsigned) << fraction_bits).view(x.dtype)


def exp_of_a_pair(high: Vec, low: Vec) -> tuple[Vec, Vec]:
    """(m, n) such that e^(high + low) = m·2ⁿ, with m near 1. `low` has digits that `high` lacks."""
    ln2_high, ln2_low = LN2[high.dtype]
    n, _ = whole_part(high, LOG2_E)
    r = fma(n, -ln2_high, high) + fma(n, -ln2_low, low)
    return polynomial(r, 1, 1, estrin(r, *_FINEST_EXPM1[r.dtype])), n


def expm1_in_parts(x: Vec) -> tuple[Vec, Vec, Vec]:
    """(rest, n, 2ⁿ) such that eˣ = (1 + rest)·2ⁿ."""
    r, n, power = _reduced(x)
    return fma(r * _series(r, _EXPM1, leading=1), r, r), n, power


def _exp_within_range(x: Vec) -> Vec:
    r, n, _ = _reduced(x)
    return scale_by_power_of_two(_series(r, _EXP), n)


def _reduced(x: Vec, shift: int = 0) -> tuple[Vec, Vec, Vec]:
    """(r, n, 2^(n + shift)) such that x = r + n·ln 2."""
    ln2_high, ln2_low = LN2[x.dtype]
    n, power = whole_part(x, LOG2_E, shift)
    return fma(n, -ln2_low, fma(n, -ln2_high, x)), n, power


def _series(r: Vec, fits: Mapping[str, Sequence[float]], leading: int = 2) -> Vec:
    """Evaluate r's dtype's fit. Those of float64 are long, so only `leading` terms use Horner."""
    coefficients = fits[r.dtype]
    if r.dtype == "float32":
        return polynomial(r, *coefficients)
    return polynomial(r, *coefficients[:leading], estrin(r, *coefficients[leading:]))


def _tanh(x: Vec, accuracy: str) -> Vec:
    # By the formula for a sum: tanh(n·ln 2 / 2) is (2ⁿ − 1) / (2ⁿ + 1), and the rest is small.
    x = clamp(x, -_NEGLIGIBLE[accuracy] / 2, _NEGLIGIBLE[accuracy] / 2)
    n, power = whole_part(x, 2 * LOG2_E)
    r = fma(n, -math.log(2) / 2, x)
    rest = r * polynomial(r * r, *_TANH[accuracy])
    below, above = -(1 - power), 1 + power  # negated, to keep the sign of a zero
    return fma(above, rest, below) / fma(below, rest, above)
