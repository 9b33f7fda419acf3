"""Check and time every implementation that matches a problem, beside the reference.

What is not given comes from the operator's own cases. An implementation
that gives a wrong result is not timed, and makes the exit status 1.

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
from typing import TypedDict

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

_CAN_RUN = ("chosen", "outranked", "not preferred")
_COLUMN_WIDTH = 11


@dataclass
class _Entrant:
    """One implementation's time. It has none if it was wrong, or returned `NotImplemented`."""

    kernel: str
    backend: str
    seconds: float | None
    error: str | None
    declined: bool


@dataclass
class _Outcome:
    """The times at one size. The fields are the keys of the JSON, so `rows` keeps that name.

    `faster` has the implementations that clearly beat the chosen one, best first. `fastest` has
    those that no other clearly beats, in the table's order.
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
        return {each.kernel: each.seconds for each in self.rows if each.seconds is not None}


class _Crossing(TypedDict):
    """Two sizes between which the fastest implementation changes."""

    between: list[int]
    below: str
    above: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_operator(parser)
    add_problem_options(parser)
    add_sizes_option(parser)
    parser.add_argument("--threads", metavar="N", type=positive, default=1, help="default: 1")


def run(args: argparse.Namespace) -> int:
    operator = find_operator(args.operator)
    cases = _sized(operator, case_from(operator, args), args.sizes)
    with use(threads=args.threads):
        timing = (_time(operator, case, args.kernel) for case in cases)
        outcomes = list(with_progress(timing, len(cases), "timing"))
    entrants = [each for outcome in outcomes for each in outcome.rows]
    if args.json and args.sizes:
        print_json({"sizes": list(map(asdict, outcomes)), "crossings": _crossings(outcomes)})
    elif args.json:
        print_json(asdict(outcomes[0]))
    else:
        print(*(_by_size(outcomes) if args.sizes else _by_implementation(outcomes[0])), sep="\n")
        print("* marks the one chosen. Each that was timed agrees with the reference.")
        for remark in _remarks(outcomes, operator.name, is_pinned=args.kernel is not None):
            print(*wrapped("", remark), sep="\n")
        _print_those_without_a_time(entrants)
    return 1 if any(each.error for each in entrants) else 0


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
    if not why.chosen:
        unpinned = f"no implementation can run {why.problem}; 'ukernel explain' says why"
        raise ValidationError(unpinned if pin is None else why.reason)
    names = {REFERENCE, *(each.name for each in why.verdicts if each.status in _CAN_RUN)}
    matching = [each for each in operator.implementations(policy) if each.name in names]
    timings, errors, declined = race(operator, case, matching)
    seconds = {name: timing.best for name, timing in timings.items()}
    ranked = sorted(seconds, key=seconds.__getitem__) if why.chosen in timings else []
    faster = [name for name in ranked if timings[name].beats(timings[why.chosen])]
    beaten = {name for name in timings if any(x.beats(timings[name]) for x in timings.values())}
    return _Outcome(
        problem=why.problem,
        elements=problem.size or 0,
        threads=policy.threads,
        chosen=why.chosen,
        faster=faster,
        fastest=[name for name in timings if name not in beaten],
        tunable=any(each.name in faster for each in contenders(operator, problem)),
        rows=[
            _Entrant(x.name, x.backend, seconds.get(x.name), errors.get(x.name), x.name in declined)
            for x in matching
        ],
    )


def _by_implementation(outcome: _Outcome) -> list[str]:
    table = [("  implementation", "backend", *HEADINGS)]
    for each in outcome.rows:
        if each.seconds is not None:
            mark = "*" if each.kernel == outcome.chosen else " "
            shown = figures(each.seconds, outcome.elements, outcome.seconds[REFERENCE])
            table.append((f"{mark} {each.kernel}", each.backend, *shown))
    return [f"{outcome.problem}, threads: {outcome.threads}", *aligned(table)]


def _by_size(outcomes: Sequence[_Outcome]) -> list[str]:
    names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.seconds))
    names.sort(key=lambda name: name == REFERENCE)

    def cell(outcome: _Outcome, name: str) -> str:
        seconds = outcome.seconds.get(name)
        time = "-" if seconds is None else f"{seconds * 1e6:,.2f}"
        mark = "*" if name == outcome.chosen else " "
        return f"{time}{mark}".rjust(max(len(name), _COLUMN_WIDTH))

    table = [[f"{'elements':>10}", *(name.rjust(_COLUMN_WIDTH) for name in names), "fastest"]]
    for outcome, leader in zip(outcomes, _leaders(outcomes), strict=True):
        table.append([f"{outcome.elements:10,}", *(cell(outcome, name) for name in names), leader])
    last = outcomes[-1]
    return [f"{last.problem} and smaller, threads: {last.threads}, us/call", *aligned(table)]


def _print_those_without_a_time(entrants: Sequence[_Entrant]) -> None:
    """One line for each implementation, at however many sizes it had none."""
    lines = {}
    for each in entrants:
        if each.error:
            lines[each.kernel] = f"{each.kernel} ({each.backend}) FAILED: {each.error}"
        elif each.declined and each.kernel not in lines:
            lines[each.kernel] = f"{each.kernel} ({each.backend}) is not timed: it declined"
    for line in lines.values():
        print(line)


def _leaders(outcomes: Sequence[_Outcome]) -> Iterator[str]:
    """The fastest at each size. It keeps the title until it loses by more than the noise."""
    leader = ""
    for outcome in outcomes:
        leader = leader if leader in outcome.fastest else outcome.fastest[0]
        yield leader


def _crossings(outcomes: Sequence[_Outcome]) -> list[_Crossing]:
    led = zip([outcome.elements for outcome in outcomes], _leaders(outcomes), strict=True)
    return [
        {"between": [smaller, larger], "below": below, "above": above}
        for (smaller, below), (larger, above) in itertools.pairwise(led)
        if below != above
    ]


def _remarks(outcomes: Sequence[_Outcome], operator: str, is_pinned: bool) -> Iterator[str]:
    for crossing in _crossings(outcomes):
        low, high = crossing["between"]
        change = f"{crossing['above']} overtakes {crossing['below']}"
        yield f"{change} between {low:,} and {high:,} elements."
    lost = [outcome for outcome in outcomes if outcome.faster]
    if not lost:
        return

    def ratio(outcome: _Outcome) -> float:
        return outcome.seconds[outcome.chosen] / outcome.seconds[outcome.faster[0]]

    worst = max(lost, key=ratio)
    where = f" at {len(lost)} of {len(outcomes)} sizes" if len(outcomes) > 1 else ""
    yield (
        f"The chosen implementation is not the fastest{where}: {worst.faster[0]} is "
        f"{ratio(worst):.1f}x as fast as {worst.chosen} at {worst.elements:,} elements."
    )
    if is_pinned:
        return
    if any(outcome.tunable for outcome in lost):
        yield f"To choose by measurement, run 'ukernel tune {operator}', with the same options."
    else:
        yield (
            "Tuning would not change that, because the policy rules the faster one out or its "
            "bits may differ."
        )
