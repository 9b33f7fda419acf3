"""The window that convolution and pooling slide over NHWC images, and its parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.sizes import most
from ukernel.core.tensor_info import TensorInfo

_MAX_PIXELS = 2**31 - 1  # of a size, stride, dilation or padding; two such multiply within 64 bits


class Slide(NamedTuple):
    """The window's movement along one axis. `padding` is (before, after), or `None` for "same"."""

    size: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None

    @property
    def reach(self) -> int:
        """The pixels from the window's first tap to its last."""
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """The number of the window's positions along so many pixels."""
        return (length + sum(self.margins(length)) - self.reach) // self.stride + 1

    def margins(self, length: int) -> tuple[int, int]:
        """The padding before and after so many pixels."""
        if self.padding is not None:
            return self.padding
        total = most((length - 1) // self.stride * self.stride + self.reach - length, 0)
        return total // 2, total - total // 2


def slides(params: Mapping[str, Any]) -> tuple[Slide, Slide]:
    """The vertical and the horizontal movement, from the parameters of `conv2d` or of pooling."""
    sizes = params["size"] if "size" in params else params["weights"].shape[1:3]
    sides = [None] * 2 if params["padding"] == "same" else params["padding"]
    paddings = [(side, side) if isinstance(side, int) else side for side in sides]
    strides, dilations = params["stride"], params.get("dilation", (1, 1))
    down, across = map(Slide, sizes, strides, dilations, paddings)
    return down, across


def _is_count(value: object, minimum: int) -> bool:
    return isinstance(value, int | np.integer) and minimum <= int(value) <= _MAX_PIXELS


def _twice(value: object) -> Sequence[Any]:
    """A single value stands for a pair of itself."""
    return value if isinstance(value, tuple | list) else (value, value)


def as_pair(name: str, value: object) -> tuple[int, int]:
    """The normal form of a size, stride or dilation: (vertical, horizontal)."""
    pair = _twice(value)
    if len(pair) != 2 or not all(_is_count(each, 1) for each in pair):
        raise ValidationError(
            f"{name} must be an integer from 1 to {_MAX_PIXELS}, or two; given {value!r}"
        )
    return int(pair[0]), int(pair[1])


def as_padding(value: object) -> str | tuple[int, int] | tuple[tuple[int, int], tuple[int, int]]:
    """The normal form of padding: `"same"`, or (vertical, horizontal).

    Only if two opposite sides differ is it ((top, bottom), (left, right)).
    """
    if isinstance(value, str) and value in ("same", "valid"):
        return "same" if value == "same" else (0, 0)
    axes = [_twice(axis) for axis in _twice(value)]
    if [len(axis) for axis in axes] != [2, 2] or not all(_is_count(n, 0) for a in axes for n in a):
        raise ValidationError(
            f"padding must be 'valid', 'same', an integer from 0 to {_MAX_PIXELS}, two of them, or "
            f"((top, bottom), (left, right)); given {value!r}"
        )
    (top, bottom), (left, right) = (map(int, axis) for axis in axes)
    return (top, left) if (top, left) == (bottom, right) else ((top, bottom), (left, right))


def require_images(x: TensorInfo) -> None:
    """Refuse an x that does not have four axes."""
    if x.ndim != 4:
        raise ValidationError(f"wanted x of shape (N, H, W, C); given {x.shape}")


def output_sizes(x: TensorInfo, params: Mapping[str, Any]) -> list[int | None]:
    """The output's height and width."""
    down, across = window = slides(params)
    lengths = x.shape[1:3]
    sizes = [None if n is None else axis.count(n) for axis, n in zip(window, lengths, strict=True)]
    if any(size is not None and size < 1 for size in sizes):
        raise ValidationError(
            f"wanted a padded input no smaller than the {down.reach}×{across.reach} kernel; "
            f"given {x.shape} with padding {params['padding']}"
        )
    return sizes


def patches(x: Array, window: Sequence[Slide], filler: object) -> Array:
    """A view of the padded images, of shape (N, H out, W out, kh, kw, C)."""
    down, across = window
    margins = (0, 0), down.margins(x.shape[1]), across.margins(x.shape[2]), (0, 0)
    padded = np.pad(x, margins, constant_values=np.array(filler, x.dtype))
    whole = np.lib.stride_tricks.sliding_window_view(padded, (down.reach, across.reach), (1, 2))
    taken = whole[:, :: down.stride, :: across.stride, :, :: down.dilation, :: across.dilation]
    return np.moveaxis(taken, 3, 5)
