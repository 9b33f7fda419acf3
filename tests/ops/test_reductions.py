"""The reductions and norms, against oracles that share no code with the library."""

import itertools
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from helpers import (
    FLOATS,
    HALF_FLOATS,
    HAS_SIMD,
    assert_same,
    kernels,
    needs_simd,
    shuffled_in_memory,
    wide,
)

import ukernel as uk
from ukernel.codegen.jit import Program
from ukernel.core.dtypes import INTEGERS, resolve

U = 2.0**-24
LIKE_NUMPY = [uk.sum, uk.mean, uk.max, uk.min, uk.argmax, uk.argmin]


def each(operators):
    return pytest.mark.parametrize("op", operators, ids=lambda op: op.name)


def normal(*shape, name="float32"):
    return np.random.default_rng(shape).normal(0, 3, shape).astype(resolve(name))


def results(op, *inputs, **params):
    """What each matching implementation gives, the reference included."""
    return [kernel.run(*inputs) for kernel in kernels(op, *inputs, **params)]


def best(op, *inputs, **params):
    kernel = op.configure(*inputs, **params)
    assert kernel.backend == "simd" or not HAS_SIMD
    return kernel.run(*inputs)


@each(LIKE_NUMPY)
def test_axes_shapes_and_scalars_are_numpys(op):
    x = np.random.default_rng(0).integers(-99, 99, (3, 18, 5, 20)).astype(np.int16)
    several = [] if "arg" in op.name else [(0, 2), (1, 3), (2, 3), (3, 0, 1), ()]
    for axis, keepdims in itertools.product([None, 0, 1, -1, *several], (False, True)):
        expected = getattr(np, op.name)(x, axis, keepdims=keepdims)
        assert type(op(x, axis, keepdims=keepdims)) is type(expected)
        assert_same(best(op, x, axis=axis, keepdims=keepdims), expected, axis)
    assert_same(best(op, x[:, ::-2].T), getattr(np, op.name)(x[:, ::-2].T))
    assert_same(best(op, np.array(7, np.int16)), getattr(np, op.name)(np.int16(7)))


@pytest.mark.parametrize("name", [*INTEGERS, "bool"])
def test_integers_are_exact_at_their_limits(name):
    low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
    x = np.random.default_rng(0).integers(low, high, (3, 70_001), name, endpoint=True)
    x[0], x[1, 1:] = high, low
    for op in (uk.sum, uk.min, uk.argmax):
        assert_same(best(op, x, axis=1), getattr(np, op.name)(x, 1), op.name)
    exact = [float(Fraction(sum(map(int, row)), len(row))) for row in x]
    tolerance = 2.0**-47 * high if "64" in name else 0
    assert np.abs(best(uk.mean, x, axis=1) - exact).max() <= tolerance


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("int16", "int8"), ("uint8", "float32"), ("float32", "float64"), ("float64", "float16")],
)
def test_dtype_is_that_of_the_terms_and_the_result(given, wanted):
    x = np.arange(100, dtype=given) * np.array(1.0001 if given == "float64" else 2, given)
    for total in results(uk.sum, x, dtype=wanted):
        assert_same(
            total,
            wide(x.astype(wanted)).sum().astype(int if wanted == "int8" else float).astype(wanted),
        )


