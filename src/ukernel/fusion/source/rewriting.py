"""A function's syntax tree, with every operator, call, read and store handed to `Guards`.

An expression is rewritten as `lazy`, where a stand-in may come of it, or as `real`. Whatever is not
named here gets real operands. So stand-ins are only ever in local variables that no inner function
sees, in packs, and on their way between guards.
"""

import ast
import builtins
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ukernel.fusion.arrays import harmless
from ukernel.fusion.source.liveness import last_reads

#: The keyword by which a guarded function is given its guards.
GUARDS = "_uk_"

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitXor: "xor"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
_Node = TypeVar("_Node", bound=ast.AST)
_LOAD, _STORE = ast.Load(), ast.Store()


def guarded(function: ast.FunctionDef, code: types.CodeType, scope: Mapping[str, Any]) -> None:
    """Rewrite the definition that has this code and these globals."""
    rewriter, arguments = _Rewriter(function, code, scope), function.args
    start: list[ast.stmt] = []
    for argument in (x for x in ast.walk(arguments) if isinstance(x, ast.arg)):
        value: ast.expr = ast.Name(argument.arg, _LOAD)
        is_a_container = argument in (arguments.vararg, arguments.kwarg)
        value = _guard("packed", value) if is_a_container else value
        if argument.arg not in rewriter.private:
            start.append(_assign(argument.arg, _guard("known", value)))
        elif is_a_container:
            start.append(_assign(argument.arg, value))
    function.body = start + rewriter.block(function.body)
    arguments.kwonlyargs.append(ast.arg(GUARDS))
    arguments.kw_defaults.append(None)


