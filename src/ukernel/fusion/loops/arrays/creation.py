"""NumPy's functions that make arrays.

Each takes the emitter, and then those arguments of NumPy's function that native code supports.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.codegen.memory import Index
from ukernel.codegen.operations import at_least
from ukernel.core.dtypes import DType
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import indexing, kernels, steps
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.joins import with_type
from ukernel.fusion.loops.values import (
    MAX_LENGTH,
    NONE,
    NUMPY_NUMBERS,
    AnyArray,
    ArrayView,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    Scalar,
    Unsupported,
    described,
    is_none,
    literal,
)


def an_array(value: LoopValue) -> AnyArray:
    """A value that must be an array."""
    if not isinstance(value, AnyArray):
        raise Unsupported(f"{described(value)} where an array is needed")
    return value


def in_memory(emitter: Emitter, value: LoopValue) -> ArrayView:
    """A value that must be an array, computed if it has not been."""
    result: ArrayView = kernels.materialized(emitter, an_array(value))
    return result


def _dtype(emitter: Emitter, given: LoopValue, default: Any) -> DType:
    try:
        dtype: DType = np.dtype(default if is_none(given) else emitter.inputs.pinned(given))
    except TypeError:
        raise Unsupported("a dtype that NumPy does not know") from None
    if dtype.type not in NUMPY_NUMBERS or not dtype.isnative:
        raise Unsupported(f"an array of {dtype}")
    return dtype


def axis_of(emitter: Emitter, given: LoopValue, rank: int) -> int:
    """An axis. If none is given, there must be only one."""
    axis = 0 if is_none(given) and rank == 1 else emitter.inputs.pinned(given)
    if type(axis) is not int or not -rank <= axis < rank:
        raise Unsupported(f"axis={axis} for {rank} axes")
    return axis % rank


def sizes_of(emitter: Emitter, shape: LoopValue) -> list[Scalar]:
    """The ints of a shape, which may be a single one."""
    entries = shape.items if isinstance(shape, Items) else [shape]
    return [scalars.as_index(emitter, entry) for entry in entries]


def as_length(emitter: Emitter, size: Scalar) -> Index:
    """An int as the length of a new axis."""
    if isinstance(size.known, int):
        emitter.guard(0 <= size.known < MAX_LENGTH, "a negative or huge size")
        return size.known
    emitter.guard(size.vec.view("uint64") < MAX_LENGTH)
    return size.vec


def new_array(emitter: Emitter, dtype: DType, shape: Sequence[Index]) -> ArrayView:
    """A new array in C order."""
    return emitter.allocate(dtype, shape, range(len(shape)))


def empty(emitter: Emitter, shape: LoopValue, dtype: LoopValue = NONE) -> ArrayView:
    """`np.empty`."""
    sizes = [as_length(emitter, size) for size in sizes_of(emitter, shape)]
    return new_array(emitter, _dtype(emitter, dtype, float), sizes)


def full(
    emitter: Emitter, shape: LoopValue, fill_value: LoopValue, dtype: LoopValue = NONE
) -> ArrayView:
    """`np.full`."""
    number = scalars.as_scalar(fill_value, "np.full")
    out = empty(emitter, shape, Opaque(_dtype(emitter, dtype, number.dtype)))
    kernels.fill(emitter, out, scalars.cast_scalar(emitter, number, out.dtype))
    return out


def filled_with(number: float) -> Callable[..., ArrayView]:
    """`np.zeros` or `np.ones`."""

    def make(emitter: Emitter, shape: LoopValue, dtype: LoopValue = NONE) -> ArrayView:
        return full(emitter, shape, literal(emitter.fn, number), dtype)

    return make


def empty_like(emitter: Emitter, prototype: LoopValue, /, dtype: LoopValue = NONE) -> ArrayView:
    """`np.empty_like`."""
    x = an_array(prototype)
    return emitter.allocate(_dtype(emitter, dtype, x.dtype), x.shape, x.order)


def eye(emitter: Emitter, n: LoopValue, /, *, dtype: LoopValue = NONE) -> ArrayView:
    """`np.eye`."""
    out = full(emitter, Items((n, n)), literal(emitter.fn, 0.0), dtype)
    one = scalars.cast_scalar(emitter, literal(emitter.fn, 1), out.dtype)
    for position in kernels.counted(emitter, out.shape[0]):
        kernels.set_element(out, [position, position], one.parts)
    return out


def arange(emitter: Emitter, first: LoopValue, stop: LoopValue = NONE, /) -> ArrayView:
    """`np.arange`."""
    bounds = (literal(emitter.fn, 0), first) if is_none(stop) else (first, stop)
    if not all(isinstance(x, Scalar) and x.dtype == np.int64 for x in bounds):
        raise Unsupported("np.arange of anything but ints")
    start, end = (scalars.as_index(emitter, x) for x in bounds)
    span = at_least(scalars.python_arithmetic(emitter, "sub", end, start).vec, 0)
    out = new_array(emitter, np.dtype(np.int64), [span])
    for position in kernels.counted(emitter, span):
        kernels.set_element(out, [position], [start.vec + position])
    return out


def array_of_items(emitter: Emitter, items: Items, dtype: DType | None) -> ArrayView:
    """`np.array` of nested tuples or lists, of numbers or of arrays."""
    shape, leaves = [len(items.items)], list(items.items)
    while leaves and all(isinstance(x, Items) for x in leaves):
        rows = [x.items for x in leaves if isinstance(x, Items)]
        shape.append(functools.reduce(emitter.equal_sizes, map(len, rows)))  # type: ignore[arg-type]
        leaves = [x for row in rows for x in row]
    if not leaves or not all(isinstance(x, Scalar | Mixed | AnyArray) for x in leaves):
        raise Unsupported("an array of these items")
    if dtype is None:
        leaves, dtype = _with_one_dtype(emitter, leaves)
    inner = common_shape(emitter, [getattr(x, "shape", ()) for x in leaves])
    out = new_array(emitter, dtype, [*shape, *inner])
    for index, leaf in zip(np.ndindex(*shape), leaves, strict=True):
        key = [literal(emitter.fn, position) for position in index]
        initialize(emitter, indexing.view(emitter, out, key), leaf)
    return out


def _with_one_dtype(emitter: Emitter, leaves: list[Any]) -> tuple[list[Any], DType]:
    """The dtype that holds all of these. Where it depends on a mixed number, that is checked."""
    choices = [x.types if isinstance(x, Mixed) else (x.dtype,) for x in leaves]
    widest = np.result_type(*(each[-1] for each in choices))
    # It is the widest whatever the types are, if one leaf alone is enough to make it so.
    is_certain = any(all(np.dtype(kind) == widest for kind in each) for each in choices)
    if is_certain and widest == np.result_type(*(kind for each in choices for kind in each)):
        return leaves, widest
    return [with_type(emitter, x, x.types[-1]) if type(x) is Mixed else x for x in leaves], widest


def common_shape(emitter: Emitter, shapes: Sequence[Sequence[Index]]) -> list[Index]:
    """The shape that some arrays must all have."""
    if len(set(map(len, shapes))) > 1:
        raise Unsupported("arrays of different ranks")
    return [functools.reduce(emitter.equal_sizes, sizes) for sizes in zip(*shapes, strict=True)]


def initialize(emitter: Emitter, out: ArrayView, value: LoopValue) -> None:
    """Fill a part of a new array. That is no store, since Python cannot see the array yet."""
    if isinstance(value, AnyArray):
        kernels.fill(emitter, out, steps.as_dtype(emitter, value, out.dtype))
    else:
        kernels.set_element(out, [], scalars.converted_scalar(emitter, value, out.dtype).parts)


def asarray(emitter: Emitter, a: LoopValue, /, dtype: LoopValue = NONE) -> AnyArray:
    """`np.asarray`."""
    a = emitter.inputs.items_of(a) if isinstance(a, Opaque) else a
    if isinstance(a, Items):
        return array_of_items(emitter, a, None if is_none(dtype) else _dtype(emitter, dtype, None))
    x = an_array(a)
    return steps.as_dtype(emitter, x, _dtype(emitter, dtype, x.dtype))


def array(emitter: Emitter, a: LoopValue, /, dtype: LoopValue = NONE) -> AnyArray:
    """`np.array`."""
    result = asarray(emitter, a, dtype)
    return copy(emitter, result) if result is a else result


def copy(emitter: Emitter, a: LoopValue) -> AnyArray:
    """`np.copy`."""
    x = an_array(a)
    return steps.unchanged(x, x.shape)


def copy_in_c_order(emitter: Emitter, a: LoopValue, /) -> AnyArray:
    """The method `copy`."""
    result = copy(emitter, a)
    return steps.in_order(result, range(len(result.shape)))
