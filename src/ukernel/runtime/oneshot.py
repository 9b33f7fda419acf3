"""The bounded caches behind `uk.exp(x)`: records for the cheap call, and kernels for the rest."""

import contextlib
import dataclasses
import functools
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.numbers import Numbers
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.native.entry import Entry
from ukernel.native.recording import Recording
from ukernel.registry.selectable import Selectable
from ukernel.registry.selection import Selection
from ukernel.runtime.definition import Definition, model_among
from ukernel.runtime.execution import Infos, Scope
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.runners import NotRecordable

_KEPT = 256
_KERNELS_WITH_ARRAYS_KEPT = 32  # weights can be megabytes each
_PLAIN = frozenset({str, int, bool, type(None), Quantization})

#: By operator, policy, the table's version and parameters.
entries: dict[Hashable, Entry] = {}
#: For each operator, the policy and version under which it was last called, and its plain entry.
recent: dict[object, tuple[object, int, Callable[..., Any]]] = {}


class Uncacheable(Exception):
    """A parameter is of a kind whose equality cannot be trusted."""


@dataclasses.dataclass
class Choice:
    """A kernel, and the selection that led to it."""

    kernel: Kernel
    selection: Selection
    was_used: bool = False
    defies_recording: bool = False

    def is_worth_recording(self, inputs: Sequence[Any], outputs: Sequence[Array]) -> bool:
        """A record that serves only one shape is made when that shape comes again."""
        row, is_volatile = self.selection.chosen(), self.selection.recheck is not None
        may_recur = self.was_used or row.any_size
        is_hopeless = is_volatile or self.defies_recording
        return may_recur and not is_hopeless and self.kernel.execution.can_record(inputs, outputs)

    def stands(self) -> bool:
        """Whether selecting again would give the same row."""
        recheck = self.selection.recheck
        return recheck is None or recheck()


def clear_cache() -> None:
    """Drop the kernels, and so the tables, that one-shot calls have kept."""
    _slot.cache_clear()
    _slot_with_arrays.cache_clear()
    entries.clear()
    recent.clear()


def add_entry(key: Hashable) -> None:
    """Make room for the records of calls with this key, dropping the oldest if need be."""
    if len(entries) >= _KEPT:
        with contextlib.suppress(RuntimeError, StopIteration):  # another thread is at it too
            entries.pop(next(iter(entries)), None)
        recent.clear()
    entries[key] = Entry()


def choice_for(key: Hashable, has_arrays: bool, choose: Callable[[], Choice]) -> Choice:
    """The choice for a call, made now or by an earlier one."""
    slot = (_slot_with_arrays if has_arrays else _slot)(key)
    if slot and (choice := slot[0]).stands():
        return choice
    slot[:] = [choice := choose()]
    return choice


def frozen(value: Any) -> object:
    """A key that is equal only for parameters that no operator could tell apart."""
    kind = type(value)
    if kind is str or value is None:
        return value
    if isinstance(value, Selectable):
        return value.as_key()
    if kind in _PLAIN or isinstance(value, type | np.dtype) or kind.__module__ == "torch":
        if hasattr(kind, "shape") and not isinstance(value, np.dtype):
            raise Uncacheable
        return kind, value
    if kind is float:
        return struct.pack("d", value)  # keeps -0.0 from 0.0, and lets NaN equal itself
    if kind in (tuple, list):
        return kind, *map(frozen, value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    raise Uncacheable


def layout(value: Array | Numbers) -> object:
    """What selection can tell of an operand."""
    if isinstance(value, Numbers):
        return value.kinds, value.shape
    return value.dtype, value.shape, value.flags.c_contiguous


def scope_for(
    choice: Choice,
    definition: Definition,
    select: Callable[[Problem], Selection],
    quant: Quantization | None,
) -> Scope:
    """The calls that may share this choice. `quant` is the one that is passed as two numbers."""
    problem, row = choice.selection.problem, choice.selection.chosen()

    def outputs_for(inputs: Infos, out: Infos) -> Infos:
        if not row.any_size:
            return problem.outputs
        outputs = definition.outputs(inputs, out, problem.params)
        again = select(dataclasses.replace(problem, inputs=tuple(inputs), outputs=outputs))
        if again.row is not row or again.recheck is not None:
            raise NotRecordable
        return outputs

    def add_arguments(recording: Recording) -> None:
        if quant is not None:
            _add_quantization(recording, choice, quant)

    return Scope(outputs_for, row.any_size, _narrower(definition, problem), add_arguments)


def _narrower(definition: Definition, problem: Problem) -> Mapping[int, Sequence[str]]:
    """For each number that was given a wider dtype, those that were tried first."""
    weak = {k: info.dtype_name for k, info in enumerate(problem.inputs) if info.weak}
    model = model_among(info for info in problem.inputs if not info.weak)
    if not weak or model is None or definition.widens is None:
        return {}
    tried = [model.dtype_name, *definition.widens(model, problem.params)]
    return {k: tried[: tried.index(name)] for k, name in weak.items()}


def _add_quantization(recording: Recording, choice: Choice, quant: Quantization) -> None:
    """Any scale and zero point, if the row takes them as data. Otherwise only these."""
    scales: Any = quant.scale, quant.scale
    zero_points: Any = quant.zero_point, quant.zero_point
    is_data = getattr(choice.kernel.execution.prepared, "data_is_quantization", False)
    is_data = is_data and not choice.selection.reads_parameter("quant")
    if is_data:
        codes = next(x for x in choice.kernel.problem.operands if x.dtype_name in dtypes.CODES)
        scales, zero_points = (2.0**-126, 2.0**127), dtypes.limits(codes.dtype_name)
    scale = recording.number(float, np.dtype(np.float32), *scales)
    recording.number(int, np.dtype(np.float32), *zero_points)
    recording.quantization = scale.address if is_data else None


@functools.lru_cache(_KEPT)
def _slot(key: Hashable) -> list[Choice]:
    return []


@functools.lru_cache(_KERNELS_WITH_ARRAYS_KEPT)
def _slot_with_arrays(key: Hashable) -> list[Choice]:
    return []
