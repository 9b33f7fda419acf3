"""How integer codes stand for real numbers."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ukernel.core import float_mode
from ukernel.core.dtypes import CODES, Array, limits
from ukernel.core.errors import ValidationError


@dataclass(frozen=True, slots=True, init=False)
class Quantization:
    """The code q stands for (q − zero_point)·scale.

    A scale is rounded to float32, and must then be positive and finite. With an `axis`, `scale`
    has one entry per channel along it, and `zero_point` has one too or is shared.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None):
        with np.errstate(all="ignore"), float_mode.standard():
            scales = _numbers("scale", scale, "fiu", "a number").astype(np.float32)
            values = scales.astype(np.float64)  # in which none is subnormal, whatever the mode
        zero_points = _numbers("zero_point", zero_point, "iu", "an integer")
        if not (np.isfinite(values) & (values > 0)).all():
            raise ValidationError(f"scale must be a positive finite float32; given {scale!r}")
        if axis is None:
            if not {scales.shape, zero_points.shape} <= {(), (1,)}:
                raise ValidationError("a scale or zero point per channel needs axis=")
            fields = values.item(), zero_points.item(), None
        elif isinstance(axis, bool) or not isinstance(axis, Integral):
            raise ValidationError(f"axis must be an integer; given {axis!r}")
        elif scales.ndim != 1 or zero_points.shape not in ((), scales.shape):
            raise ValidationError(
                "with an axis, wanted one scale per channel, and one zero point or as many; "
                f"given shapes {scales.shape} and {zero_points.shape}"
            )
        else:
            zero_points = np.broadcast_to(zero_points, scales.shape)
            fields = tuple(values.tolist()), tuple(zero_points.tolist()), int(axis)
        for name, value in zip(("scale", "zero_point", "axis"), fields, strict=True):
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        if isinstance(self.scale, tuple):
            return f"{len(self.scale)} scales on axis {self.axis}"
        return f"scale {self.scale:g}, zero point {self.zero_point}"

    def arrays(self, ndim: int, zero_dtype: str = "float32") -> tuple[Array, Array]:
        """The float32 scale and the zero point, shaped to broadcast against an `ndim`-d tensor."""
        shape = () if self.axis is None else (-1,) + (1,) * (ndim - 1 - self.axis % ndim)
        return (
            np.array(self.scale, np.float32).reshape(shape),
            np.array(self.zero_point, zero_dtype).reshape(shape),
        )

    def fit(self, shape: tuple[int | None, ...], dtype: str) -> tuple[int | None, ...]:
        """Check that a tensor can be quantized so. Returns its shape, with the channels known."""
        if dtype not in CODES:
            raise ValidationError(f"quantized data is {', '.join(CODES)}; given {dtype}")
        low, high = limits(dtype)
        for zero in self.zero_point if isinstance(self.zero_point, tuple) else [self.zero_point]:
            if not low <= zero <= high:
                raise ValidationError(f"wanted a zero point that fits {dtype}; given {zero}")
        if self.axis is None or not isinstance(self.scale, tuple):
            return shape
        if not -len(shape) <= self.axis < len(shape):
            raise ValidationError(f"quantization axis {self.axis} is not in shape {shape}")
        axis, channels = self.axis % len(shape), len(self.scale)
        if shape[axis] not in (None, channels):
            raise ValidationError(
                f"wanted {shape[axis]} scales for axis {self.axis} of {shape}; given {channels}"
            )
        return (*shape[:axis], channels, *shape[axis + 1 :])


def _numbers(name: str, value: Any, kinds: str, wanted: str) -> Array:
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError):
        numbers = np.asarray(None)
    if numbers.dtype.kind not in kinds:
        raise ValidationError(f"{name} must be {wanted}, or one per channel; given {value!r}")
    return numbers
