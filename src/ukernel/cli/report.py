"""Show the CPU, the backends, and the row chosen for each dtype.

examples:
  ukernel report
  ukernel report --json
  ukernel report --cpu pi.json    # on the Pi: python -m cpuinfo --json > pi.json
"""

import argparse

from ukernel.cli.console import add_cpu_option, read_cpu
from ukernel.reporting import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cpu_option(parser)


def run(args: argparse.Namespace) -> int:
    found = report(read_cpu(args.cpu))
    print(found.to_json() if args.json else found)
    return 0
