"""The plans of row-wise kernels: how often they are traced, their memory, and open sizes."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, needs_simd, shuffled_in_memory, wide

import ukernel as uk
from ukernel import vector
from ukernel.planning.launch import Launch
from ukernel.runtime import checks
from ukernel.vector.rowwise import along_plan, parts, plans

pytestmark = needs_simd


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def medium(*values):
    return pytest.param(*values, marks=pytest.mark.medium)


def calls_of(monkeypatch, owner, name):
    """A list that gains an entry at each call of a function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or function(*a, **k))
    return calls


def simd_kernel(op, *inputs, **params):
    kernel = op.configure(*inputs, **params)
    assert kernel.backend == "simd"
    return kernel


def whole_numbers(shape, dtype="float32", order=None):
    """Their sums are exact. `order` has the axes as they lie in memory, outermost first."""
    order = range(len(shape)) if order is None else order
    values = np.resize(np.random.default_rng(0).integers(-8, 9, 1009), np.take(shape, order))
    return values.astype(dtype).transpose(np.argsort(order))


def by_numpy(name, x, axis):
    x = wide(x)
    if name == "softmax":
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)
    if name == "layer_norm":
        return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)
    if name == "top_k":
        return np.expand_dims(x.argmax(axis), axis)
    return getattr(np, name)(x, axis)


@pytest.mark.parametrize("name", ["softmax", medium("layer_norm"), "sum"])
def test_a_new_number_of_rows_is_not_planned_again(name, monkeypatch):
    op, traces = getattr(uk, name), calls_of(monkeypatch, vector.RowPlan, "__call__")
    x = np.random.default_rng(0).normal(size=(60, 768)).astype(np.float32)
    with uk.use(threads=1):
        kernel = simd_kernel(op, uk.TensorInfo((None, 768), "float32"), axis=-1)
        expected = kernel.run(x)
        op(x[:19], axis=-1), op(x, axis=-1)
        assert traces
        traces.clear()
        for rows in range(20, 60):
            assert np.array_equal(kernel.run(x[:rows]), expected[:rows])
            assert np.array_equal(op(x[:rows], axis=-1), expected[:rows])
    assert not traces


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "order", "axis"),
    [
        medium("sum", (30, 10_000, 20), "float32", (2, 1, 0), None),
        medium("sum", (3, 1_000_000, 2), "float32", (1, 0, 2), None),
        medium("sum", (1500, 2000, 2), "float32", (2, 1, 0), 2),
        medium("sum", (1000, 40, 50, 3), "float32", (0, 1, 2, 3), (0, 2)),
        medium("sum", (2000, 10, 10, 30), "float32", (0, 1, 2, 3), (0, 2)),
        medium("sum", (800_000, 2, 16), "int8", (0, 1, 2), (0, 2)),
        medium("argmax", (20, 300_000), "float32", (1, 0), None),
        medium("softmax", (20, 300_000), "float32", (1, 0), 1),
        medium("softmax", (20, 300_000), "float32", (1, 0), None),
        medium("softmax", (180, 180, 180), "float32", (2, 1, 0), 1),
        medium("softmax", (1000, 3, 2000), "float32", (0, 1, 2), (0, 2)),
        medium("softmax", (100_000, 20, 3), "float32", (0, 1, 2), (0, 2)),
    ],
    ids=str,
)
def test_the_workspace_is_of_the_order_of_the_caches(name, shape, dtype, order, axis, monkeypatch):
    """Each input has over 20 MB."""
    x, op = whole_numbers(shape, dtype, order), getattr(uk, name)
    workspaces, close = [], Launch.close
    monkeypatch.setattr(
        Launch, "close", lambda self: workspaces.append(self.workspace_bytes) or close(self)
    )
    with uk.use(threads=2):
        out = simd_kernel(op, x, axis=axis).run(x)
    assert max(size for size in workspaces if type(size) is int) < 3 << 20
    np.testing.assert_allclose(out, by_numpy(name, x, axis), rtol=1e-5 * (name == "softmax"))


@pytest.mark.parametrize("aliased", [0, 1])
@pytest.mark.usefixtures("scratch_table")
def test_the_output_is_not_scratch_memory_while_it_is_another_input(aliased):
    @uk.operator("test.lifted", signature="(n),(n)->(n)")
    def lifted(a, b):
        return a + b.max(-1, keepdims=True)

    vector.kernel(lifted, "float32")(lambda a, b: a + vector.max(b))
    inputs = [whole_numbers((9, 10, 11), order=(2, 1, 0)) * k for k in (1, 3)]
    out = inputs[aliased] = inputs[aliased].copy()
    expected = inputs[0] + inputs[1].max(-1, keepdims=True)
    kernel = lifted.configure(*inputs)
    assert kernel.backend == "local"
    assert_same(kernel.run(*inputs, out=out), expected)


