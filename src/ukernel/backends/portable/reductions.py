"""Reductions by NumPy's own loops. The reference gets blocks of the batch, which may be thin."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel.selectors import dtype, param, quantized
from ukernel.toolkit import INTEGERS, NARROW_INTEGERS, Array


def _sum(x: Array, out: Array) -> None:
    out[...] = _total(x)


def _mean(x: Array, out: Array) -> None:
    out[...] = _total(x) / np.float64(x.shape[-1])


def _total(x: Array) -> Array:
    """NumPy adds in pairs only along a contiguous axis; along any other, float32 would not do."""
    needs_digits = x.dtype.kind == "f" and x.strides[-1] != x.itemsize
    return np.asarray(np.add.reduce(x, -1, np.float64 if needs_digits else None))


def _extreme(ufunc: np.ufunc, x: Array, out: Array) -> None:
    out[...] = ufunc.reduce(x, -1)


def register(add: Callable[..., None]) -> None:
    summable = dtype("float32", *NARROW_INTEGERS) & ~quantized() & param(dtype=None)
    ordered = dtype("float32", "float64", *INTEGERS) & ~quantized()
    rows: list[tuple[Any, Callable[..., None], Any]] = [
        (uk.sum, _sum, summable),
        (uk.mean, _mean, summable),
        (uk.max, functools.partial(_extreme, np.maximum), ordered),
        (uk.min, functools.partial(_extreme, np.minimum), ordered),
    ]
    for operator, run, when in rows:
        add(operator, f"numpy_{operator.name}", when=when, prepare=lambda _, run=run: run)
