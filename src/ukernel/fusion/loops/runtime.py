"""Native routines that all compiled loops share: the pool of buffers, and making Python objects.

A loop leaves its results in *slots*. A slot's first word is a code, which says how `box` is to make
an object of the rest.

The *pool* has 64 buffers, and nothing is ever freed while a loop runs. Each array carries the bit
of its buffer, so an allocation takes the first buffer whose bit no live array has.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from ukernel.codegen.control import Variable, counting, give_back, when
from ukernel.codegen.ir import Function, typed
from ukernel.codegen.lanes import lowest_bit
from ukernel.codegen.memory import Index, Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.spans import is_known
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, constant, where
from ukernel.fusion.loops.values import (
    MAX_RANK,
    NUMPY_NUMBERS,
    ArrayView,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    PerhapsUnbound,
    Scalar,
    field_names,
)
from ukernel.fusion.source.hooks import UNBOUND
from ukernel.process.lock import built_once
from ukernel.replay import python

# The codes of slots. That of a NumPy scalar also has its type's number and its field's offset.
UNSET, OBJECT, OWNED_OBJECT, TUPLE, LIST, ARRAY = range(6)
_NONE, _BOOL, _INT, _FLOAT, _COMPLEX, _NUMPY_SCALAR = range(6, 12)

#: Where a slot has each field of a number. An imaginary part follows its real part.
FIELD_OFFSETS = {field_names(kind)[0]: 8 + 8 * k for k, kind in enumerate(NUMPY_NUMBERS[:11])}
FIELD_OFFSETS |= {f"float{n}" + " imag": FIELD_OFFSETS[f"float{n}"] + n // 8 for n in (32, 64)}
#: The code of each type of number.
TYPE_CODES: dict[type, int] = {
    NoneType: _NONE,
    bool: _BOOL,
    int: _INT,
    float: _FLOAT,
    complex: _COMPLEX,
    **{
        kind: _NUMPY_SCALAR | np.dtype(kind).num << 8 | FIELD_OFFSETS[field_names(kind)[0]] << 16
        for kind in NUMPY_NUMBERS
    },
}

# Offsets that an array's slot shares with a buffer's entry in the pool. The first holds the rank
# and the number of the dtype.
FORMAT, DATA, SHAPE = 8, 16, 24
STRIDES = SHAPE + 8 * MAX_RANK
_OWN = STRIDES + 8 * MAX_RANK
# Those of an array's slot alone, of a buffer's entry alone, and of a sequence's or object's slot.
BASE, BUFFER, IS_VIEW, IS_WRITEABLE = range(_OWN, _OWN + 32, 8)
SIZE, CAPACITY, _MEMORY, _ESCAPED = range(_OWN, _OWN + 32, 8)
POINTER, COUNT = 8, 16
SLOT_BYTES = _OWN + 32

_BUFFERS = 64
# One more entry, which never has any capacity, is found when all buffers are in use. It also
# holds the number of buffers that have ever been used.
_USED = _BUFFERS * SLOT_BYTES + SIZE
_MAX_SPARE_BYTES = 12 << 20
# Buffers start at different places in their pages, so that they do not share the cache's sets.
_STAGGER = 320
_METH_O = 0x08

# The pool of the last loop that ran. A loop takes it, so that threads never share one.
_SPARE_POOL = ctypes.c_void_p()
python.keep_for_ever(_SPARE_POOL)

#: Native code holds no addresses, so that it can be cached. It finds objects in a tuple of
#: *constants*, which starts with these, and ends with its program and the function that it polls.
FIRST_CONSTANTS = None, UNBOUND, np.ndarray, struct.pack("P", ctypes.addressof(_SPARE_POOL))
NONE_AT, _UNBOUND_AT, _NDARRAY_AT, _SPARE_POOL_AT = range(4)


class SlotWriter:
    """Writes a loop's side of the slots. Those of tuples' `items` are apart from the others."""

    def __init__(
        self, slots: Pointer, items: Pointer, address_of: Callable[[Opaque], Pointer]
    ) -> None:
        self._slots, self._items, self._address_of = slots, items, address_of
        self.item_count = 0

    def write(self, index: int, value: LoopValue) -> None:
        """Describe a value in a slot."""
        self._describe(self.at(index), value)

    def written(self, value: LoopValue) -> Pointer:
        """A new slot that describes a value."""
        slot = self._items + self.item_count * SLOT_BYTES
        self.item_count += 1
        self._describe(slot, value)
        return slot

    def at(self, index: int) -> Pointer:
        """Where a slot is."""
        return self._slots + index * SLOT_BYTES

    def _describe(self, slot: Pointer, value: LoopValue, is_bound: Vec | None = None) -> None:
        """An exit is reached from many places, so this must not share any computed value."""
        code: Index
        contents: Mapping[int, Index | Pointer]
        match value:
            case PerhapsUnbound():
                return self._describe(slot, value.value, value.is_bound)
            case Scalar():
                offsets = (FIELD_OFFSETS[name] for name in field_names(value.type))
                code = TYPE_CODES[value.type]
                contents = dict(zip(offsets, value.parts, strict=True))
            case Mixed():
                code = value.tag
                contents = {FIELD_OFFSETS[name]: x for name, x in value.fields.items()}
            case Opaque():
                code, contents = OBJECT, {POINTER: self._address_of(value)}
            case Items():
                first = self._items + self.item_count * SLOT_BYTES
                self.item_count += len(value.items)
                for k, item in enumerate(value.items):
                    self._describe(first + k * SLOT_BYTES, item)
                code = LIST if value.is_list else TUPLE
                contents = {POINTER: first, COUNT: len(value.items)}
            case _:
                assert isinstance(value, ArrayView), "an array is computed before it can escape"
                code, contents = ARRAY, _array_slot(value)
        tag = word(slot.fn, code)
        if is_bound is not None:
            choice = f"select {typed(is_bound)}, {typed(tag)}, i64 {UNSET}"
            tag = Vec(slot.fn, "int64", None, slot.fn.emit(choice))
        store_all(slot, {0: tag, **contents})
        return None


def store_all(start: Pointer, contents: Mapping[int, Index | Pointer]) -> None:
    """Store values at their offsets."""
    fn = start.fn
    for offset, x in contents.items():
        if isinstance(x, Vec) and x.dtype == "bool":
            x = Vec(fn, "uint8", None, fn.emit(f"zext {typed(x)} to i8"))
        (start + offset).store(word(fn, x) if isinstance(x, int) else x)


def array_format(array: ArrayView) -> dict[int, Index | Pointer]:
    """An array's dtype, shape and strides, by their offsets."""
    return {
        FORMAT: array.dtype.num << 8 | len(array.shape),
        **{SHAPE + 8 * axis: size for axis, size in enumerate(array.shape)},
        **{STRIDES + 8 * axis: stride for axis, stride in enumerate(array.strides)},
    }


