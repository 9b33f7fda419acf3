"""From a graph to the operator that runs it, and a fused function's cache of those."""

import marshal
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.fusion.arrays.values import Graph
from ukernel.fusion.graph import promotion
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.complex import Pair, PartLeaf, as_pairs
from ukernel.fusion.graph.nodes import ArrayLeaf, Computed, Constant, Node, NumberLeaf, ancestors
from ukernel.fusion.lowering.operators import Chained

_MAX_KEPT = 256
_INDEX = operator.attrgetter("index")


class GraphProgram:
    """The operator for every graph with one key.

    A number is one of the chain's constants, which costs nothing and allows a table, until it is
    seen to change. From then on it is among the `varying`, which are inputs.
    """

    def __init__(self, name: str, graph: Graph, varying: Collection[int] = ()) -> None:
        results = as_steps(list(map(_as_reals, as_pairs(graph.results()) or ())))
        nodes = ancestors(results)
        arrays = sorted((x for x in nodes if isinstance(x, ArrayLeaf)), key=_INDEX)
        numbers = sorted((x for x in nodes if isinstance(x, NumberLeaf)), key=_INDEX)
        inputs = [x for x in numbers if x.index in varying]
        constants = {x: x.convert(graph.numbers[x.index]) for x in numbers if x not in inputs}
        chain = Chain.of(results, [[x] for x in (*arrays, *inputs)], constants)
        self.operator = Chained(name, chain)
        #: Whether its code could not be built, so that NumPy does its steps.
        self.is_broken = False
        self._varying = varying
        self._gives_pairs = any(x.dtype.kind == "c" for x in graph.roots)
        self._arrays = [(x.index, x.part if isinstance(x, PartLeaf) else None) for x in arrays]
        self._numbers = [(x.index, x.convert) for x in inputs]
        self._fixed = {x.index: graph.numbers[x.index] for x in constants}
        self._fixed_bits = _bits(list(self._fixed.values()))

    def fits(self, graph: Graph) -> bool:
        """Whether a graph's numbers are still the chain's constants."""
        return _bits([graph.numbers[k] for k in self._fixed]) == self._fixed_bits

    def inputs(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        """The operator's inputs, from a graph's."""
        inputs = [part(arrays[k]) if part else arrays[k] for k, part in self._arrays]
        return inputs + [convert(numbers[k]) for k, convert in self._numbers]

    def outputs(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """The operator's outputs. It writes complex numbers as pairs along one more axis."""
        if not self._gives_pairs:
            return tuple(arrays)
        return tuple(x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x for x in arrays)

    def loosened(self, graph: Graph) -> "GraphProgram":
        """The same, with the numbers that have changed as inputs; or the second time, with all."""
        changed = {
            index
            for index, number in self._fixed.items()
            if self._varying or _bits(number) != _bits(graph.numbers[index])
        }
        return GraphProgram(self.operator.name, graph, {*self._varying, *changed})


class Programs(dict[Hashable, GraphProgram]):
    """A function's programs, by their graphs' keys. `made` counts all that it has had."""

    def __init__(self, name: str) -> None:
        self.name, self.made = name, 0
        self._sightings: dict[int, int] = {}

    def add(self, key: Hashable, program: GraphProgram) -> GraphProgram:
        if len(self) >= _MAX_KEPT:
            self.clear()
        self[key] = program
        self.made += 1
        return program

    def has_recurred(self, key: Hashable) -> bool:
        """Whether a graph has come often enough to be compiled for a function that has had many."""
        if len(self._sightings) >= 16 * _MAX_KEPT:
            self._sightings = {}
        count = self._sightings[hash(key)] = self._sightings.get(hash(key), 0) + 1
        return count > self.made // 8


def as_steps(results: Sequence[Node]) -> list[Node]:
    """The results, with a copy of any that is not a step of its own."""
    return [
        x if isinstance(x, Computed) and x not in results[:k] else promotion.astype(x, x.dtype)
        for k, x in enumerate(results)
    ]


def _as_reals(result: Node | Pair) -> Node:
    if not isinstance(result, Pair):
        return result
    return promotion.interleaved(Constant(np.arange(2, dtype=np.int32)), *result)


def _bits(numbers: Any) -> bytes:
    """What to compare numbers by, since == will not do at −0 and NaN."""
    return marshal.dumps(numbers, 2)  # this version notes no identities
