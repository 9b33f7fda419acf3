"""The arrays that every contender works on."""

import math
import mmap
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

SIZES = (65_536, 4_194_304)

_generator = np.random.default_rng(0)


def empty(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """A page-aligned array.

    NumPy's own start at any multiple of 16 bytes, which costs wide vectors a varying amount. It
    also asks for huge pages, which LiteRT's own tensors would not get.
    """
    count = math.prod(np.atleast_1d(shape))
    memory = mmap.mmap(-1, count * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def aligned(values: np.ndarray) -> np.ndarray:
    """A page-aligned copy, in C order."""
    copy = empty(values.shape, values.dtype)
    copy[...] = values
    return copy


def random(shape: int | tuple[int, ...], dtype: Any = "float32") -> np.ndarray:
    """Integers from the dtype's whole range, or normal floats with a deviation of 2."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return aligned(_generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    return aligned((2 * _generator.standard_normal(shape, np.float32)).astype(dtype))
