"""The typed graph: nodes that have a dtype and a rank, but no sizes and no data."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion.errors import Line
from ukernel.fusion.graph.steps import Action
from ukernel.interop.numbers import SCALAR_TYPES

#: The classes whose objects are numbers to a trace. Anything else is an array.
NUMBERS = SCALAR_TYPES | {np.bool_}

# Between two of these, every dtype holds all ints or none.
_LIMITS = sorted([0, *(sign * 2**n for n in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1))])
_serials = itertools.count()


class Node:
    """An array of a known dtype and rank. NumPy would give one that `is_scalar` as a scalar."""

    def __init__(self, info: TensorInfo, is_scalar: bool = False) -> None:
        self.info, self.dtype, self.ndim = info, info.dtype, info.ndim
        self.is_scalar, self.serial = is_scalar, next(_serials)

    @property
    def sample(self) -> Any:
        """A small value of this kind, on which NumPy can be asked what a call gives."""
        ones = np.ones((1,) * self.ndim, self.dtype)
        return ones[()] if self.is_scalar else ones


class ArrayLeaf(Node):
    """The call's array with this index."""

    def __init__(self, info: TensorInfo, index: int, is_scalar: bool = False) -> None:
        super().__init__(info, is_scalar)
        self.index = index


class NumberLeaf(Node):
    """The call's number with this index, which `convert` makes data of."""

    def __init__(self, info: TensorInfo, index: int, convert: Callable[[Any], Array]) -> None:
        super().__init__(info)
        self.index, self.convert = index, convert


class Constant(Node):
    """Data that is part of the graph itself."""

    def __init__(self, value: Array) -> None:
        super().__init__(TensorInfo(value.shape, value.dtype))
        self.value = value


class Computed(Node):
    """A step: what an action gives for some operands."""

    def __init__(
        self, action: Action, operands: Sequence[Node], info: TensorInfo, is_scalar: bool
    ) -> None:
        super().__init__(info, is_scalar and not info.ndim)
        self.action, self.operands, self.line = action, operands, Line("", 0)

    def on(self, operands: Sequence[Node]) -> "Computed":
        """The same step on other operands of the same kinds."""
        step = Computed(self.action, operands, self.info, self.is_scalar)
        step.line = self.line
        return step


@dataclass(frozen=True, eq=False)
class Number:
    """A number that has yet to meet a dtype: the call's with this index, or else `sample` itself.

    Every number that finds this one is treated by NumPy as the sample is.
    """

    sample: Any
    index: int | None = None

    def typed(self, info: TensorInfo, convert: Callable[[Any], Array]) -> Node:
        """As data of one dtype."""
        value = convert(self.sample)
        return Constant(value) if self.index is None else NumberLeaf(info, self.index, convert)

    def as_dtype(self, dtype: DType, convert: Callable[[DType, Any], Array] | None = None) -> Node:
        """The same, by NumPy's usual conversion unless there is another."""
        return self.typed(TensorInfo((), dtype), functools.partial(convert or _as_numpy, dtype))


Operand: TypeAlias = Node | Number


def _as_numpy(dtype: DType, number: Any) -> Array:
    if dtype.kind == "f" and not -65504 <= number <= 65504:  # it may overflow, with a warning
        with np.errstate(over="ignore"):
            return np.array(number, dtype)
    return np.array(number, dtype)


def kind_of(number: Any) -> Any:
    """What NumPy's and ukernel's treatment of a number can depend on."""
    kind = type(number)
    if (kind is int and not 0 <= number < 128) or isinstance(number, np.signedinteger):
        return kind, bisect.bisect(_LIMITS, int(number))
    return kind


def range_of(number: Any) -> str:
    """The same for a Python int, in words."""
    if type(number) is not int:
        return "not an int"
    place = bisect.bisect(_LIMITS, number)
    if place in (0, len(_LIMITS)):
        return "an int below -2**64" if number < 0 else "an int from 2**64 up"
    return f"an int from {_LIMITS[place - 1]} to {_LIMITS[place] - 1}"


def ancestors(results: Iterable[Node]) -> list[Node]:
    """These and all that they are computed from, in the order in which they were made."""
    found, waiting = set(), list(results)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.operands if isinstance(node, Computed) else ()
    return sorted(found, key=lambda node: node.serial)


def shapes_of(results: Iterable[Node], of_arrays: Mapping[Node, Shape]) -> dict[Node, Shape]:
    """The shapes of these nodes and their ancestors, from those of the array leaves."""
    shapes = dict(of_arrays)
    for node in ancestors(results):
        if isinstance(node, Computed):
            shapes[node] = node.action.shape([shapes[x] for x in node.operands])
        elif node not in shapes:
            shapes[node] = node.info.shape
    return shapes


def note_line(node: Node, line: Line | None) -> None:
    """Say which line of the user's made a node, and the steps under it that have no line yet."""
    if line and line.path and isinstance(node, Computed) and not node.line.path:
        node.line = line
        for operand in node.operands:
            note_line(operand, line)
