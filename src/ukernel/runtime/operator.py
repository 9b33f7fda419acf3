"""An operator, and its lifecycle: validate, configure, explain, call."""

import array
import copy
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeAlias, overload

import numpy as np

from ukernel.core.arrays import (
    PYTHON_NUMBERS,
    as_array,
    as_output,
    describe,
    describe_one,
    is_untyped,
)
from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError, Status, ValidationError
from ukernel.core.problem import Problem
from ukernel.core.rounding import convert
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.rows import Condition, Prepare
from ukernel.registry.selectable import Selectable
from ukernel.registry.selection import Explanation, Selection
from ukernel.registry.table import TABLE
from ukernel.runtime import checks, oneshot
from ukernel.runtime.cases import Accuracy, Case
from ukernel.runtime.execution import Execution
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.signature import Signature

P = ParamSpec("P")
Infer: TypeAlias = Callable[..., TensorInfo | tuple[TensorInfo, ...]]

_log = logging.getLogger("ukernel")
_recent = oneshot.recent
_USABLE_AS_GIVEN = {np.ndarray, *PYTHON_NUMBERS}


@dataclasses.dataclass(frozen=True)
class Definition:
    """What an operator means, apart from any row. `uk.operator` documents the fields."""

    infer: Infer
    reference: Prepare
    accuracy: Callable[[Problem], Accuracy]
    cases: Callable[[], Iterable[Case]] | None = None
    elementwise: bool = False
    split_axis: int | None = None
    inputs: int | None = None
    new: Mapping[str, Condition] | None = None


class Symbolic:
    """A stand-in for an array. An operator that is called on one lets it decide the result."""

    def apply(self, operator: "Operator[...]", args: Sequence[Any], kw: dict[str, Any]) -> Any:
        raise NotImplementedError


