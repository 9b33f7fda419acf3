"""The steps that are not one of NumPy's own functions, on arrays."""

from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import INTEGERS
from ukernel.core.rounding import convert


def converted(x: Any, dtype: str) -> Any:
    """`astype`. Where that is undefined, it saturates and NaN gives 0."""
    if dtype in INTEGERS and dtypes.kind_of(x.dtype) == "f" and x.size:
        low, high = dtypes.limits(dtype)
        if not low <= float(x.min()) <= float(x.max()) <= high:
            return convert(np.trunc(x), np.dtype(dtype))
    return x.astype(dtype)


def filled(like: Any, value: Any) -> Any:
    """`value`, repeated to the shape of `like`."""
    result = np.empty(like.shape, value.dtype)
    result[...] = value
    return result


def raised(x: Any, exponent: int) -> Any:
    """A float to the third or the fourth."""
    return x**exponent


def natural_power(base: Any, exponent: Any) -> Any:
    """A power of integers, whose exponent is known not to be negative."""
    return np.power(base, exponent)


def total(x: Any, dtype: str, axis: int | None, keepdims: Any) -> Any:
    """The sum, as `dtype`."""
    return np.add.reduce(x, axis, dtype, keepdims=keepdims)


def highest(x: Any, axis: int | None, keepdims: Any) -> Any:
    """The maximum."""
    return np.maximum.reduce(x, axis, keepdims=keepdims)


def lowest(x: Any, axis: int | None, keepdims: Any) -> Any:
    """The minimum."""
    return np.minimum.reduce(x, axis, keepdims=keepdims)


def count(x: Any, axis: int | None, keepdims: Any) -> Any:
    """The number of terms that a sum would have."""
    if axis is None:
        return np.full((1,) * x.ndim * keepdims, x.size, np.int64)
    return np.full(x.shape[:-1] + (1,) * keepdims, x.shape[-1], np.int64)
