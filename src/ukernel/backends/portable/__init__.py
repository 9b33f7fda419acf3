"""Implementations in plain NumPy that beat the reference, for CPUs with no vector target."""

import functools
import importlib
from collections.abc import Callable

import ukernel as uk

PRIORITY = -200

# Each module of this backend is imported at the first use of an operator from those listed for it.
_FAMILIES = {
    "ufuncs": ["ukernel.ops.arithmetic", "ukernel.ops.activations", "ukernel.ops.conversion"],
    "tables": ["ukernel.ops.activations"],
    "reductions": ["ukernel.ops.reductions"],
    "products": ["ukernel.ops.products", "ukernel.ops.convolution"],
    "fusion": ["ukernel.fusion"],
}


@uk.hookimpl
def ukernel_register(registry: uk.Registry) -> None:
    add = functools.partial(registry.add, priority=PRIORITY, any_size=True)
    for family, modules in _FAMILIES.items():
        registry.on_first_use(modules, functools.partial(_register, family, add))


def _register(family: str, add: Callable[..., None]) -> None:
    importlib.import_module(f"{__name__}.{family}").register(add)
