"""The cheap call: a `METH_FASTCALL` entry that checks arrays against plans that have run before.

It hands every other case to Python, which checks it fully and may add a plan. This is the only
module that knows how an ndarray is laid out in memory, and it verifies that first.

A plan is `(words, allocate, keepalive)`. Its words are a `Header`, the registers' first values,
the walker's steps, and for each array an `Expected` followed by its shape and strides.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.codegen import walker
from ukernel.codegen.control import Variable, counting, give_back, when
from ukernel.codegen.ir import Function, Value
from ukernel.codegen.jit import Program, obstacle
from ukernel.codegen.memory import Pointer, pointer_parameters, stack
from ukernel.codegen.targets import BASELINES, Target
from ukernel.codegen.values import Vec
from ukernel.core.dtypes import Array
from ukernel.core.lock import built_once
from ukernel.selectors.host import host_cpu

_OBJECT = object.__basicsize__
_TYPE = _OBJECT - 8
_DATA, _NDIM, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(_OBJECT, _OBJECT + 56, 8)
_SCALAR_TYPE, _BYTE_ORDER = _OBJECT, _OBJECT + 10  # within a dtype
_ALIGNED, _WRITEABLE = 0x100, 0x400
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x02
_OUT = sys.intern("out")


class Header(NamedTuple):
    """A plan's first words. The last register is the scratch memory."""

    inputs: int
    registers: int
    scratch_bytes: int
    releases_gil: int
    can_allocate: int
    step_bytes: int


class Expected(NamedTuple):
    """What one array must be like. `low` and `high` bound its bytes, from its data pointer."""

    scalar_type: int
    byte_order: int
    ndim: int
    flags: int
    low: int
    high: int
    may_be_output: int


def encode(
    header: Header, registers: Sequence[int], steps: walker.Steps, arrays: Sequence[Array]
) -> bytes:
    """The words of a plan that holds for arrays laid out like these, outputs last."""
    words, out = [*header, *registers, *steps], arrays[-1]
    for position, array in enumerate(arrays):
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        expected = Expected(
            id(array.dtype.type),
            ord(array.dtype.byteorder),
            array.ndim,
            _ALIGNED | (_WRITEABLE if position >= header.inputs else 0),
            sum(reach for reach in reaches if reach < 0),
            sum(reach for reach in reaches if reach > 0) + array.itemsize,
            (array.shape, array.strides, array.itemsize) == (out.shape, out.strides, out.itemsize),
        )
        words += [*expected, *array.shape, *array.strides]
    return np.array(words, np.int64).tobytes()


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Entries:
    """The compiled entries, as Python functions."""

    def __init__(self, target: Target) -> None:
        functions = [_run(target), _launch(target), _start(target), walker.walk(target)]
        imports = {
            name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
            for function in functions
            for name in function.declarations
            if name.startswith("Py")
        }
        self._program = Program(*functions, imports=imports)
        self._new = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
        )(("PyCFunction_NewEx", ctypes.pythonapi))
        doc = b"run(*inputs, out=None, window=None)\n--\n\nSee help(ukernel.Kernel)."
        self._run = self._define("run", _METH_FASTCALL | _METH_KEYWORDS, doc)
        #: `launch(words, *arrays)` runs a plan on arrays that the caller has checked.
        self.launch: Callable[..., None] = self._new(
            self._define("launch", _METH_FASTCALL), 0, None
        )

    def run(self, binding: tuple[Callable[..., Any], list[Any], Any]) -> Callable[..., Any]:
        """`run(*inputs, out=None)` for (what to call on a miss, a list of plans, a keepalive)."""
        function: Callable[..., Any] = self._new(self._run, binding, None)
        return function

    def _define(self, name: str, flags: int, doc: bytes | None = None) -> _MethodDef:
        definition = _MethodDef(name.encode(), self._program.address(name), flags, doc)
        # Python reads a definition when it frees a function, which may be late in shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, self._program)))
        return definition


@built_once
def entries() -> Entries | None:
    """The entries, or `None` where they cannot be used."""
    target = BASELINES.get(host_cpu().arch)
    has_gil = sys.implementation.name == "cpython" and "free-threading" not in sys.version
    usable = has_gil and not obstacle()
    return Entries(target) if target and usable and layout_is_as_assumed() else None


