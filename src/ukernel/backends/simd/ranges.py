"""The vector kernel for `arange`: a ufunc loop whose data is (first index, start, step)."""

import ctypes
import struct
from collections.abc import Callable

from ukernel.backends.buffers import dense
from ukernel.backends.simd.rows import add_routine_rows
from ukernel.codegen.control import in_runs
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import pointer_parameters
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, lane_numbers
from ukernel.core.dtypes import FLOATS, INTEGERS, Array, bits, short_name
from ukernel.core.lock import built_once
from ukernel.core.problem import Problem
from ukernel.core.window import Window
from ukernel.ops.ranges import arange, start_and_step
from ukernel.registry.rows import Registry
from ukernel.selectors import dtype

_Loop = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 4)


@built_once
def _fill(target: Target, name: str) -> Program:
    fn = Function(target, "loop", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, _, data = pointer_parameters(fn, 4)
    out, first, itemsize = arrays.pointer(), data.word(), bits(name) // 8
    # Integers wrap on the way to a result that is known to fit.
    given, working = ("float64", "float64") if name in FLOATS else ("int64", name)
    convert = Vec.to if name in FLOATS else Vec.wrap
    start, step = (convert((data + at).load(given), working) for at in (8, 16))
    for offset, lanes in in_runs(dims.word(), 2 * target.width // itemsize):
        index = convert(first + offset, working) + lane_numbers(fn, working, lanes)
        (out + offset * itemsize).store((start + index * step).to(name))
    return Program(fn)


def _data(problem: Problem) -> Callable[[int], bytes]:
    """The loop's data, for a given first index."""
    name = problem.output.dtype_name
    start, step = start_and_step(problem.params, name)
    return lambda first: struct.pack("qdd" if name in FLOATS else "qqq", first, start, step)


def _bind(problem: Problem, program: Program) -> Callable[[Array, Window], None]:
    fill, data = _Loop(program.address()), _data(problem)  # `_fill` keeps the program alive

    def run(out: Array, window: Window) -> None:
        with dense(out[window.slices]) as part:
            arrays, dims = struct.pack("P", part.ctypes.data), struct.pack("q", len(part))
            fill(arrays, dims, None, data(window.bounds[0][0]))

    return run


def _build(target: Target, problem: Problem) -> list[Program]:
    return [_fill(target, problem.output.dtype_name)]


def register(registry: Registry) -> None:
    for name in FLOATS + INTEGERS:
        row = _build, _bind, (0,)
        add_routine_rows(registry, arange, f"{short_name(name)}_arange", dtype(name), *row)
