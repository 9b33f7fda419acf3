"""Run a Python program, and show which rows ran, for how long, and what fell back.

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
import runpy
import sys
import traceback
from pathlib import Path

from ukernel.core.errors import ValidationError
from ukernel.runtime.watching import Watch, watch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_a_module", action="store_true", help="PROGRAM is a module's name")
    add("--output", metavar="FILE", type=Path, help="write the table there instead")
    add("program", metavar="PROGRAM", help="a script")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed on to it")


def run(args: argparse.Namespace) -> int:
    if not (args.is_a_module or Path(args.program).exists()):
        raise ValidationError(f"there is no file {args.program}; for a module, give -m")
    output = args.output and args.output.resolve()  # the program may change its folder
    if output:
        output.write_text("")  # to fail now, and not after the program has run
    sys.argv = [args.program, *args.arguments]
    sys.path.insert(0, "" if args.is_a_module else str(Path(args.program).resolve().parent))
    # The watch ends with the process, so as to see the program's threads and exit handlers too.
    to_the_end = contextlib.ExitStack()
    to_the_end.callback(_show, to_the_end.enter_context(watch()), args.json, output, os.getpid())
    atexit.register(to_the_end.close)
    try:
        if args.is_a_module:
            runpy.run_module(args.program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(args.program, run_name="__main__")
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
