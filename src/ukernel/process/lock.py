"""The one lock around everything that is built once: backends, tables and machine code.

One re-entrant lock has no ordering to get wrong. A fork waits for it, because a child that
inherits a half-finished import or compilation hangs.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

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

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python's own, less the lock that 3.11 shares among all the instances of a class.

        A fork does not wait for that lock, and a child that inherits it from another thread hangs.
        """

        def __init__(self, compute):
            super().__init__(compute)
            self.lock = contextlib.nullcontext()


__all__ = ["BUILD_LOCK", "at_fork", "built_once", "cached_property", "imported", "system_threads"]


class _ForkHandlers(NamedTuple):
    before: Callable[[], object]
    after_in_parent: Callable[[], object]
    after_in_child: Callable[[], object]


_handlers: list[_ForkHandlers] = []
#: By thread, the handlers whose `before` has run for the fork that is under way.
_entered: dict[int, list[_ForkHandlers]] = {}


def _nothing() -> None:
    pass


def at_fork(
    before: Callable[[], object] = _nothing,
    after_in_parent: Callable[[], object] = _nothing,
    after_in_child: Callable[[], object] = _nothing,
) -> None:
    """Like `os.register_at_fork`, but the handlers run under the build lock, and in pairs.

    With Python's own, a module that is imported while a fork waits gets only its `after` call.
    """
    _handlers.append(_ForkHandlers(before, after_in_parent, after_in_child))


def _before_fork() -> None:
    entered = _entered[system_threads.get_ident()] = []
    for handlers in _handlers:  # the lock is first, and the list may grow while it is awaited
        handlers.before()
        entered.append(handlers)


def _after_fork(in_child: bool) -> None:
    for handlers in reversed(_entered.pop(system_threads.get_ident(), [])):
        (handlers.after_in_child if in_child else handlers.after_in_parent)()


at_fork(BUILD_LOCK.acquire, BUILD_LOCK.release, BUILD_LOCK.release)
if hasattr(os, "register_at_fork"):
    # A fork takes locks in the reverse order of their registration. It must take logging's after
    # ours, because a thread that holds ours may log.
    importlib.import_module("logging")
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=functools.partial(_after_fork, in_child=False),
        after_in_child=functools.partial(_after_fork, in_child=True),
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
    """A module, imported under the lock so that no fork inherits half of it."""
    with BUILD_LOCK:
        return importlib.import_module(name)
