"""The kit and the command line, on operators with a signature and no cases."""

import json
import os
import textwrap

import numpy as np
import pytest

import ukernel as uk
from ukernel.cli import main
from ukernel.selectors import dtype, param, size
from ukernel.testing import ConformanceError, check
from ukernel.tuning import timing

pytestmark = [
    pytest.mark.usefixtures("scratch_table"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork"),
]

F64 = dtype("float64")


def total(x, *, axis=-1, keepdims=False):
    return x.sum(-1)


def bounds(x):
    return x.min(-1, initial=np.inf), x.max(-1, initial=-np.inf)


def weigh(x, weight=None):
    return x * (1 if weight is None else weight)


def distances(x, y):
    return np.abs(x[..., :, None, :] - y[..., None, :, :]).sum(-1)


def cross(a, b):
    return np.cross(a, b)


OPTIONS = {
    cross: {"signature": "(3),(3)->(3)"},
    total: {"signature": "(n)->()", "scalars": True},
    bounds: {"signature": "(n)->(),()"},
    weigh: {"signature": "(n),(n)->(n)"},
    distances: {"signature": "(n,d),(m,d)->(n,m)"},
}


def with_an_implementation(reference, implementation, when=F64, **options):
    operator = uk.operator(f"cores.{reference.__name__}", **OPTIONS[reference], **options)(
        reference
    )
    operator.implementation("other", when=when)(implementation)
    return operator


@pytest.mark.slow
@pytest.mark.parametrize("reference", OPTIONS, ids=lambda function: function.__name__)
def test_a_sound_implementation_passes_in_under_two_thousand_trials(reference):
    (result,) = check(with_an_implementation(reference, reference))
    assert result.status == "passed" and 132 < result.trials < 2000


def wrong_where(is_wrong, reference):
    return lambda *arrays, **params: reference(*arrays, **params) + is_wrong(*arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "implementation", "when"),
    [
        (total, wrong_where(lambda x: x.shape[-1] == 77, total), F64),
        (total, wrong_where(lambda x: x.shape[-1] > 50_000, total), F64),
        (total, wrong_where(lambda x: x.ndim == 1, total), F64 & param(axis=-1)),
        (total, wrong_where(lambda x: x.shape[0] == 33, total), F64 & param(axis=0)),
        (total, wrong_where(lambda x: True, total), F64 & param(axis=(0, 2))),
        (total, wrong_where(lambda x: True, total), F64 & param(keepdims=True)),
        (total, wrong_where(lambda x: x.shape[-1] % 16 == 9, total), F64 & size(min=9000)),
        (bounds, lambda x: (bounds(x)[0], np.fmax.reduce(x, -1, initial=-np.inf)), F64),
        (weigh, lambda x, weight=None: weigh(x), F64),
        (distances, wrong_where(lambda x, y: x.shape[-2] == 41 != y.shape[-2], distances), F64),
        (distances, wrong_where(lambda x, y: y.shape[-2] == 42 != x.shape[-2], distances), F64),
        (distances, wrong_where(lambda x, y: x.shape[-1] == 43 != x.shape[-2], distances), F64),
        (distances, lambda x, y: distances(x, y[(0,) * (y.ndim - 2)]), F64),
    ],
)
def test_a_faulty_implementation_is_caught_and_the_fault_repeats(reference, implementation, when):
    with pytest.raises(ConformanceError, match="elements wrong") as caught:
        check(with_an_implementation(reference, implementation, when))
    with pytest.raises(ConformanceError, match="elements wrong"):
        exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {"np": np, "uk": uk})


@pytest.mark.slow
def test_a_problem_that_the_reference_refuses_must_not_get_an_answer():
    largest = uk.operator("cores.largest", signature="(n)->()")(lambda x: x.max(-1))
    largest.implementation("alike", when=F64)(lambda x: -np.min(-x, -1))
    largest.implementation("lenient", when=F64)(lambda x: x.max(-1, initial=-np.inf))
    assert check(largest, "alike")[0].status == "passed"
    with pytest.raises(ConformanceError, match=r"reference raises ValueError.*have infer refuse"):
        check(largest, "lenient")


@pytest.mark.slow
def test_by_default_a_sum_may_be_taken_in_order_but_not_drop_a_term():
    def in_order(x, **params):
        return np.cumsum(np.insert(x, 0, 0, -1), -1)[..., -1]

    assert check(with_an_implementation(total, in_order, dtype("float32")))[0].status == "passed"
    with pytest.raises(ConformanceError, match="elements wrong"):
        check(with_an_implementation(total, lambda x, **_: x[..., :4098].sum(-1), dtype("float32")))


@pytest.mark.slow
def test_the_accuracy_can_depend_on_the_axis():
    def accuracy(problem):
        axis = problem.params["axis"]
        return uk.Accuracy(slack=lambda expected, x: 1e-12 * np.abs(x).sum(axis, keepdims=False))

    def backwards(x, **params):
        return np.cumsum(np.insert(x[..., ::-1], 0, 0, -1), -1)[..., -1]

    when = F64 & param(keepdims=False)
    assert (
        check(with_an_implementation(total, backwards, when, accuracy=accuracy))[0].status
        == "passed"
    )
    with pytest.raises(ConformanceError):
        check(with_an_implementation(total, backwards, when, accuracy=uk.Accuracy()))


def test_a_python_number_in_a_case_stays_one():
    def wraps(a, b, **params):
        return (a.astype(int) + b).astype("uint8")

    uk.add.implementation(when=dtype("uint8", operand=0), takes=uk.add.new)(wraps)
    with pytest.raises(ConformanceError, match=r"where the reference has 0.*\n.*\n.*, -30\]"):
        check(uk.add, "wraps", [uk.Case(uk.TensorInfo((None,), "uint8"), -30)])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("distances", "(float32[256, 256], float32[256, 256]) -> float32[256, 256]"),
        ("distances --shape 9,3 --shape 4,3", "(float32[9, 3], float32[4, 3]) -> float32[9, 4]"),
        ("weigh --shape 6,50", "(float32[6, 50], float32[50], "),
        ("total --dtype f64 --shape 6,50 --param axis=0", "-> float64[50]"),
        ("total --dtype f64 --size 9", "-> float64[]"),
        ("bounds", "-> float32[256], float32[256]"),
    ],
)
@pytest.mark.medium
def test_bench_and_the_report_take_sizes_from_the_signature(line, problem, capsys, monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    reference = globals()[line.split()[0]]
    name = with_an_implementation(reference, reference).name
    assert main(["bench", *f"cores.{line}".split(), "--json"]) == 0
    assert problem in json.loads(capsys.readouterr().out)["problem"]
    assert uk.report().as_dict()["operators"][name]["float64"]["kernel"] == "other"
