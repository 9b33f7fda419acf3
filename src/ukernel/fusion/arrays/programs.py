"""From a graph to the operator that runs it."""

import marshal
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from ukernel.fusion.arrays.values import Graph
from ukernel.fusion.graph import promotion
from ukernel.fusion.graph.nodes import ArrayLeaf, Computed, Node, NumberLeaf, ancestors, as_chain
from ukernel.fusion.lowering.operators import Chained

_KEPT = 256
_INDEX = operator.attrgetter("index")
# The bits of some numbers, for which == will not do at −0 and NaN. Version 2 notes no identities.
_fingerprint = marshal.dumps


class Program:
    """The operator for every graph with one key.

    A number is one of the chain's constants, which costs nothing and allows a table, until it is
    seen to change. From then on it is among the `varying`, which are inputs.
    """

    def __init__(self, name: str, graph: Graph, varying: Collection[int] = ()) -> None:
        results, self._varying = as_steps(graph.results()), varying
        nodes = ancestors(results)
        arrays = sorted((x for x in nodes if isinstance(x, ArrayLeaf)), key=_INDEX)
        numbers = sorted((x for x in nodes if isinstance(x, NumberLeaf)), key=_INDEX)
        inputs = [x for x in numbers if x.index in varying]
        constants = {x: x.convert(graph.numbers[x.index]) for x in numbers if x not in inputs}
        chain = as_chain(results, [[x] for x in (*arrays, *inputs)], constants)  # type: ignore[arg-type]
        self.operator = Chained(name, chain)
        self._arrays = [x.index for x in arrays]
        self._numbers = [(x.index, x.convert) for x in inputs]
        self._fixed = {x.index: graph.numbers[x.index] for x in constants}
        self._fingerprint = _fingerprint(list(self._fixed.values()), 2)

    def inputs(self, arrays: list[Any], numbers: list[Any]) -> list[Any] | None:
        """The operator's inputs, or `None` if one of its constants has changed."""
        if self._fixed:
            fixed = (
                numbers if len(numbers) == len(self._fixed) else [numbers[k] for k in self._fixed]
            )
            if _fingerprint(fixed, 2) != self._fingerprint:
                return None
        if len(arrays) != len(self._arrays):
            arrays = [arrays[k] for k in self._arrays]
        return (
            [*arrays, *[convert(numbers[k]) for k, convert in self._numbers]]
            if self._numbers
            else arrays
        )

    def loosened(self, graph: Graph) -> "Program":
        """The same, with the numbers that have changed as inputs; or the second time, with all."""
        changed = {
            index
            for index, number in self._fixed.items()
            if self._varying or _fingerprint(number, 2) != _fingerprint(graph.numbers[index], 2)
        }
        return Program(self.operator.name, graph, {*self._varying, *changed})


class Programs(dict[Hashable, Program]):
    """A function's programs, by their graphs' keys."""

    def __init__(self, name: str) -> None:
        self.name, self.made = name, 0
        #: By a ufunc and a scalar's class, the operator that a loop over elements calls.
        self.of_scalars: dict[Hashable, Chained] = {}
        self._sightings: dict[int, int] = {}

    def add(self, key: Hashable, program: Program) -> Program:
        if len(self) >= _KEPT:
            self.clear()
        self[key], self.made = program, self.made + 1
        return program

    def has_recurred(self, key: Hashable) -> bool:
        """Whether a graph has come often enough to be compiled for a function that has had many."""
        if len(self._sightings) >= 16 * _KEPT:
            self._sightings = {}
        count = self._sightings[hash(key)] = self._sightings.get(hash(key), 0) + 1
        return count > self.made // 8


def as_steps(results: Sequence[Node]) -> list[Node]:
    """The results, with a copy of any that is not a step of its own."""
    return [
        x if isinstance(x, Computed) and x not in results[:k] else promotion.astype(x, x.dtype)
        for k, x in enumerate(results)
    ]
