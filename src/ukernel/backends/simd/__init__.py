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

# In these, neither the target nor the method changes a result, so tuning may choose any row.
_SAME_BITS = {
    arithmetic,
    activations,
    conversion,
    ranges,
    reductions,
    top_k,
    blocks,
    matrices,
    packing,
    winograd,
}


@uk.hookimpl
def ukernel_register(registry: uk.Registry) -> None:
    for family in _FAMILIES:
        family.register(registry.with_same_bits() if family in _SAME_BITS else registry)
