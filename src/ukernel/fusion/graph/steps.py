"""The actions that a step can be: their shapes, how each runs by itself, and its vector body."""

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ukernel.codegen.instructions import gather
from ukernel.codegen.memory import Pointer
from ukernel.core import dtypes
from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import Shape, TensorInfo, broadcast_shape
from ukernel.fusion.graph import primitives
from ukernel.fusion.graph.bodies import body_of, converted
from ukernel.process.lock import cached_property
from ukernel.registry.policy import current_policy, under
from ukernel.runtime.operator import Operator
from ukernel.vector import Formula, Vec, at_most, constant, lane
from ukernel.vector.inlining import InlinedBody, body_to_inline
from ukernel.vector.rowwise import order
from ukernel.vector.rowwise.reductions import reduced

Infos = Sequence[TensorInfo]

#: The cost of a function such as `exp`, or of a reduction.
COSTLY = 8
_COSTS: dict[Any, int] = {
    **dict.fromkeys([np.divide, np.sqrt], COSTLY // 2),
    **dict.fromkeys([np.floor_divide, np.remainder, np.fmod, np.sin, np.cos], 2 * COSTLY),
    **dict.fromkeys([np.tan, np.power, primitives.power_of_one], 3 * COSTLY),
    primitives.raised: 3,
}

# Each has NumPy's function, and then the vector code's reduction with its options.
_REDUCTIONS: dict[str, tuple[Any, ...]] = {
    "sum": (np.add.reduce, order.Sum),
    "prod": (np.multiply.reduce, order.Product),
    "max": (np.maximum.reduce, order.Extreme, True, True),
    "min": (np.minimum.reduce, order.Extreme, False, True),
    "any": (np.logical_or.reduce, order.Extreme, True, True),
    "first": (np.argmax, order.Search),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Action(abc.ABC):
    """`axes` is how many of its operands' last axes it needs whole: 0 if it is elementwise.

    One that `drops_axes` leaves them out of its result.
    """

    name: str
    axes: int = 0
    drops_axes: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether every way to run it gives the same bits."""
        return True

    @property
    def is_elementwise(self) -> bool:
        """Whether its operands are broadcast, and each place of its result needs only theirs."""
        return not self.axes

    @property
    def cost(self) -> int:
        """About how many additions take as long."""
        return 1 if self.is_exact else COSTLY

    @property
    def fixed_axes(self) -> set[int]:
        """As `Problem.fixed_axes`."""
        return set()

    def has_numpys_bits(self, operands: Infos, result: TensorInfo) -> bool:
        """Whether NumPy may do it in place of a vector body."""
        return True

    @abc.abstractmethod
    def shape(self, shapes: Sequence[Shape]) -> Shape:
        """The result's shape. Raises `ValidationError` if the operands' do not fit."""

    @abc.abstractmethod
    def alone(self, pin: str | None) -> Callable[..., Any]:
        """The step as a function of arrays of any size."""

    @abc.abstractmethod
    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        """Its vector body, or why it has none."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NumPyCall(Action):
    """`function(*operands, **options)`, which is elementwise; or its result number `output`."""

    function: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    output: int | None = None

    @property
    def is_exact(self) -> bool:
        body = body_of(self.function)
        return body is not None and body.is_exact

    @property
    def cost(self) -> int:
        return _COSTS.get(self.function, super().cost)

    def has_numpys_bits(self, operands: Infos, result: TensorInfo) -> bool:
        if isinstance(self.formula(operands, result, None), str):
            return True
        kinds = [dtypes.kind_of(info.dtype) for info in (operands[0], result)]
        return self.is_exact and not (self.function is primitives.converted and kinds == ["f", "i"])

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return broadcast_shape(shapes)

    def alone(self, pin: str | None) -> Callable[..., Any]:
        call = functools.partial(self.function, **self.options) if self.options else self.function
        return call if self.output is None else lambda *operands: call(*operands)[self.output]

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        body, names = body_of(self.function), [info.dtype_name for info in operands]
        is_mixed = isinstance(self.function, np.ufunc) and len(set(names)) > 1
        kinds = {dtypes.kind_of(info.dtype) for info in (*operands, result)} - {"b"} or {"b"}
        if body is None or is_mixed or not kinds <= set(body.kinds):
            return f"no vector body for {' and '.join(dict.fromkeys(names))}"
        return Formula(body.function, **self.options)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Action):
    """One of the `_REDUCTIONS`, by name, which gives this `dtype`."""

    dtype: str
    drops_axes: bool = True

    @property
    def is_exact(self) -> bool:
        return self.name not in ("sum", "prod") or self.dtype in (*dtypes.INTEGERS, "bool")

    @property
    def cost(self) -> int:
        return COSTLY

    def has_numpys_bits(self, operands: Infos, result: TensorInfo) -> bool:
        return self.is_exact or self.dtype in dtypes.COMPLEX

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        (shape,) = shapes
        if self.name in ("max", "min") and 0 in shape[-self.axes :]:
            raise ValidationError(f"no elements have no {self.name}; given shape {shape}")
        return shape[: -self.axes]

    def alone(self, pin: str | None) -> Callable[..., Any]:
        function, axis = (
            _REDUCTIONS[self.name][0],
            -1 if self.axes == 1 else (*range(-self.axes, 0),),
        )
        typed = {"dtype": self.dtype} if self.name in ("sum", "prod") else {}
        return functools.partial(function, axis=axis, **typed)

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        if self.dtype in dtypes.COMPLEX:
            return f"no vector body for {self.dtype}"
        return Formula(_reduced, name=self.name, dtype=self.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rearrange(Action):
    """A view with the operand's axes in this `order`, where `None` is a new one.

    Those that are left out have a length of 1.
    """

    order: tuple[int | None, ...]
    name: str = "view"
    is_elementwise = False
    cost = 0

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(1 if axis is None else shapes[0][axis] for axis in self.order)

    def alone(self, pin: str | None) -> Callable[..., Any]:
        return functools.partial(rearranged, order=self.order)

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        return Formula(_same)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fact(Action):
    """A number that a loop is told about an array: the `size` of some axes, or `where` it is.

    Only a `Gather` can use the second, which outside generated code is the array itself.
    """

    along: tuple[int, ...] = ()
    is_elementwise = False
    cost = 0

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return ()

    def alone(self, pin: str | None) -> Callable[..., Any]:
        return _same if self.name == "where" else lambda x: np.int64(self.size(x.shape))

    def size(self, shape: Sequence[Any]) -> Any:
        return math.prod(shape[axis] for axis in self.along)

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        return Formula(_same)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Action):
    """From where a table is, its size, and places in it in C order, the entries there."""

    name: str = "take"
    cost = 4

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[-1]

    def alone(self, pin: str | None) -> Callable[..., Any]:
        return lambda table, size, places: np.take(table, places)

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        return Formula(_gathered, dtype=result.dtype_name)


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

    def has_numpys_bits(self, operands: Infos, result: TensorInfo) -> bool:
        return False

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        inputs = list(map(with_shape, self.inputs, shapes))
        return self.operator.definition.outputs(inputs, [self.output], self.params)[0].shape

    def alone(self, pin: str | None) -> Callable[..., Any]:
        with under(current_policy().with_reference()):
            return self.operator.configure(
                *self.inputs, out=self.output, kernel=pin, **self.params
            ).run

    def formula(self, operands: Infos, result: TensorInfo, cpu: Cpu | None) -> Formula | str:
        body, passed_over = self.inlined_body(operands, result, cpu or current_policy().cpu())
        if body is None:
            name = passed_over[0].name if passed_over else "reference"
            return f"its implementation, {name}, has no vector body"
        return Formula(_inlined, body=body, dtype=result.dtype_name)

    def inlined_body(self, operands: Infos, result: TensorInfo, cpu: Cpu) -> InlinedBody:
        """Its operator's body for these operands."""
        inputs = [with_shape(x, y.shape) for x, y in zip(self.inputs, operands, strict=True)]
        problem = self._problem_on(inputs, with_shape(self.output, result.shape), cpu)
        return body_to_inline(self.operator, problem)

    @cached_property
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


def _inlined(*operands: Vec, body: Callable[..., Vec], dtype: str) -> Vec:
    return body(*(x.spread(1) for x in operands)).to(dtype)


def rearranged(x: Any, order: Sequence[int | None]) -> Any:
    """What `Rearrange` gives."""
    kept = [axis for axis in order if axis is not None]
    shape = [1 if axis is None else x.shape[axis] for axis in order]
    return np.transpose(x, [*kept, *(k for k in range(x.ndim) if k not in kept)]).reshape(shape)


def unrolled(*terms: Vec, name: str, dtype: str) -> Vec:
    """A `Reduce` of a row that has only these terms, with the bits that a loop would give."""
    _, kind, *options = _REDUCTIONS[name]
    reduction = kind(terms[0].dtype, *options)
    each = [reduction.term(x, constant(k, "int64")) for k, x in enumerate(terms)]
    total = reduction.of_few(each, terms[0].lanes)
    return converted(reduction.finished(total, constant(len(terms), "int64")), dtype)


def _reduced(x: Vec, name: str, dtype: str) -> Vec:
    _, kind, *options = _REDUCTIONS[name]
    return converted(reduced(kind, x, *options), dtype)


def _same(x: Any) -> Any:
    return x


def _gathered(address: Vec, size: Vec, places: Vec, dtype: str) -> Vec:
    """The places were checked, but a lane beyond the end of a row may have any."""
    fn, last = places.fn, (size - 1).wrap("uint32")
    table = Pointer(fn, fn.compute(f"inttoptr i64 {lane(address, 0).ref} to ptr"))
    within = at_most(places.wrap("uint32"), last).spread(1)
    return gather(table, "uint8", within) != 0 if dtype == "bool" else gather(table, dtype, within)
