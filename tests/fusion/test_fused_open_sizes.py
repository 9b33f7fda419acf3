"""A fused function that is configured with open sizes is one native plan for them all."""

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk

pytestmark = needs_simd
slow = pytest.mark.slow


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def nearest(a, b):
    return ((a[:, None] - b) ** 2).sum(-1).min(1)


@pytest.mark.parametrize(
    ("function", "ranks"),
    [
        pytest.param(lambda x: x / x.sum(), [2], marks=pytest.mark.medium),
        pytest.param(standardised, [2], marks=slow),
        pytest.param(lambda x: x - x.mean(0), [2], marks=slow),
        pytest.param(lambda x: (x * x).sum((0, 2)) + x.max((0, 2)), [3], marks=slow),
        pytest.param(lambda x: np.exp(x.sum(1))[:, None] * x, [2], marks=slow),
        pytest.param(nearest, [2, 2], marks=slow),
    ],
)
def test_no_run_compiles_and_each_has_a_fixed_kernels_bits(function, ranks):
    fused, generator = uk.fuse(function), np.random.default_rng(0)
    kernel = fused.configure(*(uk.TensorInfo([None] * rank, "float32") for rank in ranks))
    assert kernel.is_native and kernel.execution.coverage.tapes <= 4
    for shape in [(9, 1, 1), (9, 300, 3), (2, 3, 70), (7, 90, 40), (30, 20, 50)]:
        arrays = [generator.random(shape[-rank:], np.float32) for rank in ranks]
        with uk.watch() as seen:
            result = kernel.run(*arrays)
        assert not any(each.compiling for each in seen.calls)
        assert_same(result, fused.configure(*arrays).run(*arrays), str(shape))
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(result, function(*arrays), 1e-4, 1e-4)
