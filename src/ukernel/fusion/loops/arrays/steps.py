"""Calls that the table of steps has, on arrays and on NumPy's scalars.

The table says what a call means, as typed nodes, and has the body of each. This module walks those
nodes over the loop's values. It knows nothing of any one NumPy function.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.codegen.lanes import lane
from ukernel.codegen.memory import Index
from ukernel.codegen.spans import is_known
from ukernel.codegen.values import Vec, constant
from ukernel.core.dtypes import DType, limits
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph import nodes, primitives, table
from ukernel.fusion.graph.bodies import body_of
from ukernel.fusion.graph.calls import Options, Rule, iteration_order
from ukernel.fusion.graph.complex import INEXACT, Pair, PartLeaf, as_pairs, is_complex
from ukernel.fusion.graph.steps import Fact, NumPyCall, Rearrange, Reduce
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import kernels
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.joins import for_each_type, with_type
from ukernel.fusion.loops.values import (
    NUMPY_NUMBERS,
    PYTHON_NUMBERS,
    AnyArray,
    ArrayView,
    Elementwise,
    Items,
    LoopValue,
    Mixed,
    Numeric,
    Opaque,
    Order,
    Scalar,
    Unsupported,
    described,
    literal,
    long_axes,
    normal_order,
    part_dtype,
    rearranged,
    with_rank,
)

_DIVISIONS: dict[object, Callable[..., Vec]] = {
    np.floor_divide: scalars.floor_quotient,
    np.remainder: scalars.remainder,
}
# Exact bodies that have loops of their own, and so need a vector even for one element.
_ON_VECTORS_ONLY = (*_DIVISIONS, np.fmod, primitives.natural_power)


def operate(emitter: Emitter, name: str, *operands: LoopValue) -> LoopValue:
    """One of Python's operators, by its name in `operator`."""
    of_the_table: Callable[..., LoopValue] = functools.partial(
        step, emitter, table.python_operator(name)
    )

    def on_numbers(*values: LoopValue) -> LoopValue:
        numbers = [scalars.as_scalar(x, f"the operator {name}") for x in values]
        # A float64 is also a Python float, so a Python complex on its left does the operation.
        is_taken_over = numbers[0].type is complex and numbers[-1].type is np.float64
        if is_taken_over or all(x.is_python for x in numbers):
            numbers = [Scalar(float, x.parts) if x.type is np.float64 else x for x in numbers]
            return scalars.python_arithmetic(emitter, name, *numbers)
        return of_the_table(*numbers)

    if any(isinstance(x, AnyArray) for x in operands):
        return of_the_table(*operands)
    return for_each_type(emitter, on_numbers, *operands)


def step(emitter: Emitter, callee: object, *args: Any, **keywords: Any) -> Any:
    """A call that the table must have. Python's own numbers and objects may be among `args`."""
    result = call_step(emitter, callee, args, keywords)
    if result is None:
        raise Unsupported(f"{getattr(callee, '__name__', callee)} with these arguments")
    return result


def call_step(
    emitter: Emitter, callee: object, args: Sequence[Any], keywords: Mapping[str, Any]
) -> LoopValue | None:
    """A call of a function, or of an array's method by its name; `None` if the table lacks it."""

    def plain(x: Any) -> Any:
        if isinstance(x, Items):
            return tuple(map(plain, x.items))
        is_constant = isinstance(x, Opaque) or (isinstance(x, Scalar) and x.known is not None)
        return emitter.inputs.pinned(x) if is_constant else x

    settings = {
        name: emitter.inputs.pinned(x) if name == "axis" and isinstance(x, Scalar) else plain(x)
        for name, x in keywords.items()
    }
    bound = table.bind(callee, list(map(plain, args)), settings)
    if bound is None or any(isinstance(x, LoopValue) for _, x in bound.options):
        return None
    operands = [literal(emitter.fn, x) if type(x) in PYTHON_NUMBERS else x for x in bound.operands]
    if callee in (operator.pow, np.power) and isinstance(operands[-1], Scalar):
        # The table has taken those exponents that it has short cuts for. Any other is an input.
        operands[-1] = replace(operands[-1], known=None)
    for x in operands:
        if not (x is None or isinstance(x, Numeric | Mixed)):
            raise Unsupported(
                f"{described(x if isinstance(x, LoopValue) else Opaque(x))} as an operand"
            )

    def evaluate(*values: Any) -> LoopValue:
        return _Evaluation(emitter, bound.rule, bound.options, values).result()

    if not any(isinstance(x, AnyArray) for x in operands):
        return for_each_type(emitter, evaluate, *operands)
    for position, x in enumerate(operands):
        if isinstance(x, Mixed):
            operands[position] = _of_one_type(emitter, bound, operands, position)
    return evaluate(*operands)


