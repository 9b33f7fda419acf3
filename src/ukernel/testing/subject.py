"""Checks implementations, each in a process of its own, so that a crash fails only that one."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Literal, NamedTuple

from ukernel.core.errors import BackendWarning, summary
from ukernel.core.forms import as_count
from ukernel.process.threads import share
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy, under, use
from ukernel.runtime.compiler import new_fast_path
from ukernel.selectors.base import HOST, STATE
from ukernel.testing.coverage import Coverage, Misses
from ukernel.testing.derived import cases_for
from ukernel.testing.harness import Fault, Harness, NotApplicable, Trial, TrialDeclined
from ukernel.testing.lookup import every_implementation, harness_for
from ukernel.testing.reproduction import as_code
from ukernel.testing.samples import AnyOperator, problem_of

_PATIENCE = 120.0  # seconds for one trial, with its compilation, perhaps on an emulator
_NO_CRASH_DIALOG = 2  # SEM_NOGPFAULTERRORBOX
_NOT_STARTED = -1  # in place of the number of the trial that is running

_Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    """How one implementation fared. `detail` is the failure, or the reason for a skip.

    For a pass, `covered` has the dtypes, sizes and layouts of the trials, and names the parameters
    that had the same value in all of them.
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
        which = f"implementation {self.kernel} ({self.backend})"
        return f"{self.operator}: {which} {self.status}: {detail}"


@dataclass(frozen=True)
class Subject:
    """An implementation to check, with the cases to check it on.

    Cases that were given are used as they are. A `thinning` above 1 tries only a sample of the
    lengths, and none of the costly trials. The tuner turns off `varies_defaults`.
    """

    operator: AnyOperator
    implementation: Implementation
    cases: Sequence[Case] = field(repr=False)
    cases_were_given: bool = field(default=False, repr=False)
    thinning: int = field(default=1, repr=False)
    varies_defaults: bool = field(default=True, repr=False)

    def __str__(self) -> str:
        return f"{self.implementation.operator}-{self.implementation.name}"

    def __reduce__(self) -> tuple[object, ...]:
        """Where there is no fork, the child finds the implementation by name.

        That is because selectors do not pickle.
        """
        options = self.cases, self.cases_were_given, self.thinning, self.varies_defaults
        return _unpickled, (self.operator, self.implementation.name, options)

    def check(self) -> Result:
        """Run every trial. This does not raise for a faulty implementation."""
        (result,) = check_each([self])
        return result

    def _result(self, status: _Status, trials: int, detail: str, covered: str = "") -> Result:
        each = self.implementation
        return Result(each.operator, each.name, each.backend, status, trials, detail, covered)

    def _harness(self) -> Harness:
        return harness_for(self.operator, self.varies_defaults and not self.cases_were_given)

    def _trials(self, harness: Harness) -> Iterator[Trial]:
        derives = not self.cases_were_given
        cases = cases_for(self.operator, self.implementation, self.cases, derives)
        return harness.trials(self.implementation, cases, self.thinning)

    def _failure(self, what: str, trial: Trial, number: int) -> Result:
        """A failure in this trial, with the code that repeats it."""
        by_number = f"trial={number}"
        if self.cases_were_given:
            by_number += ", cases=cases"
        if self.thinning > 1:
            by_number += f", thinning={self.thinning}"
        code = as_code(self.operator.name, self.implementation.name, trial, by_number)
        return self._result("failed", number + 1, f"{what}\n{code}")

    def _kept_from_running(self) -> str:
        """What this machine lacks for the implementation, whichever the case."""
        for condition in self.implementation.conditions:
            if condition.reads & (HOST | STATE) == HOST and self.cases:
                problems = (problem_of(self.operator, case) for case in self.cases)
                if not any(map(condition, problems)):
                    return condition.why_not(problem_of(self.operator, self.cases[0]))
        return ""

    def _try_all(
        self, on_trial: Callable[[int], None], on_miss: Callable[[Result], None]
    ) -> Result:
        """Run the trials in this process. `on_trial` is told each one's number as it starts.

        The first fault is the failure. If it is a wrong value, the other trials still run, to count
        how many more there are. `on_miss` is given that failure at once, in case they crash.
        """
        harness, coverage, misses = self._harness(), Coverage(), Misses()
        failure, passed_over = None, ""
        for number, trial in enumerate(self._trials(harness)):
            on_trial(number)
            try:
                if harness.examine(self.implementation, trial):
                    coverage.add(trial, harness.parameters(trial))
            except TrialDeclined:
                coverage.declined += 1
            except NotApplicable as reason:
                passed_over = passed_over or str(reason)
            except Fault as fault:
                if not (fault.difference and fault.difference.elements):
                    if failure is None:
                        return self._failure(str(fault), fault.trial, number)
                    later = f"In a later trial, it {fault}"
                    return _annotated(failure, [*misses.sentences(coverage.trials), later])
                misses.add(fault.difference)
                if failure is None:
                    failure = self._failure(str(fault), fault.trial, number)
                    on_miss(failure)
        if failure:
            return _annotated(failure, misses.sentences(coverage.trials))
        if coverage.trials:
            return self._result("passed", coverage.trials, "", str(coverage))
        return self._untested(coverage.declined, passed_over)

    def _untested(self, declined: int, passed_over: str) -> Result:
        """The result where no trial gave anything to compare."""
        implementation = self.implementation
        if declined:
            what = f"it declined all {declined:,} trials by returning NotImplemented"
            return self._result("failed", 0, f"{what}; give it cases= that it takes")
        if implementation.operator != self.operator.name:
            return self._result("skipped", 0, "it does not apply to this chain")
        # A predicate is any function at all, so it may well be asking about the machine.
        if passed_over and any(part.reads >= STATE for part in implementation.conditions):
            return self._result("skipped", 0, passed_over)
        way_out = f"give it cases= that meet: {implementation.when}"
        example = f" (one was passed over: {passed_over})" if passed_over else ""
        return self._result("failed", 0, f"no case reaches it{example}; {way_out}")


