"""Check and time every row that matches a problem, beside the reference.

What is not given comes from the operator's own cases. A row that gives
a wrong result is not timed, and makes the exit status 1.

examples:
  ukernel bench exp
  ukernel bench sigmoid --dtype float16 --size 4194304 --threads 4
  ukernel bench add --dtype qint8 --shape 1000,3 --shape 3
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.cli.console import positive, print_json
from ukernel.cli.problems import add_problem_options, case_from
from ukernel.cli.timing import HEADINGS, best_times, figures
from ukernel.core.errors import ValidationError, summary
from ukernel.registry.policy import current_policy, under, use
from ukernel.registry.rows import REFERENCE
from ukernel.reporting import aligned
from ukernel.runtime.cases import Case
from ukernel.runtime.operator import Operator
from ukernel.testing.attempt import prefill, wrong_result
from ukernel.testing.cases import arrays_for, problem_of
from ukernel.testing.reproduction import find_operator
from ukernel.testing.trials import Trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_options(parser)
    parser.add_argument("--threads", metavar="N", type=positive, default=1, help="default: 1")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator)
    case = case_from(operator, args)
    why = operator.explain(*case.inputs, kernel=args.kernel, **case.keywords)
    if not why.chosen and why.verdicts and args.kernel is None:
        raise ValidationError(f"no row can run {why.problem}; 'ukernel explain' says why")
    if not why.chosen:
        raise ValidationError(why.reason)
    backends = {v.name: v.backend for v in why.verdicts if v.status not in ("rejected", "excluded")}
    backends[REFERENCE] = REFERENCE
    with use(threads=args.threads):
        calls, errors = _checked_calls(operator, case, list(backends))
    seconds = best_times(calls)

    elements = problem_of(operator, case).output.size or 0
    rows = [
        {
            "kernel": name,
            "backend": backend,
            "seconds": seconds.get(name),
            "error": errors.get(name),
        }
        for name, backend in backends.items()
    ]
    if args.json:
        facts = {"problem": why.problem, "elements": elements, "threads": args.threads}
        print_json({**facts, "chosen": why.chosen, "rows": rows})
    else:
        table = [("  row", "backend", *HEADINGS)]
        for name, time in seconds.items():
            label = f"{'*' if name == why.chosen else ' '} {name}"
            table.append((label, backends[name], *figures(time, elements, seconds[REFERENCE])))
        print(f"{why.problem}, threads: {args.threads}", *aligned(table), sep="\n")
        print("* is the row chosen. Each row timed agrees with the reference.")
        for name, error in errors.items():
            print(f"{name} ({backends[name]}) FAILED: {error}")
    return 1 if errors else 0


def _checked_calls(
    operator: Operator[...], case: Case, names: list[str]
) -> tuple[dict[str, Callable[[], object]], dict[str, str]]:
    """A call for each row that gives the right result, and a complaint about each other."""

    def call_of(name: str, out: Any) -> Callable[[], Any]:
        with under(current_policy().with_reference()):
            kernel = operator.configure(*case.inputs, kernel=name, **case.keywords)
        return functools.partial(kernel.run, *inputs, out=out)

    problem = problem_of(operator, case)
    inputs = arrays_for(operator, case, np.random.default_rng(0))
    try:
        expected = call_of(REFERENCE, None)()
    except Exception as error:
        raise ValidationError(f"the reference raised {summary(error)}") from error
    outputs = [np.empty_like(x) for x in (expected if isinstance(expected, tuple) else [expected])]
    accuracy = operator.definition.accuracy(problem)

    calls, errors = {}, {}
    for name in names:
        for array in outputs:
            prefill(array)
        try:
            call = call_of(name, tuple(outputs) if len(outputs) > 1 else outputs[0])
            call()
        except Exception as error:
            errors[name] = f"raised {summary(error)}"
            continue
        fault = wrong_result(outputs, expected, accuracy, Trial(inputs))
        if fault and name != REFERENCE:
            errors[name] = fault.what
        else:
            calls[name] = call
    return calls, errors
