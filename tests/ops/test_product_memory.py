"""A thread's workspace in a product or a convolution does not grow with the operands."""

import tracemalloc

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk

pytestmark = needs_simd

LONG = 1_000_000


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def gram(dtype):
    x = ones(LONG, 3, dtype=dtype)
    return uk.matmul, (x.T, x), {"dtype": "float32"}, LONG


def layer(x, outputs, **params):
    return uk.dense, (x,), {"weights": ones(outputs, x.shape[1]), **params}, x.shape[1]


def convolution(image, weights, **params):
    return uk.conv2d, (ones(*image),), {"weights": ones(*weights), **params}, np.prod(weights[1:])


def product(a, b):
    dtype = "int32" if a.dtype == np.int8 else "float32"
    return uk.matmul, (a, b), {"dtype": dtype}, len(b)


# Each gives the operator, its inputs, its parameters, and the value of every output.
PROBLEMS = {
    "Xᵀ·X": lambda: gram("float32"),
    "1-D convolution": lambda: convolution((1, 1, LONG, 2), (3, 1, 9, 2)),
    "Xᵀ·X in float16": lambda: gram("float16"),
    "deep float16": lambda: product(
        ones(30, LONG // 4, dtype="f2"), ones(LONG // 4, 40, dtype="f2")
    ),
    "deep and strided": lambda: product(ones(30, LONG // 2)[:, ::2], ones(LONG // 4, 40)),
    "strided by a vector": lambda: product(ones(9, 2 * LONG)[:, ::2], ones(LONG)),
    "the deepest integers": lambda: product(
        ones(150, 131_000, dtype="i1"), ones(131_000, 9, dtype="i1")
    ),
    "a deep layer": lambda: layer(ones(30, LONG // 2)[:, ::2], 40),
    "one deep row": lambda: layer(ones(1, 2 * LONG)[:, ::2], 9),
    "a long window": lambda: convolution((1, 1, 20_200, 3), (64, 1, 20_000, 3)),
    "few wide lines": lambda: convolution((1, 9, LONG // 4, 3), (3, 3, 3, 3)),
}


def workspace_bytes(name, threads):
    operator, inputs, params, value = PROBLEMS[name]()
    with uk.use(threads=threads):
        kernel = operator.configure(*inputs, **params)
        assert kernel.backend == "simd"
        out = kernel.run(*inputs)
        tracemalloc.start()
        kernel.run(*inputs, out=out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (out == value).all()
    return peak


@pytest.mark.parametrize(
    "name",
    [*list(PROBLEMS)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(PROBLEMS)[2:])],
)
def test_two_threads_need_at_most_8_mb(name):
    """A workspace of up to 8 MB stays from the first run, so only a larger one is allocated."""
    assert workspace_bytes(name, threads=2) < 1 << 20
