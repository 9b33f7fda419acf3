"""The fast path, against the Python path whose place it takes."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel.replay import entry, python
from ukernel.runtime import adapters

pytestmark = needs_simd
A = np.arange(48, dtype=np.float32).reshape(6, 8)


def python_calls(function):
    """The Python functions that run while `function` does, itself aside."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_a_known_layout_runs_no_python():
    kernel, row, out = uk.add.configure(A, A[0]), A[0], np.empty_like(A)
    assert not python_calls(lambda: kernel.run(A, row, out=out))
    assert not python_calls(lambda: kernel.run(out, row, out=out))
    assert not python_calls(lambda: kernel.run(A, row))
    transposed = np.ascontiguousarray(A.T).T
    assert python_calls(lambda: kernel.run(transposed, row))
    assert not python_calls(lambda: kernel.run(transposed, row))


def outcome(run, *inputs, **keywords):
    try:
        return run(*inputs, **keywords).tolist()
    except (uk.ValidationError, TypeError) as error:
        return str(error)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: ((A, A), {"out": None}),
        lambda: ((A, A), {"window": None}),
        lambda: ((A, A), {"window": uk.Window(((0, 6), (0, 8)))}),
        lambda: ((A, A), {"window": uk.Window(((1, 3), (2, 8))), "out": A.copy()}),
        lambda: ((A, A), {"window": np.s_[1:3], "out": A.copy()}),
        lambda: ((A, A), {"out": ()}),
        lambda: ((A, A), {"output": A.copy()}),
        lambda: ((A,), {"out": A.copy()}),
        lambda: ((A, A, A.copy()), {}),
        lambda: ((), {}),
        lambda: ((A, A.view("i4")), {}),
        lambda: ((A, A.astype(">f4")), {}),
        lambda: ((A, A.reshape(8, 6)), {}),
        lambda: ((A, A.ravel()), {}),
        lambda: ((A, A[::-1]), {}),
        lambda: ((A, np.ma.array(A)), {}),
        lambda: ((A, "text"), {}),
        lambda: ((A, A), {"out": 3}),
        lambda: ((A, A), {"out": np.broadcast_to(A, A.shape)}),
        lambda: ((A, A), {"out": np.zeros(193, "u1")[1:].view("f4").reshape(6, 8)}),
    ],
)
def test_every_other_call_is_as_in_python(arguments):
    warm, cold = uk.add.configure(A, A), uk.add.configure(A, A)
    warm.run(A, A, out=A.copy(), window=warm.window())
    warm.run(A, A, out=A.copy())
    (inputs, keywords), (same_inputs, same_keywords) = arguments(), arguments()
    assert outcome(warm.run, *inputs, **keywords) == outcome(
        cold.execution.run, *same_inputs, **same_keywords
    )


def test_reference_counts_are_kept():
    kernel, out = uk.exp.configure(A), np.empty_like(A)
    kernel.run(A, out=out)
    window, too_large = kernel.window(A), uk.Window(((0, 7), (0, 8)))
    held = A, out, window, window.words, too_large.words
    before = list(map(sys.getrefcount, held))
    for _ in range(100):
        kernel.run(A, out=out), kernel.run(A, out=out, window=window)
        assert "inside" in outcome(kernel.run, A, out=out, window=too_large)
    gc.collect()
    assert list(map(sys.getrefcount, held)) == before
    fresh, ordinary = kernel.run(A), np.exp(A)
    assert sys.getrefcount(fresh) == sys.getrefcount(ordinary)


def test_an_unexpected_array_layout_is_noticed(monkeypatch):
    assert python.layout_is_as_assumed()
    monkeypatch.setattr(python, "DTYPE", python.DTYPE - 8)
    assert not python.layout_is_as_assumed()


@pytest.mark.parametrize("has_compiler", [True, False])
def test_native_loops_run_without_the_fast_path(monkeypatch, has_compiler):
    monkeypatch.setattr(entry, "is_available", lambda: False)
    if not has_compiler:
        monkeypatch.setattr(adapters, "compiler", lambda: None)
    x, quant = np.tile(A, (3000, 1))[:, ::2], uk.Quantization([1, 2, 4, 8], axis=1)
    kernel = uk.quantize.configure(x, quant=quant, dtype="int8")
    out = np.empty(x.shape, np.int8, order="F")
    assert kernel.backend == "simd"
    assert_same(kernel.run(x, out=out), np.rint(x / [1, 2, 4, 8]).astype(np.int8))


