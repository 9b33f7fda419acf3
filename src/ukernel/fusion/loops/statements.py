"""Statements: the half of the abstract interpreter that follows control, and inlines helpers."""

import ast
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ukernel.codegen.values import Vec
from ukernel.fusion.loops import python_calls, scalars, syntax
from ukernel.fusion.loops.arrays import creation, functions, indexing, kernels
from ukernel.fusion.loops.emitter import (
    CallPath,
    Checkpoint,
    ResumePoint,
    StartAgain,
)
from ukernel.fusion.loops.expressions import ExpressionCompiler, NotYetBound
from ukernel.fusion.loops.joins import AssignedAttribute, JoinPoint, KindConflict
from ukernel.fusion.loops.syntax import LoopNode, Names
from ukernel.fusion.loops.values import (
    NONE,
    AnyArray,
    ArrayView,
    Elementwise,
    Items,
    LoopValue,
    Opaque,
    Scalar,
    Unsupported,
    arrays_within,
    described,
    literal,
)

# An inner loop of fewer iterations counts them at its start, and does not poll.
_MAX_UNPOLLED = 2**24


class _Meeting(NamedTuple):
    """A place that paths jump to. They carry the `changing` variables; the others are `fixed`."""

    join: JoinPoint
    changing: list[str]
    fixed: dict[str, LoopValue]


