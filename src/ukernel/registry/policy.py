"""The policy: which backends, implementations, CPU features and threads may be used.

It starts from the environment. `set_policy` changes that for every thread, and each `use` changes
the result again for one thread or task.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from fnmatch import fnmatchcase
from numbers import Integral
from typing import NamedTuple

from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError, unknown
from ukernel.core.features import feature_name, standard_name
from ukernel.host.cores import default_threads
from ukernel.host.detection import host_without
from ukernel.process.lock import BUILD_LOCK, at_fork
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.plugins import backend_names
from ukernel.registry.table import TABLE


class Policy(NamedTuple):
    """What selection may use. `backends` is an ordered allow-list, or `None` for all.

    `excluded` and `enabled` have backends' names, and implementations' names or globs. With a
    `board`, kernels are configured for that CPU, to be exported: they are neither linked nor run.
    """

    backends: tuple[str, ...] | None
    disabled_features: frozenset[str]
    threads: int
    excluded: tuple[str, ...] = ()
    enabled: tuple[str, ...] = ()
    board: Cpu | None = None

    def objection(self, implementation: Implementation, is_pinned: bool = False) -> str:
        """Why this policy does not allow an implementation; empty if it does."""
        if self.backends is not None and implementation.backend not in self.backends:
            return f"the policy allows only {', '.join(self.backends) or 'no backend'}"
        for pattern in self.excluded:
            if _matches(pattern, implementation):
                return f"the policy excludes {pattern}"
        if not implementation.opt_in or is_pinned:
            return ""
        if any(_matches(pattern, implementation) for pattern in self.enabled):
            return ""
        name = implementation.owner if implementation.is_installed else implementation.name
        return (
            f"it is opt-in, since {implementation.opt_in}; enable it with "
            f"uk.use(enable=[{name!r}]) or UKERNEL_ENABLE={name}"
        )

    def admits(self, backend: str) -> bool:
        """Whether any implementation of a backend might be allowed, so that it has to be loaded."""
        return (self.backends is None or backend in self.backends) and backend not in self.excluded

    def with_reference(self) -> "Policy":
        """This policy, but with the reference allowed."""
        return self._replace(
            backends=None if self.backends is None else (*self.backends, REFERENCE),
            excluded=tuple(name for name in self.excluded if not fnmatchcase(REFERENCE, name)),
        )

    def allowing_all(self) -> "Policy":
        """This policy, but such that any implementation can be pinned. It enables nothing."""
        return self._replace(backends=None, excluded=())

    def cpu(self, board: Cpu | None = None) -> Cpu:
        """The host, or `board`, as this policy lets selection see it."""
        TABLE.load(self.admits)  # backends may define features
        if board is None and self.board is not None:
            return self.board
        if board is None:
            return host_without(self.disabled_features)
        if not isinstance(board, Cpu):
            raise ValidationError(f"cpu must be a uk.Cpu; given {board!r}")
        return board.with_defined().without(self.disabled_features)


class _Changes(NamedTuple):
    """The arguments of one `use` or `set_policy`, once they have been checked."""

    backends: tuple[str, ...] | None = None
    disabled_features: frozenset[str] = frozenset()
    threads: int | None = None
    excluded: tuple[str, ...] = ()
    enabled: tuple[str, ...] = ()

    def applied_to(self, base: Policy) -> Policy:
        return Policy(
            backends=base.backends if self.backends is None else self.backends,
            disabled_features=base.disabled_features | self.disabled_features,
            threads=self.threads or base.threads,
            excluded=tuple(dict.fromkeys(base.excluded + self.excluded)),
            enabled=tuple(dict.fromkeys(base.enabled + self.enabled)),
            board=base.board,
        )


#: The arguments of the last `set_policy`.
_outermost = _Changes()


class _Scope:
    """The process, or one `with` block. Its policy is derived again after a `set_policy`.

    Two scopes that have the same `key` have the same policy, for as long as `TABLE.version` stays.
    """

    __slots__ = ("_derive", "key", "outermost", "policy")
    policy: Policy

    def __init__(self, derive: Callable[[], Policy], key: object) -> None:
        self._derive, self.key = derive, key
        self.outermost: _Changes | None = None  # those from which `policy` was derived

    def current(self) -> Policy:
        """The scope's policy as it is now."""
        if (outermost := _outermost) is self.outermost:
            return self.policy
        policy = self._derive()
        # Only a scope that has a policy already, or the process's, can be shared between threads.
        is_shared = self.outermost is not None or self is _PROCESS
        with BUILD_LOCK if is_shared else contextlib.nullcontext():
            self.policy = policy
            self.outermost = outermost
        return policy


@functools.lru_cache(256)
def _key_of(*description: Hashable) -> object:
    """One object for all equal descriptions, which is quicker to hash than they are."""
    return object()


def _policy_of_the_process() -> Policy:
    return _outermost.applied_to(_from_environment())


_PROCESS = _Scope(_policy_of_the_process, key=object())
_scope: ContextVar[_Scope] = ContextVar("ukernel_policy", default=_PROCESS)
#: For the key of a dispatched call, which cannot spare the time to call `current_policy`.
current_scope = _scope.get


