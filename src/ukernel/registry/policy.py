"""Which backends, CPU features and threads may be used."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import Any, NamedTuple

from ukernel.core.cpu import Cpu, feature_name
from ukernel.core.errors import ValidationError, unknown
from ukernel.core.lock import at_fork
from ukernel.registry.cores import default_threads
from ukernel.registry.plugins import backend_names
from ukernel.selectors.host import host_cpu


class Policy(NamedTuple):
    """`backends` is an ordered allow-list, or `None` for all."""

    backends: tuple[str, ...] | None
    disabled_features: frozenset[str]
    threads: int

    def cpu(self, board: Cpu | None = None) -> Cpu:
        """The host, or `board`, as this policy lets selection see it."""
        if board is None:
            return _host_without(self.disabled_features)
        if not isinstance(board, Cpu):
            raise ValidationError(f"cpu must be a uk.Cpu; given {board!r}")
        return board.without(self.disabled_features)


_in_context: ContextVar[Policy | None] = ContextVar("ukernel_policy", default=None)


def current_policy() -> Policy:
    """The innermost `use`, or else the process's own."""
    return _in_context.get() or _from_environment()


@contextlib.contextmanager
def use(
    backends: Iterable[str] | None = None,
    disable_features: Iterable[str] = (),
    threads: int | None = None,
) -> Iterator[None]:
    """Set the policy for what is configured inside the `with`, in this thread or task only.

    `backends` is an ordered allow-list: `["simd"]` forbids falling back, and `["reference"]`
    forces it. Disabled features add to those already disabled, and take their dependents along.
    """
    token = _in_context.set(_amended(current_policy(), backends, disable_features, threads))
    try:
        yield
    finally:
        _in_context.reset(token)


def _amended(base: Policy, backends: Any, disabled: Any, threads: Any) -> Policy:
    if backends is not None:
        backends, known = _names(backends), backend_names()
        for name in backends:
            if name not in known:
                raise ValidationError(unknown("backend", name, known))
    if threads is not None and not (isinstance(threads, Integral) and int(threads) >= 1):
        raise ValidationError(f"threads must be an integer from 1 up; given {threads!r}")
    return Policy(
        base.backends if backends is None else backends,
        base.disabled_features.union(map(feature_name, _names(disabled or ()))),
        int(threads or base.threads),
    )


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    if not isinstance(value, Iterable):
        raise ValidationError(f"wanted a list of names; given {value!r}")
    return tuple(value)


@functools.cache
def _from_environment() -> Policy:
    backends, disabled, threads = (
        os.environ.get(f"UKERNEL_{name}", "").strip() or None
        for name in ("BACKENDS", "DISABLE_FEATURES", "THREADS")
    )
    count = int(threads) if threads and threads.isdecimal() else threads
    try:
        return _amended(Policy(None, frozenset(), default_threads()), backends, disabled, count)
    except ValidationError as error:
        raise ValidationError(
            f"in UKERNEL_BACKENDS, UKERNEL_DISABLE_FEATURES or UKERNEL_THREADS: {error}"
        ) from None


at_fork(after_in_child=_from_environment.cache_clear)  # workers often set their own limits


@functools.cache
def _host_without(disabled: frozenset[str]) -> Cpu:
    return host_cpu().without(disabled)
