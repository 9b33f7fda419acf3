"""What an operator means, whatever implements it: its arguments, its outputs and its tests."""

import array
import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from ukernel.core import dtypes
from ukernel.core.arrays import as_array
from ukernel.core.errors import ValidationError, summary
from ukernel.core.forms import normal_form
from ukernel.core.lists import MAX_AXES
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.interop.labels import is_labelled_class, require_aligned
from ukernel.interop.numbers import Numbers
from ukernel.process.lock import cached_property
from ukernel.registry.cases import Accuracy, Case
from ukernel.registry.implementations import Condition, Prepare
from ukernel.runtime import checks
from ukernel.runtime.cores import Cores

#: Parameters by name. Only the operator's own functions know what kinds of value they have.
Params: TypeAlias = Mapping[str, Any]
Infer: TypeAlias = Callable[..., object]
Forms: TypeAlias = Mapping[str, Callable[[Any], object]]
Normalise: TypeAlias = Callable[..., dict[str, Any]]
AxisKeys: TypeAlias = Callable[..., Sequence[Sequence[Hashable]]]
AsNumbers: TypeAlias = Callable[[Params], tuple[Sequence[object], Hashable]]
Widens: TypeAlias = Callable[[TensorInfo, Params], Sequence[str]]


@dataclass(frozen=True)
class Definition:
    """`uk.operator` documents most of the fields. These are the others:

    - `cores` has the core dimensions. With `None`, implementations get whole arrays as they are.
    - `optional` names the inputs that may be left out, or given as parameters.
    - With `adds_axis`, callers may give an `axis` that the function itself does not take.
    - `forms` and `normalise` are the two forms of `params=`.
    - `as_numbers(keywords)` finds the parameters of a one-shot call that an implementation might
      read as data, if they are valid. It returns their numbers, and a key for the other keywords.
    """

    infer: Infer
    accuracy: Callable[[Problem], Accuracy]
    reference: Prepare | None = None
    cases: Callable[[], Iterable[Case]] | None = None
    cores: Cores | None = None
    inputs: int | None = None
    optional: tuple[str, ...] = ()
    adds_axis: bool = False
    forms: Forms = field(default_factory=dict)
    normalise: Normalise | None = None
    new: Mapping[str, Condition] | None = None
    numbers: Literal["beside", "numpy"] = "beside"
    widens: Widens | None = None
    scalars: bool = False
    blocks: bool = False
    axis_keys: AxisKeys | None = None
    as_numbers: AsNumbers | None = None

    def normalised(self, params: Params, are_kept: bool) -> dict[str, Any]:
        """Parameters in the one form that selectors, implementations and caches read.

        If they `are_kept` beyond this call, arrays among them are copied.
        """
        params = {name: _parameter(value, are_kept) for name, value in params.items()}
        for name, form in self.forms.items():
            if name in params:
                params[name] = normal_form(form, params[name], params)
        return self.normalise(**params) if self.normalise else params

    def read(self, values: Sequence[object]) -> list[Any]:
        """Each input as an array, a description, or `Numbers` that await a dtype."""
        read: list[object] = []
        for value in values:
            if type(value) not in (np.ndarray, TensorInfo):
                numbers = Numbers.of(value) if self.numbers == "beside" else None
                value = as_array(value) if numbers is None else numbers
            read.append(value)
        return read

    def describe(self, values: Sequence[object], params: Params) -> tuple[TensorInfo, ...]:
        """The inputs' descriptions. Python numbers take the dtype of the `model_among` them."""
        read = [x if isinstance(x, Numbers) else checks.described(x) for x in self.read(values)]
        model = model_among(x for x in read if isinstance(x, TensorInfo))
        wider = self.widens(model, params) if model and self.widens else ()
        if model is None:  # by their types alone, since a number's value is no part of a problem
            kinds = {kind for x in read if isinstance(x, Numbers) for kind in x.kinds}
            model = TensorInfo((), np.result_type(*kinds or ["float64"]))
        return tuple(x.beside(model, wider) if isinstance(x, Numbers) else x for x in read)

    def require_aligned(self, values: Sequence[object], out: object, params: Params) -> None:
        """Refuse labelled arrays that their own library would pair in another way."""
        is_elementwise = self.cores is not None and not self.cores.signature
        outputs = checks.listed_outputs(out) if is_elementwise else []
        operands = [*values, *(params.get(name) for name in self._left_out(values)), *outputs]
        if sum(is_labelled_class(type(value)) for value in operands) < 2:  # type: ignore[arg-type]
            return
        ndims = [getattr(value, "ndim", 0) for value in operands]
        if self.cores is not None:
            require_aligned(zip(operands, self.cores.axis_keys(ndims, params), strict=True))
        elif self.axis_keys is not None:
            require_aligned(zip(operands, self.axis_keys(*ndims), strict=True))

    def outputs(
        self, inputs: Sequence[TensorInfo], out: Sequence[TensorInfo], params: Params
    ) -> tuple[TensorInfo, ...]:
        """The outputs for these inputs, checked against `out` and given its layout."""
        if not self.blocks:
            _refuse_blocks([*inputs, *out])
        shapes: Sequence[Shape] = ()
        if self.cores and self.cores.signature:
            stored = [params[name] for name in self.optional if name in params]
            shapes = self.cores.output_shapes(inputs, params, stored)
        if self.adds_axis and params["axis"] != -1:
            inferred = self._inferred_along_the_last(inputs, out, params, shapes)
        else:
            inferred = self._inferred(inputs, out, params)
        if self.cores and not shapes and not all(isinstance(x, TensorInfo) for x in inferred):
            shapes = self.cores.output_shapes(inputs, params) * len(inferred)
        if len(inferred) == 1:  # one dtype stands for all the outputs of a signature
            inferred *= max(len(shapes), 1)
        if shapes and len(shapes) == len(inferred):
            inferred = list(map(_with_shape, inferred, shapes))
        if not inferred or not all(isinstance(info, TensorInfo) for info in inferred):
            raise TypeError(f"infer must return a TensorInfo for each output; it gave {inferred}")
        outputs = checks.reconcile(inferred, out)
        if any(x.size is None for x in outputs) and all(x.size is not None for x in inputs):
            raise ValidationError(
                f"the inputs do not determine the size of {' and '.join(map(str, outputs))}; give "
                "out=, or use uk.dispatch for a result whose size depends on the data"
            )
        return outputs

    def as_prepared(self, problem: Problem) -> Problem:
        """The problem as `prepare` is given it."""
        if self.cores is None or not self.cores.takes_axis:
            return problem
        problem = self.cores.as_prepared(problem)
        return replace(problem, params=self._declared(problem.params))

    def _left_out(self, values: Sequence[object]) -> Sequence[str]:
        """The optional inputs that come after these, and so may be among the parameters."""
        if not (self.cores and self.cores.inputs):
            return ()
        required = len(self.cores.inputs) - len(self.optional)
        return self.optional[len(values) - required :]

    def _declared(self, params: Params) -> Params:
        """The parameters that the operator's function itself takes."""
        return {k: v for k, v in params.items() if k != "axis"} if self.adds_axis else params

    def _inferred(
        self, inputs: Sequence[TensorInfo], out: Sequence[TensorInfo], params: Params
    ) -> list[Any]:
        extra = {"out": out[0] if out else None} if "out" in self._infer_arguments else {}
        try:
            inferred = self.infer(*inputs, **self._declared(params), **extra)
        except ValidationError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            given = ", ".join(map(str, inputs))
            raise ValidationError(f"infer refused {given}, with {summary(error)}") from error
        return list(inferred) if isinstance(inferred, tuple) else [inferred]

    def _inferred_along_the_last(
        self,
        inputs: Sequence[TensorInfo],
        out: Sequence[TensorInfo],
        params: Params,
        shapes: Sequence[Shape],
    ) -> list[Any]:
        """An `infer` that is not told of `axis` must find the core dimension last."""
        assert self.cores is not None
        moved, count = self.cores.moved_last(inputs, out, params), len(inputs)
        inferred = self._inferred(moved[:count], moved[count:], params)
        if len(inferred) == 1:
            inferred *= len(shapes)
        for k, (info, shape) in enumerate(zip(inferred, shapes, strict=False)):
            if isinstance(info, TensorInfo):
                inferred[k] = self.cores.moved_back(info, k, shape, params)
        return inferred

    @cached_property
    def _infer_arguments(self) -> Sequence[str]:
        return list(inspect.signature(self.infer).parameters)


