"""`matmul` and `dense` on floats, against exact sums and against their stated order."""

import copy
import gc
import itertools
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from helpers import HALF_FLOATS, assert_same, kernels, needs_simd, rounded, shuffled_in_memory
from products import any_shape, assert_within_bound, in_the_stated_order, normal, vector_kernels

import ukernel as uk
from ukernel import vector
from ukernel.backends.simd.product import Gathered, MatrixProduct
from ukernel.codegen.jit import Program


def test_matmul_is_within_its_bound_for_every_small_size():
    a, b = normal(18, 20), normal(20, 70)
    sizes = [
        *itertools.product(range(18), [0, 1, 2, 17], [1, 2, 16, 33, 64]),
        *itertools.product([1, 7], range(20), [3]),
        *itertools.product([1, 7], [3], range(70)),
    ]
    for kernel in kernels(uk.matmul, any_shape(None, None), any_shape(None, None)):
        for (m, k, n), right in itertools.product(sizes, [b, b.T.copy().T]):
            operands = a[:m, :k], right[:k, :n]
            assert_within_bound(kernel.run(*operands), *operands, label=(kernel.name, m, k, n))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 3, 4, 5), (5, 3)),
        ((4, 5), (2, 3, 5, 1)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((3, 1, 5), (1, 5, 2)),
        ((0, 4, 5), (5, 3)),
        ((0,), (0,)),
    ],
)
def test_matmul_has_numpys_shapes(left, right):
    a, b = normal(*left), normal(*right, seed=1)
    for kernel in kernels(uk.matmul, a, b):
        result = kernel.run(a, b)
        assert type(result) is type(a @ b)
        assert_within_bound(result, a, b, label=kernel.name)


@needs_simd
def test_every_target_layout_and_thread_count_gives_the_bits_of_the_stated_order():
    a, b = normal(253, 530), normal(530, 125)
    expected = in_the_stated_order(a, b)

    def layouts(x):
        return x, x.T.copy().T, np.repeat(x, 2, axis=1)[::-1].copy()[::-1, ::2]

    for threads in (1, 3):
        with uk.use(threads=threads):
            for kernel in vector_kernels(uk.matmul, any_shape(None, None), any_shape(None, None)):
                for left, right in itertools.product(layouts(a), layouts(b)):
                    assert_same(uk.matmul(left, right, kernel=kernel.name), expected, kernel.name)
                for rows, columns in [(1, 125), (2, 125), (3, 125), (253, 1), (1, 1), (9, 20)]:
                    for right in layouts(b)[:2]:
                        result = uk.matmul(a[:rows], right[:, :columns], kernel=kernel.name)
                        assert_same(result, expected[:rows, :columns], kernel.name)
                # A depth of one run goes straight to the output.
                shallow = a[:, :9].copy(), b[:9]
                assert_same(kernel.run(*shallow), in_the_stated_order(*shallow))
                out = np.empty((125, 253), np.float32).T
                assert_same(uk.matmul(a, b, out=out, kernel=kernel.name), expected, kernel.name)
                assert_same(kernel.run(a, b), expected, kernel.name)
            for kernel in vector_kernels(uk.dense, any_shape(None, 530), weights=b.T):
                for rows in (253, 5, 2, 1):
                    assert_same(kernel.run(a[:rows]), expected[:rows], kernel.name)
            assert_same(uk.dense(a, b.T), expected)
            assert_same(uk.dense(a[7], weights=b.T.copy()), expected[7])


@needs_simd
@pytest.mark.parametrize("threads", [1, 2])
def test_attention_reads_its_heads_where_they_lie(threads):
    q, k = (normal(2, 45, 6, 32, seed=seed).transpose(0, 2, 1, 3) for seed in (0, 1))
    with uk.use(threads=threads):
        for kernel in vector_kernels(uk.matmul, q, k.swapaxes(2, 3)):
            scores = kernel.run(q, k.swapaxes(2, 3))
            for head in [(0, 0), (1, 5), (0, 3)]:
                assert_same(scores[head], in_the_stated_order(q[head], k[head].T))
            assert_within_bound(scores, q, k.swapaxes(2, 3))


