"""The code before a loop, which offers it to the loop compiler; and the original code with it.

A function's *original* has no guards. It differs from the function only in these offers, and in
that it calls itself directly, and not through its `uk.fuse`.
"""

import ast
import itertools
from collections.abc import Callable
from typing import Any

from ukernel.fusion.source import hooks
from ukernel.fusion.source.hooks import CompilableLoop, Sites
from ukernel.fusion.source.scopes import INNER_SCOPES
from ukernel.fusion.source.templates import GUARDS, expression, load, statements

AnyLoop = ast.For | ast.While

#: The original's further free variables: the fused function, the original itself, and a function
#: that turns a bound method of the first into one of the second.
FUSED, ORIGINAL, UNFUSED = (f"{GUARDS}{name}" for name in ("fused", "original", "unfused"))

_OFFER = """
    OUTCOME = None
    if not SITE.is_refused:
        READS
        OUTCOME = CALL
        CLEAR
        if OUTCOME is not None:
            WRITES
            if OUTCOME[0] == RETURN:
                return OUTCOME[1]
            if OUTCOME[0] == RAISE:
                raise OUTCOME[1]
    if OUTCOME is None or OUTCOME[0] == CONTINUE:
        LOOP
"""
_READ = """
    try:
        COPY = VARIABLE
    except NAME_ERROR:
        COPY = UNBOUND
"""
_WRITE = """
    if OUTCOME[PLACE] is not UNBOUND:
        VARIABLE = OUTCOME[PLACE]
"""


class Embedded:
    """The temporaries and the objects that rewritten code uses.

    An object is compiled as a placeholder, and then put among the code's constants. So it needs no
    name that the program could rebind.
    """

    def __init__(self) -> None:
        self.objects: dict[str, object] = {}
        self._numbers = itertools.count()

    def temporary(self) -> str:
        """The name of a new variable."""
        return f"{GUARDS}{next(self._numbers)}"

    def constant(self, value: object) -> ast.expr:
        """An expression for any object."""
        placeholder = f"{GUARDS} object {id(value)}"
        self.objects[placeholder] = value
        return ast.Constant(placeholder)


class LoopHeads:
    """Writes the offers of one function's loops. `sites` has them by their positions.

    In a guarded copy they go through the guards, which know the function by the number `owner`.
    """

    def __init__(self, sites: Sites, embedded: Embedded, owner: int | None = None) -> None:
        self._sites, self._embedded, self.owner = sites, embedded, owner

    def offered(
        self,
        loop: AnyLoop,
        in_python: Callable[[Callable[[ast.expr], ast.expr]], list[ast.stmt]],
    ) -> list[ast.stmt]:
        """A loop's offer, and then the loop itself for whatever native code has left undone.

        `in_python` writes that loop. It is given a function that takes the expression of a `for`'s
        iterable, and gives the expression of the items that remain.
        """
        site = self._sites.get(position_of(loop))
        if site is None or not site.can_compile:
            return in_python(lambda iterable: iterable)
        constant, outcome = self._embedded.constant, self._embedded.temporary()
        copies = [self._embedded.temporary() for _ in site.reads]
        shared: dict[str, Any] = {"OUTCOME": outcome, "UNBOUND": constant(hooks.UNBOUND)}
        reads, writes = [], []
        for name, copy in zip(site.reads, copies, strict=True):
            parts = {"VARIABLE": name, "COPY": copy, "NAME_ERROR": constant(NameError)}
            reads += statements(_READ, loop, **parts, **shared)
        for place, name in enumerate(site.writes, 3):
            writes += statements(_WRITE, loop, VARIABLE=name, PLACE=ast.Constant(place), **shared)

        call = ast.Call(constant(site), list(map(load, copies)), [])
        if self.owner is not None:
            call.func = expression("GUARDS.offer", loop, GUARDS=GUARDS)
            uses: Any = _uses_of(loop, site)
            call.args[:0] = constant(site), ast.Constant(self.owner), ast.Constant(uses)
        # The temporaries must not keep arrays alive once the variables have moved on.
        clear = [x for copy in copies for x in statements("del COPY", loop, COPY=copy)]
        forget = statements("OUTCOME = OUTCOME[:2]", loop, **shared)

        def remaining(iterable: ast.expr) -> ast.expr:
            return expression(
                "ALL if OUTCOME is None else OUTCOME[1]", loop, ALL=iterable, **shared
            )

        return statements(
            _OFFER,
            loop,
            SITE=constant(site),
            READS=reads,
            CALL=call,
            CLEAR=clear,
            WRITES=writes + forget,
            LOOP=in_python(remaining),
            **{ending.name: ast.Constant(int(ending)) for ending in hooks.Ending},
            **shared,
        )


