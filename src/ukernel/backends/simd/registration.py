"""How this backend registers its implementations: at its own priority, and for every problem."""

from typing import Any

import ukernel as uk
from ukernel import vector

PRIORITY = -100


def add_rows(registry: uk.Registry, operator: Any, *arguments: Any, **options: Any) -> None:
    """Call `vector.add_rows` with this backend's defaults."""
    vector.add_rows(registry, operator, *arguments, **_defaults(operator) | options)


def add_plans(registry: uk.Registry, operator: Any, *arguments: Any, **options: Any) -> None:
    """Call `vector.add_plans` with this backend's defaults."""
    vector.add_plans(registry, operator, *arguments, **_defaults(operator) | options)


def _defaults(operator: object) -> dict[str, Any]:
    """Built-in kernels take all that is `new` in their operators, at any size."""
    return {"priority": PRIORITY, "takes": getattr(operator, "new", ()), "any_size": True}
