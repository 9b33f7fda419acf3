"""Finding a function's source, and making sure that it is the source of the code that runs.

A file may have been edited since it was imported. So a definition counts only if it compiles to the
same instructions, jumps and exception table as the function has.
"""

import __future__

import ast
import bisect
import contextlib
import copy
import dis
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ukernel.process.threads import apart

NO_SOURCE = "it has no source that matches its code"

_MAX_KEPT = 1024
_NAME = "_uk_function"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READERS_OF_LOCALS = frozenset({"locals", "vars", "eval", "exec", "dir", "breakpoint"})
# For each instruction that names a global, the bits of its argument that are only flags.
_OF_GLOBALS = {
    dis.opmap[f"{verb}_GLOBAL"]: int(verb == "LOAD") for verb in ("LOAD", "STORE", "DELETE")
}
# These instructions depend on what else was compiled along with the function.
_INCIDENTAL = frozenset({"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP"})


@dataclass(frozen=True, eq=False)
class FunctionSource:
    """A function's syntax tree, without its decorators, defaults and annotations.

    A lambda appears as a function that returns its body. `class_name` is that of the class which
    the definition is within, if any, since it decides how private names are mangled.
    """

    definition: ast.FunctionDef
    code: types.CodeType
    globals: dict[str, Any]
    class_name: str = ""

    def compiled(self, definition: ast.FunctionDef, free: Sequence[str] = ()) -> types.CodeType:
        """The code of a changed copy of the definition, which may use further `free` variables."""
        names = [name for name in (*self.code.co_freevars, *free) if name != "__class__"]
        # Underscores before a class's name make no difference to mangling, and hide no variable.
        inside = f"class __{self.class_name}: pass" if self.class_name else "pass"
        module: Any = ast.parse(f"def _uk_outer({', '.join(names)}):\n {inside}")
        scope = module.body[0].body[0] if self.class_name else module.body[0]
        scope.body = [copy.copy(definition)]
        scope.body[0].name = _NAME
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings(action="ignore"):  # its first compilation has given them
            code = compile(module, self.code.co_filename, "exec", flags, dont_inherit=True)
        while code.co_name != _NAME:
            code = next(x for x in code.co_consts if isinstance(x, types.CodeType))
        renamed = _renamed(code, code.co_qualname, self.code.co_qualname)
        return renamed.replace(co_name=self.code.co_name)


# By the identities of a code object and its globals, which each entry keeps alive.
_found: dict[tuple[int, int], tuple[FunctionSource | str, object]] = {}


def source_of(function: object) -> FunctionSource | str:
    """A function's source, or else the reason why it cannot be used."""
    if type(function) is not types.FunctionType:
        return "it is not written in Python"
    code, scope = function.__code__, function.__globals__
    key = id(code), id(scope)
    if (known := _found.get(key)) is None:
        if len(_found) >= _MAX_KEPT:
            _found.clear()
        source = apart(lambda: _search(code, scope))  # Python's compiler needs a deep stack
        known = _found[key] = source, (code, scope)
    return known[0]


def free_variables(function: types.FunctionType) -> dict[str, object]:
    """The values in a function's closure, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            values[name] = cell.cell_contents
    return values


def globals_named_by(code: types.CodeType) -> frozenset[str]:
    """The global variables that some code reads, writes or deletes, its inner functions too."""
    names, argument = set(), 0
    # `dis.get_instructions` would take a tenth of a function's first call.
    for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument |= low
        if opcode in _OF_GLOBALS:
            names.add(code.co_names[argument >> _OF_GLOBALS[opcode]])
        argument = argument << 8 if opcode == dis.EXTENDED_ARG else 0
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(names).union(*map(globals_named_by, inner))


def _search(code: types.CodeType, scope: dict[str, Any]) -> FunctionSource | str:
    if code.co_flags & _SUSPENDS:
        return "it is a generator or a coroutine"
    if not _READERS_OF_LOCALS.isdisjoint(globals_named_by(code)):
        return "it looks at its own variables"
    try:
        for node, class_name in _definitions(_text_of(code, scope)).get(code.co_firstlineno, ()):
            if getattr(node, "name", "<lambda>") == code.co_name:
                source = FunctionSource(_bare(node), code, scope, class_name)
                if list(_outline(source.compiled(source.definition))) == list(_outline(code)):
                    return source
    except (OSError, SyntaxError, ValueError, RecursionError):
        pass
    return NO_SOURCE


def _text_of(code: types.CodeType, scope: dict[str, Any]) -> str:
    """The text of the file, the notebook's cell or the interactive input that some code is from."""
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename, scope) or inspect.findsource(code)[0])


@functools.lru_cache(8)
def _definitions(text: str) -> dict[int, list[tuple[ast.FunctionDef | ast.Lambda, str]]]:
    """By its first line, each function in a file, with the name of the class that it is within."""
    found: dict[int, list[tuple[ast.FunctionDef | ast.Lambda, str]]] = {}
    with warnings.catch_warnings(action="ignore"):
        waiting: list[tuple[ast.AST, str]] = [(ast.parse(text), "")]
    while waiting:
        node, class_name = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append((node, class_name))
        if isinstance(node, ast.ClassDef):
            class_name = node.name
        waiting += [(child, class_name) for child in ast.iter_child_nodes(node)]
    return found


def _bare(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    """A copy of a definition, without the parts that are evaluated where it stands."""
    arguments = copied(node.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    definition: Any = ast.parse(f"def {_NAME}(): pass").body[0]
    definition.args = arguments
    if isinstance(node, ast.Lambda):
        definition.body = [ast.copy_location(ast.Return(copied(node.body)), node.body)]
    else:
        definition.body = copied(node.body)
    ast.copy_location(definition, node)
    return definition  # type: ignore[no-any-return]


def copied(tree: Any) -> Any:
    """A deep copy of a syntax tree, or of a list of them. `copy.deepcopy` takes far longer."""
    if isinstance(tree, list):
        return list(map(copied, tree))
    if not isinstance(tree, ast.AST) or not tree._fields:
        return tree
    twin = ast.AST.__new__(type(tree))
    vars(twin).update({name: copied(value) for name, value in vars(tree).items()})
    return twin


def _renamed(code: types.CodeType, old: str, new: str) -> types.CodeType:
    """The same code, with a new prefix in its qualified name and in those of its inner scopes."""
    constants = [
        _renamed(x, old, new) if isinstance(x, types.CodeType) else x for x in code.co_consts
    ]
    return code.replace(co_qualname=code.co_qualname.replace(old, new), co_consts=tuple(constants))


def _outline(code: types.CodeType) -> Iterator[object]:
    """All that a code object does, in a form that can be compared."""
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _INCIDENTAL]
    number_at = functools.partial(bisect.bisect_left, [x.offset for x in instructions])
    yield code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    yield code.co_varnames, code.co_cellvars, code.co_freevars
    for each in instructions:
        if isinstance(each.argval, types.CodeType):
            yield from _outline(each.argval)
        elif each.opcode in dis.hasjrel:
            yield each.opname, number_at(each.argval)
        elif isinstance(each.argval, frozenset):  # its order depends on how it was built
            yield each.opname, set(map(repr, each.argval))
        else:
            # An attribute of an imported name is not loaded as a method.
            yield each.opname.replace("METHOD", "ATTR"), repr(each.argval), _operator_of(each)
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        yield number_at(entry.start), number_at(entry.end), number_at(entry.target)


def _operator_of(instruction: dis.Instruction) -> int | None:
    """The argument of an operator's instruction, of which `argval` may show only a part."""
    return instruction.arg if instruction.opname.endswith("_OP") else None
