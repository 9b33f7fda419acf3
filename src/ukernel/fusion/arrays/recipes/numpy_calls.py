"""From a call that a function makes to the steps that it is.

Most calls are one entry of the table of steps. A *recipe* is for one that needs more: it writes to
`out`, may give its own argument or a view, or depends on sizes. It takes the tracer, and then what
NumPy's own function does. It gives `NotImplemented`, or raises `TypeError`, for arguments that are
left to NumPy.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays.proxies import ARRAY_CLASSES, Pack, Proxy, source_of_array, unwrapped
from ukernel.fusion.arrays.recipes import decompositions, joining, selections, views
from ukernel.fusion.arrays.recipes.decompositions import step
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy, is_in_c_order
from ukernel.fusion.graph import table
from ukernel.fusion.graph.bodies import body_of
from ukernel.fusion.graph.calls import Rule
from ukernel.runtime.fast_path import placeholder

Recipe = Callable[..., Any]


def has_steps(callee: object) -> bool:
    """Whether a function, a ufunc or a method's name has a recipe."""
    if type(callee) is str:
        return callee in METHODS
    return type(callee) is np.ufunc or id(callee) in FUNCTIONS


def _from_the_table(entry: table.Entry) -> Recipe:
    def recipe(trace: Tracer, /, *args: Any, **keywords: Any) -> Any:
        call = entry(*args, **keywords)
        result = selections.reduced(trace, call) if trace.has_selections else NotImplemented
        return trace.apply(*call) if result is NotImplemented else result

    return recipe


def _tabled(callee: object) -> Recipe:
    """The recipe that is only a function's entry in the table, or a method's."""
    return _from_the_table(
        table.METHODS[callee] if isinstance(callee, str) else table.FUNCTIONS[id(callee)]
    )


def ufunc(trace: Tracer, function: np.ufunc, /, *args: Any, **keywords: Any) -> Any:
    """The recipe for every ufunc."""
    if keywords or len(args) != function.nin or (rule := plain_rule(function)) is None:
        return _ufunc(trace, function, *args, **keywords)
    return trace.apply(rule, args)


@functools.lru_cache(1024)
def plain_rule(function: np.ufunc) -> Rule | None:
    """The rule for a ufunc that is one step whatever its inputs are."""
    is_plain = function.nout == 1 and not function.signature and function is not np.power
    return table.ufunc_rule(function) if is_plain else None


def _ufunc(
    trace: Tracer, function: np.ufunc, *args: Any, out: Any = None, where: Any = True, **more: Any
) -> Any:
    inputs, outs = args[: function.nin], list(args[function.nin :])
    if out is not None:
        is_a_tuple = type(out.items if type(out) is Pack else out) is tuple
        outs += joining.listed(out) if is_a_tuple else [out]
    if len(outs) > (function.nout == 1) or (where is not True and not outs):
        return NotImplemented
    out = outs[0] if outs else None
    if out is not None and is_done_in_place(trace, function, [*inputs, out]):
        return NotImplemented
    if function is np.matmul:
        return NotImplemented if outs or more else decompositions.matmul(trace, *inputs)
    if function is np.power and not more:
        return into(trace, out, trace.power(function, *inputs), where)
    if (call := table.bind(function, inputs, more)) is None:
        return NotImplemented
    if function.nout == 1:
        return into(trace, out, trace.apply(*call), where)
    options = [(*call.options, ("output", k)) for k in range(function.nout)]
    results = tuple(trace.apply(call.rule, call.operands, each) for each in options)
    if any(x is NotImplemented for x in results):
        return NotImplemented
    return trace.packed(results)


def is_done_in_place(trace: Tracer, function: np.ufunc, arrays: Sequence[Any]) -> bool:
    """Whether a ufunc that writes to `out` gains nothing as a step, since NumPy stores no more."""
    body = body_of(function)
    is_exact = body is None or body.is_exact
    return is_exact and Proxy not in map(type, arrays) and not trace.pin


