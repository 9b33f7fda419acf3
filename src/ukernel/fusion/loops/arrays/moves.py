"""NumPy's functions that rearrange and join arrays.

Each takes the emitter, and then those arguments of NumPy's function that native code supports.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ukernel.codegen.memory import Index
from ukernel.codegen.spans import is_known
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import creation, indexing, kernels, steps
from ukernel.fusion.loops.arrays.creation import (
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
    Items,
    LoopValue,
    Mixed,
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
)


def transposed(emitter: Emitter, a: LoopValue, /) -> ArrayView:
    """`a.T`."""
    x = in_memory(emitter, a)
    return replace(rearranged(x, range(len(x.shape))[::-1]), is_view=1)  # type: ignore[no-any-return]


def flip(emitter: Emitter, m: LoopValue, axis: LoopValue = NONE) -> ArrayView:
    """`np.flip`."""
    x = in_memory(emitter, m)
    backwards = SliceOf(NONE, NONE, literal(emitter.fn, -1))
    if is_none(axis):
        return indexing.view(emitter, x, [backwards] * len(x.shape))
    return indexing.view(
        emitter, x, [*[EVERYTHING] * axis_of(emitter, axis, len(x.shape)), backwards]
    )


def reshape(emitter: Emitter, a: LoopValue, /, *shape: LoopValue) -> ArrayView:
    """The method `reshape`, where it gives a view."""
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


def ravel(emitter: Emitter, a: LoopValue, /) -> ArrayView:
    """`np.ravel`, where it gives a view."""
    return reshape(emitter, a, literal(emitter.fn, -1))


def _part_along(x: ArrayView, axis: int, start: Index, count: Index) -> ArrayView:
    """A range of an axis, which is known to be within it."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    data = x.data + start * x.strides[axis]
    is_dense = x.is_dense and long_axes(x)[:1] == [axis]
    order = normal_order(x.order, shape) if is_known(count, 1) else x.order
    return replace(x, data=data, shape=shape, order=order, is_dense=is_dense)


def roll(emitter: Emitter, a: LoopValue, shift: LoopValue, axis: LoopValue = NONE) -> ArrayView:
    """`np.roll`."""
    if isinstance(axis, Items) and axis.items:
        shifts = shift.items if isinstance(shift, Items) else [shift] * len(axis.items)
        if len(shifts) != len(axis.items) or any(map(is_none, axis.items)):
            raise Unsupported("np.roll with these shifts and axes")
        for distance, each in zip(shifts, axis.items, strict=True):
            a = _roll_one_axis(emitter, a, distance, each)
        return in_memory(emitter, a)
    return _roll_one_axis(emitter, a, shift, axis)


def _roll_one_axis(emitter: Emitter, a: LoopValue, shift: LoopValue, axis: LoopValue) -> ArrayView:
    x = in_memory(emitter, a)
    along, out = axis_of(emitter, axis, len(x.shape)), creation.empty_like(emitter, x)
    length = x.shape[along]
    distance = scalars.as_index(emitter, shift).vec
    if is_known(length, 1):
        kernels.fill(emitter, out, x)
    else:
        moved = scalars.remainder(distance, emitter.word(length))
        for sink, source, count in ((moved, 0, length - moved), (0, length - moved, moved)):
            pieces = _part_along(out, along, sink, count), _part_along(x, along, source, count)
            kernels.fill(emitter, *pieces)
    return replace(out, is_view=1) if is_none(axis) else out  # NumPy then reshapes its result


def diff(emitter: Emitter, a: LoopValue, *, axis: LoopValue = Opaque(-1)) -> LoopValue:  # noqa: B008
    """`np.diff`, of the first order."""
    x = in_memory(emitter, a)
    along = axis_of(emitter, axis, len(x.shape))
    emitter.guard(x.shape[along] > 1, "the differences of one element")
    later, earlier = (_part_along(x, along, start, x.shape[along] - 1) for start in (1, 0))
    function = np.not_equal if x.dtype.kind == "b" else np.subtract
    return steps.step(emitter, function, later, earlier)  # type: ignore[no-any-return]