def current_policy() -> Policy:
    """The policy of the innermost `use`, or else the process's own."""
    scope = _scope.get()
    return scope.policy if scope.outermost is _outermost else scope.current()


@contextlib.contextmanager
def use(
    backends: Iterable[str] | None = None,
    disable_features: Iterable[str] = (),
    threads: int | None = None,
    *,
    exclude: Iterable[str] = (),
    enable: Iterable[str] = (),
) -> Iterator[None]:
    """Set the policy for what is configured inside the `with`, in this thread or task only.

    Args:
        backends: An ordered allow-list. `["simd"]` forbids falling back, and `["reference"]`
            forces it.
        disable_features: CPU features to do without, along with those that depend on them.
        threads: The most threads for one run.
        exclude: Backends' names, and implementations' names or globs, to do without.
        enable: The same, to let opt-in implementations run. `exclude` beats it.

    Nested uses add up their disabled features, exclusions and enabled names.
    """
    outer = _scope.get()
    changes = _checked(outer.current(), backends, disable_features, threads, exclude, enable)
    scope = _Scope(lambda: changes.applied_to(outer.current()), _key_of(outer.key, changes))
    with _inside(scope):
        yield


def set_policy(
    backends: Iterable[str] | None = None,
    disable_features: Iterable[str] = (),
    threads: int | None = None,
    *,
    exclude: Iterable[str] = (),
    enable: Iterable[str] = (),
) -> None:
    """Set the policy for every thread, as if the whole program were inside this `uk.use`.

    Each call replaces the last, so `set_policy()` goes back to the environment's policy. A forked
    worker inherits it, but a spawned one does not.
    """
    global _outermost
    changes = _checked(_from_environment(), backends, disable_features, threads, exclude, enable)
    with BUILD_LOCK:
        _outermost = changes
        TABLE.note_a_change()


def under(policy: Policy) -> contextlib.AbstractContextManager[None]:
    """Put a whole policy in force, in this thread or task."""
    return _inside(_Scope(lambda: policy, _key_of(policy)))


@contextlib.contextmanager
def _inside(scope: _Scope) -> Iterator[None]:
    scope.current()
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def _matches(pattern: str, implementation: Implementation) -> bool:
    names = implementation.backend, implementation.owner, implementation.name
    return pattern in names or fnmatchcase(implementation.name, pattern)


def _checked(
    base: Policy,
    backends: object,
    disable_features: object,
    threads: object,
    exclude: object,
    enable: object,
) -> _Changes:
    """The arguments of `use`, which are to change the policy `base`."""
    listed = None if backends is None else _names("backends", backends)
    for name in listed or ():
        if name not in backend_names():
            raise ValidationError(unknown("backend", name, backend_names()))
    if not (threads is None or (isinstance(threads, Integral) and int(threads) >= 1)):
        raise ValidationError(f"threads must be an integer from 1 up; given {threads!r}")
    changes = _Changes(
        backends=listed,
        threads=None if threads is None else int(threads),
        excluded=_names("exclude", exclude),
        enabled=_names("enable", enable),
    )
    if not (spellings := _names("disable_features", disable_features)):
        return changes
    features = [_feature_under(changes.applied_to(base), spelling) for spelling in spellings]
    return changes._replace(disabled_features=frozenset(features))


def _feature_under(policy: Policy, spelling: str) -> str:
    """A feature's name. One that is unknown may be a backend's, unless they have all loaded."""
    if not standard_name(spelling):
        with under(policy):
            TABLE.load(policy.admits)
        if any(backend.is_left_out or backend.error for backend in TABLE.backends()):
            return standard_name(spelling) or spelling.lower()
    return feature_name(spelling)


def _names(argument: str, value: object) -> tuple[str, ...]:
    """The names in a list, or in a string that separates them by commas or spaces."""
    if value is None or (isinstance(value, tuple) and not value):
        return ()
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    if isinstance(value, Iterable):
        names = tuple(value)
        if all(isinstance(name, str) for name in names):
            return names
    raise ValidationError(f"wanted a list of names as {argument}; given {value!r}")


@functools.cache
def _from_environment() -> Policy:
    backends, disabled, threads, exclude, enable = (
        os.environ.get(f"UKERNEL_{name}", "").strip() or None
        for name in ("BACKENDS", "DISABLE_FEATURES", "THREADS", "EXCLUDE", "ENABLE")
    )
    count = int(threads) if threads and threads.isdecimal() else threads
    default = Policy(backends=None, disabled_features=frozenset(), threads=default_threads())
    try:
        return _checked(default, backends, disabled, count, exclude, enable).applied_to(default)
    except ValidationError as error:
        raise ValidationError(
            f"in UKERNEL_BACKENDS, UKERNEL_DISABLE_FEATURES or UKERNEL_THREADS: {error}"
        ) from None


def _read_the_environment_again() -> None:
    _from_environment.cache_clear()
    _PROCESS.outermost, _PROCESS.key = None, object()


at_fork(after_in_child=_read_the_environment_again)  # workers often set their own limits
