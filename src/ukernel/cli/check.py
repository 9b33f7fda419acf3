"""Force each row that can run here, and compare it with the reference.

The exit status is 1 if a row fails, or a backend fails to load.

examples:
  ukernel check exp
  ukernel check --backend acme
  ukernel check --kernel 'avx2_f16_*' --jobs 4
  ukernel check mylib.rmsnorm --import mylib
"""

import argparse
import contextlib
import dataclasses
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence

from ukernel.cli.console import positive, print_json
from ukernel.core.errors import ValidationError, unknown
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.registry.table import TABLE
from ukernel.testing import ConformanceError, Result, Subject, check_each, subjects
from ukernel.testing.lookup import find_operator
from ukernel.tuning.progress import with_progress

_MOST_PASSES_LISTED = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operator", nargs="?", metavar="OPERATOR", help="only this operator's rows")
    add("--backend", metavar="NAME", help="only this backend's rows")
    add("--kernel", metavar="NAME", help="only rows of this name, which may be a glob")
    add("--jobs", metavar="N", type=positive, help="rows at a time (default: one per thread)")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator) if args.operator else None
    found: list[Subject] = []
    with contextlib.suppress(ConformanceError):  # the backend is broken, as is said below
        found = subjects(operator, backend=args.backend, kernel=args.kernel)
    broken = {
        b.name: b.error for b in TABLE.backends() if b.error and args.backend in (None, b.name)
    }
    waiting = [] if operator or args.kernel else waiting_implementations()
    unchecked = [_unchecked(row) for row in waiting if args.backend in (None, row.backend)]
    if not (found or broken or unchecked):
        raise ValidationError("there are no such rows to check; a library's need --import")
    checked = check_each(found, args.jobs or current_policy().threads)
    results = [*with_progress(checked, len(found), "checking"), *unchecked]

    counts = Counter(result.status for result in results)
    tally = {status: counts[status] for status in ("passed", "failed", "skipped")}
    if args.json:
        rows = list(map(dataclasses.asdict, results))
        print_json({**tally, "load_errors": broken, "results": rows})
    else:
        _print_results(results)
        for name, error in broken.items():
            print(f"backend {name} failed to load: {error}")
        totals = [f"{count} {status}" for status, count in tally.items()]
        print(", ".join(totals + [f"{len(broken)} not loaded"] * bool(broken)))
    return 1 if broken or counts["failed"] else 0


def _unchecked(row: Implementation) -> Result:
    """A row whose operator was not found. That is a fault unless its library is missing."""
    package = row.operator.partition(".")[0]
    if "." in row.operator and package not in sys.modules:
        return Result(
            row.operator, row.name, row.backend, "skipped", 0, f"{package} is not installed"
        )
    reason = unknown("operator", row.operator, operators()).partition("; the choices")[0]
    return Result(row.operator, row.name, row.backend, "failed", 0, f"{reason} (or give --import)")


def _print_results(results: Sequence[Result]) -> None:
    """Failures come last, where they stay on the screen."""
    skipped = defaultdict(list)
    for result in results:
        if result.status == "skipped":
            skipped[result.detail].append(result.kernel)
    for reason, names in skipped.items():
        print(f"skipped: {reason}")
        print(textwrap.indent(textwrap.fill(" ".join(names), 78, break_long_words=False), "  "))
    passed = [result for result in results if result.status == "passed"]
    failed = [result for result in results if result.status == "failed"]
    for result in passed * (len(passed) <= _MOST_PASSES_LISTED) + failed:
        print(result)
