"""NumPy's functions and methods that are not steps of the table: moves, products and scans.

Each takes the emitter, and then those arguments of NumPy's function that native code supports.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.codegen.control import Variable
from ukernel.codegen.memory import Index
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import is_known
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import creation, indexing, kernels, steps
from ukernel.fusion.loops.arrays.creation import (
    an_array,
    as_length,
    axis_of,
    common_shape,
    in_memory,
    initialize,
    new_array,
    sizes_of,
)
from ukernel.fusion.loops.arrays.indexing import EVERYTHING
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.values import (
    NONE,
    AnyArray,
    ArrayView,
    Elementwise,
    Items,
    LoopValue,
    Opaque,
    Scalar,
    SliceOf,
    Unsupported,
    described,
    is_none,
    literal,
    long_axes,
    normal_order,
    rearranged,
    size_as_int,
)


def transposed(emitter: Emitter, a: LoopValue, /) -> ArrayView:
    """`a.T`."""
    x = in_memory(emitter, a)
    return replace(rearranged(x, range(len(x.shape))[::-1]), is_view=1)  # type: ignore[no-any-return]


def _flip(emitter: Emitter, m: LoopValue, axis: LoopValue = NONE) -> ArrayView:
    x = in_memory(emitter, m)
    backwards = SliceOf(NONE, NONE, literal(emitter.fn, -1))
    if is_none(axis):
        return indexing.view(emitter, x, [backwards] * len(x.shape))
    return indexing.view(
        emitter, x, [*[EVERYTHING] * axis_of(emitter, axis, len(x.shape)), backwards]
    )


def _reshape(emitter: Emitter, a: LoopValue, /, *shape: LoopValue) -> ArrayView:
    x = in_memory(emitter, a)
    if not x.is_dense or long_axes(x) != sorted(long_axes(x)) or not shape:
        raise Unsupported("reshaping an array that may not be C-contiguous")
    sizes = sizes_of(emitter, shape[0] if len(shape) == 1 else Items(shape))
    total = emitter.count_of(x.shape)
    given = [as_length(emitter, size) for size in sizes if size.known != -1]
    product = emitter.count_of(given)
    if len(given) < len(sizes) - 1 or not 0 < len(sizes) <= len(x.shape) + 2 <= 6:
        raise Unsupported("this shape")
    if len(given) < len(sizes):
        emitter.guard(product > 0, "a size that cannot be inferred")
        inferred = total if is_known(product, 1) else emitter.word(total) // product
        given.insert([size.known for size in sizes].index(-1), inferred)
    emitter.equal_sizes(emitter.count_of(given), total)
    strides = tuple(math.prod(given[k + 1 :], start=x.dtype.itemsize) for k in range(len(given)))
    order = tuple(range(len(given)))
    return replace(x, shape=tuple(given), strides=strides, order=order, is_view=1)


def _ravel(emitter: Emitter, a: LoopValue, /) -> ArrayView:
    return _reshape(emitter, a, literal(emitter.fn, -1))


def _part_along(x: ArrayView, axis: int, start: Index, count: Index) -> ArrayView:
    """A range of an axis, which is known to be within it."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    data = x.data + start * x.strides[axis]
    is_dense = x.is_dense and long_axes(x)[:1] == [axis]
    order = normal_order(x.order, shape) if is_known(count, 1) else x.order
    return replace(x, data=data, shape=shape, order=order, is_dense=is_dense)


def _roll(emitter: Emitter, a: LoopValue, shift: LoopValue, axis: LoopValue = NONE) -> ArrayView:
    x = in_memory(emitter, a)
    along, out = axis_of(emitter, axis, len(x.shape)), creation.empty_like(emitter, x)
    length = x.shape[along]
    if is_known(length, 1):
        kernels.fill(emitter, out, x)
        return out
    moved = scalars.remainder(scalars.as_index(emitter, shift).vec, emitter.word(length))
    for sink, source, count in ((moved, 0, length - moved), (0, length - moved, moved)):
        pieces = _part_along(out, along, sink, count), _part_along(x, along, source, count)
        kernels.fill(emitter, *pieces)
    return replace(out, is_view=1) if is_none(axis) else out  # NumPy then reshapes its result