def test_what_has_no_simd_implementation_runs_on_the_reference():
    assert uk.sum(np.array([1j, 2])) == 2 + 1j
    assert uk.sum([1.5, 2.5], dtype="int32") == 3
    assert uk.mean([1, 2], dtype="int32") == 1
    assert uk.softmax([0.0, 0.0]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_a_hundred_million_tenths(name):
    tenth, count = np.dtype(name).type(0.1), 10**8 if HAS_SIMD else 10**7
    x = np.broadcast_to(np.full(10_000, tenth), (count // 10_000, 10_000))
    exact = Fraction(float(tenth)) * count
    assert abs(Fraction(float(best(uk.sum, x))) - exact) <= 26 * np.finfo(name).epsneg * exact


@pytest.mark.parametrize("name", ["float32", "float64"])
@pytest.mark.parametrize("order", "CF")
def test_small_terms_after_a_large_one_are_not_lost(name, order):
    unit = float(np.finfo(name).epsneg)
    x = np.full((4, 300_000), unit / 2000, name, order)
    x[:, 0] = 1
    for total in results(uk.sum, x, axis=1):
        assert np.abs(wide(total) - math.fsum(x[0])).max() <= 32 * unit


@pytest.mark.parametrize("name", HALF_FLOATS)
def test_16_bit_floats_are_added_in_float32(name):
    x = np.full(5000, 1000, resolve(name))
    assert {float(mean) for mean in results(uk.mean, x)} == {1000}
    assert set(map(float, results(uk.vecdot, x[:16], x[:16], dtype="float32"))) == {16e6}


def test_every_short_length_with_nan_and_ties_in_every_place():
    for n in (1, 2, 5, 16, 17, 31, 63, 64, 65, 130):
        x = normal(2 * n + 16, n).round()
        x[range(n), range(n)] = np.nan
        x[:n:2, -1] = np.nan
        for op, layout in itertools.product((uk.min, uk.argmax), (x, np.asfortranarray(x))):
            expected = getattr(np, op.name)(x, 1)
            assert_same(best(op, layout, axis=1), expected, n, signed_zeros=False)


def test_a_search_finds_the_first_of_equals_in_any_block():
    places = [0, 63, 64, 1023, 1024, 2047, 2048, 2111, 2112, 2199]
    x = np.zeros((len(places), 2200), np.float32)
    for row, place in enumerate(places):
        x[row, place::37] = -1
    for layout in (x, np.asfortranarray(x)):
        assert best(uk.argmin, layout, axis=1).tolist() == places


def test_no_elements():
    empty = np.empty((20, 0), np.float32)
    assert_same(uk.sum(empty, 1), np.zeros(20, np.float32))
    assert_same(uk.sum(np.empty((0, 20), np.float32), 0), np.zeros(20, np.float32))
    assert np.isnan(uk.mean(empty)) and uk.max(empty, 0).shape == (0,)
    assert uk.softmax(empty).shape == uk.top_k(empty, 0)[1].shape == (20, 0)
    for op in (uk.max, uk.argmin):
        kernel = op.configure(uk.TensorInfo((None, None), "float32"), axis=1)
        kernel.run(np.ones((20, 1), np.float32))
        with pytest.raises(uk.ValidationError, match="no elements"):
            kernel.run(empty)


@pytest.mark.parametrize("names", [*itertools.product(["int8", "uint8"], repeat=2)], ids="×".join)
def test_vecdot_of_bytes_is_exact_up_to_the_length_that_could_overflow(names):
    extreme = {"int8": -128, "uint8": 255}
    longest = (2**31 - 1) // abs(math.prod(map(extreme.get, names)))
    a, b = (
        np.random.default_rng(k).integers(0, 256, (2, longest + 1)).astype(n)
        for k, n in enumerate(names)
    )
    a[0], b[0] = map(extreme.get, names)
    for total in results(uk.vecdot, a[:, 1:], b[:, 1:]):
        assert_same(total, (a.astype(int) * b)[:, 1:].sum(1).astype(np.int32))
    with pytest.raises(uk.ValidationError, match="could overflow int32"):
        uk.vecdot(a, b)


@pytest.mark.parametrize("name", FLOATS)
def test_vecdot_broadcasts_and_keeps_its_bound(name):
    a, b = normal(5, 1, 1500, name=name), normal(4, 1500, name=name)
    terms = wide(a) * wide(b)
    exact = np.apply_along_axis(math.fsum, -1, terms)
    unit, dtype = (2.0**-53, None) if name == "float64" else (U, "float32")
    for total in results(uk.vecdot, a, b, dtype=dtype):
        assert (np.abs(total - exact) <= 32 * unit * np.abs(terms).sum(-1)).all()


@pytest.mark.parametrize("n", [1, 3, 20, 100, 5000])
def test_softmax_of_masked_and_wide_scores(n):
    x = normal(24, n) * np.geomspace(0.01, 30, 24, dtype=np.float32)[:, None] + 1000
    x[::2, 1::3] = -np.inf
    shifted = wide(x) - x.max(1, keepdims=True)
    logs = shifted - np.logaddexp.reduce(shifted, 1, keepdims=True)
    masked, exact = np.isinf(x), np.exp(logs)
    for y in results(uk.softmax, x):
        bound = np.maximum((64 - np.where(masked, 0, shifted)) * U * exact, 2.0**-126)
        assert (np.abs(y - exact) <= bound).all() and not y[masked].any()
    for y in results(uk.log_softmax, x):
        assert (y[masked] == -np.inf).all()
        y, exact = y[~masked], logs[~masked]
        assert (np.abs(y - exact) <= (28 + math.log(n) + 10 * np.abs(exact)) * U).all()
    x[0], x[1, -1], x[2, -1], x[3, 0] = -np.inf, np.inf, np.nan, np.nan
    for y in results(uk.softmax, x) + results(uk.log_softmax, x):
        assert np.isnan(y[:4]).all() and not np.isnan(y[4:]).any()


@pytest.mark.parametrize("n", [3, 20, 768, 50_001])
def test_norms_of_rows_with_a_large_offset(n):
    x, weight, bias = normal(18, n) / 3 + 1000, normal(n), normal(1, n)[0]
    x[0], x[1] = 1000.1, -1e15
    centred = wide(x) - np.array([[math.fsum(row) / n] for row in x])
    centred[:2] = 0
    scale = np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5)
    exact = centred / scale * weight + bias
    rho = 1 + 25 * U * 1000 / scale
    bound = ((32 + 48 * np.abs(centred / scale)) * rho**2 * np.abs(weight) + np.abs(exact)) * U
    for y in results(uk.layer_norm, x, weight, bias):
        assert (np.abs(y - exact) <= bound).all() and (y[:2] == bias).all()
    exact = wide(x) / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 1e-6) * weight
    for y in results(uk.rms_norm, x, weight):
        assert (np.abs(y - exact) <= 19 * U * np.abs(exact)).all()


@pytest.mark.parametrize("name", HALF_FLOATS)
def test_a_weight_or_bias_may_be_stored_or_absent_or_float32(name):
    x, weight, bias = normal(4, 40, name=name), normal(40), normal(40, name=name)
    expected = best(uk.layer_norm, x.astype(np.float32), weight, bias.astype(np.float32))
    assert_same(best(uk.layer_norm, x, weight, bias), expected.astype(x.dtype))
    assert_same(best(uk.layer_norm, x, weight=weight, bias=bias), expected.astype(x.dtype))
    assert_same(uk.layer_norm(x, bias=bias), uk.layer_norm(x, [1] * 40, bias))


@needs_simd
@each([uk.sum, uk.max, uk.argmax, uk.softmax, uk.layer_norm])
def test_a_row_has_the_same_bits_in_any_layout_batch_or_number_of_threads(op):
    for n in (7, 13, 21, 40, 333, 2200, 150_000):
        x = normal({13: 8200, 333: 2100, 150_000: 2}.get(n, 70), n)
        x[1] = np.copysign(0, x[1])
        expected = best(op, x, axis=1)
        for threads in (1, 3):
            with uk.use(threads=threads):
                assert_same(best(op, x, axis=1), expected, n)
                assert_same(best(op, x[1], axis=0), expected[1], n)
                assert_same(best(op, x[0], axis=0), expected[0], n)
                assert_same(best(op, np.ascontiguousarray(x.T), axis=0).T, expected, n)
                assert_same(best(op, x.repeat(2, 1)[:, ::2], axis=1), expected, n)


@needs_simd
def test_attention_over_short_sentences_compiles_softmax_once(monkeypatch):
    uk.softmax(normal(200, 17))
    monkeypatch.setattr(Program, "_link", lambda self: pytest.fail("it compiled"))
    for n in range(9, 17):
        assert np.allclose(uk.softmax(normal(200, n)).sum(axis=1), 1)


@needs_simd
@each([uk.sum, uk.softmax])
def test_several_axes_are_one_row_in_c_order(op):
    x = normal(30, 17, 50, 6)
    for axes in [(0, 2), (1, 3), (0, 2, 3)]:
        last = range(-len(axes), 0)
        moved = np.moveaxis(x, axes, last)
        expected = best(op, moved.reshape(*moved.shape[: -len(axes)], -1), axis=-1)
        given = best(op, x, axis=axes)
        given = np.moveaxis(given, axes, last) if op is uk.softmax else given
        assert_same(given.reshape(expected.shape), expected, axes)


@needs_simd
@pytest.mark.parametrize("axis", [0, 1])
def test_memory_does_not_grow_with_the_batch(axis):
    x = np.ones((100_000, 40) if axis else (40, 100_000), np.float32)
    kernel = uk.softmax.configure(x, axis=axis)
    with uk.use(threads=2):
        kernel.run(x, out=x)
        tracemalloc.start()
        kernel.run(x, out=x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < x.nbytes / 20


def ranked(row, k, largest):
    def key(index):
        value = row[index]
        rank = (value != value, 0 if value != value else value)
        return rank, -index if largest else index

    return sorted(range(len(row)), key=key, reverse=largest)[:k]


@pytest.mark.parametrize("name", ["float32", "float16", "float64", "uint8", "int32", "uint64"])
def test_top_k_is_sorted_with_nan_largest_and_equals_in_order(name):
    pool = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, *normal(30)]
    if name in INTEGERS:
        pool = [np.iinfo(name).min, np.iinfo(name).max, *range(30)]
    largest = name not in ("float16", "int32")
    for rows, n, k in [(19, 3, 3), (19, 70, 32), (2, 70, 33), (2, 900, 60), (1, 50, 50)]:
        x = np.random.default_rng(n).choice(np.array(pool, name), (rows, n))
        order = np.array([ranked(row, k, largest) for row in x.tolist()])
        for values, indices in results(uk.top_k, x, k=k, largest=largest):
            assert_same(indices, order)
            assert_same(values, np.take_along_axis(x, order, 1))
        assert_same(best(uk.top_k, x.T.copy(), k=k, axis=0, largest=largest)[1], order.T)


def test_top_k_keeps_the_first_of_equals_that_share_a_vector():
    assert best(uk.top_k, np.float32([0, 5, 5, 1, 5]), k=1)[1].tolist() == [1]


def test_threads_share_top_k_of_one_long_row():
    x = normal(400_001).round()
    with uk.use(threads=3):
        values, indices = best(uk.top_k, x, k=100)
    assert_same(indices, np.argsort(-x, kind="stable")[:100])
    assert_same(values, x[indices])


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: uk.sum(X, 2), "axis 2 is out of range"),
        (lambda: uk.argmax(X, (0, 1)), "wanted one axis"),
        (lambda: uk.max(X.astype(complex)), "given complex128"),
        (lambda: uk.sum(X.astype(complex), dtype="float32"), "complex sum"),
        (lambda: uk.top_k(X, 4), "at most the axis's length, 3"),
        (lambda: uk.top_k(X, -1), "k must be an integer"),
        (lambda: uk.top_k(X, 1, axis=None), "wanted one axis"),
        (lambda: uk.vecdot(X, X[0, :2]), "shapes that fit"),
        (lambda: uk.vecdot(X, X.astype(np.int8)), "one dtype"),
        (lambda: uk.vecdot(X, X, dtype="float16"), "dtype must be float32"),
        (lambda: uk.softmax(X.astype(int)), "given int64"),
        (lambda: uk.rms_norm(X, eps=-1), "eps must be"),
        (lambda: uk.rms_norm.configure(X, weight=X[0, :2]), "shapes that fit"),
        (lambda: uk.layer_norm(X, bias=np.ones(3, int)), "as weight or bias"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        call()


@pytest.mark.slow
def test_one_shot_calls_on_random_shapes_layouts_and_axes():
    """Plans are replayed for other sizes, so a guard that is missing shows here."""
    random = np.random.default_rng(0)
    for _ in range(3000):
        shape = random.choice(
            [1, 2, 3, 5, 16, 17, 21, 30, 64, 70, 130, 1100, 2100], random.integers(1, 4)
        )
        if math.prod(shape) > 400_000:
            continue
        x = random.integers(-4, 5, shape).astype(np.float32)
        x = x[tuple(slice(None, None, random.choice([1, 1, 1, 2, -1])) for _ in shape)]
        x = x.transpose(random.permutation(x.ndim)) if random.random() < 0.3 else x
        axis = int(random.integers(x.ndim))
        axes = tuple(k for k in range(x.ndim) if k == axis or random.random() < 0.3)
        k, label = min(x.shape[axis], random.choice([1, 3, 40])), (x.shape, x.strides, axes)
        with uk.use(threads=int(random.choice([1, 3]))):
            assert_same(uk.sum(x, axes), x.sum(axes), label)
            assert_same(uk.argmax(x, axis), x.argmax(axis), label)
            order = np.argsort(-x, axis, kind="stable").take(range(k), axis)
            assert_same(uk.top_k(x, k, axis)[1], order, label)
            exact = np.exp(wide(x)) / np.exp(wide(x)).sum(axes, keepdims=True)
            assert np.allclose(uk.softmax(x, axes), exact, 72 * U, 0), label


def test_vecdot_looks_for_overflow_along_the_axis_that_it_sums():
    tall = np.full((200_000, 2), -128, np.int8)
    with pytest.raises(uk.ValidationError, match=r"200000 products .* could overflow int32"):
        uk.vecdot(tall, tall, axis=0)
    assert (uk.vecdot(tall.T, tall.T, axis=0) == 2 * 128**2).all()


def test_a_weight_keeps_its_digits_beside_float64_and_is_rounded_beside_float32():
    weight = [0.1, 0.2, 0.3]
    for name in ("float64", "float32"):
        x = np.ones(3, name)
        for given in (weight, np.array(weight)):
            for name_of_kernel in (None, "reference"):
                kernel = uk.rms_norm.configure(x, weight=given, eps=0, kernel=name_of_kernel)
                assert_same(kernel.run(x), np.array(weight, name))
        assert_same(uk.rms_norm(x, np.array(weight), eps=0), np.array(weight, name))


def test_several_axes_must_match_one_by_one():
    with pytest.raises(uk.ValidationError, match="shapes that fit"):
        uk.vecdot(np.ones((2, 3)), np.ones((3, 2)), axis=(0, 1))
    assert uk.vecdot(np.ones((2, 3)), np.ones((2, 3)), axis=(0, 1)) == 6


@each([uk.layer_norm, uk.rms_norm])
def test_a_float64_weight_is_rounded_and_keeps_the_simd_implementation(op):
    x, weight = normal(5, 70), normal(70, name="float64")
    assert_same(best(op, x, weight), best(op, x, weight.astype(np.float32)))


def padded(x, length, filler):
    return np.pad(x, [(0, 0), (0, length - x.shape[1])], constant_values=filler)


@needs_simd
@pytest.mark.parametrize("name", ["float32", "float64"])
@pytest.mark.parametrize("order", "CF")
@each([uk.softmax, uk.log_softmax, uk.sum, uk.vecdot])
@pytest.mark.medium
def test_padding_at_the_end_of_a_row_changes_no_bit(op, order, name):
    is_a_sum = op in (uk.sum, uk.vecdot)

    def apply(x):
        return best(op, *[x.copy(order)] * (1 + (op is uk.vecdot)), axis=-1)

    for n in [3, *range(25, 128), 1000, 1024, 1090]:
        x = normal(17, n, name=name)
        expected = apply(x)
        for length in (n + 1, 128, 2100) if n < 128 else (n + 40, 2100):
            given = apply(padded(x, length, 0 if is_a_sum else -np.inf))
            assert_same(given if is_a_sum else given[:, :n], expected, (n, length))


def exact_norm(op, row, eps):
    terms = [Fraction(float(value)) for value in row]
    centre = sum(terms) / len(terms) if op is uk.layer_norm else 0
    square = sum((term - centre) ** 2 for term in terms) / len(terms) + Fraction(eps)
    return [math.sqrt((t - centre) ** 2 / square) * (1 if t > centre else -1) for t in terms]


@pytest.mark.parametrize("name", [name for name in FLOATS if name != "float16"])
@pytest.mark.parametrize("n", [3, 70, 1100])
@each([uk.rms_norm, uk.layer_norm])
@pytest.mark.medium
def test_norms_of_rows_whose_squares_overflow_or_underflow(op, n, name):
    lowest, highest = (-1074, 1019) if name == "float64" else (-133 - 16 * (name == "float32"), 123)
    exponents = [lowest, lowest + 20, lowest * 4 // 7, -66, -52, 0, 63, highest * 4 // 7, highest]
    whole = np.random.default_rng(n).integers(-5, 30, (2 * len(exponents), n))
    x = np.ldexp(whole.astype(float), np.c_[exponents * 2]).astype(resolve(name))
    unit = {"float64": 2.0**-53, "float32": U}.get(name, 2.0**-14)
    for eps in (0, 2.0**-140, 2.0**-17, 2.0**127):
        exact = np.array([exact_norm(op, row, eps) for row in x[: len(exponents)]])
        allowed = (32 + 48 * abs(exact) if op is uk.layer_norm else 80 * abs(exact)) * unit
        for layout in (x, np.asfortranarray(x)):
            for y in results(op, layout, eps=eps):
                assert (abs(wide(y[: len(exact)]) - exact) <= allowed + 2.0**-126).all(), eps
        for k in (0, 5, 8):  # an extreme row does not change its neighbours' bits
            assert_same(best(op, x[k], eps=eps), best(op, np.asfortranarray(x), eps=eps)[k])


@pytest.mark.parametrize(("name", "value"), [("float32", 3e38), ("float64", 1e308)])
def test_layer_norm_of_a_huge_constant_row_is_the_bias(name, value):
    for y in results(uk.layer_norm, np.full(50, value, name), bias=np.arange(50.0)):
        assert y.tolist() == list(range(50))


@needs_simd
@each([uk.rms_norm, uk.layer_norm])
def test_threads_share_an_extreme_row_in_place(op):
    x = normal(1, 300_000)
    with uk.use(threads=2):
        expected, huge = best(op, x, eps=0), x * np.float32(2.0**90)
        assert_same(op(huge, eps=0, out=huge), expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_several_axes_in_any_order_of_memory(order):
    whole = np.random.default_rng(0).integers(-999, 999, (5, 19, 23)).astype(np.float32)
    x = np.ascontiguousarray(whole[:, ::-1].transpose(order)).transpose(np.argsort(order))[:, ::-1]
    for axes, name in itertools.product([None, (0, 1), (0, 2), (1, 2)], ["sum", "max"]):
        assert np.array_equal(getattr(uk, name)(x, axes), getattr(whole, name)(axes))
    for axis in range(3):
        np.testing.assert_allclose(uk.softmax(x / 99, axis), uk.softmax(whole / 99, axis), 1e-5)


@needs_simd
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(700, 333), (3, 40_001), (2, 130, 37, 29)])
def test_a_long_row_in_several_axes_has_the_bits_of_its_copy(shape, threads):
    whole = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    axes = (1, 2, 3) if len(shape) == 4 else None
    transposed = np.ascontiguousarray(whole.swapaxes(-1, -2)).swapaxes(-1, -2)
    with uk.use(threads=threads):
        for x, op in itertools.product(
            [transposed, whole[..., 1:], whole[..., ::-2]], [uk.mean, uk.min]
        ):
            assert np.array_equal(op(x, axes), op(x.copy(), axes))


def by_the_stated_order(lines):
    """The float32 sum of a matrix whose rows are cut into blocks by themselves."""
    total = 0.0
    for line, first in itertools.product(lines, range(0, lines.shape[1], 1024)):
        block, lanes = line[first : first + 1024], np.zeros(16, np.float32)
        for a, b, c, d in np.pad(block, (0, -len(block) % 64)).reshape(-1, 4, 16):
            lanes += ((a + b) + c) + d
        while len(lanes) > 1:
            lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
        total += float(lanes[0])
    return np.float32(total)


@needs_simd
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(3, 40, 63), (3, 40, 64), (20, 7, 2100), (1, 300, 200)])
@pytest.mark.slow
def test_long_lines_are_summed_by_themselves_in_any_layout(shape, threads):
    x, random = normal(*shape), np.random.default_rng(0)
    lines = x if shape[2] >= 64 else x.reshape(len(x), 1, -1)
    expected = np.array([by_the_stated_order(each) for each in lines])
    with uk.use(threads=threads):
        swapped, side_by_side = x.astype(">f4"), np.moveaxis(np.moveaxis(x, 0, 2).copy(), 2, 0)
        for given in (x, x.T.copy().T, swapped, side_by_side, shuffled_in_memory(random, x)):
            assert_same(uk.sum(given, (1, 2)), expected)
            assert_same(
                uk.vecdot(given, np.ones_like(x, order="F")[:, ::-1], axis=(1, 2)), expected
            )
            assert_same(uk.mean(given, (1, 2)), uk.mean(x, (1, 2)))
            assert_same(uk.softmax(given, (1, 2)), uk.softmax(x, (1, 2)))
        cube = np.stack([x, x], axis=2)  # whose last axes merge, and whose first does not
        transposed = np.ones((*cube.shape[:1:-1], *cube.shape[:2]), np.float32).transpose(
            2, 3, 1, 0
        )
        axes = (1, 2, 3)
        assert_same(uk.vecdot(cube[:, ::-1], transposed, axis=axes), uk.sum(cube[:, ::-1], axes))
        assert_same(uk.fuse(lambda y: uk.sum(y + 0, (1, 2)))(x), expected)


