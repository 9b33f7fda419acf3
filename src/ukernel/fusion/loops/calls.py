"""Functions and calls: inlined helpers, and the whole function or the loop that is compiled."""

import ast
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.fusion.loops import python_calls, syntax
from ukernel.fusion.loops.arrays import functions, indexing, kernels, steps
from ukernel.fusion.loops.boundary import callbacks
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
from ukernel.fusion.loops.simplifying import is_a_plain_draw, only_binds_names
from ukernel.fusion.loops.syntax import Region
from ukernel.fusion.loops.values import (
    LARGE_WITHOUT_LOOPS,
    NONE,
    AnyArray,
    ArrayView,
    Items,
    LoopValue,
    Opaque,
    Scalar,
    Unsupported,
    arrays_within,
    described,
)
from ukernel.fusion.source.finding import FunctionSource, source_of
from ukernel.fusion.source.hooks import CONTINUE, FINISHED, RETURN, UNBOUND
from ukernel.process.lock import cached_property

_MAX_CALL_DEPTH = 8
_FUNCTIONS = {
    id(x): how for x, how in (functions.ARRAY_FUNCTIONS | python_calls.PYTHON_FUNCTIONS).items()
}
_UFUNCS_WITH_AT = (np.add, np.subtract, np.multiply, np.maximum, np.minimum)
_LIBRARIES = frozenset({"numpy", "scipy", "pandas", *sys.stdlib_module_names}) - {"__main__"}

_function_region = functools.lru_cache(256)(syntax.function_region)


class _CallingCompiler(ControlCompiler):
    """Inlines the helpers that a function calls."""

    #: The functions that are being inlined, this one among them.
    sources: tuple[FunctionSource, ...] = ()

    def call(self, node: ast.Call, may_store: bool = False) -> LoopValue:
        callee: LoopValue | str
        args: list[LoopValue]
        if not isinstance(node.func, ast.Attribute):
            callee, args = self.value(node.func), []
        elif isinstance(owner := self.value(node.func.value), AnyArray):
            callee, args = node.func.attr, [owner]
        elif may_store and isinstance(owner, Opaque) and _is_an_append(node, owner):
            item = kernels.materialized(self.emitter, self.value(node.args[0]))
            self.emitter.inputs.note_use_of_list(owner, is_appended_to=True)
            self.emitter.append(owner, item)
            return NONE
        else:
            callee, args = self.attribute(node.func, owner), []
        args = [*args, *map(self.value, node.args)]
        if any(keyword.arg is None for keyword in node.keywords):
            raise Unsupported("** in a call", is_final=True)
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if not isinstance(callee, str | Opaque):
            raise Unsupported(f"a call of {described(callee)}")
        if isinstance(callee, Opaque) and (found := _helper_of(self.emitter, callee)):
            return self.call_helper(node, found[0], [*found[1:], *args], keywords)
        if isinstance(callee, Opaque) and callbacks.is_a_draw(callee):
            if not (is_a_plain_draw(self.statement) and _is_the_whole_value(self.statement, node)):
                raise Unsupported("a random draw in this position", is_final=True)
            return callbacks.draw(self.emitter, callee, args, keywords)
        function = callee if isinstance(callee, str) else self.emitter.inputs.pinned(callee)
        if may_store and self._store_by_a_call(function, args, keywords):
            return NONE
        if (result := self._library_call(function, args, keywords)) is None:
            raise Unsupported(f"this call of {ast.unparse(node.func)}", is_final=True)
        return result

    def _library_call(self, function: Any, args: list[Any], keywords: Keywords) -> LoopValue | None:
        is_a_method = isinstance(function, str)
        own = functions.ARRAY_METHODS.get(function) if is_a_method else _FUNCTIONS.get(id(function))
        if own and _takes(own, self.emitter, *args, **keywords):
            return own(self.emitter, *args, **keywords)
        if any(function is each for each in callbacks.IN_NUMPY):
            return callbacks.in_numpy(self.emitter, function, args, keywords)
        if (ufunc := _ufunc_of(function, "outer")) and len(args) == 2 and not keywords:
            return functions.outer(ufunc, self.emitter, *args)
        return steps.call_step(self.emitter, function, args, keywords)

    def _store_by_a_call(self, function: Any, args: list[Any], keywords: Keywords) -> bool:
        """Do a fill, `ufunc.at(...)` or a ufunc with `out`, if the call is one of those."""
        emitter, ufunc = self.emitter, _ufunc_of(function, "at")
        if isinstance(function, np.ufunc) and function.nout == 1:
            others = {name: x for name, x in keywords.items() if name != "out"}
            outs = [*args[function.nin :], *(x for name, x in keywords.items() if name == "out")]
            if len(outs) != 1 or not isinstance(outs[0], ArrayView):
                return False
            result = self._library_call(function, args[: function.nin], others)
            functions.check_update(outs[0], result or NONE)
            indexing.assign(emitter, outs[0], result or NONE)
        elif isinstance(function, str) and function == "fill" and len(args) == 2 and not keywords:
            functions.fill(emitter, *args)
        elif function is np.fill_diagonal and len(args) == 2 and not keywords:
            functions.fill_diagonal(emitter, *args)
        elif ufunc and ufunc in _UFUNCS_WITH_AT and len(args) == 3:
            functions.at(ufunc, emitter, *args)
        else:
            return False
        return True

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


def _helper_of(emitter: Emitter, callee: Opaque) -> list[Any]:
    """A function that may be inlined, and then any `self`; or nothing, for any other callee."""
    inputs, sample = emitter.inputs, callee.sample
    if type(sample) is types.MethodType:
        function = inputs.read(callee, ".__func__")
        found = _helper_of(emitter, function) if isinstance(function, Opaque) else []
        return found and [*found, inputs.read(callee, ".__self__")]
    if getattr(type(sample), "home", "") == "ukernel.fusion" and not sample.own_implementations:
        wrapped = inputs.read(callee, ".__wrapped__")
        return _helper_of(emitter, wrapped) if isinstance(wrapped, Opaque) else []
    if type(sample) is not types.FunctionType:
        return []
    package = str(sample.__globals__.get("__name__")).partition(".")[0]
    return [] if package in _LIBRARIES else [callee]


def _is_an_append(call: ast.Call, owner: Opaque) -> bool:
    return (
        type(owner.sample) is list
        and getattr(call.func, "attr", "") == "append"
        and len(call.args) == 1
        and not call.keywords
    )


def _takes(function: Callable[..., object], *args: object, **keywords: object) -> bool:
    try:
        _signature(function).bind(*args, **keywords)
    except TypeError:
        return False
    return True


_signature = functools.cache(inspect.signature)


def _ufunc_of(function: object, method: str) -> np.ufunc | None:
    """The ufunc, if a function is this method of one."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, np.ufunc) and function == getattr(owner, method) else None


def _is_the_whole_value(statement: ast.stmt | None, call: ast.AST) -> bool:
    """Whether a statement does nothing after a call but bind or return its result."""
    if isinstance(statement, ast.Assign) and not only_binds_names(statement.targets[0]):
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
        # The fused function's own variants are kept by its globals.
        for name in ("__code__", "__globals__") if context else ("__code__",):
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

    @cached_property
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
    # The loop has copies of these, so it would miss what other code does to them while it runs.
    compiler.may_leave_statements = syntax.shared_names(region.source).isdisjoint(reads)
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
