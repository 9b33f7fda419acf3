"""What a loop takes from outside: its arguments, globals, attributes, and helpers' defaults.

They are found while the loop is compiled, on the objects of its first call. Each look-up and each
assumption becomes a line of a small Python function, the *reader*, which every later call runs.
It gives native code a tuple of objects, whose dtypes and layouts native code checks itself.
"""

import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Index, Pointer
from ukernel.codegen.values import Vec
from ukernel.core.dtypes import Array, DType
from ukernel.fusion.loops.values import (
    MAX_INT,
    MAX_RANK,
    MIN_INT,
    NONE,
    NUMPY_NUMBERS,
    PYTHON_NUMBERS,
    ArrayView,
    Items,
    LoopValue,
    Opaque,
    Order,
    Scalar,
    Unsupported,
    described,
    normal_order,
    part_dtype,
    random_generators,
)
from ukernel.replay import python

#: Code is specialised on the length of a tuple or list, so only short ones are taken.
MAX_ITEMS = 17
# A bound method is a new object each time that it is looked up.
_COMPARED_BY_VALUE = (str, int, np.dtype, types.MethodType, types.BuiltinMethodType)
_PLAIN_SETTERS: list[object] = [object.__setattr__, types.SimpleNamespace.__setattr__]
_PLAIN_LOOK_UPS: list[object] = [x.__getattribute__ for x in (object, tuple, types.SimpleNamespace)]
_FIELD_OF_A_TUPLE = type(vars(NamedTuple("_Pair", [("first", int)]))["first"])
_PLAIN_DESCRIPTORS = (types.FunctionType, types.MemberDescriptorType, _FIELD_OF_A_TUPLE)
_MISMATCHES = LookupError, AttributeError, ValueError, TypeError
_READ = """
def read({parameters}):
    try:
        {lines}
        return {inputs}
    except MISMATCHES:
        return None
"""


class ArrayLayout(NamedTuple):
    """What code is specialised on, of an array. Sizes and strides are `None` where they vary."""

    dtype: DType
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    order: Order
    is_dense: bool
    is_writeable: bool


def layout_of(array: Array) -> ArrayLayout | None:
    """An array's layout, or `None` if native code does not take such an array."""
    dtype = array.dtype
    if not (0 < array.ndim <= MAX_RANK and dtype.isnative and dtype.type in NUMPY_NUMBERS):
        return None
    # A length of 1 decides how an array is broadcast. In a vector, it is only a size.
    shape = tuple(1 if n == 1 and array.ndim > 1 else None for n in array.shape)
    by_stride = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    moving = [axis for axis in by_stride if shape[axis] != 1]
    strides: list[int | None] = [0 if n == 1 else None for n in shape]
    is_dense, expected = True, dtype.itemsize
    for axis in reversed(moving):
        stride = array.strides[axis]
        if stride == 0 or (stride == dtype.itemsize and axis == moving[-1]):
            strides[axis] = stride
        is_dense &= stride == expected and stride != 0
        expected *= array.shape[axis]
    order = normal_order(moving, [n or 0 for n in shape])
    return ArrayLayout(dtype, shape, tuple(strides), order, is_dense, array.flags.writeable)


def field_of(array: Pointer, offset: int) -> Pointer:
    """A pointer within an object, which does not change while a loop runs."""
    return Pointer(array.fn, array.fn.compute(f"load ptr, ptr {(array + offset).ref}"))


def input_at(inputs: Pointer, position: int) -> Pointer:
    """An item of the tuple that the reader gives."""
    return field_of(inputs, tuple.__basicsize__ + 8 * position)


class InputReader(NamedTuple):
    """The lines that find a loop's inputs and check its assumptions, from some parameters."""

    parameters: Sequence[str]
    lines: Sequence[str]
    passed: Sequence[str]
    constants: dict[str, object]

    def function(self, template: str = _READ, **names: object) -> Callable[..., Any]:
        """The function `read` of a template. By default it gives the inputs, or else `None`.

        The first parameter is left out of the template's `others`.
        """
        text = template.format(
            parameters=", ".join(self.parameters),
            others="".join(f"{name}, " for name in self.parameters[1:]),
            lines="\n        ".join(self.lines),
            inputs=f"({''.join(f'{name}, ' for name in self.passed)})",
        )
        scope: dict[str, Any] = {**self.constants, "MISMATCHES": _MISMATCHES, **names}
        exec(_compiled(text), scope)
        read: Callable[..., Any] = scope["read"]
        return read


