"""validate, configure, explain, run and the one-shot call."""

import gc
import logging
import os
import pickle
import weakref

import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd, python

import ukernel as uk
from ukernel.selectors import cpu, dtype, importable, size

X = np.linspace(-4, 4, 600, dtype=np.float32).reshape(200, 3)
pytestmark = pytest.mark.usefixtures("scratch_table")


def add_filler(op, name, **conditions):
    op.register(name, **conditions)(lambda problem: lambda x, out: np.copyto(out, len(name)))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("x", "out", "cause"),
    [
        (X.astype("f8"), np.ones_like(X), "wanted float(32|64) as .*; given float(32|64)"),
        (X[1:], np.ones_like(X), r"wanted shape \(\d+, 3\) .*; given \(\d+, 3\)"),
        (X, np.ones((1, 200, 3), "f4"), r"wanted shape \(200, 3\) for out; given \(1, 200, 3\)"),
        (X, np.ones(X.shape, "i4"), "wanted float32 as out; given int32"),
        (X, read_only(np.ones_like(X)), "writable out; given a read-only"),
        (X, np.ones_like(X).tolist(), "out must be an array; given a list"),
        (
            X,
            np.lib.stride_tricks.as_strided(np.ones(600, "f4"), X.shape, (8, 4)),
            "overlaps itself",
        ),
    ],
)
def test_arrays_that_do_not_fit_are_refused_before_any_write(x, out, cause):
    assert not uk.exp.validate(x, out=out)
    for call in (uk.exp, *(kernel.run for kernel in kernels(uk.exp, X))):
        call(X, out=np.empty_like(X))
        with pytest.raises(uk.ValidationError, match=cause):
            call(x, out=out)
        assert (np.asarray(out) == 1).all()


def test_validate_configure_and_explain_agree():
    status, why = uk.add.validate(X, X[:, :2]), uk.add.explain(X, X[:, :2])
    with pytest.raises(ValueError, match=r"\(200, 3\) and \(200, 2\)") as caught:
        uk.add.configure(X, X[:, :2])
    assert not status and status.reason == str(caught.value) == str(why) and why.chosen is None
    assert uk.add.validate(X, X) and uk.add.explain(X, X).chosen == uk.add.configure(X, X).name


def test_a_miss_gives_every_implementation_its_reason():
    add_filler(uk.exp, "absent", when=importable("no_such_package"))
    with uk.use(backends=["local", "portable"]):
        reason = uk.exp.validate(X).reason
    assert all(each.name in reason for each in uk.exp.implementations())
    assert "no_such_package is not installed" in reason and "given float32" in reason
    assert "reference (reference): the policy allows only local, portable" in reason


def test_first_match_by_priority_then_registration():
    add_filler(uk.exp, "wrong dtype", when=dtype("float16"), priority=9)
    add_filler(uk.exp, "first")
    add_filler(uk.exp, "second")
    assert uk.exp.configure(X).name == "first" and uk.exp(X)[0, 0] == 5
    add_filler(uk.exp, "urgent!", priority=1)
    assert uk.exp(X)[0, 0] == 7  # the one-shot cache has noticed
    with uk.use(backends=["reference", "local"]):
        assert uk.exp.configure(X).name == "reference" and uk.exp(X)[0, 0] < 1


def test_prefer_gives_way_and_when_does_not():
    add_filler(uk.exp, "can", when=size(min=1000))
    add_filler(uk.exp, "worth it", prefer=size(min=700))
    unknown = uk.TensorInfo((None,), "float32")
    assert uk.exp.configure(np.ones(1000, "f4")).name == "can"
    assert uk.exp.configure(unknown).name == "worth it"
    assert uk.exp.configure(X).backend != "local"
    assert uk.exp.configure(X, kernel="worth it").name == "worth it"
    with uk.use(backends=["local"]):
        assert uk.exp.configure(X).name == "worth it"
    assert "given 600" in uk.exp.validate(X, kernel="can").reason
    assert "did you mean 'worth it'" in uk.exp.validate(X, kernel="worthit").reason


