"""Comparing a parameter with the value that a selector wants."""

from typing import Any

import numpy as np


def comparable(value: Any) -> Any:
    """The plain Python value that this stands for: a dtype's name, or a number."""
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, type) and issubclass(value, np.number | np.bool_):
        return value.__name__
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def same_value(given: Any, wanted: Any) -> bool:
    """Whether two values are equal. An array equals only an array, and nothing raises."""
    given, wanted = comparable(given), comparable(wanted)
    if given is wanted:
        return bool(not isinstance(given, float) or given == wanted)
    if isinstance(given, list | tuple) and isinstance(wanted, list | tuple):
        return len(given) == len(wanted) and all(map(same_value, given, wanted))
    arrays = [hasattr(v, "shape") and not isinstance(v, type | np.generic) for v in (given, wanted)]
    try:
        return (all(arrays) and np.array_equal(given, wanted)) or (
            not any(arrays) and bool(given == wanted)
        )
    except Exception:  # anyone's __eq__
        return False
