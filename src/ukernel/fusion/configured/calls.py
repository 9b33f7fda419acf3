"""A prologue's calls on arrays. Each can be made in Python, and most can be planned."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.arrays import as_array
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion.errors import Line, cannot_fuse
from ukernel.fusion.graph.chain import Chain
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.operator import Operator

#: What makes a kernel's input of a number or a list; `None` for an array.
Conversion = Callable[[Any], Any] | None

_NO_LINE = Line("", 0)


def read(value: Any) -> Array:
    """Anything like an array, as one."""
    if isinstance(value, np.matrix):
        raise cannot_fuse("a np.matrix", "its * is a matrix product; pass np.asarray of it")
    try:
        return as_array(value)
    except ValidationError as error:
        raise cannot_fuse(f"a {type(value).__name__}", str(error)) from None


@dataclass(frozen=True)
class Hole:
    """The place among a call's arguments for its operand of this number."""

    number: int


@dataclass(frozen=True)
class ArrayCall:
    """A call that the function made on this line, with holes for what each run has of its own."""

    function: Any
    args: Sequence[Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    line: Line = _NO_LINE

    def __call__(self, *operands: Any) -> Any:
        if type(self.function) is not KernelCall:  # an array's methods take no scalar
            operands = tuple(np.asarray(x) if isinstance(x, np.generic) else x for x in operands)
        args, keywords = self.filled(operands)
        return self.function(*args, **keywords)

    def filled(self, operands: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Its arguments and keywords, with these in the holes."""

        def fill(x: Any) -> Any:
            return operands[x.number] if type(x) is Hole else x

        return mapped(fill, self.args), {k: mapped(fill, x) for k, x in self.keywords.items()}


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """An argument, with a function applied to all that is in its lists, tuples and slices."""
    if type(x) in (list, tuple):
        return type(x)([mapped(function, item) for item in x])
    if type(x) is slice:
        return slice(*map(function, (x.start, x.stop, x.step)))
    return function(x)


def flattened(x: Any) -> list[Any]:
    """All that is in an argument's lists, tuples and slices."""
    found: list[Any] = []
    mapped(found.append, x)
    return found


class KernelCall:
    """A run of a configured kernel, whose inputs may first need `conversions`."""

    def __init__(self, kernel: Any, conversions: Sequence[Conversion] = ()) -> None:
        """It takes a kernel or its execution, which is pickled as the kernel."""
        self.execution = kernel.execution if isinstance(kernel, Kernel) else kernel
        self.conversions, self._run = conversions, self.execution.entry()
        self.__name__ = f"the kernel of {self.execution.problem.operator}"

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._run(*self.converted(inputs), **options)

    def converted(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs as the kernel takes them."""
        if not self.conversions:
            return inputs
        return [make(x) if make else x for x, make in zip(inputs, self.conversions, strict=True)]

    def __reduce__(self) -> Any:
        return KernelCall, (self.execution, self.conversions)


class PendingKernel(NamedTuple):
    """What becomes a `KernelCall` once the function is configured, and not only validated."""

    operator: Operator[..., Any]
    inputs: Sequence[TensorInfo]
    keywords: Mapping[str, Any]
    conversions: Sequence[Conversion] = ()

    def configured(self) -> KernelCall:
        """Select and build the kernel."""
        return KernelCall(self.operator.configure(*self.inputs, **self.keywords), self.conversions)


@dataclass(frozen=True)
class ShapeOf:
    """The shape of an array; or that of a chain's result, which need not be computed for this."""

    chain: Chain | None = None

    def __call__(self, *operands: Any) -> Shape:
        return self.among(list(map(np.shape, operands)))

    def among(self, shapes: Sequence[Shape]) -> Shape:
        """From the operands' shapes."""
        return self.chain.shapes(shapes)[self.chain.results[0]] if self.chain else shapes[0]


def output_of(outputs: Sequence[Any], number: int) -> Any:
    """One of a kernel's several outputs."""
    return outputs[number]


def require_a_mask_for(x: Any, mask: Any) -> None:
    """A mask that selects from an array does not broadcast."""
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not match an array of shape {x.shape}")


def execution_of(function: Any) -> Any:
    """The execution whose kernel's `run` a function is, if it is one."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, tuple):  # the fast path's binding
        owner = getattr(getattr(owner, "on_miss", None), "__self__", None)
    is_ours = type(owner).__module__.startswith("ukernel.") and hasattr(owner, "coverage")
    return owner if is_ours and function.__name__ == "run" else None
