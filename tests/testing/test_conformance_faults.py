"""The kit catches each kind of faulty implementation, and what it prints repeats the fault."""

import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import textwrap
import time
import types

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel.selectors import contiguous, cpu, dtype, importable, predicate, quantized, size
from ukernel.testing import ConformanceError, Trial, check, check_each, replay, subject, subjects

pytestmark = [
    pytest.mark.usefixtures("scratch_table"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork"),
]

F32 = dtype("float32")
CONTIGUOUS_F32 = F32 & contiguous()


@pytest.fixture
def double(scratch_table):
    @uk.operator("faults.double", elementwise=True)
    def double(x):
        return np.clip(2 * x.astype(int), -32768, 32767) if x.dtype == np.int16 else x + x

    return double


def memory_of(array, start, count):
    """Elements from an array's first on, as C code that ignores strides and bounds sees them."""
    address = array.ctypes.data + start * array.itemsize
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def sound(x, out):
    np.add(x, x, out=out)


def computes_in_float32(x, out):
    out[...] = 2 * x.astype(np.float32)


def drops_the_tail(x, out):
    whole = len(x) // 16 * 16 or len(x)
    out[:whole] = 2 * x[:whole]


def is_wrong_at_one_length(x, out):
    out[...] = 2 * x + (x.size == 113)


def assumes_c_order(x, out):
    out[...] = 2 * x.ravel("K").reshape(x.shape)


def ignores_strides(x, out):
    out[...] = 2 * memory_of(x, 0, x.size).reshape(x.shape)


def changes_past_a_threshold(x, out):
    out[...] = 2 * (x if x.size < 50_000 else x.astype(np.float16))


def clears_its_output_first(x, out):
    out[...] = 0
    out += 2 * x


def accumulates(x, out):
    out += 2 * x


def loses(is_lost):
    return lambda x, out: np.copyto(out, np.where(is_lost(x), 0, 2 * x))


def trips_on_the_lowest_integer(x, out):
    out[...] = x + x + (x == -(2**31))


def is_a_little_off(x, out):
    out[...] = 2 * x * np.float32(1 + 2**-20)


def changes_its_input(x, out):
    x *= 2
    out[...] = x


def writes_before_the_start(x, out):
    sound(x, out)
    if out.size == 5:
        memory_of(out, -1, 1)[0] = 0


def raises(x, out):
    raise RuntimeError("no luck")


def reads_past_the_end(x, out):
    sound(x, out)
    memory_of(x, 0, x.size + 1).sum()


def reads_before_the_start(x, out):
    sound(x, out)
    memory_of(x, -1, 2).sum()


IGNORES_ITS_WINDOW = uk.Windowed(lambda x, out, window: sound(x, out), axes=(0,))
STARTS_EACH_WINDOW_AT_0 = uk.Windowed(
    lambda x, out, window: sound(x[: window.shape[0]], out[window.slices]), axes=(0,)
)

FAULTS = {
    "dtype": (computes_in_float32, dtype("float32", "float64"), "'float64'"),
    "tail": (drops_the_tail, F32, r"at \[16\].*1 of 17"),
    "one length": (is_wrong_at_one_length, F32, r"float32\[113\]"),
    "Fortran order": (assumes_c_order, F32, "Fortran order"),
    "strides": (ignores_strides, F32, "every other element"),
    "threshold": (changes_past_a_threshold, F32, r"float32\[70001\]"),
    "in place": (clears_its_output_first, F32, "in_place=0"),
    "pre-filled": (accumulates, F32, "where the reference has"),
    "whole, not window": (IGNORES_ITS_WINDOW, F32, "outside the window"),
    "window's offset": (STARTS_EACH_WINDOW_AT_0, F32, "windows=3"),
    "NaN": (loses(np.isnan), F32, r"np.array\(\[np.nan\]"),
    "infinity": (loses(np.isinf), F32, r"np.array\(\[np.inf\]"),
    "subnormal": (loses(lambda x: abs(x) < 2.0**-126), F32, r"reference has \S+e-38"),
    "overflow": (sound, dtype("int16"), "reference has (32767|-32768)"),
    "lowest integer": (trips_on_the_lowest_integer, dtype("int32"), r"\[-2147483648\]"),
    "accuracy": (is_a_little_off, F32, "1 of 1 elements wrong"),
    "input": (changes_its_input, F32, "changed input 0"),
    "underrun": (writes_before_the_start, CONTIGUOUS_F32, "wrote outside its arrays"),
    "exception": (raises, F32, "RuntimeError: no luck"),
    "large only": (drops_the_tail, F32 & size(min=5000), "elements wrong"),
}


def failure(operator, run, when, cases=None):
    operator.register("faulty", when=when)(lambda problem: run)
    with pytest.raises(ConformanceError, match=r"implementation faulty \(local\) failed") as caught:
        check(operator, "faulty", cases)
    return caught


def run_printed_case(caught, **names):
    exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {"np": np, "uk": uk, **names})


