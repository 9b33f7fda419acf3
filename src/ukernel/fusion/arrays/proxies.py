"""Proxies for pending arrays, and packs for the containers that hold some.

Guarded code hands them to its tracer itself. Their own methods serve code that has no guards: a
function without source, and any function at configure.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.graph.table import BINARY, COMPARISONS, UNARY
from ukernel.runtime.symbolic import Symbolic

#: The attributes that a proxy has with no data.
PROPERTIES = frozenset(
    {"dtype", "ndim", "itemsize", "shape", "size", "nbytes", "T", "real", "imag"}
)
_MAX_UNPACKED = 8  # rows that stay pending, as in x, y, z = points.T


class Proxy(Symbolic):
    """It stands for one array object. If that is a view, `view(base's array)` makes it."""

    __slots__ = ("__weakref__", "base", "has_views", "scalar", "trace", "value", "view")

    def __init__(
        self, trace: Any, value: Lazy, base: "Proxy | None" = None, view: Any = None
    ) -> None:
        self.trace, self.value, self.base, self.view = trace, value, base, view
        self.has_views = False
        self.scalar: Any = None

    def source(self) -> Any:
        """What a step is to read: its value, or once that is computed, its array or scalar."""
        value = self.value
        if self.base is not None:
            if type(whole := self.base.source()) is Lazy:
                return value
            array, self.base = self.view(whole), None
            self.value = value = Lazy.at_hand(array, array.shape, array.dtype)
        if value.array is None or not self.trace.has_data:
            return value
        if value.is_scalar and self.scalar is None:
            self.scalar = value.array[()]
        return value.array if self.scalar is None else self.scalar

    def is_pending(self) -> bool:
        """Whether its array has yet to be made."""
        if self.base is not None:
            self.source()  # which makes the view, if its base has been computed
        return self.base is not None or self.value.array is None

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def itemsize(self) -> int:
        return self.value.dtype.itemsize

    @property
    def shape(self) -> tuple[Any, ...]:
        shape = self.value.shape
        return tuple(self.trace.open_shape(self)) if None in shape else shape

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return Method("transpose", self)()

    @property
    def real(self) -> Any:
        return self.trace.shown(self.trace.call(np.real, self)())

    @property
    def imag(self) -> Any:
        return self.trace.shown(self.trace.call(np.imag, self)())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(x, np.ndarray)` must go the way that it goes for an array."""
        return self.dtype.type if self.value.is_scalar else np.ndarray

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if self.ndim > 1 and len(self) <= _MAX_UNPACKED:
            return iter([self[k] for k in range(len(self))])
        rows = self.trace.materialize(self, "iterating over an array")
        return map(self.trace.shown, rows)

    def __getitem__(self, index: Any) -> Any:
        return self.trace.shown(self.trace.item(self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.trace.store([value], self, index)

    def __repr__(self) -> str:
        return f"<pending {self.dtype}{list(self.value.shape)}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(
            self.trace.materialize(self, "a conversion to a real array"), dtype, copy=copy
        )

    def __copy__(self, memo: Any = None) -> Any:
        return Method("copy", self)("K")

    __deepcopy__ = __copy__

    def __divmod__(self, other: Any) -> Any:
        return np.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return np.divmod(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.trace.unguarded(function, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self.trace.unguarded(function, args, keywords)

    def apply(
        self, function: Callable[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
    ) -> Any:
        return self.trace.unguarded(function, args, kw if out is None else kw | {"out": out})

    __hash__ = None  # type: ignore[assignment]


class Method:
    """One of an array's methods, on a proxy."""

    __slots__ = ("name", "owner")

    def __init__(self, name: str, owner: Proxy) -> None:
        self.owner, self.name = owner, name

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.owner.trace.unguarded(self, args, keywords)


class Pack:
    """A tuple, list or dict that guarded code has just made, with proxies in it."""

    __slots__ = ("is_open", "items")

    def __init__(self, items: Any) -> None:
        self.items, self.is_open = items, False

    def __iter__(self) -> Iterator[Any]:
        items: Iterable[Any] = self.items
        return iter(items)

    def opened(self) -> Any:
        """The container itself, with arrays in place of its proxies, which have been computed."""
        if not self.is_open:
            items = list(self.items) if type(self.items) is tuple else self.items
            for key in list(items) if type(items) is dict else range(len(items)):
                item = items[key]
                items[key] = item.opened() if type(item) is Pack else unwrapped(item)
            self.items = tuple(items) if type(self.items) is tuple else items
            self.is_open = True
        return self.items


PROXY_CLASSES = frozenset({Proxy, Pack})
ARRAY_CLASSES = frozenset({np.ndarray, Proxy})


def unwrapped(x: Any) -> Any:
    """The array or the container, if a proxy or a pack already has it; otherwise x itself.

    Every guard starts with this. So no recipe sees a proxy whose array the function could have
    reshaped, or NumPy could have laid out in another way.
    """
    if type(x) is Proxy:
        is_pending = x.base is None and x.value.array is None
        return x if is_pending or type(source := x.source()) is Lazy else source
    return x.items if type(x) is Pack and x.is_open else x


def values_in(x: Any) -> list[Lazy]:
    """The values that must be computed for a proxy, or for all in a pack, to have arrays."""
    if type(x) is Proxy and x.is_pending():
        return [x.value] if x.base is None else values_in(x.base)
    if type(x) is Pack and not x.is_open:
        items = x.items.values() if type(x.items) is dict else x.items
        return [value for item in items for value in values_in(item)]
    return []


def source_of_array(x: Any) -> Any:
    """What a step is to read, for an array or a proxy."""
    return x.source() if type(x) is Proxy else x


def _forwarded(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Proxy, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if name.startswith("i") and name[1:] in BINARY:
            return self.trace.shown(self.trace.update(name[1:], *operands))
        return self.trace.shown(self.trace.operate(name, operands))

    return method


def _on_the_data(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    return lambda self, *others: function(self.trace.materialize(self, what), *others)


def _attribute(name: str) -> property:
    """One of an array's attributes that a proxy does not have in its own right."""
    if callable(getattr(np.ndarray, name)):
        return property(functools.partial(Method, name))
    return property(lambda self: getattr(self.trace.materialize(self, f"reading .{name}"), name))


for _name in vars(np.ndarray).keys() - vars(Proxy).keys():
    if not _name.startswith("_"):
        setattr(Proxy, _name, _attribute(_name))
for _name in (*BINARY, *(f"i{name}" for name in BINARY), *COMPARISONS, *UNARY):
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in BINARY:
    setattr(Proxy, f"__r{_name}__", _forwarded(_name, reflected=True))
_function: Any
for _function in (bool, operator.contains):
    setattr(
        Proxy,
        f"__{_function.__name__}__",
        _on_the_data(_function, "a branch on an array's values"),
    )
for _function in (float, int, complex, round, operator.index):
    setattr(
        Proxy,
        f"__{_function.__name__}__",
        _on_the_data(_function, "a conversion to a Python number"),
    )
