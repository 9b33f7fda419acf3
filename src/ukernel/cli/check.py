"""Compare each implementation that can run here with the reference.

The exit status is 1 if one fails, or a backend fails to load.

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

_MAX_PASSES_LISTED = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operator", nargs="?", metavar="OPERATOR", help="only this operator's implementations")
    add("--backend", metavar="NAME", help="only this backend's implementations")
    add("--kernel", metavar="NAME", help="only those of this name, which may be a glob")
    add("--jobs", metavar="N", type=positive, help="how many at a time (default: the threads)")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator) if args.operator else None
    found: list[Subject] = []
    with contextlib.suppress(ConformanceError):  # the backend is broken, as is said below
        found = subjects(operator, backend=args.backend, kernel=args.kernel)
    broken = {
        backend.name: backend.error
        for backend in TABLE.backends()
        if backend.error and args.backend in (None, backend.name)
    }
    waiting = [] if operator or args.kernel else waiting_implementations()
    unchecked = [_unchecked(each) for each in waiting if args.backend in (None, each.backend)]
    if not (found or broken or unchecked):
        raise ValidationError(
            "there is no such implementation to check; a library's needs --import"
        )
    checked = check_each(found, args.jobs or current_policy().threads)
    results = [*with_progress(checked, len(found), "checking"), *unchecked]

    counts = Counter(result.status for result in results)
    tally = {status: counts[status] for status in ("passed", "failed", "skipped")}
    if args.json:
        as_data = list(map(dataclasses.asdict, results))
        print_json({**tally, "load_errors": broken, "results": as_data})
    else:
        _print_results(results)
        for name, error in broken.items():
            print(f"backend {name} failed to load: {error}")
        totals = [f"{count} {status}" for status, count in tally.items()]
        if broken:
            totals.append(f"{len(broken)} not loaded")
        print(", ".join(totals))
    return 1 if broken or counts["failed"] else 0


def _unchecked(waiting: Implementation) -> Result:
    """An implementation whose operator was not found: a fault, unless its library is missing."""
    which = waiting.operator, waiting.name, waiting.backend
    package, dot, _ = waiting.operator.partition(".")
    if dot and package not in sys.modules:
        return Result(*which, "skipped", detail=f"{package} is not installed")
    way_out = "give --import with the module that defines it"
    reason = unknown("operator", waiting.operator, operators(), way_out)
    return Result(*which, "failed", detail=reason)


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
    listed = passed if len(passed) <= _MAX_PASSES_LISTED else []
    for result in listed + failed:
        print(result)
