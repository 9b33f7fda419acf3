"""The nine operators on two inputs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS, INTEGERS, QUANTIZED, Array, available, bits, limits
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo, broadcast_shape
from ukernel.interop.rounding import convert
from ukernel.ops.common import (
    EXACT,
    any_length,
    exactly,
    quantized_output,
    require_choice,
    require_dtype,
    sample_per_channel,
    sample_quantization,
)
from ukernel.ops.conversion import scale_and_zero, to_codes, to_real
from ukernel.registry.cases import Accuracy, Case
from ukernel.runtime.define import operator, shared_dtype
from ukernel.runtime.operator import Operator, P
from ukernel.selectors import Selector
from ukernel.selectors.base import DTYPE

# A function of integers that gives the low bits of its result, and an estimate of it in float64.
_OnIntegers = Callable[[Array, Array], tuple[Array, Array]]

_NEAR_A_TIE = 0.02  # of a step; a quantized result this near a tie may round either way

WIDE_NUMBERS = Selector(
    "a number outside the integers' dtype",
    lambda problem: any(info.weak for info in problem.inputs),
    lambda problem: f"given {' and '.join(map(str, problem.inputs))}",
    DTYPE,
)


def _arithmetic(
    integers: _OnIntegers | None = None, floats: Accuracy = EXACT, widens: bool = False
) -> Callable[[Callable[P, Any]], Operator[P, Any]]:
    """Make an operator of its formula in NumPy, whose + − × ÷ round correctly in every float type.

    `integers` replaces the formula on integers, and `floats` is the accuracy on floats. An operator
    that `widens` takes a Python number that the integers beside it cannot hold.
    """

    def decorate(formula: Callable[P, Any]) -> Operator[P, Any]:
        on_integers = integers or functools.partial(_wrapped_and_estimated, formula)
        return operator(
            formula.__name__,
            functools.partial(_infer, widens),
            elementwise=True,
            reference=functools.partial(_reference, formula, on_integers),
            accuracy=functools.partial(_accuracy, formula, floats),
            cases=functools.partial(_cases, widens),
            widens=_wider_dtypes if widens else None,
            new={"wide_numbers": WIDE_NUMBERS} if widens else None,
        )(formula)

    return decorate


def _wider_dtypes(data: TensorInfo, params: Mapping[str, Any]) -> list[str]:
    """The dtypes in which a number that `data` cannot hold may be passed, the quickest first.

    Such a number has a meaning only beside plain integers that saturate.
    """
    saturates = isinstance(params["overflow"], str) and params["overflow"] == "saturate"
    if data.dtype_name not in INTEGERS or data.quant or not saturates:
        return []
    size = bits(data.dtype_name)
    doubled = [f"int{2 * size}"] if size <= 16 else []
    return [*doubled, "int64", "uint64", "float32" if size <= 16 else "float64"]


def _infer(
    widens: bool, a: TensorInfo, b: TensorInfo, overflow: object, out: TensorInfo | None
) -> TensorInfo:
    require_choice("overflow", overflow, ("saturate", "wrap"))
    shape = broadcast_shape((a.shape, b.shape))
    if widens and a.weak != b.weak:
        data, number = (b, a) if a.weak else (a, b)
        if number.dtype_name in _wider_dtypes(data, {"overflow": overflow}):
            return TensorInfo(shape, data.dtype)
    if a.weak or b.weak:
        raise ValidationError(f"wanted numbers that the arrays' dtype holds; given {a} and {b}")
    dtype = shared_dtype(a, b)
    require_dtype(a, FLOATS + INTEGERS)
    if not (a.quant or b.quant):
        return a if shape is a.shape else TensorInfo(shape, dtype)
    if not (a.quant and b.quant):
        raise ValidationError(f"wanted both inputs quantized, or neither; given {a} and {b}")
    if overflow == "wrap":
        raise ValidationError("quantized arithmetic saturates; given overflow='wrap'")
    return quantized_output(shape, a, out)


def _reference(
    formula: Callable[..., Array], on_integers: _OnIntegers, problem: Problem
) -> Callable[[Array, Array, Array], None]:
    def compute(a: Array, b: Array) -> Array:
        if problem.output.quant:
            return to_codes(np.rint(_steps(formula, problem, a, b)), problem.output)
        if WIDE_NUMBERS(problem):
            return _with_a_wide_number(formula, a, b, problem)
        if problem.output.dtype_name in INTEGERS:
            return exactly(*on_integers(a, b), problem.params["overflow"])
        return formula(a, b)

    return lambda a, b, out: np.copyto(out, compute(a, b))


def _with_a_wide_number(
    formula: Callable[..., Array], a: Array, b: Array, problem: Problem
) -> Array:
    dtype, number = problem.output.dtype, next(info for info in problem.inputs if info.weak)
    if number.dtype_name in FLOATS:
        return convert(formula(a.astype(number.dtype), b.astype(number.dtype)), dtype)
    estimate = formula(a.astype(np.float64), b.astype(np.float64))
    return exactly(formula(a.astype(dtype), b.astype(dtype)), estimate)


def _steps(formula: Callable[..., Array], problem: Problem, a: Array, b: Array) -> Array:
    """The result on quantized inputs, in steps of the output's scale, before rounding."""
    real = formula(to_real(a, problem.inputs[0]), to_real(b, problem.inputs[1]))
    steps: Array = real / scale_and_zero(problem.output)[0]
    return steps


