"""The kit, by mutation: for each operator, rows that are wrong in just one kind of problem."""

import functools
import itertools
import os

import numpy as np
import pytest

import ukernel as uk
from ukernel.selectors import contiguous, dtype, ndim, param, predicate
from ukernel.testing.derived import cases_for
from ukernel.testing.harness import Fault, NotApplicable
from ukernel.testing.lookup import harness_for
from ukernel.testing.samples import cases_of, problem_of

pytestmark = pytest.mark.usefixtures("scratch_table")

BUILT_IN = {name: getattr(uk, name) for name in uk.ops.__all__}
QUICK = ("softmax", "add")
HAS_A_BATCH_OF_IMAGES = ("conv2d", "max_pool2d", "avg_pool2d")


def add_row(operator, is_wrong, when):
    """The reference, but with one output spoilt where `is_wrong(arrays)`."""
    reference = operator.implementations()[-1]

    def prepare(problem):
        prepared = reference.prepare(problem)

        def run(*arrays):
            inputs, outputs = arrays[: len(problem.inputs)], arrays[len(problem.inputs) :]
            if hasattr(prepared, "compute"):
                results = prepared.compute(*inputs)
                results = results if isinstance(results, tuple) else [results]
                for out, result in zip(outputs, results, strict=True):
                    out[...] = result
            elif hasattr(prepared, "axes"):
                prepared.run(*arrays, uk.Window.whole(outputs[0].shape))
            else:
                prepared(*arrays)
            if is_wrong(arrays) and outputs[0].size:
                last = (-1,) * outputs[0].ndim
                outputs[0][last] = 0 if abs(outputs[0][last]) > 50 else 100 + (outputs[0][last] > 0)
                outputs[0][last] = outputs[0][last] if outputs[0].dtype != bool else False

        return run

    name = f"mutant{next(NUMBERS)}"
    operator.register(name, when=when, takes=operator.new)(prepare)
    return operator.own_implementations[name]


NUMBERS = itertools.count()


def is_caught(operator, row):
    harness, compared = harness_for(operator), 0
    for trial in harness.trials(row, cases_for(operator, row, cases_of(operator), derives=True)):
        try:
            compared += harness.examine(row, trial)
        except NotApplicable:
            continue
        except Fault:
            return True
    assert compared > 50
    return False


def looped_over(operator):
    """(operand, axis) for each size that a kernel would loop over. The last is the output."""
    if operator.name in HAS_A_BATCH_OF_IMAGES:
        return [(0, -3), (0, -2), (0, -1), (-1, -1)]
    special = {
        "matmul": [(0, -2), (0, -1), (1, -1)],
        "dense": [(0, -2), (0, -1), (-1, -1)],
        "unpack_channels": [(-1, -2), (-1, -1)],
        "top_k": [(0, -2), (0, -1), (-1, -1)],
    }
    has_rows = operator.name == "pack_channels" or (operator.cores and operator.cores.signature)
    return special.get(operator.name, [(0, -2), (0, -1)] if has_rows else [(0, -1)])


def dtypes_of(operator):
    """The usual dtype, and one of those in which the operator has its fewest cases."""
    names = [problem_of(operator, case).operands[0].dtype_name for case in cases_of(operator)]
    return names[0], min(reversed(names), key=names.count)


def has_length(place, axis, name, test, arrays):
    x = arrays[place]
    return arrays[0].dtype.name == name and x.ndim >= -axis and test(x.shape[axis])


def faults(operator):
    usual, rare = dtypes_of(operator)
    for place, axis in looped_over(operator):
        at = functools.partial(functools.partial, has_length, place, axis)
        yield f"{place, axis} mod 64 is 43 in {usual}", at(usual, lambda n: n % 64 == 43)
        yield f"{place, axis} mod 16 is 15 in {rare}", at(rare, lambda n: n % 16 == 15)
        yield f"{place, axis} is under 3 in {rare}", at(rare, lambda n: 1 < n < 3)
    if operator.name != "arange":
        yield f"reversed {rare}", lambda x: x[0].dtype.name == rare and min(x[0].strides) < 0
        yield (
            "one strided input",
            lambda x: not x[0].flags.c_contiguous and x[-1].flags.c_contiguous,
        )


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in BUILT_IN]
)
def test_every_mutant_is_caught_and_the_sound_row_passes(name):
    operator = BUILT_IN[name]
    when = dtype(*dtypes_of(operator), operand="out" if name == "arange" else 0)
    assert not is_caught(operator, add_row(operator, lambda arrays: False, when))
    survivors = [
        label
        for label, is_wrong in faults(operator)
        if not is_caught(operator, add_row(operator, is_wrong, when))
    ]
    assert survivors == []


@pytest.mark.parametrize(
    ("operator", "when", "is_wrong"),
    [
        (uk.matmul, dtype("float32") & ndim(2) & contiguous(), lambda x: x[0].shape[1] % 4 == 3),
        (uk.matmul, dtype("float64") & ndim(4), lambda x: x[1].shape[-1] == 33),
        (
            uk.matmul,
            dtype("uint8", operand=0) & dtype("int8", operand=1),
            lambda x: x[1].shape[-1] == 37,
        ),
        (
            uk.matmul,
            dtype("float32") & ndim(2) & predicate(lambda p: p.inputs[0].shape[1] % 8 == 0),
            lambda x: len(x[0]) % 6 == 5,
        ),
        (uk.vecdot, dtype("int8"), lambda x: x[0].shape[-1] == 31),
        (uk.softmax, dtype("float16") & ndim(3), lambda x: x[0].shape[-1] % 16 == 15),
        (uk.sum, dtype("uint16") & param(keepdims=True), lambda x: x[0].shape[-1] == 65),
        (uk.exp, dtype("float32") & ndim(2), lambda x: x[0].shape[-1] % 32 == 21),
        (uk.max_pool2d, dtype("uint8") & param(size=4, padding=0), lambda x: x[0].shape[2] == 50),
    ],
    ids=lambda value: getattr(value, "name", None) or getattr(value, "description", ""),
)
def test_a_rows_own_selector_gives_its_cases(operator, when, is_wrong):
    assert is_caught(operator, add_row(operator, is_wrong, when))
    assert not is_caught(operator, add_row(operator, lambda arrays: False, when))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="rows made in a test need fork")
def test_a_row_may_bring_cases_and_a_result_says_what_was_covered():
    def is_gentle(problem):
        return problem.params["eps"] == 0.25

    def prepare(problem):
        return lambda x, out: np.copyto(out, uk.rms_norm(x, eps=0.25, kernel="reference"))

    when = dtype("float32") & predicate(is_gentle) & param(weight=None)
    case = uk.Case(uk.TensorInfo((3, None), "float32"), eps=0.25)
    uk.rms_norm.register("gentle", when=when, cases=[case])(prepare)
    (result,) = uk.testing.check(uk.rms_norm, "gentle")
    assert result.status == "passed"
    assert result.covered == "float32; n: 0 to 131, and some up to 70,001; 6 layouts"
