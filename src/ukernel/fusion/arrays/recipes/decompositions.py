"""The recipes for NumPy's calls that are written with views and other steps, such as `einsum`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays.proxies import ARRAY_CLASSES, Pack, Proxy, source_of_array
from ukernel.fusion.arrays.recipes import joining
from ukernel.fusion.arrays.recipes.joining import ALL, SHORT
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.arrays.values import Lazy, is_in_c_order, strides_of
from ukernel.fusion.graph import promotion, reductions, table
from ukernel.fusion.graph.calls import Rule
from ukernel.fusion.graph.nodes import Node

_MIN_COLUMNS = 8
_GATHER = Rule(promotion.gathered, lambda array, *indices: array[indices], "C")


def step(trace: Tracer, function: Any, *operands: Any, **keywords: Any) -> Any:
    """One of the table's calls. An operand may be the `NotImplemented` of an earlier one."""
    if any(x is NotImplemented for x in operands):
        return NotImplemented
    call = table.bind(function, operands, keywords)
    return trace.apply(*call) if call else NotImplemented


def _contraction(*operands: Node, subscripts: str) -> Node:
    """`np.einsum`, as a sum of products. Each letter is an axis, and the summed ones are last."""
    given, result = subscripts.split("->")
    summed = [x for x in dict.fromkeys(given.replace(",", "")) if x not in result]
    aligned = [
        promotion.rearranged(x, [own.index(k) if k in own else None for k in (*result, *summed)])
        for x, own in zip(operands, given.split(","), strict=True)
    ]
    terms = functools.reduce(functools.partial(promotion.ufunc, np.multiply), aligned)
    axes = tuple(range(len(result), terms.ndim))
    return reductions.reducing(reductions.total, terms, axes)


_EINSUM = Rule(_contraction, lambda *x, subscripts: np.einsum(subscripts, *x), "C")
_MATMUL = Rule(_contraction, lambda a, b, subscripts: np.matmul(a, b), "C", is_one_pass=True)


def _are_floats(arrays: Sequence[Any]) -> bool:
    return all(type(x) in ARRAY_CLASSES and x.ndim and x.dtype.char in "fd" for x in arrays)


def matmul(trace: Tracer, a: Any, b: Any, /) -> Any:
    """A product of floats, where that spares storing an operand or its depth is short.

    Any other is quicker in NumPy's BLAS.
    """
    if not _are_floats([a, b]) or b.ndim > 2 or a.ndim > 8:
        return NotImplemented
    depth = source_of_array(a).shape[-1]
    if depth is None or depth != source_of_array(b).shape[0]:
        return NotImplemented
    # With a vector, each element of the larger operand is used once, so it need not be stored.
    larger = (a if b.ndim == 1 else b, b if b.ndim == a.ndim else None)
    spares_a_store = trace.has_data and 1 in (a.ndim, b.ndim) and Proxy in map(type, larger)
    spares_a_store = spares_a_store and not _sums_narrow_columns(a, b)
    if not (spares_a_store or (a.ndim > 1 and depth <= SHORT)):
        return NotImplemented
    if a.ndim > 2 and not is_in_c_order(source_of_array(a)):  # NumPy keeps its batch's order
        return NotImplemented
    rows, columns = "abcdefgh"[: a.ndim - 1], "n" * (b.ndim - 1)
    subscripts = f"{rows}k,k{columns}->{rows}{columns}"
    return trace.apply(_MATMUL, [a, b], (("subscripts", subscripts),))


def _sums_narrow_columns(a: Any, b: Any) -> bool:
    """Whether a product with a vector goes down rows too short for a loop to match BLAS."""
    matrix, summed = (source_of_array(a), 1) if b.ndim == 1 else (source_of_array(b), 0)
    if len(matrix.shape) != 2 or (type(matrix) is Lazy and matrix.is_broadcast):
        return False
    strides = strides_of(matrix)
    return strides[summed] > strides[1 - summed] and 1 < matrix.shape[1 - summed] < _MIN_COLUMNS


def _dot(trace: Tracer, a: Any, b: Any) -> Any:
    return matmul(trace, a, b) if getattr(a, "ndim", 0) <= 2 else NotImplemented


