"""The elementwise plan, copies and gufuncs' loops serve every size and window with one tape."""

import ctypes
import functools

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel import vector
from ukernel.planning.launch import Launch
from ukernel.registry.table import TABLE
from ukernel.runtime import checks
from ukernel.runtime.compiler import poisoned_workspaces
from ukernel.selectors import always, contiguous
from ukernel.testing.memory import Guarded

pytestmark = [needs_simd, pytest.mark.usefixtures("scratch_table")]

LENGTHS = [1, 1, 2, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 70, 255, 257, 700, 2049, 9000]
MAX_ELEMENTS = 150_000


@pytest.fixture
def natively(monkeypatch):
    """Runs a kernel, and fails if that enters Python or depends on what a workspace held."""

    def run(kernel, *arrays, **keywords):
        with monkeypatch.context() as patch, poisoned_workspaces():
            patch.setattr(checks, "fit_inputs", lambda *_: pytest.fail("the run entered Python"))
            return kernel.run(*arrays, **keywords)

    return run


def shapes(random, rank, count):
    for _ in range(count):
        shape = random.choice(LENGTHS, rank).tolist()
        while np.prod(shape, dtype=float) > MAX_ELEMENTS:
            shape[random.integers(rank)] = int(random.integers(1, 4))
        yield tuple(shape)


def sized(info, shape):
    return [fixed or n for fixed, n in zip(info.shape, shape[-info.ndim :], strict=True)]


def noise(random, shape, dtype):
    array = Guarded(shape, np.dtype(dtype)).array
    array[...] = random.integers(0, 50, shape)
    return array


def any_window(random, shape):
    """Each axis is whole, or is cut at two places, which may be the same."""
    cuts = [
        sorted(random.integers(0, n + 1, 2)) if random.random() < 0.4 else (0, n) for n in shape
    ]
    return uk.Window(tuple(cuts))


def assert_one_tape(kernel):
    assert kernel.is_native
    assert (kernel.execution.coverage.tapes, kernel.execution.window_coverage.tapes) == (1, 1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("first", "second", "dtype", "threads"),
    [
        ("nn", "n1", "int8", 1),
        ("nnn", "n", "float32", 3),
        ("n1n", "nn1", "int16", 3),
        slow("nn", "n1", "float32", 3),
        slow("nnn", "n1n", "int8", 1),
        slow("nnnn", "nnnn", "int8", 3),
        slow("nnnn", "n1n1", "float64", 1),
        slow("nnnn", "n11", "float32", 1),
        slow("1n1nn1nn", "nn1n1n1", "float32", 3),
        slow("n" * 13, "n" * 13, "float32", 3),
    ],
)
def test_broadcasting_at_any_size_and_window(first, second, dtype, threads, natively):
    """In a pattern, `n` is an open axis, and `1` one that is broadcast."""
    random = np.random.default_rng(len(first))
    infos = [uk.TensorInfo([None if c == "n" else 1 for c in p], dtype) for p in (first, second)]
    with uk.use(threads=threads):
        kernel = uk.subtract.configure(*infos)
    assert kernel.backend == "simd"
    assert_one_tape(kernel)
    for shape in shapes(random, len(first), 60):
        a, b = (noise(random, sized(info, shape), dtype) for info in infos)
        expected = a - b
        assert_same(natively(kernel, a, b), expected, shape)

        window, out = any_window(random, expected.shape), Guarded(expected.shape, a.dtype)
        out.array[...] = 99
        wanted = out.array.copy()
        wanted[window.slices] = expected[window.slices]
        run = functools.partial(natively, kernel) if window.size else kernel.run
        run(a, b, out=out.array, window=window)
        assert_same(out.array, wanted, (shape, window))
        assert not out.was_written_around()


def test_a_permuted_layout_is_planned_for_its_short_axes(monkeypatch):
    asked, function = [], Launch.function
    monkeypatch.setattr(
        Launch, "function", lambda *given: asked.append(given[1].__name__) or function(*given)
    )
    kernel = uk.abs.configure(uk.TensorInfo((None, None), "int8"))
    asked.clear()
    x = noise(np.random.default_rng(0), (9000, 4), "int8").T
    assert_same(kernel.run(x), x)
    assert set(asked) == {"deinterleave"}


_Words = ctypes.POINTER(ctypes.c_ssize_t)
Loop = ctypes.CFUNCTYPE(None, _Words, _Words, _Words, ctypes.c_void_p)


