"""Check and time every row that matches a problem, beside the reference.

What is not given comes from the operator's own cases. A row that gives
a wrong result is not timed, and makes the exit status 1.

examples:
  ukernel bench exp
  ukernel bench sigmoid --dtype float16 --size 4194304 --threads 4
  ukernel bench add --dtype qint8 --shape 1000,3 --shape 3
"""

import argparse
import warnings

from ukernel.cli.console import positive, print_json
from ukernel.cli.problems import add_problem_options, case_from
from ukernel.cli.timing import HEADINGS, best_times, figures
from ukernel.core.errors import ValidationError
from ukernel.registry.policy import current_policy, under, use
from ukernel.registry.rows import REFERENCE
from ukernel.reporting import aligned
from ukernel.runtime.samples import problem_of
from ukernel.testing.harness import Fault
from ukernel.testing.lengths import for_timing
from ukernel.testing.lookup import find_operator, harness_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_options(parser)
    parser.add_argument("--threads", metavar="N", type=positive, default=1, help="default: 1")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator)
    case = for_timing(operator, case_from(operator, args))
    problem = problem_of(operator, case)
    why = operator.select(problem, current_policy(), args.kernel).explanation()
    if not why.chosen and args.kernel is None:
        raise ValidationError(f"no row can run {why.problem}; 'ukernel explain' says why")
    if not why.chosen:
        raise ValidationError(why.reason)
    backends = {v.name: v.backend for v in why.verdicts if v.status not in ("rejected", "excluded")}
    backends[REFERENCE] = REFERENCE
    named, calls, errors = {row.name: row for row in operator.rows()}, {}, {}
    with under(current_policy().with_reference()), use(threads=args.threads):
        call_of = harness_for(operator).workload(case)
        for name in backends:
            try:
                calls[name] = call_of(named[name])
            except Fault as fault:
                errors[name] = str(fault)
        with warnings.catch_warnings(action="ignore"):
            seconds = best_times(calls)

    elements = problem.size or 0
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
