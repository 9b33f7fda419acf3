"""Where paths meet: the one type that a variable has there, and the registers that carry it.

A *kind* is what is known of a value when the code is written. The kinds at a loop's head depend on
its body, so the source is gone over again until they no longer widen.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from ukernel.codegen.control import Variable
from ukernel.codegen.memory import Index, Pointer
from ukernel.codegen.values import Vec, constant, where
from ukernel.core.dtypes import DType
from ukernel.fusion.loops.boundary.slots import TYPE_CODES
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.values import (
    ANY_BUFFER,
    MIN_INT,
    NONE,
    PYTHON_NUMBERS,
    ArrayView,
    Character,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    Order,
    PerhapsUnbound,
    Scalar,
    Unsupported,
    described,
    field_names,
    is_none,
)

# An operation on two mixed numbers is written once for each pair of their types.
_MAX_TYPES = 5


class KindConflict(Unsupported):
    """A variable has kinds on two paths that no one kind covers."""


@dataclass(frozen=True)
class _NumberKind:
    types: tuple[type, ...]
    is_natural: bool = False


@dataclass(frozen=True)
class _ArrayKind:
    """`constants` has the sizes, the strides, `buffer` and `is_view`; `None` where they vary."""

    dtype: DType
    order: Order
    constants: tuple[int | None, ...]
    memory: frozenset[str]
    is_dense: bool
    is_writeable: bool
    depth: int


@dataclass(frozen=True)
class _ItemsKind:
    items: tuple["_Kind", ...]
    is_list: bool


@dataclass(frozen=True)
class _ObjectKind:
    name: str
    identity: int


@dataclass(frozen=True)
class _OptionalKind:
    """That of a variable that may be unbound. `inner` is `None` if it always is."""

    inner: "_Kind | None"


_Kind: TypeAlias = _NumberKind | _ArrayKind | _ItemsKind | _ObjectKind | _OptionalKind
_Register: TypeAlias = Vec | Pointer


def _integers_of(array: ArrayView) -> tuple[Index, ...]:
    return *array.shape, *array.strides, array.buffer, array.is_view


def _kind_of(value: LoopValue | None) -> _Kind:
    match value:
        case None:
            return _OptionalKind(None)
        case PerhapsUnbound():
            return _OptionalKind(_kind_of(value.value))
        case Scalar():
            return _NumberKind((value.type,), is_natural=value.type is int and value.low >= 0)
        case Mixed():
            return _NumberKind(value.types)
        case Items():
            return _ItemsKind(tuple(map(_kind_of, value.items)), value.is_list)
        case Character():
            raise Unsupported("a character that is kept beyond its branch or iteration")
        case Opaque(sample=None):
            return _NumberKind((NoneType,))
        case Opaque():
            return _ObjectKind(value.name, 0 if value.name else id(value.sample))
    assert isinstance(value, ArrayView), "an array is computed before it meets another path"
    constants = tuple(x if isinstance(x, int) else None for x in _integers_of(value))
    memory = frozenset(ANY_BUFFER if x.startswith(ANY_BUFFER) else x for x in value.memory)
    traits = value.is_dense, value.is_writeable, value.depth
    return _ArrayKind(value.dtype, value.order, constants, memory, *traits)


def _widened(a: _Kind, b: _Kind) -> _Kind:
    """The kind that covers both."""
    if a == b:
        return a
    match a, b:
        case (_OptionalKind(), _) | (_, _OptionalKind()):
            inner = [x.inner if isinstance(x, _OptionalKind) else x for x in (a, b)]
            return _OptionalKind(functools.reduce(_widened, filter(None, inner)))
        case _NumberKind(), _NumberKind() if len({*a.types, *b.types}) <= _MAX_TYPES:
            return _NumberKind(tuple(x for x in TYPE_CODES if x in (*a.types, *b.types)))
        case _ItemsKind(), _ItemsKind() if (len(a.items), a.is_list) == (len(b.items), b.is_list):
            return _ItemsKind(tuple(map(_widened, a.items, b.items)), a.is_list)
        case _ArrayKind(), _ArrayKind() if (a.dtype, a.order) == (b.dtype, b.order):
            if a.is_writeable == b.is_writeable:
                pairs = zip(a.constants, b.constants, strict=True)
                return replace(
                    a,
                    constants=tuple(m if m == n else None for m, n in pairs),
                    memory=a.memory | b.memory,
                    is_dense=a.is_dense and b.is_dense,
                    depth=min(a.depth, b.depth),
                )
    raise KindConflict("")


def _fields_of(types: Sequence[type]) -> list[str]:
    return list(dict.fromkeys(name for kind in types for name in field_names(kind)))


def _number_registers(
    emitter: Emitter, value: LoopValue | None, types: Sequence[type]
) -> list[Vec]:
    """The fields of a number that may have any of these types, and then its tag if it needs one.

    A Python number is also kept converted in each floating-point field. So `s + x[i]` is the same
    instruction whether `s` is still the int 0 or has become a float64, and needs no choice.
    """
    if isinstance(value, Mixed):
        if value.types == types:
            return [*value.fields.values(), value.tag]
        options = [(test, _number_registers(emitter, x, types)) for test, x in _members(value)]
        return _selected(options)
    names = _fields_of(types)
    fields = {name: constant(emitter.fn, 0, name.split()[0]) for name in names}
    if isinstance(value, Scalar):
        if value.is_python:
            fields |= {
                name: as_float(value, name) for name in ("float32", "float64") if name in names
            }
        fields |= zip(field_names(value.type), value.parts, strict=True)
    tag = emitter.word(TYPE_CODES[value.type if isinstance(value, Scalar) else NoneType])
    return [*fields.values(), tag] if len(types) > 1 else [*fields.values()]


def as_float(number: Scalar, dtype: str) -> Vec:
    """A number's real part in a floating-point dtype, converted as Python and NumPy do."""
    if dtype in number.as_floats:
        return number.as_floats[dtype]
    if number.known is not None:
        return constant(number.vec.fn, float(number.known.real), dtype)
    return (number.vec.to("float64") if number.is_python else number.vec).to(dtype)


