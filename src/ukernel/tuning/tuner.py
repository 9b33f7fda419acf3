"""`uk.tune`, and what it returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ukernel.core.errors import ValidationError, summary
from ukernel.registry.cases import Case
from ukernel.registry.profile.current import adopt, profile_path, read_profile
from ukernel.registry.profile.file_format import entry_for
from ukernel.registry.profile.measurements import Measurement
from ukernel.registry.selectable import Selectable, operators
from ukernel.testing.lookup import find_operator, import_for_waiting
from ukernel.testing.samples import AnyOperator, cases_of, problem_of
from ukernel.tuning.contest import Contest
from ukernel.tuning.problems import given_cases, has_a_choice, own_cases
from ukernel.tuning.progress import with_progress
from ukernel.tuning.saving import require_writable, save


@dataclass(repr=False)
class Tuning:
    """What `uk.tune` found. Print it, or take `as_dict()`.

    `faults` has, by operator and row, why a row could not win. `skipped` has, by problem, why it
    could not be timed.
    """

    path: Path
    measurements: list[Measurement] = field(default_factory=list)
    faults: dict[str, dict[str, str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """The same as plain data. `entries` are as in the profile."""
        entries = list(map(entry_for, self.measurements))
        return {
            "profile": str(self.path),
            "entries": entries,
            "faults": self.faults,
            "skipped": self.skipped,
        }

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        upsets = [each for each in self.measurements if each.wins()]
        for measurement in upsets:
            yield str(measurement)
            yield from (f"  {line}" for line in measurement.wins())
        for operator, faults in self.faults.items():
            yield from (
                f"{operator}: {implementation} FAILED: {fault}"
                for implementation, fault in faults.items()
            )
        yield from (f"skipped {problem}: {reason}" for problem, reason in self.skipped.items())
        if count := len(self.measurements):
            outcome = (
                f"the first match lost in {len(upsets)}" if upsets else "the first match stands"
            )
            yield f"Timed {count} kind{'s' * (count != 1)} of problem; {outcome}."
            yield f"Saved in {self.path}"
        elif not self.skipped:
            yield "Nothing to tune: no problem has two rows that a measurement may choose between."


def tune(
    operator: AnyOperator | str | None = None,
    cases: Iterable[Any] | None = None,
    *,
    sizes: Iterable[int] | None = None,
    progress: bool = True,
) -> Tuning:
    """Time the rows of one operator or of all, and from now on use those that are clearly faster.

    `cases` are the problems to time, as `uk.Case`s, in place of the operator's own. What they leave
    open is filled to each of `sizes`, or else to a range from 16 elements to four million. The
    results are saved in the profile after each operator. `progress` is shown on standard error.
    """
    counts = None if sizes is None else _checked(sizes)
    tuning = Tuning(profile_path())
    work = _work(operator, cases, tuning)
    if work:
        require_writable(tuning.path)
    steps = _steps(work, counts, tuning)
    if progress:
        steps = with_progress(steps, sum(len(job.timed) for job in work), "tuning")
    for _ in steps:
        pass
    return tuning


class _Job(NamedTuple):
    """An operator, the cases to time, and those to check its rows on."""

    operator: AnyOperator
    timed: list[Case]
    checked: list[Case]


def _work(operator: Any, cases: Iterable[Any] | None, tuning: Tuning) -> list[_Job]:
    if operator is None and cases is not None:
        raise ValidationError("cases= needs the operator that they are for")
    if not isinstance(operator, Selectable | str | None):
        raise ValidationError(f"wanted an operator or a dispatched function; given {operator!r}")
    chosen: Any = find_operator(operator) if isinstance(operator, str) else operator
    if cases is not None:
        given = given_cases(chosen, cases)
        timed = [case for case in given if has_a_choice(chosen, case)]
        return [_Job(chosen, timed, [*cases_of(chosen), *given])] if timed else []
    work = []
    if chosen is None:
        import_for_waiting()
    for each in operators().values() if chosen is None else [chosen]:
        try:
            own = cases_of(each)
            if timed := own_cases(each, every_dtype=chosen is not None):
                work.append(_Job(each, timed, own))
            elif not own and len(each.implementations()) > 1:
                tuning.skipped[each.name] = "it has no cases; give some to uk.tune"
        except Exception as error:  # an outsider's cases must not stop the rest
            tuning.skipped[each.name] = f"its cases raised {summary(error)}"
    return work


def _steps(work: list[_Job], sizes: list[int] | None, tuning: Tuning) -> Iterator[None]:
    """Does the work, and yields after each case."""
    for operator, timed, checked in work:
        contest = Contest(operator, checked)
        for case in timed:
            try:
                contest.measure(case, sizes)
            except (ValidationError, MemoryError) as error:  # as for a guess that makes no sense
                tuning.skipped[str(problem_of(operator, case))] = str(error) or "out of memory"
            yield
        measurements = contest.results()
        if contest.faults:
            tuning.faults[operator.name] = contest.faults
        if measurements:
            save(tuning.path, measurements)
            adopt(read_profile(tuning.path))
            tuning.measurements += measurements


def _checked(sizes: Any) -> list[int]:
    counts = list(sizes) if isinstance(sizes, Iterable) else []
    if not counts or not all(isinstance(size, Integral) and int(size) > 0 for size in counts):
        raise ValidationError(f"sizes takes a list of numbers of elements; given {sizes!r}")
    return sorted(map(int, counts))
