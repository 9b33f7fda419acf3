"""NumPy's ufuncs as implementations, for the problems on which they meet the specification."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel.selectors import Selector, dtype, param, quantized
from ukernel.toolkit import FLOATS, INTEGERS

_FLOATS = dtype(*FLOATS)
_PLAIN = ~quantized()
_NEVER_SATURATES = _FLOATS | (dtype(*INTEGERS) & _PLAIN & param(overflow="wrap"))
_IEEE = ("float16", "float32", "float64")

# Each operator, the function that writes its output, and the problems for which that is right.
_LOOPS: list[tuple[uk.Operator[..., Any], Callable[..., object], Selector]] = [
    (uk.add, np.add, _NEVER_SATURATES),
    (uk.subtract, np.subtract, _NEVER_SATURATES),
    (uk.multiply, np.multiply, _NEVER_SATURATES),
    (uk.divide, np.divide, _FLOATS),
    (uk.minimum, lambda a, b, out: np.minimum(a, b, out=out), _PLAIN),
    (uk.maximum, lambda a, b, out: np.maximum(a, b, out=out), _PLAIN),
    (uk.relu, lambda x, out: np.maximum(x, x.dtype.type(0), out=out), _PLAIN),
    (uk.abs, np.abs, _FLOATS),
    (uk.square, np.square, _FLOATS),
    (uk.sqrt, np.sqrt, _FLOATS),
    (uk.cast, lambda x, out: np.copyto(out, x), dtype(*_IEEE) & dtype(*_IEEE, operand="out")),
]


def register(add: Callable[..., None]) -> None:
    for operator, loop, when in _LOOPS:
        add(operator, f"numpy_{operator.name}", when=when, prepare=functools.partial(_as_is, loop))


def _as_is(loop: Callable[..., object], problem: uk.Problem) -> Callable[..., object]:
    return loop
