"""Allocates NumPy arrays that start on a cache line, for workspaces and packed weights."""

import math

import numpy as np

from ukernel.core.dtypes import Array, DType

CACHE_LINE = 64  # bytes


def aligned(shape: tuple[int, ...], dtype: DType, boundary: int = CACHE_LINE) -> Array:
    """Allocate an uninitialized array whose address is a multiple of `boundary`."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + boundary, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % boundary)
