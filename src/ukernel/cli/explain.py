"""Say which implementation a problem gets, and why each of the others does not.

What is not given comes from the operator's own cases. The exit status
is 1 if no implementation can run the problem.

examples:
  ukernel explain exp
  ukernel explain add --dtype int16 --shape 1000,3 --shape 3 --param overflow=wrap
  ukernel explain exp --quant 0.02,3 --out-quant 0.05,-128 --cpu pi.json
  ukernel explain mylib.rmsnorm --import mylib --shape 64,512 --shape 512
"""

import argparse
import dataclasses

from ukernel.cli.console import add_cpu_option, print_json, read_cpu
from ukernel.cli.problems import add_operator, add_problem_options, case_from
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.registry.policy import current_policy
from ukernel.registry.selection import Explanation
from ukernel.selectors import Selector
from ukernel.selectors.base import ARRAYS, DTYPE, HOST
from ukernel.testing.lookup import find_operator
from ukernel.testing.samples import AnyOperator, of_size, problem_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator(parser)
    add_problem_options(parser)
    add_cpu_option(parser)
    parser.add_argument(
        "--all", action="store_true", help="show those of simd for other dtypes too"
    )


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator)
    case = of_size(operator, case_from(operator, args))
    problem = problem_of(operator, case, read_cpu(args.cpu))
    why = operator.explained(operator.select(problem, current_policy(), args.kernel))
    if args.kernel not in (None, *(v.name for v in why.verdicts)):
        raise ValidationError(why.reason)
    if args.json:
        print_json(dataclasses.asdict(why))
    else:
        shown = why if args.all else abridged(why, operator, problem, keep=args.kernel)
        print(shown)
        if hidden := len(why.verdicts) - len(shown.verdicts):
            print(f"  and {hidden} of simd's for other dtypes or parameters, which --all shows")
    return 0 if why.chosen else 1


def abridged(
    why: Explanation, operator: AnyOperator, problem: Problem, keep: str | None = None
) -> Explanation:
    """The explanation without the simd implementations that no size, layout or CPU would suit."""

    def could_hold(condition: Selector) -> bool:
        may_vary = condition.reads & (ARRAYS | HOST) and not condition.reads >= DTYPE
        return bool(may_vary) or condition(problem)

    generated = [each for each in operator.implementations() if each.backend == "simd"]
    hidden = {each.name for each in generated if not all(map(could_hold, each.conditions))} - {keep}
    shown = tuple(verdict for verdict in why.verdicts if verdict.name not in hidden)
    return dataclasses.replace(why, verdicts=shown)
