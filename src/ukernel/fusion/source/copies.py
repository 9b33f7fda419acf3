"""Compiling a function's two copies: the one with guards, and the original, which has none.

A copy is used only if it is known to mean what the function does. Its syntax must be on a list of
what the rewriter understands, and each of its names must be local, free or global just as the
function's is. Otherwise the function itself runs.
"""

import ast
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from ukernel.fusion.loops import LoopSite
from ukernel.fusion.source import loop_heads, scopes
from ukernel.fusion.source.finding import (
    FunctionSource,
    copied,
    free_variables,
    globals_named_by,
    source_of,
)
from ukernel.fusion.source.hooks import CompilableLoop
from ukernel.fusion.source.loop_heads import AnyLoop, Embedded, LoopHeads, Original
from ukernel.fusion.source.rewriting import Rewriter
from ukernel.fusion.source.templates import GUARDS, with_positions
from ukernel.process.lock import cached_property
from ukernel.process.threads import apart

_KNOWN_SYNTAX = frozenset(
    """
    FunctionDef AsyncFunctionDef ClassDef Return Delete Assign AugAssign AnnAssign For AsyncFor
    While If With AsyncWith Match Raise Try TryStar Assert Import ImportFrom Global Nonlocal Expr
    Pass Break Continue BoolOp NamedExpr BinOp UnaryOp Lambda IfExp Dict Set ListComp SetComp
    DictComp GeneratorExp Await Yield YieldFrom Compare Call FormattedValue JoinedStr Constant
    Attribute Subscript Starred Name List Tuple Slice Load Store Del And Or Add Sub Mult MatMult Div
    Mod Pow LShift RShift BitOr BitXor BitAnd FloorDiv Invert Not UAdd USub Eq NotEq Lt LtE Gt GtE
    Is IsNot In NotIn comprehension ExceptHandler arguments arg keyword alias withitem match_case
    MatchValue MatchSingleton MatchSequence MatchMapping MatchClass MatchStar MatchAs MatchOr
    """.split()  # noqa: SIM905
)
# pandas' and numexpr's, whose text may come from anywhere and name any variable.
_EVALUATORS = frozenset({"eval", "query", "evaluate"})
# Only a constant is as quick to call as a global, and code cannot have its own function as one. So
# a recursion goes through so many copies, each calling the next, for one that tests its name.
_DIRECT_LEVELS = 7
_NEXT_LEVEL = f"{GUARDS} next level"
_MAX_COPIES = 16  # of one function, which differ in the variables that strings name


class Copies:
    """The rewritten code of one function, which all its closures share."""

    def __init__(self, source: FunctionSource) -> None:
        self.source, body = source, source.definition.body
        #: The loop compiler's view of each loop, by its position.
        self.sites: dict[tuple[int, int], CompilableLoop] = {
            loop_heads.position_of(loop): LoopSite(loop, source) for loop in _loops_in(body)
        }
        self._variables = scopes.assigned_names(source.definition)
        self._always_exposed = frozenset(scopes.words_in_literals(body) & self._variables)
        if not _EVALUATORS.isdisjoint(source.code.co_names):
            self._always_exposed = frozenset(self._variables)
        self._globals = sorted(globals_named_by(source.code))
        calls = (x for x in ast.walk(source.definition) if isinstance(x, ast.Call))
        self.is_recursive = any(loop_heads.is_a_call_of(x, source.code.co_name) for x in calls)
        self._guarded: dict[frozenset[str], types.CodeType | str] = {}

    def guarded(self, function: types.FunctionType, arguments: Iterable[object]) -> Any:
        """The guarded copy for a call with these arguments, or else the reason for none."""
        named = map(self.source.globals.get, self._globals)
        values = [*arguments, *named, *(function.__defaults__ or ())]
        if function.__kwdefaults__ or function.__closure__:
            values += [function.__kwdefaults__, *free_variables(function).values()]
        exposed = self._always_exposed
        if words := scopes.words_among(values):
            exposed |= words & self._variables
        if (code := self._guarded.get(exposed)) is None:
            if len(self._guarded) >= _MAX_COPIES:
                exposed = frozenset(self._variables)
            code = self._guarded.get(exposed) or apart(lambda: self._guarded_code(exposed))
            self._guarded[exposed] = code
        return code if isinstance(code, str) else _like(function, code, {})

    def original(self, function: types.FunctionType, fused: object) -> Callable[..., Any]:
        """What runs the function with no guards. Where it would call `fused`, it calls itself."""
        if self._original_code is None:
            return function
        itself = types.CellType()

        def unfused(method: Any) -> Any:
            is_bound_to_it = isinstance(method, functools.partial) and method.func is fused
            if is_bound_to_it and len(method.args) == 1 and not method.keywords:
                return types.MethodType(itself.cell_contents, *method.args)
            return itself.cell_contents if method is fused else method

        cells = {
            loop_heads.FUSED: types.CellType(fused),
            loop_heads.ORIGINAL: itself,
            loop_heads.UNFUSED: types.CellType(unfused),
        }
        if self.is_recursive:
            inner = _as_if_defined(_like(function, self._original_code, cells))
            if self._recursive_code is not None:
                for _ in range(_DIRECT_LEVELS):
                    code = _with_objects(self._recursive_code, {_NEXT_LEVEL: inner})
                    inner = _as_if_defined(_like(function, code, cells))
            itself.cell_contents = inner
        return _like(function, self._original_code, cells)

    @cached_property
    def _original_code(self) -> types.CodeType | None:
        """`None` if the function's own code will do."""
        if not self.is_recursive and not any(x.can_compile for x in self.sites.values()):
            return None
        return self._unguarded_code(itself=None)

    @cached_property
    def _recursive_code(self) -> types.CodeType | None:
        """The original of a global function, which calls the constant `_NEXT_LEVEL` for itself."""
        rebinds = any(isinstance(x, ast.Global) for x in ast.walk(self.source.definition))
        if self.source.code.co_freevars or rebinds:
            return None
        return self._unguarded_code(itself=ast.Constant(_NEXT_LEVEL))

    def _unguarded_code(self, itself: ast.expr | None) -> types.CodeType | None:
        def rewrite(definition: ast.FunctionDef) -> Embedded:
            embedded, name = Embedded(), self.source.code.co_name
            original = Original(LoopHeads(self.sites, embedded), name, itself)
            definition.body = original.block(definition.body)
            return embedded

        code = apart(lambda: self._compiled(rewrite))
        return None if isinstance(code, str) else code

    def _guarded_code(self, exposed: frozenset[str]) -> types.CodeType | str:
        def rewrite(definition: ast.FunctionDef) -> Embedded:
            rewriter = Rewriter(definition, self.sites, exposed, id(self))
            rewriter.rewrite()
            return rewriter.embedded

        return self._compiled(rewrite)

    def _compiled(self, rewrite: Callable[[ast.FunctionDef], Embedded]) -> types.CodeType | str:
        if obstacle := _obstacle_in(self.source):
            return obstacle
        free = loop_heads.FUSED, loop_heads.ORIGINAL, loop_heads.UNFUSED
        try:
            definition = copied(self.source.definition)
            embedded = rewrite(definition)
            code = self.source.compiled(with_positions(definition), free)
        except (SyntaxError, RecursionError) as error:
            return f"Python cannot compile its copy: {error}"
        if _scopes_of(code) != _scopes_of(self.source.code):
            return "its copy would not have the same local, free and global variables"
        return _with_objects(code, embedded.objects)


