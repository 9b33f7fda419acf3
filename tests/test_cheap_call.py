"""The generated entry, against the Python path that it stands in for."""

import sys
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel.native import entry, python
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
    assert python_calls(lambda: kernel.run(A, row, out=out))
    assert not python_calls(lambda: kernel.run(A, row, out=out))
    assert not python_calls(lambda: kernel.run(out, row, out=out))
    assert python_calls(lambda: kernel.run(A, row))
    assert not python_calls(lambda: kernel.run(A, row))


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
    warm.run(A, A, out=A.copy())
    (inputs, keywords), (same_inputs, same_keywords) = arguments(), arguments()
    assert outcome(warm.run, *inputs, **keywords) == outcome(
        cold.execution.run, *same_inputs, **same_keywords
    )


def test_reference_counts_are_kept():
    kernel, out = uk.exp.configure(A), np.empty_like(A)
    kernel.run(A, out=out)
    before = sys.getrefcount(A), sys.getrefcount(out)
    for _ in range(100):
        kernel.run(A, out=out), kernel.run(A, out=out, window=kernel.window(A))
    assert (sys.getrefcount(A), sys.getrefcount(out)) == before
    fresh, ordinary = kernel.run(A), np.exp(A)
    assert sys.getrefcount(fresh) == sys.getrefcount(ordinary)


def test_an_unexpected_array_layout_is_noticed(monkeypatch):
    assert python.layout_is_as_assumed()
    monkeypatch.setattr(python, "DTYPE", python.DTYPE - 8)
    assert not python.layout_is_as_assumed()


@pytest.mark.parametrize("can_walk", [True, False])
def test_native_loops_run_without_the_entry(monkeypatch, can_walk):
    monkeypatch.setattr(entry, "is_available", lambda: False)
    monkeypatch.setattr(adapters, "can_walk", lambda: can_walk)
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
