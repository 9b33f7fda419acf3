"""The cheap call: a `METH_FASTCALL` function that replays whichever record fits its arguments.

It hands every other call to Python, which checks it fully and may add a record.
"""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.control import Variable, counting, give_back, when
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Index, Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.toolchain import can_run_code
from ukernel.codegen.values import Vec, where
from ukernel.core.lists import MAX_AXES
from ukernel.process.lock import built_once
from ukernel.replay import python, walker
from ukernel.replay.records import ALLOCATED, MAX_ARRAYS, Expected, Header, Made
from ukernel.replay.walker import fields, operand
from ukernel.runtime.fast_path import Record

_RECORDS_KEPT = 64
_MISSES_PER_REPLACEMENT = 32
_WORTH_RELEASING_THE_GIL = 500  # elements, as in NumPy
_MOST_SPARE_BYTES = 8 << 20
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x02
_DOC = b"run(*inputs, out=None, window=None)\n--\n\nSee help(ukernel.Kernel)."


class Entry:
    """The records of calls that have been made lately, and functions that replay them."""

    def __init__(self) -> None:
        # A tuple in a list, so that generated code takes them all with one safe read.
        self._records: list[tuple[Record, ...]] = [()]
        self._misses = 0
        #: `attempt(*inputs, out=None)` runs and returns the output, or returns None.
        self.attempt = self.function(None)

    def function(self, on_miss: Callable[..., Any] | None) -> Callable[..., Any]:
        """`run(*inputs, out=None)`, which calls `on_miss` where no record fits."""
        bind, definition = _compiled()
        function: Callable[..., Any] = bind(definition, _Binding((on_miss, self._records)), None)
        return function

    def has_room(self) -> bool:
        """Whether a call that missed should be recorded. Once there are too many, few should."""
        self._misses += 1
        is_full = len(self._records[0]) == _RECORDS_KEPT
        return not is_full or self._misses % _MISSES_PER_REPLACEMENT == 0

    def add(self, record: Record) -> bool:
        """Try this record first from now on. Returns whether it is new."""
        known = self._records[0]
        others = [other for other in known if other[:2] != record[:2]]
        self._records[0] = record, *others[: _RECORDS_KEPT - 1]
        return len(others) == len(known)


@built_once
def is_available() -> bool:
    """Whether the cheap call can be used in this process."""
    return sys.implementation.name == "cpython" and can_run_code() and python.layout_is_as_assumed()


class _Binding(tuple[Any, list[Any]]):
    """The `self` of a generated function. Python pickles that as this object's attribute."""

    def __reduce__(self) -> Any:
        return self[0].__self__.__reduce__()


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@built_once
def program() -> Program:
    """The cheap call, with the interpreter of tapes."""
    target = python.baseline()
    return python.program(_run(target), _try_records(target), walker.walk(target))


@built_once
def _compiled() -> tuple[Any, _MethodDef]:
    definition = _MethodDef(b"run", program().address(), _METH_FASTCALL | _METH_KEYWORDS, _DOC)
    python.keep_for_ever(definition)  # Python reads it when it frees a function
    bind = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
    )
    return bind(("PyCFunction_NewEx", ctypes.pythonapi)), definition


@dataclass(frozen=True)
class _Call:
    """One call in generated code. `objects` are its arguments, its outputs, then any views."""

    record: Pointer
    words: Pointer
    header: Header
    objects: Pointer
    frame: Pointer


def _run(target: Target) -> Function:
    """It is apart from `try_records`, whose large frame must be gone when Python takes over."""
    fn = Function(target, "run", "ptr", "ptr", "i64", "ptr", returns="ptr")
    binding, arguments, _, keywords = pointer_parameters(fn, 4)
    call = arguments, Vec(fn, "int64", None, "%p2"), keywords
    result = python.call(fn, "try_records", binding, *call)
    with when(result.number() != binding.number()):
        give_back(fn, result)
    miss = _item(binding, 0)
    with when(_is(miss, "None")):
        give_back(fn, _owned(miss))
    give_back(fn, python.call(fn, "PyObject_Vectorcall", miss, *call))
    return fn


