"""The vector implementations of `conv2d` and pooling.

`general` and `winograd` are built on the matrix product. `depthwise`, `narrow`, `planar` and
`pooling` have loops of their own, and `images` has what they share. Which of them runs never
depends on the CPU or the batch, so neither do the bits.

The first of these that suits is chosen, and an unknown size counts as large:

- `narrow`: up to 4 filters of one channel each, such as Sobel's, with up to 256 taps, no dilation
  and a horizontal stride of 1. Lanes run along a line of the image.
- `depthwise`: groups of 1, 2, 4 or 8 filters that see one channel, or up to 8 if a filter is small.
  Lanes run along the channels.
- `winograd`: float32 3×3 with no stride, dilation or groups, and at least 8 channels and 8 filters.
  An image must have 9 tiles of 4×4 outputs, or else 4 tiles of 2×2.
- `planar`: floats with few filters for the size of their window. Lanes run along the lines of a
  copy that has a plane for each channel. It has the bits of `general`.
- `general`: the product of `dense`, for all else. A 1×1 layer reads the image where it lies, and
  others copy a block of patches at a time.
"""

import functools

import ukernel as uk
from ukernel import toolkit
from ukernel.backends.simd.convolution import depthwise, general, narrow, planar, pooling, winograd
from ukernel.backends.simd.product import HAS_A_BODY, INTEGER_CAPABILITIES
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import dtype

_FLOATS, _NARROW_FLOATS = dtype(*toolkit.FLOATS), dtype(*toolkit.NARROW_FLOATS)
_BYTES = dtype(*toolkit.BYTES)


def register(registry: uk.Registry) -> None:
    """Add the implementations, the most specialised first."""
    add = functools.partial(add_plans, registry, uk.conv2d)
    sums_in_float32 = _NARROW_FLOATS | _BYTES
    add("conv2d_narrow", sums_in_float32 & narrow.SUITS & HAS_A_BODY, narrow.prepare)
    add("conv2d_depthwise", sums_in_float32 & depthwise.SUITS & HAS_A_BODY, depthwise.prepare)
    for side, prefer in winograd.PREFERRED.items():
        name = f"f32_conv2d_winograd{side}x{side}"
        prepare = functools.partial(winograd.Winograd, side)
        add(name, winograd.SUITS & HAS_A_BODY, prepare, prefer=prefer)
    suits_planar = _NARROW_FLOATS & planar.SUITS & HAS_A_BODY
    add("conv2d_planar", suits_planar, planar.prepare, prefer=planar.PREFERRED)
    add("float_conv2d", _FLOATS & HAS_A_BODY, general.prepare)
    add("int8_conv2d", _BYTES & HAS_A_BODY, general.prepare, capabilities=INTEGER_CAPABILITIES)

    add_plans(registry, uk.max_pool2d, "max_pool2d", _FLOATS | _BYTES, pooling.prepare_max)
    add_plans(registry, uk.avg_pool2d, "avg_pool2d", _FLOATS, pooling.prepare_average)
