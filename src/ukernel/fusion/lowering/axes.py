"""A chain's axes before it is cut into stages: reductions over several, and sizes that are open.

NumPy's reduction over several axes is done one axis at a time. The order of those axes decides a
sum's bits, so it depends only on their lengths: first the very short, and then the longest.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ukernel.core import dtypes
from ukernel.core.sizes import Bool, is_open, known, negated, surely
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import Computed, Node
from ukernel.fusion.graph.steps import Rearrange, Reduce
from ukernel.vector import Planner

#: The length up to which a row is very short, so that its terms can be written out.
FEW_TERMS = 4
#: What the cost model takes an open size to be.
LARGE_SIZE = 100_000

#: By the lengths of a reduction's axes, the order in which it takes them.
Orders = Mapping[tuple[int, ...], Sequence[int]]


class SizeModel:
    """Plain numbers in place of open sizes, for the decisions that any size can live with.

    Sizes that are known to be equal get the same large number, and the others differ. A size that
    is not open stands for itself.
    """

    def __init__(self, shapes: Sequence[Sequence[Any]]) -> None:
        sizes = [n for shape in shapes for n in shape]
        self._open: dict[int, Any] = {}
        if any(map(is_open, sizes)):
            taken = {known(n) for n in sizes}
            self._unused = (n for n in itertools.count(LARGE_SIZE) if n not in taken)
        self.shapes = [tuple(map(self.number_for, shape)) for shape in shapes]

    def number_for(self, size: Any) -> Any:
        """The number that stands for a size."""
        if not is_open(size):
            return size
        if (value := known(size)) is not None:
            return value
        number = next((n for n, other in self._open.items() if surely(other == size)), None)
        if number is None:
            self._open[number := next(self._unused)] = size
        return number

    def size_for(self, number: Any) -> Any:
        """The size that a number stands for."""
        return self._open.get(number, number) if type(number) is int else number

    def is_open(self, number: Any) -> bool:
        """Whether a number stands for an open size."""
        return type(number) is int and number in self._open


def orders_of_sums(planner: Planner, chain: Chain, model: SizeModel) -> Iterator[Orders]:
    """Branch on the order of each inexact reduction over several axes, of which some are open."""
    rows = [
        model.shapes[chain.operands[position][0]][-step.action.axes :]
        for position, step in chain.numbered_steps()
        if _has_several_axes(step) and not step.action.is_exact
    ]
    return _branches(
        planner, [*dict.fromkeys(x for x in rows if any(map(model.is_open, x)))], model
    )


def _branches(planner: Planner, rows: Sequence[Any], model: SizeModel) -> Iterator[Orders]:
    if not rows:
        yield {}
        return
    lengths = dict(enumerate(map(model.size_for, rows[0])))
    for order in _orders(planner, lengths):
        for others in _branches(planner, rows[1:], model):
            yield {rows[0]: order, **others}


def _orders(planner: Planner, lengths: dict[int, Any]) -> Iterator[list[int]]:
    """`_order`, as branches on the tape."""
    if len(lengths) == 1:
        yield list(lengths)
        return
    *earlier, last = lengths
    options = [(axis, _comes_first(axis, lengths)) for axis in earlier]
    for first in planner.first_of([*options, (last, True)]):
        for rest in _orders(planner, {k: n for k, n in lengths.items() if k != first}):
            yield [first, *rest]


def _comes_first(axis: int, lengths: Mapping[int, Any]) -> Bool:
    """Whether an axis is the last that is very short; or if none is, the last of the longest."""

    def is_short(k: int) -> Bool:
        return (lengths[k] > 0) & (lengths[k] <= FEW_TERMS)  # type: ignore[no-any-return]

    every = functools.partial(functools.reduce, operator.and_)
    no_later_is_short = [negated(is_short(k)) for k in lengths if k > axis]
    is_longest = [n < lengths[axis] if k > axis else n <= lengths[axis] for k, n in lengths.items()]
    as_short = every([is_short(axis), *no_later_is_short])
    as_longest = every([*(negated(is_short(k)) for k in lengths), *is_longest])
    return as_short | as_longest  # type: ignore[no-any-return]


def _order(row: Sequence[Any]) -> list[int]:
    lengths, order = dict(enumerate(row)), []
    while lengths:
        order.append(next(k for k in reversed(lengths) if _comes_first(k, lengths)))
        del lengths[order[-1]]
    return order


def _has_several_axes(step: Computed) -> bool:
    return isinstance(step.action, Reduce) and step.action.axes > 1


def by_single_axes(chain: Chain, shapes: Sequence[Any], orders: Orders | None = None) -> Chain:
    """The chain, with each reduction over several axes done one axis at a time."""
    new: dict[Node, Node] = {x: x for x in chain.nodes[: chain.leaves]}
    nodes = list(new)
    for position, step in chain.numbered_steps():
        operands = [new[x] for x in step.operands]
        if _has_several_axes(step):
            row = shapes[chain.operands[position][0]][-step.action.axes :]
            order = orders.get(row) if orders else None
            nodes += _one_at_a_time(step, operands[0], order or _order(row))
        else:
            nodes.append(step.on(operands))
        new[step] = nodes[-1]
    return Chain.in_order(nodes, [new[chain.nodes[k]] for k in chain.results])


def _one_at_a_time(step: Computed, terms: Node, order: Sequence[int]) -> Iterator[Node]:
    action = step.action
    assert isinstance(action, Reduce)
    batch, left = terms.ndim - action.axes, sorted(order)
    for chosen in order:
        axis = batch + left.index(chosen)
        left.remove(chosen)
        last = (*(k for k in range(terms.ndim) if k != axis), axis)
        moved = Computed(Rearrange(order=last), [terms], terms.info, is_scalar=False)
        dtype = dtypes.widened(action.dtype) if left else action.dtype
        info = TensorInfo([None] * (terms.ndim - 1), dtype)
        terms = Computed(replace(action, axes=1, dtype=dtype), [moved], info, is_scalar=False)
        moved.line = terms.line = step.line
        yield from (moved, terms)
