"""Which backends, rows, CPU features and threads may be used."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, NamedTuple

from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError, unknown
from ukernel.core.features import feature_name, standard_name
from ukernel.host.cores import default_threads
from ukernel.host.detection import host_without
from ukernel.process.lock import at_fork
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.plugins import backend_names
from ukernel.registry.table import TABLE


class Policy(NamedTuple):
    """`backends` is an ordered allow-list, or `None` for all. `excluded` has names and globs."""

    backends: tuple[str, ...] | None
    disabled_features: frozenset[str]
    threads: int
    excluded: tuple[str, ...] = ()

    def objection(self, implementation: Implementation) -> str:
        """Why this policy does not allow a row; empty if it does."""
        if self.backends is not None and implementation.backend not in self.backends:
            return f"the policy allows only {', '.join(self.backends) or 'no backend'}"
        for pattern in self.excluded:
            if pattern in (implementation.backend, implementation.name) or fnmatchcase(
                implementation.name, pattern
            ):
                return f"the policy excludes {pattern}"
        return ""

    def admits(self, backend: str) -> bool:
        """Whether any row of a backend might be allowed, so that it has to be loaded."""
        return (self.backends is None or backend in self.backends) and backend not in self.excluded

    def with_reference(self) -> "Policy":
        """This policy, but with the reference allowed."""
        return self._replace(
            backends=None if self.backends is None else (*self.backends, REFERENCE),
            excluded=tuple(name for name in self.excluded if not fnmatchcase(REFERENCE, name)),
        )

    def allowing_all(self) -> "Policy":
        """This policy, but with no backend or row ruled out."""
        return self._replace(backends=None, excluded=())

    def cpu(self, board: Cpu | None = None) -> Cpu:
        """The host, or `board`, as this policy lets selection see it."""
        TABLE.load(self.admits)  # backends may define features
        if board is None:
            return host_without(self.disabled_features)
        if not isinstance(board, Cpu):
            raise ValidationError(f"cpu must be a uk.Cpu; given {board!r}")
        return board.with_defined().without(self.disabled_features)


_in_context: ContextVar[Policy | None] = ContextVar("ukernel_policy", default=None)


def current_policy() -> Policy:
    """The innermost `use`, or else the process's own."""
    return _in_context.get() or _from_environment()


@contextlib.contextmanager
def use(
    backends: Iterable[str] | None = None,
    disable_features: Iterable[str] = (),
    threads: int | None = None,
    *,
    exclude: Iterable[str] = (),
) -> Iterator[None]:
    """Set the policy for what is configured inside the `with`, in this thread or task only.

    `backends` is an ordered allow-list: `["simd"]` forbids falling back, and `["reference"]`
    forces it. Disabled features add to those already disabled, and take their dependents along.
    `exclude` takes backends' names, and rows' names or globs. It adds to those already excluded.
    """
    with under(_amended(current_policy(), backends, disable_features, threads, exclude)):
        yield


@contextlib.contextmanager
def under(policy: Policy) -> Iterator[None]:
    """Put a whole policy in force, in this thread or task."""
    token = _in_context.set(policy)
    try:
        yield
    finally:
        _in_context.reset(token)


def _amended(base: Policy, backends: Any, disabled: Any, threads: Any, exclude: Any) -> Policy:
    excluded = _names(exclude or ())
    if not all(isinstance(name, str) for name in excluded):
        raise ValidationError(f"exclude takes names of backends and rows; given {exclude!r}")
    if backends is not None:
        backends, known = _names(backends), backend_names()
        for name in backends:
            if name not in known:
                raise ValidationError(unknown("backend", name, known))
    if threads is not None and not (isinstance(threads, Integral) and int(threads) >= 1):
        raise ValidationError(f"threads must be an integer from 1 up; given {threads!r}")
    policy = Policy(
        base.backends if backends is None else backends,
        base.disabled_features,
        int(threads or base.threads),
        tuple(dict.fromkeys(base.excluded + excluded)),
    )
    features = [_feature_under(policy, spelling) for spelling in _names(disabled or ())]
    return policy._replace(disabled_features=policy.disabled_features.union(features))


def _feature_under(policy: Policy, spelling: Any) -> str:
    """A feature's name. One that is unknown may be a backend's, unless they have all loaded."""
    if isinstance(spelling, str) and not standard_name(spelling):
        with under(policy):
            TABLE.load(policy.admits)
        if any(backend.is_left_out or backend.error for backend in TABLE.backends()):
            return standard_name(spelling) or spelling.lower()
    return feature_name(spelling)


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    if not isinstance(value, Iterable):
        raise ValidationError(f"wanted a list of names; given {value!r}")
    return tuple(value)


@functools.cache
def _from_environment() -> Policy:
    backends, disabled, threads, exclude = (
        os.environ.get(f"UKERNEL_{name}", "").strip() or None
        for name in ("BACKENDS", "DISABLE_FEATURES", "THREADS", "EXCLUDE")
    )
    count = int(threads) if threads and threads.isdecimal() else threads
    try:
        return _amended(
            Policy(None, frozenset(), default_threads()), backends, disabled, count, exclude
        )
    except ValidationError as error:
        raise ValidationError(
            f"in UKERNEL_BACKENDS, UKERNEL_DISABLE_FEATURES or UKERNEL_THREADS: {error}"
        ) from None


at_fork(after_in_child=_from_environment.cache_clear)  # workers often set their own limits
