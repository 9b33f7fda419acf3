"""Comparing a parameter with the value that a selector wants."""

import numpy as np

from ukernel.core.errors import is_an_interruption
from ukernel.core.tensors import Foreign


def comparable(value: object) -> object:
    """The plain Python value that this stands for: a dtype's name, or a number."""
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, type) and issubclass(value, np.number | np.bool_):
        return value.__name__
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def same_value(given: Foreign, wanted: Foreign) -> bool:
    """Whether two values are equal. An array equals only an array, and nothing raises."""
    given, wanted = comparable(given), comparable(wanted)
    if given is wanted:
        return bool(not isinstance(given, float) or given == wanted)
    if isinstance(given, list | tuple) and isinstance(wanted, list | tuple):
        return len(given) == len(wanted) and all(map(same_value, given, wanted))
    if _is_an_array(given) != _is_an_array(wanted):
        return False
    try:
        return np.array_equal(given, wanted) if _is_an_array(given) else bool(given == wanted)
    except Exception as error:  # from anyone's __eq__
        if is_an_interruption(error):
            raise
        return False


def _is_an_array(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, type | np.generic)
