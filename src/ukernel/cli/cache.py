"""Show where machine code is kept between processes, or remove it.

examples:
  ukernel cache
  ukernel cache --clear
"""

import argparse
import json

from ukernel.codegen import cache
from ukernel.codegen.toolchain import cache_facts
from ukernel.reporting.text import cache_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove all of it")


def run(args: argparse.Namespace) -> int:
    if args.clear:
        cache.trim(0)
    facts = cache_facts()
    print(json.dumps(facts, indent=2) if args.json else "\n".join(cache_lines(facts)))
    if args.clear and facts["files"]:
        raise PermissionError(f"could not remove {facts['files']} files from {facts['path']}")
    return 0
