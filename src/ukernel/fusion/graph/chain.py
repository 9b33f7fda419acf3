"""A chain: the graph of what a function did to its arrays, with its steps in order."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ukernel.core.dtypes import Array
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion.errors import Line
from ukernel.fusion.graph.steps import Action, with_shape

_Fact = TypeVar("_Fact")


@dataclass(frozen=True, eq=False)
class Step:
    """`operands` are positions among the chain's values. `info` describes the result."""

    action: Action
    operands: tuple[int, ...]
    info: TensorInfo
    line: Line


@dataclass(frozen=True, eq=False)
class Chain:
    """Its values are the inputs, then the constants, then the steps. Their sizes are open.

    Each result is a step of its own.
    """

    inputs: tuple[TensorInfo, ...]
    constants: tuple[Array, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @functools.cached_property
    def leaves(self) -> int:
        """The number of values that are not steps."""
        return len(self.inputs) + len(self.constants)

    @functools.cached_property
    def infos(self) -> list[TensorInfo]:
        """Every value's description."""
        constants = (TensorInfo(array.shape, array.dtype) for array in self.constants)
        return [*self.inputs, *constants, *(step.info for step in self.steps)]

    @functools.cached_property
    def has_rows(self) -> bool:
        """Whether any step needs whole rows."""
        return any(step.action.axes for step in self.steps)

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether, at any sizes, every result has the shape that all the leaves broadcast to."""
        leaves = [frozenset([k] if x.ndim else []) for k, x in enumerate(self.infos[: self.leaves])]
        sources = self.propagated(leaves, lambda step, sets: frozenset().union(*sets))
        is_whole = all(sources[k] == frozenset().union(*leaves) for k in self.results)
        return is_whole and bool(self.inputs) and self.keeps_places

    @functools.cached_property
    def keeps_places(self) -> bool:
        """Whether every step is elementwise."""
        return all(step.action.is_elementwise for step in self.steps)

    @functools.cached_property
    def fixed_axes(self) -> set[int]:
        """Axes, counted from the end, along which a step's quantization varies."""
        return {axis for step in self.steps for axis in step.action.fixed_axes}

    def step(self, position: int) -> Step:
        """The step that computes a value."""
        return self.steps[position - self.leaves]

    def propagated(
        self, of_leaves: Iterable[_Fact], rule: Callable[[Step, list[_Fact]], _Fact]
    ) -> list[_Fact]:
        """A fact about every value, from those about the leaves."""
        facts = list(of_leaves)
        for step in self.steps:
            facts.append(rule(step, [facts[k] for k in step.operands]))
        return facts

    def shapes(self, of_inputs: Iterable[Shape]) -> list[Shape]:
        """Every value's shape."""
        leaves = [*of_inputs, *(array.shape for array in self.constants)]
        return self.propagated(leaves, lambda step, shapes: step.action.shape(shapes))

    def outputs(self, *inputs: TensorInfo) -> tuple[TensorInfo, ...]:
        """The chain's `infer`."""
        shapes = self.shapes(info.shape for info in inputs)
        return tuple(with_shape(self.infos[k], shapes[k]) for k in self.results)

    def is_a_number(self, position: int) -> bool:
        """Whether a value is a constant with no axes."""
        return len(self.inputs) <= position < self.leaves and not self.infos[position].ndim
