"""Python numbers and lists of them, which have no dtype until they meet an array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.arrays import as_array
from ukernel.core.dtypes import Array, DType
from ukernel.core.errors import ValidationError
from ukernel.core.lists import flattened
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.rounding import convert

#: The classes that count as Python numbers, and the dtype of each when there is no array.
NUMBER_TYPES: dict[type, str] = {
    bool: "bool",
    **dict.fromkeys((int, np.int64, np.longlong), "int64"),
    **dict.fromkeys((float, np.float64), "float64"),
    complex: "complex128",
}
#: Those, and the NumPy scalars that have a dtype of their own: what the fast path can read.
SCALAR_TYPES = frozenset({*NUMBER_TYPES, *(np.dtype(code).type for code in "bBhHiIlLQef")})
_EXACT_IN_A_FLOAT = 2**53 - 1
_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}


class Numbers:
    """A number, or nested lists of them, read once however often it is asked for."""

    def __init__(self, values: list[Any], kinds: frozenset[type], shape: tuple[int, ...]) -> None:
        self._values, self.shape = values, shape
        self.kinds = frozenset(map(NUMBER_TYPES.__getitem__, kinds))
        self._converted: dict[tuple[DType, bool], Array] = {}

    @classmethod
    def of(cls, value: object) -> "Numbers | None":
        """`None` for anything that has a dtype of its own."""
        if type(value) in NUMBER_TYPES:
            return cls([value], frozenset([type(value)]), ())
        if isinstance(value, list | tuple):
            values, kinds, shape = flattened(value)
            return cls(values, kinds, shape) if NUMBER_TYPES.keys() >= kinds else None
        return value if isinstance(value, cls) else None

    def beside(self, model: TensorInfo, wider: Sequence[str] = ()) -> TensorInfo:
        """Describe these with the model's dtype, or else the first of `wider` that holds them."""
        _refuse_beside_codes(model)
        names = [model.dtype_name, *wider]
        place = next((k for k, name in enumerate(names[:-1]) if self._fit(name)), len(wider))
        is_widened = place > 0
        info = TensorInfo(self.shape, names[place] if is_widened else model.dtype, weak=is_widened)
        self.array(info)  # which refuses what does not fit
        return info

    def array(self, info: TensorInfo) -> Array:
        """These as data of the dtype that `info` has."""
        _refuse_beside_codes(info)
        key, name = (info.dtype, info.weak), info.dtype_name
        if key not in self._converted:
            if name in dtypes.INTEGERS or name == "bool":
                flat = self._as_integers(info)
            else:
                flat = self._as_floats(info)
            self._converted[key] = flat.reshape(self.shape)
        return self._converted[key]

    def _fit(self, name: str) -> bool:
        """Whether all of these are whole numbers within the dtype's range."""
        if not self.kinds <= {"bool", "int64"}:
            return False
        low, high = _limits(name)
        return bool(low <= min(self._values, default=0) <= max(self._values, default=0) <= high)

    def _as_integers(self, info: TensorInfo) -> Array:
        name = info.dtype_name
        if self._fit(name):
            return np.array(self._values, info.dtype)
        low, high = _limits(name)
        misfit = next(
            n for n in self._values if isinstance(n, float | complex) or not low <= n <= high
        )
        wanted = f"wanted an int from {low} to {high}; given {_shown(misfit)}"
        if info.weak:
            raise ValidationError(f"for this kernel, {wanted}; configure with that number")
        way_out = (
            "for fractions, first convert the array, as with uk.cast(x, 'float32')"
            if isinstance(misfit, float)
            else "convert the array with uk.cast, or configure saturating arithmetic with it"
        )
        raise ValidationError(f"beside {name}, {wanted}; {way_out}")

    def _as_floats(self, info: TensorInfo) -> Array:
        name, values = info.dtype_name, self._values
        if "complex128" in self.kinds and name not in dtypes.COMPLEX:
            misfit = next(value for value in values if isinstance(value, complex))
            raise ValidationError(f"beside {name}, wanted a real number; given {misfit}")
        if len(values) == 1 and name in _LARGEST and abs(values[0]) <= _LARGEST["float16"]:
            return np.array(values, info.dtype)
        if "int64" in self.kinds:
            values = [_as_float(value, to_odd=name != "float64") for value in values]
        exact = np.array(values, np.complex128 if name in dtypes.COMPLEX else np.float64)
        if info.weak:  # integers saturate long before a float overflows
            if not all(isinstance(n, int) or math.isfinite(n) for n in self._values):
                raise ValidationError("beside integers, wanted a finite number; given inf or nan")
            return convert(np.clip(exact, -_LARGEST[name], _LARGEST[name]), info.dtype)
        if name in _LARGEST and np.abs(exact).max(initial=0) <= _LARGEST[name]:
            return exact.astype(info.dtype)
        rounded = convert(exact, info.dtype)
        for value in (self._values[k] for k in np.flatnonzero(np.isinf(rounded))):
            if isinstance(value, int) or not np.isinf(value):
                raise ValidationError(
                    f"wanted a scalar within the range of {name}; given {_shown(value)}"
                )
        return rounded


def data_beside(info: TensorInfo, value: object) -> Array:
    """Any value as an array. Python numbers and lists of them take the dtype that `info` has."""
    numbers = Numbers.of(value)
    return as_array(value) if numbers is None else numbers.array(info)


def plain_range(
    value: float, info: TensorInfo, taken: Sequence[str] = ()
) -> tuple[float, float] | None:
    """A range around `value` in which NumPy's own conversion is ours; `None` if there is none.

    It leaves out what the integer dtypes in `taken` hold.
    """
    usual = "int64" if isinstance(value, np.integer) else "float64"
    kind, name = NUMBER_TYPES.get(type(value), usual), info.dtype_name
    low: float
    high: float
    if name in _LARGEST and kind in ("int64", "float64"):
        high = min(_LARGEST[name], _EXACT_IN_A_FLOAT if kind == "int64" else math.inf)
        low = -high
    elif name in dtypes.INTEGERS and kind == "int64":
        low, high = dtypes.limits(name)
        low, high = max(low, -_EXACT_IN_A_FLOAT), min(high, _EXACT_IN_A_FLOAT)
    else:
        return None
    for lowest, highest in map(dtypes.limits, taken if kind == "int64" else ()):
        if value > 0:
            low = max(low, highest + 1)
        else:
            high = min(high, lowest - 1)
    return (low, high) if low <= value <= high else None


def _limits(name: str) -> tuple[float, float]:
    if name in dtypes.INTEGERS:
        return dtypes.limits(name)
    return (0, 1) if name == "bool" else (-math.inf, math.inf)


def _refuse_beside_codes(info: TensorInfo) -> None:
    if info.quant is not None:
        raise ValidationError(
            "a Python scalar or list cannot stand beside quantized data; "
            "quantize it, and describe it with a TensorInfo"
        )


def _as_float(value: complex, to_odd: bool) -> complex:
    """An int as a float64 that will not be rounded wrongly a second time."""
    if isinstance(value, float | complex) or abs(int(value)) <= _EXACT_IN_A_FLOAT:
        return value
    # Rounding to odd: the lowest bit that is kept says whether any below it was set.
    spare = max(int(value).bit_length() - 53, 0) if to_odd else 0
    kept, remainder = divmod(int(value), 1 << spare)
    kept |= remainder != 0
    try:
        return math.ldexp(kept, spare)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return str(value)
