"""`pack_channels` and `unpack_channels`, which convert between (P, C) and planes of B channels."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.forms import as_count
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops.common import (
    ACTIVATION_BOUNDS,
    EXACT,
    float32_parameter,
    require_choice,
    require_float32,
)
from ukernel.registry.cases import Accuracy, Case, Resizable
from ukernel.runtime.define import operator

_BLOCKS = (4, 8, 16)


def bias_values(bias: object, channels: int) -> Array:
    """Check a bias parameter. No bias is the same as −0, since adding that changes no bits."""
    if bias is None:
        return np.full(channels, -0.0, np.float32)
    values = float32_parameter("bias", bias, "C")
    _require_length(TensorInfo.of(values), channels)
    return values


def _require_length(bias: TensorInfo, channels: int) -> None:
    if not bias.admits((channels,)):
        raise ValidationError(f"wanted a bias of shape ({channels},); given {bias.shape}")


def _infer_pack(x: TensorInfo, block: int) -> TensorInfo:
    require_float32(x, "x", "P, C")
    require_choice("block", block, _BLOCKS)
    (pixels, channels), block = x.shape, int(block)
    return TensorInfo((None if channels is None else -(-channels // block), pixels, block), x.dtype)


def _pack_reference(problem: Problem) -> Callable[..., None]:
    def run(x: Array, out: Array) -> None:
        groups, pixels, block = out.shape
        padded = np.pad(x, ((0, 0), (0, groups * block - x.shape[1])))
        out[...] = padded.reshape(pixels, groups, block).transpose(1, 0, 2)

    return run


def _pack_case(block: int, pixels: int, channels: int) -> Case:
    return Case(TensorInfo((pixels, channels), "float32"), block=block)


def _pack_cases() -> Iterator[Case]:
    for block, (pixels, channels) in itertools.product(_BLOCKS, [(70, 19), (1, 3)]):
        yield Resizable(functools.partial(_pack_case, block), pixels=pixels, channels=channels)


@operator(
    "pack_channels", _infer_pack, reference=_pack_reference, accuracy=EXACT, cases=_pack_cases
)
def pack_channels(x: Any, *, block: int) -> Any:
    """(P, C) to (⌈C / block⌉, P, block), padded with zeros. `block` is 4, 8 or 16."""


def _infer_unpack(
    packed: TensorInfo,
    *bias_input: TensorInfo,
    channels: int,
    activation: object,
    bias: object = None,
) -> TensorInfo:
    require_float32(packed, "packed", "⌈C / B⌉, P, B")
    require_choice("activation", activation, ACTIVATION_BOUNDS)
    groups, pixels, block = packed.shape
    channels = as_count("channels", channels)
    if block is not None:
        require_choice("the block, the last axis of packed,", block, _BLOCKS)
        if groups not in (None, wanted := -(-channels // block)):
            raise ValidationError(
                f"wanted {wanted} planes for {channels} channels in blocks of {block}; "
                f"given {groups}"
            )
    for info in bias_input:
        require_float32(info, "bias", "C")
        _require_length(info, channels)
    if bias is not None:
        bias_values(bias, channels)
    return TensorInfo((pixels, channels), packed.dtype)


def _unpack_reference(problem: Problem) -> Callable[..., None]:
    channels, bounds = problem.params["channels"], ACTIVATION_BOUNDS[problem.params["activation"]]
    stored = bias_values(problem.params.get("bias"), channels)

    def run(packed: Array, *rest: Array) -> None:
        *given, out = rest
        flat = packed.transpose(1, 0, 2).reshape(len(out), -1)
        out[...] = np.clip(flat[:, :channels] + (given[0] if given else stored), *bounds)

    return run


def _unpack_case(block: int, bias: str, activation: str | None, pixels: int, channels: int) -> Case:
    packed = TensorInfo((-(-channels // block), pixels, block), "float32")
    values, params = np.linspace(-2, 3, channels, dtype=np.float32), {"activation": activation}
    if bias == "input":
        return Case(packed, values, channels=channels, **params)
    return Case(packed, bias=values if bias == "stored" else None, channels=channels, **params)


def _unpack_cases() -> Iterator[Case]:
    activations = itertools.cycle([*ACTIVATION_BOUNDS, None])
    for block, bias in itertools.product(_BLOCKS, ["none", "stored", "input"]):
        make = functools.partial(_unpack_case, block, bias, next(activations))
        yield Resizable(make, pixels=70, channels=19)


@operator(
    "unpack_channels",
    _infer_unpack,
    reference=_unpack_reference,
    accuracy=Accuracy(),
    cases=_unpack_cases,
    numbers="beside",
)
def unpack_channels(
    packed: Any, bias: Any = None, *, channels: int, activation: str | None = None
) -> Any:
    """(⌈C / B⌉, P, B) to (P, C), adding a bias and applying `"relu"` or `"relu6"`.

    out[p, c] = activation(packed[c // B, p, c % B] + bias[c]). Planes and rows that are padded are
    read as strided views, and are not copied.

    A bias given by keyword is stored in the kernel. One given by position is an input of `run`.
    """
