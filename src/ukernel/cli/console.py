"""Options and output that several commands share."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError

_Item = TypeVar("_Item")

_SECONDS_BETWEEN_LOG_LINES = 10


def add_cpu_option(parser: argparse.ArgumentParser) -> None:
    """Add `--cpu FILE`, for `read_cpu`."""
    parser.add_argument(
        "--cpu",
        metavar="FILE",
        help="plan for the machine on which 'python -m cpuinfo --json' wrote FILE (- for stdin)",
    )


def read_cpu(path: str | None) -> Cpu | None:
    """The CPU that a py-cpuinfo dump describes, or `None` for this machine."""
    if path is None:
        return None
    if path == "-" and sys.stdin is None:
        raise ValidationError("cannot read -: standard input is closed")
    try:
        dump = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return Cpu.from_cpuinfo(json.loads(dump))
    except OSError as error:
        raise ValidationError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        wanted = "the output of 'python -m cpuinfo --json'"
        raise ValidationError(f"{path} is not {wanted}: {error}") from None


def positive(text: str) -> int:
    """An option's value, as a whole number from 1 up."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"wanted a whole number from 1 up; given {text!r}")
    return int(text)


def print_json(value: object) -> None:
    """Print plain data as JSON."""
    print(json.dumps(value, indent=2))


def with_progress(items: Iterable[_Item], total: int, doing: str) -> Iterator[_Item]:
    """The items, counted on stderr: by a bar on a terminal, or else by a line now and then."""
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=False,  # a thread would disturb timings, and is unsafe beside fork
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    with bar:
        task, logged = bar.add_task(doing, total=total), bar.get_time()
        for done, item in enumerate(items, 1):
            bar.update(task, completed=done, refresh=True)
            if bar.disable and bar.get_time() > logged + _SECONDS_BETWEEN_LOG_LINES:
                print(f"{doing}: {done} of {total}", file=sys.stderr)
                logged = bar.get_time()
            yield item
