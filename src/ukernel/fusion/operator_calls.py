"""Calls of ukernel's own operators on stand-ins."""

from collections.abc import Sequence
from typing import Any

from ukernel.core.numbers import Numbers
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion import meanings
from ukernel.fusion.arguments import Argument, settled
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.nodes import Node, Operand
from ukernel.runtime import oneshot
from ukernel.runtime.operator import Operator, Symbolic

_MAY_BE_LISTS = frozenset({list, tuple, Argument})


def traced(
    trace: Any, function: Operator[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
) -> Any:
    """The stand-in for the call's result."""
    keywords = ()
    if kw or out is not None or len(args) != function.signature.plain_count:
        args, keywords = _inputs_and_keywords(function, args, out, kw)
    if _MAY_BE_LISTS.isdisjoint(map(type, args)):
        return trace.step(_operator_call, function, keywords, *map(trace.operand, args))
    operands = _with_lists(trace, function, args, keywords)
    return trace.step(_operator_call, function, keywords, *operands)


class _Keywords(tuple[Any, ...]):
    """An operator's keywords as a key, with the `values` themselves."""

    values: dict[str, Any]


def _inputs_and_keywords(
    function: Operator[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
) -> tuple[Sequence[Any], Any]:
    if len(args) != function.signature.plain_count:
        args, kw = function.signature.split(args, kw)
    if kw.get("kernel") is not None or not (out is None or type(out) is TensorInfo):
        raise cannot_fuse(function.name, "in a chain it takes no kernel=, and no array as out=")
    values = {name: settled(value) for name, value in kw.items() if name != "kernel"}
    if any(isinstance(value, Symbolic) for value in values.values()):
        raise cannot_fuse(function.name, "its parameters cannot be computed from the arrays")
    try:
        keywords = _Keywords((out, *values, *map(oneshot.frozen, values.values())))
    except oneshot.Uncacheable:
        keywords = _Keywords([object()])
    keywords.values = values | {"out": out}
    return args, keywords


def _with_lists(trace: Any, function: Operator[..., Any], args: Any, keywords: Any) -> Any:
    """The operands, where a list may take the dtype of the array beside it."""

    def described(value: Any) -> Any:
        if isinstance(value, Symbolic):
            return trace.operand(value).info
        return value.value if type(value) is Argument else value

    plain = list(map(described, args))
    are_lists = [type(x) in (list, tuple) and Numbers.of(settled(x)) is not None for x in plain]
    if not any(are_lists):
        return map(trace.operand, args)
    params = function.signature.defaults | (keywords.values if keywords else {})
    infos = function.definition.describe(settled(plain), params)
    return [
        trace.beside(value, info) if is_a_list else trace.operand(value)
        for value, info, is_a_list in zip(args, infos, are_lists, strict=True)
    ]


def _operator_call(function: Operator[..., Any], keywords: Any, *operands: Operand) -> Node:
    return meanings.operator_call(function, *operands, **(keywords.values if keywords else {}))
