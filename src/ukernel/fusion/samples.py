"""Sample chains, through which the implementations that serve every fused operator are tested."""

from typing import Any

from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.function import fuse
from ukernel.fusion.lowering.operators import Fused as Fused
from ukernel.ops.activations import relu6, sqrt
from ukernel.ops.conversion import cast, dequantize, quantize
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.runtime.operator import Operator
from ukernel.selectors.base import ARRAYS, HOST


@fuse
def blend(a: Any, b: Any) -> Any:
    """Arithmetic, a constant and a change of dtype."""
    return cast(relu6(a * 0.75 + b / a), dtype="int16")


@fuse
def gamma(codes: Any, *, dtype: str) -> Any:
    """A function of one byte."""
    real = sqrt(dequantize(codes, quant=Quantization(1 / 255, 3)))
    return real if dtype == "float32" else quantize(real, quant=Quantization(0.004), dtype=dtype)


@fuse
def centred(x: Any) -> Any:
    """A reduction between elementwise steps."""
    return (x - x.max(-1, keepdims=True)) * 0.5


_SAMPLES: dict[Operator[..., Any], list[Case]] = {
    blend: [Case(*[TensorInfo((None,), name)] * 2) for name in ("float32", "float16")],
    gamma: [Case(TensorInfo((None,), "uint8"), dtype=name) for name in ("uint8", "float32")],
    centred: [Case(TensorInfo(shape, "float32")) for shape in ((3, 70), (37, 3), (2, 2200))],
}


def sample_for(implementation: Implementation) -> tuple[Operator[..., Any], list[Case]]:
    """The first sample chain that an implementation takes on some machine, and its cases."""
    conditions = [part for part in implementation.conditions if not part.reads & (HOST | ARRAYS)]
    for chain, cases in _SAMPLES.items():
        problems = (chain.problem(*case.inputs, **case.keywords) for case in cases)
        if any(all(part(problem) for part in conditions) for problem in problems):
            return chain, cases
    return blend, _SAMPLES[blend]


def samples_for(operator: Any) -> list[Case] | None:
    """The cases of a sample chain, or `None` for any other operator."""
    return _SAMPLES.get(operator)
