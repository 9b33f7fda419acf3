"""Products through NumPy's float32 BLAS, where the references sum in float64."""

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
    """The bound on a product's error holds only if no sum is longer than a run."""

    def run(first: int) -> Array:
        depth = slice(first, first + FLOAT_RUN)
        parts = a[..., depth], b[depth] if b.ndim == 1 else b[..., depth, :]
        return np.asarray(np.matmul(*(part.astype(np.float32, copy=False) for part in parts)))

    total = run(0)
    for first in range(FLOAT_RUN, a.shape[-1], FLOAT_RUN):
        total += run(first)
    return total


def _matmul(a: Array, b: Array, out: Array) -> None:
    out[...] = _in_runs(a, b)


def register(add: Callable[..., None]) -> None:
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
