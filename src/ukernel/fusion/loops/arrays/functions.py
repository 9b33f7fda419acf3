"""NumPy's functions and methods that are not steps of the table: products, scans and comparisons.

Each takes the emitter, and then those arguments of NumPy's function that native code supports.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.codegen.control import Variable
from ukernel.codegen.operations import at_least, at_most
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import creation, indexing, kernels, masks, moves, steps
from ukernel.fusion.loops.arrays.creation import (
    an_array,
    axis_of,
    common_shape,
    in_memory,
)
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
    Unsupported,
    described,
    is_none,
    literal,
    rearranged,
    size_as_int,
)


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


def fill_diagonal(emitter: Emitter, a: LoopValue, value: LoopValue, /) -> None:
    """`np.fill_diagonal`, with a number of the array's own kind."""
    x = in_memory(emitter, a)
    if not isinstance(value, Scalar) or not np.can_cast(value.dtype, x.dtype, "same_kind"):
        raise Unsupported("np.fill_diagonal with these arguments")
    indexing.assign(emitter, _diagonal_of(emitter, x), value)


def _average(emitter: Emitter, a: LoopValue, *, weights: LoopValue) -> LoopValue:
    x, w = an_array(a), in_memory(emitter, weights)
    if x.dtype != w.dtype or x.dtype.kind != "f":
        raise Unsupported("np.average of anything but floats of one dtype")
    common_shape(emitter, [x.shape, w.shape])
    total = steps.step(emitter, np.sum, w)
    emitter.guard(total.vec != 0)
    weighted = steps.step(emitter, np.sum, steps.operate(emitter, "mul", x, w))
    return steps.operate(emitter, "truediv", weighted, total)


def _trace(emitter: Emitter, a: LoopValue, /) -> LoopValue:
    return steps.step(emitter, np.sum, _diagonal_of(emitter, in_memory(emitter, a)))  # type: ignore[no-any-return]


def outer(ufunc: np.ufunc, emitter: Emitter, a: LoopValue, b: LoopValue) -> LoopValue:
    """`ufunc.outer`, of two vectors."""
    column, row = an_array(a), an_array(b)
    if len(column.shape) > 1 or len(row.shape) > 1:
        raise Unsupported("an outer product of matrices")
    return steps.step(emitter, ufunc, rearranged(column, [0, None]), row)  # type: ignore[no-any-return]


def _triangle(keeps: np.ufunc) -> Callable[..., LoopValue]:
    """`np.triu` or `np.tril`, which keep an element by comparing its diagonal's number with k."""

    def triangle(emitter: Emitter, m: LoopValue, k: LoopValue | int = 0) -> LoopValue:
        x = an_array(m)
        if len(x.shape) != 2:
            raise Unsupported(f"a triangle of {described(x)}")
        rows, columns = (creation.arange(emitter, size_as_int(emitter.fn, n)) for n in x.shape)
        diagonals = steps.step(emitter, np.subtract, columns, rearranged(rows, [0, None]))
        bound = k if isinstance(k, int) else scalars.as_index(emitter, k)
        zero = scalars.cast_scalar(emitter, literal(emitter.fn, 0), x.dtype)
        return steps.step(emitter, np.where, steps.step(emitter, keeps, diagonals, bound), x, zero)  # type: ignore[no-any-return]

    return triangle


def _isclose(
    emitter: Emitter,
    a: LoopValue,
    b: LoopValue,
    rtol: LoopValue | float = 1e-5,
    atol: LoopValue | float = 1e-8,
) -> LoopValue:
    operate = functools.partial(steps.operate, emitter)
    relative, absolute, zero = (
        literal(emitter.fn, x) if isinstance(x, float) else x for x in (rtol, atol, 0.0)
    )
    b = operate("add", b, zero)  # so that it is no integer
    bound = operate("add", absolute, operate("mul", relative, operate("abs", b)))
    is_near = steps.step(emitter, np.less_equal, operate("abs", operate("sub", a, b)), bound)
    is_near = operate("and", is_near, steps.step(emitter, np.isfinite, b))
    return operate("or", is_near, operate("eq", a, b))


def _all(emitter: Emitter, tests: LoopValue) -> Scalar:
    """Whether all are true, as Python's bool."""
    is_true = steps.step(emitter, np.all, tests) if isinstance(tests, AnyArray) else tests
    return scalars.as_bool(emitter, scalars.truth(emitter, is_true))


@functools.wraps(_isclose)
def _allclose(emitter: Emitter, *args: LoopValue, **tolerances: LoopValue) -> Scalar:
    return _all(emitter, _isclose(emitter, *args, **tolerances))


