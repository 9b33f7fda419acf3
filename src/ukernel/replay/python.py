"""Generated code that calls Python's and NumPy's C functions, and reads their objects.

Only this module knows how an ndarray, a tuple and bytes lie in memory, and it verifies that.
"""

import ctypes
import importlib
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.codegen.ir import Function, Value
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Index, Pointer
from ukernel.codegen.targets import BASELINES, Target
from ukernel.codegen.values import Vec
from ukernel.core.window import Window
from ukernel.host.detection import host_cpu
from ukernel.runtime import watching
from ukernel.runtime.compiler import POISON

_OBJECT = object.__basicsize__
TYPE = _OBJECT - 8
DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS = range(_OBJECT, _OBJECT + 56, 8)
SCALAR_TYPE, BYTE_ORDER, ITEM_SIZE = _OBJECT, _OBJECT + 10, _OBJECT + 24  # within a dtype
_LENGTH, _ITEMS, _CONTENTS = _OBJECT, tuple.__basicsize__, bytes.__basicsize__ - 1
CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
FORCE_CAST = 0x10
BYTES = np.dtype(np.uint8).num
#: Why the body of a tape has failed.
BAD_INDEX = "an index is out of bounds for the array that it gathers rows from"

#: The system's function by which a thread offers its core to others, and where it is.
YIELD, _SYSTEM = (
    ("SwitchToThread", "kernel32") if sys.platform == "win32" else ("sched_yield", None)
)

# Places in NumPy's table of C functions, which are part of its ABI.
_NUMPY_FUNCTIONS = {
    "PyArray_DescrFromType": 45,
    "PyArray_Scalar": 60,
    "PyArray_Pack": 65,
    "PyArray_FromAny": 69,
    "PyArray_Return": 76,
    "PyArray_New": 93,
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
}


def keep_for_ever(value: object) -> None:
    """Never free an object. Native code holds it by address, and may run late in a shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# The objects that generated code compares with or passes on, and the words that it reads.
_OBJECTS = {
    "None": None,
    "tuple": tuple,
    "ndarray": np.ndarray,
    "Window": Window,
    "IndexError": IndexError,
    "bad index": BAD_INDEX,
    **{name: sys.intern(name) for name in ("out", "window", "words")},
}
_WORDS = {
    "watcher": watching.WATCHER,
    "poison": POISON,
    "spare": ctypes.c_void_p(0),  # the workspace that the last run has left for the next
}
_ADDRESSES = {name: id(value) for name, value in _OBJECTS.items()} | {
    name: ctypes.addressof(value) for name, value in _WORDS.items()
}
keep_for_ever((*_OBJECTS.values(), *_WORDS.values(), watching.HOOKS))

#: The table of those addresses. As symbols they could be out of an instruction's reach: on Windows
#: for Arm, that is 4 GiB.
GLOBALS = struct.pack(f"{len(_ADDRESSES)}P", *_ADDRESSES.values())


@dataclass(frozen=True)
class Globals:
    """`GLOBALS`, as generated code reads it."""

    table: Pointer

    def __getitem__(self, name: str) -> Pointer:
        return contents(self.table).pointer(list(_ADDRESSES).index(name))

    def is_(self, value: Pointer, name: str) -> Vec:
        """Whether an object is the one of this name."""
        return value.number() == self[name].number()

    def is_type_of(self, value: Pointer, name: str) -> Vec:
        """Whether an object's type is exactly the one of this name."""
        return self.is_((value + TYPE).pointer(), name)


def baseline() -> Target:
    """The target for code that must run on any CPU of this architecture."""
    return BASELINES[host_cpu().arch]


def program(*functions: Function) -> Program:
    """These functions, linked with what they call, and never freed."""
    called = {name for fn in functions for name in fn.declarations}
    names = {name for name in called if name.startswith("Py") or name == YIELD}
    linked = Program(*functions, imports={name: _address_of(name) for name in names})
    keep_for_ever(linked)
    return linked


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(
    name: bytes, address: int, flags: int, doc: bytes = b""
) -> Callable[[object], Callable[..., Any]]:
    """What makes a Python function of the C function at this address, for a given `self`."""
    definition = _MethodDef(name, address, flags, doc)
    keep_for_ever(definition)  # Python reads it when it frees a function
    kind = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
    )
    new_function = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda self: new_function(definition, self, None)


def call(fn: Function, name: str, *arguments: Value | str) -> Pointer:
    """Call a C function that returns an object."""
    return Pointer(fn, fn.call("ptr", name, *arguments))


def item(values: Pointer, index: Index) -> Pointer:
    """A borrowed reference to a tuple's item."""
    return (values + _ITEMS).pointer(index)


def length(values: Pointer) -> Vec:
    """The length of a tuple or of bytes."""
    return (values + _LENGTH).word()


def contents(data: Pointer) -> Pointer:
    """Where the data of a bytes object starts."""
    return data + _CONTENTS


def owned(value: Pointer) -> Pointer:
    """A new reference to an object."""
    value.fn.call("void", "Py_IncRef", value)
    return value


def release(value: Pointer) -> None:
    """Give up a reference. A null pointer is ignored."""
    value.fn.call("void", "Py_DecRef", value)


def object_at(address: Vec) -> Pointer:
    """An object of Python's, which no other pointer in the generated code was derived from."""
    return Pointer(address.fn, address.fn.emit(f"inttoptr i64 {address.ref} to ptr"))


def layout_is_as_assumed() -> bool:
    """Whether the objects that generated code reads have their fields where it expects."""
    probe = np.zeros((3, 10), np.dtype("i2").newbyteorder())[:, 1::2]
    pair, data = (None, probe), bytes(range(1, 10))

    def read(address: int, kind: Any = ctypes.c_ssize_t) -> int:
        return int(kind.from_address(address).value)

    def flags(array: object) -> int:
        return read(id(array) + FLAGS, ctypes.c_int) & (CONTIGUOUS | ALIGNED | WRITEABLE)

    return bool(  # in this order, so that no pointer is followed before its neighbours are known
        (read(id(pair) + _LENGTH), read(id(data) + _LENGTH)) == (len(pair), len(data))
        and read(id(pair) + _ITEMS + 8) == id(probe)
        and ctypes.string_at(id(data) + _CONTENTS, len(data)) == data
        and np.ndarray.__basicsize__ >= FLAGS + 4
        and read(id(probe) + TYPE) == id(np.ndarray)
        and read(id(probe) + DATA) == probe.ctypes.data
        and read(id(probe) + NDIM, ctypes.c_int) == 2
        and read(id(probe) + DTYPE) == id(probe.dtype)
        and flags(probe) == ALIGNED | WRITEABLE
        and flags(np.frombuffer(bytes(9), "i4", offset=1)) == CONTIGUOUS
        and read(read(id(probe) + SHAPE) + 8) == 5
        and read(read(id(probe) + STRIDES) + 8) == 4
        and read(id(probe.dtype) + SCALAR_TYPE) == id(np.int16)
        and read(id(probe.dtype) + ITEM_SIZE) == 2
        and read(id(probe.dtype) + BYTE_ORDER, ctypes.c_uint8) == ord(probe.dtype.byteorder)
    )


def _address_of(name: str) -> int:
    if name not in _NUMPY_FUNCTIONS:
        library = ctypes.CDLL(_SYSTEM) if name == YIELD else ctypes.pythonapi
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return int(table[_NUMPY_FUNCTIONS[name]])
