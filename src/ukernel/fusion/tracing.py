"""Stand-ins for arrays, which note what a function does with them.

A function is traced at every one-shot call, so a step that has been seen before must cost no more
than NumPy's own call: one look-up, by its meaning and its operands' nodes.
"""

import bisect
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ukernel.core.arrays import as_array
from ukernel.core.dtypes import Array, DType
from ukernel.core.numbers import SCALAR_TYPES, Numbers
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.fusion import meanings
from ukernel.fusion.actions import of_any_size
from ukernel.fusion.arguments import Argument, settled
from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.nodes import ArrayLeaf, Computed, Node, Number, NumberLeaf, Operand, ancestors
from ukernel.runtime import oneshot
from ukernel.runtime.operator import Operator, Symbolic

NUMBERS = SCALAR_TYPES | {np.bool_}

# Between two of these, every dtype holds all ints or none.
_LIMITS = sorted([0, *(sign * 2**n for n in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1))])
_new, _ndarray = object.__new__, np.ndarray


def kind_of(number: Any) -> Any:
    """What NumPy's and ukernel's treatment of a number can depend on."""
    kind = type(number)
    if (kind is int and not 0 <= number < 128) or isinstance(number, np.signedinteger):
        return kind, bisect.bisect(_LIMITS, int(number))
    return kind


class Trace:
    """One call's arrays and numbers. `known` has the nodes that the function's calls have made.

    At configure, an array may be a description, and `origins` has the numbers and arrays that
    come from arguments which a run may change.
    """

    __slots__ = ("arrays", "known", "numbers", "origins")

    def __init__(self, known: dict[Any, Any]) -> None:
        self.known = known
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        self.origins: dict[tuple[type, int], Argument] = {}

    def stand_in(self, node: Node) -> "Traced":
        traced = _new(Traced)
        traced.trace, traced.node = self, node
        return traced

    def array(self, array: Array) -> Node:
        """The leaf for an array that will not change before the chain runs."""
        key = array.dtype, array.ndim, len(self.arrays)
        node: Node | None = self.known.get(key)
        if node is None:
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
        if kind is float or kind in NUMBERS:
            numbers = self.numbers
            key = kind if kind is float else kind_of(value), len(numbers)
            numbers.append(value)
            return self.known.get(key) or self.known.setdefault(key, Number(value, key[1]))
        if kind is Traced:
            if value.trace is not self:
                raise cannot_fuse("a value of another call", "pass it as an argument")
            return value.node
        if kind is Argument:
            return self._from_argument(value, self.operand(value.value))
        array = read(settled(value))
        # The function may yet change it, as it may a buffer that it fills again and again.
        return self.array(array.copy() if array.flags.writeable else array)

    def exponent(self, value: Any) -> Any:
        """The same, but some numbers are part of the chain's structure."""
        kind = type(value)
        is_short = kind in (int, float) and value in meanings.SHORT_POWERS
        if not is_short or (NumberLeaf, len(self.numbers)) in self.origins:
            return self.operand(value)
        key = Number, kind, value
        return self.known.get(key) or self.known.setdefault(key, Number(value))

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

    def _from_argument(self, argument: Argument, leaf: Any) -> Any:
        self.origins[NumberLeaf if isinstance(leaf, Number) else ArrayLeaf, leaf.index] = argument
        return leaf


def read(value: Any) -> Array:
    """Anything like an array, as one."""
    if isinstance(value, np.matrix):
        raise cannot_fuse("a np.matrix", "its * is a matrix product; pass np.asarray of it")
    return as_array(value)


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


