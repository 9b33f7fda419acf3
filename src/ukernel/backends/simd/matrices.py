"""The vector implementations of `matmul` and `dense`, which pass matrices to `MatrixProduct`."""

from collections.abc import Callable
from dataclasses import replace

import ukernel as uk
from ukernel.backends.simd.product import HAS_A_BODY, INTEGER_CAPABILITIES, MatrixProduct
from ukernel.backends.simd.product.operands import has_contiguous_axis
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import dtype, param
from ukernel.toolkit import BYTES, FLOATS, NARROW_FLOATS
from ukernel.vector import Planner, Strided, Target, surely


def _prepare_matmul(problem: uk.Problem, target: Target) -> Callable[..., None]:
    product = MatrixProduct(target, problem.cpu, problem.inputs[0], problem.output)

    def plan(planner: Planner, a: Strided, b: Strided, out: Strided) -> None:
        a, b = _without_interleaved_rows(planner, a), _with_a_contiguous_axis(planner, b)
        for left, right, result in planner.batches(*_as_matrices(a, b, out)):
            shares_right = surely(right.strides[0] == 0)
            if shares_right and _has_even_rows(left) and _has_even_rows(result):
                left, result = _as_one_matrix(left), _as_one_matrix(result)
            product.plan(planner, left, right.with_axes([0, 2, 1]), result)

    return plan


def _as_matrices(a: Strided, b: Strided, out: Strided) -> list[Strided]:
    """Give the operands one batch shape and two more axes. A vector is a row or a column."""
    axes: list[int | None] = list(range(out.ndim))
    if b.ndim == 1:
        b, axes = b.with_axes([0, None]), [*axes, None]
    if a.ndim == 1:
        a, axes = a.with_axes([None, 0]), [*axes[:-1], None, axes[-1]]
    out = out.with_axes(axes)
    return [replace(x.broadcast_to((*out.shape[:-2], *x.shape[-2:])), core=2) for x in (a, b, out)]


def _with_a_contiguous_axis(planner: Planner, x: Strided) -> Strided:
    """Copy matrices that have no contiguous axis, which is quicker than loading lane by lane."""
    if x.ndim < 2 or has_contiguous_axis(x) or x.size == 0:
        return x
    *batch, rows, columns = range(x.ndim)
    if abs(x.strides[rows]) >= abs(x.strides[columns]):
        return planner.contiguous(x, 2)
    swapped = [*batch, columns, rows]
    return planner.contiguous(x.with_axes(swapped), 2).with_axes(swapped)


def _without_interleaved_rows(planner: Planner, x: Strided) -> Strided:
    """The product copies its left operand by blocks of rows, which is slow if those interleave."""
    if has_contiguous_axis(x):
        return x
    steps = [abs(stride) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    is_interleaved = any(0 < step < abs(x.strides[-1]) for step in steps)
    return _with_a_contiguous_axis(planner, x) if is_interleaved else x


def _has_even_rows(matrices: Strided) -> bool:
    """Whether one stride leads from each row to the next, through all the matrices."""
    rows = matrices.shape[1]
    return surely(rows == 1) or surely(matrices.strides[0] == rows * matrices.strides[1])


def _as_one_matrix(matrices: Strided) -> Strided:
    batch, rows, columns = matrices.shape
    pitch = matrices.strides[0 if surely(rows == 1) else 1]
    strides = 0, pitch, matrices.strides[2]
    return replace(matrices, shape=(1, batch * rows, columns), strides=strides)


def _prepare_dense(problem: uk.Problem, target: Target) -> Callable[..., None]:
    params = problem.params
    product = MatrixProduct(
        target,
        problem.cpu,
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

    def plan(planner: Planner, x: Strided, *rest: Strided) -> None:
        """After x come the weights and the bias, if they are inputs, and then the output."""
        x = _without_interleaved_rows(planner, x)
        if packed is None:
            rest = _with_a_contiguous_axis(planner, rest[0]), *rest[1:]
        for rows, *repeated, out in planner.batches(x, *rest):
            given = iter(array.sliced(0, 0, 1) for array in repeated)  # each row has them all
            weights = packed or next(given)
            bias = next(given, None) if stored_bias is None else planner.keep(stored_bias[None])
            left, out = rows.with_axes([None, 0, 1]), out.with_axes([None, 0, 1])
            product.plan(planner, left, weights, out, bias)

    return plan


def register(registry: uk.Registry) -> None:
    """Add the implementations that multiply floats, and those that multiply bytes."""
    is_float, is_byte = dtype(*FLOATS, operand=0), dtype(*BYTES, operand=0)
    integers = {"capabilities": INTEGER_CAPABILITIES}
    add_plans(registry, uk.matmul, "float_matmul", is_float, _prepare_matmul)
    add_plans(registry, uk.matmul, "int8_matmul", is_byte, _prepare_matmul, **integers)

    in_floats = is_float & param(quantize_input=False) & HAS_A_BODY
    quantizes_input = dtype(*NARROW_FLOATS, operand=0) & param(quantize_input=True)
    in_integers = (is_byte | quantizes_input) & HAS_A_BODY
    add_plans(registry, uk.dense, "float_dense", in_floats, _prepare_dense)
    add_plans(registry, uk.dense, "int8_dense", in_integers, _prepare_dense, **integers)
