"""What an operator keeps between calls such as `uk.exp(x)`.

Each operator has one `Calls`, which is freed with it. A call goes through three steps:

1. Its key, which is the policy and its parameters, leads to records. One that fits the arrays runs
   in generated code. A record owns the code and tables that it uses.
2. Failing that, a kernel that was configured for the same key and layouts runs, and is recorded.
3. Failing that, one is configured.

The oldest keys and kernels make way for new ones, and `uk.clear_cache` drops them all.
"""

import contextlib
import dataclasses
import struct
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array, DType
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import Numbers, plain_range
from ukernel.registry.selectable import Selectable
from ukernel.registry.selection import Selection
from ukernel.runtime.compiler import new_fast_path
from ukernel.runtime.definition import Definition, model_among
from ukernel.runtime.fast_path import FastPath, NoFastPath, Recording, Run
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.prepared import NativeLoop
from ukernel.runtime.runners import NotRecordable
from ukernel.runtime.tracing import Infos, Scope

_KEPT = 256
_KEPT_WITH_ARRAYS = 32  # weights can be megabytes each
_LONGEST_PLAIN_TUPLE = 256  # a longer one is an array in all but name
_NORMAL_SCALES = 2.0**-126, 2.0**127
_PLAIN = frozenset({str, int, bool, type(None), Quantization})

#: How a number is passed to generated code: its dtype, and its lowest and highest value.
_NumberSlot: TypeAlias = tuple[DType, float, float]

_all_calls: "weakref.WeakSet[Calls]" = weakref.WeakSet()


class Uncacheable(Exception):
    """A parameter is of a kind whose equality cannot be trusted."""


@dataclasses.dataclass(eq=False)
class KeptKernel:
    """A kernel, and the selection that led to it. `serves` describes the calls that it is for."""

    kernel: Kernel
    selection: Selection
    serves: object = None
    was_used: bool = False
    defies_recording: bool = False

    def __post_init__(self) -> None:
        #: `None`, or a function that asks again the predicates which had a say.
        self.recheck = self.selection.recheck

    def is_worth_recording(self, inputs: Sequence[object], outputs: Sequence[Array]) -> bool:
        """A record that serves only one shape is made when that shape comes again."""
        may_recur = self.was_used or self.selection.chosen().any_size
        is_hopeless = self.recheck is not None or self.defies_recording
        return may_recur and not is_hopeless and self.kernel.execution.can_record(inputs, outputs)


class Calls:
    """One operator's records and kernels. Threads share it with no lock, so lists are replaced."""

    def __init__(self) -> None:
        self.clear()
        _all_calls.add(self)

    def clear(self) -> None:
        self.records: dict[Hashable, FastPath] = {}
        #: The policy and the table's version at the last call with no keywords, and its `attempt`.
        self.latest: tuple[object, int, Run] = None, 0, NoFastPath().attempt
        self._choices: list[KeptKernel] = []
        self._keys_with_arrays: list[Hashable] = []

    def make_room_for(self, key: Hashable) -> None:
        """Calls with this key are recorded from the next one on."""
        if len(self.records) >= _KEPT:
            with contextlib.suppress(RuntimeError, StopIteration):  # another thread is at it too
                self.records.pop(next(iter(self.records)), None)
        if _holds_arrays(key):
            keys = [key, *self._keys_with_arrays]
            self._keys_with_arrays = keys[:_KEPT_WITH_ARRAYS]
            for oldest in keys[_KEPT_WITH_ARRAYS:]:
                self.records.pop(oldest, None)
        self.records[key] = new_fast_path()

    def choice_for(self, call: object) -> KeptKernel | None:
        """An earlier call's kernel, if selecting again would give the same implementation."""
        for choice in self._choices:
            if choice.serves == call:
                return choice if choice.recheck is None or choice.recheck() else None
        return None

    def keep(self, choice: KeptKernel, call: object, has_arrays: bool = False) -> None:
        """Keep a kernel for calls like this. Few are kept if it `has_arrays`, or the call does.

        `call` is compared and never hashed, so an array in it costs little if it differs.
        """
        choice.serves = call
        others = [other for other in self._choices if other.serves != call]
        limit = _KEPT_WITH_ARRAYS if has_arrays or _holds_arrays(call) else _KEPT
        self._choices = [choice, *others[: limit - 1]]


