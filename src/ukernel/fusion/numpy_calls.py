"""NumPy's functions and methods that are not ufuncs: from their arguments to their meanings.

Each of the `FUNCTIONS` takes the trace, and then what NumPy's own does.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.fusion import meanings
from ukernel.fusion.arguments import settled
from ukernel.fusion.errors import OUTSIDE, cannot_fuse, refused
from ukernel.fusion.nodes import Node
from ukernel.runtime.operator import Symbolic

product = refused("a matrix product", f"for rows, write (a * b).sum(-1); or {OUTSIDE}")


def into(out: Any, result: Any) -> Any:
    """The result, or else `out`, which then stands for it."""
    if out is None:
        return result
    if not issubclass(type(out), Symbolic):
        raise cannot_fuse("a write to a real array", "write y = y + x in place of y += x or out=y")
    return out.overwritten(result)


def _reducing(name: str, meaning: Callable[..., Node], *positional: str) -> Callable[..., Any]:
    """The method for a reduction, whose arguments may be given in this order."""
    known = inspect.signature(meaning).parameters

    def by_keyword(x: Node, options: tuple[tuple[str, Any], ...]) -> Node:
        for option, value in options:
            if option not in known and value is not None:
                raise cannot_fuse(f"{name} with {option}=", OUTSIDE)
        return meaning(x, **{option: value for option, value in options if option in known})

    def method(self: Any, *args: Any, **keywords: Any) -> Any:
        options = (*zip(positional, args, strict=False), *keywords.items())
        for option, value in options:
            if type(value) not in (int, bool) and value is not None:
                if isinstance(value, np.ndarray):
                    raise cannot_fuse(f"{name} with an array as {option}=", OUTSIDE)
                options = tuple((option, settled(value)) for option, value in options)
        return self.trace.step(by_keyword, self.node, options)

    return method


def clip(
    trace: Any, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any
) -> Any:
    """`np.clip`, whose bounds have two names each."""
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        raise cannot_fuse(f"np.clip with {next(iter(bounds))}=", OUTSIDE)
    operands = [None if x is None else trace.operand(x) for x in (a, low, high)]
    return into(out, trace.step(meanings.clip, *operands))


def _where(trace: Any, mask: Any, a: Any, b: Any) -> Any:
    return trace.step(meanings.where, trace.operand(mask), trace.operand(a), trace.operand(b))


def _full_like(trace: Any, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return trace.step(meanings.full_like, a.node, trace.operand(fill_value), dtype)


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    def function(trace: Any, a: Any, *args: Any, **keywords: Any) -> Any:
        if not isinstance(a, Symbolic):  # it is `out` that is traced
            a = trace.stand_in(trace.operand(np.asarray(a)))
        return method(a, *args, **keywords)

    return function


def _method(name: str) -> Callable[..., Any]:
    return _as_function(lambda a, *args, **keywords: getattr(a, name)(*args, **keywords))


def _result_type(trace: Any, *values: Any) -> Any:
    return np.result_type(
        *(trace.operand(x).dtype if isinstance(x, Symbolic) else settled(x) for x in values)
    )


#: The methods, from each one's meaning and the order of its arguments.
REDUCTIONS = {
    "sum": _reducing("sum", meanings.total, "axis", "dtype", "out", "keepdims", "initial", "where"),
    "mean": _reducing("mean", meanings.mean, "axis", "dtype", "out", "keepdims"),
    "var": _reducing("var", meanings.var, "axis", "dtype", "out", "ddof", "keepdims"),
    "std": _reducing("std", meanings.std, "axis", "dtype", "out", "ddof", "keepdims"),
    "max": _reducing("max", meanings.highest, "axis", "out", "keepdims", "initial", "where"),
    "min": _reducing("min", meanings.lowest, "axis", "out", "keepdims", "initial", "where"),
    "any": _reducing("any", meanings.any_of, "axis", "out", "keepdims"),
    "all": _reducing("all", meanings.all_of, "axis", "out", "keepdims"),
}
REDUCING_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: REDUCTIONS["sum"],
    np.maximum: REDUCTIONS["max"],
    np.minimum: REDUCTIONS["min"],
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _as_function(method) for name, method in REDUCTIONS.items()},
    np.amax: _as_function(REDUCTIONS["max"]),
    np.amin: _as_function(REDUCTIONS["min"]),
    np.linalg.norm: _as_function(_reducing("norm", meanings.norm, "ord", "axis", "keepdims")),
    np.round: _method("round"),
    np.around: _method("round"),
    np.astype: _method("astype"),
    np.copy: _method("copy"),
    np.where: _where,
    np.clip: clip,
    np.full_like: _full_like,
    np.zeros_like: lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    np.ones_like: lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    np.shape: lambda trace, a: a.shape,
    np.ndim: lambda trace, a: a.ndim,
    np.size: lambda trace, a, axis=None: a.size if axis is None else a.shape[axis],
    np.result_type: _result_type,
    np.iscomplexobj: lambda trace, x: x.dtype.kind == "c",
    **dict.fromkeys([np.dot, np.inner, np.vdot], product),
}
