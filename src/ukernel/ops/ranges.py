"""`arange`."""

import bisect
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import FLOATS, INTEGERS, Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.rounding import convert
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.ops.common import EXACT, available, builtin, real_number, require_dtype
from ukernel.runtime.cases import Case
from ukernel.runtime.checks import require_feasible
from ukernel.runtime.loops import Windowed
from ukernel.runtime.operator import Definition

_MOST_COUNTED = 1 << 62


def start_and_step(params: Mapping[str, Any], dtype: str) -> tuple[Any, Any]:
    """The two as float64; or, for an integer dtype, as int64 that are right modulo 2⁶⁴."""
    start, step = (real_number(name, params[name]) for name in ("start", "step"))
    if dtype in FLOATS:
        return float(start), float(step)
    return (int(start) + 2**63) % 2**64 - 2**63, (int(step) + 2**63) % 2**64 - 2**63


def _infer(dtype: Any, **numbers: Any) -> TensorInfo:
    output = TensorInfo((), dtype)
    require_dtype(output, FLOATS + INTEGERS, "dtype")
    start, stop, step = (real_number(name, numbers[name]) for name in ("start", "stop", "step"))
    given = f"given start {start}, stop {stop} and step {step}"
    refusals = [
        (not all(map(math.isfinite, (start, stop, step))), "all three numbers must be finite"),
        (start == stop, "start equals stop, so the range is empty"),
        (step == 0, "step must not be zero"),
        ((stop > start) != (step > 0), "step points away from stop"),
        (
            output.dtype_name in INTEGERS and bool(start % 1 or step % 1),
            f"a fractional start or step cannot give {output.dtype_name} elements",
        ),
    ]
    for applies, reason in refusals:
        if applies:
            raise ValidationError(f"{reason}; {given}")
    count = _count_integers if output.dtype_name in INTEGERS else _count_floats
    return count(start, stop, step, output)


def _count_integers(start: float, stop: float, step: float, model: TensorInfo) -> TensorInfo:
    count = math.ceil((Fraction(stop) - int(start)) / int(step))
    low, high = dtypes.limits(model.dtype_name)
    for element in (int(start), int(start) + (count - 1) * int(step)):
        if not low <= element <= high:
            raise ValidationError(
                f"element {element} does not fit {model.dtype_name}, which holds {low} to {high}"
            )
    return TensorInfo((count,), model.dtype)


def _count_floats(start: float, stop: float, step: float, model: TensorInfo) -> TensorInfo:
    # Count the elements themselves: dividing the span by the step is off by one near a boundary.
    def element(index: int) -> float:
        return float(start) + index * float(step)

    def is_past(index: int) -> bool:
        return element(index) >= stop if step > 0 else element(index) <= stop

    guess = int(min((float(stop) - start) / step, _MOST_COUNTED - 3))
    is_close = not is_past(guess - 2) and is_past(guess + 2)
    low, high = (max(guess - 2, 1), guess + 2) if is_close else (1, _MOST_COUNTED)
    count = bisect.bisect_left(range(_MOST_COUNTED), True, low, high, key=is_past)
    output = TensorInfo((count,), model.dtype)
    require_feasible(output)
    for value in (element(0), element(count - 1)):
        if np.isinf(convert(np.array(value), model.dtype)):
            raise ValidationError(f"element {value} does not fit {model.dtype_name}")
    return output


def _reference(problem: Problem) -> Windowed:
    start, step = start_and_step(problem.params, problem.output.dtype_name)

    def run(out: Array, window: Window) -> None:
        values = start + np.arange(*window.bounds[0], dtype=np.int64) * step
        is_float = isinstance(step, float)
        out[window.slices] = convert(values, out.dtype) if is_float else values.astype(out.dtype)

    return Windowed(run, axes=(0,))


def _cases() -> Iterator[Case]:
    for dtype in available(FLOATS):
        for count in (1000, *range(1, 70)):
            yield Case(start=-3.7, stop=-3.75 + 0.1 * count, step=0.1, dtype=dtype)
        yield Case(start=2049, stop=-7, step=-1, dtype=dtype)
    for dtype in INTEGERS:
        low, high = dtypes.limits(dtype)
        for count in (256, *range(1, 140)):
            yield Case(start=high + 1 - count, stop=high + 1, dtype=dtype)
        yield Case(start=high, stop=low - 1, step=-(high // 100), dtype=dtype)


@builtin(Definition(_infer, _reference, lambda _: EXACT, _cases, inputs=0))
def arange(start: float, stop: float, step: float = 1, *, dtype: Any) -> Any:
    """Every value start + i·step that lies before `stop`.

    Integers are exact. Floats are computed in float64, and rounded once.
    """