def _annotated(failure: Result, sentences: Sequence[str]) -> Result:
    """The failure with comments at the head of its code, so that the code still runs."""
    what, separator, code = failure.detail.partition("\n    ")
    comments = "".join(f"\n    # {' '.join(sentence.split())}" for sentence in sentences)
    return replace(failure, detail=what + comments + separator + code)


def check_each(subjects: Iterable[Subject], jobs: int = 1) -> Iterator[Result]:
    """The subjects' results in order, with up to `jobs` of them being checked at a time."""
    jobs = as_count("jobs", jobs, least=1)
    under_way: deque[_Child | Result] = deque()

    def oldest() -> Result:
        result = under_way[0].wait() if isinstance(under_way[0], _Child) else under_way[0]
        under_way.popleft()  # only now, so that Ctrl-C during the wait still stops that child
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


class _Message(NamedTuple):
    """What a child sends: its result, or before that the first of its wrong values."""

    result: Result
    is_final: bool


class _Child:
    """The process in which one subject is being checked."""

    def __init__(self, subject: Subject) -> None:
        new_fast_path()  # so that it is compiled once here, and not in every child
        context: multiprocessing.context.SpawnContext | multiprocessing.context.ForkContext
        if sys.platform in ("win32", "darwin"):  # Accelerate can crash in a forked child
            context = multiprocessing.get_context("spawn")
        else:
            context = multiprocessing.get_context("fork")
        self._subject = subject
        self._progress = context.RawValue(ctypes.c_int64, _NOT_STARTED)
        self._first_miss: Result | None = None
        self._pipe, theirs = context.Pipe(duplex=False)
        disabled = current_policy().disabled_features
        self._process = context.Process(
            target=_in_the_child, args=(subject, disabled, self._progress, theirs)
        )
        with warnings.catch_warnings():  # Python warns of a library's idle threads at a fork
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            self._process.start()
        theirs.close()

    def wait(self) -> Result:
        """The child's result, or a failure if it dies or stops making progress."""
        try:
            while True:
                before = self._progress.value
                # On Windows, the pipe stays open if the child dies before it has taken its end.
                if not wait([self._pipe, self._process.sentinel], _PATIENCE):
                    if self._progress.value == before:
                        return self._died(f"did not finish in {_PATIENCE:g} seconds")
                elif (message := self._receive()) is None:
                    return self._died(f"crashed ({self._cause_of_death()})")
                elif message.is_final:
                    return message.result
                else:
                    self._first_miss = message.result
        finally:
            self.stop()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> _Message | None:
        with contextlib.suppress(EOFError, BrokenPipeError):
            if self._pipe.poll():
                message: _Message = self._pipe.recv()
                return message
        return None

    def _cause_of_death(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        return signal.Signals(-code).name if code < 0 else f"exit code {code}"

    def _died(self, how: str) -> Result:
        subject, number = self._subject, self._progress.value
        if self._first_miss:
            return _annotated(self._first_miss, [f"In a later trial, it {how}"])
        if number == _NOT_STARTED:
            return subject._result("failed", 0, f"{how} before its first trial")
        fatal = next(islice(subject._trials(subject._harness()), number, None), None)
        if fatal is None:  # the reference has proved too slow here for the large trial
            return subject._result("failed", number + 1, f"{how} on arrays of over 4 MB")
        return subject._failure(how, fatal, number)


def _in_the_child(
    subject: Subject, disabled: frozenset[str], progress: ctypes.c_int64, parent: Connection
) -> None:
    faulthandler.disable()  # the parent reports a crash
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # and stops this process on Ctrl-C
    if sys.platform == "win32":  # where a dialog box would keep a crashed process alive
        ctypes.windll.kernel32.SetErrorMode(_NO_CRASH_DIALOG)

    def on_trial(number: int) -> None:
        progress.value = number

    def on_miss(failure: Result) -> None:
        parent.send(_Message(failure, is_final=False))

    def try_all() -> None:
        try:
            with under(current_policy().allowing_all()), use(disable_features=disabled):
                result = subject._try_all(on_trial, on_miss)
        except Exception as error:
            result = subject._result("failed", 0, f"a case could not be run: {summary(error)}")
        parent.send(_Message(result, is_final=True))

    # GNU OpenMP keeps a team of workers for each thread that uses it. The forked thread would wait
    # for ever for its parent's team, whereas a new thread starts a team of its own.
    share([try_all], helpers=1, takes_part=False)


def _unpickled(
    operator: AnyOperator, name: str, options: tuple[Sequence[Case], bool, int, bool]
) -> Subject:
    with warnings.catch_warnings(action="ignore", category=BackendWarning):  # the parent gave it
        implementation = every_implementation(operator).get(name)
    if implementation is None:
        way_out = "register it when a module is imported"
        raise SystemExit(f"a new process has no implementation {name!r}; {way_out}")
    return Subject(operator, implementation, *options)
