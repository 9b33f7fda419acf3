"""Python threads that last for one piece of work, and never across a fork.

They are the system's own threads even under gevent. A program may have made its threads' stacks
tiny, so ours have a size of their own.
"""

import contextlib
import contextvars
import gc
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ukernel.process import float_mode
from ukernel.process.lock import BUILD_LOCK, at_fork, system_threads

_Result = TypeVar("_Result")

MAX_THREADS = 256
CHUNKS_PER_THREAD = 4  # so that a slow thread holds nobody up for long
STACK_BYTES = 8 << 20
_PATIENCE = 1.0  # seconds; the system may have given an ended thread's number to another

_starting = system_threads.RLock()


class _Helper:
    """A thread that does some work in its creator's context and floating-point mode."""

    def __init__(self, work: Callable[[], None], errors: list[BaseException]) -> None:
        self._work, self._errors = work, errors
        self._context, self._mode = contextvars.copy_context(), float_mode.current()
        self._unfinished = system_threads.allocate_lock()
        self._unfinished.acquire()
        self.native_id: int | None = None

    def run(self) -> None:
        try:
            self.native_id = system_threads.get_native_id()
            with float_mode.applied(self._mode):
                self._context.run(self._work)
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._unfinished.release()

    def wait(self) -> None:
        """Wait until `run` has finished. If a signal's handler interrupts this, call it again."""
        with self._unfinished:
            pass


def share(jobs: Iterable[Callable[[], object]], helpers: int, takes_part: bool = True) -> None:
    """Do every job, on up to so many other threads, and on this one if it `takes_part` or must.

    However this ends, Ctrl-C included, the other threads have ended.
    """
    waiting = deque(jobs)

    def drain() -> None:
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            job()

    if not helpers or sys.is_finalizing():  # a thread that starts during the exit never runs
        return drain()

    errors: list[BaseException] = []
    team = [_Helper(drain, errors) for _ in range(helpers)]
    started: list[int] = []
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, or out of threads
            _start(team, started)
        if not takes_part:
            for helper in team[: len(started)]:
                helper.wait()
        drain()
    finally:
        while started:
            try:
                waiting.clear()
                team[len(started) - 1].wait()
                started.pop()
            except BaseException as error:  # from a signal's handler
                errors.append(error)
        wait_until_gone(helper.native_id for helper in team)
    if errors:
        raise errors[0]
    return None


def apart(function: Callable[[], _Result]) -> _Result:
    """Call a function on a thread with a large stack, where none of the program's own code runs.

    Signals' handlers run only on the main thread. Finalizers would run here if garbage were
    collected, and one that wanted a lock of the waiting caller's would wait for ever.
    """
    results: list[_Result] = []
    with BUILD_LOCK, _collection_paused():
        share([lambda: results.append(function())], helpers=1, takes_part=False)
    return results[0]


def wait_until_gone(native_ids: Iterable[int | None]) -> None:
    """Linux counts a thread for a moment after it ends, and Python then warns of it at a fork."""
    deadline = time.monotonic() + _PATIENCE
    never = system_threads.allocate_lock()
    never.acquire()
    for native_id in native_ids:
        while Path(f"/proc/self/task/{native_id}").exists() and time.monotonic() < deadline:
            never.acquire(timeout=1e-5)  # gevent's `sleep` would run other greenlets meanwhile


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """A threshold of 0 pauses the collector, and leaves `gc.disable` for the program to use."""
    threshold = gc.get_threshold()[0]
    try:
        gc.set_threshold(0)
        yield
    finally:
        if gc.get_threshold()[0] == 0:  # or else another thread has chosen a new one
            gc.set_threshold(threshold)


def _start(team: Sequence[_Helper], started: list[int]) -> None:
    """Start the threads in order, and add to `started` the identifier of each that does start."""
    calls = [(helper.run, ()) for helper in team]
    with _starting:
        programs_own = system_threads.stack_size(STACK_BYTES)
        try:
            # This loop runs in C, so no signal's handler comes between a start and its record.
            started.extend(itertools.starmap(system_threads.start_new_thread, calls))
        finally:
            system_threads.stack_size(programs_own)


at_fork(_starting.acquire, _starting.release, _starting.release)
