"""Arrays that have yet to be computed, and the graph that leads to them from arrays and numbers."""

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.fusion.errors import Line
from ukernel.fusion.graph.calls import Order, TypedCall, sample_for
from ukernel.fusion.graph.nodes import Node, Number, note_line

_serials = itertools.count()
_SERIAL = operator.attrgetter("serial")
_ndarray = np.ndarray


class Lazy:
    """The contents of an array, as they follow from some `sources`: arrays, numbers and others.

    It is one of three things. A *step* has a `call`. A *join* has `places`: see `joins`. A
    *selection* has neither, and its sources are an array and a mask: see `selections`. The contents
    never change. Once they are computed it has an `array`, and no sources.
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
        "saving",
        "serial",
        "shape",
        "sources",
    )

    def __init__(
        self,
        sources: Sequence[Any],
        shape: Any,
        dtype: DType,
        order: Order = None,
        call: Any = None,
        kind: Hashable = None,
    ) -> None:
        self.call, self.sources, self.shape, self.order = call, sources, shape, order
        self.dtype, self.serial = dtype, next(_serials)
        #: What later calls know it by: see `kind_of_node`.
        self.kind: Any = kind or (dtype, len(shape))
        self.array: Any = None
        #: A weak reference to the proxy that has it.
        self.owner: Any = None
        self.places: Any = None
        self.line: Line | None = None
        #: The cost of all its pending steps, and the size of the largest array that they read.
        self.cost = self.reach = 0
        #: The nanoseconds that the cost model has credited for its own step.
        self.saving = 0.0

    @classmethod
    def at_hand(cls, array: Any, shape: Any, dtype: DType, kind: Hashable = None) -> "Lazy":
        """One that need not be computed."""
        value = cls((), shape, dtype, kind=kind)
        value.array = array
        return value

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would give it as a scalar."""
        return type(self.kind) is tuple and self.kind[1] is None

    @property
    def is_broadcast(self) -> bool:
        """Whether it is far larger than the arrays that it comes from, as all pairs are."""
        return math.prod(self.shape) > 2 * self.reach

    @property
    def is_owned(self) -> bool:
        """Whether the function still has a proxy for it."""
        return self.owner is not None and self.owner() is not None

    def empty(self) -> Array:
        """Room for it, laid out as NumPy would."""
        if self.order is None:
            return np.empty(self.shape, self.dtype)
        strides = [max(stride, 1) * self.dtype.itemsize for stride in packed_strides(self)]
        return np.ndarray(self.shape, self.dtype, strides=strides)

    def twin(self) -> "Lazy":
        """The same contents, for an array of their own."""
        twin = Lazy(self.sources, self.shape, self.dtype, self.order, self.call, self.kind)
        twin.cost, twin.reach, twin.saving = self.cost, self.reach, self.saving
        twin.line, twin.places = self.line, self.places
        return twin

    def set_array(self, array: Any) -> None:
        """It has been computed, and so lets go of its sources."""
        self.array, self.sources, self.cost = array, (), 0


def is_pending(source: object) -> bool:
    """Whether a source has yet to be computed."""
    return type(source) is Lazy and source.array is None


def packed_strides(value: Lazy) -> list[int]:
    """The strides that it will have, in elements, and 0 along a length of 1."""
    strides, pitch = [0] * len(value.shape), 1
    for axis in reversed(value.order or range(len(strides))):
        strides[axis] = pitch if value.shape[axis] != 1 else 0
        pitch *= value.shape[axis]
    return strides


def strides_of(source: Any) -> list[int]:
    """The sizes of an array's or a value's strides, in any unit, and 0 along a length of 1."""
    array = source.array if type(source) is Lazy else source
    if type(array) is not _ndarray:
        return packed_strides(source)
    return [abs(step) if n != 1 else 0 for n, step in zip(array.shape, array.strides, strict=True)]


def is_in_c_order(source: Any) -> bool:
    """Whether no axis of an array or a value has longer strides than one before it."""
    array = source.array if type(source) is Lazy else source
    if type(array) is not _ndarray:
        return source.order is None
    if array.ndim < 2 or array.flags.c_contiguous:
        return True
    before = math.inf
    for length, step in zip(array.shape, array.strides, strict=True):
        if length != 1:
            if not 0 < abs(step) <= before:
                return False
            before = abs(step)
    return True


def pending_under(roots: Iterable[Lazy], *, only_steps: bool = True) -> list[Lazy]:
    """These and the pending values that they need, in the order in which they were made."""
    found = set(roots)
    values = list(found)
    for value in values:  # which grows
        for x in value.sources:
            if (
                type(x) is Lazy
                and x.array is None
                and x not in found
                and (x.call or not only_steps)
            ):
                found.add(x)
                values.append(x)
    values.sort(key=_SERIAL)
    return values


def arrays_read(root: Lazy) -> Iterator[Array]:
    """The arrays that must not change while a value is pending."""
    for value in pending_under([root], only_steps=False):
        for source in value.sources:
            array = source.array if type(source) is Lazy else source
            if type(array) is _ndarray:
                yield array


def reads(value: Lazy, target: Array) -> bool:
    """Whether a pending value may depend on an array's memory."""
    return any(np.may_share_memory(array, target) for array in arrays_read(value))


class Graph:
    """The steps that give some `roots`. Graphs with one `key` differ only in their data.

    The key has each step's call, followed by the places of its arrays; and then the roots' places.
    A place is a step's number, or the complement of an index among the `arrays`. Those may include
    joins and selections, which are still pending.
    """

    __slots__ = ("arrays", "key", "numbers", "roots", "steps")

    def __init__(self, steps: Sequence[Lazy], roots: Sequence[Lazy]) -> None:
        self.steps, self.roots = steps, roots
        arrays: list[Any] = []
        numbers: list[Any] = []
        key: list[TypedCall | int] = []
        places: dict[int, int] = {}
        for number, step in enumerate(steps):
            key.append(step.call)
            for source in step.sources:
                kind = type(source)
                if kind is _ndarray or kind is Lazy:
                    place = places.get(id(source))
                    if place is None:
                        place = places[id(source)] = ~len(arrays)
                        is_computed = kind is Lazy and source.array is not None
                        arrays.append(source.array if is_computed else source)
                    key.append(place)
                elif source is not None:
                    numbers.append(source)
            places[id(step)] = number
        key += [places[id(root)] for root in roots]
        self.key, self.arrays, self.numbers = tuple(key), arrays, numbers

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
            note_line(nodes[number], step.line)
        return [nodes[place] for place in key]
