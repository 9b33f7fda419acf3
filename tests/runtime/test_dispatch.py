"""`uk.dispatch`: the function stays as it is, and a remembered choice is never a wrong one."""

import asyncio
import inspect
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import ukernel as uk
from ukernel.registry import selectable
from ukernel.selectors import array_type, contiguous, dtype, ndim, param, predicate, size

pytestmark = pytest.mark.usefixtures("scratch_table")

X = np.arange(6.0).reshape(2, 3)


@uk.dispatch
def importable_total(x: np.ndarray, axis: int | None = None) -> str:
    """Says what ran."""
    return "reference"


@importable_total.implementation(when=dtype("float64"))
def doubles(x, axis=None):
    return "doubles"


del selectable._catalogue[importable_total.name]  # other tests go through every operator


def telling(**selectors):
    """A function whose implementations return their own names."""

    @uk.dispatch
    def which(x, other=None, *, scale=1.0):
        return "reference"

    for name, when in selectors.items():
        which.implementation(name, when=when)(lambda *_, name=name, **__: name)
    return which


def test_arguments_results_and_errors_pass_through_untouched():
    @uk.dispatch
    def spy(x, /, axis=None, *rest, out=None, kernel="own", window=3, **more):
        raise AssertionError

    @spy.implementation
    def quick(x, /, axis=None, *rest, out=None, kernel="own", window=3, **more):
        return x, axis, rest, out, kernel, window, more, np.geterr()["divide"], 1 / window

    with np.errstate(divide="raise"):
        x, *others = spy(X, 0, 7, out="o", kernel="k", x=1, cpu=2)
    assert x is X and others == [0, (7,), "o", "k", 3, {"x": 1, "cpu": 2}, "raise", 1 / 3]
    assert spy.explain(X, kernel="k", cpu=2).chosen == "quick"
    with pytest.raises(ZeroDivisionError) as caught:
        spy(X, window=0)
    assert caught.value.__context__ is None
    with pytest.raises(TypeError, match=r"spy\(\) missing 1 required positional argument: 'x'"):
        spy()
    with pytest.raises(AssertionError):
        spy.pinned("reference")(X)


class Duck:
    dtype, shape = np.dtype("float64"), (2, 3)


def test_a_remembered_choice_is_the_one_that_explain_gives(tmp_path):
    which = telling(
        ducks=array_type(f"{__name__}.Duck"),
        halves=param(scale="float16"),
        pairs=param(other=(0, 1)) & ndim(2),
        large=dtype("float64") & size(min=6, max=7) & contiguous() & ~param(scale=0),
        alone=dtype("float32", "float64") & param(other=None),
        indexed=dtype("int64", operand="other"),
        others=~dtype("float64"),
    )
    mapped = np.memmap(tmp_path / "data", "f8", "w+", shape=6)
    misaligned = np.zeros(49, "u1")[1:].view("f8")
    arrays = [X, X.T, X[0], np.ones(7), np.ones(8), X.astype("f4"), X.astype(">f8"), X.astype(int)]
    firsts = [*arrays, mapped, misaligned, np.ma.array(X), Duck(), X.tolist(), 2.0, np.array(["a"])]
    others = [None, 0, (0, 1), [0, 1], (1, 0), {}, np.int64(1), np.arange(2), X, np.ma.ones(2)]
    scales = [1.0, 0, 0.0, False, np.float32(0), np.nan, np.float16, np.dtype("f2"), np.float32, X]
    seen = set()
    for x, other, scale in itertools.product(firsts, others, scales):
        seen.add(ran := which(x, other, scale=scale))
        assert ran == which.explain(x, other, scale=scale).chosen, (x, other, scale)
    assert seen == {each.name for each in which.implementations()}


