"""Finding the built-in and installed backends, and collecting their rows through pluggy."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

from ukernel.core.errors import RegistrationError, unknown
from ukernel.core.version import __version__
from ukernel.process.lock import built_once
from ukernel.registry.implementations import LOCAL, REFERENCE, Registry

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

hookimpl = pluggy.HookimplMarker("ukernel")
_HOOK = "ukernel_register"

BUILT_IN = {"portable": "ukernel.backends.portable", "simd": "ukernel.backends.simd"}


class _Hooks:
    @pluggy.HookspecMarker("ukernel")
    def ukernel_register(self, registry: Registry) -> None:
        """Add this backend's rows with `registry.add`."""


@dataclass(frozen=True, slots=True)
class Backend:
    """A source of rows. If it has an `error`, it failed to load, or to add one row."""

    name: str
    version: str = ""
    error: str = ""
    is_left_out: bool = False


@built_once
def entry_points() -> list["EntryPoint"]:
    """The backends, in an order that does not depend on how they were installed.

    ukernel's own come first, so that a clash of names is always the outsider's failure. They are
    not read from metadata, which a vendored or frozen copy lacks.
    """
    from importlib import metadata

    own = [metadata.EntryPoint(name, module, "ukernel") for name, module in BUILT_IN.items()]
    found = {(entry.name, entry.value): entry for entry in metadata.entry_points(group="ukernel")}
    return own + [found[key] for key in sorted(found.keys() - BUILT_IN.items())]


def version_of(entry: "EntryPoint") -> str:
    """The version of the package that a backend came in."""
    return entry.dist.version if entry.dist else __version__


def backend_names() -> list[str]:
    """Every name that a policy may list. Nothing is loaded."""
    return [*(entry.name for entry in entry_points()), LOCAL, REFERENCE]


def collect(entry: "EntryPoint", registry: Registry) -> None:
    """Import one backend and call its hook. A manager each keeps their failures apart."""
    manager = pluggy.PluginManager("ukernel")
    manager.add_hookspecs(_Hooks)
    module = entry.load()
    if callable(hook := getattr(module, _HOOK, None)):
        arguments = list(inspect.signature(hook).parameters)
        if arguments and "registry" not in arguments:
            raise RegistrationError(
                f"{_HOOK} must call its argument registry, since pluggy passes it by name; "
                f"it has {', '.join(arguments)}"
            )
    manager.register(module, entry.name)
    misspelt = [hook for hook in vars(manager.hook) if hook != _HOOK]
    if misspelt:
        raise RegistrationError(unknown("hook", misspelt[0], [_HOOK]))
    if not manager.hook.ukernel_register.get_hookimpls():
        raise RegistrationError(f"{entry.value} has no {_HOOK} function marked with @uk.hookimpl")
    manager.hook.ukernel_register(registry=registry)
