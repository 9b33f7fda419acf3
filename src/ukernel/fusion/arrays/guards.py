"""What a guarded function calls in place of each operator, call, read and store.

One rule keeps it right: a proxy never reaches code that we do not know, and nothing is pending
while such code runs.
"""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays import callees, costs, harmless
from ukernel.fusion.arrays.control import ControlGuards
from ukernel.fusion.arrays.materializing import Observer
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import (
    ARRAY_CLASSES,
    PROPERTIES,
    PROXY_CLASSES,
    Method,
    Pack,
    Proxy,
    unwrapped,
)
from ukernel.fusion.arrays.recipes import (
    decompositions,
    numpy_calls,
    operator_calls,
    selections,
    views,
)
from ukernel.fusion.arrays.trace import MAX_LOAD
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.errors import advice_on
from ukernel.fusion.graph import table
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.lowering.operators import Fused
from ukernel.fusion.source.copies import copies_of
from ukernel.runtime.operator import Operator

_UFUNCS = table.BINARY | table.COMPARISONS | table.UNARY
_OPERATORS = {x: table.python_operator(x) for x in (*_UFUNCS, *(f"i{x}" for x in table.BINARY))}
_BASIC_INDICES = frozenset({int, slice, type(None), type(...), np.int64, np.int32})
_PLAIN = harmless.CLASSES
_RECIPES_TAKE = _PLAIN | PROXY_CLASSES
_WITHOUT_ARRAYS = NUMBERS | {str, type(None)}
_OPERANDS = NUMBERS | ARRAY_CLASSES
_METHODS = {np.ndarray: numpy_calls.METHODS, np.ufunc: numpy_calls.UFUNC_METHODS}
_MAX_DEPTH = 12  # of guarded calls. Each takes more of the stack than a plain one does.
_ndarray = np.ndarray


