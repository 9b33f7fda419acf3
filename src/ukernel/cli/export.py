"""Build a configured kernel ahead of time, as a Python package around a library for C.

The package needs only NumPy, and the library only Linux.

examples:
  ukernel export model:kernel build/embed
  ukernel export model:kernel build/embed --targets neondot,neon
"""

import argparse
import contextlib
import json
import pkgutil
import sys

from ukernel.cli.program import load
from ukernel.exporting import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="MODULE:NAME", help="a kernel that the module configures")
    parser.add_argument("folder", help="the package to write")
    parser.add_argument(
        "--targets", help="such as avx2,neon or aarch64; by default, all of this architecture"
    )


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        kernel = load(args.kernel, pkgutil.resolve_name, doing="load")
    folder = export(kernel, args.folder, args.targets)
    files = sorted([*folder.glob("*.py"), *folder.glob("*.h"), *folder.glob("*/*.so")])
    sizes = {str(path): path.stat().st_size for path in files}
    lines = [f"{size:>13,} bytes  {path}" for path, size in sizes.items()]
    print(json.dumps(sizes, indent=2) if args.json else "\n".join(lines))
    return 0
