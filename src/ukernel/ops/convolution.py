"""The definition of `conv2d`, and the selectors that its implementations share."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.core.dtypes import BYTES, HALF_FLOATS, NARROW_FLOATS, Array, available
from ukernel.core.errors import ValidationError
from ukernel.core.forms import as_count
from ukernel.core.parameters import outlined
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops import activations
from ukernel.ops.common import sample_quantization, samples
from ukernel.ops.linear import (
    Linear,
    Multiply,
    array_parameter,
    as_activation,
    error_per_magnitude,
    infer_linear,
)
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
from ukernel.selectors import Selector, dtype, param, quantized
from ukernel.selectors.base import SETTINGS, SHAPE

_PATCH_ELEMENTS = 1 << 20  # copied at a time, so that memory does not grow with the image

# Winograd's largest tile, 4×4: how its transforms magnify errors, and how many roundings they add.
_WINOGRAD_GAIN, _WINOGRAD_ROUNDINGS = 176, 12
_AROUND_A_TILE = 3  # pixels beyond a window that may share its tile
#: How far a tile's largest weighted input may be above that in the window of any of its outputs.
WINOGRAD_CONTRAST = 32


def _infer(x: TensorInfo, *, out: TensorInfo | None, **params: Any) -> TensorInfo:
    require_images(x)
    weights, bias, quant = params["weights"], params["bias"], params["weights_quant"]
    if np.ndim(weights) != 4 or 0 in weights.shape[1:3]:
        raise ValidationError(
            "wanted weights of shape (out, kh, kw, in / groups), with a kernel of at least 1×1; "
            f"given {None if weights is None else weights.shape}"
        )
    filters = len(weights)
    if filters % params["groups"]:
        raise ValidationError(f"{filters} filters do not make {params['groups']} equal groups")
    _require_channels(x, weights, params["groups"])
    if bias is not None and bias.shape != (filters,):
        raise ValidationError(f"wanted a bias of shape ({filters},); given {bias.shape}")
    if isinstance(quant, Quantization) and (quant.block or quant.axis not in (None, 0)):
        raise ValidationError(
            f"weights are quantized per tensor or per output (axis=0); given {quant}"
        )
    matrix = TensorInfo((filters, math.prod(weights.shape[1:])), weights.dtype)
    result = infer_linear(x, matrix, None if bias is None else TensorInfo.of(bias), out, quant)
    return TensorInfo((x.shape[0], *output_sizes(x, params), filters), result.dtype, result.quant)


def _require_channels(x: TensorInfo, weights: Array, groups: int) -> None:
    """Refuse channels that differ, with advice if an operand seems to have PyTorch's order."""
    channels, channels_if_second = weights.shape[3] * groups, weights.shape[1] * groups
    if x.shape[3] in (None, channels):
        return
    image = "x looks like NCHW, and must be NHWC: pass x.transpose(0, 2, 3, 1)"
    kernel = "the weights look like (out, in, kh, kw): pass weights.transpose(0, 2, 3, 1)"
    advice = ""
    if x.shape[1] == channels:
        advice = f"; {image}"
    elif x.shape[3] == channels_if_second:
        advice = f"; {kernel}"
    elif x.shape[1] == channels_if_second:
        advice = f"; {image}; and {kernel}"
    advice += " (for a tensor, .permute)" if advice else ""
    raise ValidationError(
        f"wanted x with the weights' {channels} channels last; given {x.shape}{advice}"
    )


