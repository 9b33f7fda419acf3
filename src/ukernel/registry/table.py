"""Adding implementations to operators: from the backends, which load on first use, and locally."""

import contextlib
import dataclasses
import functools
import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

from ukernel.core.errors import BackendWarning, RegistrationError, is_an_interruption
from ukernel.core.toolchain import toolchain
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry import plugins
from ukernel.registry.implementations import (
    BUILT_IN,
    LOCAL,
    REFERENCE,
    Implementation,
    Named,
    Registry,
    fitted_to,
    with_opt_in_of,
)
from ukernel.registry.origins import Origin
from ukernel.registry.plugins import Backend, Plugin

# How a backend fails if the library that it extends, or its own module, is only half imported.
_TOO_EARLY = (ImportError, AttributeError, KeyError, RegistrationError)


class _VersionAfterLoading:
    """Serves as `Table.version` while a backend waits to load, so that no cache can hide that."""

    def __get__(self, table: "Table", owner: object = None) -> int:
        table.load()
        return table._changes


@dataclasses.dataclass(eq=False)
class _Deferred:
    """A backend's registration, which waits for an operator of these modules to be used."""

    backend: str
    modules: Collection[str]
    register: Callable[[], None]
    added: list[tuple[Named, Implementation]] = dataclasses.field(default_factory=list)


