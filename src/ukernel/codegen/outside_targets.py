"""Targets that plugins add with `registry.add_target`: checking them, and their place in order."""

import dataclasses
import re

from ukernel.codegen import jit
from ukernel.codegen.targets import BASELINES, TARGETS, Target
from ukernel.core.errors import RegistrationError, unknown
from ukernel.core.features import feature_name, needs_on
from ukernel.host.detection import host_cpu

#: The backend that added each target, by the target's name.
ADDED_BY: dict[str, str] = {}

_WIDTHS = (16, 32, 64)
_MIN_REGISTERS = 16


def add_target(target: object, before: str | None, backend: str) -> None:
    """Check a backend's target, and put it ahead of the one that is named `before`.

    By default it goes ahead of all the others of its architecture. It stays behind any that has a
    capability which it lacks, because its general kernels would hide that one's specialised ones.
    """
    if not isinstance(target, Target):
        raise RegistrationError(f"wanted a vector.Target; given {target!r}")
    target = _checked(target)
    rivals = {each.name: place for place, each in enumerate(TARGETS) if each.arch == target.arch}
    if before is not None and before not in rivals:
        raise RegistrationError(unknown(f"{target.arch} target", before, rivals))
    place = min(rivals.values()) if before is None else rivals[before]
    for rival in rivals.values():
        if not TARGETS[rival].capabilities <= target.capabilities:
            place = max(place, rival + 1)
    TARGETS.insert(place, target)
    ADDED_BY[target.name] = backend


def remove_targets(backend: str) -> bool:
    """Take back the targets of a backend that has failed to load. Returns whether it had any."""
    names = {name for name, owner in ADDED_BY.items() if owner == backend}
    TARGETS[:] = [target for target in TARGETS if target.name not in names]
    for name in names:
        del ADDED_BY[name]
    return bool(names)


def _checked(target: Target) -> Target:
    """The target with its features' standard names, if kernels can be generated for it."""
    if not isinstance(target.name, str) or not re.fullmatch("[a-z][a-z0-9]*", target.name):
        raise RegistrationError(f'wanted a name such as "sve256"; given {target.name!r}')
    if any(each.name == target.name for each in TARGETS):
        raise RegistrationError(f"there is a target {target.name!r} already")
    if target.arch not in BASELINES:
        raise RegistrationError(unknown("architecture", target.arch, BASELINES))
    for name in ("features", "llvm_features", "attributes"):
        value = getattr(target, name)
        if not isinstance(value, tuple | list) or not all(isinstance(x, str) for x in value):
            raise RegistrationError(f"{target.name}: wanted a tuple of strings as {name}")
    features = tuple(feature_name(each, RegistrationError) for each in target.features)
    requirements = {
        f"features of {target.arch}": features and needs_on(target.arch).keys() >= {*features},
        "a width of 16, 32 or 64 bytes": target.width in _WIDTHS,
        f"at least {_MIN_REGISTERS} registers": target.registers >= _MIN_REGISTERS,
        'tiles of rows and registers, with one for "float32"': _are_tiles(target),
    }
    for wanted, holds in requirements.items():
        if not holds:
            raise RegistrationError(f"{target.name}: wanted {wanted}")
    target = dataclasses.replace(target, features=features)
    # Only a CPU that will run the target's code pays for loading LLVM to ask it.
    if target.runs_on(host_cpu()) and (fault := jit.objection_to(target)):
        raise RegistrationError(f"{target.name}: {fault}")
    return target


def _are_tiles(target: Target) -> bool:
    fit = all(0 < rows * across <= target.registers for rows, across in target.tiles.values())
    return fit and "float32" in target.tiles
