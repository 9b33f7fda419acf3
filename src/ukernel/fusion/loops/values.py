"""What the compiler knows of each value in a loop: its type for certain, and its data as IR."""

import ast
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Index, Pointer
from ukernel.codegen.spans import is_known
from ukernel.codegen.values import Vec, constant
from ukernel.core.dtypes import DType

PythonNumber: TypeAlias = bool | int | float | complex
Order: TypeAlias = tuple[int, ...]

PYTHON_NUMBERS = (bool, int, float, complex)
_INTEGER_NAMES = [f"{sign}int{size}" for size in (8, 16, 32, 64) for sign in ("", "u")]
#: NumPy's scalar types that native code computes with.
NUMPY_NUMBERS = tuple(
    np.dtype(name).type
    for name in ("bool", *_INTEGER_NAMES, "float32", "float64", "complex64", "complex128")
)
MIN_INT, MAX_INT = -(2**63), 2**63 - 1
MAX_RANK = 6
#: No axis is longer, so that arithmetic on sizes cannot overflow.
MAX_LENGTH = 2**44
#: An array statement of this many elements is left to the tracer, which has the threads.
LARGE = 2**18
#: The same in a function with no loops, where the tracer's own cost is paid only once.
LARGE_WITHOUT_LOOPS = 2**15
#: Among an array's `memory`: any of the buffers that native code allocates.
ANY_BUFFER = "buffer"


class Unsupported(Exception):
    """A construct that native code does not do. It `is_final` if no other types would help."""

    def __init__(self, construct: str, is_final: bool = False) -> None:
        super().__init__(construct)
        self.construct, self.is_final = construct, is_final
        self.line = 0
        self.function = ""

    def at(self, node: ast.AST) -> Self:
        """Note where the construct is, unless a more exact place is known."""
        self.line = self.line or getattr(node, "lineno", 0)
        return self

    def __str__(self) -> str:
        helper = f" in {self.function}" if self.function else ""
        return f"line {self.line}{helper}: {self.construct}" if self.line else self.construct


@dataclass(frozen=True, eq=False)
class Scalar:
    """A Python number or a NumPy scalar. `parts` has its value, and then any imaginary part.

    `known` is the value of a constant. A Python int lies from `low` to `high`. `as_floats` has
    conversions to floating-point dtypes that have been made already.
    """

    type: type
    parts: tuple[Vec, ...]
    known: PythonNumber | None = None
    low: int = MIN_INT
    high: int = MAX_INT
    as_floats: Mapping[str, Vec] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return np.dtype(self.type)

    @property
    def vec(self) -> Vec:
        """The value, or its real part."""
        return self.parts[0]

    @property
    def is_python(self) -> bool:
        return self.type in PYTHON_NUMBERS


@dataclass(frozen=True, eq=False)
class Mixed:
    """A number or `None`, whose type is one of several, as `s` is in `s = 0; s += x[i]`.

    `tag` says which. Types with the same representation share one of the `fields`.
    """

    types: tuple[type, ...]
    tag: Vec
    fields: Mapping[str, Vec]


@dataclass(frozen=True, eq=False)
class ArrayView:
    """An array in memory. Sizes, and strides in bytes, are Python ints where they are constant.

    `order` lists the axes from the slowest in memory to the fastest, and an array `is_dense` if it
    has no gaps. Its data belongs either to the object `base`, or to the pool's buffer whose bit is
    set in `buffer`. `memory` names the inputs and allocations that this may be. `depth` is that of
    the outermost call that may see it.
    """

    dtype: DType
    shape: tuple[Index, ...]
    order: Order
    strides: tuple[Index, ...]
    data: Pointer
    base: Pointer
    buffer: Index
    is_view: Index
    memory: frozenset[str]
    is_dense: bool
    is_writeable: bool = True
    depth: int = 0

    def address(self, index: Sequence[Index]) -> Pointer:
        """Where an element is. An axis whose length is the constant 1 is broadcast."""
        place = self.data
        for axis in self.order:
            is_fixed = is_known(self.shape[axis], 1) or is_known(self.strides[axis], 0)
            if not (is_fixed or is_known(index[axis], 0)):
                place += index[axis] * self.strides[axis]
        return place


@dataclass(frozen=True, eq=False)
class Elementwise:
    """An array that has not been computed: `function` of its operands, which have its rank.

    Without a function it is complex, and its two operands are its parts. `order` is the one that
    NumPy would give it, and `cost` is about the number of additions that an element takes.
    """

    dtype: DType
    shape: tuple[Index, ...]
    order: Order
    function: Callable[..., Vec] | None
    operands: tuple["Scalar | ArrayView | Elementwise", ...]
    cost: int = 0


@dataclass(frozen=True, eq=False)
class Items:
    """A tuple of values; or a list, which native code never changes."""

    items: tuple["LoopValue", ...]
    is_list: bool = False


@dataclass(frozen=True, eq=False)
class Character:
    """An item of a string, by its code point."""

    code: Vec


@dataclass(frozen=True, eq=False)
class Opaque:
    """Any other object: a constant, or else the input with this `name`, of which it is a sample."""

    sample: Any
    name: str = ""


@dataclass(frozen=True, eq=False)
class PerhapsUnbound:
    """A variable that has been assigned only on some of the paths that lead here."""

    value: "LoopValue"
    is_bound: Vec


class SliceOf(NamedTuple):
    """A slice within a subscript."""

    start: "LoopValue"
    stop: "LoopValue"
    step: "LoopValue"


