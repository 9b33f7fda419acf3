"""Everything that selection and `prepare` may look at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import Array
from ukernel.core.forms import Form
from ukernel.core.parameters import Parameters, outlined
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo


@dataclass(frozen=True)
class Problem:
    """One validated use of an operator, as selectors and `prepare` see it.

    Attributes:
        inputs: A `TensorInfo` for each input. A size may be `None`.
        outputs: A `TensorInfo` for each output.
        params: Every parameter by name, defaults included, in its normal form: a `stride` is a
            pair, a `dtype` a name, and a number a Python one.
        cpu: The `Cpu` to select for.
        forms: The functions that normalised the parameters, for selectors to use too.
    """

    operator: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    params: Mapping[str, Any]
    cpu: Cpu
    forms: Mapping[str, Form] = field(default_factory=dict, compare=False, repr=False, kw_only=True)
    #: For a dispatched function, why its inputs are not plain arrays; empty if they are.
    not_plain: str = field(default="", repr=False, kw_only=True)

    @property
    def output(self) -> TensorInfo:
        """The first output."""
        return self.outputs[0]

    @property
    def operands(self) -> tuple[TensorInfo, ...]:
        """The inputs, then the outputs."""
        return self.inputs + self.outputs

    @property
    def size(self) -> int | None:
        """The number of elements in the largest operand, or `None` if that is unknown."""
        sizes = [size for info in self.operands if (size := info.size) is not None]
        return max(sizes, default=0) if len(sizes) == len(self.operands) else None

    def operands_at(self, operand: int | str | None) -> tuple[TensorInfo, ...]:
        """What a selector's `operand` means: an input by position, `"out"`, or all the inputs."""
        if operand is None:
            return self.inputs or self.outputs
        return self.outputs if isinstance(operand, str) else self.inputs[operand:][:1]

    def take_over(self, name: str, give_back: Callable[[], Array]) -> None:
        """In `prepare`, say that the implementation keeps its own form of an array parameter.

        The kernel then drops its copy, and calls `give_back()` if the parameter is read or pickled.
        From then on, `infer` is shown zeros of the array's shape and dtype.
        """
        if isinstance(self.params, Parameters):
            self.params.release(name, give_back)

    def fixed_axes(self) -> set[int]:
        """The axes, counted from the end, that cannot be cut, since a scale varies along them."""
        # A parameter `p_quant` describes the parameter `p`, and its axis is not the output's.
        of_parameters = {f"{name}_quant" for name in self.params}
        stated = [
            value
            for name, value in outlined(self.params).items()
            if isinstance(value, Quantization) and name not in of_parameters
        ]
        quantized = [(info.quant, info.ndim) for info in self.operands if info.quant]
        quantized += [(quant, self.output.ndim) for quant in stated]
        if any(quant.block for quant, _ in quantized):
            return set(range(-self.output.ndim, 0))
        return {
            quant.axis % ndim - ndim for quant, ndim in quantized if ndim and quant.axis is not None
        }

    def __str__(self) -> str:
        params = (f"{name}={shown(value)}" for name, value in outlined(self.params).items())
        arguments = ", ".join([*map(str, self.inputs), *params])
        return f"{self.operator}({arguments}) -> {', '.join(map(str, self.outputs))}"


def shown(value: object) -> str:
    """A parameter's value in a few words."""
    if isinstance(value, type):
        return value.__name__
    shape = [len(value)] if isinstance(value, list) else getattr(value, "shape", ())
    return f"<array of {'×'.join(map(str, shape))}>" if shape else str(value)
