"""From a traced one-shot call to the operator that runs it."""

import marshal
import operator
from collections.abc import Collection, Sequence
from typing import Any

from ukernel.fusion.nodes import ArrayLeaf, Node, NumberLeaf, ancestors, as_chain
from ukernel.fusion.operators import Chained, quickest_call
from ukernel.fusion.results import as_steps
from ukernel.fusion.tracing import Trace

_INDEX = operator.attrgetter("index")
# The bits of some numbers, for which == will not do at −0 and NaN. Version 2 notes no identities.
_fingerprint = marshal.dumps


class Call:
    """The operator for every call that gives these results.

    A number is one of the chain's constants, which costs nothing and allows a table, until it is
    seen to change. From then on it is among the `varying`, which are inputs.
    """

    def __init__(
        self, name: str, results: Sequence[Node], trace: Trace, varying: Collection[int] = ()
    ) -> None:
        self._name, self._results, self._varying = name, results, varying
        results = as_steps(results)
        nodes = ancestors(results)
        arrays = sorted((x for x in nodes if isinstance(x, ArrayLeaf)), key=_INDEX)
        numbers = sorted((x for x in nodes if isinstance(x, NumberLeaf)), key=_INDEX)
        inputs = [x for x in numbers if x.index in varying]
        constants = {x: x.convert(trace.numbers[x.index]) for x in numbers if x not in inputs}
        chain = as_chain(results, [[x] for x in (*arrays, *inputs)], constants)  # type: ignore[arg-type]
        self.operator = Chained(name, chain, any(x.is_scalar for x in results))
        self.run = quickest_call(self.operator)
        self._arrays = [x.index for x in arrays]
        self._numbers = [(x.index, x.convert) for x in inputs]
        self._fixed = {x.index: trace.numbers[x.index] for x in constants}
        self._fingerprint = _fingerprint(list(self._fixed.values()), 2)

    def inputs(self, trace: Trace) -> list[Any] | None:
        """The operator's inputs, or `None` if one of its constants has changed."""
        arrays, numbers = trace.arrays, trace.numbers
        fixed = numbers if len(numbers) == len(self._fixed) else [numbers[k] for k in self._fixed]
        if _fingerprint(fixed, 2) != self._fingerprint:
            return None
        inputs = (
            arrays[:] if len(arrays) == len(self._arrays) else [arrays[k] for k in self._arrays]
        )
        for index, convert in self._numbers:
            inputs.append(convert(numbers[index]))
        return inputs

    def loosened(self, trace: Trace) -> "Call":
        """The same, with the numbers that have changed as inputs."""
        changed = {
            index
            for index, number in self._fixed.items()
            if _fingerprint(number, 2) != _fingerprint(trace.numbers[index], 2)
        }
        return Call(self._name, self._results, trace, {*self._varying, *changed})