class _Rewriter:
    def __init__(
        self, function: ast.FunctionDef, code: types.CodeType, scope: Mapping[str, Any]
    ) -> None:
        nodes = [x for statement in function.body for x in ast.walk(statement)]
        assigned = {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
        own = assigned | {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
        self._local = own | {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._scope, self._last_reads = scope, last_reads(function.body)
        self._temporaries = (f"{GUARDS}{k}" for k in itertools.count())
        summed = [x.args[0] for x in nodes if isinstance(x, ast.Call) and self._is_a_sum(x)]
        inner = [
            y for x in nodes if isinstance(x, _SCOPES) and x not in summed for y in ast.walk(x)
        ]
        shared = {x.id for x in inner if isinstance(x, ast.Name)}
        shared |= {
            name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
        }
        #: The variables that may hold stand-ins.
        self.private = own - shared

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [_placed(new, old) for old in statements for new in self._statement(old)]

    def _statement(self, node: Any) -> Iterator[ast.stmt]:
        match node:
            case ast.Return(value=value) | ast.Expr(value=value) if value is not None:
                node.value = self.lazy(value)
            case ast.AnnAssign(target=target, value=value) if value is not None:
                node = self._assignment([target], value)
            case ast.Assign():
                node = self._assignment(node.targets, node.value)
            case ast.AugAssign():
                yield from self._update(node)
                return
            case ast.For():
                items = (
                    self.lazy(node.iter)
                    if self._takes_stand_ins(node.target)
                    else self.real(node.iter)
                )
                node.target, node.iter = self._target(node.target), _guard("turns", items)
                node.body, node.orelse = [_turn(), *self.block(node.body)], self.block(node.orelse)
            case ast.While():
                self._children(node)
                node.body.insert(0, _turn())
            case ast.With():
                node = self._with(node.items, self.block(node.body))
            case ast.Delete():
                node.targets = list(map(self._target, node.targets))
            case ast.FunctionDef(decorator_list=[]) if _has_only_constant_defaults(node):
                pass
            case (
                ast.FunctionDef()
                | ast.AsyncFunctionDef()
                | ast.ClassDef()
                | ast.Import()
                | ast.ImportFrom()
            ):
                yield ast.Expr(_guard("settle"))
            case ast.AnnAssign():
                pass
            case _:
                self._children(node)
        yield node

    def lazy(self, node: ast.expr) -> ast.expr:
        return node if _is_constant(node) else _placed(self._expression(node), node)

    def real(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            return ast.Starred(self.real(node.value), _LOAD)
        if isinstance(node, ast.FormattedValue | ast.JoinedStr):
            return self._children(node)  # type: ignore[no-any-return]
        return node if _is_constant(node) else _placed(_guard("known", self.lazy(node)), node)

    def _expression(self, node: Any) -> ast.expr:
        lazy = self.lazy
        match node:
            case ast.Name(id=name) if node in self._last_reads and name in self.private:
                spent = ast.NamedExpr(ast.Name(name, _STORE), _guard("spent", node))
                moved = ast.Subscript(ast.Tuple([node, spent], _LOAD), ast.Constant(0), _LOAD)
                return ast.IfExp(_of_the_guards("pending"), moved, node)
            case ast.BinOp():
                return _guard(_OPERATORS[type(node.op)], lazy(node.left), lazy(node.right))
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return _guard(_OPERATORS[type(node.op)], lazy(node.operand))
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return _guard(_OPERATORS[type(op)], lazy(node.left), lazy(right))
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                node.left = lazy(node.left)
            case ast.Call(args=[terms, *start]) if self._is_a_sum(node):
                return _guard("total", self._comprehension(terms), *map(lazy, start))
            case ast.Call(args=[_] | [_, _], keywords=[]) if self._is_built_in(node):
                return _guard("call_on", node.func, *map(lazy, node.args))
            case ast.Call():
                callee = (
                    self._attribute(node.func, True)
                    if isinstance(node.func, ast.Attribute)
                    else lazy(node.func)
                )
                ready = _guard("call", callee, *map(lazy, node.args))
                ready.keywords = [
                    ast.keyword(x.arg, lazy(x.value) if x.arg else self.real(x.value))
                    for x in node.keywords
                ]
                return ast.Call(ready, [], [])
            case ast.Attribute():
                return self._attribute(node, False)
            case ast.Subscript():
                return _guard("item", lazy(node.value), self._index(node.slice))
            case ast.Starred():
                node.value = _guard("each", lazy(node.value))
            case ast.Tuple() | ast.List():
                node.elts = list(map(lazy, node.elts))
                return _guard("packed", node)
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                node.values = [lazy(value) if key else self.real(value) for key, value in pairs]
                node.keys = [key and self.real(key) for key in node.keys]
                return _guard("packed", node)
            case ast.ListComp():
                return _guard("packed", self._comprehension(node))
            case ast.IfExp():
                node.test, node.body, node.orelse = (
                    self.real(node.test),
                    lazy(node.body),
                    lazy(node.orelse),
                )
            case ast.Lambda() if _has_only_constant_defaults(node):
                pass
            case ast.Lambda() | ast.GeneratorExp():
                return ast.BoolOp(ast.Or(), [_guard("settle"), node])
            case _:
                self._children(node)
        return node  # type: ignore[no-any-return]

    def _children(self, node: Any) -> Any:
        """Any other construct, with real operands."""
        for field, value in ast.iter_fields(node):
            is_a_list = isinstance(value, list)
            if is_a_list and value and isinstance(value[0], ast.stmt):
                setattr(node, field, self.block(value))
            elif field != "pattern":
                new = [self._child(x) for x in (value if is_a_list else [value])]
                setattr(node, field, new if is_a_list else new[0])
        return node

    def _child(self, node: Any) -> Any:
        if isinstance(node, ast.expr):
            return (
                self._target(node)
                if type(getattr(node, "ctx", None)) is ast.Store
                else self.real(node)
            )
        return self._children(node) if isinstance(node, ast.AST) else node

    def _attribute(self, node: ast.Attribute, is_called: bool) -> ast.expr:
        if self._module(node.value) is None:
            flag = [ast.Constant(True)] * is_called
            node.value = _guard("owner", self.lazy(node.value), ast.Constant(node.attr), *flag)
        return node

    def _index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple):
            return ast.Tuple(list(map(self._index, node.elts)), _LOAD)
        return self._children(node) if isinstance(node, ast.Slice) else self.lazy(node)

    def _comprehension(self, node: Any) -> ast.expr:
        for loop in node.generators:
            items = (
                self.lazy(loop.iter) if self._takes_stand_ins(loop.target) else self.real(loop.iter)
            )
            loop.target, loop.iter = self._target(loop.target), _guard("turns", items)
            loop.ifs = list(map(self.real, loop.ifs))
        node.elt = self.lazy(node.elt)
        return node  # type: ignore[no-any-return]

    def _assignment(self, targets: list[ast.expr], value: ast.expr) -> ast.stmt:
        first = targets[0]
        if len(targets) == 1 and isinstance(first, ast.Subscript):
            return ast.Expr(
                _guard("store", self.lazy(value), self.lazy(first.value), self._index(first.slice))
            )
        if not all(map(self._takes_stand_ins, targets)):
            new = self.real(value)
        elif any(isinstance(x, ast.Tuple | ast.List) for x in targets):
            new = _guard("each", self.lazy(self._written_out(value)))
        else:
            new = self.lazy(value)
        return ast.Assign(list(map(self._target, targets)), new)

    def _written_out(self, node: ast.expr) -> ast.expr:
        """`map(np.f, (a, b))`, which is about to be unpacked, as `np.f(a), np.f(b)`."""
        match node:
            case ast.Call(
                ast.Name("map"), [ast.Attribute() as f, ast.Tuple(items) | ast.List(items)], []
            ):
                are_names = all(isinstance(x, ast.Name) for x in items)
                is_built_in = "map" not in self._local and "map" not in self._scope
                if are_names and is_built_in and self._module(f.value):
                    calls = [_placed(ast.Call(f, [x], []), node) for x in items]
                    return _placed(ast.Tuple(list(calls), _LOAD), node)
        return node

    def _update(self, node: ast.AugAssign) -> Iterator[ast.stmt]:
        target, name = node.target, ast.Constant(_OPERATORS[type(node.op)])
        if isinstance(target, ast.Name):
            result = _guard("update", name, ast.Name(target.id, _LOAD), self.lazy(node.value))
            yield _assign(
                target.id, result if target.id in self.private else _guard("known", result)
            )
            return
        held = [next(self._temporaries), next(self._temporaries)]
        owner, index = (ast.Name(each, _LOAD) for each in held)
        yield _assign(held[0], self.lazy(target.value))
        if isinstance(target, ast.Subscript):
            yield _assign(held[1], self._index(target.slice))
            result = _guard("update", name, _guard("item", owner, index), self.lazy(node.value))
            yield ast.Expr(_guard("store", result, owner, index))
        else:
            old = ast.Attribute(_guard("known", owner), target.attr, _LOAD)
            yield _assign(
                held[1], _guard("known", _guard("update", name, old, self.lazy(node.value)))
            )
            yield ast.Assign([ast.Attribute(_guard("opened", owner), target.attr, _STORE)], index)
        yield ast.Delete([ast.Name(each, ast.Del()) for each in held])

    def _with(self, items: Sequence[ast.withitem], body: list[ast.stmt]) -> ast.stmt:
        first, *others = items
        held, inner = next(self._temporaries), [self._with(others, body)] if others else body
        manager = ast.NamedExpr(
            ast.Name(held, _STORE), _guard("entering", self.lazy(first.context_expr))
        )
        item = ast.withitem(manager, first.optional_vars and self._target(first.optional_vars))
        ending = ast.Expr(_guard("entering", ast.Name(held, _LOAD)))
        return ast.With([item], [ast.Try(inner, [], [], [ending])])

    def _target(self, node: Any) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = list(map(self._target, node.elts))
        elif isinstance(node, ast.Starred):
            node.value = self._target(node.value)
        elif not isinstance(node, ast.Name):
            node.value = _guard("opened", self.lazy(node.value))
            if isinstance(node, ast.Subscript):
                node.slice = _guard("known", self.lazy(node.slice))
        return node

    def _takes_stand_ins(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple | ast.List):
            return all(map(self._takes_stand_ins, target.elts))
        return isinstance(target, ast.Name) and target.id in self.private

    def _module(self, node: ast.expr) -> Any:
        """The module that a global name, or a path from one, stands for; or `None`."""
        found = None
        if isinstance(node, ast.Name) and node.id not in self._local:
            found = self._scope.get(node.id)
        elif isinstance(node, ast.Attribute) and (outer := self._module(node.value)):
            found = vars(outer).get(node.attr)
        return found if type(found) is types.ModuleType else None

    def _is_built_in(self, node: ast.Call) -> bool:
        """Whether a call is of something that does not care which frame calls it."""
        callee, found = node.func, None
        if isinstance(callee, ast.Name) and callee.id not in self._local:
            found = self._scope.get(callee.id, getattr(builtins, callee.id, None))
        elif isinstance(callee, ast.Attribute) and (module := self._module(callee.value)):
            found = vars(module).get(callee.attr)
        is_known = type(found) is np.ufunc or id(found) in harmless.OF_NUMBERS
        return is_known and not any(isinstance(x, ast.Starred) for x in node.args)

    def _is_a_sum(self, node: ast.AST) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="sum"), args=[ast.GeneratorExp(), *start], keywords=[]):
                return len(start) <= 1 and "sum" not in self._local and "sum" not in self._scope
        return False


def _is_constant(node: ast.AST) -> bool:
    return all(
        isinstance(
            x,
            ast.Constant
            | ast.BinOp
            | ast.UnaryOp
            | ast.Tuple
            | ast.operator
            | ast.unaryop
            | ast.Load,
        )
        for x in ast.walk(node)
    )


def _has_only_constant_defaults(node: ast.FunctionDef | ast.Lambda) -> bool:
    return all(map(_is_constant, filter(None, [*node.args.defaults, *node.args.kw_defaults])))


def _of_the_guards(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(GUARDS, _LOAD), name, _LOAD)


def _guard(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(_of_the_guards(name), list(arguments), [])


def _turn() -> ast.stmt:
    return ast.If(_of_the_guards("pending"), [ast.Expr(_guard("turn"))], [])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, _STORE)], value)


def _placed(new: _Node, old: ast.AST) -> _Node:
    """So that tracebacks show the user's own lines."""
    return ast.copy_location(new, old)
