"""How long implementations took on one kind of problem, and which of them that makes the winner."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ukernel.core.problem import Problem
from ukernel.registry.implementations import BUILT_IN, Implementation
from ukernel.registry.profile.likeness import (
    CpuOutline,
    Json,
    ProblemOutline,
    is_the_same_cpu,
    outline_of_problem,
)

#: A timing speaks for sizes within this factor of its own.
REACH = 2

_MARGIN = 1.1  # times vary by this much from one process to the next, however steady within one
_MIN_GAIN = 1e-7  # seconds: telling one more range of sizes apart can cost a call this much
_MIN_THREADED = 5e-6  # seconds: work that is over sooner is done on one thread


class Timing(NamedTuple):
    """Seconds per call, over several rounds. The gap between the two is the noise."""

    best: float
    median: float

    def beats(self, other: "Timing", handicap: float = 1.0) -> bool:
        """Whether this one's median round is well ahead of the other's best."""
        return self.median * _MARGIN * handicap + _MIN_GAIN < other.best


class SizeRange(NamedTuple):
    """Timings at one `size`, which stand for those from `start` up to, but not including, `stop`.

    `first_match` and `winner` record what the tuner saw. Selection goes by the timings. `core` has
    the sizes of the timed problem's core dimensions. Releases up to 0.3.0 did not record them.
    """

    start: int
    stop: int | None
    size: int
    timings: Mapping[str, Timing]
    first_match: str | None = None
    winner: str | None = None
    core: tuple[int, ...] = ()

    @property
    def chosen(self) -> str | None:
        """The implementation that the tuner saw selected."""
        return self.winner or self.first_match


class Source(NamedTuple):
    """Where an implementation came from."""

    backend: str
    version: str


class Measurement(NamedTuple):
    """One entry of a profile. Its `spans` adjoin, and go from small sizes to large.

    `threads` is `None` for a dispatched function, whose work ukernel does not divide. The
    implementations in `failed` gave a wrong result, so any that was timed beats them.
    """

    operator: str
    cpu: CpuOutline
    problem: ProblemOutline
    threads: int | None
    implementations: Mapping[str, Source]
    failed: frozenset[str]
    spans: tuple[SizeRange, ...]

    def covers(self, size: int | None) -> bool:
        """Whether this speaks for a size. To speak for an unknown one, it must speak for all."""
        start, stop = self.spans[0].start, self.spans[-1].stop
        if size is None:
            return start == 0 and stop is None
        return (start == 0 or start <= size) and (stop is None or size < stop)

    def for_core_sizes(self, core: Sequence[int | None], size: int | None) -> "Measurement | None":
        """The part of this that speaks for a problem with such core dimensions, if any does.

        A problem of known size must be like the one that was timed for its size. One of unknown
        size gets all the spans that are like it.
        """
        if size is None:
            spans = tuple(span for span in self.spans if self._is_like(span, core, span.size))
            return self._replace(spans=spans) if spans else None
        span = self.spans[bisect.bisect(self.spans, size, lo=1, key=lambda span: span.start) - 1]
        return self if self._is_like(span, core, size) else None

    def _is_like(self, span: SizeRange, core: Sequence[int | None], size: int) -> bool:
        """Whether each known core dimension is within a factor of two of the one that was timed.

        One that grew with the size during tuning may differ further, by as much as the size does.
        That is how the first and the last span speak for the sizes beyond them.
        """
        ends = self.spans[0].core, self.spans[-1].core
        for length, timed, first, last in zip(core, span.core, *ends, strict=False):
            if length is None:
                continue
            if length > REACH * timed and (first == last or length * span.size > timed * size):
                return False
            if REACH * length < timed and (first == last or length * span.size < timed * size):
                return False
        return True

    def has_judged(self, name: str) -> bool:
        """Whether the named implementation either failed, or passed and was timed."""
        is_timed = any(name in span.timings for span in self.spans)
        return name in self.implementations and (is_timed or name in self.failed)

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
                lines.append(f"{sizes}: {winner}, {_figures(winner, first, spans)}")
        return lines


class _Operator(Protocol):
    """What the likeness of two problems depends on, of a `Selectable`."""

    elementwise: bool

    def core_sizes(self, problem: Problem) -> tuple[int | None, ...]: ...


class Evidence(NamedTuple):
    """A measurement, as it bears on a problem of this size that may use this many threads.

    `heir` names a built-in implementation that has been given the times of its predecessors.
    """

    measurement: Measurement
    size: int | None
    threads: int
    heir: str = ""

    @classmethod
    def among(
        cls, measured: Sequence[Measurement], problem: Problem, operator: _Operator, threads: int
    ) -> "Evidence | None":
        """The newest measurement of a like problem, on the nearest number of threads."""
        if not measured or problem.not_plain:
            return None
        outline = outline_of_problem(problem, operator.elementwise)
        here = [each for each in measured if is_the_same_cpu(each.cpu, problem.cpu)]
        alike = [each for each in here if each.problem == outline]
        for each in sorted(alike, key=lambda each: each.thread_ratio(threads)):
            if not each.covers(problem.size):
                continue
            if not each.spans[0].core:
                return cls(each, problem.size, threads)
            if part := each.for_core_sizes(operator.core_sizes(problem), problem.size):
                return cls(part, problem.size, threads)
        return None

    def inherited_by(self, heir: Implementation, present: Sequence[Implementation]) -> "Evidence":
        """This evidence, with the built-in times passed on to today's first built-in match.

        A later release may serve a problem by an implementation that was not timed on it. That is
        taken to be as fast as the built-in one that was, so that the upgrade does not undo a win.
        But nothing passes down from a faster backend's implementation that is still `present`: the
        policy or the machine has ruled that one out, and the heir is only its fallback.
        """
        measurement = self.measurement
        faster_backends = BUILT_IN[BUILT_IN.index(heir.backend) + 1 :]
        ruled_out = {each.name for each in present if each.backend in faster_backends}
        predecessors = {
            name
            for name, source in measurement.implementations.items()
            if source.backend in BUILT_IN
        }
        predecessors -= ruled_out | measurement.failed

        def with_the_heir(span: SizeRange) -> SizeRange:
            times = [timing for name, timing in span.timings.items() if name in predecessors]
            if heir.name in span.timings or not times:
                return span
            return span._replace(timings={**span.timings, heir.name: min(times)})

        spans = tuple(map(with_the_heir, measurement.spans))
        if spans == measurement.spans:
            return self
        return self._replace(measurement=measurement._replace(spans=spans), heir=heir.name)

    def ever_beats(self, rival: Implementation, other: Implementation) -> bool:
        """Whether `rival` is clearly faster than the other at some size."""
        return any(self._beats(rival, other, span) for span in self.measurement.spans)

    def winner(
        self, first_match: Implementation, rivals: Sequence[Implementation]
    ) -> Implementation:
        """The implementation to use. Of rivals that are about equally fast, it is the earliest."""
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
        """The times that decided, in words."""
        spans = list(self.measurement.spans)
        if self.size is not None:
            spans = [span for span in spans if span.start <= self.size][-1:]
        note = (
            ", as timed on an earlier built-in implementation" if winner.name == self.heir else ""
        )
        return _figures(winner.name, loser.name, spans) + note

    def _winner(
        self,
        first_match: Implementation,
        rivals: Sequence[Implementation],
        spans: Sequence[SizeRange],
    ) -> Implementation:
        def is_better(one: Implementation, other: Implementation) -> bool:
            wins = any(self._beats(one, other, span) for span in spans)
            return wins and not any(self._beats(other, one, span) for span in spans)

        better = [rival for rival in rivals if is_better(rival, first_match)]
        unbeaten = (one for one in better if not any(is_better(other, one) for other in better))
        return next(unbeaten, first_match)

    def _beats(self, one: Implementation, other: Implementation, span: SizeRange) -> bool:
        ours, theirs = span.timings.get(one.name), span.timings.get(other.name)
        if ours is None or one.name in self.measurement.failed:
            return False
        if theirs is None:
            return other.name in self.measurement.failed
        if theirs.best < _MIN_THREADED:
            return ours.beats(theirs)
        return ours.beats(theirs, handicap=self.measurement.thread_ratio(self.threads))


def duration(seconds: float) -> str:
    """A time to three figures, with its unit."""
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]
    scale, unit = next((pair for pair in units if seconds >= 0.9995 * pair[0]), units[-1])
    return f"{seconds / scale:.3g} {unit}"


def _figures(winner: str, loser: str, spans: Sequence[SizeRange]) -> str:
    """Two implementations' times, in the span where they are furthest apart."""
    both = [span for span in spans if {winner, loser} <= span.timings.keys()]
    if not both:
        return f"since {loser} failed the conformance kit"
    span = max(both, key=lambda span: span.timings[loser].best / span.timings[winner].best)
    ours, theirs = (duration(span.timings[name].best) for name in (winner, loser))
    core = f" (core sizes {', '.join(map(str, span.core))})" if span.core else ""
    return f"{ours} against {theirs} for {loser} at {span.size:,} elements{core}"


def _sizes(start: int, stop: int | None) -> str:
    if stop is None:
        return f"from {start:,} elements" if start else "any size"
    return f"{start:,} to {stop - 1:,} elements"


def _shown(outline: Json) -> str:
    if isinstance(outline, dict):
        return f"<{' '.join(map(str, outline.values()))}>"
    return str(outline)
