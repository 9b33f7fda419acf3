"""A prologue's calls, made on arrays that are only places in memory, which leaves steps."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ukernel.codegen.targets import Target
from ukernel.core.dtypes import Array, DType
from ukernel.core.errors import ValidationError
from ukernel.core.sizes import Int, Size, least, most, surely, usually
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.configured import moves, views
from ukernel.fusion.configured.calls import (
    ArrayCall,
    KernelCall,
    ShapeOf,
    output_of,
    require_a_mask_for,
)
from ukernel.fusion.configured.views import require
from ukernel.fusion.graph.steps import rearranged
from ukernel.fusion.lowering.problem import ChainProblem
from ukernel.interop.numbers import data_beside
from ukernel.runtime import checks
from ukernel.runtime.execution import Execution
from ukernel.runtime.runners import NotRecordable
from ukernel.runtime.tracing import sized

_EXACT_IN_A_FLOAT64 = 1 << 53  # NumPy converts an int to any float by way of that


@dataclass(eq=False)
class Buffer:
    """An operand's memory at an `address`, a `constant`, or else so many bytes of the workspace.

    One that `may_be_shared` has a copy here that NumPy might have made a view.
    """

    address: Int | None = None
    constant: Array | None = None
    size: Int = 0
    may_be_shared: bool = False


@dataclass(frozen=True, eq=False)
class Placed:
    """An array in a buffer. Its `layout` has an offset in place of an address."""

    buffer: Buffer
    layout: Strided

    @classmethod
    def at(cls, array: Strided) -> "Placed":
        """One of the kernel's operands."""
        return cls(Buffer(array.address), replace(array, address=0, source=None))

    def viewed(self, layout: Strided) -> "Placed":
        """Another array in the same buffer."""
        return Placed(self.buffer, layout)


class ScheduledStep(NamedTuple):
    """A plan and its operands, and the call that they come from."""

    plan: Callable[..., None]
    operands: Sequence[Placed | Int]
    call: ArrayCall


