"""The one lock around everything that is built once: backends, tables and machine code.

One re-entrant lock has no ordering to get wrong. A fork waits for it, because a child that
inherits a half-finished import or compilation hangs.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from ukernel.process import float_mode

_Result = TypeVar("_Result")

#: The system's own threads and locks. gevent and eventlet put green ones in `threading` and
#: `_thread`, which have no stack of their own and cannot wait for a real thread. So this is a
#: second instance of the built-in module, which nothing has patched.
if TYPE_CHECKING:
    import _thread as system_threads
else:
    _spec = importlib.machinery.BuiltinImporter.find_spec("_thread")
    system_threads = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(system_threads)

BUILD_LOCK = system_threads.RLock()

__all__ = ["BUILD_LOCK", "at_fork", "built_once", "imported", "system_threads"]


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
    `keep` is the most results to hold.
    """
    under_lock = functools.lru_cache(keep)(build)

    @functools.lru_cache(keep)  # a hit must not wait for another thread's build
    @functools.wraps(build)
    def get(*key: Hashable) -> _Result:
        with BUILD_LOCK, float_mode.standard():
            return under_lock(*key)

    return get


def imported(name: str) -> ModuleType:
    """A module of ours, imported under the lock so that no fork inherits half of it."""
    with BUILD_LOCK:
        return importlib.import_module(name)
