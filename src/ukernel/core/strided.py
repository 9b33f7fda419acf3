"""An array as a plan sees it: an address, a shape and strides, any of which may be a `Size`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.dtypes import Array, DType


@dataclass(frozen=True, eq=False, slots=True)
class Strided:
    """Strides are in bytes. The last `core` axes hold core dimensions; the others are a batch.

    If it `has_split_core`, those axes are all one dimension, which no single stride can walk.
    `line` is the length of the last axis that the caller gave for a dimension, if it gave several.
    `source` is the array whose memory this is, or what stands for it while a plan is traced.
    """

    address: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: DType
    core: int = 0
    has_split_core: bool = False
    source: Any = None
    line: Any = 0

    @classmethod
    def of(cls, array: Array) -> "Strided":
        """An array that is at hand. NumPy gives an empty one any strides."""
        if not array.size:
            return replace(cls.packed(array.ctypes.data, array.shape, array.dtype), source=array)
        return cls(array.ctypes.data, array.shape, array.strides, array.dtype, source=array)

    @classmethod
    def packed(cls, address: Any, shape: Sequence[Any], dtype: Any) -> "Strided":
        """Memory in C order."""
        strides, dtype = [], np.dtype(dtype)
        pitch = dtype.itemsize
        for size in reversed(shape):
            strides.append(pitch)
            pitch = pitch * size
        return cls(address, tuple(shape), tuple(reversed(strides)), dtype)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are in C order, with no gaps."""
        wanted = Strided.packed(0, self.shape, self.dtype).strides
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return all(stride == packed or size <= 1 for size, stride, packed in axes)

    def with_axes(self, axes: Sequence[int | None]) -> "Strided":
        """These axes, in this order. `None` is a new one of length 1."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        strides = tuple([0 if axis is None else self.strides[axis] for axis in axes])
        return self._with(self.address, shape, strides)

    def broadcast_to(self, shape: Sequence[Any]) -> "Strided":
        """Repeated to fill `shape`, as in NumPy."""
        axes = zip(self.shape, self.strides, shape[len(shape) - self.ndim :], strict=True)
        strides = [stride if size == wanted else 0 for size, stride, wanted in axes]
        return self._with(self.address, shape, [0] * (len(shape) - self.ndim) + strides)

    def sliced(self, axis: int, first: Any, count: Any) -> "Strided":
        """`count` places along one axis, from `first` on."""
        shape = list(self.shape)
        shape[axis] = count
        return self._with(self.address + first * self.strides[axis], shape, self.strides)

    def at(self, axis: int, index: Any) -> "Strided":
        """One place along an axis, which is then gone."""
        others = [k for k in range(self.ndim) if k != axis % self.ndim]
        return self.sliced(axis, index, 1).with_axes(others)

    def split(self, axis: int, count: Any, size: Any) -> "Strided":
        """The first count·size places along an axis, as two axes of these lengths."""
        shape, strides, axis = list(self.shape), list(self.strides), axis % self.ndim
        shape[axis : axis + 1] = count, size
        strides.insert(axis, strides[axis] * size)
        return self._with(self.address, shape, strides)

    def _with(self, address: Any, shape: Sequence[Any], strides: Sequence[Any]) -> "Strided":
        rest = self.core, self.has_split_core, self.source, self.line
        return Strided(address, (*shape,), (*strides,), self.dtype, *rest)

    def is_like(self, other: "Strided") -> bool:
        """Whether the two are laid out alike."""
        mine, theirs = ((x.itemsize, x.shape, x.strides) for x in (self, other))
        return mine == theirs

    def array(self) -> Array:
        """The NumPy array, which is `source` itself or a view of it."""
        whole: Array = self.source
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

    length: Any
    strides: tuple[Any, ...]


def merged_axes(arrays: Sequence[Strided]) -> list[Axis]:
    """The batch axes of arrays of one batch shape, as few as every array allows, and at least one.

    They are in the order of the last array's memory, outermost first.
    """
    model = arrays[-1]
    axes = [
        Axis(model.shape[axis], tuple([array.strides[axis] for array in arrays]))
        for axis in range(model.ndim - model.core)
        if model.shape[axis] != 1
    ]
    if len(axes) > 1:
        axes.sort(key=lambda axis: -abs(axis.strides[-1]))
    return _joined(axes) or [Axis(1, tuple([array.itemsize for array in arrays]))]


def as_one_dimension(axes: Sequence[Axis], itemsize: int) -> list[Axis]:
    """One array's axes that hold a single core dimension: as few as can be, and at least one."""
    return _joined([axis for axis in axes if axis.length != 1]) or [Axis(1, (itemsize,))]


def _joined(axes: Sequence[Axis]) -> list[Axis]:
    """The axes in their order, with neighbours made one where every stride allows."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple([axis.length * step for step in axis.strides]):
            axis = Axis(merged.pop().length * axis.length, axis.strides)
        merged.append(axis)
    return merged
