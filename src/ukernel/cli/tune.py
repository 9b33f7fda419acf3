"""Time the rows that match, and save in the profile which wins where.

With no options, the problems are the operator's own cases, from 16
elements to four million. The exit status is 1 if a row fails its check.

examples:
  ukernel tune
  ukernel tune tanh
  ukernel tune add --shape 100000,3 --shape 3 --threads 1
  UKERNEL_PROFILE=profile.json ukernel tune mylib.nanmean --import mylib
"""

import argparse

from ukernel.cli.console import positive, print_json
from ukernel.cli.problems import add_problem_options, add_sizes_option, case_from, is_stated
from ukernel.core.errors import ValidationError
from ukernel.registry.policy import use
from ukernel.testing.lookup import find_operator
from ukernel.tuning import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operator", nargs="?", metavar="OPERATOR", help="default: all of them")
    add_problem_options(parser)
    add_sizes_option(parser)
    parser.add_argument("--threads", metavar="N", type=positive, help="default: the policy's")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator) if args.operator else None
    cases = None
    if is_stated(args):
        if operator is None:
            raise ValidationError("options that describe a problem need an OPERATOR")
        cases = [case_from(operator, args)]
    with use(threads=args.threads):
        tuning = tune(operator, cases, sizes=args.sizes)
    if args.json:
        print_json(tuning.as_dict())
    else:
        print(tuning)
    return 1 if tuning.faults else 0