def model_among(arrays: Iterable[TensorInfo]) -> TensorInfo | None:
    """The array whose dtype a number takes: the first, but a mask only if there is no other."""
    return min(arrays, key=lambda info: info.dtype_name == "bool", default=None)


def _refuse_blocks(operands: Sequence[TensorInfo]) -> None:
    for info in operands:
        if info.quant and info.quant.block:
            raise ValidationError(
                f"wanted a scale per tensor or per channel; given {info.quant}. Convert with "
                "uk.dequantize"
            )


def _with_shape(inferred: object, shape: Shape) -> TensorInfo:
    """An output, from what `infer` said of it and the shape that the signature gives it."""
    if not isinstance(inferred, TensorInfo):
        if inferred is None:
            raise TypeError("infer must return a TensorInfo or a dtype; it gave None")
        return TensorInfo(shape, dtypes.resolve(inferred))
    if not inferred.admits(shape):
        raise ValidationError(f"infer gives {inferred}, where the signature gives {shape}")
    sizes = [b if a is None else a for a, b in zip(inferred.shape, shape, strict=True)]
    return TensorInfo(sizes, inferred.dtype, inferred.quant)


def _parameter(value: object, is_kept: bool, depth: int = 0) -> object:
    """Turn anything like an array into a read-only one. It is copied if it is to be kept."""
    is_shallow = depth <= MAX_AXES  # a list can hold itself
    if is_shallow and (type(value) is list or type(value) is tuple):
        return type(value)(_parameter(item, is_kept, depth + 1) for item in value)
    if isinstance(value, dict):
        return copy.deepcopy(value) if is_kept else value
    is_array = hasattr(value, "__array__") and not isinstance(value, np.generic | type)
    if not (is_array or isinstance(value, memoryview | array.array)):
        return value
    values = as_array(value).copy() if is_kept else as_array(value).view()
    values.flags.writeable = False
    return values
