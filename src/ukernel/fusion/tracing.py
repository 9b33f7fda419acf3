"""Stand-ins for arrays, which note what a function does with them.

A function is traced at every one-shot call, so a step that has been seen before must cost no more
than NumPy's own call: one look-up, by its meaning and its operands' nodes.
"""

import bisect
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.core.arrays import as_array
from ukernel.core.dtypes import ALL, Array, DType, name_of
from ukernel.core.errors import ValidationError
from ukernel.core.numbers import Numbers
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion import meanings, numpy_calls, operator_calls
from ukernel.fusion.actions import of_any_size
from ukernel.fusion.arguments import Argument, settled
from ukernel.fusion.errors import OUTSIDE, cannot_fuse, refused
from ukernel.fusion.nodes import (
    NUMBERS,
    ArrayLeaf,
    Computed,
    Node,
    Number,
    NumberLeaf,
    Operand,
    ancestors,
)
from ukernel.fusion.numpy_calls import REDUCING_UFUNCS, REDUCTIONS, into, product
from ukernel.runtime.operator import Operator, Symbolic

# Between two of these, every dtype holds all ints or none.
_LIMITS = sorted([0, *(sign * 2**n for n in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1))])
_new, _ndarray, _power = object.__new__, np.ndarray, np.power


def kind_of(number: Any) -> Any:
    """What NumPy's and ukernel's treatment of a number can depend on."""
    kind = type(number)
    if (kind is int and not 0 <= number < 128) or isinstance(number, np.signedinteger):
        return kind, bisect.bisect(_LIMITS, int(number))
    return kind


def range_of(number: Any) -> str:
    """The same for a Python int, in words."""
    if type(number) is not int:
        return "not an int"
    place = bisect.bisect(_LIMITS, number)
    if place in (0, len(_LIMITS)):
        return "an int below -2**64" if number < 0 else "an int from 2**64 up"
    return f"an int from {_LIMITS[place - 1]} to {_LIMITS[place] - 1}"


def _sign_of(exponent: Any) -> str:
    return "negative" if exponent < 0 else "not negative"


class Trace:
    """One call's arrays and numbers. `known` has the nodes that the function's calls have made.

    At configure, an array may be a description, and `origins` has the numbers and arrays that
    come from arguments which a run may change.
    """

    __slots__ = ("_copies", "arrays", "known", "numbers", "origins")

    def __init__(self, known: dict[Any, Any]) -> None:
        self.known = known
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        self.origins: dict[tuple[type, int], Argument] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}

    def stand_in(self, node: Node) -> "Traced":
        traced = _new(Traced)
        traced.trace, traced.node = self, node
        return traced

    def array(self, array: Array) -> Node:
        """The leaf for an array that will not change before the chain runs."""
        key = array.dtype, array.ndim, len(self.arrays)
        node: Node | None = self.known.get(key)
        if node is None:
            if name_of(array.dtype) not in ALL:
                raise cannot_fuse(f"{array.dtype} data", "a chain holds only numbers")
            node = self.known[key] = ArrayLeaf(TensorInfo([None] * key[1], key[0]), key[2])
        self.arrays.append(array)
        return node

    def arguments(self, values: Sequence[Any]) -> list[Any] | None:
        """Stand-ins for the arrays, if all the values are plain arrays or numbers."""
        stand_ins = []
        for value in values:
            if type(value) is _ndarray:
                traced = _new(Traced)
                traced.trace, traced.node = self, self.array(value)
                stand_ins.append(traced)
            elif type(value) in NUMBERS:
                stand_ins.append(value)
            else:
                return None
        return stand_ins

    def described(self, info: TensorInfo, array: Array | None = None) -> Node:
        """The same, for data that may be quantized or weak."""
        key = of_any_size(info), len(self.arrays)
        self.arrays.append(info if array is None else array)
        node: Node = self.known.setdefault(key, ArrayLeaf(*key))
        return node

    def operand(self, value: Any) -> Any:
        """The `Operand` that stands for any value."""
        kind = type(value)
        if kind is Traced:
            if value.trace is not self:
                raise cannot_fuse("a value of another call", "pass it as an argument")
            return value.node
        if kind in NUMBERS:
            numbers = self.numbers
            key = kind if kind is float else kind_of(value), len(numbers)
            numbers.append(value)
            return self.known.get(key) or self.known.setdefault(key, Number(value, key[1]))
        if kind is Argument:
            return self._from_argument(value, self.operand(value.value))
        if kind is list and NUMBERS.issuperset(map(type, value)):
            return self.array(np.array(value))
        if kind is _OpenSize:
            operator.index(value)  # which is refused
        return self._captured(value if kind is _ndarray else read(settled(value)))

    def power(self, function: Callable[..., Any], base: Operand, exponent: Any) -> Any:
        """The stand-in for a power. Some exponents are part of the chain's structure."""
        kind = type(exponent)
        is_short = kind in (int, float) and exponent in meanings.SHORT_POWERS
        if not is_short or (NumberLeaf, len(self.numbers)) in self.origins:
            operand = self.operand(exponent)
        else:
            key = Number, kind, exponent
            operand = self.known.get(key) or self.known.setdefault(key, Number(exponent))
        result = self.step(meanings.power, function, base, operand)
        if kind is Argument and isinstance(operand, Number) and result.dtype.kind == "i":
            settled(exponent.noting(_sign_of, exponent))  # NumPy refuses a negative one
        return result

    def beside(self, value: Any, info: TensorInfo) -> Operand:
        """A list of numbers, as the input that one of ukernel's operators makes of it."""
        numbers: Any = Numbers.of(value.value if type(value) is Argument else settled(value))
        node = self.described(info, numbers.array(info))
        return self._from_argument(value, node) if type(value) is Argument else node

    def step(self, *key: Any) -> Any:
        """The stand-in for `meaning(*arguments)`, or a tuple of them."""
        found = self.known.get(key) or self.learn(key)
        return tuple(map(self.stand_in, found)) if type(found) is tuple else self.stand_in(found)

    def learn(self, key: tuple[Any, ...]) -> Any:
        meaning, *arguments = key
        is_ufunc = type(meaning) is np.ufunc
        if is_ufunc and meaning.signature:
            product()
        self.known[key] = found = meanings.ufunc(*key) if is_ufunc else meaning(*arguments)
        return found

    def shape(self, node: Node) -> Shape:
        if isinstance(node, ArrayLeaf):
            return self.arrays[node.index].shape  # type: ignore[no-any-return]
        key = node, *[array.shape for array in self.arrays]
        if key not in self.known:
            shapes: dict[Node, Shape] = {}
            for each in ancestors([node]):
                if isinstance(each, Computed):
                    shapes[each] = each.action.shape([shapes[x] for x in each.operands])
                else:
                    shapes[each] = self.shape(each) if each.ndim else ()
            self.known[key] = shapes[node]
        return self.known[key]  # type: ignore[no-any-return]

    def _captured(self, array: Array) -> Node:
        """An array that the function may yet change, as it may a buffer that it fills again."""
        seen, leaf = self._copies.get(id(array), (None, None))
        if seen is not None and seen() is array:
            copy = self.arrays[leaf.index]
            if copy is array or _are_identical(copy, array):
                return leaf  # type: ignore[no-any-return]
        node = self.array(array.copy() if array.flags.writeable else array)
        self._copies[id(array)] = weakref.ref(array), node
        return node

    def _from_argument(self, argument: Argument, leaf: Any) -> Any:
        self.origins[NumberLeaf if isinstance(leaf, Number) else ArrayLeaf, leaf.index] = argument
        return leaf


