"""NumPy's views, of arrays whose sizes may be open.

What the sizes must be like becomes a guard. A run that fails one is left to NumPy, which then
gives an empty or a clipped view, or its own error.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.core.errors import ValidationError
from ukernel.core.sizes import Bool, Int, Size, least, most, surely, usually
from ukernel.core.strided import Strided
from ukernel.runtime.runners import NotRecordable


def require(condition: Bool, wanted: str) -> None:
    """Guard that the sizes are as they must be."""
    if not usually(condition):
        raise ValidationError(f"wanted {wanted}")


def is_an_integer(value: object) -> bool:
    """Whether an index or a size is one, and not a bool."""
    return type(value) in (int, Size) or isinstance(value, np.integer)


def is_basic(items: Sequence[object]) -> bool:
    """Whether an index takes a view or an element."""
    return all(x is None or x is ... or type(x) is slice or is_an_integer(x) for x in items)


def indexed(x: Strided, items: Sequence[Any]) -> Strided:
    """`x[items]`, for a basic index."""
    taken = sum(item is not None and item is not ... for item in items)
    ellipses = [k for k, item in enumerate(items) if item is ...]
    require(taken <= x.ndim and len(ellipses) <= 1, "an index that fits the array's axes")
    at = ellipses[0] if ellipses else len(items)
    order: list[int | None] = []
    axes = iter(range(x.ndim))
    for item in (*items[:at], *[slice(None)] * (x.ndim - taken), *items[at + 1 :]):
        if item is None:
            order.append(None)
        elif type(item) is slice:
            order.append(axis := next(axes))
            x = _sliced(x, axis, item)
        else:
            size = x.shape[axis := next(axes)]
            place = _from_the_start(_integer(item), size)
            require((place >= 0) & (place < size), "an index within its axis")
            x = x.sliced(axis, place, 1)
    return x.with_axes(order)


def shape_from(sizes: Any) -> list[Int]:
    """A shape as NumPy takes it: one size, or a sequence of them."""
    return list(map(_integer, sizes if type(sizes) in (list, tuple) else [sizes]))


def new_shape(x: Strided, sizes: Any) -> list[Int]:
    """The shape of `x.reshape(sizes)`."""
    shape = shape_from(sizes)
    missing = next((k for k, size in enumerate(shape) if type(size) is int and size == -1), None)
    given = [size for k, size in enumerate(shape) if k != missing]
    for size in given:
        require(size >= 1, "sizes of at least 1")
    if missing is not None:
        shape[missing] = x.size // math.prod(given)
        require(shape[missing] >= 1, "sizes of at least 1")
    require(math.prod(shape) == x.size, "a new shape with as many elements")
    return shape


def broadcast(x: Strided, shape: Sequence[Int]) -> Strided:
    """x, repeated to fill a shape. Open sizes that meet are equal."""
    require(x.ndim <= len(shape), "an array with no more axes than it is to fill")
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        require(surely(size == 1) or size == wanted, "shapes that broadcast")
    return x.broadcast_to(shape)


def _integer(value: Any) -> Int:
    if not is_an_integer(value):
        raise NotRecordable(f"it has a {type(value).__name__} where an integer is wanted")
    return value if type(value) is Size else operator.index(value)


def _from_the_start(place: Int, size: Int) -> Int:
    return place + size if surely(place < 0) else place


def _bound(given: Any, size: Int, default: Int) -> Int:
    """A constant is clipped to the axis, as in NumPy. An open size must be within it."""
    if given is None:
        return default
    place = _from_the_start(_integer(given), size)
    if type(given) is not Size:
        return least(most(place, 0), size)
    require(place >= 0, "a slice within its axis")
    require(place <= size, "a slice within its axis")
    return place


def _sliced(x: Strided, axis: int, part: slice) -> Strided:
    size, step = x.shape[axis], 1 if part.step is None else _integer(part.step)
    if type(step) is not int or step == 0:
        raise NotRecordable("a slice's step is open, or is 0")
    if step > 0:
        first = _bound(part.start, size, 0)
        count = (_bound(part.stop, size, size) - first + (step - 1)) // step
    elif part.start is None and part.stop is None:
        first, count = size - 1, (size - 1) // -step + 1
    else:
        raise NotRecordable("a backward slice has bounds")
    require(count >= 1, "a slice that is not empty")
    strides = [stride * step if k == axis else stride for k, stride in enumerate(x.strides)]
    return replace(x.sliced(axis, first, count), strides=tuple(strides))
