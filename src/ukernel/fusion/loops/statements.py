"""Statements: assignments and stores, with the checkpoints that side exits go back to."""

import abc
import ast
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ukernel.codegen.values import Vec
from ukernel.fusion.loops import python_calls, syntax
from ukernel.fusion.loops.arrays import creation, functions, indexing, kernels
from ukernel.fusion.loops.emitter import (
    CallPath,
    Checkpoint,
    ResumePoint,
    StartAgain,
)
from ukernel.fusion.loops.expressions import ExpressionCompiler, NotYetBound
from ukernel.fusion.loops.joins import AssignedAttribute, KindConflict
from ukernel.fusion.loops.simplifying import only_binds_names
from ukernel.fusion.loops.syntax import LoopNode, Names
from ukernel.fusion.loops.values import (
    NONE,
    AnyArray,
    ArrayView,
    Elementwise,
    Items,
    LoopValue,
    Opaque,
    Unsupported,
    arrays_within,
    described,
    literal,
)


class StatementCompiler(ExpressionCompiler):
    """Python can go on from within a function that `is_resumable`. Any other is redone whole."""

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
        self._hidden: Names = frozenset()
        self._is_conditional = False

    @abc.abstractmethod
    def on_return(self, value: LoopValue) -> None:
        """Return from the function."""

    @abc.abstractmethod
    def control(self, node: ast.If | LoopNode | ast.Break | ast.Continue) -> None:
        """Compile a branch, a loop or a jump."""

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
                if (
                    type(error) is KindConflict
                    or not can_be_left
                    or syntax.may_read_its_frame(node)
                ):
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
            case ast.Expr(value=ast.Name() as name):
                self.value(name)
            case ast.If() | ast.For() | ast.While() | ast.Break() | ast.Continue():
                self.control(node)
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
        elif only_binds_names(target):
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


def _has_a_list(value: LoopValue) -> bool:
    return isinstance(value, Items) and (value.is_list or any(map(_has_a_list, value.items)))
