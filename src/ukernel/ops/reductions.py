"""The reductions, with NumPy's meaning. Each reference works on the last axis, in float64."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import (
    BYTES,
    FLOATS,
    HALF_FLOATS,
    INTEGERS,
    REAL,
    Array,
    DType,
    available,
    name_of,
)
from ukernel.core.errors import ValidationError
from ukernel.core.forms import as_count, as_flag
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.rounding import convert
from ukernel.ops.common import as_optional_dtype, require_dtype
from ukernel.ops.linear import require_exact_depth
from ukernel.registry.cases import Accuracy, Case, Resizable
from ukernel.runtime.define import operator, shared_plain_dtype

Axes: TypeAlias = int | tuple[int, ...] | None

# The stated accuracy of a sum allows for this many terms being added one after another.
_MAX_TERMS_IN_ORDER = 32


def row_cases(names: Sequence[str], inputs: int = 1) -> Iterator[Case]:
    """Give cases for each strategy of a row-wise kernel in the first dtype, and one in the rest."""
    first, *others = available(names)
    for shape, name, axis in [
        ((None, None), first, -1),
        ((None, None), first, 0),
        ((37, 3), first, -1),
        ((5, 2200), first, -1),
        *(((2, 70), name, -1) for name in others),
    ]:
        yield Case(*[TensorInfo(shape, name)] * inputs, axis=axis)


def _cases(several_axes: bool = True) -> Iterator[Case]:
    yield from row_cases(["float32", "float16", "int8"])
    yield Case(TensorInfo((None,), "float32"))
    yield Case(TensorInfo((4, 5, 21), "float32"), axis=(0, 2) if several_axes else None)


def _length(x: TensorInfo, axis: Axes) -> int | None:
    """Return how many elements are reduced to one, or `None` if that is unknown."""
    if axis is None:
        axis = tuple(range(x.ndim))
    axes = [axis] if isinstance(axis, int) else axis
    sizes = [x.shape[k] for k in axes if -x.ndim <= k < x.ndim]
    known = [size for size in sizes if size is not None]
    return math.prod(known) if len(known) == len(sizes) else None


def _sum_dtype(name: str) -> str:
    if name not in (*INTEGERS, "bool"):
        return name
    return "uint64" if name.startswith("uint") else "int64"


def _mean_dtype(name: str) -> str:
    return "float64" if name in (*INTEGERS, "bool") else name


def _infer_sum(usual: Callable[[str], str], x: TensorInfo, dtype: str | None, **_: object) -> DType:
    if shared_plain_dtype(x).kind == "c" and dtype is not None:
        require_dtype(TensorInfo((), dtype), dtypes.COMPLEX, "the dtype of a complex sum")
    return dtypes.resolve(dtype or usual(x.dtype_name))


def _sum_accuracy(problem: Problem) -> Accuracy:
    """Allow an error of (32 + log₂ n)·u·Σ|terms|, and the output's own rounding."""
    if problem.output.dtype_name in (*INTEGERS, "bool"):
        return Accuracy()
    axis, name = problem.params.get("axis", -1), problem.output.dtype_name
    unit = 2.0**-53 if name in ("float64", "complex128") else 2.0**-24

    def slack(expected: Array, *inputs: Array) -> Array:
        terms = math.prod(np.abs(x.astype(np.result_type(x, np.float64))) for x in inputs)
        sums = np.sum(terms, axis).reshape(np.shape(expected))
        length = np.size(terms) / sums.size if np.size(terms) else 1
        bound = (32 + math.log2(length)) * unit * sums
        return np.asarray(bound / length if problem.operator == "mean" else bound)

    return Accuracy(1, slack)


