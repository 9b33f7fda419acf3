"""Numbers and lists that are arguments of a configured kernel, and so may change from run to run.

The function is not run again, so what it does with them in Python is noted, and done again.
So is what it does with the sizes that are left open.
"""

import copy
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import numpy as np

from ukernel.core.errors import ValidationError, summary
from ukernel.fusion.configured.calls import ArrayCall
from ukernel.fusion.errors import Line
from ukernel.runtime.symbolic import Symbolic


@dataclass
class Prologue:
    """The Python that runs before a kernel. Its values are the arguments, then the calls' results.

    A call is a function and its operands: each a position, or a constant in a tuple. `guards`
    have the values on which the function's path depended, with the line where it did. If the
    function `may_catch` exceptions, its path also depended on there being none.
    """

    count: int
    calls: list[tuple[Callable[..., Any], list[Any]]] = field(default_factory=list)
    guards: list[tuple[int, Any, Line]] = field(default_factory=list)
    may_catch: bool = False

    @property
    def next_position(self) -> int:
        """Where the result of the next call will be."""
        return self.count + len(self.calls)

    def add(self, function: Callable[..., Any], operands: list[Any]) -> int:
        """Note a call, and return its result's position."""
        self.calls.append((function, operands))
        return self.next_position - 1

    def last_uses(self, kept: Collection[int]) -> list[list[int]]:
        """For each call, the values that nothing needs after it, unless they are to be kept."""
        calls = enumerate(self.calls)
        last = {k: number for number, (_, operands) in calls for k in operands if type(k) is int}
        unneeded: list[list[int]] = [[] for _ in self.calls]
        for position in last.keys() - {*kept, *(guard[0] for guard in self.guards)}:
            unneeded[last[position]].append(position)
        return unneeded

    def replayed(self, arguments: Sequence[Any], last_uses: Sequence[Sequence[int]]) -> list[Any]:
        """The values for these arguments. Each is let go of after its last use."""
        values = list(arguments)
        for (function, operands), unneeded in zip(self.calls, last_uses, strict=True):
            # What follows a branch that is no longer taken might fail, so that is looked at first.
            try:
                values.append(function(*[values[k] if type(k) is int else k[0] for k in operands]))
            except Exception as error:
                self._check(values)
                if self.may_catch and type(function) is not ArrayCall:
                    raise ValidationError(
                        "this kernel was configured where its arithmetic raised nothing, "
                        f"and now it raises {summary(error)}; configure again, or call the function"
                    ) from error
                raise
            for position in unneeded:
                values[position] = None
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
    """Stands for a value in the prologue. Where Python needs the value itself, it gets a guard.

    One that comes from an open size has only a sample as its `value`, and must `refuse` that.
    """

    def __init__(
        self,
        prologue: Prologue,
        position: int,
        value: Any,
        refuse: Callable[[], NoReturn] | None = None,
    ) -> None:
        self.prologue, self.position, self.value, self.refuse = prologue, position, value, refuse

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
    __str__, __format__ = _guarded(str), _guarded(format)

    def noting(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The proxy for the result of a call."""
        if any(isinstance(x, Symbolic) for x in operands):
            return NotImplemented
        proxies = [x for x in operands if type(x) is NumberProxy]
        try:
            value = function(*[x.value if type(x) is NumberProxy else x for x in operands])
        except Exception:  # the function may catch it, and so take a path for these values alone
            pinned(proxies)
            raise
        noted = [
            x.position if type(x) is NumberProxy else (copy.copy(pinned(x)),) for x in operands
        ]
        position = self.prologue.add(function, noted)
        refuse = next((x.refuse for x in proxies if x.refuse), None)
        return NumberProxy(self.prologue, position, value, refuse)

    def checked_type(self) -> type:
        """The value's class, which every run's must then be."""
        return type(self.value) if self.refuse else cast(type, pinned(self.noting(type, self)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` reads. Where the user's code asks, the answer gets a guard."""
        is_asked_by_the_user = Line.first_among([(sys._getframe(1), 0)]).path
        return self.checked_type() if is_asked_by_the_user else type(self.value)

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


def is_open(value: Any) -> bool:
    """Whether this is the proxy for an open size, or for what comes of one."""
    return type(value) is NumberProxy and value.refuse is not None


def pinned(value: Any) -> Any:
    """The value itself, which every run must then have."""
    if type(value) in (list, tuple):
        return type(value)(map(pinned, value))
    if type(value) is not NumberProxy:
        return value
    if value.refuse:
        value.refuse()
    value.prologue.guards.append((value.position, copy.deepcopy(value.value), Line.current()))
    return value.value
