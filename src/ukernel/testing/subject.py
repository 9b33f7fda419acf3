"""Checks rows, each in a process of its own so that a crash is only that row's failure."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import signal
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

from ukernel.core.errors import BackendWarning, summary
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy, under, use
from ukernel.runtime.compiler import new_fast_path
from ukernel.selectors.base import HOST, STATE
from ukernel.testing.coverage import Coverage
from ukernel.testing.derived import cases_for
from ukernel.testing.harness import Fault, Harness, NotApplicable, Trial
from ukernel.testing.lookup import harness_for
from ukernel.testing.reproduction import as_code
from ukernel.testing.samples import AnyOperator, problem_of

_PATIENCE = 120.0  # seconds for one trial, with its compilation, perhaps on an emulator
_NO_CRASH_DIALOG = 2  # SEM_NOGPFAULTERRORBOX

_Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    """How one row fared. `detail` is the failure, or the reason for a skip.

    `covered` has the dtypes, sizes and layouts of the trials that it passed.
    """

    operator: str
    kernel: str
    backend: str
    status: _Status
    trials: int = 0
    detail: str = ""
    covered: str = ""

    def __str__(self) -> str:
        detail = self.detail or f"{self.trials:,} trials ({self.covered})"
        return f"{self.operator}: row {self.kernel} ({self.backend}) {self.status}: {detail}"


@dataclass(frozen=True)
class Subject:
    """A row to check, with the cases to check it on. With a `thinning`, it is only sampled."""

    operator: AnyOperator
    implementation: Implementation
    cases: Sequence[Case] = field(repr=False)
    cases_were_given: bool = field(default=False, repr=False)
    thinning: int = field(default=1, repr=False)

    def __str__(self) -> str:
        return f"{self.implementation.operator}-{self.implementation.name}"

    def __reduce__(self) -> Any:
        """Where there is no fork, the child finds the row again: selectors do not pickle."""
        return _subject, (
            self.operator,
            self.implementation.name,
            self.cases,
            self.cases_were_given,
            self.thinning,
        )

    def check(self) -> Result:
        """Run every trial. This does not raise for a faulty row."""
        (result,) = check_each([self])
        return result

    def _result(self, status: _Status, count: int, detail: str, covered: str = "") -> Result:
        implementation = self.implementation
        return Result(
            implementation.operator,
            implementation.name,
            implementation.backend,
            status,
            count,
            detail,
            covered,
        )

    def _trials(self, harness: Harness) -> Iterator[Trial]:
        cases = cases_for(
            self.operator, self.implementation, self.cases, derives=not self.cases_were_given
        )
        return harness.trials(self.implementation, cases, self.thinning)

    def _failure(self, what: str, trial: Trial, number: int) -> Result:
        numbered = f"trial={number}" + ", cases=cases" * self.cases_were_given
        numbered += f", thinning={self.thinning}" * (self.thinning > 1)
        code = as_code(self.operator.name, self.implementation.name, trial, numbered)
        return self._result("failed", number + 1, f"{what}\n{code}")

    def _kept_from_running(self) -> str:
        """What this machine lacks for the row, whichever the case."""
        for condition in self.implementation.conditions:
            if condition.reads & (HOST | STATE) == HOST and self.cases:
                problems = (problem_of(self.operator, case) for case in self.cases)
                if not any(map(condition, problems)):
                    return condition.why_not(problem_of(self.operator, self.cases[0]))
        return ""

    def _try_all(self, progress: Any) -> Result:
        harness, coverage, passed_over = harness_for(self.operator), Coverage(), ""
        for number, trial in enumerate(self._trials(harness)):
            progress.value = number
            try:
                if harness.examine(self.implementation, trial):
                    coverage.add(trial)
            except NotApplicable as reason:
                passed_over = passed_over or str(reason)
            except Fault as fault:
                return self._failure(str(fault), fault.trial, number)
        if coverage.trials:
            return self._result("passed", coverage.trials, "", str(coverage))
        if self.implementation.operator != self.operator.name:
            return self._result("skipped", 0, "it does not apply to this chain")
        # A selector that is any function may be asking about the machine. Other rows are untested.
        if passed_over and any(part.reads >= STATE for part in self.implementation.conditions):
            return self._result("skipped", 0, passed_over)
        return self._result(
            "failed", 0, f"no case reaches it; give it cases= that meet: {self.implementation.when}"
        )


def check_each(subjects: Iterable[Subject], jobs: int = 1) -> Iterator[Result]:
    """The subjects' results in order, with up to `jobs` of them being checked at a time."""
    under_way: deque[_Child | Result] = deque()

    def oldest() -> Result:
        result = under_way[0].wait() if isinstance(under_way[0], _Child) else under_way[0]
        under_way.popleft()
        return result

    try:
        for subject in subjects:
            reason = subject._kept_from_running()
            under_way.append(subject._result("skipped", 0, reason) if reason else _Child(subject))
            while sum(isinstance(item, _Child) for item in under_way) >= jobs:
                yield oldest()
        while under_way:
            yield oldest()
    finally:
        for item in under_way:
            if isinstance(item, _Child):
                item.stop()


