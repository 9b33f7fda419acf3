"""A traced chain of elementwise steps, and the problem that carries it to a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array, every_value
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.registry.policy import current_policy, under
from ukernel.registry.rows import REFERENCE
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.loops import Windowed
from ukernel.runtime.operator import Operator
from ukernel.runtime.tables import shared_table
from ukernel.selectors import Selector
from ukernel.selectors.base import DTYPE, RANK


@dataclass(frozen=True)
class Step:
    """One operator's part in a chain. `operands` are positions among the chain's values."""

    operator: Operator[..., Any]
    problem: Problem
    operands: tuple[int, ...]

    def kernel(self, pin: str | None = None) -> Kernel:
        """The step by itself, for inputs of any size. It can always fall back on its reference."""

        def of_any_size(info: TensorInfo) -> TensorInfo:
            return TensorInfo([None] * info.ndim, info.dtype, info.quant)

        inputs, out = map(of_any_size, self.problem.inputs), of_any_size(self.problem.output)
        with under(current_policy().with_reference()):
            return self.operator.configure(*inputs, out=out, kernel=pin, **self.problem.params)


@dataclass(frozen=True)
class ChainProblem(Problem):
    """A fused operator's problem. Its values are the inputs, then the steps and constants."""

    nodes: tuple[Step | Array, ...]
    results: tuple[int, ...]

    @property
    def steps(self) -> list[Step]:
        """The nodes that compute something, in order."""
        return [node for node in self.nodes if isinstance(node, Step)]

    def fixed_axes(self) -> set[int]:
        """Also the axes along which a constant, or a step's quantization, varies."""
        axes = Problem.fixed_axes(self)
        for node in self.nodes:
            if isinstance(node, Step):
                axes |= node.problem.fixed_axes()
            else:
                axes |= {axis for axis in range(-node.ndim, 0) if node.shape[axis] != 1}
        return axes

    def stepwise(self, pin: Callable[[Step], str | None]) -> Callable[..., None]:
        """A `run(*inputs, *outputs)` that takes one step at a time, each on a kernel of its own."""
        nodes = [(n, n.kernel(pin(n))) if isinstance(n, Step) else (None, n) for n in self.nodes]

        def run(*arrays: Array) -> None:
            values: list[Any] = list(arrays[: len(self.inputs)])
            for step, held in nodes:
                values.append(held.run(*[values[k] for k in step.operands]) if step else held)  # type: ignore[union-attr]
            for out, position in zip(arrays[len(self.inputs) :], self.results, strict=True):
                out[...] = values[position]

        return run

    def windowed(self, pin: Callable[[Step], str | None]) -> Windowed:
        """`stepwise` as a row. The steps broadcast for themselves."""
        stepwise, ndim, fixed = self.stepwise(pin), self.output.ndim, self.fixed_axes()

        def run(*arguments: Any) -> None:
            *arrays, window = arguments
            stepwise(*(crop(array, window, arrays[-1].shape) for array in arrays))

        return Windowed(run, tuple(axis for axis in range(ndim) if axis - ndim not in fixed))

    def table(self) -> Array:
        """The result for each of the 256 values of the one input."""

        def reference_if_exact(step: Step) -> str | None:  # the same bits, and nothing to compile
            accuracy = step.operator.definition.accuracy(step.problem)
            has_signs = accuracy.signed_zeros or step.problem.output.dtype.kind in "iu"
            return REFERENCE if has_signs and not (accuracy.ulps or accuracy.slack) else None

        (x,) = self.inputs
        codes = every_value(x.dtype).reshape((1,) * (x.ndim - 1) + (256,))
        table = np.empty((1,) * (self.output.ndim - 1) + (256,), self.output.dtype)
        self.stepwise(reference_if_exact)(codes, table)
        return shared_table((table.dtype, table.tobytes()), table.ravel)


def crop(array: Array, part: Window, shape: tuple[int, ...]) -> Array:
    """What a part of an output of `shape` needs of an array that broadcasts against it."""
    cuts = [
        cut if size == full else slice(None)
        for cut, size, full in zip(part.slices[::-1], array.shape[::-1], shape[::-1], strict=False)
    ]
    index: Any = ..., *cuts[::-1]
    return array[index]  # type: ignore[no-any-return]


def _is_a_table(problem: Any) -> bool:
    return (
        len(problem.inputs) == len(problem.outputs) == 1
        and problem.inputs[0].dtype_name in ("int8", "uint8")
        and problem.inputs[0].ndim > 0
        and not problem.fixed_axes()
    )


ONE_BYTE_IN = Selector(
    "one 8-bit input and nothing per channel",
    _is_a_table,
    lambda problem: (
        f"given {', '.join(map(str, problem.inputs))}"
        + (" and values per channel" if problem.fixed_axes() else "")
    ),
    DTYPE | RANK,
)
