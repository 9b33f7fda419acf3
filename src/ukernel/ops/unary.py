"""The decorator that turns a formula on float64 into an activation operator for every dtype."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import FLOATS, HALF_FLOATS, INTEGERS, QUANTIZED, Array, available
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.rounding import convert, round_away
from ukernel.ops.common import (
    any_length,
    exactly,
    quantized_output,
    real_number,
    require_dtype,
    sample_quantization,
)
from ukernel.ops.conversion import scale_and_zero, to_codes, to_real
from ukernel.ops.tables import entries_for, interpolate, require_symmetric, shared_table
from ukernel.registry.cases import Accuracy, Case
from ukernel.runtime.define import operator
from ukernel.runtime.operator import Operator, P
from ukernel.selectors import Selector
from ukernel.selectors.base import DTYPE

#: Every activation, so that backends can implement them all by lookup tables.
ACTIVATIONS: dict[Operator[..., Any], "Activation"] = {}


_NO_BOUND = {"low": -math.inf, "high": math.inf}
_EXACT_INTEGERS = 2.0**53  # a float64 holds every integer up to this


def _is_per_tensor(problem: Problem) -> bool:
    return all(info.quant and info.quant.axis is None for info in problem.operands)


PER_TENSOR = Selector(
    "one scale per tensor",
    _is_per_tensor,
    lambda problem: "given scales per channel" if problem.output.quant else "given plain data",
    DTYPE,
)


@dataclasses.dataclass
class Activation:
    """Decorates a formula, making it an operator.

    Attributes:
        dtypes: The dtypes that it takes, besides quantized data.
        examples: The parameters to test it with.
        ulps: The error that an implementation may have.
        slack: `slack(x, **params)` is an absolute error that it may have instead, in float32.
            In float64, that shrinks as the ULP does.
        exact: Whether the formula rounds at most once, so that 16-bit floats need no table.
        check: `check(**params)` replaces the rule that parameters are finite.
        interpolates_int16: Whether the results for int16 codes are interpolated, as in LiteRT.
        forms: The functions that normalise any parameters that are not plain numbers.
        new: As for `uk.operator`.
    """

    dtypes: Sequence[str] = FLOATS
    examples: Sequence[Mapping[str, Any]] = ({},)
    ulps: int = 4
    slack: Callable[..., Array] | None = None
    exact: bool = False
    check: Callable[..., None] | None = None
    interpolates_int16: bool = False
    forms: Mapping[str, Callable[[Any], Any]] | None = None
    new: Mapping[str, Selector] | None = None

    def __call__(self, formula: Callable[P, Any]) -> Operator[P, Any]:
        self._formula: Callable[..., Array] = formula
        _, *names = inspect.signature(formula).parameters
        forms = {name: functools.partial(real_number, name) for name in names}
        made = operator(
            formula.__name__,
            self._infer,
            elementwise=True,
            reference=self._reference,
            accuracy=self._accuracy,
            cases=self._cases,
            params={**forms, **(self.forms or {})},
            new=self.new,
            inputs=1,
        )(formula)
        self._defaults = made.signature.defaults
        if names and not any(isinstance(x, str) for x in self._defaults.values()):
            made.definition = dataclasses.replace(made.definition, as_numbers=self._as_numbers)
        ACTIVATIONS[made] = self
        return made

    def table(self, problem: Problem) -> Array:
        """The result for every bit pattern of an 8- or 16-bit input, shared between kernels."""
        (x,), out = problem.inputs, problem.output
        rounded = rounded_parameters(x, problem.params).values()
        params = tuple(np.array(value).tobytes() for value in rounded)
        key = problem.operator, params, x.dtype, x.quant, out.quant
        return shared_table(key, lambda: self._evaluate(problem, dtypes.every_value(x.dtype)))

    def entries(self, problem: Problem) -> Array:
        """The 513 entries of an activation that `interpolates_int16`, shared between kernels."""
        scales = [scale_and_zero(info)[0] for info in problem.operands]
        key = problem.operator, "entries", problem.inputs[0].quant, problem.output.quant
        return shared_table(key, lambda: entries_for(lambda x: self._rounded(problem, x), *scales))

    def _as_numbers(self, keywords: Mapping[str, Any]) -> tuple[Sequence[Any], Hashable]:
        """The parameters as numbers that a one-shot call passes at run time, and the call's key.

        The key says which are `None` or a zero of either sign, since selectors may test that. It is
        `None` for parameters that have to be checked in Python.
        """
        numbers, marks = [], ""
        for name, value in {**self._defaults, **keywords}.items():
            if type(value) in (float, int) and abs(value) < _EXACT_INTEGERS:
                marks += "n" if value else repr(value)
            elif value is None and name in _NO_BOUND:
                value, marks = _NO_BOUND[name], marks + "-"
            else:
                return (), None
            numbers.append(value)
        has_unknown_keywords = len(numbers) > len(self._defaults)
        has_crossed_bounds = self.check is not None and numbers[0] > numbers[1]
        if has_unknown_keywords or has_crossed_bounds:
            return (), None
        return numbers, marks

    def _infer(self, x: TensorInfo, out: TensorInfo | None, **params: Any) -> TensorInfo:
        if not x.quant:
            require_dtype(x, self.dtypes)
        rounded = rounded_parameters(x, params)
        for name, value in rounded.items():
            if isinstance(value, str):
                continue
            if np.isnan(value) or (np.isinf(value) and not self.check):
                raise ValidationError(
                    f"{name} must be a finite {value.dtype}; given {params[name]}"
                )
        if self.check:
            self.check(**params)
        if not x.quant:
            return x
        output = quantized_output(x.shape, x, out)
        if self.interpolates_int16 and x.dtype_name == "int16":
            require_symmetric(x, output)
        return output

    def _reference(self, problem: Problem) -> Callable[[Array, Array], None]:
        return lambda x, out: np.copyto(out, self._evaluate(problem, x))

    def _evaluate(self, problem: Problem, x: Array) -> Array:
        (info,), out = problem.inputs, problem.output
        if not info.quant and info.dtype_name in INTEGERS:
            wrapped = self._formula(x, **rounded_parameters(info, problem.params))
            return exactly(wrapped, self._in_float64(problem, x))
        if not info.quant:
            return self._rounded(problem, x)
        if self.interpolates_int16 and info.dtype_name == "int16":
            return interpolate(self.entries(problem), x)
        per_unit = np.float32(1) / scale_and_zero(out)[0]
        return to_codes(round_away(self._rounded(problem, to_real(x, info)) * per_unit), out)

    def _in_float64(self, problem: Problem, x: Array) -> Array:
        params = rounded_parameters(problem.inputs[0], problem.params)
        wide = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
        return self._formula(wide, **_as_python(params))

    def _rounded(self, problem: Problem, x: Array) -> Array:
        return convert(np.asarray(self._in_float64(problem, x)), x.dtype)

    def _accuracy(self, problem: Problem) -> Accuracy:
        (x,), slack = problem.inputs, self.slack
        if self.exact or x.quant or x.dtype_name in HALF_FLOATS:
            return Accuracy()
        params = _as_python(rounded_parameters(x, problem.params))
        if slack is None:
            return Accuracy(self.ulps)
        unit = np.finfo(x.dtype).eps / np.finfo(np.float32).eps
        return Accuracy(self.ulps, lambda _, xs: unit * slack(xs.astype(np.float64), **params))

    def _cases(self) -> Iterator[Case]:
        for params in self.examples:
            for dtype in available(self.dtypes):
                yield Case(any_length(dtype), **params)
            for dtype in QUANTIZED:
                offsets = (0, 0) if dtype == "int16" else (3, -100)
                x, out = (
                    any_length(dtype, sample_quantization(dtype, span, offset))
                    for span, offset in zip((9.7, 7.3), offsets, strict=True)
                )
                yield Case(x, out=out, **params)


def _as_python(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, str) else float(value) for name, value in params.items()
    }


def rounded_parameters(x: TensorInfo, params: Mapping[str, Any]) -> dict[str, Any]:
    """An activation's numbers as NumPy scalars: float32, or x's dtype if float64 or an integer.

    A bound of `None` becomes an infinity. Strings stay as they are.
    """
    strings = {name: value for name, value in params.items() if isinstance(value, str)}
    given = {name: value for name, value in params.items() if name not in strings}
    numbers = {name: _NO_BOUND[name] if value is None else value for name, value in given.items()}
    if x.quant or x.dtype_name not in INTEGERS:
        kind = np.float64 if x.dtype_name == "float64" else np.float32
        with np.errstate(over="ignore"):
            return strings | {name: kind(float(number)) for name, number in numbers.items()}
    low, high = dtypes.limits(x.dtype_name)
    for name, number in numbers.items():
        if not math.isinf(number) and number % 1 != 0:
            raise ValidationError(f"beside {x.dtype_name}, {name} must be whole; given {number}")
    clipped = {name: int(min(max(number, low), high)) for name, number in numbers.items()}
    return strings | {name: x.dtype.type(number) for name, number in clipped.items()}
