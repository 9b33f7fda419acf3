"""An installed backend's implementation that cannot be built is set aside, and the next runs."""

import pickle
import signal
import threading
import traceback
import warnings

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel import vector
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry.failures import all_set_aside
from ukernel.selectors import dtype, param

pytestmark = pytest.mark.filterwarnings("error")

X = np.float32([1, 2, 3])


@pytest.fixture(params=["operator", "function"])
def twice(request, scratch_table):
    define = uk.dispatch("tests.twice")
    if request.param == "operator":
        define = uk.operator("tests.twice", elementwise=True)
    return define(lambda x, *, mode="a": x + x)


def sevens(twice):
    """A `prepare` whose result tells it from the reference."""
    if isinstance(twice, uk.Dispatched):
        return lambda problem: lambda x, *, mode: np.full_like(x, 7)
    return lambda problem: lambda x, out: out.fill(7)


def raising(error):
    def prepare(problem):
        raise error

    return prepare


def missing_library(problem):
    import no_such_library  # noqa: F401


def verdict(explanation, name):
    return next(each for each in explanation.verdicts if each.name == name)


def own_records():
    return [record for record in all_set_aside() if record.backend.startswith("acme")]


@pytest.mark.parametrize("call", [lambda f: f(X), lambda f: f.configure(X).run(X)])
def test_the_next_match_runs_after_one_warning(twice, installed, call):
    installed("acme", lambda registry: registry.add(twice, "broken", prepare=missing_library))
    assert twice.explain(X).chosen == "broken"
    with pytest.warns(uk.BackendWarning, match="'acme'.*broken.*no_such_library") as warned:
        assert call(twice).tolist() == [2, 4, 6]
    assert [warning.filename for warning in warned] == [__file__]
    for _ in range(3):
        assert twice(X).tolist() == [2, 4, 6] and twice(X[:2]).tolist() == [2, 4]

    why = twice.explain(X)
    assert why.chosen == twice.configure(X).name == "reference" and twice.validate(X)
    assert verdict(why, "broken").status == "set aside" and "no_such_library" in str(why)
    (record,) = own_records()
    assert (record.operator, record.implementation) == ("tests.twice", "broken")
    assert record.operands.startswith("1-d float32") and "no_such_library" in record.reason


def test_it_is_set_aside_only_for_those_dtypes_and_ranks(twice, installed):
    def prepare(problem):
        assert (problem.inputs[0].dtype_name, problem.inputs[0].ndim) != ("float32", 1)
        return sevens(twice)(problem)

    installed("acme", lambda registry: registry.add(twice, "fussy", prepare=prepare, any_size=True))
    assert twice(X[None])[0, 0] == 7
    with pytest.warns(uk.BackendWarning):
        assert twice(X)[0] == 2
    for _ in range(3):
        assert [twice(x).flat[0] for x in (X[None], X.astype("f8"), X)] == [7, 7, 2]


def test_several_fail_in_turn_before_one_works(twice, installed):
    def register(registry):
        registry.add(twice, "first", prepare=missing_library)
        registry.add(twice, "second", prepare=lambda problem: None)
        registry.add(twice, "third", prepare=raising(uk.ValidationError("not for me")))
        registry.add(twice, "sound", prepare=sevens(twice))

    installed("acme", register)
    with pytest.warns(uk.BackendWarning) as warned:
        assert twice(X).tolist() == [7] * 3
    assert len(warned) == 3


def test_it_is_recorded_before_a_warning_that_is_an_error(twice, installed):
    installed("acme", lambda registry: registry.add(twice, "broken", prepare=missing_library))
    with pytest.raises(uk.BackendWarning) as raised:
        twice(X)
    assert "in missing_library" in "".join(traceback.format_exception(raised.value))
    assert twice(X).tolist() == [2, 4, 6]