class Guards(ControlGuards):
    """A tracer, as the code that `source/rewriting.py` makes sees it.

    `fused` is the function that is being called, and `home` the globals of its module.
    """

    __slots__ = ("fused", "home")

    def __init__(
        self,
        programs: Programs,
        fused: object = None,
        home: object = None,
        pin: str | None = None,
        observer: Observer | None = None,
    ) -> None:
        super().__init__(programs, pin, observer)
        self.fused: Any = fused
        self.home = home

    def writable(self, x: Any) -> Any:
        """x, to be changed in some way that is not a step."""
        self.note_exit("a store that is not a step", "make it after the last step")
        self.flush()
        return self.materialize(x)

    def concrete_index(self, index: Any) -> Any:
        """A subscript's index, for a store or a deletion that is not a step."""
        return self.concrete(self.packed(index) if type(index) is tuple else index)

    def owner(self, x: Any, name: str) -> Any:
        """x, for an attribute to be read from."""
        if type(x) in _PLAIN:
            return x
        x = unwrapped(x)
        kind: type = type(x)
        if kind is Proxy:
            return x if name in PROPERTIES else self.materialize(x, f"reading .{name}")
        if kind is Pack:
            return self.materialize(x, "Python needs the values")
        if self.pending and not harmless.is_a_plain_attribute(kind, name):
            self.note_exit(f"reading .{name} may run any code", "read it before the first step")
            self.flush()
        return x

    def receiver(self, x: Any, name: str) -> Any:
        """x, for a method to be called on."""
        if type(x) in _PLAIN:
            return x
        if type(x := unwrapped(x)) is not Proxy:
            return self.owner(x, name)
        if name in numpy_calls.METHODS:
            return x
        self.note_exit(f".{name} is not a step", advice_on(name))
        return self.materialize(x)

    def item(self, x: Any, index: Any) -> Any:
        """`x[index]`."""
        items, is_basic = _parts_of(index)
        if type(x) in PROXY_CLASSES:
            x = unwrapped(x)
        kind, result = type(x), NotImplemented
        if is_basic and kind in (_ndarray, tuple, list):
            return x[items if type(index) is tuple else items[0]]
        if kind is Pack and type(index) in (int, str, slice):
            return self.packed(x.items[index]) if type(index) is slice else x.items[index]
        if kind is Proxy and is_basic:
            result = views.indexed(self, x, items)
        elif kind in ARRAY_CLASSES and len(items) == 1 and selections.is_a_mask_for(x, *items):
            result = selections.selected(self, x, *items)
        elif kind in ARRAY_CLASSES:
            result = decompositions.gather(self, x, items)
        if result is not NotImplemented:
            return result
        index = self.packed(index) if type(index) is tuple else index
        return self._outside(operator.getitem, (x, index), {})()

    def store(self, box: list[Any], x: Any, index: Any) -> None:
        """`x[index] = box[0]`. The box lets us see whether anything else holds the value."""
        x = unwrapped(x)
        if type(x) in ARRAY_CLASSES and self._stored_as_a_step(box, x, *_parts_of(index)):
            return
        value, index = self.concrete(box.pop()), self.concrete_index(index)
        x = self.materialize(x)
        if type(x) is _ndarray and not x.dtype.hasobject:
            self.before_writing(x)
        elif type(x) not in (list, dict):
            self.writable(x)
        x[index] = value

    def operate(self, name: str, operands: Sequence[Any]) -> Any:
        """One of Python's operators, by its name in `operator`."""
        function, operands = _OPERATORS[name], self._prepared(operands)
        result = self._as_steps(function, operands, {})
        return self._outside(function, operands, {})() if result is NotImplemented else result

    def update(self, name: str, x: Any, y: Any) -> Any:
        """The same in place: what `x += y` leaves x as."""
        if type(x) in NUMBERS and type(y) in NUMBERS:
            return _OPERATORS[f"i{name}"](x, y)
        x, y = operands = self._prepared((x, y))
        is_a_number = type(x) in NUMBERS or (type(x) is Proxy and x.value.is_scalar)
        if is_a_number and type(y) in ARRAY_CLASSES:
            return self.operate(name, operands)
        is_a_step = type(x) in ARRAY_CLASSES and not is_a_number and name != "matmul"
        if is_a_step and not numpy_calls.is_done_in_place(self, _UFUNCS[name], operands):
            result = self._as_steps(_OPERATORS[name], operands, {})
            if numpy_calls.into(self, x, result) is not NotImplemented:
                return x
            del result
        y, x = self.concrete(y), self.concrete(x)
        if type(x) is _ndarray:
            self.before_writing(x)
        return _OPERATORS[f"i{name}"](x, y)

    def mapped(self, map_: Any, function: Any, items: Any) -> Any:
        """`map(function, items)`, which is about to be unpacked."""
        if map_ is not map or type(function) is not np.ufunc:
            return self.call(map_, function, items)()
        return self.packed(tuple(self.call(function, x)() for x in items))

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Callable[[], Any]:
        """The call, for the function to make itself, so that no frame of ours comes between."""
        args = self._prepared(args)
        if keywords:
            keywords = {name: unwrapped(x) for name, x in keywords.items()}
        if type(function) is Method and type(array := unwrapped(function.owner)) is not Proxy:
            function = getattr(array, function.name)
        result = self._as_steps(function, args, keywords)
        if result is not NotImplemented:
            return lambda: result
        return self._entered(function, args, keywords) or self._outside(function, args, keywords)

    def unguarded(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result of a call that code with no guards has made on a proxy."""

        def packed(x: Any) -> Any:
            return self.packed(type(x)(map(packed, x))) if type(x) in (list, tuple) else x

        named = {name: packed(x) for name, x in keywords.items()}
        return self.shown(self.call(function, *map(packed, args), **named)())

    def shown(self, result: Any) -> Any:
        """A result as code with no guards must get it."""
        return result

    def _prepared(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """A call's operands, unwrapped. The graph is cut here, and never within a recipe."""
        if self.load > MAX_LOAD:
            self.flush()
        return tuple(map(unwrapped, operands))

    def _as_steps(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        kind, recipe = type(function), numpy_calls.FUNCTIONS.get(id(function))
        if kind is np.ufunc:
            recipe, args = numpy_calls.ufunc, (function, *args)
        elif kind is Method:
            recipe, args = numpy_calls.METHODS.get(function.name), (function.owner, *args)
        elif kind is types.BuiltinMethodType and type(function.__self__) in _METHODS:
            recipe = _METHODS[type(function.__self__)].get(function.__name__)
            args = (function.__self__, *args)
        elif recipe is None and issubclass(kind, Operator) and not issubclass(kind, Fused):
            recipe, args = operator_calls.step, (function, *args)
        if recipe is None:
            return NotImplemented
        if recipe is not operator_calls.step and not self._is_for_a_recipe(args, keywords):
            return NotImplemented
        self.why_declined = ""
        try:
            return recipe(self, *args, **keywords)
        except TypeError as error:
            return self._declined_with(error)

    def _declined_with(self, error: TypeError) -> Any:
        return NotImplemented

    def _is_for_a_recipe(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Whether a call may have a large result, and its arguments run no code of their own."""
        elements = 1  # arrays broadcast to no more than the product of their sizes
        for x in args:
            kind = type(x)
            if kind is _ndarray:
                elements *= x.size or 1
            elif kind in PROXY_CLASSES or (kind in (list, tuple) and x and type(x[0]) is _ndarray):
                elements *= self.threshold or 1
            elif kind not in _RECIPES_TAKE:
                return False
        if keywords and not _RECIPES_TAKE.issuperset(map(type, keywords.values())):
            return False
        return elements * 16 >= self.threshold

    def _entered(
        self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Callable[[], Any] | None:
        """The call of a helper's guarded copy, if the tracer is to go on through it."""
        if type(function) in (types.BuiltinFunctionType, np.ufunc, type, Method):
            return None
        callee = callees.callee_of(function)
        helper, fused = callee.function, callee.fused
        if type(helper) is not types.FunctionType or harmless.is_harmless(helper):
            return None
        if fused and (fused.own_implementations or fused.lifecycle_keywords & keywords.keys()):
            return None
        args, keywords = (*callee.args, *args), {**callee.keywords, **keywords}
        given = (*args, *keywords.values())
        if self._is_worth_entering(callee, given) and (guarded := self._copy_of(helper, given)):
            self.cost += costs.PER_HELPER
            # Called by the original, another fused function would decide for itself.
            self.has_numpys_bits &= fused in (None, self.fused)
            return functools.partial(guarded, *args, _uk_=self, **keywords)
        if fused is not None and fused is self.fused:  # a new trace at each level would be slow
            return self._outside(fused.original(), args, keywords)
        return None

    def _copy_of(self, helper: types.FunctionType, given: Sequence[Any]) -> Any:
        """A helper's guarded copy for these arguments, or `None`."""
        if isinstance(copies := copies_of(helper), str):
            return None
        if self.observer:
            self.observer.note_function(helper.__code__.co_filename, copies.sites)
        guarded = copies.guarded(helper, given)
        return None if isinstance(guarded, str) else guarded

    def _is_worth_entering(self, callee: callees.BareCallable, given: Sequence[Any]) -> bool:
        if self.depth >= _MAX_DEPTH and self.has_data:
            return False
        origin = callees.origin_of(callee.function.__code__.co_filename)
        is_at_home = callee.function.__globals__ is self.home
        if origin is callees.CodeOrigin.SYSTEM and not (callee.fused or is_at_home):
            return False
        if callees.has_a_large_array(given, self.threshold):
            return True
        # The program's own helpers may find large arrays elsewhere, or have loops to compile.
        is_own = (origin is callees.CodeOrigin.PROGRAM or is_at_home) and not callee.fused
        return is_own and self.balance() > -costs.CALL_ALLOWANCE

    def _outside(
        self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """A call that Python and NumPy make, on real arrays."""
        if type(function) is Method:
            self._note_the_call(function.name, True, [function.owner])
            function = getattr(self.materialize(function.owner), function.name)
        elif self.observer:
            name = getattr(function, "__name__", type(function).__name__)
            self._note_the_call(name, harmless.is_harmless(function), args)
        if self.has_made_proxies and not harmless.is_harmless(function):
            self.reveal()
        if not PROXY_CLASSES.isdisjoint(map(type, (function, *args, *keywords.values()))):
            everything = Pack([function, Pack(args), Pack(dict(keywords))])
            function, args, keywords = self.materialize(everything)
        if function is zip or function is enumerate or function is reversed:
            if all(map(self.is_safe_to_iterate, args)):
                self.known_iterator = iterator = function(*args, **keywords)
                return lambda: iterator
            self.flush()
        elif self.pending and harmless.may_write(function, args, keywords):
            self.flush()
        elif self.pending and self._may_allocate(function, args):
            self.limit_memory()
        if not callable(function):
            return lambda: function()
        return functools.partial(function, *args, **keywords)

    def _may_allocate(self, function: Any, args: Sequence[Any]) -> bool:
        """Whether a harmless call may make a large array."""
        if any(type(x) is _ndarray for x in args):
            return callees.has_a_large_array(args, self.threshold)
        module = getattr(function, "__module__", None) or "numpy"  # an array's methods have none
        return module.startswith("numpy")

    def _note_the_call(self, name: str, is_known: bool, args: Sequence[Any]) -> None:
        if self.observer is None:
            return
        if not is_known:
            if self.live_values() or callees.has_a_large_array(args, self.threshold):
                reason = f"{name} is code that ukernel does not know"
                self.observer.note_exit(reason, advice_on(name))
        elif not PROXY_CLASSES.isdisjoint(map(type, args)):
            what = "this index" if name == "getitem" else name
            detail = f": {self.why_declined}" if self.why_declined else ""
            self.observer.note_exit(f"{what} is not a step here{detail}", advice_on(name))
        self.why_declined = ""

    def _stored_as_a_step(
        self, box: list[Any], x: Any, index: tuple[Any, ...], is_basic: bool
    ) -> bool:
        value = box[0] = unwrapped(box[0])
        if len(index) == 1 and selections.is_a_mask_for(x, *index):
            return self._stored_under_a_mask(value, x, *index)
        if not (self.has_data and is_basic and type(value) is Proxy and value.ndim):
            return False
        target = self.materialize(x)[index]
        fits = type(target) is _ndarray and target.shape == value.shape and target.flags.writeable
        if fits and value.dtype != target.dtype:
            value = self.apply(*table.astype(value, target.dtype))
        if not (fits and type(value) is Proxy and type(source := value.source()) is Lazy):
            return False
        del value, box[0]
        self.write(target, source)
        return True

    def _stored_under_a_mask(self, value: Any, x: Any, mask: Any) -> bool:
        """Only an array that has yet to be made is written whole, as a choice."""
        if x.dtype.kind not in "fiubc":
            return False
        if type(value) in NUMBERS and type(x) is Proxy:
            new = np.empty(1, x.dtype)
            new[np.ones(1, bool)] = value  # so that it is converted, or refused, as NumPy would
            result = numpy_calls.chosen(self, mask, new.reshape(()), x)
            return numpy_calls.replaced(self, x, result) is not NotImplemented
        if not (self.has_selections and type(value) is Proxy and value.dtype == x.dtype):
            return False
        mask = self.materialize(mask)
        found = numpy_calls.is_replaceable(x) and selections.unselected(self, value.value, mask)
        if found:
            result = selections.credit(self, numpy_calls.chosen(self, mask, found[0], x), mask)
            return numpy_calls.replaced(self, x, result) is not NotImplemented
        target, values = self.materialize(Pack([x, value]))
        if not target.flags.writeable or values.shape != (np.count_nonzero(mask),):
            return False
        selections.store(self, target, mask, values)
        return True


def _parts_of(index: Any) -> tuple[tuple[Any, ...], bool]:
    """An index as a tuple, and whether it takes a view or an element."""
    items = index if type(index) is tuple else (index,)
    if _BASIC_INDICES.issuperset(map(type, items)):
        return items, True
    items = tuple(map(unwrapped, items))
    return items, _BASIC_INDICES.issuperset(map(type, items))


def _guard_of(name: str) -> Callable[..., Any]:
    """Most of a function's guards are these, so the usual operands skip looking for a recipe."""
    function, rule = _OPERATORS[name], numpy_calls.plain_rule(_UFUNCS[name])

    def guard(self: Guards, *operands: Any) -> Any:
        first, last = type(operands[0]), type(operands[-1])
        if first in _WITHOUT_ARRAYS and last in _WITHOUT_ARRAYS:
            return function(*operands)
        is_usual = first in _OPERANDS and last in _OPERANDS and self.has_data
        if not is_usual or self.load > MAX_LOAD or name == "matmul":
            return self.operate(name, operands)
        result = self.apply(rule, operands) if rule else self.power(function, *operands)
        return self._outside(function, operands, {})() if result is NotImplemented else result

    return guard


for _name in _UFUNCS:
    setattr(Guards, _name, _guard_of(_name))
