"""What each call means, as steps whose operands have the dtypes that NumPy would compute in.

NumPy is asked wherever it can be: the call is tried on samples, which gives its dtype or its error.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array, DType, name_of
from ukernel.core.numbers import NUMBER_TYPES, data_beside
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion import primitives
from ukernel.fusion.actions import NumPyCall, OperatorCall, of_any_size
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.nodes import Computed, Node, Number, Operand
from ukernel.runtime.operator import Operator

#: Exponents that are part of a chain's structure, and the step that each of them amounts to.
SHORT_POWERS: dict[Any, Any] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal, 3: None, 4: None}

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def ufunc(function: np.ufunc, *operands: Operand, dtype: Any = None) -> Any:
    """A node, or a tuple of them."""
    if function is np.divmod:
        parts = np.floor_divide, np.remainder
        return tuple(ufunc(part, *operands, dtype=dtype) for part in parts)
    result = _tried(function, *operands, **({} if dtype is None else {"dtype": dtype}))
    given = (*map(_promoted_as, operands), *[None] * function.nout)
    signature = (*[None] * function.nin, *[dtype] * function.nout)
    loop = function.resolve_dtypes(given, signature=signature)[: function.nin]
    if function in _COMPARISONS and any(map(_is_out_of_range, operands, loop)):
        like = next(x for x in operands if isinstance(x, Node))
        return full_like(like, Number(bool(result)), result.dtype, is_scalar=True)

    typed = list(map(cast, operands, loop))
    if function.nout == 1:
        return _step(function, typed, result.dtype)
    return tuple(_step(function, typed, x.dtype, output=k) for k, x in enumerate(result))


def power(function: Callable[..., Any], base: Operand, exponent: Operand) -> Node:
    """`**` or `np.power`, which differ in their short cuts."""
    dtype = _tried(function, base, exponent).dtype
    x, kind = cast(base, dtype), dtypes.kind_of(dtype)
    value = exponent.sample if isinstance(exponent, Number) else None
    if isinstance(exponent, Number) and exponent.index is None:
        if value in (3, 4) and kind == "f":
            return _step(primitives.raised, [x], dtype, "power", exponent=int(value))
        if value == 2 or (kind == "f" and (value != 0.5 or _takes_a_root(function, x, value))):
            return _step(SHORT_POWERS[value], [x], dtype)
    is_natural = kind == "i" and (value is not None or dtype.kind == "u")
    how = primitives.natural_power if is_natural else np.power
    return _step(how, [x, cast(exponent, dtype)], dtype, "power")


def cast(x: Operand, dtype: DType) -> Node:
    """An operand in the dtype of a loop."""
    if isinstance(x, Number):
        return x.as_dtype(dtype)
    return x if name_of(x.dtype) == name_of(dtype) else astype(x, dtype)


def astype(x: Node, dtype: Any, casting: str = "unsafe") -> Node:
    """A new array, even in the same dtype."""
    kind = _tried(lambda sample: sample.astype(dtype, casting=casting), x).dtype
    if not kind.isnative:
        raise cannot_fuse(f"astype({kind.str!r})", "results are in the machine's byte order")
    name = name_of(dtypes.resolve(kind))
    return _step(primitives.converted, [x], kind, "astype", is_scalar=x.is_scalar, dtype=name)


def full_like(like: Node, value: Operand, dtype: Any = None, is_scalar: bool = False) -> Node:
    """`np.full_like`."""
    kind = _tried(np.full_like, like, value, dtype=dtype).dtype
    return _step(primitives.filled, [like, cast(value, kind)], kind, "fill", is_scalar=is_scalar)


def written_to(target: Node, value: Node) -> Node:
    """What `target` holds after it has been the `out` of a ufunc."""
    if not np.can_cast(value.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot write {value.dtype} in place to an array of {target.dtype}")
    if value.ndim > target.ndim:
        raise ValueError(f"cannot write {value.ndim} axes in place to an array of {target.ndim}")
    return full_like(target, value)


def where(mask: Operand, a: Operand, b: Operand) -> Node:
    """`np.where`."""
    dtype = _tried(np.where, mask, a, b).dtype
    choices = [x.as_dtype(dtype, _chosen) if isinstance(x, Number) else x for x in (a, b)]
    operands = [cast(mask, np.dtype(bool)), *(cast(x, dtype) for x in choices)]
    return _step(np.where, operands, dtype, is_scalar=False)


def clip(x: Operand, low: Operand | None, high: Operand | None) -> Node:
    """`np.clip`."""
    dtype = _tried(np.clip, x, low, high).dtype
    bounds = [
        bound.as_dtype(dtype, _saturated) if isinstance(bound, Number) else cast(bound, dtype)
        for bound in (low, high)
        if bound is not None
    ]
    function = np.clip if len(bounds) == 2 else np.minimum if low is None else np.maximum
    return _step(function if bounds else np.positive, [cast(x, dtype), *bounds], dtype)


def rounded(x: Node, decimals: int) -> Node:
    """`np.round`."""
    dtype = _tried(np.round, x, decimals=decimals).dtype
    if x.dtype.kind in "iu" and decimals >= 0:
        return astype(x, dtype)
    if x.dtype.kind == "c":
        raise cannot_fuse("round", "it is not supported on complex numbers")
    if decimals == 0:
        return cast(ufunc(np.rint, x), dtype)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    scale = Number(10.0 ** min(abs(decimals), 308))
    return cast(ufunc(back, ufunc(np.rint, ufunc(there, x, scale)), scale), dtype)


def total(x: Node, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Node:
    """`np.sum`."""
    kind = _tried(np.sum, x, axis=axis, dtype=dtype).dtype
    is_widening = x.dtype.kind in "iub" and kind.kind in "iu"  # which the sum does by itself
    terms = x if is_widening else cast(x, kind)
    return _reduction(primitives.total, "sum", terms, kind, axis, keepdims, dtype=name_of(kind))


def highest(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    """`np.max`."""
    return _reduction(primitives.highest, "max", x, x.dtype, axis, keepdims)


def lowest(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    """`np.min`."""
    return _reduction(primitives.lowest, "min", x, x.dtype, axis, keepdims)


def any_of(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    """`np.any`."""
    return total(x, axis, bool, keepdims)


def all_of(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
    """`np.all`."""
    none: Node = ufunc(np.logical_not, any_of(ufunc(np.logical_not, x), axis, keepdims))
    return none


def mean(x: Node, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Node:
    """`np.mean`."""
    kind = _tried(np.mean, x, axis=axis, dtype=dtype).dtype
    summed_in = np.float32 if dtype is None and kind == np.float16 else kind
    return cast(_average(x, axis, summed_in, keepdims), kind)


def var(
    x: Node, axis: Any = None, dtype: Any = None, ddof: Any = 0, keepdims: bool = False
) -> Node:
    """`np.var`."""
    summed_in = np.float64 if dtype is None and x.dtype.kind in "iub" else dtype
    deviation = ufunc(np.subtract, x, _average(x, axis, summed_in, keepdims=True))
    return _average(_squared_magnitude(deviation), axis, summed_in, keepdims, ddof)


def std(
    x: Node, axis: Any = None, dtype: Any = None, ddof: Any = 0, keepdims: bool = False
) -> Node:
    """`np.std`."""
    variance = var(x, axis, dtype, ddof, keepdims)
    return cast(ufunc(np.sqrt, variance), variance.dtype)


def norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    """`np.linalg.norm`, where it is the Euclidean one."""
    if ord is not None and not (ord == 2 and (isinstance(axis, int) or x.ndim == 1)):
        raise cannot_fuse(f"norm with ord={ord!r}", "write it with sum or max")
    real = x if x.dtype.kind in "fc" else astype(x, np.float64)
    root: Node = ufunc(np.sqrt, total(_squared_magnitude(real), axis, keepdims=keepdims))
    return root


def operator_call(function: Operator[..., Any], *operands: Operand, **keywords: Any) -> Node:
    """One of ukernel's operators."""
    if function.definition.numbers == "beside":
        operands = _scalars_beside_arrays(operands)
    described = [x.sample if isinstance(x, Number) else x.info for x in operands]
    problem = function.problem(*described, **keywords)
    cores, params, output = function.cores, problem.params, problem.output
    can_join = cores and (function.elementwise or (cores.is_rowwise and all(cores.inputs)))
    if len(problem.outputs) > 1 or not cores or not can_join:
        raise cannot_fuse(function.name, "it is neither elementwise nor one result along a row")

    ndim, axes = max(info.ndim for info in problem.inputs), 0
    if cores.signature:
        axes = _last_axes(function.name, params["axis"], ndim)
        ranks = {ndim} if axes > 1 else {ndim, 1}  # at which an axis is the same for all
        if not axes or (params["axis"] != -1 and {x.ndim for x in problem.inputs} - ranks):
            raise cannot_fuse(function.name, "give it arrays with axes, and axis=-1")
    action = OperatorCall(
        name=function.name if "." in function.name else f"uk.{function.name}",
        axes=axes,
        drops_axes=output.ndim < ndim,
        operator=function,
        params=params,
        inputs=tuple(map(of_any_size, problem.inputs)),
        output=of_any_size(output),
    )
    typed = [
        x.typed(info, functools.partial(data_beside, info)) if isinstance(x, Number) else x
        for x, info in zip(operands, problem.inputs, strict=True)
    ]
    # As outside a chain, a result is plain data unless out= says otherwise.
    quant = output.quant if keywords.get("out") else None
    info = TensorInfo(action.output.shape, output.dtype, quant)
    return Computed(action, typed, info, function.definition.scalars)