@pytest.mark.parametrize("name", HALF_FLOATS)
def test_16_bit_floats_are_summed_in_float32_and_rounded_once(name):
    a, b, bias = normal(9, 300, dtype=name), normal(300, 13, dtype=name), normal(13, dtype=name)
    sums = in_the_stated_order(a, b)
    for op, arguments, options, expected in [
        (uk.matmul, (a, b), {}, rounded(sums, name)),
        (uk.matmul, (a, b.T.copy().T), {"dtype": "float32"}, sums),
        (uk.dense, (a,), {"weights": b.T, "bias": bias}, rounded(sums + bias.astype("f4"), name)),
        (uk.dense, (a.astype(np.float32),), {"weights": b.T}, sums),
    ]:
        for kernel in kernels(op, *arguments, **options):
            result = kernel.run(*arguments)
            assert_within_bound(result, a, b, options.get("bias", np.zeros(1)).astype(np.float64))
            if kernel.backend == "simd":
                assert_same(result, expected, kernel.name)


def test_nan_and_infinity_reach_only_their_own_rows_and_columns():
    a, b = np.ones((7, 19), np.float32), np.ones((19, 35), np.float32)
    a[1, 18], a[6, 0], b[3, 34] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(axis=1)
    for kernel in kernels(uk.matmul, a, b):
        assert_same(kernel.run(a, b), expected, kernel.name)
    for kernel in kernels(uk.dense, a, weights=b.T, activation="relu"):
        assert_same(kernel.run(a), np.maximum(expected, 0), kernel.name)


def test_a_list_takes_the_dtype_of_the_array_beside_it():
    assert_same(uk.matmul(np.ones((2, 3), np.float32), [1, 2, 3]), np.float32([6, 6]))


@needs_simd
def test_float64_has_the_stated_order_in_any_layout_and_batch():
    a, b = normal(6, 1100, dtype="float64"), normal(1100, 19, dtype="float64")
    expected = np.zeros((6, 19))
    for (i, j), start in itertools.product([(0, 0), (1, 7), (5, 18)], range(0, 1100, 256)):
        run = 0.0
        for x, y in zip(a[i, start : start + 256], b[start : start + 256, j], strict=True):
            run = float(Fraction(x) * Fraction(y) + Fraction(run))
        expected[i, j] += run
    for kernel in vector_kernels(uk.matmul, *[any_shape(None, None, dtype="float64")] * 2):
        whole = kernel.run(a, b)
        assert_same(whole[expected != 0], expected[expected != 0], kernel.name)
        for rows, columns, right in itertools.product([1, 3, 6], [1, 19], [b, b.T.copy().T]):
            assert_same(kernel.run(a[:rows], right[:, :columns]), whole[:rows, :columns])
    layer = uk.dense.configure(a, weights=b.T, activation=uk.tanh)
    assert layer.backend == "simd"
    assert_same(layer.run(a), uk.tanh(whole))


@uk.fuse
def squared_relu(x):
    return uk.square(uk.relu(x)) * 0.5


@pytest.mark.parametrize("activation", ["relu", "relu6", uk.gelu, squared_relu])
def test_an_activation_gives_what_it_would_afterwards(activation):
    x, weights, bias = normal(2, 4, 30), normal(70, 30), normal(70)
    afterwards = {"relu": uk.relu, "relu6": lambda y: np.clip(y, 0, 6)}.get(activation, activation)
    for kernel in kernels(uk.dense, x, weights=weights, bias=bias, activation=activation):
        plain = uk.dense(x, weights, bias, kernel=kernel.name)
        assert_within_bound(plain, x, weights.T, bias)
        tolerance = 0 if kernel.backend == "simd" else 1e-5
        np.testing.assert_allclose(kernel.run(x), afterwards(plain), tolerance, tolerance)


