"""`uk.tune`, its counterpart for a whole program, and what they return."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from ukernel.core.errors import ValidationError, summary
from ukernel.registry.cases import Case
from ukernel.registry.policy import Policy, current_policy, under
from ukernel.registry.profile.current import adopt, profile_path, read_profile
from ukernel.registry.profile.file_format import JsonObject, entry_for
from ukernel.registry.profile.measurements import Measurement
from ukernel.registry.selectable import observing, operators
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.runtime.operator import Operator
from ukernel.testing.lookup import find_operator, import_for_waiting
from ukernel.testing.samples import AnyOperator, cases_of, problem_of
from ukernel.tuning.contest import Contest
from ukernel.tuning.problems import given_cases, has_a_choice, own_cases
from ukernel.tuning.program import ProblemLog
from ukernel.tuning.progress import with_progress
from ukernel.tuning.saving import require_writable, save

_MAX_KINDS_TIMED = 64  # of one operator's problems in a program


@dataclass(repr=False)
class Tuning:
    """What `uk.tune` found. Print it, or take `as_dict()`.

    `faults` says, by operator and implementation, why that one could not win. `skipped` says, by
    problem, why it could not be timed.
    """

    path: Path
    measurements: list[Measurement] = field(default_factory=list)
    faults: dict[str, dict[str, str]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def as_dict(self) -> JsonObject:
        """What was found, as plain data. `entries` are as in the profile."""
        return {
            "profile": str(self.path),
            "entries": list(map(entry_for, self.measurements)),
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
            yield from (f"{operator}: {name} FAILED: {fault}" for name, fault in faults.items())
        yield from (f"skipped {problem}: {reason}" for problem, reason in self.skipped.items())
        if count := len(self.measurements):
            kinds = "1 kind" if count == 1 else f"{count} kinds"
            outcome = f"lost in {len(upsets)}" if upsets else "stands"
            yield f"Timed {kinds} of problem; the first match {outcome}."
            yield f"Saved in {self.path}"
        elif not self.skipped:
            yield "Nothing to tune: no problem has two implementations to choose between."


class _Job(NamedTuple):
    """An operator, the cases to time and under which policy, and the cases for the kit."""

    operator: AnyOperator
    policy: Policy
    timed: list[Case]
    checked: list[Case]


def tune(
    operator: AnyOperator | str | None = None,
    cases: Iterable[object] | None = None,
    *,
    sizes: Iterable[int] | None = None,
    progress: bool = True,
) -> Tuning:
    """Time one operator's implementations, or every operator's, and use those that clearly win.

    `cases` are the problems to time, as `uk.Case`s, in place of the operator's own. What they leave
    open is filled to each of `sizes`, or else to a range from 16 elements to four million. The
    results are saved in the profile after each operator. `progress` is shown on standard error.

    A measurement at `sizes` speaks for problems from half the smallest to twice the largest.
    """
    counts = None if sizes is None else _checked_sizes(sizes)
    if operator is None and cases is not None:
        raise ValidationError("cases= needs the operator that they are for")
    if not isinstance(operator, Operator | Dispatched | str | None):
        raise ValidationError(f"wanted an operator or a dispatched function; given {operator!r}")
    chosen = find_operator(operator) if isinstance(operator, str) else operator
    tuning = Tuning(_path_to_save_in())
    if chosen is not None and cases is not None:
        jobs = _jobs_for_given_cases(chosen, cases)
    else:
        jobs = _jobs_for_own_cases(chosen, tuning)
    if jobs:
        require_writable(tuning.path)
    _run(jobs, counts, tuning, progress)
    return tuning


def tune_program(
    program: Callable[[], object], *, sizes: Sequence[int] | None = None, threads: int | None = None
) -> Tuning:
    """Call `program()`, and then tune the problems that it ran, each under the policy that it had.

    `sizes` fill what a configured kernel left open. `threads` replaces the policy's number.
    """
    tuning = Tuning(_path_to_save_in())
    require_writable(tuning.path)
    log = ProblemLog()
    with observing(log.note):
        program()
    jobs = []
    for operator, policy, cases in log.cases():
        with under(policy), _skipping_on_error(operator, tuning):
            timed = [case for case in cases if has_a_choice(operator, case)]
            if (more := len(timed) - _MAX_KINDS_TIMED) > 0:
                reason = f"only the {_MAX_KINDS_TIMED} that did the most work are timed"
                tuning.skipped[f"{more} more kinds of problem for {operator.name}"] = reason
            if timed:
                for_timing = policy._replace(threads=threads or policy.threads)
                jobs.append(
                    _Job(operator, for_timing, timed[:_MAX_KINDS_TIMED], cases_of(operator))
                )
    _run(jobs, sizes, tuning, progress=True)
    return tuning


def _path_to_save_in() -> Path:
    path = profile_path()
    if path is None:
        raise ValidationError(
            "there is no home folder to keep a profile in; set UKERNEL_PROFILE to a file's path"
        )
    return path


def _jobs_for_given_cases(operator: AnyOperator, cases: Iterable[object]) -> list[_Job]:
    given = given_cases(operator, cases)
    timed = [case for case in given if has_a_choice(operator, case)]
    return [_Job(operator, current_policy(), timed, [*cases_of(operator), *given])] if timed else []


def _jobs_for_own_cases(chosen: AnyOperator | None, tuning: Tuning) -> list[_Job]:
    if chosen is None:
        import_for_waiting()
    jobs = []
    for operator in list(operators().values()) if chosen is None else [chosen]:
        with _skipping_on_error(operator, tuning):
            checked = cases_of(operator)
            if timed := own_cases(operator, every_dtype=chosen is not None):
                jobs.append(_Job(operator, current_policy(), timed, checked))
            elif not checked and len(operator.implementations()) > 1:
                tuning.skipped[operator.name] = "it has no cases; give some to uk.tune"
    return jobs


@contextlib.contextmanager
def _skipping_on_error(operator: AnyOperator, tuning: Tuning) -> Iterator[None]:
    """One library's broken cases must not stop the others from being tuned."""
    try:
        yield
    except Exception as error:
        tuning.skipped[operator.name] = f"its cases raised {summary(error)}"


def _run(jobs: Sequence[_Job], sizes: Sequence[int] | None, tuning: Tuning, progress: bool) -> None:
    steps = (step for job in jobs for step in _steps(job, sizes, tuning))
    total = sum(len(job.timed) for job in jobs)
    for _ in with_progress(steps, total, "tuning") if progress else steps:
        pass


def _steps(job: _Job, sizes: Sequence[int] | None, tuning: Tuning) -> Iterator[None]:
    """Do a job, and yield after each of its cases."""
    contest = Contest(job.operator, job.checked)
    for case in job.timed:
        with under(job.policy):
            try:
                contest.measure(case, sizes)
            except (ValidationError, MemoryError) as error:  # as for a guess that makes no sense
                tuning.skipped[str(problem_of(job.operator, case))] = str(error) or "out of memory"
        yield
    with under(job.policy):
        measurements = contest.results()
    if contest.faults:
        tuning.faults.setdefault(job.operator.name, {}).update(contest.faults)
    if measurements:
        save(tuning.path, measurements)
        adopt(read_profile(tuning.path))
        tuning.measurements += measurements


def _checked_sizes(sizes: object) -> list[int]:
    counts = list(sizes) if isinstance(sizes, Iterable) else []
    if not counts or not all(isinstance(size, Integral) and int(size) > 0 for size in counts):
        raise ValidationError(f"sizes takes a list of numbers of elements; given {sizes!r}")
    return sorted(map(int, counts))
