"""Every strategy of the product, on both sides of each threshold and in every layout.

The workspace is full of NaN, and the operands lie against guard pages. Each strategy is made to
leave a mark when it runs, so a test knows which ones did.
"""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, needs_simd, rounded, shuffled_in_memory
from products import any_shape, guarded, in_the_stated_order, normal

import ukernel as uk
from ukernel import vector
from ukernel.backends.simd.product import strategies, tiles
from ukernel.codegen.targets import AVX2, best_target
from ukernel.testing.memory import CONTIGUOUS, LAYOUTS

pytestmark = needs_simd

LANES = best_target(uk.host_cpu()).lanes("float32")
FEW = min(4, LANES // 2)  # the most columns that are few
GROUP = 256 * LANES  # a run for each lane
SLAB = 4096
C, F = CONTIGUOUS, "Fortran order"

# (batch, rows, depth, columns), the layouts of a and b, and the strategies that this takes.
FLOAT_PRODUCTS = [
    ((6, 1, 300, 1), C, C, ["dot products"]),
    ((5, 1, 300, 1), C, C, ["narrow row-major"]),
    ((6, 2, 300, 1), C, C, ["narrow row-major"]),
    ((6, 1, 300, 2), C, C, ["narrow row-major"]),
    ((1, 16, 70, 63), F, C, ["column-major left", "many rows"]),
    ((1, 15, 70, 63), F, C, ["many rows"]),
    ((1, 16, 70, 64), F, C, ["many rows"]),
    ((1, 16, 20, 20), F, C, ["many rows"]),
    ((1, 40, 70, 4), F, C, ["column-major left", "row-major"]),
    ((1, 5, 300, FEW), C, C, ["few columns", "column-major"]),
    ((1, 5, 300, FEW + 1), C, C, ["many rows"]),
    ((1, 37, 13, 2), C, C, ["few columns", "column-major"]),
    ((1, 37, 12, 2), C, C, ["many rows"]),
    ((1, 37, 8, 1), C, C, ["few columns", "short columns"]),
    ((1, 37, 9, 1), C, C, ["few columns", "column-major"]),
    ((1, 5, 300, 37), C, C, ["many rows"]),
    ((1, 4, 300, 37), C, C, ["row-major"]),
    ((1, 1, 65, 37), C, C, ["row-major"]),
    ((1, 1, 64, 37), C, C, ["shallow"]),
    ((1, 1, 16, 16384), C, C, ["shallow"]),
    ((1, 1, 16, 16385), C, C, ["row-major"]),
    ((1, 1, 8, 33000), C, C, ["shallow"]),
    ((1, 1, 9, 33000), C, C, ["row-major"]),
    ((1, 1, 2048, 1), C, C, ["one long column"]),
    ((1, 1, 2047, 1), C, C, ["narrow row-major"]),
    ((1, 4, 300, LANES), C, C, ["narrow row-major"]),
    ((1, 4, 300, LANES + 1), C, C, ["row-major"]),
    ((1, 4, 8, 37), C, F, ["short columns"]),
    ((1, 4, 9, 37), C, F, ["column-major"]),
    ((1, 4, GROUP, 4), C, F, ["few long columns"]),
    ((1, 4, GROUP, 5), C, F, ["column-major"]),
    ((1, 4, GROUP - 1, 4), C, F, ["column-major"]),
]
# An operand that is copied is cut into slabs along the depth. These end in a short one.
DEEP_PRODUCTS = [
    (2, 13, SLAB, 37),
    (2, 13, SLAB + 1, 37),
    (2, 3, 2 * SLAB + 300, 37),
    (2, 3, 2 * SLAB + 300, 3),
    (2, 2, 2 * SLAB + 300, 1),
    (2, 5, 2 * SLAB, 1),
    (2, 70, SLAB + 300, 2),
]
SHAPES = sorted({shape for shape, *_ in FLOAT_PRODUCTS}) + DEEP_PRODUCTS


@vector.routine
def mark(marks, index):
    marks[index] = 1


@pytest.fixture
def ran(monkeypatch):
    """`ran()` names the strategies that have run since it was last called."""
    table = strategies.STRATEGIES
    marks = np.zeros(len(table), np.int64)

    def marking(index, planner, product):
        mark(planner, planner.keep(marks), index)
        table[index].plan(planner, product)

    def names():
        found = [each.name for each, count in zip(table, marks, strict=True) if count]
        marks[:] = 0
        return found

    marked = [each._replace(plan=functools.partial(marking, k)) for k, each in enumerate(table)]
    monkeypatch.setattr(strategies, "STRATEGIES", marked)
    return names


@functools.cache
def problem(shape, dtype="float32"):
    batch, rows, depth, columns = shape
    a, b = normal(batch, rows, depth, dtype=dtype), normal(batch, depth, columns, dtype=dtype)
    expected = rounded(np.array(list(map(in_the_stated_order, a, b))), dtype)
    return (a[0], b[0], expected[0]) if batch == 1 else (a, b, expected)


def multiplied(a, b, **more):
    kernel = uk.matmul.configure(a, b)
    assert kernel.backend == "simd"
    return kernel.run(a, b, **more)


def one_quick_case_for_each_strategy():
    seen = set()
    for *case, names in FLOAT_PRODUCTS:
        yield pytest.param(*case, names, marks=[pytest.mark.slow] if seen >= set(names) else [])
        seen.update(names)


@pytest.mark.parametrize(
    ("shape", "left", "right", "names"), [*one_quick_case_for_each_strategy()], ids=str
)
def test_each_side_of_each_threshold(shape, left, right, names, ran):
    a, b, expected = problem(shape)
    assert_same(multiplied(guarded(a, left), guarded(b, right)), expected)
    assert ran() == names


@pytest.mark.parametrize(
    ("rows", "columns", "names"),
    [(9, 1, ["one integer column", "many rows"]), (9, 2, ["many rows"]), (1, 1, ["many rows"])],
)
def test_integers(rows, columns, names, ran):
    random = np.random.default_rng(0)
    a = random.integers(0, 256, (rows, 37), np.uint8)
    b = random.integers(-128, 128, (37, columns), np.int8)
    assert_same(multiplied(guarded(a), guarded(b)), a.astype("i4") @ b.astype("i4"))
    assert ran() == names


@pytest.mark.parametrize(
    ("rows", "columns", "names"),
    [
        (1, 37, ["packed weights"]),
        (2, 37, ["many rows"]),
        (4, 2, ["many rows"]),
        (5, 2, ["few columns", "column-major"]),
    ],
)
def test_packed_weights(rows, columns, names, ran):
    (x, weights, expected), bias = problem((1, rows, 300, columns)), normal(columns)
    kernel = uk.dense.configure(x, weights=weights.T, bias=bias)
    assert_same(kernel.run(guarded(x)), expected + bias)
    assert ran() == names


@pytest.mark.parametrize("depth", [40, 600])
def test_narrow_weights_are_converted_once_for_several_tiles(depth, monkeypatch):
    monkeypatch.setattr(tiles, "_CONVERTS_FOR_FREE", frozenset({"a feature that no CPU has"}))
    x, weights = normal(20, depth), normal(37, depth, dtype="float16")
    expected = in_the_stated_order(x, weights.T)
    converting = mock.Mock(wraps=tiles.many_rows)
    monkeypatch.setattr(tiles, "many_rows", converting)
    kernel = uk.dense.configure(any_shape(None, depth), weights=weights)
    assert {call.args[-1] is None for call in converting.call_args_list} == {False, True}
    for rows in (2, 6, 7, 9, 12, 13, 20):
        assert_same(kernel.run(x[:rows]), expected[:rows], rows)


@pytest.mark.parametrize(("more", "converts"), [((), True), (("sse4a", "vaes"), False)])
def test_the_problems_cpu_decides_that_and_not_this_machines(more, converts, monkeypatch):
    """An export must not depend on where it is made."""
    monkeypatch.setattr(tiles, "many_rows", routine := mock.Mock())
    cpu = uk.Cpu(AVX2.arch, frozenset([*AVX2.features, *more]))
    product = uk.dense.problem(normal(20, 40), weights=normal(37, 40, dtype="float16"), cpu=cpu)
    (own,) = (each for each in uk.dense.implementations() if each.name == "avx2_float_dense")
    own.prepare.programs(product)
    assert (routine.call_args.args[-1] is not None) == converts


def test_winograds_products_change_in_a_loop(ran):
    x = np.ones((1, 14, 14, 8), np.float32)
    kernel = uk.conv2d.configure(x, weights=np.ones((8, 3, 3, 8), np.float32))
    np.testing.assert_allclose(kernel.run(x), np.full((1, 12, 12, 8), 72), rtol=1e-5)
    assert ran() == ["rows that change in a loop"]


def test_the_tests_above_name_every_strategy():
    named = {name for *_, names in FLOAT_PRODUCTS for name in names}
    named |= {"one integer column", "packed weights", "rows that change in a loop"}
    assert named == {each.name for each in strategies.STRATEGIES}


def test_a_deep_copied_operand_keeps_its_totals_between_slabs():
    for shape in [(1, 13, SLAB + 1, 37), (1, 3, SLAB + 1, 37)]:
        a, b, expected = problem(shape)
        assert_same(multiplied(guarded(a, "every other element"), b), expected, shape)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_an_open_kernel_branches_to_the_same_bits(threads, ran):
    reached = set()
    with uk.use(threads=threads):
        for dtype, ndim in itertools.product(["float32", "float16"], [2, 3]):
            info = any_shape(*[None] * ndim, dtype=dtype)
            kernel = uk.matmul.configure(info, info)
            assert kernel.is_native
            for shape in SHAPES:
                a, b, expected = problem(shape, dtype)
                if a.ndim == ndim:
                    assert_same(kernel.run(guarded(a), guarded(b)), expected, shape)
                    reached.update(ran())
    # The others need a layout, a dtype or weights that these kernels do not have.
    assert {"dot products", "few columns", "short columns", "one long column"} <= reached
    assert {"many rows", "shallow", "column-major", "narrow row-major", "row-major"} <= reached


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_an_open_kernel_takes_what_configure_did_not_promise(threads):
    """That is any other layout, an empty axis, and a batch that is broadcast from 1."""
    random, sizes = np.random.default_rng(threads), [0, 1, 1, 2, 3, 5, 8, 17, 70, 300]
    with uk.use(threads=threads):
        kernel = uk.matmul.configure(any_shape(None, None, None), any_shape(None, None, None))
    for _ in range(40):
        rows, depth, columns = random.choice(sizes, 3)
        shapes = (2, rows, depth), (random.integers(1, 3), depth, columns)
        a, b = (random.integers(-9, 9, shape).astype("f4") for shape in shapes)
        given = [shuffled_in_memory(random, x) if random.random() < 0.6 else x for x in (a, b)]
        assert np.array_equal(kernel.run(*given), a @ b), [(x.shape, x.strides) for x in given]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_layout(shape, dtype):
    a, b, expected = problem(shape, dtype)
    outputs = itertools.cycle([C, C, F, C, "padded rows"])
    for k, (left, right) in enumerate(itertools.product(LAYOUTS, repeat=2)):
        out = guarded(np.full_like(expected, np.nan), next(outputs))
        with uk.use(threads=1 + k % 3):
            uk.matmul(guarded(a, left), guarded(b, right), out=out)
        assert_same(out, expected, (left, right))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 37), (3, 37), (14, 37), (20, 2), (20, 3100)])
