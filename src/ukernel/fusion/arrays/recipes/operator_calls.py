"""Calls of ukernel's own operators, as steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.arrays.proxies import Pack, Proxy
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.configured.arguments import NumberProxy, pinned
from ukernel.fusion.graph import promotion
from ukernel.fusion.graph.calls import Rule
from ukernel.fusion.graph.nodes import Node, Operand
from ukernel.fusion.graph.steps import of_any_size
from ukernel.interop.numbers import Numbers
from ukernel.runtime import oneshot
from ukernel.runtime.operator import Operator

_MAY_BE_LISTS = frozenset({list, tuple, NumberProxy})


class _Keywords(tuple[Any, ...]):
    """An operator's keywords as a key, with the `values` themselves."""

    values: dict[str, Any]


def _build(*operands: Operand, function: Operator[..., Any], keywords: Any) -> Node:
    return promotion.operator_call(function, *operands, **(keywords.values if keywords else {}))


def _call_alone(*operands: Any, function: Operator[..., Any], keywords: Any) -> Any:
    return function(*operands, **(keywords.values if keywords else {}))


_CALL = Rule(_build, _call_alone, "C")


def step(
    trace: Tracer, function: Operator[..., Any], *args: Any, out: Any = None, **kw: Any
) -> Any:
    """The call's result, if the operator is elementwise or works along rows."""
    keywords: Any = ()
    is_described = type(out) is TensorInfo and not trace.has_data
    if function.cores is None or not (out is None or is_described):
        return NotImplemented
    try:
        if len(args) != function.signature.plain_count:
            args, kw = function.signature.split(args, kw)  # type: ignore[assignment]
        if kw.pop("kernel", None) is not None or {Proxy, Pack} & {*map(type, kw.values())}:
            return NotImplemented
        if kw or out is not None:
            values = {
                name: pinned(x.copy() if type(x) in (np.ndarray, list) else x)
                for name, x in kw.items()
            }
            keywords = _Keywords((out, *values, *map(oneshot.frozen, values.values())))
            keywords.values = values | {"out": out}
        if not _MAY_BE_LISTS.isdisjoint(map(type, args)):
            args = _with_lists(function, args, keywords)
    except (oneshot.Uncacheable, ValueError):
        return NotImplemented
    return trace.apply(_CALL, args, (("function", function), ("keywords", keywords)))


def _with_lists(function: Operator[..., Any], args: Sequence[Any], keywords: Any) -> Any:
    """The operands, where a list takes the dtype of the array beside it."""

    def described(x: Any) -> Any:
        if type(x) is Proxy:
            return (
                x.value.kind
                if type(x.value.kind) is TensorInfo
                else TensorInfo(x.value.shape, x.dtype)
            )
        return x.value if type(x) is NumberProxy else pinned(x)

    def beside(given: Any, plain: Any, info: TensorInfo) -> Any:
        if type(plain) not in (list, tuple) or (numbers := Numbers.of(plain)) is None:
            return given
        data = given if type(given) is NumberProxy else numbers.array(info)
        return Lazy.at_hand(data, info.shape, info.dtype, of_any_size(info) if info.weak else None)

    plain = list(map(described, args))
    params = function.signature.defaults | (keywords.values if keywords else {})
    return list(map(beside, args, plain, function.definition.describe(plain, params)))