class Schedule:
    """Its methods raise `NotRecordable` for what only Python can do."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[ScheduledStep] = []
        self._call = ArrayCall(None, ())

    def result_of(self, function: Any, operands: Sequence[Any]) -> Any:
        """What a call in the prologue gives: a `Placed`, a size, a tuple of them or nothing."""
        if type(function) is ShapeOf:
            return function.among([(x.layout if type(x) is Placed else x).shape for x in operands])
        if type(function) is not ArrayCall:
            return _arithmetic(function, *operands)
        self._call, (args, keywords) = function, function.filled(operands)
        if type(function.function) is KernelCall:
            method = functools.partial(self._run, function.function)
        elif _takes(_METHODS.get(function.function), self, *args, **keywords):
            method = functools.partial(_METHODS[function.function], self)
        else:
            raise obstacle_at(function, "only NumPy can do it")
        try:
            return method(*args, **keywords)
        except NotRecordable as obstacle:
            raise obstacle_at(function, str(obstacle)) from None

    def empty(self, shape: Any, dtype: Any = float) -> Placed:
        """`np.empty`."""
        sizes = views.shape_from(shape)
        for size in sizes:
            require(size >= 1, "sizes of at least 1")
        checks.require_feasible(TensorInfo(sizes, dtype))
        layout = Strided.packed(0, sizes, dtype)
        return Placed(Buffer(size=layout.size * layout.itemsize), layout)

    def zeros(self, shape: Any, dtype: Any = float) -> Placed:
        """`np.zeros`."""
        self.setitem(array := self.empty(shape, dtype), ..., 0)
        return array

    def getitem(self, x: Any, index: Any) -> Placed:
        """A view, an element, or a gather of rows."""
        x, items = _placed(x), index if type(index) is tuple else (index,)
        if views.is_basic(items):
            view = x.viewed(views.indexed(x.layout, items))
            is_a_scalar = not view.layout.ndim and not any(item is ... for item in items)
            return self._copied(view) if is_a_scalar else view
        if len(items) == 1 and type(items[0]) in (Placed, np.ndarray) and x.layout.ndim:
            return self._gathered(x, _placed(items[0]))
        raise NotRecordable("only NumPy can take an index that is not a view's or a gather of rows")

    def setitem(self, x: Placed, index: Any, value: Any) -> None:
        """A store to a view."""
        items = index if type(index) is tuple else (index,)
        if not views.is_basic(items):
            raise NotRecordable("only NumPy can scatter")
        sink = _writable(x.viewed(views.indexed(x.layout, items)))
        source = self._as_data(value, sink.layout.dtype)
        if source.layout.dtype != sink.layout.dtype or source.layout.ndim > sink.layout.ndim:
            raise NotRecordable("the value has another dtype, or more axes; use astype or reshape")
        if source.buffer is sink.buffer:
            source = self._copied(source)
        source = source.viewed(views.broadcast(source.layout, sink.layout.shape))
        self._add(moves.CopyPlan(self.target), source, sink)

    def reshape(self, x: Any, *sizes: Any) -> Placed:
        """A view of a contiguous array, or a copy of any other."""
        x = _placed(x)
        shape = views.new_shape(x.layout, sizes[0] if len(sizes) == 1 else sizes)
        if not x.layout.is_contiguous:
            original, x = x, self._copied(x)
            original.buffer.may_be_shared = x.buffer.may_be_shared = True
        return _reshaped(x, shape)

    def ravel(self, x: Any) -> Placed:
        """Likewise, with one axis."""
        return self.reshape(x, -1)

    def take(self, x: Any, indices: Any, axis: int | None = None) -> Placed:
        """`np.take`, where that gathers rows."""
        is_along_the_first = axis == 0 or (axis is None and _placed(x).layout.ndim == 1)
        if not is_along_the_first or type(indices) not in (Placed, np.ndarray):
            raise NotRecordable("only NumPy can take anything but rows, by an array of indices")
        return self.getitem(x, indices)

    def _gathered(self, table: Placed, indices: Placed) -> Placed:
        kind = indices.layout.dtype
        if kind.kind not in "iu" or kind == np.uint64:
            raise NotRecordable(f"only NumPy can take indices of {kind}")
        (rows, *row), count = table.layout.shape, indices.layout.size
        out = self.empty((*indices.layout.shape, *row), table.layout.dtype)
        self._add(
            moves.GatherPlan(self.target),
            _reshaped(self._contiguous(table), (rows, math.prod(row))),
            _reshaped(self._contiguous(indices), (count,)),
            _reshaped(out, (count, math.prod(row))),
        )
        return out

    def _run(self, call: KernelCall, *values: Any, out: Any = None) -> Any:
        execution = call.execution
        if not (isinstance(execution, Execution) and execution.tracer.runner.is_a_plan):
            raise NotRecordable(_why_in_python(execution))
        problem = execution.problem
        inputs = list(map(self._as_an_input, problem.inputs, values))
        given = [] if out is None else list(map(_writable, checks.listed_outputs(out)))
        for info, x in zip(problem.operands, (*inputs, *given), strict=False):
            _require_like(info, x.layout)
        infos = moves.outputs_of(execution, [x.layout for x in inputs], [x.layout for x in given])
        outputs = given or [self.empty(sized(info), info.dtype) for info in infos]
        if len({x.buffer for x in outputs}) < len(outputs):
            raise NotRecordable("two of its outputs are parts of one array")

        def is_overwritten(x: Placed) -> bool:
            in_place = execution.tracer.runner.terms.in_place
            sharing = (y.layout for y in given if y.buffer is x.buffer)
            return not all(in_place and _is_the_same(x.layout, y) for y in sharing)

        inputs = [self._copied(x) if is_overwritten(x) else x for x in inputs]
        self._add(moves.KernelPlan(execution, self.target), *inputs, *outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _as_an_input(self, info: TensorInfo, value: Any) -> Placed:
        if type(value) in (Placed, Size, np.ndarray):
            return self._as_data(value, info.dtype) if type(value) is Size else _placed(value)
        return _placed(data_beside(info, value))

    def _as_data(self, value: Any, dtype: DType) -> Placed:
        """An array as it is, and a size or a constant as an array of this dtype."""
        if type(value) is Placed:
            return value
        if type(value) is not Size:
            if type(value) in (list, tuple):
                raise NotRecordable("it stores a list; make an array of that")
            constant = np.empty(np.shape(value), dtype)
            constant[...] = value
            return _placed(constant)
        if dtype.kind not in "iuf":
            raise NotRecordable(f"it takes a size as {dtype}")
        limit = _EXACT_IN_A_FLOAT64
        low, high = (
            (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind != "f" else (-limit, limit)
        )
        require(value >= max(low, -limit), f"a size that {dtype} holds")
        require(value <= min(high, limit), f"a size that {dtype} holds")
        self._add(moves.SizePlan(self.target), value, number := self.empty((), dtype))
        return number

    def _contiguous(self, x: Placed) -> Placed:
        return x if x.layout.is_contiguous else self._copied(x)

    def _copied(self, x: Placed) -> Placed:
        copy = self.empty(x.layout.shape, x.layout.dtype)
        self._add(moves.CopyPlan(self.target), x, copy)
        return copy

    def _add(self, plan: Callable[..., None], *operands: Placed | Int) -> None:
        self.steps.append(ScheduledStep(plan, operands, self._call))


def obstacle_at(call: ArrayCall, why: str) -> NotRecordable:
    """The reason that a call cannot be a step of a plan, with its name and line."""
    return NotRecordable(f"{call.function.__name__} is not native, as {why}{call.line.quoted()}")


def _why_in_python(execution: Any) -> str:
    problem = execution.problem
    if isinstance(problem, ChainProblem):
        pairs = zip(problem.chain.steps, problem.formulas, strict=True)
        if missing := [step.action.name for step, formula in pairs if isinstance(formula, str)]:
            return f"its step {missing[0]} has no vector body"
    if isinstance(execution, Execution):
        return f"its implementation {execution.tracer.site.implementation.name!r} runs in Python"
    return str(execution.coverage.obstacle)


def _takes(method: Callable[..., Any] | None, /, *args: Any, **keywords: Any) -> bool:
    """Whether there is a method for one of NumPy's calls, with all the options that it gives."""
    try:
        return method is not None and bool(inspect.signature(method).bind(*args, **keywords))
    except TypeError:
        return False


