import math
from pathlib import Path

import numpy as np
import pytest
from helpers import FLOATS, assert_same, every, kernels, rounded, wide
from test_activations import cases, real_values

import ukernel as uk
from ukernel.core.dtypes import QUANTIZED, limits

F32 = np.float32
LITERT = np.load(Path(__file__).parents[1] / "data" / "litert_exp.npz")


def described(dtype, scale, zero_point=0, shape=(None,), axis=None):
    return uk.TensorInfo(shape, dtype, uk.Quantization(scale, zero_point, axis))


def codes(steps, zero_point, dtype, rounding):
    steps = np.clip(np.nan_to_num(wide(steps)), -1e6, 1e6)
    whole = np.rint(steps) if rounding == "even" else np.sign(steps) * np.floor(np.abs(steps) + 0.5)
    return np.clip(whole + zero_point, *limits(dtype)).astype(dtype)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_exp_equals_litert(dtype):
    x = np.sort(every(dtype))
    assert len(LITERT[f"{dtype}_params"])
    for (s, z, t, w), expected in zip(
        LITERT[f"{dtype}_params"], LITERT[f"{dtype}_outputs"], strict=True
    ):
        for kernel in kernels(uk.exp, described(dtype, s, int(z)), out=described(dtype, t, int(w))):
            assert_same(kernel.run(x), expected.astype(dtype), f"{kernel.name} {s} {t}")


@pytest.mark.parametrize(("s", "t"), [(0.003, 0.001), (0.02, 0.05)])
def test_int16_exp_saturates_where_litert_wraps(s, t):
    x = np.sort(every("int16"))
    overflows = x * s > math.log(32767 * t) + 128 * s
    for kernel in kernels(uk.exp, described("int16", s), out=described("int16", t)):
        y = kernel.run(x)
        assert overflows.any() and (y[overflows] == 32767).all() and y.min() >= 0


@cases
@pytest.mark.parametrize("dtype", QUANTIZED)
def test_activations_on_every_code(dtype, name, params):
    if (name, dtype) == ("exp", "int16"):
        assert (
            "zero point 0"
            in uk.exp.validate(described(dtype, 1, 1), out=described(dtype, 1)).reason
        )
        return
    q, s, t = every(dtype), *((F32(0.043), F32(0.031)) if "8" in dtype else (F32(3e-4), F32(2e-4)))
    real = real_values(name, params, (q.astype(F32) - 11) * s).astype(F32)
    expected = codes(real * (F32(1) / t), 7, dtype, "away")
    for kernel in kernels(
        getattr(uk, name), described(dtype, s, 11), out=described(dtype, t, 7), **params
    ):
        assert_same(kernel.run(q), expected, kernel.name)


REAL = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "power": lambda a, b: np.power(wide(a), wide(b)).astype(F32),
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
}


@pytest.mark.parametrize(
    "scales", [(0.02, 0.031, 0.05), (0.5, 0.25, 1), (0.9, 0.37, 0.01), (7, 7.01, 1e-3)]
)
@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("name", REAL)
def test_arithmetic_on_every_pair(name, dtype, scales):
    values = every(dtype) if "8" in dtype else every(dtype)[::257]
    a, b, (sa, sb, t) = values[:, None], values, map(F32, scales)
    with np.errstate(all="ignore"):
        steps = REAL[name]((a.astype(F32) - 3) * sa, (b.astype(F32) - 100) * sb) / t
        near_a_tie = np.abs(steps % 1 - 0.5) <= 0.02
    expected = codes(steps, 21, dtype, "even")
    infos = described(dtype, sa, 3, a.shape), described(dtype, sb, 100, b.shape)
    out = described(dtype, t, 21, (None, None))
    for kernel in kernels(getattr(uk, name), *infos, out=out, vector=name != "power"):
        allowed = near_a_tie if kernel.name.endswith("folded") else 0
        assert (np.abs(wide(kernel.run(a, b)) - expected) <= allowed).all(), kernel.name


