"""The report's facts about a machine: its CPU, the features that matter, and the vector targets."""

from typing import TypedDict

from ukernel.core.cpu import Cpu
from ukernel.core.features import LEVELS, needs_on
from ukernel.core.toolchain import toolchain
from ukernel.host.caches import cache_sizes
from ukernel.host.cores import cpus_in_affinity
from ukernel.registry.policy import current_policy
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.registry.table import TABLE
from ukernel.selectors.base import HOST


class CpuFacts(TypedDict):
    """`cores` and `caches`, which are in bytes, are known only of the host."""

    name: str
    arch: str
    is_host: bool
    level: str | None
    cores: int | None
    caches: dict[str, int]


class FeatureFacts(TypedDict):
    """A feature is `used` if some implementation's selector asks for it."""

    present: bool
    note: str
    used: bool


class VectorFacts(TypedDict):
    """The targets that the CPU runs, or the reason why there are none."""

    targets: list[str]
    reason: str | None


class MachineFacts(TypedDict):
    cpu: CpuFacts
    features: dict[str, FeatureFacts]
    vector: VectorFacts


def machine_facts(board: Cpu | None = None) -> MachineFacts:
    """The facts about this machine, or about `board`, as the policy lets selection see it."""
    cpu, asked_for, is_host = current_policy().cpu(board), _features_asked_for(), board is None
    obstacle = _why_no_vectors(cpu)
    return {
        "cpu": {
            "name": cpu.name,
            "arch": cpu.arch,
            "is_host": is_host,
            "level": _level(cpu),
            "cores": cpus_in_affinity() if is_host else None,
            "caches": cache_sizes() if is_host else {},
        },
        "features": {
            name: {"present": cpu.has(name), "note": cpu.note(name), "used": name in asked_for}
            for name in needs_on(cpu.arch)
        },
        "vector": {
            "targets": [] if obstacle else toolchain().vector_targets(cpu),
            "reason": obstacle or None,
        },
    }


def _features_asked_for() -> set[str]:
    implementations = waiting_implementations()
    for operator in operators().values():
        implementations += operator.implementations()
    selectors = {each.when for each in implementations}
    selectors |= {each.prefer for each in implementations if each.prefer is not None}
    return {name for selector in selectors for name in selector.named(HOST)}


def _level(cpu: Cpu) -> str | None:
    """The highest level of its architecture that the CPU is known to reach."""
    reached = None
    for level, added_features in LEVELS.get(cpu.arch, {}).items():
        if not all(map(cpu.has, added_features.split())):
            break
        reached = level
    return reached


def _why_no_vectors(cpu: Cpu) -> str:
    if reason := toolchain().why_no_vector_target(cpu):
        return reason
    if any(backend.name == "simd" and backend.error for backend in TABLE.backends()):
        return "the simd backend failed to load"
    return toolchain().obstacle()
