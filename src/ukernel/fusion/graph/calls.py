"""A call that the graph has, on operands of certain kinds. All that is not data is worked out once.

A function runs at every one-shot call, so a step that has been seen before costs one look-up.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ukernel.codegen.toolchain import can_run_code
from ukernel.core.dtypes import ALL, name_of
from ukernel.core.tensor_info import Shape, TensorInfo, broadcast_shape
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.graph.nodes import (
    ArrayLeaf,
    Computed,
    Node,
    Number,
    NumberLeaf,
    ancestors,
    as_chain,
)
from ukernel.fusion.graph.steps import Rearrange

Options: TypeAlias = tuple[tuple[str, Any], ...]
#: The axes from the slowest in memory to the fastest; `None` for C order.
Order: TypeAlias = tuple[int, ...] | None

_KEPT = 4096
_SHAPES_KEPT = 64


@dataclass(frozen=True, eq=False)
class Rule:
    """`build(*nodes, **options)` gives a call's node, and `in_numpy` does the same on arrays.

    NumPy lays the result out as it would iterate over the operands ("K"), like the first of them,
    in Fortran order only if that is ("A"), or in C order.
    """

    build: Callable[..., Any]
    in_numpy: Callable[..., Any] | None
    order: Literal["K", "like", "A", "C"] = "K"


class TypedCall:
    """`samples` has a leaf or a number for each operand. `kind` is what later calls know it by."""

    def __init__(self, meaning: Rule, options: Options, samples: Sequence[Any]) -> None:
        self.meaning, self.options, self.samples = meaning, options, samples
        self.node: Node = self.build(samples)
        self.in_numpy: Any = meaning.in_numpy and functools.partial(
            meaning.in_numpy, **dict(options)
        )
        self.kind, self.dtype = kind_of_node(self.node), self.node.dtype
        self.itemsize = self.dtype.itemsize
        nodes = ancestors([self.node])
        steps = [x for x in nodes if isinstance(x, Computed)]
        self.cost = sum(x.action.cost for x in steps)
        self.is_elementwise = all(
            x.action.is_elementwise and not x.action.fixed_axes for x in steps
        )
        #: Whether NumPy's own call gives the same bits.
        self.is_numpys = meaning.in_numpy is not None and (
            not can_run_code()
            or all(x.action.has_numpys_bits([y.info for y in x.operands], x.info) for x in steps)
        )
        last = steps[-1].action if steps else None
        self.axes = last.order if isinstance(last, Rearrange) else None
        moved = [axis for axis in self.axes or () if axis is not None]
        self.keeps_c_order = moved == sorted(moved)
        numbers = {x: np.zeros(()) for x in nodes if isinstance(x, NumberLeaf)}
        self._chain = as_chain([self.node], [[x] for x in samples if isinstance(x, Node)], numbers)  # type: ignore[arg-type]
        #: What `shape_and_size` has lately given.
        self.shapes: dict[tuple[Shape, ...], tuple[Shape, int]] = {}

    def build(self, operands: Sequence[Any]) -> Any:
        """Its node, for these leaves, steps and numbers."""
        return self.meaning.build(*operands, **dict(self.options))

    def shape_and_size(self, shapes: tuple[Shape, ...]) -> tuple[Shape, int]:
        """From the shapes of the arrays among the operands. The size is 0 if any of those is empty.

        Raises `ValidationError` if they do not fit.
        """
        if len(self.shapes) >= _SHAPES_KEPT:
            self.shapes = {}
        if self.is_elementwise:
            every = [broadcast_shape(shapes)]
        else:
            every = self._chain.shapes(shapes)[: self._chain.results[0] + 1]
        sizes = [math.prod(n for n in shape if n is not None) for shape in every]
        self.shapes[shapes] = found = every[-1], min(sizes) and max(sizes)
        return found

    def order(self, strides: Sequence[Sequence[int]]) -> Order:
        """From the operands' strides, which are not negative, and 0 along a length of 1."""
        rule, ndim = self.meaning.order, max(map(len, strides))
        if rule == "C":
            return None
        if rule == "K":
            order = iteration_order([(0,) * (ndim - len(each)) + tuple(each) for each in strides])
        else:
            order = sorted(range(ndim), key=lambda axis: -strides[0][axis])
        if rule == "A" and [n for n in strides[0] if n] != sorted(n for n in strides[0] if n):
            return None
        if self.axes is not None:
            new = [k for k, axis in enumerate(self.axes) if axis is None]
            order = new + [self.axes.index(axis) for axis in order if axis in self.axes]
        return None if order == sorted(order) else tuple(order)


#: By meaning, options and the kinds of operands. One that the graph does not have is the reason.
KNOWN: dict[Hashable, TypedCall | str] = {}


def remember(key: Hashable, call: TypedCall | str) -> None:
    if len(KNOWN) >= _KEPT:
        KNOWN.clear()
    KNOWN[key] = call


def kind_of_node(node: Node) -> Hashable:
    """An array at hand is known by (dtype, ndim), and so is a plain node."""
    if node.info.quant or node.info.weak:
        return node.info
    return node.dtype, None if node.is_scalar else node.ndim


def sample_for(kind: Any, source: Any, index: int) -> Node | Number | None:
    """A leaf of this kind, or else the number that `source` is."""
    if isinstance(kind, TensorInfo):
        return ArrayLeaf(kind, index)
    if not (type(kind) is tuple and isinstance(kind[0], np.dtype)):
        return None if source is None else Number(getattr(source, "value", source), index)
    dtype, ndim = kind
    if name_of(dtype) not in ALL:
        raise cannot_fuse(f"{dtype} data", "a chain holds only numbers")
    return ArrayLeaf(TensorInfo([None] * (ndim or 0), dtype), index, is_scalar=ndim is None)


def iteration_order(strides: Sequence[Sequence[int]]) -> list[int]:
    """NumPy's order: an axis goes inside another if every operand that moves along both says so."""
    inner_first: list[int] = []
    for axis in reversed(range(len(strides[0]))):
        place = len(inner_first)
        for position, other in reversed(list(enumerate(inner_first))):
            votes = [each[axis] < each[other] for each in strides if each[axis] and each[other]]
            if votes and not all(votes):
                break
            place = position if votes else place
        inner_first.insert(place, axis)
    return inner_first[::-1]