def _number_from(kind: _NumberKind, registers: Iterator[Any]) -> LoopValue:
    fields = {name: next(registers) for name in _fields_of(kind.types)}
    if len(kind.types) > 1:
        return Mixed(kind.types, next(registers), fields)
    low = 0 if kind.is_natural else MIN_INT
    return Scalar(kind.types[0], tuple(fields.values()), low=low) if fields else NONE


def _members(value: Mixed) -> Iterator[tuple[Vec, LoopValue]]:
    """What a mixed number may be, each with the condition under which it is."""
    floats = {name: x for name, x in value.fields.items() if name in ("float32", "float64")}
    for kind in value.types:
        parts = tuple(value.fields[name] for name in field_names(kind))
        member = Scalar(kind, parts, as_floats=floats if kind in PYTHON_NUMBERS else {})
        yield value.tag == TYPE_CODES[kind], NONE if kind is NoneType else member


def _selected(options: Sequence[tuple[Vec, Sequence[Vec]]]) -> list[Vec]:
    """The registers of the first option whose condition holds, or else of the last."""
    result = list(options[-1][1])
    for test, registers in reversed(options[:-1]):
        pairs = zip(registers, result, strict=True)
        result = [new if new.ref == old.ref else where(test, new, old) for new, old in pairs]
    return result


def one_of(emitter: Emitter, options: Sequence[tuple[Vec, LoopValue]]) -> LoopValue:
    """The first value whose condition holds, or else the last, without a branch."""
    values = [value for _, value in options]
    if len(values) == 1:
        return values[0]
    if all(isinstance(x, Items) for x in values):
        rows = [x.items for x in values if isinstance(x, Items) and not x.is_list]
        if len(rows) == len(values) and len(set(map(len, rows))) == 1:
            tests = [test for test, _ in options]
            columns = (list(zip(tests, x, strict=True)) for x in zip(*rows, strict=True))
            return Items(tuple(one_of(emitter, column) for column in columns))
    if not all(isinstance(x, Scalar | Mixed) or is_none(x) for x in values):
        raise Unsupported(f"a choice among {' and '.join(sorted({*map(described, values)}))}")
    try:
        kind = functools.reduce(_widened, map(_kind_of, values))
    except KindConflict:
        raise Unsupported("a number of too many types") from None
    assert isinstance(kind, _NumberKind)
    choices = [(test, _number_registers(emitter, x, kind.types)) for test, x in options]
    return _number_from(kind, iter(_selected(choices)))


def for_each_type(
    emitter: Emitter, operation: Callable[..., LoopValue], *operands: LoopValue
) -> LoopValue:
    """An operation on numbers, done for each type that they may have.

    Types that it does not take, such as `None` in a sum, lead to a side exit.
    """
    if not any(isinstance(x, Mixed) for x in operands):
        return operation(*operands)
    choices = [list(_members(x)) if isinstance(x, Mixed) else [(None, x)] for x in operands]
    results, refusal = [], Unsupported("")
    for combination in itertools.product(*choices):
        test = functools.reduce(operator.and_, (x for x, _ in combination if x is not None))
        try:
            with emitter.only_if(test):
                results.append((test, operation(*(x for _, x in combination))))
        except Unsupported as error:
            emitter.guard(~test)
            refusal = error
    if not results:
        raise refusal
    return one_of(emitter, results)


def with_type(emitter: Emitter, value: Mixed, kind: type) -> LoopValue:
    """A mixed number as one of its types. If it has another, that is a side exit."""
    test, member = list(_members(value))[value.types.index(kind)]
    emitter.guard(test)
    return member


