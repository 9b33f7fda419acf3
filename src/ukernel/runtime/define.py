"""`uk.operator`, and the catalogue of operators by name."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS, Array
from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo, broadcast_shape
from ukernel.registry.rows import Condition
from ukernel.registry.selectable import catalogued
from ukernel.runtime.cases import Accuracy, Case
from ukernel.runtime.operator import Definition, Infer, Operator, P, returning


def operator(
    name: str,
    infer: Infer | None = None,
    elementwise: bool = False,
    *,
    split_axis: int | None = None,
    accuracy: Accuracy | None = None,
    cases: Sequence[Case] | Callable[[], Iterable[Case]] | None = None,
    new: Mapping[str, Condition] | None = None,
) -> Callable[[Callable[P, Any]], Operator[P]]:
    """Make the decorated function an operator. It returns the result, or a tuple of results.

    The function is the last row, and the oracle for the others. `infer(*infos, **params)` returns
    the output's `TensorInfo` (or a tuple) or raises `ValidationError`; by default the output has
    the inputs' broadcast shape and shared dtype. An `elementwise` operator's inputs are broadcast
    and its work divided; any other's rows get whole arrays, unless the output has a `split_axis`.
    `accuracy` and `cases` are for the conformance kit.
    """
    if not isinstance(name, str) or not name:
        raise RegistrationError(f'write @uk.operator("package.name"); given {name!r} as the name')

    def decorate(function: Callable[P, Any]) -> Operator[P]:
        definition = Definition(
            infer=infer or shared_dtype_and_shape,
            reference=functools.partial(returning, function),
            accuracy=functools.partial(_stated_or_usual, accuracy, elementwise),
            cases=cases if cases is None or callable(cases) else functools.partial(list, cases),
            elementwise=elementwise,
            split_axis=split_axis,
            new=new,
        )
        return catalogued(Operator(name, function, definition))

    return decorate


def shared_dtype(*inputs: TensorInfo) -> np.dtype[Any]:
    """The dtype that all inputs have."""
    names = list(dict.fromkeys(info.dtype_name for info in inputs))
    if len(names) != 1:
        given = " and ".join(names) or "no inputs"
        raise ValidationError(f"wanted inputs of one dtype; given {given}. Convert with uk.cast")
    return inputs[0].dtype


def shared_dtype_and_shape(*inputs: TensorInfo, **params: Any) -> TensorInfo:
    """The default `infer`."""
    if any(info.quant for info in inputs):
        raise ValidationError("wanted plain data; given quantized. Convert with uk.dequantize")
    return TensorInfo(broadcast_shape(info.shape for info in inputs), shared_dtype(*inputs))


def _stated_or_usual(stated: Accuracy | None, elementwise: bool, problem: Problem) -> Accuracy:
    if stated or elementwise or problem.output.dtype_name not in FLOATS:
        return stated or Accuracy(ulps=4)

    def slack(expected: Array, *inputs: Array) -> float:
        """Sums in another order differ by a few units of the largest output, not of each."""
        finite = np.abs(expected[np.isfinite(expected)])
        return 16 * float(np.spacing(finite.max())) if finite.size else 0.0

    return Accuracy(ulps=4, slack=slack)