@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("target", QUANTIZED)
@pytest.mark.parametrize("source", FLOATS)
def test_quantize(source, target, rounding):
    near_ties = np.nextafter(np.arange(-300, 300, dtype=F32)[:, None] / 4, F32([-1e9, 1e9])).ravel()
    x = rounded(np.concatenate([wide(every("float16")), near_ties, [1e38, -1e38]]), source)
    for scale in (F32(0.5), F32(0.0173), F32(1e-40), F32(3e38)):
        with np.errstate(all="ignore"):
            expected = codes(x.astype(F32) / scale, 5, target, rounding)
        quant = uk.Quantization(scale, 5)
        for kernel in kernels(uk.quantize, x, quant=quant, dtype=target, rounding=rounding):
            assert_same(kernel.run(x), expected, f"{kernel.name} {scale}")


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", QUANTIZED)
def test_dequantize(source, target):
    q = every(source)
    expected = rounded((q.astype(F32) - 77) * F32(0.0173), target)
    for kernel in kernels(uk.dequantize, q, quant=uk.Quantization(0.0173, 77), dtype=target):
        assert_same(kernel.run(q), expected, kernel.name)


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_per_channel_there_and_back_in_windows(axis):
    x = np.random.default_rng(3).normal(0, 2, (5, 70, 3)).astype(F32)
    count, shape = x.shape[axis], [-1 if k == axis % 3 else 1 for k in range(3)]
    scales, zeros = np.linspace(0.01, 0.1, count, dtype=F32), np.arange(count) - 9
    quant = uk.Quantization(scales, zeros, axis)
    q = codes(x / scales.reshape(shape), zeros.reshape(shape), "int8", "even")
    back = (q - zeros.reshape(shape)).astype(F32) * scales.reshape(shape)
    for op, given, expected, dtype in (uk.quantize, x, q, "int8"), (uk.dequantize, q, back, F32):
        for kernel in kernels(op, given, quant=quant, dtype=dtype):
            out, parts = np.empty_like(expected), kernel.window(given).split(3)
            for part in parts:
                kernel.run(given, out=out, window=part)
            assert len(parts) == 3
            assert_same(out, expected, kernel.name)


def test_mistakes_that_are_made_by_hand():
    pixels = np.arange(256, dtype=F32) / F32(255)
    q = uk.quantize(pixels, quant=uk.Quantization(1 / 255, -128), dtype="int8")
    assert q.tolist() == list(range(-128, 128))
    assert uk.dequantize(np.array([100], "int8"), quant=uk.Quantization(0.5, -40))[0] == 70
    for rounding, expected in ("even", 2), ("away", 3):
        halves = np.full(301, 2.5, F32)
        q = uk.quantize(halves, quant=uk.Quantization(1), dtype="int8", rounding=rounding)
        assert set(q.tolist()) == {expected}


Q = described("int8", 0.1, shape=(4,))


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: uk.Quantization(0), "positive finite"),
        (lambda: uk.Quantization(1e-60), "positive finite"),
        (lambda: uk.Quantization(math.inf), "positive finite"),
        (lambda: uk.Quantization(1, 0.5), "zero_point must be an integer"),
        (lambda: uk.Quantization([1, 2]), "needs axis="),
        (lambda: uk.Quantization([1, 2], [0, 0, 0], axis=0), "one scale per channel"),
        (lambda: described("uint8", 1, -1), "fits uint8"),
        (lambda: described("int64", 1), "given int64"),
        (lambda: described("int8", [1, 2], shape=(3,), axis=0), "wanted 3 scales"),
        (lambda: described("int8", [1, 2], shape=(2,), axis=1), "axis 1 is not in"),
        (lambda: uk.add.configure(Q, Q), "need out="),
        (lambda: uk.add.configure(Q, 1, out=Q), "scalar"),
        (lambda: uk.add.configure(Q, Q, out=Q).run(np.ones(4, "i1"), 1), "scalar"),
        (lambda: uk.add.configure(Q, np.ones(4, "i1"), out=Q), "both inputs quantized"),
        (lambda: uk.add.configure(Q, Q, out=Q, overflow="wrap"), "saturates"),
        (lambda: uk.relu.configure(np.ones(4, "i1"), out=Q), "as out"),
        (lambda: uk.exp(Q, out=Q), "no one-shot form"),
        (lambda: uk.dequantize(np.ones(4, "i1")), "wanted quant="),
        (lambda: uk.cast.configure(Q, dtype="float32"), "uk.dequantize"),
    ],
)
def test_refusals(attempt, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        attempt()


@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -5), ("uint8", 128)])
@pytest.mark.parametrize("scale", [0.047, 1 / 255, 0.5, 3, 1e-45, 2e-39, 1e36, 3.4e38])
def test_quantize_by_product_equals_the_division(scale, dtype, zero_point, rounding):
    """Each value fills a vector of its own, so that no neighbour sends it the exact way."""
    scale, large = F32(scale), 2.0 ** np.arange(8, 40, 0.25)
    with np.errstate(all="ignore"):
        ties = (np.concatenate([np.arange(-135, 135) + 0.5, large, -large]) * scale).astype(F32)
        near = (ties.view(np.int32)[:, None] + np.arange(-6, 7, dtype=np.int32)).view(F32)
        x = np.repeat(np.append(near, F32([0, np.inf, -np.inf, np.nan, 3e38, -3e38])), 128)
        expected = codes(x / scale, zero_point, dtype, rounding)
    quant = uk.Quantization(scale, zero_point)
    for kernel in kernels(uk.quantize, x, quant=quant, dtype=dtype, rounding=rounding):
        assert_same(kernel.run(x), expected, kernel.name)


