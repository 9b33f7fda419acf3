"""Which operator has an implementation, what it is offered, and what a choice depends on."""

import copy
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel.registry.policy import current_policy
from ukernel.selectors import contiguous, dtype, param, predicate, size
from ukernel.selectors.base import LAYOUT, SCALE, SIZE

pytestmark = pytest.mark.usefixtures("scratch_table")

X = np.float32([1, 2, 3])


def make(factor):
    @uk.operator("tests.scale", elementwise=True)
    def scale(x, *, bias=0.0, mode="plain"):
        return x * factor + bias

    @scale.implementation(when=dtype("float32"))
    def quick(x, **params):
        return x * factor + params["bias"]

    return scale


def selection(op, *args, **kw):
    return op.select(op.problem(*args, **kw), current_policy())


def test_two_operators_of_one_name_each_have_their_own_implementations():
    double, triple = make(2), make(3)
    assert (double(X).tolist(), triple(X).tolist()) == ([2, 4, 6], [3, 6, 9])
    assert double.explain(X).chosen == triple.explain(X).chosen == "quick"
    assert uk.operators()["tests.scale"] is triple


def test_an_implementation_of_one_fused_lambda_does_not_serve_another():
    first, second = uk.fuse(lambda x: x + 1), uk.fuse(lambda x: x + 2)
    first.implementation("by_hand")(lambda x: x + 1)
    assert first.explain(X).chosen == "by_hand" != second.explain(X).chosen
    assert second(X).tolist() == [3, 4, 5]


def test_implementations_die_with_their_operator():
    prepare = weakref.ref(make(2).implementations()[0].prepare)
    make(3)
    gc.collect()
    assert prepare() is None


def test_a_copy_has_the_implementations_of_its_own_original():
    cloudpickle = pytest.importorskip("cloudpickle")
    double, _ = make(2), make(3)
    for twin in (copy.deepcopy(double), pickle.loads(cloudpickle.dumps(double))):
        assert twin.explain(X).chosen == "quick" and twin(X).tolist() == [2, 4, 6]


CELL = """
@uk.exp.register("mine")
def {function}(problem):
    return lambda x, out: out.fill({value})
"""


def run_cell(source, module="__main__"):
    exec(source, {"uk": uk, "dtype": dtype, "__name__": module})


def test_a_cell_that_is_run_again_replaces_its_implementation():
    for value in (1, 1, 2):
        run_cell(CELL.format(function="prepare", value=value))
        assert uk.exp(X).tolist() == [value] * 3
    assert [each.name for each in uk.exp.implementations()].count("mine") == 1


@pytest.mark.parametrize(
    "cells",
    [
        [(CELL.format(function="one", value=1),), (CELL.format(function="other", value=1),)],
        [(CELL.format(function="one", value=1), module) for module in ("here", "there")],
        [(CELL.format(function="one", value=1) * 2,)],
        [("for name in ('f4', 'f8'): uk.exp.register('mine', when=dtype(name))(print)",)],
    ],
    ids=["functions", "modules", "statements", "loop"],
)
def test_a_true_clash_is_an_error(cells):
    with pytest.raises(uk.RegistrationError, match="already has an implementation 'mine'"):
        for cell in cells:
            run_cell(*cell)


def test_an_old_implementation_is_not_offered_what_is_new():
    op = make(2)
    op.new = {"mode": ~param(mode="plain")}
    op.register("aware", takes=["mode"], priority=-1, when=dtype("float32"))(print)
    assert selection(op, X).implementation.name == "quick"
    assert selection(op, X).problem_for_chosen.params == {"bias": 0.0}
    assert selection(op, X, mode="fancy").implementation.name == "aware"
    assert selection(op, X, mode="fancy").problem_for_chosen.params["mode"] == "fancy"
    (old, *_) = op.explain(X, mode="fancy").verdicts
    assert old.status == "rejected" and "takes=['mode']" in old.reason and "'fancy'" in old.reason
    assert not op.validate(X, mode="fancy", kernel="quick")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"takes": ["novelty"]}, "unknown name in takes 'novelty'"),
        ({"when": ~param(bais=0)}, "unknown parameter 'bais'; did you mean 'bias'"),
        ({"prefer": size(9) | param(bais=0)}, "unknown parameter 'bais'"),
    ],
)
def test_unknown_names_are_caught_at_registration(options, cause):
    with pytest.raises(uk.RegistrationError, match=cause):
        make(2).register("other", **options)(print)


def test_param_normalises_its_values_and_bears_arrays():
    def as_pair(value):
        if isinstance(value, str):
            raise uk.ValidationError("wanted a number")
        return value if isinstance(value, tuple) else (value, value)

    params = {"stride": (1, 1), "weights": X, "kind": np.float16}
    problem = dataclasses.replace(uk.exp.problem(X), params=params, forms={"stride": as_pair})
    matching = param(stride=1), param(stride=(1, 1)), param(weights=X.copy()), param(kind="float16")
    others = param(stride=2), param(stride="same"), param(weights=None), param(weights=1.0)
    assert [selector.test(problem) for selector in matching + others] == [True] * 4 + [False] * 4


def test_a_selection_says_what_could_have_changed_it():
    op = make(2)
    op.register("doubles", when=dtype("float64") & param(bias=1) & size(9), priority=1)(print)
    op.register("later", when=param(mode="fancy") & contiguous(), priority=-1)(print)
    single, wide = selection(op, X), selection(op, X.astype("f8"))
    assert not (single.reads_parameter("bias") or single.reads_parameter("mode"))
    assert not single.reads(SIZE | LAYOUT | SCALE)
    assert wide.reads_parameter("mode") and not wide.reads_parameter("bias")  # too small anyway
    assert selection(op, np.ones(9)).reads_parameter("bias")
    assert selection(op, np.ones(3), bias=1).reads(SIZE)


def test_only_a_predicate_that_had_a_say_is_asked_again():
    op, state = make(2), {"on": False}
    switch = predicate(lambda problem: state["on"])
    op.register("switched", when=switch & dtype("float64"), priority=1)(print)
    op.register("unreached", when=switch & dtype("float32"), priority=-1)(print)
    assert selection(op, X).recheck is None
    stands = selection(op, np.ones(3)).recheck
    assert stands()
    state["on"] = True
    assert not stands() and selection(op, np.ones(3)).recheck()


@needs_simd
def test_exclude_takes_backends_implementations_and_globs():
    best = uk.exp.configure(X).name
    with uk.use(exclude=[best]):
        assert uk.exp.configure(X).name != best
        assert f"the policy excludes {best}" in uk.exp.validate(X, kernel=best).reason
        with uk.use(exclude="*_f32_*, portable"):
            assert uk.exp.configure(X).name == "reference"
            assert uk.report().as_dict()["policy"]["excluded"] == [best, "*_f32_*", "portable"]
    with uk.use(exclude=["simd", "portable", "reference"]), pytest.raises(uk.ValidationError):
        uk.exp(X)
    assert uk.exp.configure(X).name == best


@pytest.mark.parametrize("gains", [(3, 1, 1), (200, 1), (3, 200, 300)])
def test_large_work_is_not_cut_where_an_array_parameter_varies(gains):
    @uk.operator("tests.gain", elementwise=True)
    def gain(x, *, by):
        return x * by

    x, by = np.ones((3, 200, 300)), np.arange(np.prod(gains), dtype=float).reshape(gains)
    kernel, out = gain.configure(x, by=by), np.empty_like(x)
    for part in kernel.window().split(3):
        kernel.run(x, out=out, window=part)
    assert (out == by).all() and (gain(x, by=by) == by).all()
