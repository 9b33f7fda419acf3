"""What a guarded function calls in place of each operator, call, read and store.

One rule keeps it right: a stand-in never reaches code that we do not know, and nothing is pending
while such code runs.
"""

import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays import decompositions, harmless, numpy_calls, operator_calls, views
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import (
    BINARY,
    COMPARISONS,
    PROPERTIES,
    UNARY,
    Method,
    Pack,
    StandIn,
    python_operator,
)
from ukernel.fusion.arrays.trace import MOST_PENDING, Trace
from ukernel.fusion.arrays.values import Value
from ukernel.fusion.graph.bodies import body_of
from ukernel.fusion.graph.calls import KNOWN
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.lowering.operators import Fused
from ukernel.fusion.source import copies as source
from ukernel.runtime.operator import Operator

_ndarray, _partial, _PLAIN = np.ndarray, functools.partial, harmless.CLASSES
_UFUNCS = {**BINARY, **COMPARISONS, **UNARY}
_OPERATORS = {name: python_operator(name) for name in (*_UFUNCS, *(f"i{x}" for x in BINARY))}
_INEXACT = ("pow", "matmul")
_STAND_INS = frozenset({StandIn, Pack})
_ARRAYS = frozenset({_ndarray, StandIn})
_BASIC = frozenset({int, slice, type(None), type(...), np.int64, np.int32})
_ITERATORS = (zip, enumerate, reversed)
_WIDE_FLOATS = frozenset({np.float32, np.float64})
_IN_C = frozenset({types.BuiltinFunctionType, np.ufunc, type(np.sum)})
_CALLABLE = _IN_C | {types.FunctionType, types.MethodType}
_NOTHING = object()
_A_TURNS_WORTH = MOST_PENDING // 3


