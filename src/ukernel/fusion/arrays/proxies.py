"""Stand-ins for pending arrays, and for the containers that hold some.

Guarded code hands them to its trace itself. Their own methods serve code that has no guards: a
function without source, and any at configure.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays.values import Value
from ukernel.runtime.operator import Operator, Symbolic

#: Python's operators, by their names in `operator`, and the ufuncs that they are on arrays.
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
UNARY = {"neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute}
#: What a stand-in can tell with no data.
PROPERTIES = frozenset({"dtype", "ndim", "itemsize", "shape", "size", "nbytes", "T"})


def python_operator(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")  # type: ignore[no-any-return]


class StandIn(Symbolic):
    """It stands for one array object. If that is a view, `view(base's array)` makes it."""

    __slots__ = ("__weakref__", "base", "has_views", "plain", "trace", "value", "view")

    def __init__(
        self, trace: Any, value: Value, base: "StandIn | None" = None, view: Any = None
    ) -> None:
        self.trace, self.value, self.base, self.view = trace, value, base, view
        self.has_views = False
        self.plain: Any = None

    def source(self) -> Any:
        """What a step is to read: its value; or once that is computed, its plain array."""
        if self.plain is not None:
            return self.plain
        value = self.value
        if self.base is not None and type(array := self.base.source()) is np.ndarray:
            array, self.base = self.view(array), None
            self.value = value = Value.at_hand(array, array.shape, array.dtype)
        is_plain = type(value.array) is np.ndarray and type(value.kind) is tuple
        if not (is_plain and self.base is None and self.trace.has_data):
            return value
        self.plain = value.array[()] if value.kind[1] is None else value.array
        return self.plain

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def itemsize(self) -> int:
        return self.value.dtype.itemsize  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[Any, ...]:
        shape = self.value.shape
        return (
            tuple(_OpenSize(self.trace) if n is None else n for n in shape)
            if None in shape
            else shape
        )

    @property
    def size(self) -> Any:
        return np.prod(self.shape) if None in self.value.shape else self.value.size

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(x, np.ndarray)` must go the way that it goes for an array."""
        return self.dtype.type if self.value.is_scalar else np.ndarray

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if self.ndim > 1 and len(self) <= _MOST_UNPACKED:
            return iter([self[k] for k in range(len(self))])
        rows: Iterator[Any] = iter(self.trace.real(self, "iterating"))
        return rows

    def __getitem__(self, index: Any) -> Any:
        return self.trace.shown(self.trace.item(self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.trace.store(value, self, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if not callable(getattr(np.ndarray, name)):
            return getattr(self.trace.real(self, f".{name}"), name)
        return Method(self, name)

    def __repr__(self) -> str:
        return f"<pending {self.dtype}{list(self.value.shape)}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.trace.real(self, "a conversion to a real array"), dtype, copy=copy)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __divmod__(self, other: Any) -> Any:
        return np.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return np.divmod(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.trace.unguarded(
            ufunc if method == "__call__" else getattr(ufunc, method), inputs, options
        )

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self.trace.unguarded(function, args, keywords)

    def apply(
        self, function: Operator[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
    ) -> Any:
        return self.trace.unguarded(function, args, kw if out is None else kw | {"out": out})

    __hash__ = None  # type: ignore[assignment]


_MOST_UNPACKED = 8  # rows, as in x, y, z = points.T


class Method:
    """One of an array's methods, on a stand-in."""

    def __init__(self, owner: StandIn, name: str) -> None:
        self.owner, self.name = owner, name

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.owner.trace.unguarded(self, args, keywords)


class Pack:
    """A tuple, list or dict that guarded code has just made, with stand-ins in it."""

    __slots__ = ("is_settled", "items")

    def __init__(self, items: Any) -> None:
        self.items, self.is_settled = items, False

    def __iter__(self) -> Iterator[Any]:
        yield from self.items


class _OpenSize:
    """A size that is left open at configure."""

    def __init__(self, trace: Any) -> None:
        self._trace = trace

    def _refuse(self, *_: Any, **__: Any) -> Any:
        self._trace.refuse(
            "a size that is None",
            "configure with that size, or use mean in place of a division by it",
        )

    __index__ = __float__ = __bool__ = __array__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __pow__ = __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = _refuse
    __neg__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _forwarded(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if name[0] == "i" and name[1:] in BINARY:
            return self.trace.shown(self.trace.update(name[1:], *operands))
        return self.trace.shown(self.trace.operate(name, operands))

    return method


def _on_the_data(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    return lambda self, *others: function(self.trace.real(self, what), *others)


for _name in (*BINARY, *(f"i{name}" for name in BINARY), *COMPARISONS, *UNARY):
    setattr(StandIn, f"__{_name}__", _forwarded(_name))
for _name in BINARY:
    setattr(StandIn, f"__r{_name}__", _forwarded(_name, reflected=True))
_function: Any
for _function in (bool, operator.contains):
    setattr(
        StandIn,
        f"__{_function.__name__}__",
        _on_the_data(_function, "a branch on an array's values"),
    )
for _function in (float, int, complex, round, operator.index):
    setattr(
        StandIn,
        f"__{_function.__name__}__",
        _on_the_data(_function, "a conversion to a Python number"),
    )