def _placed(x: Any) -> Placed:
    if type(x) is Placed:
        return x
    array = np.array(x, order="C", copy=None)
    if not (array.size and array.dtype.isnative and array.dtype.kind not in "OSUMm"):
        raise NotRecordable("it has a constant that is empty, or is not plain numbers")
    return Placed(Buffer(constant=array), Strided.packed(0, array.shape, array.dtype))


def _writable(x: Placed) -> Placed:
    if x.buffer.may_be_shared:
        raise NotRecordable("it writes to an array that a reshape may or may not have copied")
    if any(surely(step == 0) and not surely(n == 1) for n, step in _axes_of(x.layout)):
        raise NotRecordable("it writes to an array that is broadcast")
    return x


def _axes_of(x: Strided) -> list[tuple[Int, Int]]:
    return list(zip(x.shape, x.strides, strict=True))


def _reshaped(x: Placed, shape: Sequence[Int]) -> Placed:
    return x.viewed(Strided.packed(x.layout.address, shape, x.layout.dtype))


def _is_the_same(x: Strided, y: Strided) -> bool:
    return x.is_like(y) and surely(x.address == y.address)


def _require_like(info: TensorInfo, x: Strided) -> None:
    if (x.dtype, x.ndim) != (info.dtype, info.ndim):
        raise NotRecordable(f"it is given {x.dtype} with {x.ndim} axes for {info}")
    for size, fixed in zip(x.shape, info.shape, strict=True):
        require(fixed is None or size == fixed, f"shape {info.shape}")


def _require_a_mask_for(schedule: Schedule, x: Placed, mask: Any) -> None:
    for size, wanted in zip(_placed(mask).layout.shape, x.layout.shape, strict=False):
        require(size == wanted, "a mask of its array's shape")


def _rearranged(schedule: Schedule, x: Placed, order: Sequence[int | None]) -> Placed:
    return x.viewed(x.layout.with_axes(order))


def _broadcast_to(schedule: Schedule, array: Any, shape: Any) -> Placed:
    x, sizes = _placed(array), views.shape_from(shape)
    for size in sizes:
        require(size >= 1, "sizes of at least 1")
    return x.viewed(views.broadcast(x.layout, sizes))


def _arithmetic(function: Any, *operands: Any) -> Any:
    """Python's arithmetic on sizes, and its indexing of a shape or of a kernel's outputs."""
    if function is operator.getitem and type(operands[0]) is tuple:
        return operands[0][operands[1]]
    if function not in _ON_SIZES or not all(type(x) in (int, Size) for x in operands):
        name = getattr(function, "__name__", "a function")
        raise NotRecordable(
            f"Python does {name} on a number at each run; do that outside, and pass the result"
        )
    if function in (operator.floordiv, operator.mod) and not (
        surely(operands[1] < 0) or usually(operands[1] > 0)
    ):
        raise ValidationError("wanted a size to divide by that is not 0")
    return _ON_SIZES[function](*operands)


_ON_SIZES: dict[Any, Callable[..., Int]] = {
    **{x: x for x in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    **{x: x for x in (operator.neg, abs)},
    min: lambda *sizes: functools.reduce(least, sizes),
    max: lambda *sizes: functools.reduce(most, sizes),
    int: lambda size: size,
}
_METHODS: dict[Any, Callable[..., Any]] = {
    operator.getitem: Schedule.getitem,
    operator.setitem: Schedule.setitem,
    np.ndarray.reshape: Schedule.reshape,
    np.reshape: Schedule.reshape,
    np.ndarray.ravel: Schedule.ravel,
    np.ravel: Schedule.ravel,
    np.broadcast_to: _broadcast_to,
    np.ndarray.take: Schedule.take,
    np.take: Schedule.take,
    np.empty: Schedule.empty,
    np.zeros: Schedule.zeros,
    rearranged: _rearranged,
    output_of: lambda schedule, outputs, number: outputs[number],
    require_a_mask_for: _require_a_mask_for,
}
