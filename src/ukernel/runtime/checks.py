"""Checks that a caller's inputs, outputs and windows fit a problem. Each raises if they do not."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ukernel.core import tensors
from ukernel.core.arrays import as_output, same_elements
from ukernel.core.dtypes import Array, DType, name_of
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.sizes import usually
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.core.window import Window
from ukernel.interop.numbers import data_beside

_ADDRESS_SPACE = min(1 << 47, sys.maxsize)

_Value = TypeVar("_Value")


def described(value: Array | TensorInfo) -> TensorInfo:
    """Describe an array, or check a description."""
    if not isinstance(value, TensorInfo):
        return TensorInfo.of(value)
    if value.device != "cpu":
        raise ValidationError(f"wanted data on the CPU; given device {value.device!r}")
    return value


def as_data(value: _Value) -> _Value:
    """Return `value`, or refuse it if it is only a description."""
    if isinstance(value, TensorInfo):
        raise ValidationError(
            "wanted an array; given a TensorInfo. Pass that to configure, and arrays to the "
            "kernel's run: quantized tensors have no one-shot form"
        )
    return value


def writable(value: object) -> Array:
    """A caller's output as an array that can be written to."""
    return as_output(as_data(value))


def as_returned(out: object) -> object:
    """What a call returns once it has written to the caller's `out`."""
    values = listed_outputs(out)
    tensors.note_writes(values)
    return values[0] if len(values) == 1 else out


def fit_inputs(problem: Problem, values: Sequence[object]) -> list[Array]:
    """The inputs as arrays of the configured dtypes and shapes."""
    if len(values) != len(problem.inputs):
        raise ValidationError(
            f"wanted {len(problem.inputs)} inputs; given {len(values)} "
            "(parameters go to configure, and the output to out=)"
        )
    arrays = []
    for position, (info, value) in enumerate(zip(problem.inputs, values, strict=True)):
        array = value if type(value) is np.ndarray else data_beside(info, as_data(value))
        if array.dtype is not info.dtype or array.shape != info.shape:
            require(f"input {position}", info, array.dtype, array.shape)
        arrays.append(array)
    return arrays


def fit_outputs(infos: Sequence[TensorInfo], out: object) -> list[Array]:
    """`out` as writable arrays that match `infos` and share no element."""
    arrays = [writable(value) for value in listed_outputs(out, len(infos))]
    for info, array in zip(infos, arrays, strict=True):
        require("out", info, array.dtype, array.shape)
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)):
        raise ValidationError("wanted separate outputs; given two that overlap")
    return arrays


def reconcile(inferred: Sequence[TensorInfo], out: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """The inferred outputs, checked against `out` if there is one, and given its layout."""
    for info in inferred:
        require_feasible(info)
    if not out:
        return tuple([_laid_out(info, info.shape, contiguous=True) for info in inferred])
    return tuple(map(_merged, inferred, listed_outputs(tuple(out), len(inferred))))


def listed_outputs(out: object, count: int | None = None) -> Sequence[Any]:
    """`out` as a sequence. Several outputs are given as a tuple."""
    values = out if isinstance(out, tuple) else (out,)
    if count is not None and len(values) != count:
        wanted = "one array" if count == 1 else f"a tuple of {count} arrays"
        raise ValidationError(f"wanted {wanted} as out; given {len(values)}")
    return values


def require(role: str, info: TensorInfo, dtype: DType, shape: Shape) -> None:
    """Refuse a dtype or shape that `info` does not admit."""
    if name_of(dtype) != info.dtype_name:
        raise ValidationError(f"wanted {info.dtype_name} as {role}; given {name_of(dtype)}")
    if not info.admits(shape):
        raise ValidationError(f"wanted shape {info.shape} for {role}; given {shape}")


def require_feasible(info: TensorInfo) -> None:
    """Refuse an output that no machine could hold."""
    count = math.prod(size or 1 for size in info.shape)
    if not usually(count * info.dtype.itemsize <= _ADDRESS_SPACE):
        shown = f"{min(count, 1e300):.3g}"
        raise ValidationError(
            f"the output would have at least {shown} {info.dtype_name} elements, "
            "which is too large for any process to address"
        )


def fit_window(
    window: object, whole: Window, inputs: Sequence[Array], outs: Sequence[Array]
) -> Window:
    """Check that `window` is a part of `whole` that can be run by itself, and return it."""
    if not isinstance(window, Window):
        raise ValidationError(f"wanted a window from kernel.window(...); given {window!r}")
    if len(window.bounds) != len(whole.bounds) or any(
        stop > end for (_, stop), (_, end) in zip(window.bounds, whole.bounds, strict=True)
    ):
        raise ValidationError(f"wanted a window inside {whole.bounds}; given {window.bounds}")
    for axis, (part, full) in enumerate(zip(window.bounds, whole.bounds, strict=True)):
        if part != full and whole.axes is not None and axis not in whole.axes:
            raise ValidationError(f"this kernel needs axis {axis} whole; given {window.bounds}")
    for array, out in itertools.product(inputs, outs):
        if not same_elements(array, out) and np.shares_memory(array, out):
            raise ValidationError(
                "with a window, out must be an input itself or apart from them all; "
                "given one that partly overlaps an input"
            )
    return Window(window.bounds, whole.axes)


def _merged(inferred: TensorInfo, given: TensorInfo) -> TensorInfo:
    """An inferred output, with the sizes and the layout of the one that the caller gave."""
    require("out", inferred, given.dtype, given.shape)
    if given.quant not in (None, inferred.quant):
        raise ValidationError(f"wanted {inferred} as out; given {given}")
    shape = tuple([a if b is None else b for a, b in zip(inferred.shape, given.shape, strict=True)])
    return _laid_out(inferred, shape, given.contiguous)


def _laid_out(info: TensorInfo, shape: Shape, contiguous: bool) -> TensorInfo:
    if (info.shape, info.contiguous) == (shape, contiguous):
        return info
    return TensorInfo(shape, info.dtype, info.quant, contiguous=contiguous)
