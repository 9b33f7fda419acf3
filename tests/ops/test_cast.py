import math

import numpy as np
import pytest
from helpers import FLOATS, assert_same, every, kernels, rounded, rounded_int, wide

import ukernel as uk
from ukernel.core.dtypes import INTEGERS, limits, resolve
from ukernel.testing.values import extremes


def samples(name):
    """Extremes, noise, and values a hair from the ties of every narrower float."""
    dtype = resolve(name)
    if dtype.itemsize <= 2:
        return every(name)[:: 1 if name in FLOATS else 1 + 16 * (dtype.itemsize - 1)]
    noise = np.frombuffer(np.random.default_rng(4).bytes(16000), dtype)
    ties = [
        (2**p + odd) * 2.0 ** (e - p)
        for p in (8, 11, 24)
        for odd in (1, 3)
        for e in range(-150, 130)
    ]
    if name in FLOATS:
        near = np.nextafter(rounded(ties, name)[:, None], np.array([0, np.inf], dtype)).ravel()
    else:
        near = [int(t) + d for t in ties for d in (-1, 1) if 2 < t < limits(name)[1]]
    near = np.array(near, dtype)
    return np.concatenate([extremes(dtype), noise, near, -near])


def oracle(x, target):
    if target in FLOATS:
        if x.dtype.name in FLOATS:
            return rounded(wide(x), target)
        return np.array([rounded_int(n, target) for n in x.tolist()])
    low, high = limits(target)
    numbers = (wide(x) if x.dtype.name in FLOATS else x).tolist()
    return np.array(
        [0 if math.isnan(n) else round(min(max(n, low), high)) for n in numbers], target
    )


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS])
def test_to_every_dtype(source):
    with np.errstate(all="ignore"):
        x = samples(source)
    for target in [*FLOATS, *INTEGERS]:
        expected, vector = oracle(x, target), not ("int64" in source and "float16" in target)
        for kernel in kernels(uk.cast, x, dtype=target, vector=vector):
            assert_same(kernel.run(x), expected, f"{kernel.name} to {target}")


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [
        ("flaot32", "did you mean 'float32'"),
        (None, "unknown dtype"),
        ("complex64", "given complex64"),
        (object, "object"),
    ],
)
def test_refusals(dtype, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        uk.cast(np.ones(3), dtype=dtype)


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS])
def test_to_and_from_bool_with_the_dtype_by_position(name):
    x = np.resize(extremes(resolve(name)), 200)
    mask = np.array([value != 0 for value in wide(x)])
    for kernel in kernels(uk.cast, x, bool):
        assert_same(kernel.run(x), mask, kernel.name)
    for kernel in kernels(uk.cast, mask, name):
        assert_same(kernel.run(mask), np.where(mask, 1, 0).astype(x.dtype), kernel.name)
