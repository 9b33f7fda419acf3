"""The kit, by mutation: for each operator, implementations that are wrong in just one way."""

import contextlib
import functools
import itertools
import os
import threading
import time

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
QUICK = ("relu",)
HAS_A_BATCH_OF_IMAGES = ("conv2d", "max_pool2d", "avg_pool2d")


def add_mutant(operator, is_wrong, when):
    """The reference, but with one output spoilt where `is_wrong(arrays)` beforehand."""
    reference = operator.implementations()[-1]

    def prepare(problem):
        prepared = reference.prepare(problem)

        def run(*arrays):
            inputs, outputs = arrays[: len(problem.inputs)], arrays[len(problem.inputs) :]
            spoils = is_wrong(arrays)
            if hasattr(prepared, "compute"):
                results = prepared.compute(*inputs)
                results = results if isinstance(results, tuple) else [results]
                for out, result in zip(outputs, results, strict=True):
                    out[...] = result
            elif hasattr(prepared, "axes"):
                prepared.run(*arrays, uk.Window.whole(outputs[0].shape))
            else:
                prepared(*arrays)
            if spoils and outputs[0].size:
                last = (-1,) * outputs[0].ndim
                outputs[0][last] = 0 if abs(outputs[0][last]) > 50 else 100 + (outputs[0][last] > 0)
                outputs[0][last] = outputs[0][last] if outputs[0].dtype != bool else False

        return run

    operator.register("mutant", when=when, takes=operator.new)(prepare)
    return operator.own_implementations["mutant"]


def survivors(operator, when, faults):
    """The labels of the faults that no trial catches. The sound implementation must pass them all.

    One pass serves every fault: a trial is run again with each that would have shown in it.
    """
    uncaught, would_show, active = dict(faults), set(), []

    def is_wrong(arrays):
        if active:
            return uncaught[active[0]](arrays)
        would_show.update(label for label, test in uncaught.items() if test(arrays))
        return False

    mutant, harness, compared = add_mutant(operator, is_wrong, when), harness_for(operator), 0
    for trial in harness.trials(mutant, cases_for(operator, mutant, cases_of(operator), True)):
        with contextlib.suppress(NotApplicable):
            compared += harness.examine(mutant, trial)
        while would_show:
            active.append(label := would_show.pop())
            try:
                harness.examine(mutant, trial)
            except Fault:
                del uncaught[label]
            active.clear()
    assert compared > 50
    return list(uncaught)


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
    usual = "float32" if operator is uk.arange else names[0]  # float16 overflows before 4 MB
    return usual, min(reversed(names), key=names.count)


def has_length(place, axis, name, test, arrays):
    x = arrays[place]
    return arrays[0].dtype.name == name and x.ndim >= -axis and test(x.shape[axis])


def has_remainders(sizes, remainders, name, arrays):
    """Whether one size has the first remainder modulo 4, and another the second modulo 16."""
    tests = (lambda n: n % 4 == remainders[0], lambda n: n % 16 == remainders[1])
    return all(
        has_length(*size, name, test, arrays) for size, test in zip(sizes, tests, strict=True)
    )


def is_large_and_odd(name, arrays):
    x = arrays[0]
    largest = max(arrays[0], arrays[-1], key=lambda array: array.nbytes)
    return x.dtype.name == name and largest.nbytes > 4 << 20 and max(largest.shape) % 2 == 1


def is_a_long_run_of(limit, arrays):
    """Products of bytes are refused before 70,000 terms, so that their sums cannot overflow."""
    x = arrays[0]
    if x.dtype.kind not in "iu" or max(x.shape, default=0) < 17_000:
        return False
    return bool((x == getattr(np.iinfo(x.dtype), limit)).all())


def is_far_below_zero(arrays):
    x = arrays[0]
    return x.dtype.kind == "f" and x.size > 9 and bool((np.isfinite(x) & (x < -1000)).all())


def is_nan(out):
    return out.dtype.kind == "f" and bool(np.isnan(out).all())


def with_a_static_buffer():
    """A test of whether another thread has written to a shared buffer since this one did."""
    buffer = [None]

    def was_overwritten(arrays):
        buffer[0] = threading.get_ident()
        time.sleep(0)
        return buffer[0] != threading.get_ident()

    return was_overwritten


def faults_beyond_sizes(operator):
    usual, rare = dtypes_of(operator)
    problems = [problem_of(operator, case) for case in cases_of(operator)]
    problems = [each for each in problems if each.operands[0].dtype_name in (usual, rare)]
    input_kinds = {each.inputs[0].dtype.kind for each in problems if each.inputs}
    if any(each.outputs[0].dtype.kind == "f" for each in problems):
        first_output = -len(problems[0].outputs)
        yield "NaN in the output", lambda x: is_nan(x[first_output])
    yield f"over 4 MB of {usual}", functools.partial(is_large_and_odd, usual)
    yield "a static buffer", with_a_static_buffer()
    if "f" in input_kinds:
        yield "all below -1,000", is_far_below_zero
    if input_kinds & {"i", "u"} and not operator.elementwise:
        for limit in ("min", "max"):
            yield f"a long run at the {limit}", functools.partial(is_a_long_run_of, limit)
    # A pooling's last two are the same size: its channels, in the input and in the output.
    two_sizes = [(0, -2), (0, -1)] if "pool" in operator.name else looped_over(operator)[-2:]
    for sizes in itertools.permutations(two_sizes, 2):
        for remainders in (3, 15), (1, 6):
            is_wrong = functools.partial(has_remainders, sizes, remainders, usual)
            yield f"{sizes} have remainders {remainders}", is_wrong


def faults(operator):
    usual, rare = dtypes_of(operator)
    yield from faults_beyond_sizes(operator)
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
@pytest.mark.medium
def test_every_mutant_is_caught_and_the_sound_implementation_passes(name):
    operator = BUILT_IN[name]
    when = dtype(*dtypes_of(operator), operand="out" if name == "arange" else 0)
    assert survivors(operator, when, faults(operator)) == []


@pytest.mark.slow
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
def test_an_implementations_own_selector_gives_its_cases(operator, when, is_wrong):
    assert survivors(operator, when, {"the fault": is_wrong}) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork")
def test_an_implementation_may_bring_cases_and_a_result_says_what_was_covered():
    def is_gentle(problem):
        return problem.params["eps"] == 0.25

    def prepare(problem):
        return lambda x, out: np.copyto(out, uk.rms_norm(x, eps=0.25, kernel="reference"))

    when = dtype("float32") & predicate(is_gentle) & param(weight=None)
    case = uk.Case(uk.TensorInfo((3, None), "float32"), eps=0.25)
    uk.rms_norm.register("gentle", when=when, cases=[case])(prepare)
    (result,) = uk.testing.check(uk.rms_norm, "gentle")
    assert result.status == "passed"
    assert result.covered == (
        "float32; n: 0 to 131, and some up to 1,048,637; 6 layouts; two threads; "
        "never varied: axis, eps, weight"
    )
