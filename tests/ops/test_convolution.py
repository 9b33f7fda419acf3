import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import HALF_FLOATS, HAS_SIMD, assert_same, kernels, needs_simd, rounded, wide
from images import any_padding, convolved, laid_out

import ukernel as uk
from ukernel.codegen.targets import AVX2, AVX512, NEON

RANDOM = np.random.default_rng(5)
U = 2.0**-24
ONE_PIXEL = ((1, 1), (1, 1))


def noise(*shape, random=RANDOM):
    return random.normal(0, 3, shape).astype(np.float32)


def algorithms(x, first, **params):
    """A kernel for each algorithm that can do a problem. The chosen one's name has `first`."""
    explanation = uk.conv2d.explain(x, **params)
    able = [v for v in explanation.verdicts if v.status not in ("rejected", "excluded")]
    assert not HAS_SIMD or first in explanation.chosen
    best = {}
    for verdict in able:
        best.setdefault((verdict.backend, verdict.name.partition("_")[2]), verdict.name)
    for name in best.values():
        kernel = uk.conv2d.configure(x, kernel=name, **params)
        assert kernel.name == name
        yield kernel


def any_layer(random, kind):
    """The shapes of x and of the weights, and the other parameters."""
    size, stride, dilation = (tuple(random.integers(1, n, 2).tolist()) for n in (5, 4, 3))
    groups, channels, filters = random.integers(1, 4), random.choice([2, 5, 40]), 21
    if kind == "depthwise":
        groups, channels, filters = random.choice([5, 37]), 1, random.choice([1, 1, 2, 4])
    elif kind == "narrow":
        (groups, filters), channels = [(1, 1), (3, 1), (2, 2)][random.integers(3)], 1
        stride, dilation = (stride[0], 1), (1, 1)
    elif kind == "winograd":
        size, stride, dilation, groups, channels = (3, 3), (1, 1), (1, 1), 1, 19
    elif kind == "planar":
        size, stride = (
            tuple(random.integers(4, 8, 2).tolist()),
            tuple(random.integers(1, 3, 2).tolist()),
        )
        dilation, groups, filters = (1, 1), 1, random.integers(2, 9)
    elif random.random() < 0.25:
        size, stride = (1, 1), (1, 1)
    width = random.integers(7, 200 if kind == "narrow" else 24)
    image = random.integers(1, 3), random.integers(7, 13), width, groups * channels
    image = (image[0], 30 + image[1], 30 + width, image[3]) if kind == "planar" else image
    window = {"stride": stride, "dilation": dilation, "padding": any_padding(random, (4, 4))}
    return image, (groups * filters, *size, channels), {"groups": int(groups), **window}


def check_floats(kind, name, seed):
    random = np.random.default_rng(seed)
    image, shape, window = any_layer(random, kind)
    x, weights = (rounded(noise(*each, random=random), name) for each in (image, shape))
    bias, x = noise(shape[0], random=random), laid_out(random, x)
    expected = np.maximum(convolved(x, weights, **window) + bias, 0)
    magnitude = convolved(abs(x), abs(weights), **window) + abs(bias)
    depth = weights[0].size
    bound = (min(depth, 256) + depth / 256 + 4) * U * magnitude
    bound += wide(np.spacing(rounded(expected, name)))
    for kernel in algorithms(x, kind, weights=weights, bias=bias, activation="relu", **window):
        out = laid_out(random, np.full(expected.shape, np.nan, x.dtype))
        kernel.run(x, out=out)
        # Winograd's own bound is far wider than its usual error, and would hide a fault.
        allowed = 1e-5 * expected.max() if "winograd" in kernel.name else bound
        assert (abs(wide(out) - expected) <= allowed).all(), (kernel.name, seed)