class _Child:
    """The process in which one subject is being checked."""

    def __init__(self, subject: Subject) -> None:
        new_fast_path()  # compiled once here, not in every child
        can_fork = sys.platform not in ("win32", "darwin")  # Accelerate can crash in a forked child
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        self._subject, self._progress = subject, context.RawValue("q", -1)
        self._pipe, theirs = context.Pipe(duplex=False)
        disabled = current_policy().disabled_features
        self._process = context.Process(
            target=_in_the_child, args=(subject, disabled, self._progress, theirs)
        )
        self._process.start()
        theirs.close()

    def wait(self) -> Result:
        """The child's result, or a failure if it dies or stops making progress."""
        try:
            while True:
                before = self._progress.value
                # On Windows, the pipe stays open if the child dies before it has taken its end.
                if wait([self._pipe, self._process.sentinel], _PATIENCE):
                    return self._answer()
                if self._progress.value == before:
                    return self._died(f"did not finish in {_PATIENCE:g} seconds")
        finally:
            self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _answer(self) -> Result:
        with contextlib.suppress(EOFError, BrokenPipeError):
            if self._pipe.poll():
                result: Result = self._pipe.recv()
                return result
        self._process.join()
        code = self._process.exitcode
        cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        return self._died(f"crashed ({cause})")

    def _died(self, how: str) -> Result:
        subject, number = self._subject, self._progress.value
        if number < 0:
            return subject._result("failed", 0, f"{how} before its first trial")
        trials = subject._trials(harness_for(subject.operator))
        fatal = next(islice(trials, number, None))
        return subject._failure(how, fatal, number)


def _in_the_child(
    subject: Subject, disabled: frozenset[str], progress: Any, parent: Connection
) -> None:
    faulthandler.disable()  # the parent reports a crash
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # and stops this process on Ctrl-C
    if sys.platform == "win32":  # where a dialog box would keep a crashed process alive
        ctypes.windll.kernel32.SetErrorMode(_NO_CRASH_DIALOG)
    try:
        with under(current_policy().allowing_all()), use(disable_features=disabled):
            result = subject._try_all(progress)
    except Exception as error:
        result = subject._result("failed", 0, f"a case could not be run: {summary(error)}")
    parent.send(result)


def _subject(operator: AnyOperator, name: str, *rest: Any) -> Subject:
    with warnings.catch_warnings(action="ignore", category=BackendWarning):  # the parent gave it
        implementations = {
            implementation.name: implementation
            for implementation in operator.implementations(current_policy().allowing_all())
        }
    if name not in implementations:
        raise SystemExit(
            f"a new process has no row {name!r}; register it when a module is imported"
        )
    return Subject(operator, implementations[name], *rest)
