"""One problem with its data, and the answer that every contender must give."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ukernel as uk
from benchmarks import arrays

# A few units in the last place, both relative and absolute.
TOLERANCES = {"float64": 1e-14, "float32": 4e-6, "float16": 2e-3, "bfloat16": 1.6e-2}


@dataclass
class Task:
    """`quants` are those of the inputs and then the output. `slack` is an absolute tolerance."""

    operator: uk.Operator
    inputs: list[np.ndarray]
    params: dict[str, Any] = field(default_factory=dict)
    quants: tuple[uk.Quantization | None, ...] = ()
    slack: float = 0

    def __post_init__(self) -> None:
        *quants, out_quant = self.quants or [None] * (len(self.inputs) + 1)
        self.infos = list(map(uk.TensorInfo.of, self.inputs, quants))
        # Every quantized task here keeps the shape and dtype of its first input.
        stated = out_quant and uk.TensorInfo.of(self.inputs[0], out_quant)
        self.output = self.operator.problem(*self.infos, out=stated, **self.params).output

    def configure(self, kernel: str | None = None) -> uk.Kernel:
        return self.operator.configure(*self.infos, out=self.output, kernel=kernel, **self.params)

    def call(self, kernel: uk.Kernel) -> Callable[[], Any]:
        return functools.partial(kernel.run, *self.inputs, out=self.out)

    @functools.cached_property
    def out(self) -> np.ndarray:
        return arrays.empty(self.output.shape, self.output.dtype)

    @functools.cached_property
    def expected(self) -> np.ndarray:
        return self.configure("reference").run(*self.inputs).astype(np.float64)

    def disagreement(self, result: np.ndarray, leniency: float = 1) -> str:
        """How a result differs from the reference's; empty if it is close enough."""
        if (result.shape, result.dtype) != (self.out.shape, self.out.dtype):
            return f"it gives {uk.TensorInfo.of(result)} for {self.output}"
        tolerance = leniency * TOLERANCES.get(self.output.dtype_name, 0)
        given = result.astype(np.float64)
        wrong = ~np.isclose(given, self.expected, rtol=tolerance, atol=max(tolerance, self.slack))
        if not wrong.any():
            return ""
        example = f"{given[wrong][0]:.7g} for {self.expected[wrong][0]:.7g}"
        return f"it differs at {wrong.sum():,} of {wrong.size:,} elements, such as {example}"

    def checked_call(self, kernel: uk.Kernel) -> Callable[[], Any]:
        """A call of one of our own kernels. A wrong result ends the benchmark."""
        self.spoil()
        call = self.call(kernel)
        if problem := self.disagreement(call()):
            raise AssertionError(f"{kernel}: {problem}")
        return call

    def spoil(self) -> None:
        """Overwrite `out`, so that nobody passes on the last contender's result."""
        self.out[...] = 85