def _array_slot(array: ArrayView) -> dict[int, Index | Pointer]:
    """An array that is no view is its base or its buffer, so the rest need not be said."""
    owner: dict[int, Index | Pointer] = {
        BASE: array.base,
        BUFFER: array.buffer,
        IS_VIEW: array.is_view,
    }
    if is_known(array.is_view, 0):
        return owner
    view: dict[int, Index | Pointer] = {
        DATA: array.data,
        IS_WRITEABLE: int(array.is_writeable),
    }
    return {**owner, **view, **array_format(array)}


@built_once
def routines() -> dict[str, int]:
    """The addresses of the shared routines, by name."""
    target = python.baseline()
    functions = [make(target) for make in _ROUTINES]
    program = python.program(*functions)
    return {function.name: program.address(function.name) for function in functions}


def take_pool(constants: Pointer) -> Pointer:
    """The spare pool, or a new one. It is null if there is no memory."""
    fn = constants.fn
    pool = Variable(_swap_with_the_spare(constants, Pointer(fn, "null")))
    with when(pool.value.number() == 0, rarely=True):
        pool.value = python.call(
            fn, "PyMem_RawCalloc", word(fn, _BUFFERS + 1), word(fn, SLOT_BYTES)
        )
    return pool.value


def _swap_with_the_spare(constants: Pointer, new: Pointer) -> Pointer:
    fn, place = new.fn, python.contents(python.item(constants, _SPARE_POOL_AT)).pointer()
    return Pointer(fn, fn.emit(f"atomicrmw xchg ptr {place.ref}, ptr {new.ref} acq_rel"))


