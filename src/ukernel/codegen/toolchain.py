"""Answers the framework's questions. This module implements `core.toolchain.Toolchain`."""

from ukernel.codegen import cache, jit
from ukernel.codegen.jit import host_features as host_features
from ukernel.codegen.jit import versions as versions
from ukernel.codegen.outside_targets import ADDED_BY
from ukernel.codegen.outside_targets import add_target as add_target
from ukernel.codegen.outside_targets import remove_targets as remove_targets
from ukernel.codegen.targets import BASELINES, TARGETS
from ukernel.core.cpu import Cpu
from ukernel.core.toolchain import CacheFacts
from ukernel.host.detection import host_cpu
from ukernel.process.lock import built_once

MAX_CACHE_BYTES = cache.MAX_BYTES


def obstacle() -> str:
    """Why this process cannot generate code for any CPU; empty if it can."""
    return jit.obstacle()


@built_once
def can_run_code() -> bool:
    """Whether this process can generate machine code and run it."""
    return host_cpu().arch in BASELINES and not obstacle()


def vector_targets(cpu: Cpu) -> list[str]:
    """The names of the vector targets that this CPU runs, the best first."""
    return [target.name for target in TARGETS if target.runs_on(cpu)]


def outside_targets() -> dict[str, str]:
    """The targets that plugins have added, each with its backend's name."""
    return dict(ADDED_BY)


def why_no_vector_target(cpu: Cpu) -> str:
    """Why the CPU runs none of the vector targets; empty if it runs one."""
    native = [target for target in TARGETS if target.arch == cpu.arch]
    if not native:
        return f"there is no vector target for the {cpu.arch} architecture"
    if vector_targets(cpu):
        return ""
    last = native[-1]
    missing = [f"{name} ({cpu.note(name)})" for name in last.features if not cpu.has(name)]
    return f"the {last.name} target needs {', '.join(missing)}"


def cache_facts() -> CacheFacts:
    """The state of the cache of compiled code."""
    place, files = cache.folder(), cache.contents()
    return {
        "path": str(place) if place else None,
        "fault": (place and cache.objection(place)) or None,
        "files": len(files),
        "bytes": sum(status.st_size for _, status in files),
    }
