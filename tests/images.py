"""Oracles for convolution and pooling, which go pixel by pixel, and random windows for them."""

import itertools
import math

import numpy as np
from helpers import wide


def windows(x, size, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    """For each output line and column, the (tap, pixel)s that are inside the image."""
    axes = []
    for axis, length in enumerate(x.shape[1:3]):
        reach = dilation[axis] * (size[axis] - 1) + 1
        if padding == "same":
            count = math.ceil(length / stride[axis])
            before = max((count - 1) * stride[axis] + reach - length, 0) // 2
        else:
            before, after = (0, 0) if padding == "valid" else padding[axis]
            count = len(range(-before, length + after - reach + 1, stride[axis]))
        starts = [place * stride[axis] - before for place in range(count)]
        taps = [enumerate(range(start, start + reach, dilation[axis])) for start in starts]
        axes.append([[(k, at) for k, at in each if 0 <= at < length] for each in taps])
    return axes


def convolved(x, weights, groups=1, **window):
    """In float64, with no bias."""
    x, weights = wide(x), wide(weights)
    lines, columns = windows(x, weights.shape[1:3], **window)
    out = np.zeros((len(x), len(lines), len(columns), groups, len(weights) // groups))
    x = x.reshape(*x.shape[:3], groups, weights.shape[3])
    weights = weights.reshape(groups, len(weights) // groups, *weights.shape[1:])
    for (i, line), (j, column) in itertools.product(enumerate(lines), enumerate(columns)):
        if line and column:
            (ky, y), (kx, at) = np.transpose(line)[..., None], np.transpose(column)
            out[:, i, j] = np.einsum("nhwgc,gohwc->ngo", x[:, y, at], weights[:, :, ky, kx])
    return out.reshape(*out.shape[:3], -1)


def pooled(x, reduce, size, **window):
    lines, columns = windows(x, size, **window)
    out = np.empty((len(x), len(lines), len(columns), x.shape[3]))
    for (i, line), (j, column) in itertools.product(enumerate(lines), enumerate(columns)):
        out[:, i, j] = reduce([wide(x[:, y, at]) for _, y in line for _, at in column], axis=0)
    return out


def any_padding(random, most):
    sides = tuple(tuple(random.integers(0, n, 2, endpoint=True).tolist()) for n in most)
    return ["same", "valid", sides, sides][random.integers(4)]


def laid_out(random, x):
    """The same values: as they are, within a larger array, reversed, or stored as NCHW."""
    kind = random.integers(5)
    if kind == 0:
        return x.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1)
    if kind == 1:
        return x[::-1, ::-1].copy()[::-1, ::-1]
    if kind == 2:
        larger = np.zeros(np.add(x.shape, random.integers(0, 2, 4)), x.dtype)
        part = larger[tuple(map(slice, x.shape))]
        part[...] = x
        return part
    return x
