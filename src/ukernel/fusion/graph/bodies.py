"""NumPy's functions on vectors. Operands arrive in the dtypes of the loop that NumPy would use."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ukernel import vector as v
from ukernel.codegen.values import in_float32
from ukernel.core.dtypes import HALF_FLOATS, INTEGERS, bits
from ukernel.fusion.graph import primitives
from ukernel.vector import Vec, normal_tail

_QUOTIENT_STEP = 2.0**20  # a quotient under this is off by at most one, in float32 too
_ROUNDER = 1.5 * 2**52  # adding this rounds a float64 to a whole number
_NO_TAIL_BEYOND = 39  # standard deviations, where the normal distribution's tail underflows


class StepBody(NamedTuple):
    """`kinds` are those of the dtypes that it takes: b, i and f. An exact one has NumPy's bits."""

    function: Callable[..., Vec]
    kinds: str
    is_exact: bool = True


def _same(x: Vec) -> Vec:
    return x


def _truth(x: Vec) -> Vec:
    return x if x.dtype == "bool" else x != 0


def _add(a: Vec, b: Vec) -> Vec:
    return a | b if a.dtype == "bool" else a + b


def _multiply(a: Vec, b: Vec) -> Vec:
    return a & b if a.dtype == "bool" else a * b


def _absolute(x: Vec) -> Vec:
    return abs(x) if x.is_float or x.is_signed else x


def _sign(x: Vec) -> Vec:
    zero_or_nan = x if x.dtype == "bfloat16" else _absolute(x)
    return v.where(x > 0, 1, v.where(x < 0, -1, zero_or_nan))


def _extreme(beats: Callable[[Vec, Vec], Vec]) -> Callable[[Vec, Vec], Vec]:
    """Of two zeros it takes the one that NumPy does on x86."""

    def chosen(a: Vec, b: Vec) -> Vec:
        if a.dtype == "float16":
            a, b = b, a
        return v.where(v.isnan(a), a, v.where(beats(a, b), a, b))

    return chosen


