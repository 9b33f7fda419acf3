"""The kit, the report and the command line, on dispatched functions."""

import json
import os
import textwrap
import threading
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

import ukernel as uk
from ukernel.cli import main
from ukernel.selectors import array_type, dtype, ndim, param, size
from ukernel.testing import ConformanceError, check
from ukernel.tuning import timing

pytestmark = [
    pytest.mark.usefixtures("scratch_table"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork"),
]

F64 = dtype("float64")


def with_an_implementation(reference, implementation, when=F64, **options):
    function = uk.dispatch(f"calls.{reference.__name__}", **options)(reference)
    function.implementation("other", when=when)(implementation)
    return function


def total(x, axis=None):
    return np.sum(x, axis)


def largest(x):
    return np.max(x)


def distinct(x):
    return np.unique(x, return_counts=True)


def halve(x):
    x /= 2


def flip(x):
    return np.flip(x).copy()


def halves_whatever_it_is_given(x):
    x.base.flags.writeable = x.flags.writeable = True
    x /= 2


def sorts_its_input(x):
    x.sort()
    return distinct(x)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("reference", "implementation", "cause"),
    [
        (total, lambda x, axis: np.sum(x, axis) + (x.size == 77), "where the reference has"),
        (total, lambda x, axis: np.nansum(x, axis), "where the reference has nan"),
        (total, lambda x, axis: np.float32(x.sum()), r"float32\[\], where .* float64\[\]"),
        (total, lambda x, axis: 1 / 0, "raised ZeroDivisionError"),
        (largest, lambda x: np.max(x, initial=-np.inf), "returned, where the reference raises"),
        (distinct, lambda x: (np.sort(x, None), np.ones(x.size, int)), r"as item \[0\], where"),
        (distinct, lambda x: list(distinct(x)), "a list of 2, where the reference has a tuple"),
        (distinct, sorts_its_input, "changed argument 0"),
        (halve, lambda x: None, "left argument 0 with"),
        (halve, lambda x: halve(x.reshape(-1)), "left argument 0 with"),
        (halve, halves_whatever_it_is_given, "returned, where .* read-only"),
        (flip, lambda x: np.flip(x), "a view of argument 0"),
    ],
)
@pytest.mark.medium
def test_a_faulty_implementation_is_caught_and_the_fault_repeats(reference, implementation, cause):
    with pytest.raises(ConformanceError, match=cause) as caught:
        check(with_an_implementation(reference, implementation))
    code = textwrap.dedent(str(caught.value).partition("\n")[2])
    with pytest.raises(ConformanceError, match=cause):
        exec(code, {"np": np, "uk": uk})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "implementation", "when"),
    [
        (total, lambda x, axis: np.sum(np.flip(x, 0), 0), F64 & param(axis=0)),
        (total, lambda x, axis: float(x.sum()), F64 & param(axis=None) & size(min=5000)),
        (largest, lambda x: -np.min(-x), F64),
        (halve, lambda x: halve(x.T), F64 & ndim(2)),
    ],
)
def test_a_sound_implementation_passes_with_no_cases(reference, implementation, when):
    (result,) = check(with_an_implementation(reference, implementation, when))
    assert result.status == "passed" and result.trials > 100


def test_guesses_reach_each_value_that_an_implementation_names():
    when = F64 & (param(axis=0) | param(axis=1))
    with pytest.raises(ConformanceError):
        check(with_an_implementation(total, lambda x, axis: x.sum(0), when))


@dataclass
class Summary:
    kept: np.ma.MaskedArray
    label: str


@pytest.mark.parametrize(("mask", "passes"), [([0, 1], True), ([0, 0], False)])
def test_other_arrays_and_objects_are_compared_by_their_contents(mask, passes):
    def summarise(x):
        return {"summary": Summary(x + 0, "same")}

    def implementation(x):
        return {"summary": Summary(np.ma.array(x.data.copy(), mask=mask), "same")}

    cases = [np.ma.array([1.0, 2.0], mask=[0, 1])]
    function = with_an_implementation(
        summarise, implementation, array_type("numpy.ma.MaskedArray"), cases=cases
    )
    assert (uk.testing.subjects(function)[0].check().status == "passed") == passes


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)

    def run(line, status=0):
        assert main([*line.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_report_explain_and_bench(cli):
    function = with_an_implementation(total, lambda x, axis: x.sum(axis), F64 & ~param(axis=1))
    function.implementation("wrong", when=F64)(lambda x, axis: x.mean(axis))
    chosen = uk.report().as_dict()["operators"]["calls.total"]
    assert [chosen[name]["kernel"] for name in ("float64", "int8")] == ["other", "reference"]
    why = cli("explain calls.total --dtype f64 --shape 3,4 --param axis=1")
    assert (why["problem"], why["chosen"]) == ("calls.total(float64[3, 4], axis=1)", "wrong")
    implementation, wrong, reference = cli("bench calls.total --dtype f64 --size 50", status=1)[
        "rows"
    ]
    assert implementation["seconds"] and reference["seconds"] and "elements wrong" in wrong["error"]


def test_bench_gives_a_function_that_works_in_place_the_same_data_each_time(cli):
    firsts = set()
    with_an_implementation(halve, lambda x: firsts.add(x[0]) or halve(x))
    cli("bench calls.halve --dtype f64 --size 4")
    assert len(firsts) == 1


def gaps(x, y):
    return np.abs(x[:, None] - y)


@pytest.mark.parametrize(
    "define",
    [
        uk.dispatch("calls.gaps"),
        uk.operator("calls.gaps", lambda x, y: uk.TensorInfo(x.shape + y.shape, x.dtype)),
    ],
    ids=["function", "operator"],
)
def test_bench_of_all_pairs_takes_little_memory(cli, define):
    define(gaps)
    tracemalloc.start()
    try:
        assert cli("bench calls.gaps")["elements"] >= 256
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_an_argument_that_cannot_be_copied_is_shared():
    def locked(x, lock):
        with lock:
            return x + x

    function = with_an_implementation(locked, lambda x, lock: 2 * x)
    (result,) = check(function, cases=[uk.Case(np.ones(3), threading.Lock())])
    assert result.status == "passed"
