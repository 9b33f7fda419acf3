"""Functions and calls: inlined helpers, and the whole function or the loop that is compiled."""

import ast
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ukernel.fusion.loops import syntax
from ukernel.fusion.loops.arrays import kernels
from ukernel.fusion.loops.control import ControlCompiler
from ukernel.fusion.loops.emitter import (
    Checkpoint,
    Emitter,
    HelperStores,
    ResumePoint,
    StartAgain,
    VariableKey,
)
from ukernel.fusion.loops.expressions import Keywords, NotYetBound
from ukernel.fusion.loops.joins import JoinPoint
from ukernel.fusion.loops.syntax import Region
from ukernel.fusion.loops.values import (
    LARGE_WITHOUT_LOOPS,
    NONE,
    ArrayView,
    Items,
    LoopValue,
    Opaque,
    Scalar,
    Unsupported,
    arrays_within,
)
from ukernel.fusion.source.finding import FunctionSource, source_of
from ukernel.fusion.source.hooks import CONTINUE, FINISHED, RETURN, UNBOUND

_MAX_CALL_DEPTH = 8

_function_region = functools.lru_cache(256)(syntax.function_region)


class _CallingCompiler(ControlCompiler):
    """Inlines the helpers that a function calls."""

    #: The functions that are being inlined, this one among them.
    sources: tuple[FunctionSource, ...] = ()

    def call_helper(
        self, node: ast.AST, helper: Opaque, args: Sequence[LoopValue], keywords: Keywords
    ) -> LoopValue:
        emitter, key = self.emitter, (self.context, node)
        given = kernels.materialized(emitter, Items((*args, *keywords.values()))).items
        callee = _HelperCompiler(emitter, helper, given, tuple(keywords), (*self.context, node))
        source = callee.region.source
        if source in self.sources or len(self.sources) > _MAX_CALL_DEPTH:
            raise Unsupported("recursion", is_final=True)
        callee.sources, callee.path = (*self.sources, source), (*self.path, node)
        callee.may_leave_statements = self.may_leave_statements
        callee.is_resumable = self.is_resumable and key in emitter.lessons.storing_calls
        outer_depth = emitter.private_depth
        if callee.is_resumable:
            self._suspend_for(callee)
        else:
            emitter.private_depth = outer_depth or len(emitter.activations)
        try:
            result = callee.inlined()
        except HelperStores:
            if not (self.is_resumable and _is_the_whole_value(self.statement, node)):
                raise
            emitter.lessons.storing_calls.add(key)
            raise StartAgain from None
        except Unsupported as error:
            error.function = error.function or source.code.co_name
            raise
        finally:
            emitter.private_depth = outer_depth
        if callee.is_resumable:
            emitter.checkpoint = None
        result = _seen_from(len(emitter.activations) - 1, result)
        self.activation.temporaries.append(result)
        return result

    def _suspend_for(self, callee: "_HelperCompiler") -> None:
        """Let a side exit within a helper finish the helper, and then this function's statement."""
        variables = self.activation.variables
        for name, value in variables.items():
            variables[name] = kernels.materialized(self.emitter, value)
        callee.callers = (*self.callers, ResumePoint(self.region, self.path, self.statement))
        callee.outer_checkpoint = self.snapshot(variables)
        callee.note_function()
        self.emitter.checkpoint = None


def _is_the_whole_value(statement: ast.stmt | None, call: ast.AST) -> bool:
    """Whether a statement does nothing after a call but bind or return its result."""
    if isinstance(statement, ast.Assign) and not syntax.only_binds_names(statement.targets[0]):
        return False
    is_simple = isinstance(statement, ast.Assign | ast.Expr | ast.Return)
    return is_simple and statement.value is call and isinstance(call, ast.Call)  # type: ignore[union-attr]


def _seen_from(depth: int, value: LoopValue) -> LoopValue:
    if isinstance(value, Items):
        return replace(value, items=tuple(_seen_from(depth, x) for x in value.items))
    return replace(value, depth=min(value.depth, depth)) if isinstance(value, ArrayView) else value


class _HelperCompiler(_CallingCompiler):
    """One call of a function. The last of `values` are given by the `keywords`."""

    def __init__(
        self,
        emitter: Emitter,
        function: Opaque,
        values: Sequence[LoopValue],
        keywords: Sequence[str],
        context: tuple[Any, ...],
    ) -> None:
        for name in ("__code__", "__globals__"):
            emitter.inputs.assume_same(function, name)
        source = source_of(function.sample)
        if isinstance(source, str):
            raise Unsupported(f"a call of {function.sample.__name__}, since {source}")
        try:
            region = _function_region(source)
        except Unsupported as error:
            error.function = source.code.co_name if context else ""
            raise
        variables = _bound_arguments(emitter, function, source, values, keywords)
        super().__init__(emitter, region, variables, function, context)
        self._end = JoinPoint(emitter, (context, "return"))
        self._result: LoopValue | None = None

    def note_function(self) -> None:
        """Python needs the function's cells if it is to go on from within it."""
        assert self.function is not None
        variables: dict[VariableKey, LoopValue] = {(self.path, syntax.FUNCTION): self.function}
        self.outer_checkpoint = Checkpoint(variables, self.outer_checkpoint)

    def inlined(self) -> LoopValue:
        """The function's result. If it has one `return`, at its end, that may yet be uncomputed."""
        emitter, body = self.emitter, self.region.body
        emitter.activations.append(self.activation)
        if self._returns_early:
            with emitter.scope():
                self._run(body)
            results = self._end.land()
            self._result = results and results["the result"]  # type: ignore[assignment]
        else:
            self._run(body)
        emitter.activations.pop()
        if self._result is None:
            raise NotYetBound("a helper that never returns")
        return self._result

    @functools.cached_property
    def _returns_early(self) -> bool:
        nodes = (x for statement in self.region.body for x in ast.walk(statement))
        return any(isinstance(x, ast.Return) and x is not self.region.body[-1] for x in nodes)

    def _run(self, body: Sequence[ast.stmt]) -> None:
        self.block(body)
        if self.is_reachable:
            self.on_return(NONE)

    def on_return(self, value: LoopValue) -> None:
        if self.is_resumable or self._returns_early:
            value = kernels.materialized(self.emitter, value)
        if self._returns_early:
            self._end.arrive({"the result": value})
        else:
            self._result = value