@pytest.mark.parametrize("when", [dtype("float64"), ~dtype("int8"), contiguous(), size(), ndim(2)])
@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ((X.tolist(), X), "x is a list"),
        ((np.ma.array(X),), "x is a MaskedArray, not a plain array"),
        ((X, Duck()), "other is a Duck"),
        ((X.astype(">f8"),), "byte order"),
        ((np.float64(1),), "given no array"),
    ],
)
def test_an_implementation_gets_only_plain_arrays_unless_it_asks(when, args, reason):
    which = telling(quick=when)
    assert (which(X), which(*args)) == ("quick", "reference")
    assert reason in which.explain(*args).verdicts[0].reason


def test_array_type_imports_nothing():
    which = telling(absent=array_type("this.Tensor"), plain=array_type("numpy.ndarray"))
    assert (which(X), which(np.ma.array(X)), which([1])) == ("plain", "reference", "reference")
    assert "this" not in sys.modules


def test_new_sizes_and_floats_do_not_select_again(monkeypatch):
    which, selections = telling(quick=size(min=10) & ~param(scale=0.0)), []
    select = which.select
    monkeypatch.setattr(which, "select", lambda *args: selections.append(1) or select(*args))
    ran = [which(np.ones(n), scale=n / 7) for n in range(1, 50)]
    assert ran == ["reference"] * 9 + ["quick"] * 40 and len(selections) == 2


def test_a_predicate_is_asked_at_every_call_about_that_call():
    limit = [4]
    which = telling(short=dtype("float64") & predicate(lambda p: p.inputs[0].shape[0] < limit[0]))
    run = which.configure(np.ones(3)).run
    assert [which(np.ones(n)) for n in (3, 4, 3)] == ["short", "reference", "short"]
    assert run(np.ones(3)) == "short"
    limit[0] = 0
    assert which(np.ones(3)) == which.explain(np.ones(3)).chosen == "reference"
    with pytest.raises(uk.ValidationError):
        run(np.ones(3))


def test_an_implementation_that_is_added_later_and_the_policy_take_effect_at_once():
    which = telling(first=dtype("float64"))
    pinned = which.pinned("second")
    assert which(X) == which(X, 1) == "first"
    with pytest.raises(uk.ValidationError, match="unknown kernel 'second'"):
        pinned(X, 1)
    which.implementation("second", when=param(other=1), priority=1)(lambda *_, **__: "second")
    assert [which(X), which(X, 1), which(X), pinned(X, 1)] == ["first", "second"] * 2
    with uk.use(exclude=["first"]):
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(which(X)))
        thread.start()
        thread.join()
        assert which(X) == "reference"
    assert [which(X), which(X, kernel="reference")] == ["first", "reference"] and elsewhere
    with uk.use(backends=["simd"]), pytest.raises(uk.ValidationError, match="allows only simd"):
        which(X)


def test_a_kernel_keeps_its_implementation_and_refuses_what_that_excludes():
    which = telling(quick=dtype("float64") & param(other=0))
    kernel = which.configure(uk.TensorInfo((None,), "float64"), 0)
    with uk.use(backends=["reference"]):
        assert (kernel.name, kernel.backend, kernel.run(X, 0, scale=2)) == (
            "quick",
            "local",
            "quick",
        )
    for args, cause in [((X, 1), "needs other=0"), ((X.astype("f4"), 0), "needs float64")]:
        with pytest.raises(uk.ValidationError, match=cause):
            kernel.run(*args)
    assert which.validate(X) and "missing a required argument" in which.validate().reason
    assert "did you mean 'quick'" in which.validate(X, kernel="qiuck").reason


def test_prepare_sees_only_what_holds_for_all_the_calls_that_it_serves():
    which, seen = telling(), []

    @which.register("prepared", when=dtype("float32", "float64") & param(other=0))
    def prepare(problem):
        (x,) = problem.inputs
        seen.append((x.dtype_name, x.shape, problem.params["other"]))
        return lambda *_, **__: (x.dtype_name, x.ndim)

    which.register("nosy", when=param(other=1))(lambda problem: problem.params["scale"])
    for x in (X, X[:1], X[0], X.astype("f4"), X):
        assert which(x, 0) == (x.dtype.name, x.ndim)
    assert seen == [("float64", X2 := (None, None), 0), ("float64", (None,), 0), ("float32", X2, 0)]
    with pytest.raises(uk.BackendError, match=r"'nosy'.*scale may differ from call to call"):
        which(X, 1)


