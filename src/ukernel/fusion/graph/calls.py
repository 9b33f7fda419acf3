"""A call that the graph has, on operands of certain kinds, with all that is not data worked out."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ukernel.core.dtypes import ALL, name_of
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.graph import complex as complex_steps
from ukernel.fusion.graph import savings
from ukernel.fusion.graph.nodes import (
    ArrayLeaf,
    Computed,
    Node,
    Number,
    ancestors,
    shapes_of,
)
from ukernel.fusion.graph.steps import OperatorCall, Rearrange

Options: TypeAlias = tuple[tuple[str, Any], ...]
#: The axes from the slowest in memory to the fastest; `None` for C order.
Order: TypeAlias = tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Rule:
    """`build(*nodes, **options)` gives a call's node, and `in_numpy` does the same on arrays.

    NumPy lays the result out as it would iterate over the operands ("K"), like the first of them,
    in Fortran order only if that is ("A"), or in C order.
    """

    build: Callable[..., Any]
    in_numpy: Callable[..., Any] | None
    order: Literal["K", "like", "A", "C"] = "K"
    #: Whether NumPy does all its steps in one quick pass, as BLAS does a product.
    is_one_pass: bool = False


class Extent(NamedTuple):
    """A call on arrays of certain shapes.

    `size` is that of its largest array, or 0 if any is empty. `saving` is the nanoseconds that
    fusing it gains over NumPy, if its result need not be stored.
    """

    shape: Shape
    size: int
    saving: float


class TypedCall:
    """A rule on operands of certain kinds, of which `samples` has a leaf or a number for each."""

    def __init__(self, rule: Rule, options: Options, samples: Sequence[Any]) -> None:
        self.rule, self.options, self.samples = rule, options, samples
        self.node: Node = self.build(samples)
        self.kind, self.dtype = kind_of_node(self.node), self.node.dtype
        self._leaves = [x for x in samples if isinstance(x, Node)]
        self._steps = steps = _steps_of([self.node])
        self.is_elementwise = all(
            x.action.is_elementwise and not x.action.fixed_axes for x in steps
        )
        #: The call as the plain function makes it. A weak or quantized operand has none.
        self.in_numpy: Any = None
        if rule.in_numpy and not any(x.info.weak or x.info.quant for x in self._leaves):
            self.in_numpy = functools.partial(rule.in_numpy, **dict(options))

        pairs = complex_steps.as_pairs([self.node])
        real_steps = _steps_of(complex_steps.flattened(pairs)) if pairs else steps
        #: Whether it can be part of a loop. If not, it ends the graph.
        self.has_body = bool(pairs) and all(map(_has_body, real_steps))
        self.has_numpys_bits = all(map(_has_numpys_bits, {*steps, *real_steps}))
        self.cost = sum(x.action.cost for x in real_steps)

        last = steps[-1].action if steps else None
        #: Where it ends by moving axes, the operand's axis for each of the result's.
        self.axes = last.order if isinstance(last, Rearrange) else None
        moved = [axis for axis in self.axes or () if axis is not None]
        self.keeps_c_order = moved == sorted(moved)

    def build(self, operands: Sequence[Any]) -> Any:
        """Its node, for these leaves, steps and numbers."""
        return self.rule.build(*operands, **dict(self.options))

    def extent(self, shapes: Sequence[Shape]) -> Extent:
        """From the shapes of its arrays. Raises `ValidationError` if they do not fit."""
        every = shapes_of([self.node], dict(zip(self._leaves, shapes, strict=True)))
        sizes = list(map(savings.size_of, every.values()))
        if self.rule.is_one_pass:
            saving = savings.of_bytes(savings.size_of(every[self.node]) * self.dtype.itemsize)
        else:
            saving = sum(savings.of_a_step(step, every) for step in self._steps)
        return Extent(every[self.node], max(sizes) if all(sizes) else 0, saving)

    def order(self, strides: Sequence[Sequence[int]]) -> Order:
        """Its result's layout, from the operands' strides, as `strides_of` gives them."""
        rule, ndim = self.rule.order, max(map(len, strides))
        if rule == "C":
            return None
        if rule == "K":
            order = iteration_order([(0,) * (ndim - len(each)) + tuple(each) for each in strides])
        else:
            order = sorted(range(ndim), key=lambda axis: -strides[0][axis])
        moving = [stride for stride in strides[0] if stride]
        if rule == "A" and moving != sorted(moving):
            return None
        if self.axes is not None:
            new = [k for k, axis in enumerate(self.axes) if axis is None]
            order = new + [self.axes.index(axis) for axis in order if axis in self.axes]
        return None if order == sorted(order) else tuple(order)


def kind_of_node(node: Node) -> Hashable:
    """What later calls know a node by. Like an array, a plain one is known by (dtype, ndim)."""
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
        raise cannot_fuse(f"{dtype} data", "a graph holds only numbers")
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


def _steps_of(results: Sequence[Node]) -> list[Computed]:
    return [x for x in ancestors(results) if isinstance(x, Computed)]


def _has_body(step: Computed) -> bool:
    """Whether one of ukernel's operators has a body depends on the policy, so it may."""
    if isinstance(step.action, OperatorCall):
        return True
    formula = step.action.formula([x.info for x in step.operands], step.info, None)
    return not isinstance(formula, str)


def _has_numpys_bits(step: Computed) -> bool:
    if complex_steps.is_complex(step):  # its steps on pairs decide the rest
        return getattr(step.action, "function", None) not in complex_steps.INEXACT
    return step.action.has_numpys_bits([x.info for x in step.operands], step.info)
