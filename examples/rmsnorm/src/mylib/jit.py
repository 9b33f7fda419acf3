"""The Numba kernel. It checks nothing: its row's selector says what it can be given."""

import numba
import numpy as np


@numba.njit(nogil=True, error_model="numpy")
def rmsnorm_rows(x, weight, eps, out):
    """`x` and `out` are flat, and hold whole rows as long as `weight`."""
    width = len(weight)
    for start in range(0, len(x), width):
        squares = 0.0
        for k in range(width):
            squares += np.float64(x[start + k]) ** 2
        scale = 1 / np.sqrt(squares / width + eps)
        for k in range(width):
            out[start + k] = x[start + k] * scale * weight[k]