@needs_simd
def test_explain_plans_for_another_cpu():
    board = uk.Cpu.from_cpuinfo({"arch_string_raw": "aarch64", "flags": ["asimd"]})
    why = uk.add.explain(X.astype("f2"), 1, cpu=board)
    assert why.chosen == "neon_f16_add" and "lacks fp16" in str(why)


@pytest.mark.medium
def test_policy_from_the_environment():
    program = (
        "import ukernel as uk; print(uk.relu.validate(1.0).reason or uk.relu.explain(1.0).chosen)"
    )
    for variables, expected in [
        ({"UKERNEL_BACKENDS": "reference, simd"}, "reference"),
        ({"UKERNEL_DISABLE_FEATURES": "avx,neon"}, "numpy_relu"),
        ({"UKERNEL_BACKENDS": "smid"}, "did you mean 'simd'"),
        ({"UKERNEL_THREADS": "many"}, "threads must be"),
    ]:
        assert expected in python(program, env=os.environ | variables)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"backends": ["portabel"]}, "did you mean 'portable'"),
        ({"disable_features": ["avxx2"]}, "did you mean 'avx2'"),
        ({"threads": 0}, "from 1 up"),
    ],
)
def test_a_bad_policy_is_refused(policy, cause):
    with pytest.raises(uk.ValidationError, match=cause), uk.use(**policy):
        pass


def test_a_failure_in_prepare_names_the_implementation():
    uk.exp.register("broken")(lambda problem: 1 / 0)
    assert uk.exp.validate(X)
    with pytest.raises(uk.BackendError, match=r"'broken'.*ZeroDivisionError"):
        uk.exp(X)


def test_run_selects_nothing_and_validate_builds_nothing():
    calls = []

    @uk.exp.register("counted", when=lambda problem: not calls.append("when"))
    def prepare(problem):
        calls.append("prepare")
        return np.exp

    assert uk.exp.validate(X) and "prepare" not in calls
    kernel = uk.exp.configure(X)
    uk.exp(X)
    calls.clear()
    kernel.run(X)
    assert not calls
    uk.exp(X)
    assert calls == ["when"]  # a predicate is asked at every one-shot call
    uk.clear_cache()
    uk.exp(X)
    assert calls.count("prepare") == 1


def test_the_one_shot_cache_tells_parameters_apart():
    zero = np.array([-0.0], "f4")
    assert np.signbit([uk.linear(zero, beta=beta)[0] for beta in (0.0, -0.0)]).tolist() == [0, 1]
    assert uk.linear(X, alpha=1)[0, 0] == -4
    with pytest.raises(uk.ValidationError):
        uk.linear(X, alpha=True)
    assert [uk.add(zero, n)[0] for n in (1, 2)] == [1, 2]


def test_unknown_sizes():
    kernel = uk.add.configure(
        uk.TensorInfo((None, 3), "float32"), uk.TensorInfo((None, 1), "float32")
    )
    assert kernel.output == uk.TensorInfo((None, 3), "float32") == kernel.outputs[0]
    for rows in (7, 0, 200):
        assert_same(kernel.run(X[:rows], X[:rows, :1]), X[:rows] + X[:rows, :1])
    with pytest.raises(uk.ValidationError, match="broadcast"):
        kernel.run(X[:7], X[:8, :1])


def test_windows_cover_the_output_once():
    for kernel in kernels(uk.add, X, X[0]):
        total = X.copy()
        parts = kernel.window(X, X[0]).split(7)
        for part in parts:
            kernel.run(total, X[0], out=total, window=part)
        assert len(parts) == 7
        assert_same(total, X + X[0], kernel.name)


def test_bad_windows_are_refused():
    kernel, memory = uk.exp.configure(X), np.ones((201, 3), "f4")
    part = kernel.window(X).split(2)[0]
    for arguments, cause in [
        ({"window": part}, "needs out="),
        ({"window": uk.Window(((0, 201), (0, 3))), "out": memory[1:]}, "inside"),
        ({"window": uk.Window(((0, 5),)), "out": memory[1:]}, "inside"),
        ({"window": slice(3), "out": memory[1:]}, "kernel.window"),
        ({"window": part, "out": memory[:-1]}, "partly overlaps"),
    ]:
        with pytest.raises(uk.ValidationError, match=cause):
            kernel.run(memory[1:], **arguments)
    assert (memory == 1).all()