def _diff(emitter: Emitter, a: LoopValue, *, axis: LoopValue = Opaque(-1)) -> LoopValue:  # noqa: B008
    x = in_memory(emitter, a)
    along = axis_of(emitter, axis, len(x.shape))
    emitter.guard(x.shape[along] > 1, "the differences of one element")
    later, earlier = (_part_along(x, along, start, x.shape[along] - 1) for start in (1, 0))
    function = np.not_equal if x.dtype.kind == "b" else np.subtract
    return steps.step(emitter, function, later, earlier)  # type: ignore[no-any-return]


def _arrays_in_c_order(emitter: Emitter, arrays: LoopValue) -> Iterator[AnyArray]:
    if not isinstance(arrays, Items) or not arrays.items:
        raise Unsupported(f"joining {described(arrays)}")
    for x in (creation.asarray(emitter, item) for item in arrays.items):
        if list(x.order) != sorted(x.order):
            raise Unsupported("joining arrays that are not in C order")
        yield x


def _concatenate(emitter: Emitter, arrays: LoopValue, /, axis: LoopValue = Opaque(0)) -> ArrayView:  # noqa: B008
    parts = list(_arrays_in_c_order(emitter, arrays))
    along = axis_of(emitter, axis, len(parts[0].shape))
    shape = common_shape(emitter, [(*x.shape[:along], 0, *x.shape[along + 1 :]) for x in parts])
    shape[along] = sum(x.shape[along] for x in parts)
    out = new_array(emitter, np.result_type(*(x.dtype for x in parts)), shape)
    start: Index = 0
    for x in parts:
        initialize(emitter, _part_along(out, along, start, x.shape[along]), x)
        start += x.shape[along]
    return out


def _stack(emitter: Emitter, arrays: LoopValue, axis: LoopValue = Opaque(0)) -> ArrayView:  # noqa: B008
    parts = list(_arrays_in_c_order(emitter, arrays))
    rank = len(common_shape(emitter, [x.shape for x in parts]))
    along = axis_of(emitter, axis, rank + 1)
    axes = [*range(along), None, *range(along, rank)]
    return _concatenate(emitter, Items(tuple(rearranged(x, axes) for x in parts)), Opaque(along))


def _dot(emitter: Emitter, a: LoopValue, b: LoopValue, /) -> LoopValue:
    """A product of vectors and matrices, as a sum over a broadcast product."""
    left, right = an_array(a), an_array(b)
    if max(len(left.shape), len(right.shape)) > 2:
        raise Unsupported("a product of arrays with over two axes")
    emitter.equal_sizes(left.shape[-1], right.shape[0])
    axis = len(left.shape) - 1
    if len(right.shape) == 2:
        left = rearranged(left, [*range(len(left.shape)), None])
    terms: Elementwise = steps.step(emitter, np.multiply, left, right)
    terms = replace(terms, order=tuple(range(len(terms.shape))))
    result = steps.step(emitter, np.sum, terms, axis=axis, dtype=terms.dtype)
    return (
        result if isinstance(result, Scalar) else steps.in_order(result, range(len(result.shape)))
    )


def _cross(emitter: Emitter, a: LoopValue, b: LoopValue) -> LoopValue:
    """The cross product of two vectors of three floats."""
    x, y = in_memory(emitter, a), in_memory(emitter, b)
    if len(x.shape) > 1 or len(y.shape) > 1 or x.dtype != y.dtype or x.dtype.kind != "f":
        raise Unsupported("np.cross of anything but two vectors of one floating-point dtype")
    for vector in (x, y):
        emitter.equal_sizes(vector.shape[0], 3)
    p, q = ([kernels.element(vector, [k])[0] for k in range(3)] for vector in (x, y))
    parts = (p[k - 2] * q[k - 1] - p[k - 1] * q[k - 2] for k in range(3))
    items = Items(tuple(Scalar(x.dtype.type, (part,)) for part in parts))
    return creation.array_of_items(emitter, items, x.dtype)


