"""Show how well `configure` covers open sizes, for each built-in implementation.

    python scripts/tapes.py softmax dense --threads 2 --bits

Each kernel is configured with some or all of its axes open, and is run at seeded sizes: plainly,
with `out=`, and by windows. A line gives its tapes, its programs, and the runs that entered Python.
Only such a run can compile. Under it are the comparisons that made more than one tape.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import ukernel as uk
from ukernel.planning.launch import LazyProgram
from ukernel.runtime import checks
from ukernel.runtime.compiler import poisoned_workspaces
from ukernel.testing.samples import cases_of

SIZES = [*range(1, 6), 7, 8, 15, 16, 17, 24, 33, 63, 64, 65, 130, 600, 1025, 5000, 70_000, 2**20]
MAX_ELEMENTS = 2**20
MAX_WORK = 2**25  # elements of the output, times the longest axis of an input
MAX_TAPES = 2
_PERIOD = 1009  # of the values in an array; a prime, so that no two rows are alike
#: The axes that are left open, counted from the last.
OPEN_AXES = (range(-8, 0), range(-8, -1), range(-1, 0))


class OpenProblem(NamedTuple):
    """The arguments of `configure`, which pin one implementation."""

    operator: uk.Operator[..., Any]
    inputs: Sequence[uk.TensorInfo]
    keywords: Mapping[str, Any]


@dataclasses.dataclass
class Result:
    """What the runs of one kernel showed."""

    kernel: uk.Kernel
    seconds: float
    programs: int
    runs: int = 0
    #: The shapes and forms of the runs that entered Python, and of those that gave other bits.
    in_python: list[str] = dataclasses.field(default_factory=list)
    different: list[str] = dataclasses.field(default_factory=list)

    def faults(self) -> list[str]:
        """Each thing that breaks the promise of `configure`."""
        found = [f"entered Python: {run}" for run in self.in_python[:2]]
        found += [f"other bits: {run}" for run in self.different[:2]]
        execution = self.kernel.execution
        for kind, made in ("whole", execution.coverage), ("window", execution.window_coverage):
            if made.obstacle:
                found.append(f"{kind}: {made.obstacle}")
            if made.tapes > MAX_TAPES:
                found.append(f"{kind}: {made.tapes} tapes")
        return found


def open_problems(operator: uk.Operator[..., Any], count: int) -> list[OpenProblem]:
    """For each implementation in generated code, up to `count` of its cases, with axes opened."""
    found: dict[str, dict[object, OpenProblem]] = {}
    # An implementation whose parameters fix every size is taken with no open axis.
    for axes, case in itertools.product([*OPEN_AXES, range(0)], cases_of(operator)):
        if not operator.validate(*case.inputs, **case.keywords):
            continue
        described = operator.problem(*case.inputs, **case.keywords).inputs
        inputs = [_opened(x, axes) for x in described]
        pattern = tuple(tuple(size is None for size in x.shape) for x in inputs)
        keywords = dict(case.keywords)
        if isinstance(out := keywords.get("out"), uk.TensorInfo):  # it must fit any inputs
            keywords["out"] = _shaped(out, [None] * out.ndim)
        has_fixed_scales = getattr(keywords.get("quant"), "axis", None) is not None
        if axes and (has_fixed_scales or not any(map(any, pattern))):
            continue
        if not operator.validate(*inputs, **keywords):
            continue
        problem = operator.problem(*inputs, **keywords)
        for implementation in operator.implementations():
            is_wanted = axes or implementation.name not in found
            if is_wanted and implementation.backend == "simd" and implementation.when(problem):
                pinned = {**keywords, "kernel": implementation.name}
                kind = pattern, str(keywords.get("axis"))
                kinds = found.setdefault(implementation.name, {})
                kinds.setdefault(kind, OpenProblem(operator, inputs, pinned))
    # Each has a seed of its own, so that its cases do not depend on the CPU's other targets.
    chosen = (
        random.Random(name).sample([*kinds.values()], min(count, len(kinds)))
        for name, kinds in found.items()
    )
    return [x for x in itertools.chain(*chosen) if operator.validate(*x.inputs, **x.keywords)]


def sweep(problem: OpenProblem, runs: int, exact_runs: int = 0) -> Result:
    """Run at up to so many sizes. At `exact_runs` of them, compare with a kernel for that shape."""
    operator, inputs, keywords = problem
    with _calls_of(LazyProgram, "built") as built:
        started = time.thread_time()
        kernel = operator.configure(*inputs, **keywords)
        seconds = time.thread_time() - started
    result = Result(kernel, seconds, len({lazy.built() for (lazy,) in built}))
    numbers = np.random.default_rng(0)
    with poisoned_workspaces():
        for index, infos in enumerate(itertools.islice(_valid_sizes(problem, 20 * runs), runs)):
            arrays = [_values(info, numbers) for info in infos]
            expected = _run_every_form(result, arrays)
            if index < exact_runs:
                exact = operator.configure(*infos, **keywords).run(*arrays)
                if _bits(exact) != expected:
                    result.different.append(f"{[x.shape for x in arrays]} from a fixed kernel")
    return result


def _run_every_form(result: Result, arrays: Sequence[Any]) -> list[bytes]:
    kernel, shapes = result.kernel, [x.shape for x in arrays]

    def run(form: str, **keywords: Any) -> Any:
        with _calls_of(checks, "fit_inputs") as entered:
            returned = kernel.run(*arrays, **keywords)
        result.runs += 1
        result.in_python += [f"{shapes} {form}"] * bool(entered)
        return returned

    first = run("plain")
    whole = kernel.window(*arrays)
    halves = [part for half in whole.split(2) for part in half.split(3)]
    for form, windows in ("out=", [None]), ("window=", halves):
        out = tuple(np.full_like(x, 77) for x in _listed(first))
        for window in windows:
            run(form, out=out, window=window)
        if _bits(out) != _bits(first):
            result.different.append(f"{shapes} {form}")
    return _bits(first)


def _opened(info: uk.TensorInfo, axes: range) -> uk.TensorInfo:
    if info.quant and info.quant.axis is not None:
        return _shaped(info, info.shape)
    return _shaped(info, [None if k - info.ndim in axes else n for k, n in enumerate(info.shape)])


def _shaped(info: uk.TensorInfo, shape: Sequence[int | None]) -> uk.TensorInfo:
    return uk.TensorInfo(shape, info.dtype, info.quant, weak=info.weak)


def _valid_sizes(problem: OpenProblem, tries: int) -> Iterator[list[uk.TensorInfo]]:
    """Operands that the promise covers. Equal sizes are likely, since operands must agree."""
    operator, inputs, keywords = problem
    draws = random.Random(1)
    stated = [n for x in (*keywords.values(), *inputs) for n in getattr(x, "shape", ()) if n]
    for _ in range(tries):
        some = [*draws.choices(SIZES, k=2), draws.choice(SIZES[:8]), *draws.choices(stated or [4])]
        by_axis = draws.choices(some, k=8)
        infos = []
        for x in inputs:
            own = by_axis if draws.random() < 0.6 else draws.choices(some, k=8)
            shape = [own[k - x.ndim] if n is None else n for k, n in enumerate(x.shape)]
            infos.append(_shaped(x, shape))
        if not all(0 < (x.size or 0) <= MAX_ELEMENTS for x in infos):
            continue
        if not operator.validate(*infos, **keywords):
            continue
        size = operator.problem(*infos, **_without_the_pin(keywords)).output.size or 0
        work = size * max((n or 1 for x in infos for n in x.shape), default=1)
        is_quick = size <= MAX_ELEMENTS and (operator.elementwise or work <= MAX_WORK)
        if size and is_quick and not _broadcasts_an_open_size(problem, infos):
            yield infos


def _broadcasts_an_open_size(problem: OpenProblem, infos: Sequence[uk.TensorInfo]) -> bool:
    """Whether an open size of 1 meets a longer one, so that the output is the same with either."""
    operator, inputs, keywords = problem
    others = {n for x in infos for n in x.shape} - {1}
    given = operator.problem(*infos, **_without_the_pin(keywords)).output.shape
    for k, (info, described) in enumerate(zip(infos, inputs, strict=True)):
        ones = [a for a in range(info.ndim) if info.shape[a] == 1 and described.shape[a] is None]
        for axis, size in itertools.product(ones if len(infos) > 1 else (), others):
            shape = [*info.shape[:axis], size, *info.shape[axis + 1 :]]
            changed = [*infos[:k], _shaped(info, shape), *infos[k + 1 :]]
            with contextlib.suppress(uk.ValidationError):
                if operator.problem(*changed, **_without_the_pin(keywords)).output.shape == given:
                    return True
    return False


def _without_the_pin(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name != "kernel"}


def _values(info: uk.TensorInfo, numbers: np.random.Generator) -> Any:
    shape: Any = info.shape
    if info.dtype.kind in "biu":
        pattern = numbers.integers(0, 2 if info.dtype.kind == "b" else 100, _PERIOD)
    else:
        pattern = numbers.uniform(0.1, 3, _PERIOD)
    return np.resize(pattern.astype(info.dtype), math.prod(shape)).reshape(shape)


def _listed(returned: Any) -> list[Any]:
    return [np.asarray(x) for x in (returned if isinstance(returned, tuple) else [returned])]


def _bits(returned: Any) -> list[bytes]:
    return [x.tobytes() for x in _listed(returned)]


@contextlib.contextmanager
def _calls_of(owner: object, name: str) -> Iterator[list[tuple[Any, ...]]]:
    """The arguments of each call of a function, while it goes on working."""
    calls, function = [], getattr(owner, name)

    def noted(*arguments: Any) -> Any:
        calls.append(arguments)
        return function(*arguments)

    with mock.patch.object(owner, name, noted):
        yield calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", default=uk.ops.__all__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="implementations whose name has this")
    parser.add_argument("--problems", type=int, default=3, help="for each implementation")
    parser.add_argument("--runs", type=int, default=10, help="sizes for each problem")
    parser.add_argument("--bits", action="store_true", help="compare with fixed kernels; slow")
    parser.add_argument("--quiet", action="store_true", help="show only what breaks the promise")
    options = parser.parse_args()
    with uk.use(threads=options.threads):
        for name in options.operators:
            for problem in open_problems(getattr(uk, name), options.problems):
                if options.only in problem.keywords["kernel"]:
                    result = sweep(problem, options.runs, options.runs * options.bits)
                    if result.faults() or not options.quiet:
                        _show(result)


def _show(result: Result) -> None:
    kernel, execution = result.kernel, result.kernel.execution
    whole, window = execution.coverage, execution.window_coverage
    print(f"{kernel.name}: {str(kernel.problem)[:150]}")
    print(
        f"    {whole.tapes} tapes, {window.tapes} for windows; {result.programs} programs; "
        f"{result.seconds * 1e3:.0f} ms in Python; "
        f"{len(result.in_python)} of {result.runs} runs entered Python"
    )
    for line in [*(f"split at {x}" for x in {*whole.splits, *window.splits}), *result.faults()]:
        print(f"    {line}", flush=True)


if __name__ == "__main__":
    main()
