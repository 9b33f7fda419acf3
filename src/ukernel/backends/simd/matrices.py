"""LeftBlock for `matmul` and `dense`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ukernel as uk
from ukernel.backends.simd.product import (
    HAS_A_BODY,
    INTEGER_CAPABILITIES,
    MatrixProduct,
    dots,
)
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import dtype, param
from ukernel.toolkit import BYTES, FLOATS, NARROW_FLOATS
from ukernel.vector import Planner, Strided, Target, least


def _matmul(problem: uk.Problem, target: Target) -> Callable[..., None]:
    product = functools.partial(MatrixProduct, target, out=problem.output)
    as_given, swapped = map(product, problem.inputs)
    is_float = problem.inputs[0].dtype_name in FLOATS

    def plan(planner: Planner, a: Strided, b: Strided, out: Strided) -> None:
        a, b = _with_near_terms(planner, a), _with_a_contiguous_axis(planner, b)
        for left, right, result in planner.batches(*_as_matrices(a, b, out)):
            right = _transposed(right)
            if right.strides[0] == 0 and _has_even_rows(left) and _has_even_rows(result):
                left, result = _as_one_matrix(left), _as_one_matrix(result)
            (batch, *shape), depth = result.shape, left.shape[2]
            if is_float and shape == [1, 1] and planner.variant("dots", batch >= 6, False):
                operands = left.at(1, 0), right.at(1, 0), result.at(1, 0).at(1, 0)
                groups = (batch + 15) // 16
                for first, count in planner.shares(groups, batch * depth // 4):
                    taken = least(16 * count, batch - 16 * first)
                    dots(planner, *(x.sliced(0, 16 * first, taken) for x in operands))
                continue
            # Vectors run along the columns. The transposed product has the same sums.
            has_one_column = (
                result.shape[2] == 1 < result.shape[1]
            )  # `MatrixProduct` turns floats itself
            if (has_one_column and not is_float) or _lies_in_columns(left, result):
                swapped.plan(planner, right.sliced(0, 0, left.shape[0]), left, _transposed(result))
            else:
                as_given.plan(planner, left, right, result)

    return plan


def _as_matrices(a: Strided, b: Strided, out: Strided) -> list[Strided]:
    """The operands with one batch shape and two more axes, a vector being a row or a column."""
    axes: list[int | None] = list(range(out.ndim))
    if b.ndim == 1:
        b, axes = b.with_axes([0, None]), [*axes, None]
    if a.ndim == 1:
        a, axes = a.with_axes([None, 0]), [*axes[:-1], None, axes[-1]]
    out = out.with_axes(axes)
    return [replace(x.broadcast_to((*out.shape[:-2], *x.shape[-2:])), core=2) for x in (a, b, out)]


def _with_a_contiguous_axis(planner: Planner, x: Strided) -> Strided:
    """Matrices, or a copy of them: that is quicker than reading them lane by lane."""
    if x.ndim < 2 or x.strides[-1] == x.itemsize or x.strides[-2] == x.itemsize or x.size == 0:
        return x
    own, order = x, list(range(x.ndim))
    for axis in (k for k in order if x.strides[k] == 0 and k < x.ndim - 2):
        own = own.sliced(axis, 0, 1)
    if abs(x.strides[-2]) < abs(x.strides[-1]):
        order[-2:] = order[-1], order[-2]
    return planner.packed(own, order).broadcast_to(x.shape)


def _with_near_terms(planner: Planner, x: Strided) -> Strided:
    """The left operand is copied a block at a time anyway, unless its rows are interleaved."""
    steps = [abs(stride) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    is_interleaved = any(0 < step < abs(x.strides[-1]) for step in steps)
    return _with_a_contiguous_axis(planner, x) if is_interleaved else x


def _transposed(matrices: Strided) -> Strided:
    return matrices.with_axes([0, 2, 1])


def _lies_in_columns(left: Strided, result: Strided) -> bool:
    """Whether the left operand's columns are contiguous, and the result is narrow."""
    _, rows, depth = left.shape
    is_turned = left.strides[2] != left.itemsize and left.strides[1] == left.itemsize
    return bool(is_turned and rows >= 16 and result.shape[2] < least(depth, 64))


def _has_even_rows(matrices: Strided) -> bool:
    """Whether the rows of all the matrices are one stride apart."""
    rows = matrices.shape[1]
    return bool(rows == 1 or matrices.strides[0] == rows * matrices.strides[1])


def _as_one_matrix(matrices: Strided) -> Strided:
    batch, rows, columns = matrices.shape
    strides = 0, matrices.strides[0 if rows == 1 else 1], matrices.strides[2]
    return replace(matrices, shape=(1, batch * rows, columns), strides=strides)


def _dense(problem: uk.Problem, target: Target) -> Callable[..., None]:
    params = problem.params
    product = MatrixProduct(
        target,
        problem.inputs[0],
        problem.output,
        weights_quant=params["weights_quant"],
        activation=params["activation"],
        quantize_input=params["quantize_input"],
    )
    stored_bias, packed = params.get("bias"), None
    if "weights" in params:
        packed = panels = product.pack(params["weights"][None])
        problem.take_over("weights", lambda: panels.unpack()[0])

    def plan(planner: Planner, *arrays: Strided) -> None:
        arrays = _with_near_terms(planner, arrays[0]), *arrays[1:]
        if packed is None:
            arrays = arrays[0], _with_a_contiguous_axis(planner, arrays[1]), *arrays[2:]
        for x, *given, out in planner.batches(*arrays):
            # What is given has been repeated for each row.
            weights, bias = [*(array.sliced(0, 0, 1) for array in given), None, None][:2]
            if stored_bias is not None:
                bias = planner.keep(stored_bias[None])
            right: Any = packed or weights
            product.plan(
                planner, x.with_axes([None, 0, 1]), right, out.with_axes([None, 0, 1]), bias
            )

    return plan


def register(registry: uk.Registry) -> None:
    is_float, is_byte = dtype(*FLOATS, operand=0), dtype(*BYTES, operand=0)
    integers = {"capabilities": INTEGER_CAPABILITIES}
    add_plans(registry, uk.matmul, "float_matmul", is_float, _matmul)
    add_plans(registry, uk.matmul, "int8_matmul", is_byte, _matmul, **integers)
    in_floats = is_float & param(quantize_input=False)
    in_integers = is_byte | dtype(*NARROW_FLOATS, operand=0) & param(quantize_input=True)
    add_plans(registry, uk.dense, "float_dense", in_floats & HAS_A_BODY, _dense)
    add_plans(registry, uk.dense, "int8_dense", in_integers & HAS_A_BODY, _dense, **integers)