def test_an_old_implementation_is_not_passed_a_new_parameter():
    @uk.dispatch(new={"ddof": ~param(ddof=0)})
    def spread(x, ddof=0, axis=None):
        return "reference"

    @spread.implementation(when=dtype("float64"))
    def old(x, axis=None):
        return "old", axis

    @spread.implementation(when=dtype("float32"), takes=["ddof"])
    def aware(x, ddof=0, axis=None):
        return "aware", ddof

    assert [spread(X, 0, 1), spread(X, 1)] == [("old", 1), "reference"]
    assert spread(X.astype("f4"), 1) == ("aware", 1)


def test_an_implementation_with_its_options_in_another_order_gets_them_by_name():
    @uk.dispatch
    def mean(x, axis=None, keepdims=False): ...

    @mean.implementation
    def swapped(a, keepdims=True, axis=-1):
        return axis, keepdims

    assert mean(X, 0) == (0, False)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda f: f.implementation("quick")(lambda x: x), "must take .* does not: too many"),
        (lambda f: f.implementation(lambda *_, **__: 0), "needs a name"),
        (lambda f: f.implementation(dtype("f4")), r"write implementation\(when="),
        (lambda f: f.implementation(when=param(scael=1))(max), "did you mean 'scale'"),
        (lambda f: f.implementation(when=dtype("f4", operand="y"))(max), "unknown operand 'y'"),
        (lambda f: uk.dispatch(3), "takes a function"),
        (lambda f: uk.dispatch(staticmethod(print)), "above @uk.dispatch"),
        (lambda f: array_type("csr_array"), "wanted paths"),
    ],
)
def test_mistakes_are_caught_at_registration(mistake, cause):
    with pytest.raises(uk.RegistrationError, match=cause):
        mistake(telling())


def test_methods():
    class Scaler:
        factor = 3

        @uk.dispatch
        def scale(self, x):
            """Scales."""
            return "reference", self.factor

        @scale.implementation(when=dtype("float64"))
        def _doubles(self, x):
            return "doubles", self.factor

        @classmethod
        @uk.dispatch
        def of_class(cls, x):
            return cls

    scale = Scaler().scale
    assert [scale(X), scale([1]), scale.configure(X).run(X)[0]] == [
        ("doubles", 3),
        ("reference", 3),
        "doubles",
    ]
    assert scale.explain(X).chosen == "_doubles" and scale.pinned("reference")(X)[0] == "reference"
    assert str(inspect.signature(scale)) == "(x)" and scale.__doc__ == "Scales."
    assert Scaler.of_class(X) is Scaler


def test_it_looks_like_the_function():
    function = importable_total
    assert function.name == f"{__name__}.importable_total"
    assert function.__doc__ == "Says what ran." and inspect.isroutine(function)
    assert inspect.signature(function) == inspect.signature(function.__wrapped__)


def test_it_and_its_kernels_pickle():
    assert pickle.loads(pickle.dumps(importable_total)) is importable_total
    kernel = importable_total.configure(X)
    for call in (kernel.run, importable_total.pinned("doubles")):
        assert pickle.loads(pickle.dumps(call))(X) == "doubles"
    assert pickle.loads(pickle.dumps(kernel)).name == "doubles"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_a_scripts_function_reaches_workers_with_its_implementations(tmp_path, method):
    (tmp_path / "main.py").write_text(f"""
import multiprocessing, ukernel as uk

@uk.dispatch(accuracy=lambda problem: uk.Accuracy())
def which(x):
    return "reference"

@which.implementation
def quick(x):
    return "quick"

if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        print(pool.apply(which, [1]), pool.apply(which.configure(1).run, [1]))
""")
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"quick", b"quick"], done.stderr


