"""Gathers all that the report says, as the plain data that `Report.as_dict` returns."""

import platform
import sys
from typing import NotRequired, TypedDict

import numpy as np

from ukernel.core.cpu import Cpu
from ukernel.core.errors import is_an_interruption, summary
from ukernel.core.toolchain import CacheFacts, toolchain
from ukernel.core.version import __version__
from ukernel.registry.failures import all_set_aside
from ukernel.registry.implementations import REFERENCE
from ukernel.registry.plugins import Backend
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.profile.current import current_profile
from ukernel.registry.profile.likeness import is_the_same_cpu
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.registry.table import TABLE
from ukernel.reporting.choices import ChoiceFacts, choices_of
from ukernel.reporting.machine import MachineFacts, machine_facts


class BackendFacts(TypedDict):
    """A backend, and its health."""

    name: str
    version: str
    error: str | None
    left_out: NotRequired[bool]
    #: The vector targets that it has added.
    targets: NotRequired[list[str]]
    #: A sentence on each of its implementations that has failed, and is passed over.
    set_aside: NotRequired[list[str]]


class WaitingFacts(TypedDict):
    """An implementation that was added to a name which no operator has yet."""

    operator: str
    kernel: str
    backend: str


class PolicyFacts(TypedDict):
    backends: list[str] | None
    excluded: list[str]
    enabled: list[str]
    disabled_features: list[str]
    threads: int


class WinFacts(TypedDict):
    """A measured problem, and the sizes at which its first match lost."""

    problem: str
    threads: int | None
    sizes: list[str]


class ProfileFacts(TypedDict):
    """`entries` counts the profile's measurements by whether they are in use, or why not."""

    path: str | None
    fault: str | None
    entries: dict[str, int]
    wins: list[WinFacts]


class Facts(MachineFacts):
    """The whole report. `unreported` has the reason for each operator that has no choices."""

    version: str
    versions: dict[str, str]
    backends: list[BackendFacts]
    waiting: list[WaitingFacts]
    policy: PolicyFacts
    profile: ProfileFacts
    cache: CacheFacts
    operators: dict[str, dict[str, ChoiceFacts]]
    unreported: dict[str, str]


def gather(board: Cpu | None) -> Facts:
    """The facts about this machine, or about `board`, under the current policy."""
    policy = current_policy()
    cpu = policy.cpu(board)
    chosen: dict[str, dict[str, ChoiceFacts]] = {}
    unreported = {}
    for name, operator in sorted(operators().items()):
        try:
            chosen[name] = choices_of(operator, policy, board)
        except Exception as error:  # an outsider's cases must not take the report down
            if is_an_interruption(error):
                raise
            chosen[name], unreported[name] = {}, f"its cases raised {summary(error)}"
        if not chosen[name]:
            unreported.setdefault(name, "it has no cases to take a problem from")
    return {
        "version": __version__,
        "versions": _versions(),
        **machine_facts(board),
        "backends": list(map(_backend_facts, [*TABLE.backends(), Backend(REFERENCE, __version__)])),
        "waiting": [
            {"operator": each.operator, "kernel": each.name, "backend": each.backend}
            for each in waiting_implementations()
        ],
        "policy": _policy_facts(policy),
        "profile": _profile_facts(cpu),
        "cache": toolchain().cache_facts(),
        "operators": chosen,
        "unreported": unreported,
    }


def _versions() -> dict[str, str]:
    """Those of what ukernel runs on. The choices have imported each package that is installed."""
    versions = {
        platform.system() or sys.platform: platform.release(),
        platform.python_implementation(): platform.python_version(),
        "NumPy": np.__version__,
    }
    if ml_dtypes := sys.modules.get("ml_dtypes"):
        versions["ml_dtypes"] = ml_dtypes.__version__
    return versions | toolchain().versions()


def _backend_facts(backend: Backend) -> BackendFacts:
    facts: BackendFacts = {
        "name": backend.name,
        "version": backend.version,
        "error": backend.error or None,
    }
    if backend.is_left_out:
        facts["left_out"] = True
    added = toolchain().outside_targets()
    if targets := [name for name, owner in added.items() if owner == backend.name]:
        facts["targets"] = targets
    if failures := [str(each) for each in all_set_aside() if each.backend == backend.name]:
        facts["set_aside"] = failures
    return facts


def _policy_facts(policy: Policy) -> PolicyFacts:
    return {
        "backends": None if policy.backends is None else list(policy.backends),
        "excluded": list(policy.excluded),
        "enabled": list(policy.enabled),
        "disabled_features": sorted(policy.disabled_features),
        "threads": policy.threads,
    }


def _profile_facts(cpu: Cpu) -> ProfileFacts:
    profile, known = current_profile(), operators()
    here = [each for each in profile.measurements if is_the_same_cpu(each.cpu, cpu)]
    listed = [each for each in here if each.operator in known]
    used = [each for each in listed if each in known[each.operator].measurements()]
    return {
        "path": str(profile.path) if profile.path else None,
        "fault": profile.fault or None,
        "entries": {
            "in use": len(used),
            "for another CPU": len(profile.measurements) - len(here),
            "for another version of a row": len(listed) - len(used),
            "for fused chains or operators not imported": len(here) - len(listed),
        },
        "wins": [
            {"problem": str(each), "threads": each.threads, "sizes": each.wins()}
            for each in used
            if each.wins()
        ],
    }
