"""Rewriting a function's statements into its guarded copy.

A loop is written three times over: its offer to the loop compiler, the loop with guards, and the
original loop, which takes over if the guards cost more than they gain.
"""

import ast
from collections.abc import Callable, Collection
from typing import Any

from ukernel.fusion.source.expressions import (
    OPERATORS,
    ExpressionRewriter,
    has_only_constant_defaults,
)
from ukernel.fusion.source.finding import copied
from ukernel.fusion.source.hooks import Sites
from ukernel.fusion.source.liveness import last_uses
from ukernel.fusion.source.loop_heads import AnyLoop, LoopHeads, Original
from ukernel.fusion.source.scopes import assigned_names, shared_names
from ukernel.fusion.source.templates import GUARDS, expression, load, placed, statements

_FUNCTION = """
    GUARDS.depth += 1
    try:
        BODY
    finally:
        GUARDS.depth -= 1
"""
# The statement then takes the value from the box, so that only its own operands hold it.
_DROP = """
    BOX = None
    if GUARDS.pending:
        try:
            if GUARDS.is_worth_dropping(VARIABLE):
                BOX = [VARIABLE]
                VARIABLE = GUARDS.dropped(NAME)
        except NAME_ERROR:
            pass
"""
_FOR = """
    for GUARDED_TARGET in ITEMS:
        GUARDED_BODY
    else:
        for TARGET in GUARDS.remaining_iterator():
            BODY
        else:
            ORELSE
"""
_WHILE = """
    METER = GUARDS.meter(OWNER)
    while METER.goes_on() and GUARDED_TEST:
        GUARDED_BODY
    else:
        METER = METER.has_fallen_back
        while METER and TEST:
            BODY
        else:
            ORELSE
"""
_WITH = """
    with (MANAGER := VALUE):
        try:
            BODY
        finally:
            GUARDS.concrete(MANAGER)
            del MANAGER
"""
_UPDATE_ITEM = """
    OWNER = OWNER_VALUE
    INDEX = INDEX_VALUE
    GUARDS.store([GUARDS.update(OPERATOR, GUARDS.item(OWNER, INDEX), VALUE)], OWNER, INDEX)
    del OWNER, INDEX
"""
_UPDATE_ATTRIBUTE = """
    OWNER = OWNER_VALUE
    WRITE = GUARDS.concrete(GUARDS.update(OPERATOR, READ, VALUE))
    del OWNER
"""