def _einsum(trace: Tracer, subscripts: Any, /, *operands: Any) -> Any:
    """A sum of products of floats in C order, of which some are pending."""
    if type(subscripts) is not str or not _are_floats(operands) or Proxy not in map(type, operands):
        return NotImplemented
    if len({x.dtype for x in operands}) > 1:
        return NotImplemented
    found = _spelled_out(subscripts.replace(" ", ""), [x.ndim for x in operands])
    if found is None or not all(is_in_c_order(source_of_array(x)) for x in operands):
        return NotImplemented
    given, result = found
    lengths: dict[str, Any] = {}
    for own, x in zip(given, operands, strict=True):
        if any(
            lengths.setdefault(letter, n) != n
            for letter, n in zip(own, source_of_array(x).shape, strict=True)
        ):
            return NotImplemented
    # NumPy lays the result out as it iterates, which is in C order if the letters keep theirs.
    kept = [x for x in dict.fromkeys("".join(given)) if x in result]
    are_in_order = all(
        [x for x in own if x in result] == [x for x in kept if x in own] for own in given
    )
    if kept != list(result) or not are_in_order or len(lengths) == len(result):
        return NotImplemented
    return trace.apply(_EINSUM, operands, (("subscripts", f"{','.join(given)}->{result}"),))


def _spelled_out(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str] | None:
    """The letters of each operand and of the result, or `None` for a diagonal or a mistake."""
    inputs, arrow, result = subscripts.partition("->")
    given = inputs.split(",")
    if len(given) != len(ranks):
        return None
    spare = [x for x in "ZYXWVUTS" if x not in subscripts]
    counts = [rank - len(own) + 3 for own, rank in zip(given, ranks, strict=True) if "..." in own]
    batch = "".join(spare[: max(counts, default=0)])
    if not arrow:
        result = batch + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    elif batch and "..." not in result:
        return None
    given, result = [own.replace("...", batch, 1) for own in given], result.replace("...", batch, 1)
    for letters, rank in zip([*given, result], [*ranks, len(result)], strict=True):
        is_a_word = letters.isascii() and all(map(str.isalpha, letters))
        if not (is_a_word and len(letters) == len(set(letters)) == rank):
            return None
    return given, result


def gather(trace: Tracer, array: Any, indices: Sequence[Any]) -> Any:
    """`array[indices]`, for arrays of integers. It is here and now that they are checked."""
    sources = list(map(source_of_array, indices))
    are_integers = all(
        type(x) in (np.ndarray, Lazy) and x.dtype.kind in "iu" and x.shape for x in sources
    )
    if not (trace.has_data and are_integers and len(indices) <= array.ndim):
        return NotImplemented
    row = array.shape[len(indices) :]
    is_large = max(x.size for x in sources) * 8 >= max(trace.threshold, 1)
    has_short_rows = len(row) <= 1 and math.prod(row) <= SHORT
    if not (is_large and has_short_rows and 0 < array.size < 2**31):
        return NotImplemented
    if not all(map(is_in_c_order, sources)):
        return NotImplemented
    if not (array := trace.materialize(array)).flags.c_contiguous:
        return NotImplemented
    if not _are_in_range(trace, indices, array.shape):
        return NotImplemented
    if row:
        columns = np.arange(row[0], dtype=np.uint8)
        indices = [*(trace.item(x, (..., None)) for x in indices), columns]
    return trace.apply(_GATHER, [array, *indices])


def _are_in_range(trace: Tracer, indices: Sequence[Any], shape: Sequence[int]) -> bool:
    pairs = zip(indices, shape, strict=False)
    doubtful = [(x, length) for x, length in pairs if x.dtype != np.uint8 or length < 256]
    ends = [step(trace, end, x) for x, _ in doubtful for end in (np.min, np.max)]
    if any(x is NotImplemented for x in ends):
        return False
    ends = trace.materialize(Pack(ends))
    return all(
        -length <= int(low) and int(high) < length
        for (_, length), low, high in zip(doubtful, ends[::2], ends[1::2], strict=True)
    )


def _take(trace: Tracer, a: Any, indices: Any, axis: Any = None) -> Any:
    if type(a) not in ARRAY_CLASSES or getattr(indices, "dtype", None) == np.uint64:
        return NotImplemented
    is_by_rows = a.ndim == 1 if axis is None else type(axis) is int and axis == 0
    return gather(trace, a, [indices]) if is_by_rows else NotImplemented