def _bound_arguments(
    emitter: Emitter,
    function: Opaque,
    source: FunctionSource,
    values: Sequence[LoopValue],
    keywords: Sequence[str],
) -> dict[str, LoopValue]:
    """A function's parameters, with the values that a call and its defaults give them."""
    parameters, count = source.definition.args, len(values) - len(keywords)
    positional = [x.arg for x in (*parameters.posonlyargs, *parameters.args)]
    by_keyword = [x.arg for x in (*parameters.args, *parameters.kwonlyargs)]
    variables = dict(zip([*positional[:count], *keywords], values, strict=False))
    if len(variables) != len(values) or not {*keywords} <= {*by_keyword}:
        raise Unsupported("a call with the wrong arguments")
    defaults = {x: f".__defaults__[{k - len(positional)}]" for k, x in enumerate(positional)}
    defaults |= {x.arg: f".__kwdefaults__[{x.arg!r}]" for x in parameters.kwonlyargs}
    for name, path in defaults.items():
        if name not in variables:
            variables[name] = emitter.inputs.read(function, path)
    return variables


class _FunctionCompiler(_HelperCompiler):
    """The fused function itself, whose results may have a type of their own at each `return`."""

    def on_return(self, value: LoopValue) -> None:
        self.emitter.finish(RETURN, kernels.materialized(self.emitter, value))


def write_function(keywords: Sequence[str], max_bytes: int, emitter: Emitter) -> None:
    """A whole function. The emitter's arguments are the function, and then its own."""
    function, *values = emitter.inputs.arguments
    assert isinstance(function, Opaque)
    compiler = _FunctionCompiler(emitter, function, values, keywords, ())
    compiler.sources = (compiler.region.source,)
    compiler.note_function()
    if not syntax.has_a_loop(compiler.region.body):
        emitter.large = LARGE_WITHOUT_LOOPS
    emitter.activations.append(compiler.activation)
    emitter.checkpoint = Checkpoint({}, None, (ResumePoint(compiler.region, (), None),))
    for array in arrays_within(*values):
        emitter.guard(math.prod(array.shape, start=emitter.word(array.dtype.itemsize)) < max_bytes)
    compiler.block(compiler.region.body)
    if compiler.is_reachable:
        compiler.on_return(NONE)
    if not (emitter.inputs.layouts or emitter.charges):
        raise Unsupported("it has no arrays and no loops")


class _LoopCompiler(_CallingCompiler):
    """One loop of a function that Python runs."""

    def on_return(self, value: LoopValue) -> None:
        self.finish(RETURN, kernels.materialized(self.emitter, value))

    def finish(self, ending: object, value: LoopValue) -> None:
        """Leave the loop, with its variables written back."""
        if self.is_reachable:
            self.keep_only(frozenset())
            self.emitter.finish(ending, value)
        self.is_reachable = False


def write_loop(region: Region, reads: Sequence[str], has_else: bool, emitter: Emitter) -> None:
    """One loop. The emitter's arguments are the values of the variables that it `reads`."""
    (loop,) = region.body
    assert isinstance(loop, ast.For | ast.While)
    given = zip(reads, emitter.inputs.arguments, strict=True)
    variables = {name: x for name, x in given if getattr(x, "sample", None) is not UNBOUND}
    compiler = _LoopCompiler(emitter, region, variables, None, ())
    code = region.source.code
    # The loop has copies of these, so it would miss what other code does to them while it runs.
    cells = [
        variables.get(name) for name in (*code.co_cellvars, *code.co_freevars) if name in reads
    ]
    compiler.may_leave_statements = not cells
    if any(isinstance(x, ast.While) for x in ast.walk(loop)):  # it may be waiting for a change
        for name in sorted(_rebindable_names(region) & variables.keys()):
            if variables[name] is NONE or isinstance(variables[name], Scalar):
                raise Unsupported(f"{name} in a closure, which another thread may set").at(loop)
    emitter.activations.append(compiler.activation)
    emitter.checkpoint = Checkpoint({}, None, (ResumePoint(region, (), None),))
    run_its_else = functools.partial(compiler.finish, CONTINUE, Items(()))
    compiler.loop(loop, run_its_else if has_else else None)
    compiler.finish(FINISHED, NONE)


def _rebindable_names(region: Region) -> set[str]:
    """The function's variables that other code can assign while it runs."""
    nodes = ast.walk(region.source.definition)
    declared = {name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names}
    return declared | set(region.source.code.co_freevars)