def _accuracy(formula: Callable[..., Array], floats: Accuracy, problem: Problem) -> Accuracy:
    def one_step_near_a_tie(expected: Array, a: Array, b: Array) -> Array:
        steps = _steps(formula, problem, a, b)
        return np.where(np.abs(steps % 1 - 0.5) <= _NEAR_A_TIE, 1, 0)

    return Accuracy(slack=one_step_near_a_tie) if problem.output.quant else floats


def _cases(widens: bool) -> Iterator[Case]:
    for dtype in available(FLOATS + INTEGERS):
        yield Case(any_length(dtype), any_length(dtype))
        if dtype in INTEGERS:
            yield Case(any_length(dtype), any_length(dtype), overflow="wrap")
    for dtype in INTEGERS if widens else ():
        outside = limits(dtype)[0] - 30 if dtype != "int64" else 2**63 + 30
        yield from (Case(any_length(dtype), outside), Case(1.5, any_length(dtype)))
    for dtype in QUANTIZED:
        a, b, wide, narrow = (
            any_length(dtype, sample_quantization(dtype, span, offset))
            for span, offset in ((5.1, 3), (7.9, -40), (13.3, -5), (0.013, 9))
        )
        channels = any_length(dtype, sample_per_channel(dtype))
        yield Case(a, b, out=wide)
        yield Case(a, b, out=narrow)
        yield Case(channels, TensorInfo((None, 3), dtype, b.quant), out=channels)


def _wrapped_and_estimated(
    formula: Callable[..., Array], a: Array, b: Array
) -> tuple[Array, Array]:
    return formula(a, b), formula(a.astype(np.float64), b.astype(np.float64))


def _floor_divide(a: Array, b: Array) -> Array:
    return np.where(b == 0, b, a // b)


def _integer_power(a: Array, b: Array) -> tuple[Array, Array]:
    # 1 / a is whole only for ±1, and for them only the exponent's parity matters.
    parity = b & 1
    vanishes = (b < 0) & (np.abs(a.astype(np.float64)) != 1)
    base = np.where(vanishes, np.zeros_like(a), a)
    exponent = np.where(b < 0, parity + 2, b)
    capped = np.where(exponent > 66, parity + 66, exponent)  # float64 would lose the parity
    return np.power(base, exponent), np.float_power(base, capped)


@_arithmetic(widens=True)
def add(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """a + b. Integers take the exact result, then `"saturate"` or `"wrap"`."""
    return a + b


@_arithmetic(widens=True)
def subtract(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """a − b. Integers take the exact result, then `"saturate"` or `"wrap"`."""
    return a - b


@_arithmetic(widens=True)
def multiply(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """a·b. Integers take the exact result, then `"saturate"` or `"wrap"`."""
    return a * b


@_arithmetic(integers=functools.partial(_wrapped_and_estimated, _floor_divide))
def divide(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """a / b. On integers it floors, and a zero divisor gives 0."""
    return a / b


@_arithmetic(floats=Accuracy())
def minimum(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """The lower of a and b; NaN if either is."""
    return np.minimum(a, b)


@_arithmetic(floats=Accuracy())
def maximum(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """The higher of a and b; NaN if either is."""
    return np.maximum(a, b)


@_arithmetic()
def squared_difference(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """(a − b)². On floats the difference is rounded before it is squared."""
    return np.square(a - b)


@_arithmetic(integers=_integer_power, floats=Accuracy(ulps=4))
def power(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """aᵇ, as in C99. On integers a negative exponent gives 0, unless the base is 1 or −1.

    On floats it is within 4 ULP. A result that the dtype holds, such as 10⁵, comes out exact on
    every case that the tests try.

    In the `simd` backend, an exponent of 2, 0.5 or −1 gives the correctly rounded square, square
    root or reciprocal, and 3 gives x·x·x (in float32, for 16-bit floats). Where neighbouring
    elements share such an exponent, as with a scalar, they cost about what that operation does.
    """
    # np.power takes short cuts, such as sqrt for 0.5, that are wrong at −0 and −∞.
    return convert(np.float_power(a.astype(np.float64), b.astype(np.float64)), a.dtype)


@_arithmetic()
def prelu(a: Any, b: Any, *, overflow: str = "saturate") -> Any:
    """a where it is positive, and a·b elsewhere."""
    return np.where(a > 0, a, a * b)
