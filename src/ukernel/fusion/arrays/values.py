"""Values that are pending, and the graph that leads to them from arrays and numbers."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.fusion.errors import Line
from ukernel.fusion.graph.calls import Order, TypedCall, sample_for
from ukernel.fusion.graph.nodes import Computed, Node, Number

_serials = itertools.count()
_ndarray = np.ndarray


class Value:
    """What a `call` gives for its `sources`: arrays, numbers and other values. It never changes.

    Once it is computed it has an `array`, and no sources. `owner` is a weak reference to the
    stand-in that has it. `cost` is that of all its pending steps, and `reach` the size of the
    largest array that they read. One with `places` and no call is made of pieces: see `joins`.
    """

    __slots__ = (
        "array",
        "call",
        "cost",
        "dtype",
        "kind",
        "line",
        "order",
        "owner",
        "places",
        "reach",
        "serial",
        "shape",
        "sources",
    )

    def __init__(
        self,
        call: Any,
        sources: Sequence[Any],
        shape: Any,
        order: Order,
        dtype: Any,
        kind: Hashable,
    ) -> None:
        self.call, self.sources, self.shape, self.order = call, sources, shape, order
        self.dtype, self.serial = dtype, next(_serials)
        self.kind: Any = kind
        self.array: Any = None
        self.owner: Any = None
        self.places: Any = None
        self.line: Line | None = None
        self.cost = self.reach = 0

    @classmethod
    def at_hand(cls, array: Any, shape: Any, dtype: Any, kind: Hashable = None) -> "Value":
        """One that need not be computed."""
        value = cls(None, (), shape, None, dtype, kind or (dtype, len(shape)))
        value.array = array
        return value

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would give it as a scalar."""
        return type(self.kind) is tuple and self.kind[1] is None

    @property
    def is_spread(self) -> bool:
        """Whether it is far larger than the arrays that it comes from, as all pairs are."""
        return self.size > 2 * self.reach

    def empty(self) -> Array:
        """Room for it, laid out as NumPy would."""
        if self.order is None:
            return np.empty(self.shape, self.dtype)
        strides = [max(stride, 1) * self.dtype.itemsize for stride in strides_of(self)]
        return np.ndarray(self.shape, self.dtype, strides=strides)

    def twin(self) -> "Value":
        """The same steps, for an array of its own."""
        twin = Value(self.call, self.sources, self.shape, self.order, self.dtype, self.kind)
        twin.cost, twin.reach, twin.line, twin.places = (
            self.cost,
            self.reach,
            self.line,
            self.places,
        )
        return twin

    def settle_as(self, array: Any) -> None:
        self.array, self.sources, self.cost = array, (), 0


def strides_of(source: Any) -> list[int]:
    """As `TypedCall.order` takes them."""
    array = source.array if type(source) is Value else source
    if type(array) is _ndarray:
        return [abs(step) * (n != 1) for n, step in zip(array.shape, array.strides, strict=True)]
    strides, pitch = [0] * len(source.shape), 1
    for axis in reversed(source.order or range(len(strides))):
        strides[axis] = pitch * (source.shape[axis] != 1)
        pitch *= source.shape[axis]
    return strides


def is_in_c_order(array: Array) -> bool:
    """Whether no axis has longer steps than one before it."""
    if array.flags.c_contiguous:
        return True
    before = math.inf
    for length, step in zip(array.shape, array.strides, strict=True):
        if length != 1:
            if not 0 < abs(step) <= before:
                return array.ndim < 2
            before = abs(step)
    return True


def pending_under(roots: Iterable[Value], into_joins: bool = False) -> list[Value]:
    """These and the pending values that they need, in the order in which they were made."""
    found, waiting = {}, list(roots)
    while waiting:
        value = waiting.pop()
        if value.serial not in found:
            found[value.serial] = value
            for source in value.sources:
                if type(source) is Value and source.array is None and (source.call or into_joins):
                    waiting.append(source)
    return [found[serial] for serial in sorted(found)]


def arrays_read(root: Value) -> Iterator[Array]:
    """Those that must not change while a value is pending."""
    for value in pending_under([root], into_joins=True):
        for source in value.sources:
            array = source.array if type(source) is Value else source
            if type(array) is _ndarray:
                yield array


class Graph:
    """The steps that give some values. Those with one `key` differ only in their data."""

    __slots__ = ("arrays", "key", "numbers", "roots", "steps")

    def __init__(self, steps: Sequence[Value], roots: Sequence[Value]) -> None:
        self.steps, self.roots = steps, roots
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        key: list[Any] = []
        places: dict[int, int] = {}
        for number, step in enumerate(steps):
            key.append(step.call)
            for source in step.sources:
                kind = type(source)
                if kind is _ndarray or kind is Value:
                    place = places.get(id(source))
                    if place is None:
                        place = places[id(source)] = ~len(self.arrays)
                        self.arrays.append(
                            source if kind is _ndarray or source.array is None else source.array
                        )
                    key.append(place)
                elif source is not None:
                    self.numbers.append(source)
            places[id(step)] = number
        self.key = (*key, *[places[id(root)] for root in roots])

    def results(self) -> list[Node]:
        """The roots as nodes. A leaf's index is its place among the arrays, or the numbers."""
        key: Iterator[Any] = iter(self.key)
        nodes: dict[int, Any] = {}
        numbers = itertools.count()
        for number, step in enumerate(self.steps):
            call: TypedCall = next(key)
            operands: list[Any] = []
            for sample in call.samples:
                if isinstance(sample, Node):
                    if (place := next(key)) not in nodes:
                        nodes[place] = sample_for(sample.info, None, ~place)
                        nodes[place].is_scalar = sample.is_scalar
                    operands.append(nodes[place])
                else:
                    operands.append(sample and Number(sample.sample, next(numbers)))
            nodes[number] = call.build(operands)
            _note_the_line(nodes[number], step.line)
        return [nodes[place] for place in key]


def _note_the_line(node: Node, line: Line | None) -> None:
    if line and isinstance(node, Computed) and not node.line.path:
        node.line = line
        for operand in node.operands:
            _note_the_line(operand, line)
