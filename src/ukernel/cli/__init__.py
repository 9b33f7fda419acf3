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

from ukernel.cli.program import load
from ukernel.core.errors import BackendError, ValidationError
from ukernel.core.version import __version__

# Each command's module. Between them they import nearly everything, so a run imports only its own.
_COMMANDS = {
    "report": "report",
    "list": "listing",
    "explain": "explain",
    "check": "check",
    "bench": "bench",
    "tune": "tune",
    "watch": "watch",
    "export": "export",
    "cache": "cache",
    "demo": "demo",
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
        return _run(sys.argv[1:] if argv is None else argv)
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


def _run(argv: Sequence[str]) -> int:
    commands = argv[:1] if argv and argv[0] in _COMMANDS else list(_COMMANDS)
    try:
        args = _parser(commands).parse_args(argv)
        with warnings.catch_warnings():
            if not getattr(args, "program", None):  # a user's program shows its own warnings
                warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
                for module in args.modules:
                    load(module, importlib.import_module, doing="import")
            status: int = args.run(args)
        return status
    finally:
        sys.stdout.flush()  # after --help too, while a failure can still be reported


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ukernel",
        description="See, explain, check, time and tune the kernels that ukernel chooses.",
        epilog="Start with 'ukernel demo'. Each command's --help has examples.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        description, _, examples = (inspect.getdoc(module) or "").partition("\n\nexamples:")
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"examples:{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=module.run)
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


def _complain(kind: str, message: object) -> None:
    try:
        print(f"ukernel: {kind}:", *str(message).split(), file=sys.stderr)
    except OSError:
        _abandon(sys.stderr)


def _abandon(stream: TextIO) -> None:
    """Send what is left of a stream nowhere, or Python would fail to flush it again at exit."""
    with contextlib.suppress(io.UnsupportedOperation):  # it is not a file
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
