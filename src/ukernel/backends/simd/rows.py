"""How this backend adds its rows."""

import functools
from typing import Any

import ukernel as uk
from ukernel import vector
from ukernel.selectors import Selector, dtype, quantized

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


@functools.cache
def plain(name: str) -> Selector:
    """Inputs of this dtype that are not quantized."""
    return dtype(name) & ~quantized() if "int" in name else dtype(name)
