"""`uk.fuse`: a function of arrays as one operator."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ukernel.core.arrays import is_array_class
from ukernel.core.cpu import Cpu
from ukernel.core.errors import RegistrationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.tensors import untraced
from ukernel.fusion.calls import Call
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.explanation import with_steps
from ukernel.fusion.nodes import NUMBERS
from ukernel.fusion.operators import Chained, Fused, definition_of
from ukernel.fusion.problem import ChainProblem
from ukernel.fusion.results import items_of, rebuilt
from ukernel.fusion.snapshot import Snapshot, fed_kernel, snapshot
from ukernel.fusion.tracing import Trace, Traced, read
from ukernel.registry.policy import current_policy
from ukernel.registry.selection import Explanation, Selection
from ukernel.registry.table import TABLE
from ukernel.runtime import checks, oneshot
from ukernel.runtime.definition import Definition
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.operator import Operator, P

_NODES_KEPT = 1 << 14  # for a function whose steps are never the same twice
_CONTAINERS = tuple, list, dict
_ANY_FLOAT32 = np.zeros(1, np.float32)


def fuse(function: Callable[P, Any]) -> Operator[P, Any]:
    """Make a function of arrays one operator, with the same answer and no temporaries.

    It may use NumPy's elementwise functions and operators, reductions over the last axis or all
    axes, ukernel's own operators, and any Python on what is not one of its arrays.
    """
    return FusedFunction(function)


@dataclasses.dataclass(frozen=True)
class _FunctionProblem(ChainProblem):
    snapshot: Snapshot = dataclasses.field(kw_only=True, compare=False)


class FusedFunction(Fused[P]):
    """It traces the function at every call, and has a `Chained` operator do the work."""

    def __init__(self, function: Callable[P, Any]) -> None:
        if not hasattr(function, "__qualname__"):
            raise RegistrationError(f"uk.fuse takes a function; given {function!r}")
        definition = definition_of(functools.partial(_infer, function), True, scalars=False)
        super().__init__(f"{function.__module__}.{function.__qualname__}", function, definition)
        self._known: dict[Hashable, Any] = {}
        self._input_count = len(self.signature.inputs) + len(self.signature.optional)

    @untraced
    def __call__(self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any) -> Any:  # type: ignore[override]
        """Trace, find the kernel for those steps, and run it."""
        if len(self._known) > _NODES_KEPT:
            self._known = {}
        trace = Trace(self._known)
        is_usual = not kw and len(args) <= self._input_count and not self.own_rows
        if not is_usual or (values := trace.arguments(args)) is None:
            if _holds_a_stand_in((*args, *kw.values())):
                return self._within_another(args, out, kernel, kw)
            if self.own_rows and (own := self._own_kernel(args, kernel, kw)):
                return own.run(*self.signature.bind(args, kw)[0], out=out)
            trace = Trace(self._known)
            values, kw = self._stand_ins(trace, args, out, kw)

        returned = self._function(*values, **kw)
        if type(returned) is Traced and returned.trace is trace:
            return self._run(trace, (returned.node,), out, kernel)
        if type(returned) is tuple and len(returned) > 1 and {*map(type, returned)} == {Traced}:
            return self._run(trace, tuple(map(trace.operand, returned)), out, kernel)
        return self._run_for_all(trace, returned, out, kernel)

    @untraced
    def configure(
        self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any
    ) -> Kernel:
        """Choose the first row that matches. The kernel keeps all that the function reads now."""
        selection = self._select(args, out, kernel, kw, keeps_params=True)
        problem: Any = selection.problem
        if selection.chosen().name in self.own_rows:
            return super().configure(*args, out=out, kernel=kernel, **kw)
        taken: Snapshot = problem.snapshot
        operator = Chained(self.name, taken.chain, taken.scalars)
        made = operator.configure(*taken.fed, out=problem.outputs, kernel=kernel)
        return made if taken.is_direct else fed_kernel(made, taken.tape, taken.feeds)

    def explained(self, selection: Selection) -> Explanation:
        """Every row's verdict, and then every step's."""
        return with_steps(selection, self.rows())

    def as_key(self) -> object:
        """As an activation, it is what it would now do to one float32 array."""
        trace = Trace(self._known)
        try:
            returned = self._function(trace.stand_in(trace.array(_ANY_FLOAT32)))
            return self, trace.operand(returned), oneshot.frozen([*trace.numbers, *trace.arrays])
        except (TypeError, ValueError):
            raise oneshot.Uncacheable from None

    def as_it_is_now(self) -> Operator[..., Any]:
        """As an activation, it is given one axis of float32 or float64."""
        snapshots = {}
        for info in (TensorInfo([None], "float32"), TensorInfo([None], "float64")):
            with contextlib.suppress(Exception):  # it need not take both, nor be an activation
                snapshots[info] = cast(_FunctionProblem, self.problem(info)).snapshot
        return self if self.own_rows else _Activation(self, snapshots)

    def _snapshot(self, values: Sequence[Any], params: dict[str, Any]) -> Snapshot:
        return snapshot(self._function, values, params)

    def _stand_ins(
        self, trace: Trace, args: Sequence[Any], out: Any, kw: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with a stand-in for each input that is an array of any library."""
        foreign = []

        def stand_in(value: Any) -> Any:
            if type(value) is not np.ndarray:
                kind: Any = type(checks.as_data(value))
                if kind in NUMBERS or not is_array_class(kind):
                    return value
                foreign.append(value)
            return trace.stand_in(trace.array(read(value)))

        values = [*map(stand_in, args[: self._input_count]), *args[self._input_count :]]
        inputs = self.signature.inputs
        kw = {name: stand_in(x) if name in inputs else x for name, x in kw.items()}
        if foreign:
            self.definition.require_aligned(foreign, out, {})
        return values, kw

    def _within_another(self, args: Sequence[Any], out: Any, pin: Any, kw: dict[str, Any]) -> Any:
        if out is not None or pin is not None:
            raise cannot_fuse(self.name, "in a chain it takes no out= and no kernel=")
        return self._function(*args, **kw)

    def _own_kernel(self, args: Sequence[Any], pin: Any, kw: dict[str, Any]) -> Kernel | None:
        """The kernel, if a row that was added to this very function is the one to run."""
        values, params = self.signature.bind(args, kw)
        layouts = map(oneshot.layout, self.definition.read(values))
        try:
            key = current_policy(), TABLE.version, pin, oneshot.frozen([*params.values()]), *layouts
        except oneshot.Uncacheable:
            key = (object(),)
        if key in self._known:
            return self._known[key]  # type: ignore[no-any-return]
        selection = self._select(args, None, pin, kw)
        is_own = selection.row is not None and selection.row.name in self.own_rows
        kernel = super().configure(*args, kernel=pin, **kw) if is_own else None
        if selection.recheck is None:
            self._known[key] = kernel
        return kernel

    def _run(self, trace: Trace, results: tuple[Any, ...], out: Any, pin: str | None) -> Any:
        key = Call, results
        call = trace.known.get(key) or trace.known.setdefault(key, Call(self.name, results, trace))
        if (inputs := call.inputs(trace)) is None:
            trace.known[key] = call = call.loosened(trace)
            inputs = call.inputs(trace)
        if pin is None:
            return call.run(*inputs, out=out)
        return call.operator(*inputs, out=out, kernel=pin)

    def _run_for_all(self, trace: Trace, returned: Any, out: Any, pin: str | None) -> Any:
        """Results that were not computed from the arrays need no kernel, unless there is an out."""
        items = list(items_of(returned))
        if out is not None:
            nodes = [trace.operand(x if type(x) is Traced else np.asarray(x)) for x in items]
            return self._run(trace, tuple(nodes), out, pin)
        nodes = [trace.operand(x) for x in items if type(x) is Traced]
        if not nodes:
            return returned
        results = self._run(trace, tuple(nodes), None, pin)
        each = iter(results if len(nodes) > 1 else [results])
        return rebuilt(returned, lambda item: next(each) if type(item) is Traced else item)

    def _rebuilding(self) -> Any:
        return FusedFunction, (self._function,)

    def definition_for(self, problem: Any) -> Definition:
        taken: Snapshot = problem.snapshot
        return definition_of(taken.outputs, taken.chain.is_elementwise, taken.scalars)

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        taken = self._snapshot(values, params)
        outputs = checks.reconcile(taken.chain.outputs(*taken.fed), out)
        described = self.name, taken.arguments, outputs, params, cpu
        return _FunctionProblem(*described, taken.chain, taken.fed, snapshot=taken)


class _Activation(FusedFunction[...]):
    """What a copy or a pickle of a layer is configured with: the steps that the original took."""

    def __init__(self, live: FusedFunction[...], snapshots: Mapping[TensorInfo, Snapshot]) -> None:
        super().__init__(live._function)
        self._live, self._snapshots = live, snapshots

    def __reduce__(self) -> Any:
        return _Activation, (self._live, self._snapshots)

    def as_key(self) -> object:
        return self

    def as_it_is_now(self) -> Operator[..., Any]:
        return self

    def _snapshot(self, values: Sequence[Any], params: dict[str, Any]) -> Snapshot:
        if len(values) == 1 and type(values[0]) is TensorInfo and values[0] in self._snapshots:
            return self._snapshots[values[0]]
        return super()._snapshot(values, params)


def _holds_a_stand_in(values: Collection[Any]) -> bool:
    """Whether any of these is one, or is a container of some."""
    inner = (x.values() if isinstance(x, dict) else x for x in values if isinstance(x, _CONTAINERS))
    return any(Traced in map(type, items) for items in (values, *inner))


def _infer(function: Callable[..., Any], *inputs: TensorInfo, **params: Any) -> Any:
    return snapshot(function, inputs, params).outputs(*inputs)