def into(trace: Tracer, out: Any, result: Any, where: Any = True) -> Any:
    """`out`, once it has been given a new step's result wherever `where` holds."""
    if out is None or result is NotImplemented:
        return result if where is True else NotImplemented
    if type(out) not in ARRAY_CLASSES or type(result) is not Proxy:
        return NotImplemented
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        return NotImplemented
    if result.dtype != out.dtype:
        result = trace.apply(*table.astype(result, out.dtype))
    if where is not True:
        result = chosen(trace, where, result, out)
    return replaced(trace, out, result)


def chosen(trace: Tracer, mask: Any, new: Any, old: Any) -> Any:
    """What a store under a mask leaves in an array, if it may be done by writing all of that.

    So it may if the array has yet to be made, since nobody else can be writing to it.
    """
    is_a_mask = type(mask) in ARRAY_CLASSES and mask.dtype == np.bool_
    if not is_a_mask or (trace.has_data and not is_replaceable(old)):
        return NotImplemented
    return step(trace, np.where, mask, new, old)


def is_replaceable(x: Any) -> bool:
    """Whether a write to all of x need only give its proxy another value."""
    if type(x) is not Proxy or x.base is not None or x.has_views:
        return False
    return x.value.array is None and not x.value.is_scalar


def replaced(trace: Tracer, out: Any, result: Any) -> Any:
    """`out`, once all of it has been given a new step's result, of its dtype."""
    if type(result) is not Proxy or result.value.shape != source_of_array(out).shape:
        return NotImplemented
    new = result.value
    if is_replaceable(out):
        old, out.value = out.value, new
        new.order, new.kind, new.owner, old.owner = old.order, old.kind, old.owner, None
        return out
    result.value = Lazy.at_hand(placeholder((), new.dtype), (), new.dtype)  # it is not to be stored
    new.owner = None
    target = trace.target(out)
    if trace.has_data and not (type(target) is np.ndarray and target.flags.writeable):
        return NotImplemented
    trace.write(target, new)
    return out


def _with_out(callee: Any) -> Recipe:
    """For one of the table's calls that also takes `out` by keyword."""
    plain = _tabled(callee)

    def recipe(trace: Tracer, *args: Any, out: Any = None, **keywords: Any) -> Any:
        if out is not None and Proxy not in map(type, (out, *args)):
            return NotImplemented
        return into(trace, out, plain(trace, *args, **keywords))

    return recipe


def _rounding(callee: Any) -> Recipe:
    with_out = _with_out(callee)

    def recipe(trace: Tracer, a: Any, *args: Any, **keywords: Any) -> Any:
        is_a_float = type(a) in ARRAY_CLASSES and a.dtype.kind == "f"
        if trace.has_data and not is_a_float:
            return NotImplemented  # NumPy may give the array itself
        if trace.has_data and not is_in_c_order(source_of_array(a)):
            is_packed = a.base is None if type(a) is Proxy else a.flags.f_contiguous
            if not is_packed:
                return NotImplemented  # NumPy's layout then depends on the gaps
        return with_out(trace, a, *args, **keywords)

    return recipe


def _position(callee: Any) -> Recipe:
    """`argmax` or `argmin`, which with no axis count along the flattened array."""
    plain = _tabled(callee)

    def recipe(trace: Tracer, a: Any, *args: Any, **keywords: Any) -> Any:
        is_flat = type(a) is np.ndarray and a.flags.c_contiguous and not (args or keywords)
        return plain(trace, a.ravel() if is_flat else a, *args, **keywords)

    return recipe


def _filling(function: Any) -> Recipe:
    """`zeros_like` and its relatives, which need only the shape of a pending array."""
    plain = _tabled(function)

    def recipe(trace: Tracer, a: Any, *args: Any, **keywords: Any) -> Any:
        if not (type(a) is Proxy and trace.has_data and a.ndim and a.value.order is None):
            return plain(trace, a, *args, **keywords)
        outline = Lazy.at_hand(placeholder(a.shape, a.dtype), a.shape, a.dtype)
        result = plain(trace, outline, *args, **keywords)
        if type(result) is Proxy:
            result.value.order = None
        return result

    return recipe


