import itertools

import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd, wide

import ukernel as uk
from ukernel.codegen.targets import AVX2, NEON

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


def direct(x, weights, stride=(1, 1), padding=(0, 0)):
    x = np.pad(wide(x), [(0, 0), padding[:1] * 2, padding[1:] * 2, (0, 0)])
    _, kh, kw, _ = weights.shape
    tops, lefts = range(0, x.shape[1] - kh + 1, stride[0]), range(0, x.shape[2] - kw + 1, stride[1])
    out = np.empty((len(x), len(tops), len(lefts), len(weights)))
    for (i, top), (j, left) in itertools.product(enumerate(tops), enumerate(lefts)):
        out[:, i, j] = np.einsum("nhwc,ohwc->no", x[:, top : top + kh, left : left + kw], weights)
    return out


@pytest.mark.parametrize(
    ("image", "filters", "kernel", "stride", "padding"),
    [
        ((1, 56, 56, 64), 64, (3, 3), (1, 1), (1, 1)),
        ((1, 7, 7, 512), 96, (3, 3), (1, 1), (1, 1)),
        ((3, 13, 6, 19), 35, (3, 3), (1, 1), (0, 4)),
        ((1, 1, 1, 1), 1, (3, 3), (1, 1), (1, 1)),
        ((2, 17, 20, 3), 10, (7, 4), (2, 3), (3, 1)),
        ((1, 9, 9, 20), 6, (1, 1), (2, 2), (0, 0)),
        ((1, 4, 4, 0), 2, (3, 3), (1, 1), (1, 1)),
    ],
    ids=str,
)
def test_conv2d_is_within_its_bound(image, filters, kernel, stride, padding):
    x, weights, bias = np.abs(noise(*image)), noise(filters, *kernel, image[3]), noise(filters)
    expected = np.maximum(direct(x, weights, stride, padding) + bias, 0)
    params = {"weights": weights, "bias": bias, "stride": stride, "padding": padding}
    for row in kernels(uk.conv2d, x, activation="relu", **params):
        assert np.abs(row.run(x) - expected).max() <= 2e-5 * expected.max(), row.name


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_conv2d_keeps_a_bad_value_to_its_neighbours(value):
    x, weights = noise(1, 12, 12, 16), noise(16, 3, 3, 16) / 100
    x[0, 5, 6, 2] = value
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(direct(x, weights))
    for kernel in kernels(uk.conv2d, x, weights=weights):
        assert (np.isfinite(kernel.run(x)) == expected).all(), kernel.name


def test_conv2d_copies_its_weights_and_takes_any_size():
    weights, x = noise(8, 3, 3, 8), noise(2, 9, 5, 8)
    expected = direct(x, weights)
    rows = list(
        kernels(uk.conv2d, uk.TensorInfo((None, None, None, 8), "float32"), weights=weights)
    )
    weights[...] = 0
    for kernel in rows:
        np.testing.assert_allclose(kernel.run(x), expected, atol=1e-3)
        with pytest.raises(uk.ValidationError, match="no smaller than the 3×3 kernel"):
            kernel.run(x[:, :2])
    assert not uk.conv2d(x, weights=weights).any()


@needs_simd
@pytest.mark.parametrize(
    ("image", "stride", "on_x86", "on_arm"),
    [
        ((1, 56, 56, 64), 1, "winograd4x4_packed", "winograd4x4"),
        ((1, 7, 7, 512), 1, "winograd2x2_packed", "winograd2x2"),
        ((1, 56, 56, 64), 2, "im2col", "im2col"),
        ((1, 224, 224, 3), 1, "winograd4x4_packed", "im2col"),
    ],
)
def test_conv2d_selects_by_shape(image, stride, on_x86, on_arm):
    x, weights = uk.TensorInfo(image, "float32"), np.empty((image[3], 3, 3, image[3]), np.float32)
    for target, row in ((AVX2, on_x86), (NEON, on_arm)):
        board = uk.Cpu(target.arch, frozenset(target.features))
        why = uk.conv2d.explain(x, weights=weights, stride=stride, padding=1, cpu=board)
        assert why.chosen == f"{target.name}_f32_conv2d_{row}"


X, W = noise(1, 5, 5, 2), noise(4, 3, 3, 2)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: uk.conv2d(X[0], weights=W), r"\(N, H, W, C\)"),
        (lambda: uk.conv2d(X, weights=W[..., :1]), "1 channels"),
        (lambda: uk.conv2d(X, weights=wide(W)), "float32 as weights; given float64"),
        (lambda: uk.conv2d(X, weights=W, bias=noise(3)), r"bias of shape \(4,\)"),
        (lambda: uk.conv2d(X, weights=W, stride=0), "stride must be"),
        (lambda: uk.conv2d(X, weights=W, padding="same"), "padding must be"),
        (lambda: uk.conv2d(X, weights=W, activation="gelu"), "activation must be"),
        (lambda: uk.pack_channels(noise(3, 3), block=5), "4 or 8 or 16"),
        (lambda: uk.unpack_channels(noise(2, 3, 4), channels=9), "wanted 3 planes"),
        (lambda: uk.unpack_channels(noise(2, 3, 4), noise(7), channels=8), "bias of shape"),
        (lambda: uk.winograd_left(noise(2, 3, 4), noise(3, 3)), "2 rows"),
    ],
)
def test_refusals(attempt, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        attempt()


def balanced(weights):
    return weights - weights.mean(axis=(1, 2), keepdims=True)


@pytest.mark.parametrize(
    ("x", "weights", "activation"),
    [
        (np.full((1, 14, 14, 2048), 0.1, "f4"), np.full((32, 3, 3, 2048), 0.1, "f4"), None),
        (noise(1, 28, 28, 512), noise(32, 3, 3, 512), "relu6"),
        (noise(1, 30, 30, 1) + 1000, balanced(noise(4, 3, 3, 1)), None),
        (noise(1, 14, 14, 64) + 10000, balanced(noise(16, 3, 3, 64)), None),
    ],
    ids=["a long sum", "clipped", "an offset", "an offset in many channels"],
)
def test_conv2d_keeps_its_bound_where_float32_would_not(x, weights, activation):
    expected = np.clip(direct(x, weights), *((0, 6) if activation else (-np.inf, np.inf)))
    for row in kernels(uk.conv2d, x, weights=weights, activation=activation):
        assert np.abs(row.run(x) - expected).max() <= 2e-5 * np.abs(expected).max(), row.name


def test_a_nan_in_one_image_leaves_the_bits_of_the_others():
    x, weights = noise(3, 12, 12, 16), noise(16, 3, 3, 16)
    spoilt = x.copy()
    spoilt[1, 0, 0, 0] = np.nan
    for row in kernels(uk.conv2d, x, weights=weights):
        assert_same(row.run(spoilt)[::2], row.run(x)[::2], row.name)


@pytest.mark.parametrize("wrapped", [memoryview, lambda bias: (bias[0, ...], bias[1, ...])])
def test_a_bias_of_any_kind_is_copied(wrapped):
    bias, x = np.float32([1, 2]), np.zeros((1, 1, 1, 1), np.float32)
    kernel = uk.conv2d.configure(x, weights=noise(2, 1, 1, 1), bias=wrapped(bias))
    bias[0] = 9
    assert kernel.run(x).ravel().tolist() == list(kernel.problem.params["bias"]) == [1, 2]
