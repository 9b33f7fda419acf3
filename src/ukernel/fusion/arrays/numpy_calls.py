"""The table of steps: NumPy's functions and methods, from their arguments to their meanings.

A recipe takes the trace and then what NumPy's own function does. It gives `NotImplemented`, or
raises `TypeError`, for arguments that are left to NumPy.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.fusion.arrays import decompositions, views
from ukernel.fusion.arrays.decompositions import convert, on_a_source, ufunc_step
from ukernel.fusion.arrays.proxies import Pack, StandIn
from ukernel.fusion.arrays.trace import Trace
from ukernel.fusion.arrays.values import Value
from ukernel.fusion.graph import promotion, reductions
from ukernel.fusion.graph.calls import Rule
from ukernel.runtime.fast_path import placeholder

Recipe = Callable[..., Any]

_WHERE = Rule(promotion.where, np.where)
_CLIP = Rule(promotion.clip, np.clip)
_FILL = Rule(promotion.full_like, np.full_like, "like")
_NAN_TO_NUM = Rule(promotion.nan_to_num, np.nan_to_num, "like")
_SELECT = Rule(
    promotion.select, lambda *x: np.select(x[: len(x) // 2], x[len(x) // 2 : -1], x[-1]), "C"
)
_ROUNDINGS = {order: Rule(promotion.rounded, np.round, order) for order in ("K", "A")}


def ufunc(
    trace: Trace,
    function: np.ufunc,
    *args: Any,
    out: Any = None,
    dtype: Any = None,
    where: Any = True,
) -> Any:
    """A call of any ufunc of NumPy's or SciPy's."""
    inputs, outs = args[: function.nin], args[function.nin :] or getattr(out, "items", out)
    outs = [x for x in (outs if type(outs) is tuple else [outs]) if x is not None]
    if function is np.matmul and not outs and dtype is None:
        return decompositions.matmul(trace, *inputs)
    if function.signature or len(inputs) < function.nin or (function.nout > 1 and outs):
        return NotImplemented
    options = () if dtype is None else (("dtype", dtype),)
    if function.nout > 1:
        each = [
            ufunc_step(trace, function, inputs, (*options, ("output", k)))
            for k in range(function.nout)
        ]
        if any(x is NotImplemented for x in each):
            return NotImplemented
        return Pack(tuple(each)) if trace.has_data else tuple(each)
    if where is not True and not (outs and getattr(where, "dtype", None) == np.bool_):
        return NotImplemented
    result = ufunc_step(trace, function, inputs, options)
    return into(trace, outs[0], result, where) if outs else result


def into(trace: Trace, out: Any, result: Any, where: Any = True) -> Any:
    """`out`, once it has been given a step's result."""
    if out is None or result is NotImplemented:
        return result
    if type(out) not in (np.ndarray, StandIn) or not np.can_cast(
        result.dtype, out.dtype, "same_kind"
    ):
        return NotImplemented
    result = result if result.dtype == out.dtype else convert(trace, result, out.dtype)
    if where is not True and result is not NotImplemented:
        result = trace.apply(_WHERE, [where, result, out])
    if result is NotImplemented or _shape(result) != _shape(out):
        return NotImplemented
    if type(out) is StandIn and type(result) is StandIn and out.base is None and not out.has_views:
        old, new = out.value, result.value
        if old.array is None and new.array is None and not old.is_scalar:
            new.order, new.owner, old.owner, out.value = old.order, old.owner, None, new
            new.kind = old.kind
            return out
    if type(target := trace.target(out)) is not np.ndarray and trace.has_data:
        return NotImplemented
    trace.write(target, result, is_spent=True)
    return out


def _shape(x: Any) -> Any:
    return x.value.shape if type(x) is StandIn else x.shape


def _reducing(function: Any, meaning: Any, *names: str, order: Any = "K") -> Recipe:
    """For a reduction whose arguments, after the array and its axes, have this order."""
    step = Rule(functools.partial(reductions.reducing, meaning), function, order)

    def recipe(trace: Trace, a: Any, *args: Any, **keywords: Any) -> Any:
        if not (args or keywords):
            return trace.apply(step, [a])
        given = (*zip(names, args, strict=False), *keywords.items())
        options = [(name, x) for name, x in given if x is not None and x is not np._NoValue]
        return trace.apply(step, [a], tuple(options)) if len(args) <= len(names) else NotImplemented

    return recipe


def _position(function: Any, meaning: Any) -> Recipe:
    along_an_axis = _reducing(function, meaning, "axis", "out", order="C")

    def recipe(trace: Trace, a: Any, *args: Any, **keywords: Any) -> Any:
        is_flat = type(a) is np.ndarray and a.flags.c_contiguous and not (args or keywords)
        return along_an_axis(trace, a.ravel() if is_flat else a, *args, **keywords)

    return recipe


