"""Which syntax compiles, and which variables are live at each statement of its simpler form."""

import ast
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ukernel.fusion.loops.simplifying import HIDDEN, is_a_plain_draw, is_a_sum_of_terms, simplified
from ukernel.fusion.loops.values import Unsupported
from ukernel.fusion.source.finding import FunctionSource, copied
from ukernel.fusion.source.scopes import INNER_SCOPES

LoopNode: TypeAlias = ast.For | ast.While
Names: TypeAlias = frozenset[str]

#: The variables that hold `iterables.remaining`, and a helper's own function.
REMAINING, FUNCTION = f"{HIDDEN}remaining", f"{HIDDEN}function"

# These bind names or make scopes in ways that the analysis of live variables does not follow.
_REFUSED: dict[type[ast.AST], str] = {
    ast.Try: "try",
    ast.TryStar: "try",
    ast.With: "with",
    ast.Match: "match",
    ast.Delete: "del",
    ast.Global: "global",
    ast.Nonlocal: "nonlocal",
    ast.Import: "import",
    ast.ImportFrom: "import",
    ast.FunctionDef: "def",
    ast.AsyncFunctionDef: "def",
    ast.ClassDef: "class",
    ast.Lambda: "lambda",
    ast.NamedExpr: "an assignment expression",
    ast.ListComp: "a comprehension",
    ast.SetComp: "a comprehension",
    ast.DictComp: "a comprehension",
    ast.GeneratorExp: "a generator expression",
}
# A function that calls one of these may have its variables read from its frame.
_FRAME_READERS = frozenset({"query", "eval", "evaluate", "_getframe", "currentframe", "f_locals"})


@dataclass(eq=False)
class Region:
    """Statements that are compiled together: one loop, or the body of a function.

    The `observed` variables may be read by the code around a loop, so their last values are kept
    even where the loop has no more use for them.
    """

    source: FunctionSource
    body: list[ast.stmt]
    observed: Names = frozenset()
    live_before: dict[ast.stmt, Names] = field(default_factory=dict)
    live_after: dict[ast.stmt, Names] = field(default_factory=dict)
    live_at_head: dict[ast.stmt, Names] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.live_at_start = self._analyze(self.body, frozenset(), frozenset(), frozenset())

    def _analyze(
        self, block: Sequence[ast.stmt], live: Names, at_break: Names, at_continue: Names
    ) -> Names:
        """Record the live variables within a block, from those that are live after it."""
        for node in reversed(block):
            self.live_after[node] = live
            if isinstance(node, ast.For | ast.While):
                live = self._analyze_loop(node, at_break, at_continue)
            elif isinstance(node, ast.If):
                arms = (
                    self._analyze(x, live, at_break, at_continue) for x in (node.body, node.orelse)
                )
                live = names_read(node.test).union(*arms)
            elif isinstance(node, ast.Break | ast.Continue):
                live = at_break if isinstance(node, ast.Break) else at_continue
            elif isinstance(node, ast.Return | ast.Raise):
                live = names_read(node)
            else:
                live = live - names_assigned(node) | names_read(node)
            self.live_before[node] = live
        return live

    def _analyze_loop(self, loop: LoopNode, at_break: Names, at_continue: Names) -> Names:
        after = self.live_after[loop]
        head = self._analyze(loop.orelse, after, at_break, at_continue)
        header = loop.target if isinstance(loop, ast.For) else loop.test
        while True:
            in_body = self._analyze(loop.body, head, after, head)
            needed = head | names_read(header) | (in_body - names_assigned(header))
            if needed == head:
                break
            head = needed
        self.live_at_head[loop] = head
        return head | names_read(loop.iter) if isinstance(loop, ast.For) else head

    def can_defer(self, name: str, later: Sequence[ast.stmt]) -> bool:
        """Whether an array that is assigned to a name may be computed only where it is read.

        That is so if one statement reads it, and none before that one can store to an array.
        """
        if name in self.observed:
            return False
        for node in later:
            if not isinstance(node, ast.Assign | ast.AugAssign | ast.Return):
                return False
            if name in names_read(node):
                is_rebound = isinstance(node, ast.Assign) and name in names_assigned(node)
                is_last = is_rebound or name not in self.live_after[node]
                return is_last and _is_read_for_its_values(node, name)
            if not (isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)):
                return False
            if is_a_plain_draw(node):
                return False
        return False


