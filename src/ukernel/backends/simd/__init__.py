"""Vector kernels, written in Python and compiled for each target."""

from ukernel.backends.simd import (
    activations,
    arithmetic,
    conversion,
    convolution,
    fusion,
    packing,
    ranges,
    winograd,
)
from ukernel.registry.plugins import hookimpl
from ukernel.registry.rows import Registry


@hookimpl
def ukernel_register(registry: Registry) -> None:
    families = arithmetic, activations, conversion, ranges, packing, winograd, convolution, fusion
    for family in families:
        family.register(registry)
