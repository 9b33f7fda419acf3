"""The bounded cache of kernels behind `uk.exp(x)`."""

import functools
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ukernel.core.arrays import PYTHON_NUMBERS
from ukernel.core.quantization import Quantization
from ukernel.registry.policy import Policy
from ukernel.runtime.kernel import Kernel

if TYPE_CHECKING:
    from ukernel.runtime.operator import Operator

_KERNELS_KEPT = 256
_KERNELS_WITH_ARRAYS_KEPT = 32  # weights can be megabytes each
_ARRAYS = frozenset({np.ndarray, list})
_PLAIN = frozenset({str, int, bool, type(None), Quantization})

#: For each operator called without parameters: the policy, table version and cheap call last used.
recent: dict[object, tuple[Policy, int, Any]] = {}


class _Uncacheable(Exception):
    pass


def clear_cache() -> None:
    """Drop the kernels, and so the tables, that one-shot calls have kept."""
    _slot.cache_clear()
    _slot_with_arrays.cache_clear()
    recent.clear()


def remember(operator: object, policy: Policy, version: int, kernel: Kernel) -> None:
    """Have the operator's next call try this kernel first."""
    if len(recent) >= _KERNELS_KEPT:  # programs can make operators without end
        recent.clear()
    recent[operator] = policy, version, kernel.execution.attempt


def kernel_for(
    operator: "Operator[...]",
    inputs: Sequence[Any],
    out: Any,
    pin: str | None,
    params: Mapping[str, Any],
    context: Hashable,
) -> Kernel:
    """A kernel for these arguments, configured now or by an earlier call in the same `context`."""
    try:
        outputs = out if isinstance(out, tuple) else () if out is None else (out,)
        key = [operator, context, len(inputs), *map(_layout, inputs), *map(_layout, outputs)]
        has_arrays = False
        if params or pin is not None:
            key += frozen(pin), *params, *map(frozen, params.values())
            has_arrays = not _ARRAYS.isdisjoint(map(type, params.values()))
        slot = (_slot_with_arrays if has_arrays else _slot)(tuple(key))
    except _Uncacheable:
        slot = []
    if not slot:
        slot[:] = [operator.configure(*inputs, out=out, kernel=pin, **params)]
    return slot[0]


def frozen(value: Any) -> object:
    """A key that is equal only for parameters that no operator could tell apart."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, type | np.dtype):
        return kind, value
    if kind is float:
        return struct.pack("d", value)  # keeps -0.0 from 0.0, and lets NaN equal itself
    if kind in (tuple, list):
        return kind, *map(frozen, value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    raise _Uncacheable


def _layout(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.c_contiguous
    if type(value) in PYTHON_NUMBERS:
        return type(value)
    raise _Uncacheable


@functools.lru_cache(_KERNELS_KEPT)
def _slot(key: Hashable) -> list[Kernel]:
    return []


@functools.lru_cache(_KERNELS_WITH_ARRAYS_KEPT)
def _slot_with_arrays(key: Hashable) -> list[Kernel]:
    return []
