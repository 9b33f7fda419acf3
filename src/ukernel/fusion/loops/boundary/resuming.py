"""After a side exit: Python code that goes on from the statement at which native code stopped.

That code is made from the user's own statements, with their file and lines, so that whatever
happens in it, an exception above all, is what would have happened in the original.
"""

import ast
import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ukernel.fusion.loops import syntax
from ukernel.fusion.loops.emitter import ResumePoint
from ukernel.fusion.loops.iterables import remaining
from ukernel.fusion.loops.simplifying import HIDDEN
from ukernel.fusion.loops.syntax import FUNCTION, REMAINING, LoopNode
from ukernel.fusion.source.finding import copied
from ukernel.fusion.source.hooks import UNBOUND
from ukernel.process.lock import imported

Variables = dict[str, Any]

#: The variable of a loop that runs once, so that `break` and `continue` keep their meanings.
ONCE = f"{HIDDEN}once"
#: In the variables of a loop's own function: how its iteration ended, unless it returned.
ENDED, BY_BREAK, BY_CONTINUE, BY_ITS_TEST = f"{HIDDEN}ended", "break", "continue", "test"
#: The items of a `for` that its next iteration takes: one, or none.
NEXT_ITEMS = f"{HIDDEN}next"

_STATE, _UNBOUND, _HELPER = (f"{HIDDEN}{name}" for name in ("state", "unbound", "helper"))


class _Continuation(NamedTuple):
    definition: ast.FunctionDef
    code: types.CodeType
    parameters: list[str]
    has_a_loop: bool


def resume(points: Sequence[ResumePoint], variables: Sequence[Variables], is_large: bool) -> Any:
    """Finish a function, or a loop's iteration, and first any helpers that it was within.

    Each has a point and its variables. Those of a loop's function are updated, even if it raises.
    """
    point, state = points[0], variables[0]
    function, source = state.get(FUNCTION), point.region.source
    continuation = _continuation(point, is_in_a_helper=len(points) > 1, is_a_loop=function is None)
    cells = dict(
        zip(source.code.co_freevars, getattr(function, "__closure__", None) or (), strict=False)
    )
    closure = tuple(cells[name] for name in continuation.code.co_freevars)
    rest = types.FunctionType(continuation.code, source.globals, None, None, closure)
    given = state | {
        _STATE: state,
        _UNBOUND: UNBOUND,
        REMAINING: remaining,
        _HELPER: functools.partial(resume, points[1:], variables[1:], is_large),
    }
    args = [given.get(name, UNBOUND) for name in continuation.parameters]
    if is_large or continuation.has_a_loop:  # the tracer offers each of its loops in turn
        return imported("ukernel.fusion.calling").run_traced(rest, continuation.definition, args)
    return rest(*args)


@functools.lru_cache(1024)
def _continuation(point: ResumePoint, is_in_a_helper: bool, is_a_loop: bool) -> _Continuation:
    region, statement = point.region, point.statement
    assert statement is not None
    first = [copied(statement)]
    if is_in_a_helper:
        first[0].value = _parsed(f"{_HELPER}()", first[0].value)[0].value
    elif point.is_at_head:
        first = [rest_of_loop(statement)]
    if is_a_loop:
        (loop,) = region.body
        assert isinstance(loop, ast.For | ast.While)
        inner = _rest_of_block(loop.body, statement, first)
        has_a_loop = syntax.has_a_loop(loop.body if inner is None else inner)
        body = _one_iteration(loop, inner, region.observed | region.live_at_head[loop])
    else:
        body = _rest_of_block(region.body, statement, first) or []
        has_a_loop = syntax.has_a_loop(body)

    named = {x.id for node in body for x in ast.walk(node) if isinstance(x, ast.Name)}
    local = syntax.local_names(region.source) - {
        *(() if is_a_loop else region.source.code.co_freevars)
    }
    parameters = sorted({_UNBOUND, *(x for x in named if x in local or x.startswith(HIDDEN))})
    unbinding = (f"if {x} is {_UNBOUND}: del {x}" for x in parameters if not x.startswith(HIDDEN))
    text = f"def rest({', '.join(parameters)}):\n " + "\n ".join([*unbinding, "pass"])
    (definition,) = _parsed(text, region.source.definition)
    definition.body += body
    _move_loops_apart(definition)
    return _Continuation(definition, region.source.compiled(definition), parameters, has_a_loop)


