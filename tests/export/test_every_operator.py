"""Every built-in implementation in generated code exports, with the configured kernel's bits."""

import itertools
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import LAUNCHERS, needs_emulators, needs_simd

import ukernel as uk
from ukernel.exporting.boards import selecting_for, targets_named
from ukernel.testing.samples import cases_of

pytestmark = [
    needs_simd,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="an exported library is for Linux"),
]
pytest.importorskip("ziglang")
TAPES = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "tapes.py"))

# It is given each package's inputs, with bfloat16 as its bits.
_RUNNER = """
import importlib, pickle, sys
sys.path.append(".")
results = []
for name, inputs in pickle.load(sys.stdin.buffer):
    package = importlib.import_module(name)
    for threads in (1, 3):
        outputs = package.run(*inputs, threads=threads)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        results.append((package.target, [x.tobytes() for x in outputs]))
pickle.dump(results, sys.stdout.buffer)
"""


def problems_for(operator, target):
    """One for each of the target's own implementations, with open sizes if a case allows them."""
    with selecting_for(target):
        found = {x.keywords["kernel"]: x for x in TAPES["open_problems"](operator, 1)}
        names = [x.name for x in operator.implementations() if x.name.startswith(f"{target.name}_")]
        return [found.get(name) or fixed_problem(operator, name) for name in names]


def fixed_problem(operator, name):
    for case in cases_of(operator):
        inputs = [TAPES["_opened"](x, ()) for x in case.inputs]
        are_arrays = all(isinstance(x, uk.TensorInfo) and x.size for x in inputs)
        is_taken = are_arrays and operator.validate(*inputs, **case.keywords, kernel=name)
        if is_taken and operator.problem(*inputs, **case.keywords).output.size:
            return TAPES["OpenProblem"](operator, inputs, {**case.keywords, "kernel": name})
    raise AssertionError(f"no case is for {name}")


def twin_here(problem):
    """This CPU's kernel for the same algorithm, or for any if it has no such one."""
    operator, inputs, keywords = problem
    algorithm = keywords["kernel"].partition("_")[2]
    twins = [x.name for x in operator.implementations() if x.name.partition("_")[2] == algorithm]
    for pin in (*twins, None):
        if operator.validate(*inputs, **keywords | {"kernel": pin}):
            return problem._replace(keywords=keywords | {"kernel": pin})
    raise AssertionError(f"nothing here takes {problem}")


def sizes_of_a_case(problem):
    """For a problem whose operands must agree in ways that random sizes miss."""
    operator, inputs, keywords = problem
    for case in cases_of(operator):
        shapes = [getattr(x, "shape", ()) for x in case.inputs]
        if [*map(len, shapes)] == [x.ndim for x in inputs]:
            filled = [
                [n or m for n, m in zip(x.shape, shape, strict=True)]
                for x, shape in zip(inputs, shapes, strict=True)
            ]
            infos = [
                uk.TensorInfo(shape, x.dtype, x.quant)
                for x, shape in zip(inputs, filled, strict=True)
            ]
            if all(x.size for x in infos) and operator.validate(*infos, **keywords):
                return infos
    raise AssertionError(f"no case has sizes for {problem}")


def compare(name, targets, interpreter, folder, sizes):
    operator, numbers, runs, expected = getattr(uk, name), np.random.default_rng(0), [], []
    for target in targets:
        for problem in problems_for(operator, target):
            package, twin = problem.keywords["kernel"], twin_here(problem)
            with selecting_for(target):
                kernel = operator.configure(*problem.inputs, **problem.keywords)
            uk.export(kernel, folder / package, [target.name])
            here = operator.configure(*twin.inputs, **twin.keywords)
            drawn = [*itertools.islice(TAPES["_valid_sizes"](twin, 400), sizes)]
            for infos in drawn or [sizes_of_a_case(twin)]:
                arrays = [TAPES["_values"](info, numbers) for info in infos]
                runs.append((package, [x.view("u2") if x.dtype.kind == "V" else x for x in arrays]))
                expected += [(target.name, TAPES["_bits"](here.run(*arrays)))] * 2
    command = [interpreter, "-c", _RUNNER]
    results = pickle.loads(subprocess.check_output(command, input=pickle.dumps(runs), cwd=folder))
    labels = [(package, [x.shape for x in inputs]) for package, inputs in runs for _ in range(2)]
    assert runs
    assert [label for label, a, b in zip(labels, results, expected, strict=True) if a != b] == []


@pytest.mark.parametrize("name", uk.ops.__all__)
def test_on_this_cpu(name, tmp_path):
    targets = [target for target in targets_named(None) if target.runs_on(uk.host_cpu())]
    compare(name, targets, sys.executable, tmp_path, sizes=6)


@needs_emulators
@pytest.mark.parametrize("name", uk.ops.__all__)
def test_on_emulated_arm(name, tmp_path):
    compare(name, targets_named("aarch64"), LAUNCHERS / "max", tmp_path, sizes=2)