def _on_a_proxy(recipe: Recipe) -> Recipe:
    """For a recipe that has nothing to do unless its array is pending."""

    def checked(trace: Tracer, a: Any, /, *args: Any, **keywords: Any) -> Any:
        return recipe(trace, a, *args, **keywords) if type(a) is Proxy else NotImplemented

    return checked


@_on_a_proxy
def _empty_like(trace: Tracer, a: Proxy, dtype: Any = None) -> Any:
    if not trace.has_data:
        return step(trace, np.zeros_like, a, dtype)
    kind = a.dtype if dtype is None else np.dtype(dtype)
    if kind.kind not in "fiubc" or (a.base is not None and a.ndim > 1):
        return NotImplemented
    trace.limit_memory()
    return Lazy((), a.shape, kind, order=a.value.order).empty()


def _astype(
    trace: Tracer,
    a: Any,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    *,
    copy: bool = True,
) -> Any:
    call = table.astype(a, dtype, order, casting)
    if type(a) not in ARRAY_CLASSES or type(copy) is not bool:
        return NotImplemented
    if copy or a.dtype != np.dtype(dtype):
        return trace.apply(*call)
    is_contiguous = type(a) is Proxy and a.base is None and a.value.order is None
    return a if order == "K" or is_contiguous else NotImplemented


def _as_array(
    trace: Tracer, a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None
) -> Any:
    if copy not in (None, True):
        return NotImplemented
    if type(a) is Pack:
        return joining.stack(trace, a) if dtype is None and order is None else NotImplemented
    if type(a) not in ARRAY_CLASSES or (not a.ndim and (trace.has_data or a.value.is_scalar)):
        return NotImplemented
    return _astype(trace, a, a.dtype if dtype is None else dtype, order or "K", copy=bool(copy))


def _array(
    trace: Tracer, a: Any, /, dtype: Any = None, *, copy: Any = True, order: Any = None
) -> Any:
    return _as_array(trace, a, dtype, order, copy=copy)


def _copy(default_order: str) -> Recipe:
    def recipe(trace: Tracer, a: Any, order: str = default_order) -> Any:
        is_an_array = type(a) in ARRAY_CLASSES and a.ndim
        return _astype(trace, a, a.dtype, order) if is_an_array else NotImplemented

    return recipe


def _moving_axes(callee: Any) -> Recipe:
    @_on_a_proxy
    def recipe(trace: Tracer, a: Proxy, *args: Any, **keywords: Any) -> Any:
        if not {Proxy, Pack}.isdisjoint(map(type, (*args, *keywords.values()))):
            return NotImplemented
        # The view may be made much later, when a list among the arguments has changed.
        args = tuple(tuple(x) if type(x) is list else x for x in args)
        keywords = {name: tuple(x) if type(x) is list else x for name, x in keywords.items()}
        if type(callee) is str:
            return views.of_axes(trace, a, operator.methodcaller(callee, *args, **keywords))
        return views.of_axes(trace, a, lambda x: callee(x, *args, **keywords))

    return recipe


@_on_a_proxy
def _reshape(trace: Tracer, a: Proxy, *sizes: Any) -> Any:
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


def _conjugate(trace: Tracer, a: Any) -> Any:
    """The method, which gives an array of real numbers as it is."""
    return step(trace, np.conjugate, a) if a.dtype.kind == "c" else NotImplemented


def _outline(x: Any) -> Any:
    """A real object of the class, dtype and rank that a proxy or a pack stands for."""
    if type(x) is Pack:
        return type(x.items)()
    if type(x) is not Proxy:
        return x
    return x.dtype.type(0) if x.value.is_scalar else placeholder([1] * x.ndim, x.dtype)


def _of_outlines(function: Callable[..., Any]) -> Recipe:
    """For a function that reads only classes, dtypes and ranks."""

    def recipe(trace: Tracer, *args: Any) -> Any:
        is_about_a_proxy = Proxy in map(type, args) and Pack not in map(type, args)
        return function(*map(_outline, args)) if is_about_a_proxy else NotImplemented

    return recipe