def _of_one_type(emitter: Emitter, bound: table.Bound, operands: list[Any], position: int) -> Any:
    """A mixed number beside arrays. It needs no check if the call converts all its types alike."""
    mixed: Mixed = operands[position]
    widest = mixed.types[-1]
    if (
        set(mixed.types) <= {*PYTHON_NUMBERS, widest}
        and sum(type(x) is Mixed for x in operands) == 1
    ):
        kinds = [Scalar(kind, ()) for kind in mixed.types]
        choices = ([*operands[:position], x, *operands[position + 1 :]] for x in kinds)
        graphs = [_graph(bound.rule, bound.options, tuple(map(_key_of, x))) for x in choices]
        outlines = {_outline(root, position) for root, _ in graphs}
        if len(outlines) == 1 and (position, np.dtype(widest)) in outlines.pop():
            parts = scalars.converted_scalar(emitter, mixed, np.dtype(widest)).parts
            return Scalar(widest, parts)
    return with_type(emitter, mixed, widest)


def _outline(root: nodes.Node, position: int) -> tuple[Hashable, ...]:
    """A graph's steps and dtypes, and the dtype in which it takes one operand."""
    return tuple(
        (x.action.name if isinstance(x, nodes.Computed) else position, x.dtype)
        for x in sorted(nodes.ancestors([root]), key=lambda x: isinstance(x, nodes.Computed))
        if isinstance(x, nodes.Computed) or getattr(x, "index", None) == position
    )


def _key_of(x: Numeric | None) -> Hashable:
    """All that a graph depends on, of an operand. A constant's text tells −0 from 0."""
    if isinstance(x, Scalar) and x.is_python:
        return "number", x.type, x.known, repr(x.known)
    return x and ("array", x.dtype, len(getattr(x, "shape", ())))


@functools.lru_cache(4096)
def _graph(rule: Rule, options: Options, keys: tuple[Any, ...]) -> tuple[nodes.Node, Any]:
    """A call's node, and the same without complex numbers, as a node or a pair."""

    def leaf(key: Any, index: int) -> nodes.Operand | None:
        if key is None:
            return None
        if key[0] == "array":
            return nodes.ArrayLeaf(TensorInfo([None] * key[2], key[1]), index, not key[2])
        return nodes.Number(key[1](1), index) if key[2] is None else nodes.Number(key[2])

    try:
        root = rule.build(*map(leaf, keys, range(len(keys))), **dict(options))
    except (TypeError, ValueError, ArithmeticError, IndexError, Warning) as error:
        raise Unsupported(f"a call that fails ({str(error).splitlines()[0]})") from None
    if not isinstance(root, nodes.Node) or not (root.ndim or root.is_scalar):
        raise Unsupported("a call that gives several arrays, or one of no axes")
    for node in nodes.ancestors([root]):
        if node.dtype.type not in NUMPY_NUMBERS:
            raise Unsupported(f"a step that gives {node.dtype}")
    if (real := as_pairs([root])) is None:
        raise Unsupported("this function of complex numbers")
    return root, real[0]


