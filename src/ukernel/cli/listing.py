"""List the operators, or implementations in the order in which they are tried.

examples:
  ukernel list
  ukernel list exp
  ukernel list --backend portable
"""

import argparse
from collections import Counter
from typing import TypedDict

from ukernel.cli.console import print_json
from ukernel.core.errors import ValidationError, unknown
from ukernel.registry.implementations import Implementation
from ukernel.registry.plugins import backend_names
from ukernel.registry.selectable import operators
from ukernel.reporting import aligned
from ukernel.testing.lookup import find_operator


class _Entry(TypedDict):
    """An implementation, as the JSON gives it."""

    kernel: str
    backend: str
    when: str
    prefer: str | None
    priority: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operator", nargs="?", metavar="OPERATOR", help="list its implementations")
    parser.add_argument("--backend", metavar="NAME", help="list this backend's implementations")


def run(args: argparse.Namespace) -> int:
    if args.backend not in (None, *backend_names()):
        raise ValidationError(unknown("backend", args.backend, backend_names()))
    tables = {}
    for name in [args.operator] if args.operator else sorted(operators()):
        implementations = find_operator(name).implementations()
        if wanted := [x for x in implementations if args.backend in (None, x.backend, x.owner)]:
            tables[name] = list(map(_entry, wanted))
    if args.json:
        print_json(tables)
    elif args.operator or args.backend:
        print("\n\n".join(map(_in_full, tables, tables.values())) or "no implementations")
    else:
        counts = [(name, _count_by_backend(table)) for name, table in tables.items()]
        print(*aligned([("operator", "implementations"), *counts]), sep="\n")
    return 0


def _entry(implementation: Implementation) -> _Entry:
    return {
        "kernel": implementation.name,
        "backend": implementation.backend,
        "when": str(implementation.when),
        "prefer": None if implementation.prefer is None else str(implementation.prefer),
        "priority": implementation.priority,
    }


def _in_full(operator: str, table: list[_Entry]) -> str:
    def conditions(entry: _Entry) -> str:
        return entry["when"] + (f"; preferred for {entry['prefer']}" if entry["prefer"] else "")

    rows = [(entry["kernel"], entry["backend"], conditions(entry)) for entry in table]
    return "\n".join([operator, *aligned(rows, "  ")])


def _count_by_backend(table: list[_Entry]) -> str:
    counts = Counter(entry["backend"] for entry in table)
    return ", ".join(f"{count} {backend}" for backend, count in counts.items())
