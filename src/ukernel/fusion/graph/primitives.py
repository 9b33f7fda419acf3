"""The steps that are not one of NumPy's own functions, on arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import INTEGERS, Array
from ukernel.interop.rounding import convert

#: The mean length of a mask's runs, below which selecting by indices is quicker than NumPy's way.
SHORT_RUN = 5
_CHUNK = 1 << 16  # elements, whose indices stay in the cache


def converted(x: Any, dtype: str) -> Any:
    """`astype`. Where that is undefined, it saturates and NaN gives 0."""
    if dtype in INTEGERS and dtypes.kind_of(x.dtype) == "f" and x.size:
        low, high = dtypes.limits(dtype)
        if not low <= float(x.min()) <= float(x.max()) <= high:
            return convert(np.trunc(x), np.dtype(dtype))
    return x.astype(dtype)


def filled(like: Any, value: Any) -> Any:
    """`value`, repeated to the shape of `like`."""
    result = np.empty(like.shape, value.dtype)
    result[...] = value
    return result


def raised(x: Any, exponent: int) -> Any:
    """A float to the third or the fourth."""
    return x**exponent


def natural_power(base: Any, exponent: Any) -> Any:
    """A power of integers, whose exponent is known not to be negative."""
    return np.power(base, exponent)


def power_of_one(base: Any, exponent: Any) -> Any:
    """A power with a single exponent, which NumPy takes for a square root if that is 0.5."""
    return np.power(base, exponent)


def selected(x: Array, mask: Array) -> Array:
    """`x[mask]`, for a mask of x's shape."""
    if not _is_quicker_by_indices(x, mask):
        return x[mask]
    result = np.empty(np.count_nonzero(mask), x.dtype)
    for chunk, places, span in _chunks(x, mask):
        chunk.take(places, out=result[span], mode="wrap")  # the mode that needs no buffer
    return result


def store_selected(target: Array, mask: Array, values: Array) -> None:
    """`target[mask] = values`, with one for each place. No other element is written."""
    is_apart = not any(np.may_share_memory(target, x) for x in (mask, values))
    if not (is_apart and _is_quicker_by_indices(target, mask)):
        target[mask] = values
        return
    for chunk, places, span in _chunks(target, mask):
        chunk[places] = values[span]


def count_of_runs(mask: Array) -> int:
    """About how many runs of equal values a mask has. NumPy selects them one by one."""
    flat = mask.reshape(-1)
    return int(np.count_nonzero(flat[1:] != flat[:-1]))


def _is_quicker_by_indices(x: Array, mask: Array) -> bool:
    are_contiguous = x.flags.c_contiguous and mask.flags.c_contiguous
    return bool(are_contiguous and count_of_runs(mask) * SHORT_RUN > mask.size)


def _chunks(x: Array, mask: Array) -> Iterator[tuple[Array, Array, slice]]:
    """Each chunk of x, the places that are selected in it, and where they are among all those."""
    done = 0
    for start in range(0, mask.size, _CHUNK):
        places = np.flatnonzero(mask.reshape(-1)[start : start + _CHUNK])
        yield x.reshape(-1)[start : start + _CHUNK], places, slice(done, done + len(places))
        done += len(places)