def check_codes(kind, name, seed):
    random = np.random.default_rng(seed)
    image, shape, window = any_layer(random, kind)
    x = laid_out(random, random.integers(0, 256, image, np.uint8).view(name))
    weights = random.integers(-128, 128, shape, np.int8)
    quant = uk.Quantization(2.0**-5, int(x.flat[0]))
    scales, zeros = 2.0 ** random.integers(-9, -6, shape[0]), random.integers(-9, 9, shape[0])
    zeros *= seed % 2
    bias = random.integers(-9999, 9999, shape[0], np.int32)
    real = wide(x) - quant.zero_point, wide(weights) - zeros[:, None, None, None]
    # The scales are powers of two, so nothing is rounded before the output is.
    expected = (convolved(*real, **window) + bias) * scales * quant.scale
    params = {"weights": weights, "weights_quant": uk.Quantization(scales, zeros, axis=0)}
    if seed % 4 < 2:
        params["out"] = uk.TensorInfo(expected.shape, "int8", uk.Quantization(0.25, -3))
        expected = np.clip(np.rint(expected * 4) - 3, -128, 127)
    for kernel in algorithms(
        uk.TensorInfo(image, name, quant), kind, bias=bias, **params, **window
    ):
        assert (kernel.run(x) == expected).all(), (kernel.name, seed)


KINDS = ["float_conv2d", "depthwise", "narrow", "planar", "winograd"]
INTEGER_KINDS = ["int8_conv2d", "depthwise", "narrow"]


@pytest.mark.parametrize("kind", KINDS)
def test_float32_agrees_with_the_oracle(kind):
    for seed in range(20 if kind == "float_conv2d" else 5):
        check_floats(kind, "float32", seed)


@pytest.mark.parametrize("name", HALF_FLOATS)
@pytest.mark.parametrize("kind", KINDS[:4])
def test_16_bit_floats_agree_with_the_oracle(kind, name):
    check_floats(kind, name, seed=7)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_codes_are_summed_exactly(kind):
    for seed in range(4):
        check_codes(kind, ["int8", "uint8"][seed // 2], seed)


def test_a_small_patch_of_codes_on_every_target():
    """LLVM never finishes a shuffle that joins these 27 codes for AVX2."""
    x, weights = (RANDOM.integers(-128, 128, (n, 1, w, 9), np.int8) for n, w in [(2, 9), (9, 3)])
    info, quant = uk.TensorInfo.of(x, uk.Quantization(1, 3)), uk.Quantization(1)
    for kernel in kernels(uk.conv2d, info, weights=weights, weights_quant=quant):
        assert (kernel.run(x) == convolved(wide(x) - 3, weights)).all(), kernel.name


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_int8_is_within_one_step_of_litert(kind):
    with np.load(Path(__file__).parents[1] / "data" / "litert_conv.npz") as stored:
        parts = (stored[f"{kind}_{part}"] for part in ("x", "weights", "bias", "scales", "out"))
        x, weights, bias, scales, expected = parts
    params = {
        "weights": weights,
        "bias": bias,
        "weights_quant": uk.Quantization(scales, axis=0),
        "stride": x.shape[2] // expected.shape[2],
        "groups": x.shape[3] // weights.shape[3],
        "out": uk.TensorInfo.of(expected, uk.Quantization(0.04, -3)),
    }
    for kernel in algorithms(
        uk.TensorInfo.of(x, uk.Quantization(0.02, 5)), kind, padding="same", **params
    ):
        assert abs(wide(kernel.run(x)) - expected).max() <= 1, kernel.name


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 200))
def test_many_more_layers(seed):
    for kind in KINDS:
        check_floats(kind, "float32", seed)
    for kind in INTEGER_KINDS:
        check_codes(kind, ["int8", "uint8"][seed % 3 % 2], seed)


