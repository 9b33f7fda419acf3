"""The command line."""

import argparse
import dataclasses
import importlib
import json
import re
import sys
from pathlib import Path

import ukernel as uk
from benchmarks import chart, machine

SUITES = (
    "chance",
    "operators",
    "families",
    "layouts",
    "overheads",
    "calls",
    "plans",
    "threads",
    "fusion",
    "programs",
    "libraries",
    "tracing",
    "loops",
    "chains",
    "conv",
    "reductions",
    "models",
    "export",
    "products",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time ukernel beside its peers, and print the tables as Markdown.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    add(
        "--only",
        default="",
        metavar="PATTERN",
        help="a regular expression to find in a case's name and size, such as 'exp f32 65536'",
    )
    add("--json", type=Path, metavar="FILE", help="also write the tables, and every form's time")
    add("--chart", type=Path, metavar="FILE", help="draw the operators suite, as .svg or .png")
    args = parser.parse_args()
    args.suites = args.suites or SUITES

    # Refuse now what would otherwise fail after minutes of timing.
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}; there are {', '.join(SUITES)}")
    if args.chart and ("operators" not in args.suites or args.chart.suffix not in (".svg", ".png")):
        parser.error("--chart needs the operators suite, and a file that ends in .svg or .png")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    try:
        args.only = re.compile(args.only)
    except re.error as error:
        parser.error(f"--only takes a regular expression: {error}")
    return args


def main() -> None:
    args, setting = parse(), machine.describe()
    print(*(f"- {name}: {value}" for name, value in setting.items()), sep="\n")

    def wanted(label: str) -> bool:
        return bool(args.only.search(label))

    results = {name: [] for name in args.suites}
    for name, tables in results.items():
        with uk.use(threads=1):
            for table in importlib.import_module(f"benchmarks.suites.{name}").run(wanted):
                tables.append(table)
                print(f"\n{table.markdown()}", flush=True)
    if not any(results.values()):
        sys.exit(f"no case matches {args.only.pattern!r}")
    if args.json:
        document = {"machine": setting, "suites": results}
        args.json.write_text(json.dumps(document, indent=1, default=dataclasses.asdict))
    if args.chart:
        if not results["operators"]:
            sys.exit(f"nothing to draw: no case of operators matches {args.only.pattern!r}")
        chart.draw(results["operators"], setting["CPU"], args.chart)


if __name__ == "__main__":
    main()