def gradient(
    emitter: Emitter, f: LoopValue, *spacing: LoopValue, axis: LoopValue = NONE
) -> LoopValue:
    """`np.gradient`, of floats with even spacing."""
    x = in_memory(emitter, f)
    axes = range(len(x.shape)) if is_none(axis) else [axis_of(emitter, axis, len(x.shape))]
    gaps = spacing * len(axes) if len(spacing) == 1 else spacing
    gaps = gaps or (literal(emitter.fn, 1.0),) * len(axes)
    if x.dtype.kind != "f" or len(gaps) != len(axes) or not all(map(_is_a_real, gaps)):
        raise Unsupported("np.gradient with these arguments")
    results = []
    for along, gap in zip(axes, gaps, strict=True):
        out, n = creation.empty_like(emitter, x), x.shape[along]
        emitter.guard(n > 2, "the gradient of under three elements")
        two_gaps = steps.operate(emitter, "mul", literal(emitter.fn, 2.0), gap)
        # Where each piece starts, its length, where its two terms start, and their distance.
        pieces = (1, n - 2, 2, 0, two_gaps), (0, 1, 1, 0, gap), (n - 1, 1, n - 1, n - 2, gap)
        for start, count, later, earlier, distance in pieces:
            terms = (_part_along(x, along, first, count) for first in (later, earlier))
            slope = steps.operate(
                emitter, "truediv", steps.operate(emitter, "sub", *terms), distance
            )
            initialize(emitter, _part_along(out, along, start, count), slope)
        results.append(out)
    return Items(tuple(results)) if len(results) > 1 else results[0]


def _is_a_real(x: LoopValue) -> bool:
    return isinstance(x, Scalar) and x.dtype.kind in "if"


def pad(
    emitter: Emitter,
    array: LoopValue,
    pad_width: LoopValue,
    mode: LoopValue = Opaque("constant"),  # noqa: B008
) -> ArrayView:
    """`np.pad`, by one width that is less than every length."""
    x, how = in_memory(emitter, array), emitter.inputs.pinned(mode)
    given = scalars.as_index(emitter, pad_width)
    if how not in ("constant", "edge", "wrap") or np.uint64 is getattr(pad_width, "type", None):
        raise Unsupported("np.pad with these arguments")
    width = as_length(emitter, given)
    for axis, n in enumerate(x.shape):
        emitter.guard(width < n, "padding that is as long as the array")
        margins: list[AnyArray] = [_part_along(x, axis, start, width) for start in (n - width, 0)]
        if how == "constant":
            margins = [steps.step(emitter, np.zeros_like, margins[0])] * 2
        elif how == "edge":
            ends = (_part_along(x, axis, start, 1) for start in (0, n - 1))
            margins = [steps.unchanged(end, margins[0].shape) for end in ends]
        x = concatenate(emitter, Items((margins[0], x, margins[1])), Opaque(axis))
    return x


def append(emitter: Emitter, arr: LoopValue, values: LoopValue) -> ArrayView:
    """`np.append`, of numbers and vectors."""
    parts = [Items((x,)) if isinstance(x, Scalar | Mixed) else x for x in (arr, values)]
    result = concatenate(emitter, Items(tuple(parts)))
    if len(result.shape) > 1:
        raise Unsupported("np.append of matrices")
    return result


def _arrays_in_c_order(emitter: Emitter, arrays: LoopValue) -> Iterator[AnyArray]:
    if not isinstance(arrays, Items) or not arrays.items:
        raise Unsupported(f"joining {described(arrays)}")
    for x in (creation.asarray(emitter, item) for item in arrays.items):
        if list(x.order) != sorted(x.order):
            raise Unsupported("joining arrays that are not in C order")
        yield x


def concatenate(emitter: Emitter, arrays: LoopValue, /, axis: LoopValue = Opaque(0)) -> ArrayView:  # noqa: B008
    """`np.concatenate`."""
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


def stack(emitter: Emitter, arrays: LoopValue, axis: LoopValue = Opaque(0)) -> ArrayView:  # noqa: B008
    """`np.stack`."""
    parts = list(_arrays_in_c_order(emitter, arrays))
    rank = len(common_shape(emitter, [x.shape for x in parts]))
    along = axis_of(emitter, axis, rank + 1)
    axes = [*range(along), None, *range(along, rank)]
    return concatenate(emitter, Items(tuple(rearranged(x, axes) for x in parts)), Opaque(along))


def flatten(emitter: Emitter, a: LoopValue, /) -> ArrayView:
    """The method `flatten`."""
    flat = ravel(emitter, creation.copy_in_c_order(emitter, a))
    return kernels.copy_of(emitter, flat, [0])


def joining(vectors: tuple[Callable[..., ArrayView], int], others: int) -> Callable[..., ArrayView]:
    """`np.hstack` and its like: how it joins `vectors`, and along which axis any `others`."""

    def join(emitter: Emitter, tup: LoopValue) -> ArrayView:
        parts = tuple(_arrays_in_c_order(emitter, tup))
        function, axis = vectors if len(parts[0].shape) == 1 else (concatenate, others)
        return function(emitter, Items(parts), Opaque(axis))

    return join
