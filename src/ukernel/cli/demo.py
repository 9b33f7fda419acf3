"""Choose, explain, check and time two kernels beside plain NumPy.

The exit status is 1 if a result is wrong.

examples:
  ukernel demo
  UKERNEL_DISABLE_FEATURES=avx512f ukernel demo
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ukernel.cli.console import print_json
from ukernel.cli.explain import abridged
from ukernel.cli.figures import HEADINGS, figures
from ukernel.core.dtypes import Array
from ukernel.ops.activations import exp, sigmoid
from ukernel.registry.policy import use
from ukernel.reporting import aligned, wrapped
from ukernel.reporting.machine import machine_facts
from ukernel.reporting.text import machine_lines
from ukernel.runtime.operator import Operator
from ukernel.testing.samples import TYPICAL_SIZE
from ukernel.testing.values import disagreement
from ukernel.tuning.timing import timed


class _Job(NamedTuple):
    operator: Operator[..., Any]
    dtype: str
    in_numpy: Callable[[Array, Array], Array]  # of the input, and an output that it may use
    source: str


_JOBS = (
    _Job(exp, "float32", np.exp, "np.exp(x, out)"),
    _Job(sigmoid, "float16", lambda x, _: 1 / (1 + np.exp(-x)), "1 / (1 + np.exp(-x))"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options of its own."""


def run(args: argparse.Namespace) -> int:
    machine = machine_facts()
    with use(threads=1):
        outcomes, texts = zip(*map(_perform, _JOBS), strict=True)
    if args.json:
        print_json({**machine, "jobs": outcomes})
    else:
        print("\n".join(machine_lines(machine)), *texts, sep="\n\n")
    return 1 if any(outcome["wrong"] for outcome in outcomes) else 0


def _perform(job: _Job) -> tuple[dict[str, Any], str]:
    """One job's outcome, as data and as text."""
    x = np.random.default_rng(0).uniform(-8, 8, TYPICAL_SIZE).astype(job.dtype)
    why = abridged(job.operator.explain(x), job.operator, job.operator.problem(x))
    kernel = job.operator.configure(x)
    out, wide = kernel.run(x), x.astype(np.float64)
    exact = job.in_numpy(wide, np.empty_like(wide)).astype(job.dtype)
    accuracy = job.operator.definition.accuracy(kernel.problem)
    wrong = int(disagreement(out, exact, accuracy, x).sum())
    measured = timed(
        {kernel.name: lambda: kernel.run(x, out=out), job.source: lambda: job.in_numpy(x, out)}
    )
    seconds = {name: timing.best for name, timing in measured.items()}

    timings = [(name, *figures(s, x.size, seconds[job.source])) for name, s in seconds.items()]
    closeness = f"within {accuracy.ulps} ULP of" if accuracy.ulps else "equal to"
    verdict = (
        f"WRONG: {wrong:,} results are not" if wrong else f"Checked: all {x.size:,} results are"
    )
    lines = [
        why.problem,
        *(
            line
            for v in why.verdicts
            for line in wrapped(f"  {v.status:13} {v.name:24} ", v.reason)
        ),
        f"{verdict} {closeness} NumPy's in float64, rounded.",
        *aligned([("one thread", *HEADINGS), *timings], "  "),
    ]
    outcome = {
        **dataclasses.asdict(why),
        "wrong": wrong,
        "seconds": seconds[kernel.name],
        "numpy_seconds": seconds[job.source],
    }
    return outcome, "\n".join(lines)
