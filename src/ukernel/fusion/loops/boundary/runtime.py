"""Native routines that all compiled loops share: the pool of buffers, and making Python objects.

The *pool* has 64 buffers, and nothing is ever freed while a loop runs. Each array carries the bit
of its buffer, so an allocation takes the first buffer whose bit no live array has. A buffer that
*escapes* to Python is copied to an ordinary array, and again when the loop has done with it.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.codegen.control import Variable, counting, give_back, when
from ukernel.codegen.ir import Function
from ukernel.codegen.lanes import lowest_bit
from ukernel.codegen.memory import Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, where
from ukernel.fusion.loops.boundary import slots
from ukernel.fusion.loops.boundary.slots import (
    BASE,
    BUFFER,
    CAPACITY,
    COUNT,
    DATA,
    ESCAPED,
    FIELD_OFFSETS,
    FORMAT,
    IS_VIEW,
    IS_WRITEABLE,
    MEMORY,
    POINTER,
    SHAPE,
    SIZE,
    SLOT_BYTES,
    STRIDES,
    store_all,
)
from ukernel.fusion.source.hooks import UNBOUND
from ukernel.process.lock import built_once
from ukernel.replay import python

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
_ADDRESSES = ctypes.addressof(_SPARE_POOL), ctypes.cast(ctypes.memmove, ctypes.c_void_p).value

#: Native code holds no addresses, so that it can be cached. It finds objects in a tuple of
#: *constants*, which starts with these, and ends with its program and the function that it polls.
FIRST_CONSTANTS = None, UNBOUND, np.ndarray, struct.pack("2P", *_ADDRESSES)
NONE_AT, _UNBOUND_AT, _NDARRAY_AT, _ADDRESSES_AT = range(4)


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
    fn, place = new.fn, python.contents(python.item(constants, _ADDRESSES_AT)).pointer()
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
    fn.call("void", "PyMem_RawFree", (entry + MEMORY).pointer())
    (entry + MEMORY).store(memory)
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
    for entry in used_entries(pool):
        total.value += (entry + CAPACITY).word()
        forget_escaped(entry)
    with when(total.value <= _MAX_SPARE_BYTES):
        unwanted.value = _swap_with_the_spare(constants, pool)
    with when(unwanted.value.number() != 0):
        for entry in used_entries(unwanted.value):
            fn.call("void", "PyMem_RawFree", (entry + MEMORY).pointer())
        fn.call("void", "PyMem_RawFree", unwanted.value)
    return fn


def used_entries(pool: Pointer) -> Iterator[Pointer]:
    """A loop over the buffers that have ever been used."""
    for index in counting((pool + _USED).word()):
        yield pool + index * SLOT_BYTES


def update_escaped(entry: Pointer, constants: Pointer) -> None:
    """Copy a buffer to the ordinary array that stands for it in Python, if there is one."""
    array = (entry + ESCAPED).pointer()
    with when(array.number() != 0):
        memmove = python.contents(python.item(constants, _ADDRESSES_AT)).pointer(1)
        sink, source = (array + python.DATA).pointer(), (entry + DATA).pointer()
        entry.fn.call("ptr", memmove.ref, sink, source, (entry + SIZE).word())


def forget_escaped(entry: Pointer) -> None:
    """Part a buffer from that array."""
    with when((entry + ESCAPED).word() != 0):
        python.release((entry + ESCAPED).pointer())
        (entry + ESCAPED).store(word(entry.fn, 0))


def _append(target: Target) -> Function:
    """`append(list, slot, pool, constants)` adds a slot's object, and returns whether it could."""
    fn = Function(target, "append", "ptr", "ptr", "ptr", "ptr", returns="i64")
    items, slot, pool, constants = pointer_parameters(fn, 4)
    item = python.call(fn, "box", slot, pool, constants)
    status = Vec(fn, "int32", None, fn.call("i32", "PyList_Append", items, item))  # it takes null
    python.release(item)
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
        fn.call("void", "keep_exception", slot)
    python.release(result)
    give_back(fn, (result.number() == python.item(constants, NONE_AT).number()).wrap("int64"))
    return fn


def _keep_exception(target: Target) -> Function:
    """`keep_exception(slot)` clears any exception that is set, and leaves it in a slot."""
    fn = Function(target, "keep_exception", "ptr")
    (slot,), error = pointer_parameters(fn, 1), stack(fn, 24)
    fn.call("void", "PyErr_Fetch", error, error + 8, error + 16)
    with when(error.word() != 0):
        fn.call("void", "PyErr_NormalizeException", error, error + 8, error + 16)
        with when(error.word(2) != 0):
            fn.call("i32", "PyException_SetTraceback", error.pointer(1), error.pointer(2))
        store_all(slot, {0: slots.OWNED_OBJECT, POINTER: error.pointer(1)})
        for unwanted in (0, 2):
            python.release(error.pointer(unwanted))
    return fn


