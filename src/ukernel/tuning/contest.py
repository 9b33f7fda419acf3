"""Measuring one operator's implementations against each other, over a range of sizes."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.registry.cases import Case
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import current_policy
from ukernel.registry.profile.current import source_of
from ukernel.registry.profile.likeness import outline_of_cpu, outline_of_problem
from ukernel.registry.profile.measurements import REACH, Evidence, Measurement, SizeRange, Timing
from ukernel.registry.selection import is_built_in
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.testing import Subject
from ukernel.testing.samples import TYPICAL_SIZE, AnyOperator, open_dimensions, problem_of
from ukernel.tuning.problems import at_sizes, contenders, selection_by, thresholds, usual_sizes
from ukernel.tuning.timing import race

# The usual range of sizes ends early once one call takes this long, or one large size does in all.
_MAX_SECONDS_PER_CALL, _MAX_SECONDS_PER_SIZE = 0.1, 2
_REFINEMENTS = 2  # each halves the gap in which two implementations cross


class _Point(NamedTuple):
    """The problem at one size, the implementations that contend for it, and the times of some."""

    problem: Problem
    contenders: list[Implementation]
    timings: dict[str, Timing]


@dataclass
class _Sweep:
    """One case's timings by size. If it `is_open_ended`, its ends speak for all sizes beyond."""

    case: Case
    is_open_ended: bool
    points: dict[int, _Point] = field(default_factory=dict)


class Contest:
    """Times one operator's implementations. `faults` says, by name, why one cannot win."""

    def __init__(self, operator: AnyOperator, cases: Sequence[Case]) -> None:
        """`cases` are those on which the conformance kit checks the implementations."""
        self._operator, self._cases = operator, cases
        self._sweeps: list[_Sweep] = []
        self._passed = {REFERENCE}
        #: Those that gave a wrong result, as opposed to those that no trial could check.
        self._failed: set[str] = set()
        self.faults: dict[str, str] = {}

    def measure(self, case: Case, sizes: Sequence[int] | None) -> None:
        """Time a case at these sizes, or else at the usual ones."""
        operator = self._operator
        sweep = _Sweep(case, is_open_ended=sizes is None and bool(open_dimensions(operator, case)))
        self._extend(sweep, sizes or usual_sizes(operator, case))
        if not sweep.points:
            raise ValidationError("it is valid at none of the sizes")
        for _ in range(_REFINEMENTS):
            pairs = itertools.pairwise(self._measurement(sweep).spans)
            crossings = [(a.size, b.size) for a, b in pairs if a.chosen != b.chosen]
            self._extend(sweep, [math.isqrt(a * b) for a, b in crossings])
        self._sweeps.append(sweep)

    def results(self) -> list[Measurement]:
        """A measurement for each case, in which only implementations that pass the kit can win."""
        by_name = {each.name: each for each in self._operator.implementations()}
        while True:
            measurements = list(map(self._measurement, self._sweeps))
            # The kit takes longer than timing does, so it checks a built-in one only if that leads.
            unchecked = {name for each in measurements for name in _leaders(each)} - self._passed
            if not unchecked:
                return measurements
            for name in sorted(unchecked):
                self._passes_the_kit(by_name[name])

    def _extend(self, sweep: _Sweep, sizes: Iterable[int]) -> None:
        for size, case in at_sizes(self._operator, sweep.case, sizes).items():
            if size in sweep.points:
                continue
            start = time.process_time()
            sweep.points[size] = point = self._point(case)
            seconds = time.process_time() - start
            is_slow = any(each.best > _MAX_SECONDS_PER_CALL for each in point.timings.values())
            is_costly = size >= TYPICAL_SIZE and seconds > _MAX_SECONDS_PER_SIZE
            if sweep.is_open_ended and (is_slow or is_costly):
                return

    def _point(self, case: Case) -> _Point:
        problem = problem_of(self._operator, case)
        matching = contenders(self._operator, problem)
        # The kit works in another process, so one that crashes is never called in this one.
        safe = [each for each in matching if is_built_in(each) or self._passes_the_kit(each, case)]
        timings, faults, _ = race(self._operator, case, safe)
        self.faults |= faults
        self._failed |= faults.keys()
        return _Point(problem, matching, timings)

    def _passes_the_kit(self, implementation: Implementation, *more_cases: Case) -> bool:
        """`more_cases` are known to reach the implementation, which the operator's own may not."""
        name = implementation.name
        if name not in self._passed and name not in self.faults:
            cases = [*self._cases, *more_cases]
            result = Subject(self._operator, implementation, cases, varies_defaults=False).check()
            if result.status == "passed":
                self._passed.add(name)
            else:
                self.faults[name] = result.detail.partition("\n")[0]
                if result.trials:
                    self._failed.add(name)
        return name not in self.faults

    def _measurement(self, sweep: _Sweep) -> Measurement:
        operator, threads = self._operator, current_policy().threads
        points = [sweep.points[size] for size in sorted(sweep.points)]
        took_part = [each for point in points for each in point.contenders]
        sources = {each.name: source_of(each, operator.__module__) for each in took_part}
        measurement = Measurement(
            operator=operator.name,
            cpu=outline_of_cpu(points[-1].problem.cpu),
            problem=outline_of_problem(points[-1].problem, operator.elementwise),
            threads=None if isinstance(operator, Dispatched) else threads,
            implementations=sources,
            failed=frozenset(self._failed & sources.keys()),
            spans=self._spans(sweep),
        )

        def with_its_winner(span: SizeRange, point: _Point) -> SizeRange:
            evidence = Evidence(measurement, span.size, threads)
            selection = selection_by(operator, point.problem, evidence)
            first, chosen = selection.first_match, selection.implementation
            if first is None or chosen is None:
                return span
            winner = None if chosen is first else chosen.name
            return span._replace(first_match=first.name, winner=winner)

        return measurement._replace(spans=tuple(map(with_its_winner, measurement.spans, points)))

    def _spans(self, sweep: _Sweep) -> tuple[SizeRange, ...]:
        """The range of sizes that each point speaks for."""
        sizes, edges = sorted(sweep.points), thresholds(self._operator, sweep.case)
        inner = [_boundary(a, b, edges) for a, b in itertools.pairwise(sizes)]
        starts = [0 if sweep.is_open_ended else sizes[0] // REACH, *inner]
        stops = [*inner, None if sweep.is_open_ended else sizes[-1] * REACH + 1]

        def span(start: int, stop: int | None, size: int) -> SizeRange:
            point = sweep.points[size]
            timings = {name: t for name, t in point.timings.items() if name not in self.faults}
            core = tuple(length or 0 for length in self._operator.core_sizes(point.problem))
            return SizeRange(start, stop, size, timings, core=core)

        return tuple(map(span, starts, stops, sizes))


def _leaders(measurement: Measurement) -> set[str]:
    """The implementations that beat another somewhere, and so may be chosen under some policy."""
    return {
        name
        for span in measurement.spans
        for name, timing in span.timings.items()
        if name != span.first_match
        and (name == span.winner or any(map(timing.beats, span.timings.values())))
    }


def _boundary(smaller: int, larger: int, edges: Sequence[int]) -> int:
    """Where one size stops speaking and the next starts: at a selector's threshold, or midway."""
    midway = max(math.isqrt(smaller * larger), smaller + 1)
    return next((edge for edge in edges if smaller < edge <= larger), midway)
