"""What a fused function returns: arrays, alone or in tuples, lists and dicts."""

import copy
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ukernel.fusion import meanings
from ukernel.fusion.errors import TracingError
from ukernel.fusion.nodes import Computed, Node
from ukernel.fusion.tracing import Traced

_PLAIN = (np.ndarray, np.generic, Number, str, np.dtype, type(None))


def items_of(returned: Any) -> Iterator[Any]:
    """Everything in the containers, in order."""
    if type(returned) is not Traced and isinstance(returned, tuple | list | dict):
        for item in returned.values() if isinstance(returned, dict) else returned:
            yield from items_of(item)
    elif isinstance(returned, _PLAIN):
        yield returned
    else:
        raise TracingError(
            f"wanted arrays as results, or tuples, lists or dicts of them; given {returned!r}"
        )


def rebuilt(returned: Any, result_for: Callable[[Any], Any]) -> Any:
    """The same containers, with each item replaced."""
    if isinstance(returned, dict):
        same_kind = copy.copy(returned)
        for key, item in returned.items():
            same_kind[key] = rebuilt(item, result_for)
        return same_kind
    if not isinstance(returned, tuple | list):
        return result_for(returned)
    items = [rebuilt(item, result_for) for item in returned]
    return getattr(returned, "_make", type(returned))(items)


def as_steps(results: Sequence[Node]) -> list[Node]:
    """The results, with a copy of any that is not a step, or that is there already."""
    return [
        x if isinstance(x, Computed) and x not in results[:k] else meanings.astype(x, x.dtype)
        for k, x in enumerate(results)
    ]
