"""Show the CPU, the backends and what falls back, on one screen.

examples:
  ukernel report
  ukernel report --all
  ukernel report --json
  ukernel report --cpu pi.json    # on the Pi: python -m cpuinfo --json > pi.json
"""

import argparse

from ukernel.cli.console import add_cpu_option, read_cpu
from ukernel.reporting import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="show the implementation chosen for each dtype too"
    )
    add_cpu_option(parser)


def run(args: argparse.Namespace) -> int:
    found = report(read_cpu(args.cpu))
    if args.json:
        print(found.to_json())
    else:
        print(found.full() if args.all else found)
    return 0
