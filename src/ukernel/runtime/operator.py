"""An operator, and its lifecycle: validate, configure, explain, call."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from ukernel.core import tensors
from ukernel.core.arrays import as_output
from ukernel.core.cpu import Cpu
from ukernel.core.errors import Status, ValidationError
from ukernel.core.parameters import Parameters, outlined
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import SCALAR_TYPES, Numbers
from ukernel.process import float_mode
from ukernel.registry.failures import BuildError, building
from ukernel.registry.implementations import Prepare
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.selectable import Recipe, Selectable
from ukernel.registry.selection import Explanation, Selection
from ukernel.registry.table import TABLE
from ukernel.runtime import checks, oneshot, watching
from ukernel.runtime.definition import Definition
from ukernel.runtime.execution import Execution
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.prepared import Returning
from ukernel.runtime.signature import Signature

P = ParamSpec("P")
R = TypeVar("R")

# Every call reads these, so they are spared a lookup in their modules.
_frozen, _layout = oneshot.frozen, oneshot.layout
_ARRAYS = frozenset({np.ndarray})


class Symbolic:
    """A stand-in for an array. An operator that is called on one lets it decide the result."""

    __slots__ = ()

    def apply(
        self, operator: "Operator[..., Any]", args: Sequence[Any], out: Any, kw: dict[str, Any]
    ) -> Any:
        raise NotImplementedError


class Operator(Selectable, Generic[P, R]):
    """A function on arrays that has several implementations, and picks among them.

    `validate`, `configure` and `explain` take the same arguments: arrays or `TensorInfo`s, the
    operator's parameters, `out=`, and `kernel="name"` to pin one row. Calling the operator
    configures, through a cache, and runs.
    """

    def __init__(self, name: str, function: Callable[P, R], definition: Definition) -> None:
        self.definition, self.calls = definition, oneshot.Calls()
        self.signature = self._signature_of(name, function)
        super().__init__(name, function, definition.reference, definition.new)
        self.argument_names = (*self.signature.inputs, *self.signature.parameters)
        self.cores = definition.cores
        self.elementwise = self.cores is not None and not self.cores.signature
        self.__signature__ = self.signature.public()
        self.__doc__ = inspect.getdoc(function)

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, out: Any, kernel: str | None = None, **kw: Any) -> R: ...
    @overload
    def __call__(self, *args: Any, kernel: str | None, **kw: Any) -> R: ...
    def __call__(self, *args: Any, out: Any = None, **kw: Any) -> Any:
        """Configure (through a bounded cache) and run."""
        policy, calls = current_policy(), self.calls
        was_under, version, attempt = calls.latest
        if not kw and was_under is policy and version == TABLE.version:
            result = attempt(*args, out=out)
            if result is not None:
                return result
        if args and isinstance(args[0], Symbolic):
            return args[0].apply(self, args, out, kw)

        key, inputs, numbers, kw = self._keyed(policy, args, kw)
        if records := calls.records.get(key):
            attempt, arguments = records.attempt, (*inputs, *numbers)
            if not kw:
                calls.latest = policy, TABLE.version, attempt
            if (result := attempt(*arguments, out=out)) is not None:
                return result
            if (result := tensors.attempt(attempt, arguments, out)) is not None:
                return result
            if (
                not kw
                and _ARRAYS.issuperset(map(type, inputs))
                and (out is None or type(out) in _ARRAYS)
            ):
                choice = calls.choice_for(self._call_of(policy, inputs, out, kw))
                if choice and choice.recheck:  # no record can ask a predicate
                    try:
                        return choice.kernel.run(*inputs, out=out)
                    except BuildError as failure:
                        choice.selection.fall_back(failure)
        return self._call(key, inputs, numbers, out, kw)

    @tensors.untraced
    def validate(self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any) -> Status:
        """Whether `configure` would succeed, and if not, why. Builds nothing."""
        try:
            return self._select(args, out, kernel, kw).status()
        except ValidationError as error:
            return Status(str(error))

    @tensors.untraced
    def configure(
        self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any
    ) -> Kernel:
        """Choose the first row that matches, and build its tables and code."""
        return self._choose(args, out, kernel, kw).kernel

    @tensors.untraced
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
            return self.explained(self._select(args, out, kernel, kw, cpu))
        except ValidationError as error:
            return Explanation(self.name, None, reason=str(error))

    @tensors.untraced
    def problem(self, *args: Any, out: Any = None, cpu: Cpu | None = None, **kw: Any) -> Problem:
        """The validated problem that these arguments describe."""
        return self._problem(args, out, kw, current_policy().cpu(cpu), keeps_params=True)

    def definition_for(self, problem: Problem) -> Definition:
        """The definition under which a problem is run. A fused function's depends on its steps."""
        return self.definition

    def core_sizes(self, problem: Problem) -> tuple[int | None, ...]:
        """The sizes of the inputs' core dimensions. With no signature, every axis is one."""
        if self.cores is None:
            return tuple(size for info in problem.inputs for size in info.shape)
        return self.cores.input_sizes(problem)

    def as_it_is_now(self) -> "Operator[..., Any]":
        """What stands for this in a copy of a kernel, where it is another operator's parameter."""
        return self

    def __repr__(self) -> str:
        bare = [a.replace(annotation=a.empty) for a in self.__signature__.parameters.values()]
        return f"<operator {self.name}{inspect.Signature(bare)}>"

    def _signature_of(self, name: str, function: Callable[..., Any]) -> Signature:
        return Signature(name, function, self.definition.inputs, self.definition.adds_axis)

    def _prepare_from(self, function: Callable[..., Any]) -> Prepare:
        return lambda problem: Returning(functools.partial(function, **problem.params))

    def _rebuilding(self) -> Recipe:
        return Operator, (self.name, self._function, self.definition)

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            raise type(error)(f"{self.name}: {error}") from error.__cause__

    def _problem(
        self, args: Sequence[Any], out: Any, kw: Mapping[str, Any], cpu: Cpu, keeps_params: bool
    ) -> Problem:
        with self._named_in_errors():
            values, given = self.signature.bind(args, kw)
            params = self.definition.normalised(given, keeps_params)
            problem = self._describe(values, _describe_outputs(out), params, cpu)
            labelled = {name: given[name] for name in self.definition.optional if name in given}
            self.definition.require_aligned(values, out, params | labelled)
            return problem

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        definition = self.definition
        inputs = definition.describe(values, params)
        outputs = definition.outputs(inputs, out, params)
        has_arrays = any(type(value) is np.ndarray for value in params.values())
        held = Parameters(params) if has_arrays else params
        return Problem(self.name, inputs, outputs, held, cpu, forms=definition.forms)

    def _select(
        self,
        args: Sequence[Any],
        out: Any,
        pin: str | None,
        kw: Mapping[str, Any],
        board: Cpu | None = None,
        keeps_params: bool = False,
    ) -> Selection:
        policy = current_policy()
        problem = self._problem(args, out, kw, policy.cpu(board), keeps_params)
        return self.select(problem, policy, pin)

    def _choose(
        self,
        args: Sequence[Any],
        out: Any,
        pin: str | None,
        kw: Mapping[str, Any],
        is_one_shot: bool = False,
    ) -> oneshot.KeptKernel:
        """Select and build. If an installed backend's implementation fails, the next is tried."""
        while True:
            with float_mode.standard():  # the kernel outlives the caller's mode
                selection = self._select(args, out, pin, kw, keeps_params=True)
                try:
                    kernel = self._build(selection, args, out, pin, is_one_shot)
                    return oneshot.KeptKernel(kernel, selection)
                except BuildError as failure:
                    selection.fall_back(failure)

    def _build(
        self,
        selection: Selection,
        args: Sequence[Any],
        out: Any,
        pin: str | None,
        is_one_shot: bool,
    ) -> Kernel:
        problem, chosen = selection.problem, selection.chosen()
        selection.log()
        params = outlined(problem.params).items()
        kept = {name: x.as_it_is_now() for name, x in params if isinstance(x, Operator)}
        reduced = _configure, (self, problem.inputs, problem.outputs, problem.params, kept, pin)
        definition, threads = self.definition_for(problem), current_policy().threads
        label = watching.Label(selection, is_one_shot)
        with (
            watching.compiling(label),
            building(chosen, problem, "its plan", passing=(ValidationError,)),
        ):
            execution = Execution(definition, selection, threads, reduced, label)
            if not is_one_shot:
                execution.precompile(args, out)
        return Kernel(chosen.name, chosen.backend, problem, execution)

    def _keyed(
        self, policy: Policy, args: Sequence[Any], kw: dict[str, Any]
    ) -> tuple[Hashable, Sequence[Any], Sequence[Any], dict[str, Any]]:
        """The key of a call's records, its inputs, the numbers that follow them, and its keywords.

        The key is `None` if no record could tell this call's parameters from another's.
        """
        inputs = args
        if len(args) != self.signature.plain_count:
            try:
                inputs, kw = self.signature.split(args, kw)
            except ValidationError as error:
                raise ValidationError(f"{self.name}: {error}") from None
        if not kw:
            return (policy, TABLE.version), inputs, (), kw
        try:
            if as_numbers := self.definition.as_numbers:
                numbers, rest = as_numbers(kw)
                if numbers:
                    return (policy, TABLE.version, rest), inputs, numbers, kw
            key = [policy, TABLE.version, *kw]
            for value in kw.values():
                if type(value) is np.ndarray:
                    return None, inputs, (), kw
                key.append(value if type(value) is str else _frozen(value))
        except oneshot.Uncacheable:
            return None, inputs, (), kw
        return tuple(key), inputs, (), kw

    @tensors.untraced
    def _call(
        self,
        key: Hashable,
        values: Sequence[Any],
        numbers: Sequence[Any],
        out: Any,
        kw: dict[str, Any],
    ) -> Any:
        """A one-shot call that no record fits as it stands."""
        kw, policy = dict(kw), current_policy()
        pin = kw.pop("kernel", None)
        for value in (*values, *kw.values()):
            if isinstance(value, Symbolic):
                return value.apply(self, values, out, {"kernel": pin, **kw})
        with self._named_in_errors():
            read = self.definition.read(list(map(checks.as_data, values)))
            outputs = [] if out is None else list(map(checks.writable, checks.listed_outputs(out)))
            if len(values) + len(outputs) + len(kw) > 1:
                self.definition.require_aligned(values, out, self.signature.defaults | kw)
        given = None if out is None else tuple(outputs)
        # A record takes a number as it is, but a list only through a kernel.
        plain = [
            value if type(value) in SCALAR_TYPES else x
            for value, x in zip(values, read, strict=True)
        ]
        records = self.calls.records.get(key)
        if records and (result := records.attempt(*plain, *numbers, out=given)) is not None:
            return result if out is None else checks.as_returned(out)

        choice = self._kept_choice(read, given, pin, kw, policy)
        try:
            result = choice.kernel.run(*read, out=out)
        except BuildError as failure:  # a one-shot kernel's plan is traced at its first run
            choice.selection.fall_back(failure)
            return self._call(None, values, numbers, out, kw | {"kernel": pin})
        if records is None and key is not None:
            self.calls.make_room_for(key)
        elif records and choice.is_worth_recording(plain, outputs) and records.has_room():
            select = functools.partial(self.select, policy=policy, pin=pin)
            scope = oneshot.scope_for(choice, self.definition, select, numbers)
            try:
                record = choice.kernel.execution.record(plain, outputs, scope)
            except BuildError as failure:  # its plan works, but not for sizes that are left open
                if not failure.implementation.is_installed:
                    raise
                record = None
            choice.defies_recording = record is None or not records.add(record)
        choice.was_used = True
        return result

    def _kept_choice(
        self, read: Sequence[Any], out: Any, pin: Any, kw: dict[str, Any], policy: Policy
    ) -> oneshot.KeptKernel:
        TABLE.load(policy.admits)
        try:
            call = self._call_of(policy, read, out, kw if pin is None else kw | {"kernel": pin})
        except oneshot.Uncacheable:
            return self._choose(read, out, pin, kw, is_one_shot=True)
        if self.definition.widens and Numbers in map(type, read):  # the dtype depends on the value
            with self._named_in_errors():
                call += self.definition.describe(read, self.signature.defaults | kw)
        if (choice := self.calls.choice_for(call)) is None:
            choice = self._choose(read, out, pin, kw, is_one_shot=True)
            self.calls.keep(choice, call)
        return choice

    @staticmethod
    def _call_of(policy: Policy, read: Sequence[Any], out: Any, kw: Mapping[str, Any]) -> list[Any]:
        """All that a kernel depends on, with what is likeliest to differ first."""
        call = [*map(_layout, read), policy, TABLE.version]
        if out is not None:
            call += map(_layout, out if type(out) is tuple else (out,))
        return [*call, *kw, *map(_frozen, kw.values())] if kw else call


def _describe_outputs(out: Any) -> list[TensorInfo]:
    values = () if out is None else checks.listed_outputs(out)
    if out is not None and not values:
        raise ValidationError("wanted an array as out; given an empty tuple")
    return [checks.described(v if isinstance(v, TensorInfo) else as_output(v)) for v in values]


def _configure(
    operator: Operator[..., Any], inputs: Any, out: Any, params: Any, kept: Any, pin: Any
) -> Any:
    return operator.configure(*inputs, out=out, kernel=pin, **{**params, **kept})