def _diagonal_of(emitter: Emitter, x: ArrayView) -> ArrayView:
    if len(x.shape) != 2:
        raise Unsupported(f"the diagonal of {described(x)}")
    shape = (at_most(emitter.word(x.shape[0]), x.shape[1]),)
    return replace(x, shape=shape, strides=(sum(x.strides),), order=(0,), is_dense=False, is_view=1)


def _diag(emitter: Emitter, v: LoopValue) -> ArrayView:
    x = in_memory(emitter, v)
    if len(x.shape) != 1:
        return replace(_diagonal_of(emitter, x), is_writeable=False)
    size, zero = size_as_int(emitter.fn, x.shape[0]), literal(emitter.fn, 0)
    out = creation.full(emitter, Items((size, size)), zero, Opaque(x.dtype))
    kernels.fill(emitter, _diagonal_of(emitter, out), x)
    return out


def _trace(emitter: Emitter, a: LoopValue, /) -> LoopValue:
    return steps.step(emitter, np.sum, _diagonal_of(emitter, in_memory(emitter, a)))  # type: ignore[no-any-return]


def _flatten(emitter: Emitter, a: LoopValue, /) -> ArrayView:
    flat = _ravel(emitter, creation.copy_in_c_order(emitter, a))
    return kernels.copy_of(emitter, flat, [0])


def _outer(emitter: Emitter, a: LoopValue, b: LoopValue) -> LoopValue:
    column, row = an_array(a), an_array(b)
    if len(column.shape) > 1 or len(row.shape) > 1:
        raise Unsupported("an outer product of matrices")
    return steps.step(emitter, np.multiply, rearranged(column, [0, None]), row)  # type: ignore[no-any-return]


def _scan(function: Callable[..., Any], ufunc: np.ufunc) -> Callable[..., ArrayView]:
    def scan(emitter: Emitter, a: LoopValue, axis: LoopValue = NONE) -> ArrayView:
        x = an_array(a)
        along, dtype = axis_of(emitter, axis, len(x.shape)), function(np.ones(1, x.dtype)).dtype
        x = steps.as_dtype(emitter, x, dtype)
        out = emitter.allocate(dtype, x.shape, x.order)
        emitter.charge(emitter.count_of(x.shape))
        emitter.guard(x.shape[along] > 0, "a scan of no elements")
        others = [each for each in x.order if each != along]
        for index in kernels.positions(emitter, x.shape, others):
            totals = [Variable(part) for part in kernels.element(x, index)]
            kernels.set_element(out, index, [total.value for total in totals])
            for index[along] in kernels.counted(emitter, x.shape[along], start=1):  # noqa: B020
                old = Scalar(dtype.type, tuple(total.value for total in totals))
                new = steps.step(emitter, ufunc, old, Scalar(dtype.type, kernels.element(x, index)))
                kernels.set_element(out, index, new.parts)
                for total, part in zip(totals, new.parts, strict=True):
                    total.value = part
        return out

    return scan


def _nonzero(emitter: Emitter, a: LoopValue, /) -> Items:
    # NumPy's results are views of one array.
    return Items(tuple(replace(x, is_view=1) for x in indexing.nonzero(emitter, an_array(a))))


def complex_part(which: int) -> Callable[..., LoopValue]:
    """The function that gives `x.real` (0) or `x.imag` (1)."""

    def part_of(emitter: Emitter, x: LoopValue, /) -> LoopValue:
        x = kernels.materialized(emitter, x)
        if isinstance(x, Scalar) and x.type is complex:
            return Scalar(float, (x.parts[which],))
        if isinstance(x, Scalar | ArrayView) and x.dtype.kind == "c":
            return kernels.part(x, which)  # type: ignore[no-any-return]
        if isinstance(x, Scalar) and x.type is not bool:
            zero = scalars.cast_scalar(emitter, literal(emitter.fn, 0), x.dtype)
            return Scalar(x.type, zero.parts) if which else x
        raise Unsupported(f"a part of {described(x)}")

    return part_of


def _conjugate(emitter: Emitter, x: AnyArray) -> LoopValue:
    """The method gives a real array itself."""
    return steps.step(emitter, np.conjugate, x) if x.dtype.kind == "c" else x


