"""The Numba kernel. It checks nothing: its selector says what it can be given."""

import numba
import numpy as np
from numba.types import CPointer, float32, float64, intp, void

LOOP = void(CPointer(CPointer(float32)), CPointer(intp), CPointer(intp), CPointer(float64))


@numba.cfunc(LOOP, error_model="numpy")
def rmsnorm_loop(args, dims, steps, data):
    """The inner loop of a generalized ufunc `(n),(n)->(n)`. `data` points to `eps`.

    `dims` has the number of rows, then n. `steps` starts with each array's bytes from row to row.
    """
    x, weight, out = args[0], args[1], args[2]
    rows, n, eps = dims[0], dims[1], data[0]
    for row in range(rows):
        x_at, weight_at, out_at = row * steps[0] // 4, row * steps[1] // 4, row * steps[2] // 4
        squares = 0.0
        for k in range(n):
            squares += np.float64(x[x_at + k]) ** 2
        scale = 1 / np.sqrt(squares / n + eps)
        for k in range(n):
            out[out_at + k] = x[x_at + k] * scale * weight[weight_at + k]
