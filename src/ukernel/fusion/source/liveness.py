"""Where a function reads each of its variables for the last time."""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# In a statement that has one of these, names are not read once each from left to right.
_OUT_OF_ORDER = (ast.IfExp, ast.comprehension, ast.Starred, ast.Lambda, ast.NamedExpr)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


class _Around(NamedTuple):
    """What is wanted after a `break` or a `continue`, and after an exception."""

    by_the_loop: frozenset[str] = frozenset()
    always: frozenset[str] = frozenset()


def last_reads(body: Sequence[ast.stmt]) -> set[ast.Name]:
    """Those after which no path reads the same value by that name. Some may be missed."""
    verdicts: dict[ast.Name, bool] = {}
    _wanted_before(body, frozenset(), _Around(), verdicts)
    return {name for name, is_last in verdicts.items() if is_last}


def _wanted_before(
    body: Sequence[ast.stmt],
    wanted: frozenset[str],
    around: _Around,
    verdicts: dict[ast.Name, bool],
) -> frozenset[str]:
    def before(
        block: Sequence[ast.stmt], after: frozenset[str], inside: _Around = around
    ) -> frozenset[str]:
        return _wanted_before(block, after, inside, verdicts)

    for node in reversed(body):
        if isinstance(node, _SIMPLE):
            after = frozenset() if isinstance(node, ast.Return) else wanted - _assigned(node)
            _judge(node, after | around.always, verdicts)
            wanted = after | _read([node])
        elif isinstance(node, ast.If):
            wanted = before(node.body, wanted) | before(node.orelse, wanted)
            _judge(node.test, wanted | around.always, verdicts)
            wanted |= _read([node.test])
        elif isinstance(node, ast.For | ast.While):
            head = [node.test] if isinstance(node, ast.While) else [node.iter, node.target]
            wanted |= before(node.orelse, wanted) | _read(head)
            for _ in range(2):  # the second time, with what the next turn wants
                wanted |= before(node.body, wanted, around._replace(by_the_loop=wanted))
        elif isinstance(node, ast.With):
            inside = around._replace(always=around.always | wanted)  # it may swallow an exception
            wanted |= before(node.body, wanted, inside) | _read(node.items)
        else:
            wanted |= _read([node]) | around.by_the_loop
    return wanted


def _judge(node: ast.AST, wanted: frozenset[str], verdicts: dict[ast.Name, bool]) -> None:
    if any(isinstance(x, _OUT_OF_ORDER) for x in ast.walk(node)):
        return
    value = getattr(node, "value", None) if isinstance(node, ast.stmt) else node
    in_targets = _read(getattr(node, "targets", None) or [getattr(node, "target", ast.Pass())])
    in_targets |= _read([node]) - _read([value] if value else [])
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        in_targets |= {node.target.id}
    names = [x for x in ast.walk(value) if isinstance(x, ast.Name)] if value else []
    last = {x.id: x for x in sorted(names, key=lambda x: (x.lineno, x.col_offset))}
    verdicts |= {x: name not in wanted | in_targets for name, x in last.items()}


def _assigned(node: ast.stmt) -> set[str]:
    targets = node.targets if isinstance(node, ast.Assign) else []
    names = [x for target in targets for x in getattr(target, "elts", [target])]
    return {x.id for x in names if isinstance(x, ast.Name)}


def _read(nodes: Iterable[ast.AST]) -> frozenset[str]:
    found = [x for node in nodes for x in ast.walk(node)]
    updated = [x.target for x in found if isinstance(x, ast.AugAssign)]
    return frozenset(
        x.id
        for x in found
        if isinstance(x, ast.Name) and (type(x.ctx) is not ast.Store or x in updated)
    )