def _on_floats(function: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    return lambda x: function(x) if x.is_float else x


def _ceil(x: Vec) -> Vec:
    return -v.floor(-x)


def _is_infinite(x: Vec) -> Vec:
    return abs(x) == math.inf if x.is_float else x != x


def _is_finite(x: Vec) -> Vec:
    return abs(x) < math.inf if x.is_float else x == x


def _clip(x: Vec, low: Vec, high: Vec) -> Vec:
    return v.minimum(v.maximum(x, low), high)


def _shift_left(a: Vec, b: Vec) -> Vec:
    size = bits(a.dtype)
    return v.where(b.view(f"uint{size}") < size, a << (b & size - 1), 0)


def _shift_right(a: Vec, b: Vec) -> Vec:
    size = bits(a.dtype)
    return v.where(b.view(f"uint{size}") < size, a >> (b & size - 1), a >> size - 1 >> 1)


@in_float32
def _fmod(a: Vec, b: Vec) -> Vec:
    """C's fmod, which is exact: each iteration takes some twenty bits off the quotient."""
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    divisor, rest = v.where(is_defined, abs(b), 1), v.Variable(v.where(is_defined, abs(a), 0))
    with v.as_long_as(lambda: v.any_lane(rest.value >= divisor)):
        left, unit = rest.value, v.Variable(divisor)
        with v.as_long_as(lambda: v.any_lane(unit.value * _QUOTIENT_STEP <= left)):
            larger = unit.value * _QUOTIENT_STEP
            unit.value = v.where(larger <= left, larger, unit.value)
        less = v.fma(-v.trunc(left / unit.value), unit.value, left)
        rest.value = v.where(left < divisor, left, v.where(less < 0, less + unit.value, less))
    return v.where(is_defined, v.copysign(rest.value, a), math.nan)


def _floors_lower(rest: Vec, divisor: Vec) -> Vec:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@in_float32
def _float_remainder(a: Vec, b: Vec) -> Vec:
    rest = _fmod(a, b)
    return v.where(_floors_lower(rest, b), rest + b, v.where(rest == 0, v.copysign(0, b), rest))


@in_float32
def _float_floor_divide(a: Vec, b: Vec) -> Vec:
    rest = _fmod(a, b)
    near = v.where(_floors_lower(rest, b), (a - rest) / b - 1, (a - rest) / b)
    whole = v.where(near - v.floor(near) > 0.5, v.floor(near) + 1, v.floor(near))
    return v.where(b == 0, a / b, v.where(near == 0, v.copysign(0, a / b), whole))


def _floor_divide(a: Vec, b: Vec) -> Vec:
    if a.is_float:
        return _float_floor_divide(a, b)
    # No target divides integers. Half a unit keeps a float's quotient clear of whole numbers, so
    # that a reciprocal will do, which is found only once for a divisor that does not change.
    size = bits(a.dtype)
    real = "float32" if size <= 16 else "float64"
    x, y = a.to(real), b.to(real)
    floored = v.floor((x + v.copysign(0.5, y)) * v.where(y == 0, 0, 1 / y))
    if size < 64:
        is_in_int32 = size <= 16 or a.is_signed
        whole = floored.to("int32" if is_in_int32 else a.dtype).wrap(a.dtype)
        return v.where(b == -1, -a, whole) if a.dtype == "int32" else whole
    # Such a sum has the whole number in its low bits.
    whole = (floored + _ROUNDER).view(a.dtype) - int(np.float64(_ROUNDER).view(np.int64))
    is_large = (abs(x) > 2.0**48) | (abs(y) > 2.0**48)
    return v.usually(is_large, whole, lambda: a // b)


def _remainder(a: Vec, b: Vec) -> Vec:
    if a.is_float:
        return _float_remainder(a, b)
    return v.where(b == 0, 0, a - _floor_divide(a, b) * b)


def _power(a: Vec, b: Vec) -> Vec:
    if a.is_float:
        return v.power(a, b)
    # An exponent is rarely large, and the loop ends with the longest in the vector.
    base, exponent, result = v.Variable(a), v.Variable(b), v.Variable(a * 0 + 1)
    with v.as_long_as(lambda: v.any_lane(exponent.value > 0)):
        result.value = v.where(exponent.value & 1 != 0, result.value * base.value, result.value)
        base.value, exponent.value = base.value * base.value, exponent.value >> 1
    return result.value


def _power_of_one(a: Vec, b: Vec) -> Vec:
    is_a_root, result = v.lane(b, 0) == 0.5, v.Variable(a)
    with v.when(is_a_root):
        result.value = v.sqrt(a)
    with v.when(~is_a_root):
        result.value = v.power(a, b)
    return result.value


def _raised(x: Vec, exponent: int) -> Vec:
    if x.dtype in HALF_FLOATS:
        return _raised(x.to("float32"), exponent).to(x.dtype)
    return x * x * (x if exponent == 3 else x * x)


def _times_ratio(above: float, below: float) -> Callable[[Vec], Vec]:
    @in_float32
    def scaled(x: Vec) -> Vec:
        kind = np.dtype(x.dtype).type
        return x * float(kind(above) / kind(below))

    return scaled


def _normal_cdf(x: Vec) -> Vec:
    """SciPy's `ndtr`. Only in float64 is the lower tail accurate relative to its size."""
    wide = x.to("float64")
    tail = normal_tail(v.at_most(abs(wide), _NO_TAIL_BEYOND))
    return v.where(v.isnan(wide), wide, v.where(wide < 0, tail, 1 - tail)).to(x.dtype)


def converted(x: Vec, dtype: str) -> Vec:
    """`astype`."""
    if dtype == "bool":
        return _truth(x)
    if dtype in INTEGERS:
        return v.trunc(x).to(dtype) if x.is_float else x.wrap(dtype)
    # Only float64 to float16 is rounded once.
    is_direct = dtype not in HALF_FLOATS or (x.dtype, dtype) == ("float64", "float16")
    return x.to(dtype) if is_direct else x.to("float32").to(dtype)


_BODIES: dict[Any, StepBody] = {
    np.add: StepBody(_add, "bif"),
    np.subtract: StepBody(operator.sub, "if"),
    np.multiply: StepBody(_multiply, "bif"),
    np.divide: StepBody(operator.truediv, "f"),
    np.floor_divide: StepBody(_floor_divide, "if"),
    np.remainder: StepBody(_remainder, "if"),
    np.fmod: StepBody(_fmod, "f"),
    np.negative: StepBody(operator.neg, "if"),
    np.positive: StepBody(_same, "bif"),
    np.absolute: StepBody(_absolute, "bif"),
    np.fabs: StepBody(_absolute, "f"),
    np.sign: StepBody(_sign, "if"),
    np.copysign: StepBody(v.copysign, "f"),
    np.square: StepBody(lambda x: x * x, "if"),
    np.reciprocal: StepBody(lambda x: 1 / x, "f"),
    np.sqrt: StepBody(v.sqrt, "f"),
    np.radians: StepBody(_times_ratio(math.pi, 180), "f"),
    np.deg2rad: StepBody(_times_ratio(math.pi, 180), "f"),
    np.degrees: StepBody(_times_ratio(180, math.pi), "f"),
    np.rad2deg: StepBody(_times_ratio(180, math.pi), "f"),
    np.equal: StepBody(operator.eq, "bif"),
    np.not_equal: StepBody(operator.ne, "bif"),
    np.less: StepBody(operator.lt, "bif"),
    np.less_equal: StepBody(operator.le, "bif"),
    np.greater: StepBody(operator.gt, "bif"),
    np.greater_equal: StepBody(operator.ge, "bif"),
    np.bitwise_and: StepBody(operator.and_, "bi"),
    np.bitwise_or: StepBody(operator.or_, "bi"),
    np.bitwise_xor: StepBody(operator.xor, "bi"),
    np.invert: StepBody(operator.invert, "bi"),
    np.left_shift: StepBody(_shift_left, "i"),
    np.right_shift: StepBody(_shift_right, "i"),
    np.logical_and: StepBody(lambda a, b: _truth(a) & _truth(b), "bif"),
    np.logical_or: StepBody(lambda a, b: _truth(a) | _truth(b), "bif"),
    np.logical_xor: StepBody(lambda a, b: _truth(a) ^ _truth(b), "bif"),
    np.logical_not: StepBody(lambda x: ~_truth(x), "bif"),
    np.minimum: StepBody(_extreme(operator.lt), "bif"),
    np.maximum: StepBody(_extreme(operator.gt), "bif"),
    np.fmin: StepBody(lambda a, b: v.where(v.isnan(a), b, v.at_most(a, b)), "bif"),
    np.fmax: StepBody(lambda a, b: v.where(v.isnan(a), b, v.at_least(a, b)), "bif"),
    np.clip: StepBody(_clip, "bif"),
    np.where: StepBody(v.where, "bif"),
    np.floor: StepBody(_on_floats(v.floor), "bif"),
    np.ceil: StepBody(_on_floats(_ceil), "bif"),
    np.trunc: StepBody(_on_floats(v.trunc), "bif"),
    np.rint: StepBody(v.rint, "f"),
    np.isnan: StepBody(v.isnan, "bif"),
    np.isinf: StepBody(_is_infinite, "bif"),
    np.isfinite: StepBody(_is_finite, "bif"),
    np.signbit: StepBody(lambda x: x.view(f"int{bits(x.dtype)}") < 0, "f"),
    np.exp: StepBody(v.exp, "f", is_exact=False),
    np.expm1: StepBody(v.expm1, "f", is_exact=False),
    np.log: StepBody(v.log, "f", is_exact=False),
    np.log2: StepBody(v.log2, "f", is_exact=False),
    np.log10: StepBody(v.log10, "f", is_exact=False),
    np.log1p: StepBody(v.log1p, "f", is_exact=False),
    np.sin: StepBody(v.sin, "f", is_exact=False),
    np.cos: StepBody(v.cos, "f", is_exact=False),
    np.tanh: StepBody(v.tanh, "f", is_exact=False),
    np.arccos: StepBody(v.arccos, "f", is_exact=False),
    np.arcsin: StepBody(v.arcsin, "f", is_exact=False),
    np.arctan: StepBody(v.arctan, "f", is_exact=False),
    np.arctan2: StepBody(v.arctan2, "f", is_exact=False),
    np.cbrt: StepBody(v.cbrt, "f", is_exact=False),
    np.cosh: StepBody(v.cosh, "f", is_exact=False),
    np.exp2: StepBody(v.exp2, "f", is_exact=False),
    np.hypot: StepBody(v.hypot, "f", is_exact=False),
    np.logaddexp: StepBody(v.logaddexp, "f", is_exact=False),
    np.sinh: StepBody(v.sinh, "f", is_exact=False),
    np.tan: StepBody(v.tan, "f", is_exact=False),
    np.bitwise_count: StepBody(v.bitwise_count, "i"),
    np.power: StepBody(_power, "f", is_exact=False),  # NumPy refuses a negative integer exponent
    primitives.natural_power: StepBody(_power, "i"),
    primitives.power_of_one: StepBody(_power_of_one, "f", is_exact=False),
    primitives.raised: StepBody(_raised, "f", is_exact=False),
    primitives.converted: StepBody(converted, "bif"),
    primitives.filled: StepBody(lambda like, value: value, "bif"),
}
_IN_SCIPY = {
    "erf": StepBody(v.erf, "f", is_exact=False),
    "expit": StepBody(v.sigmoid, "f", is_exact=False),
    "ndtr": StepBody(_normal_cdf, "f", is_exact=False),
}


def body_of(function: Any) -> StepBody | None:
    """The body of one of NumPy's or SciPy's functions, if it has one."""
    name = function.__name__
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is function
    return _BODIES.get(function) or (_IN_SCIPY.get(name) if is_scipys else None)
