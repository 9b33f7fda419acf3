"""`vector.kernel`, which registers an implementation for every target from one row-wise body."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.core.dtypes import FLOATS, REAL, name_of, widened
from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.problem import Problem
from ukernel.core.strided import Strided
from ukernel.registry.implementations import Registry
from ukernel.registry.table import TABLE
from ukernel.selectors import Selector, dtype, quantized
from ukernel.vector.formula import Arguments, Formula
from ukernel.vector.planner import Planner
from ukernel.vector.plans import Plan, add_plans
from ukernel.vector.registration import compilable
from ukernel.vector.rowwise.passes import Body, Operand, Passes, derive
from ukernel.vector.rowwise.plans import plan_rows

_Body = TypeVar("_Body", bound=Callable[..., Any])


class RowPlan:
    """The plan of a row-wise `Formula`, whose body returns a value for each of the `outputs`.

    An operand with core axes is a row, and any other has one value for each row. The body gets
    the inputs in their own dtypes. An array in the formula is a row that the whole batch shares.
    If all outputs are rows, one may be an input.
    """

    def __init__(self, formula: Formula, outputs: int = 1) -> None:
        self.formula, self._arguments, self._outputs = formula, Arguments(), outputs
        self._shape = self._arguments.shape_of(formula)

    def __call__(self, planner: Planner, *arrays: Strided) -> None:
        operands = [Operand(name_of(x.dtype), is_row=x.core > 0) for x in arrays]
        passes = self._passes(planner.target, operands)
        row = next(x for x in arrays if x.core)
        shared = [_broadcast_like(row, planner.keep(array)) for array in self._arguments.streams]
        planner._launch.keep(self._arguments.tables)
        inputs, outputs = arrays[: -self._outputs], arrays[-self._outputs :]
        plan_rows(passes, self._arguments.data(), planner, *inputs, *shared, *outputs)

    def _passes(self, target: Target, operands: Sequence[Operand]) -> Passes:
        shared = [Operand(name_of(array.dtype), True) for array in self._arguments.streams]
        inputs = (*operands[: -self._outputs], *shared)
        outputs = tuple(operands[-self._outputs :])
        return derive(target, Body(self._shape, inputs, outputs, len(shared)))


def _broadcast_like(row: Strided, array: Strided) -> Strided:
    """Broadcast a constant that is one row over the batch of another operand."""
    core = row.shape[row.ndim - row.core :]
    length = math.prod(core)
    if array.shape != (length,):
        raise ValidationError(f"wanted a constant of shape ({length},); given {array.shape}")
    shaped = Strided.packed(array.address, core, array.dtype).broadcast_to(row.shape)
    return dataclasses.replace(shaped, core=row.core)


def kernel(
    operator: Any,
    *dtypes: str,
    when: Selector | None = None,
    registry: Registry | None = None,
    **options: Any,
) -> Callable[[_Body], _Body]:
    """Make the decorated function of whole rows an implementation of an operator, on every target.

        @vector.kernel(rms_norm, "float32", "float16")
        def rms_norm_body(x, weight, *, eps):
            return x * weight / vector.sqrt(vector.mean(x * x) + eps)

    The operator's signature has one core dimension. The body takes the inputs, then those
    parameters that it names, and returns the outputs, which are converted to their dtypes.
    16-bit floats arrive as float32. A number has the dtype of a first input that is a float, and
    is int64 or float64 otherwise. Passes, tails, layouts and threads are derived, and the result
    has the same bits in all of them.

    A backend passes its `registry`. `options` go to `registry.add`.
    """
    cores = getattr(operator, "cores", None)
    if not (cores and cores.is_rowwise):
        raise RegistrationError(
            'a row-wise body needs an operator with one core dimension, such as signature="(n)->()"'
            f"; given {operator!r}"
        )
    if not dtypes or not set(dtypes) <= set(REAL):
        raise RegistrationError(
            f"wanted the names of float, integer or bool dtypes; given {dtypes}"
        )

    def decorate(function: _Body) -> _Body:
        named = inspect.signature(function).parameters
        body = _in_float32(function)

        def prepare(problem: Problem, target: Target) -> Plan:
            params = {k: _argument(x, problem) for k, x in problem.params.items() if k in named}
            plan = RowPlan(Formula(body, **params), len(problem.outputs))
            dimensions = cores.dimensions(len(problem.inputs), len(problem.outputs))
            operands = zip(problem.operands, dimensions, strict=True)
            # Tracing it now shows a mistake in the body at configure.
            plan._passes(target, [Operand(x.dtype_name, bool(names)) for x, names in operands])
            return plan

        suits = dtype(*dtypes) & ~quantized()
        if parameters := named.keys() & operator.signature.parameters:
            suits &= compilable(parameters)
        add_plans(
            registry or TABLE.local,
            operator,
            function.__name__,
            suits if when is None else suits & when,
            prepare,
            in_place=all(cores.outputs),
            any_size=True,
            **options,
        )
        return function

    return decorate


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    def widen(x: object) -> object:
        return x.to(widened(x.dtype)) if isinstance(x, Vec) else x

    @functools.wraps(function)
    def body(*inputs: Vec, **params: object) -> object:
        return function(*map(widen, inputs), **{name: widen(x) for name, x in params.items()})

    return body


def _argument(value: object, problem: Problem) -> object:
    """Make a number run-time data, of the dtype that the body computes in."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.number):
        return value
    given = widened(problem.inputs[0].dtype_name)
    if given not in FLOATS:
        return np.int64(value) if isinstance(value, int | np.integer) else np.float64(value)
    with np.errstate(over="ignore"):
        return np.dtype(given).type(value)
