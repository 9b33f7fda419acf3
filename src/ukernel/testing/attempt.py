"""Runs trials on one row, and says what went wrong."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.errors import ValidationError, summary
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.rows import REFERENCE
from ukernel.runtime.cases import Accuracy
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.operator import Operator
from ukernel.testing.memory import Guarded
from ukernel.testing.trials import Trial
from ukernel.testing.values import disagreement, ordinary


class NotForThisRow(Exception):
    """The row does not claim this trial."""


@dataclass(frozen=True)
class Fault:
    """What went wrong, and where in the output if that is known."""

    what: str
    trial: Trial
    index: tuple[int, ...] | None = None


class Examiner:
    """Tries one row, in this process."""

    def __init__(self, operator: Operator[...], row: str) -> None:
        self._operator, self._row = operator, row
        self._latest: Kernel | None = None  # keeps the row's tables alive for the next trial

    def smallest_fault(self, trial: Trial) -> Fault | None:
        """The trial's fault, if any, on one element alone if that is enough to show it."""
        fault = self.fault(trial)
        if fault is None or not fault.index or not self._operator.elementwise:
            return fault
        element = tuple(slice(k, k + 1) for k in fault.index)
        alone = [x[element] for x in np.broadcast_arrays(*trial.inputs)]
        try:
            return self.fault(replace(trial, inputs=alone)) or fault
        except NotForThisRow:
            return fault

    def fault(self, trial: Trial) -> Fault | None:
        """What the row does wrong in this trial, if anything."""
        inputs = [Guarded(x.shape, x.dtype, trial.layout) for x in trial.inputs]
        arrays = [guarded.array for guarded in inputs]
        for array, x in zip(arrays, trial.inputs, strict=True):
            array[...] = x
        infos, configure = trial.infos(arrays), self._operator.configure
        try:
            reference = configure(*infos, kernel=REFERENCE, **trial.keywords)
        except ValidationError as error:
            raise NotForThisRow(str(error)) from None
        outputs = _outputs(trial, inputs, reference.outputs)
        out = tuple(guarded.array for guarded in outputs)
        described = tuple(map(TensorInfo.of, out, (info.quant for info in reference.outputs)))
        try:
            self._latest = kernel = configure(
                *infos, kernel=self._row, **{**trial.keywords, "out": described}
            )
        except ValidationError as error:
            raise NotForThisRow(str(error).rpartition("\n")[2].partition("): ")[2]) from None
        except Exception as error:
            return Fault(f"raised {summary(error)}", trial)

        try:
            expected = reference.run(*trial.inputs)
        except Exception as error:
            return Fault(f"takes a problem on which the reference raises {summary(error)}", trial)
        try:
            if not trial.windows:
                kernel.run(*arrays, out=out)
            elif strayed := _run_in_windows(kernel, arrays, out, trial.windows):
                return Fault(strayed, trial)
        except Exception as error:
            return Fault(f"raised {summary(error)}", trial)

        accuracy = self._operator.definition.accuracy(reference.problem)
        if fault := wrong_result(out, expected, accuracy, trial):
            return fault
        for k, (array, original) in enumerate(zip(arrays, trial.inputs, strict=True)):
            if k != trial.in_place and array.tobytes() != original.tobytes():
                return Fault(f"changed input {k}", trial)
        if any(guarded.was_written_around() for guarded in (*inputs, *outputs)):
            return Fault("wrote outside its arrays", trial)
        return None


def wrong_result(
    out: Sequence[Array], expected: Array | tuple[Array, ...], accuracy: Accuracy, trial: Trial
) -> Fault | None:
    """The first element of the outputs that is too far from what the reference returned."""
    results = expected if isinstance(expected, tuple) else (expected,)
    for position, (given, wanted) in enumerate(zip(out, results, strict=True)):
        wrong = disagreement(given, wanted, accuracy, *trial.inputs)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            where = f"{list(at)} of output {position}" if len(out) > 1 else list(at)
            tally = f"{wrong.sum()} of {wrong.size} elements wrong"
            what = f"gave {given[at]!s} at {where}, where the reference has {wanted[at]!s}"
            return Fault(f"{what} ({tally})", trial, at)
    return None


def prefill(out: Array) -> None:
    """Fill an output with other values, as a reused buffer would be."""
    if out.size:  # `flat` takes at most 32 axes
        out.squeeze().flat[:] = _stale(out.dtype)  # repeated as often as it takes


def _run_in_windows(kernel: Kernel, arrays: list[Array], out: tuple[Array, ...], parts: int) -> str:
    """Run the parts, last first. Returns a complaint if one writes to another's elements."""
    for window in reversed(kernel.window(*arrays).split(parts)):
        allowed = out[0].copy()
        kernel.run(*arrays, out=out, window=window)
        allowed[window.slices] = out[0][window.slices]
        if allowed.tobytes() != out[0].tobytes():
            return f"wrote outside the window {window.bounds}"
    return ""


def _outputs(trial: Trial, inputs: Sequence[Guarded], infos: Sequence[TensorInfo]) -> list[Guarded]:
    outputs = [Guarded(info.shape, info.dtype, trial.layout) for info in infos]  # type: ignore[arg-type]
    for guarded in outputs:
        prefill(guarded.array)
    if trial.in_place is not None:
        shared, first = inputs[trial.in_place].array, outputs[0].array
        if (shared.shape, shared.dtype) != (first.shape, first.dtype):
            raise NotForThisRow("the output cannot be that input")
        outputs[0] = inputs[trial.in_place]
    return outputs


@functools.cache
def _stale(dtype: DType) -> Array:
    return ordinary(np.random.default_rng(1), dtype, (61,))