@pytest.mark.parametrize("depth", [9, 2 * SLAB + 300])
def test_dense_in_every_layout(rows, depth, columns, dtype):
    random = np.random.default_rng(0)  # small integers, whose sums are exact in any order
    x, weights, bias = (
        random.integers(-2, 3, shape).astype(dtype)
        for shape in [(rows, depth), (columns, depth), columns]
    )
    expected = np.maximum(x.astype("f4") @ weights.astype("f4").T + bias, 0).astype(dtype)
    stored = uk.dense.configure(x, weights=weights, bias=bias, activation="relu")
    for layout in LAYOUTS:
        left = guarded(x, layout)
        assert_same(stored.run(left), expected, layout)
        for right in (weights, np.asfortranarray(weights)):
            assert_same(uk.dense(left, right, guarded(bias), activation="relu"), expected, layout)


@pytest.mark.slow
@pytest.mark.parametrize("block", [7, 32, 5000])
def test_slabs_keep_to_the_blocks_of_the_scales(block):
    x, depth = normal(14, 10_300, dtype="float16"), 10_300
    codes = np.random.default_rng(0).integers(-8, 8, (21, depth), np.int8)
    scales = np.abs(normal(21, -(-depth // block)))
    expected = rounded(in_the_stated_order(x, codes.T - 1, block, scales.T), "float16")
    quant = uk.Quantization(scales, np.ones(scales.shape, int), axis=1, block=block)
    info = any_shape(None, depth, dtype="float16")
    kernel = uk.dense.configure(info, weights=codes, weights_quant=quant)
    for rows in (1, 2, 14):
        assert_same(kernel.run(x[:rows]), expected[:rows], rows)
    assert_same(uk.dense(x, codes, weights_quant=quant), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("left", "right"), [*itertools.product(["int8", "uint8"], repeat=2)])
def test_integers_in_every_layout(left, right):
    random = np.random.default_rng(0)
    for rows, depth, columns in [(1, 3, 1), (9, 37, 1), (20, 1100, 19), (20, 33, 70)]:
        a = random.integers(0, 256, (rows, depth), np.uint8).view(left)
        b = random.integers(0, 256, (depth, columns), np.uint8).view(right)
        for layouts in itertools.product(LAYOUTS, repeat=2):
            result = uk.matmul(*map(guarded, (a, b), layouts))
            assert_same(result, a.astype("i4") @ b.astype("i4"), layouts)