def _array_equal(emitter: Emitter, a1: LoopValue, a2: LoopValue) -> Scalar:
    common_shape(emitter, [an_array(a1).shape, an_array(a2).shape])
    return _all(emitter, steps.operate(emitter, "eq", a1, a2))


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


def _bincount(
    emitter: Emitter, x: LoopValue, /, weights: LoopValue = NONE, minlength: LoopValue | None = None
) -> ArrayView:
    bins = in_memory(emitter, x)
    terms = None if is_none(weights) else an_array(weights)
    is_real = terms is None or terms.dtype.kind != "c"
    if len(bins.shape) != 1 or not np.can_cast(bins.dtype, np.int64) or not is_real:
        raise Unsupported("np.bincount with these arguments")
    (count,) = common_shape(emitter, [bins.shape, (terms or bins).shape])
    low, high = (scalars.as_index(emitter, steps.step(emitter, f, bins)) for f in (np.min, np.max))
    emitter.guard(low.vec >= 0)
    last = emitter.word(creation.as_length(emitter, high))
    least = literal(emitter.fn, 0) if minlength is None else scalars.as_index(emitter, minlength)
    size = size_as_int(emitter.fn, at_least(last + 1, creation.as_length(emitter, least)))
    dtype = np.dtype(np.int64 if terms is None else np.float64)
    out = creation.full(emitter, size, literal(emitter.fn, 0), Opaque(dtype))
    for k in kernels.counted(emitter, count):
        # Another thread may have changed the bins since they were checked.
        place = at_most(kernels.element(bins, [k])[0].wrap("uint64"), last.view("uint64"))
        index = [place.view("int64")]
        term = 1 if terms is None else kernels.element(terms, [k])[0].to("float64")
        kernels.set_element(out, index, [kernels.element(out, index)[0] + term])
    return out


def _nonzero(emitter: Emitter, a: LoopValue, /) -> Items:
    # NumPy's results are views of one array.
    return Items(tuple(replace(x, is_view=1) for x in masks.nonzero(emitter, an_array(a))))


def _flatnonzero(emitter: Emitter, a: LoopValue) -> LoopValue:
    return _nonzero(emitter, a if len(an_array(a).shape) == 1 else moves.flatten(emitter, a)).items[
        0
    ]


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
    "T": moves.transposed,
    "real": complex_part(0),
    "imag": complex_part(1),
}

#: By NumPy's function.
ARRAY_FUNCTIONS: dict[Any, Callable[..., LoopValue]] = {
    np.empty: creation.empty,
    np.ndarray: creation.empty,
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
    np.transpose: moves.transposed,
    np.flip: moves.flip,
    np.reshape: lambda emitter, a, shape, /: moves.reshape(emitter, a, shape),
    np.ravel: moves.ravel,
    np.roll: moves.roll,
    np.diff: moves.diff,
    np.gradient: moves.gradient,
    np.pad: moves.pad,
    np.append: moves.append,
    np.average: _average,
    np.concatenate: moves.concatenate,
    np.stack: moves.stack,
    np.hstack: moves.joining(vectors=(moves.concatenate, 0), others=1),
    np.vstack: moves.joining(vectors=(moves.stack, 0), others=0),
    np.column_stack: moves.joining(vectors=(moves.stack, 1), others=1),
    np.dot: _dot,
    np.matmul: _dot,
    np.outer: functools.partial(outer, np.multiply),
    np.triu: _triangle(np.greater_equal),
    np.tril: _triangle(np.less_equal),
    np.isclose: _isclose,
    np.allclose: _allclose,
    np.array_equal: _array_equal,
    np.flatnonzero: _flatnonzero,
    np.shape: lambda emitter, a: attribute(emitter, an_array(a), "shape"),
    np.size: lambda emitter, a: attribute(emitter, an_array(a), "size"),
    np.cross: _cross,
    np.diag: _diag,
    np.trace: _trace,
    np.bincount: _bincount,
    np.cumsum: _scan(np.cumsum, np.add),
    np.cumprod: _scan(np.cumprod, np.multiply),
    np.nonzero: _nonzero,
    np.where: _nonzero,
    np.real: _VIEWS["real"],
    np.imag: _VIEWS["imag"],
}

#: By the name of an array's method.
ARRAY_METHODS: dict[str, Callable[..., LoopValue]] = {
    "transpose": moves.transposed,
    "ravel": moves.ravel,
    "flatten": moves.flatten,
    "trace": _trace,
    "dot": _dot,
    "cumsum": ARRAY_FUNCTIONS[np.cumsum],
    "cumprod": ARRAY_FUNCTIONS[np.cumprod],
    "nonzero": _nonzero,
    "copy": creation.copy_in_c_order,
    "reshape": moves.reshape,
    "conj": _conjugate,
}
