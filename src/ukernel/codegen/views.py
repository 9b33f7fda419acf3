"""`View`: an array inside generated code, indexed by element."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from ukernel.codegen import spans
from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.memory import Index, Pointer, choose, word
from ukernel.codegen.spans import Span, is_known
from ukernel.codegen.values import Operand, Vec, constant, where
from ukernel.core.dtypes import bits


class _Transform(NamedTuple):
    """A function that is fused into a view's loads, or into its stores.

    It is given the value, and then the element at the same index of each of the `others`.
    """

    at_load: bool
    function: Callable[..., Vec]
    others: tuple["View", ...]


@dataclass(frozen=True, eq=False)
class View:
    """An array in a routine, with a `dtype` and a `shape`. Nothing checks an index.

    `x[i, j]` is one element, and `x[i, span]` a vector of them. Fewer indices, or slices, give a
    view of a part. Assigning stores, and converts as `Vec.to` does. A vector is quick to load or
    store along a last axis that is contiguous, and is taken lane by lane otherwise.

    Nothing counts from the end, so a negative Python int is refused, and a slice's bounds are not
    clipped. The sizes in `shape` are int64 values.
    """

    start: Pointer
    dtype: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # in bytes; a Python int is known when the code is compiled
    transforms: tuple[_Transform, ...] = ()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the last axis is known to be contiguous."""
        return bool(self.strides) and is_known(self.strides[-1], bits(self.dtype) // 8)

    @property
    def _storage_dtype(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    def __getitem__(self, index: Any) -> Any:
        part, span = self._select(index)
        if span is None and part.ndim > 0:
            return part
        if span is not None and part.ndim > 1:
            raise TypeError(f"a span needs an index for each of the {self.ndim} axes")
        if span is None:
            value = part.start.load(self._storage_dtype)
        else:
            value = spans.load(part.start, part.strides[0], self._storage_dtype, span)
        if self.dtype == "bool":
            value = value != 0
        return self._transformed(value, index, at_load=True)

    def __setitem__(self, index: Any, value: Operand) -> None:
        part, span = self._select(index)
        if part.ndim > (0 if span is None else 1):
            raise TypeError(f"a store needs an index for each of the {self.ndim} axes")
        lanes = None if span is None else span.lanes
        x = value if isinstance(value, Vec) else constant(self.start.fn, value, self.dtype)
        x = self._transformed(x.spread(lanes), index, at_load=False)
        x = (x != 0 if self.dtype == "bool" else x).to(self._storage_dtype).spread(lanes)
        if x.lanes != lanes:
            raise TypeError(f"cannot store {x.lanes} lanes in {lanes or 'one element'}")
        if span is None:
            part.start.store(x)
        else:
            spans.store(part.start, part.strides[0], x, span)

    def __iter__(self) -> NoReturn:
        raise TypeError("a view's length is known only when it runs; use loop(x.shape[0])")

    def loading(self, function: Callable[..., Vec], *others: "View") -> "View":
        """Return this view, with `function(value, *others)` applied to whatever is loaded from it.

        `others` are views that are read at the same index. They may lack leading axes.
        """
        transform = _Transform(at_load=True, function=function, others=self._broadcast_all(others))
        return replace(self, transforms=(*self.transforms, transform))

    def storing(self, function: Callable[..., Vec], *others: "View") -> "View":
        """Return this view, with `function(value, *others)` applied to whatever is stored in it.

        The function that was added last is applied first. So the epilogue
        `out.storing(activation).storing(operator.add, bias)` adds the bias before it activates.
        """
        transform = _Transform(at_load=False, function=function, others=self._broadcast_all(others))
        return replace(self, transforms=(transform, *self.transforms))

    def transposed(self) -> "View":
        """Return the same elements, with the axes in reverse order."""
        transforms = self._map_others(View.transposed)
        return View(self.start, self.dtype, self.shape[::-1], self.strides[::-1], transforms)

    def reshaped(self, *shape: Index, dtype: str | None = None) -> "View":
        """View the memory from this view's start as an array in C order, of `dtype` if given.

        Sizes that are Python ints become constants in the code.
        """
        if self.transforms or not self.is_contiguous:
            raise TypeError("only a contiguous view without loading or storing can be reshaped")
        return dense_view(self.start, dtype or self.dtype, shape)

    def unless(self, condition: Vec, other: "View") -> "View":
        """Return this view, or the `other` if a scalar condition holds: a row of padding, say.

        Both must be contiguous rows or matrices.
        """
        kind = self.ndim, self.dtype
        if not all(x.is_contiguous and (x.ndim, x.dtype) == kind for x in (self, other)):
            raise TypeError("unless chooses between two contiguous rows or matrices of one dtype")
        pairs = zip(other.strides[:-1], self.strides[:-1], strict=True)
        outer = [where(condition, *(word(condition.fn, x) for x in pair)) for pair in pairs]
        start = choose(condition, other.start, self.start)
        return replace(self, start=start, strides=(*outer, self.strides[-1]))

    def prefetch(self, *index: Index | Span, ahead: Index = 0) -> None:
        """Ask for the cache lines of an element or a span, or for those so many bytes `ahead`.

        They may lie outside the array. A span that is not contiguous is not prefetched.
        """
        part, span = self._select(index)
        if span is not None and not part.is_contiguous:
            return
        size = 1 if span is None else span.lanes * bits(self.dtype) // 8
        for offset in range(0, size, CACHE_LINE):
            (part.start + ahead + offset).prefetch()

    def _select(self, index: Any) -> tuple["View", Span | None]:
        """Return the part that an index selects, and its span if any. A span's axis remains."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) > self.ndim:
            raise TypeError(f"given {len(items)} indices for a view of {self.ndim} axes")
        start, shape, strides, span = self.start, [], [], None
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            item: Any = items[axis] if axis < len(items) else slice(None)
            if isinstance(item, Span):
                first, span = item.start, item
                shape.append(size)
                strides.append(stride)
            elif isinstance(item, slice):
                _refuse_negative(item.start, item.stop)
                first = 0 if item.start is None else item.start
                length = (size if item.stop is None else item.stop) - first
                shape.append(length if item.step is None else -(-length // item.step))
                strides.append(stride if item.step is None else stride * item.step)
            else:
                _refuse_negative(item)
                first = item
            if not (is_known(first, 0) or is_known(stride, 0)):
                start += _checked(first) * stride
        transforms = self._map_others(lambda other: other._select(index)[0])
        return View(start, self.dtype, tuple(shape), tuple(strides), transforms), span

    def _map_others(self, change: Callable[["View"], "View"]) -> tuple[_Transform, ...]:
        """Return the transforms, with a change applied to each of the views that they read."""
        return tuple(
            transform._replace(others=tuple(map(change, transform.others)))
            for transform in self.transforms
        )

    def _transformed(self, value: Vec, index: Any, at_load: bool) -> Vec:
        for transform in self.transforms:
            if transform.at_load == at_load:
                value = transform.function(value, *(other[index] for other in transform.others))
        return value

    def _broadcast_all(self, others: Sequence["View"]) -> tuple["View", ...]:
        return tuple(map(self._broadcast, others))

    def _broadcast(self, other: "View") -> "View":
        """Give another view this one's shape, by adding leading axes with a stride of 0."""
        missing = self.ndim - other.ndim
        if missing < 0:
            raise TypeError(f"a view of {self.ndim} axes cannot read one of {other.ndim} beside it")
        strides = (0,) * missing + other.strides
        transforms = other._map_others(self._broadcast)
        return View(other.start, other.dtype, self.shape, strides, transforms)


def dense_view(start: Pointer, dtype: str, shape: Sequence[Index]) -> View:
    """Return a view of an array in C order."""
    sizes: list[Any] = list(shape)
    strides = [math.prod(sizes[axis + 1 :], start=bits(dtype) // 8) for axis in range(len(sizes))]
    return View(start, dtype, tuple(shape), tuple(strides))


def _refuse_negative(*indices: object) -> None:
    for index in indices:
        if isinstance(index, int) and index < 0:
            raise TypeError(f"{index} would not count from the end; write x.shape[k] - {-index}")


def _checked(index: object) -> Index:
    if isinstance(index, Vec) and index.lanes is None and not index.is_float:
        return index.wrap("int64")
    if isinstance(index, int):
        return index
    given = f"{index.lanes or 1} of {index.dtype}" if isinstance(index, Vec) else repr(index)
    raise TypeError(f"an index is one integer, a slice or a span; given {given}")
