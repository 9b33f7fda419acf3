"""How this backend registers its implementations: at its own priority, and for every problem."""

from typing import Any

import ukernel as uk
from ukernel import vector

PRIORITY = -100


def add_rows(
    registry: uk.Registry, operator: Any, *arguments: Any, any_size: bool = True, **options: Any
) -> None:
    """Call `vector.add_rows`. Built-in kernels take all that is `new` in their operators."""
    takes = getattr(operator, "new", ())
    vector.add_rows(
        registry, operator, *arguments, priority=PRIORITY, takes=takes, any_size=any_size, **options
    )


def add_plans(registry: uk.Registry, operator: Any, *arguments: Any, **options: Any) -> None:
    """Call `vector.add_plans`, with the same defaults as `add_rows`."""
    options = {"takes": operator.new, "any_size": True} | options
    vector.add_plans(registry, operator, *arguments, priority=PRIORITY, **options)


def native_half(name: str) -> list[str]:
    """The targets' capabilities that plain arithmetic in this dtype can use."""
    return [vector.HALF_ARITHMETIC] if name == "float16" else []
