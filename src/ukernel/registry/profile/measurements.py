"""How long rows took on one kind of problem, and what follows from that."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ukernel.core.problem import Problem
from ukernel.registry.implementations import Implementation
from ukernel.registry.profile.likeness import is_the_same_cpu, outline_of_problem

_MARGIN = 1.1  # times vary by this much from one process to the next, however steady within one
_LEAST_GAIN = 1e-7  # seconds: telling one more range of sizes apart can cost a call this much
_NEVER_SHARED = 5e-6  # seconds: work that is over so soon is done on one thread


class Timing(NamedTuple):
    """Seconds per call, over several rounds. The gap between the two is the noise."""

    best: float
    median: float

    def beats(self, other: "Timing", handicap: float = 1.0) -> bool:
        """Whether a middling round of this one is well ahead of the other's best."""
        return self.median * _MARGIN * handicap + _LEAST_GAIN < other.best


class SizeRange(NamedTuple):
    """Timings at one `size`, which stand for those from `start` up to, but not including, `stop`.

    `first_match` and `winner` record what the tuner saw. Selection goes by the timings.
    """

    start: int
    stop: int | None
    size: int
    timings: Mapping[str, Timing]
    first_match: str | None = None
    winner: str | None = None

    @property
    def chosen(self) -> str | None:
        """The row that the tuner saw selected."""
        return self.winner or self.first_match


class Source(NamedTuple):
    """Where a row came from."""

    backend: str
    version: str


class Measurement(NamedTuple):
    """One entry of a profile. Its `spans` adjoin, and go from small to large.

    `threads` is `None` for a dispatched function, whose work ukernel does not share out. The rows
    in `failed` gave a wrong result, so any row that was timed beats them.
    """

    operator: str
    cpu: Mapping[str, Any]
    problem: Mapping[str, Any]
    threads: int | None
    implementations: Mapping[str, Source]
    failed: frozenset[str]
    spans: tuple[SizeRange, ...]

    def covers(self, size: int | None) -> bool:
        """Whether this speaks for that size. To speak for an unknown one, it must for all."""
        start, stop = self.spans[0].start, self.spans[-1].stop
        if size is None:
            return start == 0 and stop is None
        return (start == 0 or start <= size) and (stop is None or size < stop)

    def thread_ratio(self, threads: int) -> float:
        """The most by which running on this many threads could change the ratio of two times."""
        measured = self.threads or threads
        return max(measured, threads) / min(measured, threads)

    def __str__(self) -> str:
        params = [f"{name}={_shown(value)}" for name, value in self.problem["params"].items()]
        outputs = ", ".join(self.problem["outputs"])
        call = f"{self.operator}({', '.join([*self.problem['inputs'], *params])})"
        return f"{call} -> {outputs}" if outputs else call

    def wins(self) -> list[str]:
        """A line for each range of sizes in which the tuner saw the first match lose."""
        lines = []
        for (first, winner), group in itertools.groupby(
            self.spans, lambda span: (span.first_match, span.winner)
        ):
            if first and winner:
                spans = list(group)
                sizes = _sizes(spans[0].start, spans[-1].stop)
                lines.append(f"{sizes}: {winner}, {self.figures(winner, first, spans)}")
        return lines

    def figures(self, winner: str, loser: str, spans: Sequence[SizeRange]) -> str:
        """Two rows' times, in the span where they are furthest apart."""
        both = [span for span in spans if {winner, loser} <= span.timings.keys()]
        if not both:
            return f"since {loser} failed the conformance kit"
        span = max(both, key=lambda span: span.timings[loser].best / span.timings[winner].best)
        ours, theirs = (duration(span.timings[name].best) for name in (winner, loser))
        return f"{ours} against {theirs} for {loser} at {span.size:,} elements"


class Evidence(NamedTuple):
    """A measurement, as it bears on a problem of this size that may use this many threads."""

    measurement: Measurement
    size: int | None
    threads: int

    @classmethod
    def among(
        cls, measured: Sequence[Measurement], problem: Problem, is_elementwise: bool, threads: int
    ) -> "Evidence | None":
        """The first that is of a like problem, and of the nearest number of threads."""
        if not measured or problem.not_plain:
            return None
        outline = outline_of_problem(problem, is_elementwise)
        here = [each for each in measured if is_the_same_cpu(each.cpu, problem.cpu)]
        alike = [each for each in here if each.problem == outline]
        for each in sorted(alike, key=lambda each: each.thread_ratio(threads)):
            if each.covers(problem.size):
                return cls(each, problem.size, threads)
        return None

    def ever_beats(self, implementation: Implementation, other: Implementation) -> bool:
        """Whether `row` is clearly faster at some size."""
        spans = (
            self.measurement.spans
            if implementation.name in self.measurement.implementations
            else ()
        )
        return any(self._beats(implementation, other, span) for span in spans)

    def winner(
        self, first_match: Implementation, rivals: Sequence[Implementation]
    ) -> Implementation:
        """The row to use. Of rivals that are about equally fast, that is the earliest."""
        spans = self.measurement.spans
        if self.size is None:
            return self._winner(first_match, rivals, spans)
        winners = [self._winner(first_match, rivals, [span]) for span in spans]
        # A comparison of the size becomes a guard, so there is one only where the winner changes.
        for (winner, following), span in zip(itertools.pairwise(winners), spans[1:], strict=True):
            if following is not winner and self.size < span.start:
                return winner
        return winners[-1]

    def figures(self, winner: Implementation, loser: Implementation) -> str:
        """The times that decided."""
        spans = list(self.measurement.spans)
        if self.size is not None:
            spans = [span for span in spans if span.start <= self.size][-1:]
        return self.measurement.figures(winner.name, loser.name, spans)

    def _winner(
        self,
        first_match: Implementation,
        rivals: Sequence[Implementation],
        spans: Sequence[SizeRange],
    ) -> Implementation:
        def is_better(implementation: Implementation, other: Implementation) -> bool:
            wins = any(self._beats(implementation, other, span) for span in spans)
            return wins and not any(self._beats(other, implementation, span) for span in spans)

        better = [
            implementation for implementation in rivals if is_better(implementation, first_match)
        ]
        unbeaten = (
            implementation
            for implementation in better
            if not any(is_better(other, implementation) for other in better)
        )
        return next(unbeaten, first_match)

    def _beats(
        self, implementation: Implementation, other: Implementation, span: SizeRange
    ) -> bool:
        ours, theirs = span.timings.get(implementation.name), span.timings.get(other.name)
        if ours is None or implementation.name in self.measurement.failed:
            return False
        if theirs is None:
            return other.name in self.measurement.failed
        may_be_shared = theirs.best >= _NEVER_SHARED
        return ours.beats(
            theirs, self.measurement.thread_ratio(self.threads) if may_be_shared else 1
        )


def duration(seconds: float) -> str:
    """A time to three figures, with its unit."""
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]
    scale, unit = next((pair for pair in units if seconds >= 0.9995 * pair[0]), units[-1])
    return f"{seconds / scale:.3g} {unit}"


def _sizes(start: int, stop: int | None) -> str:
    if stop is None:
        return f"from {start:,} elements" if start else "any size"
    return f"{start:,} to {stop - 1:,} elements"


def _shown(outline: Any) -> str:
    if isinstance(outline, dict):
        return f"<{' '.join(map(str, outline.values()))}>"
    return str(outline)
