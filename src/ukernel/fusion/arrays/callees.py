"""Which of the Python functions that a fused function calls are entered, and so traced too."""

import enum
import functools
import sysconfig
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ukernel.fusion.arrays.proxies import Pack, Proxy, unwrapped
from ukernel.fusion.lowering.operators import Fused

_MAX_SEARCHED = 8  # items of a list that are searched for arrays
_PLACEHOLDER = getattr(functools, "Placeholder", object())
_PACKAGE = str(Path(__file__).parents[2])


class BareCallable(NamedTuple):
    """What a callable comes down to: a function, and the arguments that are bound to it.

    `fused` is the `uk.fuse` that it was found inside, if any.
    """

    function: Any
    args: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = types.MappingProxyType({})
    fused: Any = None


def callee_of(function: Any) -> BareCallable:
    """Look through methods, partial applications, `__call__` and `uk.fuse`."""
    kind = type(function)
    if kind is types.FunctionType:
        return BareCallable(function)
    args: tuple[Any, ...]
    if issubclass(kind, Fused):
        inner = callee_of(function.__wrapped__)
        return inner if inner.fused else inner._replace(fused=function)
    method = next((vars(x)["__call__"] for x in kind.__mro__ if "__call__" in vars(x)), None)
    if kind is types.MethodType:
        inner, args, keywords = callee_of(function.__func__), (function.__self__,), {}
    elif method is vars(functools.partial)["__call__"]:
        inner, args, keywords = callee_of(function.func), function.args, function.keywords
    elif type(method) is types.FunctionType:
        inner, args, keywords = BareCallable(method), (function,), {}
    else:
        return BareCallable(function)
    if any(x is _PLACEHOLDER for x in args):
        return BareCallable(function)
    return inner._replace(args=(*inner.args, *args), keywords={**inner.keywords, **keywords})


class CodeOrigin(enum.Enum):
    """Whose code a function is."""

    PROGRAM = enum.auto()
    LIBRARY = enum.auto()
    #: Python's own library, and ukernel.
    SYSTEM = enum.auto()


@functools.lru_cache(1024)
def origin_of(path: str) -> CodeOrigin:
    """Whose code is in a file."""
    if path.startswith(_PACKAGE):
        return CodeOrigin.SYSTEM
    if "site-packages" in path or "dist-packages" in path:
        return CodeOrigin.LIBRARY
    is_pythons = path.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return CodeOrigin.SYSTEM if is_pythons else CodeOrigin.PROGRAM


def has_a_large_array(values: Iterable[Any], threshold: int, depth: int = 2) -> bool:
    """Whether any of these is a pending array or one of so many bytes, or a list that has one."""
    for x in map(unwrapped, values):
        kind = type(x)
        if kind is Pack or (kind is Proxy and (x.ndim or not threshold)):
            return True
        if kind is np.ndarray and x.nbytes >= threshold:
            return True
        is_a_list = depth and (kind is list or kind is tuple)
        if is_a_list and has_a_large_array(x[:_MAX_SEARCHED], threshold, depth - 1):
            return True
    return False
