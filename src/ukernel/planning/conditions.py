"""Questions about sizes, as the packer and the partitioner ask them of concrete ones."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

Int: TypeAlias = Any
Bool: TypeAlias = Any
_Key = TypeVar("_Key")


def surely(condition: Bool) -> bool:
    """Whether the condition holds at every size that can get here."""
    return bool(condition)


def maybe(condition: Bool) -> bool:
    """Whether the condition can hold."""
    return bool(condition)


def negated(condition: Bool) -> Bool:
    """The opposite condition."""
    return not condition


def select(condition: Bool, a: Int, b: Int) -> Int:
    """`a if condition else b`."""
    return a if condition else b


def known(size: Int) -> int | None:
    """The size, if it can have only one value here."""
    return int(size)


def is_farther(a: Int, b: Int) -> bool:
    """Whether the stride `a` leads further than `b`."""
    return bool(abs(a) > abs(b))


def cases(condition: Bool) -> Iterator[bool]:
    """The values that the condition may have."""
    yield bool(condition)


def first_of(pairs: Iterable[tuple[_Key, Bool]]) -> Iterator[_Key]:
    """The key of the first condition that holds."""
    yield next(key for key, condition in pairs if condition)
