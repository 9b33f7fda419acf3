"""Running two jobs on two threads so that their steps really interleave, even on one busy core."""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeAlias

from ukernel.process.threads import share

_Tracer: TypeAlias = Callable[[FrameType, str, object], "_Tracer | None"]

# A round overlaps the other thread if that finishes one of its own meanwhile. On a busy machine,
# only about one overlap in twenty falls inside native code. Python code is made to pause inside.
_MIN_OVERLAPS, _MIN_OVERLAPS_WITH_PAUSES = 150, 60
_MAX_CPU_SECONDS, _MAX_WALL_SECONDS = 0.2, 10.0
_PAUSE_SECONDS, _MAX_PAUSES_PER_ROUND = 1e-5, 20


def run_side_by_side(first: Callable[[], None], second: Callable[[], None]) -> None:
    """Call each job again and again on a thread of its own. An exception ends both."""
    one, other = _Repeater(first), _Repeater(second)
    share([lambda: one.run_beside(other), lambda: other.run_beside(one)], 2, takes_part=False)


class _Repeater:
    """Repeats one job. Between the lines of an implementation in Python, it lets the other run."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job = job
        self._rounds = self._pauses = 0
        self._has_finished = False

    def run_beside(self, other: "_Repeater") -> None:
        start, deadline = time.thread_time(), time.monotonic() + _MAX_WALL_SECONDS
        overlaps, usual_tracer = 0, sys.gettrace()
        try:
            while not other._has_finished and time.monotonic() < deadline:
                # Tracing is slow, so it stops if the first round has found no line to pause at.
                sys.settrace(self._trace if self._pauses or not self._rounds else None)
                others_rounds, self._pauses = other._rounds, 0
                self._job()
                self._rounds += 1
                overlaps += other._rounds != others_rounds
                if overlaps >= (_MIN_OVERLAPS_WITH_PAUSES if self._pauses else _MIN_OVERLAPS):
                    return
                if overlaps and time.thread_time() - start > _MAX_CPU_SECONDS:
                    return
        finally:
            self._has_finished = True
            sys.settrace(usual_tracer)

    def _trace(self, frame: FrameType, event: str, argument: object) -> _Tracer | None:
        """A function for `sys.settrace`, which pauses in code that may be an implementation's."""
        if event == "call":
            package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
            is_trusted = package in ("ukernel", "numpy") or package in sys.stdlib_module_names
            return None if is_trusted else self._trace
        if self._pauses < _MAX_PAUSES_PER_ROUND:
            self._pauses += 1
            time.sleep(_PAUSE_SECONDS)
        else:
            sys.settrace(None)  # a long loop in Python is interrupted often enough as it is
        return self._trace
