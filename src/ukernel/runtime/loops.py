"""What `prepare` may return for Python code, besides a plain function."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Windowed:
    """A row that divides its own work: `run(*inputs, *outputs, window)`.

    It is given whole arrays, and writes only the window, which is cut only along `axes`. `cost` is
    the time per byte over that of a copy, and decides how soon threads are worth it.
    """

    run: Callable[..., object]
    axes: tuple[int, ...]
    assembly: Callable[[], str] | None = None
    _: KW_ONLY
    cost: int = 1


@dataclass(frozen=True, eq=False)
class Returning:
    """A row like the reference: `compute(*inputs)` returns the result, or a tuple of results."""

    compute: Callable[..., Any]
