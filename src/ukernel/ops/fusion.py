"""`uk.fuse`: a function of elementwise operators, as one operator."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ukernel.core.cpu import Cpu
from ukernel.core.errors import RegistrationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops.chain import ChainProblem
from ukernel.ops.tracing import Trace, TracingError
from ukernel.registry.rows import REFERENCE
from ukernel.runtime import checks
from ukernel.runtime.cases import Accuracy
from ukernel.runtime.cores import Cores
from ukernel.runtime.definition import Definition
from ukernel.runtime.loops import Windowed
from ukernel.runtime.operator import Operator, P, Symbolic
from ukernel.selectors.host import host_cpu


class Fused(Operator[P, Any]):
    """An operator made by `uk.fuse`. A row that is added to this class serves them all."""

    name = "fuse"

    def __init__(self, function: Callable[P, Any]) -> None:
        if not hasattr(function, "__qualname__"):
            raise RegistrationError(f"uk.fuse takes a function; given {function!r}")
        infer = functools.partial(_infer, function)
        definition = Definition(infer, _accuracy, _reference, cores=Cores())  # type: ignore[arg-type]
        super().__init__(f"{function.__module__}.{function.__qualname__}", function, definition)

    def _rebuilding(self) -> Any:
        return Fused, (self._function,)

    def _traced(self, value: Symbolic, args: Sequence[Any], kw: dict[str, Any]) -> Any:
        if kw["out"] is not None or kw["kernel"] is not None:
            raise TracingError(f"in a chain, {self.name} takes no out= and no kernel=")
        params = {name: item for name, item in kw.items() if name not in ("out", "kernel")}
        function: Callable[..., Any] = self._function
        return function(*args, **params)

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        problem = Trace(values, cpu).run(self.name, self._function, params)
        return dataclasses.replace(problem, outputs=checks.reconcile(problem.outputs, out))


def fuse(function: Callable[P, Any]) -> Operator[P, Any]:
    """Turn a function of ukernel's elementwise operators into one operator that makes one pass.

    The function is traced at configure. It may use `+ - * /`, Python numbers, constant arrays and
    other fused functions, and may return a tuple. Its keyword-only arguments are parameters.
    """
    return Fused(function)


def _infer(function: Callable[..., Any], *inputs: TensorInfo, **params: Any) -> Any:
    return Trace(inputs, host_cpu()).run(Fused.name, function, params).outputs


def _reference(problem: ChainProblem) -> Windowed:
    return problem.windowed(lambda _: REFERENCE)


def _accuracy(problem: ChainProblem) -> Accuracy:
    """A step's error can grow without bound in later ones, so this is only a rule of thumb."""
    stated = [step.operator.definition.accuracy(step.problem) for step in problem.steps]
    if not any(accuracy.ulps or accuracy.slack for accuracy in stated):
        return Accuracy()
    if problem.output.dtype.kind in "iu":
        return Accuracy(slack=lambda *_: 1)
    return Accuracy(4 * len(stated), lambda *_: 2.0**-20 * len(stated))
