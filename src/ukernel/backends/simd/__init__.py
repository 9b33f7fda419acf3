"""Vector kernels, written in Python and compiled for each target."""

import functools
import importlib

import ukernel as uk

# Each module of this backend is imported at the first use of an operator from those listed for it.
_FAMILIES = {
    "arithmetic": ["ukernel.ops.arithmetic"],
    "activations": ["ukernel.ops.activations"],
    "conversion": ["ukernel.ops.conversion"],
    "blocks": ["ukernel.ops.conversion"],
    "ranges": ["ukernel.ops.ranges"],
    "reductions": ["ukernel.ops.reductions", "ukernel.ops.norms"],
    "top_k": ["ukernel.ops.reductions"],
    "matrices": ["ukernel.ops.products"],
    "packing": ["ukernel.ops.packing"],
    "winograd": ["ukernel.ops.winograd"],
    "convolution": ["ukernel.ops.convolution", "ukernel.ops.pooling"],
    "fusion": ["ukernel.fusion"],
}

# In these families, the method can change a result's bits. In the others, neither it nor the target
# can, so tuning may choose any implementation.
_BITS_BY_METHOD = ("convolution", "fusion")


@uk.hookimpl
def ukernel_register(registry: uk.Registry) -> None:
    for family, modules in _FAMILIES.items():
        own = registry if family in _BITS_BY_METHOD else registry.with_same_bits()
        registry.on_first_use(modules, functools.partial(_register, family, own))


def _register(family: str, registry: uk.Registry) -> None:
    importlib.import_module(f"{__name__}.{family}").register(registry)
