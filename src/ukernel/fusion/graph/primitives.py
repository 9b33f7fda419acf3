"""The steps that are not one of NumPy's own functions, on arrays."""

from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import INTEGERS
from ukernel.interop.rounding import convert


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


def power_of_one(base: Any, exponent: Any) -> Any:
    """A power with a single exponent, which NumPy takes for a square root if that is 0.5."""
    return np.power(base, exponent)
