"""A simpler form of the source, in which each statement has at most one store.

It is still Python, with the user's line numbers, so that Python can go on from any statement.
Drawing a random number counts as a store, and a `sum` of a generator becomes a loop.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import TypeGuard, cast

from ukernel.fusion.source.finding import copied

#: The prefix of the variables that the compiler adds.
HIDDEN = "_loop_"

#: The methods that draw random numbers, each with the position at which NumPy's takes a `size`.
DRAWS: dict[str, int | None] = {
    **dict.fromkeys(["rand", "randn", "gauss", "normalvariate", "expovariate", "randrange"]),
    **dict.fromkeys(["random", "random_sample", "standard_normal"], 0),
    **dict.fromkeys(["exponential", "poisson", "choice"], 1),
    **dict.fromkeys(["uniform", "normal", "lognormal", "randint", "integers", "binomial"], 2),
}
# These evaluate all of their parts once, in the order of their fields.
_IN_ORDER = ast.BinOp, ast.UnaryOp, ast.Call, ast.keyword, ast.Attribute, ast.Subscript
_CONTAINERS = ast.Tuple, ast.List, ast.Slice


def simplified(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The same statements in the simpler form. They are changed in place."""
    return [new for old in block for each in _lifted(old) for new in _simpler_statements(each)]


def _simpler_statements(node: ast.stmt) -> Iterator[ast.stmt]:
    match node:
        case ast.For() | ast.While() | ast.If():
            node.body, node.orelse = simplified(node.body), simplified(node.orelse)
            yield node
        case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None, target=ast.Name()):
            yield ast.copy_location(ast.Pass(), node)
        case ast.AnnAssign(value=ast.expr() as value):
            yield from _assignments(node.target, value, node)
        case ast.Assign(targets=[ast.Name() | ast.Subscript() | ast.Attribute()]):
            yield node
        case ast.Assign(targets=[target]):
            yield from _assignments(target, node.value, node)
        case ast.Assign():
            name = _temporary(node, "all")
            yield from _assignments(ast.Name(name, ast.Store()), node.value, node)
            for target in node.targets:
                yield from _assignments(target, ast.Name(name, ast.Load()), node)
        case _:
            yield node


def _assignments(target: ast.expr, value: ast.expr, origin: ast.stmt) -> Iterator[ast.stmt]:
    """An assignment, which goes through temporaries if it unpacks into more than names."""
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    if only_binds_names(target) or not parts or any(isinstance(x, ast.Starred) for x in parts):
        yield _assignment(target, value, origin)
        return
    names = [_temporary(part, "item") for part in parts]
    temporaries = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
    yield _assignment(ast.copy_location(temporaries, target), value, origin)
    for part, name in zip(parts, names, strict=True):
        yield from _assignments(part, ast.Name(name, ast.Load()), origin)


def _assignment(target: ast.expr, value: ast.expr, origin: ast.stmt) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(ast.Assign([target], value), origin))


def only_binds_names(target: ast.expr) -> bool:
    """Whether the target of an assignment is a name, or names that are unpacked into."""
    if isinstance(target, ast.Tuple | ast.List):
        return all(map(only_binds_names, target.elts))
    return isinstance(target, ast.Name)


def _temporary(node: ast.stmt | ast.expr, role: str) -> str:
    return f"{HIDDEN}{role}_{node.lineno}_{node.col_offset}_{node.end_lineno}_{node.end_col_offset}"


