"""A chain: a graph's nodes in order, so that each is known by its position."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ukernel.core.dtypes import Array
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion.graph.nodes import ArrayLeaf, Computed, Constant, Node, ancestors
from ukernel.fusion.graph.steps import with_shape
from ukernel.process.lock import cached_property

_Fact = TypeVar("_Fact")


@dataclass(frozen=True, eq=False)
class Chain:
    """Its `nodes` are the inputs, then the constants, then the steps. Their sizes are open.

    `results` are positions among them. Each is a step of its own.
    """

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    @classmethod
    def of(
        cls,
        results: Sequence[Node],
        inputs: Sequence[Sequence[Node]],
        values: Mapping[Any, Array],
    ) -> "Chain":
        """Each input stands for the leaves that are listed for it. Other leaves have `values`."""
        new: dict[Node, Node] = {}
        for index, leaves in enumerate(inputs):
            new |= dict.fromkeys(leaves, ArrayLeaf(leaves[0].info, index))
        nodes = ancestors(results)
        for leaf in (x for x in nodes if x not in new and not isinstance(x, Computed)):
            new[leaf] = leaf if isinstance(leaf, Constant) else Constant(values[leaf])
        for step in (x for x in nodes if isinstance(x, Computed)):
            new[step] = step.on([new[x] for x in step.operands])
        return cls.in_order(dict.fromkeys(new.values()), [new[x] for x in results])

    @classmethod
    def in_order(cls, nodes: Iterable[Node], results: Iterable[Node]) -> "Chain":
        """From nodes that are already in a chain's order."""
        positions = {node: position for position, node in enumerate(nodes)}
        return cls(tuple(positions), tuple(positions[x] for x in results))

    @cached_property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(x.info for x in self.nodes if isinstance(x, ArrayLeaf))

    @cached_property
    def constants(self) -> tuple[Array, ...]:
        return tuple(x.value for x in self.nodes if isinstance(x, Constant))

    @cached_property
    def steps(self) -> tuple[Computed, ...]:
        return tuple(x for x in self.nodes if isinstance(x, Computed))

    @cached_property
    def leaves(self) -> int:
        """The number of nodes that are not steps."""
        return len(self.nodes) - len(self.steps)

    @cached_property
    def infos(self) -> list[TensorInfo]:
        """Every node's description."""
        return [x.info for x in self.nodes]

    @cached_property
    def operands(self) -> list[tuple[int, ...]]:
        """For every node, the positions of its operands."""
        positions = {node: position for position, node in enumerate(self.nodes)}
        return [tuple(positions[x] for x in getattr(node, "operands", ())) for node in self.nodes]

    @cached_property
    def has_rows(self) -> bool:
        """Whether any step needs whole rows."""
        return any(step.action.axes for step in self.steps)

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether, at any sizes, every result has the shape that all the leaves broadcast to."""
        leaves = [frozenset([k] if x.ndim else []) for k, x in enumerate(self.infos[: self.leaves])]
        sources = self.propagated(leaves, lambda step, sets: frozenset().union(*sets))
        is_whole = all(sources[k] == frozenset().union(*leaves) for k in self.results)
        return is_whole and bool(self.inputs) and self.keeps_places

    @cached_property
    def keeps_places(self) -> bool:
        """Whether every step is elementwise."""
        return all(step.action.is_elementwise for step in self.steps)

    @cached_property
    def fixed_axes(self) -> set[int]:
        """Axes, counted from the end, along which a step's quantization varies."""
        return {axis for step in self.steps for axis in step.action.fixed_axes}

    def step(self, position: int) -> Computed:
        """The step at a position."""
        return self.steps[position - self.leaves]

    def numbered_steps(self) -> Iterable[tuple[int, Computed]]:
        """Each step, after its position."""
        return enumerate(self.steps, self.leaves)

    def propagated(
        self, of_leaves: Iterable[_Fact], rule: Callable[[Computed, list[_Fact]], _Fact]
    ) -> list[_Fact]:
        """A fact about every node, from those about the leaves."""
        facts = list(of_leaves)
        for position, step in self.numbered_steps():
            facts.append(rule(step, [facts[k] for k in self.operands[position]]))
        return facts

    def shapes(self, of_inputs: Iterable[Shape]) -> list[Shape]:
        """Every node's shape."""
        leaves = [*of_inputs, *(array.shape for array in self.constants)]
        return self.propagated(leaves, lambda step, shapes: step.action.shape(shapes))

    def outputs(self, *inputs: TensorInfo) -> tuple[TensorInfo, ...]:
        """The chain's `infer`."""
        shapes = self.shapes(info.shape for info in inputs)
        return tuple(with_shape(self.infos[k], shapes[k]) for k in self.results)

    def is_a_number(self, position: int) -> bool:
        """Whether a node is a constant with no axes."""
        return isinstance(self.nodes[position], Constant) and not self.nodes[position].ndim
