"""Fusing a function that has no source, if it is one straight line of expressions.

Such a function gets no guards. Instead every array that it can reach is a proxy, and every function
that it can reach is replaced by one that goes through the tracer.
"""

import builtins
import dis
import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays.guards import Guards
from ukernel.fusion.arrays.proxies import PROPERTIES, Pack, Proxy
from ukernel.fusion.arrays.recipes import numpy_calls
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.graph import table
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.lowering.operators import Fused
from ukernel.runtime.operator import Operator

# Instructions that start with these move values, or leave everything to their operands' methods.
_EXPRESSIONS = tuple(
    """
    RESUME NOP CACHE EXTENDED_ARG COPY SWAP PUSH_NULL LOAD_FAST STORE_FAST LOAD_CONST LOAD_SMALL_INT
    LOAD_COMMON_CONSTANT RETURN_VALUE RETURN_CONST BINARY_ UNARY_NEGATIVE UNARY_POSITIVE
    UNARY_INVERT COMPARE_OP PRECALL KW_NAMES CALL_INTRINSIC_1 BUILD_TUPLE BUILD_SLICE
    UNPACK_SEQUENCE
    """.split()  # noqa: SIM905
)
_CALLS = ("CALL", "CALL_KW")
_SIMPLE = NUMBERS | {str, type(None), np.ndarray}

#: A global or free variable, and then the attributes that are read from it.
Path = tuple[str, ...]


class Unguarded(Guards):
    """The tracer of such a function."""

    __slots__ = ()

    def run(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Call a function that `can_run`. Returns what its guarded copy would."""
        code, scope = function.__code__, types.SimpleNamespace()
        for path in _paths_read_by(code) or ():
            holder = scope
            for name in path[:-1]:
                holder = vars(holder).setdefault(name, types.SimpleNamespace())
            setattr(holder, path[-1], self._replacement(_resolved(function, path)))
        cells = tuple(types.CellType(vars(scope).pop(name)) for name in code.co_freevars)
        defaults = tuple(map(self.shown, function.__defaults__ or ()))
        names = {"__name__": function.__globals__.get("__name__"), **vars(scope)}
        twin = types.FunctionType(code, names, None, defaults, cells)
        twin.__kwdefaults__ = self._all_shown(function.__kwdefaults__ or {})
        return self._as_guarded(twin(*map(self.shown, args), **self._all_shown(keywords)))

    def shown(self, result: Any) -> Any:
        if type(result) is np.ndarray:
            return Proxy(self, Lazy.at_hand(result, result.shape, result.dtype))
        items = result.items if type(result) is Pack else result
        return type(items)(map(self.shown, items)) if type(items) in (tuple, list) else result

    def _all_shown(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.shown(x) for name, x in values.items()}

    def _replacement(self, value: Any) -> Any:
        if type(value) in _SIMPLE or isinstance(value, type):
            return self.shown(value)
        return lambda *args, **keywords: self.unguarded(value, args, keywords)

    def _as_guarded(self, result: Any) -> Any:
        if type(result) not in (tuple, list):
            return result
        return self.packed(type(result)(map(self._as_guarded, result)))


def can_run(function: Any, arguments: Iterable[Any]) -> bool:
    """Whether the tracer would see all that a function does with these arguments."""
    if (paths := _paths_read_by(function.__code__)) is None:
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    try:
        values = [_resolved(function, path) for path in paths]
    except (LookupError, AttributeError, ValueError):
        return False
    return all(map(_is_simple, (*arguments, *defaults))) and all(map(_is_known, values))


@functools.lru_cache(256)
def _paths_read_by(code: types.CodeType) -> frozenset[Path] | None:
    """What some code reads from outside, or `None` if it is not a straight line of expressions."""
    paths: list[Path] = []
    is_in_a_path = False
    for each in dis.get_instructions(code):
        is_an_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append((each.argval,))
        elif is_an_attribute and is_in_a_path:
            paths[-1] += (each.argval,)
        elif is_an_attribute:
            if not (each.argval in PROPERTIES or numpy_calls.has_steps(each.argval)):
                return None
        elif not _is_part_of_an_expression(each):
            return None
        is_in_a_path = each.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or (
            is_an_attribute and is_in_a_path
        )
    return frozenset(paths)


def _is_part_of_an_expression(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return not instruction.argrepr.endswith("=")  # as += does
    return instruction.opname in _CALLS or instruction.opname.startswith(_EXPRESSIONS)


def _resolved(function: Any, path: Path) -> Any:
    first, *others = path
    if first in (free := function.__code__.co_freevars):
        value = function.__closure__[free.index(first)].cell_contents
    elif first in function.__globals__:
        value = function.__globals__[first]
    else:
        value = vars(builtins)[first]
    for name in others:
        if type(value) is not types.ModuleType:
            raise AttributeError(name)
        value = getattr(value, name)
    return value


def _is_simple(value: Any) -> bool:
    return type(value) in _SIMPLE and not (type(value) is np.ndarray and value.dtype.hasobject)


def _is_known(value: Any) -> bool:
    if type(value) is type:
        return value in (float, int, bool) or issubclass(value, np.number | np.bool_)
    if type(value) is np.ufunc:
        return table.ufunc_rule(value) is not None
    if isinstance(value, Operator):
        return not isinstance(value, Fused)
    return _is_simple(value) or numpy_calls.has_steps(value)
