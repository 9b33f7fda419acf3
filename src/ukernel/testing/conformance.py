"""Checks rows, each in a process of its own so that a crash is only that row's failure."""

import faulthandler
import itertools
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal

from ukernel.codegen import fastcall
from ukernel.core.errors import ValidationError, summary, unknown
from ukernel.registry.plugins import backend_names
from ukernel.registry.policy import use
from ukernel.registry.rows import REFERENCE, Row
from ukernel.registry.table import TABLE
from ukernel.runtime.cases import Case
from ukernel.runtime.define import operators
from ukernel.runtime.operator import Operator
from ukernel.testing.attempt import NotForThisRow, smallest_fault
from ukernel.testing.chains import SAMPLE_CHAINS
from ukernel.testing.trials import cases_of, trials

_PATIENCE = 120  # seconds for one trial, with its compilation, perhaps on an emulator


class ConformanceError(AssertionError):
    """A row differs from its reference. The message has a case that shows it."""


@dataclass(frozen=True)
class Result:
    """How one row fared. `detail` is the failure, or the reason for a skip."""

    operator: str
    kernel: str
    backend: str
    status: Literal["passed", "failed", "skipped"]
    trials: int = 0
    detail: str = ""

    def __str__(self) -> str:
        detail = self.detail or f"{self.trials} trials"
        return f"{self.operator}: row {self.kernel} ({self.backend}) {self.status}: {detail}"


@dataclass(frozen=True)
class Subject:
    """A row to check, with the cases to check it on."""

    operator: Operator[...]
    row: Row
    cases: Sequence[Case] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.row.operator}-{self.row.name}"

    def check(self) -> Result:
        """Run every trial. This does not raise for a faulty row."""
        with use(backends=backend_names()):
            reason = self._kept_from_running()
            outcome = ("skipped", 0, reason) if reason else self._in_a_child()
        return Result(self.row.operator, self.row.name, self.row.backend, *outcome)  # type: ignore[arg-type]

    def _kept_from_running(self) -> str:
        when = self.row.when
        parts = [p for p in (when.parts if when.joiner == "and" else [when]) if p.reads == {"host"}]
        problems = [self.operator.problem(*c.inputs, **c.keywords) for c in self.cases[:1]]
        reasons = (part.why_not(problem) for problem in problems for part in parts)
        return next(filter(None, reasons), "")

    def _in_a_child(self) -> tuple[str, int, str]:
        fastcall.entries()  # compiled once here, not in every child
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(
            target=_try_all, args=(self.operator, self.row.name, self.cases, theirs)
        )
        child.start()
        theirs.close()
        number = 0
        try:
            while ours.poll(_PATIENCE):
                message = ours.recv()
                if not isinstance(message, int):
                    return self._judged(*message)
                number = message
            ending = f"did not finish in {_PATIENCE} seconds"
        except EOFError:
            child.join()
            code = child.exitcode
            ending = f"crashed ({signal.Signals(-code).name if code < 0 else f'exit code {code}'})"
        finally:
            child.kill()
            child.join()
            ours.close()
        fatal = next(itertools.islice(trials(self.operator, self.row, self.cases), number, None))
        return "failed", number, f"{ending}\n{fatal.describe(self.row.name)}"

    def _judged(self, count: int, fault: str, passed_over: str) -> tuple[str, int, str]:
        if fault or count:
            return "failed" if fault else "passed", count, fault
        # A selector that is any function may be asking about the machine. Other rows are untested.
        if self.row.when.reads >= {"host", "arrays"} and passed_over:
            return "skipped", 0, passed_over
        if self.row.operator != self.operator.name:
            return "skipped", 0, "it does not apply to this chain"
        return "failed", 0, f"no case reaches it; pass cases= that meet: {self.row.when}"


def _try_all(operator: Operator[...], name: str, cases: Sequence[Case], parent: Connection) -> None:
    faulthandler.disable()  # the parent reports a crash
    (row,) = (row for row in operator.rows() if row.name == name)
    count, passed_over = 0, ""
    try:
        for number, trial in enumerate(trials(operator, row, cases)):
            parent.send(number)
            try:
                fault = smallest_fault(operator, name, trial)
            except NotForThisRow as reason:
                passed_over = passed_over or str(reason)
                continue
            count += 1
            if fault:
                parent.send((count, f"{fault.what}\n{fault.trial.describe(name)}", ""))
                return
        parent.send((count, "", passed_over))
    except Exception as error:
        parent.send((count, f"a case could not be run: {summary(error)}", ""))


def subjects(
    operator: Operator[...] | None = None,
    *,
    backend: str | None = None,
    kernel: str | None = None,
    cases: Iterable[Any] | None = None,
) -> list[Subject]:
    """The rows of one operator, or of all, narrowed to a backend or a name."""
    if backend is not None and backend not in backend_names():
        raise ValidationError(unknown("backend", backend, backend_names()))
    for loaded in TABLE.backends():
        if loaded.name == backend and loaded.error:
            raise ConformanceError(f"backend {backend!r} failed to load: {loaded.error}")
    found = []
    for each in operators().values() if operator is None else [operator]:
        rows = [
            row for row in each.rows() if row.name != REFERENCE or REFERENCE in (kernel, backend)
        ]
        own = cases_of(each, cases) if any(backend in (None, row.backend) for row in rows) else []
        found += [Subject(each, row, own) for row in rows]
    if operator is None:
        for row in TABLE.rows("fuse"):
            chain, samples = SAMPLE_CHAINS["lut" if row.name.endswith("lut") else "fused"]
            found.append(Subject(chain, row, samples))
    if kernel is not None and kernel not in (names := {subject.row.name for subject in found}):
        raise ValidationError(unknown("kernel", kernel, names))
    return [s for s in found if backend in (None, s.row.backend) and kernel in (None, s.row.name)]


def check(
    operator: Operator[...], kernel: str | None = None, cases: Iterable[Any] | None = None
) -> list[Result]:
    """Check one row, or all of an operator's. Raises `ConformanceError` if any fails.

    A case is a `uk.Case`, or a tuple of inputs. An elementwise operator needs none.
    """
    results = [subject.check() for subject in subjects(operator, kernel=kernel, cases=cases)]
    failures = [str(result) for result in results if result.status == "failed"]
    if failures:
        raise ConformanceError("\n".join(failures))
    return results


def tests_for(
    operator: Operator[...] | None = None,
    *,
    backend: str | None = None,
    cases: Iterable[Any] | None = None,
) -> Callable[..., None]:
    """A pytest function with one test per row. Assign it to a name that starts with `test_`."""
    import pytest

    @pytest.mark.parametrize("subject", subjects(operator, backend=backend, cases=cases), ids=str)
    def test_conformance(subject: Subject) -> None:
        result = subject.check()
        if result.status == "skipped":
            pytest.skip(result.detail)
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)

    return test_conformance


tests_for.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name