@pytest.mark.parametrize(
    ("image", "shape", "groups", "first"),
    [
        ((1, 1, 1, 1), (1, 3, 3, 1), 1, "narrow"),
        ((2, 2, 1, 16), (16, 3, 3, 1), 16, "depthwise"),
        ((1, 4, 4, 0), (2, 3, 3, 0), 1, "float_conv2d"),
        ((1, 0, 4, 8), (8, 1, 1, 8), 1, "float_conv2d"),
        ((1, 4, 5, 8), (8, 3, 3, 1), 8, "depthwise"),
        ((1, 4, 5, 8), (16, 3, 3, 1), 8, "depthwise"),
        ((1, 4, 5, 8), (24, 3, 3, 1), 8, "float_conv2d"),
        ((1, 17, 19, 8), (8, 17, 17, 1), 8, "depthwise"),
        ((1, 5, 5, 600), (8, 3, 3, 600), 1, "winograd2x2"),
    ],
    ids=str,
)
def test_odd_shapes(image, shape, groups, first):
    x, weights, bias = noise(*image), noise(*shape), noise(shape[0])
    expected = convolved(x, weights, groups, padding=ONE_PIXEL) + bias
    for kernel in algorithms(x, first, weights=weights, bias=bias, groups=groups, padding=1):
        assert abs(kernel.run(x) - expected).max() <= 1e-5 * abs(expected).max(), kernel.name


LAYERS = {
    "winograd4x4": ((3, 30, 30, 32), (32, 3, 3, 32), 1),
    "winograd2x2": ((3, 7, 7, 192), (192, 3, 3, 192), 1),
    "float_conv2d": ((3, 30, 30, 16), (32, 5, 5, 16), 1),
    "depthwise": ((3, 30, 30, 128), (128, 3, 3, 1), 128),
    "planar": ((3, 150, 90, 7), (9, 5, 5, 7), 1),
    "narrow": ((3, 300, 300, 1), (1, 3, 3, 1), 1),
}


@needs_simd
@pytest.mark.parametrize("kind", LAYERS)
def test_the_bits_depend_on_neither_the_batch_nor_the_threads(kind):
    image, shape, groups = LAYERS[kind]
    x, params = noise(*image), {"weights": noise(*shape), "groups": groups, "padding": 1}
    params |= {"bias": noise(shape[0]), "activation": "relu"}
    x[1, 3, 3, 0] = np.nan
    expected = uk.conv2d(x, **params)
    for threads in (1, 2, 5):
        for batch in (np.s_[:], np.s_[1:2], np.s_[2:]):
            with uk.use(threads=threads):
                kernel = uk.conv2d.configure(x[batch], **params)
                assert kind in kernel.name
                assert_same(kernel.run(x[batch]), expected[batch])


@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e38])
def test_a_bad_value_reaches_only_the_windows_that_hold_it(value):
    x, weights, bias = noise(2, 13, 13, 19), noise(21, 3, 3, 19) / 100, noise(21)
    x[0, 5, 6, 2] = x[1, 12, 0, 18] = value
    with np.errstate(invalid="ignore"):
        expected = convolved(x, weights, padding=ONE_PIXEL) + bias
    for kernel in algorithms(x, "winograd4x4", weights=weights, bias=bias, padding=1):
        np.testing.assert_allclose(kernel.run(x), expected, 1e-5, 1e-4, err_msg=kernel.name)


def winograd_and_general(x, **params):
    """The outputs of Winograd's algorithm, by its tiles' side, and of the general one."""
    found = {k.name.rpartition("_")[2]: k.run(x) for k in algorithms(x, "winograd", **params)}
    general = next(k for k in algorithms(x, "winograd", **params) if "float_conv2d" in k.name)
    return {side: found[f"winograd{side}x{side}"] for side in (2, 4)}, general.run(x)


@needs_simd
@pytest.mark.parametrize("marker", [1e20, 1e7, -9999])
def test_a_marker_does_not_reach_the_windows_beside_it(marker):
    x, weights = np.ones((16 * 16, 16, 16, 8), np.float32), np.ones((8, 3, 3, 8), np.float32)
    x.reshape(256, 256, 8)[range(256), range(256)] = marker  # each image has it in another pixel
    expected = convolved(x, weights)
    for y in winograd_and_general(x, weights=weights)[0].values():
        np.testing.assert_allclose(y, expected, rtol=1e-5)


