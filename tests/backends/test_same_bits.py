"""Every vector implementation gives the same bits on every target.

The conformance kit compares each with the reference; these tests compare them with each other.
"""

import functools
import pickle
import random
import subprocess
from typing import NamedTuple

import numpy as np
import pytest
from helpers import LAUNCHERS, needs_emulators

import ukernel as uk
from ukernel.codegen.targets import AVX2, NEON, NEON_DOT, NEON_FP16, NEON_I8MM, TARGETS, Target
from ukernel.core.dtypes import FLOATS
from ukernel.testing import subjects
from ukernel.testing.values import combined_extremes, extremes, ordinary

pytest.importorskip("llvmlite")

HOST_TARGETS = [target for target in TARGETS if target.runs_on(uk.host_cpu())]
if not HOST_TARGETS:
    pytest.skip("this CPU has no vector target", allow_module_level=True)
*OTHER_TARGETS, BASELINE = HOST_TARGETS

# AVX-512's width with none of its instructions, so that any AVX2 machine runs that shape of code.
WIDE = Target("wide", AVX2.arch, AVX2.features, 64, 32)

ZERO_SIGN_UNSPECIFIED = {"minimum", "maximum", "relu", "relu6", "clamp", "max_pool2d"}

ON_THE_EMULATOR = """
import pickle, sys
results = []
for operator, implementation, case, arrays in pickle.load(sys.stdin.buffer):
    kernel = operator.configure(*case.inputs, kernel=implementation, **case.keywords)
    results.append((kernel.name, kernel.run(*arrays)))
pickle.dump(results, sys.stdout.buffer)
"""


class Call(NamedTuple):
    """A problem with its data. `stem` is an implementation's name without its target."""

    operator: uk.Operator
    stem: str
    case: uk.Case
    arrays: list

    def name(self, target):
        return f"{target.name}_{self.stem}"

    def implementation(self, target):
        by_name = {each.name: each for each in self.operator.implementations()}
        return by_name.get(self.name(target))

    def run(self, target):
        kernel = self.operator.configure(
            *self.case.inputs, kernel=self.name(target), **self.case.keywords
        )
        assert (kernel.name, kernel.backend) == (self.name(target), "simd")
        return kernel.run(*self.arrays)

    def difference(self, given, expected):
        """A description of how two results differ; empty if they do not."""
        if isinstance(given, tuple):
            return "".join(map(self.difference, given, expected))
        assert (given.dtype, given.shape) == (expected.dtype, expected.shape)
        differs = given.view(f"u{given.itemsize}") != expected.view(f"u{given.itemsize}")
        if given.dtype.name in FLOATS:
            with np.errstate(invalid="ignore"):  # signalling NaNs
                differs &= ~(np.isnan(given) & np.isnan(expected))
                if self.operator.name in ZERO_SIGN_UNSPECIFIED:
                    differs &= given != expected
        if not differs.any():
            return ""
        at = tuple(np.argwhere(differs)[0].tolist())
        return f"{self.stem} {self.case.keywords} at {at}: {given[at]}, not {expected[at]}"


def inputs_for(operator, problem):
    """Every pair of extremes, ordinary values, and arbitrary bit patterns."""
    rng, dtypes = np.random.default_rng(0), [info.dtype for info in problem.inputs]
    if operator.elementwise:
        pools = [
            np.concatenate(
                [pairs, ordinary(rng, t, (1001,)), np.frombuffer(rng.bytes(1000 * t.itemsize), t)]
            )
            for t, pairs in zip(dtypes, combined_extremes(rng, dtypes), strict=True)
        ]
    elif operator.definition.cores:  # a row with an extreme says little about the order of a sum
        pools = [ordinary(rng, t, (11_003,)) for t in dtypes]
    else:  # sums spread a NaN far, so extremes are rare
        pools = [rng.permutation(np.append(ordinary(rng, t, (2000,)), extremes(t))) for t in dtypes]

    def filled(pool, shape):
        sizes = [*[5] * (len(shape) - 1), len(pool)]
        return np.resize(pool, [sizes[k] if n is None else n for k, n in enumerate(shape)])

    return [filled(pool, info.shape) for pool, info in zip(pools, problem.inputs, strict=True)]


def along_the_leading_axis(case):
    for shape in ((21, 70), (40, 70), (1100, 5)):
        inputs = [uk.TensorInfo(shape, info.dtype) for info in case.inputs]
        yield uk.Case(*inputs, **case.params | {"axis": 0})


