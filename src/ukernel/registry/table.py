"""Adding rows to operators: from the installed backends, on first use, and from this program."""

import functools
import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from ukernel.core.errors import BackendWarning, RegistrationError, summary
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry import plugins
from ukernel.registry.implementations import (
    LOCAL,
    REFERENCE,
    Implementation,
    Named,
    Registry,
    fitted_to,
)
from ukernel.registry.origins import Origin
from ukernel.registry.plugins import Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# How a backend fails if the library that it extends, or its own module, is only half imported.
_TOO_EARLY = (ImportError, AttributeError, KeyError, RegistrationError)


class _VersionAfterLoading:
    """Stands in for `Table.version` while a backend waits, so that no cache can hide it."""

    def __get__(self, table: "Table", owner: object = None) -> int:
        table.load()
        return table._changes


class _Deferred(NamedTuple):
    """A backend's rows for the operators of some modules, which have not been used yet."""

    backend: str
    modules: Collection[str]
    register: Callable[[], None]


class Table:
    """Every change to any operator's rows goes through here. The operators hold the rows.

    `version` changes whenever the rows or the profile do, so that caches of selections can tell.
    """

    version: Any = _VersionAfterLoading()

    def __init__(self) -> None:
        self.version = self._changes = 0
        self.local = Registry(LOCAL, self._add)
        self._origins: weakref.WeakKeyDictionary[Named, dict[str, Origin]]
        self._origins = weakref.WeakKeyDictionary()
        self._backends: dict[object, Backend] = {}
        self._left_out: list[EntryPoint] | None = None  # the backends that no policy has let in
        self._queue: list[EntryPoint] = []  # those that have yet to load
        self._by_name: list[Implementation] = []
        self._given: weakref.WeakKeyDictionary[Named, set[Implementation]] = (
            weakref.WeakKeyDictionary()
        )
        self._deferred: list[_Deferred] = []
        self._running: _Deferred | None = None
        self._awaited: list[Any] = []  # the specs of the imports that may be in their way
        self._is_loading = self._is_loaded = False
        self._added: list[tuple[Named, Implementation]] = []  # while this backend has been loading
        self._displaced: list[
            tuple[Named, Implementation]
        ] = []  # local rows whose names backends wanted

    def backends(self) -> list[Backend]:
        """Every installed backend: loaded, failed or left out."""
        self.load()
        left_out = [(entry.name, plugins.version_of(entry)) for entry in self._left_out or ()]
        return [*self._backends.values(), *(Backend(*x, is_left_out=True) for x in left_out)]

    def left_out(self) -> list[str]:
        """The names of the backends that no policy has let in so far."""
        return [entry.name for entry in self._left_out or ()]

    def by_name(self) -> list[Implementation]:
        """The rows that were added to a name."""
        return list(self._by_name)

    def discard(self, operator: Named, unwanted: Callable[[Implementation], bool]) -> None:
        """Remove some of an operator's rows."""
        with BUILD_LOCK:
            for implementation in list(filter(unwanted, operator.own_implementations.values())):
                del operator.own_implementations[implementation.name]
                self.note_a_change()

    def load(self, admits: Callable[[str], bool] = plugins.BUILT_IN.__contains__) -> None:
        """Load, once, the installed backends whose names a policy `admits`.

        One that fails during an import may have needed that module, so it is tried again after.
        """
        if self._left_out is None or any(admits(entry.name) for entry in self._left_out):
            self._let_in(admits)
        if self._is_loaded or (self._awaited and all(map(_is_importing, self._awaited))):
            return
        with BUILD_LOCK:
            if self._is_loaded or self._is_loading:  # by this thread, if a backend runs an operator
                return
            self._is_loading = True
            try:
                failed = self._load_the_queue()
            finally:  # after Ctrl-C, the next call goes on from where this one stopped
                self._is_loading = False
                self._added.clear()
        _warn_of(failed)

    def complete(self, operator: Named, name: str | None = None) -> None:
        """Give an operator the rows that waited for its first use, and any added to this name."""
        failed = []
        with BUILD_LOCK:
            for deferred in [each for each in self._deferred if operator.home in each.modules]:
                if deferred in self._deferred:  # or else an earlier one has caused it to run
                    failed += self._run(deferred)
            given = self._given.setdefault(operator, set())
            for implementation in [
                implementation
                for implementation in self._by_name
                if implementation.operator == name and implementation not in given
            ]:
                given.add(implementation)
                try:
                    self._add_by_name(operator, implementation)
                except RegistrationError as error:
                    failed.append(self._fault(implementation, implementation.backend, error))
            failed += [] if self._is_loading else self._drop_the_displaced()
        _warn_of(failed)

    def _let_in(self, admits: Callable[[str], bool]) -> None:
        with BUILD_LOCK:
            entries = plugins.entry_points() if self._left_out is None else self._left_out
            wanted = [x for x in entries if x.name in plugins.BUILT_IN or admits(x.name)]
            self._queue += wanted
            self._is_loaded, self._awaited = not self._queue, []
            self._left_out = [entry for entry in entries if entry not in wanted]

    def _load_the_queue(self) -> list[Backend]:
        """Returns the backends that have now failed for good."""
        self._awaited, imports, settled = [], _imports_under_way(), []
        for entry in list(self._queue):
            if self._try(entry, may_wait=bool(imports)):
                self._queue.remove(entry)
                settled.append(self._backends[entry.name, entry.value])
        settled += self._drop_the_displaced()
        self._awaited, self._is_loaded = imports if self._queue else [], not self._queue
        self.note_a_change()
        return [backend for backend in settled if backend.error]

    def _run(self, deferred: _Deferred) -> list[Backend]:
        """Rows that were added before a failure or Ctrl-C stay. After Ctrl-C, the rest follow."""
        self._deferred.remove(deferred)
        was_running, self._running = self._running, deferred
        try:
            deferred.register()
        except Exception as error:
            return [self._fault(deferred.register, deferred.backend, error)]
        except BaseException:
            self._deferred.append(deferred)
            raise
        finally:
            self._running = was_running
        return []

    def _drop_the_displaced(self) -> list[Backend]:
        failed = []
        while self._displaced and not self._running:
            operator, implementation = self._displaced.pop(0)
            if (
                first := operator.own_implementations.setdefault(
                    implementation.name, implementation
                )
            ) is not implementation:
                failed.append(self._fault(implementation, LOCAL, _clash(first)))
        return failed

    def _fault(self, key: object, backend: str, error: Exception) -> Backend:
        version = next((x.version for x in self._backends.values() if x.name == backend), "")
        self._backends[key] = Backend(backend, version, " ".join(summary(error).split()))
        return self._backends[key]

    def _add_by_name(self, operator: Named, implementation: Implementation) -> None:
        """The operator's own library could not know of this row, so any clash is the row's."""
        if implementation.name in operator.own_implementations:
            raise _clash(operator.own_implementations[implementation.name])
        operator.own_implementations[implementation.name] = fitted_to(operator, implementation)

    def _accept(self, operator: Named | str, implementation: Implementation) -> None:
        """A row from a backend. Those before it come first, so that a clash is the later one's."""
        if isinstance(operator, str):
            self._by_name.append(implementation)
            self.note_a_change()
        elif self._running is None:
            self.complete(operator)
            self._add(operator, implementation)
        elif (
            getattr(operator.own_implementations.get(implementation.name), "backend", None)
            != implementation.backend
        ):
            self._add(operator, implementation)

    def _defer(self, backend: str, modules: Collection[str], register: Callable[[], None]) -> None:
        self._deferred.append(_Deferred(backend, modules, register))

    def _try(self, entry: "EntryPoint", may_wait: bool) -> bool:
        """Load one backend, or note its error. Returns whether that is the last word."""
        key, version = (entry.name, entry.value), plugins.version_of(entry)
        namesake = next(other for other in plugins.entry_points() if other.name == entry.name)
        self._added.clear()
        by_name, deferred = list(self._by_name), list(self._deferred)
        try:
            if entry.name in (LOCAL, REFERENCE) or namesake is not entry:
                may_wait = False
                raise RegistrationError(f"{entry.value} has a duplicate backend name")
            defer = functools.partial(self._defer, entry.name)
            plugins.collect(entry, Registry(entry.name, self._accept, defer))
        except BaseException as error:
            is_a_failure = isinstance(error, Exception | SystemExit)
            is_final = is_a_failure and not (may_wait and isinstance(error, _TOO_EARLY))
            self._by_name, self._deferred = by_name, [x for x in self._deferred if x in deferred]
            for operator, implementation in self._added:
                if implementation.backend != LOCAL or (
                    is_final and not _is_a_bystander(implementation, entry)
                ):
                    self.discard(operator, {implementation}.__contains__)
            if not is_a_failure:
                raise
            self._backends[key] = Backend(entry.name, version, " ".join(summary(error).split()))
            return is_final
        self._backends[key] = Backend(entry.name, version)
        return True

    def _add(self, operator: Named, implementation: Implementation) -> None:
        with BUILD_LOCK:
            first = operator.own_implementations.get(implementation.name)
            if first is not None and first.backend != LOCAL:
                raise _clash(first)
            if implementation.backend == LOCAL:
                origin, origins = Origin.of(implementation), self._origins.setdefault(operator, {})
                if first is not None and not origin.repeats(
                    origins.get(implementation.name, origin)
                ):
                    raise _clash(first)
                origins[implementation.name] = origin
            elif first is not None:  # so that it does not matter which of the two came first
                self._displaced.append(
                    (operator, operator.own_implementations.pop(implementation.name))
                )
            operator.own_implementations[implementation.name] = implementation
            if self._is_loading and not self._running:
                self._added.append((operator, implementation))
            self.note_a_change()

    def note_a_change(self) -> None:
        """Outdate every remembered selection."""
        self.version = self._changes = self._changes + 1
        if self._awaited:
            del self.version


def _warn_of(failed: list[Backend]) -> None:
    for backend in failed:
        message = f"ukernel backend {backend.name!r} failed to load: {backend.error}"
        warnings.warn(message, BackendWarning, stacklevel=3)


def _clash(first: Implementation) -> RegistrationError:
    return RegistrationError(
        f"duplicate name: {first.operator} already has a row {first.name!r}, "
        f"from backend {first.backend!r}"
    )


def _is_importing(spec: object) -> bool:
    return getattr(spec, "_initializing", False)


def _imports_under_way() -> list[Any]:
    """The specs of the modules that this thread is in the middle of importing."""
    frames = traceback.walk_stack(inspect.currentframe())
    return list(filter(_is_importing, (frame.f_globals.get("__spec__") for frame, _ in frames)))


def _is_a_bystander(implementation: Implementation, entry: "EntryPoint") -> bool:
    """Whether a local row is from a library that the backend imported, and not the backend's."""
    package = str(getattr(implementation.prepare, "__module__", "")).partition(".")[0]
    return package not in (entry.module.partition(".")[0], "ukernel", "functools")


TABLE = Table()