def read(value: Any) -> Array:
    """Anything like an array, as one."""
    if isinstance(value, np.matrix):
        raise cannot_fuse("a np.matrix", "its * is a matrix product; pass np.asarray of it")
    try:
        return as_array(value)
    except ValidationError as error:
        raise cannot_fuse(f"a {type(value).__name__}", str(error)) from None


def _are_identical(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.size < 4096 or a.itemsize > 8:
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: self.trace.step(ufunc, self.node)


def _binary(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """An operator's method, its reflection, and its form in place."""

    def forward(self: "Traced", other: Any) -> "Traced":
        trace = self.trace
        is_traced = type(other) is Traced and other.trace is trace
        key = ufunc, self.node, other.node if is_traced else trace.operand(other)
        result = _new(Traced)
        result.trace, result.node = trace, trace.known.get(key) or trace.learn(key)
        return result

    def reflected(self: "Traced", other: Any) -> "Traced":
        trace = self.trace
        key = ufunc, trace.operand(other), self.node
        result = _new(Traced)
        result.trace, result.node = trace, trace.known.get(key) or trace.learn(key)
        return result

    return forward, reflected, _in_place(forward)


def _in_place(method: Callable[..., "Traced"]) -> Callable[..., Any]:
    def in_place(self: "Traced", other: Any) -> "Traced":
        result = method(self, other)
        return result if self.node.is_scalar else self.overwritten(result)

    return in_place


_branch = refused("a branch on an array's values", "choose with np.where, np.clip or np.maximum")
_number = refused("a conversion to a Python number", "use NumPy's functions, not those of math")


class _OpenSize:
    """A size that is left open at configure."""

    __index__ = __float__ = __bool__ = __array__ = refused(
        "a size that is None", "configure with that size, or use mean in place of a division by it"
    )
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __index__
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __neg__ = __index__
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __index__


class Traced(Symbolic):
    """Stands for an array while a fused function is traced."""

    __slots__ = ("node", "trace")
    node: Node
    trace: Trace

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __lt__, __le__ = _binary(np.less)[0], _binary(np.less_equal)[0]
    __gt__, __ge__ = _binary(np.greater)[0], _binary(np.greater_equal)[0]
    __eq__, __ne__ = _binary(np.equal)[0], _binary(np.not_equal)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    __bool__ = __contains__ = _branch
    __float__ = __int__ = __index__ = __complex__ = __round__ = item = tolist = _number
    __matmul__ = __rmatmul__ = dot = product
    __getitem__ = __iter__ = refused(
        "indexing", f"to keep a reduced axis, give keepdims=True; otherwise {OUTSIDE}"
    )
    __setitem__ = refused("assignment to elements", "choose with np.where")
    __array__ = refused(
        "a conversion to a real array, as by np.asarray",
        "arguments are arrays already, and astype changes their dtype",
    )

    def __pow__(self, other: Any) -> Any:
        return self.trace.power(operator.pow, self.node, other)

    def __rpow__(self, other: Any) -> Any:
        return self.trace.step(meanings.power, operator.pow, self.trace.operand(other), self.node)

    __ipow__ = _in_place(__pow__)

    def __divmod__(self, other: Any) -> Any:
        return np.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return np.divmod(other, self)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def itemsize(self) -> int:
        return self.node.dtype.itemsize

    @property
    def shape(self) -> tuple[Any, ...]:
        shape = self.trace.shape(self.node)
        return tuple(_OpenSize() if n is None else n for n in shape) if None in shape else shape

    @property
    def size(self) -> Any:
        return functools.reduce(operator.mul, self.shape, 1)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(x, np.ndarray)` must go the way that it goes for an array."""
        return self.dtype.type if self.node.is_scalar else np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise cannot_fuse(f".{name}", OUTSIDE)

    def __repr__(self) -> str:
        return f"<traced {self.node.info}>"

    def astype(
        self, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True
    ) -> Any:
        _require_c_order(order)
        if not copy and self.dtype == dtype:
            return self
        return self.trace.step(meanings.astype, self.node, dtype, casting)

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype, order)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return numpy_calls.clip(self.trace, self, min, max, out)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        rounded = self.trace.step(meanings.rounded, self.node, operator.index(decimals))
        return into(out, rounded)

    sum, mean, var, std = map(REDUCTIONS.__getitem__, ("sum", "mean", "var", "std"))
    max, min, any, all = map(REDUCTIONS.__getitem__, ("max", "min", "any", "all"))

    def overwritten(self, value: "Traced") -> "Traced":
        """Stand for `value` from now on, under every name that the function has for this."""
        if isinstance(self.node, ArrayLeaf):
            raise cannot_fuse("a change to an argument", "write x = x + y in place of x += y")
        key = meanings.written_to, self.node, value.node
        self.node = self.trace.known.get(key) or self.trace.learn(key)
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        trace = self.trace
        if options or method != "__call__" or ufunc is _power or ufunc.nout > 1:
            return self._irregular_call(ufunc, method, inputs, options)
        key = (ufunc, self.node) if len(inputs) == 1 else (ufunc, *map(trace.operand, inputs))
        result = _new(Traced)
        result.trace, result.node = trace, trace.known.get(key) or trace.learn(key)
        return result

    def _irregular_call(
        self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        trace = self.trace
        if method == "reduce" and ufunc in REDUCING_UFUNCS and inputs[0] is self:
            return REDUCING_UFUNCS[ufunc](self, **{"axis": 0} | options)
        if method != "__call__":
            raise cannot_fuse(f"np.{ufunc.__name__}.{method}", OUTSIDE)
        out, dtype = options.pop("out", None), options.pop("dtype", None)
        if options or (out and ufunc.nout > 1):
            raise cannot_fuse(f"np.{ufunc.__name__} with {next(iter(options), 'out')}=", OUTSIDE)
        if dtype is not None:
            result = trace.step(_in_dtype, ufunc, dtype, *map(trace.operand, inputs))
        elif ufunc is np.power:
            result = trace.power(ufunc, trace.operand(inputs[0]), inputs[1])
        else:
            result = trace.step(ufunc, *map(trace.operand, inputs))
        return into(out[0], result) if out else result

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        meaning = numpy_calls.FUNCTIONS.get(function)
        if meaning is None:
            raise cannot_fuse(f"np.{function.__name__}", OUTSIDE)
        try:
            return meaning(self.trace, *args, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise cannot_fuse(f"np.{function.__name__} with these arguments", OUTSIDE) from None

    def apply(
        self, function: Operator[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
    ) -> Any:
        return operator_calls.traced(self.trace, function, args, out, kw)


def _require_c_order(order: str) -> None:
    if order == "F":
        raise cannot_fuse("order='F'", "give the fused function an out= in that order")


def _in_dtype(ufunc: np.ufunc, dtype: Any, *operands: Operand) -> Any:
    return meanings.ufunc(ufunc, *operands, dtype=np.dtype(dtype))
