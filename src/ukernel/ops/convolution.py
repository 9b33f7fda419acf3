"""`conv2d`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops.common import (
    ACTIVATION_BOUNDS,
    float32_parameter,
    require_choice,
    require_float32,
)
from ukernel.ops.packing import bias_values
from ukernel.runtime.cases import Accuracy, Case
from ukernel.runtime.define import operator

#: The largest error that a row may have, over the largest output.
TOLERANCE = 2e-5


class Layer(NamedTuple):
    """A convolution's parameters, checked and in one form. Pairs are (vertical, horizontal)."""

    weights: Array
    bias: Array
    stride: tuple[int, int]
    padding: tuple[int, int]
    bounds: tuple[float, float]

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Layer":
        """From `conv2d`'s parameters."""
        weights = float32_parameter("weights", params["weights"], "out, kh, kw, in")
        if 0 in weights.shape[1:3]:
            raise ValidationError(f"wanted a kernel of at least 1×1; given weights {weights.shape}")
        require_choice("activation", params["activation"], ACTIVATION_BOUNDS)
        return cls(
            weights,
            bias_values(params["bias"], len(weights)),
            params["stride"],
            params["padding"],
            ACTIVATION_BOUNDS[params["activation"]],
        )

    def patches(self, x: Array) -> Array:
        """A view of the padded input, of shape (N, H out, W out, kh, kw, in)."""
        (top, left), (down, across) = self.padding, self.stride
        if top or left:
            x = np.pad(x, ((0, 0), (top, top), (left, left), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(x, self.weights.shape[1:3], (1, 2))
        return np.moveaxis(windows[:, ::down, ::across], 3, 5)


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(
        isinstance(n, int | np.integer) and least <= n < 2**31 for n in pair
    ):
        raise ValidationError(f"{name} must be an integer from {least} up, or two; given {value!r}")
    return int(pair[0]), int(pair[1])


def _infer(x: TensorInfo, **params: Any) -> TensorInfo:
    require_float32(x, "x", "N, H, W, C")
    layer = Layer.of(params)
    filters, *kernel, channels = layer.weights.shape
    if x.shape[3] not in (None, channels):
        raise ValidationError(f"wanted x with the weights' {channels} channels; given {x.shape}")
    sizes = [
        None if size is None else (size + 2 * padding - reach) // stride + 1
        for size, padding, reach, stride in zip(
            x.shape[1:3], layer.padding, kernel, layer.stride, strict=True
        )
    ]
    if any(size is not None and size < 1 for size in sizes):
        raise ValidationError(
            f"wanted a padded input no smaller than the {kernel[0]}×{kernel[1]} kernel; "
            f"given {x.shape} with padding {layer.padding}"
        )
    return TensorInfo((x.shape[0], *sizes, filters), x.dtype)


def _reference(problem: Problem) -> Callable[[Array, Array], None]:
    layer = Layer.of(problem.params)

    def run(x: Array, out: Array) -> None:
        patches, weights = layer.patches(x.astype(np.float64)), layer.weights.astype(np.float64)
        taps = np.ndindex(weights.shape[1:3])
        total = sum(patches[..., i, j, :] @ weights[:, i, j].T for i, j in taps)
        out[...] = np.clip(total + layer.bias, *layer.bounds)

    return run


def _accuracy(problem: Problem) -> Accuracy:
    return Accuracy(slack=lambda out, x: TOLERANCE * np.abs(out[np.isfinite(out)]).max(initial=0))


def _cases() -> Iterator[Case]:
    random, activations = np.random.default_rng(0), itertools.cycle(ACTIVATION_BOUNDS)
    for image, filters, kernel, stride, padding in [
        ((1, 28, 28, 32), 32, (3, 3), 1, 1),
        ((2, 9, 14, 19), 21, (3, 3), 1, (0, 2)),
        ((1, 3, 3, 1), 5, (3, 3), 1, 0),
        ((1, 15, 12, 3), 18, (7, 5), 2, 3),
        ((2, 6, 5, 8), 3, (1, 1), (1, 2), 0),
    ]:
        weights = random.normal(0, 0.05, (filters, *kernel, image[3])).astype(np.float32)
        yield Case(
            random.normal(size=image).astype(np.float32),
            weights=weights,
            bias=random.normal(size=filters).astype(np.float32),
            stride=stride,
            padding=padding,
            activation=next(activations),
        )


@operator(
    "conv2d",
    _infer,
    signature="(h,w,c)->(y,x,f)",
    reference=_reference,
    accuracy=_accuracy,
    cases=_cases,
    params={
        "stride": functools.partial(_pair, "stride", least=1),
        "padding": functools.partial(_pair, "padding", least=0),
    },
)
def conv2d(
    x: Any,
    *,
    weights: Any,
    bias: Any = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    activation: str | None = None,
) -> Any:
    """Convolve float32 NHWC images with weights of shape (out, kh, kw, in).

    The weights are transformed once, at configure. `activation` is `"relu"` or `"relu6"`.
    """