@pytest.mark.parametrize("name", [medium("sum"), *map(slow, ["argmax", "softmax", "layer_norm"])])
def test_rows_have_the_same_bits_when_little_is_packed_at_a_time(name, monkeypatch):
    """With tiny buffers, small arrays are cut in every way that huge ones are."""
    op, random = getattr(uk, name), np.random.default_rng(0)
    for module in along_plan, parts:
        monkeypatch.setattr(module, "PART", 2048)
    for module in along_plan, parts, plans:
        monkeypatch.setattr(module, "MAX_BUFFER_BYTES", 64 << 10)
    monkeypatch.setattr(plans, "_MAX_BUFFERED_RESULTS", 100)
    by_segments = calls_of(monkeypatch, parts._Segments, "parts")
    for trial in range(40):
        shape = random.choice([2, 3, 5, 17, 40, 70, 300, 1100], random.integers(2, 6))
        while shape.prod() > 300_000:
            shape[shape.argmax()] //= 3
        x = random.normal(size=shape).astype(np.float32).round(1)
        x *= 2.0 ** (90 * (trial % 5 == 0))  # which takes a norm's rare passes
        axis = tuple(k for k in range(x.ndim) if random.random() < 0.7) or 0
        axis = None if name == "argmax" else axis
        given = x.T.copy().T if trial % 3 == 0 else shuffled_in_memory(random, x)
        with uk.use(threads=1 + trial % 2):
            expected = simd_kernel(op, x, axis=axis).run(x)
            out = shuffled_in_memory(random, np.zeros_like(expected)) if expected.ndim else None
            result = simd_kernel(op, given, axis=axis, out=out).run(given, out=out)
            assert_same(result, expected, (x.shape, given.strides, axis))
            if expected.shape == x.shape:
                assert_same(op(given, axis=axis, out=given), expected, (x.shape, axis))
        scale = np.abs(x).max() * x.size * 1e-7 if name == "sum" else 1e-4 * (name != "argmax")
        np.testing.assert_allclose(expected, by_numpy(name, x, axis), rtol=0, atol=scale)
    assert by_segments


# Both sides of every branch: each short length, few and many rows, groups, blocks and parts.
LENGTHS = [*range(1, 14), 16, 17, 63, 64, 1025]
SHAPES = {
    -1: [*itertools.product([1, 19, 2100], LENGTHS), (1, 200_000), (5, 40_000)],
    1: [
        *itertools.product([1, 35], LENGTHS, [1, 3, 21]),
        *((1, 150_000, rows) for rows in (1, 2, 7)),
        (2, 5000, 17),
        (1, 20, 9000),
    ],
    (0, 2): [
        *itertools.product([1, 3, 70], [1, 20], [1, 5, 63, 64, 1100], [1]),
        *itertools.product([2, 50], [1, 2], [3, 64], [3, 19]),
        (3, 1, 200_000, 1),
        (9000, 1, 33, 2),
    ],
}


@pytest.mark.parametrize(
    ("name", "dtype", "axis", "threads"),
    [
        medium("sum", "float32", -1, 1),
        *(
            (medium if name in ("softmax", "top_k") else slow)(name, dtype, axis, 2)
            for name, dtype, axes in [
                ("sum", "float32", SHAPES),
                ("softmax", "float32", SHAPES),
                ("layer_norm", "float64", [-1, 1]),
                ("argmax", "float16", [-1, 1]),
                ("top_k", "float32", [-1, 1]),
            ]
            for axis in axes
        ),
    ],
    ids=str,
)
def test_an_open_kernel_has_one_tape_and_the_bits_of_any_other(
    name, dtype, axis, threads, monkeypatch
):
    op, params = getattr(uk, name), {"k": 1} if name == "top_k" else {}
    ndim, random = len(SHAPES[axis][0]), np.random.default_rng(0)
    with uk.use(threads=threads):
        kernel = simd_kernel(op, uk.TensorInfo([None] * ndim, dtype), axis=axis, **params)
    assert kernel.is_native and kernel.execution.coverage.tapes == 1
    # This one is given each row by itself, at the end of a contiguous array.
    axes = np.atleast_1d(axis) % ndim
    last = tuple(range(-len(axes), 0))
    info = uk.TensorInfo([None] * len(axes), dtype)
    of_one_row = simd_kernel(op, info, axis=last, **params)
    in_python = calls_of(monkeypatch, checks, "fit_inputs")
    for shape in SHAPES[axis]:
        x = random.normal(size=shape).astype(dtype)
        result = kernel.run(x)
        result = result[1] if name == "top_k" else result
        atol = 1e-6 * x.size ** (name == "sum") if result.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, by_numpy(name, x, axis), 1e-5, atol, err_msg=str(shape))
        if result.dtype.kind == "f":
            rows = np.moveaxis(x, axes, last)
            results = np.moveaxis(result, axes, last) if result.ndim == ndim else result
            for index in (0,) * (ndim - len(axes)), (-1,) * (ndim - len(axes)):
                assert_same(results[index], of_one_row.run(rows[index].copy()), shape)
        if result.shape == x.shape and result.dtype == x.dtype:
            assert_same(kernel.run(x, out=x), result, shape)
    assert not in_python


@pytest.mark.parametrize("ndim", [slow(12), medium(13)])
def test_an_open_kernel_takes_any_rank_and_axes(ndim):
    x, axes = whole_numbers((2, 3, 1, *[2] * (ndim - 3))), tuple(range(0, ndim, 2))
    kernel = simd_kernel(uk.softmax, uk.TensorInfo([None] * ndim, "float32"), axis=axes)
    assert kernel.is_native and kernel.execution.coverage.tapes == 1
    np.testing.assert_allclose(kernel.run(x), by_numpy("softmax", x, axes), rtol=1e-5)


@pytest.mark.parametrize("name", ["uint8", "int32"])
def test_the_extreme_of_integers_is_found_in_any_of_its_long_blocks(name):
    x = np.full(40_000, 7, name)
    highest, place_of_highest = (simd_kernel(op, x) for op in (uk.max, uk.argmax))
    for place in (0, 1023, 1024, 4095, 4096, 16_383, 16_384, 39_999):
        given = x.copy()
        given[place::5000] = 9
        assert (highest.run(given), place_of_highest.run(given)) == (9, place)
