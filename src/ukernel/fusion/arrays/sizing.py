"""All that follows for a step from its operands' dtypes, shapes and layouts.

A function runs at every one-shot call, so this is remembered: a step that has been seen before
costs the tracer one look-up.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ukernel.core.errors import ValidationError, is_an_interruption, summary
from ukernel.core.tensor_info import Shape
from ukernel.fusion.arrays.values import Lazy, is_in_c_order, strides_of
from ukernel.fusion.graph.calls import Options, Order, Rule, TypedCall, sample_for

_MAX_KEPT = 4096
_Kept = TypeVar("_Kept")


@dataclass(frozen=True, slots=True)
class SizedCall:
    """A typed call on particular arrays. `shape` and `order` are its result's."""

    call: TypedCall
    shape: Shape
    order: Order
    #: The bytes of its largest array, or infinity if an operand is pending.
    nbytes: float
    #: The nanoseconds that fusing it gains over NumPy, if its result need not be stored.
    saving: float


#: By the key that `Tracer.apply` makes. For a call that is not a step, it has the reason.
SIZED_CALLS: dict[Hashable, SizedCall | str] = {}
# The same by the operands' kinds alone, so that graphs of any size have one key.
_typed_calls: dict[Hashable, TypedCall | str] = {}


def learn(key: tuple[Any, ...], sources: Sequence[Any]) -> SizedCall | str:
    """The entry for a key that `SIZED_CALLS` lacks, which is then kept there."""
    rule, options, has_data, *described = key
    arrays = [x for x in sources if type(x) in (Lazy, np.ndarray)]
    # With no axis there is nothing to fuse, and Python's own rules for numbers apply.
    own = (x for x, how in zip(sources, described, strict=True) if _is_an_array(x, how))
    if not (any(x.shape for x in own) if has_data else arrays):
        return _kept(SIZED_CALLS, key, "")
    kinds = tuple(map(_kind_of, sources, described))
    call = _typed_calls.get((rule, options, kinds))
    if call is None:
        call = _kept(_typed_calls, (rule, options, kinds), _typed(rule, options, kinds, sources))
    return _kept(
        SIZED_CALLS, key, call if isinstance(call, str) else _sized(call, arrays, has_data)
    )


def _is_an_array(source: object, description: Any) -> bool:
    """Whether the function has it as an array, and not as a list or a number."""
    return type(source) is Lazy or (type(source) is np.ndarray and description[-1] is not list)


def _kind_of(source: object, description: Hashable) -> Hashable:
    if type(source) is np.ndarray:
        return source.dtype, source.ndim
    return source.kind if type(source) is Lazy else description


def _typed(
    rule: Rule, options: Options, kinds: Sequence[Hashable], sources: Sequence[Any]
) -> TypedCall | str:
    try:
        call = TypedCall(rule, options, list(map(sample_for, kinds, sources, range(len(kinds)))))
    except ValidationError as error:
        return str(error).partition("\n")[0]
    except Exception as error:  # NumPy's own call will raise it, if it is an error there too
        if is_an_interruption(error):
            raise
        return f"the function raises {summary(error)}"
    # NumPy keeps another byte order in some results, and not in others.
    call.has_body &= all(x.dtype.isnative for x in sources if type(x) is np.ndarray)
    return call


def _sized(call: TypedCall, arrays: Sequence[Any], has_data: bool) -> SizedCall | str:
    try:
        shape, size, saving = call.extent([x.shape for x in arrays])
    except ValidationError as error:
        return str(error)
    if not has_data:
        return SizedCall(call, shape, None, math.inf, saving)
    if not call.has_body:
        return "it has no vector body"
    if not size:
        return ""
    is_in_order = len(shape) < 2 or (call.keeps_c_order and all(map(is_in_c_order, arrays)))
    order = None if is_in_order else call.order(list(map(strides_of, arrays)))
    of_operands = [math.inf if type(x) is Lazy else x.nbytes for x in arrays]
    return SizedCall(call, shape, order, max(size * call.dtype.itemsize, *of_operands), saving)


def _kept(cache: dict[Hashable, _Kept], key: Hashable, value: _Kept) -> _Kept:
    if len(cache) >= _MAX_KEPT:
        cache.clear()
    cache[key] = value
    return value