def assert_repeats(caught, **names):
    with pytest.raises(ConformanceError) as again:
        run_printed_case(caught, **names)
    complaint = str(caught.value).splitlines()[0].partition("failed: ")[2]
    assert str(again.value).endswith(complaint)


@pytest.mark.medium
@pytest.mark.parametrize(("run", "when", "expected"), FAULTS.values(), ids=FAULTS)
@pytest.mark.medium
def test_a_fault_is_caught_and_repeated(double, run, when, expected):
    caught = failure(double, run, when)
    caught.match(expected)
    assert len(str(caught.value)) < 1200
    assert_repeats(caught)


def test_a_wrong_value_is_reported_even_if_a_later_trial_crashes(double):
    def run(x, out):
        if x.size == 20:
            os._exit(3)
        out[...] = 2 * x + (x.size == 9)

    caught = failure(double, run, F32)
    caught.match(r"9 of 9 elements wrong\)\n    # In a later trial, it crashed \(exit code 3\)")
    assert_repeats(caught)


@pytest.mark.parametrize("run", [reads_past_the_end, reads_before_the_start])
@pytest.mark.medium
def test_a_crash_is_that_implementations_failure(double, run):
    double.register("sound", when=F32, priority=-1)(lambda problem: sound)
    caught = failure(double, run, CONTIGUOUS_F32)
    caught.match(r"crashed \(SIG(SEGV|BUS)\)")
    results = check_each(subjects(double), jobs=2)
    assert [(r.kernel, r.status) for r in results] == [("faulty", "failed"), ("sound", "passed")]

    def repeat():
        faulthandler.disable()
        run_printed_case(caught)

    child = multiprocessing.get_context("fork").Process(target=repeat)
    child.start()
    child.join()
    assert -child.exitcode in (signal.SIGSEGV, signal.SIGBUS)


def test_an_implementation_that_exits_fails(double):
    failure(double, lambda x, out: os._exit(0), F32).match(r"crashed \(exit code 0\)")


def test_an_implementation_that_hangs_fails(double, monkeypatch):
    monkeypatch.setattr(subject, "_PATIENCE", 0.3)
    failure(double, lambda x, out: time.sleep(600), F32).match("did not finish")


def test_a_failure_in_prepare(double):
    double.register("faulty", when=F32)(lambda problem: 1 / 0)
    with pytest.raises(ConformanceError, match="failed in prepare: ZeroDivisionError") as caught:
        check(double)
    assert_repeats(caught)


def test_an_implementation_that_no_case_reaches_fails(double):
    failure(double, sound, F32 & size(min=1 << 40)).match("no case reaches it")


def test_a_quantized_fault_is_repeated_with_its_scales():
    caught = failure(uk.relu, lambda x, out: np.copyto(out, x), dtype("int8") & quantized())
    caught.match("uk.Quantization")
    assert_repeats(caught)