def _total(x: Array, dtype: str) -> Array:
    """Sum the last axis of x, as terms of `dtype`. Floats are added in float64 or complex128."""
    if dtype in (*INTEGERS, "bool"):
        return np.asarray(x.sum(-1, dtype))
    if dtype not in FLOATS:
        x = x.astype(dtype, copy=False)
    elif dtype != "float64" or name_of(x.dtype) in FLOATS:  # NumPy widens integers as it adds
        x = convert(x, dtypes.resolve(dtype))
    wide = np.float64 if dtype in FLOATS else np.complex128
    # NumPy's sum is pairwise only along a contiguous axis, so any other is halved here.
    while x.dtype == wide and x.shape[-1] > _MAX_TERMS_IN_ORDER and abs(x.strides[-1]) > x.itemsize:
        half = x.shape[-1] // 2
        x, odd = x[..., :half] + x[..., half : 2 * half], x[..., 2 * half :]
        x[..., : odd.shape[-1]] += odd
    return np.asarray(x.sum(-1, wide))


def _rounded(values: Array, dtype: str) -> Array:
    kind = dtypes.resolve(dtype)
    return convert(np.asarray(values), kind) if dtype in FLOATS else np.asarray(values).astype(kind)


_SUMMING: dict[str, Any] = {
    "signature": "(n)->()",
    "accuracy": _sum_accuracy,
    "cases": _cases,
    "params": {"dtype": as_optional_dtype},
    "scalars": True,
}


@operator("sum", functools.partial(_infer_sum, _sum_dtype), **_SUMMING)
def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The sum over these axes, or all. Integers give 64 bits, and 16-bit floats add in float32.

    With a `dtype`, the terms are converted to it first. Integer sums are exact as far as 64 bits
    go.
    """
    name = dtype or _sum_dtype(name_of(x.dtype))
    return _rounded(_total(x, name), name)


@operator("mean", functools.partial(_infer_sum, _mean_dtype), **_SUMMING)
def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The sum over the number of its terms. Integers give float64, and no terms give NaN.

    With a `dtype`, the terms are converted to it first. The mean of 64-bit integers is that of
    their float64 values.
    """
    name = dtype or _mean_dtype(name_of(x.dtype))
    is_exact = dtype is None and x.dtype.kind in "iub" and x.itemsize < 8
    return _rounded(_total(x, "int64" if is_exact else name) / x.shape[-1], name)


def _infer_extreme(x: TensorInfo, axis: Axes, **_: object) -> DType:
    require_dtype(x, REAL)
    if _length(x, axis) == 0:
        raise ValidationError(f"there are no elements to choose from; given {x} and axis={axis}")
    return shared_plain_dtype(x)


def _infer_position(x: TensorInfo, axis: Axes, **_: object) -> DType:
    if isinstance(axis, tuple):
        raise ValidationError(f"wanted one axis, or None for all; given axis={axis}")
    _infer_extreme(x, axis)
    return np.dtype(np.intp)


def _comparable(x: Array) -> Array:
    """Widen 16-bit floats, which NumPy compares slowly, and of which ml_dtypes loses a NaN."""
    return x.astype(np.float32) if name_of(x.dtype) in HALF_FLOATS else x


_CHOOSING: dict[str, Any] = {"signature": "(n)->()", "accuracy": Accuracy(), "scalars": True}


@operator("max", _infer_extreme, cases=_cases, **_CHOOSING)
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The highest value over these axes, or all; NaN if there is one."""
    return _comparable(x).max(-1).astype(x.dtype)


@operator("min", _infer_extreme, cases=_cases, **_CHOOSING)
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    """The lowest value over these axes, or all; NaN if there is one."""
    return _comparable(x).min(-1).astype(x.dtype)


@operator("argmax", _infer_position, cases=functools.partial(_cases, False), **_CHOOSING)
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The first position of the highest value, or of a NaN. With no axis, it counts in C order."""
    return _comparable(x).argmax(-1)


@operator("argmin", _infer_position, cases=functools.partial(_cases, False), **_CHOOSING)
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """The first position of the lowest value, or of a NaN. With no axis, it counts in C order."""
    return _comparable(x).argmin(-1)


def _infer_vecdot(a: TensorInfo, b: TensorInfo, dtype: str | None) -> DType:
    for x in (a, b):
        require_dtype(x, (*FLOATS, *BYTES))
        shared_plain_dtype(x)
    if {a.dtype_name, b.dtype_name} <= set(BYTES):
        require_exact_depth(a.shape[-1], a, b)
        choices = ["int32"]
    else:
        name = name_of(shared_plain_dtype(a, b))
        choices = [name, "float32"] if name in HALF_FLOATS else [name]
    if dtype not in (None, *choices):
        raise ValidationError(f"dtype must be {' or '.join(choices)}; given {dtype}")
    return dtypes.resolve(dtype or choices[0])


