"""Generated functions that are not elementwise, and how Python calls them."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import pointer_parameters
from ukernel.codegen.targets import Target

_Routine = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # releases the GIL


def routine(target: Target, kinds: str) -> tuple[Function, list[Any]]:
    """A function and its arguments: `P` for an array's address, `q` int64 and `d` float64."""
    fn = Function(target, "routine", "ptr")
    (block,) = pointer_parameters(fn, 1)
    dtypes = {"q": "int64", "d": "float64"}
    return fn, [
        block.pointer(index) if kind == "P" else (block + 8 * index).load(dtypes[kind])
        for index, kind in enumerate(kinds)
    ]


def caller(program: Program, kinds: str) -> Callable[..., None]:
    """A Python function that runs a routine with these kinds of argument."""
    function, pack = _Routine(program.address()), struct.Struct(kinds).pack

    def call(*arguments: Any, keepalive: Program = program) -> None:
        function(pack(*[x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]))

    return call