def _average(
    trace: Trace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Any:
    if weights is None:
        return REDUCTIONS["mean"](trace, a, axis, keepdims=keepdims)
    kinds = [x.dtype for x in (a, weights) if type(x) in (np.ndarray, StandIn)]
    if (
        len(kinds) < 2
        or not trace.has_data
        or np.result_type(*kinds).kind != "f"
        or kinds[0].kind != "f"
    ):
        return NotImplemented
    if weights.shape != a.shape:
        if (
            type(axis) is not int
            or not -a.ndim <= axis < a.ndim
            or weights.shape != (a.shape[axis],)
        ):
            return NotImplemented
        weights = trace.real(weights).reshape(
            [n if k == axis % a.ndim else 1 for k, n in enumerate(a.shape)]
        )
    total = functools.partial(
        REDUCTIONS["sum"], trace, axis=axis, dtype=np.result_type(*kinds), keepdims=keepdims
    )
    scale = trace.real(total(weights))
    if scale is NotImplemented or not scale.all():  # for which NumPy raises
        return NotImplemented
    return ufunc_step(
        trace, np.divide, [total(ufunc_step(trace, np.multiply, [a, weights])), scale]
    )


def _clip(
    trace: Trace,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    bounds = a_min if min is None else min, a_max if max is None else max
    return into(trace, out, trace.apply(_CLIP, [a, *bounds]))


def _round(trace: Trace, a: Any, decimals: int = 0, out: Any = None) -> Any:
    if trace.has_data and getattr(getattr(a, "dtype", None), "kind", "") != "f":
        return NotImplemented  # NumPy may give the array itself
    return into(
        trace,
        out,
        trace.apply(_ROUNDINGS["A" if decimals else "K"], [a], (("decimals", decimals),)),
    )


def _select(trace: Trace, conditions: Any, choices: Any, default: Any = 0) -> Any:
    masks, values = decompositions.listed(conditions), decompositions.listed(choices)
    return (
        trace.apply(_SELECT, [*masks, *values, default])
        if len(masks) == len(values)
        else NotImplemented
    )


def _nan_to_num(trace: Trace, x: Any, **replacements: Any) -> Any:
    return trace.apply(_NAN_TO_NUM, [x], tuple(replacements.items()))


def _full_like(trace: Trace, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    if (
        isinstance(fill_value, list | tuple)
        or getattr(fill_value, "ndim", 0) > 0
        or not a.dtype.isnative
    ):
        return NotImplemented
    if type(a) is not StandIn or not trace.has_data or not a.ndim or a.value.order is not None:
        return trace.apply(_FILL, [a, fill_value], (("dtype", dtype),))
    shape = Value.at_hand(
        placeholder(a.shape, a.dtype), a.shape, a.dtype
    )  # so as not to need a's steps
    result = trace.apply(_FILL, [shape, fill_value], (("dtype", dtype),))
    if result is not NotImplemented:
        result.value.order = None
    return result


@on_a_source
def _empty_like(trace: Trace, a: StandIn, dtype: Any = None) -> Any:
    if not trace.has_data:
        return _full_like(trace, a, 0, dtype)
    return Value(None, (), a.shape, a.value.order, np.dtype(dtype or a.dtype), None).empty()


def _astype(
    trace: Trace,
    a: Any,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    *,
    copy: Any = True,
) -> Any:
    is_in_order = order == "K" or (
        order == "C" and type(a) is StandIn and a.base is None and a.value.order is None
    )
    if not copy and a.dtype == dtype:
        return a if is_in_order else NotImplemented
    return convert(trace, a, dtype, order, casting)


def _as_array(
    trace: Trace, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None
) -> Any:
    if type(a) is Pack and dtype is None and order is None and copy is not False:
        return decompositions.stack(trace, a)
    is_an_array = type(a) is np.ndarray or (type(a) is StandIn and not a.value.is_scalar)
    if not is_an_array or copy is False or (order == "C" and not a.ndim):
        return NotImplemented
    if type(a) is np.ndarray and (dtype is None or a.dtype == dtype) and not (copy or order):
        return a
    return _astype(trace, a, a.dtype if dtype is None else dtype, order or "K", copy=copy)


def _moving(name: str, is_a_method: bool = False) -> Recipe:
    @on_a_source
    def recipe(trace: Trace, a: StandIn, *args: Any, **keywords: Any) -> Any:
        if is_a_method:
            return views.of_axes(trace, a, operator.methodcaller(name, *args, **keywords))
        return views.of_axes(trace, a, lambda x: getattr(np, name)(x, *args, **keywords))

    return recipe if name != "atleast_1d" else lambda trace, a: recipe(trace, a)


@on_a_source
def _reshape(trace: Trace, a: StandIn, *sizes: Any) -> Any:
    """A view, if it only adds or drops axes of length 1."""
    if not trace.has_data or a.base is not None or a.value.order is not None:
        return NotImplemented
    try:
        shape = placeholder(a.shape, a.dtype).reshape(*sizes).shape
    except ValueError:
        return NotImplemented
    if [n for n in shape if n != 1] != [n for n in a.shape if n != 1]:
        return NotImplemented

    def reshaped(x: Any) -> Any:
        lengths = (n for n in x.shape if n != 1)
        return x.reshape([1 if n == 1 else next(lengths) for n in shape])

    return views.of_axes(trace, a, reshaped)


def _about(function: Callable[..., Any]) -> Recipe:
    """For a function that reads only shapes and dtypes."""

    def outline(x: Any) -> Any:
        if type(x) is not StandIn:
            return x
        return x.dtype.type(0) if x.value.is_scalar else placeholder([1] * x.ndim, x.dtype)

    def recipe(trace: Trace, *args: Any) -> Any:
        return function(*map(outline, args)) if StandIn in map(type, args) else NotImplemented

    return recipe


_SUMS, _EXTREMES = ("axis", "dtype", "out", "keepdims"), ("axis", "out", "keepdims")
_VARIANCES = ("axis", "dtype", "out", "ddof", "keepdims")
# Each one's meaning, and the order of its arguments after the array.
_REDUCTIONS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "sum": (reductions.total, _SUMS),
    "prod": (reductions.product, _SUMS),
    **{name: (getattr(reductions, name), _SUMS) for name in ("mean", "nansum", "nanmean")},
    **{
        name: (getattr(reductions, name), _VARIANCES) for name in ("var", "std", "nanvar", "nanstd")
    },
    **dict.fromkeys(["max", "amax"], (reductions.highest, _EXTREMES)),
    **dict.fromkeys(["min", "amin"], (reductions.lowest, _EXTREMES)),
    **{name: (getattr(reductions, name), _EXTREMES) for name in ("nanmax", "nanmin")},
    "any": (reductions.any_of, _EXTREMES),
    "all": (reductions.all_of, _EXTREMES),
    "ptp": (reductions.spread, _EXTREMES),
    "count_nonzero": (reductions.count_nonzero, ("axis",)),
}
REDUCTIONS = {
    name: _reducing(getattr(np, name), meaning, *names)
    for name, (meaning, names) in _REDUCTIONS.items()
}
REDUCTIONS |= {
    name: _position(getattr(np, name), getattr(reductions, name)) for name in ("argmax", "argmin")
}

#: By the ufunc whose `reduce` each is.
REDUCING_UFUNCS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}

_BY_NAME: dict[str, Recipe] = {
    **REDUCTIONS,
    **{
        name: _moving(name)
        for name in ("transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "atleast_1d")
    },
    **{
        name: _about(getattr(np, name))
        for name in ("ndim", "result_type", "iscomplexobj", "isrealobj", "isscalar")
    },
    **dict.fromkeys(["round", "around"], _round),
    **dict.fromkeys(["asarray", "asanyarray"], _as_array),
    **decompositions.RECIPES,
    "array": lambda trace, a, dtype=None, *, copy=True, order=None: _as_array(
        trace, a, dtype, order, copy=copy
    ),
    "ascontiguousarray": lambda trace, a, dtype=None: _as_array(trace, a, dtype, "C"),
    "astype": lambda trace, a, dtype, *, copy=True: _astype(trace, a, dtype, copy=copy),
    "copy": lambda trace, a, order="K": (
        convert(trace, a, a.dtype, order) if a.ndim else NotImplemented
    ),
    "reshape": lambda trace, a, shape: _reshape(trace, a, shape),
    "where": lambda trace, mask, a, b, /: trace.apply(_WHERE, [mask, a, b]),
    "clip": _clip,
    "select": _select,
    "average": _average,
    "nan_to_num": _nan_to_num,
    "full_like": _full_like,
    "zeros_like": lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    "ones_like": lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    "empty_like": _empty_like,
    "shape": on_a_source(lambda trace, a: a.shape),
    "size": on_a_source(lambda trace, a, axis=None: a.size if axis is None else a.shape[axis]),
}
#: By the identity of NumPy's function, since not all that can be called can be hashed.
FUNCTIONS = {id(getattr(np, name)): recipe for name, recipe in _BY_NAME.items()}
FUNCTIONS[id(np.linalg.norm)] = _reducing(
    np.linalg.norm, reductions.norm, "ord", "axis", "keepdims"
)

METHODS: dict[str, Recipe] = {
    **{
        name: recipe
        for name, recipe in REDUCTIONS.items()
        if callable(getattr(np.ndarray, name, None)) and name != "ptp"
    },
    **{name: _moving(name, is_a_method=True) for name in ("transpose", "swapaxes", "squeeze")},
    **{name: _BY_NAME[name] for name in ("clip", "round", "dot", "take")},
    "astype": _astype,
    "copy": lambda trace, a, order="C": convert(trace, a, a.dtype, order),
    "reshape": _reshape,
}
