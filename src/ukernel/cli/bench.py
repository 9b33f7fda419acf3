"""Check and time every row that matches a problem, beside the reference.

What is not given comes from the operator's own cases. A row that gives
a wrong result is not timed, and makes the exit status 1.

examples:
  ukernel bench exp
  ukernel bench tanh --sizes 16:1000000
  ukernel bench sigmoid --dtype float16 --size 4194304 --threads 4
  ukernel bench add --dtype qint8 --shape 1000,3 --shape 3
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ukernel.cli.console import positive, print_json
from ukernel.cli.figures import HEADINGS, figures
from ukernel.cli.problems import add_operator, add_problem_options, add_sizes_option, case_from
from ukernel.core.errors import ValidationError
from ukernel.registry.cases import Case
from ukernel.registry.implementations import REFERENCE
from ukernel.registry.policy import current_policy, use
from ukernel.reporting import aligned, wrapped
from ukernel.testing.lookup import find_operator
from ukernel.testing.probing import for_timing
from ukernel.testing.samples import AnyOperator, of_size, open_dimensions, problem_of
from ukernel.tuning.problems import at_sizes, contenders
from ukernel.tuning.progress import with_progress
from ukernel.tuning.timing import race


@dataclass
class _Entrant:
    kernel: str
    backend: str
    seconds: float | None
    error: str | None


@dataclass
class _Outcome:
    """The times at one size. `faster` has the rows that clearly beat the chosen one, best first.

    `fastest` has the rows that no other clearly beats, in the table's order.
    """

    problem: str
    elements: int
    threads: int
    chosen: str
    faster: list[str]
    fastest: list[str]
    tunable: bool
    rows: list[_Entrant]

    @property
    def seconds(self) -> dict[str, float]:
        return {row.kernel: row.seconds for row in self.rows if row.seconds is not None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator(parser)
    add_problem_options(parser)
    add_sizes_option(parser)
    parser.add_argument("--threads", metavar="N", type=positive, default=1, help="default: 1")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator)
    cases = _sized(operator, case_from(operator, args), args.sizes)
    with use(threads=args.threads):
        each = (_time(operator, case, args.kernel) for case in cases)
        outcomes = list(with_progress(each, len(cases), "timing"))
    errors = {f"{r.kernel} ({r.backend})": r.error for o in outcomes for r in o.rows if r.error}
    if args.json and args.sizes:
        print_json({"sizes": list(map(asdict, outcomes)), "crossings": _crossings(outcomes)})
    elif args.json:
        print_json(asdict(outcomes[0]))
    else:
        print(*(_by_size(outcomes) if args.sizes else _by_row(outcomes[0])), sep="\n")
        print("* is the row chosen. Each row timed agrees with the reference.")
        for remark in _remarks(outcomes, operator.name, is_pinned=args.kernel is not None):
            print(*wrapped("", remark), sep="\n")
        for row, error in errors.items():
            print(f"{row} FAILED: {error}")
    return 1 if errors else 0


def _sized(operator: AnyOperator, case: Case, sizes: Sequence[int] | None) -> list[Case]:
    if sizes is None:
        return [for_timing(operator, case)]
    if not open_dimensions(operator, case):
        raise ValidationError(f"{problem_of(operator, case)} leaves no size for --sizes to vary")
    # If it is valid at no size, the smallest is refused in the operator's own words.
    return list(at_sizes(operator, case, sizes).values()) or [of_size(operator, case, sizes[0])]


def _time(operator: AnyOperator, case: Case, pin: str | None) -> _Outcome:
    problem, policy = problem_of(operator, case), current_policy()
    why = operator.select(problem, policy, pin).explanation()
    if not why.chosen and pin is None:
        raise ValidationError(f"no row can run {why.problem}; 'ukernel explain' says why")
    if not why.chosen:
        raise ValidationError(why.reason)
    matching = {
        REFERENCE,
        *(v.name for v in why.verdicts if v.status not in ("rejected", "excluded")),
    }
    rows = [row for row in operator.implementations(policy) if row.name in matching]
    timings, errors = race(operator, case, rows)
    seconds = {name: timing.best for name, timing in timings.items()}
    ranked = sorted(seconds, key=seconds.__getitem__) if why.chosen in timings else []
    faster = [name for name in ranked if timings[name].beats(timings[why.chosen])]
    return _Outcome(
        problem=why.problem,
        elements=problem.size or 0,
        threads=policy.threads,
        chosen=why.chosen,
        faster=faster,
        fastest=[
            k for k, own in timings.items() if not any(t.beats(own) for t in timings.values())
        ],
        tunable=any(row.name in faster for row in contenders(operator, problem)),
        rows=[_Entrant(r.name, r.backend, seconds.get(r.name), errors.get(r.name)) for r in rows],
    )


def _by_row(outcome: _Outcome) -> list[str]:
    table = [("  row", "backend", *HEADINGS)]
    for row in outcome.rows:
        if row.seconds is not None:
            label = f"{'*' if row.kernel == outcome.chosen else ' '} {row.kernel}"
            shown = figures(row.seconds, outcome.elements, outcome.seconds[REFERENCE])
            table.append((label, row.backend, *shown))
    return [f"{outcome.problem}, threads: {outcome.threads}", *aligned(table)]


def _by_size(outcomes: Sequence[_Outcome]) -> list[str]:
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.seconds))
    names.sort(key=REFERENCE.__eq__)

    def cell(outcome: _Outcome, name: str) -> str:
        seconds = outcome.seconds.get(name)
        time = "-" if seconds is None else f"{seconds * 1e6:,.2f}"
        return f"{time}{'*' if name == outcome.chosen else ' '}".rjust(max(len(name), 11))

    table = [[f"{'elements':>10}", *(name.rjust(11) for name in names), "fastest"]]
    table += [
        [f"{o.elements:10,}", *(cell(o, name) for name in names), leader]
        for o, leader in zip(outcomes, _leaders(outcomes), strict=True)
    ]
    last = outcomes[-1]
    return [f"{last.problem} and smaller, threads: {last.threads}, us/call", *aligned(table)]


def _leaders(outcomes: Sequence[_Outcome]) -> Iterator[str]:
    """The fastest row at each size. It keeps the title until it loses by more than the noise."""
    leader = ""
    for outcome in outcomes:
        leader = leader if leader in outcome.fastest else outcome.fastest[0]
        yield leader


def _crossings(outcomes: Sequence[_Outcome]) -> list[dict[str, Any]]:
    led = zip([outcome.elements for outcome in outcomes], _leaders(outcomes), strict=True)
    return [
        {"between": [smaller, larger], "below": below, "above": above}
        for (smaller, below), (larger, above) in itertools.pairwise(led)
        if below != above
    ]


def _remarks(outcomes: Sequence[_Outcome], operator: str, is_pinned: bool) -> Iterator[str]:
    for crossing in _crossings(outcomes):
        low, high = crossing["between"]
        rows = f"{crossing['above']} overtakes {crossing['below']}"
        yield f"{rows} between {low:,} and {high:,} elements."
    lost = [outcome for outcome in outcomes if outcome.faster]
    if not lost:
        return

    def ratio(outcome: _Outcome) -> float:
        return outcome.seconds[outcome.chosen] / outcome.seconds[outcome.faster[0]]

    worst = max(lost, key=ratio)
    where = f" at {len(lost)} of {len(outcomes)} sizes" if len(outcomes) > 1 else ""
    yield (
        f"The chosen row is not the fastest{where}: {worst.faster[0]} is {ratio(worst):.1f}x as "
        f"fast as {worst.chosen} at {worst.elements:,} elements."
    )
    if is_pinned:
        return
    if any(outcome.tunable for outcome in lost):
        yield f"To choose by measurement, run 'ukernel tune {operator}', with the same options."
    else:
        yield (
            "Tuning would not change that, because the policy rules the faster row out or its "
            "bits may differ."
        )
