"""Generated code that calls Python's and NumPy's C functions, and reads their objects.

This is the only module that knows how an ndarray lies in memory, and it verifies that.
"""

import ctypes
import importlib
import sys
from typing import Any

import numpy as np

from ukernel.codegen.ir import Function, Value
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Pointer
from ukernel.codegen.targets import BASELINES, Target
from ukernel.host.detection import host_cpu
from ukernel.replay.records import SPARE
from ukernel.runtime.watching import WATCHER

_OBJECT = object.__basicsize__
TYPE = _OBJECT - 8
DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS = range(_OBJECT, _OBJECT + 56, 8)
SCALAR_TYPE, BYTE_ORDER, ITEM_SIZE = _OBJECT, _OBJECT + 10, _OBJECT + 24  # within a dtype
CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
FORCE_CAST = 0x10
BYTES = np.dtype(np.uint8).num

#: The system's function by which a thread offers its core to others, and where it is.
YIELD, _SYSTEM = (
    ("SwitchToThread", "kernel32") if sys.platform == "win32" else ("sched_yield", None)
)

# Places in NumPy's table of C functions, which are part of its ABI.
_NUMPY_FUNCTIONS = {
    "PyArray_Pack": 65,
    "PyArray_FromAny": 69,
    "PyArray_Return": 76,
    "PyArray_New": 93,
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
}

_VARIABLES = {
    "None": id(None),
    "tuple": id(tuple),
    "ndarray": id(np.ndarray),
    "out": id(OUT := sys.intern("out")),
    "watcher": ctypes.addressof(WATCHER),
    "spare": ctypes.addressof(SPARE),
}


def baseline() -> Target:
    """The target for code that must run on any CPU of this architecture."""
    return BASELINES[host_cpu().arch]


def program(*functions: Function) -> Program:
    """These functions, linked with what they call, and never freed."""
    called = {name for fn in functions for name in fn.declarations}
    names = {name for name in called if name.startswith("Py") or name in (YIELD, *_VARIABLES)}
    linked = Program(*functions, imports={name: _address_of(name) for name in names})
    keep_for_ever(linked)
    return linked


def keep_for_ever(value: object) -> None:
    """For what native code may still use late in the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def variable(fn: Function, name: str) -> Pointer:
    """The address of one of `_VARIABLES`. It is linked in, so that the code itself holds none."""
    fn.declarations[name] = f"@{name} = external global i8"
    return Pointer(fn, f"@{name}")


def call(fn: Function, name: str, *arguments: Value | str) -> Pointer:
    """Call a C function that returns an object."""
    return Pointer(fn, fn.call("ptr", name, *arguments))


def layout_is_as_assumed() -> bool:
    """Whether NumPy's objects have their fields where the generated code reads them."""
    probe = np.zeros((3, 10), np.dtype("i2").newbyteorder())[:, 1::2]

    def read(address: int, kind: Any = ctypes.c_ssize_t) -> Any:
        return kind.from_address(address).value

    def flags(array: Any) -> int:
        return int(read(id(array) + FLAGS, ctypes.c_int) & (CONTIGUOUS | ALIGNED | WRITEABLE))

    return bool(  # in this order, so that no pointer is followed before its neighbours are known
        np.ndarray.__basicsize__ >= FLAGS + 4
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
        and read(id(probe.dtype) + BYTE_ORDER, ctypes.c_char) == probe.dtype.byteorder.encode()
    )


def _address_of(name: str) -> int:
    if name in _VARIABLES:
        return _VARIABLES[name]
    if name not in _NUMPY_FUNCTIONS:
        library = ctypes.CDLL(_SYSTEM) if name == YIELD else ctypes.pythonapi
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return int(table[_NUMPY_FUNCTIONS[name]])