class Guards(Trace):
    """A trace, as the code that `rewriting` makes sees it."""

    __slots__ = ("_iterator", "home")

    def __init__(self, programs: Programs, least: int, pin: str | None, home: Any) -> None:
        Trace.__init__(self, programs, least, pin)
        self.home, self._iterator = home, None

    def known(self, x: Any) -> Any:
        """x for Python to do with as it will: to test, format, or keep in a container."""
        kind = type(x)
        if kind in _STAND_INS:
            return self.real(x, "Python needs the values")
        if kind not in _PLAIN:
            self.settle()
        return x

    def opened(self, x: Any) -> Any:
        """x, to be written to in some way that is not a step."""
        if self.pending:
            self.leave("a store that is not a step")
        self.settle()
        return self.known(x)

    def spent(self, x: Any) -> Any:
        """What a variable keeps after its last use. Nothing need be computed for its sake."""
        return None if type(x) in _STAND_INS else x

    def packed(self, x: Any) -> Any:
        """A tuple, list or dict that has just been made."""
        inside = x.values() if type(x) is dict else x
        return x if _STAND_INS.isdisjoint(map(type, inside)) else Pack(x)

    def each(self, x: Any) -> Any:
        """x, to be unpacked."""
        return x if type(x) in _STAND_INS or x is self._iterator else self.known(x)

    def turns(self, x: Any) -> Any:
        """x, for a loop. An iterator that we do not know runs before each turn."""
        is_known = type(x) in _STAND_INS or type(x) in _PLAIN or x is self._iterator
        return x if is_known else self._settling_before_each(x)

    def turn(self) -> None:
        """A loop's graph is best cut between turns, so that the next ones find the same kernel."""
        if self.load > _A_TURNS_WORTH:
            self.settle()

    def entering(self, x: Any) -> Any:
        """Before a `with`, and again at its end."""
        self._run = None
        return self.known(x)

    def owner(self, x: Any, name: str, is_called: bool = False) -> Any:
        """x, for an attribute to be read from."""
        kind: Any = type(x)
        if kind is StandIn and type(x.source()) is Value:
            if name in (numpy_calls.METHODS if is_called else PROPERTIES):
                return x
        elif kind in _PLAIN or (
            kind not in _STAND_INS and harmless.is_a_plain_attribute(kind, name)
        ):
            return x
        return self.known(x)

    def item(self, x: Any, index: Any) -> Any:
        """`x[index]`."""
        if type(x) is StandIn and x.plain is not None:
            x = x.plain
        kind, how = type(x), type(index)
        is_basic = how in _BASIC or (how is tuple and _BASIC.issuperset(map(type, index)))
        if is_basic and (kind is _ndarray or kind is tuple or kind is list):
            return x[index]
        result = NotImplemented
        if kind is StandIn and is_basic and type(x.source()) is Value:
            result = views.indexed(self, x, index if how is tuple else (index,))
        elif kind in _ARRAYS and not is_basic:
            result = decompositions.gather(self, x, index if how is tuple else [index])
        elif kind is Pack and is_basic:
            return self.packed(x.items[index]) if how is slice else x.items[index]
        if result is not NotImplemented:
            return result
        if kind in _ARRAYS and not is_basic:
            self.leave("indexing that is not a step")
        return self.outside(operator.getitem, x, self.packed(index) if how is tuple else index)

    def store(self, value: Any, x: Any, index: Any) -> None:
        """`x[index] = value`."""
        if type(x) is StandIn and x.plain is not None:
            x = x.plain
        kind, how = type(x), type(index)
        is_basic = how in _BASIC or (how is tuple and _BASIC.issuperset(map(type, index)))
        if kind is _ndarray and is_basic and not self.pending and type(value) not in _STAND_INS:
            x[index] = value
        elif (
            kind not in _ARRAYS
            or self._store_as_a_step(value, x, index, is_basic) is NotImplemented
        ):
            value, index = (
                self.known(value),
                self.known(self.packed(index) if how is tuple else index),
            )
            x = self.known(x)
            if type(x) is _ndarray and self.pending:
                self.before_writing(x)
            x[index] = value

    def operate(self, name: str, operands: Sequence[Any]) -> Any:
        """One of Python's operators, by its name in `operator`."""
        if name == "pow":
            are_scalars = not any(getattr(x, "ndim", 0) for x in operands if type(x) in _ARRAYS)
            is_a_step = not (are_scalars and self.has_data)  # NumPy's scalars have their own power
            result = (
                decompositions.power(self, operator.pow, *operands) if is_a_step else NotImplemented
            )
        elif name == "matmul":
            result = decompositions.matmul(self, *operands)
        else:
            result = decompositions.ufunc_step(self, _UFUNCS[name], operands)
        return self.outside(_OPERATORS[name], *operands) if result is NotImplemented else result

    def update(self, name: str, x: Any, y: Any) -> Any:
        """The same in place: what `x += y` leaves x as."""
        kind = type(x)
        if kind in NUMBERS and type(y) in NUMBERS:
            return _OPERATORS[name](x, y)
        if kind in NUMBERS or (kind is StandIn and x.value.is_scalar):
            return getattr(self, name)(x, y)
        is_simple = (
            kind is _ndarray
            and (type(y) is _ndarray or type(y) in NUMBERS)
            and name not in _INEXACT
        )
        if (
            kind in _ARRAYS
            and not is_simple
            and name != "matmul"
            and type(y) in (*_ARRAYS, *NUMBERS)
        ):
            result = (
                decompositions.power(self, operator.pow, x, y)
                if name == "pow"
                else decompositions.ufunc_step(self, _UFUNCS[name], [x, y])
            )
            if numpy_calls.into(self, x, result) is not NotImplemented:
                return x
        y, x = self.known(y), self.known(x)
        if type(x) is not _ndarray:
            return _OPERATORS[f"i{name}"](x, y)
        if self.pending:
            self.before_writing(x) if harmless.are_plain([x, y]) else self.settle()
        return (self._run or self.runner())(_OPERATORS[f"i{name}"], x, y)

    def total(self, terms: Any, start: Any = 0) -> Any:
        """`sum`, of terms that may be stand-ins."""
        terms = iter(terms)
        for term in terms:
            if type(term) not in _ARRAYS and type(start) not in _ARRAYS:
                # Python adds floats with more care than `+` does.
                rest = [term, *terms]
                if _ARRAYS.isdisjoint(map(type, rest)):
                    return sum(map(self.known, rest), self.known(start))
                return functools.reduce(self.add, rest, start)  # type: ignore[attr-defined]
            start = self.add(start, term)  # type: ignore[attr-defined]
        return start

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Callable[[], Any]:
        """The call, for the function to make itself, so that no frame of ours comes between."""
        kind = type(function)
        if kind is not types.FunctionType or id(function) in numpy_calls.FUNCTIONS:
            result = self._as_a_step(function, args, keywords)
            if result is not NotImplemented:
                return [result].pop
        if kind not in _IN_C and (helper := source.helper(function, args, keywords, self.home)):
            return _partial(helper, *args, _uk_=self, **keywords)
        has_stand_ins = not _STAND_INS.isdisjoint(map(type, (*args, *keywords.values())))
        if kind in _CALLABLE and not (self.pending or has_stand_ins) and self.exits is None:
            self._run = None
            return _partial(function, *args, **keywords)
        if type(function) is Method:
            function = getattr(
                self.real(function.owner, f".{function.name} is not a step here"), function.name
            )
        return self._outside(function, args, keywords)

    def call_on(self, function: Any, a: Any, b: Any = _NOTHING) -> Any:
        """The result of `call` with one argument or two, for a function of Python's or NumPy's.

        Loops over single elements are made of these.
        """
        if type(a) in NUMBERS:
            if id(function) in harmless.FUNCTIONS:
                if b is _NOTHING:
                    return function(a)
                if type(b) in NUMBERS:
                    return function(a, b)
            elif b is _NOTHING and type(function) is np.ufunc:
                if _is_exact(function):
                    return function(a)
                if type(a) in _WIDE_FLOATS:
                    return self._of_a_scalar(function, a)
        return self.call(function, a)() if b is _NOTHING else self.call(function, a, b)()

    def outside(self, function: Callable[..., Any], *operands: Any) -> Any:
        """An operator or an index that Python and NumPy see to."""
        if function is operator.matmul:
            self.leave("a product, which NumPy does")
        given = [self.known(x) for x in operands]
        if self.pending and not harmless.are_plain(given):
            self.settle()
        return (
            (self._run or self.runner())(function, *given)
            if _PLAIN.issuperset(map(type, given))
            else function(*given)
        )

    def unguarded(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The same as `call`, for a stand-in's own hooks."""
        args = [self.packed(x) if type(x) in (list, tuple) else x for x in args]
        keywords = {
            k: self.packed(x) if type(x) in (list, tuple) else x for k, x in keywords.items()
        }
        return self.shown(self.call(function, *args, **keywords)())

    def _as_a_step(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kind = type(function)
        recipe: Any = numpy_calls.FUNCTIONS.get(id(function))
        if kind is np.ufunc:
            if len(args) == 1 and not keywords and self._is_numpys_anyway(function, args[0]):
                return (self._run or self.runner())(function, *args)
            recipe, args = numpy_calls.ufunc, (function, *args)
        elif kind is Method:
            recipe, args = numpy_calls.METHODS.get(function.name), (function.owner, *args)
        elif kind is types.BuiltinMethodType and recipe is None:
            owner, name = function.__self__, function.__name__
            if type(owner) is _ndarray:
                recipe, args = numpy_calls.METHODS.get(name), (owner, *args)
            elif type(owner) is np.ufunc:
                recipe, args = _UFUNC_METHODS.get(name), (owner, *args)
            else:
                recipe = _BUILT_INS.get(id(function))
        elif issubclass(kind, Operator) and not issubclass(kind, Fused):
            recipe, args = operator_calls.step, (function, *args)
        if recipe is None:
            return NotImplemented
        try:
            return recipe(self, *args, **keywords)
        except (TypeError, AttributeError):
            if self._has_refused():
                raise
            return NotImplemented

    def _of_a_scalar(self, function: np.ufunc, x: Any) -> Any:
        """It gets the bits that it would in an array."""
        key: Any = function, type(x)
        run = self.programs.of_scalars.get(key)
        if run is not None and self.least and (self._run or self.runner()) is not operator.call:
            return run(x)[()]
        if (
            self.least
            and (call := KNOWN.get((decompositions.meaning_of(function), (), (x.dtype, 0))))
            in self.programs
        ):
            self.programs.of_scalars[key] = self.programs[call].operator
        return self.call(function, x)()

    def _has_refused(self) -> bool:
        return False

    def _is_numpys_anyway(self, function: np.ufunc, x: Any) -> bool:
        is_small = type(x) is _ndarray and x.nbytes < self.least and not self.pending
        return (is_small or type(x) in NUMBERS) and _is_exact(function)

    def _outside(
        self, function: Any, args: Sequence[Any], keywords: dict[str, Any]
    ) -> Callable[[], Any]:
        if self.exits is not None and (self.pending or not _ARRAYS.isdisjoint(map(type, args))):
            self._note_the_call(function, args)
        if self.pending and not _is_harmless(function):
            self.settle()
        if not _STAND_INS.isdisjoint(map(type, (function, *args, *keywords.values()))):
            function, args, keywords = self.real(Pack([function, Pack(args), Pack(keywords)]))
        owner = (
            getattr(function, "__self__", None)
            if type(function) is types.BuiltinMethodType
            else None
        )
        is_an_iterator = type(function) is type and function in _ITERATORS
        if self.pending or is_an_iterator:
            given = (owner, *args) if type(owner) is _ndarray else tuple(args)
            is_a_ufuncs_out = type(function) is np.ufunc and len(args) > function.nin
            if is_a_ufuncs_out or harmless.may_write(function, given, keywords):
                self.settle()
            elif is_an_iterator:
                self._iterator = function(*args, **keywords)
                return [self._iterator].pop
        elif id(function) not in harmless.FUNCTIONS:
            self._run = None
        return _partial(function, *args, **keywords) if callable(function) else lambda: function()

    def _note_the_call(self, function: Any, args: Sequence[Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if not _is_harmless(function):
            self.leave(f"{name} is code that ukernel does not know")
        elif any(type(x) in _STAND_INS for x in args) or (
            self.least == 0 and _ndarray in map(type, args) and name not in ("len", "isinstance")
        ):
            self.leave(f"{name} is not a step, with these arguments")

    def _settling_before_each(self, iterable: Any) -> Iterator[Any]:
        self.settle()
        for item in iterable:
            yield item
            self.settle()

    def _store_as_a_step(self, value: Any, x: Any, index: Any, is_basic: bool) -> Any:
        if type(index) in _ARRAYS and index.dtype == np.bool_ and type(value) in NUMBERS:
            if (
                x.dtype.kind not in "fiub"
                or not x.ndim
                or index.ndim != x.ndim
                or (type(x) is _ndarray and x.nbytes < self.least)
            ):
                return NotImplemented
            filler = np.empty((), x.dtype)
            filler[()] = value
            is_whole = not self.has_data or index.shape == x.shape
            return numpy_calls.into(self, x, filler, where=index) if is_whole else NotImplemented
        if not (
            self.has_data and is_basic and type(value) is StandIn and type(value.source()) is Value
        ):
            return NotImplemented
        target = self.real(x)[index]
        if (
            type(target) is not _ndarray
            or target.shape != value.shape
            or not target.flags.writeable
        ):
            return NotImplemented
        if value.dtype != target.dtype:
            value = decompositions.convert(self, value, target.dtype)
        return value if value is NotImplemented else self.write(target, value)


def _operator(name: str) -> Callable[..., Any]:
    function = _OPERATORS[name]
    meaning = None if name in _INEXACT else decompositions.meaning_of(_UFUNCS[name])

    def guard(self: Guards, a: Any, b: Any) -> Any:
        first, second = type(a), type(b)
        if first in NUMBERS and second in NUMBERS:
            return function(a, b)
        if meaning is None or not (first in _ARRAYS or second in _ARRAYS):
            if first in _ARRAYS or second in _ARRAYS:
                return self.operate(name, (a, b))
            return function(self.known(a), self.known(b))
        if not self.pending:
            size = a.nbytes if first is _ndarray else 8 if first in NUMBERS else self.least
            if second is _ndarray:  # two arrays broadcast to no more than their sizes' product
                size = size if first is _ndarray and a.shape == b.shape else size * b.size
            if size < self.least and (second is _ndarray or second in NUMBERS):
                return (self._run or self.runner())(function, a, b)
        result = self.apply(meaning, (a, b))
        return self.outside(function, a, b) if result is NotImplemented else result

    return guard


def _unary_operator(name: str) -> Callable[..., Any]:
    function = _OPERATORS[name]
    return lambda self, x: (
        self.operate(name, (x,)) if type(x) in _ARRAYS else function(self.known(x))
    )


for _name in _UFUNCS:
    setattr(Guards, _name, _unary_operator(_name) if _name in UNARY else _operator(_name))


@functools.lru_cache(1024)
def _is_exact(function: np.ufunc) -> bool:
    body = body_of(function)
    return body is not None and body.is_exact


def _is_harmless(function: Any) -> bool:
    if type(function) is types.BuiltinMethodType and id(function) not in harmless.FUNCTIONS:
        owner = function.__self__
        if isinstance(owner, np.generic) or type(owner) is _ndarray:
            return function.__name__ in harmless.METHODS
        return type(owner) in (list, dict, str, tuple, set, int, float)
    return id(function) in harmless.FUNCTIONS or (
        type(function) is np.ufunc and decompositions.is_known(function)
    )


def _reduce(
    trace: Guards, function: np.ufunc, a: Any, axis: Any = 0, *args: Any, **keywords: Any
) -> Any:
    if function not in numpy_calls.REDUCING_UFUNCS or args or not a.ndim:
        return NotImplemented
    return numpy_calls.REDUCTIONS[numpy_calls.REDUCING_UFUNCS[function]](trace, a, axis, **keywords)


def _sum(trace: Guards, terms: Any, start: Any = 0) -> Any:
    is_a_list = type(terms) is Pack or (
        type(terms) in (list, tuple) and _ndarray in map(type, terms[:1])
    )
    return trace.total(terms, start) if is_a_list else NotImplemented


def _asking(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a built-in function that a stand-in can answer by itself."""

    def recipe(trace: Guards, x: Any, *others: Any) -> Any:
        if type(x) is Pack:
            return function(x.items, *others)
        is_sized = type(x) is StandIn and (x.ndim or others)
        return function(x, *others) if is_sized or type(x) is _ndarray else NotImplemented

    return recipe


_UFUNC_METHODS: dict[str, Callable[..., Any]] = {"reduce": _reduce, "outer": decompositions.outer}
_BUILT_INS: dict[int, Callable[..., Any]] = {
    id(len): _asking(len),
    id(isinstance): _asking(isinstance),
    id(sum): _sum,
    id(abs): lambda trace, x: trace.operate("abs", (x,)) if type(x) in _ARRAYS else NotImplemented,
    id(divmod): lambda trace, a, b: (
        numpy_calls.ufunc(trace, np.divmod, a, b)
        if StandIn in (type(a), type(b)) or _ndarray in (type(a), type(b))
        else NotImplemented
    ),
}