def layout_is_as_assumed() -> bool:
    """Whether NumPy's objects have their fields where the generated code reads them."""
    probe = np.zeros((3, 10), np.dtype("i2").newbyteorder())[:, 1::2]

    def read(address: int, kind: Any = ctypes.c_ssize_t) -> Any:
        return kind.from_address(address).value

    def flags(array: Array) -> int:
        return int(read(id(array) + _FLAGS, ctypes.c_int) & (_ALIGNED | _WRITEABLE))

    return bool(  # in this order, so that no pointer is followed before its neighbours are known
        np.ndarray.__basicsize__ >= _FLAGS + 4
        and read(id(probe) + _TYPE) == id(np.ndarray)
        and read(id(probe) + _DATA) == probe.ctypes.data
        and read(id(probe) + _NDIM, ctypes.c_int) == 2
        and read(id(probe) + _DTYPE) == id(probe.dtype)
        and flags(probe) == _ALIGNED | _WRITEABLE
        and flags(np.frombuffer(bytes(9), "i4", offset=1)) == 0
        and read(read(id(probe) + _SHAPE) + 8) == 5
        and read(read(id(probe) + _STRIDES) + 8) == 4
        and read(id(probe.dtype) + _SCALAR_TYPE) == id(np.int16)
        and read(id(probe.dtype) + _BYTE_ORDER, ctypes.c_char) == probe.dtype.byteorder.encode()
    )


def _fields(record: type[Header] | type[Expected], words: Pointer) -> Any:
    return record._make(words.word(index) for index in range(len(record._fields)))


def _python(fn: Function, name: str, *arguments: Value | str) -> Pointer:
    return Pointer(fn, fn.call("ptr", name, *arguments))


def _item(sequence: Pointer, index: int) -> Pointer:
    return _python(sequence.fn, "PyTuple_GetItem", sequence, f"i64 {index}")


def _size(kind: str, sequence: Pointer) -> Vec:
    return Vec(sequence.fn, "int64", None, sequence.fn.call("i64", f"Py{kind}_Size", sequence))


def _run(target: Target) -> Function:
    fn = Function(target, "run", "ptr", "ptr", "i64", "ptr", returns="ptr")
    binding, arguments, _, keywords = pointer_parameters(fn, 4)
    count, null = Vec(fn, "int64", None, "%p2"), Pointer(fn, "null")

    def hand_over() -> None:
        miss = _item(binding, 0)
        give_back(fn, _python(fn, "PyObject_Vectorcall", miss, arguments, count, keywords))

    given = Variable(null)  # the value of a keyword follows the positional arguments
    with when(keywords.number() != 0):
        with when((_size("Tuple", keywords) != 1) | (_item(keywords, 0).number() != id(_OUT))):
            hand_over()
        with when(arguments.word(count) != id(None)):
            given.value = arguments.pointer(count)
    out, plans = given.value, _item(binding, 1)

    for index in counting(_size("List", plans)):
        plan = _python(fn, "PyList_GetItem", plans, index)
        words = _python(fn, "PyBytes_AsString", _item(plan, 0))
        with when(_fits(words, arguments, count, has_out=out.number() != 0)):
            fn.call("void", "Py_IncRef", plan)  # another thread may drop it from the list
            result = Variable(out)
            fn.call("void", "Py_IncRef", out)  # which ignores a null pointer
            with when(out.number() == 0):
                result.value = _python(fn, "PyObject_CallNoArgs", _item(plan, 1))
            with when(result.value.number() != 0):
                result.value = _python(fn, "start", words, arguments, count, result.value)
            fn.call("void", "Py_DecRef", plan)
            give_back(fn, result.value)
    hand_over()
    return fn


