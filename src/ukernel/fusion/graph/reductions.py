"""NumPy's reductions as nodes. Each is written with its axes kept, and `reducing` drops them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.dtypes import DType, kind_of, limits, name_of
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.errors import OUTSIDE, cannot_fuse
from ukernel.fusion.graph import promotion
from ukernel.fusion.graph.nodes import Computed, Node, Number
from ukernel.fusion.graph.promotion import astype, axes_of, cast, full_like, tried, ufunc, where
from ukernel.fusion.graph.steps import Reduce

Axes = list[int]


class Subset(NamedTuple):
    """The elements that a mask selects, and their number, which is not 0."""

    mask: Node
    count: Node  # type: ignore[assignment]


def reducing(
    build: Callable[..., Node], x: Node, axis: Any = None, keepdims: Any = False, **options: Any
) -> Node:
    """`build(x, axes, **options)`, with NumPy's `axis` and `keepdims`."""
    axes = axes_of(x, axis)
    if not axes:
        result = build(x, axes, **options)
        return full_like(result, result, result.dtype, is_scalar=not x.ndim)
    kept = [k for k in range(x.ndim) if keepdims or k not in axes]
    result = promotion.rearranged(build(x, axes, **options), kept)
    result.is_scalar = not kept
    return result


def total(x: Node, axes: Axes, dtype: Any = None) -> Node:
    kind = tried(np.sum, x, dtype=dtype).dtype
    if kind.kind == "b":
        return any_of(x, axes)
    is_widening = x.dtype.kind in "iub" and kind.kind in "iu"  # which the sum does by itself
    return _reduction("sum", x if is_widening else cast(x, kind), axes, kind)


def product(x: Node, axes: Axes, dtype: Any = None) -> Node:
    kind = tried(np.prod, x, dtype=dtype).dtype
    return all_of(x, axes) if kind.kind == "b" else _reduction("prod", cast(x, kind), axes, kind)


def highest(x: Node, axes: Axes) -> Node:
    return _reduction("max", x, axes, x.dtype)


def lowest(x: Node, axes: Axes) -> Node:
    return _reduction("min", x, axes, x.dtype)


def spread(x: Node, axes: Axes) -> Node:
    return _step(np.subtract, highest(x, axes), lowest(x, axes))


def any_of(x: Node, axes: Axes) -> Node:
    return _reduction("any", cast(x, np.dtype(bool)), axes, np.dtype(bool))


def all_of(x: Node, axes: Axes) -> Node:
    return _step(np.logical_not, any_of(_step(np.logical_not, x), axes))


def count_nonzero(x: Node, axes: Axes) -> Node:
    if len(axes) == x.ndim and type(tried(np.count_nonzero, x)) is int:
        raise cannot_fuse("count_nonzero", "this NumPy gives a Python int")
    return total(cast(x, np.dtype(bool)), axes)


def _position(extreme: Callable[..., Node], x: Node, axes: Axes) -> Node:
    if len(axes) != 1 or x.dtype.kind == "c":
        raise cannot_fuse("argmax or argmin", "give one axis of real numbers")
    is_best = _step(np.logical_or, _step(np.equal, x, extreme(x, axes)), _step(np.isnan, x))
    return _reduction("first", is_best, axes, np.dtype(np.int64))


argmax, argmin = functools.partial(_position, highest), functools.partial(_position, lowest)


def mean(x: Node, axes: Axes, dtype: Any = None, among: Subset | None = None) -> Node:
    kind = tried(np.mean, x, dtype=dtype).dtype
    summed_in = np.float32 if dtype is None and kind == np.float16 else kind
    return cast(_per(total(_only(x, among), axes, summed_in), _count(x, axes, among)), kind)


def var(x: Node, axes: Axes, dtype: Any = None, ddof: Any = 0, among: Subset | None = None) -> Node:
    summed_in = np.float64 if dtype is None and x.dtype.kind in "iub" else dtype
    count = _count(x, axes, among)
    deviation = _step(np.subtract, x, _per(total(_only(x, among), axes, summed_in), count))
    if ddof:
        count = _step(np.maximum, _step(np.subtract, count, Number(ddof)), Number(0))
    return _per(total(_only(_squared_magnitude(deviation), among), axes, summed_in), count)


def std(x: Node, axes: Axes, **options: Any) -> Node:
    return _root(var(x, axes, **options))


