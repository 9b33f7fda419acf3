"""The activations. Each is a stable formula on float64, and gives its limit at ±∞."""

import functools
import math
from typing import Any

import numpy as np

from ukernel.core.dtypes import COMPLEX, FLOATS, INTEGERS, Array
from ukernel.core.errors import ValidationError
from ukernel.ops import mathematics
from ukernel.ops.common import real_number, require_choice
from ukernel.ops.unary import Activation
from ukernel.selectors import param


def _times(factor: float | Array, x: Array) -> Array:
    """factor·x, where a factor that is or tends to 0 wins against an infinity."""
    return factor * np.where((factor == 0) & np.isinf(x), np.sign(x), x)


def _logistic(x: Array) -> Array:
    e = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, e, 1) / (1 + e))


def _fraction_of_input(x: Array, **params: object) -> Array:
    """The absolute error that is allowed where the result is a product of x and a tiny gate."""
    return 2.0**-22 * np.abs(x)


def _bound(name: str, value: object) -> float | None:
    return None if value is None else real_number(name, value)


def _approximation(value: object) -> object:
    require_choice("approximate", value, ("none", "tanh"))
    return value


def _require_ordered(low: float | None, high: float | None) -> None:
    if low is not None and high is not None and low > high:
        raise ValidationError(f"wanted low <= high; given {low} and {high}")


@Activation(FLOATS + COMPLEX, ulps=1, interpolates_int16=True)
def exp(x: Any) -> Any:
    """eˣ. On quantized data it matches LiteRT, so int16 needs zero points of 0.

    On int16 it interpolates in 513 entries T. Here s and t are the input's and the output's scale,
    R rounds with ties away from zero, and each step is one float32 operation.

    ```text
    lo = s·(−32768)   hi = s·32767   h = (hi − lo) / 512   g = 65536 / (t·32767 − t·(−32768))
    x[i] = lo + i·h   y[i] = exp(x[i])·g   a[i] = R(y[i])
    c[i] = R((y[i+1] + a[i]) / 2)          m[i] = R(exp(x[i] + h/2)·g)
    T[i] = a[i] − R((c[i] − m[i]) / 2) for i < 512;   T[512] = R(exp(hi)·g)
    j = (q >> 7) + 256   r = q & 127       out = T[j] + (((T[j+1] − T[j])·r + 64) >> 7)
    ```

    T[i] is 32767 where y[i] is above that or not finite, and is otherwise clamped to [0, 32767].
    That is the one difference from LiteRT, which returns zero or negative codes there.
    """
    return np.exp(x)


@Activation()
def expm1(x: Any) -> Any:
    """eˣ − 1, accurate near zero."""
    return np.expm1(x)


@Activation()
def log(x: Any) -> Any:
    """ln x. It is −∞ at zero, and NaN below."""
    return np.log(x)


@Activation()
def log1p(x: Any) -> Any:
    """ln(1 + x), accurate near zero."""
    return np.log1p(x)


@Activation()
def sin(x: Any) -> Any:
    """The sine of an angle in radians, however large.

    It never passes ±1. Above 2²⁰ in float32, and 2⁴⁰ in float64, it takes a slower path.
    """
    return mathematics.sin(x)


@Activation()
def cos(x: Any) -> Any:
    """The cosine of an angle in radians, however large.

    It never passes ±1. Above 2²⁰ in float32, and 2⁴⁰ in float64, it takes a slower path.
    """
    return mathematics.cos(x)


@Activation()
def erf(x: Any) -> Any:
    """The error function."""
    return mathematics.erf(x)


@Activation()
def sigmoid(x: Any) -> Any:
    """1 / (1 + e⁻ˣ)."""
    return _logistic(x)


@Activation(examples=[{}, {"alpha": 1.7159, "beta": 2 / 3}, {"beta": 0}])
def tanh(x: Any, *, alpha: float = 1.0, beta: float = 1.0) -> Any:
    """alpha·tanh(beta·x)."""
    return alpha * np.tanh(_times(beta, x))


@Activation(FLOATS + INTEGERS, exact=True)
def relu(x: Any) -> Any:
    """max(x, 0)."""
    return np.maximum(x, 0)


@Activation(FLOATS + INTEGERS, exact=True)
def relu6(x: Any) -> Any:
    """min(max(x, 0), 6)."""
    return np.clip(x, 0, 6)


@Activation(
    FLOATS + INTEGERS,
    examples=[{"low": -1, "high": 3}, {"high": 2}],
    exact=True,
    check=_require_ordered,
    forms={name: functools.partial(_bound, name) for name in ("low", "high")},
    new={"no_bound": param(low=None) | param(high=None)},
)
def clamp(x: Any, low: float | None = None, high: float | None = None) -> Any:
    """min(max(x, low), high). A bound may be `None`; beside integers it must be whole.

    The bounds may be infinite, and need low ≤ high. Beside integers they are used exactly.
    """
    return np.clip(x, low, high)


@Activation(
    examples=[{"alpha": -1.3, "beta": 0.7}, {"alpha": 0, "beta": 2}],
    slack=lambda x, alpha, beta: 2.0**-23 * (np.abs(alpha * x) + np.abs(beta)),
)
def linear(x: Any, *, alpha: float = 1.0, beta: float = 0.0) -> Any:
    """alpha·x + beta."""
    return _times(alpha, x) + beta


@Activation(FLOATS + INTEGERS, exact=True)
def abs(x: Any) -> Any:
    """|x|. Integers saturate."""
    return np.abs(x)


@Activation(FLOATS + INTEGERS, exact=True)
def square(x: Any) -> Any:
    """x². Integers saturate."""
    return x * x


@Activation(exact=True)
def sqrt(x: Any) -> Any:
    """√x, correctly rounded."""
    return np.sqrt(x)


@Activation(examples=[{}, {"alpha": 0}])
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    """x where it is positive, and alpha·x elsewhere."""
    return np.where(x > 0, x, _times(alpha, x))


@Activation(examples=[{}, {"alpha": 1.67}])
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    """x where it is not negative, and alpha·(eˣ − 1) elsewhere."""
    return np.where(x >= 0, x, alpha * np.expm1(x))


@Activation()
def softplus(x: Any) -> Any:
    """ln(1 + eˣ)."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@Activation(examples=[{}, {"alpha": -1.702}, {"alpha": 0}], slack=_fraction_of_input)
def swish(x: Any, *, alpha: float = 1.0) -> Any:
    """x·sigmoid(alpha·x)."""
    return _times(_logistic(_times(alpha, x)), x)


@Activation()
def hard_swish(x: Any) -> Any:
    """x·clamp(x + 3, 0, 6) / 6."""
    return np.where(x >= 3, x, _times(np.maximum(x + 3, 0), x) / 6)


@Activation(
    examples=[{}, {"approximate": "tanh"}],
    slack=_fraction_of_input,
    forms={"approximate": _approximation},
    new={"approximate": ~param(approximate="none")},
)
def gelu(x: Any, *, approximate: str = "none") -> Any:
    """x·erfc(−x / √2) / 2; or with `"tanh"`, x·(1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2."""
    if approximate == "tanh":
        return _times(_logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)), x)
    return _times(mathematics.erfc(-x / math.sqrt(2)) / 2, x)
