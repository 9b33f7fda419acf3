"""An array as a plan sees it: an address, a shape and strides, any of which may be a `Size`."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ukernel.core.dtypes import Array, DType
from ukernel.core.sizes import Int, maybe, select, surely


@dataclass(frozen=True, eq=False, slots=True)
class Strided:
    """Strides are in bytes. The last `core` axes hold core dimensions; the others are a batch.

    If it `has_split_core`, those axes are all one dimension, which no single stride can walk.
    `line` is the length of the last axis that the caller gave for a dimension, if it gave several.
    `source` is the array whose memory this is, or its position in a call that is being recorded.
    """

    address: Int
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    dtype: DType
    core: int = 0
    has_split_core: bool = False
    source: Array | int | None = None
    line: Int = 0

    @classmethod
    def of(cls, array: Array) -> "Strided":
        """An array that is at hand. NumPy gives an empty one any strides."""
        if not array.size:
            return replace(cls.packed(array.ctypes.data, array.shape, array.dtype), source=array)
        return cls(array.ctypes.data, array.shape, array.strides, array.dtype, source=array)

    @classmethod
    def packed(cls, address: Int, shape: Sequence[Int], dtype: DTypeLike) -> "Strided":
        """Memory in C order."""
        strides, kind = [], np.dtype(dtype)
        pitch = kind.itemsize
        for size in reversed(shape):
            strides.append(pitch)
            pitch = pitch * size
        return cls(address, tuple(shape), tuple(reversed(strides)), kind)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are surely in C order, with no gaps."""
        wanted = Strided.packed(0, self.shape, self.dtype).strides
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(surely(stride == packed) or surely(size <= 1) for size, stride, packed in axes)

    def with_axes(self, axes: Sequence[int | None]) -> "Strided":
        """These axes, in this order. `None` is a new one of length 1."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        strides = tuple([0 if axis is None else self.strides[axis] for axis in axes])
        return self._with(self.address, shape, strides)

    def broadcast_to(self, shape: Sequence[Int]) -> "Strided":
        """Repeated to fill `shape`, as in NumPy."""
        if len(shape) == self.ndim and all(map(operator.is_, shape, self.shape)):
            return self
        axes = zip(self.shape, self.strides, shape[len(shape) - self.ndim :], strict=True)
        strides = [_broadcast_stride(*axis) for axis in axes]
        return self._with(self.address, shape, [0] * (len(shape) - self.ndim) + strides)

    def sliced(self, axis: int, first: Int, count: Int) -> "Strided":
        """`count` elements along one axis, from `first` on."""
        shape = list(self.shape)
        shape[axis] = count
        return self._with(self.address + first * self.strides[axis], shape, self.strides)

    def at(self, axis: int, index: Int) -> "Strided":
        """One index along an axis, which is then gone."""
        others = [k for k in range(self.ndim) if k != axis % self.ndim]
        return self.sliced(axis, index, 1).with_axes(others)

    def split(self, axis: int, count: Int, size: Int) -> "Strided":
        """The first count·size elements along an axis, as two axes of these lengths."""
        shape, strides, axis = list(self.shape), list(self.strides), axis % self.ndim
        shape[axis : axis + 1] = count, size
        strides.insert(axis, strides[axis] * size)
        return self._with(self.address, shape, strides)

    def _with(self, address: Int, shape: Sequence[Int], strides: Sequence[Int]) -> "Strided":
        rest = self.core, self.has_split_core, self.source, self.line
        return Strided(address, (*shape,), (*strides,), self.dtype, *rest)

    def is_like(self, other: "Strided") -> bool:
        """Whether the two are surely laid out alike."""
        if (self.itemsize, self.ndim) != (other.itemsize, other.ndim):
            return False
        return _are_equal(self.shape + self.strides, other.shape + other.strides)

    def array(self) -> Array:
        """The NumPy array, which is `source` itself or a view of it."""
        whole = self.source
        assert isinstance(whole, np.ndarray)
        if (self.shape, self.strides) == (whole.shape, whole.strides):
            return whole
        interface = {
            "version": 3,
            "data": (self.address, not whole.flags.writeable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        owner = SimpleNamespace(__array_interface__=interface, whole=whole)
        return np.asarray(owner).view(self.dtype)


class Axis(NamedTuple):
    """A length, and each operand's stride along it."""

    length: Int
    strides: tuple[Int, ...]


def merged_axes(arrays: Sequence[Strided]) -> list[Axis]:
    """The batch axes of arrays of one batch shape, as few as every array allows, and at least one.

    They are in the order of the last array's memory, outermost first.
    """
    model = arrays[-1]
    axes = [
        Axis(model.shape[axis], tuple([array.strides[axis] for array in arrays]))
        for axis in range(model.ndim - model.core)
        if maybe(model.shape[axis] != 1)
    ]
    if len(axes) > 1:
        axes.sort(key=functools.cmp_to_key(_outermost_first))
    return _joined(axes) or [Axis(1, tuple([array.itemsize for array in arrays]))]


def as_one_dimension(axes: Sequence[Axis], itemsize: int) -> list[Axis]:
    """One array's axes that hold a single core dimension: as few as can be, and at least one."""
    return _joined([axis for axis in axes if maybe(axis.length != 1)]) or [Axis(1, (itemsize,))]


def is_farther(stride: Int, other: Int) -> bool:
    """Whether a stride is the longer of two, unless an open length of 1 makes them equal."""
    return maybe(abs(stride) > abs(other)) and surely(abs(stride) >= abs(other))


def _outermost_first(later: Axis, earlier: Axis) -> int:
    return -1 if is_farther(later.strides[-1], earlier.strides[-1]) else 0


def _are_equal(these: Sequence[Int], those: Sequence[Int]) -> bool:
    return all(surely(a == b) for a, b in zip(these, those, strict=True))


def _broadcast_stride(size: Int, stride: Int, wanted: Int) -> Int:
    is_whole = size == wanted
    if surely(is_whole):
        return stride
    is_repeated = not maybe(is_whole) or surely(size == 1)
    return 0 if is_repeated else select(is_whole, stride, 0)


def _joined(axes: Sequence[Axis]) -> list[Axis]:
    """The axes in their order, with neighbours made one where every stride allows."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and _are_equal(merged[-1].strides, [axis.length * n for n in axis.strides]):
            axis = Axis(merged.pop().length * axis.length, axis.strides)
        merged.append(axis)
    return merged
