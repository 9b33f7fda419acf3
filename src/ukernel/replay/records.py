"""The layout of a recorded call, as `planning/recording.py` writes it and the entry reads it.

A record's words are a `Header`, an `Expected` for each argument, a `Made` for each array to make,
and then the tape's prologue and body. Each field is one int64.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from ukernel.codegen.memory import Pointer
from ukernel.codegen.values import Vec
from ukernel.replay.python import Globals
from ukernel.replay.walker import Field

MAX_ARRAYS = 64
#: What a `Made` array is based on, where that is not one of the call's own arrays.
ALLOCATED, ON_THE_TEMPLATE = -1, -2
NO_WINDOW = -1


class Header(NamedTuple, Generic[Field]):
    """What kind of call a record serves, and where its parts are."""

    arguments: Field
    given_outputs: Field
    #: The number of the window's axes, or `NO_WINDOW`. Its words go to `window_slot` on.
    window_axes: Field
    window_slot: Field
    slots: Field
    new_outputs: Field
    #: The number of arguments of the Python function, if the record `is_python`.
    views: Field
    is_python: Field
    returns_scalars: Field
    #: Two operands of the tape: the workspace's bytes, and the largest array's elements.
    workspace: Field
    elements: Field
    #: The offsets in bytes of the record's parts.
    made: Field
    prologue: Field
    body: Field
    end: Field


class Expected(NamedTuple, Generic[Field]):
    """One argument. Its address goes to `slot`, and an array's shape and strides to those after it.

    A number is converted to `dtype`, if it is between the float64s `lowest` and `highest`.
    `may_be` has a bit for each output that may be this very array.
    """

    type: Field
    slot: Field
    scalar_type: Field
    byte_order: Field
    ndim: Field
    flags_tested: Field
    flags: Field
    may_be: Field
    dtype: Field
    lowest: Field
    highest: Field


#: An `Expected` with every field 0, in which to replace those that apply.
BLANK = Expected(*[0] * len(Expected._fields))


class Made(NamedTuple, Generic[Field]):
    """A new output or a view, followed by the operands of its shape and strides.

    `base` is a position among the arguments and outputs. With no `dtype`, that array itself serves.
    A new output's address goes to `slot`.
    """

    base: Field
    dtype: Field
    ndim: Field
    slot: Field


@dataclass(frozen=True)
class Replay:
    """One call and one record, as generated code sees them.

    `objects` are the call's arguments, then its outputs, then any views that are made of them.
    """

    record: Pointer
    words: Pointer
    header: Header[Vec]
    objects: Pointer
    frame: Pointer
    known: Globals

    def walk(self, start: Vec, end: Vec) -> Vec:
        """Interpret the words between two offsets, and say whether every guard held."""
        fn = self.words.fn
        passed = fn.call("i64", "walk", self.words + start, self.words + end, self.frame)
        return Vec(fn, "int64", None, passed) != 0
