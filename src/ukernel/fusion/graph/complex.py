"""Complex steps as steps on pairs of reals, which have vector bodies.

The formulas are NumPy's own, and C99's at infinities and NaN. A product, a quotient and a function
may differ from NumPy's in their last bits, as NumPy's builds do from each other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.dtypes import name_of
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph import primitives
from ukernel.fusion.graph.nodes import (
    ArrayLeaf,
    Computed,
    Constant,
    Node,
    Number,
    NumberLeaf,
    ancestors,
    note_line,
)
from ukernel.fusion.graph.promotion import astype, cast, full_like, ufunc, where
from ukernel.fusion.graph.steps import Fact, NumPyCall, Rearrange, Reduce


class Pair(NamedTuple):
    """The parts of a complex node."""

    real: Node
    imag: Node


class PartLeaf(ArrayLeaf):
    """The `part` of the call's complex array with this index, which is `np.real` or `np.imag`."""

    def __init__(self, whole: ArrayLeaf, part: Callable[[Any], Any]) -> None:
        super().__init__(_real_info(whole), whole.index, whole.is_scalar)
        self.part = part


#: The functions whose results on pairs may differ from NumPy's, for all that their steps are exact.
INEXACT = frozenset({np.multiply, np.square, np.divide})


def is_complex(step: Computed) -> bool:
    """Whether a step takes or gives complex numbers."""
    return any(x.dtype.kind == "c" for x in (step, *step.operands))


def as_pairs(results: Sequence[Node]) -> list[Node | Pair] | None:
    """The same results with no complex node in their graph; or `None` if a step has no formula."""
    new: dict[Node, Any] = {}
    for node in ancestors(results):
        if not isinstance(node, Computed):
            new[node] = _split_leaf(node) if node.dtype.kind == "c" else node
            continue
        operands = [new[x] for x in node.operands]
        if is_complex(node):
            new[node] = _split_step(node, operands)
            if new[node] is None:
                return None
            for part in flattened([new[node]]):
                note_line(part, node.line)
        else:
            new[node] = node if operands == list(node.operands) else node.on(operands)
    return [new[x] for x in results]


def flattened(results: Sequence[Node | Pair]) -> list[Node]:
    """The real results, and both parts of the others."""
    return [part for x in results for part in (x if isinstance(x, Pair) else [x])]


def _real_info(node: Node) -> TensorInfo:
    return TensorInfo(node.info.shape, np.finfo(node.dtype).dtype.newbyteorder("="))


def _split_leaf(leaf: Node) -> Pair:
    def part_of(part: Callable[[Any], Any]) -> Node:
        if isinstance(leaf, NumberLeaf):
            convert = leaf.convert
            return NumberLeaf(_real_info(leaf), leaf.index, lambda x: np.array(part(convert(x))))
        if isinstance(leaf, Constant):
            return Constant(np.array(part(leaf.value)))
        assert isinstance(leaf, ArrayLeaf)
        return PartLeaf(leaf, part)

    return Pair(part_of(np.real), part_of(np.imag))


def _split_step(step: Computed, operands: list[Any]) -> Node | Pair | None:
    action = step.action
    if isinstance(action, NumPyCall) and action.function is primitives.converted:
        return _converted(operands[0], step)
    if isinstance(action, NumPyCall):
        formula = _FORMULAS.get(action.function)
        return formula(*operands) if formula else None
    if isinstance(action, Fact) and action.name == "size":
        return step.on([operands[0].real])
    if isinstance(action, Reduce) and action.name == "sum":
        action = replace(action, dtype=name_of(_real_info(step).dtype))
    elif not isinstance(action, Rearrange):
        return None
    return Pair(*(Computed(action, [x], _real_info(step), step.is_scalar) for x in operands[0]))


def _converted(x: Node | Pair, step: Computed) -> Node | Pair:
    if step.dtype.kind == "b":
        return _of(np.logical_or, *x)  # type: ignore[misc]
    dtype = _real_info(step).dtype
    if isinstance(x, Pair):
        return Pair(astype(x.real, dtype), astype(x.imag, dtype))
    real = cast(x, dtype)
    return Pair(real, full_like(real, Number(0)))


def _of(function: np.ufunc, *operands: Node | float) -> Node:
    node: Node = ufunc(function, *(x if isinstance(x, Node) else Number(x) for x in operands))
    return node


def _each_part(function: np.ufunc) -> Callable[..., Pair]:
    return lambda *pairs: Pair(*(_of(function, *parts) for parts in zip(*pairs, strict=True)))


