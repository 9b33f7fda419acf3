"""Python threads that last for one piece of work, and never across a fork.

A program may have made its threads' stacks tiny, so ours have a size of their own.
"""

import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ukernel.process import float_mode
from ukernel.process.lock import BUILD_LOCK, at_fork

_Result = TypeVar("_Result")

MAX_THREADS = 256
CHUNKS_PER_THREAD = 4  # so that a slow thread holds nobody up for long
STACK_BYTES = 8 << 20
_PATIENCE = 1.0  # seconds; the system may have given an ended thread's number to another

_starting = threading.RLock()


def share(jobs: Iterable[Callable[[], object]], helpers: int, takes_part: bool = True) -> None:
    """Do every job, on up to so many other threads, and on this one if it `takes_part` or must.

    However this ends, Ctrl-C included, the other threads have ended.
    """
    if not helpers:
        for job in jobs:
            job()
        return
    waiting, mode = deque(jobs), float_mode.current()
    errors: list[BaseException] = []

    def drain() -> None:
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            job()

    def assist(busy: threading.Lock) -> None:
        with busy, float_mode.applied(mode):
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    locks = [threading.Lock() for _ in range(helpers)]
    threads = [
        threading.Thread(None, contextvars.copy_context().run, "ukernel", (assist, busy))
        for busy in locks
    ]
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, or out of threads
            _start(threads)
            for thread in () if takes_part else threads:
                thread.join()
        drain()
    finally:
        while locks:
            try:
                waiting.clear()
                with locks[-1]:
                    locks.pop()
            except BaseException as error:  # from a signal's handler
                errors.append(error)
        wait_until_gone(thread.native_id for thread in threads)
    if errors:
        raise errors[0]


def apart(function: Callable[[], _Result]) -> _Result:
    """Call a function where no signal's handler can interrupt it, and with room on the stack."""
    results: list[_Result] = []
    share([lambda: results.append(function())], helpers=1, takes_part=False)
    return results[0]


def wait_until_gone(numbers: Iterable[int | None]) -> None:
    """Linux counts a thread for a moment after it ends, and Python then warns of it at a fork."""
    deadline = time.monotonic() + _PATIENCE
    for number in numbers:
        while Path(f"/proc/self/task/{number}").exists() and time.monotonic() < deadline:
            time.sleep(1e-5)


def _start(threads: Iterable[threading.Thread]) -> None:
    with _starting:
        programs_own = threading.stack_size(STACK_BYTES)
        try:
            for thread in threads:
                thread.start()
        finally:
            threading.stack_size(programs_own)


def _before_fork() -> None:
    BUILD_LOCK.acquire()  # first, as when compiling
    _starting.acquire()


def _after_fork() -> None:
    _starting.release()
    BUILD_LOCK.release()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
