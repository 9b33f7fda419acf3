"""The operator `arange`: how many values a range has, and its reference."""

import bisect
import functools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import FLOATS, INTEGERS, Array, available
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.interop.rounding import convert
from ukernel.ops.common import EXACT, as_dtype_name, real_number, require_dtype
from ukernel.registry.cases import Case, Resizable
from ukernel.runtime.checks import require_feasible
from ukernel.runtime.define import operator
from ukernel.runtime.prepared import Windowed
from ukernel.selectors import Selector

_MAX_COUNT = 1 << 62
_ROUNDING_OF_ARGUMENTS = 2.0**-50  # of the larger of |start| and |stop|


def _start_and_step(params: Mapping[str, Any], dtype: str) -> tuple[float, float]:
    """The start and step as floats; or for an integer dtype, as int64s that are right mod 2⁶⁴."""
    start, step = params["start"], params["step"]
    if dtype in FLOATS:
        return float(start), float(step)
    return (int(start) + 2**63) % 2**64 - 2**63, (int(step) + 2**63) % 2**64 - 2**63


def _normalised(start: object, stop: object, step: object, dtype: object) -> dict[str, object]:
    if stop is None:
        start, stop = None, start
    numbers = {"start": 0 if start is None else start, "stop": stop, "step": step}
    checked = {name: real_number(name, number) for name, number in numbers.items()}
    return {**checked, "dtype": as_dtype_name(dtype)}


def _infer(start: float, stop: float, step: float, dtype: str) -> TensorInfo:
    output = TensorInfo((), dtype)
    require_dtype(output, FLOATS + INTEGERS, "dtype")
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
    count = _count_before(start, stop, step, dtype)
    if _ends_at_stop(start, stop, step, dtype, count):
        count -= 1
    output = TensorInfo((count,), dtype)
    ends = [_element(start, step, dtype, index) for index in (0, count - 1)]
    if dtype in INTEGERS:
        low, high = dtypes.limits(dtype)
        for element in ends:
            if not low <= element <= high:
                raise ValidationError(
                    f"element {element} does not fit {dtype}, which holds {low} to {high}"
                )
    require_feasible(output)
    for element in ends:
        if dtype in FLOATS and np.isinf(convert(np.array(element), output.dtype)):
            raise ValidationError(f"element {element} does not fit {dtype}")
    return output


def _element(start: float, step: float, dtype: str, index: int) -> float:
    kind = int if dtype in INTEGERS else float
    return kind(start) + index * kind(step)


def _ends_at_stop(start: float, stop: float, step: float, dtype: str, count: int) -> bool:
    """Whether the last of `count` values differs from `stop` only as the arguments were rounded."""
    if count < 2 or all(isinstance(number, int) for number in (start, stop, step)):
        return False
    gap = abs(Fraction(stop) - Fraction(_element(start, step, dtype, count - 1)))
    return gap <= _ROUNDING_OF_ARGUMENTS * max(abs(start), abs(stop))


def _drops_a_value(problem: Problem) -> bool:
    return _ends_at_stop(**problem.params, count=_count_before(**problem.params))


def _count_before(start: float, stop: float, step: float, dtype: str) -> int:
    """How many values lie before `stop`."""
    if dtype in INTEGERS:
        return math.ceil((Fraction(stop) - int(start)) / int(step))

    # Count the elements themselves: dividing the span by the step is off by one near a boundary.
    def is_past(index: int) -> bool:
        element = _element(start, step, dtype, index)
        return element >= stop if step > 0 else element <= stop

    guess = int(min((float(stop) - start) / step, _MAX_COUNT - 3))
    is_close = not is_past(guess - 2) and is_past(guess + 2)
    low, high = (max(guess - 2, 1), guess + 2) if is_close else (1, _MAX_COUNT)
    return bisect.bisect_left(range(_MAX_COUNT), True, low, high, key=is_past)


def _reference(problem: Problem) -> Windowed:
    start, step = _start_and_step(problem.params, problem.output.dtype_name)

    def run(out: Array, window: Window) -> None:
        values = start + np.arange(*window.bounds[0], dtype=np.int64) * step
        is_float = isinstance(step, float)
        out[window.slices] = convert(values, out.dtype) if is_float else values.astype(out.dtype)

    return Windowed(run, axes=(0,))


def _case(dtype: str, count: int) -> Case:
    if dtype in FLOATS:
        return Case(start=-3.7, stop=-3.75 + 0.1 * count, step=0.1, dtype=dtype)
    stop = dtypes.limits(dtype)[1] + 1
    return Case(start=stop - count, stop=stop, dtype=dtype)


def _cases() -> Iterator[Case]:
    for dtype in available(FLOATS):
        yield Resizable(functools.partial(_case, dtype), count=1000)
        yield Case(start=2049, stop=-7, step=-1, dtype=dtype)
    for dtype in INTEGERS:
        low, high = dtypes.limits(dtype)
        yield Resizable(functools.partial(_case, dtype), count=256)
        yield Case(start=high, stop=low - 1, step=-(high // 100), dtype=dtype)


_ROUNDED_STOP = Selector(
    "a last value that counts as stop", _drops_a_value, lambda problem: f"given {problem.output}"
)


@operator(
    "arange",
    _infer,
    reference=_reference,
    accuracy=EXACT,
    cases=_cases,
    params=_normalised,
    new={"rounded_stop": _ROUNDED_STOP},
    inputs=0,
)
def arange(
    start: float | None = None, stop: float | None = None, step: float = 1, *, dtype: Any
) -> Any:
    """Every value start + i·step that lies before `stop`. With one number, that is `stop`.

    Integers are exact. Floats are computed in float64, and rounded once.

    Decimal steps are rarely exact. So if any argument is a float, a last value that differs from
    `stop` by at most 2⁻⁵⁰ of the larger of |start| and |stop| counts as `stop`, unless it is also
    the first. `arange(0, 60e-6, 1e-6, dtype="float32")` thus has 60 elements.

    These are refused: start equal to stop; a zero step; a step that points away from stop; a number
    that is not finite; a fractional start or step for an integer dtype; an element that does not
    fit the dtype; an `out` of another shape; and an output too large to address.
    """