def _as_rows(windows: Array, groups: int) -> Array:
    """Make (..., kh, kw, C) a matrix. A row has one group's patch after another."""
    *places, height, width, channels = windows.shape
    by_group = windows.reshape(*places, height, width, groups, channels // groups)
    return np.moveaxis(by_group, -2, -4).reshape(math.prod(places), height * width * channels)


def _patches_and_matrix(problem: Problem, x: Array) -> tuple[Array, Array]:
    weights, quant = problem.params["weights"], problem.inputs[0].quant
    matrix = weights.reshape(len(weights), math.prod(weights.shape[1:]))
    return patches(x, slides(problem.params), quant.zero_point if quant else 0), matrix


def conv2d_in_numpy(
    problem: Problem, multiply: Multiply | None = None
) -> Callable[[Array, Array], None]:
    """A `prepare` for `conv2d`. It sums in float64, or else in float32 by `multiply(a, b)`."""
    linear, params = Linear(problem, multiply), problem.params

    def run(x: Array, out: Array) -> None:
        windows, matrix = _patches_and_matrix(problem, x)
        lines = max(_PATCH_ELEMENTS // max(math.prod(windows.shape[2:]), 1), 1)
        images = max(lines // out.shape[1], 1)
        for first in range(0, len(out), images):
            for top in range(0, out.shape[1], lines):
                part = np.s_[first : first + images, top : top + lines]
                rows = _as_rows(windows[part], params["groups"])
                out[part] = linear(rows, matrix, params["bias"]).reshape(out[part].shape)

    return run


def _accuracy(problem: Problem) -> Accuracy:
    params = problem.params

    def slack(expected: Array, x: Array) -> Array:
        windows, matrix = _patches_and_matrix(problem, x)
        rows = _as_rows(windows, params["groups"])
        shape = len(rows), len(matrix)
        extra = _winograd_error(x, params).reshape(shape) if SUITS_WINOGRAD(problem) else 0
        bound = Linear(problem).slack(expected.reshape(shape), rows, matrix, params["bias"], extra)
        return np.broadcast_to(bound, shape).reshape(expected.shape)

    return Accuracy(ulps=1, slack=slack)


def _winograd_error(x: Array, params: Mapping[str, Any]) -> Array:
    """Bound each output's error by its own window, or by any tile that it may be in if less."""
    weights = np.abs(params["weights"].astype(np.float64))
    gains = weights.max((0, 1, 2), initial=0)
    weighted = np.nan_to_num(np.abs(x) * gains, posinf=0).max(3, keepdims=True, initial=0)
    window = slides(params)
    around = [
        Slide(3 + 2 * _AROUND_A_TILE, 1, 1, (before + _AROUND_A_TILE, after + _AROUND_A_TILE))
        for before, after in map(Slide.margins, window, x.shape[1:3])
    ]
    in_window, in_tile = (patches(weighted, each, 0).max((3, 4)) for each in (window, around))
    largest = np.minimum(WINOGRAD_CONTRAST * in_window, in_tile)
    error = error_per_magnitude(x.shape[3]) + _WINOGRAD_ROUNDINGS * 2.0**-24
    shares = (weights / np.where(gains > 0, gains, 1)).sum((1, 2, 3))
    return np.asarray(_WINOGRAD_GAIN * error * largest * shares)


def _weights(problem: Problem) -> Array:
    """The weights, of which only the shape and the dtype may be used."""
    weights: Array = outlined(problem.params)["weights"]
    return weights


def of_weights(description: str, test: Callable[[tuple[int, ...], int], bool]) -> Selector:
    """A selector for `conv2d`, from `test(the weights' shape, groups)`."""
    return Selector(
        description,
        lambda p: test(_weights(p).shape, p.params["groups"]),
        lambda p: f"given weights of {_weights(p).shape} and groups={p.params['groups']}",
    )


def enough_tiles(side: int, least: int) -> Selector:
    """A selector for output images that take at least so many square tiles to cover."""

    def count(problem: Problem) -> int | None:
        _, height, width, _ = problem.output.shape
        return None if height is None or width is None else -(-height // side) * -(-width // side)

    return Selector(
        f"at least {least} tiles of {side}×{side} in an image",
        lambda problem: None if (found := count(problem)) is None else found >= least,
        lambda problem: f"given {count(problem)}",
        SHAPE | SETTINGS,
    )


_FLOAT32_WEIGHTS = Selector(
    "float32 weights",
    lambda problem: _weights(problem).dtype == np.float32,
    lambda problem: f"given {_weights(problem).dtype}",
)

#: The problems that Winograd's algorithm may be used for, and that so have its wider bound.
SUITS_WINOGRAD = (
    dtype("float32")
    & _FLOAT32_WEIGHTS
    & of_weights("a 3×3 kernel", lambda shape, groups: shape[1:3] == (3, 3))
    & param(stride=1, dilation=1, groups=1)
)

_UNEVEN_PADDING = Selector(
    "padding that is 'same' or differs between sides",
    lambda problem: not isinstance(problem.params["padding"][0], int),
    lambda problem: f"given padding={problem.params['padding']}",
)
_OPERATOR_ACTIVATION = Selector(
    "an operator as the activation",
    lambda problem: not isinstance(problem.params["activation"], str | None),
    lambda problem: f"given activation={problem.params['activation']}",
)
_OTHER_FLOATS = Selector(
    "floats other than float32",
    lambda problem: any(
        array is not None and array.dtype.name in ("float64", *HALF_FLOATS)
        for array in (problem.inputs[0], _weights(problem), problem.params["bias"])
    ),
    lambda problem: "given only float32",
)


def _case(
    name: str,
    *,
    images: int,
    height: int,
    width: int,
    channels: int = 1,
    filters: int = 1,
    groups: int = 1,
    kernel_height: int = 3,
    kernel_width: int = 3,
    **params: Any,
) -> Case:
    """`channels` and `filters` are those of one group."""
    random, count = np.random.default_rng(0), groups * filters
    x = TensorInfo((images, height, width, groups * channels), name)
    kernel = count, kernel_height, kernel_width, channels
    params |= {"bias": samples(random, "float32", count), "groups": groups}
    if name not in BYTES:
        return Case(x, weights=samples(random, name, *kernel), **params)
    x = TensorInfo(x.shape, name, sample_quantization(name, 8, 5))
    params["weights"] = samples(random, "int8", *kernel)
    params["weights_quant"] = Quantization(random.uniform(1e-3, 3e-3, count), axis=0)
    out = TensorInfo([None] * 4, name, sample_quantization(name, 20, -20))
    return Case(x, out=replace(out, shape=conv2d.problem(x, **params).output.shape), **params)


def _cases() -> Iterator[Case]:
    def resizable(
        name: str, image: tuple[int, int, int], sizes: dict[str, Any], **params: Any
    ) -> Case:
        images, height, width = image
        make = functools.partial(_case, name, **params)
        return Resizable(make, images=(images, 4), height=height, width=width, **sizes)

    def dense(channels: int, filters: int, kernel: tuple[int, int] | None = None) -> dict[str, Any]:
        taps = {"kernel_height": (kernel[0], 8), "kernel_width": (kernel[1], 8)} if kernel else {}
        return {"channels": channels, "filters": filters, **taps}

    yield resizable("float32", (1, 14, 14), dense(32, 32), padding=1)
    yield resizable("float32", (2, 9, 14), dense(19, 21), padding=(0, 2), activation="relu")
    strided = {"stride": 2, "padding": 3, "activation": "relu6"}
    yield resizable("float32", (1, 15, 12), dense(3, 18, (7, 5)), **strided)
    pointwise = {"kernel_height": 1, "kernel_width": 1, "activation": activations.hard_swish}
    yield resizable("float32", (2, 6, 5), dense(8, 3), **pointwise)
    grouped = dense(6, 5, (2, 3)) | {"groups": (2, 5)}
    yield resizable("float32", (1, 9, 8), grouped, dilation=2, padding=((1, 0), (0, 2)))
    taps = {"kernel_height": (3, 8), "kernel_width": (3, 8)}
    for name in (*available(NARROW_FLOATS), *BYTES):
        yield resizable(name, (2, 8, 90), {"filters": (2, 4), **taps}, padding="same")
        stride = 1 if name == "uint8" else 2
        yield resizable(name, (2, 9, 17), {"groups": 19, **taps}, stride=stride, padding="same")
    for name in available([*HALF_FLOATS, "float64"]):
        yield resizable(name, (1, 5, 6), dense(7, 9, (2, 2)))
    yield resizable("int8", (1, 9, 8), dense(19, 21), stride=2, padding=1)
    yield resizable("uint8", (1, 6, 9), dense(19, 21), padding=1, activation="relu")


@operator(
    "conv2d",
    _infer,
    signature="(h,w,c)->(y,x,f)",
    reference=conv2d_in_numpy,
    accuracy=_accuracy,
    cases=_cases,
    params={
        "weights": array_parameter,
        "bias": array_parameter,
        "stride": functools.partial(as_pair, "stride"),
        "padding": as_padding,
        "dilation": functools.partial(as_pair, "dilation"),
        "groups": functools.partial(as_count, "groups", least=1),
        "activation": as_activation,
    },
    new={
        "dilation": ~param(dilation=1),
        "groups": ~param(groups=1),
        "weights_quant": quantized() | ~param(weights_quant=None),
        "uneven_padding": _UNEVEN_PADDING,
        "operator_activation": _OPERATOR_ACTIVATION,
        "other_floats": _OTHER_FLOATS,
    },
)
def conv2d(
    x: Any,
    *,
    weights: Any,
    bias: Any = None,
    stride: int | tuple[int, int] = 1,
    padding: Any = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    activation: Any = None,
    weights_quant: Quantization | None = None,
) -> Any:
    """Convolve NHWC images with weights of shape (out, kh, kw, in / groups).

    The weights are packed once, at configure. The dtypes, `bias`, `activation` and `weights_quant`
    are as `dense` takes them, except that weights are not quantized by block.

    - `stride` and `dilation` are each an integer, or (vertical, horizontal).
    - `padding` is either of those; ((top, bottom), (left, right)); `"valid"`, which is none; or
      `"same"`, which gives ⌈size / stride⌉ outputs and puts any odd unit at the end. On quantized
      data it stands for real zero.
    - `groups` cuts the channels and the filters into that many equal runs, and a filter sees only
      its own.

    An input whose channels or pixels are not next to each other in memory may be copied first.
    """