def _grow(target: Target) -> Function:
    """`grow(pool, index, size)` makes a buffer larger than `size`, and returns whether it could."""
    fn = Function(target, "grow", "ptr", "i64", "i64", returns="i64")
    pool, index, size = Pointer(fn, "%p0"), _integer(fn, "%p1"), _integer(fn, "%p2")
    with when(index == _BUFFERS):
        give_back(fn, word(fn, 0))
    entry, capacity = pool + index * SLOT_BYTES, size + (size >> 2) + 256
    offset = index * _STAGGER & 4095
    memory = python.call(fn, "PyMem_RawMalloc", capacity + offset + 64)
    with when(memory.number() == 0):
        give_back(fn, word(fn, 0))
    fn.call("void", "PyMem_RawFree", (entry + _MEMORY).pointer())
    (entry + _MEMORY).store(memory)
    (entry + DATA).store(memory + offset + (-memory.number() & 63))
    (entry + CAPACITY).store(capacity)
    used = (pool + _USED).word()
    (pool + _USED).store(where(index < used, used, index + 1))
    give_back(fn, word(fn, 1))
    return fn


def _release(target: Target) -> Function:
    """`release(pool, constants)` keeps a pool as the spare one, unless it is large."""
    fn = Function(target, "release", "ptr", "ptr")
    pool, constants = pointer_parameters(fn, 2)
    total, unwanted = Variable(word(fn, 0)), Variable(pool)
    for index in counting((pool + _USED).word()):
        total.value += (pool + (index * SLOT_BYTES + CAPACITY)).word()
    _forget_escaped(pool)
    with when(total.value <= _MAX_SPARE_BYTES):
        unwanted.value = _swap_with_the_spare(constants, pool)
    with when(unwanted.value.number() != 0):
        for index in counting((unwanted.value + _USED).word()):
            memory = (unwanted.value + (index * SLOT_BYTES + _MEMORY)).pointer()
            fn.call("void", "PyMem_RawFree", memory)
        fn.call("void", "PyMem_RawFree", unwanted.value)
    return fn


def _forget_escaped(pool: Pointer) -> None:
    for index in counting((pool + _USED).word()):
        escaped = pool + (index * SLOT_BYTES + _ESCAPED)
        with when(escaped.word() != 0):
            python.release(escaped.pointer())
            escaped.store(word(pool.fn, 0))


def _append(target: Target) -> Function:
    """`append(list, slot, pool, constants)` adds a slot's object, and returns whether it could."""
    fn = Function(target, "append", "ptr", "ptr", "ptr", "ptr", returns="i64")
    items, slot, pool, constants = pointer_parameters(fn, 4)
    item = python.call(fn, "box", slot, pool, constants)
    status = Vec(fn, "int32", None, fn.call("i32", "PyList_Append", items, item))  # it takes null
    python.release(item)
    with when(pool.number() != 0):
        _forget_escaped(pool)
    with when(status != 0):
        fn.call("void", "PyErr_Clear")
    give_back(fn, (status == 0).wrap("int64"))
    return fn


