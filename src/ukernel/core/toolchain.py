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
    """The code generator's targets and cache, and whether it can work in this process."""

    MAX_CACHE_BYTES: int

    def can_run_code(self) -> bool:
        """Whether this process can generate machine code and run it."""

    def vector_targets(self, cpu: Cpu) -> list[str]:
        """The names of the vector targets that this CPU runs, the best first."""

    def why_no_vector_target(self, cpu: Cpu) -> str:
        """Why the CPU runs none of the vector targets; empty if it runs one."""

    def obstacle(self) -> str:
        """Why this process cannot generate code for any CPU; empty if it can."""

    def cache_facts(self) -> CacheFacts:
        """The state of the cache of compiled code."""


@built_once
def toolchain() -> Toolchain:
    """The code generator. It can answer these questions even where llvmlite is missing."""
    return cast("Toolchain", imported("ukernel.codegen.toolchain"))