class _Evaluation:
    """The value of one call."""

    def __init__(
        self, emitter: Emitter, rule: Rule, options: Options, operands: Sequence[Any]
    ) -> None:
        self._emitter, self._rule, self._operands = emitter, rule, list(operands)
        self._root, self._real = _graph(rule, options, tuple(map(_key_of, operands)))
        self._values: dict[nodes.Node, Any] = {}
        self._last_reduction: Scalar | ArrayView | None = None

    def result(self) -> Numeric:
        emitter, root = self._emitter, self._root
        steps = (x for x in nodes.ancestors([root]) if isinstance(x, nodes.Computed))
        if any(is_complex(x) and getattr(x.action, "function", None) in INEXACT for x in steps):
            emitter.is_exact = False
        value: Any
        if isinstance(self._real, Pair):
            value = _paired(emitter, root.dtype, *map(self._value, self._real))
        else:
            value = self._value(self._real)
        if not root.ndim:
            assert isinstance(value, Scalar)
            return value
        reduced = self._last_reduction
        if isinstance(value, ArrayView) and len(getattr(reduced, "shape", ())) == root.ndim:
            value = reduced  # it has only had axes of length 1 added and dropped again
        elif not isinstance(value, Elementwise):
            value = unchanged(value, getattr(value, "shape", (1,) * root.ndim))
        return in_order(value, self._order(value))

    def _order(self, result: AnyArray) -> Sequence[int]:
        first, in_c = self._operands[0], tuple(range(len(result.shape)))
        if self._rule.order == "like":
            return first.order if isinstance(first, AnyArray) else in_c
        if self._rule.order == "A":
            is_dense = isinstance(first, Elementwise) or first.is_dense
            return first.order if is_dense and first.order == in_c[::-1] else in_c
        return in_c if self._rule.order == "C" else result.order

    def _value(self, node: nodes.Node) -> Any:
        if node not in self._values:
            is_a_step = isinstance(node, nodes.Computed)
            self._values[node] = self._computed(node) if is_a_step else self._leaf(node)  # type: ignore[arg-type]
        return self._values[node]

    def _leaf(self, node: nodes.Node) -> Numeric:
        if isinstance(node, nodes.Constant):
            value = constant(self._emitter.fn, node.value.item(), part_dtype(node.dtype))
            return Scalar(node.dtype.type, (value,))
        assert isinstance(node, nodes.ArrayLeaf | nodes.NumberLeaf)
        operand: Numeric = self._operands[node.index]
        if isinstance(node, PartLeaf):
            return kernels.part(operand, int(node.part is np.imag))  # type: ignore[no-any-return]
        if isinstance(node, nodes.ArrayLeaf):
            return operand
        assert isinstance(operand, Scalar)
        is_imaginary = not node.convert(1)
        if is_imaginary or (operand.type is complex and node.dtype.kind == "f"):
            whole = scalars.cast_scalar(self._emitter, operand, np.result_type(node.dtype, 1j))
            return Scalar(node.dtype.type, (whole.parts[is_imaginary],))
        return scalars.cast_scalar(self._emitter, operand, node.dtype)

    def _computed(self, node: nodes.Computed) -> Numeric:
        emitter, action = self._emitter, node.action
        operands = list(map(self._value, node.operands))
        x = operands[0]
        emitter.is_exact &= action.is_exact
        if isinstance(action, NumPyCall):
            return self._elementwise(node, action, operands)
        if isinstance(action, Rearrange):
            is_single = isinstance(x, Scalar) or all(axis is None for axis in action.order)
            return x if is_single else rearranged(x, action.order)  # type: ignore[no-any-return]
        if isinstance(x, AnyArray) and isinstance(action, Reduce):
            self._last_reduction = kernels.reduction(
                emitter, action.name, x, action.axes, node.dtype
            )
            return self._last_reduction
        if isinstance(x, AnyArray) and isinstance(action, Fact) and action.name == "size":
            count = emitter.count_of([x.shape[axis] for axis in action.along])
            emitter.guard(count > 0, "a statistic of no elements")  # of which NumPy warns
            return Scalar(np.int64, (emitter.word(count),))
        raise Unsupported(f"{action.name} of {described(x)}")

    def _elementwise(self, node: nodes.Computed, action: NumPyCall, operands: list[Any]) -> Numeric:
        emitter = self._emitter
        missing = action.formula([x.info for x in node.operands], node.info, None)
        if isinstance(missing, str):
            raise Unsupported(f"{action.name}, which has {missing}")
        if action.function is primitives.natural_power and isinstance(operands[1], Scalar):
            emitter.guard(operands[1].vec >= 0)
        is_truncation = operands[0].dtype.kind == "f" and node.dtype.kind in "iu"
        if action.function is primitives.converted and is_truncation:
            if isinstance(operands[0], Scalar):
                return scalars.cast_scalar(emitter, operands[0], node.dtype)
            operands = [_checked_for_truncation(emitter, operands[0], node.dtype)]
        function = functools.partial(_apply, action)
        if all(isinstance(x, Scalar) for x in operands):
            return Scalar(node.dtype.type, (function(*(x.vec for x in operands)),))
        return combined(emitter, node.dtype, function, operands, action.cost)


def _apply(action: NumPyCall, *operands: Vec) -> Vec:
    """A step's body, on vectors or on scalars."""
    body, lanes = body_of(action.function), max(x.lanes or 0 for x in operands)
    assert body is not None
    if not lanes and action.function in _DIVISIONS and not operands[0].is_float:
        return _DIVISIONS[action.function](*operands)
    if not lanes and body.is_exact and action.function not in _ON_VECTORS_ONLY:
        return body.function(*operands, **action.options)
    result = body.function(*(x.spread(lanes or 1) for x in operands), **action.options)
    return result if lanes else lane(result, 0)


