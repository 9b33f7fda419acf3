"""NumPy's elementwise calls as nodes, whose operands have the dtypes that NumPy computes in.

NumPy is asked wherever it can be: the call is tried on samples, which gives its dtype or its error.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array, DType, name_of
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.errors import OUTSIDE, cannot_fuse
from ukernel.fusion.graph import primitives
from ukernel.fusion.graph.nodes import Computed, Node, Number, Operand
from ukernel.fusion.graph.steps import Fact, Gather, NumPyCall, OperatorCall, Rearrange, of_any_size
from ukernel.interop.numbers import NUMBER_TYPES, data_beside
from ukernel.runtime.operator import Operator

#: Exponents that are part of a graph's structure, and the step that each of them amounts to.
SHORT_POWERS: dict[Any, Any] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal, 3: None, 4: None}

_MAX_DECIMALS = 22  # beyond which a power of ten is not exact, and NumPy rounds it in its own way
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def ufunc(function: np.ufunc, *operands: Operand, dtype: Any = None) -> Any:
    """A node, or a tuple of them."""
    if function is np.divmod:
        parts = np.floor_divide, np.remainder
        return tuple(ufunc(part, *operands, dtype=dtype) for part in parts)
    result = tried(function, *operands, **({} if dtype is None else {"dtype": dtype}))
    given = (*map(_promoted_as, operands), *[None] * function.nout)
    signature = (
        *[None] * function.nin,
        *[None if dtype is None else np.dtype(dtype)] * function.nout,
    )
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
    dtype = tried(function, base, exponent).dtype
    x, kind = cast(base, dtype), dtypes.kind_of(dtype)
    value = exponent.sample if isinstance(exponent, Number) else None
    if isinstance(exponent, Number) and exponent.index is None:
        if value in (3, 4) and kind == "f":
            return _step(primitives.raised, [x], dtype, "power", exponent=int(value))
        if value == 2 or (kind == "f" and (value != 0.5 or _takes_a_root(function, x, exponent))):
            return _step(SHORT_POWERS[value], [x], dtype)
    is_natural = kind == "i" and (value is not None or dtype.kind == "u")
    is_single = kind == "f" and not getattr(exponent, "ndim", 0)
    how: Any = primitives.natural_power if is_natural else np.power
    if is_single and _takes_a_root(function, x, exponent):
        how = primitives.power_of_one
    return _step(how, [x, cast(exponent, dtype)], dtype, "power")


def cast(x: Operand, dtype: DType) -> Node:
    """An operand in the dtype of a loop."""
    if isinstance(x, Number):
        return x.as_dtype(dtype)
    return x if name_of(x.dtype) == name_of(dtype) else astype(x, dtype)


def astype(x: Node, dtype: Any, casting: str = "unsafe") -> Node:
    """A new array, even in the same dtype."""
    if x.dtype.kind == "c" and np.dtype(dtype).kind not in "cb":
        raise cannot_fuse("astype from complex numbers", "it warns; take .real")
    kind = tried(lambda sample: sample.astype(dtype, casting=casting), x).dtype
    if not kind.isnative:
        raise cannot_fuse(f"astype({kind.str!r})", "results are in the machine's byte order")
    name = name_of(dtypes.resolve(kind))
    return _step(primitives.converted, [x], kind, "astype", is_scalar=x.is_scalar, dtype=name)


def full_like(like: Node, value: Operand, dtype: Any = None, is_scalar: bool = False) -> Node:
    """`np.full_like`."""
    kind = tried(np.full_like, like, value, dtype=dtype).dtype
    typed = value.as_dtype(kind, _as_filled) if isinstance(value, Number) else cast(value, kind)
    return _step(primitives.filled, [like, typed], kind, "fill", is_scalar=is_scalar)


def where(mask: Operand, a: Operand, b: Operand) -> Node:
    """`np.where`."""
    dtype = tried(np.where, mask, a, b).dtype
    choices = [x.as_dtype(dtype, _chosen) if isinstance(x, Number) else x for x in (a, b)]
    operands = [cast(mask, np.dtype(bool)), *(cast(x, dtype) for x in choices)]
    return _step(np.where, operands, dtype, is_scalar=False)


def clip(x: Operand, low: Operand | None, high: Operand | None) -> Node:
    """`np.clip`."""
    dtype = tried(np.clip, x, low, high).dtype
    bounds = [
        bound.as_dtype(dtype, _saturated) if isinstance(bound, Number) else cast(bound, dtype)
        for bound in (low, high)
        if bound is not None
    ]
    function = np.clip if len(bounds) == 2 else np.minimum if low is None else np.maximum
    return _step(function if bounds else np.positive, [cast(x, dtype), *bounds], dtype)


def rounded(x: Node, decimals: int) -> Node:
    """`np.round`."""
    dtype = tried(np.round, x, decimals=decimals).dtype
    if x.dtype.kind in "iu" and decimals >= 0:
        return astype(x, dtype)
    if x.dtype.kind == "c":
        raise cannot_fuse("round", "it is not supported on complex numbers")
    if abs(decimals) > _MAX_DECIMALS:
        raise cannot_fuse("round", f"it is supported up to {_MAX_DECIMALS} decimals")
    if decimals == 0:
        return cast(ufunc(np.rint, x), dtype)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    scale = Number(10.0 ** abs(decimals))
    return cast(ufunc(back, ufunc(np.rint, ufunc(there, x, scale)), scale), dtype)


def select(*operands: Operand) -> Node:
    """`np.select`, from its conditions, its choices and its default."""
    count = len(operands) // 2
    kind = tried(lambda *x: np.select(x[:count], x[count:-1], x[-1]), *operands).dtype
    result = cast(operands[-1], kind)
    for mask, choice in reversed(list(zip(operands[:count], operands[count:-1], strict=True))):
        result = where(mask, cast(choice, kind), result)
    return result


def nan_to_num(x: Node, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    """`np.nan_to_num`."""
    if x.dtype.kind != "f":
        raise cannot_fuse("nan_to_num", "it is supported on floats")
    largest, result = float(np.finfo(x.dtype).max), where(ufunc(np.isnan, x), Number(float(nan)), x)
    for sign, given in ((1, posinf), (-1, neginf)):
        is_infinite = ufunc(np.equal, x, Number(sign * np.inf))
        result = where(
            is_infinite, Number(float(sign * largest if given is None else given)), result
        )
    result.is_scalar = not x.ndim
    return result


def part_of(part: Callable[[Any], Any], z: Node) -> Node:
    """`np.real` or `np.imag`, of complex numbers."""
    return _step(part, [z], tried(part, z).dtype, is_scalar=z.is_scalar)


def angle(z: Node) -> Node:
    """`np.angle`, of complex numbers."""
    if z.dtype.kind != "c":
        raise cannot_fuse("angle", "it is supported on complex numbers")
    result: Node = ufunc(np.arctan2, part_of(np.imag, z), part_of(np.real, z))
    return result


def interleaved(places: Node, *arrays: Node) -> Node:
    """A stack along a new last axis, as a choice among the arrays by the `places` along it."""
    result, *others = (rearranged(x, [*range(x.ndim), None]) for x in arrays)
    for place, other in enumerate(others, 1):
        result = where(ufunc(np.equal, places, Number(place)), other, result)
    return result


def rearranged(x: Node, order: Sequence[int | None]) -> Node:
    """A view with these of x's axes, where `None` is a new one."""
    if list(order) == list(range(x.ndim)):
        return x
    info = TensorInfo([None] * len(order), x.dtype, x.info.quant)
    return Computed(Rearrange(order=tuple(order)), [x], info, is_scalar=False)


