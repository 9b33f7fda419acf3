"""Flattening nested lists and tuples, a level at a time so that the loops run in C."""

import itertools
from typing import Any

from ukernel.core.errors import ValidationError

MAX_AXES = 64  # NumPy's limit


def leaves(value: object) -> list[object]:
    """What is in the innermost lists, in order."""
    return flattened(value)[0]


def flattened(value: object) -> tuple[list[Any], frozenset[type], tuple[int, ...]]:
    """The leaves, their classes, and the shape that they make, which must be regular."""
    items: list[Any] = [value]
    shape: list[int] = []
    while True:
        kinds = frozenset(map(type, items))
        if not kinds or not all(issubclass(kind, list | tuple) for kind in kinds):
            return items, kinds, tuple(shape)
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) == MAX_AXES:
            fault = "its rows differ in length" if len(lengths) > 1 else "it is nested too deeply"
            raise ValidationError(f"cannot read a list as an array: {fault}")
        shape += lengths
        items = list(itertools.chain.from_iterable(items))
