"""What the framework asks about code generation, which it looks up by name on first need.

Nothing here builds code. `runtime/compiler.py` has the part that runs it.
"""

from typing import Protocol, TypedDict, cast

from ukernel.core.cpu import Cpu
from ukernel.process.lock import built_once, imported


class CacheFacts(TypedDict):
    """Where compiled code is kept, why that folder cannot be used, and what it holds."""

    path: str | None
    fault: str | None
    files: int
    bytes: int


class Toolchain(Protocol):
    """The code generator's targets, its cache, the features that it finds and whether it works."""

    MAX_CACHE_BYTES: int

    def can_run_code(self) -> bool:
        """Whether this process can generate machine code and run it."""

    def vector_targets(self, cpu: Cpu) -> list[str]:
        """The names of the vector targets that this CPU runs, the best first."""

    def add_target(self, target: object, before: str | None, backend: str) -> None:
        """Check a backend's `vector.Target`, and put it ahead of the one that is named `before`."""

    def remove_targets(self, backend: str) -> bool:
        """Take back a backend's targets. Returns whether it had any."""

    def outside_targets(self) -> dict[str, str]:
        """The targets that plugins have added, each with its backend's name."""

    def host_features(self) -> frozenset[str]:
        """The features that LLVM finds on this CPU, by their standard names."""

    def why_no_vector_target(self, cpu: Cpu) -> str:
        """Why the CPU runs none of the vector targets; empty if it runs one."""

    def obstacle(self) -> str:
        """Why this process cannot generate code for any CPU; empty if it can."""

    def versions(self) -> dict[str, str]:
        """The versions of llvmlite and of LLVM, by name; empty if they cannot be used."""

    def cache_facts(self) -> CacheFacts:
        """The state of the cache of compiled code."""


@built_once
def toolchain() -> Toolchain:
    """The code generator. It can answer these questions even where llvmlite is missing."""
    return cast("Toolchain", imported("ukernel.codegen.toolchain"))