def doubles(address, count):
    return np.frombuffer((ctypes.c_double * count).from_address(address))


@Loop
def contiguous_difference(args, dims, steps, data):
    a, b, out = (doubles(args[k], dims[0]) for k in range(3))
    out[...] = a - b if steps[:3] == [8, 8, 8] else np.nan


@Loop
def row_sums(args, dims, steps, data):
    for row in range(dims[0]):
        total = doubles(args[0] + row * steps[0], dims[1]).sum()
        doubles(args[1] + row * steps[1], 1)[0] = total


def test_a_loop_that_takes_only_contiguous_rows(natively):
    uk.subtract.register("own", when=contiguous())(lambda _: uk.NativeLoop(contiguous_difference))
    infos = (uk.TensorInfo(shape, "float64") for shape in [(None, None), (None, 1)])
    kernel, random = uk.subtract.configure(*infos, kernel="own"), np.random.default_rng(0)
    assert kernel.is_native
    for shape in [(1, 1), (900, 1), (700, 3), (50, 70), (3, 5000)]:
        a, b = noise(random, shape, "float64"), noise(random, (shape[0], 1), "float64")
        assert_same(natively(kernel, a, b), a - b, shape)


def test_a_loop_with_core_dimensions(natively):
    total = uk.operator("tests.total", signature="(n)->()")(lambda x: x.sum(-1))
    total.register("own")(lambda problem: uk.NativeLoop(row_sums))
    with uk.use(threads=2):
        kernel = total.configure(uk.TensorInfo((None,) * 4, "float64"), kernel="own")
    assert_one_tape(kernel)
    random = np.random.default_rng(0)
    for shape in [(1, 1, 1, 1), (2, 3, 4, 5), (3, 1, 5, 20_000), (7, 2, 1, 3)]:
        x = noise(random, shape, "float64")
        assert_same(natively(kernel, x), x.sum(-1), shape)
        out, window = np.zeros(shape[:3]), uk.Window(((0, 1), (0, shape[1]), (0, shape[2])))
        natively(kernel, x, out=out, window=window)
        assert_same(out[0], x[0].sum(-1), shape)
        assert not out[1:].any()


def permuting(order, plan):
    """An operator that permutes axes, whose vector implementations have this plan."""

    def infer(x):
        return uk.TensorInfo([x.shape[k] for k in order], x.dtype)

    permute = uk.operator("tests.permute", infer)(lambda x: x.transpose(order))
    vector.add_plans(TABLE.local, permute, "copy", always(), lambda *_: plan, any_size=True)
    return permute


def copy_whole(planner, x, out):
    planner.copy(x, out)


def copy_by_blocks(planner, x, out):
    """The lengths change from one iteration to the next."""
    for part in planner.blocks(x.shape[-1], 300, shared=True):
        planner.copy(x.sliced(-1, *part), out.sliced(-1, *part))


@pytest.mark.parametrize(
    ("order", "copy", "dtype"),
    [
        ((1, 0), copy_by_blocks, "float32"),
        slow((1, 0), copy_whole, "uint8"),
        slow((2, 1, 0), copy_whole, "float32"),
        slow((1, 0, 2), copy_by_blocks, "int16"),
        slow((0, 2, 1), copy_by_blocks, "float64"),
    ],
)
def test_a_copy_of_any_size(order, copy, dtype, natively):
    permute = permuting(order, lambda planner, x, out: copy(planner, x.with_axes(order), out))
    with uk.use(threads=2):
        kernel = permute.configure(uk.TensorInfo((None,) * len(order), dtype))
    assert kernel.name.endswith("_copy") and kernel.execution.coverage.tapes == 1
    random = np.random.default_rng(1)
    for shape in shapes(random, len(order), 60):
        x = noise(random, shape, dtype)
        assert_same(natively(kernel, x), x.transpose(order), shape)
    assert_same(permute(x), x.transpose(order))  # a one-shot call is traced on concrete sizes


def test_scales_by_block_with_an_open_length(natively):
    quant = uk.Quantization(np.float32([[1, 2, 4], [8, 16, 32]]), axis=1, block=32)
    kernel = uk.dequantize.configure(uk.TensorInfo((2, None), "int8"), quant=quant)
    assert kernel.backend == "simd" and kernel.execution.coverage.tapes == 1
    for length in 65, 80, 96:
        codes = noise(np.random.default_rng(length), (2, length), "int8")
        expected = codes * quant.scale.repeat(32, axis=1)[:, :length]
        assert_same(natively(kernel, codes), expected)
