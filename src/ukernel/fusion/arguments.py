"""Numbers and lists that are arguments of a configured kernel, and so may change from run to run.

The function is not run again, so what it does with them in Python is noted, and done again.
"""

import copy
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ukernel.core.errors import ValidationError
from ukernel.fusion.errors import Line
from ukernel.runtime.operator import Symbolic


@dataclass
class Prologue:
    """The Python that runs before a kernel. Its values are the arguments, then the calls' results.

    A call is a function and its operands: each a position, or a constant in a tuple. `guards`
    have the values on which the function's path depended, with the line where it did.
    """

    count: int
    calls: list[tuple[Callable[..., Any], list[Any]]] = field(default_factory=list)
    guards: list[tuple[int, Any, Line]] = field(default_factory=list)

    def replayed(self, arguments: Sequence[Any]) -> list[Any]:
        """Every value, for these arguments."""
        values = list(arguments)
        for function, operands in self.calls:
            # What follows a branch that is no longer taken might fail, so that is looked at first.
            try:
                values.append(function(*[values[k] if type(k) is int else k[0] for k in operands]))
            except Exception:
                self._check(values)
                raise
        self._check(values)
        return values

    def _check(self, values: Sequence[Any]) -> None:
        for position, expected, line in self.guards:
            if position < len(values) and not _is_same(values[position], expected):
                raise ValidationError(
                    f"this kernel was configured where a value was {expected!r}, and now it is "
                    f"{values[position]!r}; configure again, or call the function{line.quoted()}"
                )


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and a.shape == b.shape and a.tobytes() == b.tobytes()
    return repr(a) == repr(b)


def _noted(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "NumberProxy", *others: Any) -> Any:
        return self.noting(function, *((*others, self) if reflected else (self, *others)))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    return _noted(function), _noted(function, reflected=True)


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: pinned(self.noting(function, self, *others))


class NumberProxy:
    """Stands for a value in the prologue. Where Python needs the value itself, it gets a guard."""

    def __init__(self, prologue: Prologue, position: int, value: Any) -> None:
        self.prologue, self.position, self.value = prologue, position, value

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __neg__, __pos__, __abs__ = _noted(operator.neg), _noted(operator.pos), _noted(abs)
    __round__, __getitem__ = _noted(round), _noted(operator.getitem)

    __lt__, __le__, __eq__ = _guarded(operator.lt), _guarded(operator.le), _guarded(operator.eq)
    __gt__, __ge__, __ne__ = _guarded(operator.gt), _guarded(operator.ge), _guarded(operator.ne)
    __bool__, __len__, __index__ = _guarded(bool), _guarded(len), _guarded(operator.index)
    __float__, __int__, __complex__ = _guarded(float), _guarded(int), _guarded(complex)

    def noting(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The proxy for the result of a call."""
        if any(isinstance(x, Symbolic) for x in operands):
            return NotImplemented
        value = function(*[x.value if type(x) is NumberProxy else x for x in operands])
        noted = [
            x.position if type(x) is NumberProxy else (copy.copy(pinned(x)),) for x in operands
        ]
        self.prologue.calls.append((function, noted))
        return NumberProxy(self.prologue, self.prologue.count + len(self.prologue.calls) - 1, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` reads. Where the user's code asks, the answer gets a guard."""
        if Line.first_among([(sys._getframe(1), 0)]).path:
            pinned(self.noting(type, self))
        return type(self.value)

    def __iter__(self) -> Any:
        return (self[k] for k in range(len(self)))

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Symbolic) for x in inputs):
            return NotImplemented
        if method == "__call__" and ufunc.nout == 1 and not options:
            return self.noting(ufunc, *inputs)
        return getattr(ufunc, method)(*map(pinned, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = self.noting(getattr, self, name)
        if callable(found.value):
            self.prologue.calls.pop()
            return getattr(pinned(self), name)
        return pinned(found)


def pinned(value: Any) -> Any:
    """The value itself, which every run must then have."""
    if type(value) in (list, tuple):
        return type(value)(map(pinned, value))
    if type(value) is not NumberProxy:
        return value
    value.prologue.guards.append((value.position, copy.deepcopy(value.value), Line.current()))
    return value.value