def _fits(words: Pointer, arguments: Pointer, count: Vec, has_out: Vec) -> Vec:
    """Whether the arguments are laid out as the plan expects, and no input is partly the output."""
    fn, header = words.fn, _fields(Header, words)
    fits: Variable[Vec] = Variable(
        (header.inputs == count) & (has_out | (header.can_allocate != 0))
    )
    first = words + (len(Header._fields) + header.registers) * 8 + header.step_bytes
    cursor, records = Variable(first), stack(fn, 8 * walker.MOST_REGISTERS)
    for k in counting(count + has_out.wrap("int64")):
        array, record = arguments.pointer(k), cursor.value
        fits.value &= (array + _TYPE).word() == id(np.ndarray)
        with when(fits.value):
            expected, dtype = _fields(Expected, record), (array + _DTYPE).pointer()
            fits.value = (
                ((dtype + _SCALAR_TYPE).word() == expected.scalar_type)
                & ((dtype + _BYTE_ORDER).load("uint8").wrap("int64") == expected.byte_order)
                & ((array + _NDIM).load("int32").wrap("int64") == expected.ndim)
                & ((array + _FLAGS).load("int32").wrap("int64") & expected.flags == expected.flags)
            )
            shape = record + 8 * len(Expected._fields)
            for axis in counting(expected.ndim * fits.value.wrap("int64")):
                fits.value &= (array + _SHAPE).pointer().word(axis) == shape.word(axis)
                stride = shape.word(expected.ndim + axis)
                fits.value &= (array + _STRIDES).pointer().word(axis) == stride
            (records + k * 8).store(record)
            cursor.value = shape + expected.ndim * 16

    with when(fits.value & has_out):
        out_data = (arguments.pointer(count) + _DATA).word()
        out = _fields(Expected, records.pointer(count))
        for k in counting(count):
            data, own = (arguments.pointer(k) + _DATA).word(), _fields(Expected, records.pointer(k))
            fits.value &= (
                (data + own.high <= out_data + out.low)
                | (out_data + out.high <= data + own.low)
                | ((data == out_data) & (own.may_be_output != 0))
            )
    return fits.value


def _launch(target: Target) -> Function:
    fn = Function(target, "launch", "ptr", "ptr", "i64", returns="ptr")
    _, arguments = pointer_parameters(fn, 2)
    count = Vec(fn, "int64", None, "%p2")
    words, last = (
        _python(fn, "PyBytes_AsString", arguments.pointer(0)),
        arguments.pointer(count - 1),
    )
    fn.call("void", "Py_IncRef", last)
    give_back(fn, _python(fn, "start", words, arguments + 8, count - 2, last))
    return fn


def _start(target: Target) -> Function:
    """Run a plan on `count` arrays and a last one. Takes a reference to that, and returns it."""
    fn = Function(target, "start", "ptr", "ptr", "i64", "ptr", returns="ptr")
    words, arrays, _, last = pointer_parameters(fn, 4)
    count, header = Vec(fn, "int64", None, "%p2"), _fields(Header, words)
    registers, initial = stack(fn, 8 * walker.MOST_REGISTERS), words + 8 * len(Header._fields)
    for k in counting(count):
        (registers + k * 8).store((arrays.pointer(k) + _DATA).pointer())
    (registers + count * 8).store((last + _DATA).pointer())
    for k in counting(header.registers, start=count + 1):
        (registers + k * 8).store(initial.pointer(k))

    scratch, thread = Variable(Pointer(fn, "null")), Variable(Pointer(fn, "null"))
    with when(header.scratch_bytes != 0):
        scratch.value = _python(fn, "PyMem_RawMalloc", header.scratch_bytes + 64)
        with when(scratch.value.number() == 0):
            fn.call("void", "Py_DecRef", last)
            give_back(fn, _python(fn, "PyErr_NoMemory"))
        aligned = scratch.value + (-scratch.value.number() & 63)
        (registers + (header.registers - 1) * 8).store(aligned)
    with when(header.releases_gil != 0):
        thread.value = _python(fn, "PyEval_SaveThread")
    steps = initial + header.registers * 8
    fn.call("void", "walk", steps, steps + header.step_bytes, registers, header.registers)
    with when(header.releases_gil != 0):
        fn.call("void", "PyEval_RestoreThread", thread.value)
    with when(header.scratch_bytes != 0):
        fn.call("void", "PyMem_RawFree", scratch.value)
    give_back(fn, last)
    return fn
