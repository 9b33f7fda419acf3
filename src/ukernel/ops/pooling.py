"""The definitions of `max_pool2d` and `avg_pool2d`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import BYTES, FLOATS, Array, available
from ukernel.core.errors import ValidationError
from ukernel.core.forms import DefaultsTo
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.rounding import convert
from ukernel.ops.common import require_dtype
from ukernel.ops.sliding import (
    Slide,
    as_padding,
    as_pair,
    output_sizes,
    patches,
    require_images,
    slides,
)
from ukernel.registry.cases import Accuracy, Case, Resizable
from ukernel.runtime.define import operator


def _infer(allowed: Sequence[str], x: TensorInfo, **params: Any) -> TensorInfo:
    require_dtype(x, allowed, "x")
    require_images(x)
    if x.quant and x.quant.axis is not None:
        raise ValidationError("x must be quantized per tensor; given a scale per channel")
    too_wide = any(max(axis.padding or [0]) >= axis.size for axis in slides(params))
    if too_wide or any(length == 0 for length in x.shape[1:3]):
        raise ValidationError(
            "every window must hold a pixel, so wanted an image that is not empty and padding "
            f"under the size {params['size']}; given {x.shape} with padding {params['padding']}"
        )
    return TensorInfo((x.shape[0], *output_sizes(x, params), x.shape[3]), x.dtype, x.quant)


def _case(name: str, images: int, height: int, width: int, channels: int, **params: Any) -> Case:
    params["size"] = params.pop("window_height"), params.pop("window_width")
    return Case(TensorInfo((images, height, width, channels), name), **params)


def _cases(names: Sequence[str]) -> Iterator[Case]:
    def resizable(name: str, image: Sequence[int], size: Sequence[int], **params: Any) -> Case:
        sizes: dict[str, Any] = dict(zip(["height", "width", "channels"], image[1:], strict=True))
        sizes |= {"window_height": (size[0], 7), "window_width": (size[1], 7)}
        return Resizable(functools.partial(_case, name, **params), images=(image[0], 4), **sizes)

    for name in available(names):
        yield resizable(name, (2, 9, 11, 37), (3, 3), stride=2, padding=1)
    yield resizable("float32", (1, 7, 6, 70), (2, 5), stride=1, padding="same")
    yield resizable("float32", (3, 8, 9, 3), (2, 2))


def _pooling(allowed: Sequence[str]) -> dict[str, Any]:
    """The arguments of `operator` that the two definitions share."""
    return {
        "infer": functools.partial(_infer, allowed),
        "signature": "(h,w,c)->(y,x,c)",
        "cases": functools.partial(_cases, allowed),
        "params": {
            "size": functools.partial(as_pair, "size"),
            "stride": DefaultsTo("size", functools.partial(as_pair, "stride")),
            "padding": as_padding,
        },
    }


def _maxima(problem: Problem) -> Callable[[Array, Array], None]:
    window, name = slides(problem.params), problem.output.dtype_name
    lowest = -np.inf if name in FLOATS else dtypes.limits(name)[0]

    def run(x: Array, out: Array) -> None:
        out[...] = patches(x, window, lowest).max(axis=(3, 4))

    return run


def _means(x: Array, window: Sequence[Slide]) -> Array:
    inside = np.ones((1, *x.shape[1:3], 1))
    sums, counts = (patches(each, window, 0).sum((3, 4), np.float64) for each in (x, inside))
    return np.asarray(sums / counts)


def _averages(problem: Problem) -> Callable[[Array, Array], None]:
    window = slides(problem.params)

    def run(x: Array, out: Array) -> None:
        out[...] = convert(_means(x, window), out.dtype)

    return run


def _accuracy_of_averages(problem: Problem) -> Accuracy:
    down, across = window = slides(problem.params)
    error = (down.size + across.size) * 2.0**-24
    if problem.output.dtype_name == "float64":  # the reference's own error counts too
        error = 2 * down.size * across.size * 2.0**-53

    def slack(expected: Array, x: Array) -> Array:
        rounding = np.spacing(np.abs(expected)).astype(np.float64)
        return np.asarray(error * _means(np.abs(x), window) + rounding)

    return Accuracy(ulps=1, slack=slack)


@operator("max_pool2d", reference=_maxima, accuracy=Accuracy(), **_pooling((*FLOATS, *BYTES)))
def max_pool2d(x: Any, *, size: Any, stride: Any = None, padding: Any = 0) -> Any:
    """The largest value in each window of NHWC images. Padding never wins.

    The stride defaults to the size. `padding` is as `conv2d` takes it, and must be less than the
    size. The result is exact, and NaN if the window holds one. 8-bit integers keep their
    quantization.
    """


@operator("avg_pool2d", reference=_averages, accuracy=_accuracy_of_averages, **_pooling(FLOATS))
def avg_pool2d(x: Any, *, size: Any, stride: Any = None, padding: Any = 0) -> Any:
    """The mean of each window of NHWC images. Padding does not count.

    The stride defaults to the size. `padding` is as `conv2d` takes it, and must be less than the
    size. A window of kh × kw is summed line by line, so the error is at most (kh + kw)·u times the
    mean of its magnitudes, where u is 2⁻²⁴, or 2⁻⁵³ in float64.
    """
