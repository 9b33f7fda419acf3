"""Vector kernels, written in Python and compiled for each target."""

import ukernel as uk
from ukernel.backends.simd import (
    activations,
    arithmetic,
    blocks,
    conversion,
    convolution,
    fusion,
    matrices,
    packing,
    ranges,
    reductions,
    top_k,
    winograd,
)

_FAMILIES = (
    arithmetic,
    activations,
    conversion,
    blocks,
    ranges,
    reductions,
    top_k,
    matrices,
    packing,
    winograd,
    convolution,
    fusion,
)


@uk.hookimpl
def ukernel_register(registry: uk.Registry) -> None:
    for family in _FAMILIES:
        family.register(registry)