class _Storage:
    """Named values that generated code assigns. `key` identifies it from one pass to the next."""

    def __init__(self, emitter: Emitter, key: Hashable) -> None:
        self._emitter = emitter
        self._kinds: dict[str, _Kind] = emitter.lessons.kinds.setdefault(key, {})
        self._variables: dict[tuple[str, _Kind], list[Variable[Any]]] = {}
        self._objects: dict[_Kind, Opaque] = {}

    def _write(self, name: str, value: LoopValue | None) -> None:
        old = self._kinds.setdefault(name, _kind_of(value))
        try:
            kind = self._kinds[name] = _widened(old, _kind_of(value))
        except KindConflict:
            what = f"{name}, which is {described(value)} here, and something else on another path"
            raise KindConflict(what) from None
        self._emitter.is_stale |= kind != old and (name, old) in self._variables
        registers: list[Any] = self._registers(value, kind)
        if (name, kind) not in self._variables:
            self._variables[name, kind] = list(map(Variable, registers))
            return
        for variable, register in zip(self._variables[name, kind], registers, strict=True):
            variable.value = register

    def _read(self, name: str) -> LoopValue:
        kind = self._kinds[name]
        return self._rebuilt(kind, (x.value for x in self._variables[name, kind]))

    def _registers(self, value: Any, kind: _Kind) -> list[_Register]:
        """Those of a value as this kind. A value of `None` is unbound, and gives zeros."""
        emitter = self._emitter
        match kind:
            case _OptionalKind(inner=None):
                return []
            case _OptionalKind(inner=inner) if inner is not None:
                if isinstance(value, PerhapsUnbound):
                    return [value.is_bound, *self._registers(value.value, inner)]
                is_bound = constant(emitter.fn, value is not None, "bool")
                return [is_bound, *self._registers(value, inner)]
            case _NumberKind():
                return [*_number_registers(emitter, value, kind.types)]
            case _ItemsKind():
                items = [None] * len(kind.items) if value is None else value.items
                return [x for each in map(self._registers, items, kind.items) for x in each]
            case _ArrayKind():
                null = Pointer(emitter.fn, "null")
                pointers = (null, null) if value is None else (value.data, value.base)
                integers = [0] * len(kind.constants) if value is None else _integers_of(value)
                pairs = zip(integers, kind.constants, strict=True)
                return [*pointers, *(emitter.word(x) for x, known in pairs if known is None)]
        if value is not None:
            self._objects[kind] = value
        return []

    def _rebuilt(self, kind: _Kind, registers: Iterator[Any]) -> LoopValue:
        match kind:
            case _OptionalKind(inner=inner) if inner is not None:
                is_bound = next(registers)
                return PerhapsUnbound(self._rebuilt(inner, registers), is_bound)
            case _NumberKind():
                return _number_from(kind, registers)
            case _ItemsKind():
                return Items(tuple(self._rebuilt(x, registers) for x in kind.items), kind.is_list)
            case _ArrayKind():
                data, base, rank = next(registers), next(registers), len(kind.order)
                *sizes, buffer, is_view = [
                    next(registers) if x is None else x for x in kind.constants
                ]
                return ArrayView(
                    np.dtype(kind.dtype),
                    tuple(sizes[:rank]),
                    kind.order,
                    tuple(sizes[rank:]),
                    data,
                    base,
                    buffer,
                    is_view,
                    kind.memory,
                    kind.is_dense,
                    kind.is_writeable,
                    kind.depth,
                )
        if kind not in self._objects:
            raise Unsupported("a variable that is given an object only within the loop")
        return self._objects[kind]


class JoinPoint(_Storage):
    """A label at which named values meet."""

    def __init__(self, emitter: Emitter, key: Hashable) -> None:
        super().__init__(emitter, key)
        self._label = emitter.fn.label()
        self._names: list[str] | None = None

    def arrive(self, values: Mapping[str, LoopValue | None]) -> None:
        """Jump here. Every path gives the same names, with `None` for one that is unbound."""
        for name, value in values.items():
            self._write(name, value)
        self._names = list(values)
        self._emitter.jump(self._label)

    def land(self) -> dict[str, LoopValue] | None:
        """Go on writing here, with the values that have met; `None` if no path leads here."""
        if self._names is None:
            return None
        self._emitter.start(self._label)
        bound = (name for name in self._names if self._kinds[name] != _OptionalKind(None))
        return {name: self._read(name) for name in bound}


class AssignedAttribute(_Storage):
    """An attribute that a loop assigns. Native code keeps it, and sets it when it leaves."""

    def __init__(self, emitter: Emitter, owner: Opaque, name: str) -> None:
        super().__init__(emitter, (id(owner.sample), name))
        self.owner, self.name = owner, name
        with emitter.fn.prologue():
            self._write(name, emitter.inputs.assignable_attribute(owner, name))

    @classmethod
    def find(cls, emitter: Emitter, owner: Opaque, name: str) -> "AssignedAttribute | None":
        """The one for an attribute, if an earlier pass has seen that assigned."""
        key, assigned = (id(owner.sample), name), emitter.lessons.assigned_attributes
        if any(name == each for _, each in assigned):
            emitter.inputs.note_owner(owner, name)
        if key in assigned and key not in emitter.attributes:
            emitter.attributes[key] = cls(emitter, owner, name)
        return emitter.attributes.get(key)

    def get(self) -> LoopValue:
        """Its present value."""
        return self._read(self.name)

    def set(self, value: LoopValue) -> None:
        """Assign it, which counts as a store."""
        self._emitter.before_store(None)
        self._write(self.name, value)
        self._emitter.hold(f"{id(self.owner.sample)}.{self.name}", value)
