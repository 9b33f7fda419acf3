"""What two problems must share for a measurement of one to say something of the other.

These outlines are stored in profiles. A change to them leaves users' entries unused.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ukernel.core.cpu import Cpu
from ukernel.core.parameters import outlined
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.selectors.values import comparable

_LONGEST_LIST = 8  # a longer one is data, and not a setting

# Those that identify a CPU. Each row's own selector covers any other that it needs.
_IDENTIFYING = """
    sse2 ssse3 sse4_1 sse4_2 avx f16c fma avx2 avx512f avx512bw avx512dq avx512vl avx512vnni
    avx512vbmi avx512bf16 avx512fp16 neon fp16 dotprod i8mm bf16 sve sve2
"""
_SEEN_ONLY_ON_LINUX = ("avx512bf16", "avx512fp16")  # by 0.2.0


def outline_of_cpu(cpu: Cpu) -> dict[str, Any]:
    """The CPU, as plain data."""
    features = sorted(cpu.features.intersection(_IDENTIFYING.split()))
    return {"name": cpu.name, "arch": cpu.arch, "features": features}


def is_the_same_cpu(stored: Mapping[str, Any], cpu: Cpu) -> bool:
    """Whether an outline is this CPU's, as this release or 0.2.0 would write it.

    0.2.0 had only py-cpuinfo's name for an Arm CPU, which is mostly none.
    """
    names = [cpu.name, *[cpu.name.partition("; ")[2]] * (cpu.arch in ("aarch64", "arm"))]
    features = outline_of_cpu(cpu)["features"]
    seen = [name for name in features if name not in _SEEN_ONLY_ON_LINUX or sys.platform == "linux"]
    return (
        stored["arch"] == cpu.arch
        and stored["name"] in names
        and stored["features"] in (features, seen)
    )


def outline_of_problem(problem: Problem, is_elementwise: bool) -> dict[str, Any]:
    """The problem without its sizes, scales and data."""

    def extent(info: TensorInfo) -> str:
        if not is_elementwise:
            return f"{info.ndim}-d"
        if info.shape == problem.output.shape:
            return ""
        return "broadcast" if info.ndim else "scalar"

    def operand(info: TensorInfo) -> str:
        layout = "" if info.contiguous else "strided"
        quantization = _quantization(info.quant) if info.quant else ""
        return " ".join(filter(None, [extent(info), layout, info.dtype_name, quantization]))

    return {
        "inputs": list(map(operand, problem.inputs)),
        "outputs": list(map(operand, problem.outputs)),
        "params": {
            name: outline_of_value(value) for name, value in outlined(problem.params).items()
        },
    }


def outline_of_value(value: Any, depth: int = 0) -> Any:
    """A parameter as JSON can hold it: a setting by its value, and anything else by its kind."""
    value = comparable(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST and depth < 3:
        return [outline_of_value(item, depth + 1) for item in value]
    if isinstance(value, Quantization):
        return {"quantization": _quantization(value)}
    if isinstance(value, np.ndarray):
        return {"array": f"{value.dtype.name}{list(value.shape)}"}
    if isinstance(name := getattr(value, "__qualname__", None), str):
        return {"name": name}
    return {"class": type(value).__qualname__}


class Outlined:
    """Equal to every value that has this outline."""

    def __init__(self, outline: Any) -> None:
        self._outline = outline

    def __eq__(self, value: object) -> bool:
        return bool(outline_of_value(value) == self._outline)


def _quantization(quant: Quantization) -> str:
    if quant.block:
        return f"with scales for blocks of {quant.block} on axis {quant.axis}"
    return "with one scale" if quant.axis is None else f"with scales on axis {quant.axis}"