def _is_a_draw(node: ast.AST) -> bool:
    """Whether a call may draw random numbers, to judge by its name."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in DRAWS
    return False


def is_a_plain_draw(statement: ast.stmt | None) -> bool:
    """Whether a statement is `name = draw(...)`, which is how the simpler form has all draws."""
    match statement:
        case ast.Assign(targets=[ast.Name()], value=value):
            return _is_a_draw(value)
    return False


def is_a_sum_of_terms(node: ast.AST) -> TypeGuard[ast.Call]:
    """Whether a node is `sum(x for ...)` or `sum([x for ...])`."""
    match node:
        case ast.Call(ast.Name("sum"), [ast.GeneratorExp() | ast.ListComp() as terms], []):
            return all(only_binds_names(clause.target) for clause in terms.generators)
    return False


def _to_lift(node: ast.AST) -> list[ast.AST]:
    """The outermost parts of an expression that are to become statements of their own."""
    if _is_a_draw(node) or is_a_sum_of_terms(node):
        return [node]
    is_a_choice = isinstance(node, ast.IfExp | ast.BoolOp)
    is_one_comparison = isinstance(node, ast.Compare) and len(node.ops) == 1
    if not (is_a_choice or is_one_comparison or isinstance(node, (*_IN_ORDER, *_CONTAINERS))):
        return []
    found = [x for child in ast.iter_child_nodes(node) for x in _to_lift(child)]
    return [node] if found and is_a_choice else found


def _lifted(node: ast.stmt) -> list[ast.stmt]:
    """A statement, after those that have been lifted out of it."""
    field = {ast.If: "test", ast.For: "iter"}.get(type(node), "value")
    value = getattr(node, field, None)
    if value is None or not (parts := _to_lift(value)):
        return [node]
    if is_a_plain_draw(node):
        parts = [x for child in ast.iter_child_nodes(value) for x in _to_lift(child)]
        lifter = _Lifter(node, parts)
        lifter.generic_visit(value)
        return [*simplified(lifter.statements), node]
    lifter = _Lifter(node, parts)
    if isinstance(node, ast.AugAssign):
        # Python reads the target first, which may raise.
        if any(isinstance(x, ast.Call) for x in ast.walk(node.target)):
            return [node]
        target = copied(node.target)
        target.ctx = ast.Load()
        lifter.kept(target)
    setattr(node, field, lifter.visit(value))
    return [*simplified(lifter.statements), node]


class _Lifter(ast.NodeTransformer):
    """Turns some parts of an expression into `statements`, with all that is evaluated first."""

    def __init__(self, origin: ast.stmt, parts: list[ast.AST]) -> None:
        self._origin, self._waiting = origin, parts
        self.statements: list[ast.stmt] = []

    def visit(self, node: ast.AST) -> ast.AST:
        if not self._waiting or isinstance(node, ast.Constant | ast.Starred):
            return node
        if not isinstance(node, ast.expr) or isinstance(node, _CONTAINERS):
            return self.generic_visit(node)
        if node is self._waiting[0]:
            del self._waiting[0]
            return self.kept(node)
        if _to_lift(node):
            self.generic_visit(node)
        return self.kept(node) if self._waiting else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Call):
            return super().generic_visit(node)
        # A method stays with its call, since the compiler has no value for a bound one.
        if isinstance(node.func, ast.Attribute) and _to_lift(node.func):
            self.generic_visit(node.func)
        node.args = [cast(ast.expr, self.visit(x)) for x in node.args]
        for keyword in node.keywords:
            self.visit(keyword)
        return node

    def kept(self, node: ast.expr) -> ast.expr:
        """A variable that has an expression's value."""
        name = _temporary(node, "value")
        variable = ast.copy_location(ast.Name(name, ast.Load()), node)

        def assign(value: ast.expr) -> ast.stmt:
            return _assignment(ast.Name(name, ast.Store()), value, self._origin)

        new: list[ast.stmt] = [assign(node)]
        if is_a_sum_of_terms(node):
            term, clauses = _with_own_variables(node.args[0])
            addition = assign(ast.copy_location(ast.BinOp(copied(variable), ast.Add(), term), node))
            new = [assign(ast.Constant(0)), _looping(clauses, addition)]
        elif isinstance(node, ast.IfExp) and _to_lift(node):
            choice = ast.If(node.test, [assign(node.body)], [assign(node.orelse)])
            new = [ast.copy_location(choice, node)]
        elif isinstance(node, ast.BoolOp) and _to_lift(node):
            first, *others = node.values
            is_or, test = isinstance(node.op, ast.Or), copied(variable)
            new = [assign(first)]
            for other in reversed(others):
                goes_on = ast.UnaryOp(ast.Not(), copied(test)) if is_or else copied(test)
                new[1:] = [ast.copy_location(ast.If(goes_on, [assign(other), *new[1:]], []), other)]
        self.statements += map(ast.fix_missing_locations, new)
        return variable


def _with_own_variables(terms: ast.expr) -> tuple[ast.expr, list[ast.comprehension]]:
    """A generator's element and clauses, with its variables renamed to hide no others."""
    assert isinstance(terms, ast.GeneratorExp | ast.ListComp)
    targets = (x for clause in terms.generators for x in ast.walk(clause.target))
    own = {x.id for x in targets if isinstance(x, ast.Name)}
    outside = set(ast.walk(terms.generators[0].iter))
    for node in ast.walk(terms):
        if isinstance(node, ast.Name) and node.id in own and node not in outside:
            node.id = _temporary(terms, node.id)
    return terms.elt, terms.generators


def _looping(clauses: Sequence[ast.comprehension], body: ast.stmt) -> ast.stmt:
    """A statement within the loops and conditions of a generator."""
    for clause in reversed(clauses):
        for test in reversed(clause.ifs):
            body = ast.copy_location(ast.If(test, [body], []), test)
        body = ast.copy_location(ast.For(clause.target, clause.iter, [body], []), clause.target)
    return body