@needs_simd
def test_an_activation_without_a_vector_body_is_left_to_numpy(scratch_table):
    cube = uk.operator("test_products.cube", elementwise=True)(lambda x: x**3)
    x, weights = normal(2, 3), normal(4, 3)
    assert "has none for these sums" in str(uk.dense.explain(x, weights, activation=cube))
    assert uk.dense.configure(x, weights, activation=cube).backend == "portable"
    np.testing.assert_allclose(uk.dense(x, weights, activation=cube), (x @ weights.T) ** 3, 1e-5)


@needs_simd
def test_an_excluded_implementations_body_is_not_inlined_as_an_activation():
    x, weights = normal(2, 3), normal(4, 3)
    assert uk.dense.configure(x, weights, activation=uk.gelu).backend == "simd"
    with uk.use(exclude=["*_gelu*"]):
        assert uk.dense.configure(x, weights, activation=uk.gelu).backend == "portable"


def test_a_layer_of_no_depth_gives_its_bias():
    x, weights, bias = normal(3, 0), normal(5, 0), normal(5)
    for kernel in kernels(uk.dense, x, weights=weights, bias=bias):
        assert_same(kernel.run(x), np.tile(bias, (3, 1)))
    assert uk.dense.configure(normal(3, 4), weights=normal(0, 4)).run(normal(3, 4)).shape == (3, 0)


def test_one_shot_calls_read_the_weights_as_they_now_are():
    x, weights = normal(3, 8), normal(5, 8)
    for _ in range(4):
        weights += 1
        assert_within_bound(
            uk.dense(x, weights=weights, bias=[1, 2, 3, 4, 5]), x, weights.T, np.arange(1, 6)
        )


@needs_simd
@pytest.mark.parametrize(
    ("dtype", "limit", "bits"),
    [("float32", 0, 32), ("float16", 0, 16), ("int8", 99, 8), ("int8", 7, 4)],
)
@pytest.mark.medium
def test_a_kernel_holds_its_weights_once_and_gives_them_back(dtype, limit, bits):
    x, weights = normal(2, 1001), (normal(1021, 1001) * 9).astype(dtype)
    options = {"weights_quant": uk.Quantization(0.5)} if limit else {}
    weights = weights.clip(-limit - 1, limit) if limit else weights
    expected = uk.dense.configure(x, weights=weights, **options).run(x)  # compiles

    tracemalloc.start()
    kernel = uk.dense.configure(x, weights=weights, **options)
    kernel.run(x)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 <= held / (weights.size * bits / 8) < 1.15

    assert_same(kernel.problem.params["weights"], weights)
    for travelled in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert_same(travelled.run(x), expected)
    with uk.use(backends=["reference"]):
        elsewhere = pickle.loads(pickle.dumps(kernel))
    assert elsewhere.name == "reference"
    np.testing.assert_allclose(elsewhere.run(x), expected, atol=0.01)


@needs_simd
def test_a_new_shape_compiles_nothing(monkeypatch):
    def multiply(m, k, n):
        x, weights = normal(m, k), normal(n, k)
        uk.dense.configure(x, weights=weights).run(x)
        uk.matmul(x, weights.T)

    for shape in [(9, 9, 64), (200, 300, 256), (1, 9, 64)]:
        multiply(*shape)
    monkeypatch.setattr(Program, "_link", lambda self: pytest.fail("it compiled"))
    for shape in [(1, 700, 128), (300, 5, 1000), (17, 384, 384)]:
        multiply(*shape)


