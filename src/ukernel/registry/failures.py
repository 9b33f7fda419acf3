"""Implementations that fail while a kernel is being built, and setting them aside.

An installed backend must not break the program that it is meant to speed up. So code that calls an
implementation's `prepare`, or traces its body or plan, does so inside `building`. Whoever chose
the implementation catches the `BuildError`, calls `set_aside`, and selects again.
"""

import contextlib
import inspect
import textwrap
import traceback
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from ukernel.core.errors import BackendError, BackendWarning, is_an_interruption, summary
from ukernel.core.problem import Problem
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry.implementations import Implementation
from ukernel.registry.table import TABLE

_MAX_REASON = 300  # characters; a library that fails to import may say pages


@dataclass(frozen=True, slots=True)
class SetAside:
    """An implementation that is passed over for `operands` of some dtypes and ranks, and why."""

    operator: str
    implementation: str
    backend: str
    operands: str
    reason: str

    def __str__(self) -> str:
        return (
            f"{self.implementation} is set aside for {self.operator}({self.operands}), "
            f"since it {self.reason}"
        )


class BuildError(BackendError):
    """An implementation failed before it could run, so nothing has been written.

    It `is_inlined` if its body was being built into another implementation's kernel.
    """

    def __init__(
        self, implementation: Implementation, problem: Problem, reason: str, is_inlined: bool
    ) -> None:
        super().__init__(f"{implementation.label(problem)} {reason}")
        self.implementation, self.is_inlined = implementation, is_inlined
        self.record = SetAside(
            problem.operator,
            implementation.name,
            implementation.owner,
            _dtypes_and_ranks(problem),
            reason=textwrap.shorten(reason, _MAX_REASON, placeholder=" ..."),
        )

    def __reduce__(self) -> tuple[type[BackendError], tuple[str]]:
        return BackendError, (str(self),)  # an implementation cannot be pickled


_set_aside: weakref.WeakKeyDictionary[Implementation, dict[str, SetAside]]
_set_aside = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def building(
    implementation: Implementation,
    problem: Problem,
    stage: str,
    *,
    is_inlined: bool = False,
    passing: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Turn an exception inside the `with` into a `BuildError` that blames this implementation.

    `problem` is the one that it was chosen for, and `stage` is for the message, such as "prepare".
    Interruptions go through as they are. So do the exceptions that are `passing`, and the failure
    of a body that this implementation has inlined.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        for cause in _causes(error):
            is_blamed = isinstance(cause, BuildError) and (
                cause.is_inlined or cause.implementation is implementation
            )
            if is_blamed or is_an_interruption(cause):
                raise cause from cause.__cause__
        label = implementation.label(problem)
        what = str(error) if isinstance(error, BackendError) else summary(error)
        if what.startswith(label):  # the runtime has already said how it broke its contract
            reason = what.removeprefix(label).lstrip()
        else:
            reason = f"failed in {stage}: {what}"
        raise BuildError(implementation, problem, reason, is_inlined) from error


def set_aside(failure: BuildError) -> None:
    """Pass over the implementation from now on, for these dtypes and ranks, and warn once.

    Only an installed backend's can be set aside. For any other, this raises the failure.
    """
    if not failure.implementation.is_installed:
        raise failure
    record = failure.record
    with BUILD_LOCK:
        records = _set_aside.setdefault(failure.implementation, {})
        if record.operands in records:  # another thread has just met the same failure
            return
        records[record.operands] = record
        TABLE.note_a_change()
    # The warning comes last, since it may be raised as an error, or run a handler that takes locks.
    message = f"ukernel backend {record.backend!r}: {record}"
    warnings.warn(message, BackendWarning, stacklevel=_level_of_the_caller())


def why_set_aside(implementation: Implementation, problem: Problem) -> str:
    """How the implementation failed on this problem's dtypes and ranks; empty if it has not."""
    records = _set_aside.get(implementation) if implementation.is_installed else None
    record = records.get(_dtypes_and_ranks(problem)) if records else None
    return record.reason if record else ""


def all_set_aside() -> list[SetAside]:
    """Everything that has been set aside in this process."""
    with BUILD_LOCK:
        return [record for records in _set_aside.values() for record in records.values()]


def _dtypes_and_ranks(problem: Problem) -> str:
    """Such as `2-d float32, 1-d float32 -> 2-d float32`."""
    sides = [
        ", ".join(f"{info.ndim}-d {info.dtype_name}" for info in infos)
        for infos in (problem.inputs, problem.outputs)
    ]
    return " -> ".join(filter(None, sides))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that ukernel wrapped in it on the way here."""
    yield error
    if isinstance(error, BackendError) and error.__cause__ is not None:
        yield from _causes(error.__cause__)


def _level_of_the_caller() -> int:
    """The `stacklevel` at which a warning from `set_aside` points to the program's own code."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
    # `warnings` itself does not count the import system's frames, nor those that pose as such.
    counted = [frame for frame in frames if "importlib._bootstrap" not in frame.f_code.co_filename]
    for level, frame in enumerate(counted, 1):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("ukernel", "contextlib", "functools"):
            return level
    return 1