def norm(x: Node, axes: Axes, ord: Any = None) -> Node:
    real = x if x.dtype.kind in "fc" else astype(x, np.float64)
    if len(axes) == 1 and ord in (1, np.inf):
        return (total if ord == 1 else highest)(_step(np.absolute, real), axes)
    if (ord, len(axes)) not in ((None, x.ndim), (None, 1), (None, 2), (2, 1), ("fro", 2)):
        raise cannot_fuse(f"norm with ord={ord!r}", OUTSIDE)
    return _root(total(_squared_magnitude(real), axes))


def nansum(x: Node, axes: Axes, dtype: Any = None) -> Node:
    return total(_unless_nan(x, x, 0), axes, dtype)


def nanmean(x: Node, axes: Axes, dtype: Any = None) -> Node:
    if x.dtype.kind not in "fc":
        return mean(x, axes, dtype)
    tried(np.nanmean, x, dtype=dtype)  # which refuses an integer dtype
    return _per(nansum(x, axes, dtype), total(_step(np.equal, x, x), axes))


def nanvar(x: Node, axes: Axes, dtype: Any = None, ddof: Any = 0) -> Node:
    if x.dtype.kind not in "fc":
        return var(x, axes, dtype, ddof)
    tried(np.nanvar, x, dtype=dtype)
    count = total(_step(np.equal, x, x), axes)
    deviation = cast(_step(np.subtract, x, _per(nansum(x, axes, dtype), count)), x.dtype)
    squares = total(_squared_magnitude(_unless_nan(x, deviation, 0)), axes, dtype)
    freedom = _step(np.subtract, count, Number(ddof))
    return where(_step(np.greater, freedom, Number(0)), _per(squares, freedom), Number(np.nan))


def nanstd(x: Node, axes: Axes, **options: Any) -> Node:
    return _root(nanvar(x, axes, **options))


def _without_nan(extreme: Callable[..., Node], worst: float, x: Node, axes: Axes) -> Node:
    if kind_of(x.dtype) == "c":
        raise cannot_fuse("nanmax or nanmin of complex numbers", OUTSIDE)
    if kind_of(x.dtype) != "f":
        return extreme(x, axes)
    has_any = any_of(_step(np.equal, x, x), axes)
    return where(has_any, extreme(_unless_nan(x, x, worst), axes), Number(np.nan))


nanmax = functools.partial(_without_nan, highest, -np.inf)
nanmin = functools.partial(_without_nan, lowest, np.inf)


def of_a_subset(name: str, x: Node, mask: Node, count: Node, **options: Any) -> Node:
    """A reduction such as `x[mask].mean()`, which reads all of x, and selects nothing."""
    among = Subset(mask, count)
    if name == "sum":
        return reducing(total, _only(x, among), **options)
    if name in ("mean", "var", "std"):
        builders: dict[str, Callable[..., Node]] = {"mean": mean, "var": var, "std": std}
        return reducing(builders[name], x, among=among, **options)
    if x.dtype.kind not in "fiu":
        raise cannot_fuse(f"{name} of a selection", "it is supported on real numbers")
    low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else limits(name_of(x.dtype))
    extreme, worst = (highest, low) if name == "max" else (lowest, high)
    return reducing(extreme, where(mask, x, Number(worst)))


def _only(x: Node, among: Subset | None) -> Node:
    return x if among is None else where(among.mask, x, Number(False))


def _count(x: Node, axes: Axes, among: Subset | None) -> Node:
    return promotion.fact("size", x, axes) if among is None else among.count


def _reduction(name: str, x: Node, axes: Axes, kind: DType) -> Node:
    if not axes:
        return astype(x, kind)
    action = Reduce(name=name, axes=len(axes), dtype=name_of(kind))
    info = TensorInfo([None] * (x.ndim - len(axes)), kind)
    dropped, batch = (
        Computed(action, [promotion.moved_last(x, axes)], info, False),
        iter(range(x.ndim)),
    )
    return promotion.rearranged(
        dropped, [None if k in axes else next(batch) for k in range(x.ndim)]
    )


def _step(function: np.ufunc, *operands: Any) -> Node:
    result: Node = ufunc(function, *operands)
    return result


def _per(summed: Node, count: Node) -> Node:
    return cast(_step(np.divide, summed, count), summed.dtype)


def _root(x: Node) -> Node:
    return cast(_step(np.sqrt, x), x.dtype)


def _unless_nan(x: Node, value: Node, instead: float) -> Node:
    return where(_step(np.isnan, x), Number(instead), value) if x.dtype.kind in "fc" else value


def _squared_magnitude(x: Node) -> Node:
    if x.dtype.kind != "c":
        return _step(np.square, x)
    parts = (promotion.part_of(part, x) for part in (np.real, np.imag))
    return _step(np.add, *(_step(np.square, part) for part in parts))
