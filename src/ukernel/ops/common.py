"""Checks, cases and exact integer arithmetic that the operator families share."""

import math
from collections.abc import Collection
from numbers import Real

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.interop.numbers import data_beside
from ukernel.interop.rounding import convert
from ukernel.registry.cases import Accuracy

EXACT = Accuracy(signed_zeros=True)

#: The bounds of each activation that the convolution operators can fuse.
ACTIVATION_BOUNDS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def as_dtype_name(spec: object) -> str:
    """The normal form of a `dtype` parameter."""
    return dtypes.name_of(dtypes.resolve(spec))


def as_optional_dtype(spec: object) -> str | None:
    """Like `as_dtype_name`, but `None` leaves the choice to the operator."""
    return None if spec is None else as_dtype_name(spec)


def require_dtype(info: TensorInfo, allowed: Collection[str], role: str = "input") -> None:
    """Refuse an operand whose dtype is not among those `allowed`."""
    if info.dtype_name not in allowed:
        wanted = f"wanted {'/'.join(allowed)} as {role}; given {info.dtype_name}"
        way_out = ". Convert with uk.cast(x, 'float32')" if "float32" in allowed else ""
        raise ValidationError(wanted + way_out)


def require_float32(info: TensorInfo, role: str, axes: str) -> None:
    """Refuse anything but float32 with one axis for each of the comma-separated `axes`."""
    require_dtype(info, ["float32"], role)
    if info.ndim != len(axes.split(",")):
        raise ValidationError(f"wanted {role} of shape ({axes}); given {info.shape}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a parameter that is not among `choices`."""
    is_simple = value is None or isinstance(value, str | int | np.integer)
    if not is_simple or value not in choices:
        raise ValidationError(f"{name} must be {' or '.join(map(repr, choices))}; given {value!r}")


def real_number(name: str, value: object) -> int | float:
    """Convert a parameter to a Python int or float, or refuse it."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValidationError(f"{name} must be a real number; given {value!r}")
    try:
        as_float = float(value)
    except OverflowError:
        raise ValidationError(f"{name} must be finite as a float64; given a larger one") from None
    return value if isinstance(value, int) else as_float


def float32_parameter(name: str, value: object, axes: str) -> Array:
    """Check an array parameter, such as weights, and make it contiguous and aligned."""
    array = data_beside(TensorInfo((), "float32"), value)
    require_float32(TensorInfo.of(array), name, axes)
    return np.require(array, np.float32, ["C", "A"])


def quantized_output(shape: Shape, model: TensorInfo, out: TensorInfo | None) -> TensorInfo:
    """The output of an operator on quantized data, whose scale only `out` can give."""
    require_dtype(model, dtypes.QUANTIZED, "quantized input")
    if out is None or out.quant is None:
        raise ValidationError(
            "quantized inputs need out= to be a TensorInfo with the output's Quantization; "
            f"given {out or 'none'}"
        )
    return TensorInfo(shape, model.dtype, out.quant)


def exactly(wrapped: Array, estimate: Array, overflow: str = "saturate") -> Array:
    """Saturate an integer result, given its low bits and a float64 estimate that shows overflow."""
    if overflow == "wrap":
        return wrapped
    low, high = map(wrapped.dtype.type, dtypes.limits(wrapped.dtype.name))
    overflowed = np.abs(estimate - wrapped) > 2.0 ** (8 * wrapped.itemsize - 1)
    return np.where(overflowed, np.where(estimate < wrapped, low, high), wrapped)


def any_length(dtype: str, quant: Quantization | None = None) -> TensorInfo:
    """An operand for tests: one axis of any size, or three channels if `quant` has an axis."""
    return TensorInfo((None, 3) if quant and quant.axis is not None else (None,), dtype, quant)


def samples(random: "np.random.Generator", dtype: str, *shape: int) -> Array:
    """An array for a test case: normal floats, or integers from the whole range."""
    if dtype in dtypes.FLOATS:
        return convert(random.normal(size=shape), dtypes.resolve(dtype))
    low, high = dtypes.limits(dtype)
    return random.integers(low, high, shape, endpoint=True).astype(dtype)


def sample_quantization(dtype: str, span: float, offset: int = 0) -> Quantization:
    """A quantization for tests: its codes cover `span`, and zero is `offset` from their middle."""
    low, high = dtypes.limits(dtype)
    return Quantization(span / (high - low), (low + high + 1) // 2 + offset)


def sample_per_channel(dtype: str) -> Quantization:
    """A quantization for tests, with three channels."""
    middle = sum(dtypes.limits(dtype)) // 2
    return Quantization([0.5, 0.03, 0.011], [middle + 1, middle - 7, middle + 20], axis=-1)