def test_one_scale_in_an_array_is_per_tensor():
    assert uk.Quantization(np.float32([0.5]), np.int8([3])) == uk.Quantization(0.5, 3)


def test_uint16_and_int32_codes_can_be_converted_and_no_more():
    x, quant = np.linspace(-500, 500, 4001, dtype=F32), uk.Quantization(0.01, 40_000)
    expected = codes(x / F32(0.01), 40_000, "uint16", "even")
    for kernel in kernels(uk.quantize, x, quant=quant, dtype="uint16"):
        assert_same(kernel.run(x), expected, kernel.name)
    sums = np.int32([-(2**31), -1, 2**24 + 1, 2**31 - 1] * 20)
    for q, zero in [(expected, 40_000), (sums, 0), (sums, 2**24 + 3)]:
        for kernel in kernels(uk.dequantize, q, quant=uk.Quantization(0.01, zero)):
            assert_same(kernel.run(q), (q.astype(np.int64) - zero).astype(F32) * F32(0.01))
    assert "given int32" in uk.quantize.validate(x, quant=quant, dtype="int32").reason
    wide_codes = described("uint16", 1)
    assert "given uint16" in uk.relu.validate(wide_codes, out=wide_codes).reason


@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_block_whose_scale_is_zero_has_its_zero_point(dtype, rounding):
    x = np.tile(F32([0, -0.0, 3, -3, 1e30, np.inf, -np.inf, np.nan]), (2, 12))
    scales, zeros = F32([[0, 2, -0.0], [2, 0, 1e-45]]), np.array([[1, 2, 3], [4, 5, 6]])
    params = {"quant": uk.Quantization(scales, zeros, 1, 32), "dtype": dtype, "rounding": rounding}
    scales, zeros = scales.repeat(32, axis=1), zeros.repeat(32, axis=1)
    with np.errstate(all="ignore"):
        expected = np.where(scales == 0, zeros, codes(x / scales, zeros, dtype, rounding))
    for kernel in kernels(uk.quantize, x, **params):
        assert_same(kernel.run(x), expected.astype(dtype), kernel.name)


def test_zero_scales_are_offered_only_to_implementations_that_take_them(scratch_table):
    def prepare(problem):
        return lambda x, out: out.fill(99)

    def chosen(weights):
        quant = uk.Quantization(np.abs(weights).reshape(1, 2, 32).max(axis=2) / 7, axis=1, block=32)
        return uk.quantize.configure(weights, quant=quant, dtype="int8").name

    ones, half_zeros = np.ones((1, 64), F32), F32([[0] * 32 + [1] * 32])
    uk.quantize.register("earlier", takes=["block"])(prepare)
    assert chosen(ones) == "earlier" != chosen(half_zeros)
    uk.quantize.register("later", takes=["block", "zero_scales"])(prepare)
    assert chosen(half_zeros) == "later"
