"""Vector kernels, written in Python and compiled for each target."""

import ukernel as uk
from ukernel.backends.simd import (
    activations,
    arithmetic,
    conversion,
    convolution,
    fusion,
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
    ranges,
    reductions,
    top_k,
    packing,
    winograd,
    convolution,
    fusion,
)


@uk.hookimpl
def ukernel_register(registry: uk.Registry) -> None:
    for family in _FAMILIES:
        family.register(registry)
