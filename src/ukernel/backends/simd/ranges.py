"""The vector kernel for `arange`."""

from collections.abc import Callable

import numpy as np

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import dtype
from ukernel.toolkit import FLOATS, INTEGERS, short_name
from ukernel.vector import Planner, Strided, Target, Vec, View

_BYTES_PER_NANOSECOND = 50


@v.routine
def fill(out: View, first: Vec, start: Vec, step: Vec, *, target: Target) -> None:
    """Write the range's values from number `first` on."""
    convert = Vec.to if start.is_float else Vec.wrap
    for span in v.over(out.shape[0], 2 * target.lanes(start.dtype)):
        index = convert(first + span.start, start.dtype) + v.lane_numbers(start.dtype, span.lanes)
        out[span] = start + index * step


def _prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    numbers = problem.params["start"], problem.params["step"]
    if problem.output.dtype_name in FLOATS:
        start, step = np.array(numbers, np.float64)
    else:  # integers wrap on the way to a result that is known to fit
        low_bits = np.array([int(number) % 2**64 for number in numbers], np.uint64)
        start, step = low_bits.astype(problem.output.dtype)

    def plan(planner: Planner, out: Strided) -> None:
        nanoseconds = out.size * out.itemsize // _BYTES_PER_NANOSECOND
        for first, count in planner.parts(0, nanoseconds):
            fill(planner, out=out.sliced(0, first, count), first=first, start=start, step=step)

    return plan


def register(registry: uk.Registry) -> None:
    for each in FLOATS + INTEGERS:
        name = f"{short_name(each)}_arange"
        add_plans(registry, uk.arange, name, dtype(each), _prepare, axes=(0,))