@functools.cache
def baseline_implementations():
    found = subjects(backend="simd")
    return [s for s in found if s.implementation.prepare.target is BASELINE]


@functools.cache
def calls_by_implementation(operator):
    """For each implementation, a call for each of its programs: the largest case that uses it."""
    found = []
    for subject in (s for s in baseline_implementations() if s.operator is operator):
        implementation, chosen, cases = subject.implementation, {}, subject.cases
        if operator.definition.cores and operator.definition.cores.takes_axis:
            cases = [*cases, *along_the_leading_axis(cases[0])]
        problems = [(operator.problem(*c.inputs, **c.keywords), c) for c in cases]
        for problem, case in sorted(problems, key=lambda pair: pair[0].size or 0):
            if implementation.when(problem):
                chosen[*implementation.prepare.programs(problem)] = problem, case
        stem = implementation.name.removeprefix(f"{BASELINE.name}_")
        assert chosen or "bf16" in stem, f"no case reaches {stem}"  # ml_dtypes is optional
        calls = [Call(operator, stem, c, inputs_for(operator, p)) for p, c in chosen.values()]
        found += [calls] if calls else []
    return found


OPERATORS = list(dict.fromkeys(subject.operator for subject in baseline_implementations()))
SLOW_TO_COMPILE = {"layer_norm", "rms_norm", "log_softmax", "vecdot", "argmin", "min", "mean"}
each_operator = pytest.mark.parametrize(
    "operator",
    [
        pytest.param(op, id=op.name, marks=[pytest.mark.slow] * (op.name in SLOW_TO_COMPILE))
        for op in OPERATORS
    ],
)


@pytest.mark.medium
@pytest.mark.skipif(not OTHER_TARGETS, reason="this CPU runs only one target")
@each_operator
def test_the_hosts_targets_agree(operator):
    for call in (call for calls in calls_by_implementation(operator) for call in calls):
        expected = call.run(BASELINE)
        for target in filter(call.implementation, OTHER_TARGETS):
            assert not call.difference(call.run(target), expected), target.name


@pytest.mark.slow
@pytest.mark.skipif(BASELINE is not AVX2, reason="needs AVX2")
@each_operator
def test_portable_ir_at_the_width_of_avx512_agrees(operator, monkeypatch):
    for call in (call for calls in calls_by_implementation(operator) for call in calls):
        expected, prepare = call.run(AVX2), call.implementation(AVX2).prepare
        problem = operator.problem(*call.case.inputs, **call.case.keywords)
        with monkeypatch.context() as patch:
            patch.setitem(vars(prepare), "target", WIDE)
            for program in prepare.programs(problem):
                assert program.target is WIDE
                assert "llvm.x86" not in program.ir
            assert not call.difference(call.run(AVX2), expected)


@needs_emulators
@pytest.mark.slow
@pytest.mark.parametrize("every_program", [False, True], ids=["each_implementation", "all"])
def test_emulated_neon_agrees(every_program, tmp_path):
    choose = random.Random(0).choice
    groups = [calls for operator in OPERATORS for calls in calls_by_implementation(operator)]
    calls = [call for own in groups for call in (own if every_program else [choose(own)])]
    shares = [
        ("cortex-a53", NEON, calls[: len(calls) // 2]),
        ("cortex-a53", NEON, calls[len(calls) // 2 :]),
    ]
    for cpu, target in [("neoverse-n1", NEON_FP16), ("neoverse-n1", NEON_DOT), ("max", NEON_I8MM)]:
        share = [call for own in groups for call in own if call.implementation(target)]
        shares.append((cpu, target, share))

    def start(number, cpu, target, share):
        path = tmp_path / f"{number}.pickle"
        path.write_bytes(pickle.dumps([(c.operator, c.name(target), *c[2:]) for c in share]))
        with path.open("rb") as given:
            command = [LAUNCHERS / cpu, "-c", ON_THE_EMULATOR]
            return subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, cwd=tmp_path)

    guests = [start(number, *share) for number, share in enumerate(shares)]
    outputs = [guest.communicate()[0] for guest in guests]
    assert [guest.returncode for guest in guests] == [0] * len(guests)

    differences = []
    for (_, target, share), output in zip(shares, outputs, strict=True):
        assert share
        for call, (name, result) in zip(share, pickle.loads(output), strict=True):
            assert name == call.name(target)
            if difference := call.difference(result, call.run(BASELINE)):
                differences.append(f"{target.name}_{difference}")
    assert not differences, "\n".join(differences)
