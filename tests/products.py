"""Oracles and data for the tests of matrix products."""

import numpy as np
from helpers import kernels, rounded

import ukernel as uk
from ukernel.testing.memory import CONTIGUOUS, Guarded

U = 2.0**-24


def normal(*shape, dtype="float32", seed=0):
    return rounded(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def assert_within_bound(given, a, b, bias=0.0, label=""):
    a, b = a.astype(np.float64), b.astype(np.float64)
    exact, depth = a @ b + bias, a.shape[-1]
    bound = (min(depth, 256) + depth / 256 + 4) * U * (np.abs(a) @ np.abs(b) + np.abs(bias))
    bound += np.spacing(np.abs(given)).astype(np.float64)
    assert given.shape == exact.shape, label
    assert (np.abs(given.astype(np.float64) - exact) <= bound).all(), label


def fma(a, b, c):
    """On float32s. The float64 sum is rounded to odd, so that rounding it again is right."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    is_even = total.view(np.int64) & 1 == 0
    odd = np.where((lost != 0) & is_even, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return odd.astype(np.float32)


def in_the_stated_order(a, b, block=None, scales=None):
    """a·b in float32: runs of 256 fused multiply-adds within each block, added one by one."""
    a, b, block = a.astype(np.float32), b.astype(np.float32), block or len(b)
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for first in range(0, len(b), block):
        stop = min(first + block, len(b))
        for start in range(first, stop, 256):
            run = np.zeros_like(total)
            for k in range(start, min(start + 256, stop)):
                run = fma(a[:, k, None], b[k], run)
            total = total + run if scales is None else fma(run, scales[first // block], total)
    return total


def vector_kernels(op, *args, **kw):
    return [kernel for kernel in kernels(op, *args, **kw) if kernel.backend == "simd"]


def any_shape(*shape, dtype="float32"):
    return uk.TensorInfo(shape, dtype)


def guarded(values, layout=CONTIGUOUS):
    """A copy in one of the kit's layouts, next to a page that faults when it is touched."""
    array = Guarded(values.shape, values.dtype, layout).array
    array[...] = values
    return array
