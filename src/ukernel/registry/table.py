"""Adding rows to operators: from the installed backends, on first use, and from this program."""

import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ukernel.core.errors import BackendWarning, RegistrationError, summary
from ukernel.core.lock import BUILD_LOCK
from ukernel.registry import plugins
from ukernel.registry.origins import Origin
from ukernel.registry.plugins import Backend
from ukernel.registry.rows import LOCAL, REFERENCE, Named, Registry, Row

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# How a backend fails if the library that it extends, or its own module, is only half imported.
_TOO_EARLY = (ImportError, AttributeError, KeyError, RegistrationError)


class _VersionAfterLoading:
    """Stands in for `Table.version` while a backend waits, so that no cache can hide it."""

    def __get__(self, table: "Table", owner: object = None) -> int:
        table.load()
        return table._changes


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
        self._queue: list[EntryPoint] | None = None  # the backends that have yet to load
        self._awaited: list[Any] = []  # the specs of the imports that may be in their way
        self._is_loading = self._is_loaded = False
        self._added: list[tuple[Named, Row]] = []  # while this backend has been loading
        self._displaced: list[tuple[Named, Row]] = []  # local rows whose names backends wanted

    def backends(self) -> list[Backend]:
        """Every installed backend, loaded or failed."""
        self.load()
        return list(self._backends.values())

    def discard(self, operator: Named, unwanted: Callable[[Row], bool]) -> None:
        """Remove some of an operator's rows."""
        with BUILD_LOCK:
            for row in list(filter(unwanted, operator.own_rows.values())):
                del operator.own_rows[row.name]
                self.note_a_change()

    def load(self) -> None:
        """Load the installed backends, once.

        One that fails during an import may have needed that module, so it is tried again after.
        """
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
        for backend in failed:
            message = f"ukernel backend {backend.name!r} failed to load: {backend.error}"
            warnings.warn(message, BackendWarning, stacklevel=2)

    def _load_the_queue(self) -> list[Backend]:
        """Returns the backends that have now failed for good."""
        if self._queue is None:
            self._queue = list(plugins.entry_points())
        self._awaited, imports, settled = [], _imports_under_way(), []
        for entry in list(self._queue):
            if self._try(entry, may_wait=bool(imports)):
                self._queue.remove(entry)
                settled.append(self._backends[entry.name, entry.value])
        while self._displaced:
            operator, row = self._displaced.pop(0)
            if (first := operator.own_rows.setdefault(row.name, row)) is not row:
                self._backends[row] = Backend(LOCAL, error=summary(_clash(first)))
                settled.append(self._backends[row])
        self._awaited, self._is_loaded = imports if self._queue else [], not self._queue
        self.note_a_change()
        return [backend for backend in settled if backend.error]

    def _try(self, entry: "EntryPoint", may_wait: bool) -> bool:
        """Load one backend, or note its error. Returns whether that is the last word."""
        key, version = (entry.name, entry.value), plugins.version_of(entry)
        namesake = next(other for other in plugins.entry_points() if other.name == entry.name)
        self._added.clear()
        try:
            if entry.name in (LOCAL, REFERENCE) or namesake is not entry:
                may_wait = False
                raise RegistrationError(f"{entry.value} has a duplicate backend name")
            plugins.collect(entry, self._add)
        except BaseException as error:
            is_a_failure = isinstance(error, Exception | SystemExit)
            is_final = is_a_failure and not (may_wait and isinstance(error, _TOO_EARLY))
            for operator, row in self._added:
                if row.backend != LOCAL or (is_final and not _is_a_bystander(row, entry)):
                    self.discard(operator, {row}.__contains__)
            if not is_a_failure:
                raise
            self._backends[key] = Backend(entry.name, version, " ".join(summary(error).split()))
            return is_final
        self._backends[key] = Backend(entry.name, version)
        return True

    def _add(self, operator: Named, row: Row) -> None:
        with BUILD_LOCK:
            first = operator.own_rows.get(row.name)
            if first is not None and first.backend != LOCAL:
                raise _clash(first)
            if row.backend == LOCAL:
                origin, origins = Origin.of(row), self._origins.setdefault(operator, {})
                if first is not None and not origin.repeats(origins.get(row.name, origin)):
                    raise _clash(first)
                origins[row.name] = origin
            elif first is not None:  # so that it does not matter which of the two came first
                self._displaced.append((operator, operator.own_rows.pop(row.name)))
            operator.own_rows[row.name] = row
            if self._is_loading:
                self._added.append((operator, row))
            self.note_a_change()

    def note_a_change(self) -> None:
        """Outdate every remembered selection."""
        self.version = self._changes = self._changes + 1
        if self._awaited:
            del self.version


def _clash(first: Row) -> RegistrationError:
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


def _is_a_bystander(row: Row, entry: "EntryPoint") -> bool:
    """Whether a local row is from a library that the backend imported, and not the backend's."""
    package = str(getattr(row.prepare, "__module__", "")).partition(".")[0]
    return package not in (entry.module.partition(".")[0], "ukernel", "functools")


TABLE = Table()
