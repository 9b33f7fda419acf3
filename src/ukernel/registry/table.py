"""The process's table of rows, keyed by operator name."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from ukernel.core.errors import BackendWarning, RegistrationError, summary
from ukernel.core.lock import BUILD_LOCK
from ukernel.registry import plugins
from ukernel.registry.plugins import Backend
from ukernel.registry.rows import LOCAL, REFERENCE, Registry, Row

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class Table:
    """Rows from installed backends, loaded on first use, and from this program.

    `version` changes whenever the rows do, so that caches of selections can tell.
    """

    def __init__(self) -> None:
        self.version = 0
        self.local = Registry(LOCAL, self._add)
        self._rows: dict[tuple[str, str], Row] = {}
        self._backends: list[Backend] = []
        self._started = self._loaded = False

    def rows(self, *operators: str) -> list[Row]:
        """The rows of these operators, in the order of their registration."""
        self.load()
        with BUILD_LOCK:
            return [row for row in self._rows.values() if row.operator in operators]

    def backends(self) -> list[Backend]:
        """Every installed backend, loaded or failed."""
        self.load()
        return list(self._backends)

    def discard(self, unwanted: Callable[[Row], bool]) -> None:
        """Remove rows."""
        with BUILD_LOCK:
            self._rows = {key: row for key, row in self._rows.items() if not unwanted(row)}
            self.version += 1

    def load(self) -> None:
        """Load the installed backends, once."""
        if self._loaded:
            return
        with BUILD_LOCK:
            if self._started:  # by another thread, or by this one if a backend runs an operator
                return
            self._started = True
            early, self._rows = self._rows, {}
            try:
                for entry in plugins.entry_points():
                    self._backends.append(self._load_backend(entry))
            except BaseException:  # Ctrl-C: start afresh next time
                self._rows, self._backends, self._started = early, [], False
                raise
            for row in early.values():
                try:
                    self._add(row)
                except RegistrationError as error:
                    self._backends.append(Backend(LOCAL, error=summary(error)))
            self._loaded = True
        for backend in self._backends:
            if backend.error:
                message = f"ukernel backend {backend.name!r} failed to load: {backend.error}"
                warnings.warn(message, BackendWarning, stacklevel=2)

    def _load_backend(self, entry: "EntryPoint") -> Backend:
        before = set(self._rows.values())
        version = plugins.version_of(entry)
        try:
            if entry.name in (LOCAL, REFERENCE, *(backend.name for backend in self._backends)):
                raise RegistrationError(f"{entry.value} has a duplicate backend name")
            plugins.collect(entry, self._add)
        except (Exception, SystemExit) as error:
            self.discard(lambda row: row not in before and not _is_a_bystander(row, entry))
            return Backend(entry.name, version, " ".join(summary(error).split()))
        return Backend(entry.name, version)

    def _add(self, row: Row) -> None:
        with BUILD_LOCK:
            first = self._rows.setdefault((row.operator, row.name), row)
            self.version += 1
        if first is not row:
            raise RegistrationError(
                f"duplicate name: {row.operator} already has a row {row.name!r}, "
                f"from backend {first.backend!r}"
            )


def _is_a_bystander(row: Row, entry: "EntryPoint") -> bool:
    """Whether a row is from a library that the backend imported, which will not register again."""
    package = str(getattr(row.prepare, "__module__", "")).partition(".")[0]
    suspects = entry.module.partition(".")[0], "ukernel", "functools"
    return row.backend == LOCAL and package not in suspects


TABLE = Table()
