"""What NumPy and PyTorch have no single function for, written with no allocation."""

from typing import Any

import numpy as np
import torch

from ukernel import Quantization

Array = Any  # of NumPy, or of whichever `library` is given

_INT16_LIMITS = {
    np: (np.int16(-32768), np.int16(32767)),
    torch: tuple(torch.tensor([-32768, 32767], dtype=torch.int16)),
}


def widening_add(a: Array, b: Array, wide: Array, out: Array) -> None:
    np.add(a, b, out=wide, dtype=np.int32)
    wide.clip(np.int32(-32768), np.int32(32767), out=wide)
    out[...] = wide


def clamping_add(library: Any, a: Array, b: Array, bound: Array, out: Array) -> None:
    """Saturates without leaving int16, by first limiting a to what b leaves room for."""
    low, high = _INT16_LIMITS[library]
    library.subtract(low, library.clip(b, low, 0, out=bound), out=bound)
    library.maximum(a, bound, out=out)
    library.subtract(high, library.clip(b, 0, high, out=bound), out=bound)
    library.minimum(out, bound, out=out)
    library.add(out, b, out=out)


def subtract_by_columns(a: Array, b: Array, out: Array) -> None:
    """Makes the long axis NumPy's inner loop."""
    np.subtract(a.T, b[:, None], out=out.T, order="C")


def sigmoid(x: Array, out: Array) -> None:
    np.exp(np.negative(x, out=out), out=out)
    out += 1
    np.reciprocal(out, out=out)


def softplus(x: Array, out: Array) -> None:
    np.log1p(np.exp(x, out=out), out=out)


def quantize(scale: Array, zero: Array, x: Array, steps: Array, out: Array) -> None:
    np.rint(np.divide(x, scale, out=steps), out=steps)
    steps += zero
    out[...] = steps.clip(-128, 127, out=steps)


def dequantize(scale: Array, zero: Array, codes: Array, out: Array) -> None:
    out[...] = codes
    out -= zero
    out *= scale


def quantized_add(
    quants: tuple[Quantization, ...], a: Array, b: Array, left: Array, right: Array, out: Array
) -> None:
    p, q, r = quants
    np.multiply(a, np.float32(p.scale / r.scale), out=left)
    left += np.multiply(b, np.float32(q.scale / r.scale), out=right)
    left += r.zero_point - (p.zero_point * p.scale + q.zero_point * q.scale) / r.scale
    out[...] = np.rint(left, out=left).clip(-128, 127, out=left)


def pack(x: Array, out: Array) -> None:
    planes, pixels, block = out.shape
    out[...] = x.reshape(pixels, planes, block).swapaxes(0, 1)


def unpack(library: Any, packed: Array, bias: Array, out: Array) -> None:
    planes, pixels, block = packed.shape
    blocks = out.reshape(pixels, planes, block)
    library.add(packed.swapaxes(0, 1), bias.reshape(planes, block), out=blocks)
    library.clip(out, 0, np.inf, out=out)


def winograd_left(library: Any, s: Array, b: Array, out: Array) -> None:
    library.matmul(b.T, s.reshape(len(s), -1), out=out.reshape(len(out), -1))


def copy(x: Array, out: Array) -> None:
    out[...] = x