class StatementCompiler(ExpressionCompiler):
    """Python can go on from within a function that `is_resumable`. Any other is done again whole.

    A subclass says what returning means.
    """

    is_resumable = True
    #: The calls that lead here, where Python goes on in each caller, and the callers' variables.
    path: CallPath = ()
    callers: tuple[ResumePoint, ...] = ()
    outer_checkpoint: Checkpoint | None = None
    #: Whether a statement under an `if` may be left to Python, so that the rest can compile.
    may_leave_statements = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_reachable = True
        self.statement: ast.stmt | None = None
        self._loops: list[tuple[_Meeting, _Meeting]] = []
        self._hidden: Names = frozenset()
        self._is_conditional = False

    def on_return(self, value: LoopValue) -> None:
        """Return from the function."""
        raise NotImplementedError

    def block(self, statements: Sequence[ast.stmt]) -> None:
        """Compile statements, as far as they can be reached."""
        emitter = self.emitter
        for position, node in enumerate(statements):
            if not self.is_reachable:
                return
            self._begin(node)
            key = self.context, node
            try:
                if key in emitter.lessons.left_to_python:
                    self._leave()
                else:
                    self._statement(node, statements[position + 1 :])
            except NotYetBound:
                self._leave()
            except Unsupported as error:
                error.at(node)
                can_be_left = (
                    self._is_conditional and self.is_resumable and self.may_leave_statements
                )
                if isinstance(error, KindConflict) or not can_be_left:
                    raise
                emitter.lessons.left_to_python[key] = error
                raise StartAgain from None

    def _begin(self, node: ast.stmt) -> None:
        """Forget dead variables, and take a new checkpoint unless the last one serves."""
        self.statement, live = node, self.region.live_before[node]
        self.activation.temporaries.clear()
        self.keep_only(live | self.region.observed)
        if self.is_resumable and not self._can_keep_checkpoint():
            self.keep_only(live)
            self._take_checkpoint(node)

    def _can_keep_checkpoint(self) -> bool:
        """Python would do the statements since then again. But it keeps its buffers from reuse."""
        checkpoint, values = self.emitter.checkpoint, self.activation.variables.values()
        if checkpoint is None:
            return False
        held = {x for x in arrays_within(*checkpoint.variables.values()) if type(x.buffer) is Vec}
        return held <= {*arrays_within(*values)} or any(type(x) is Elementwise for x in values)

    def keep_only(self, live: Names) -> None:
        """Drop the other variables, and write back those of them that the function may read."""
        variables = self.activation.variables
        for name in [name for name in variables if name not in live and name not in self._hidden]:
            value = variables.pop(name)
            if name in self.region.observed:
                self.emitter.write_back(name, value)

    def snapshot(self, names: Iterable[str]) -> Checkpoint:
        """These variables, but for those that an enclosing checkpoint has already."""
        outer = self.outer_checkpoint
        covered = outer.everything() if outer else {}
        keyed = {(self.path, name): self.activation.variables[name] for name in names}
        return Checkpoint({key: x for key, x in keyed.items() if key not in covered}, outer)

    def _take_checkpoint(self, node: ast.stmt, is_at_head: bool = False) -> None:
        point = ResumePoint(self.region, self.path, node, is_at_head)
        checkpoint = self.snapshot(self.activation.variables)
        self.emitter.checkpoint = replace(checkpoint, points=(*self.callers, point))

    def _leave(self) -> None:
        if self.emitter.checkpoint is None:
            raise Unsupported("a failure after a store, within one statement")
        self.emitter.leave()
        self.is_reachable = False

    def _statement(self, node: ast.stmt, later: Sequence[ast.stmt]) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                value = self.value(node.value)
                if isinstance(value, Elementwise) and self.region.can_defer(name, later):
                    self.activation.variables[name] = value
                else:
                    self._assign(node.targets[0], value)
            case ast.Assign():
                self._assign(node.targets[0], self.value(node.value))
            case ast.AugAssign():
                self._update(node)
            case ast.Expr(value=ast.Call() as call):
                self.call(call, may_store=True)
            case ast.If():
                self._if(node)
            case ast.For() | ast.While():
                self.loop(node)
            case ast.Break() | ast.Continue():
                self._go_to(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return():
                self.on_return(self.value(node.value) if node.value else NONE)
                self.is_reachable = False
            case ast.Assert():
                self.emitter.guard(not __debug__ or self.condition(node.test), "a false assertion")
            case ast.Raise():
                self._leave()
            case ast.Pass():
                pass
            case _:
                raise Unsupported(f"the statement {ast.unparse(node)[:40]}", is_final=True)

    def _assign(self, target: ast.expr, value: LoopValue) -> None:
        emitter = self.emitter
        if isinstance(target, ast.Subscript):
            container = kernels.materialized(emitter, self.value(target.value))
            self._store(container, self.key(target.slice), value)
        elif isinstance(target, ast.Attribute):
            self._set_attribute(self.value(target.value), target.attr, value)
        elif syntax.only_binds_names(target):
            self.activation.variables |= self._unpacked(
                target, kernels.materialized(emitter, value)
            )
        else:
            raise Unsupported(f"assigning {ast.unparse(target)[:40]}", is_final=True)

    def _set_attribute(self, owner: LoopValue, name: str, value: LoopValue) -> None:
        emitter = self.emitter
        if not isinstance(owner, Opaque) or _has_a_list(value):
            raise Unsupported(f"assigning .{name} of {described(owner)}")
        if (attribute := AssignedAttribute.find(emitter, owner, name)) is None:
            emitter.inputs.assignable_attribute(owner, name)
            emitter.lessons.assigned_attributes.add((id(owner.sample), name))
            raise StartAgain
        attribute.set(kernels.materialized(emitter, value))

    def _unpacked(self, target: ast.expr, value: LoopValue) -> dict[str, LoopValue]:
        if isinstance(target, ast.Name):
            if _has_a_list(value):
                raise Unsupported("a list in a variable", is_final=True)
            return {target.id: value}
        assert isinstance(target, ast.Tuple | ast.List)
        emitter, count = self.emitter, len(target.elts)
        if isinstance(value, ArrayView):
            emitter.equal_sizes(value.shape[0], count)
            items: Sequence[LoopValue] = [
                indexing.get_item(emitter, value, [literal(emitter.fn, k)]) for k in range(count)
            ]
        else:
            items = python_calls.items_of(emitter, value)
            emitter.guard(len(items) == count, "unpacking the wrong number of items")
        bindings = map(self._unpacked, target.elts, items)
        return {name: x for each in bindings for name, x in each.items()}

    def _store(self, container: LoopValue, key: indexing.Key, value: LoopValue) -> None:
        if not isinstance(container, ArrayView):
            is_final = isinstance(container, Opaque) and isinstance(container.sample, dict)
            raise Unsupported(f"a store to {described(container)}", is_final)
        if isinstance(value, Items):
            value = creation.array_of_items(self.emitter, value, container.dtype)
        indexing.set_item(self.emitter, container, key, value)

    def _update(self, node: ast.AugAssign) -> None:
        emitter, target = self.emitter, node.target
        if isinstance(target, ast.Subscript):
            container = kernels.materialized(emitter, self.value(target.value))
            key = [kernels.materialized(emitter, entry) for entry in self.key(target.slice)]
            old = self.item(container, key)
        elif isinstance(target, ast.Attribute):
            if not isinstance(owner := self.value(target.value), Opaque):
                raise Unsupported(f"updating .{target.attr} of {described(owner)}")
            emitter.inputs.assignable_attribute(owner, target.attr)
            old = self.attribute(target, owner)
        else:
            old = self.variable(target.id)
        new = self.binary(node.op, old, self.value(node.value))
        if isinstance(old, AnyArray) and isinstance(node.op, ast.MatMult):
            raise Unsupported("@=", is_final=True)
        if isinstance(target, ast.Subscript):
            if isinstance(old, ArrayView):
                functions.check_update(old, new)
            self._store(container, key, new)
        elif isinstance(old, ArrayView):
            functions.check_update(old, new)
            indexing.assign(emitter, old, new)
        elif isinstance(target, ast.Attribute):
            self._set_attribute(owner, target.attr, new)
        else:
            self._assign(target, new)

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
        end = self._meeting("end", node, self.region.live_after[node])

        def arm(statements: Sequence[ast.stmt]) -> None:
            self.block(statements)
            self._go_to(end)

        outer, self._is_conditional = self._is_conditional, bool(self._loops or self.callers)
        self._branches(test, *(functools.partial(arm, x) for x in (node.body, node.orelse)))
        self._is_conditional = outer
        self._go_on_from(end)

    def loop(self, node: LoopNode, when_exhausted: Callable[[], None] | None = None) -> None:
        """A `for` or a `while`.

        If a variable's kind in the first iteration cannot meet that in the others, as that of `v`
        in `v = 0; for ...: v = v + row`, the first iteration is written out by itself.
        """
        lessons, key = self.emitter.lessons, (self.context, node)
        outer = self._hidden, self._is_conditional
        iteration = self._start_iterating(node) if isinstance(node, ast.For) else None
        self._is_conditional = False
        try:
            self._iterate(node, iteration, when_exhausted or (lambda: self.block(node.orelse)))
        except KindConflict:
            if key in lessons.peeled_loops:
                raise
            lessons.peeled_loops.add(key)
            lessons.kinds.clear()
            raise StartAgain from None
        except NotYetBound as error:
            raise Unsupported(error.construct).at(node) from None
        self._hidden, self._is_conditional = outer

    def _start_iterating(self, node: ast.For) -> python_calls.Iteration:
        emitter, names = self.emitter, syntax.iteration_names(node)
        if not syntax.only_binds_names(node.target):
            raise Unsupported("a loop's target that is not a name", is_final=True)
        if syntax.is_resumed(node):
            description = self.variable(names[0])
            taken = replace(scalars.as_index(emitter, self.variable(names[1])), low=0)
        else:
            description, taken = self.iterable(node.iter), literal(emitter.fn, 0)
        iteration = python_calls.iteration(emitter, description)
        if not self._polls(node):
            emitter.guard(emitter.word(iteration.length) < _MAX_UNPOLLED)
            emitter.charge(iteration.length)
        self.activation.variables |= dict(zip(names, (description, taken), strict=True))
        self._hidden |= {*names}
        return iteration

    def _polls(self, node: LoopNode) -> bool:
        is_inner = bool(self._loops) and self.is_resumable and isinstance(node, ast.For)
        return not is_inner or (self.context, node) in self.emitter.lessons.polled_loops

    def _iterate(
        self,
        node: LoopNode,
        iteration: python_calls.Iteration | None,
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
            with emitter.scope(is_loop=True):
                self._go_to(head)
                self._go_on_from(head)
                self._iteration(node, iteration, head, end, exhausted)
            self.outer_checkpoint = outer_checkpoint
            self._hidden -= own
            with emitter.scope():
                self._go_on_from(exhausted)
                otherwise()
                self._go_to(end)
        self._go_on_from(end)

    def _first_iteration(
        self,
        node: LoopNode,
        iteration: python_calls.Iteration | None,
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
        iteration: python_calls.Iteration | None,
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
            taken = scalars.as_scalar(self.activation.variables[counter], "a count").vec
            test = taken < iteration.length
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


def _has_a_list(value: LoopValue) -> bool:
    return isinstance(value, Items) and (value.is_list or any(map(_has_a_list, value.items)))
