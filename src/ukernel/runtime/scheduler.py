"""Runs the parts of a Python row's window on a persistent pool of Python threads."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures

from ukernel.core import float_mode
from ukernel.core.lock import at_fork
from ukernel.core.window import Window
from ukernel.native.pool import MOST_THREADS, PARTS_PER_THREAD

# The cheapest kernels get through this in about 300 µs, which repays waking a thread.
_BYTES_PER_PART = 16 << 20
# With this much each, threads take several parts, so that a slow one holds nobody up.
_BYTES_PER_FURTHER_PART = 128 << 20

_pools: list["futures.ThreadPoolExecutor"] = []
at_fork(after_in_child=_pools.clear)  # the child has none of the threads


def part_count(bytes_touched: int, threads: int) -> int:
    """How many parts to cut some work into; 1 if sharing it would not pay."""
    if threads == 1 or bytes_touched < 2 * _BYTES_PER_PART:
        return 1
    if bytes_touched < threads * _BYTES_PER_PART:
        return bytes_touched // _BYTES_PER_PART
    further = bytes_touched // threads // _BYTES_PER_FURTHER_PART
    return threads * min(1 + further, PARTS_PER_THREAD)


def share(run: Callable[[Window], None], parts: list[Window], threads: int) -> None:
    """Run every part, on this thread and up to `threads - 1` others.

    However this ends, Ctrl-C included, no other thread is still running a part.
    """
    if threads == 1 or len(parts) == 1:
        for part in parts:
            run(part)
        return
    waiting, mode = deque(parts), float_mode.current()
    errors: list[BaseException] = []

    def drain() -> None:
        while True:
            try:
                part = waiting.popleft()
            except IndexError:
                return
            run(part)

    def assist(busy: threading.Lock) -> None:
        with busy, float_mode.applied(mode):
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Lock() for _ in range(min(threads, len(parts)) - 1)]
    try:
        for busy in helpers:
            try:
                _pool().submit(contextvars.copy_context().run, assist, busy)
            except RuntimeError:  # the interpreter is exiting, or out of threads
                break
        drain()
    finally:
        while helpers:
            try:
                waiting.clear()
                with helpers[-1]:
                    helpers.pop()
            except KeyboardInterrupt as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _pool() -> "futures.ThreadPoolExecutor":
    if not _pools:  # a pool that loses this race starts no thread
        _pools.append(futures.ThreadPoolExecutor(MOST_THREADS, "ukernel"))
    return _pools[0]
