"""Any strides, alignment, byte order, broadcast and overlap give the same result."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, kernels, shuffled_in_memory

import ukernel as uk
from ukernel.selectors import contiguous, predicate
from ukernel.testing.memory import Guarded

RANDOM = np.random.default_rng(6)


def noise(shape, dtype):
    return RANDOM.integers(0, 50, shape).astype(dtype)


def placed(values, layout):
    """A copy of `values`, laid out in memory in the named way."""
    shape, dtype = values.shape, values.dtype
    view = {
        "plain": lambda: np.empty(shape, dtype),
        "strided": lambda: np.empty((*shape, 3), dtype)[..., 1],
        "reversed": lambda: np.flip(np.empty(shape, dtype)),
        "fortran": lambda: np.empty(shape, dtype, order="F"),
        "unaligned": lambda: np.empty(values.nbytes + 1, "u1")[1:].view(dtype).reshape(shape),
        "swapped": lambda: np.empty(shape, dtype.newbyteorder()),
    }[layout]()
    view[...] = values
    return view


LAYOUTS = ["plain", "strided", "reversed", "fortran", "unaligned", "swapped"]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "float64"])
def test_every_length_stays_within_its_arrays(dtype):
    any_length = uk.TensorInfo((None,), dtype)
    for kernel in kernels(uk.add, any_length, any_length):
        for length in range(301):
            a, b, out = (Guarded((length,), np.dtype(dtype)) for _ in range(3))
            a.array[:], b.array[:] = noise(length, dtype), noise(length, dtype)
            kernel.run(a.array, b.array, out=out.array)
            assert_same(out.array, a.array + b.array, kernel.name)
            assert not out.was_written_around()


@pytest.mark.parametrize("shape", [(5000,), (700, 3), (9, 130), (4, 5, 2, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_every_mix_of_layouts(dtype, shape):
    a, b = noise(shape, dtype), noise(shape, dtype)
    for kernel in kernels(uk.subtract, a, b):
        for first, second, third in itertools.product(LAYOUTS, LAYOUTS[:3], LAYOUTS):
            x, y, out = placed(a, first), placed(b, second), placed(a, third)
            for _ in range(2):  # the second time, through the fast path
                out[...] = 99
                assert kernel.run(x, y, out=out) is out
                assert (out == a - b).all(), (kernel.name, first, second, third)


@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((), (300,)),
        ((0, 3), (3,)),
        ((3001, 3), (3,)),
        ((3001, 3), (3001, 1)),
        ((3001, 1), (1, 5)),
        ((500, 85), (85,)),
        ((7, 1000), (7, 1)),
        ((40, 300), (300,)),
        ((900, 2, 3), (2, 1)),
        ((3, 400, 3), (3, 1, 3)),
        ((2, 1, 3, 1, 2, 1, 5), (4, 1, 2, 1, 3, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["int8", "float16", "int32", "float64"])
def test_broadcasting(dtype, shapes):
    a, b = (Guarded(shape, np.dtype(dtype)).array for shape in shapes)
    a[...], b[...] = noise(a.shape, dtype), noise(b.shape, dtype)
    for x, y in (a, b), (b, a):
        for kernel in kernels(uk.subtract, x, y):
            assert_same(kernel.run(x, y), np.asarray(x - y), kernel.name)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_slices_of_columns_never_read_past_the_last(dtype):
    for width, take in itertools.product(
        [2, 3, 5, 17, 85], [slice(-1, None), slice(-2, None), slice(1, None), slice(None, None, -2)]
    ):
        whole = Guarded((1500, width), np.dtype(dtype)).array
        whole[...] = noise(whole.shape, dtype) - 20
        expected = whole.copy()
        expected[:, take] = np.abs(expected[:, take])
        assert_same(uk.abs(whole[:, take]), expected[:, take])
        uk.abs(whole[:, take], out=whole[:, take])
        assert_same(whole, expected)


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m[:900], m[:900]),
        lambda m: (m[1:901], m[:900]),
        lambda m: (m[:900], m[1:901]),
        lambda m: (m[:900][::-1], m[:900]),
        lambda m: (m[::2], m[:900]),
        lambda m: (m[5:6], m[:900]),
        lambda m: (m[:900].reshape(30, 30).T, m[:900].reshape(30, 30)),
    ],
)
def test_an_out_that_overlaps_an_input(views):
    memory = np.empty(1800, np.float32)
    x, out = views(memory)
    other = noise(out.shape, "float32")
    for kernel in kernels(uk.add, x, other):
        kernel.run(x, other, out=views(memory.copy())[1])  # the fast path now knows this layout
        for _ in range(2):
            memory[:] = np.arange(1800)
            expected = x + other
            assert_same(kernel.run(x, other, out=out), expected, kernel.name)


def test_a_cast_in_the_same_memory():
    memory = np.zeros(4000, np.float32)
    halves = memory.view(np.float16)[:4000]
    halves[:] = np.arange(4000) % 100
    assert uk.cast(halves, dtype="float32", out=memory).tolist() == list(range(100)) * 40


def test_an_implementation_never_sees_what_its_selector_excluded(scratch_table):
    @uk.add.register("choosy", when=contiguous() & predicate(lambda p: p.size % 4 == 0))
    def prepare(problem):
        def run(a, b, out):
            for array in (a, b, out):
                assert array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
                assert array.shape == (10, 4)
            np.add(a, b, out=out)

        return run

    a, b = noise((10, 4), "float32"), noise(4, "float32")
    kernel = uk.add.configure(a, b)
    assert kernel.name == "choosy"
    for layout in LAYOUTS:
        out = placed(a, layout)
        for part in kernel.window(a, b).split(4):
            kernel.run(placed(a, layout), b, out=out, window=part)
        assert (out == a + b).all()


@pytest.mark.parametrize(("dtype", "threads"), [("int8", 1), ("float32", 3), ("float64", 1)])
@pytest.mark.medium
def test_axes_of_any_length_in_any_order(dtype, threads):
    random = np.random.default_rng(threads)
    with uk.use(threads=threads):
        for trial in range(60):
            shape = random.choice([1, 2, 3, 5, 12, 17, 33, 70, 300], random.integers(2, 5))
            if shape.prod() > 200_000:
                continue
            a, b = (
                noise(shape, dtype),
                noise(np.where(random.random(len(shape)) < 0.8, shape, 1), dtype),
            )
            x, y = (shuffled_in_memory(random, each) for each in (a, b))
            assert_same(uk.subtract(x, y), a - b, trial)
            assert_same(uk.subtract(a, b), a - b, trial)
            assert_same(uk.subtract(x, y, out=shuffled_in_memory(random, a)), a - b, trial)
            assert_same(uk.subtract(x, y, out=x), a - b, trial)