class Table:
    """Every change to any operator's implementations goes through here. The operators hold them.

    `version` changes whenever a selection might, so that caches of selections can tell.
    """

    if TYPE_CHECKING:
        version: int
    else:
        version = _VersionAfterLoading()  # the instance's own attribute usually hides this

    def __init__(self) -> None:
        self.version = self._changes = 0
        self.local = Registry(LOCAL, self._add_local)
        self._origins: weakref.WeakKeyDictionary[Named, dict[str, Origin]]
        self._origins = weakref.WeakKeyDictionary()
        # Implementations whose names a backend with a better claim wanted.
        self._displaced: list[tuple[Named, Implementation]] = []

        # Implementations that were added to a name, and those that each operator has been given.
        self._by_name: list[Implementation] = []
        self._given: weakref.WeakKeyDictionary[Named, set[Implementation]]
        self._given = weakref.WeakKeyDictionary()

        self._deferred: list[_Deferred] = []
        self._running: _Deferred | None = None
        self._built_in_deferred: list[_Deferred] = []  # including those that have run
        self._have_added_targets: set[str] = set()

        self._backends: dict[object, Backend] = {}
        self._unannounced: list[Backend] = []  # failures that have yet to give their warning
        self._left_out: list[Plugin] | None = None  # the backends that no policy has let in
        self._queue: list[Plugin] = []  # those that have yet to load
        self._awaited: list[ModuleSpec] = []  # the imports that may be in their way
        self._is_loading = self._is_loaded = False
        self._loading: Plugin | None = None  # the backend that is being imported, or is in its hook
        self._added: list[tuple[Named, Implementation]] = []  # by that backend

    def backends(self) -> list[Backend]:
        """Every installed backend: loaded, failed or left out."""
        self.load()
        left_out = [Backend(x.name, x.version, is_left_out=True) for x in self._left_out or ()]
        return [*self._backends.values(), *left_out]

    def left_out(self) -> list[str]:
        """The names of the backends that no policy has let in so far."""
        return [plugin.name for plugin in self._left_out or ()]

    def by_name(self) -> list[Implementation]:
        """The implementations that were added to an operator's name."""
        return list(self._by_name)

    def discard(self, operator: Named, unwanted: Callable[[Implementation], bool]) -> None:
        """Remove some of an operator's implementations."""
        with BUILD_LOCK:
            for implementation in list(filter(unwanted, operator.own_implementations.values())):
                del operator.own_implementations[implementation.name]
                self.note_a_change()

    def note_a_change(self) -> None:
        """Outdate every remembered selection."""
        self.version = self._changes = self._changes + 1
        if self._awaited:
            del self.version

    def load(self, admits: Callable[[str], bool] = BUILT_IN.__contains__) -> None:
        """Load, once, the built-in backends and the installed ones whose names a policy `admits`.

        One that fails during an import may have needed that module, so it is tried again after.
        """
        if self._left_out is None or any(admits(plugin.name) for plugin in self._left_out):
            self._let_in(admits)
        if self._is_loaded or (self._awaited and all(map(_is_importing, self._awaited))):
            return
        with BUILD_LOCK:
            if self._is_loaded or self._is_loading:  # by this thread, if a backend runs an operator
                return
            try:
                self._is_loading = True
                self._load_the_queue()
            finally:  # after an interruption, the next call goes on from where this one stopped
                self._is_loading, self._loading = False, None
                self._added.clear()
        self._announce_failures()

    def complete(self, operator: Named, name: str | None = None) -> None:
        """Give an operator the implementations that waited for its first use, or for this name."""
        with BUILD_LOCK:
            for deferred in [each for each in self._deferred if operator.home in each.modules]:
                if deferred in self._deferred:  # or else an earlier one has caused it to run
                    self._run(deferred)
            given = self._given.setdefault(operator, set())
            for implementation in self._by_name:
                if implementation.operator == name and implementation not in given:
                    self._add_by_name(operator, implementation)
                    given.add(implementation)
            if not self._is_loading:
                self._restore_the_displaced()
        self._announce_failures()

    def _let_in(self, admits: Callable[[str], bool]) -> None:
        with BUILD_LOCK:
            candidates = self._left_out
            if candidates is None:
                candidates, unreadable = plugins.discovered()
                self._backends |= {backend: backend for backend in unreadable}
                self._unannounced = list(unreadable)
            wanted = [x for x in candidates if x.name in BUILT_IN or admits(x.name)]
            left_out = [plugin for plugin in candidates if plugin not in wanted]
            self._queue, self._left_out = self._queue + wanted, left_out
            self._is_loaded, self._awaited = not self._queue, []

    def _load_the_queue(self) -> None:
        self._awaited, imports = [], _imports_under_way()
        for plugin in list(self._queue):
            self._load(plugin, may_wait=bool(imports))
        self._restore_the_displaced()
        self._awaited = imports if self._queue else []
        self.note_a_change()
        self._is_loaded = not self._queue

    def _load(self, plugin: Plugin, may_wait: bool) -> None:
        """Load one backend, or note its error. It stays in the queue if it is to be tried again."""
        key = plugin.name, plugin.entry.value
        namesake = next(x for x in plugins.discovered().plugins if x.name == plugin.name)
        by_name = list(self._by_name)
        self._loading = plugin
        self._added.clear()
        try:
            if plugin.name in (LOCAL, REFERENCE) or namesake is not plugin:
                may_wait = False
                raise RegistrationError(f"{plugin.entry.value} has a duplicate backend name")
            defer = functools.partial(self._defer, plugin.name)
            changing_targets = functools.partial(self._changing_targets, plugin.name)
            plugins.call_hook(plugin, Registry(plugin.name, self._accept, defer, changing_targets))
            self._backends[key] = Backend(plugin.name, plugin.version)
        except BaseException as error:
            waits = may_wait and isinstance(error, _TOO_EARLY) and not is_an_interruption(error)
            is_ours = namesake is plugin and plugin.name in BUILT_IN
            has_failed = not waits and _is_a_failure(error, is_ours)
            self._by_name = by_name
            if namesake is plugin:
                self._take_back(plugin, has_failed)
            if not (waits or has_failed):
                raise
            self._backends[key] = Backend.failed(plugin.name, plugin.version, error)
            if waits:
                return
            self._unannounced.append(self._backends[key])
        self._queue.remove(plugin)

    def _take_back(self, plugin: Plugin, has_failed: bool) -> None:
        """Remove what a backend added before it stopped.

        Local implementations come from imports, which a second attempt would not repeat. So only
        the backend's own are removed, and only once it has failed for good.
        """
        for operator, implementation in self._added:
            is_local = implementation.backend == LOCAL
            if not is_local or (has_failed and plugin.holds(implementation.registered_in)):
                self._remove(operator, implementation)
        name = plugin.name
        self._deferred = [each for each in self._deferred if each.backend != name]
        self._built_in_deferred = [each for each in self._built_in_deferred if each.backend != name]
        if name in self._have_added_targets and toolchain().remove_targets(name):
            self._register_the_built_in_again()

    @contextlib.contextmanager
    def _changing_targets(self, backend: str) -> Iterator[None]:
        with BUILD_LOCK:
            if self._running:
                raise RegistrationError("call add_target in the hook itself, not on first use")
            self._have_added_targets.add(backend)
            yield
            self._register_the_built_in_again()

    def _register_the_built_in_again(self) -> None:
        """Start them afresh for the present targets, since order of registration breaks ties."""
        for deferred in self._built_in_deferred:
            for operator, implementation in deferred.added:
                self._remove(operator, implementation)
            deferred.added.clear()
        others = [each for each in self._deferred if each.backend not in BUILT_IN]
        self._deferred = self._built_in_deferred + others
        self.note_a_change()

    def _run(self, deferred: _Deferred) -> None:
        """Run a deferred registration. What it added before a failure or an interruption stays."""
        was_running = self._running
        try:
            self._running = deferred
            self._deferred.remove(deferred)
            deferred.register()
        except BaseException as error:
            if not _is_a_failure(error, is_ours=deferred.backend in BUILT_IN):
                # It goes first again, and the next call adds the rest.
                self._deferred = list(dict.fromkeys([deferred, *self._deferred]))
                raise
            self._note_a_failure(deferred.register, deferred.backend, error)
        finally:
            self._running = was_running

    def _restore_the_displaced(self) -> None:
        """Put back each displaced implementation whose rival is gone. The others are a clash."""
        while self._displaced and not self._running:
            operator, displaced = self._displaced.pop(0)
            first = operator.own_implementations.setdefault(displaced.name, displaced)
            if first is not displaced:
                self._note_a_failure(displaced, displaced.backend, _clash(first))

    def _note_a_failure(self, key: object, backend: str, error: BaseException) -> None:
        version = next((x.version for x in self._backends.values() if x.name == backend), "")
        self._backends[key] = Backend.failed(backend, version, error)
        self._unannounced.append(self._backends[key])

    def _announce_failures(self) -> None:
        """Warn outside the lock, and never from within another backend's hook."""
        with BUILD_LOCK:
            if self._is_loading or self._running:
                return
            failed, self._unannounced = self._unannounced, []
        for backend in failed:
            message = f"ukernel backend {backend.name!r} failed to load: {backend.error}"
            warnings.warn(message, BackendWarning, stacklevel=3)

    def _defer(self, backend: str, modules: Collection[str], register: Callable[[], None]) -> None:
        deferred = _Deferred(backend, modules, register)
        self._deferred.append(deferred)
        if backend in BUILT_IN:
            self._built_in_deferred.append(deferred)

    def _accept(self, operator: Named | str, implementation: Implementation) -> None:
        """Take a backend's implementation."""
        if isinstance(operator, str):
            self._by_name.append(implementation)
            self.note_a_change()
        elif self._running is None:
            self.complete(operator)  # earlier backends come first, so a clash is the later one's
            self._add(operator, implementation)
        else:
            present = operator.own_implementations.get(implementation.name)
            was_added_before_an_interruption = present and present.backend == implementation.backend
            if not was_added_before_an_interruption:
                self._add(operator, implementation)

    def _add_by_name(self, operator: Named, implementation: Implementation) -> None:
        """The operator's library could not know of this implementation, so any fault is its own."""
        try:
            if first := operator.own_implementations.get(implementation.name):
                raise _clash(first)
            operator.own_implementations[implementation.name] = fitted_to(operator, implementation)
        except RegistrationError as error:
            self._note_a_failure(implementation, implementation.backend, error)

    def _add_local(self, operator: Named | str, implementation: Implementation) -> None:
        """A local implementation replaces its namesake if the same code is being run again."""
        assert not isinstance(operator, str)
        name, origin = implementation.name, Origin.of(implementation)
        with BUILD_LOCK:
            origins = self._origins.setdefault(operator, {})
            first = operator.own_implementations.get(name)
            if first and not (first.backend == LOCAL and origin.repeats(origins.get(name, origin))):
                raise _clash(first)
            origins[name] = origin
            local = dataclasses.replace(implementation, registered_in=origin.module)
            if plugin := self._author_of(operator, local):
                local = dataclasses.replace(local, loaded_with=plugin.name)
            self._store(operator, with_opt_in_of(operator, local))

    def _author_of(self, operator: Named, local: Implementation) -> Plugin | None:
        """The backend that is being loaded, if its own code is adding to another's operator.

        The program did not ask for such an implementation, so the rules for installed ones apply.
        """
        at_work = [self._loading] if self._loading else []
        if self._running:
            at_work += [x for x in plugins.discovered().plugins if x.name == self._running.backend]
        for plugin in at_work:
            if plugin.holds(local.registered_in) and not plugin.holds(operator.__module__):
                return plugin
        return None

    def _add(self, operator: Named, implementation: Implementation) -> None:
        with BUILD_LOCK:
            if first := operator.own_implementations.get(implementation.name):
                # A built-in one has the best claim to a name, and a local one the worst. So it
                # does not matter which of the two came first.
                is_ours = implementation.backend in BUILT_IN
                if not (first.backend == LOCAL or (first.is_installed and is_ours)):
                    raise _clash(first)
                self._displaced.append((operator, operator.own_implementations.pop(first.name)))
            self._store(operator, implementation)

    def _store(self, operator: Named, implementation: Implementation) -> None:
        if self._running:
            self._running.added.append((operator, implementation))
        elif self._is_loading:
            self._added.append((operator, implementation))
        operator.own_implementations[implementation.name] = implementation
        self.note_a_change()

    def _remove(self, operator: Named, implementation: Implementation) -> None:
        self.discard(operator, lambda each: each is implementation)


def _is_a_failure(error: BaseException, is_ours: bool) -> bool:
    """Whether a backend is to be given up for this error. Otherwise it reaches the caller.

    One of ukernel's own fails only if it is missing, as from a frozen application. Anything else
    that stops it has come from outside.
    """
    return not is_an_interruption(error) and (isinstance(error, ImportError) or not is_ours)


def _clash(first: Implementation) -> RegistrationError:
    return RegistrationError(
        f"duplicate name: {first.operator} already has an implementation {first.name!r}, "
        f"from backend {first.backend!r}"
    )


def _is_importing(spec: ModuleSpec | None) -> bool:
    return getattr(spec, "_initializing", False)


def _imports_under_way() -> list[ModuleSpec]:
    """The specs of the modules that this thread is in the middle of importing."""
    frames = traceback.walk_stack(inspect.currentframe())
    specs = (frame.f_globals.get("__spec__") for frame, _ in frames)
    return [spec for spec in specs if spec is not None and _is_importing(spec)]


TABLE = Table()
