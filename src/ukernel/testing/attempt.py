"""Runs one trial on one row, and says what went wrong."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError, summary
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.rows import REFERENCE
from ukernel.runtime.operator import Operator
from ukernel.testing.memory import Guarded
from ukernel.testing.trials import Trial
from ukernel.testing.values import disagreement, ordinary


class NotForThisRow(Exception):
    """The row does not claim this trial."""


@dataclasses.dataclass(frozen=True)
class Fault:
    """What went wrong, and where in the output if that is known."""

    what: str
    trial: Trial
    index: tuple[int, ...] | None = None


def smallest_fault(operator: Operator[...], row: str, trial: Trial) -> Fault | None:
    """The trial's fault, if any, on the one wrong element alone if that is enough to show it."""
    fault = _fault(operator, row, trial)
    if fault is None or fault.index is None or not operator.elementwise:
        return fault
    alone = [x[fault.index].reshape(1) for x in np.broadcast_arrays(*trial.inputs)]
    try:
        return _fault(operator, row, dataclasses.replace(trial, inputs=alone)) or fault
    except (NotForThisRow, ValidationError):
        return fault


def _fault(operator: Operator[...], row: str, trial: Trial) -> Fault | None:
    inputs = [Guarded(x.shape, x.dtype, trial.layout) for x in trial.inputs]
    for guarded, x in zip(inputs, trial.inputs, strict=True):
        guarded.array[...] = x
    arrays = [guarded.array for guarded in inputs]
    infos, keywords = trial.arguments(arrays)
    try:
        reference = operator.configure(*infos, kernel=REFERENCE, **keywords)
    except ValidationError as error:
        raise NotForThisRow(str(error)) from None
    outputs = _outputs(trial, inputs, reference.outputs)
    out = tuple(guarded.array for guarded in outputs)
    keywords["out"] = tuple(map(TensorInfo.of, out, (info.quant for info in reference.outputs)))
    if not (status := operator.validate(*infos, kernel=row, **keywords)):
        raise NotForThisRow(status.reason.splitlines()[-1].partition("): ")[2])

    try:
        expected = reference.run(*trial.inputs)
    except Exception as error:
        return Fault(f"the reference raised {summary(error)}", trial)
    try:
        kernel = operator.configure(*infos, kernel=row, **keywords)
        for window in (
            kernel.window(*arrays).split(trial.windows)[::-1] if trial.windows else [None]
        ):
            kernel.run(*arrays, out=out, window=window)
    except Exception as error:
        return Fault(f"raised {summary(error)}", trial)

    accuracy = operator.definition.accuracy(reference.problem)
    for given, wanted in zip(out, expected if len(out) > 1 else [expected], strict=True):
        wrong = disagreement(given, wanted, accuracy, *trial.inputs)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            found = f"gave {given[at]} at {list(at)}, where the reference has {wanted[at]}"
            return Fault(f"{found} ({wrong.sum()} of {wrong.size} elements are wrong)", trial, at)
    for k, (array, original) in enumerate(zip(arrays, trial.inputs, strict=True)):
        if k != trial.in_place and array.tobytes() != original.tobytes():
            return Fault(f"changed input {k}", trial)
    if any(guarded.was_written_around() for guarded in (*inputs, *outputs)):
        return Fault("wrote outside its arrays", trial)
    return None


def _outputs(trial: Trial, inputs: Sequence[Guarded], infos: Sequence[Any]) -> list[Guarded]:
    """Outputs that are already full of other values, as a reused buffer would be."""
    outputs = [Guarded(info.shape, info.dtype, trial.layout) for info in infos]
    for guarded in outputs:
        stale: Array = ordinary(np.random.default_rng(1), guarded.array.dtype, (61,))
        guarded.array[...] = np.resize(stale, guarded.array.shape)
    if trial.in_place is not None:
        shared, first = inputs[trial.in_place].array, outputs[0].array
        if (shared.shape, shared.dtype) != (first.shape, first.dtype):
            raise NotForThisRow("the output cannot be that input")
        outputs[0] = inputs[trial.in_place]
    return outputs
