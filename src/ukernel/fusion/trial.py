"""Copies of a function and its arguments, for `explain` and `validate` to run in their place.

The copy has its own defaults, closure and globals, and so have the program's other functions that
it reaches by name. Modules, classes and libraries' own objects are shared, and so is a variable
that cannot be copied.
"""

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ukernel.core.errors import ValidationError, summary, tolerating
from ukernel.fusion.arrays.callees import CodeOrigin, origin_of
from ukernel.fusion.lowering.operators import Fused
from ukernel.fusion.source.finding import globals_named_by

_Copied = TypeVar("_Copied")


class TrialCopies:
    """Makes copies that refer to each other as the originals do.

    `home` has the globals of the fused function, and `fuse` makes a fused function.
    """

    def __init__(self, name: str, home: object, fuse: Callable[[Any], object]) -> None:
        self._name, self._home, self._fuse = name, home, fuse
        #: By the originals' identities, as `copy.deepcopy` keeps them.
        self._copies: dict[int, Any] = {id(x): x for x in list(sys.modules.values())}
        self._scopes: dict[int, dict[str, object]] = {}

    def close(self) -> None:
        """Let go of the copied globals, which the caches of rewritten code would keep alive."""
        for scope in self._scopes.values():
            scope.clear()

    def argument(self, x: _Copied) -> _Copied:
        """A deep copy of an argument."""
        try:
            return cast(_Copied, self._copy(x))
        except (TypeError, RuntimeError, copy.Error) as error:
            why = f"its arguments cannot be copied ({summary(error)}); use uk.watch on a real call"
            raise ValidationError(f"{self._name}: {why}") from error

    def _variable(self, x: object) -> object:
        before = self._copies.copy()
        with tolerating(Exception):
            return self._copy(x)
        self._copies = before  # which has no half-made copy
        return x

    def _copy(self, x: Any) -> object:
        kind = type(x)
        if id(x) in self._copies:
            return self._copies[id(x)]
        if kind is types.FunctionType:
            return self._function(x) if self._is_the_programs(inspect.unwrap(x)) else x
        if kind is types.MethodType:
            return types.MethodType(cast(Any, self._copy(x.__func__)), self._copy(x.__self__))
        if kind is functools.partial:
            keywords = {name: self._copy(value) for name, value in x.keywords.items()}
            return kind(self._copy(x.func), *map(self._copy, x.args), **keywords)
        if issubclass(kind, Fused) and not x.own_implementations:
            function = self._copy(x.__wrapped__)  # a recursion makes the fused function meanwhile
            return self._copies.setdefault(id(x), self._fuse(function))
        if issubclass(kind, Fused) or self._is_a_marker(x):
            return x
        return copy.deepcopy(x, self._copies)

    def _is_a_marker(self, x: object) -> bool:
        """Whether it is known by its identity: a bare object, or a global of a library's class."""
        scope = getattr(sys.modules.get(type(x).__module__), "__dict__", {})
        if origin_of(scope.get("__file__") or "") is CodeOrigin.PROGRAM or scope is self._home:
            return type(x) is object
        return type(x) is object or any(x is each for each in list(scope.values()))

    def _is_the_programs(self, function: object) -> bool:
        if type(function) is not types.FunctionType:
            return False
        origin = origin_of(function.__code__.co_filename)
        return origin is CodeOrigin.PROGRAM or function.__globals__ is self._home

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """A copy of one of the program's functions, or of a library's wrapper around one."""
        real = scope = function.__globals__
        if self._is_the_programs(function):
            scope = self._scopes.setdefault(id(real), real.copy())
        cells = function.__closure__ or ()
        new_cells = [x for x in cells if id(x) not in self._copies]
        closure = tuple(self._copies.setdefault(id(x), types.CellType()) for x in cells)
        twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
        # A recursion needs its names and its signature before the rest has been copied.
        for name in ("__module__", "__name__", "__qualname__", "__kwdefaults__"):
            setattr(twin, name, getattr(function, name))
        vars(twin).update(vars(function))
        self._copies[id(function)] = twin

        def copied(x: object) -> object:
            return self._variable(x) if scope is not real or inspect.isfunction(x) else x

        twin.__defaults__ = twin.__defaults__ and tuple(map(copied, twin.__defaults__))
        twin.__kwdefaults__ = twin.__kwdefaults__ and _each(copied, twin.__kwdefaults__)
        vars(twin).update(_each(copied, vars(function)))
        for cell in new_cells:
            with contextlib.suppress(ValueError):  # it is empty
                self._copies[id(cell)].cell_contents = copied(cell.cell_contents)
        if scope is not real:
            named = globals_named_by(function.__code__) & real.keys()
            scope.update({name: copied(real[name]) for name in named})
        return twin


def _each(copied: Callable[[object], object], values: dict[str, object]) -> dict[str, object]:
    return {name: copied(x) for name, x in values.items()}
