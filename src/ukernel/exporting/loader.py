"""Calls an exported library from Python. Each package has a copy, so this imports only NumPy."""

from __future__ import annotations

import ctypes
import operator
import os
import sys
from collections.abc import Sequence

import numpy as np

Array = np.ndarray[tuple[int, ...], np.dtype[np.generic]]
#: The name of a dtype, and a shape in which `None` is any size from 1 up.
Operand = tuple[str, tuple[int | None, ...]]

_BAD_INDEX = 2
_MAX_THREADS = 256
_MAX_SPARE_BYTES = 64 << 20
#: For each kind of dtype, the kinds of Python number that it takes.
_NUMBERS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf", "V": "biuf"}


class LoadedKernel:
    """The library for this machine, from the folder that this file is in."""

    def __init__(
        self,
        name: str,
        targets: Sequence[str],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        returns_scalars: bool,
    ) -> None:
        self._name, self._inputs, self._outputs = name, inputs, outputs
        self._returns_scalars = returns_scalars
        self._spare: list[Array] = []  # the last workspace, whose pages are already mapped
        exported = f"{name} was exported for {', '.join(targets)} on 64-bit Linux"
        machine = os.uname().machine if sys.platform == "linux" else sys.platform
        # pathlib would take longer to import than all the rest takes to load.
        path = os.path.join(os.path.dirname(__file__), machine, f"lib{name}.so")  # noqa: PTH118, PTH120
        if sys.maxsize < 2**32:
            raise ImportError(f"{exported}, but this Python has 32 bits; install a 64-bit system")
        if not os.path.exists(path):  # noqa: PTH110
            raise ImportError(
                f"{exported}, but this machine is {machine}; export it again for that"
            )
        library = ctypes.CDLL(path)
        self._plan, self._run, target = (library[f"{name}_{x}"] for x in ("plan", "run", "target"))
        target.restype = ctypes.c_char_p
        if target() is None:
            raise ImportError(f"{exported}, and this CPU has none of those targets")
        self.target: str = target().decode()

    def run(self, *inputs: object, threads: int = 1) -> object:
        """The output, or a tuple if there are several. At most so many `threads` take part."""
        if len(inputs) != len(self._inputs):
            raise ValueError(f"{self._name} takes {len(self._inputs)} inputs; given {len(inputs)}")
        if (threads := min(operator.index(threads), _MAX_THREADS)) < 1:
            raise ValueError(f"threads must be at least 1; given {threads}")
        arrays = [self._checked(position, value) for position, value in enumerate(inputs)]
        outputs, size = self._allocate(arrays, threads)
        workspace = self._workspace(size)
        arguments = [argument for array in arrays for argument in _as_arguments(array)]
        memory = map(_address, (*outputs, workspace))
        status = self._run(*arguments, threads, *memory, ctypes.c_size_t(workspace.size))
        if workspace.size <= _MAX_SPARE_BYTES:
            self._spare[:] = [workspace]
        if status == _BAD_INDEX:
            raise IndexError(f"{self._name}: an index is out of range")
        if status:
            raise RuntimeError(f"{self._name}_run returned {status}; see {self._name}.h")
        results = [x[()] if self._returns_scalars and not x.ndim else x for x in outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _checked(self, position: int, value: object) -> Array:
        """An input as the library takes it, which is a copy only if its layout needs one."""
        name, shape = self._inputs[position]
        dtype, array = _dtype(name), np.asarray(value)
        wanted = f"{self._name}: wanted {name} of shape {shape} as input {position}"
        if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
            is_python = type(value) in (bool, int, float, list, tuple) and dtype.name == name
            if not (is_python and array.dtype.kind in _NUMBERS[dtype.kind]):
                raise ValueError(f"{wanted}; given {array.dtype}")
            with np.errstate(over="ignore"):
                converted = array.astype(dtype)
            if dtype.kind in "iu" and not np.array_equal(converted, array):
                raise ValueError(f"{wanted}; given a number that it cannot hold")
            array = converted
        if array.ndim != len(shape):
            raise ValueError(f"{wanted}; given shape {array.shape}")
        is_usable = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        return array if is_usable else array.astype(dtype, order="C")

    def _allocate(self, inputs: Sequence[Array], threads: int) -> tuple[list[Array], int]:
        """The outputs for these inputs, and the size of the workspace."""
        shapes = [(ctypes.c_int64 * len(shape))() for _, shape in self._outputs]
        given, size = [_shape(array) for array in inputs if array.ndim], ctypes.c_size_t()
        if self._plan(*given, threads, *filter(len, shapes), ctypes.byref(size)):
            raise ValueError(
                f"{self._name} does not take the shapes {[x.shape for x in inputs]}; wanted "
                f"{[shape for _, shape in self._inputs]}, where None is a size from 1 up, sizes "
                "that meet are equal, and none is past the kernel's own limits"
            )
        pairs = zip(shapes, self._outputs, strict=True)
        return [np.empty(shape[:], _dtype(name)) for shape, (name, _) in pairs], size.value

    def _workspace(self, size: int) -> Array:
        try:
            spare = self._spare.pop()  # in one step, so that no other thread gets it too
        except IndexError:
            return np.empty(size, np.uint8)
        return spare if spare.size >= size else np.empty(size, np.uint8)


def _dtype(name: str) -> np.dtype[np.generic]:
    """NumPy knows bfloat16 only once the program has imported ml_dtypes. Until then it is bits."""
    is_unknown = name == "bfloat16" and "ml_dtypes" not in sys.modules
    return np.dtype("uint16" if is_unknown else name)


def _shape(array: Array) -> object:
    return (ctypes.c_int64 * array.ndim)(*array.shape)


def _address(array: Array) -> object:
    return ctypes.c_void_p(array.ctypes.data)


def _as_arguments(array: Array) -> list[object]:
    """An array's address and shape, or a number's value."""
    if array.ndim:
        return [_address(array), _shape(array)]
    if array.dtype.name in ("float16", "bfloat16"):
        return [ctypes.c_uint16.from_buffer_copy(array.tobytes())]
    return [np.ctypeslib.as_ctypes_type(array.dtype.str)(array.item())]
