"""Numba, which refuses a NumPy that is newer than itself. Its columns are then left empty."""

import functools
from typing import Any

try:
    import numba
except ImportError:
    numba = None


def loop(function: Any = None, **options: Any) -> Any:
    """`numba.njit`, with an error model that tests no divisor, and so lets a loop be vectorised."""
    if function is None:
        return functools.partial(loop, **options)
    return numba and numba.njit(function, error_model="numpy", **options)
