"""How integer codes stand for real numbers."""

import reprlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ukernel.core.dtypes import CODES, Array, limits
from ukernel.core.errors import ValidationError
from ukernel.core.forms import is_integer
from ukernel.process import float_mode


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Quantization:
    """The code q stands for (q − zero_point)·scale.

    A scale is rounded to float32, and must then be positive and finite. With an `axis`, `scale`
    has one entry per channel along it, and `zero_point` has one too or is shared.

    With `block` too, each block of that many elements along the axis has its own scale, and the
    last block may be short. `scale` is then an array of the tensor's shape, except that the axis
    counts blocks. These scales may be negative or zero.
    """

    scale: float | tuple[float, ...] | Array
    zero_point: int | tuple[int, ...] | Array
    axis: int | None
    block: int | None
    #: The lowest scale. There can be millions, so selectors read this in place of them all.
    min_scale: float = field(init=False, repr=False)

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        block: int | None = None,
    ):
        with np.errstate(all="ignore"), float_mode.standard():
            scales = _numbers("scale", scale, "fiu", "a number").astype(np.float32)
            values = scales.astype(np.float64)  # in which none is subnormal, whatever the mode
        zero_points = _numbers("zero_point", zero_point, "iu", "an integer")
        if not (is_right := np.isfinite(values) & ((values > 0) | (block is not None))).all():
            wanted = "a finite float32" if block else "a positive finite float32"
            given = np.asarray(scale)[~is_right].flat[0]
            raise ValidationError(f"scale must be {wanted}; given {given}")
        fields: tuple[object, ...]
        if not (axis is None or is_integer(axis)):
            raise ValidationError(f"axis must be an integer; given {axis!r}")
        if block is not None:
            fields = _by_block(scales, zero_points, axis, block)
        elif axis is None:
            if not {scales.shape, zero_points.shape} <= {(), (1,)}:
                raise ValidationError("a scale or zero point per channel needs axis=")
            fields = values.item(), zero_points.item(), None, None
        elif scales.ndim != 1 or zero_points.shape not in ((), scales.shape):
            raise ValidationError(
                "with an axis and no block=, wanted one scale per channel, and one zero point or "
                f"as many; given shapes {scales.shape} and {zero_points.shape}"
            )
        else:
            zero_points = np.broadcast_to(zero_points, scales.shape)
            fields = tuple(values.tolist()), tuple(zero_points.tolist()), int(axis), None
        for name, value in zip(("scale", "zero_point", "axis", "block"), fields, strict=True):
            object.__setattr__(self, name, value)
        object.__setattr__(self, "min_scale", float(values.min(initial=np.inf)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quantization) or self._outline() != other._outline():
            return False
        pairs = (self.scale, other.scale), (self.zero_point, other.zero_point)
        return self.block is None or all(a is b or np.array_equal(a, b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(self._outline())

    def __str__(self) -> str:
        if self.block:
            return f"{np.size(self.scale)} scales for blocks of {self.block} on axis {self.axis}"
        if isinstance(self.scale, tuple):
            return f"{len(self.scale)} scales on axis {self.axis}"
        return f"scale {self.scale:g}, zero point {self.zero_point}"

    @property
    def is_positive(self) -> bool:
        """Whether every scale is positive, which only scales by block may fail to be."""
        return self.min_scale > 0

    def arrays(self, ndim: int, zero_dtype: str = "float32") -> tuple[Array, Array]:
        """The float32 scale and the zero point, shaped to broadcast against an `ndim`-d tensor."""
        if self.block:
            raise ValidationError("scales by block do not broadcast; use spread(shape)")
        shape = () if self.axis is None else (-1,) + (1,) * (ndim - 1 - self.axis % ndim)
        return (
            np.array(self.scale, np.float32).reshape(shape),
            np.array(self.zero_point, zero_dtype).reshape(shape),
        )

    def spread(self, shape: tuple[int, ...], zero_dtype: str = "float32") -> tuple[Array, Array]:
        """Like `arrays`, for a tensor of this shape, repeated over the elements of each block."""
        if self.block is None or self.axis is None:
            return self.arrays(len(shape), zero_dtype)
        blocks = np.arange(shape[self.axis]) // self.block
        scale, zero = np.take(self.scale, blocks, self.axis), np.array(self.zero_point, zero_dtype)
        return scale, zero.take(blocks, self.axis) if zero.ndim else zero

    def fit(self, shape: tuple[int | None, ...], dtype: str) -> tuple[int | None, ...]:
        """Check that a tensor can be quantized so. Returns its shape, with the channels known."""
        if dtype not in CODES:
            raise ValidationError(f"quantized data is {', '.join(CODES)}; given {dtype}")
        low, high = limits(dtype)
        for zero in _extremes(self.zero_point):
            if not low <= zero <= high:
                raise ValidationError(f"wanted a zero point that fits {dtype}; given {zero}")
        if self.axis is None:
            return shape
        if not -len(shape) <= self.axis < len(shape):
            raise ValidationError(f"quantization axis {self.axis} is not in shape {shape}")
        axis, scales = self.axis % len(shape), self._scales_shape()
        if self.block:
            length = shape[axis]
            blocks = None if length is None else (length + (self.block - 1)) // self.block
            wanted = (*shape[:axis], blocks, *shape[axis + 1 :])
            pairs = zip(wanted, scales, strict=False)
            if len(wanted) != len(scales) or any(size not in (None, n) for size, n in pairs):
                raise ValidationError(
                    f"wanted scales of shape {wanted} for blocks of {self.block} along axis "
                    f"{self.axis} of {shape}; given {scales}"
                )
            return (*scales[:axis], length, *scales[axis + 1 :])
        if shape[axis] not in (None, *scales):
            raise ValidationError(
                f"wanted {shape[axis]} scales for axis {self.axis} of {shape}; given {scales[0]}"
            )
        return (*shape[:axis], *scales, *shape[axis + 1 :])

    def _scales_shape(self) -> tuple[int, ...]:
        return (len(self.scale),) if isinstance(self.scale, tuple) else np.shape(self.scale)

    def _outline(self) -> tuple[object, ...]:
        """What is hashed. There can be millions of blocks, so a few scales stand for them."""
        if isinstance(self.scale, np.ndarray):
            return self.scale.shape, self.scale.flat[:8].tobytes(), self.axis, self.block
        return self.scale, self.zero_point, self.axis


def _by_block(
    scales: Array, zero_points: Array, axis: int | None, block: int
) -> tuple[object, ...]:
    if not (is_integer(block) and 1 <= block < 2**31):
        raise ValidationError(f"block must be an integer from 1 up; given {block!r}")
    if axis is None or not -scales.ndim <= axis < scales.ndim:
        raise ValidationError(
            "block= needs axis=, and a scale with as many axes as the tensor; "
            f"given axis={axis} and a scale of shape {scales.shape}"
        )
    if zero_points.shape not in ((), scales.shape):
        raise ValidationError(
            f"wanted one zero point, or as many as the {scales.shape} scales; "
            f"given {zero_points.shape}"
        )
    scales, zero_points = np.ascontiguousarray(scales), zero_points.copy()
    scales.flags.writeable = zero_points.flags.writeable = False
    return scales, zero_points if zero_points.ndim else zero_points.item(), int(axis), int(block)


def _extremes(zero_point: int | tuple[int, ...] | Array) -> list[int]:
    """The lowest and the highest zero point, if there are any."""
    if isinstance(zero_point, np.ndarray):
        return [int(zero_point.min()), int(zero_point.max())] if zero_point.size else []
    if isinstance(zero_point, tuple):
        return [min(zero_point), max(zero_point)] if zero_point else []
    return [zero_point]


def _numbers(name: str, value: ArrayLike, kinds: str, wanted: str) -> Array:
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError):
        numbers = np.asarray(None)
    if numbers.dtype.kind not in kinds:
        raise ValidationError(
            f"{name} must be {wanted}, or one per channel; given {reprlib.repr(value)}"
        )
    return numbers
