"""Products by NumPy's float32 BLAS, which is quicker than the references' float64."""

from collections.abc import Callable

import numpy as np

import ukernel as uk
from ukernel.selectors import dtype, param
from ukernel.toolkit import (
    FLOAT_RUN,
    NARROW_FLOATS,
    Array,
    conv2d_in_numpy,
    dense_in_numpy,
)


def _in_runs(a: Array, b: Array) -> Array:
    """Multiply in runs along the depth, since the bound on the error rests on their length."""

    def run(first: int) -> Array:
        depth = slice(first, first + FLOAT_RUN)
        left = a[..., depth].astype(np.float32, copy=False)
        right = (b[depth] if b.ndim == 1 else b[..., depth, :]).astype(np.float32, copy=False)
        return np.asarray(np.matmul(left, right))

    total = run(0)
    for first in range(FLOAT_RUN, a.shape[-1], FLOAT_RUN):
        total += run(first)
    return total


def _matmul(a: Array, b: Array, out: Array) -> None:
    out[...] = _in_runs(a, b)


def register(add: Callable[..., None]) -> None:
    """Add the implementations for floats of up to 32 bits."""
    floats = dtype(*NARROW_FLOATS, operand=0)
    add(uk.matmul, "numpy_matmul", when=floats, prepare=lambda problem: _matmul)
    add(
        uk.dense,
        "numpy_dense",
        when=floats & param(quantize_input=False),
        prepare=lambda problem: dense_in_numpy(problem, _in_runs),
        takes=uk.dense.new,
    )
    add(
        uk.conv2d,
        "numpy_conv2d_im2col",
        when=floats,
        prepare=lambda problem: conv2d_in_numpy(problem, _in_runs),
        takes=uk.conv2d.new,
    )
