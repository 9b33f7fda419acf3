"""What two problems must share for a measurement of one to say something of the other.

A problem and a CPU are each reduced to an outline of plain data, and two are alike if their
outlines are equal. Profiles store the outlines, so a change to them leaves users' entries unused.
"""

import math
import sys
from typing import TypeAlias, TypedDict, cast

import numpy as np

from ukernel.core.cpu import Cpu
from ukernel.core.parameters import outlined
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.selectors.values import comparable

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"

_MAX_LIST_LENGTH = 8  # a longer list is data, and not a setting
_MAX_LIST_DEPTH = 3

# The features that identify a CPU. An implementation's own selector covers any other that it needs.
_IDENTIFYING = """
    sse2 ssse3 sse4_1 sse4_2 avx f16c fma avx2 avx512f avx512bw avx512dq avx512vl avx512vnni
    avx512vbmi avx512bf16 avx512fp16 neon fp16 dotprod i8mm bf16 sve sve2
"""
_SEEN_ONLY_ON_LINUX = ("avx512bf16", "avx512fp16")  # by 0.2.0


class CpuOutline(TypedDict):
    """A CPU, with only the features that identify it."""

    name: str
    arch: str
    features: list[str]


class ProblemOutline(TypedDict):
    """A problem without its sizes, scales and data."""

    inputs: list[str]
    outputs: list[str]
    params: dict[str, Json]


def outline_of_cpu(cpu: Cpu) -> CpuOutline:
    """The CPU, as a profile stores it."""
    features = sorted(cpu.features.intersection(_IDENTIFYING.split()))
    return {"name": cpu.name, "arch": cpu.arch, "features": features}


def is_the_same_cpu(stored: CpuOutline, cpu: Cpu) -> bool:
    """Whether an outline is this CPU's, as this release or 0.2.0 would write it."""
    features = outline_of_cpu(cpu)["features"]
    old_name, old_features = cpu.name, features
    if cpu.arch in ("aarch64", "arm"):  # 0.2.0 had only py-cpuinfo's name, which is mostly empty
        old_name = cpu.name.partition("; ")[2]
    if sys.platform != "linux":
        old_features = [name for name in features if name not in _SEEN_ONLY_ON_LINUX]
    return (
        stored["arch"] == cpu.arch
        and stored["name"] in (cpu.name, old_name)
        and stored["features"] in (features, old_features)
    )


def outline_of_problem(problem: Problem, is_elementwise: bool) -> ProblemOutline:
    """The problem, as a profile stores it."""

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

    params = outlined(problem.params)
    return {
        "inputs": list(map(operand, problem.inputs)),
        "outputs": list(map(operand, problem.outputs)),
        "params": {name: outline_of_value(value) for name, value in params.items()},
    }


def outline_of_value(value: object, depth: int = 0) -> Json:
    """A parameter as JSON can hold it: a setting by its value, and anything else by its kind."""
    setting = comparable(value)
    if isinstance(setting, float) and not math.isfinite(setting):
        return {"float": str(setting)}
    if setting is None or type(setting) in (bool, int, float, str):
        return cast("Json", setting)
    is_shallow = depth < _MAX_LIST_DEPTH
    if is_shallow and isinstance(setting, list | tuple) and len(setting) <= _MAX_LIST_LENGTH:
        return [outline_of_value(item, depth + 1) for item in setting]
    if isinstance(setting, Quantization):
        return {"quantization": _quantization(setting)}
    if isinstance(setting, np.ndarray):
        return {"array": f"{setting.dtype.name}{list(setting.shape)}"}
    if isinstance(name := getattr(setting, "__qualname__", None), str):
        return {"name": name}
    return {"class": type(setting).__qualname__}


class Outlined:
    """An object that is equal to every value that has this outline."""

    def __init__(self, outline: Json) -> None:
        self._outline = outline

    def __eq__(self, value: object) -> bool:
        return outline_of_value(value) == self._outline


def _quantization(quant: Quantization) -> str:
    if quant.block:
        return f"with scales for blocks of {quant.block} on axis {quant.axis}"
    return "with one scale" if quant.axis is None else f"with scales on axis {quant.axis}"
