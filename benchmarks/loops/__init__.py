"""Functions with loops, as people write them. None changes its arguments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ELEMENTS, SLICES, PARTLY, SMALL = "elements", "slices and time steps", "partly compiled", "no loop"


class Program(NamedTuple):
    """`arguments(scale)` gives those for 1, 10 or 100 times the least work."""

    function: Callable
    kind: str
    arguments: Callable[[int], tuple]


def listed_in(programs: list[Program]) -> Callable:
    """A decorator, `(kind, arguments)`, that adds a function to a list."""

    def decorator(kind: str, arguments: Callable[[int], tuple]) -> Callable:
        return lambda function: programs.append(Program(function, kind, arguments)) or function

    return decorator


def side(least: int, scale: int, power: int) -> int:
    """A size for work that grows as this power of it."""
    return round(least * scale ** (1 / power))


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).random(shape)


def integers(stop: int, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).integers(0, stop, shape)


def positive_definite(n: int) -> np.ndarray:
    root = uniform(n, n)
    return root @ root.T + n * np.eye(n)


def sparse(rows: int, per_row: int = 8) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A square matrix in CSR form: where each row starts, the columns, and the values."""
    return np.arange(rows + 1) * per_row, integers(rows, rows * per_row), uniform(rows * per_row)
