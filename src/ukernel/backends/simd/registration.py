"""How this backend adds its rows."""

from typing import Any

import ukernel as uk
from ukernel import vector

PRIORITY = -100


def add_rows(
    registry: uk.Registry, operator: Any, *row: Any, any_size: bool = True, **more: Any
) -> None:
    """`vector.add_rows`. These rows keep up with their operators, so they take all that is new."""
    takes = getattr(operator, "new", ())
    vector.add_rows(
        registry, operator, *row, priority=PRIORITY, takes=takes, any_size=any_size, **more
    )


def add_plans(registry: uk.Registry, operator: Any, *row: Any, **more: Any) -> None:
    """The same for `vector.add_plans`."""
    more = {"takes": operator.new, "any_size": True} | more
    vector.add_plans(registry, operator, *row, priority=PRIORITY, **more)


def native_half(name: str) -> list[str]:
    """The capabilities that serve plain arithmetic in this dtype."""
    return [vector.HALF_ARITHMETIC] if name == "float16" else []