def _try_records(target: Target) -> Function:
    """It returns the binding itself if no record fits."""
    fn = Function(target, "try_records", "ptr", "ptr", "i64", "ptr", returns="ptr")
    binding, arguments, _, keywords = pointer_parameters(fn, 4)
    count, null = Vec(fn, "int64", None, "%p2"), Pointer(fn, "null")
    objects, frame = stack(fn, 8 * 2 * MAX_ARRAYS), stack(fn, 8 * walker.MAX_SLOTS)

    out, outputs = Variable(null), Variable(word(fn, 0))
    with when(keywords.number() != 0):  # a keyword's value follows the positional arguments
        with when((_length(keywords) != 1) | ~_is(_item(keywords, 0), "out")):
            give_back(fn, binding)
        with when(~_is(arguments.pointer(count), "None")):
            out.value, outputs.value = arguments.pointer(count), word(fn, 1)
            with when(_has_type(out.value, "tuple")):
                outputs.value = _length(out.value)
    is_empty = (out.value.number() != 0) & (outputs.value == 0)
    with when((count + outputs.value > MAX_ARRAYS) | is_empty):
        give_back(fn, binding)
    for k in counting(count + outputs.value):
        value = Variable(arguments.pointer(where(k < count, k, count)))
        with when((k >= count) & _has_type(value.value, "tuple")):
            value.value = _item(out.value, k - count)
        (objects + k * 8).store(value.value)

    records = python.call(fn, "PySequence_GetItem", _item(binding, 1), "i64 0")
    for index in counting(_length(records)):
        record = _item(records, index)
        words = python.call(fn, "PyBytes_AsString", _item(record, 0))
        call = _Call(record, words, fields(Header, words), objects, frame)
        header = call.header
        with when((header.arguments == count) & (header.given_outputs == outputs.value)):  # noqa: SIM117
            with when(_fits(call)):
                result = _watched_replay(call, out.value)
                fn.call("void", "Py_DecRef", records)
                give_back(fn, result)
    fn.call("void", "Py_DecRef", records)
    give_back(fn, binding)
    return fn


def _fits(call: _Call) -> Vec:
    """Load the frame, and say whether the arguments are as the record expects."""
    fn, header = call.words.fn, call.header
    numbers, spans = stack(fn, 8 * MAX_ARRAYS), stack(fn, 24 * MAX_ARRAYS)
    total, fits = header.arguments + header.given_outputs, Variable(word(fn, 0) == 0)

    def expected_at(position: Vec) -> Any:
        size = 8 * len(Expected._fields)
        return fields(Expected, call.words + (position * size + 8 * len(Header._fields)))

    for k in counting(total):
        value, expected, span = call.objects.pointer(k), expected_at(k), spans + k * 24
        fits.value &= (value + python.TYPE).word() == expected.type
        for j in range(3):
            (span + 8 * j).store(word(fn, 0))
        with when(fits.value & (expected.dtype == 0)):
            fits.value = _load_array(value, expected, call.frame + expected.slot * 8, span)
        with when(fits.value & (expected.dtype != 0)):
            fits.value = _load_number(value, expected, numbers + k * 8)
            (call.frame + expected.slot * 8).store(numbers + k * 8)

    for k in counting(where(fits.value, total, 0), start=header.arguments):
        address, low, high = ((spans + k * 24).word(j) for j in range(3))
        for other in counting(k):
            its_address, its_low, its_high = ((spans + other * 24).word(j) for j in range(3))
            may_be = expected_at(other).may_be >> (k - header.arguments) & 1 != 0
            fits.value &= (
                (its_high <= low) | (high <= its_low) | (may_be & (its_address == address))
            )
    with when(fits.value):
        fits.value = _walk(call, header.guards, header.body) != 0
    return fits.value


def _load_array(array: Pointer, expected: Expected, slots: Pointer, span: Pointer) -> Vec:
    """Also stores its address, and the bounds of its bytes, at `span`."""
    dtype, flags = (array + python.DTYPE).pointer(), _int(array + python.FLAGS)
    fits = (
        ((dtype + python.SCALAR_TYPE).word() == expected.scalar_type)
        & ((dtype + python.BYTE_ORDER).load("uint8").wrap("int64") == expected.byte_order)
        & (_int(array + python.NDIM) == expected.ndim)
        & (flags & expected.flags_tested == expected.flags)
    )
    address = (array + python.DATA).word()
    low, high = Variable(address), Variable(address + (dtype + python.ITEM_SIZE).word())
    is_empty = Variable(~fits)
    slots.store(address)
    for axis in counting(where(fits, expected.ndim, 0)):
        size = (array + python.SHAPE).pointer().word(axis)
        stride = (array + python.STRIDES).pointer().word(axis)
        (slots + (axis + 1) * 8).store(size)
        (slots + (axis + 1 + expected.ndim) * 8).store(stride)
        reach = (size - 1) * stride
        low.value += where(reach < 0, reach, 0)
        high.value += where(reach < 0, 0, reach)
        is_empty.value |= size == 0
    with when(~is_empty.value):
        for j, value in enumerate((address, low.value, high.value)):
            (span + 8 * j).store(value)
    return fits  # type: ignore[no-any-return]


