"""Integer `matmul`, and `dense` with quantized weights or inputs."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd
from products import (
    any_shape,
    assert_within_bound,
    fma,
    in_the_stated_order,
    normal,
    vector_kernels,
)

import ukernel as uk

MIXES = list(itertools.product(["int8", "uint8"], repeat=2))


def codes(*shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    random = np.random.default_rng([seed, *shape])
    return random.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def exact(a, b):
    return (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)


def any_matmul(left, right):
    return kernels(uk.matmul, any_shape(None, None, dtype=left), any_shape(None, None, dtype=right))


@pytest.mark.parametrize(("left", "right"), MIXES)
def test_integer_products_are_exact_at_the_greatest_depth_and_refused_beyond(left, right):
    ends = [[np.iinfo(name).min, np.iinfo(name).max] for name in (left, right)]
    depth = (2**31 - 1) // (max(map(abs, ends[0])) * max(map(abs, ends[1])))
    a, b = (
        np.array(pair, name)[:, None].repeat(depth + 1, 1)
        for pair, name in zip(ends, (left, right), strict=True)
    )
    for kernel in any_matmul(left, right):
        expected = (np.outer(*ends) * depth).astype(np.int32)
        assert_same(kernel.run(a[:, 1:], b[:, 1:].T), expected, kernel.name)
        with pytest.raises(uk.ValidationError, match=f"overflow int32.*at most {depth}"):
            kernel.run(a, b.T)


@pytest.mark.parametrize(("left", "right"), [("int8", "uint8"), ("uint8", "int8")])
def test_integer_products_are_exact_for_every_small_size(left, right):
    a, b = codes(250, 1100, dtype=left), codes(1100, 130, dtype=right)
    sizes = [
        *itertools.product(range(1, 18), [5], [64]),
        *itertools.product([3], range(70), [64]),
        *itertools.product([3], [9], range(49, 66)),
        (250, 1100, 128),
        (64, 9, 1),
    ]
    for threads, layout in [(1, b), (2, b.T.copy().T)]:
        with uk.use(threads=threads):
            for kernel, (m, k, n) in itertools.product(any_matmul(left, right), sizes):
                operands = a[:m, :k], layout[:k, :n]
                assert_same(kernel.run(*operands), exact(*operands), (kernel.name, m, k, n))


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "outputs"),
    [
        (8, None, False, 61),
        (8, 300, True, 61),
        (4, 32, False, 61),
        (4, 7, True, 3),
        (4, None, False, 61),
    ],
)
def test_quantized_weights_give_the_product_with_their_real_values(bits, block, has_zeros, outputs):
    x, weights, bias = normal(9, 601), codes(outputs, 601) >> 8 - bits, normal(outputs)
    shape = (outputs, -(-601 // (block or 601)))
    # Scales that float16 holds are stored in it.
    scales = np.abs(normal(*shape, dtype="float16" if block == 32 else "float32")).astype("f4") + 0
    zeros = codes(*shape) >> 5 if has_zeros else np.zeros(shape, np.int8)
    quant = (
        uk.Quantization(scales, zeros, axis=1, block=block)
        if block
        else uk.Quantization(scales[:, 0], zeros[:, 0], axis=0)
    )
    which = np.arange(601) // (block or 601)
    centred = weights.astype(np.float64) - zeros[:, which]
    expected = in_the_stated_order(x, centred.T, block, scales.T) + bias
    for kernel in kernels(
        uk.dense, any_shape(None, 601), weights=weights, bias=bias, weights_quant=quant
    ):
        assert_within_bound(kernel.run(x), x, (centred * scales[:, which]).T, bias, kernel.name)
        assert_same(kernel.problem.params["weights"], weights)
        if kernel.backend == "simd":
            for rows in (9, 2, 1):
                assert_same(kernel.run(x[:rows]), expected[:rows], kernel.name)
            one_shot = uk.dense(x, weights, bias, weights_quant=quant, kernel=kernel.name)
            assert_same(one_shot, expected, kernel.name)


def test_an_input_is_quantized_row_by_row():
    x, weights, bias = (
        normal(7, 77) * np.logspace(-3, 3, 7, dtype="f4")[:, None],
        codes(61, 77),
        normal(61),
    )
    quant = uk.Quantization(np.linspace(0.01, 0.02, 61), axis=0)
    scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    real = exact(np.rint(x / scale), weights.T) * scale.astype("f8") * quant.scale
    x[1], x[2, 76], x[3, 0] = 0, np.nan, -np.inf
    real[1], real[2:4] = 0, np.nan
    options = {"weights": weights, "bias": bias, "weights_quant": quant, "quantize_input": True}
    results = {}
    for kernel in kernels(uk.dense, x, **options):
        result = kernel.run(x)
        assert (np.isnan(result) == np.isnan(real)).all(), kernel.name
        assert not (np.abs(result - real - bias) > 2.0**-22 * (np.abs(real) + np.abs(bias))).any()
        assert_same(result[1], bias)
        assert_same(result, results.setdefault(kernel.backend, result), kernel.name)
    assert_same(uk.dense(x, **options), uk.dense.configure(x, **options).run(x))


@pytest.mark.parametrize(
    ("dtype", "zero", "weights_zero", "depth"), [("int8", -7, 0, 72), ("uint8", 200, 3, 75)]
)
def test_a_quantized_layer_scales_its_exact_sum(dtype, zero, weights_zero, depth):
    x, weights, bias = codes(11, depth, dtype=dtype), codes(61, depth), codes(61).astype("i4") * 99
    quant = uk.Quantization(np.linspace(1e-3, 2e-3, 61), np.arange(61) % 2 * weights_zero, axis=0)
    sums = exact(x.astype("i8") - zero, weights.T.astype("i8") - np.array(quant.zero_point))
    real = (sums + bias) * 0.125 * np.array(quant.scale)
    info = uk.TensorInfo.of(x, uk.Quantization(0.125, zero))
    out = uk.TensorInfo(real.shape, dtype, uk.Quantization(0.2, 20))
    options = {"weights": weights, "bias": bias, "weights_quant": quant}
    for kernel in kernels(uk.dense, info, **options):
        bound = 2.0**-22 * (np.abs(sums) + np.abs(bias)) * 0.125 * np.array(quant.scale)
        assert (np.abs(kernel.run(x) - real) <= bound).all(), kernel.name
    steps = np.clip(np.maximum(real, 0) / np.float32(0.2) + 20, 0, np.iinfo(dtype).max)
    for kernel in kernels(uk.dense, info, **options, activation="relu", out=out):
        assert kernel.run(x).dtype == dtype and np.abs(kernel.run(x) - steps).max() < 0.5001
        assert_same(kernel.problem.params["weights"], weights)
        one_row = [uk.TensorInfo((None,), dtype, each.quant) for each in (info, out)]
        alone = uk.dense.configure(
            one_row[0], **options, activation="relu", out=one_row[1], kernel=kernel.name
        )
        assert_same(alone.run(x[4]), kernel.run(x)[4], kernel.name)


def test_the_depth_of_a_quantized_layer_counts_its_zero_points():
    def validate(depth, zero):
        x = uk.TensorInfo((1, depth), "int8", uk.Quantization(1, zero))
        return uk.dense.validate(
            x, weights=np.zeros((1, depth), "i1"), weights_quant=uk.Quantization(1)
        )

    assert validate(131_071, 0) and validate(65_793, 127)
    assert "overflow int32" in validate(65_794, 127).reason


@pytest.mark.parametrize(("axis", "block"), [(-1, 32), (0, 2), (1, 4), (2, 100)])
@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_each_block_has_its_own_scale_and_zero_point(axis, block, dtype):
    x = normal(5, 9, 70) * 20
    shape = list(x.shape)
    shape[axis] = -(-shape[axis] // block)
    scales, zeros = np.abs(normal(*shape)) + np.float32(0.1), np.abs(codes(*shape) >> 2)
    quant = uk.Quantization(scales, zeros, axis=axis, block=block)
    scale, zero = (each.repeat(block, axis)[:5, :9, :70] for each in (scales, zeros))
    expected = np.clip(np.rint(x / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(
        dtype
    )
    for kernel in kernels(uk.quantize, x, quant=quant, dtype=dtype):
        assert_same(kernel.run(x), expected, kernel.name)
    real = (expected.astype("f4") - zero) * scale
    for kernel in kernels(uk.dequantize, uk.TensorInfo.of(expected, quant)):
        assert_same(kernel.run(expected), real, kernel.name)
    assert_same(uk.fuse(lambda q: uk.dequantize(q, quant=quant) * 2)(expected), real * 2)


BLOCKS = uk.Quantization(np.ones((2, 2)), axis=1, block=4)


def test_blocks_compare_by_value():
    def with_last(scale=1, zero=0):
        scales, zeros = np.ones((9, 2)), np.zeros((9, 2), int)
        scales[-1, -1], zeros[-1, -1] = scale, zero
        return uk.Quantization(scales, zeros, axis=1, block=4)

    assert with_last() == with_last() and hash(with_last()) == hash(with_last())
    assert with_last(scale=2) != with_last() != with_last(zero=1)
    ones = np.ones((9, 8), np.int8)
    assert [uk.dequantize(ones, quant=with_last(s))[-1, -1] for s in (1, 2, 2, 3)] == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uk.Quantization(np.ones((2, 2)), block=4), "needs axis="),
        (lambda: uk.Quantization(1.0, axis=0, block=4), "as many axes"),
        (lambda: uk.Quantization([1.0], axis=0, block=0), "from 1 up"),
        (lambda: uk.Quantization(np.ones((2, 2)), [0, 0], axis=1, block=4), "one zero point"),
        (lambda: uk.TensorInfo((2, 9), "int8", BLOCKS), r"scales of shape \(2, 3\)"),
        (lambda: uk.TensorInfo((2, 8, 1), "int8", BLOCKS), "scales of shape"),
        (
            lambda: uk.quantize.configure(any_shape(2, None), quant=BLOCKS, dtype="i1").run(
                normal(2, 9)
            ),
            "scales of shape",
        ),
        (lambda: uk.relu.configure(uk.TensorInfo((2, 8), "int8", BLOCKS)), "uk.dequantize"),
        (
            lambda: uk.dense(normal(8), codes(2, 8), weights_quant=BLOCKS, quantize_input=True),
            "takes blocks of 32",
        ),
    ],
)
def test_what_is_refused_of_blocks(call, message):
    with pytest.raises(uk.ValidationError, match=message):
        call()


def test_an_implementation_that_does_not_know_of_blocks_is_not_offered_them(scratch_table):
    uk.dequantize.register("older")(lambda problem: lambda q, out: out.fill(0))
    q = codes(2, 8)
    assert uk.dequantize.configure(q, quant=uk.Quantization(1)).name == "older"
    assert uk.dequantize.configure(q, quant=BLOCKS).name != "older"


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantized_layer_is_within_a_step_of_litert(dtype):
    recorded = np.load(Path(__file__).parents[1] / "data" / "litert_dense.npz")
    shift = 128 * (dtype == "uint8")
    x, expected = recorded["x"].astype(int) + shift, recorded["out"].astype(int) + shift
    options = {
        "weights": recorded["weights"],
        "bias": recorded["bias"],
        "weights_quant": uk.Quantization(recorded["scales"], axis=0),
        "out": uk.TensorInfo(expected.shape, dtype, uk.Quantization(0.031, shift - 5)),
    }
    info = uk.TensorInfo(x.shape, dtype, uk.Quantization(0.017, shift + 3))
    assert len(np.unique(expected)) > 150
    for kernel in kernels(uk.dense, info, **options):
        errors = np.abs(kernel.run(x.astype(dtype)) - expected)
        assert errors.max() <= 1 and errors.mean() < 0.01, kernel.name


def by_blocks_of_integers(x, weights, scales):
    total = np.zeros((len(x), len(weights)), np.float32)
    for number, first in enumerate(range(0, x.shape[1], 32)):
        block = x[:, first : first + 32]
        scale = np.abs(block).max(axis=1, keepdims=True) / np.float32(127)
        with np.errstate(all="ignore"):
            steps = np.where(scale > 0, np.rint(block / scale).clip(-127, 127), 0)
        sums = exact(steps, weights[:, first : first + 32].T)
        total = fma(sums.astype(np.float32), scale * scales[:, number], total)
    return total


@needs_simd
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("depth", [64, 333])
def test_products_by_block_are_as_stated_in_any_batch_and_at_the_extremes(bits, depth):
    x, weights = normal(15, depth), codes(45, depth) >> 8 - bits
    x[0], x[1], x[2, :32], x[3] = 1, -1, 0, x[3] * 1e-42
    weights[0], weights[1] = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    scales = normal(45, -(-depth // 32))
    scales[2, 0] = 0
    expected = by_blocks_of_integers(x, weights, scales)
    given = {"weights_quant": uk.Quantization(scales, axis=1, block=32), "quantize_input": True}
    for kernel in vector_kernels(uk.dense, any_shape(None, depth), weights=weights, **given):
        assert "int8_dense" in kernel.name
        for rows in (1, 2, 7, 15):
            assert_same(kernel.run(x[:rows]), expected[:rows], kernel.name)
        assert_same(uk.dense(x, weights, kernel=kernel.name, **given), expected)
        spoilt = x[:3].copy()
        spoilt[0, 40], spoilt[2, -1] = np.inf, np.nan
        assert np.isnan(kernel.run(spoilt)).all(axis=1).tolist() == [True, False, True]
    assert_same(pickle.loads(pickle.dumps(kernel)).run(x), expected)


def test_signed_scales_are_for_reading_and_for_implementations_that_take_them(scratch_table):
    quant = uk.Quantization([[-0.5, 0]], axis=1, block=2)
    uk.dequantize.register("earlier", takes=["block"])(lambda problem: 1 / 0)
    assert uk.dequantize(np.int8([[2, -4, 5, 6]]), quant=quant).tolist() == [[-1, 2, 0, 0]]
    with pytest.raises(uk.ValidationError, match=r"wanted positive scales; given -0\.5"):
        uk.quantize(np.ones((1, 4)), quant=quant, dtype="int8")
    with pytest.raises(uk.ValidationError, match=r"positive finite float32; given -1\.0$"):
        uk.Quantization([1.0] * 500 + [-1.0], axis=0)


@pytest.mark.parametrize("quantize_input", [False, True])
def test_a_block_of_weights_whose_scale_is_zero_adds_nothing(quantize_input):
    x, weights = normal(14, 96), normal(20, 96)
    weights[:, 32:64] = weights[3] = 0
    scales = np.abs(weights).reshape(20, 3, 32).max(axis=2) / 7  # the manual's recipe
    quant = uk.Quantization(scales, axis=1, block=32)
    stored = uk.quantize(weights, quant=quant, dtype="int8")
    kept = np.r_[:32, 64:96]
    without = uk.Quantization(scales[:, ::2], axis=1, block=32)
    options = {"weights": stored, "weights_quant": quant, "quantize_input": quantize_input}
    for kernel in vector_kernels(uk.dense, any_shape(None, 96), **options):
        expected = uk.dense(
            x[:, kept], stored[:, kept], weights_quant=without, quantize_input=quantize_input
        )
        assert expected[:, 2].all() and not expected[:, 3].any()
        for rows in (1, 14):
            assert_same(kernel.run(x[:rows]), expected[:rows], kernel.name)
        assert_same(uk.dense(x, kernel=kernel.name, **options), expected, kernel.name)
