"""An operator, and its lifecycle: validate, configure, explain and call.

The operator turns a caller's arguments into a `Problem`, selects an implementation for it, and has
an `Execution` build the kernel. `oneshot.py` describes the caches that a plain call goes through.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

import numpy as np

from ukernel.core import tensors
from ukernel.core.arrays import as_output
from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import Array
from ukernel.core.errors import Status, ValidationError
from ukernel.core.parameters import Parameters, outlined
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import SCALAR_TYPES, Numbers
from ukernel.process import float_mode
from ukernel.registry.failures import BuildError, building
from ukernel.registry.implementations import Prepare
from ukernel.registry.policy import Policy, current_policy, under
from ukernel.registry.selectable import Recipe, Selectable
from ukernel.registry.selection import Explanation, Selection
from ukernel.registry.table import TABLE
from ukernel.runtime import checks, oneshot, watching
from ukernel.runtime.definition import Definition
from ukernel.runtime.execution import Execution
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.prepared import Returning
from ukernel.runtime.signature import Signature
from ukernel.runtime.symbolic import Symbolic

P = ParamSpec("P")
R = TypeVar("R")
#: A caller's keywords. Only the operator's own functions know what kinds of value they have.
_Keywords: TypeAlias = dict[str, Any]

# Every call reads these, so they are spared a lookup in their modules.
_frozen, _layout = oneshot.frozen, oneshot.layout
_ARRAYS = frozenset({np.ndarray})


class Operator(Selectable, Generic[P, R]):
    """A function on arrays that has several implementations, and picks among them.

    `validate`, `configure` and `explain` take the same arguments: arrays or `TensorInfo`s, the
    operator's parameters, `out=`, and `kernel="name"` to pin one implementation. Calling the
    operator configures, through a cache, and runs.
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
    def __call__(
        self, *args: object, out: object, kernel: str | None = None, **kw: object
    ) -> R: ...
    @overload
    def __call__(self, *args: object, kernel: str | None, **kw: object) -> R: ...
    def __call__(self, *args: object, out: object = None, **kw: object) -> object:
        """Configure, through a bounded cache, and run."""
        # The commonest call is like the last one, and has no keywords.
        policy, version, calls = current_policy(), TABLE.version, self.calls
        last_policy, last_version, attempt = calls.latest
        if not kw and last_policy is policy and last_version == version:
            result = attempt(*args, out=out)
            if result is not None:
                return result
        if args and isinstance(args[0], Symbolic):
            return args[0].apply(self, args, out, kw)

        key, inputs, numbers, kw = self._keyed(policy, version, args, kw)
        if records := calls.records.get(key):
            attempt, arguments = records.attempt, (*inputs, *numbers)
            if not kw:
                calls.latest = policy, version, attempt
            if (result := attempt(*arguments, out=out)) is not None:
                return result
            if (result := tensors.attempt(attempt, arguments, out)) is not None:
                return result
            # No record can ask a predicate. A kernel that depends on one is the next quickest way.
            is_plain = not kw and _ARRAYS.issuperset(map(type, inputs))
            if is_plain and (out is None or type(out) in _ARRAYS):
                kept = calls.choice_for(self._call_of(policy, inputs, out, kw))
                if kept and kept.recheck:
                    try:
                        return kept.kernel.run(*inputs, out=out)
                    except BuildError as failure:
                        kept.selection.fall_back(failure)
        return self._call(key, inputs, numbers, out, kw)

    @tensors.untraced
    def validate(
        self, *args: object, out: object = None, kernel: str | None = None, **kw: object
    ) -> Status:
        """Whether `configure` would succeed, and if not, why. Builds nothing."""
        try:
            return self._select(args, out, kernel, kw).status()
        except ValidationError as error:
            return Status(str(error))

    @tensors.untraced
    def configure(
        self, *args: object, out: object = None, kernel: str | None = None, **kw: object
    ) -> Kernel:
        """Choose the first implementation that matches, and build its tables and code."""
        return self._choose(args, out, kernel, kw).kernel

    @tensors.untraced
    def explain(
        self,
        *args: object,
        out: object = None,
        kernel: str | None = None,
        cpu: Cpu | None = None,
        **kw: object,
    ) -> Explanation:
        """Every implementation's verdict and reason, for this machine or for `cpu`."""
        try:
            return self.explained(self._select(args, out, kernel, kw, cpu))
        except ValidationError as error:
            return Explanation(self.name, None, reason=str(error))

    @tensors.untraced
    def problem(
        self, *args: object, out: object = None, cpu: Cpu | None = None, **kw: object
    ) -> Problem:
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
        """The operator that a copy of a kernel is to have, where this one is a parameter."""
        return self

    def __repr__(self) -> str:
        bare = [a.replace(annotation=a.empty) for a in self.__signature__.parameters.values()]
        return f"<operator {self.name}{inspect.Signature(bare)}>"

    def _signature_of(self, name: str, function: Callable[..., object]) -> Signature:
        return Signature(name, function, self.definition.inputs, self.definition.adds_axis)

    def _prepare_from(self, function: Callable[..., object]) -> Prepare:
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
        self,
        args: Sequence[object],
        out: object,
        kw: Mapping[str, object],
        cpu: Cpu,
        keeps_params: bool,
    ) -> Problem:
        with self._named_in_errors():
            values, given = self.signature.bind(args, kw)
            params = self.definition.normalised(given, keeps_params)
            problem = self._describe(values, _describe_outputs(out), params, cpu)
            labelled = {name: given[name] for name in self.definition.optional if name in given}
            self.definition.require_aligned(values, out, params | labelled)
            return problem

    def _describe(
        self, values: Sequence[object], out: Sequence[TensorInfo], params: _Keywords, cpu: Cpu
    ) -> Problem:
        definition = self.definition
        inputs = definition.describe(values, params)
        outputs = definition.outputs(inputs, out, params)
        has_arrays = any(type(value) is np.ndarray for value in params.values())
        held = Parameters(params) if has_arrays else params
        return Problem(self.name, inputs, outputs, held, cpu, forms=definition.forms)

    def _select(
        self,
        args: Sequence[object],
        out: object,
        pin: str | None,
        kw: Mapping[str, object],
        board: Cpu | None = None,
        keeps_params: bool = False,
    ) -> Selection:
        policy = current_policy()
        problem = self._problem(args, out, kw, policy.cpu(board), keeps_params)
        return self.select(problem, policy, pin)

    def _choose(
        self,
        args: Sequence[object],
        out: object,
        pin: str | None,
        kw: Mapping[str, object],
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
        args: Sequence[object],
        out: object,
        pin: str | None,
        is_one_shot: bool,
    ) -> Kernel:
        problem, chosen = selection.problem, selection.chosen()
        selection.log()
        params = outlined(problem.params).items()
        operators = {name: x.as_it_is_now() for name, x in params if isinstance(x, Operator)}
        arguments = self, problem.inputs, problem.outputs, problem.params, operators, pin
        definition, threads = self.definition_for(problem), current_policy().threads
        label = watching.Label(selection, is_one_shot)
        with (
            watching.compiling(label),
            building(chosen, problem, "its plan", passing=(ValidationError,)),
        ):
            execution = Execution(definition, selection, threads, (_configure, arguments), label)
            if not is_one_shot and current_policy().board is None:
                execution.precompile(args, out)
        return Kernel(chosen.name, chosen.backend, problem, execution)

    def _keyed(
        self, policy: Policy, version: int, args: Sequence[object], kw: _Keywords
    ) -> tuple[Hashable, Sequence[object], Sequence[object], _Keywords]:
        """Split a call into the key of its records, its inputs, numbers, and its keywords.

        The numbers are the parameters that a record reads as data, after the inputs. The key is
        `None` if no record could tell this call's parameters from another's.
        """
        inputs = args
        if len(args) != self.signature.plain_count:
            try:
                inputs, kw = self.signature.split(args, kw)
            except ValidationError as error:
                raise ValidationError(f"{self.name}: {error}") from None
        if not kw:
            return (policy, version), inputs, (), kw
        try:
            if as_numbers := self.definition.as_numbers:
                numbers, rest = as_numbers(kw)
                if numbers:
                    return (policy, version, rest), inputs, numbers, kw
            key = [policy, version, *kw]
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
        values: Sequence[object],
        numbers: Sequence[object],
        out: object,
        kw: _Keywords,
    ) -> object:
        """A one-shot call that missed the fast path. Convert its arguments, run, and record it."""
        kw, policy = dict(kw), current_policy()
        pin = kw.pop("kernel", None)
        for value in (*values, *kw.values()):
            if isinstance(value, Symbolic):
                return value.apply(self, values, out, {"kernel": pin, **kw})
        if policy.board is not None:  # a `prepare` for another CPU still computes on this one
            with under(policy._replace(board=None)):
                return self(*values, out=out, kernel=pin, **kw)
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

        kept = self._kept_kernel(read, given, pin, kw, policy)
        try:
            result = kept.kernel.run(*read, out=out)
        except BuildError as failure:  # a one-shot kernel's plan is traced at its first run
            kept.selection.fall_back(failure)
            return self._call(None, values, numbers, out, kw | {"kernel": pin})
        if records is None and key is not None:
            self.calls.make_room_for(key)
        elif records and kept.is_worth_recording(plain, outputs) and records.has_room():
            select = functools.partial(self.select, policy=policy, pin=pin)
            scope = oneshot.scope_for(kept, self.definition, select, numbers)
            try:
                record = kept.kernel.execution.record(plain, outputs, scope)
            except BuildError as failure:  # its plan works, but not for sizes that are left open
                if not failure.implementation.is_installed:
                    raise
                record = None
            kept.defies_recording = record is None or not records.add(record)
        kept.was_used = True
        return result

    def _kept_kernel(
        self,
        read: Sequence[Array | Numbers],
        out: object,
        pin: str | None,
        kw: _Keywords,
        policy: Policy,
    ) -> oneshot.KeptKernel:
        TABLE.load(policy.admits)
        try:
            call = self._call_of(policy, read, out, kw if pin is None else kw | {"kernel": pin})
        except oneshot.Uncacheable:
            return self._choose(read, out, pin, kw, is_one_shot=True)
        if self.definition.widens and Numbers in map(type, read):  # the dtype depends on the value
            with self._named_in_errors():
                call += self.definition.describe(read, self.signature.defaults | kw)
        if (kept := self.calls.choice_for(call)) is None:
            kept = self._choose(read, out, pin, kw, is_one_shot=True)
            self.calls.keep(kept, call)
        return kept

    @staticmethod
    def _call_of(
        policy: Policy, read: Sequence[Any], out: object, kw: Mapping[str, object]
    ) -> list[object]:
        """All that a kernel depends on, with what is likeliest to differ first."""
        call: list[object] = [*map(_layout, read), policy, TABLE.version]
        if out is not None:
            call += map(_layout, out if type(out) is tuple else (out,))
        return [*call, *kw, *map(_frozen, kw.values())] if kw else call


def _describe_outputs(out: object) -> list[TensorInfo]:
    values = () if out is None else checks.listed_outputs(out)
    if out is not None and not values:
        raise ValidationError("wanted an array as out; given an empty tuple")
    return [checks.described(x if isinstance(x, TensorInfo) else as_output(x)) for x in values]


def _configure(
    operator: Operator[..., Any],
    inputs: Sequence[TensorInfo],
    out: tuple[TensorInfo, ...],
    params: Mapping[str, object],
    operators: Mapping[str, Operator[..., Any]],
    pin: str | None,
) -> Kernel:
    """Unpickle a kernel. The `operators` replace the parameters of their names."""
    return operator.configure(*inputs, out=out, kernel=pin, **{**params, **operators})