def _multiply(a: Pair, b: Pair) -> Pair:
    real = _of(np.subtract, _of(np.multiply, a.real, b.real), _of(np.multiply, a.imag, b.imag))
    imag = _of(np.add, _of(np.multiply, a.real, b.imag), _of(np.multiply, a.imag, b.real))
    return Pair(real, imag)


def _divide(a: Pair, b: Pair) -> Pair:
    """Smith's method, which scales by the divisor's larger part, so that no square overflows."""
    size = _of(np.absolute, b.real)
    is_wide = _of(np.greater_equal, size, _of(np.absolute, b.imag))
    larger, smaller = where(is_wide, b.real, b.imag), where(is_wide, b.imag, b.real)
    ratio = _of(np.divide, smaller, larger)
    scale = _of(np.divide, 1, _of(np.add, larger, _of(np.multiply, smaller, ratio)))
    real_by_ratio, imag_by_ratio = (_of(np.multiply, part, ratio) for part in a)
    real = where(is_wide, _of(np.add, a.real, imag_by_ratio), _of(np.add, real_by_ratio, a.imag))
    imag = where(
        is_wide, _of(np.subtract, a.imag, real_by_ratio), _of(np.subtract, imag_by_ratio, a.real)
    )
    is_zero = _of(np.equal, larger, 0)
    is_zero = _of(np.logical_and, is_zero, _of(np.equal, smaller, 0))
    infinity = where(is_zero, Number(math.inf), scale)
    parts = where(is_zero, a.real, real), where(is_zero, a.imag, imag)
    return Pair(*(_of(np.multiply, part, infinity) for part in parts))


def _exp(z: Pair) -> Pair:
    # The product may be finite where the exponential is not, so that comes in two factors.
    is_large = _of(np.greater, z.real, math.log(np.finfo(z.real.dtype).max) - 1)
    first = _of(np.exp, where(is_large, _of(np.multiply, z.real, 0.5), z.real))
    second = where(is_large, first, Number(1))
    real, imag = (
        _of(np.multiply, _of(np.multiply, first, _of(function, z.imag)), second)
        for function in (np.cos, np.sin)
    )
    imag = where(_of(np.equal, z.imag, 0), z.imag, imag)
    has_no_angle = _of(np.logical_not, _of(np.isfinite, z.imag))
    is_infinite = _of(np.logical_and, has_no_angle, _of(np.isinf, z.real))
    is_zero = _of(np.logical_and, is_infinite, _of(np.less, z.real, 0))
    return Pair(where(is_infinite, first, real), where(is_zero, first, imag))


def _of_both(combine: np.ufunc, test: np.ufunc) -> Callable[..., Node]:
    return lambda *pairs: _of(combine, *_each_part(test)(*pairs))


def _ordering(strictly: np.ufunc, at_a_tie: np.ufunc) -> Callable[[Pair, Pair], Node]:
    """NumPy compares the real parts, and then the imaginary. Any NaN makes it false."""

    def compare(a: Pair, b: Pair) -> Node:
        has_nan = _of(np.logical_or, _of(np.isnan, a.imag), _of(np.isnan, b.imag))
        by_real = _of(np.logical_and, _of(strictly, a.real, b.real), _of(np.logical_not, has_nan))
        return where(_of(np.equal, a.real, b.real), _of(at_a_tie, a.imag, b.imag), by_real)

    return compare


_FORMULAS: dict[Any, Callable[..., Node | Pair]] = {
    np.add: _each_part(np.add),
    np.subtract: _each_part(np.subtract),
    np.negative: _each_part(np.negative),
    np.positive: _each_part(np.positive),
    np.multiply: _multiply,
    np.square: lambda z: _multiply(z, z),
    np.divide: _divide,
    np.exp: _exp,
    np.conjugate: lambda z: Pair(z.real, _of(np.negative, z.imag)),
    np.absolute: lambda z: _of(np.hypot, *z),
    np.real: lambda z: z.real,
    np.imag: lambda z: z.imag,
    np.equal: _of_both(np.logical_and, np.equal),
    np.not_equal: _of_both(np.logical_or, np.not_equal),
    np.less: _ordering(np.less, np.less),
    np.less_equal: _ordering(np.less, np.less_equal),
    np.greater: _ordering(np.greater, np.greater),
    np.greater_equal: _ordering(np.greater, np.greater_equal),
    np.isnan: _of_both(np.logical_or, np.isnan),
    np.isinf: _of_both(np.logical_or, np.isinf),
    np.isfinite: _of_both(np.logical_and, np.isfinite),
    np.where: lambda mask, a, b: Pair(where(mask, a.real, b.real), where(mask, a.imag, b.imag)),
}