def _holds_arrays(value: object) -> bool:
    """Whether a key, or a call's description, has an array or a list among its `frozen` parts."""
    if type(value) is Quantization:
        return value.axis is not None
    if type(value) is tuple or type(value) is list:
        return len(value) > _LONGEST_PLAIN_TUPLE or any(map(_holds_arrays, value))
    return value is np.ndarray or value is list


def clear_cache() -> None:
    """Drop the kernels, and so the tables, that one-shot calls have kept."""
    for calls in list(_all_calls):
        calls.clear()


def frozen(value: object) -> object:
    """A hashable form of a parameter, which is equal only if no operator can tell two apart."""
    kind = type(value)
    if kind is str or value is None:
        return value
    if kind is float:
        return struct.pack("d", value)  # keeps -0.0 from 0.0, and lets NaN equal itself
    if isinstance(value, Selectable):
        return value.as_key()
    if kind in _PLAIN or isinstance(value, type | np.dtype) or kind.__module__ == "torch":
        if hasattr(kind, "shape") and not isinstance(value, np.dtype):
            raise Uncacheable
        return kind, value
    if type(value) is tuple or type(value) is list:
        return kind, *map(frozen, value)
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    raise Uncacheable


def layout(value: Array | Numbers) -> object:
    """What selection can tell of an operand."""
    if type(value) is Numbers:
        return value.kinds, value.shape
    return value.dtype, value.shape, value.flags.c_contiguous  # type: ignore[union-attr]


def scope_for(
    choice: KeptKernel,
    definition: Definition,
    select: Callable[[Problem], Selection],
    passed: Sequence[object],
) -> Scope:
    """The calls that may share this kernel. Some parameters are `passed` as numbers."""
    numbers = cast("Sequence[float]", passed)
    problem, implementation = choice.selection.problem, choice.selection.chosen()

    def outputs_for(inputs: Infos, out: Infos) -> Infos:
        if not implementation.any_size:
            return problem.outputs
        outputs = definition.outputs(inputs, out, problem.params)
        again = select(dataclasses.replace(problem, inputs=tuple(inputs), outputs=outputs))
        if again.implementation is not implementation or again.recheck is not None:
            raise NotRecordable
        return outputs

    def add_arguments(recording: Recording) -> None:
        if as_data := numbers and _as_data(choice, numbers):
            places = [
                recording.number(type(x), *how) for x, how in zip(numbers, as_data, strict=True)
            ]
            recording.numbers = places[0].address
            return
        for number in numbers:
            recording.number(type(number), np.dtype(np.float64), number, number)

    return Scope(
        outputs_for, implementation.any_size, _narrower(definition, problem), add_arguments
    )


def _as_data(choice: KeptKernel, numbers: Sequence[float]) -> list[_NumberSlot]:
    """A dtype and a range for each number, if the kernel would serve for any in those ranges."""
    loop, problem = choice.kernel.execution.prepared, choice.kernel.problem
    if type(loop) is not NativeLoop:
        return []
    quantizations = [name for name, x in problem.params.items() if type(x) is Quantization]
    if any(map(choice.selection.reads_parameter, quantizations or problem.params)):
        return []
    if quantizations:
        if not loop.data_is_quantization:
            return []
        codes = next(x.dtype_name for x in problem.operands if x.dtype_name in dtypes.CODES)
        float32 = np.dtype(np.float32)
        return [(float32, *_NORMAL_SCALES), (float32, *dtypes.limits(codes))]
    if not loop.data_is_parameters:
        return []
    info = TensorInfo((), loop.data_is_parameters)
    infinities = (np.inf, -np.inf) if info.dtype_name in dtypes.FLOATS else ()
    ranges = [(x, x) if x in infinities else plain_range(x, info) for x in numbers]
    return [(info.dtype, *each) for each in ranges if each] if all(ranges) else []


def _narrower(definition: Definition, problem: Problem) -> Mapping[int, Sequence[str]]:
    """For each number that was given a wider dtype, those that were tried first."""
    weak = {k: info.dtype_name for k, info in enumerate(problem.inputs) if info.weak}
    model = model_among(info for info in problem.inputs if not info.weak)
    if not weak or model is None or definition.widens is None:
        return {}
    tried = [model.dtype_name, *definition.widens(model, problem.params)]
    return {k: tried[: tried.index(name)] for k, name in weak.items()}