class Operator(Selectable, Generic[P]):
    """A function on arrays that has several implementations, and picks among them.

    `validate`, `configure` and `explain` take the same arguments: arrays or `TensorInfo`s, the
    operator's parameters, `out=`, and `kernel="name"` to pin one row. Calling the operator
    configures, through a cache, and runs.
    """

    def __init__(self, name: str, function: Callable[P, Any], definition: Definition) -> None:
        super().__init__(name, function, definition.reference, definition.new)
        self.definition = definition
        self.elementwise, self.split_axis = definition.elementwise, definition.split_axis
        self.signature = Signature(name, function, definition.inputs)
        self.__signature__ = self.signature.public()
        self.__doc__ = f"{name}{self.__signature__}\n\n{inspect.getdoc(function) or ''}".strip()
        self._infer_takes_out = "out" in inspect.signature(definition.infer).parameters

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def __call__(
        self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any
    ) -> Any: ...
    def __call__(self, *args: Any, out: Any = None, kernel: Any = None, **kw: Any) -> Any:
        """Configure (through a bounded cache) and run."""
        policy = current_policy()
        last = None if kw or kernel is not None else _recent.get(self)
        if last and last[0] is policy and last[1] == TABLE.version:
            result = last[2](*args, out=out)
            if result is not None:
                return result
        return self._call(args, out, kernel, kw, policy)

    def validate(self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any) -> Status:
        """Whether `configure` would succeed, and if not, why. Builds nothing."""
        try:
            return Status(self._select(args, out, kernel, kw, current_policy()).refusal())
        except ValidationError as error:
            return Status(str(error))

    def configure(
        self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any
    ) -> Kernel:
        """Choose the first row that matches, and build its tables and code."""
        policy = current_policy()
        selection = self._select(args, out, kernel, kw, policy, keeps_params=True)
        problem, row = selection.problem_for_row, selection.row
        if row is None:
            raise ValidationError(selection.refusal())
        _log.debug("%s: chose %s (%s)", problem, row.name, row.backend)
        execution = Execution(self, problem, row, policy.threads, kernel)
        return Kernel(row.name, row.backend, problem, execution)

    def explain(
        self,
        *args: Any,
        out: Any = None,
        kernel: str | None = None,
        cpu: Cpu | None = None,
        **kw: Any,
    ) -> Explanation:
        """Every row's verdict and reason, for this machine or for `cpu`."""
        try:
            selection = self._select(args, out, kernel, kw, current_policy(), cpu)
        except ValidationError as error:
            return Explanation(self.name, None, reason=str(error))
        return selection.explanation()

    def problem(self, *args: Any, out: Any = None, cpu: Cpu | None = None, **kw: Any) -> Problem:
        """The validated problem that these arguments describe."""
        return self._problem(args, out, kw, current_policy().cpu(cpu), keeps_params=True)

    def infer_outputs(
        self, inputs: Sequence[TensorInfo], out: Sequence[TensorInfo], params: Mapping[str, Any]
    ) -> tuple[TensorInfo, ...]:
        """The outputs for these inputs, checked against `out` and given its layout."""
        extra = {"out": out[0] if out else None} if self._infer_takes_out else {}
        inferred = self.definition.infer(*inputs, **params, **extra)
        outputs = inferred if isinstance(inferred, tuple) else (inferred,)
        if not outputs or not all(isinstance(info, TensorInfo) for info in outputs):
            raise TypeError(f"{self.name}'s infer must return TensorInfos; it gave {inferred!r}")
        return checks.reconcile(outputs, out)

    def __repr__(self) -> str:
        return f"<operator {self.name}{self.__signature__}>"

    def _prepare_from(self, function: Callable[..., Any]) -> Prepare:
        return functools.partial(returning, function)

    def _rebuilding(self) -> Any:
        return Operator, (self.name, self._function, self.definition)

    def _traced(self, value: Symbolic, args: Sequence[Any], kw: dict[str, Any]) -> Any:
        return value.apply(self, args, kw)

    def _problem(
        self, args: Sequence[Any], out: Any, kw: Mapping[str, Any], cpu: Cpu, keeps_params: bool
    ) -> Problem:
        try:
            values, params = self.signature.bind(args, kw)
            params = {name: _parameter(value, keeps_params) for name, value in params.items()}
            return self._describe(values, _describe_outputs(out), params, cpu)
        except ValidationError as error:
            raise type(error)(f"{self.name}: {error}") from None

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        inputs = describe(values)
        return Problem(self.name, inputs, self.infer_outputs(inputs, out, params), params, cpu)

    def _select(
        self,
        args: Sequence[Any],
        out: Any,
        pin: str | None,
        kw: Mapping[str, Any],
        policy: Policy,
        board: Cpu | None = None,
        keeps_params: bool = False,
    ) -> Selection:
        problem = self._problem(args, out, kw, policy.cpu(board), keeps_params)
        return self.select(problem, policy, pin)

    def _call(self, args: Any, out: Any, pin: Any, kw: dict[str, Any], policy: Policy) -> Any:
        kinds = set(map(type, args))
        if len(args) != len(self.signature.inputs) or not kinds <= _USABLE_AS_GIVEN:
            for value in (*args, *kw.values()):
                if isinstance(value, Symbolic):
                    return self._traced(value, args, {"out": out, "kernel": pin, **kw})
            args, kw = self._as_arrays(args, kw)
        TABLE.load()
        version = TABLE.version
        kernel = oneshot.kernel_for(self, args, out, pin, kw, (policy, version))
        if not kw and pin is None and kinds == {np.ndarray}:
            oneshot.remember(self, policy, version, kernel)
        return kernel.run(*args, out=out)

    def _as_arrays(self, args: Any, kw: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        try:
            values, params = self.signature.bind(args, kw)
            if any(isinstance(value, TensorInfo) for value in values):
                raise ValidationError(
                    "wanted arrays; given a TensorInfo. Pass that to configure, and arrays to "
                    "the kernel's run: quantized tensors have no one-shot form"
                )
            return [value if is_untyped(value) else as_array(value) for value in values], params
        except ValidationError as error:
            raise ValidationError(f"{self.name}: {error}") from None


def returning(function: Callable[..., Any], problem: Problem) -> Callable[..., None]:
    count = len(problem.inputs)

    def run(*arrays: Array) -> None:
        returned, outputs = function(*arrays[:count], **problem.params), arrays[count:]
        results = [np.asarray(r) for r in (returned if isinstance(returned, tuple) else [returned])]
        given, wanted = ([array.shape for array in side] for side in (results, outputs))
        if given != wanted or returned is None:
            shown = "None" if returned is None else f"shapes {given}"
            raise BackendError(f"{problem.operator} returned {shown}; its infer promised {wanted}")
        if len(results) > 1:  # one may be an input, which writing an earlier output would change
            results = [result.copy() for result in results]
        for out, result in zip(outputs, results, strict=True):
            out[...] = convert(result, out.dtype)

    return run


def _describe_outputs(out: Any) -> list[TensorInfo]:
    values = () if out is None else checks.listed_outputs(out)
    if out is not None and not values:
        raise ValidationError("wanted an array as out; given an empty tuple")
    return [describe_one(v if isinstance(v, TensorInfo) else as_output(v)) for v in values]


def _parameter(value: Any, is_kept: bool, depth: int = 0) -> Any:
    """Anything like an array, as an array. What is kept must not change with the caller's."""
    if type(value) in (list, tuple) and depth <= 64:  # a list can hold itself
        return type(value)(_parameter(item, is_kept, depth + 1) for item in value)
    if isinstance(value, dict):
        return copy.deepcopy(value) if is_kept else value
    is_array = hasattr(value, "__array__") and not isinstance(value, np.generic | type)
    if not (is_array or isinstance(value, memoryview | array.array)):
        return value
    values = as_array(value).copy() if is_kept else as_array(value).view()
    values.flags.writeable = False
    return values