def _call_back(target: Target) -> Function:
    """`call_back(function, slot, count, names, kind, constants)` gives a call's result, or null.

    The slot has a tuple of `count` positional arguments, and then those with `names`. The result
    must be of the type `kind`. If it is an array, it is copied to one more item of that tuple.
    """
    fn = Function(target, "call_back", "ptr", "ptr", "i64", "ptr", "ptr", "ptr", returns="ptr")
    function, slot, _, names, kind, constants = pointer_parameters(fn, 6)
    null, count = Pointer(fn, "null"), _integer(fn, "%p2")
    parts = _unless_null(python.call(fn, "box", slot, null, constants))
    arguments = parts + tuple.__basicsize__
    result = python.call(fn, "PyObject_Vectorcall", function, arguments, count, names)
    is_right = Variable(result.number() != 0)
    with when(is_right.value):
        is_right.value = (result + python.TYPE).word() == kind.number()
    with when(is_right.value & (kind.number() == python.item(constants, _NDARRAY_AT).number())):
        out, none = python.item(parts, python.length(parts) - 1), python.item(constants, NONE_AT)
        status = fn.call("i32", "PyObject_SetItem", out, none, result)
        is_right.value = Vec(fn, "int32", None, status) == 0
    python.release(parts)
    python.release(choose(is_right.value, null, result))
    give_back(fn, choose(is_right.value, result, null))
    return fn


def _results(target: Target) -> Function:
    """`results(first, count, pool, constants)` is a tuple of the slots' objects, or null."""
    fn = Function(target, "results", "ptr", "i64", "ptr", "ptr", returns="ptr")
    first, _, pool, constants = pointer_parameters(fn, 4)
    count = _integer(fn, "%p1")
    results = _unless_null(python.call(fn, "PyTuple_New", count))
    for index in counting(count):
        item = python.call(fn, "box", first + index * SLOT_BYTES, pool, constants)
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
        dtype = python.call(fn, "PyArray_DescrFromType", (code >> 8 & 0xFF).wrap("int32"))
        result = python.call(fn, "PyArray_Scalar", slot + (code >> 16), dtype, null)
        python.release(dtype)
        return result

    makers: dict[int, Callable[[], Pointer]] = {
        slots.OBJECT: lambda: python.owned((slot + POINTER).pointer()),
        slots.INT_CODE: lambda: python.call(fn, "PyLong_FromLongLong", field("int64")),
        slots.ARRAY: lambda: python.call(fn, "box_array", slot, pool, constants),
        slots.FLOAT_CODE: lambda: python.call(fn, "PyFloat_FromDouble", field("float64")),
        slots.NUMPY_SCALAR_CODE: numpy_scalar,
        slots.NONE_CODE: lambda: python.owned(python.item(constants, NONE_AT)),
        slots.BOOL_CODE: lambda: python.call(fn, "PyBool_FromLong", field("bool").wrap("int64")),
        slots.COMPLEX_CODE: lambda: python.call(
            fn, "PyComplex_FromDoubles", field("float64"), field("float64 imag")
        ),
        slots.OWNED_OBJECT: lambda: (slot + POINTER).pointer(),
        slots.TUPLE: sequence,
        slots.LIST: as_list,
        slots.CHARACTER: lambda: python.call(
            fn, "PyUnicode_FromOrdinal", field("int64").wrap("int32")
        ),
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
        with when((entry + ESCAPED).word() == 0):
            array = _unless_null(_array_at(constants, entry, Pointer(fn, "null"), word(fn, 0)))
            (entry + ESCAPED).store(array)
            update_escaped(entry, constants)
        base.value = (entry + ESCAPED).pointer()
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
    fn, format = data.fn, (description + FORMAT).word()
    rank, number = (format & 0xFF).wrap("int32"), (format >> 8).wrap("int32")
    array = python.item(constants, _NDARRAY_AT), rank, description + SHAPE, number, strides, data
    return python.call(fn, "PyArray_New", *array, "i32 0", flags.wrap("int32"), "ptr null")


def _unless_null(pointer: Pointer) -> Pointer:
    """Return null from the generated function if this is null, since an exception is then set."""
    with when(pointer.number() == 0, rarely=True):
        give_back(pointer.fn, pointer)
    return pointer


def _integer(fn: Function, ref: str) -> Vec:
    return Vec(fn, "int64", None, ref)


_ROUTINES = (
    _results,
    _box,
    _box_array,
    _grow,
    _release,
    _append,
    _poll,
    _keep_exception,
    _call_back,
)


def as_builtin(address: int, constants: Sequence[object]) -> Callable[[object], Any]:
    """Native code as a built-in function of one argument, whose `self` is the tuple `constants`."""
    return python.builtin(b"loop", address, _METH_O)(tuple(constants))
