"""`conv2d` as one of NumPy's matrix products."""

from collections.abc import Callable

import ukernel as uk
from ukernel.backends.im2col import convolve
from ukernel.ops.convolution import Layer
from ukernel.selectors import dtype
from ukernel.toolkit import Array


def _convolve(problem: uk.Problem) -> Callable[[Array, Array], None]:
    return convolve(Layer.of(problem.params))


def register(add: Callable[..., None]) -> None:
    add(uk.conv2d, "numpy_conv2d_im2col", when=dtype("float32"), prepare=_convolve)