def _checked_for_truncation(emitter: Emitter, x: AnyArray, dtype: DType) -> ArrayView:
    """What comes of a float that the integer cannot hold depends on the CPU, so NumPy does it."""
    floats: ArrayView = kernels.materialized(emitter, x)
    low, high = limits(part_dtype(dtype))
    mask = np.dtype(bool)
    misfits = combined(emitter, mask, lambda v: ~((v >= low) & (v < high + 1)), [floats], 1)
    found = kernels.reduction(emitter, "any", misfits, len(x.shape), mask)
    assert isinstance(found, Scalar)
    emitter.guard(~found.vec)
    return floats


def combined(
    emitter: Emitter,
    dtype: DType,
    function: Callable[..., Vec] | None,
    operands: Sequence[Numeric],
    cost: int,
) -> Elementwise:
    """An elementwise function of operands that are broadcast against each other."""
    shape = broadcast_shape(emitter, [x.shape for x in operands if not isinstance(x, Scalar)])
    length = sum(not is_known(n, 1) for n in shape)
    aligned = [
        # What is broadcast would be computed again for each copy of it.
        with_rank(kernels.materialized(emitter, x) if _is_repeated(x, length) else x, len(shape))
        for x in operands
    ]
    strides = [_nominal_strides(x) for x in aligned if not isinstance(x, Scalar)]
    order = normal_order(iteration_order(strides), shape)
    total = cost + sum(map(kernels.cost_of, set(aligned)))
    return Elementwise(dtype, shape, order, function, tuple(aligned), total)


def _is_repeated(x: Numeric, long_axes_of_result: int) -> bool:
    return isinstance(x, Elementwise) and len(long_axes(x)) < long_axes_of_result


def _nominal_strides(x: AnyArray) -> list[int]:
    """Small numbers that compare as an array's strides do, or would once it is computed."""
    strides = [0] * len(x.shape)
    for size, axis in enumerate(reversed(long_axes(x)), 1):
        is_broadcast = isinstance(x, ArrayView) and is_known(x.strides[axis], 0)
        strides[axis] = 0 if is_broadcast else size
    return strides


def broadcast_shape(emitter: Emitter, shapes: Sequence[Sequence[Index]]) -> tuple[Index, ...]:
    """Only a length that is the constant 1 is broadcast. Any other mismatch is left to NumPy."""
    rank = max(map(len, shapes))
    padded: list[list[Index]] = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    columns = zip(*padded, strict=True)
    lengths = ([n for n in column if not is_known(n, 1)] or [1] for column in columns)
    return tuple(functools.reduce(emitter.equal_sizes, each) for each in lengths)


def _paired(emitter: Emitter, dtype: DType, real: Numeric, imaginary: Numeric) -> Numeric:
    if isinstance(real, Scalar) and isinstance(imaginary, Scalar):
        return Scalar(dtype.type, (real.vec, imaginary.vec))
    pair = combined(emitter, dtype, None, [real, imaginary], 0)
    # A part that is the same everywhere must still have the whole one's shape.
    parts = (unchanged(x, pair.shape) if isinstance(x, Scalar) else x for x in pair.operands)
    return replace(pair, operands=tuple(parts))


def unchanged(x: Numeric, shape: Sequence[Index]) -> Elementwise:
    """A copy of an array that has yet to be made; or a scalar, repeated."""
    order: Order = tuple(range(len(shape))) if isinstance(x, Scalar) else x.order
    if x.dtype.kind == "c":
        parts = tuple(unchanged(kernels.part(x, which), shape) for which in (0, 1))
        return Elementwise(x.dtype, tuple(shape), order, None, parts, kernels.cost_of(x))
    return Elementwise(x.dtype, tuple(shape), order, lambda v: v, (x,), kernels.cost_of(x))


def in_order(x: AnyArray, order: Sequence[int]) -> AnyArray:
    """A new array, with its axes in this order in memory."""
    wanted = normal_order(order, x.shape)
    if wanted == x.order:
        return x
    return replace(x if isinstance(x, Elementwise) else unchanged(x, x.shape), order=wanted)


def as_dtype(emitter: Emitter, x: AnyArray, dtype: DType) -> AnyArray:
    """An array in a dtype: itself, if it has that already."""
    return x if x.dtype == dtype else step(emitter, "astype", x, dtype)