def _is_read_for_its_values(statement: ast.stmt, name: str) -> bool:
    """Whether a name is read once, or only by operators, so that its identity cannot matter."""
    readers = [
        parent
        for parent in ast.walk(statement)
        for child in ast.iter_child_nodes(parent)
        if isinstance(child, ast.Name) and child.id == name and type(child.ctx) is ast.Load
    ]
    if isinstance(statement, ast.AugAssign) and name in names_assigned(statement):
        return False
    return len(readers) == 1 or all(isinstance(x, ast.BinOp | ast.UnaryOp) for x in readers)


def function_region(source: FunctionSource) -> Region:
    """A whole function."""
    arguments = source.definition.args
    if arguments.vararg or arguments.kwarg:
        raise Unsupported("*args or **kwargs", is_final=True).at(source.definition)
    return Region(source, _checked(simplified(copied(source.definition.body))))


def loop_region(loop: LoopNode, source: FunctionSource) -> Region:
    """One loop of a function, without its `else`, which is left to the function."""
    bare = copied(loop)
    bare.orelse = []
    bare.body = simplified(bare.body)
    region, local = Region(source, _checked([bare])), local_names(source)
    assigned = frozenset(x for x in names_assigned(bare) if x in local or not x.startswith(HIDDEN))
    if shared := (assigned & shared_names(source)) | (assigned - local):
        what = f"assigning {min(shared)}, which other functions can see"
        raise Unsupported(what, is_final=True).at(loop)
    observed = _names_read_around(loop, source.definition.body)
    if loop.orelse or any(x is not loop for x in _loops_around(loop, source.definition)):
        observed |= region.live_at_start
    region.observed = observed & assigned
    return region


def local_names(source: FunctionSource) -> Names:
    """A function's variables that are not global."""
    code = source.code
    return frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))


@functools.lru_cache(256)
def sums_of_terms(source: FunctionSource) -> list[ast.Call]:
    """The calls of `sum` that become loops, which assumes that it is the built-in function."""
    return [x for x in ast.walk(source.definition) if is_a_sum_of_terms(x)]


def shared_names(source: FunctionSource) -> Names:
    """The variables that another function can see. A generator that is summed at once is none."""
    code, summed = source.code, {call.args[0] for call in sums_of_terms(source)}
    if not code.co_cellvars:
        return frozenset(code.co_freevars)
    nodes = (x for statement in source.definition.body for x in ast.walk(statement))
    scopes = (x for x in nodes if isinstance(x, INNER_SCOPES) and x not in summed)
    seen = {x.id for scope in scopes for x in ast.walk(scope) if isinstance(x, ast.Name)}
    return frozenset(seen.intersection(code.co_cellvars).union(code.co_freevars))


class _Uses(NamedTuple):
    """The variables within a node. One that `+=` updates is both read and `assigned`."""

    read: Names = frozenset()
    assigned: Names = frozenset()
    rebound: Names = frozenset()


@functools.lru_cache(8192)
def _uses(node: ast.AST) -> _Uses:
    """The node must not change afterwards."""
    if isinstance(node, ast.Name):
        name = frozenset([node.id])
        return _Uses(assigned=name, rebound=name) if type(node.ctx) is ast.Store else _Uses(name)
    parts = [_uses(child) for child in ast.iter_child_nodes(node) if child._fields]
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        parts[0] = _Uses(read=parts[0].assigned, assigned=parts[0].assigned)
    return _Uses(*(frozenset().union(*column) for column in zip(*parts, strict=True)))


def names_read(node: ast.AST) -> Names:
    """The variables that are read anywhere within a node."""
    return _uses(node).read


def names_assigned(node: ast.AST, with_updates: bool = True) -> Names:
    """The variables that are assigned within a node; `with_updates`, by `+=` and its like too."""
    return _uses(node).assigned if with_updates else _uses(node).rebound


def has_a_loop(statements: Iterable[ast.AST]) -> bool:
    """Whether there is a loop among these statements, at any depth."""
    return any(isinstance(x, ast.For | ast.While) for node in statements for x in ast.walk(node))


