"""Convolution as one matrix product, which both built-in backends use."""

from collections.abc import Callable

import numpy as np

from ukernel.backends.buffers import dense
from ukernel.core.dtypes import Array
from ukernel.ops.convolution import Layer

_PATCH_BYTES = 4 << 20  # copied at a time, so that memory does not grow with the image


def convolve(
    layer: Layer, finish: Callable[[Array], object] | None = None
) -> Callable[[Array, Array], None]:
    """A row's `run`. `finish` replaces NumPy for the bias and activation of a (P, C) block."""
    finish = finish or (lambda block: np.clip(block + layer.bias, *layer.bounds, out=block))
    filters, depth = len(layer.weights), layer.weights[:1].size
    matrix = np.ascontiguousarray(layer.weights.reshape(filters, depth).T)

    def run(x: Array, out: Array) -> None:
        height, width = out.shape[1:3]
        lines = max(_PATCH_BYTES // max(4 * width * depth, 1), 1)
        with dense(out) as result:
            for patches, image in zip(layer.patches(x), result, strict=True):
                for top in range(0, height, lines):
                    block = image[top : top + lines].reshape(-1, filters)
                    columns = patches[top : top + lines].reshape(len(block), depth)
                    finish(np.matmul(np.ascontiguousarray(columns), matrix, out=block))

    return run
