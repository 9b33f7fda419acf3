"""Conversions that round exactly once, where NumPy's own would round twice or wrap."""

import numpy as np

from ukernel.core.dtypes import FLOATS, INTEGERS, Array, DType, limits, name_of


def convert(values: Array, dtype: DType) -> Array:
    """`values` as `dtype`: to nearest, ties to even. Integers saturate, and take NaN as 0."""
    source, target = name_of(values.dtype), name_of(dtype)
    if source == target:
        return values
    with np.errstate(all="ignore"):
        if "bool" in (source, target):
            return np.asarray(values != 0).astype(dtype)
        if target in INTEGERS:
            saturate = _saturate_integers if source in INTEGERS else _saturate_floats
            return np.asarray(saturate(values, dtype))
        if target in FLOATS and target != "float64":
            values = _float64_to_odd(values)
        if target == "bfloat16":  # ml_dtypes goes by way of float32
            values = _float32_to_odd(values)
        return np.asarray(values).astype(dtype)


def round_away(values: Array) -> Array:
    """Round to whole numbers, with ties away from zero."""
    whole = np.trunc(values)
    return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)


def _saturate_integers(values: Array, dtype: DType) -> Array:
    (low, high), (lowest, highest) = limits(name_of(dtype)), limits(name_of(values.dtype))
    bound = values.dtype.type
    return np.clip(values, bound(max(low, lowest)), bound(min(high, highest))).astype(dtype)


def _saturate_floats(values: Array, dtype: DType) -> Array:
    low, high = limits(name_of(dtype))
    whole = np.rint(values.astype(np.float64))
    too_high = whole >= float(high + 1)  # float64 cannot hold the top of a 64-bit range
    inside = np.where(too_high | np.isnan(whole), 0, np.maximum(whole, float(low)))
    return np.where(too_high, dtype.type(high), inside.astype(dtype))


# Rounding to odd keeps "there was a remainder" in the last bit, so that a later rounding to
# fewer bits gives what a single rounding would have.


def _float64_to_odd(values: Array) -> Array:
    if name_of(values.dtype) not in ("int64", "uint64"):
        return values.astype(np.float64)
    low_bits = values.dtype.type(0x7FF)
    sticky = (((values & low_bits) + low_bits) | values) & ~low_bits
    return np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, sticky).astype(np.float64)


def _float32_to_odd(values: Array) -> Array:
    nearest = np.asarray(values).astype(np.float32)
    overshot, fell_short = np.abs(nearest) > np.abs(values), np.abs(nearest) < np.abs(values)
    toward_zero = nearest.view(np.uint32) - overshot.astype(np.uint32)
    return np.asarray(toward_zero | (overshot | fell_short).astype(np.uint32)).view(np.float32)