def _step(
    function: Any,
    operands: Sequence[Node],
    kind: DType,
    name: str | None = None,
    *,
    is_scalar: bool = True,
    output: int | None = None,
    **options: Any,
) -> Node:
    name = name or function.__name__
    if name_of(kind) not in dtypes.ALL:
        raise cannot_fuse(name, f"it gives {kind} data, and a chain holds only numbers")
    action = NumPyCall(name=name, function=function, options=options, output=output)
    info = TensorInfo([None] * max(x.ndim for x in operands), kind)
    return Computed(action, operands, info, is_scalar)


def _reduction(
    function: Any, name: str, x: Node, kind: DType, axis: Any, keepdims: bool, **options: Any
) -> Node:
    _tried(np.sum, x, axis=axis)
    if not x.ndim:
        value = Number(1) if function is primitives.count else x
        return full_like(x, value, kind, is_scalar=True)
    axes = _last_axes(name, axis, x.ndim)
    action = NumPyCall(
        name=name,
        axes=axes,
        drops_axes=not keepdims,
        function=function,
        options=options,
        reduction={"axis": -1 if axes == 1 else None, "keepdims": bool(keepdims)},
    )
    info = TensorInfo([None] * (x.ndim if keepdims else x.ndim - axes), kind)
    return Computed(action, [x], info, is_scalar=True)


