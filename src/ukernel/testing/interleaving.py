"""Running two jobs on two threads so that their steps really interleave, even on one busy core."""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeAlias

from ukernel.process.threads import share

_Tracer: TypeAlias = Callable[[FrameType, str, object], "_Tracer | None"]

# A round overlaps the other thread if that finishes one of its own meanwhile. On a busy machine,
# only about one overlap in twenty falls inside native code.
_MIN_OVERLAPS = 150
_MAX_CPU_SECONDS, _MAX_WALL_SECONDS = 0.2, 10.0

_MAX_PAUSES = 20  # a long loop in Python is interrupted often enough as it is
_MAX_PAUSE_SECONDS = 0.1  # the other thread may be waiting for a lock that this one holds
_POLL_SECONDS = 1e-4


def run_side_by_side(first: Callable[[], None], second: Callable[[], None]) -> None:
    """Call each job again and again on a thread of its own. An exception ends both.

    The first call of `first` pauses at each line of an implementation in Python, while `second`
    runs from start to end. So state that is shared between lines is found without luck.
    """
    one, other = _Repeater(first), _Repeater(second)
    jobs = [lambda: one.run_beside(other, _pausing_for(other)), lambda: other.run_beside(one)]
    share(jobs, 2, takes_part=False)


class _Repeater:
    """Repeats one job until it has overlapped another often enough."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job = job
        self._rounds = 0
        self._has_finished = False

    def run_beside(self, other: "_Repeater", first_tracer: _Tracer | None = None) -> None:
        start, deadline = time.thread_time(), time.monotonic() + _MAX_WALL_SECONDS
        overlaps, usual_tracer = 0, sys.gettrace()
        try:
            while not other._has_finished and time.monotonic() < deadline:
                sys.settrace(None if self._rounds else first_tracer)
                others_rounds = other._rounds
                self._job()
                self._rounds += 1
                overlaps += other._rounds != others_rounds
                if overlaps >= _MIN_OVERLAPS:
                    return
                if overlaps and time.thread_time() - start > _MAX_CPU_SECONDS:
                    return
        finally:
            self._has_finished = True
            sys.settrace(usual_tracer)

    def wait_for_a_whole_round(self) -> None:
        goal = self._rounds + 2  # the round in progress may be nearly over
        deadline = time.monotonic() + _MAX_PAUSE_SECONDS
        while self._rounds < goal and not self._has_finished and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _pausing_for(other: _Repeater) -> _Tracer:
    """A function for `sys.settrace`, which pauses in code that may be an implementation's."""
    pauses = 0

    def trace(frame: FrameType, event: str, argument: object) -> _Tracer | None:
        nonlocal pauses
        if event == "call":
            package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
            is_trusted = package in ("ukernel", "numpy") or package in sys.stdlib_module_names
            return None if is_trusted else trace
        other.wait_for_a_whole_round()
        pauses += 1
        if pauses == _MAX_PAUSES:
            sys.settrace(None)
        return trace

    return trace
