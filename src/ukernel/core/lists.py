"""Nested lists and tuples, taken apart at the speed of C."""

import itertools
from typing import Any

from ukernel.core.errors import ValidationError

MAX_AXES = 64  # NumPy's limit


def leaves(value: Any) -> list[Any]:
    """What is in the innermost lists, in order."""
    return flattened(value)[0]


def flattened(value: Any) -> tuple[list[Any], frozenset[type], tuple[int, ...]]:
    """The leaves, their classes, and the shape that they make, which must be regular."""
    items = [value]
    shape: list[int] = []
    while (kinds := frozenset(map(type, items))) and all(
        issubclass(k, list | tuple) for k in kinds
    ):
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) == MAX_AXES:
            fault = "its rows differ in length" if len(lengths) > 1 else "it is nested too deeply"
            raise ValidationError(f"cannot read a list as an array: {fault}")
        shape += lengths
        items = list(itertools.chain.from_iterable(items))
    return items, kinds, tuple(shape)
