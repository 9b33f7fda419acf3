"""Convolution as one matrix product, which both built-in backends use."""

from collections.abc import Callable

import numpy as np

from ukernel.backends.buffers import dense
from ukernel.core.dtypes import Array
from ukernel.ops.convolution import TOLERANCE, Layer

_PATCH_BYTES = 4 << 20  # copied at a time, so that memory does not grow with the image
# Of the largest input times a filter's norm: the most that was measured where random sums cancel.
_ERROR_PER_TERM = 1.6e-6


def convolve(
    layer: Layer, finish: Callable[[Array], object] | None = None
) -> Callable[[Array, Array], None]:
    """A row's `run`. `finish` replaces NumPy for the bias and activation of a (P, C) block."""
    in_float32, error_of = _product(layer, np.float32, finish), rounding_error(layer)

    def run(x: Array, out: Array) -> None:
        in_float32(x, out)
        repair(layer, x, out, error_of(x), _largest(out))

    return run


def rounding_error(layer: Layer) -> Callable[[Array], Array]:
    """For each image, an estimate of what float32 sums lose."""
    squares = np.einsum("fyxc,fyxc->f", layer.weights, layer.weights, dtype=np.float64)
    gain = _ERROR_PER_TERM * np.sqrt(squares.max(initial=0))
    return lambda x: _largest(x) * gain


def repair(layer: Layer, x: Array, out: Array, errors: Array, largest: Array) -> None:
    """Do again in float64 each image whose error may be too much beside its largest output."""
    pairs = enumerate(zip(errors.tolist(), largest.tolist(), strict=True))
    if doubtful := [k for k, (error, output) in pairs if not error <= TOLERANCE * output < np.inf]:
        in_float64 = _product(layer, np.float64)
        for k in doubtful:
            in_float64(x[k : k + 1], out[k : k + 1])


def _largest(images: Array) -> Array:
    axes = 1, 2, 3
    return np.asarray(np.maximum(images.max(axes, initial=0), -images.min(axes, initial=0)))


def _product(
    layer: Layer, dtype: type[np.generic], finish: Callable[[Array], object] | None = None
) -> Callable[[Array, Array], None]:
    finish = finish or (lambda block: np.clip(block + layer.bias, *layer.bounds, out=block))
    filters, depth = len(layer.weights), layer.weights[:1].size
    matrix = np.ascontiguousarray(layer.weights.reshape(filters, depth).T, dtype)

    def run(x: Array, out: Array) -> None:
        height, width = out.shape[1:3]
        lines = max(_PATCH_BYTES // max(4 * width * depth, 1), 1)
        with dense(out, dtype=dtype) as result:
            for patches, image in zip(layer.patches(x), result, strict=True):
                for top in range(0, height, lines):
                    block = image[top : top + lines].reshape(-1, filters)
                    columns = patches[top : top + lines].reshape(len(block), depth)
                    finish(np.matmul(np.ascontiguousarray(columns, dtype), matrix, out=block))

    return run
