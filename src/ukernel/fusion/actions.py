"""What one step does: its shape, how it runs by itself, and its vector body if it has one."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import Shape, TensorInfo, broadcast_shape
from ukernel.fusion import primitives
from ukernel.fusion.bodies import body_of
from ukernel.registry.policy import current_policy, under
from ukernel.runtime.operator import Operator
from ukernel.vector import Formula, Vec
from ukernel.vector.rows import Loan, lent

Infos = Sequence[TensorInfo]


@dataclass(frozen=True, eq=False, kw_only=True)
class Action(abc.ABC):
    """`axes` is how many of its operands' last axes it needs whole: 0 if it is elementwise.

    One that `drops_axes` leaves them out of its result.
    """

    name: str
    axes: int = 0
    drops_axes: bool = False

    @property
    @abc.abstractmethod
    def is_exact(self) -> bool:
        """Whether every way to run it gives the same bits. Those that do not are costly too."""

    @property
    def fixed_axes(self) -> set[int]:
        """As `Problem.fixed_axes`."""
        return set()

    @abc.abstractmethod
    def shape(self, shapes: Sequence[Shape]) -> Shape:
        """The result's shape. Raises `ValidationError` if the operands' do not fit."""

    @abc.abstractmethod
    def alone(self, pin: str | None) -> Callable[..., Any]:
        """The step as a function of arrays of any size."""

    @abc.abstractmethod
    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu) -> Formula | str:
        """Its vector body, or why it has none."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NumPyCall(Action):
    """`function(*operands, **options, **reduction)`; or its result number `output`."""

    function: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    reduction: Mapping[str, Any] = field(default_factory=dict)
    output: int | None = None

    @property
    def is_exact(self) -> bool:
        body = body_of(self.function)
        return body is not None and body.is_exact

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        shape = broadcast_shape(shapes)
        if self.function is primitives.filled and None not in shape + shapes[0]:
            if shape != shapes[0]:
                raise ValidationError(f"cannot write shape {shapes[1]} to one of {shapes[0]}")
        elif self.function in (primitives.highest, primitives.lowest) and 0 in shape[-self.axes :]:
            raise ValidationError(f"no elements have no {self.name}; given shape {shape}")
        return shape[: len(shape) - self.axes] + (1,) * self.axes * (not self.drops_axes)

    def alone(self, pin: str | None) -> Callable[..., Any]:
        keywords = {**self.options, **self.reduction}
        call = functools.partial(self.function, **keywords) if keywords else self.function
        return call if self.output is None else lambda *operands: call(*operands)[self.output]

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu) -> Formula | str:
        body, names = body_of(self.function), [info.dtype_name for info in operands]
        is_mixed = isinstance(self.function, np.ufunc) and len(set(names)) > 1
        kinds = {dtypes.kind_of(info.dtype) for info in (*operands, result)} - {"b"} or {"b"}
        if body is None or is_mixed or not kinds <= set(body.kinds):
            return f"no vector body for {' and '.join(dict.fromkeys(names))}"
        return Formula(body.function, **self.options)


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorCall(Action):
    """One of ukernel's operators. Its `inputs` and `output` are described with open sizes."""

    operator: Operator[..., Any]
    params: Mapping[str, Any]
    inputs: tuple[TensorInfo, ...]
    output: TensorInfo

    @property
    def is_exact(self) -> bool:
        accuracy = self.operator.definition.accuracy(self._problem)
        has_signs = accuracy.signed_zeros or self.output.dtype.kind in "iub"
        return has_signs and not (accuracy.ulps or accuracy.slack)

    @property
    def fixed_axes(self) -> set[int]:
        return self._problem.fixed_axes()

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        inputs = list(map(with_shape, self.inputs, shapes))
        return self.operator.definition.outputs(inputs, [self.output], self.params)[0].shape

    def alone(self, pin: str | None) -> Callable[..., Any]:
        with under(current_policy().with_reference()):
            return self.operator.configure(
                *self.inputs, out=self.output, kernel=pin, **self.params
            ).run

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu) -> Formula | str:
        body, passed_over = self.loan(operands, result, cpu)
        if body is None:
            name = passed_over[0].name if passed_over else "reference"
            return f"its row, {name}, has no vector body"
        return Formula(_lent, lender=body, dtype=result.dtype_name)

    def loan(self, operands: Infos, result: TensorInfo, cpu: Cpu) -> Loan:
        """Its operator's body for these operands."""
        inputs = [with_shape(x, y.shape) for x, y in zip(self.inputs, operands, strict=True)]
        problem = self._problem_on(inputs, with_shape(self.output, result.shape), cpu)
        return lent(self.operator, problem)

    @functools.cached_property
    def _problem(self) -> Problem:
        return self._problem_on(self.inputs, self.output, current_policy().cpu())

    def _problem_on(self, inputs: Infos, output: TensorInfo, cpu: Cpu) -> Problem:
        name, forms = self.operator.name, self.operator.definition.forms
        return Problem(name, tuple(inputs), (output,), self.params, cpu, forms=forms)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_problem"}


def with_shape(info: TensorInfo, shape: Shape) -> TensorInfo:
    """The same kind of data in another shape."""
    return TensorInfo(shape, info.dtype, info.quant, weak=info.weak)


def of_any_size(info: TensorInfo) -> TensorInfo:
    """The same kind of data, with as many axes."""
    return with_shape(info, (None,) * info.ndim)


def _lent(*operands: Vec, lender: Callable[..., Vec], dtype: str) -> Vec:
    return lender(*(x.spread(1) for x in operands)).to(dtype)
