"""A function with no source runs on stand-ins alone, if its bytecode shows that they suffice."""

import builtins
import dis
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays import decompositions, numpy_calls
from ukernel.fusion.arrays.guards import Guards
from ukernel.fusion.arrays.proxies import PROPERTIES, Pack, StandIn
from ukernel.fusion.arrays.values import Value
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.lowering.operators import Fused
from ukernel.runtime.operator import Operator

# Instructions with these in their names move values, branch, or leave all to the operands' methods.
_HARMLESS = """
    RESUME NOP CACHE EXTENDED_ARG NOT_TAKEN _FAST LOAD_CONST LOAD_SMALL_INT COPY SWAP POP_ PUSH_NULL
    RETURN_VALUE RETURN_CONST BINARY_ UNARY_ COMPARE_OP TO_BOOL JUMP PRECALL KW_NAMES BUILD_TUPLE
    BUILD_SLICE UNPACK_SEQUENCE GET_ITER FOR_ITER END_FOR
""".split()  # noqa: SIM905
_BUILT_INS = (abs, len, range, divmod, float, int)
# NumPy has no hook in these, so they would give real arrays.
_HOOKLESS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.isscalar)
_SIMPLE = NUMBERS | {str, type(None)}


class Unguarded(Guards):
    """Every array of such a function is a stand-in, but for the globals that it only reads."""

    __slots__ = ()

    def shown(self, result: Any) -> Any:
        if type(result) is np.ndarray:
            return StandIn(self, Value.at_hand(result, result.shape, result.dtype))
        items = result.items if type(result) is Pack else result
        return type(items)(map(self.shown, items)) if type(items) in (tuple, list) else result

    def returned(self, result: Any) -> Any:
        """What the function has returned, as guarded code would have."""
        return self.packed(tuple(map(self.returned, result))) if type(result) is tuple else result


def needs_no_guard(function: Any, args: Sequence[Any]) -> bool:
    """Whether all that it can do to these arguments goes through their own methods."""
    if type(function) is not types.FunctionType or not (_SIMPLE | {np.ndarray}).issuperset(
        map(type, args)
    ):
        return False
    if (found := _paths.get(function.__code__, ...)) is ...:
        if len(_paths) > 256:
            _paths.clear()
        found = _paths[function.__code__] = _read_by(function.__code__)
    if found is None:
        return False
    paths, writes = found
    try:
        values = [_resolved(function, path) for path in paths]
    except (LookupError, AttributeError, ValueError):
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return all(_is_known(value, writes) for value in (*values, *defaults))


_paths: dict[types.CodeType, Any] = {}


def _read_by(code: types.CodeType) -> tuple[set[tuple[str, ...]], bool] | None:
    """The paths from globals and closures that it reads, and whether it may write in place."""
    paths: set[tuple[str, ...]] = set()
    path: tuple[str, ...] = ()
    writes = False
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD") and path:
            path = (*path, value)
            continue
        paths |= {path} - {()}
        path = (value,) if name in ("LOAD_GLOBAL", "LOAD_DEREF") else ()
        is_known = name in ("CALL", "CALL_KW", "CALL_INTRINSIC_1") or any(
            part in name for part in _HARMLESS
        )
        if not (
            path
            or is_known
            or (
                name in ("LOAD_ATTR", "LOAD_METHOD")
                and value in {*PROPERTIES, *numpy_calls.METHODS}
            )
        ):
            return None
        writes |= name == "BINARY_OP" and each.argrepr.endswith("=")
    names = [x for x in code.co_consts if type(x) is tuple]
    return None if code.co_exceptiontable else (paths, writes or any("out" in x for x in names))


def _resolved(function: Any, path: tuple[str, ...]) -> Any:
    first, *others = path
    if first in (free := function.__code__.co_freevars):
        value = function.__closure__[free.index(first)].cell_contents
    else:
        value = (
            function.__globals__[first] if first in function.__globals__ else vars(builtins)[first]
        )
    for name in others:
        if type(value) is not types.ModuleType:
            raise AttributeError(name)
        value = getattr(value, name)
    return value


def _is_known(value: Any, writes: bool) -> bool:
    if type(value) is np.ndarray or (type(value) is type and issubclass(value, np.number)):
        return not writes  # to a real array, where no stand-in would see it
    if type(value) is np.ufunc:
        return decompositions.is_known(value)
    if isinstance(value, Operator):
        return not isinstance(value, Fused)
    is_a_step = id(value) in numpy_calls.FUNCTIONS and not any(value is x for x in _HOOKLESS)
    return is_a_step or type(value) in _SIMPLE or any(value is x for x in _BUILT_INS)
