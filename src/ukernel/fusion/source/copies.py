"""Finding a function's source, making sure that it is the code's, and compiling a guarded copy."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import sysconfig
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays.proxies import Pack, StandIn
from ukernel.fusion.lowering.operators import Fused
from ukernel.fusion.source import rewriting
from ukernel.process.threads import apart

NO_SOURCE = "it has no source that matches its code"

_KEPT = 1024
_NAME = "_uk_function"
_SEEING_THE_LOCALS = {"locals", "vars", "eval", "exec", "dir", "breakpoint"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These depend on what else was compiled along with the function.
_INCIDENTAL = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP"}
_ARRAYS = (np.ndarray, np.generic, StandIn, Pack)

#: By the identity of a code object: itself, and its guarded copy or else why it has none.
_copies: dict[int, tuple[types.CodeType, types.CodeType | str]] = {}


def guarded_copy(function: Any) -> Any:
    """A function or a method that also takes its guards by keyword; or else the reason for none."""
    if type(function) is types.MethodType:
        found = guarded_copy(function.__func__)
        return found if type(found) is str else types.MethodType(found, function.__self__)
    if type(function) is not types.FunctionType:
        return "it is not written in Python"
    code = function.__code__
    if (known := _copies.get(id(code))) is None:
        if len(_copies) >= _KEPT:
            _copies.clear()
        # Python's compiler needs a deep stack.
        known = _copies[id(code)] = code, apart(lambda: _guarded(code, function.__globals__))
    if isinstance(known[1], str):
        return known[1]
    twin = types.FunctionType(
        known[1], function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def helper(function: Any, args: Sequence[Any], keywords: Mapping[str, Any], home: Any) -> Any:
    """The guarded copy of something that a fused function calls, if fusion should go on through it.

    That is the program's own code and that of the module `home`, where it is given an array.
    """
    kind = type(function)
    if (
        kind is types.FunctionType
        and function.__globals__ is not home
        and not _is_the_programs(function.__code__.co_filename)
    ):
        return None
    if kind is functools.partial:
        inner = helper(function.func, (*function.args, *args), keywords, home)
        return inner and functools.partial(inner, *function.args, **function.keywords)
    is_fused = issubclass(kind, Fused)
    if is_fused:
        if function.own_implementations or not function.lifecycle_keywords.isdisjoint(keywords):
            return None
        function = function.__wrapped__
    elif kind is not types.FunctionType and kind is not types.MethodType:
        if type(method := getattr(kind, "__call__", None)) is not types.FunctionType:  # noqa: B004
            return None
        function = types.MethodType(method, function)
    plain = function.__func__ if type(function) is types.MethodType else function
    if isinstance(plain, Fused) and not is_fused:
        inner = helper(plain, args, keywords, home)
        return inner and types.MethodType(inner, function.__self__)
    if type(plain) is not types.FunctionType or not (
        _has_an_array(args) or _has_an_array(keywords.values())
    ):
        return None
    if not (is_fused or plain.__globals__ is home or _is_the_programs(plain.__code__.co_filename)):
        return None
    found = guarded_copy(function)
    return None if type(found) is str else found


def _has_an_array(values: Any) -> bool:
    for x in values:
        kind = type(x)
        if issubclass(kind, _ARRAYS) or (kind in (list, tuple) and _has_an_array(x[:8])):
            return True
    return False


@functools.lru_cache(256)
def _is_the_programs(path: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), __file__.rpartition("fusion")[0], "<frozen")
    return not ("site-packages" in path or "dist-packages" in path or path.startswith(libraries))


def _guarded(code: types.CodeType, scope: dict[str, Any]) -> types.CodeType | str:
    if code.co_flags & _SUSPENDS:
        return "it is a generator or a coroutine"
    if not _SEEING_THE_LOCALS.isdisjoint(_globals_read(code)):
        return "it looks at its own variables"
    linecache.checkcache(code.co_filename)
    try:
        for node, owner in _definitions("".join(linecache.getlines(code.co_filename, scope))).get(
            code.co_firstlineno, ()
        ):
            if getattr(node, "name", "<lambda>") != code.co_name:
                continue
            definition = _bare(node)
            if list(_steps(_compiled(definition, owner, code))) == list(_steps(code)):
                rewriting.guarded(definition, code, scope)
                return _compiled(definition, owner, code)
    except (SyntaxError, ValueError, RecursionError):
        pass
    return NO_SOURCE


def _globals_read(code: types.CodeType) -> set[str]:
    return {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}


@functools.lru_cache(8)
def _definitions(text: str) -> dict[int, list[tuple[Any, str]]]:
    """By its first line, each function in a file, with the name of the class that it is within."""
    found: dict[int, list[tuple[Any, str]]] = {}
    waiting: list[tuple[Any, str]] = [(ast.parse(text), "")]
    while waiting:
        node, owner = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        waiting += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def _bare(node: Any) -> ast.FunctionDef:
    """A copy of a definition, without what is evaluated where it stands."""
    arguments = copy.deepcopy(node.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in (x for x in ast.walk(arguments) if isinstance(x, ast.arg)):
        argument.annotation = None
    body = copy.deepcopy(node.body)
    definition: Any = ast.parse(f"def {_NAME}(): pass").body[0]
    definition.args = arguments
    definition.body = (
        body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
    )
    return ast.copy_location(definition, node)  # type: ignore[no-any-return]


def _compiled(definition: ast.FunctionDef, owner: str, like: types.CodeType) -> types.CodeType:
    """It is put where it has the same free variables, and the same private names."""
    free = ", ".join(name for name in like.co_freevars if name != "__class__")
    inside = f"class __{owner}: pass" if owner else "pass"  # underscores there make no difference
    module: Any = ast.parse(f"def _uk_outer({free}):\n {inside}")
    (module.body[0].body[0] if owner else module.body[0]).body = [definition]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # those of its first compilation have been given
        code = compile(
            ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True
        )
    while code.co_name != _NAME:
        code = next(x for x in code.co_consts if isinstance(x, types.CodeType))
    return _renamed(code, code.co_qualname, like.co_qualname).replace(co_name=like.co_name)


def _renamed(code: types.CodeType, old: str, new: str) -> types.CodeType:
    constants = [
        _renamed(x, old, new) if isinstance(x, types.CodeType) else x for x in code.co_consts
    ]
    return code.replace(co_qualname=code.co_qualname.replace(old, new), co_consts=tuple(constants))


def _steps(code: types.CodeType) -> Iterator[Any]:
    """What a code object does, in a form that can be compared."""
    yield code.co_varnames, code.co_freevars
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            yield from _steps(each.argval)
        elif each.opname not in _INCIDENTAL:
            is_a_jump = each.opcode in dis.hasjrel
            yield each.opname.replace("METHOD", "ATTR"), None if is_a_jump else repr(each.argval)
