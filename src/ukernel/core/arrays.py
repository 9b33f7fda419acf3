"""Turning what callers pass into plain NumPy arrays, or refusing it by name."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array, DType
from ukernel.core.errors import ValidationError
from ukernel.core.rounding import convert
from ukernel.core.tensor_info import TensorInfo

_DTYPES_OF_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
PYTHON_NUMBERS = frozenset(_DTYPES_OF_NUMBERS)
_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and page-locked memory


def is_untyped(value: Any) -> bool:
    """Whether this is a Python number, or lists of them, and so has no dtype of its own."""
    if isinstance(value, (list, tuple)):
        return all(type(leaf) in PYTHON_NUMBERS for leaf in _leaves(value))
    return type(value) in PYTHON_NUMBERS


def as_array(value: Any) -> Array:
    """`value` as a base-class array, without a copy if it has memory to share."""
    if type(value) is np.ndarray:
        return value
    for leaf in _leaves(value):
        if type(leaf) not in PYTHON_NUMBERS:
            _refuse_misreadable(leaf)
    try:
        if str(getattr(value, "dtype", "")) == "torch.bfloat16" and not value.requires_grad:
            bits = np.asarray(value.view(sys.modules["torch"].int16))
            return bits.view(dtypes.resolve("bfloat16"))
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValidationError(
            f"cannot read a {type(value).__name__} as an array: {error}"
        ) from None
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        kind = type(value).__name__
        raise ValidationError(f"wanted an array of numbers; given a {kind} of {array.dtype} data")
    return array


def as_output(value: Any) -> Array:
    """`value` as an array that can be written, and whose writes the caller will see."""
    array = as_array(value)
    if array is not value and array.size and not np.may_share_memory(array, as_array(value)):
        raise ValidationError(f"out must be an array; given a {type(value).__name__}")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValidationError(
            f"wanted an out with distinct elements; given one that overlaps itself "
            f"(shape {array.shape}, strides {array.strides})"
        )
    if not array.flags.writeable:
        raise ValidationError("wanted a writable out; given a read-only array")
    return array


def with_dtype_of(info: TensorInfo, value: Any) -> Array:
    """A Python number, or lists of them, as data beside the tensor that `info` describes."""
    if info.quant is not None:
        raise ValidationError(
            "a Python scalar or list cannot stand beside quantized data; "
            "quantize it, and describe it with a TensorInfo"
        )
    if type(value) in PYTHON_NUMBERS:
        return _number(value, info.dtype)
    numbers = [_number(leaf, info.dtype) for leaf in _leaves(value)]
    try:
        return np.array(numbers, info.dtype).reshape(np.shape(value))
    except ValueError as error:
        raise ValidationError(f"cannot read a list as an array: {error}") from None


def describe(values: Sequence[Any]) -> tuple[TensorInfo, ...]:
    """Describe an operator's inputs. Python numbers take the dtype of the first array."""
    typed = [None if is_untyped(value) else describe_one(value) for value in values]
    if all(typed):
        return tuple(info for info in typed if info)
    model = next(filter(None, typed), None)
    if model is None:  # by their types alone, since a scalar's value is not in the one-shot key
        kinds = {type(leaf) for leaf in _leaves(list(values))} or {float}
        model = TensorInfo((), np.result_type(*(_DTYPES_OF_NUMBERS[kind] for kind in kinds)))
    return tuple(
        info or TensorInfo.of(with_dtype_of(model, value))
        for info, value in zip(typed, values, strict=True)
    )


def describe_one(value: Any) -> TensorInfo:
    """Describe an array, or check a description."""
    if not isinstance(value, TensorInfo):
        return TensorInfo.of(as_array(value))
    if value.device != "cpu":
        raise ValidationError(f"wanted data on the CPU; given device {value.device!r}")
    return value


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays are the same memory, element for element."""
    return a is b or (
        (a.shape, a.itemsize) == (b.shape, b.itemsize)
        and all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))
        and a.ctypes.data == b.ctypes.data
    )


def _number(value: Any, dtype: DType) -> Array:
    name = dtypes.name_of(dtype)
    if name in dtypes.INTEGERS or name == "bool":
        low, high = (0, 1) if name == "bool" else dtypes.limits(name)
        if not isinstance(value, int) or not low <= value <= high:
            raise ValidationError(
                f"beside {name}, wanted an int from {low} to {high}; given {_shown(value)}"
            )
        return np.array(value, dtype)
    if isinstance(value, complex) and name not in dtypes.COMPLEX:
        raise ValidationError(f"beside {name}, wanted a real number; given {value}")
    if name != "bfloat16" and abs(value) <= 65504:  # every other float type holds it
        return np.array(value, dtype)
    exact = _nearest_float(value, to_odd=name != "float64") if isinstance(value, int) else value
    rounded = convert(np.array(exact), dtype)
    if np.isinf(rounded) and (isinstance(value, int) or not np.isinf(value)):
        raise ValidationError(f"wanted a scalar within the range of {name}; given {_shown(value)}")
    return rounded


def _nearest_float(value: int, to_odd: bool) -> float:
    spare = max(value.bit_length() - 53, 0) if to_odd else 0
    kept = value >> spare | (value % (1 << spare) != 0)
    try:
        return math.ldexp(kept, spare)
    except OverflowError:
        return math.inf


def _shown(value: Any) -> str:
    huge = isinstance(value, int) and value.bit_length() > 128
    return f"an int of {value.bit_length()} bits" if huge else repr(value)


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if not isinstance(value, list | tuple):
        yield value
    elif depth > 64:
        raise ValidationError("cannot read a list as an array: it is nested too deeply")
    else:
        for item in value:
            yield from _leaves(item, depth + 1)


def _refuse_misreadable(value: Any) -> None:
    kind = type(value).__name__
    if isinstance(value, TensorInfo):
        raise ValidationError("wanted an array; given a TensorInfo, which is for configure")
    if isinstance(value, np.ma.MaskedArray):
        raise ValidationError("a masked array would lose its mask; pass .filled(value) or .data")
    if isinstance(value, np.ndarray | np.generic):
        return
    device = getattr(value, "device", "cpu")
    if hasattr(value, "__cuda_array_interface__"):
        device = "cuda"
    elif "cpu" in str(device).lower() and hasattr(value, "__dlpack_device__"):
        code = value.__dlpack_device__()[0]
        device = "cpu" if code in _DLPACK_HOST_DEVICES else f"DLPack type {int(code)}"
    if "cpu" not in str(device).lower():
        raise ValidationError(
            f"wanted data on the CPU; given a {kind} on a GPU or other device ({device})"
        )


def _overlaps_itself(array: Array) -> bool:
    # Two elements first differ along some axis; shift the pair so that one has index 0 there.
    while array.size > 1:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
