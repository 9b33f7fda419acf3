"""`uk.watch`: what ran, for how long, and what fell back.

While `is_on`, whatever runs a kernel reads the `clock` first, and calls `note` with its `Label`.
"""

import contextlib
import ctypes
import dataclasses
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ukernel.core.parameters import outlined
from ukernel.core.problem import shown
from ukernel.core.tensor_info import TensorInfo
from ukernel.process.lock import at_fork, cached_property, system_threads
from ukernel.registry.profile.measurements import duration
from ukernel.registry.selection import Selection

#: While calls are watched, the address of `(clock, note)`. The entry then calls
#: `note(label, clock())` around each replay.
WATCHER = ctypes.c_void_p(0)

_MAX_ACTIVITIES = 1000  # beyond these, an implementation's further problems share one
_OTHERS = "(other problems)"

is_on = False

_watches: tuple["Watch", ...] = ()
_lock = system_threads.RLock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Thread(threading.local):
    compiling = noted = 0.0  # seconds so far


_thread = _Thread()


@dataclass
class Activity:
    """The calls of one implementation, which `row` names, on one kind of problem.

    If that implementation is a fallback, `reason` says why a faster one did not run.
    """

    operator: str
    problem: str
    row: str
    backend: str
    reason: str = ""
    count: int = 0
    seconds: float = 0.0
    compiling: float = 0.0


class Words(NamedTuple):
    """The fields of an `Activity` that say what ran."""

    operator: str
    problem: str
    implementation: str
    backend: str
    reason: str


class Label:
    """What a watch is told of a kernel. It is put into words only if a watch is on."""

    def __init__(self, selection: Selection, of_any_size: bool) -> None:
        self._selection, self._of_any_size = selection, of_any_size

    @property
    def backend(self) -> str:
        """The backend of the implementation that runs."""
        return self._selection.chosen().backend

    @cached_property
    def words(self) -> Words:
        """The kernel, as a watch shows it."""
        problem, chosen = self._selection.problem, self._selection.chosen()
        params = [f"{name}={self._value(x)}" for name, x in outlined(problem.params).items()]
        described = ", ".join([*map(self._operand, problem.inputs), *params])
        reason = self._selection.why_it_fell_back()
        return Words(problem.operator, described, chosen.name, chosen.backend, reason)

    def _operand(self, info: TensorInfo) -> str:
        if not self._of_any_size:
            return str(info)
        kind = getattr(info, "kind", np.ndarray)
        prefix = "" if kind is np.ndarray else f"{kind.__name__} of "
        return f"{prefix}{info.dtype_name}[{', '.join('?' * info.ndim)}]"

    def _value(self, value: object) -> str:
        """A parameter in a few words, or `?` if the kernel may serve other values of it too."""
        items = value if isinstance(value, tuple) else [value]
        is_a_setting = all(isinstance(item, str | int | None) for item in items)
        if is_a_setting or not self._of_any_size or hasattr(value, "__name__"):
            return getattr(value, "__name__", None) or shown(value)[:40]
        return "?"


class Watch:
    """What `uk.watch` has seen so far. Print it, or take `calls` or `as_dict()`."""

    def __init__(self) -> None:
        self._activities: dict[tuple[str, ...], Activity] = {}

    @property
    def calls(self) -> list[Activity]:
        """An activity for each implementation and kind of problem, the longest first.

        Each has the fields below. Beyond 1,000, an implementation's further problems share one.

        - `operator`, `problem`, `row` and `backend` say what ran; `row` is the implementation's
          name. For one-shot calls, the problem has `?` for sizes and numbers.
        - `count` and `seconds` are the calls and their time. A dispatched function's time includes
          the operators that it calls.
        - `compiling` is the time spent on `prepare`, plans and code, which `seconds` leaves out.
        - `reason` says, of the reference or `portable`, why the nearest other did not run.
        """
        with _lock:
            copies = list(map(dataclasses.replace, self._activities.values()))
        return sorted(copies, key=lambda each: -each.seconds)

    def as_dict(self) -> dict[str, list[dict[str, object]]]:
        """The `calls` as plain data."""
        return {"calls": list(map(dataclasses.asdict, self.calls))}

    def __repr__(self) -> str:
        calls = self.calls
        if not calls:
            return "no operator or dispatched function was called"
        table = [("time", "compiling", "calls", "operator", "implementation (backend)", "problem")]
        for call in calls:
            seconds, compiling = (duration(x) if x else "-" for x in (call.seconds, call.compiling))
            ran = f"{call.row} ({call.backend})"
            table.append((seconds, compiling, f"{call.count:,}", call.operator, ran, call.problem))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = []
        for cells, reason in zip(table, ["", *(call.reason for call in calls)], strict=True):
            numbers = "  ".join(map(str.rjust, cells[:3], widths[:3]))
            names = "  ".join(map(str.ljust, cells[3:], widths[3:]))
            lines.append(f"{numbers}  {names}".rstrip())
            if reason:
                lines.append(f"{' ' * len(numbers)}  why: {reason}")
        return "\n".join(lines)

    def _activity(self, words: Words) -> Activity:
        key = words[:-1]  # calls are counted together whatever their reasons
        if key not in self._activities and len(self._activities) >= _MAX_ACTIVITIES:
            words = words._replace(problem=_OTHERS)
            key = words[:-1]
        if key not in self._activities:
            self._activities[key] = Activity(*words)
        return self._activities[key]


@contextlib.contextmanager
def watch() -> Iterator[Watch]:
    """Count and time every call inside the `with`, in all threads, by what ran and on what."""
    seen = Watch()
    try:
        with _lock:
            _set((*_watches, seen))
        yield seen
    finally:
        with _lock:
            _set(tuple(other for other in _watches if other is not seen))


def _set(watches: tuple[Watch, ...]) -> None:
    global _watches, is_on
    _watches, is_on = watches, bool(watches)
    WATCHER.value = id(HOOKS) if watches else 0


def clock() -> float:
    """Seconds, on a clock that stands still while this thread is compiling."""
    return time.perf_counter() - _thread.compiling


def note(label: Label, started: float) -> None:
    """Count a call that began at this time on the `clock`."""
    seconds = clock() - started
    _thread.noted += seconds
    _add(label.words, count=1, seconds=seconds)


def time_apart() -> float:
    """Seconds, on a clock that also stands still during the calls that are noted."""
    return clock() - _thread.noted


def note_apart(words: tuple[str, str, str, str, str], started: float) -> None:
    """Count a call of something that is no implementation, which began at this `time_apart`."""
    _add(Words(*words), count=1, seconds=max(time_apart() - started, 0))


@contextlib.contextmanager
def compiling(label: Label) -> Iterator[None]:
    """Count the time inside as that of making a kernel ready."""
    started = clock() if is_on else None
    yield
    if started is not None:
        seconds = clock() - started
        _thread.compiling += seconds
        _add(label.words, compiling=seconds)


def _add(words: Words, count: int = 0, seconds: float = 0.0, compiling: float = 0.0) -> None:
    with _lock:
        for each in _watches:
            activity = each._activity(words)
            activity.count += count
            activity.seconds += seconds
            activity.compiling += compiling


HOOKS = clock, note