def _load_number(number: Pointer, expected: Expected, place: Pointer) -> Vec:
    fn = number.fn
    value = Vec(fn, "float64", None, fn.call("double", "PyFloat_AsDouble", number))
    fits: Variable[Vec] = Variable(
        (value >= expected.lowest.view("float64"))
        & (value <= expected.highest.view("float64"))
        & (python.call(fn, "PyErr_Occurred").number() == 0)
    )
    with when(fits.value):
        status = fn.call("i32", "PyArray_Pack", _pointer(expected.dtype), place, number)
        fits.value = Vec(fn, "int32", None, status) == 0
    with when(~fits.value):
        fn.call("void", "PyErr_Clear")
    return fits.value


def _watched_replay(call: _Call, out: Pointer) -> Pointer:
    """`_replay`, with the watcher's hooks around it if there are any. They may raise."""
    fn = call.words.fn
    hooks, null = python.variable(fn, "watcher").pointer(), Pointer(fn, "null")
    is_watched, started, result = hooks.number() != 0, Variable(null), Variable(null)
    with when(is_watched, rarely=True):
        started.value = python.call(fn, "PyObject_CallNoArgs", _item(hooks, 0))
    with when(~is_watched | (started.value.number() != 0)):
        result.value = _replay(call, out)
    with when(is_watched, rarely=True):
        with when(result.value.number() != 0):
            pair = stack(fn, 16)
            pair.store(_item(call.record, 3))
            (pair + 8).store(started.value)
            noted = python.call(fn, "PyObject_Vectorcall", _item(hooks, 1), pair, "i64 2", null)
            fn.call("void", "Py_DecRef", choose(noted.number() == 0, result.value, noted))
            result.value = choose(noted.number() == 0, null, result.value)
        fn.call("void", "Py_DecRef", started.value)
    return result.value


def _replay(call: _Call, out: Pointer) -> Pointer:
    """Make the arrays, run, and return the result, or null with an exception set."""
    fn, header, objects = call.words.fn, call.header, call.objects
    null = Pointer(fn, "null")
    first_made = header.arguments + header.given_outputs
    views = first_made + header.new_outputs
    cursor, ok = Variable(call.words + header.made), Variable(word(fn, 0) == 0)
    for k in counting(views + header.views, start=first_made):
        (objects + k * 8).store(null)
        with when(ok.value):
            (objects + k * 8).store(_make(call, cursor))
            ok.value = objects.word(k) != 0

    result = Variable(null)
    with when(ok.value & (header.is_python != 0)):
        function = _item(call.record, 1)
        result.value = python.call(
            fn, "PyObject_Vectorcall", function, objects + views * 8, header.views, null
        )
        ok.value = result.value.number() != 0
    with when(ok.value & (header.is_python == 0)):
        ok.value = _run_natively(call)
    with when(ok.value & (views > header.arguments)):
        fn.call("void", "Py_DecRef", result.value)
        result.value = _outputs(call, out)
    for k in counting(views + header.views, start=first_made):
        fn.call("void", "Py_DecRef", objects.pointer(k))  # which ignores a null pointer
    return result.value


def _make(call: _Call, cursor: Variable[Pointer]) -> Pointer:
    fn, made = call.words.fn, fields(Made, cursor.value)
    null, sizes = Pointer(fn, "null"), stack(fn, 8 * 2 * MAX_AXES)
    operands = cursor.value + 8 * len(Made._fields)
    cursor.value = operands + made.ndim * 16
    for k in counting(made.ndim * 2):
        (sizes + k * 8).store(operand(call.frame, operands.word(k)))
    in_the_call = call.objects.pointer(where(made.base < 0, 0, made.base))
    base = choose(made.base < 0, _item(call.record, 2), in_the_call)
    array, is_view = Variable(_owned(base)), made.base != ALLOCATED
    with when(~_has_type(base, "ndarray")):
        options = "i32 0", "i32 0", f"i32 {python.FORCE_CAST}", null
        dtype = _owned(_pointer(made.dtype))
        array.value = python.call(fn, "PyArray_FromAny", base, dtype, *options)
        fn.call("void", "Py_DecRef", base)
    owner = array.value
    with when((made.dtype != 0) & (owner.number() != 0)):
        array.value = python.call(
            fn,
            "PyArray_NewFromDescr",
            python.variable(fn, "ndarray"),
            _owned(_pointer(made.dtype)),
            made.ndim.wrap("int32"),
            sizes,
            choose(is_view, sizes + made.ndim * 8, null),
            choose(is_view, (owner + python.DATA).pointer(), null),
            (owner + python.FLAGS).load("int32") & python.WRITEABLE,
            null,
        )
        with when(array.value.number() != 0):
            with when(is_view):
                fn.call("i32", "PyArray_SetBaseObject", array.value, _owned(owner))
            with when(~is_view):
                (call.frame + made.slot * 8).store((array.value + python.DATA).word())
        fn.call("void", "Py_DecRef", owner)
    return array.value


