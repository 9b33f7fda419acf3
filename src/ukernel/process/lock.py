"""The one lock around everything that is built once: backends, tables, machine code.

One re-entrant lock has no ordering to get wrong. A fork waits for it, because a child that
inherits a half-finished import or compilation hangs.
"""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from ukernel.process import float_mode

_Result = TypeVar("_Result")

BUILD_LOCK = threading.RLock()


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


at_fork(
    before=BUILD_LOCK.acquire,
    after_in_parent=BUILD_LOCK.release,
    after_in_child=BUILD_LOCK.release,
)


def built_once(build: Callable[..., _Result], keep: int | None = None) -> Callable[..., _Result]:
    """Cache `build` by its arguments. Threads that miss together build once between them.

    The result outlives the caller's floating-point mode, so it is built in the standard one.
    """
    under_lock = functools.lru_cache(keep)(build)

    @functools.lru_cache(keep)  # a hit must not wait for another thread's build
    @functools.wraps(build)
    def get(*key: object) -> _Result:
        with BUILD_LOCK, float_mode.standard():
            return under_lock(*key)

    return get


def imported(name: str) -> ModuleType:
    """A module of ours, imported under the lock so that no fork inherits half of it."""
    with BUILD_LOCK:
        return importlib.import_module(name)
