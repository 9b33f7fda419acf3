import numpy as np
import pytest
from helpers import assert_same, kernels, wide

import ukernel as uk

RANDOM = np.random.default_rng(5)


def noise(*shape):
    return RANDOM.normal(0, 3, shape).astype(np.float32)


@pytest.mark.parametrize("channels", [1, 7, 16, 37])
@pytest.mark.parametrize("block", [4, 8, 16])
def test_packing_there_and_back(block, channels):
    x, bias = noise(45, channels), noise(channels)
    packed = np.zeros((-(-channels // block), 50, block), np.float32)[:, :45]  # padded planes
    for c in range(channels):
        packed[c // block, :, c % block] = x[:, c]
    for kernel in kernels(uk.pack_channels, x, block=block):
        assert_same(kernel.run(x, out=np.ones(packed.shape, np.float32)), packed, kernel.name)
    for kernel in kernels(uk.unpack_channels, packed, channels=channels):
        assert_same(kernel.run(packed), x, kernel.name)
    for kernel in kernels(
        uk.unpack_channels, packed, bias=bias, channels=channels, activation="relu6"
    ):
        rows = np.full((45, channels + 3), 9, np.float32)
        kernel.run(packed, out=rows[:, :channels])
        assert_same(rows[:, :channels], np.clip(x + bias, 0, 6), kernel.name)
        assert (rows[:, channels:] == 9).all()
    for kernel in kernels(uk.unpack_channels, packed, bias, channels=channels, activation="relu"):
        assert_same(kernel.run(packed, -bias), np.maximum(x - bias, 0), kernel.name)


@pytest.mark.parametrize(
    ("op", "indices"), [(uk.winograd_left, "ixl,iy->yxl"), (uk.winograd_right, "yil,ix->yxl")]
)
def test_winograd_parts(op, indices):
    s = noise(4, 5, 77)
    b = noise(s.shape[op is uk.winograd_right], 3)
    b[1] = 0
    expected = np.einsum(indices, wide(s), wide(b))
    s[(1,) if op is uk.winograd_left else (slice(None), 1)] = np.inf  # met only by zeros
    for kernel in kernels(op, s, b):
        np.testing.assert_allclose(kernel.run(s, b), expected, rtol=2**-23, err_msg=kernel.name)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: uk.pack_channels(noise(3, 3), block=5), "4 or 8 or 16"),
        (lambda: uk.unpack_channels(noise(2, 3, 4), channels=9), "wanted 3 planes"),
        (lambda: uk.unpack_channels(noise(2, 3, 4), noise(7), channels=8), "bias of shape"),
        (lambda: uk.winograd_left(noise(2, 3, 4), noise(3, 3)), "2 rows"),
    ],
)
def test_refusals(attempt, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        attempt()