def _poll(target: Target) -> Function:
    """`poll(constants, inputs, slot)` calls Python, and returns whether the inputs still hold.

    Entering Python handles signals, and lets other threads run. An exception is left in the slot.
    """
    fn = Function(target, "poll", "ptr", "ptr", "ptr", returns="i64")
    constants, inputs, slot = pointer_parameters(fn, 3)
    check = python.item(constants, python.length(constants) - 1)
    result = python.call(fn, "PyObject_CallOneArg", check, inputs)
    with when(result.number() == 0):
        error = stack(fn, 24)
        fn.call("void", "PyErr_Fetch", error, error + 8, error + 16)
        fn.call("void", "PyErr_NormalizeException", error, error + 8, error + 16)
        slot.store(word(fn, OWNED_OBJECT))
        (slot + POINTER).store(error.pointer(1))
        for unwanted in (0, 2):
            python.release(error.pointer(unwanted))
    python.release(result)
    give_back(fn, (result.number() == python.item(constants, NONE_AT).number()).wrap("int64"))
    return fn


def _call_on_floats(target: Target) -> Function:
    """`call_on_floats(function, objects, count)` takes over the objects. An exception gives NaN."""
    fn = Function(target, "call_on_floats", "ptr", "ptr", "i64", returns="double")
    (function, objects), count = pointer_parameters(fn, 2), _integer(fn, "%p2")
    are_made, result = Variable(count >= 0), Variable(Pointer(fn, "null"))
    for index in counting(count):
        are_made.value &= objects.word(index) != 0
    with when(are_made.value):
        result.value = python.call(fn, "PyObject_Vectorcall", function, objects, count, "ptr null")
    for index in counting(count):
        python.release(objects.pointer(index))
    with when(result.value.number() == 0):
        fn.call("void", "PyErr_Clear")
        give_back(fn, constant(fn, math.nan, "float64"))
    value = Vec(fn, "float64", None, fn.call("double", "PyFloat_AsDouble", result.value))
    python.release(result.value)
    give_back(fn, value)
    return fn


def _results(target: Target) -> Function:
    """`results(slots, count, pool, constants)` is a tuple of the slots' objects, or null."""
    fn = Function(target, "results", "ptr", "i64", "ptr", "ptr", returns="ptr")
    slots, _, pool, constants = pointer_parameters(fn, 4)
    count = _integer(fn, "%p1")
    results = _unless_null(python.call(fn, "PyTuple_New", count))
    for index in counting(count):
        item = python.call(fn, "box", slots + index * SLOT_BYTES, pool, constants)
        with when(item.number() == 0, rarely=True):
            python.release(results)
            give_back(fn, item)
        fn.call("i32", "PyTuple_SetItem", results, index, item)
    give_back(fn, results)
    return fn


def _box(target: Target) -> Function:
    """`box(slot, pool, constants)` is a new reference to a slot's object, or null."""
    fn = Function(target, "box", "ptr", "ptr", "ptr", returns="ptr")
    slot, pool, constants = pointer_parameters(fn, 3)
    code, null = slot.word(), Pointer(fn, "null")

    def field(name: str) -> Vec:
        return (slot + FIELD_OFFSETS[name]).load(name.split()[0].replace("bool", "uint8"))

    def sequence() -> Pointer:
        items, count = (slot + POINTER).pointer(), (slot + COUNT).word()
        return _unless_null(python.call(fn, "results", items, count, pool, constants))

    def as_list() -> Pointer:
        items = sequence()
        result = python.call(fn, "PySequence_List", items)
        python.release(items)
        return result

    def numpy_scalar() -> Pointer:
        array = _new_array(constants, code & 0xFF00, null, null, slot + (code >> 16), word(fn, 0))
        return python.call(fn, "PyArray_Return", _unless_null(array))

    makers: dict[int, Callable[[], Pointer]] = {
        OBJECT: lambda: python.owned((slot + POINTER).pointer()),
        _INT: lambda: python.call(fn, "PyLong_FromLongLong", field("int64")),
        ARRAY: lambda: python.call(fn, "box_array", slot, pool, constants),
        _FLOAT: lambda: python.call(fn, "PyFloat_FromDouble", field("float64")),
        _NUMPY_SCALAR: numpy_scalar,
        _NONE: lambda: python.owned(python.item(constants, NONE_AT)),
        _BOOL: lambda: python.call(fn, "PyBool_FromLong", field("bool").wrap("int64")),
        _COMPLEX: lambda: python.call(
            fn, "PyComplex_FromDoubles", field("float64"), field("float64 imag")
        ),
        OWNED_OBJECT: lambda: (slot + POINTER).pointer(),
        TUPLE: sequence,
        LIST: as_list,
    }
    for each, make in makers.items():
        with when(code & 0xFF == each):
            give_back(fn, make())
    give_back(fn, python.owned(python.item(constants, _UNBOUND_AT)))
    return fn


