"""The `ukernel` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import contextlib
import importlib
import inspect
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn, TextIO

from ukernel.cli import bench, cache, check, demo, explain, export, listing, report, tune, watch
from ukernel.core.errors import BackendError, ValidationError, summary
from ukernel.core.version import __version__

_COMMANDS = {
    "report": report,
    "list": listing,
    "explain": explain,
    "check": check,
    "bench": bench,
    "tune": tune,
    "watch": watch,
    "export": export,
    "cache": cache,
    "demo": demo,
}
_BAD_INPUT, _IO_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 74, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    sys.stderr = sys.stderr or io.StringIO()  # Python has None for a stream that is closed
    if sys.stdout is None:
        _complain("error", "standard output is closed")
        return _IO_FAILED
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(argv)
    except (ValidationError, BackendError, MemoryError) as error:
        _complain("error", str(error) or "out of memory")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _abandon(sys.stdout)
        return _PIPE_CLOSED
    except OSError as error:
        _abandon(sys.stdout)
        _complain("error", error)
        return _IO_FAILED


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = _parser().parse_args(argv)
        with warnings.catch_warnings():
            if not getattr(args, "program", None):  # a user's program shows its own warnings
                warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
                for module in args.modules:
                    _import(module)
            status: int = _COMMANDS[args.command].run(args)
        return status
    finally:
        sys.stdout.flush()  # after --help too, while a failure can still be reported


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ukernel",
        description="See, explain, check, time and tune the kernels that ukernel chooses.",
        epilog="Start with 'ukernel demo'. Each command's --help has examples.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        description, _, examples = (inspect.getdoc(module) or "").partition("\n\nexamples:")
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"examples:{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument(
            "--import",
            dest="modules",
            metavar="MODULE",
            action="append",
            default=[],
            help="import this first, for the operators and implementations that it defines",
        )
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _import(module: str) -> None:
    if "" not in sys.path:
        sys.path.append("")  # the current folder, which a console script leaves out
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise ValidationError(f"cannot import {module}: {summary(error)}") from error


def _complain(kind: str, message: object) -> None:
    try:
        print(f"ukernel: {kind}:", *str(message).split(), file=sys.stderr)
    except OSError:
        _abandon(sys.stderr)


def _abandon(stream: TextIO) -> None:
    """Send what is left of a stream nowhere, or Python would fail to flush it again at exit."""
    with contextlib.suppress(io.UnsupportedOperation):  # it is not a file
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
