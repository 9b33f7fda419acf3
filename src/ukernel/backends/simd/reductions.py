"""Row-wise bodies for the reductions and the norms. 16-bit floats arrive as float32."""

import math
from collections.abc import Callable

import numpy as np

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import PRIORITY
from ukernel.selectors import dtype as has_dtype
from ukernel.toolkit import BYTES, FLOATS, INTEGERS, REAL, bits
from ukernel.vector import Vec

# Below this mean square, the squares that underflowed may have held digits that matter.
_MIN_SAFE_MEAN_SQUARE = 2.0**-100
# An extreme row is scaled to about this power of two. There its squares cannot overflow, and those
# that underflow are too small to matter.
_SAFE_EXPONENT = 32


def _terms(x: Vec, dtype: str | None) -> Vec:
    """Convert elements to the terms of a float sum, which have the `dtype` if one is given."""
    is_wide_integer = x.dtype in ("int64", "uint64")  # whose sum might not fit 64 bits
    x = x.to("float64") if is_wide_integer else x
    return x if dtype is None else x.to(dtype)


def sum(x: Vec, dtype: str | None) -> Vec:
    if x.is_float or dtype in FLOATS:
        return v.sum(_terms(x, dtype))
    return v.sum(x) if dtype is None else v.sum(x).wrap(dtype)


def mean(x: Vec, dtype: str | None) -> Vec:
    return v.mean(_terms(x, dtype))


def vecdot(a: Vec, b: Vec) -> Vec:
    if a.is_float:
        return v.sum(a * b)
    return v.sum(a.wrap("int32") * b.wrap("int32"), wrap=True)


def softmax(x: Vec) -> Vec:
    power = v.kept(v.exp(x - v.max(x, keep_nan=False)))  # a NaN reaches the sum
    return power * (1 / v.sum(power))


def log_softmax(x: Vec) -> Vec:
    shifted = x - v.max(x, keep_nan=False)
    return shifted - v.log(v.sum(v.exp(shifted)))


def _is_out_of_range(mean_square: Vec) -> Vec:
    """Whether squares have overflowed, or have lost digits that matter by underflowing."""
    return ~((mean_square >= _MIN_SAFE_MEAN_SQUARE) & (mean_square < math.inf))


def _scale_for(x: Vec, eps: Vec) -> tuple[Vec, Vec]:
    """Return a power of two that brings a row near `_SAFE_EXPONENT`, and eps scaled to match.

    Each element proposes a scale and the lowest wins, so that no arithmetic is left over for the
    rows that skip this pass.
    """
    info = np.finfo(x.dtype)
    bias, fraction_bits = info.maxexp - 1, info.nmant
    min_magnitude = v.at_least(v.sqrt(eps), float(info.tiny) * 2**_SAFE_EXPONENT)
    exponent_field = v.at_least(abs(x), min_magnitude).view(f"int{bits(x.dtype)}") >> fraction_bits
    scale = ((2 * bias + _SAFE_EXPONENT - exponent_field) << fraction_bits).view(x.dtype)
    scaled_eps = v.where(eps > 0, v.at_least(eps * scale * scale, float(info.tiny)), 0)
    return v.min(v.where(v.isnan(x), x, scale)), v.min(scaled_eps, keep_nan=False)


def _moments(x: Vec, eps: Vec) -> tuple[Vec, Vec, Vec]:
    """Return the mean, the correction for its rounding error, and the variance plus eps."""
    centre = v.mean(x)
    residual = x - centre
    correction = v.mean(residual)
    variance = v.at_least(v.mean(residual * residual) - correction * correction, 0)
    return centre, correction, variance + eps


def layer_norm(x: Vec, weight: Vec | None, bias: Vec | None, eps: Vec) -> Vec:
    usual = _moments(x, eps)
    is_extreme = _is_out_of_range(usual[-1])
    with v.only_where(is_extreme):
        scale, scaled_eps = _scale_for(x, eps)
        with v.only_where(~v.isnan(scale)):
            scaled = _moments(x * scale, scaled_eps)
    centre, correction, variance = (
        v.where(is_extreme, *pair) for pair in zip(scaled, usual, strict=True)
    )
    residual = v.fma(x, v.where(is_extreme, scale, 1), -centre)
    y = (residual - correction) * (1 / v.sqrt(variance))
    y = y if weight is None else y * weight.to(y.dtype)
    return y if bias is None else y + bias.to(y.dtype)


def rms_norm(x: Vec, weight: Vec | None, eps: Vec) -> Vec:
    usual = v.mean(x * x) + eps
    is_extreme = _is_out_of_range(usual)
    with v.only_where(is_extreme):
        scale, scaled_eps = _scale_for(x, eps)
        scaled = v.mean((x * scale) ** 2) + scaled_eps
    y = x * v.where(is_extreme, scale, 1) * (1 / v.sqrt(v.where(is_extreme, scaled, usual)))
    return y if weight is None else y * weight.to(y.dtype)


# Bodies, each named as its operator is, and the dtypes that they take.
_FAMILIES: list[tuple[tuple[Callable[..., Vec], ...], tuple[str, ...]]] = [
    ((sum, mean, v.max, v.min, v.argmax, v.argmin), REAL),
    ((vecdot,), (*FLOATS, *BYTES)),
    ((softmax, log_softmax, layer_norm, rms_norm), FLOATS),
]


def register(registry: uk.Registry) -> None:
    to_float = has_dtype(*FLOATS, operand="out")
    to_integer = has_dtype(*INTEGERS, "bool") & has_dtype(*INTEGERS, operand="out")
    conditions = {"sum": to_float | to_integer, "mean": to_float}
    for bodies, dtypes in _FAMILIES:
        for body in bodies:
            operator = getattr(uk, body.__name__)
            when = conditions.get(body.__name__)
            v.kernel(operator, *dtypes, when=when, registry=registry, priority=PRIORITY)(body)
