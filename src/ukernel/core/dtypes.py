"""The element types that ukernel knows, by name."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ukernel.core.errors import ValidationError, unknown
from ukernel.process.lock import imported
from ukernel.process.packages import is_installed

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

HALF_FLOATS = ("float16", "bfloat16")
NARROW_FLOATS = ("float32", *HALF_FLOATS)
FLOATS = (*HALF_FLOATS, "float32", "float64")
COMPLEX = ("complex64", "complex128")
BYTES = ("int8", "uint8")
NARROW_INTEGERS = (*BYTES, "int16", "uint16", "int32", "uint32")
INTEGERS = (*NARROW_INTEGERS, "int64", "uint64")
QUANTIZED = (*BYTES, "int16")
CODES = (*QUANTIZED, "uint16", "int32")  # the others can only be converted
REAL = (*FLOATS, *INTEGERS, "bool")
ALL = (*FLOATS, *COMPLEX, *INTEGERS, "bool")

_ABBREVIATIONS = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


@functools.lru_cache(256)
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out afresh, in microseconds, each time it is asked."""
    return dtype.name


def resolve(spec: Any) -> DType:
    """The dtype that `spec` stands for, in native byte order."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec == "bfloat16":
        try:
            spec = _bfloat16()
        except ImportError:
            raise ValidationError("bfloat16 needs the ml_dtypes package") from None
    try:
        dtype: DType | None = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise ValidationError(unknown("dtype", spec, ALL))
    if name_of(dtype) not in ALL:
        raise ValidationError(
            f"wanted a dtype among {', '.join(ALL)}; given {dtype} data; convert it with .astype"
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@functools.cache
def _bfloat16() -> object:
    return imported("ml_dtypes").bfloat16


def available(names: Iterable[str]) -> list[str]:
    """Those of these dtypes that can be had here."""
    return [name for name in names if name != "bfloat16" or is_installed("ml_dtypes")]


def widened(name: str) -> str:
    """What a dtype is computed in: float32 for a 16-bit float, and any other as it is."""
    return "float32" if name in HALF_FLOATS else name


def kind_of(dtype: DType) -> str:
    """`"b"`, `"i"`, `"f"` or `"c"`. Unsigned integers are integers, and bfloat16 is a float."""
    return "f" if name_of(dtype) in FLOATS else dtype.kind.replace("u", "i")


def is_inexact(array: Array) -> bool:
    """Whether an array holds floats or complex numbers."""
    return array.dtype.kind == "c" or name_of(array.dtype) in FLOATS


def short_name(name: str) -> str:
    """The spelling used in the names of kernels: `f32`, `u8`, `bf16`."""
    kind = name.rstrip("0123456789")
    return _ABBREVIATIONS.get(kind, kind) + name[len(kind) :]


@functools.cache
def bits(name: str) -> int:
    """The size of an element."""
    return 8 if name == "bool" else int(name.lstrip("abcdefghijklmnopqrstuvwxyz"))


@functools.cache
def limits(name: str) -> tuple[int, int]:
    """The lowest and highest values of an integer dtype."""
    info = np.iinfo(name)
    return int(info.min), int(info.max)


def every_value(dtype: DType) -> Array:
    """All values of an 8- or 16-bit dtype, in the order of their bit patterns."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
