"""Measuring one operator's rows over a range of sizes."""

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
from ukernel.registry.profile.measurements import Evidence, Measurement, SizeRange, Timing
from ukernel.registry.selection import is_built_in
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.testing import Subject
from ukernel.testing.samples import TYPICAL_SIZE, AnyOperator, open_dimensions, problem_of
from ukernel.tuning.problems import at_sizes, contenders, selection_by, thresholds, usual_sizes
from ukernel.tuning.timing import race

_LONGEST_CALL = 0.1  # seconds: the usual range of sizes ends once a row takes this long
_LONGEST_SIZE = 2  # or once a large size costs this many, as it may in the reference
_REFINEMENTS = 2  # each halves the gap in which two rows cross
_REACH = 2  # a size that the user gave speaks for those within this factor


class _Point(NamedTuple):
    problem: Problem
    implementations: list[Implementation]
    timings: dict[str, Timing]


@dataclass
class _Sweep:
    """One case's timings by size. If it `is_for_all`, the two at its ends speak for all beyond."""

    case: Case
    is_for_all: bool
    points: dict[int, _Point] = field(default_factory=dict)


class Contest:
    """One operator's rows. `faults` has, by name, why a row cannot win."""

    def __init__(self, operator: AnyOperator, cases: Sequence[Case]) -> None:
        """`cases` are those on which the conformance kit checks the rows."""
        self._operator, self._cases = operator, cases
        self._sweeps: list[_Sweep] = []
        self._passed, self._wrong = {REFERENCE}, set[str]()
        self.faults: dict[str, str] = {}

    def measure(self, case: Case, sizes: Sequence[int] | None) -> None:
        """Time a case at these sizes, or else at the usual ones."""
        operator = self._operator
        sweep = _Sweep(case, is_for_all=sizes is None and bool(open_dimensions(operator, case)))
        self._extend(sweep, sizes or usual_sizes(operator, case))
        if not sweep.points:
            raise ValidationError("it is valid at none of the sizes")
        for _ in range(_REFINEMENTS):
            pairs = itertools.pairwise(self._measurement(sweep).spans)
            crossings = [(a.size, b.size) for a, b in pairs if a.chosen != b.chosen]
            self._extend(sweep, [math.isqrt(a * b) for a, b in crossings])
        self._sweeps.append(sweep)

    def results(self) -> list[Measurement]:
        """A measurement for each case, in which only rows that pass the kit can win."""
        named = {
            implementation.name: implementation
            for implementation in self._operator.implementations()
        }
        while True:
            measurements = list(map(self._measurement, self._sweeps))
            # The kit takes longer than timing does, so a built-in row meets it only if it matters.
            leaders = {name for each in measurements for name in _leaders(each)} - self._passed
            if not leaders:
                return measurements
            for name in sorted(leaders):
                self._passes(named[name])

    def _extend(self, sweep: _Sweep, sizes: Iterable[int]) -> None:
        for size, case in at_sizes(self._operator, sweep.case, sizes).items():
            if size not in sweep.points:
                start = time.process_time()
                sweep.points[size] = point = self._point(case)
                is_slow = any(timing.best > _LONGEST_CALL for timing in point.timings.values())
                is_costly = size >= TYPICAL_SIZE and time.process_time() - start > _LONGEST_SIZE
                if sweep.is_for_all and (is_slow or is_costly):
                    return

    def _point(self, case: Case) -> _Point:
        problem = problem_of(self._operator, case)
        implementations = contenders(self._operator, problem)
        # The kit runs a row in another process, so one that crashes is never called in this one.
        fit = [
            implementation
            for implementation in implementations
            if is_built_in(implementation) or self._passes(implementation, case)
        ]
        timings, faults = race(self._operator, case, fit)
        self.faults |= faults
        self._wrong |= faults.keys()
        return _Point(problem, implementations, timings)

    def _passes(self, implementation: Implementation, *reaching: Case) -> bool:
        """`reaching` is a case that the row takes, which its own may not be."""
        if implementation.name not in self._passed and implementation.name not in self.faults:
            result = Subject(self._operator, implementation, [*self._cases, *reaching]).check()
            if result.status == "passed":
                self._passed.add(implementation.name)
            else:
                self.faults[implementation.name] = result.detail.partition("\n")[0]
                if result.trials:  # with none, it is only untested
                    self._wrong.add(implementation.name)
        return implementation.name not in self.faults

    def _measurement(self, sweep: _Sweep) -> Measurement:
        operator, threads = self._operator, current_policy().threads
        points = [sweep.points[size] for size in sorted(sweep.points)]
        implementations = {
            implementation.name: source_of(implementation, operator.__module__)
            for p in points
            for implementation in p.implementations
        }
        measurement = Measurement(
            operator=operator.name,
            cpu=outline_of_cpu(points[-1].problem.cpu),
            problem=outline_of_problem(points[-1].problem, operator.elementwise),
            threads=None if isinstance(operator, Dispatched) else threads,
            implementations=implementations,
            failed=frozenset(self._wrong & implementations.keys()),
            spans=self._spans(sweep),
        )

        def judged(span: SizeRange, point: _Point) -> SizeRange:
            evidence = Evidence(measurement, span.size, threads)
            selection = selection_by(operator, point.problem, evidence)
            first, implementation = selection.first_match, selection.implementation
            if first is None or implementation is None:
                return span
            return span._replace(
                first_match=first.name,
                winner=None if implementation is first else implementation.name,
            )

        return measurement._replace(spans=tuple(map(judged, measurement.spans, points)))

    def _spans(self, sweep: _Sweep) -> tuple[SizeRange, ...]:
        sizes, edges = sorted(sweep.points), thresholds(self._operator, sweep.case)
        inner = [_boundary(a, b, edges) for a, b in itertools.pairwise(sizes)]
        starts = [0 if sweep.is_for_all else sizes[0] // _REACH, *inner]
        stops = [*inner, None if sweep.is_for_all else sizes[-1] * _REACH + 1]

        def span(start: int, stop: int | None, size: int) -> SizeRange:
            timings = sweep.points[size].timings.items()
            return SizeRange(start, stop, size, {k: t for k, t in timings if k not in self.faults})

        return tuple(map(span, starts, stops, sizes))


def _leaders(measurement: Measurement) -> set[str]:
    """The rows that beat another somewhere, and so might be chosen under some policy."""
    return {
        name
        for span in measurement.spans
        for name, timing in span.timings.items()
        if name != span.first_match
        and (name == span.winner or any(map(timing.beats, span.timings.values())))
    }


def _boundary(smaller: int, larger: int, edges: Sequence[int]) -> int:
    """Where one size stops speaking and the next starts: at a row's threshold, or else midway."""
    midway = max(math.isqrt(smaller * larger), smaller + 1)
    return next((edge for edge in edges if smaller < edge <= larger), midway)
