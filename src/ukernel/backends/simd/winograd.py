"""The vector kernel for `winograd_left` and `winograd_right`."""

import functools
from collections.abc import Callable

from ukernel import vector as v
from ukernel.backends.buffers import dense, unit_stride
from ukernel.backends.simd.rows import add_routine_rows
from ukernel.codegen.control import Variable, counting, in_runs, when
from ukernel.codegen.jit import Program
from ukernel.codegen.routines import caller, routine
from ukernel.codegen.targets import Target
from ukernel.codegen.values import constant
from ukernel.core.dtypes import Array
from ukernel.core.lock import built_once
from ukernel.core.problem import Problem
from ukernel.core.window import Window
from ukernel.ops.winograd import winograd_left, winograd_right
from ukernel.registry.rows import Registry
from ukernel.selectors import dtype

# s, b and out, each with its first two strides; then K, and the output's shape.
_KINDS = "Pqq" "Pqq" "Pqq" "qqqq"  # fmt: skip


@built_once
def _combine(target: Target) -> Program:
    """out[y, x, :] = Σᵢ b[i, y]·s[i, x, :], summed in float64 so that terms can cancel."""
    fn, arguments = routine(target, _KINDS)
    s, s_i, s_x, b, b_i, b_y, out, out_y, out_x, terms, height, width, length = arguments
    for x in counting(width):
        for offset, lanes in in_runs(length, target.width // 4, 4):
            for top, count in in_runs(height, 4):  # which share the widening of each term
                totals = [Variable(constant(fn, 0, "float64", lanes)) for _ in range(count)]
                for i in counting(terms):
                    term = (s + i * s_i + x * s_x + offset * 4).load("float32", lanes).to("float64")
                    for y, total in enumerate(totals):
                        coefficient = (b + i * b_i + (top + y) * b_y).load("float32")
                        with when(coefficient != 0):
                            total.value = v.fma(coefficient.to("float64"), term, total.value)
                for y, total in enumerate(totals):
                    place = out + (top + y) * out_y + x * out_x + offset * 4
                    place.store(total.value.to("float32"))
    return Program(fn)


def _bind(axis: int, problem: Problem, program: Program) -> Callable[..., None]:
    combine = caller(program, _KINDS)

    def run(s: Array, b: Array, whole: Array, window: Window) -> None:
        s = unit_stride(s.swapaxes(0, axis)[:, window.slices[1 - axis]])
        with dense(whole[window.slices].swapaxes(0, axis), last_axis_only=True) as out:
            combine(s, *s.strides[:2], b, *b.strides, out, *out.strides[:2], len(b), *out.shape)

    return run


def register(registry: Registry) -> None:
    for axis, operator in enumerate((winograd_left, winograd_right)):
        row = lambda target, _: [_combine(target)], functools.partial(_bind, axis), (1 - axis,)
        add_routine_rows(registry, operator, f"f32_{operator.name}", dtype("float32"), *row)