@operator(
    "vecdot",
    _infer_vecdot,
    signature="(n),(n)->()",
    accuracy=_sum_accuracy,
    cases=functools.partial(row_cases, ["float32", "float16", "int8", "uint8"], inputs=2),
    params={"dtype": as_optional_dtype},
    numbers="beside",
    scalars=True,
)
def vecdot(a: Any, b: Any, dtype: Any = None) -> Any:
    """Σ a·b over the last axis. 8-bit integers, in any mix, give the exact int32.

    A length at which that could overflow is refused. `dtype="float32"` keeps the sum of 16-bit
    floats unrounded.
    """
    name = name_of(a.dtype)
    if name in BYTES:
        return np.einsum("...n,...n", a, b, dtype=np.int32)
    if name == "float64":
        return _total(a * b, name)
    total = np.einsum("...n,...n", _comparable(a), _comparable(b), dtype=np.float64)
    return _rounded(total, dtype or name)


def _infer_top_k(x: TensorInfo, k: int, axis: Axes, largest: bool) -> tuple[DType, DType]:
    require_dtype(x, (*FLOATS, *INTEGERS))
    if not isinstance(axis, int):
        raise ValidationError(f"wanted one axis; given axis={axis}")
    if (length := _length(x, axis)) is not None and k > length:
        raise ValidationError(f"k must be at most the axis's length, {length}; given {k}")
    return shared_plain_dtype(x), np.dtype(np.int64)


def _top_k_case(name: str, rows: int, n: int, k: int) -> Case:
    return Case(TensorInfo((rows, n), name), k=k if k < n else n)


def _top_k_cases() -> Iterator[Case]:
    yield Case(TensorInfo((None, None), "float32"), k=1)
    for name in dtypes.available((*dtypes.FLOATS, *dtypes.INTEGERS)):
        yield Resizable(functools.partial(_top_k_case, name), rows=5, n=150, k=(3, 131))
    yield Case(TensorInfo((None, None), "float32"), k=2, axis=0)
    yield Case(TensorInfo((37, 9), "float32"), k=3)
    yield Case(TensorInfo((2, 700), "float32"), k=40, largest=False)
    yield Case(TensorInfo((2, 300), "int8"), k=300)
    yield Case(TensorInfo((2, 70), "float64"), k=5)


@operator(
    "top_k",
    _infer_top_k,
    signature="(n)->(k),(k)",
    accuracy=Accuracy(signed_zeros=True),
    cases=_top_k_cases,
    params={
        "k": functools.partial(as_count, "k"),
        "largest": functools.partial(as_flag, "largest"),
    },
)
def top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> Any:
    """(values, indices) of the k largest or smallest along an axis, in order.

    Among equals the lower index is first, and NaN counts as the largest.
    """
    values = _comparable(x)
    # Selecting the k-th first leaves little to sort.
    place = x.shape[-1] - k if largest else k - 1
    bound = np.partition(values, place)[..., place, None]
    is_nan, bound_is_nan = values != values, bound != bound
    if largest:
        beats = (values > bound) | (is_nan & ~bound_is_nan)
    else:
        beats = (values < bound) | (~is_nan & bound_is_nan)
    ties = (values == bound) | (is_nan & bound_is_nan)
    wanted = k - np.count_nonzero(beats, axis=-1, keepdims=True)
    if (np.count_nonzero(ties, axis=-1, keepdims=True) > wanted).any():
        ties &= ties.cumsum(-1) <= wanted
    indices = (np.flatnonzero(beats | ties) % x.shape[-1]).reshape(*x.shape[:-1], k)
    step = -1 if largest else 1  # a stable sort of the reverse, reversed, keeps equals in order
    indices = indices[..., ::step]
    order = np.take_along_axis(values, indices, -1).argsort(kind="stable")[..., ::step]
    indices = np.take_along_axis(indices, order, -1)
    return np.take_along_axis(x, indices, -1), indices