def fill(emitter: Emitter, a: LoopValue, value: LoopValue, /) -> None:
    """`a.fill(value)`."""
    if isinstance(value, AnyArray):
        raise Unsupported("filling with an array")
    indexing.assign(emitter, in_memory(emitter, a), value)


def at(
    ufunc: np.ufunc, emitter: Emitter, a: LoopValue, indices: LoopValue, b: LoopValue, /
) -> None:
    """`ufunc.at`, where the operation is done in the array's own dtype."""
    x = in_memory(emitter, a)
    key = indices.items if isinstance(indices, Items) and not indices.is_list else [indices]
    is_in_its_dtype = (
        isinstance(b, Scalar | AnyArray) and np.result_type(x.dtype, b.dtype) == x.dtype
    )
    is_a_count = isinstance(b, Scalar) and b.type is int and x.dtype.kind in "iu"
    if not (is_in_its_dtype or is_a_count) or not any(isinstance(y, AnyArray) for y in key):
        raise Unsupported(f"{ufunc.__name__}.at with these arguments")
    indexing.scatter(emitter, x, key, b, ufunc)


def check_update(out: ArrayView, result: LoopValue) -> None:
    """Check that an array can take the result of a ufunc, as `out=` and `+=` need."""
    if not isinstance(result, AnyArray) or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise Unsupported(f"updating {described(out)} in place with {described(result)}")


def attribute(emitter: Emitter, x: AnyArray, name: str) -> LoopValue:
    """An array's attribute that is no method."""
    if name == "shape":
        return Items(tuple(size_as_int(emitter.fn, size) for size in x.shape))
    if name == "size":
        sizes = (size_as_int(emitter.fn, size) for size in x.shape)
        return functools.reduce(functools.partial(scalars.python_arithmetic, emitter, "mul"), sizes)
    if name in ("ndim", "itemsize"):
        return literal(emitter.fn, len(x.shape) if name == "ndim" else x.dtype.itemsize)
    if name == "dtype":
        return Opaque(np.dtype(x.dtype.type))
    if name in _VIEWS:
        return _VIEWS[name](emitter, x)
    raise Unsupported(f"an array's .{name}", is_final=True)


_VIEWS: dict[str, Callable[..., LoopValue]] = {
    "T": transposed,
    "real": complex_part(0),
    "imag": complex_part(1),
}

#: By NumPy's function.
ARRAY_FUNCTIONS: dict[Any, Callable[..., LoopValue]] = {
    np.empty: creation.empty,
    np.zeros: creation.filled_with(0.0),
    np.ones: creation.filled_with(1.0),
    np.full: creation.full,
    np.empty_like: creation.empty_like,
    np.eye: creation.eye,
    np.identity: creation.eye,
    np.arange: creation.arange,
    np.array: creation.array,
    np.asarray: creation.asarray,
    np.copy: creation.copy,
    np.transpose: transposed,
    np.flip: _flip,
    np.reshape: lambda emitter, a, shape, /: _reshape(emitter, a, shape),
    np.ravel: _ravel,
    np.roll: _roll,
    np.diff: _diff,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.dot: _dot,
    np.matmul: _dot,
    np.outer: _outer,
    np.cross: _cross,
    np.diag: _diag,
    np.trace: _trace,
    np.cumsum: _scan(np.cumsum, np.add),
    np.cumprod: _scan(np.cumprod, np.multiply),
    np.nonzero: _nonzero,
    np.where: _nonzero,
    np.real: _VIEWS["real"],
    np.imag: _VIEWS["imag"],
}

#: By the name of an array's method.
ARRAY_METHODS: dict[str, Callable[..., LoopValue]] = {
    "transpose": transposed,
    "ravel": _ravel,
    "flatten": _flatten,
    "trace": _trace,
    "dot": _dot,
    "cumsum": ARRAY_FUNCTIONS[np.cumsum],
    "cumprod": ARRAY_FUNCTIONS[np.cumprod],
    "nonzero": _nonzero,
    "copy": creation.copy_in_c_order,
    "reshape": _reshape,
    "conj": _conjugate,
}
