"""Operators with a signature, on every kind of implementation, against plain NumPy."""

import ctypes
import itertools
import pickle

import numpy as np
import pytest
from helpers import assert_same

import ukernel as uk
from ukernel.runtime import adapters
from ukernel.selectors import contiguous

pytestmark = pytest.mark.usefixtures("scratch_table")
RANDOM = np.random.default_rng(12)

_Words = ctypes.POINTER(ctypes.c_ssize_t)
Loop = ctypes.CFUNCTYPE(None, _Words, _Words, _Words, ctypes.c_void_p)


def whole_numbers(*shape):
    return RANDOM.integers(-9, 9, shape).astype(np.float64)


@Loop
def dot_loop(args, dims, steps, data):
    """(n),(n)->(), as it would be written in C."""
    for i in range(dims[0]):
        a, b, out = (args[k] + i * steps[k] for k in range(3))
        at = ctypes.c_double.from_address
        pairs = ((at(a + j * steps[3]), at(b + j * steps[4])) for j in range(dims[1]))
        at(out).value = sum(x.value * y.value for x, y in pairs)


@pytest.fixture
def dot():
    @uk.operator("tests.dot", signature="(n),(n)->()")
    def dot(a, b, *, axis=-1, keepdims=False):
        assert (a.shape, axis, keepdims) == (b.shape, -1, False)
        return (a * b).sum(-1)

    def writes(problem):
        return lambda a, b, out: np.sum(a * b, problem.params["axis"], out=out)

    def writes_packed(a, b, out):
        assert all(x.flags.c_contiguous for x in (a, b, out))
        out[...] = (a * b).sum(-1)

    dot.register("native")(lambda problem: uk.NativeLoop(dot_loop))
    dot.register("writes")(writes)
    dot.register("packed", when=contiguous())(lambda problem: writes_packed)
    return dot


KERNELS = ["native", "writes", "packed", "reference"]


