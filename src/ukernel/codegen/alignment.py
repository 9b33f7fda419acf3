"""Memory that starts on a cache line."""

import math

import numpy as np

from ukernel.core.dtypes import Array, DType

CACHE_LINE = 64  # bytes


def aligned(shape: tuple[int, ...], dtype: DType, boundary: int = CACHE_LINE) -> Array:
    """An empty array whose address is a multiple of `boundary`."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + boundary, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % boundary)