@functools.lru_cache(1024)
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<the entry of a loop>", "exec")


class LoopInputs:
    """The inputs that one pass has found so far. `inputs` is their tuple in native code.

    All passes share `names` and `constants`, so that an input has the same name in each.
    """

    def __init__(
        self,
        inputs: Pointer,
        arguments: Sequence[object],
        names: dict[str, str],
        constants: dict[str, object],
    ) -> None:
        self._fn: Function = inputs.fn
        self._tuple = inputs
        self._parameters = [f"v{k}" for k in range(len(arguments))]
        self._samples: dict[str, Any] = dict(zip(self._parameters, arguments, strict=True))
        self._names, self._constants = names, constants
        self._lines: dict[str, None] = {}
        self._found: dict[str, LoopValue] = {}
        # An input that is pinned before anything is read from it needs no check of its type.
        self._type_checks: dict[str, str] = {}
        self._read_through: set[str] = set()
        self._lists: dict[int, bool] = {}
        self._owners: dict[str, dict[str, object]] = {}
        self._names_of_ints: dict[str, str] = {}
        #: The inputs that native code is given, in order.
        self.passed = list(self._parameters)
        #: What native code must check: arrays' layouts, that ints fit, and that arrays are apart.
        self.layouts: dict[str, ArrayLayout] = {}
        self.integers: list[str] = []
        self.apart: dict[tuple[str, str], None] = {}
        self.arguments = [self._value_of(name) for name in self._parameters]

    def read(self, owner: Opaque, path: str) -> LoopValue:
        """The value at a path from an object, such as `.size` or `[0]`."""
        expression = self._name_of(owner) + path
        self._read_through.add(owner.name)
        if expression not in self._found:
            try:
                sample = eval(expression, dict(self._constants), self._samples)
            except _MISMATCHES:
                raise Unsupported(f"{path.strip('.[]')}, which is not defined") from None
            name = self._names.setdefault(expression, f"found{len(self._names)}")
            self._samples[name] = sample
            self._lines[f"{name} = {expression}"] = None
            self._found[expression] = self._value_of(name)
        return self._found[expression]

    def global_variable(self, scope: dict[str, Any], name: str) -> LoopValue:
        """A global variable, or else a built-in one."""
        if name in scope:
            return self.read(Opaque(scope), f"[{name!r}]")
        self._assume(f"{name!r} not in {self._constant(scope)}")
        builtins = scope.get("__builtins__", sys.modules["builtins"])
        return self.read(Opaque(getattr(builtins, "__dict__", builtins)), f"[{name!r}]")

    def attribute(self, owner: Opaque, name: str) -> LoopValue:
        """An attribute of a module or a plain object: one whose look-up runs no Python code."""
        sample, kind = owner.sample, type(owner.sample)
        if kind is types.ModuleType and name in vars(sample):
            return self.read(Opaque(vars(self.pinned(owner))), f"[{name!r}]")
        if sample is np and name == "random":  # which NumPy imports at its first use
            return self.read(Opaque(self.pinned(owner)), ".random")
        is_plain = kind.__getattribute__ in _PLAIN_LOOK_UPS and not hasattr(kind, "__getattr__")
        found = type(inspect.getattr_static(sample, name, None))
        if kind is type:
            self.pinned(owner)
        is_data = not hasattr(found, "__get__") or found in _PLAIN_DESCRIPTORS
        if kind in (np.ufunc, *random_generators()) or ((is_plain or kind is type) and is_data):
            return self.read(owner, f".{name}")
        is_container = kind in (list, dict, set, str) and not hasattr(np.ndarray, name)
        raise Unsupported(f".{name} of {described(owner)}", is_final=is_container)

    def getter_of(self, owner: Opaque, name: str) -> Opaque | None:
        """The function of a property, if that is what an attribute is."""
        kind = type(owner.sample)
        found = inspect.getattr_static(kind, name, None)
        if type(found) is not property or kind.__getattribute__ not in _PLAIN_LOOK_UPS:
            return None
        getter = self.read(Opaque(kind), f".{name}.fget")
        is_python = isinstance(getter, Opaque) and type(getter.sample) is types.FunctionType
        return getter if is_python else None  # type: ignore[return-value]

    def assignable_attribute(self, owner: Opaque, name: str) -> LoopValue:
        """An attribute that an object has in its own dict or slots, where assigning puts it."""
        kind = type(owner.sample)
        of_the_class = type(inspect.getattr_static(kind, name, None))
        is_plain = kind.__setattr__ in _PLAIN_SETTERS
        is_a_slot = of_the_class is types.MemberDescriptorType and hasattr(kind, "__slots__")
        is_in_dict = name in getattr(owner.sample, "__dict__", ())
        if not is_plain or not (is_a_slot or is_in_dict):
            raise Unsupported(f"assigning .{name} of {described(owner)}")
        if not is_a_slot:
            self._assume(f"{name!r} in {self._name_of(owner)}.__dict__")
        return self.attribute(owner, name)

    def note_owner(self, owner: Opaque, attribute: str) -> None:
        """Specialise the code on which of the objects with an attribute are one and the same."""
        others = self._owners.setdefault(attribute, {})
        others[self._name_of(owner)] = owner.sample
        for (first, a), (second, b) in itertools.combinations(others.items(), 2):
            self._assume(f"{first} {'is' if a is b else 'is not'} {second}")

    def items_of(self, sequence: Opaque) -> Items:
        """The items of a short tuple or list."""
        sample = sequence.sample
        is_tuple = isinstance(sample, tuple) and type(sample).__iter__ is tuple.__iter__
        if not (is_tuple or type(sample) is list):
            raise Unsupported(f"the items of {described(sequence)}")
        name = self._name_of(sequence)
        if not is_tuple:
            self.note_use_of_list(sequence, is_appended_to=False)
        if len(sample) > MAX_ITEMS:
            self._assume(f"len({name}) > {MAX_ITEMS}")
            raise Unsupported(f"a long {type(sample).__name__}; make it an array")
        self._assume(f"len({name}) == {len(sample)}")
        items = tuple(self.read(sequence, f"[{k}]") for k in range(len(sample)))
        return Items(items, is_list=not is_tuple)

    def note_use_of_list(self, items: Opaque, is_appended_to: bool) -> None:
        """A list is read at the entry, so native code must not also add to it."""
        self.note_owner(items, "[]")
        if self._lists.setdefault(id(items.sample), is_appended_to) != is_appended_to:
            raise Unsupported("a list that is both read and appended to")

    def pinned(self, value: LoopValue) -> Any:
        """The object that a value is. If it is an input, the code is specialised on it."""
        if isinstance(value, Items):
            return tuple(map(self.pinned, value.items))
        if isinstance(value, Scalar) and value.known is not None:
            return value.known
        if isinstance(value, Scalar) and value.is_python and value.vec.ref in self._names_of_ints:
            name = self._names_of_ints[value.vec.ref]
            return value.type(self.pinned(Opaque(self._samples[name], name)))
        if not isinstance(value, Opaque):
            raise Unsupported(f"{described(value)} where a constant is needed")
        if value.name:
            is_of_a_module = inspect.ismodule(getattr(value.sample, "__self__", None))
            by_value = isinstance(value.sample, _COMPARED_BY_VALUE) and not is_of_a_module
            relation = "==" if by_value else "is"
            self._assume(f"{value.name} {relation} {self._constant(value.sample)}")
            if relation == "is" and value.name not in self._read_through:
                self._lines.pop(self._type_checks[value.name], None)
        return value.sample

    def assume_same(self, owner: Opaque, attribute: str) -> None:
        """Specialise the code on the identity of an attribute, such as a function's code."""
        found = getattr(owner.sample, attribute)
        self._assume(f"{self._name_of(owner)}.{attribute} is {self._constant(found)}")

    def may_overlap(self, first: str, second: str) -> bool:
        """Whether two input arrays may share memory. If not, every call checks that."""
        if first == second or np.may_share_memory(self._samples[first], self._samples[second]):
            return True
        self.apart[min(first, second), max(first, second)] = None
        return False

    def pointer(self, name: str) -> Pointer:
        """An input's address in native code."""
        if name not in self.passed:
            self.passed.append(name)
        return input_at(self._tuple, self.passed.index(name))

    def reader(self, checks_arrays: bool = False) -> InputReader:
        """The reader. Where no native code will check them, it also `checks_arrays` and ints."""
        for name, sample in self._samples.items() if checks_arrays else ():
            if type(sample) is np.ndarray:
                facts = self._constant((sample.dtype, sample.ndim, sample.flags.num))
                self._assume(f"({name}.dtype, {name}.ndim, {name}.flags.num) == {facts}")
            elif type(sample) is int and not MIN_INT <= sample <= MAX_INT:
                self._assume(f"not {MIN_INT} <= {name} <= {MAX_INT}")
        return InputReader(
            self._parameters, list(self._lines), list(self.passed), dict(self._constants)
        )

    def change_detector(
        self, read: Callable[..., Any]
    ) -> Callable[[Sequence[object]], bool | None]:
        """A function that is true if another thread or a signal's handler has rebound an input."""
        count = len(self._parameters)
        data = {*self.layouts, *(x for x in self.passed if np.isscalar(self._samples[x]))}
        is_data = [name in data for name in self.passed]

        def has_changed(old: Sequence[object]) -> bool | None:
            new = read(*old[:count])
            differences = map(operator.is_not, old, new or ())
            return new is None or any(itertools.compress(differences, is_data)) or None

        return has_changed

    def forget_samples(self) -> None:
        """Let go of the call's arrays, which would otherwise live until the next collection."""
        self._samples.clear()

    def _assume(self, condition: str) -> str:
        line = f"if not ({condition}): raise LookupError"
        self._lines[line] = None
        return line

    def _constant(self, value: object) -> str:
        known = (name for name, each in self._constants.items() if each is value)
        name = next(known, f"c{len(self._constants)}")
        self._constants[name] = value
        return name

    def _name_of(self, value: Opaque) -> str:
        return value.name or self._constant(value.sample)

    def _value_of(self, name: str) -> LoopValue:
        sample = self._samples[name]
        kind = type(sample)
        self._type_checks[name] = self._assume(f"type({name}) is {self._constant(kind)}")
        if kind is np.ndarray and (layout := layout_of(sample)):
            self.layouts[name] = layout
            array = self.pointer(name)
            lists = (field_of(array, offset) for offset in (python.SHAPE, python.STRIDES))
            axes = range(sample.ndim)
            sizes = [[(words + 8 * k).unchanging("int64") for k in axes] for words in lists]
            return array_input(array, layout, name, *sizes)
        if kind is bool or (kind is int and MIN_INT <= sample <= MAX_INT):
            return self._integer(name, kind)
        if kind is not int and kind in (*PYTHON_NUMBERS, *NUMPY_NUMBERS):
            return _number_input(self.pointer(name), kind)
        if kind is tuple and len(sample) <= MAX_ITEMS:
            return self.items_of(Opaque(sample, name))
        return NONE if sample is None else Opaque(sample, name)

    def _integer(self, name: str, kind: type) -> Scalar:
        self.integers.append(name)
        ref = self._fn.call("i64", "PyLong_AsLongLong", self.pointer(name), pure=True)
        value = Vec(self._fn, "int64", None, ref)
        value = value != 0 if kind is bool else value
        self._names_of_ints[value.ref] = name
        return Scalar(kind, (value,))


