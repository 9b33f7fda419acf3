"""Building syntax trees from short pieces of Python's text."""

import ast
import functools
from typing import Any, TypeVar

#: The keyword by which a guarded function is given its guards. Temporaries have it as a prefix.
GUARDS = "_uk_"

_Tree = TypeVar("_Tree", bound=ast.AST)
_POSITION = ("lineno", "col_offset", "end_lineno", "end_col_offset")


def statements(text: str, at: ast.AST, /, **parts: Any) -> list[ast.stmt]:
    """The statements in `text`, with each name among the `parts` replaced.

    A string renames it, an expression takes its place, and a list of statements takes the place of
    a line that has only that name. New nodes get the position of `at`, for tracebacks to show.
    """
    position = {name: getattr(at, name) for name in _POSITION}

    def filled(tree: Any) -> Any:
        if isinstance(tree, list):
            return [new for old in tree for new in block_for(old)]
        if not isinstance(tree, ast.AST) or not tree._fields + tree._attributes:
            return tree
        fields = {name: filled(value) for name, value in ast.iter_fields(tree)}
        if isinstance(tree, ast.Name):
            fields["id"] = parts.get(tree.id, tree.id)
            if not isinstance(fields["id"], str):
                return fields["id"]
        return type(tree)(**fields, **(position if tree._attributes else {}))

    def block_for(tree: Any) -> list[Any]:
        match tree:
            case ast.Expr(value=ast.Name(id=name)) if isinstance(parts.get(name), list):
                return list(parts[name])
        return [filled(tree)]

    return list(filled(_parsed(text)))


def expression(text: str, at: ast.AST, /, **parts: Any) -> ast.expr:
    """The same for one expression."""
    (statement,) = statements(text, at, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def guard(method: str, *arguments: ast.expr) -> ast.Call:
    """A call of one of the guards."""
    return ast.Call(ast.Attribute(load(GUARDS), method, ast.Load()), list(arguments), [])


def load(name: str) -> ast.Name:
    """A read of a variable."""
    return ast.Name(name, ast.Load())


def placed(new: _Tree, old: ast.AST) -> _Tree:
    """`new`, at the position of `old`, so that tracebacks show the user's own lines."""
    return ast.copy_location(new, old)


def with_positions(definition: ast.FunctionDef) -> ast.FunctionDef:
    """A rewritten definition, in which each new node has the position of the one around it."""
    for node in ast.walk(ast.fix_missing_locations(definition)):
        # Python takes a method's call to be on the line where the method's name ends.
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == GUARDS:
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return definition


@functools.cache
def _parsed(text: str) -> list[ast.stmt]:
    lines = text.strip("\n").rstrip().splitlines()
    indent = len(lines[0]) - len(lines[0].lstrip())
    return ast.parse("\n".join(line[indent:] for line in lines)).body
