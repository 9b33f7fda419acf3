"""Four chains, each written for ukernel, for NumPy (plainly and in place) and for Numba."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from benchmarks.arrays import aligned, random
from benchmarks.peers import Peer, numpy, numpy_table
from benchmarks.peers.numba_loops import loop
from benchmarks.task import Task

Array = np.ndarray
f32 = np.float32


class Chain(NamedTuple):
    """`loop(*inputs, out)` is Numba's, and `plain(*inputs)` is NumPy with temporaries."""

    task: Callable[[int], Task]
    plain: Callable[..., Array]
    in_place: Peer
    loop: Callable[..., None]


# A camera frame to a model's input


@uk.fuse
def to_model_input(frame: Any, mean: Any, std: Any) -> Any:
    x = uk.divide(uk.subtract(uk.cast(frame, dtype="float32"), mean), std)
    return uk.quantize(x, quant=uk.Quantization(0.02, -5), dtype="int8")


def _frame_task(n: int) -> Task:
    mean, std = aligned(f32([123.7, 116.3, 103.5])), aligned(f32([58.4, 57.1, 57.4]))
    return Task(to_model_input, [random((n // 3, 3), "uint8"), mean, std])


def _frame_plain(frame: Array, mean: Array, std: Array) -> Array:
    return (np.rint((frame.astype(f32) - mean) / std / f32(0.02)) - 5).clip(-128, 127).astype("i1")


def _frame_in_place(frame: Array, mean: Array, std: Array, x: Array, out: Array) -> None:
    planes = x.reshape(3, -1)  # so that the inner loops are long
    planes[...] = frame.T
    planes -= mean[:, None]
    planes /= std[:, None]
    planes /= f32(0.02)
    np.rint(planes, out=planes)
    planes -= 5
    planes.clip(-128, 127, out=planes)
    for channel, plane in enumerate(planes):
        out[:, channel] = plane


@loop(inline="always")
def _code(pixel: int, mean: float, std: float) -> int:
    steps = np.rint((f32(pixel) - mean) / std / f32(0.02)) - f32(5)
    return np.int8(np.int32(min(max(steps, f32(-128)), f32(127))))


@loop
def _frame_loop(frame: Array, mean: Array, std: Array, out: Array) -> None:
    pixels, codes = frame.reshape(-1), out.reshape(-1)  # a constant stride of 3 is vectorised
    m0, m1, m2, s0, s1, s2 = mean[0], mean[1], mean[2], std[0], std[1], std[2]
    for i in range(len(frame)):
        codes[3 * i] = _code(pixels[3 * i], m0, s0)
        codes[3 * i + 1] = _code(pixels[3 * i + 1], m1, s1)
        codes[3 * i + 2] = _code(pixels[3 * i + 2], m2, s2)


# A gated unit


@uk.fuse
def gate(x: Any, y: Any) -> Any:
    return uk.sigmoid(x * 1.702) * x * y


def _gate_plain(x: Array, y: Array) -> Array:
    return x * y / (1 + np.exp(x * -1.702))


def _gate_in_place(x: Array, y: Array, out: Array) -> None:
    np.exp(np.multiply(x, -1.702, out=out), out=out)
    out += 1
    np.divide(x, out, out=out)
    out *= y


@loop(fastmath=True)
def _gate_loop(x: Array, y: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = x[i] * y[i] / (f32(1) + math.exp(x[i] * f32(-1.702)))


# Two tracks of audio, each with a gain


@uk.fuse
def mix(a: Any, b: Any) -> Any:
    total = uk.cast(a, dtype="float32") * 0.8 + uk.cast(b, dtype="float32") * 0.6
    return uk.cast(total, dtype="int16")


def _mix_plain(a: Array, b: Array) -> Array:
    return np.rint(a * f32(0.8) + b * f32(0.6)).clip(-32768, 32767).astype(np.int16)


def _mix_in_place(a: Array, b: Array, total: Array, term: Array, out: Array) -> None:
    np.multiply(a, f32(0.8), out=total, dtype=f32)
    total += np.multiply(b, f32(0.6), out=term, dtype=f32)
    out[...] = np.rint(total, out=total).clip(-32768, 32767, out=total)


@loop
def _mix_loop(a: Array, b: Array, out: Array) -> None:
    for i in range(len(out)):
        total = np.rint(f32(a[i]) * f32(0.8) + f32(b[i]) * f32(0.6))
        out[i] = np.int32(min(max(total, f32(-32768)), f32(32767)))


# A tone curve on bytes, which is a table to anyone who writes it with care


@uk.fuse
def tone_curve(pixels: Any) -> Any:
    level = (uk.cast(pixels, dtype="float32") - 128) / 32
    return uk.cast(uk.sigmoid(level) * 255, dtype="uint8")


def _tone_plain(pixels: Array) -> Array:
    return np.rint(255 / (1 + np.exp((128 - pixels.astype(f32)) / 32))).astype(np.uint8)


@loop
def _tone_loop(pixels: Array, out: Array) -> None:
    table = np.empty(256, np.uint8)
    for level in range(256):
        table[level] = np.rint(255 / (1 + math.exp((128 - level) / 32)))
    for i in range(len(out)):
        out[i] = table[pixels[i]]


def _flat(operator: uk.Operator, dtypes: Sequence[str], n: int, slack: float = 0) -> Task:
    return Task(operator, [random(n, dtype) for dtype in dtypes], slack=slack)


CHAINS = {
    "to_model_input, uint8 to int8": Chain(
        _frame_task, _frame_plain, numpy(_frame_in_place, "in place", ["float32"]), _frame_loop
    ),
    "sigmoid gate, f32": Chain(
        functools.partial(_flat, gate, ["float32"] * 2),
        _gate_plain,
        numpy(_gate_in_place, "in place"),
        _gate_loop,
    ),
    "mix with gains, int16": Chain(
        functools.partial(_flat, mix, ["int16"] * 2),
        _mix_plain,
        numpy(_mix_in_place, "in place", ["float32"] * 2),
        _mix_loop,
    ),
    "tone curve, uint8": Chain(
        functools.partial(_flat, tone_curve, ["uint8"], slack=1),
        _tone_plain,
        numpy_table,
        _tone_loop,
    ),
}