@functools.lru_cache(1024)
def _copies_of(source: FunctionSource) -> Copies:
    return Copies(source)


def copies_of(function: object) -> Copies | str:
    """A function's rewritten code, or else the reason why it has none."""
    source = source_of(function)
    return source if isinstance(source, str) else _copies_of(source)


def _loops_in(trees: Iterable[ast.AST]) -> Iterator[AnyLoop]:
    """The loops of a function's own scope, nested ones too."""
    for tree in trees:
        if isinstance(tree, AnyLoop):
            yield tree
        if not isinstance(tree, (ast.expr, *scopes.INNER_SCOPES)):
            yield from _loops_in(ast.iter_child_nodes(tree))


def _obstacle_in(source: FunctionSource) -> str:
    """Why a function's syntax rules out a copy; empty if it does not."""
    for node in ast.walk(source.definition):
        is_unpacking = isinstance(node, ast.DictComp) and node.value is None
        if type(node).__name__ not in _KNOWN_SYNTAX or is_unpacking:
            return f"it has syntax that ukernel does not know: {type(node).__name__}"
        if isinstance(node, ast.Attribute) and node.attr == "resize":
            owner = source.globals.get(getattr(node.value, "id", ""))
            if not isinstance(owner, types.ModuleType):
                return "an array's resize counts the references to it, and guards hold some"
    return ""


def _scopes_of(code: types.CodeType) -> list[set[str]]:
    """Its local, free and global names, without the rewriter's own."""
    scopes = [{*code.co_varnames, *code.co_cellvars}, {*code.co_freevars}]
    scopes.append({*globals_named_by(code), code.co_name})  # a call of itself may name nothing
    return [{name for name in names if not name.startswith(GUARDS)} for names in scopes]


def _with_objects(code: types.CodeType, objects: Mapping[str, object]) -> types.CodeType:
    """The code, with the embedded objects in place of their placeholders."""

    def replaced(constant: object) -> object:
        if isinstance(constant, types.CodeType):
            return _with_objects(constant, objects)
        return objects.get(constant, constant) if type(constant) is str else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _like(
    function: types.FunctionType, code: types.CodeType, more: Mapping[str, types.CellType]
) -> types.FunctionType:
    """A function with other code, but the same globals, defaults and cells."""
    closure = function.__closure__
    if more:
        cells = dict(zip(function.__code__.co_freevars, closure or (), strict=True)) | dict(more)
        closure = tuple(cells[name] for name in code.co_freevars)
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _as_if_defined(function: types.FunctionType) -> types.FunctionType:
    """The same function, as a `def` makes it.

    From 3.13, Python specialises no call of one that `FunctionType` has made, or whose defaults
    have been assigned. A recursion would lose a fifth of its speed.
    """
    defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    definer = _definer(len(function.__closure__ or ()), len(defaults), tuple(keywords))
    constants = [function.__code__ if inspect.iscode(x) else x for x in definer.co_consts]
    code = definer.replace(co_consts=tuple(constants))
    define = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return cast(types.FunctionType, define(defaults, keywords))


@functools.lru_cache(64)
def _definer(cells: int, defaults: int, keywords: tuple[str, ...]) -> types.CodeType:
    """The code that defines a function with so many cells and defaults, given their values."""
    free = "".join(f"cell{k:04}, " for k in range(cells))
    parameters = [f"_uk_{k}=defaults[{k}]" for k in range(defaults)]
    parameters += ["*_uk_", *(f"{name}=keywords[{name!r}]" for name in keywords)]
    text = f"lambda {free}: lambda defaults, keywords: lambda {', '.join(parameters)}: ({free})"
    return cast(types.CodeType, eval(text)(*range(cells)).__code__)
