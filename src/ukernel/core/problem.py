"""Everything that selection and `prepare` may look at."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ukernel.core.cpu import Cpu
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo


@dataclass(frozen=True)
class Problem:
    """One validated use of an operator. `params` has every parameter, defaults included."""

    operator: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    params: Mapping[str, Any]
    cpu: Cpu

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
        sizes = [info.size for info in self.operands]
        return None if None in sizes else max(size or 0 for size in sizes)

    def fixed_axes(self) -> set[int]:
        """Axes, counted from the end, along which parameters vary, so that rows need them whole."""
        stated = [value for value in self.params.values() if isinstance(value, Quantization)]
        quantized = [(info.quant, info.ndim) for info in self.operands if info.quant]
        quantized += [(quant, self.output.ndim) for quant in stated]
        return {
            quant.axis % ndim - ndim for quant, ndim in quantized if ndim and quant.axis is not None
        }

    def __str__(self) -> str:
        params = (f"{name}={_shown(value)}" for name, value in self.params.items())
        arguments = ", ".join([*map(str, self.inputs), *params])
        return f"{self.operator}({arguments}) -> {', '.join(map(str, self.outputs))}"


def _shown(value: Any) -> str:
    if isinstance(value, type):
        return value.__name__
    shape = [len(value)] if isinstance(value, list) else getattr(value, "shape", ())
    return f"<array of {'×'.join(map(str, shape))}>" if shape else str(value)