def test_a_notebooks_function_reaches_a_worker_that_never_saw_it():
    pytest.importorskip("cloudpickle")
    sender = """
import cloudpickle, sys, ukernel as uk
factor = 3
@uk.dispatch
def scale(x):
    return factor * x
sys.stdout.buffer.write(cloudpickle.dumps(scale))
"""
    sent = subprocess.check_output([sys.executable, "-c", sender])
    assert pickle.loads(sent)(5) == 15


def test_a_list_or_a_frame_for_an_optional_array_goes_to_the_body_unless_an_implementation_asks():
    pandas = pytest.importorskip("pandas")

    @uk.dispatch
    def average(x, weights=None, limits=(0, 1)):
        return "body"

    average.implementation("plain", when=dtype("float64"))(lambda x, weights, limits: "plain")
    x, frame = np.ones(2), pandas.DataFrame(np.ones((2, 2)))
    assert average(x) == average(x, x) == average(x, 2.0) == average(x, limits=[0, 2]) == "plain"
    assert average(x, [1, 2]) == average(x, frame) == average(x, limits=frame) == "body"
    assert "weights is a list" in str(average.explain(x, [1, 2]))

    asks = array_type("builtins.list", "pandas.DataFrame", operand="weights") & dtype("float64")
    average.implementation("asks", when=asks)(lambda x, weights, limits: "asks")
    assert average(x, [1, 2]) == average(x, frame) == "asks"
    assert average(x, frame.astype("int8")) == average(x.astype("f4"), [1, 2]) == "body"


def test_dtype_ndim_and_size_read_the_class_that_an_implementation_names():
    torch = pytest.importorskip("torch")

    @uk.dispatch
    def which(x):
        return "body"

    when = array_type("torch.Tensor") & dtype("float32") & ndim(2)
    which.implementation("tensor", when=when, prefer=size(min=6))(lambda x: "tensor")
    which.implementation("plain", when=dtype("float64"))(lambda x: "plain")
    tensors = torch.ones(2, 3), torch.ones(2, 2), torch.ones(9), torch.ones(2, 3).double()
    assert list(map(which, tensors)) == ["tensor", "body", "body", "body"]
    assert which(np.ones((2, 3), "float32")) == "body"
    assert "needs float32; given float64" in str(which.explain(tensors[-1]))


def test_a_warning_points_at_the_caller():
    @uk.dispatch(new={"extra": param(extra=1)})
    def old(x, extra=0):
        warnings.warn("old", DeprecationWarning, stacklevel=2)

    @old.implementation(when=dtype("int8"))
    def older(x):
        warnings.warn("older", DeprecationWarning, stacklevel=2)

    x = np.ones(2, "int8")
    with pytest.warns(DeprecationWarning) as caught:
        old(x), old(x), old(1.5), old(x, kernel="older"), old.configure(x).run(x)
        old.pinned("reference")(x)
        with uk.watch():
            old(x)
    assert [warning.filename for warning in caught] == [__file__] * 7


def test_inspect_sees_a_coroutine_or_a_generator():
    class Service:
        @uk.dispatch
        async def fetch(self, x):
            return x + 1

    @uk.dispatch
    def each(x):
        yield from x

    assert inspect.iscoroutinefunction(Service.fetch) and inspect.isgeneratorfunction(each)
    assert inspect.iscoroutinefunction(Service().fetch) and not inspect.iscoroutinefunction(each)
    assert list(inspect.signature(Service().fetch).parameters) == ["x"]
    assert asyncio.run(Service().fetch(1)) == 2


def test_a_calls_selection_is_logged(caplog):
    logged = uk.dispatch("tests.logged")(lambda x: x)
    with caplog.at_level("DEBUG", "ukernel"):
        logged(np.ones(2)), logged(np.ones(2))
    assert [record.getMessage() for record in caplog.records] == [
        "tests.logged(float64[2]): chose reference (reference)"
    ]