def _isinstance(trace: Tracer, x: Any, classes: Any, /) -> Any:
    return isinstance(_outline(x), classes) if type(x) in (Proxy, Pack) else NotImplemented


def _len(trace: Tracer, x: Any, /) -> Any:
    if type(x) is Pack:
        return len(x.items)
    return len(x) if type(x) is Proxy and x.ndim else NotImplemented


def _select(trace: Tracer, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    return step(trace, np.select, joining.listed(condlist), joining.listed(choicelist), default)


def _divmod(trace: Tracer, a: Any, b: Any, /) -> Any:
    return _ufunc(trace, np.divmod, a, b)


_REDUCING_UFUNCS = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}


def _reduce(trace: Tracer, function: np.ufunc, array: Any, axis: Any = 0, **keywords: Any) -> Any:
    if function not in _REDUCING_UFUNCS or type(array) not in ARRAY_CLASSES or not array.ndim:
        return NotImplemented
    return step(trace, _REDUCING_UFUNCS[function], unwrapped(array), axis, **keywords)


_MOVING_AXES = np.transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.squeeze
_OF_OUTLINES = np.ndim, np.result_type, np.iscomplexobj, np.isrealobj, np.isscalar, np.iterable
_RECIPES: dict[Any, Recipe] = {
    **joining.RECIPES,
    **decompositions.RECIPES,
    **{function: _moving_axes(function) for function in _MOVING_AXES},
    **{function: _of_outlines(function) for function in _OF_OUTLINES},
    **{function: _filling(function) for function in (np.full_like, np.zeros_like, np.ones_like)},
    **{function: _position(function) for function in (np.argmax, np.argmin)},
    **{function: _rounding(function) for function in (np.round, np.around)},
    **{part: _on_a_proxy(functools.partial(views.complex_part, part=part)) for part in table.PARTS},
    operator.pow: lambda trace, a, b, /: trace.power(operator.pow, a, b),
    isinstance: _isinstance,
    len: _len,
    sum: lambda trace, terms, /, start=0: trace.total(sum, joining.listed(terms), (), start),
    divmod: _divmod,
    np.clip: _with_out(np.clip),
    np.select: _select,
    np.asarray: _as_array,
    np.asanyarray: _as_array,
    np.array: _array,
    np.ascontiguousarray: lambda trace, a, dtype=None: _as_array(trace, a, dtype, "C"),
    np.atleast_1d: _on_a_proxy(lambda trace, a: a if a.ndim else NotImplemented),
    np.astype: lambda trace, a, dtype, /, *, copy=True: _astype(trace, a, dtype, copy=copy),
    np.copy: _copy("K"),
    np.reshape: lambda trace, a, shape, /: _reshape(trace, a, shape),
    np.empty_like: _empty_like,
    np.shape: _on_a_proxy(lambda trace, a: a.shape),
    np.size: _on_a_proxy(lambda trace, a: a.size),
}
#: By the identity of the function, since not all that can be called can be hashed.
FUNCTIONS = {
    **{identity: _from_the_table(entry) for identity, entry in table.FUNCTIONS.items()},
    **{id(function): recipe for function, recipe in _RECIPES.items()},
}

#: An array's methods, by name.
METHODS: dict[str, Recipe] = {
    **{name: _from_the_table(entry) for name, entry in table.METHODS.items()},
    **{name: _moving_axes(name) for name in ("transpose", "swapaxes", "squeeze")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    "clip": _with_out("clip"),
    "round": _rounding("round"),
    "dot": lambda trace, a, b, /: _RECIPES[np.dot](trace, a, b),
    "take": _RECIPES[np.take],
    "astype": _astype,
    "copy": _copy("C"),
    "reshape": _reshape,
    "conj": _conjugate,
    "conjugate": _conjugate,
}
#: A ufunc's methods, by name. Each takes the ufunc before its own arguments.
UFUNC_METHODS: dict[str, Recipe] = {"reduce": _reduce, "outer": decompositions.outer}