def _run_natively(call: _Call) -> Vec:
    fn, header = call.words.fn, call.header
    size, null = operand(call.frame, header.memory), Pointer(fn, "null")
    memory, thread = Variable(null), Variable(null)
    with when(size != 0):
        memory.value = _take_memory(size + CACHE_LINE)
    with when(memory.value.number() != 0):
        start = (memory.value + python.DATA).pointer()
        call.frame.store(start + (-start.number() & CACHE_LINE - 1))
    ok = (size == 0) | (memory.value.number() != 0)
    with when(ok):
        releases_gil = operand(call.frame, header.elements) > _WORTH_RELEASING_THE_GIL
        with when(releases_gil):
            thread.value = python.call(fn, "PyEval_SaveThread")
        _walk(call, header.body, header.end)
        with when(releases_gil):
            fn.call("void", "PyEval_RestoreThread", thread.value)
        with when(size != 0):
            with when(size <= _MOST_SPARE_BYTES):
                memory.value = _swap_with_the_spare(memory.value)
            fn.call("void", "Py_DecRef", memory.value)
    return ok


def _take_memory(size: Vec) -> Pointer:
    """An array of at least so many bytes, or null. NumPy asks for huge pages for a large one.

    The last run's is used again: memory that is freed with an output may go back to the system,
    and every run would then fault on its pages.
    """
    fn, null = size.fn, Pointer(size.fn, "null")
    array, fits = Variable(_swap_with_the_spare(null)), Variable(size < 0)
    with when(array.value.number() != 0):
        fits.value = (array.value + python.SHAPE).pointer().word() >= size
    with when(~fits.value):
        fn.call("void", "Py_DecRef", array.value)
        shape = stack(fn, 8)
        shape.store(size)
        kind = python.variable(fn, "ndarray"), "i32 1", shape, f"i32 {python.BYTES}"
        array.value = python.call(fn, "PyArray_New", *kind, null, null, "i32 0", "i32 0", null)
    return array.value


def _swap_with_the_spare(array: Pointer) -> Pointer:
    fn, spare = array.fn, python.variable(array.fn, "spare")
    return Pointer(fn, fn.emit(f"atomicrmw xchg ptr {spare.ref}, ptr {array.ref} acq_rel"))


def _outputs(call: _Call, out: Pointer) -> Pointer:
    """What the call returns: one array, or a tuple."""
    fn, header = out.fn, call.header
    count = header.given_outputs + header.new_outputs

    def output(k: Index) -> Pointer:
        array = Variable(_owned(call.objects.pointer(header.arguments + k)))
        with when((header.returns_scalars != 0) & (header.given_outputs == 0)):
            array.value = python.call(fn, "PyArray_Return", array.value)
        return array.value

    result = Variable(out)
    with when(count == 1):
        result.value = output(0)
    with when(header.given_outputs > 1):
        _owned(out)
    with when(header.new_outputs > 1):
        result.value = python.call(fn, "PyTuple_New", count)
        for k in counting(where(result.value.number() != 0, count, 0)):
            fn.call("i32", "PyTuple_SetItem", result.value, k, output(k))
    return result.value


def _walk(call: _Call, start: Vec, end: Vec) -> Vec:
    fn = call.words.fn
    passed = fn.call("i64", "walk", call.words + start, call.words + end, call.frame)
    return Vec(fn, "int64", None, passed)


def _item(values: Pointer, index: Index) -> Pointer:
    return python.call(values.fn, "PyTuple_GetItem", values, word(values.fn, index))


def _length(values: Pointer) -> Vec:
    return Vec(values.fn, "int64", None, values.fn.call("i64", "PyTuple_Size", values))


def _is(value: Pointer, name: str) -> Vec:
    return value.number() == python.variable(value.fn, name).number()


def _has_type(value: Pointer, name: str) -> Vec:
    return _is((value + python.TYPE).pointer(), name)


def _owned(value: Pointer) -> Pointer:
    value.fn.call("void", "Py_IncRef", value)
    return value


def _int(place: Pointer) -> Vec:
    return place.load("int32").wrap("int64")


def _pointer(address: Vec) -> Pointer:
    """An object of Python's, which no other pointer in the generated code was derived from."""
    return Pointer(address.fn, address.fn.emit(f"inttoptr i64 {address.ref} to ptr"))