def _along(trace: Tracer, a: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return trace.item(a, (*[ALL] * (axis % a.ndim), slice(start, stop)))


def _diff(trace: Tracer, a: Any, n: int = 1, axis: int = -1) -> Any:
    n, axis = operator.index(n), operator.index(axis)
    if type(a) not in ARRAY_CLASSES or not (0 < n <= 4 and -a.ndim <= axis < a.ndim):
        return NotImplemented
    function = np.not_equal if a.dtype == np.bool_ else np.subtract
    for _ in range(n):
        a = step(trace, function, _along(trace, a, axis, 1, None), _along(trace, a, axis, None, -1))
        if a is NotImplemented:
            break
    return a


def _gradient(trace: Tracer, f: Any, *spacings: Any, axis: Any = None) -> Any:
    """`np.gradient`, at an even spacing."""
    if not joining.is_worth_joining(trace, [f]) or f.dtype.char not in "fd" or min(f.shape) < 3:
        return NotImplemented
    axes = range(f.ndim) if axis is None else [operator.index(axis)]
    if len(spacings) <= 1:
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes) or not all(type(h) in (int, float) for h in spacings):
        return NotImplemented
    if not (all(-f.ndim <= k < f.ndim for k in axes) and is_in_c_order(f := trace.materialize(f))):
        return NotImplemented

    def along(axis: int, spacing: float) -> Any:
        def slope(ahead: tuple[Any, Any], behind: tuple[Any, Any], distance: float) -> Any:
            ends = _along(trace, f, axis, *ahead), _along(trace, f, axis, *behind)
            return step(trace, np.divide, step(trace, np.subtract, *ends), distance)

        pieces = [
            slope((1, 2), (0, 1), spacing),
            slope((2, None), (None, -2), 2.0 * spacing),
            slope((-1, None), (-2, -1), spacing),
        ]
        if any(x is NotImplemented for x in pieces):
            return NotImplemented
        return joining.along_an_axis(trace, pieces, axis)

    results = list(map(along, axes, spacings))
    if any(x is NotImplemented for x in results):
        return NotImplemented
    return results[0] if len(results) == 1 else trace.packed(tuple(results))


def outer(trace: Tracer, function: np.ufunc, a: Any, b: Any, /) -> Any:
    """A ufunc's `outer`."""
    if not ARRAY_CLASSES.issuperset(map(type, (a, b))) or not (a.ndim and function.nout == 1):
        return NotImplemented
    return step(trace, function, trace.item(a, (..., *[None] * b.ndim)), b)


def _outer_product(trace: Tracer, a: Any, b: Any) -> Any:
    are_vectors = getattr(a, "ndim", 0) == getattr(b, "ndim", 0) == 1
    return outer(trace, np.multiply, a, b) if are_vectors else NotImplemented


def _flip(trace: Tracer, m: Any, axis: int) -> Any:
    if type(m) is not Proxy or not -m.ndim <= operator.index(axis) < m.ndim:
        return NotImplemented
    return trace.item(m, (*[ALL] * (axis % m.ndim), slice(None, None, -1)))


def _average(
    trace: Tracer, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Any:
    if weights is None:
        return step(trace, np.mean, a, axis=axis, keepdims=keepdims)
    if not (trace.has_data and _are_floats([a]) and type(weights) in ARRAY_CLASSES):
        return NotImplemented
    if weights.dtype.kind not in "fiub":
        return NotImplemented
    if weights.shape != a.shape:
        is_one_axis = type(axis) is int and -a.ndim <= axis < a.ndim
        if not is_one_axis or weights.shape != (a.shape[axis],):
            return NotImplemented
        shape = [n if k == axis % a.ndim else 1 for k, n in enumerate(a.shape)]
        weights = trace.materialize(weights).reshape(shape)
    dtype = np.result_type(a.dtype, weights.dtype)
    total = functools.partial(step, trace, np.sum, axis=axis, dtype=dtype, keepdims=keepdims)
    scale = trace.materialize(total(weights))
    if scale is NotImplemented or not scale.all():  # for which NumPy raises
        return NotImplemented
    weighted = total(step(trace, np.multiply, a, weights))
    if weighted is not NotImplemented and not weighted.ndim:
        return trace.materialize(weighted) / scale
    return step(trace, np.divide, weighted, scale)


RECIPES: dict[Any, Callable[..., Any]] = {
    operator.matmul: matmul,
    np.dot: _dot,
    np.einsum: _einsum,
    np.outer: _outer_product,
    np.take: _take,
    np.diff: _diff,
    np.gradient: _gradient,
    np.flip: _flip,
    np.average: _average,
}