@needs_simd
def test_a_lone_outlier_is_caught_even_in_a_pixel_that_every_window_holds():
    weights = noise(8, 3, 3, 8)
    weights[:, 1, 1] = 0
    x = noise(81, 9, 9, 8)
    x.reshape(81, 81, 8)[range(81), range(81), 3] = 1e12
    expected = convolved(x, weights, padding=ONE_PIXEL)
    for y in winograd_and_general(x, weights=weights, padding=1)[0].values():
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=2e-3)


def tiles_to_sum_directly(x, weights, side, padding):
    """The manual's rule, as a mask of the outputs."""
    pixels = (abs(x) * abs(weights).max((0, 1, 2))).max(3)
    pixels = np.pad(pixels, [(0, 0), (padding, padding + side), (padding, padding + side)])
    mask = np.zeros((len(x), *(n + 2 * padding - 2 for n in x.shape[1:3])), bool)
    for image, top, left in np.ndindex(mask[:, ::side, ::side].shape):
        own = mask[image, top * side :, left * side :][:side, :side]
        tile = pixels[image, top * side :, left * side :][: side + 2, : side + 2]
        windows = [tile[i : i + 3, j : j + 3].max() for i, j in np.ndindex(own.shape)]
        rivals = [np.sort(tile, None)[-2], *filter(None, windows)]
        own[...] = tile.max() > 32 * min(rivals)
    return mask


@needs_simd
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("channels", "padding"), [(8, 0), (19, 1), (70, 3)])
def test_the_tiles_that_are_summed_directly_are_those_of_the_rule(channels, padding, threads):
    random = np.random.default_rng(channels)
    weights = noise(21, 3, 3, channels) * random.lognormal(0, 2, channels).astype(np.float32)
    weights[..., 2] = 0
    x, bias = noise(3, 29, 34, channels), noise(21)
    x *= random.lognormal(0, 1.7, (3, 29, 34, 1)).astype(np.float32)
    x[1, 5:19, 9:] = 0
    x[1, ..., 2] = 1e15  # which no weight heeds
    with uk.use(threads=threads):
        outputs, general = winograd_and_general(x, weights=weights, bias=bias, padding=padding)
    margins = ((padding, padding),) * 2
    is_blank = convolved(abs(x), abs(weights), padding=margins).sum(3) == 0
    for side, y in outputs.items():
        direct = tiles_to_sum_directly(x, weights, side, padding)
        assert 0.02 < direct.mean() < 0.9 and (is_blank & ~direct).any()
        assert_same((y == general).all(3), direct | is_blank, side)
        assert (y[is_blank] == bias).all()


def test_an_infinite_weight_spoils_only_its_filter():
    x, weights = abs(noise(1, 13, 13, 19)), noise(21, 3, 3, 19)
    weights[4, 0, 1, 2] = np.inf
    expected = convolved(x, weights)
    for kernel in algorithms(x, "winograd4x4", weights=weights):
        np.testing.assert_allclose(kernel.run(x), expected, 1e-5, 1e-3, err_msg=kernel.name)


