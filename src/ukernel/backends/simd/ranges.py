"""The vector kernel for `arange`."""

from collections.abc import Callable

from ukernel.backends.buffers import dense
from ukernel.backends.simd.rows import add_routine_rows
from ukernel.codegen.control import in_runs
from ukernel.codegen.jit import Program
from ukernel.codegen.routines import caller, routine
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, lane_numbers
from ukernel.core.dtypes import FLOATS, INTEGERS, Array, bits, short_name
from ukernel.core.lock import built_once
from ukernel.core.problem import Problem
from ukernel.core.window import Window
from ukernel.ops.ranges import arange, start_and_step
from ukernel.registry.rows import Registry
from ukernel.selectors import dtype


def _kinds(name: str) -> str:
    return "Pqqdd" if name in FLOATS else "Pqqqq"


@built_once
def _fill(target: Target, name: str) -> Program:
    fn, (out, first, count, start, step) = routine(target, _kinds(name))
    itemsize = bits(name) // 8
    # Integers wrap on the way to a result that is known to fit.
    working = "float64" if name in FLOATS else name
    convert = Vec.to if name in FLOATS else Vec.wrap
    start, step = convert(start, working), convert(step, working)
    for offset, lanes in in_runs(count, 2 * target.width // itemsize):
        index = convert(first + offset, working) + lane_numbers(fn, working, lanes)
        (out + offset * itemsize).store((start + index * step).to(name))
    return Program(fn)


def _bind(problem: Problem, program: Program) -> Callable[[Array, Window], None]:
    name = problem.output.dtype_name
    fill, numbers = caller(program, _kinds(name)), start_and_step(problem.params, name)

    def run(out: Array, window: Window) -> None:
        with dense(out[window.slices]) as part:
            fill(part, window.bounds[0][0], len(part), *numbers)

    return run


def _build(target: Target, problem: Problem) -> list[Program]:
    return [_fill(target, problem.output.dtype_name)]


def register(registry: Registry) -> None:
    for name in FLOATS + INTEGERS:
        add_routine_rows(
            registry, arange, f"{short_name(name)}_arange", dtype(name), _build, _bind, (0,)
        )