@pytest.mark.parametrize("other", [(200_000, 3), (3,), (200_000, 1), ()], ids=str)
def test_nothing_that_grows_is_allocated(other):
    a, b = np.ones((200_000, 3), np.float32), np.ones(other, np.float32)
    kernel, out = uk.add.configure(a, b), np.empty_like(a)
    kernel.run(a, b, out=out)
    tracemalloc.start()
    kernel.run(a, b, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


def numbered(make, count=3):
    return [make(n) for n in range(40, 40 + count)]


@pytest.mark.parametrize(
    "call",
    [
        lambda n: (uk.add, (np.ones(n, "f4"), np.ones(n, "f4")), {}),
        lambda n: (uk.subtract, (np.ones((n, 3), "f4"), np.ones(3, "f4")), {}),
        lambda n: (uk.relu, (np.ones((n, 2 * n), "f4").T,), {}),
        lambda n: (uk.multiply, (A, n / 7), {}),
        lambda n: (uk.add, (np.ones(n, "u1"), -n), {}),
        lambda n: (uk.quantize, (A,), {"quant": uk.Quantization(1 / n, n), "dtype": "int8"}),
        lambda n: (uk.dequantize, (np.ones(n, "i1"),), {"quant": uk.Quantization(1 / n, n)}),
    ],
)
def test_a_new_size_number_or_scale_is_not_selected_for(call):
    uk.clear_cache()
    *warm_up, (op, inputs, params) = numbered(call, 4)
    for _, earlier, its_params in warm_up:
        op(*earlier, **its_params)
    assert "_call" not in python_calls(lambda: op(*inputs, **params))
    assert_same(
        op(*inputs, **params), op.configure(*inputs, kernel="reference", **params).run(*inputs)
    )


def test_a_scale_that_a_selector_reads_is_selected_for(scratch_table):
    special = uk.Quantization(0.5)
    uk.dequantize.register("special", when=uk.selectors.param(quant=special))(
        lambda problem: lambda q, out: out.fill(-1)
    )
    scales = [1, 2, 3, 0.5, 4, 0.5, 0.5, 0.5, 1]
    results = [uk.dequantize(np.int8([1]), quant=uk.Quantization(s))[0] for s in scales]
    assert results == [-1 if scale == 0.5 else scale for scale in scales]


def test_a_size_on_the_other_side_of_a_selector_is_selected_for(scratch_table):
    uk.relu.implementation("large", when=uk.selectors.size(min=100))(lambda x: x * 0 - 1)
    lengths = [5, 6, 7, 99, 100, 101, 500, 98, 100]
    assert [uk.relu(np.ones(n))[0] for n in lengths] == [1 if n < 100 else -1 for n in lengths]


def test_a_kernel_for_open_sizes_runs_no_python_for_a_new_one():
    info = uk.TensorInfo((None, 3), "float32")
    kernel, (first, second) = uk.exp.configure(info), numbered(lambda n: np.zeros((n, 3), "f4"), 2)
    kernel.run(first)
    assert not python_calls(lambda: kernel.run(second))
    assert_same(kernel.run(second), second + 1)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
@pytest.mark.medium
def test_records_are_never_replayed_on_a_layout_that_they_do_not_fit(dtype, threads):
    random = np.random.default_rng(threads)

    def view(shape):
        steps = random.choice([1, 1, 1, 1, 1, 2, -1], len(shape))
        order = random.permutation(len(shape)) if random.random() < 0.3 else np.arange(len(shape))
        padded = [(shape[k] + random.choice([0, 0, 3])) * abs(steps[k]) for k in order]
        whole = random.integers(0, 60, padded).astype(dtype)
        strided = whole.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
        return whole, strided[tuple(map(slice, shape))]

    with uk.use(threads=threads):
        for _ in range(400):
            shape = random.choice([0, 1, 1, 2, 3, 5, 17, 40, 70, 300, 700], random.integers(1, 4))
            if shape.prod() > 500_000:
                continue
            (_, a), (whole, out) = view(shape), view(shape)
            _, b = view([n if random.random() < 0.8 else 1 for n in shape])
            a = out if random.random() < 0.2 else a
            expected, around = a - b, whole.copy()
            assert_same(uk.subtract(a, b), expected)
            before = out.copy()
            assert_same(uk.subtract(a, b, out=out), expected)
            out[...] = before
            assert_same(whole, around)


def test_a_python_function_gets_numbers_and_broadcasts_as_arrays_that_it_may_keep(scratch_table):
    kept = []

    def run(a, b, out):
        kept.append(b)
        np.add(a, b, out=out)

    uk.add.register("keeps")(lambda problem: run)
    kernel, others = uk.add.configure(A, 1.0), [1.5, 2.5, np.float32(3), np.float32(4), 5, 6]
    for other in others:
        assert_same(kernel.run(A, other), A + other)
    assert python_calls(lambda: kernel.run(A, 7))[-1] == "run" and len(kept) == 7
    for array, other in zip(kept, others, strict=False):
        assert_same(array, np.full(A.shape, other, np.float32))
    number, dtype = 2.5e10, A.dtype
    before = sys.getrefcount(number), sys.getrefcount(dtype), sys.getrefcount(A)
    for _ in range(100):
        kernel.run(A, number), kept.pop()
    assert (sys.getrefcount(number), sys.getrefcount(dtype), sys.getrefcount(A)) == before


def test_a_function_of_no_arrays_is_recorded(scratch_table):
    ones = uk.operator("tests.ones", infer=lambda: uk.TensorInfo((3,), "f8"))(lambda: np.ones(3))
    kernel = ones.configure()
    assert [kernel.run().tolist() for _ in range(3)] == [[1, 1, 1]] * 3
