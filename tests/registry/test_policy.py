"""Opt-in implementations, and a policy for every thread."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import needs_simd, python

import ukernel as uk
from ukernel import vector
from ukernel.registry.policy import current_policy

X = np.float32([1, 2, 3])
ROUGH = uk.Accuracy(ulps=8, slack=1e-6, finite_only=True)


@pytest.fixture(autouse=True)
def usual_policy_afterwards():
    yield
    uk.set_policy()


@pytest.fixture(params=["the function asks", "by name", "it states an accuracy"])
def which(request, installed):
    """A function that says what ran, with an opt-in implementation from the backend `acme`."""
    accuracy = ROUGH if request.param == "it states an accuracy" else None
    which = uk.dispatch("tests.which", opt_in=accuracy is None)(lambda x: "reference")
    target = "tests.which" if request.param == "by name" else which
    options = {"prepare": lambda problem: lambda x: "quick", "accuracy": accuracy}
    installed("acme", lambda registry: registry.add(target, "quick", **options))
    return which


def test_it_runs_only_when_it_is_enabled_or_pinned(which):
    assert which(X) == which.configure(X).run(X) == "reference"
    assert "uk.use(enable=['acme']) or UKERNEL_ENABLE=acme" in str(which.explain(X))
    for enable in (["acme"], ["quick"], ["q*"], "other, acme"):
        with uk.use(enable=enable):
            assert which(X) == which.explain(X).chosen == "quick"
            kernel = which.configure(X)
    assert which(X) == "reference" and kernel.run(X) == "quick"
    assert which(X, kernel="quick") == which.configure(X, kernel="quick").run(X) == "quick"


def test_exclude_beats_enable_and_backends_enables_nothing(which):
    with uk.use(enable=["acme"]), uk.use(enable=["other"]):
        assert which(X) == "quick"
    with uk.use(exclude=["quick"]), uk.use(enable=["acme"]):
        assert which(X) == "reference" and not which.validate(X, kernel="quick")
    with uk.use(backends=["acme", "reference"]):
        assert which(X) == "reference"
    with uk.use(backends=["acme"]), pytest.raises(uk.ValidationError, match="opt-in"):
        which(X)


def test_a_measurement_cannot_choose_it_until_it_is_enabled(which):
    def contenders():
        selection = which.select(which.problem(X), current_policy())
        return [each.name for each in selection.contenders(which.implementations())]

    assert contenders() == ["reference"]
    with uk.use(enable=["acme"]):
        assert contenders() == ["quick", "reference"]


def test_a_librarys_own_implementations_need_no_enabling(scratch_table):
    cloudpickle = pytest.importorskip("cloudpickle")
    which = uk.dispatch("tests.which", opt_in=True)(lambda x: "reference")
    which.implementation("own")(lambda x: "own")
    assert which(X) == "own" and pickle.loads(cloudpickle.dumps(which)).opt_in


@pytest.mark.parametrize("accuracy", [ROUGH, lambda problem: ROUGH])
def test_register_and_implementation_take_an_accuracy(scratch_table, accuracy):
    uk.exp.implementation("returns", accuracy=accuracy)(np.zeros_like)
    uk.exp.register("writes", accuracy=accuracy)(lambda problem: lambda x, out: out.fill(7))
    assert uk.exp.configure(X).backend != "local" and "enable=['writes']" in str(uk.exp.explain(X))
    for name, value in [("returns", 0), ("writes", 7)]:
        with uk.use(enable=[name]):
            assert uk.exp(X)[0] == value
        assert uk.exp.own_implementations[name].accuracy_for(uk.exp.problem(X)) == ROUGH
    assert uk.exp(X)[0] == pytest.approx(np.e)


@needs_simd
def test_its_body_is_inlined_only_when_it_is_enabled(scratch_table):
    vector.body(uk.exp, "float32", name="rough", accuracy=ROUGH)(lambda x: -x)
    fused, large = uk.fuse(lambda x: uk.exp(x) * 1), np.ones(1 << 18, "f4")

    def results():
        layer = uk.dense(X[None], weights=np.eye(3, dtype="f4"), activation=uk.exp)
        return [layer[0, 0], fused.configure(X).run(X)[0], fused(large)[0]]

    assert results() == pytest.approx([np.e] * 3)
    with uk.use(enable=["*_rough"]):
        assert results() == [-1] * 3
    assert results() == pytest.approx([np.e] * 3)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: uk.exp.register("x", accuracy=8)(print), "wanted a uk.Accuracy"),
        (lambda: uk.Accuracy(ulps=-1), "from 0 up as ulps"),
        (lambda: uk.Accuracy(slack="1e-6"), "or a function, as slack"),
        (lambda: uk.Accuracy(slack=np.nan), "or a function, as slack"),
    ],
)
def test_a_bad_accuracy_is_refused(scratch_table, mistake, cause):
    with pytest.raises(uk.RegistrationError, match=cause):
        mistake()


def test_set_policy_reaches_every_thread_and_replaces_the_last(which):
    with ThreadPoolExecutor(1) as pool:

        def everywhere():
            return {which(X), pool.submit(which, X).result()}

        assert everywhere() == {"reference"}
        uk.set_policy(enable=["acme"])
        assert everywhere() == {"quick"}
        uk.set_policy(threads=1)
        assert everywhere() == {"reference"}


def test_it_is_outside_even_the_uses_that_have_already_begun(which):
    inside, changed, seen = threading.Event(), threading.Event(), []

    def worker():
        with uk.use(threads=3), uk.use(enable=["acme"]):
            seen.append(which(X))
            inside.set()
            changed.wait(30)
            seen.extend([which(X), current_policy().threads])

    (thread := threading.Thread(target=worker)).start()
    inside.wait(30)
    uk.set_policy(exclude=["acme"], threads=5)
    changed.set()
    thread.join()
    assert seen == ["quick", "reference", 3]


def test_it_governs_calls_that_were_recorded_earlier():
    for _ in range(3):
        uk.exp(X)
    uk.set_policy(backends=["local"])
    with pytest.raises(uk.ValidationError, match="allows only local"):
        uk.exp(X)


@pytest.mark.parametrize(
    "arguments", [{"backends": ["smid"]}, {"threads": 0}, {"enable": [uk.exp]}, {"exclude": 3}]
)
def test_a_bad_policy_leaves_the_last_in_force(arguments):
    uk.set_policy(threads=7)
    with pytest.raises(uk.ValidationError):
        uk.set_policy(**arguments)
    assert current_policy().threads == 7


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_adds_to_the_environment_and_a_fork_inherits_it():
    program = """
        import os, ukernel as uk
        from ukernel.registry.policy import current_policy

        uk.set_policy(enable=["b"])
        assert current_policy().enabled == ("a", "b")
        if not os.fork():
            os.environ["UKERNEL_THREADS"] = "9"
            print(current_policy().enabled, current_policy().threads)
        else:
            os.wait()
    """
    assert python(program, os.environ | {"UKERNEL_ENABLE": "a"}) == "('a', 'b') 9"