def _box_array(target: Target) -> Function:
    """A buffer that escapes is copied into an ordinary array, which all of its views then share."""
    fn = Function(target, "box_array", "ptr", "ptr", "ptr", returns="ptr")
    slot, pool, constants = pointer_parameters(fn, 3)
    base, data = Variable((slot + BASE).pointer()), Variable((slot + DATA).pointer())
    buffer = (slot + BUFFER).word()
    with when(buffer != 0):
        entry = pool + lowest_bit(buffer.view("uint64")) * SLOT_BYTES
        source = (entry + DATA).pointer()
        with when((entry + _ESCAPED).word() == 0):
            array = _unless_null(_array_at(constants, entry, Pointer(fn, "null"), word(fn, 0)))
            _copy_bytes(source, (array + python.DATA).pointer(), (entry + SIZE).word())
            (entry + _ESCAPED).store(array)
        base.value = (entry + _ESCAPED).pointer()
        offset = data.value.number() - source.number()
        data.value = (base.value + python.DATA).pointer() + offset
    with when((slot + IS_VIEW).word() == 0):
        give_back(fn, python.owned(base.value))
    flags = (slot + IS_WRITEABLE).word() * python.WRITEABLE
    view = _unless_null(_array_at(constants, slot, data.value, flags))
    fn.call("i32", "PyArray_SetBaseObject", view, python.owned(base.value))
    give_back(fn, view)
    return fn


def _array_at(constants: Pointer, description: Pointer, data: Pointer, flags: Vec) -> Pointer:
    # NumPy gives an empty array strides of its own choice.
    is_new_and_empty = (data.number() == 0) & ((description + SIZE).word() == 0)
    strides = choose(is_new_and_empty, Pointer(data.fn, "null"), description + STRIDES)
    return _new_array(
        constants, (description + FORMAT).word(), description + SHAPE, strides, data, flags
    )


def _new_array(
    constants: Pointer, format: Vec, shape: Pointer, strides: Pointer, data: Pointer, flags: Vec
) -> Pointer:
    fn = format.fn
    rank, number = (format & 0xFF).wrap("int32"), (format >> 8).wrap("int32")
    array = python.item(constants, _NDARRAY_AT), rank, shape, number, strides, data
    return python.call(fn, "PyArray_New", *array, "i32 0", flags.wrap("int32"), "ptr null")


def _copy_bytes(source: Pointer, sink: Pointer, size: Vec) -> None:
    done: Vec | int = 0
    for step in (64, 8, 1):
        for offset in counting(size & -step, done, step):
            (sink + offset).store((source + offset).load("uint8", step))
        done = size & -step


def _unless_null(pointer: Pointer) -> Pointer:
    """Return null from the generated function if this is null, since an exception is then set."""
    with when(pointer.number() == 0, rarely=True):
        give_back(pointer.fn, pointer)
    return pointer


def _integer(fn: Function, ref: str) -> Vec:
    return Vec(fn, "int64", None, ref)


_ROUTINES = _results, _box, _box_array, _grow, _release, _append, _poll, _call_on_floats


def as_builtin(address: int, constants: Sequence[object]) -> Callable[[object], Any]:
    """Native code as a built-in function of one argument, whose `self` is the tuple `constants`."""
    return python.builtin(b"loop", address, _METH_O)(tuple(constants))
