"""Rounding counts up, alike for a plan's sizes and a routine's values."""

from typing import TypeVar

from ukernel.vector import Vec

#: What a plan passes as a size, its routine receives as a `Vec`.
AnySize = TypeVar("AnySize", int, Vec)


def ceil_div(total: AnySize, size: AnySize | int) -> AnySize:
    """The number of pieces of `size` that cover `total`."""
    return (total + (size - 1)) // size


def round_up(total: AnySize, size: AnySize | int) -> AnySize:
    """The lowest multiple of `size` that is at least `total`."""
    return ceil_div(total, size) * size