def test_threads_that_fail_together_warn_once_and_outside_the_lock(twice, installed):
    together, results, held = threading.Barrier(3), [], []

    def prepare(problem):
        together.wait(30)
        raise OSError("no device")

    installed("acme", lambda registry: registry.add(twice, "broken", prepare=prepare))
    threads = [threading.Thread(target=lambda: results.append(twice(X)[0])) for _ in range(3)]
    with warnings.catch_warnings(action="always", category=uk.BackendWarning):
        warnings.showwarning = lambda *_: held.append(BUILD_LOCK._is_owned())
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [2] * 3 and held == [False]


def test_it_is_an_error_if_pinned_or_alone_or_local(twice, installed):
    installed("acme", lambda registry: registry.add(twice, "broken", prepare=missing_library))
    twice.register("mine", when=dtype("float64"), priority=1)(missing_library)

    def assert_errors():
        with pytest.raises(uk.BackendError, match=r"'broken'.*no_such_library") as raised:
            twice(X, kernel="broken")
        assert "no_such_library" in str(pickle.loads(pickle.dumps(raised.value)))
        with uk.use(backends=["acme"]), pytest.raises(uk.BackendError, match="'broken'"):
            twice(X)
        with pytest.raises(uk.BackendError, match="'mine'"):
            twice(np.ones(2))

    assert_errors()
    assert own_records() == [] and twice.validate(X, kernel="broken")
    with pytest.warns(uk.BackendWarning):
        twice(X)
    assert_errors()
    assert "no_such_library" in twice.validate(X, kernel="broken").reason
    with uk.use(backends=["acme"]):
        assert "no_such_library" in twice.validate(X).reason


def test_a_pin_tries_it_again(twice, installed):
    def prepare(problem):
        return (sevens(twice) if mended else missing_library)(problem)

    installed("acme", lambda registry: registry.add(twice, "flaky", prepare=prepare))
    mended = False
    with pytest.warns(uk.BackendWarning):
        twice(X)
    mended = True
    assert (twice(X)[0], twice(X, kernel="flaky")[0]) == (2, 7)


@pytest.mark.parametrize("error", [TimeoutError, MemoryError, KeyboardInterrupt])
def test_an_interruption_reaches_the_caller_and_sets_nothing_aside(twice, installed, error):
    prepares = iter([raising(error), sevens(twice)])
    installed("acme", lambda r: r.add(twice, "slow", prepare=lambda p: next(prepares)(p)))
    with pytest.raises(error):
        twice(X)
    assert twice(X)[0] == 7


def test_so_does_whatever_a_signals_handler_raises(twice, installed):
    class SoftTimeLimit(Exception):
        pass

    def handler(number, frame):
        raise SoftTimeLimit

    prepares = iter([lambda problem: signal.raise_signal(signal.SIGINT), sevens(twice)])
    installed("acme", lambda r: r.add(twice, "slow", prepare=lambda p: next(prepares)(p)))
    earlier = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(SoftTimeLimit):
            twice(X)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert twice(X)[0] == 7


def test_an_exception_from_a_run_reaches_the_caller(twice, installed):
    installed("acme", lambda r: r.add(twice, "late", prepare=lambda _: lambda *a, **k: 1 / 0))
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            twice(X)
    assert own_records() == []


def test_a_failure_inside_another_implementation_is_blamed_on_the_right_one(twice, installed):
    def register(registry):
        registry.add(uk.exp, "inner", prepare=missing_library)
        registry.add(twice, "pins", prepare=lambda _: uk.exp.configure(X, kernel="inner"))
        registry.add(twice, "calls", prepare=lambda p: uk.exp.configure(X) and sevens(twice)(p))

    installed("acme", register)
    with pytest.warns(uk.BackendWarning):
        assert twice(X)[0] == 7
    assert {record.implementation for record in own_records()} == {"pins", "inner"}


def test_a_function_from_before_a_new_parameter_is_set_aside(installed):
    @uk.dispatch("tests.blur")
    def blur(image, sigma, mode="reflect"):
        return mode

    installed("acme", lambda r: r.add("tests.blur", "old", prepare=lambda _: lambda x, sigma: 0))
    with pytest.warns(uk.BackendWarning, match=r"must take \(image, sigma, mode='reflect'\)"):
        assert blur(X, 1, "wrap") == "wrap"


