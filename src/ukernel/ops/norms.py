"""Softmax and the norms. Each reference works on the last axis, in float64.

The bounds in docs/operators.md follow from the order of operations of the `simd` implementations.
With u the unit roundoff and n the row's length:

- A sum needs 26u. The bound's log₂ n is for NumPy's pairwise sum, in the reference.
- `softmax`: the subtraction costs |x − max|·u, and `exp` 2u. The sum has 25u of its own, and
  inherits (2 + ln n)·u. Scaling costs 2u.
- `log_softmax` has the same sum. The subtraction costs u and `log` 8u, each of a value no larger
  than the result.
- `rms_norm`: the root halves the 28u of mean(x²) + eps, and four roundings follow.
- `layer_norm`: ρ allows for the first mean's error. The correction costs 27ρu, and the variance
  82ρ²u, which the root halves.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS, HALF_FLOATS, Array, DType
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import data_beside
from ukernel.interop.rounding import convert
from ukernel.ops.common import real_number, require_dtype
from ukernel.ops.reductions import Axes, row_cases
from ukernel.registry.cases import Accuracy, Case
from ukernel.runtime.define import operator, shared_plain_dtype

_DTYPES = ("float32", "float16", "float64")  # of the cases
# Near this power of two, squares cannot overflow, and those that underflow do not matter.
_SAFE_EXPONENT = 32


def _infer(x: TensorInfo, *others: TensorInfo, **params: object) -> DType:
    require_dtype(x, FLOATS)
    stored = [TensorInfo.of(value) for value in params.values() if isinstance(value, np.ndarray)]
    for info in (*others, *stored):
        require_dtype(info, dict.fromkeys([x.dtype_name, "float32", "float64"]), "weight or bias")
        shared_plain_dtype(info)
    return shared_plain_dtype(x)


def _unit(problem: Problem) -> float:
    """Return the unit roundoff of the dtype that the problem is computed in."""
    return 2.0**-53 if problem.output.dtype_name == "float64" else 2.0**-24


def _tiny(problem: Problem) -> float:
    """Return the smallest normal number of the dtype that the problem is computed in."""
    return 2.0**-1022 if problem.output.dtype_name == "float64" else 2.0**-126


def _shifted(x: Array, axis: Axes = -1) -> Array:
    wide = x.astype(np.float64)
    wide -= wide.max(axis, keepdims=True)
    return wide


def _softmax_accuracy(problem: Problem) -> Accuracy:
    def slack(expected: Array, x: Array) -> Array:
        relative = (64 - _shifted(x, problem.params["axis"])) * _unit(problem)
        return np.asarray(np.fmax(relative * expected.astype(np.float64), _tiny(problem)))

    return Accuracy(int(problem.output.dtype_name in HALF_FLOATS), slack)


def _log_softmax_accuracy(problem: Problem) -> Accuracy:
    def slack(expected: Array, x: Array) -> Array:
        length = x.size / np.sum(x, problem.params["axis"]).size
        units = 28 + math.log(length) + 9 * np.abs(expected.astype(np.float64))
        return np.asarray(units * _unit(problem))

    return Accuracy(1, slack)


_SOFTMAX: dict[str, Any] = {"signature": "(n)->(n)", "cases": functools.partial(row_cases, _DTYPES)}


@operator("softmax", _infer, accuracy=_softmax_accuracy, **_SOFTMAX)
def softmax(x: Any, axis: Axes = -1) -> Any:
    """e^(x − max), over its sum. −∞ gives 0; a row of only −∞, or with +∞ or NaN, gives NaN."""
    powers = _shifted(x)
    np.exp(powers, out=powers)
    powers /= powers.sum(-1, keepdims=True)
    return convert(powers, x.dtype)


@operator("log_softmax", _infer, accuracy=_log_softmax_accuracy, **_SOFTMAX)
def log_softmax(x: Any, axis: Axes = -1) -> Any:
    """x − max − ln Σ e^(x − max)."""
    shifted = _shifted(x)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return convert(shifted, x.dtype)


def _coefficients(value: object) -> Array | None:
    return None if value is None else data_beside(TensorInfo((), "float64"), value)


def _epsilon(value: object) -> float:
    if not 0 <= (eps := float(real_number("eps", value))) <= float(np.finfo(np.float32).max):
        raise ValidationError(f"eps must be a finite float32 from 0 up; given {value}")
    return eps


def _parameter_checks(*arrays: str) -> dict[str, Any]:
    return dict.fromkeys(arrays, _coefficients) | {"eps": _epsilon}


def _norm_cases(inputs: int) -> Iterator[Case]:
    yield from row_cases(_DTYPES, inputs)
    weight = np.linspace(-2, 3, 70, dtype=np.float32)
    yield Case(TensorInfo((20, 70), "float32"), weight=weight, eps=0.5)


def _layer_norm_accuracy(problem: Problem) -> Accuracy:
    def slack(expected: Array, x: Array, *given: Array) -> Any:
        weight = given[0] if given else problem.params["weight"]
        axis = problem.params.get("axis", -1) if x.ndim > 1 else -1
        wide, eps = _in_range(x, problem.params["eps"], axis)
        scale = np.sqrt(wide.var(axis, keepdims=True) + eps)
        normal = np.abs(wide - wide.mean(axis, keepdims=True)) / scale
        offset = 1 + 25 * _unit(problem) * np.abs(wide).mean(axis, keepdims=True) / scale
        gain = 1 if weight is None else np.abs(weight.astype(np.float64))
        return (32 + 48 * normal) * offset**2 * gain * _unit(problem)

    return Accuracy(1, slack)


def _rms_norm_accuracy(problem: Problem) -> Accuracy:
    def slack(expected: Array, *_: Array) -> Array:
        relative = 18 * _unit(problem) * np.abs(expected.astype(np.float64))
        return np.asarray(np.maximum(relative, _tiny(problem)))

    return Accuracy(1, slack)


def _rounded(coefficients: Array | None, x: Array) -> Array | None:
    if coefficients is None or x.dtype == np.float64:
        return coefficients
    return coefficients.astype(np.float32, copy=False)


def _in_range(x: Array, eps: float, axis: Axes = -1) -> tuple[Array, float | Array]:
    """Return x and eps as float64, with each row scaled so that its squares are in range."""
    if x.dtype != np.float64:
        return x.astype(np.float64), float(np.float32(eps))
    _, exponent = np.frexp(np.abs(x).max(axis, keepdims=True, initial=math.sqrt(eps)))
    min_eps = 2.0**-1022 if eps else 0  # so that a constant row is not 0 / 0
    shift = _SAFE_EXPONENT - exponent
    return np.ldexp(x, shift), np.maximum(np.ldexp(eps, 2 * shift), min_eps)


def _normalised(wide: Array, weight: Array | None, eps: float | Array) -> Array:
    """Divide rows by their root mean square, in place, and then multiply by the weight."""
    wide /= np.sqrt(np.square(wide).mean(-1, keepdims=True) + eps)
    return wide if weight is None else np.multiply(wide, weight, out=wide)


@operator(
    "layer_norm",
    _infer,
    signature="(n),(n),(n)->(n)",
    accuracy=_layer_norm_accuracy,
    cases=functools.partial(_norm_cases, 3),
    params=_parameter_checks("weight", "bias"),
    numbers="beside",
)
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """(x − mean) / √(variance + eps) · weight + bias, over the last axis.

    The mean is corrected by the mean of the residuals, so a large offset does no harm, and a
    constant row gives the bias.

    A weight or bias has x's dtype, float32 or float64. They and `eps` are rounded to float32 unless
    x is float64. One that `configure` is given by keyword is stored in the kernel.
    """
    wide, scaled_eps = _in_range(x, eps)
    for _ in range(2):  # the second time takes off the first mean's rounding
        wide -= wide.mean(-1, keepdims=True)
    wide, bias = _normalised(wide, _rounded(weight, x), scaled_eps), _rounded(bias, x)
    return convert(wide if bias is None else np.add(wide, bias, out=wide), x.dtype)


@operator(
    "rms_norm",
    _infer,
    signature="(n),(n)->(n)",
    accuracy=_rms_norm_accuracy,
    cases=functools.partial(_norm_cases, 2),
    params=_parameter_checks("weight"),
    numbers="beside",
)
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """x / √(mean(x²) + eps) · weight, over the last axis.

    `weight` and `eps` are as `layer_norm` takes them.
    """
    wide, scaled_eps = _in_range(x, eps)
    return convert(_normalised(wide, _rounded(weight, x), scaled_eps), x.dtype)
