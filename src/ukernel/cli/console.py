"""Options and output that several commands share."""

import argparse
import json
import sys
from pathlib import Path

from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError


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