def test_a_configured_function_falls_back_for_another_dtype(installed):
    @uk.dispatch("tests.which")
    def which(x):
        return "reference"

    def prepare(problem):
        return {"float32": lambda x: "acme"}[problem.inputs[0].dtype_name]

    installed("acme", lambda registry: registry.add(which, "partial", prepare=prepare))
    run = which.configure(X).run
    with pytest.warns(uk.BackendWarning, match="float64"):
        assert [run(X), run(np.ones(2)), run(np.ones(2)), run(X)][1:] == ["reference"] * 2 + [
            "acme"
        ]


def test_a_watch_gives_the_failure_as_the_reason(twice, installed):
    installed("acme", lambda r: r.add(twice, "broken", when=param(), prepare=missing_library))
    with uk.watch() as seen, pytest.warns(uk.BackendWarning):
        twice(X)
    (call,) = (call for call in seen.calls if call.count)
    assert call.row == "reference" and "no_such_library" in call.reason


def exp_in_a_layer(x):
    return uk.dense(x[None], weights=np.eye(len(x), dtype="f4"), activation=uk.exp)[0]


def exp_in_a_fused_function(x):
    return uk.fuse(lambda x: uk.exp(x) * 1).configure(x).run(x)


def exp_in_a_fused_call(x):
    large = np.resize(x, 1 << 22)  # or else fusing would not repay its cost
    return uk.fuse(lambda x: uk.exp(x) * 2 / 2)(large)[: len(x)]


INLINING = [exp_in_a_layer, exp_in_a_fused_function, exp_in_a_fused_call]


@needs_simd
@pytest.mark.parametrize("call", [uk.exp, *INLINING], ids=lambda call: call.__name__)
@pytest.mark.parametrize("body", [lambda x: x.no_such_method(), lambda x: None], ids=["raises", ""])
def test_a_vector_body_that_fails_breaks_nothing(installed, call, body):
    installed("acme", lambda r: vector.body(uk.exp, "float32", registry=r, name="acme")(body))
    with pytest.warns(uk.BackendWarning, match="f32_acme is set aside for exp"):
        np.testing.assert_allclose(call(X), np.exp(X), rtol=1e-6)
    np.testing.assert_allclose(call(X), np.exp(X), rtol=1e-6)
    assert uk.exp.explain(X).chosen.endswith("_f32_exp")


@needs_simd
@pytest.mark.parametrize("call", INLINING)
def test_nor_does_one_that_fails_only_when_it_is_inlined(installed, call):
    traced = []

    def body(x):
        assert not traced, "it works only by itself"
        return x

    installed("acme", lambda r: vector.body(uk.exp, "float32", registry=r, name="acme")(body))
    assert uk.exp.configure(X).run(X).tolist() == [1, 2, 3]
    traced.append(True)
    with pytest.warns(uk.BackendWarning, match="only by itself"):
        np.testing.assert_allclose(call(X), np.exp(X), rtol=1e-6)


@needs_simd
@pytest.mark.parametrize("call", INLINING)
def test_a_sound_body_is_still_inlined(installed, call):
    installed("acme", lambda r: vector.body(uk.exp, "float32", registry=r, name="a")(lambda x: -x))
    assert call(X).tolist() == [-1, -2, -3]


@needs_simd
@pytest.mark.parametrize("call", [lambda f: f(X), lambda f: f.configure(X).run(X)])
def test_a_plan_that_fails_is_set_aside(installed, call):
    planned = uk.Planned(lambda launch, x, out: 1 / 0)
    installed("acme", lambda registry: registry.add(uk.sqrt, "plan", prepare=lambda _: planned))
    with pytest.warns(uk.BackendWarning, match="its plan: ZeroDivisionError"):
        assert call(uk.sqrt).tolist() == np.sqrt(X).tolist()
