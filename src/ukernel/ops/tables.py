"""Lookup tables for activations, which the kernels that need the same one share.

A function of int16 codes may instead interpolate in 513 entries, bit for bit as in LiteRT.
"""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.rounding import round_away
from ukernel.process import float_mode
from ukernel.process.lock import BUILD_LOCK

_LOWEST, _HIGHEST, _HALF = np.float32(-32768), np.float32(32767), np.float32(0.5)

_tables: "weakref.WeakValueDictionary[Hashable, Array]" = weakref.WeakValueDictionary()


def shared_table(key: Hashable, build: Callable[[], Array]) -> Array:
    """The read-only table for `key`. It is built once, and freed with its last user."""
    with BUILD_LOCK:
        table = _tables.get(key)
        if table is None:
            with np.errstate(all="ignore"), float_mode.standard():
                table = _tables[key] = np.array(build(), order="C")
            table.flags.writeable = False
        return table


def require_symmetric(*tensors: TensorInfo) -> None:
    """Refuse a zero point other than 0, for which the interpolation is not defined."""
    for info in tensors:
        if info.quant and info.quant.zero_point != 0:
            raise ValidationError(
                f"on int16, wanted one scale and zero point 0; given {info.quant}"
            )


def entries_for(f: Callable[[Array], Array], scale_in: Array, scale_out: Array) -> Array:
    """The 513 entries for f, as int16. Every step in making them is one float32 operation."""
    low, high = scale_in * _LOWEST, scale_in * _HIGHEST
    step = (high - low) / np.float32(512)
    gain = np.float32(65536) / (scale_out * _HIGHEST - scale_out * _LOWEST)
    x = low + np.arange(513, dtype=np.float32) * step
    y, last = f(x) * gain, f(np.reshape(high, 1)) * gain

    # Each entry is moved by half of the chord's error at the middle of its interval.
    rounded = round_away(y[:-1])
    chord = round_away((y[1:] + rounded) * _HALF)
    middle = round_away(f(x[:-1] + step * _HALF) * gain)
    moved = rounded - round_away((chord - middle) * _HALF)
    entries = np.append(np.where(np.isnan(moved), rounded, moved), round_away(last))

    # LiteRT lacks this rule, and gives zero or negative codes where the result overflows.
    fits = np.append(y[:-1], last) <= _HIGHEST
    return np.where(fits, np.clip(entries, 0, _HIGHEST), _HIGHEST).astype(np.int16)


def interpolate(entries: Array, q: Array) -> Array:
    """The function's results for the codes q, interpolated between its `entries`."""
    table = entries.astype(np.int32)
    index, remainder = (q.astype(np.int32) >> 7) + 256, q & 127
    rise = (table[index + 1] - table[index]) * remainder
    result: Array = (table[index] + ((rise + 64) >> 7)).astype(np.int16)
    return result
