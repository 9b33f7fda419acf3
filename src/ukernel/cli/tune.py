"""Time the implementations that match, and save in the profile which wins where.

With --program, the problems are those that the program runs. With no
options, they are the operator's own cases, from 16 elements to four
million. The exit status is 1 if an implementation fails its check.

examples:
  ukernel tune --program app.py --its-own-option
  ukernel tune
  ukernel tune tanh
  ukernel tune add --shape 100000,3 --shape 3 --threads 1
  UKERNEL_PROFILE=profile.json ukernel tune mylib.nanmean --import mylib
"""

import argparse
import contextlib
import functools
import os
import sys
import traceback
from pathlib import Path

from ukernel.cli.console import positive, print_json
from ukernel.cli.problems import add_problem_options, add_sizes_option, case_from, is_stated
from ukernel.cli.program import UserProgram
from ukernel.core.errors import ValidationError
from ukernel.registry.policy import use
from ukernel.testing.lookup import find_operator
from ukernel.tuning import Tuning, tune, tune_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operator", nargs="?", metavar="OPERATOR", help="default: all of them")
    add_problem_options(parser)
    add_sizes_option(parser)
    parser.add_argument("--threads", metavar="N", type=positive, help="default: the policy's")
    parser.add_argument(
        "--program",
        nargs=argparse.REMAINDER,
        help="a script, or -m and a module, and then its arguments; this option comes last",
    )


def run(args: argparse.Namespace) -> int:
    tuning = _tune_operators(args) if args.program is None else _tune_a_program(args)
    if args.json:
        print_json(tuning.as_dict())
    else:
        print(tuning)
    return 1 if tuning.faults else 0


def _tune_operators(args: argparse.Namespace) -> Tuning:
    operator = find_operator(args.operator) if args.operator else None
    cases = None
    if is_stated(args):
        if operator is None:
            raise ValidationError("options that describe a problem need an OPERATOR")
        cases = [case_from(operator, args)]
    with use(threads=args.threads):
        return tune(operator, cases, sizes=args.sizes)


def _tune_a_program(args: argparse.Namespace) -> Tuning:
    if args.operator or is_stated(args):
        raise ValidationError("--program finds the problems, so give no OPERATOR and no problem")
    is_a_module = args.program[:1] == ["-m"]
    words = args.program[1:] if is_a_module else args.program
    if not words:
        raise ValidationError("--program needs a script, or -m and a module")
    program = UserProgram(words[0], words[1:], is_a_module)
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        run_it = functools.partial(_run_to_the_end, program)
        return tune_program(run_it, sizes=args.sizes, threads=args.threads)


def _run_to_the_end(program: UserProgram) -> None:
    """A program that fails may not have come to its real work, so nothing is tuned for it."""
    pid, failure = os.getpid(), ""
    try:
        with contextlib.chdir(Path.cwd()):  # the profile's path may be relative
            program.run()
    except SystemExit as ending:
        if os.getpid() != pid:
            raise
        failure = f"exited with {ending.code!r}" if ending.code else ""
    except Exception:
        traceback.print_exc()
        failure = "raised an exception"
    if os.getpid() != pid:  # a child that the program forked has come to the program's end
        raise SystemExit(1 if failure else 0)
    if failure:
        raise ValidationError(f"{program.name} {failure}, so nothing was tuned")
