"""For rows that take any strides, but whose code wants some axes contiguous."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ukernel.toolkit import Array


def unit_stride(array: Array) -> Array:
    """`array`, or a copy of it, with its last axis contiguous."""
    return array if _has_unit_stride(array) else array.copy()


@contextlib.contextmanager
def dense(out: Array, last_axis_only: bool = False, dtype: Any = None) -> Iterator[Array]:
    """A contiguous array to write in place of `out`; itself, if it is one."""
    dtype = dtype or out.dtype
    will_do = out.flags.c_contiguous or (last_axis_only and _has_unit_stride(out))
    result = out if will_do and out.dtype == dtype else np.empty(out.shape, dtype)
    yield result
    if result is not out:
        out[...] = result


def _has_unit_stride(array: Array) -> bool:
    return array.strides[-1] == array.itemsize or array.shape[-1] == 1