@functools.lru_cache(4096)
def has_a_jump(loop: LoopNode) -> bool:
    """Whether some iteration of a loop may not reach the end of its body."""

    def jumps(node: ast.AST, kinds: tuple[type, ...]) -> bool:
        inner = (ast.Return,) if isinstance(node, ast.For | ast.While) else kinds
        in_body = any(jumps(x, inner) for x in getattr(node, "body", ()))
        in_else = any(jumps(x, kinds) for x in getattr(node, "orelse", ()))
        return isinstance(node, kinds) or in_body or in_else

    return any(jumps(x, (ast.Return, ast.Break, ast.Continue)) for x in loop.body)


@functools.lru_cache(256)
def recurrent_loads(loop: LoopNode) -> set[ast.AST]:
    """In an innermost loop, the subscripts such as `y[i - 1]` beside a store to `y[i]`."""
    if not isinstance(loop, ast.For) or not isinstance(loop.target, ast.Name):
        return set()
    name, nodes = loop.target.id, [x for statement in loop.body for x in ast.walk(statement)]
    subscripts = [x for x in nodes if isinstance(x, ast.Subscript) and name in names_read(x.slice)]
    stored = {ast.unparse(x) for x in subscripts if type(x.ctx) is ast.Store}
    if not stored or has_a_loop(loop.body):
        return set()
    is_downwards = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter).endswith(", -1)")
    earlier, later = (f"{name} {sign} 1" for sign in ("+-" if is_downwards else "-+"))
    last_stored = {
        text.replace(later, name) if later in text else re.sub(rf"\b{name}\b", earlier, text)
        for text in stored
    }
    return {x for x in subscripts if type(x.ctx) is ast.Load and ast.unparse(x) in last_stored}


def iteration_names(loop: ast.stmt) -> tuple[str, str]:
    """The hidden variables of a `for`: what it iterates over, and how many items it has taken."""
    if isinstance(loop, ast.For) and is_resumed(loop):
        items, taken = (ast.unparse(name) for name in getattr(loop.iter, "args", ()))
        return items, taken
    place = f"{loop.lineno}_{loop.col_offset}"
    return f"{HIDDEN}items_{place}", f"{HIDDEN}taken_{place}"


def is_resumed(loop: ast.For) -> bool:
    """Whether a loop is the rest of one that took a side exit, and so has its hidden variables."""
    return isinstance(loop.iter, ast.Call) and getattr(loop.iter.func, "id", "") == REMAINING


def _loops_around(loop: LoopNode, node: ast.AST) -> list[ast.AST]:
    """A loop and those that enclose it, if it is within a node."""
    if node is loop:
        return [loop]
    children = (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr))
    found = next(filter(None, (_loops_around(loop, child) for child in children)), [])
    return [*found, node] if found and isinstance(node, ast.For | ast.While) else found


def _names_read_around(loop: LoopNode, nodes: Iterable[ast.AST]) -> Names:
    """The variables whose values, as a loop leaves them, some other code may read."""
    found: set[str] = set()
    for node in nodes:
        if node is loop:
            found |= _names_read_around(loop, loop.orelse)
        elif isinstance(node, ast.For) and not _loops_around(loop, node):
            found |= _names_read_around(loop, node.body) - names_assigned(node.target)
            found |= _names_read_around(loop, [node.target, node.iter, *node.orelse])
        elif isinstance(node, ast.expr | ast.AugAssign):
            found |= names_assigned(loop) if may_read_its_frame(node) else names_read(node)
        else:
            found |= _names_read_around(loop, ast.iter_child_nodes(node))
    return frozenset(found)


@functools.lru_cache(4096)
def may_read_its_frame(node: ast.AST) -> bool:
    """Whether some code may read variables that it does not name, as `df.query` does."""
    names = (getattr(x, "attr", None) or getattr(x, "id", "") for x in ast.walk(node))
    return not _FRAME_READERS.isdisjoint(names)


def _checked(statements: list[ast.stmt]) -> list[ast.stmt]:
    for node in (x for statement in statements for x in ast.walk(statement)):
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        if type(node) in _REFUSED:
            raise Unsupported(_REFUSED[type(node)], is_final=True).at(node)
        if name == "super" or (name.startswith("__") and not name.endswith("__")):
            raise Unsupported(f"{name}, which depends on its class", is_final=True).at(node)
    return statements