@each([uk.argmax, uk.argmin, uk.max])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["float32", "uint8", "bool"])
@pytest.mark.slow
def test_a_search_may_end_early_but_finds_the_first(op, name, threads):
    deciding = {
        "float32": np.nan,
        "uint8": 255 * (op is not uk.argmin),
        "bool": op is not uk.argmin,
    }
    lesser = -5 if op is uk.argmin else 250
    plain = np.random.default_rng(0).integers(9, 99, 300_000).astype(name)
    plain = np.full_like(plain, op is uk.argmin) if name == "bool" else plain
    values = [deciding[name], *[abs(lesser) if name == "uint8" else lesser] * (name != "bool")]
    with uk.use(threads=threads):
        for first, value in itertools.product([0, 1023, 1024, 17_000, 299_998], values):
            x = plain.copy()
            x[[first, (first + 300_000) // 2, -1]] = value
            for given in (x, x.reshape(500, 600).T.copy().T):
                assert_same(best(op, given), getattr(np, op.name)(x), (first, value))


@pytest.mark.parametrize(("length", "k"), [(5000, 7), (5000, 90), (200, 90)])
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_of_values_that_rise_or_fall(length, k, largest):
    rising = np.arange(length, dtype=np.float32) // 3
    x = np.array([rising, -rising, rising % 700, rising + normal(length)] * 5)
    order = np.argsort(-x if largest else x, kind="stable")[:, :k]
    assert_same(best(uk.top_k, x, k=k, largest=largest)[1], order)
