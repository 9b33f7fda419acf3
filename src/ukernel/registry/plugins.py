"""Finding the built-in and installed backends, and calling their hooks through pluggy."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import pluggy

from ukernel.core.errors import RegistrationError, is_an_interruption, summary, tolerating, unknown
from ukernel.core.version import __version__
from ukernel.process.lock import built_once
from ukernel.registry.implementations import BUILT_IN, LOCAL, REFERENCE, Registry

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

hookimpl = pluggy.HookimplMarker("ukernel")
_GROUP = "ukernel"
_HOOK = "ukernel_register"


class _Hooks:
    @pluggy.HookspecMarker("ukernel")
    def ukernel_register(self, registry: Registry) -> None:
        """Add this backend's implementations with `registry.add`."""


@dataclass(frozen=True, slots=True)
class Backend:
    """A backend's state. With an `error`, it failed to load, or to add an implementation."""

    name: str
    version: str = ""
    error: str = ""
    is_left_out: bool = False

    @classmethod
    def failed(cls, name: str, version: str, error: BaseException) -> "Backend":
        """A backend that raised this error."""
        return cls(name, version, " ".join(summary(error).split()))


class Plugin(NamedTuple):
    """A backend that can be loaded: its entry point, and the version of its package."""

    entry: "EntryPoint"
    version: str

    @property
    def name(self) -> str:
        """The backend's name."""
        return self.entry.name

    def holds(self, module: str) -> bool:
        """Whether a module is in this backend's own package, and not in a library that it uses."""
        return module.partition(".")[0] == self.entry.module.partition(".")[0]


class Discovery(NamedTuple):
    """The plugins that were found, and the packages that mention ukernel but are `unreadable`."""

    plugins: list[Plugin]
    unreadable: list[Backend]


@built_once
def discovered() -> Discovery:
    """The backends, in an order that does not depend on how they were installed.

    ukernel's own come first, so that a clash of names is always the outsider's failure. They are
    not read from metadata, which a vendored or frozen copy lacks.

    `metadata.entry_points()` raises if any package's file is malformed. So each package is read by
    itself, and only those that mention ukernel are parsed.
    """
    from importlib import metadata

    own = {name: f"ukernel.backends.{name}" for name in BUILT_IN if name != REFERENCE}
    installed: dict[tuple[str, str], Plugin] = {}
    unreadable: dict[str, Backend] = {}
    for package in metadata.distributions():
        if not _mentions_ukernel(package):
            continue
        name = version = ""
        try:
            name = _field(package, "Name")
            # A copy that comes earlier on the path is the one that an import finds.
            first = next(iter(metadata.distributions(name=name)), package) if name else package
            version = _field(first, "Version")
            for entry in first.entry_points.select(group=_GROUP):
                installed.setdefault((entry.name, entry.value), Plugin(entry, version))
        except Exception as error:
            if is_an_interruption(error):
                raise
            name = name or f"a package in {package.locate_file('')}"
            fault = f"its entry_points.txt or METADATA cannot be read ({summary(error)})"
            unreadable.setdefault(name, Backend(name, version, fault))
    plugins = [Plugin(metadata.EntryPoint(*pair, _GROUP), __version__) for pair in own.items()]
    plugins += [installed[key] for key in sorted(installed.keys() - own.items())]
    return Discovery(plugins, [unreadable[name] for name in sorted(unreadable)])


def _field(package: "Distribution", key: str) -> str:
    return str(next(iter(package.metadata.get_all(key) or ()), ""))


def _mentions_ukernel(package: "Distribution") -> bool:
    with tolerating(Exception):
        try:
            return _GROUP in (package.read_text("entry_points.txt") or "")
        except UnicodeDecodeError as error:
            return _GROUP.encode() in error.object.replace(b"\0", b"")  # it may be in UTF-16
    return False


def backend_names() -> list[str]:
    """Every name that a policy may list. Nothing is loaded."""
    return [*(plugin.name for plugin in discovered().plugins), LOCAL, REFERENCE]


def call_hook(plugin: Plugin, registry: Registry) -> None:
    """Import one backend and call its hook. Each has its own manager, to keep failures apart."""
    manager = pluggy.PluginManager("ukernel")
    manager.add_hookspecs(_Hooks)
    module = plugin.entry.load()
    if callable(hook := getattr(module, _HOOK, None)):
        arguments = list(inspect.signature(hook).parameters)
        if arguments and "registry" not in arguments:
            raise RegistrationError(
                f"{_HOOK} must call its argument registry, since pluggy passes it by name; "
                f"it has {', '.join(arguments)}"
            )
    manager.register(module, plugin.name)
    misspelt = [name for name in vars(manager.hook) if name != _HOOK]
    if misspelt:
        raise RegistrationError(unknown("hook", misspelt[0], [_HOOK]))
    if not manager.hook.ukernel_register.get_hookimpls():
        raise RegistrationError(
            f"{plugin.entry.value} has no {_HOOK} function marked with @uk.hookimpl"
        )
    manager.hook.ukernel_register(registry=registry)
