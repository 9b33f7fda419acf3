"""Run a Python program, and show what ran, for how long, and what fell back.

The table goes to standard error when the program ends, however it does. The
exit status is the program's. Its child processes are not watched.

examples:
  ukernel watch script.py --its-own-option
  ukernel watch --json --output seen.json -m package.module
"""

import argparse
import atexit
import contextlib
import json
import os
import sys
import traceback
from pathlib import Path

from ukernel.cli.program import UserProgram
from ukernel.runtime.watching import Watch, watch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_a_module", action="store_true", help="PROGRAM is a module's name")
    add("--output", metavar="FILE", type=Path, help="write the table there instead")
    add("program", metavar="PROGRAM", help="a script")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed on to it")


def run(args: argparse.Namespace) -> int:
    program = UserProgram(args.program, args.arguments, args.is_a_module)
    output = args.output and args.output.resolve()  # the program may change its folder
    if output:
        output.write_text("")  # to fail now, and not after the program has run
    # The watch ends with the process, so as to see the program's threads and exit handlers too.
    to_the_end = contextlib.ExitStack()
    to_the_end.callback(_show, to_the_end.enter_context(watch()), args.json, output, os.getpid())
    atexit.register(to_the_end.close)
    try:
        program.run()
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _show(seen: Watch, as_json: bool, output: Path | None, pid: int) -> None:
    if os.getpid() != pid:  # a forked child inherits this handler
        return
    text = json.dumps(seen.as_dict(), indent=2) if as_json else str(seen)
    if output:
        output.write_text(text + "\n", "utf-8")
    else:
        print(text, file=sys.__stderr__)