def _last_axes(name: str, axis: Any, ndim: int) -> int:
    """How many axes are reduced, if they are the last or all."""
    named = range(ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = {operator.index(each) % ndim for each in named}
    if axes != {ndim - 1} and len(axes) != ndim:
        raise cannot_fuse(
            f"{name} over axis={axis}",
            "only the last axis or all axes can be reduced; do it outside, or pass a transpose",
        )
    return len(axes)


def _average(x: Node, axis: Any, dtype: Any, keepdims: bool, ddof: Any = 0) -> Node:
    summed = total(x, axis, dtype, keepdims)
    terms = _reduction(primitives.count, "size", x, np.dtype(np.int64), axis, keepdims)
    if ddof:
        terms = ufunc(np.maximum, ufunc(np.subtract, terms, Number(ddof)), Number(0))
    return cast(ufunc(np.divide, summed, terms), summed.dtype)


def _squared_magnitude(x: Node) -> Node:
    squared: Node = ufunc(np.square, ufunc(np.absolute, x) if x.dtype.kind == "c" else x)
    return squared


@np.errstate(all="ignore")
def _tried(function: Callable[..., Any], *operands: Operand | None, **keywords: Any) -> Any:
    return function(*(None if x is None else x.sample for x in operands), **keywords)


def _promoted_as(x: Operand) -> Any:
    kind = type(x.sample)
    return kind if kind in (int, float, complex) else np.asarray(x.sample).dtype


def _is_out_of_range(x: Operand, dtype: DType) -> bool:
    if type(x.sample) is not int or dtype.kind not in "iu":
        return False
    low, high = dtypes.limits(name_of(dtype))
    return not low <= x.sample <= high


@np.errstate(all="ignore")
def _takes_a_root(function: Callable[..., Any], x: Node, half: Any) -> bool:
    """Whether this NumPy computes the power as a square root, which differs at −∞ and −0."""
    return bool(np.isnan(function(x.sample * x.dtype.type(-np.inf), half)))


@np.errstate(all="ignore")
def _chosen(dtype: DType, number: Any) -> Array:
    return np.where(True, number, np.zeros((), dtype)).astype(dtype)


@np.errstate(all="ignore")
def _saturated(dtype: DType, number: Any) -> Array:
    if dtype.kind in "iu":
        low, high = dtypes.limits(name_of(dtype))
        number = min(max(int(number), low), high)
    return np.array(number, dtype)


def _scalars_beside_arrays(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """To ukernel's operators, a float64 or int64 scalar, such as a sum, is a Python number."""

    def is_a_number(x: Operand) -> bool:
        return type(x.sample) in NUMBER_TYPES

    model = next((x for x in operands if isinstance(x, Node) and not is_a_number(x)), None)
    if model is None or dtypes.kind_of(model.dtype) != "f":
        return tuple(operands)
    return tuple(
        cast(x, model.dtype) if isinstance(x, Node) and is_a_number(x) else x for x in operands
    )