@pytest.mark.parametrize("pin", KERNELS)
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [-1, 0, 1, None, (0, 2), (2, 1), ()], ids=str)
def test_axis_names_the_core_dimension(dot, axis, keepdims, pin):
    info = uk.TensorInfo((None,) * 3, "float64")
    kernel = dot.configure(info, info, axis=axis, keepdims=keepdims, kernel=pin)
    for shape, order in itertools.product([(2, 3, 4), (3, 2, 5), (1, 4, 1), (2, 0, 3)], "CF"):
        a, b = (np.asarray(whole_numbers(*shape), order=order) for _ in range(2))
        expected = np.asarray((a * b).sum(axis, keepdims=keepdims))
        assert_same(kernel.run(a, b), expected, signed_zeros=False)
        out = np.full(expected.shape, np.nan)
        for part in kernel.window(a, b).split(3):
            kernel.run(a, b, out=out, window=part)
        assert_same(out, expected, signed_zeros=False)


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("pin", KERNELS)
def test_batches_broadcast(dot, pin, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(adapters, "compiler", lambda: None)
    batches = [((), ()), ((5,), ()), ((), (5,)), ((4, 1), (3,)), ((2, 3), (2, 1)), ((0,), ())]
    for (left, right), n in itertools.product(batches, (7, 2, 1)):
        a, b = whole_numbers(*left, n), whole_numbers(*right, n)
        assert_same(dot(a, b, kernel=pin), np.asarray(np.vecdot(a, b)), signed_zeros=False)


def test_a_core_dimension_is_never_cut():
    @uk.operator("tests.softmax", signature="(n)->(n)")
    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    with uk.use(threads=2):
        for shape in [(131_072,), (1 << 22,), (3, 131_072), (131_072, 4)]:
            assert np.allclose(softmax(np.zeros(shape)).sum(-1), 1)
        assert np.allclose(softmax(np.zeros((131_072, 4)), axis=0).sum(0), 1)
    kernel, x = softmax.configure(np.zeros((4, 6))), np.zeros((4, 6))
    with pytest.raises(uk.ValidationError, match="axis 1 whole"):
        kernel.run(x, out=x.copy(), window=uk.Window(((0, 4), (0, 3))))


def test_a_matrix_is_not_cut_for_having_as_many_rows_as_the_output():
    product = uk.operator("tests.product", signature="(m,k),(k,n)->(m,n)")(lambda a, b: a @ b)
    a, b = whole_numbers(3, 400, 400), whole_numbers(400, 400)
    assert_same(product(a, b), a @ b, signed_zeros=False)


def test_an_implementation_may_declare_tiles_of_a_core_dimension():
    gaps = uk.operator("tests.gaps", signature="(n),(m)->(n,m)")(lambda a, b: a[..., None] - b)

    def run(a, b, out, window):
        out[window.slices] = a[window.slices[0], None] - b

    gaps.register("tiled")(lambda problem: uk.Windowed(run, axes=(0,)))
    a, b, out = whole_numbers(6), whole_numbers(4), np.zeros((6, 4))
    kernel = gaps.configure(a, b)
    kernel.run(a, b, out=out, window=kernel.window().split(2)[1])
    assert_same(out, (a[:, None] - b) * (np.arange(6) >= 3)[:, None], signed_zeros=False)


def test_optional_inputs_several_outputs_and_a_size_from_a_parameter():
    @uk.operator(
        "tests.least", lambda x, *_, **__: (x.dtype, "int64"), signature="(n),(n)->(k),(k)"
    )
    def least(x, weight=None, *, k):
        x = x if weight is None else x * weight
        return np.sort(x)[..., :k], np.argsort(x, kind="stable")[..., :k]

    x, weight = whole_numbers(5, 4), whole_numbers(5)
    expected = np.sort(x * weight[:, None], 0)[:2]
    stored = least.configure(x, weight=weight, k=2, axis=0)
    for values, indices in [
        stored.run(x),
        *(least(x, weight, k=2, axis=0) for _ in range(3)),
        *(least(x, weight=weight, k=2, axis=0) for _ in range(3)),
    ]:
        assert_same(values, expected, signed_zeros=False)
        assert (indices.shape, indices.dtype) == ((2, 4), np.int64)
    assert "(5, 4) and (5,)" in least.validate(x, weight=weight, k=2).reason


@pytest.mark.parametrize(
    ("shapes", "keywords", "cause"),
    [
        ([(3, 4), (5,)], {}, r"fit \(n\),\(n\)->\(\); given \(3, 4\) and \(5,\)"),
        ([(), (5,)], {}, "shapes that fit"),
        ([(3, 4), (2, 4)], {}, "broadcast together"),
        ([(3, 4), (3, 4)], {"axis": 2}, "axis 2 is out of range"),
        ([(3, 4), (3, 4)], {"axis": (0, -2)}, "each axis once"),
        ([(3, 4), (3, 4)], {"axis": 0.5}, "axis must be an integer"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(dot, shapes, keywords, cause):
    for _ in range(3):
        dot(np.ones((3, 4)), np.ones(4))
    with pytest.raises(uk.ValidationError, match=cause):
        dot(*map(np.ones, shapes), **keywords)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"signature": "n->n"}, "wanted a signature like"),
        ({"signature": "(n),(n)->()"}, "needs 2 positional arguments"),
        ({"signature": "(n)->()", "elementwise": True}, "cannot both"),
        ({"params": {"strde": tuple}}, "did you mean 'stride'"),
    ],
)
def test_a_bad_declaration_is_refused(options, cause):
    with pytest.raises(uk.RegistrationError, match=cause):
        uk.operator("tests.bad", **options)(lambda x, *, stride=1: x)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def test_a_kernel_with_an_axis_travels():
    op, x = uk.operator("tests.centred", signature="(n)->(n)")(centred), whole_numbers(4, 3)
    kernel = pickle.loads(pickle.dumps(op.configure(x, axis=0)))
    assert_same(kernel.run(x), x - x.mean(0))


def test_an_infer_that_is_not_told_of_the_axis_finds_the_dimension_last():
    def infer(x):
        *batch, length = x.shape
        return uk.TensorInfo([*batch, length and length // 2 + 1], "complex128")

    @uk.operator("tests.spectrum", infer, signature="(n)->(m)")
    def spectrum(x):
        return np.fft.rfft(x)

    for length in (4, 5, 6, 9):
        x = np.arange(3.0 * length).reshape(length, 3)
        assert np.array_equal(spectrum(x, axis=0), np.fft.rfft(x, axis=0))
        assert np.array_equal(spectrum(x, axis=None), np.fft.rfft(x.ravel()))
