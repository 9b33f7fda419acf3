"""Which of a function's variables may hold proxies: those that no other code can read."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

#: Scopes that the rewriter leaves as they are, and which may run after the function has returned.
INNER_SCOPES = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.Lambda,
    ast.ClassDef,
    ast.GeneratorExp,
    ast.SetComp,
)

_MAX_SEARCHED = 64  # items of a container that are searched for strings


def is_a_sum_of_terms(node: ast.AST) -> bool:
    """Whether a call is `sum(... for ...)`, whose terms the rewriter keeps in the graph."""
    match node:
        case ast.Call(func=ast.Name(id="sum"), args=[ast.GeneratorExp(), *start], keywords=[]):
            return len(start) <= 1 and not any(isinstance(x, ast.Starred) for x in start)
    return False


def shared_names(body: Sequence[ast.stmt]) -> set[str]:
    """The names that an inner scope mentions, or that are declared `global` or `nonlocal`."""
    nodes = [x for statement in body for x in ast.walk(statement)]
    terms = {x.args[0] for x in nodes if isinstance(x, ast.Call) and is_a_sum_of_terms(x)}
    scopes = [x for x in nodes if isinstance(x, INNER_SCOPES) and x not in terms]
    declared = [x.names for x in nodes if isinstance(x, ast.Global | ast.Nonlocal)]
    return names_in(scopes).union(*declared)


def names_in(trees: Iterable[ast.AST]) -> set[str]:
    """Every variable that these mention."""
    return {x.id for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Name)}


def assigned_names(definition: ast.FunctionDef) -> set[str]:
    """The arguments, and the names that the function's own scope assigns to."""
    names = {x.arg for x in ast.walk(definition.args) if isinstance(x, ast.arg)}
    waiting: list[ast.AST] = list(definition.body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, (*INNER_SCOPES, ast.comprehension)):
            waiting += ast.iter_child_nodes(node)
    return names


def words_in_literals(body: Sequence[ast.stmt]) -> set[str]:
    """The words in a function's strings, by which `df.query("a > @limit")` reads a variable.

    Docstrings, messages and keys are left out, since nothing evaluates them.
    """
    return words_among(text for statement in body for text in _literals(statement))


def words_among(values: Iterable[Any]) -> set[str]:
    """The words in those of these values that are strings, or small containers of strings."""
    words: set[str] = set()
    for value in values:
        kind = type(value)
        if kind is str:
            words |= _words_in(value)
        elif kind is list or kind is tuple or kind is dict:
            items = value.values() if kind is dict else value
            if len(items) <= _MAX_SEARCHED:
                words.update(*(_words_in(x) for x in items if type(x) is str))
    return words


def _words_in(text: str) -> frozenset[str]:
    is_short = len(text) <= 1000  # so that the cache keeps no document alive
    return _cached_words(text) if is_short else _cached_words.__wrapped__(text)


@functools.lru_cache(256)
def _cached_words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


def _literals(node: ast.AST) -> Iterator[str]:
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.Constant(value=str() as text):
            yield text
        case ast.Expr(value=ast.Constant()) | ast.Raise() | ast.Call(ast.Attribute(attr="warn")):
            children = []
        case ast.Assert(test=value) | ast.Subscript(value=value, slice=ast.Constant()):
            children = [value]
        case ast.Dict(values=values):
            children = values
        case ast.Compare(left=left, comparators=others):
            children = [x for x in (left, *others) if not isinstance(x, ast.Constant)]
    for child in children:
        yield from _literals(child)
