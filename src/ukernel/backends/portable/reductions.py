"""The portable reductions, by NumPy's own loops.

They take the whole batch at once, whereas the reference is given blocks of it, which may be thin.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel.selectors import Selector, dtype, param, quantized
from ukernel.toolkit import INTEGERS, NARROW_INTEGERS, Array


def _sum(x: Array, out: Array) -> None:
    out[...] = _total(x)


def _mean(x: Array, out: Array) -> None:
    out[...] = _total(x) / np.float64(x.shape[-1])


def _total(x: Array) -> Array:
    """Sum the last axis. NumPy's sum is pairwise only if that is contiguous; else use float64."""
    needs_digits = x.dtype.kind == "f" and x.strides[-1] != x.itemsize
    return np.asarray(np.add.reduce(x, -1, np.float64 if needs_digits else None))


def _extreme(ufunc: np.ufunc, x: Array, out: Array) -> None:
    out[...] = ufunc.reduce(x, -1)


def register(add: Callable[..., None]) -> None:
    summable = dtype("float32", *NARROW_INTEGERS) & ~quantized() & param(dtype=None)
    ordered = dtype("float32", "float64", *INTEGERS) & ~quantized()
    implementations: list[tuple[Any, Callable[..., None], Selector]] = [
        (uk.sum, _sum, summable),
        (uk.mean, _mean, summable),
        (uk.max, functools.partial(_extreme, np.maximum), ordered),
        (uk.min, functools.partial(_extreme, np.minimum), ordered),
    ]
    for operator, run, when in implementations:
        add(operator, f"numpy_{operator.name}", when=when, prepare=lambda _, run=run: run)
