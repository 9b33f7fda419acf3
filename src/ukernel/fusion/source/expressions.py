"""Rewriting expressions, so that every operator, call and read is handed to the guards.

An expression is rewritten as `lazy`, where its value may be a proxy, or as `concrete`. A construct
that is not named here gets concrete operands. So proxies are only ever in private variables, in
packs, and on their way from one guard to another.
"""

import ast
from collections.abc import Collection
from typing import Any

from ukernel.fusion.source.finding import copied
from ukernel.fusion.source.loop_heads import Embedded
from ukernel.fusion.source.scopes import is_a_sum_of_terms
from ukernel.fusion.source.templates import guard, placed

#: By the class of its node, each operator's name among the guards.
OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitXor: "xor"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}

_Comprehension = ast.ListComp | ast.DictComp | ast.GeneratorExp


class ExpressionRewriter:
    """`shared` has the names that must never hold a proxy, and `assigned` the function's own."""

    def __init__(self, assigned: Collection[str], shared: Collection[str], owner: int) -> None:
        self.embedded = Embedded()
        self.shared, self.owner = shared, owner
        #: The variables that may hold proxies.
        self.private = {name for name in assigned if name not in shared}
        #: The guards that have been written so far, which the cost model counts.
        self.guard_count = 0
        #: For the statement at hand, the expressions that stand for reads of dropped variables.
        self.replaced_reads: dict[ast.Name, ast.expr] = {}

    def guard(self, method: str, *arguments: ast.expr) -> ast.Call:
        """A call of one of the guards, which is counted."""
        self.guard_count += 1
        return guard(method, *arguments)

    def lazy(self, node: ast.expr) -> ast.expr:
        """An expression whose value may be a proxy or a pack."""
        if is_constant(node):
            return node
        match node:
            case ast.Call(func=ast.Attribute(end_lineno=int() as line)) if line > node.lineno:
                node.lineno, node.col_offset = line, 0  # where Python takes a method's call to be
        return placed(self._lazy(node), node)

    def concrete(self, node: ast.expr) -> ast.expr:
        """An expression whose value Python may do anything with."""
        if isinstance(node, ast.Starred):
            return placed(ast.Starred(self.concrete(node.value), ast.Load()), node)
        if isinstance(node, ast.FormattedValue | ast.JoinedStr | ast.Slice):
            return self.with_concrete_operands(node)  # type: ignore[no-any-return]
        return node if is_constant(node) else placed(self.guard("concrete", self.lazy(node)), node)

    def with_concrete_operands(self, node: Any) -> Any:
        """Any construct that has no rule of its own."""
        for field, value in ast.iter_fields(node):
            if field != "pattern":  # a pattern has only constants and dotted names
                setattr(node, field, self._field(value))
        return node

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """The rewritten statements."""
        raise NotImplementedError

    def index(self, node: ast.expr) -> ast.expr:
        """What is between a subscript's brackets."""
        if isinstance(node, ast.Tuple):
            return placed(ast.Tuple(list(map(self.index, node.elts)), ast.Load()), node)
        return self.concrete(node) if isinstance(node, ast.Slice) else self.lazy(node)

    def target(self, node: Any) -> Any:
        """What is assigned to or deleted, where that is not a step."""
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = list(map(self.target, node.elts))
        elif isinstance(node, ast.Starred):
            node.value = self.target(node.value)
        elif not isinstance(node, ast.Name):
            node.value = self.guard("writable", self.lazy(node.value))
            if isinstance(node, ast.Subscript):
                node.slice = self.guard("concrete_index", self.index(node.slice))
        return node

    def takes_proxies(self, target: ast.expr) -> bool:
        """Whether a target is a private variable, or a flat tuple of them."""
        names = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        return all(isinstance(x, ast.Name) and x.id not in self.shared for x in names)

    def iterable(self, loop: ast.For | ast.comprehension) -> ast.expr:
        """What a loop goes over."""
        return (self.lazy if self.takes_proxies(loop.target) else self.concrete)(loop.iter)

    def iterations(self, target: ast.expr, items: ast.expr, **options: object) -> ast.expr:
        """The guard through which a loop gets its items. `options` are its keywords."""
        call = guard("iterations", items)
        options["unpacks"] = not isinstance(target, ast.Name)
        call.keywords = [ast.keyword(name, _constant(x)) for name, x in options.items()]
        return call

    def _field(self, value: Any) -> Any:
        if isinstance(value, list):
            is_a_block = bool(value) and isinstance(value[0], ast.stmt)
            return self.block(value) if is_a_block else list(map(self._field, value))
        if isinstance(value, ast.expr):
            is_a_target = isinstance(getattr(value, "ctx", None), ast.Store)
            return self.target(value) if is_a_target else self.concrete(value)
        return self.with_concrete_operands(value) if isinstance(value, ast.AST) else value

    def _lazy(self, node: Any) -> ast.expr:
        lazy, concrete = self.lazy, self.concrete
        match node:
            case ast.Name():
                return self.replaced_reads.get(node, node)
            case ast.BinOp():
                return self.guard(OPERATORS[type(node.op)], lazy(node.left), lazy(node.right))
            case ast.UnaryOp() if type(node.op) in OPERATORS:
                return self.guard(OPERATORS[type(node.op)], lazy(node.operand))
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in OPERATORS:
                return self.guard(OPERATORS[type(op)], lazy(node.left), lazy(right))
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                node.left = lazy(node.left)
            case ast.Call(args=[ast.GeneratorExp() as terms, *start]) if is_a_sum_of_terms(node):
                return self.guard("total", lazy(node.func), *self._halves(terms), *map(lazy, start))
            case ast.Call():
                return self._call(node)
            case ast.Attribute():
                node.value = self.guard("owner", lazy(node.value), ast.Constant(node.attr))
            case ast.Subscript():
                return self.guard("item", lazy(node.value), self.index(node.slice))
            case ast.Starred():
                node.value = self.guard("unpackable", lazy(node.value))
            case ast.Tuple() | ast.List():
                node.elts = list(map(lazy, node.elts))
                return self.guard("packed", node)
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                node.values = [lazy(value) if key else concrete(value) for key, value in pairs]
                node.keys = [key and concrete(key) for key in node.keys]
                return self.guard("packed", node)
            case ast.ListComp() | ast.DictComp():
                return self.guard("collected", *self._halves(node))
            case ast.IfExp():
                node.test = concrete(node.test)
                node.body, node.orelse = lazy(node.body), lazy(node.orelse)
            case ast.Lambda() if has_only_constant_defaults(node):
                pass
            case ast.Lambda() | ast.GeneratorExp() | ast.SetComp():  # some of it runs at once
                return ast.BoolOp(ast.Or(), [self.guard("flush"), node])
            case _:
                self.with_concrete_operands(node)
        return node  # type: ignore[no-any-return]

    def _call(self, node: ast.Call) -> ast.expr:
        """The guard gives a function of no arguments, so that the user's frame is the caller."""
        callee = node.func
        if isinstance(callee, ast.Attribute):
            name = ast.Constant(callee.attr)
            callee.value = self.guard("receiver", self.lazy(callee.value), name)
        else:
            callee = self.lazy(callee)
        ready = self.guard("call", callee, *map(self.lazy, node.args))
        for keyword in node.keywords:
            keyword.value = (self.lazy if keyword.arg else self.concrete)(keyword.value)
        ready.keywords = node.keywords
        return ast.Call(placed(ready, node), [], [])

    def _halves(self, node: _Comprehension) -> tuple[ast.expr, ast.expr]:
        """A comprehension with guards, and the original for the items left once it falls back."""
        original: _Comprehension = copied(node)
        original.generators[0].iter = guard("remaining_items")

        first = node.generators[0]
        first.iter, outside, count = self.iterable(first), self.private, self.guard_count
        targets = [x for loop in node.generators for x in ast.walk(loop.target)]
        self.private = outside | {x.id for x in targets if isinstance(x, ast.Name)}
        if isinstance(node, ast.DictComp):
            node.key, node.value = self.concrete(node.key), self.lazy(node.value)
        else:
            node.elt = self.lazy(node.elt)
        for loop in reversed(node.generators):
            items = loop.iter if loop is first else self.iterable(loop)
            loop.target, loop.ifs = self.target(loop.target), list(map(self.concrete, loop.ifs))
            options = {"owner": self.owner} if loop is first else {}
            loop.iter = self.iterations(
                loop.target, items, guards=self.guard_count - count + 1, **options
            )
            self.guard_count = count
        self.private = outside
        return node, original


def is_constant(node: ast.AST) -> bool:
    """Whether an expression is made of literals alone."""
    match node:
        case ast.BinOp(left=left, right=right):
            return is_constant(right) and is_constant(left)
        case ast.UnaryOp(operand=operand):
            return is_constant(operand)
        case ast.Tuple(elts=items):
            return all(map(is_constant, items))
    return isinstance(node, ast.Constant)


def has_only_constant_defaults(node: ast.FunctionDef | ast.Lambda) -> bool:
    """Whether defining a function evaluates nothing but literals."""
    return all(map(is_constant, filter(None, [*node.args.defaults, *node.args.kw_defaults])))


def _constant(value: Any) -> ast.expr:
    return ast.Constant(value)