def fact(name: str, x: Node, along: Sequence[int] = ()) -> Node:
    """See `Fact`."""
    return Computed(Fact(name=name, along=tuple(along)), [x], TensorInfo((), "int64"), True)


def gathered(table: Node, *indices: Node) -> Node:
    """`table[indices]`, with an array of valid integers for each axis."""
    if table.info.dtype_name not in dtypes.REAL:
        raise cannot_fuse(f"indexing {table.dtype}", OUTSIDE)
    place: Any = None
    for axis, given in enumerate(indices):
        length, index = (astype(x, "int32") for x in (fact("size", table, [axis]), given))
        if given.dtype.kind == "i":
            index = where(ufunc(np.less, index, Number(0)), ufunc(np.add, index, length), index)
        place = ufunc(np.add, ufunc(np.multiply, place, length), index) if axis else index
    operands = fact("where", table), fact("size", table, range(table.ndim)), place
    return Computed(Gather(), operands, TensorInfo(place.info.shape, table.dtype), True)


def axes_of(x: Node, axis: Any) -> list[int]:
    """Those that `axis` names, in order."""
    tried(np.sum, x, axis=axis)
    named = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return sorted(operator.index(each) % x.ndim for each in named) if x.ndim else []


def moved_last(x: Node, axes: Sequence[int]) -> Node:
    """A view that has these axes last."""
    return rearranged(x, [*(k for k in range(x.ndim) if k not in axes), *axes])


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
        named = axes_of(Node(TensorInfo([None] * ndim, "bool")), params["axis"])
        axes, are_last = len(named), named == list(range(ndim - len(named), ndim))
        ranks = {ndim} if axes > 1 else {ndim, 1}  # at which an axis is the same for all
        if not (axes and are_last) or (
            params["axis"] != -1 and {x.ndim for x in problem.inputs} - ranks
        ):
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
    # As outside a graph, a result is plain data unless out= says otherwise.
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
    if name_of(kind) not in dtypes.ALL or not kind.isnative:
        raise cannot_fuse(name, f"it gives {kind} data, and a graph holds only native numbers")
    action = NumPyCall(name=name, function=function, options=options, output=output)
    info = TensorInfo([None] * max(x.ndim for x in operands), kind)
    return Computed(action, operands, info, is_scalar)


@np.errstate(all="ignore")
def tried(function: Callable[..., Any], *operands: Operand | None, **keywords: Any) -> Any:
    """What NumPy gives for samples of the operands."""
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
def _takes_a_root(function: Callable[..., Any], x: Node, like: Operand) -> bool:
    """Whether this NumPy computes a power of 0.5 as a square root, which differs at −∞ and −0."""
    base = np.full((2,) * min(x.ndim, 1), -np.inf, x.dtype)
    half = 0.5 if type(like.sample) in (int, float, bool) else x.dtype.type(0.5)
    return bool(np.isnan(function(base[()] if x.is_scalar else base, half)).all())


@np.errstate(all="ignore")
def _as_filled(dtype: DType, number: Any) -> Array:
    return np.full((), number, dtype)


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
