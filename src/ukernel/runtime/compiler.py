"""All that the runtime asks of a compiler, which it looks up by name when it first needs one.

The framework works without a compiler: native loops then run through NumPy's iterator, plans are
refused, and there is no fast path. `core/toolchain.py` has the part that selection needs.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias, cast

from ukernel.core.cpu import Cpu
from ukernel.core.problem import Problem
from ukernel.core.sizes.tape import Tape
from ukernel.core.toolchain import toolchain
from ukernel.process.lock import BUILD_LOCK, built_once, imported
from ukernel.runtime.cores import Dimensions
from ukernel.runtime.fast_path import FastPath, NoFastPath, Recording
from ukernel.runtime.prepared import NativeLoop
from ukernel.runtime.runners import Runner, Terms

Plan: TypeAlias = Callable[..., None]
#: Gives the context in which one implementation's plan is traced and compiled.
Tracing: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]

#: How many `poisoned_workspaces` are open. Generated code reads it when it takes a workspace.
POISON = ctypes.c_int64(0)


class Compiler(Protocol):
    """The fast path, and runners for native code."""

    def fast_path(self) -> FastPath:
        """A new fast path, with no records."""

    def can_record(self, operands: int) -> bool:
        """Whether the fast path can take a call with so many inputs and outputs."""

    def recording(self, threads: int, tape: Tape) -> Recording:
        """A new recording, on this tape, of a call that may use so many threads."""

    def runner(self, terms: Terms, plan: Plan, keepalive: object, tracing: Tracing) -> Runner:
        """The runner for a plan."""

    def elementwise_plan(
        self, loop: NativeLoop, cpu: Cpu, outputs: int, takes_strides: bool
    ) -> Plan:
        """The plan that runs an elementwise loop on operands in any layout."""

    def batch_plan(
        self, loop: NativeLoop, dimensions: Sequence[Dimensions], takes_strides: bool
    ) -> Plan:
        """The plan that runs a loop with core dimensions over a batch."""

    def precompile_loop(self, loop: NativeLoop, problem: Problem, threads: int) -> None:
        """Build what an elementwise loop needs to run on contiguous arrays of one fixed shape."""


@built_once
def compiler() -> Compiler | None:
    """The compiler, or `None` if this process cannot run generated code."""
    if not toolchain().can_run_code():
        return None
    return cast("Compiler", imported("ukernel.planning.compiler"))


def new_fast_path() -> FastPath:
    """A fast path with no records, which declines every call if there is no compiler."""
    found = compiler()
    return found.fast_path() if found else NoFastPath()


@contextlib.contextmanager
def poisoned_workspaces() -> Iterator[None]:
    """Fill every run's workspace with bytes of 0xFF first, in all threads and for all kernels.

    That is NaN in every float dtype, so a plan that reads what it has not written is found out.
    """
    with BUILD_LOCK:
        POISON.value += 1
    try:
        yield
    finally:
        with BUILD_LOCK:
            POISON.value -= 1