def _move_loops_apart(definition: ast.FunctionDef) -> None:
    """The tracer knows a loop by its line and column, and here one may have several copies."""
    taken = set()
    for loop in (x for x in ast.walk(definition) if isinstance(x, ast.For | ast.While)):
        while (loop.lineno, loop.col_offset) in taken:
            loop.col_offset += 1
        loop.end_col_offset = max(loop.end_col_offset or 0, loop.col_offset)
        taken.add((loop.lineno, loop.col_offset))


def _rest_of_block(
    block: Sequence[ast.stmt], statement: ast.stmt, first: list[ast.stmt]
) -> list[ast.stmt] | None:
    """What finishes a block from a statement within it, for which `first` stands."""
    for position, node in enumerate(block):
        rest = first if node is statement else None
        if rest is None and isinstance(node, ast.If | ast.For | ast.While):
            rest = _rest_of_block(node.body, statement, first)
            if rest is not None and not isinstance(node, ast.If):
                rest = [_once(node, rest, [rest_of_loop(node)])]
            if rest is None:
                rest = _rest_of_block(node.orelse, statement, first)
        if rest is not None:
            return [*rest, *copied(list(block[position + 1 :]))]
    return None


def rest_of_loop(original: ast.stmt) -> ast.stmt:
    """A copy of a loop that starts at its next iteration."""
    loop = copied(original)
    if isinstance(loop, ast.For):
        call = f"{REMAINING}({', '.join(syntax.iteration_names(loop))})"
        loop.iter = _parsed(call, loop.iter)[0].value
    return loop  # type: ignore[no-any-return]


def _once(loop: LoopNode, body: list[ast.stmt], otherwise: list[ast.stmt]) -> ast.stmt:
    """Run the rest of a loop's body and then, unless that breaks, some other statements."""
    (once,) = _parsed(f"for {ONCE} in (0,): pass", loop)
    once.body, once.orelse = body, otherwise
    return once  # type: ignore[no-any-return]


def _one_iteration(
    loop: LoopNode, rest: list[ast.stmt] | None, kept: Iterable[str]
) -> list[ast.stmt]:
    """The rest of an iteration, or a whole one. It leaves the `kept` variables in the state."""

    def ended(how: str) -> list[Any]:
        return _parsed(f"{_STATE}[{ENDED!r}] = {how!r}\nreturn", loop)

    if rest is None and isinstance(loop, ast.For):
        (item,) = _parsed(f"{NEXT_ITEMS}[0]", loop.target)
        rest = [ast.copy_location(ast.Assign([copied(loop.target)], item.value), loop.target)]
        rest += copied(loop.body)
    elif rest is None:
        test = ast.If(copied(loop.test), copied(loop.body), ended(BY_ITS_TEST))  # type: ignore[union-attr]
        rest = [ast.copy_location(test, loop)]
    (attempt,) = _parsed("try: pass\nfinally: pass", loop)
    attempt.body = [_once(loop, rest, ended(BY_CONTINUE)), *ended(BY_BREAK)]
    for name in sorted({*kept} & syntax.names_assigned(loop)):
        attempt.finalbody += _parsed(
            f"try: {_STATE}[{name!r}] = {name}\nexcept NameError: pass", loop
        )
    return [attempt]


def _parsed(text: str, place: ast.AST) -> list[Any]:
    """Statements that appear to be at a place in the user's source."""
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return module.body


def without_our_frames(error: BaseException) -> BaseException:
    """An exception whose traceback has only the frames from the user's statement on."""
    traceback = error.__traceback__
    while traceback and str(traceback.tb_frame.f_globals.get("__name__")).startswith(
        "ukernel.fusion."
    ):
        traceback = traceback.tb_next
    return error.with_traceback(traceback)
