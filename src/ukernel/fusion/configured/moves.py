"""The plans of a configured function's steps: other kernels, copies, gathers and numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ukernel import vector
from ukernel.codegen.targets import Target
from ukernel.core.sizes import Int
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import TensorInfo
from ukernel.planning.recording import PlanRecording
from ukernel.runtime.execution import Execution
from ukernel.runtime.tracing import described
from ukernel.vector.planner import Planner

_BYTES_PER_NANOSECOND = 8  # of rows that are gathered


@dataclass(frozen=True)
class KernelPlan:
    """Another kernel's plan. If it `packs`, that is given contiguous copies of its operands."""

    execution: Execution
    target: Target
    packs: bool = False

    def __call__(self, launch: PlanRecording, *arrays: Strided) -> None:
        tracer, count = self.execution.tracer, len(self.execution.problem.inputs)
        planner, inputs, given = Planner(launch, self.target), arrays[:count], arrays[count:]
        outputs_of(self.execution, inputs, given)  # for what its guards tell the plan
        outputs = list(given)
        if self.packs:
            inputs = tuple(x if x.is_contiguous else planner.packed(x) for x in inputs)
            outputs = [x if x.is_contiguous else planner.workspace_like(x) for x in given]
        launch.window = [(0, size) for size in outputs[0].shape]
        tracer.runner.record(launch, tracer.arranged(list(inputs), outputs))
        for written, out in zip(outputs, given, strict=True):
            if written is not out:
                planner.copy(written, out)


def outputs_of(
    execution: Execution, inputs: Sequence[Strided], given: Sequence[Strided]
) -> Sequence[TensorInfo]:
    """A kernel's outputs for these operands, by its own shape rule."""
    problem = execution.problem
    return execution.tracer.outputs_for(
        [described(info, x, None) for info, x in zip(problem.inputs, inputs, strict=True)],
        [described(info, x, None) for info, x in zip(problem.outputs, given, strict=False)],
    )


@dataclass(frozen=True)
class CopyPlan:
    """Copies an array to another of its shape and dtype."""

    target: Target

    def __call__(self, launch: PlanRecording, source: Strided, sink: Strided) -> None:
        Planner(launch, self.target).copy(source, sink)


@dataclass(frozen=True)
class SizePlan:
    """Stores a size in an array with no axes."""

    target: Target

    def __call__(self, launch: PlanRecording, size: Int, out: Strided) -> None:
        _store(Planner(launch, self.target), size, out.with_axes([None]))


@dataclass(frozen=True)
class GatherPlan:
    """Takes rows of a contiguous matrix, by a vector of indices."""

    target: Target

    def __call__(
        self, launch: PlanRecording, table: Strided, indices: Strided, out: Strided
    ) -> None:
        planner = Planner(launch, self.target)
        table, out = _as_bytes(table), _as_bytes(out)
        for part in planner.shares(indices.shape[0], out.size // _BYTES_PER_NANOSECOND):
            faults = planner.workspace("int64", 1)
            _gather_rows(planner, table, indices.sliced(0, *part), out.sliced(0, *part), faults)
            launch.check_indices(planner.read(faults) == 0)


def _as_bytes(x: Strided) -> Strided:
    rows, width = x.shape
    packed = Strided.packed(x.address, (rows, width * x.itemsize), np.uint8)
    return replace(packed, strides=(x.strides[0], 1))


@vector.routine
def _store(size: Any, out: Any) -> None:
    out[0] = size


@vector.routine
def _gather_rows(table: Any, indices: Any, out: Any, faults: Any, *, target: Target) -> None:
    faults[0] = vector.constant(0, "int64")
    for k in vector.loop(indices.shape[0]):
        index = indices[k].to("int64")
        row = vector.where(index < 0, index + table.shape[0], index)
        is_valid = (row >= 0) & (row < table.shape[0])
        with vector.when(~is_valid):
            faults[0] = vector.constant(1, "int64")
        with vector.when(is_valid):
            for span in vector.over(out.shape[1], target.width, 4):
                out[k, span] = table[row, span]
