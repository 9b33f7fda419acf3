"""Branches and loops: where paths part, and where they meet again."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from ukernel.codegen.values import Vec
from ukernel.fusion.loops import iterables, scalars, syntax
from ukernel.fusion.loops.arrays.elements import HoistedChecks, LastStore
from ukernel.fusion.loops.emitter import (
    StartAgain,
)
from ukernel.fusion.loops.expressions import NotYetBound
from ukernel.fusion.loops.joins import JoinPoint, KindConflict, one_of
from ukernel.fusion.loops.simplifying import only_binds_names
from ukernel.fusion.loops.statements import StatementCompiler
from ukernel.fusion.loops.syntax import LoopNode, Names
from ukernel.fusion.loops.values import (
    LARGE,
    NONE,
    ArrayView,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    Scalar,
    Unsupported,
    literal,
)

# An inner loop of fewer iterations counts them at its start, and does not poll.
_MAX_UNPOLLED = 2**24
_MAX_WITHOUT_A_BRANCH = 2
_ITERATORS = range, reversed, zip, enumerate, itertools.product, np.ndindex
_CHEAP_AND_SAFE = (
    ast.Assign
    | ast.AugAssign
    | ast.BinOp
    | ast.Add
    | ast.Sub
    | ast.Name
    | ast.Constant
    | ast.expr_context
)


class _Meeting(NamedTuple):
    """A place that paths jump to. They carry the `changing` variables; the others are `fixed`."""

    join: JoinPoint
    changing: list[str]
    fixed: dict[str, LoopValue]


class ControlCompiler(StatementCompiler):
    """Compiles the statements that hold other statements, and those that jump."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: For each enclosing loop, where `continue` and `break` go.
        self._loops: list[tuple[_Meeting, _Meeting]] = []

    def control(self, node: ast.If | LoopNode | ast.Break | ast.Continue) -> None:
        if isinstance(node, ast.If):
            self._if(node)
        elif isinstance(node, ast.For | ast.While):
            self.loop(node)
        else:
            self._go_to(self._loops[-1][isinstance(node, ast.Break)])

    def _meeting(self, key: Hashable, within: ast.stmt, live: Names, *also: str) -> _Meeting:
        """A meeting of paths through a statement. `+=` leaves an array in its variable."""
        variables = self.activation.variables
        rebound = syntax.names_assigned(within, with_updates=False)
        assigned = {
            name
            for name in syntax.names_assigned(within)
            if name in rebound or not isinstance(variables.get(name), ArrayView)
        }
        changing = sorted({*(assigned & live), *also})
        kept = (live | self._hidden) - {*changing}
        fixed = {name: x for name, x in variables.items() if name in kept}
        return _Meeting(JoinPoint(self.emitter, (self.context, within, key)), changing, fixed)

    def _go_to(self, meeting: _Meeting) -> None:
        if self.is_reachable:
            self.keep_only(frozenset([*meeting.changing, *meeting.fixed]))
            meeting.join.arrive({x: self.activation.variables.get(x) for x in meeting.changing})
        self.is_reachable = False

    def _go_on_from(self, meeting: _Meeting) -> None:
        values = meeting.join.land()
        self.is_reachable = values is not None
        self.activation.variables = meeting.fixed | (values or {})
        self.activation.temporaries.clear()
        if self.is_resumable:
            self.emitter.checkpoint = None

    def _branches(self, test: Vec, *arms: Callable[[], None]) -> None:
        emitter, variables, checkpoint = (
            self.emitter,
            self.activation.variables,
            self.emitter.checkpoint,
        )
        for label, arm in zip(emitter.branch(test), arms, strict=True):
            with emitter.scope():
                emitter.start(label)
                self.activation.variables, emitter.checkpoint = dict(variables), checkpoint
                self.is_reachable = True
                arm()

    def _if(self, node: ast.If) -> None:
        test = self.condition(node.test)
        if isinstance(test, bool):
            self.block(node.body if test else node.orelse)
            return
        if self._is_better_without_a_branch(node):
            self._both_arms(node, test)
            return
        end = self._meeting("end", node, self.region.live_after[node])

        def arm(statements: Sequence[ast.stmt]) -> None:
            self.block(statements)
            self._go_to(end)

        outer, self._is_conditional = self._is_conditional, bool(self._loops or self.callers)
        self._branches(test, *(functools.partial(arm, x) for x in (node.body, node.orelse)))
        self._is_conditional = outer
        self._go_on_from(end)

    def _is_better_without_a_branch(self, node: ast.If) -> bool:
        """Whether an `if` only counts or sums, as `if x > 0: count += 1` does.

        Such a test is often unpredictable, and LLVM will not move a check for overflow out of it.
        """
        statements, variables = [*node.body, *node.orelse], self.activation.variables
        parts = [x for statement in statements for x in ast.walk(statement)]
        return (
            len(statements) <= _MAX_WITHOUT_A_BRANCH
            and any(isinstance(x, ast.Add | ast.Sub) for x in parts)
            and all(isinstance(x, _CHEAP_AND_SAFE) for x in parts)
            and all(type(x.value) in (int, float) for x in parts if isinstance(x, ast.Constant))
            and all(_is_a_number(variables.get(x.id)) for x in parts if isinstance(x, ast.Name))
        )

    def _both_arms(self, node: ast.If, test: Vec) -> None:
        before, after = self.activation.variables, []
        for condition, statements in ((test, node.body), (~test, node.orelse)):
            self.activation.variables = dict(before)
            with self.emitter.only_if(condition):
                for statement in statements:
                    self._statement(statement, [])
            after.append(self.activation.variables)
        for name in sorted(syntax.names_assigned(node)):
            before[name] = one_of(self.emitter, [(test, each[name]) for each in after])
        self.activation.variables = before

    def loop(self, node: LoopNode, when_exhausted: Callable[[], None] | None = None) -> None:
        """A `for` or a `while`.

        If a variable's kind in the first iteration cannot meet that in the others, as that of `v`
        in `v = 0; for ...: v = v + row`, the first iteration is written out by itself.
        """
        lessons, key = self.emitter.lessons, (self.context, node)
        outer = self._hidden, self._is_conditional
        self.emitter.large = LARGE
        self._is_conditional = False
        try:
            iteration = self._start_iterating(node) if isinstance(node, ast.For) else None
            self._iterate(node, iteration, when_exhausted or (lambda: self.block(node.orelse)))
        except KindConflict:
            if key in lessons.peeled_loops:
                raise
            lessons.peeled_loops.add(key)
            lessons.kinds.clear()
            raise StartAgain from None
        except NotYetBound as error:
            raise Unsupported(error.construct).at(node) from None
        except Unsupported as error:
            raise error.at(node) from None
        self._hidden, self._is_conditional = outer

    def _start_iterating(self, node: ast.For) -> iterables.Iteration:
        emitter, names = self.emitter, syntax.iteration_names(node)
        if not only_binds_names(node.target):
            raise Unsupported("a loop's target that is not a name", is_final=True)
        if syntax.is_resumed(node):
            description = self.variable(names[0])
            taken = replace(scalars.as_index(emitter, self.variable(names[1])), low=0)
        else:
            description, taken = self._iterable(node.iter), literal(emitter.fn, 0)
        iteration = iterables.iteration(emitter, description)
        if not self._polls(node):
            emitter.guard(emitter.word(iteration.length) < _MAX_UNPOLLED)
            emitter.charge(iteration.length)
        self.activation.variables |= dict(zip(names, (description, taken), strict=True))
        self._hidden |= {*names}
        return iteration

    def _iterable(self, node: ast.expr) -> LoopValue:
        """The description of what a `for` iterates over."""
        emitter = self.emitter
        match node:
            case ast.Call(ast.Name() | ast.Attribute(ast.Name(), "product" | "ndindex")):
                callee = self.value(node.func)
            case _:
                callee = NONE
        if not (isinstance(callee, Opaque) and any(callee.sample is x for x in _ITERATORS)):
            return iterables.described_iterable(emitter, self.value(node))
        assert isinstance(node, ast.Call)
        function = emitter.inputs.pinned(callee)
        named = [x.value for x in node.keywords if x.arg == "start" and function is enumerate]
        args = [*node.args, *named]
        if len(named) == len(node.keywords) and node.args:
            if function is range:
                return iterables.described_range(emitter, *map(self.value, args))
            if function is np.ndindex:
                return iterables.described_indices(emitter, *map(self.value, args))
            if function is itertools.product:
                return iterables.described_product(emitter, list(map(self._iterable, args)))
            if function is zip:
                return Items((Opaque("zip"), *map(self._iterable, args)))
            if function is reversed and len(args) == 1:
                return iterables.described_reversal(emitter, self._iterable(args[0]))
            if function is enumerate and len(args) <= 2:
                inner = self._iterable(args[0])
                start = self.value(args[1]) if args[1:] else literal(emitter.fn, 0)
                return Items((Opaque("enumerate"), inner, scalars.as_index(emitter, start)))
        raise Unsupported(f"{function.__name__} with these arguments", is_final=True)

    def _polls(self, node: LoopNode) -> bool:
        is_inner = bool(self._loops) and self.is_resumable and isinstance(node, ast.For)
        return not is_inner or (self.context, node) in self.emitter.lessons.polled_loops

    def _iterate(
        self,
        node: LoopNode,
        iteration: iterables.Iteration | None,
        otherwise: Callable[[], None],
    ) -> None:
        emitter, live = self.emitter, self.region.live_at_head[node]
        counter = syntax.iteration_names(node)[1:] if iteration else ()
        own = {*syntax.iteration_names(node)}
        self.keep_only(live)
        end = self._meeting("end", node, self.region.live_after[node])
        end = end._replace(fixed={x: v for x, v in end.fixed.items() if x not in own})
        if (self.context, node) in emitter.lessons.peeled_loops:
            self._first_iteration(
                node, iteration, self._meeting("second", node, live, *counter), end
            )
        if self.is_reachable:
            head = self._meeting("head", node, live, *counter)
            exhausted = self._meeting("exhausted", node, live)
            outer_checkpoint = self.outer_checkpoint
            self.outer_checkpoint = self.snapshot(head.fixed)
            loads = syntax.recurrent_loads(node)
            if is_forwarding := bool(loads) and emitter.last_store is None:
                emitter.last_store = LastStore(emitter.fn, loads)
            with self._scope_of(node, iteration):
                self._go_to(head)
                self._go_on_from(head)
                self._iteration(node, iteration, head, end, exhausted)
            self.outer_checkpoint = outer_checkpoint
            if is_forwarding:
                emitter.last_store = None
            self._hidden -= own
            with emitter.scope():
                self._go_on_from(exhausted)
                otherwise()
                self._go_to(end)
        self._go_on_from(end)

    @contextlib.contextmanager
    def _scope_of(self, node: LoopNode, iteration: iterables.Iteration | None) -> Iterator[None]:
        """Enclose a loop. Its hoisted checks are written after it, but run before it."""
        emitter, checks = self.emitter, None
        outer, checkpoint = emitter.loop_checks, emitter.checkpoint
        if iteration and checkpoint and not syntax.has_a_jump(node):
            length = emitter.word(iteration.length)
            checks = HoistedChecks(emitter.fn, self._items_taken(node), length)
        before, start = emitter.fn.label(), emitter.fn.label()
        emitter.loop_checks = checks
        with emitter.scope(is_loop=True):
            emitter.jump(before)
            emitter.start(start)
            yield
        emitter.loop_checks, emitter.checkpoint = outer, checkpoint
        emitter.start(before)
        emitter.guard(checks.condition() if checks else True)
        emitter.jump(start)

    def _items_taken(self, node: LoopNode) -> Vec:
        _, counter = syntax.iteration_names(node)
        return scalars.as_scalar(self.activation.variables[counter], "a count").vec

    def _first_iteration(
        self,
        node: LoopNode,
        iteration: iterables.Iteration | None,
        head: _Meeting,
        end: _Meeting,
    ) -> None:
        context, self.context = self.context, (*self.context, node)
        with self.emitter.scope():
            self._iteration(node, iteration, head, end, None)
        self.context = context
        self._go_on_from(head)

    def _iteration(
        self,
        node: LoopNode,
        iteration: iterables.Iteration | None,
        head: _Meeting,
        end: _Meeting,
        exhausted: _Meeting | None,
    ) -> None:
        """The test and the body. Without a place to go when it is `exhausted`, it must not be."""
        emitter, (_, counter) = self.emitter, syntax.iteration_names(node)
        if self.is_resumable:
            self._take_checkpoint(node, is_at_head=True)
        polls = exhausted is not None and self._polls(node)
        if polls:
            emitter.poll()
        charges = emitter.charges
        if isinstance(node, ast.While):
            test = self.condition(node.test)
        else:
            assert iteration is not None
            taken = self._items_taken(node)
            test = taken < iteration.length
            if emitter.hoisted and exhausted:
                emitter.hoisted.note_position(taken)
        if exhausted is None:
            emitter.guard(test, "a loop that never runs")
        elif test is not True:
            self._unless(scalars.as_bool(emitter, test).vec, exhausted)
        if isinstance(node, ast.For) and iteration:
            self._assign(node.target, iteration.item(taken))
            self.activation.variables[counter] = Scalar(int, (taken + 1,), low=0)
        self._loops.append((head, end))
        self.block(node.body)
        self._go_to(head)
        self._loops.pop()
        if exhausted is not None and not polls and emitter.charges != charges:
            emitter.lessons.polled_loops.add((self.context, node))
            emitter.is_stale = True

    def _unless(self, test: Vec, meeting: _Meeting) -> None:
        emitter, variables = self.emitter, dict(self.activation.variables)
        onward, away = emitter.branch(test)
        with emitter.scope():
            emitter.start(away)
            self._go_to(meeting)
        emitter.start(onward)
        self.activation.variables, self.is_reachable = variables, True


def _is_a_number(value: LoopValue | None) -> bool:
    return isinstance(value, Scalar) or (isinstance(value, Mixed) and NoneType not in value.types)