@pytest.mark.parametrize("groups", [1, 16])
def test_an_operator_as_the_activation_and_codes_as_the_weights(groups):
    x, codes = noise(1, 12, 12, 16), RANDOM.integers(-128, 128, (16, 3, 3, 16 // groups), np.int8)
    weights = codes.astype(np.float32) / 1024
    expected = np.tanh(convolved(x, weights, groups))
    forms = {"weights": weights}, {"weights": codes, "weights_quant": uk.Quantization(1 / 1024)}
    for form in forms:
        for kernel in algorithms(x, "conv2d", groups=groups, activation=uk.tanh, **form):
            np.testing.assert_allclose(kernel.run(x), expected, atol=3e-5, err_msg=kernel.name)


@pytest.mark.parametrize("groups", [1, 8])
def test_the_largest_stride_gives_the_first_window(groups):
    x, weights = noise(1, 5, 6, 8), noise(8, 3, 3, 8 // groups)
    result = uk.conv2d(x, weights=weights, groups=groups, stride=2**31 - 1)
    np.testing.assert_allclose(result, convolved(x[:, :3, :3], weights, groups), atol=1e-3)


def test_float64_agrees_with_the_oracle():
    x, weights = wide(noise(1, 5, 5, 4)), wide(noise(6, 2, 2, 2))
    np.testing.assert_allclose(uk.conv2d(x, weights=weights, groups=2), convolved(x, weights, 2))


def test_conv2d_copies_its_weights_and_takes_any_size():
    weights, given = noise(8, 3, 3, 8), uk.TensorInfo((None, None, None, 8), "float32")
    kept = weights.copy()
    configured = list(algorithms(given, "winograd4x4", weights=weights, padding=((1, 0), (0, 0))))
    weights[...] = 0
    for kernel in configured:
        for x in (noise(2, 9, 5, 8), noise(1, 4, 11, 8), noise(3, 20, 3, 8)):
            expected = convolved(x, kept, padding=((1, 0), (0, 0)))
            np.testing.assert_allclose(kernel.run(x), expected, atol=1e-3)
        assert_same(pickle.loads(pickle.dumps(kernel)).run(x), kernel.run(x))
        with pytest.raises(uk.ValidationError, match="no smaller than the 3×3 kernel"):
            kernel.run(x[:, :1])


@pytest.mark.parametrize("wrapped", [memoryview, lambda bias: (bias[0, ...], bias[1, ...])])
def test_a_bias_of_any_kind_is_copied(wrapped):
    bias, x = np.float32([1, 2]), np.zeros((1, 1, 1, 1), np.float32)
    kernel = uk.conv2d.configure(x, weights=noise(2, 1, 1, 1), bias=wrapped(bias))
    bias[0] = 9
    assert kernel.run(x).ravel().tolist() == list(kernel.problem.params["bias"]) == [1, 2]


@needs_simd
@pytest.mark.parametrize(
    ("side", "shape", "params", "name"),
    [
        (56, (64, 3, 3, 64), {}, "f32_conv2d_winograd4x4"),
        (7, (512, 3, 3, 512), {}, "f32_conv2d_winograd2x2"),
        (56, (64, 3, 3, 64), {"stride": 2}, "float_conv2d"),
        (224, (32, 3, 3, 3), {}, "float_conv2d"),
        (56, (64, 5, 5, 1), {"groups": 64}, "conv2d_depthwise"),
        (224, (1, 3, 3, 1), {}, "conv2d_narrow"),
        (224, (3, 3, 3, 64), {}, "conv2d_planar"),
    ],
)
def test_the_algorithm_depends_on_neither_the_cpu_nor_the_batch(side, shape, params, name):
    params = params | {"weights": np.empty(shape, np.float32), "padding": 1}
    for target, batch in ((AVX2, 1), (AVX512, 64), (NEON, None)):
        x = uk.TensorInfo((batch, side, side, shape[3] * params.get("groups", 1)), "float32")
        board = uk.Cpu(target.arch, frozenset(target.features))
        assert uk.conv2d.explain(x, cpu=board, **params).chosen == f"{target.name}_{name}"


X, W = noise(1, 5, 6, 2), noise(4, 3, 3, 2)
CODES = {"weights": W.astype(np.int8), "weights_quant": uk.Quantization(0.1)}


def test_an_implementation_is_offered_new_forms_only_if_it_takes_them():
    added = []
    registry = uk.Registry("earlier", lambda operator, each: added.append(each))
    registry.add(uk.conv2d, "earlier", prepare=print)

    def is_offered(x=X, **params):
        return uk.conv2d.offers(added[0], uk.conv2d.problem(x, **{"weights": W} | params))

    assert is_offered(stride=2, padding=(1, 2), activation="relu6", bias=[1, 2, 3, 4])
    assert is_offered(padding="valid") and is_offered(padding=((1, 1), (2, 2)))
    assert uk.conv2d.problem(X, weights=W, padding=((1, 1), (2, 2))).params["padding"] == (1, 2)
    for new in [
        {"padding": "same"},
        {"padding": ((0, 1), (0, 1))},
        {"dilation": 2},
        {"groups": 2, "weights": W[..., :1]},
        {"activation": uk.gelu},
        {"x": X.astype(np.float16)},
        {"weights": W.astype(np.float16)},
        {"bias": np.ones(4, np.float16)},
        CODES,
    ]:
        assert not is_offered(**new), new


@pytest.mark.parametrize(
    ("x", "params", "cause"),
    [
        (X[0], {}, r"\(N, H, W, C\)"),
        (X, {"weights": W[..., :1]}, "1 channels"),
        (X.transpose(0, 3, 1, 2), {}, "looks like NCHW"),
        (X, {"weights": W.transpose(0, 3, 1, 2)}, r"look like \(out, in, kh, kw\)"),
        (X.transpose(0, 3, 1, 2), {"weights": W.transpose(0, 3, 1, 2)}, "NCHW.*out, in, kh, kw"),
        (X, {"weights": W[0]}, "wanted weights of shape"),
        (X, {"weights": None}, "wanted weights of shape"),
        (X, {"weights": wide(W)}, "as weights; given float64"),
        (X, {"bias": noise(3)}, r"bias of shape \(4,\)"),
        (X, {"stride": 0}, "stride must be"),
        (X, {"stride": 2**40}, "stride must be an integer from 1 to 2147483647"),
        (X, {"padding": 2**40}, "an integer from 0 to 2147483647"),
        (X, {"dilation": 3}, "no smaller than the 7×7"),
        (X, {"groups": 3}, "equal groups"),
        (X, {"groups": 0}, "groups must be"),
        (X, {"padding": "full"}, "padding must be"),
        (X, {"padding": (1, 1, 1, 1)}, "padding must be"),
        (X, {"activation": "gelu"}, "activation must be"),
        (X, CODES | {"weights_quant": uk.Quantization([1, 2], axis=3)}, "per output"),
        (X.astype(np.int8), CODES, "Quantization"),
    ],
)
def test_refusals(x, params, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        uk.conv2d(x, **{"weights": W} | params)


@needs_simd
@pytest.mark.parametrize(("channels", "filters"), [(4, 4), (3, 2), (8, 8), (2, 1), (1, 8)])
def test_small_groups_are_exact_on_whole_numbers_in_any_layout(channels, filters):
    random, groups = np.random.default_rng(0), 5
    x = random.integers(-9, 9, (2, 6, 11, groups * channels)).astype(np.float32)
    weights = random.integers(-9, 9, (groups * filters, 3, 3, channels)).astype(np.float32)
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]).reshape(2, 8, 13, groups, channels)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    by_group = weights.reshape(groups, filters, 3, 3, channels)
    expected = np.einsum("nhwgcyx,gfyxc->nhwgf", windows, by_group).reshape(2, 6, 11, -1)
    given = {"weights": weights, "groups": groups, "padding": 1}
    assert uk.conv2d.explain(x, **given).chosen.endswith("depthwise")
    for kernel in kernels(uk.conv2d, x, **given):
        assert np.array_equal(kernel.run(x), expected), kernel.name
        assert np.array_equal(kernel.run(np.asfortranarray(x)), expected), kernel.name


@needs_simd
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_planes_give_the_bits_of_patches_whatever_the_padding(seed):
    random = np.random.default_rng(seed)
    size, stride = random.integers(1, 6, 2).tolist(), random.integers(1, 3, 2).tolist()
    params = {
        "weights": noise(7, *size, 13),
        "stride": stride,
        "padding": any_padding(random, (9, 9)),
    }
    target, any_size = (
        uk.exp.configure(X).name.split("_")[0],
        uk.TensorInfo([None] * 3 + [13], "float32"),
    )
    planes, patches = (
        uk.conv2d.configure(any_size, kernel=f"{target}_{name}", **params)
        for name in ("conv2d_planar", "float_conv2d")
    )
    for shape in [(2, 5, 5), (1, 200, 77), (0, 9, 9)]:
        x = noise(*shape, 13)
        assert_same(planes.run(x), patches.run(x), shape)