class Rewriter(ExpressionRewriter):
    """Rewrites one definition, in place.

    The variables in `exposed` may be read from its frame, and so are kept. `owner` is the number
    by which the cost model knows the function.
    """

    def __init__(
        self,
        definition: ast.FunctionDef,
        sites: Sites,
        exposed: Collection[str],
        owner: int,
    ) -> None:
        super().__init__(assigned_names(definition), shared_names(definition.body), owner)
        self._droppable = self.private.difference(exposed)
        self._definition, self._last_uses = definition, last_uses(definition.body)
        self._heads = LoopHeads(sites, self.embedded, owner)

    def rewrite(self) -> None:
        """Make the definition that of the guarded copy, which takes its guards by keyword."""
        definition, arguments = self._definition, self._definition.args
        start: list[ast.stmt] = []
        for argument in (x for x in ast.walk(arguments) if isinstance(x, ast.arg)):
            guards = ["packed"] if argument in (arguments.vararg, arguments.kwarg) else []
            guards += [] if argument.arg in self.private else ["concrete"]
            for name in guards:
                value = self.guard(name, load(argument.arg))
                start += self._code("NAME = VALUE", definition, NAME=argument.arg, VALUE=value)
        body = start + self.block(definition.body)
        definition.body = self._code(_FUNCTION, definition, BODY=body)
        arguments.kwonlyargs.append(ast.arg(GUARDS))
        arguments.kw_defaults.append(None)

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """The rewritten statements, after one that adds their guards to the count."""
        outer_count, self.guard_count = self.guard_count, 0
        rewritten = [new for old in body for new in self._dropping(old) + self._statement(old)]
        count, self.guard_count = self.guard_count, outer_count
        if not count:
            return rewritten
        return self._code("GUARDS.guards += COUNT", body[0], COUNT=ast.Constant(count)) + rewritten

    def _code(self, text: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
        name_error = self.embedded.constant(NameError)
        return statements(text, at, GUARDS=GUARDS, NAME_ERROR=name_error, **parts)

    def _dropping(self, node: Any) -> list[ast.stmt]:
        """The code that drops the variables of which a statement makes the last use."""
        code: list[ast.stmt] = []
        for last in self._last_uses.get(node, ()):
            if last.id not in self._droppable:
                continue
            parts = {"BOX": self.embedded.temporary(), "VARIABLE": last.id}
            code += self._code(_DROP, node, NAME=ast.Constant(last.id), **parts)
            for read in ast.walk(node.test if isinstance(node, ast.If) else node.value):
                if isinstance(read, ast.Name) and read.id == last.id:
                    taken = "BOX.pop()" if read is last else "BOX[0]"
                    text = f"{taken} if BOX else VARIABLE"
                    self.replaced_reads[read] = expression(text, read, **parts)
        return code

    def _statement(self, node: Any) -> list[ast.stmt]:
        match node:
            case ast.Return(value=value) | ast.Expr(value=value) if value is not None:
                node.value = self.lazy(value)
            case ast.AnnAssign(target=target, value=value) if value is not None:
                return [placed(self._assignment([target], value), node)]
            case ast.Assign():
                return [placed(self._assignment(node.targets, node.value), node)]
            case ast.AugAssign():
                return self._update(node)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.With():
                return self._with(node.items, node.body, node)
            case ast.Delete():
                node.targets = list(map(self.target, node.targets))
            case ast.AnnAssign():
                pass
            case ast.FunctionDef(decorator_list=[]) if has_only_constant_defaults(node):
                pass
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return [*self._code("GUARDS.flush()", node), node]
            case ast.Import() | ast.ImportFrom():
                return [*self._code("GUARDS.flush()", node), node]
            case _:
                self.with_concrete_operands(node)
        return [node]

    def _assignment(self, targets: list[ast.expr], value: ast.expr) -> ast.stmt:
        first = targets[0]
        if len(targets) == 1 and isinstance(first, ast.Subscript):
            box = ast.List([self.lazy(value)], ast.Load())
            return ast.Expr(
                self.guard("store", box, self.lazy(first.value), self.index(first.slice))
            )
        if not all(map(self.takes_proxies, targets)):
            new = self.concrete(value)
        elif all(isinstance(x, ast.Name) for x in targets):
            new = self.lazy(value)
        else:
            new = self.guard("unpackable", self._unpacked(value, len(targets)))
        return ast.Assign(list(map(self.target, targets)), new)

    def _unpacked(self, node: ast.expr, times: int) -> ast.expr:
        """A value that is unpacked at once. Then `map(np.radians, (a, b))` need not be lazy."""
        match node:
            case ast.Call(ast.Name("map"), [function, ast.Tuple() | ast.List() as items], []):
                if times == 1 and not isinstance(function, ast.Starred):
                    parts = map(self.lazy, (node.func, function, items))
                    return placed(self.guard("mapped", *parts), node)
        return self.lazy(node)

    def _update(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, operator = node.target, ast.Constant(OPERATORS[type(node.op)])
        if isinstance(target, ast.Name):
            result = self.guard("update", operator, load(target.id), self.lazy(node.value))
            if target.id not in self.private:
                result = self.guard("concrete", result)
            return self._code("NAME = RESULT", node, NAME=target.id, RESULT=result)
        self.guard_count += 3
        owner = self.embedded.temporary()
        parts = {
            "OWNER": owner,
            "OWNER_VALUE": self.lazy(target.value),
            "OPERATOR": operator,
            "VALUE": self.lazy(node.value),
        }
        if isinstance(target, ast.Subscript):
            parts |= {"INDEX": self.embedded.temporary(), "INDEX_VALUE": self.index(target.slice)}
            return self._code(_UPDATE_ITEM, node, **parts)
        read = ast.Attribute(self.guard("concrete", load(owner)), target.attr, ast.Load())
        write = ast.Attribute(self.guard("writable", load(owner)), target.attr, ast.Store())
        return self._code(_UPDATE_ATTRIBUTE, node, READ=read, WRITE=write, **parts)

    def _with(self, items: list[ast.withitem], body: list[ast.stmt], at: ast.AST) -> list[ast.stmt]:
        """A manager's `__exit__` is unknown code too, so the body ends with a guard."""
        first, *others = items
        value = self.concrete(first.context_expr)
        inner = self._with(others, body, at) if others else self.block(body)
        code: Any = self._code(
            _WITH, at, MANAGER=self.embedded.temporary(), VALUE=value, BODY=inner
        )
        code[0].items[0].optional_vars = first.optional_vars and self.target(first.optional_vars)
        return list(code)

    def _loop(self, loop: AnyLoop) -> list[ast.stmt]:
        def in_python(remaining: Callable[[ast.expr], ast.expr]) -> list[ast.stmt]:
            original: AnyLoop = copied(loop)
            parts: dict[str, Any] = {
                "BODY": Original(self._heads).block(original.body),
                "GUARDED_BODY": self.block(loop.body),
                "ORELSE": self.block(loop.orelse) or self._code("pass", loop),
            }
            if isinstance(loop, ast.For) and isinstance(original, ast.For):
                items = remaining(self.iterable(loop))
                parts["ITEMS"] = self.iterations(loop.target, items, guards=1, owner=self.owner)
                parts |= {"GUARDED_TARGET": self.target(loop.target), "TARGET": original.target}
                return self._code(_FOR, loop, **parts)
            assert isinstance(loop, ast.While) and isinstance(original, ast.While)
            parts |= {"GUARDED_TEST": self.concrete(loop.test), "TEST": original.test}
            parts |= {"METER": self.embedded.temporary(), "OWNER": ast.Constant(self.owner)}
            return self._code(_WHILE, loop, **parts)

        return self._heads.offered(loop, in_python)
