"""`uk.operator`, which turns a function and its options into a `Definition` and an `Operator`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from ukernel.core.dtypes import DType
from ukernel.core.errors import RegistrationError, ValidationError, unknown
from ukernel.core.forms import as_flag
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo, broadcast_shape
from ukernel.interop.labels import keys_by_broadcasting
from ukernel.registry.cases import Accuracy, Case, StatedAccuracy, slack_for_sums
from ukernel.registry.implementations import Condition, Prepare
from ukernel.registry.selectable import catalogued
from ukernel.runtime.cores import Cores, as_axis
from ukernel.runtime.definition import AxisKeys, Definition, Forms, Infer, Normalise, Widens
from ukernel.runtime.operator import Operator, P, R
from ukernel.runtime.signature import Signature

_FORMS_OF_AXES: dict[str, Callable[[object], object]] = {
    "axis": as_axis,
    "keepdims": functools.partial(as_flag, "keepdims"),
}


def operator(
    name: str,
    infer: Infer | None = None,
    elementwise: bool = False,
    *,
    signature: str | None = None,
    accuracy: StatedAccuracy | None = None,
    cases: Sequence[Case] | Callable[[], Iterable[Case]] | None = None,
    params: Forms | Normalise | None = None,
    new: Mapping[str, Condition] | None = None,
    reference: Prepare | None = None,
    inputs: int | None = None,
    numbers: Literal["beside", "numpy"] | None = None,
    widens: Widens | None = None,
    scalars: bool = False,
    blocks: bool = False,
    axis_keys: AxisKeys | None = None,
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Make the decorated function an operator. It returns the result, or a tuple of results.

    The function is the reference: the last implementation, and the oracle for the others.

    Args:
        infer: `infer(*infos, **params)` returns each output's `TensorInfo`, or raises
            `ValidationError`. With a batch, a dtype is enough. By default, the output has the
            inputs' shared dtype.
        elementwise: All axes are a batch, over which inputs are broadcast and work is divided.
        signature: Core dimensions, such as `"(n),(n)->(n)"`. The axes before them are a batch.
        accuracy: How close an implementation must come to the reference, or a function of the
            problem that says so.
        cases: Problems for the conformance kit and the command line.
        params: By name, a function that checks a parameter and returns its normal form; or one
            function of all the parameters that returns them all.
        new: By name, a selector for what is offered only to implementations that `takes` it.
        reference: A `prepare` for the reference, where the function alone will not do because it
            needs the operands' quantization. What it returns must serve any size.
        inputs: How many leading arguments are inputs, if some parameters are positional too.
        numbers: Whether Python numbers and lists take the dtype of the array `"beside"` them, or
            are read as `"numpy"` reads them.
        widens: `widens(info, params)` gives dtypes to try in turn for a number that the array's
            own dtype cannot hold. Such an input is `weak`.
        scalars: A new output with no axes is returned as a NumPy scalar.
        blocks: Quantized operands may have a scale per block, as well as per tensor or channel.
        axis_keys: With no signature, `axis_keys(*ndims)` gives a key for each axis of each input.
            Labelled arrays, as of pandas, must have the same labels on axes that share one.

    `numbers` defaults to `"numpy"` for an operator that has an `infer` and is not elementwise.
    Otherwise it is `"beside"`, which takes the dtype of the first array that is not a mask.
    """
    if not isinstance(name, str) or not name:
        raise RegistrationError(f'write @uk.operator("package.name"); given {name!r} as the name')
    if elementwise and signature is not None:
        raise RegistrationError(f"{name} cannot both be elementwise and have a signature")
    if numbers not in (None, "beside", "numpy"):
        raise RegistrationError(f'numbers must be "beside" or "numpy"; given {numbers!r}')
    cores = Cores() if elementwise else None
    count = inputs
    if signature is not None:
        cores = Cores.parse(signature)
        count = len(cores.inputs)

    def decorate(function: Callable[P, R]) -> Operator[P, R]:
        arguments = inspect.signature(function).parameters
        forms = dict(params) if isinstance(params, Mapping) else {}
        if misspelt := sorted(forms.keys() - arguments.keys()):
            raise RegistrationError(unknown("parameter", misspelt[0], arguments))
        takes_axis = cores is not None and cores.takes_axis
        definition = Definition(
            infer=infer or (shared_dtype_and_shape if cores is None else shared_plain_dtype),
            accuracy=functools.partial(_stated_or_usual, accuracy, elementwise),
            reference=reference,
            cases=cases if cases is None or callable(cases) else functools.partial(list, cases),
            cores=cores,
            inputs=count,
            optional=tuple(Signature(name, function, count).optional),
            adds_axis=takes_axis and "axis" not in arguments,
            forms=_FORMS_OF_AXES | forms if takes_axis else forms,
            normalise=params if callable(params) else None,
            new=new,
            numbers=numbers or ("beside" if elementwise or infer is None else "numpy"),
            widens=widens,
            scalars=scalars,
            blocks=blocks,
            axis_keys=axis_keys or (keys_by_broadcasting if infer is None else None),
        )
        return catalogued(Operator(name, function, definition))

    return decorate


def shared_dtype(*inputs: TensorInfo) -> DType:
    """The dtype that all inputs have."""
    names = list(dict.fromkeys(info.dtype_name for info in inputs))
    if len(names) != 1:
        given = " and ".join(names) or "no inputs"
        raise ValidationError(f"wanted inputs of one dtype; given {given}. Convert with uk.cast")
    return inputs[0].dtype


def shared_plain_dtype(*inputs: TensorInfo, **params: object) -> DType:
    """The default `infer`, where the shape follows from a signature or from broadcasting."""
    if any(info.quant for info in inputs):
        raise ValidationError("wanted plain data; given quantized. Convert with uk.dequantize")
    return shared_dtype(*inputs)


def shared_dtype_and_shape(*inputs: TensorInfo, **params: object) -> TensorInfo:
    """The default `infer` of any other operator."""
    return TensorInfo(broadcast_shape(info.shape for info in inputs), shared_plain_dtype(*inputs))


def _stated_or_usual(
    stated: StatedAccuracy | None, elementwise: bool, problem: Problem
) -> Accuracy:
    if stated is not None:
        return stated if isinstance(stated, Accuracy) else stated(problem)
    return Accuracy(ulps=4, slack=None if elementwise else slack_for_sums)