class Original(ast.NodeTransformer):
    """Turns statements into those of the original.

    Inside a guarded function it writes the loops that have fallen back, and `own_name` is empty.
    A call by that name goes to `itself`, or with none, to `ORIGINAL` if the name still has `FUSED`.
    """

    def __init__(
        self, heads: LoopHeads, own_name: str = "", itself: ast.expr | None = None
    ) -> None:
        self._heads, self._own_name, self._itself = heads, own_name, itself

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """These statements, which it changes in place."""
        module = ast.Module(body, [])
        self.generic_visit(module)
        return module.body

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal) and self._heads.owner is not None:
            return ast.copy_location(ast.Pass(), node)  # the guarded loop has declared them
        if isinstance(node, INNER_SCOPES) and not isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        if isinstance(node, AnyLoop):
            return self._loop(node)
        if isinstance(node, ast.Call) and is_a_call_of(node, self._own_name):
            node.func = self._unfused(node.func)
        return node

    def _loop(self, loop: AnyLoop) -> list[ast.stmt]:
        def in_python(remaining: Callable[[ast.expr], ast.expr]) -> list[ast.stmt]:
            if isinstance(loop, ast.For):
                loop.iter = remaining(loop.iter)
            return [loop]

        return self._heads.offered(loop, in_python)

    def _unfused(self, callee: ast.expr) -> ast.expr:
        if isinstance(callee, ast.Attribute):
            return expression("UNFUSED(METHOD)", callee, UNFUSED=UNFUSED, METHOD=callee)
        if self._itself is not None:
            return self._itself
        parts = {"ORIGINAL": ORIGINAL, "FUSED": FUSED, "NAME": self._own_name}
        return expression("ORIGINAL if NAME is FUSED else NAME", callee, **parts)


def is_a_call_of(node: ast.AST, name: str) -> bool:
    """Whether a node calls a function or a method of this name."""
    match node:
        case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)):
            return called == name
    return False


def position_of(loop: AnyLoop) -> tuple[int, int]:
    """What identifies a loop in any copy of its function's syntax tree."""
    return loop.lineno, loop.col_offset


def _uses_of(loop: AnyLoop, site: CompilableLoop) -> tuple[int, ...]:
    """How a loop uses each variable that it reads."""
    whole: list[ast.AST] = []
    indexed: list[ast.AST] = []
    for node in ast.walk(loop):
        if isinstance(node, ast.For):
            indexed += node.iter.args if isinstance(node.iter, ast.Call) else [node.iter]
        elif isinstance(node, ast.BinOp | ast.UnaryOp | ast.AugAssign):
            whole += ast.iter_child_nodes(node)
        elif isinstance(node, ast.Subscript):
            items = getattr(node.slice, "elts", [node.slice])
            is_a_view = all(isinstance(x, ast.Slice | ast.Constant) for x in items)
            if isinstance(node.ctx, ast.Store) or not is_a_view:
                indexed.append(node.value)
    uses = {x.id: hooks.Usage.WHOLE for x in whole if isinstance(x, ast.Name)}
    uses |= {x.id: hooks.Usage.INDEXED for x in indexed if isinstance(x, ast.Name)}
    return tuple(int(uses.get(name, hooks.Usage.OTHER)) for name in site.reads)