def _refused(call: str, why: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise cannot_fuse(call, why)

    return refuse


_OUTSIDE = "do that outside the fused function, and pass the result in"
_branch = _refused("a branch on an array's values", "choose with np.where, np.clip or np.maximum")
_number = _refused("a conversion to a Python number", "use NumPy's functions, not those of math")
_product = _refused("a matrix product", f"for rows, write (a * b).sum(-1); or {_OUTSIDE}")


class _OpenSize:
    """A size that is left open at configure."""

    __index__ = __float__ = __bool__ = __array__ = _refused(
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
    __matmul__ = __rmatmul__ = dot = _product
    __getitem__ = __iter__ = _refused(
        "indexing", f"to keep a reduced axis, give keepdims=True; otherwise {_OUTSIDE}"
    )
    __setitem__ = _refused("assignment to elements", "choose with np.where")
    __array__ = _refused(
        "a conversion to a real array, as by np.asarray",
        "arguments are arrays already, and astype changes their dtype",
    )

    def __pow__(self, other: Any) -> Any:
        return self.trace.step(meanings.power, operator.pow, self.node, self.trace.exponent(other))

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
        raise cannot_fuse(f".{name}", _OUTSIDE)

    def __repr__(self) -> str:
        return f"<traced {self.node.info}>"

    def astype(self, dtype: Any, *, casting: str = "unsafe", copy: bool = True) -> Any:
        if not copy and self.dtype == dtype:
            return self
        return self.trace.step(meanings.astype, self.node, dtype, casting)

    def copy(self) -> Any:
        return self.astype(self.dtype)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return _clip(self.trace, self, min, max, out)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        rounded = self.trace.step(meanings.rounded, self.node, operator.index(decimals))
        return _into(out, rounded)

    def overwritten(self, value: "Traced") -> "Traced":
        """Stand for `value` from now on, under every name that the function has for this."""
        if isinstance(self.node, ArrayLeaf):
            raise cannot_fuse("a change to an argument", "write x = x + y in place of x += y")
        key = meanings.written_to, self.node, value.node
        self.node = self.trace.known.get(key) or self.trace.learn(key)
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        trace = self.trace
        if len(inputs) == 1 and method == "__call__" and not options:
            return trace.step(ufunc, self.node)
        if method == "reduce" and ufunc in _REDUCING_UFUNCS and inputs[0] is self:
            return _REDUCING_UFUNCS[ufunc](self, **{"axis": 0} | options)
        if ufunc.signature:
            _product()
        if method != "__call__":
            raise cannot_fuse(f"np.{ufunc.__name__}.{method}", _OUTSIDE)
        out, dtype = options.pop("out", None), options.pop("dtype", None)
        if options or (out and ufunc.nout > 1):
            raise cannot_fuse(f"np.{ufunc.__name__} with {next(iter(options), 'out')}=", _OUTSIDE)
        if dtype is not None:
            result = trace.step(_in_dtype, ufunc, dtype, *map(trace.operand, inputs))
        elif ufunc is np.power:
            base = trace.operand(inputs[0])
            result = trace.step(meanings.power, ufunc, base, trace.exponent(inputs[1]))
        else:
            result = trace.step(ufunc, *map(trace.operand, inputs))
        return _into(out[0], result) if out else result

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        meaning = _FUNCTIONS.get(function)
        if meaning is None:
            raise cannot_fuse(f"np.{function.__name__}", _OUTSIDE)
        try:
            return meaning(self.trace, *args, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise cannot_fuse(f"np.{function.__name__} with these arguments", _OUTSIDE) from None

    def apply(
        self, function: Operator[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
    ) -> Any:
        trace, keywords = self.trace, ()
        if kw or out is not None or len(args) != function.signature.plain_count:
            args, keywords = _inputs_and_keywords(function, args, out, kw)
        for value in args:
            if type(value) is not Traced and type(value) not in NUMBERS:
                operands = _with_lists(trace, function, args, keywords)
                break
        else:
            operands = map(trace.operand, args)
        return trace.step(_operator_call, function, keywords, *operands)


def _in_dtype(ufunc: np.ufunc, dtype: Any, *operands: Operand) -> Any:
    return meanings.ufunc(ufunc, *operands, dtype=np.dtype(dtype))


def _into(out: Any, result: Traced) -> Traced:
    if out is None:
        return result
    if type(out) is not Traced:
        raise cannot_fuse("a write to a real array", "write y = y + x in place of y += x or out=y")
    return out.overwritten(result)


class _Keywords(tuple[Any, ...]):
    """An operator's keywords as a key, with the `values` themselves."""

    values: dict[str, Any]


def _inputs_and_keywords(
    function: Operator[..., Any], args: Sequence[Any], out: Any, kw: dict[str, Any]
) -> tuple[Sequence[Any], Any]:
    if len(args) != function.signature.plain_count:
        args, kw = function.signature.split(args, kw)
    if kw.get("kernel") is not None or not (out is None or type(out) is TensorInfo):
        raise cannot_fuse(function.name, "in a chain it takes no kernel=, and no array as out=")
    values = {name: settled(value) for name, value in kw.items() if name != "kernel"}
    if Traced in map(type, values.values()):
        raise cannot_fuse(function.name, "its parameters cannot be computed from the arrays")
    try:
        keywords = _Keywords((out, *values, *map(oneshot.frozen, values.values())))
    except oneshot.Uncacheable:
        keywords = _Keywords([object()])
    keywords.values = values | {"out": out}
    return args, keywords


def _with_lists(trace: Trace, function: Operator[..., Any], args: Any, keywords: Any) -> Any:
    """The operands, where a list may take the dtype of the array beside it."""
    plain = [
        x.node.info if type(x) is Traced else x.value if type(x) is Argument else x for x in args
    ]
    are_lists = [type(x) in (list, tuple) and Numbers.of(settled(x)) is not None for x in plain]
    if not any(are_lists):
        return map(trace.operand, args)
    infos = function.problem(*map(settled, plain), **(keywords.values if keywords else {})).inputs
    return [
        trace.beside(value, info) if is_a_list else trace.operand(value)
        for value, info, is_a_list in zip(args, infos, are_lists, strict=True)
    ]


def _operator_call(function: Operator[..., Any], keywords: Any, *operands: Operand) -> Node:
    return meanings.operator_call(function, *operands, **(keywords.values if keywords else {}))


def _reducing(name: str, meaning: Callable[..., Node], *positional: str) -> Callable[..., Any]:
    """The method for a reduction, whose arguments may be given in this order."""
    known = inspect.signature(meaning).parameters

    def by_keyword(x: Node, options: tuple[tuple[str, Any], ...]) -> Node:
        for option, value in options:
            if option not in known and value is not None:
                raise cannot_fuse(f"{name} with {option}=", _OUTSIDE)
        return meaning(x, **{option: value for option, value in options if option in known})

    def method(self: Traced, *args: Any, **keywords: Any) -> Any:
        options = (*zip(positional, args, strict=False), *keywords.items())
        for option, value in options:
            if type(value) not in (int, bool) and value is not None:
                if isinstance(value, np.ndarray):
                    raise cannot_fuse(f"{name} with an array as {option}=", _OUTSIDE)
                options = tuple((option, settled(value)) for option, value in options)
        return self.trace.step(by_keyword, self.node, options)

    return method


def _clip(
    trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any
) -> Any:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        raise cannot_fuse(f"np.clip with {next(iter(bounds))}=", _OUTSIDE)
    operands = [None if x is None else trace.operand(x) for x in (a, low, high)]
    return _into(out, trace.step(meanings.clip, *operands))


def _where(trace: Trace, mask: Any, a: Any, b: Any) -> Any:
    return trace.step(meanings.where, trace.operand(mask), trace.operand(a), trace.operand(b))


def _full_like(trace: Trace, a: Traced, fill_value: Any, dtype: Any = None) -> Any:
    return trace.step(meanings.full_like, a.node, trace.operand(fill_value), dtype)


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    def function(trace: Trace, a: Any, *args: Any, **keywords: Any) -> Any:
        traced = a if type(a) is Traced else trace.stand_in(trace.operand(np.asarray(a)))
        return method(traced, *args, **keywords)

    return function


# Each reduction's meaning, and the order of its arguments.
_REDUCTIONS: dict[str, tuple[Any, ...]] = {
    "sum": (meanings.total, "axis", "dtype", "out", "keepdims", "initial", "where"),
    "mean": (meanings.mean, "axis", "dtype", "out", "keepdims"),
    "var": (meanings.var, "axis", "dtype", "out", "ddof", "keepdims"),
    "std": (meanings.std, "axis", "dtype", "out", "ddof", "keepdims"),
    "max": (meanings.highest, "axis", "out", "keepdims", "initial", "where"),
    "min": (meanings.lowest, "axis", "out", "keepdims", "initial", "where"),
    "any": (meanings.any_of, "axis", "out", "keepdims"),
    "all": (meanings.all_of, "axis", "out", "keepdims"),
}
for _name, _row in _REDUCTIONS.items():
    setattr(Traced, _name, _reducing(_name, *_row))

_REDUCING_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: vars(Traced)["sum"],
    np.maximum: vars(Traced)["max"],
    np.minimum: vars(Traced)["min"],
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _as_function(vars(Traced)[name]) for name in _REDUCTIONS},
    np.amax: _as_function(vars(Traced)["max"]),
    np.amin: _as_function(vars(Traced)["min"]),
    np.linalg.norm: _as_function(_reducing("norm", meanings.norm, "ord", "axis", "keepdims")),
    np.round: _as_function(Traced.round),
    np.around: _as_function(Traced.round),
    np.astype: _as_function(Traced.astype),
    np.copy: _as_function(Traced.copy),
    np.where: _where,
    np.clip: _clip,
    np.full_like: _full_like,
    np.zeros_like: lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
    np.ones_like: lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    np.shape: lambda trace, a: a.shape,
    np.ndim: lambda trace, a: a.ndim,
    np.size: lambda trace, a, axis=None: a.size if axis is None else a.shape[axis],
    np.result_type: lambda trace, *values: np.result_type(
        *(x.dtype if type(x) is Traced else settled(x) for x in values)
    ),
    **dict.fromkeys([np.dot, np.inner, np.vdot], _product),
}