X, W, CODES = normal(2, 3), normal(4, 3), np.ones((4, 3), np.int8)
Q = uk.Quantization(0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uk.matmul(X, W), r"\(\.\.\., m, k\) and \(\.\.\., k, n\)"),
        (lambda: uk.matmul(X, np.float32(2)), "at least one axis"),
        (lambda: uk.matmul(normal(2, 2, 3), normal(3, 3, 2)), "broadcast"),
        (lambda: uk.matmul(X, W.T.astype("f2")), "floats of one dtype"),
        (lambda: uk.matmul(X.astype("i4"), W.T.astype("i4")), "given int32"),
        (lambda: uk.matmul(X, W.T, dtype="float16"), "dtype must be float32"),
        (lambda: uk.matmul.configure(uk.TensorInfo.of(CODES, Q), CODES.T), "uk.dense"),
        (lambda: uk.dense(X), "give weights="),
        (lambda: uk.dense(X, W.T), "shapes that fit"),
        (lambda: uk.dense(X, np.stack([W, W])), r"\(out, in\)"),
        (lambda: uk.dense(X, W, normal(3)), "shapes that fit"),
        (lambda: uk.dense(X, W.astype("f8")), "as weights; given float64"),
        (lambda: uk.dense(X, W, np.ones(4, "i4")), "as bias; given int32"),
        (lambda: uk.dense(X, CODES), "weights_quant"),
        (lambda: uk.dense(X, W, weights_quant=Q), "int8 weights"),
        (lambda: uk.dense(X, W, quantize_input=True), "int8 weights"),
        (lambda: uk.dense(X, W, quantize_input="yes"), "True or False"),
        (lambda: uk.dense(CODES, CODES, weights_quant=Q), "needs a TensorInfo"),
        (lambda: uk.dense(X, CODES, weights_quant=uk.Quantization([1, 2, 3], axis=1)), "axis=0"),
        (lambda: uk.dense(X, W, activation="gelu"), "such as uk.gelu"),
        (lambda: uk.dense(X, W, activation=uk.softmax), "elementwise"),
        (lambda: uk.dense(X, W, activation=uk.add), "one float32 array"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(uk.ValidationError, match=message):
        call()


@needs_simd
@pytest.mark.parametrize("threads", [1, 2])
def test_a_plan_multiplies_gathered_rows_in_blocks_of_its_own(threads):
    a, b, bias = normal(3, 61, 40), normal(3, 50, 40), normal(3, 50)

    @vector.routine
    def doubled(x, out):
        for batch in vector.loop(out.shape[0]):
            for row in vector.loop(out.shape[1]):
                for i in vector.over(out.shape[2], 8):
                    out[batch, row, i] = x[batch, row, i] * 2

    def plan(planner, a, bias, out):
        product = MatrixProduct(planner.target, uk.host_cpu(), any_shape(), any_shape())
        for first, count in planner.blocks(61, 25, shared=True):

            def fill(block, batch, row, first=first):
                doubled(planner, a.sliced(0, batch, 0).sliced(1, first + row, 0), block)

            left, part = Gathered((3, count, 40), "float32", fill), out.sliced(1, first, count)
            product.plan(planner, left, product.pack(b), part, bias, max_shape=(3, 25))

    out = np.zeros((3, 61, 50), np.float32)
    vector.run_plan(plan, a, bias, out, threads=threads)
    assert_same(out, np.stack(list(map(in_the_stated_order, 2 * a, b.mT))) + bias[:, None])


@needs_simd
def test_one_row_has_the_bits_of_many_however_wide_it_is():
    a, b, bias = normal(2, 11), normal(11, 6200), normal(6200)
    expected = in_the_stated_order(a, b) + bias
    for kernel in vector_kernels(uk.dense, a[0], weights=b.T, bias=bias):
        assert_same(kernel.run(a[0]), expected[0], kernel.name)
        for weights in (b.T, b.T.copy()):
            assert_same(uk.dense(a[1], weights, bias, kernel=kernel.name), expected[1], kernel.name)


@needs_simd
@pytest.mark.parametrize("rows", [1, 7, 8])
def test_a_sum_that_underflows_is_the_same_zero_on_every_path(rows):
    a, b = np.full((rows, 3), 1e-30, np.float32), np.full((3, 64), -1e-30, np.float32)
    for right in (b, b.T.copy().T):
        assert_same(uk.matmul(a, right), np.zeros((rows, 64), np.float32))


@needs_simd
def test_weights_in_another_byte_order_are_not_copied_for_each_row():
    x, weights = normal(200, 100), normal(100, 100)
    swapped = weights.astype(weights.dtype.newbyteorder())
    expected = uk.dense(x, weights)
    assert_same(uk.dense.configure(x, weights=swapped).run(x), expected)
    tracemalloc.start()
    result = uk.dense(x, swapped)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same(result, expected)
    assert peak < 50 * weights.nbytes


@needs_simd
@pytest.mark.parametrize("depth", [1024, 4096, 4097, 9000])
@pytest.mark.parametrize("name", ["float32", "float16"])
def test_a_row_by_a_column_has_the_bits_of_the_stated_order(depth, name):
    a, b = normal(3, depth, dtype=name), normal(depth, 3, dtype=name, seed=1)
    expected = in_the_stated_order(a.astype("float32"), b.astype("float32")).diagonal()
    for column in (b[:, 0], b[:, 0].copy()):
        for kernel in vector_kernels(uk.matmul, a[0], column, dtype="float32"):
            assert kernel.run(a[0], column) == expected[0]
    assert_same(uk.matmul(a[:, None], b.T[..., None], dtype="float32").ravel(), expected)


@needs_simd
@pytest.mark.parametrize("depth", [3, 40, 300])
@pytest.mark.parametrize("columns", [1, 3, 7])
def test_few_columns_have_the_stated_order_in_any_layout(depth, columns):
    x, weights, bias = normal(70, depth), normal(columns, depth), normal(columns)
    plain = in_the_stated_order(x, weights.T)
    for left in (x, np.asfortranarray(x), x.repeat(2, 1)[:, ::2]):
        for kernel in vector_kernels(uk.dense, left, weights=weights, bias=bias):
            assert_same(kernel.run(left), plain + bias, kernel.name)
        assert_same(uk.dense(left, np.asfortranarray(weights), bias), plain + bias)
        assert_same(uk.matmul(left, weights.T), plain)


@needs_simd
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.slow
def test_thin_products_have_the_stated_order_in_any_layout(threads):
    random = np.random.default_rng(threads)
    sizes = [1, 2, 3, 4, 5, 7, 9, 13, 17, 70, 256, 300]
    with uk.use(threads=threads):
        for turn in range(40):
            rows, depth, columns = random.choice(sizes, 3)
            a, b = normal(2, rows, depth), normal(depth, columns)
            expected = np.array([in_the_stated_order(each, b) for each in a])
            assert_same(uk.matmul(a[0], b), expected[0], turn)
            assert_same(uk.matmul(*(shuffled_in_memory(random, x) for x in (a, b))), expected, turn)


@needs_simd
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 1), (6, 1), (2, 3), (3, 7)])
@pytest.mark.slow
def test_a_few_long_sums_have_the_stated_order(rows, columns):
    a, b, bias = normal(rows, 8400), normal(8400, columns), normal(columns)
    expected = in_the_stated_order(a, b)
    for right in (b, b.T.copy().T):
        for kernel in vector_kernels(uk.matmul, a, right):
            assert_same(kernel.run(a, right), expected, kernel.name)
        assert_same(uk.dense(a, right.T, bias), expected + bias)


@needs_simd
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("batch", "depth"), [(6, 3), (37, 531), (120, 1100)])
@pytest.mark.slow
def test_a_batch_of_dot_products_has_the_stated_order(batch, depth, threads):
    a, b = normal(batch, 1, depth), normal(batch, depth, 1, seed=1)
    expected = np.diagonal(in_the_stated_order(a[:, 0], b[..., 0].T)).reshape(batch, 1, 1)
    with uk.use(threads=threads):
        for left in (a, a.repeat(2, -1)[..., ::2]):
            for kernel in vector_kernels(uk.matmul, left, b):
                assert_same(kernel.run(left, b), expected, kernel.name)


@needs_simd
@pytest.mark.slow
def test_one_short_column_has_the_stated_order_at_each_depth():
    for depth in range(1, 10):
        a, b = normal(75, depth), normal(depth, 1)
        assert_same(uk.matmul(a, b), in_the_stated_order(a, b), depth)
        assert_same(uk.matmul(b.T, a.T), in_the_stated_order(a, b).T, depth)
