"""The result of `configure`."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from ukernel.core.errors import BackendError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.runtime.execution import Execution, Reduced


class _Run(Protocol):
    def __call__(
        self, *inputs: object, out: object = None, window: Window | None = None
    ) -> Any: ...


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """An implementation that is ready for one problem. It is immutable, and threads may share it.

    `run(*inputs, out=None, window=None)` checks the arrays, computes, and returns the output. It is
    right for any strides, alignment or byte order, and for an `out` that overlaps an input. Arrays
    that do not fit raise `ValidationError` before anything is written.

    `name` and `backend` say which implementation was chosen, and `problem` what for. A kernel
    pickles as its description, and selects again where it is loaded.
    """

    name: str
    backend: str
    problem: Problem
    execution: Execution
    run: _Run = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "run", self.execution.entry())

    @property
    def output(self) -> TensorInfo:
        """The inferred output; the first, if there are several."""
        return self.problem.output

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """All the inferred outputs."""
        return self.problem.outputs

    @property
    def is_native(self) -> bool:
        """Whether `run` stays in generated code at every size, for operands as they were described.

        It is false for an implementation in Python, and for a plan that must be traced again for
        new sizes.
        """
        return self.execution.is_native

    def window(self, *inputs: object) -> Window:
        """All the work for these inputs. Split it, and pass each part to `run` as `window=`."""
        return self.execution.window(*inputs)

    def assembly(self) -> str:
        """The machine code of a generated kernel, as text."""
        if self.execution.assembly is None:
            raise BackendError(
                f"implementation {self.name!r} is not generated code, so it has no assembly"
            )
        return self.execution.assembly()

    def __reduce__(self) -> Reduced:
        return self.execution.__reduce__()

    def __repr__(self) -> str:
        return f"<Kernel {self.name} ({self.backend}) for {self.problem}>"