def test_a_kernel_is_immutable_and_keeps_no_input():
    x = X.copy()
    kernel, watcher = uk.exp.configure(x), weakref.ref(x)
    kernel.run(x), uk.exp(x)
    del x
    assert watcher() is None
    with pytest.raises(AttributeError):
        kernel.name = "other"


def test_a_kernel_selects_again_when_it_is_unpickled():
    kernel = uk.elu.configure(X, alpha=2)
    with uk.use(backends=["reference"]):
        again, run = pickle.loads(pickle.dumps((kernel, kernel.run)))
    assert again.name == "reference" and pickle.loads(pickle.dumps(uk.elu)) is uk.elu
    np.testing.assert_allclose(run(X), np.where(X > 0, X, 2 * np.expm1(X)), rtol=1e-6)


def test_a_kernel_outlives_the_caches():
    x = X.astype("f2")
    run, expected = uk.sigmoid.configure(x).run, uk.sigmoid(x)
    uk.clear_cache()
    gc.collect()
    assert_same(run(x), expected)


def test_selection_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "ukernel"):
        name = uk.exp.configure(X).name
    assert name in caplog.text and "float32[200, 3]" in caplog.text


def test_an_operator_with_several_outputs():
    @uk.operator("tests.both", infer=lambda a, b: (a, b), elementwise=True)
    def swap(a, b):
        return b, a

    a, b = np.zeros(5), np.ones(5)
    assert [y[0] for y in swap(a, b)] == [1, 0]
    swap(a, b, out=(a, b))
    assert (a[0], b[0]) == (1, 0)
    for out, cause in ((a, "tuple of 2"), ((a, a), "two that overlap")):
        with pytest.raises(uk.ValidationError, match=cause):
            swap(a, b, out=out)


def test_selectors_combine_print_and_give_reasons():
    board = uk.Cpu("aarch64", frozenset({"neon"}))
    problem = uk.exp.problem(X, cpu=board)
    selector = dtype("float32") & (cpu("fp16") | ~size(max=700))
    assert str(selector) == "float32 and (fp16 or not 0 to 700 elements)"
    assert not selector(problem) and "given 600" in selector.why_not(problem)
    assert cpu("fp16").why_not(problem) == "needs fp16; this CPU has none"
    assert (~selector & (lambda p: p.output.ndim == 2))(problem)
    unknown = uk.exp.problem(uk.TensorInfo((None,), "float32"))
    assert not size(max=5)(unknown) and not (~size(max=5))(unknown)
    with pytest.raises(TypeError, match="combine selectors with &"):
        dtype("float32") and cpu("neon")


def test_a_selector_that_raises_turns_only_its_implementation_down():
    add_filler(uk.exp, "careless", when=lambda problem: problem.params["missing"])
    why = uk.exp.explain(X)
    assert why.chosen != "careless" and "KeyError: 'missing'" in str(why)


def test_size_refuses_an_empty_range():
    with pytest.raises(uk.RegistrationError, match="min <= max"):
        uk.selectors.size(5, 0)


@pytest.mark.usefixtures("scratch_table")
def test_a_windowed_implementation_counts_axes_as_numpy_does():
    for axis in (-1, 2):
        uk.exp.register(f"cuts_{axis}")(lambda _, axis=axis: uk.Windowed(print, axes=(axis,)))
    x = np.ones((2, 4), np.float32)
    halves = uk.exp.configure(x, kernel="cuts_-1").window().split(2)
    assert [half.bounds for half in halves] == [((0, 2), (0, 2)), ((0, 2), (2, 4))]
    with pytest.raises(uk.BackendError, match=r"cuts axes \(2,\); the output has 2"):
        uk.exp.configure(x, kernel="cuts_2")
