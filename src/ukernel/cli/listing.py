"""List the operators, or rows in the order in which they are tried.

examples:
  ukernel list
  ukernel list exp
  ukernel list --backend portable
"""

import argparse
from collections import Counter
from typing import Any

from ukernel.cli.console import print_json
from ukernel.core.errors import ValidationError, unknown
from ukernel.registry.implementations import Implementation
from ukernel.registry.plugins import backend_names
from ukernel.registry.selectable import operators
from ukernel.reporting import aligned
from ukernel.testing.lookup import find_operator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("operator", nargs="?", metavar="OPERATOR", help="list this one's rows")
    parser.add_argument("--backend", metavar="NAME", help="list this backend's rows")


def run(args: argparse.Namespace) -> int:
    if args.backend not in (None, *backend_names()):
        raise ValidationError(unknown("backend", args.backend, backend_names()))
    names = [args.operator] if args.operator else sorted(operators())
    rows = {
        name: [
            _described(row)
            for row in find_operator(name).implementations()
            if args.backend in (None, row.backend)
        ]
        for name in names
    }
    rows = {name: own for name, own in rows.items() if own}
    if args.json:
        print_json(rows)
    elif args.operator or args.backend:
        print("\n\n".join(map(_in_full, rows, rows.values())) or "no rows")
    else:
        table = [("operator", "rows"), *((name, _tally(own)) for name, own in rows.items())]
        print(*aligned(table), sep="\n")
    return 0


def _described(row: Implementation) -> dict[str, Any]:
    return {
        "kernel": row.name,
        "backend": row.backend,
        "when": str(row.when),
        "prefer": None if row.prefer is None else str(row.prefer),
        "priority": row.priority,
    }


def _in_full(name: str, rows: list[dict[str, Any]]) -> str:
    def conditions(row: dict[str, Any]) -> str:
        return f"{row['when']}" + (f"; preferred for {row['prefer']}" if row["prefer"] else "")

    table = [(row["kernel"], row["backend"], conditions(row)) for row in rows]
    return "\n".join([name, *aligned(table, "  ")])


def _tally(rows: list[dict[str, Any]]) -> str:
    counts = Counter(row["backend"] for row in rows)
    return ", ".join(f"{count} {backend}" for backend, count in counts.items())