def _number_input(number: Pointer, kind: type) -> Scalar:
    """Floats, complex numbers and NumPy's scalars all have their data after the object's header."""
    dtype, data = np.dtype(kind), number + object.__basicsize__
    if dtype.kind == "b":
        return Scalar(kind, (data.unchanging("uint8") != 0,))
    offsets = (0, dtype.itemsize // 2) if dtype.kind == "c" else (0,)
    return Scalar(kind, tuple((data + k).unchanging(part_dtype(dtype)) for k in offsets))


def array_input(
    array: Pointer, layout: ArrayLayout, name: str, shape: Sequence[Vec], strides: Sequence[Vec]
) -> ArrayView:
    """An array that is known to have this layout, from its loaded sizes and strides."""

    def with_constants(loaded: Sequence[Vec], known: Sequence[int | None]) -> tuple[Index, ...]:
        return tuple(x if n is None else n for x, n in zip(loaded, known, strict=True))

    return ArrayView(
        layout.dtype,
        with_constants(shape, layout.shape),
        layout.order,
        with_constants(strides, layout.strides),
        data=field_of(array, python.DATA),
        base=array,
        buffer=0,
        is_view=0,
        memory=frozenset([name]),
        is_dense=layout.is_dense,
        is_writeable=layout.is_writeable,
    )
