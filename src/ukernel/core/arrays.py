"""Turning what callers pass into plain NumPy arrays, or refusing it by name."""

import array as array_module
import functools
import inspect
from collections.abc import Callable

import numpy as np

from ukernel.core import tensors
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.lists import leaves
from ukernel.core.tensors import Foreign

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and page-locked memory
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_NO_UNIT = ("None", "", "dimensionless")


def as_array(value: Foreign) -> Array:
    """`value` as a base-class array, without a copy if it has memory to share."""
    kind: type = type(value)
    return value if kind is np.ndarray else _reader_for(kind)(value)


@functools.lru_cache(256)
def _reader_for(kind: type) -> Callable[[Foreign], Array]:
    """The function that makes an array of an object of this class."""
    if tensors.is_tensor_class(kind):
        return tensors.as_array
    is_numpys = kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic)
    return np.asarray if is_numpys else _read


@functools.lru_cache(256)
def is_array_class(kind: type) -> bool:
    """Whether this class's objects are some library's arrays."""
    has_a_protocol = any(hasattr(kind, name) for name in (*_ARRAY_PROTOCOLS, "__dlpack__"))
    return has_a_protocol or issubclass(kind, memoryview | array_module.array)


def as_output(value: object) -> Array:
    """`value` as an array that can be written, and whose writes the caller will see."""
    array = as_array(value)
    kind: type = type(value)
    if tensors.is_tensor_class(kind):
        tensors.require_writable(value)
    elif array is not value and array.size and not np.may_share_memory(array, as_array(value)):
        raise ValidationError(f"out must be an array; given a {type(value).__name__}")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValidationError(
            f"wanted an out with distinct elements; given one that overlaps itself "
            f"(shape {array.shape}, strides {array.strides})"
        )
    if not array.flags.writeable:
        raise ValidationError("wanted a writable out; given a read-only array")
    return array


def same_elements(a: Array, b: Array) -> bool:
    """Whether two arrays are the same memory, element for element."""
    return a is b or (
        (a.shape, a.itemsize) == (b.shape, b.itemsize)
        and all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))
        and a.ctypes.data == b.ctypes.data
    )


def _read(value: Foreign) -> Array:
    """Any other library's array, or nested lists, as an array."""
    for leaf in leaves(value):
        if not isinstance(leaf, int | float | complex | np.generic):
            _refuse_misreadable(leaf)
    kind = type(value).__name__
    is_dlpack = _has(value, "__dlpack__") and not any(_has(value, p) for p in _ARRAY_PROTOCOLS)
    try:
        array = np.from_dlpack(value) if is_dlpack else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ValidationError(f"cannot read a {kind} as an array: {error}") from None
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray):
        raise ValidationError(
            f"wanted an array of numbers; given a {kind} of {array.dtype} data; convert it first, "
            "as with np.asarray(x, 'float32')"
        )
    return array


def _refuse_misreadable(value: Foreign) -> None:
    """Refuse what NumPy would convert in silence, to numbers that mean something else."""
    kind = type(value).__name__
    if _has(value, "dims") and _has(value, "data"):  # xarray wraps any of the others
        return _refuse_misreadable(value.data)
    if _attribute(value, "mask") is not None:
        raise ValidationError(
            f"a masked array would lose its mask; pass the {kind}'s .filled(value) or its data"
        )
    for name in ("unit", "units"):
        if str(unit := _attribute(value, name)) not in _NO_UNIT:
            raise ValidationError(
                f"a {kind} would lose its unit, {unit}; convert the operands to one unit and pass "
                "their plain numbers, as with .to_value(unit) or .m_as(unit)"
            )
    if _has_missing_values(value):
        raise ValidationError(f"a {kind} would lose its missing values; fill or drop them first")
    if (device := _device(value)) is not None:
        raise ValidationError(
            f"wanted data on the CPU; given a {kind} on a GPU or other device ({device}); "
            "copy it over first, as with .cpu() or .get()"
        )
    return None


def _has_missing_values(value: Foreign) -> bool:
    """Whether a column of pandas, Polars or Arrow has nulls, which are not the same as NaN."""
    if _has(value, "null_count"):
        return bool(np.any(value.null_count() if callable(value.null_count) else value.null_count))
    if not _has(value, "isna"):
        return False
    dtypes = value.dtypes if _has(value, "columns") else [value.dtype]
    nullable = [not isinstance(dtype, np.dtype) for dtype in dtypes]
    return any(nullable) and bool((np.asarray(value.isna()) & nullable).any())


def _device(value: Foreign) -> str | None:
    """Where the data is, if that is not the CPU."""
    if _has(value, "__cuda_array_interface__"):
        return "cuda"
    device = _attribute(value, "device")
    if device is not None and "cpu" not in str(device).lower():
        return str(device)
    code = value.__dlpack_device__()[0] if _has(value, "__dlpack_device__") else 1
    return None if code in _DLPACK_HOST_DEVICES else f"DLPack type {int(code)}"


def _has(value: object, name: str) -> bool:
    """Whether the object has this attribute. The columns of a data frame do not count."""
    is_declared = inspect.getattr_static(value, name, _has) is not _has
    return is_declared and hasattr(value, name)


def _attribute(value: object, name: str) -> object:
    """The attribute, or `None` if there is none or it is a method."""
    found = getattr(value, name) if _has(value, name) else None
    return None if inspect.isroutine(found) else found


def _overlaps_itself(array: Array) -> bool:
    # Two elements first differ along some axis; shift the pair so that one has index 0 there.
    while array.size > 1:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
