"""Where a function reads each of its variables for the last time.

A pending array that no variable holds need never be stored, so the rewriter drops a variable at
its last use. The analysis may miss a last use, but never reports one that is not.
"""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# In a statement that has one of these, names are not read once each from left to right.
_OUT_OF_ORDER = (
    ast.IfExp,
    ast.BoolOp,
    ast.comprehension,
    ast.Starred,
    ast.Lambda,
    ast.NamedExpr,
    ast.JoinedStr,
)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)

Names = frozenset[str]


class _Exits(NamedTuple):
    """The variables that are live after a `break` or a `continue`, and after an exception."""

    of_the_loop: Names = frozenset()
    on_error: Names = frozenset()


def last_uses(body: Sequence[ast.stmt]) -> dict[ast.stmt, list[ast.Name]]:
    """For each statement, the reads after which no path reads the same value by that name.

    For an `if`, they are the reads in its condition.
    """
    analysis = _Liveness()
    analysis.live_before(body, frozenset(), _Exits())
    return analysis.last_uses


class _Liveness:
    def __init__(self) -> None:
        self.last_uses: dict[ast.stmt, list[ast.Name]] = {}

    def live_before(self, body: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        """The variables that are live before a block, given those that are live after it."""
        for node in reversed(body):
            if isinstance(node, _SIMPLE):
                after = frozenset() if isinstance(node, ast.Return) else live - _assigned(node)
                others = [x for x in ast.iter_child_nodes(node) if x is not node.value]
                kept = after | exits.on_error | _read(others) | _updated([node])
                self._note(node, node.value, kept)
                live = after | _read([node])
            elif isinstance(node, ast.If):
                branches = [self.live_before(x, live, exits) for x in (node.body, node.orelse)]
                live = branches[0] | branches[1]
                self._note(node, node.test, live | exits.on_error)
                live |= _read([node.test])
            elif isinstance(node, ast.For | ast.While):
                head = [node.test] if isinstance(node, ast.While) else [node.iter, node.target]
                live |= self.live_before(node.orelse, live, exits) | _read(head)
                for _ in range(2):  # the second time, with what the next iteration needs
                    live |= self.live_before(node.body, live, exits._replace(of_the_loop=live))
            elif isinstance(node, ast.With):  # which may swallow an exception
                inside = exits._replace(on_error=exits.on_error | live)
                live |= self.live_before(node.body, live, inside) | _read(node.items)
            else:
                live |= _read([node]) | exits.of_the_loop
        return live

    def _note(self, statement: ast.stmt, value: ast.expr | None, live: Names) -> None:
        nodes = list(ast.walk(value)) if value else []
        if any(map(_is_out_of_order, nodes)):
            return
        reads = [x for x in nodes if isinstance(x, ast.Name) and x.id not in live]
        reads.sort(key=lambda x: (x.lineno, x.col_offset))
        self.last_uses[statement] = list({x.id: x for x in reads}.values())


def _is_out_of_order(node: ast.AST) -> bool:
    return isinstance(node, _OUT_OF_ORDER) or (isinstance(node, ast.Compare) and len(node.ops) > 1)


def _assigned(node: ast.stmt) -> set[str]:
    targets = node.targets if isinstance(node, ast.Assign) else []
    names = [x for target in targets for x in getattr(target, "elts", [target])]
    return {x.id for x in names if isinstance(x, ast.Name)}


def _read(trees: Iterable[ast.AST]) -> Names:
    nodes = [x for tree in trees for x in ast.walk(tree)]
    names = (x for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store))
    return frozenset(x.id for x in names) | _updated(nodes)


def _updated(nodes: Iterable[ast.AST]) -> Names:
    """The variables that these read and then assign to, as `x += 1` does."""
    targets = (x.target for x in nodes if isinstance(x, ast.AugAssign))
    return frozenset(x.id for x in targets if isinstance(x, ast.Name))