def test_quantized_implementations_are_tried_on_two_axes():
    def prepare(problem):
        source, result = (uk.TensorInfo((None,), "int8", x.quant) for x in problem.operands)
        run = uk.relu.configure(source, out=result, kernel="reference").run
        return lambda x, out: np.copyto(out, run(x.ravel()).reshape(x.shape) // x.ndim)

    uk.relu.register("faulty", when=dtype("int8") & quantized())(prepare)
    with pytest.raises(ConformanceError, match="elements wrong") as caught:
        check(uk.relu, "faulty")
    assert_repeats(caught)


def test_given_cases_and_a_second_output():
    @uk.operator("faults.bounds", infer=lambda x: (uk.TensorInfo(x.shape[:1], x.dtype),) * 2)
    def bounds(x):
        return x.min(1), x.max(1)

    def run(x, low, high):
        low[...], high[...] = x.min(1), np.fmax.reduce(x, 1)

    cases = [np.ones((2, 2), "float32")] * 3 + [uk.TensorInfo((30, 40), "float32")]
    caught = failure(bounds, run, size(min=100), cases)
    caught.match("of output 1, where the reference has nan")
    assert_repeats(caught, cases=cases)


def test_an_unknown_size_in_a_case_takes_every_short_length():
    @uk.operator("faults.flip", cases=[uk.Case(uk.TensorInfo((None,), "float32"))])
    def flip(x):
        return x[::-1]

    assert_repeats(failure(flip, lambda x, out: np.copyto(out, x[::-1] + (x.size == 77)), F32))


def test_the_stated_accuracy_is_the_limit():
    @uk.operator("faults.rough", elementwise=True, accuracy=uk.Accuracy(ulps=20))
    def rough(x):
        return x + x

    rough.register("near", when=F32)(lambda problem: is_a_little_off)
    (result,) = check(rough)
    assert result.status == "passed" and result.trials > 150


def test_an_implementation_is_given_only_the_layouts_that_it_claims(double):
    double.register("c_order", when=CONTIGUOUS_F32)(lambda problem: assumes_c_order)
    assert [result.status for result in check(double)] == ["passed"]


@pytest.mark.parametrize(
    ("when", "reason"),
    [
        (cpu("neon") & cpu("avx2"), "needs (neon|avx2)"),
        (importable("no_such_package"), "no_such_package is not installed"),
        (predicate(lambda problem: False, "a GPU"), "needs a GPU"),
    ],
)
def test_an_implementation_that_cannot_run_here_is_skipped(double, when, reason):
    double.register("elsewhere", when=F32 & when)(lambda problem: raises)
    (result,) = check(double)
    assert result.status == "skipped"
    assert re.search(reason, result.detail)


def test_an_implementation_is_not_skipped_for_what_only_the_first_case_lacks(double):
    when = dtype("int16") & importable("numpy") | dtype("int8") & importable("no_such_package")
    failure(double, sound, when).match("'int16'")


def test_the_policy_hides_no_implementation_from_the_kit(double):
    with uk.use(backends=["simd"]):
        failure(double, accumulates, F32)


def test_replay_passes_a_sound_implementation_and_refuses_a_foreign_trial(double):
    double.register("sound", when=F32)(lambda problem: sound)
    replay(double, "sound", 17)
    with pytest.raises(uk.ValidationError, match="needs float32; given float64"):
        replay(double, "sound", Trial([np.ones(3)]))
    with pytest.raises(uk.ValidationError, match="no trial 99999"):
        replay(double, "sound", 99999)


def test_pytest_is_not_left_to_pass_with_no_implementations(double):
    with pytest.raises(ConformanceError, match="no implementations to check"):
        uk.testing.tests_for(double)


@pytest.mark.medium
def test_on_macos_an_implementation_is_checked_without_a_fork(monkeypatch):
    monkeypatch.setattr(uk.testing.subject, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.delattr(os, "fork")
    assert [result.status for result in check(uk.sqrt, "numpy_sqrt")] == ["passed"]


@needs_simd
@pytest.mark.parametrize("kind", [{"elementwise": True}, {"signature": "(n)->(n)"}], ids=str)
def test_an_implementation_that_says_any_size_but_keeps_one_is_caught(kind):
    same = uk.operator("faults.same", **kind)(lambda x: x)

    @same.register("baked", when=F32, any_size=True)
    def prepare(problem):
        def run(x, out):
            out.flat[: problem.size] = x.flat[: problem.size]

        return run

    with pytest.raises(ConformanceError, match=r"(?s)implementation baked .* gave .*after"):
        check(same)
