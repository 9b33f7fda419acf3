"""`uk.operator`, and the catalogue of operators by name."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS, Array
from ukernel.core.errors import BackendError, RegistrationError, ValidationError
from ukernel.core.problem import Problem
from ukernel.core.rounding import convert
from ukernel.core.tensor_info import TensorInfo, broadcast_shape
from ukernel.registry.rows import LOCAL
from ukernel.registry.table import TABLE
from ukernel.runtime.cases import Accuracy, Case
from ukernel.runtime.operator import Definition, Infer, Operator, P

_catalogue: dict[str, Operator[...]] = {}


def operator(
    name: str,
    infer: Infer | None = None,
    elementwise: bool = False,
    *,
    split_axis: int | None = None,
    accuracy: Accuracy | None = None,
    cases: Sequence[Case] | Callable[[], Iterable[Case]] | None = None,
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
            reference=functools.partial(_returning_reference, function),
            accuracy=functools.partial(_stated_or_usual, accuracy, elementwise),
            cases=cases if cases is None or callable(cases) else functools.partial(list, cases),
            elementwise=elementwise,
            split_axis=split_axis,
        )
        return catalogued(Operator(name, function, definition))

    return decorate


def catalogued(new: Operator[P]) -> Operator[P]:
    """List an operator. The same definition run again, as in a notebook, replaces the old."""
    old = _catalogue.get(new.name)
    if old is not None:
        if _origin(old) != _origin(new):
            raise RegistrationError(f"duplicate name: {_origin(old)} is already {new.name!r}")
        TABLE.discard(lambda row: (row.operator, row.backend) == (new.name, LOCAL))
    _catalogue[new.name] = new
    return new


def operators() -> dict[str, Operator[...]]:
    """Every operator by name, those of installed backends included."""
    TABLE.load()
    return dict(_catalogue)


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


def _origin(op: Any) -> str:
    return f"{op.__module__}.{op.__qualname__}"


def _returning_reference(function: Callable[..., Any], problem: Problem) -> Callable[..., None]:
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


def _stated_or_usual(stated: Accuracy | None, elementwise: bool, problem: Problem) -> Accuracy:
    if stated or elementwise or problem.output.dtype_name not in FLOATS:
        return stated or Accuracy(ulps=4)

    def slack(expected: Array, *inputs: Array) -> float:
        """Sums in another order differ by a few units of the largest output, not of each."""
        finite = np.abs(expected[np.isfinite(expected)])
        return 16 * float(np.spacing(finite.max())) if finite.size else 0.0

    return Accuracy(ulps=4, slack=slack)
