"""Measuring one operator's rows over a range of sizes."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.registry.implementations import REFERENCE, Row
from ukernel.registry.policy import current_policy
from ukernel.registry.profile.current import source_of
from ukernel.registry.profile.likeness import outline_of_cpu, outline_of_problem
from ukernel.registry.profile.measurements import Evidence, Measurement, Span, Timing
from ukernel.registry.selection import is_built_in
from ukernel.runtime.cases import Case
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
    rows: list[Row]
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
        named = {row.name: row for row in self._operator.rows()}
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
        rows = contenders(self._operator, problem)
        # The kit runs a row in another process, so one that crashes is never called in this one.
        fit = [row for row in rows if is_built_in(row) or self._passes(row, case)]
        timings, faults = race(self._operator, case, fit)
        self.faults |= faults
        self._wrong |= faults.keys()
        return _Point(problem, rows, timings)

    def _passes(self, row: Row, *reaching: Case) -> bool:
        """`reaching` is a case that the row takes, which its own may not be."""
        if row.name not in self._passed and row.name not in self.faults:
            result = Subject(self._operator, row, [*self._cases, *reaching]).check()
            if result.status == "passed":
                self._passed.add(row.name)
            else:
                self.faults[row.name] = result.detail.partition("\n")[0]
                if result.trials:  # with none, it is only untested
                    self._wrong.add(row.name)
        return row.name not in self.faults

    def _measurement(self, sweep: _Sweep) -> Measurement:
        operator, threads = self._operator, current_policy().threads
        points = [sweep.points[size] for size in sorted(sweep.points)]
        rows = {row.name: source_of(row, operator.__module__) for p in points for row in p.rows}
        measurement = Measurement(
            operator=operator.name,
            cpu=outline_of_cpu(points[-1].problem.cpu),
            problem=outline_of_problem(points[-1].problem, operator.elementwise),
            threads=None if isinstance(operator, Dispatched) else threads,
            rows=rows,
            failed=frozenset(self._wrong & rows.keys()),
            spans=self._spans(sweep),
        )

        def judged(span: Span, point: _Point) -> Span:
            evidence = Evidence(measurement, span.size, threads)
            selection = selection_by(operator, point.problem, evidence)
            first, row = selection.first_match, selection.row
            if first is None or row is None:
                return span
            return span._replace(first_match=first.name, winner=None if row is first else row.name)

        return measurement._replace(spans=tuple(map(judged, measurement.spans, points)))

    def _spans(self, sweep: _Sweep) -> tuple[Span, ...]:
        sizes, edges = sorted(sweep.points), thresholds(self._operator, sweep.case)
        inner = [_boundary(a, b, edges) for a, b in itertools.pairwise(sizes)]
        starts = [0 if sweep.is_for_all else sizes[0] // _REACH, *inner]
        stops = [*inner, None if sweep.is_for_all else sizes[-1] * _REACH + 1]

        def span(start: int, stop: int | None, size: int) -> Span:
            timings = sweep.points[size].timings.items()
            return Span(start, stop, size, {k: t for k, t in timings if k not in self.faults})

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
