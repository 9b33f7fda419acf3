"""The words in which a recorded call is handed to the entry.

A record is `(words, function, template, label, keepalive)`. Its words are a `Header`, an
`Expected` for each argument, a `Made` for each array to make, and the tape's guards
and body.
"""

import ctypes
from typing import Any, NamedTuple

#: The array of bytes that the last run has left for the next.
SPARE = ctypes.c_void_p(0)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(SPARE))  # runs may come late in a shutdown

MAX_ARRAYS = 64
ALLOCATED, ON_THE_TEMPLATE = -1, -2


class Header(NamedTuple):
    """`made` to `end` are offsets in bytes. `memory` and `elements` are operands of the tape."""

    arguments: Any
    given_outputs: Any
    new_outputs: Any
    views: Any  # the arguments of a Python function
    is_python: Any
    returns_scalars: Any
    memory: Any
    elements: Any
    made: Any
    guards: Any
    body: Any
    end: Any


class Expected(NamedTuple):
    """One argument. Its address goes to `slot`, and its shape and strides to those that follow.

    A number is converted to `dtype`, if it is between the float64s `lowest` and `highest`.
    `may_be` has a bit for each output that may be this very array.
    """

    type: Any
    slot: Any
    scalar_type: Any = 0
    byte_order: Any = 0
    ndim: Any = 0
    flags_tested: Any = 0
    flags: Any = 0
    may_be: Any = 0
    dtype: Any = 0
    lowest: Any = 0
    highest: Any = 0


class Made(NamedTuple):
    """A new output or a view, followed by the operands of its shape and strides.

    `base` is a position among the arguments and outputs. With no `dtype`, that array itself serves.
    """

    base: Any
    dtype: Any = 0
    ndim: Any = 0
    slot: Any = 0