AnyArray: TypeAlias = ArrayView | Elementwise
Numeric: TypeAlias = Scalar | ArrayView | Elementwise
LoopValue: TypeAlias = Numeric | Mixed | Items | Character | Opaque | PerhapsUnbound

NONE = Opaque(None)


def random_generators() -> list[type]:
    """The classes of random generators. NumPy's are not imported for this."""
    in_numpy = sys.modules.get("numpy.random")
    return [random.Random, *((in_numpy.RandomState, in_numpy.Generator) if in_numpy else ())]


def is_none(value: object) -> bool:
    """Whether a value is `None` for certain."""
    return isinstance(value, Opaque) and value.sample is None


def part_dtype(dtype: DType) -> str:
    """The name of a real dtype, or of a complex one's parts."""
    return f"float{4 * dtype.itemsize}" if dtype.kind == "c" else _NAMES[dtype]


_NAMES = {np.dtype(kind): np.dtype(kind).name for kind in NUMPY_NUMBERS}  # `.name` is slow


def field_names(kind: type) -> tuple[str, ...]:
    """The fields that hold a number of this type. A field's name starts with its dtype."""
    if kind is NoneType:
        return ()
    name = part_dtype(np.dtype(kind))
    return (name, f"{name} imag") if np.dtype(kind).kind == "c" else (name,)


def literal(fn: Function, number: PythonNumber) -> Scalar:
    """A constant Python number."""
    if isinstance(number, complex):
        parts = (constant(fn, part, "float64") for part in (number.real, number.imag))
        return Scalar(complex, tuple(parts), number)
    if isinstance(number, float):
        return Scalar(float, (constant(fn, number, "float64"),), number)
    if not MIN_INT <= number <= MAX_INT:
        raise Unsupported("an integer beyond 64 bits")
    vec = constant(fn, number, "bool" if isinstance(number, bool) else "int64")
    return Scalar(type(number), (vec,), number, int(number), int(number))


def size_as_int(fn: Function, size: Index, high: int = MAX_LENGTH) -> Scalar:
    """A length, as the Python int that a program sees."""
    return literal(fn, size) if isinstance(size, int) else Scalar(int, (size,), low=0, high=high)


def is_same(a: Index | Pointer, b: Index | Pointer) -> bool:
    """Whether two values are equal whenever the code runs."""
    return bool(getattr(a, "ref", a) == getattr(b, "ref", b))


def long_axes(x: AnyArray) -> list[int]:
    """The axes whose length is not the constant 1, from the slowest to the fastest."""
    return [axis for axis in x.order if not is_known(x.shape[axis], 1)]


def normal_order(order: Sequence[int], shape: Sequence[Index]) -> Order:
    """An order of all the axes, where those of length 1, which need no place, keep their own."""
    moving = (axis for axis in order if not is_known(shape[axis], 1))
    return tuple(axis if is_known(n, 1) else next(moving) for axis, n in enumerate(shape))


def rearranged(x: Any, axes: Sequence[int | None]) -> Any:
    """An array with these of its axes, where `None` is a new one. Those left out have length 1."""
    done: dict[int, Numeric] = {}

    def visit(y: Numeric) -> Numeric:
        if isinstance(y, Scalar) or id(y) in done:
            return done.get(id(y), y)
        shape = tuple(1 if axis is None else y.shape[axis] for axis in axes)
        order = normal_order([axes.index(axis) for axis in y.order if axis in axes], shape)
        if isinstance(y, Elementwise):
            operands = tuple(map(visit, y.operands))
            done[id(y)] = replace(y, shape=shape, order=order, operands=operands)
        else:
            strides = tuple(0 if axis is None else y.strides[axis] for axis in axes)
            done[id(y)] = replace(y, shape=shape, order=order, strides=strides)
        return done[id(y)]

    return visit(x)


def with_rank(x: Any, rank: int) -> Any:
    """An array with new first axes, as for broadcasting. A scalar stays as it is."""
    if isinstance(x, Scalar) or len(x.shape) == rank:
        return x
    return rearranged(x, [*[None] * (rank - len(x.shape)), *range(len(x.shape))])


def arrays_within(*values: LoopValue) -> Iterator[ArrayView]:
    """The arrays in memory that these values are, hold or read."""
    waiting, seen = list(values), set()
    while waiting:
        value = waiting.pop()
        if value in seen:
            continue
        seen.add(value)
        if isinstance(value, ArrayView):
            yield value
        elif isinstance(value, Elementwise):
            waiting += value.operands
        elif isinstance(value, Items):
            waiting += value.items
        elif isinstance(value, PerhapsUnbound):
            waiting.append(value.value)


def described(value: object) -> str:
    """A value's type, for a message."""
    if isinstance(value, ArrayView | Elementwise):
        return f"a {len(value.shape)}-d array of {value.dtype}"
    if isinstance(value, Scalar | Mixed):
        types = value.types if isinstance(value, Mixed) else [value.type]
        return " or ".join(kind.__name__ for kind in types)
    if isinstance(value, Opaque) and type(value.sample) is np.ndarray:
        return f"a {value.sample.ndim}-d array of {value.sample.dtype}"
    if isinstance(value, Opaque):
        is_long = type(value.sample) is int
        return "an integer beyond 64 bits" if is_long else type(value.sample).__name__
    return {SliceOf: "a slice", Character: "a character"}.get(type(value), "a tuple or list")
