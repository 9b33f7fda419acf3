"""Records a call, from its arguments to its last step, for the fast path to replay."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.sizes import Int, most, usually
from ukernel.core.sizes.nodes import Op, SizeNode, Word
from ukernel.core.sizes.proxies import variable
from ukernel.core.sizes.tape import WORD_BYTES, Tape, slot_word
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import Shape
from ukernel.core.window import Window
from ukernel.planning.destination import THIS_PROCESS, Destination
from ukernel.planning.launch import Launch, linked
from ukernel.replay import python
from ukernel.replay.records import (
    ALLOCATED,
    BLANK,
    NO_WINDOW,
    ON_THE_TEMPLATE,
    Expected,
    Header,
    Made,
)
from ukernel.runtime.fast_path import TEMPLATE, Record

_MANY = 1 << 40  # elements


class PlanRecording(Launch):
    """Add the inputs, then the outputs; trace the run; and `finish`.

    The `source` of each array here is its position among those.
    """

    def __init__(
        self, threads: int, tape: Tape | None = None, destination: Destination = THIS_PROCESS
    ) -> None:
        super().__init__(threads, tape, destination)
        self._arrays: list[Strided] = []
        self._arguments: list[Expected[int]] = []
        self._given_outputs: list[Expected[int]] = []
        #: The outputs that a call without `out=` makes, each as it would be expected in `out=`.
        self._new_outputs: list[Expected[int]] = []
        self._made: list[list[int]] = []
        self._window_axes, self._window_slot = NO_WINDOW, 0
        self._function: Callable[..., object] | None = None

    def array(
        self, shape: Shape, dtype: DType, example: Array | None, is_output: bool = False
    ) -> Strided:
        """An argument of this shape, in which `None` may vary. If any size may, so may its strides.

        It is laid out like the `example`. With no example it is contiguous, and not empty.
        """
        slot, ndim = self.tape.reserve(1 + 2 * len(shape)), len(shape)
        values = [None] * ndim if example is None else example.shape
        sizes = [self._size(slot + 1 + k, shape[k], values[k]) for k in range(ndim)]
        array = Strided.packed(variable(self.tape, self.tape.body, slot), sizes, dtype)
        is_contiguous = example is None or example.flags.c_contiguous
        if example is not None and not is_contiguous:
            strides = [
                variable(self.tape, self.tape.prologue, slot + 1 + ndim + k, stride)
                for k, stride in enumerate(example.strides)
            ]
            if None not in shape:
                strides = [
                    self._pinned(*pair) for pair in zip(strides, example.strides, strict=True)
                ]
            elif self.tape.ranges:
                strides = _strides_of_the_same_kind(example, sizes, strides)
            array = replace(array, strides=tuple(strides))
            if is_output:
                _guard_against_overlap(array)
        expected = _expected_array(slot, array, is_contiguous, is_output)
        (self._given_outputs if is_output else self._arguments).append(expected)
        return self._added(array)

    def number(self, kind: type, dtype: DType, lowest: float, highest: float) -> Strided:
        """An argument that is a number of this type and range. Numbers lie 8 bytes apart."""
        slot = self.tape.reserve()
        low, high = struct.unpack("qq", struct.pack("dd", lowest, highest))
        self.kept += kind, dtype
        self._arguments.append(
            BLANK._replace(type=id(kind), slot=slot, dtype=id(dtype), lowest=low, highest=high)
        )
        return self._added(Strided(variable(self.tape, self.tape.body, slot), (), (), dtype))

    def new_output(self, shape: Sequence[Int], dtype: DType) -> Strided:
        """An output for the fast path to allocate."""
        slot = self.tape.reserve(1 + 2 * len(shape))
        array = Strided.packed(variable(self.tape, self.tape.body, slot), shape, dtype)
        self._make(ALLOCATED, array, slot)
        self._new_outputs.append(_expected_array(slot, array, is_contiguous=True, is_output=True))
        return self._added(array)

    def take_window(
        self, shape: Sequence[Int], axes: Sequence[int], example: Window | None
    ) -> None:
        """Make the call one with a window that is not empty, on an output of this shape.

        The window is cut only along `axes`.
        """
        self._window_axes, self._window_slot = len(shape), self.tape.reserve(2 * len(shape))
        bounds = []
        for axis, size in enumerate(shape):
            slot = self._window_slot + 2 * axis
            first = None if example is None else example.bounds[axis][0]
            count = None if example is None else example.shape[axis]
            start, length = self._varying(slot, first, low=0), self._varying(slot + 1, count, low=1)
            if axis in axes:
                usually(start + length <= size)
                bounds.append((start, start + length))
            else:
                self.tape.require(Op.REQUIRE_EQUAL, start, 0)
                self.tape.require(Op.REQUIRE_EQUAL, length, size)
                bounds.append((0, size))
        self.window = bounds

    def call_python(self, function: Callable[..., object], arrays: Sequence[Strided]) -> None:
        """Make the run a call of `function`, on these views of whole arguments and outputs.

        An array without a source is a placeholder. If the call has no outputs but those, it
        returns what the function does.
        """
        self._function = function
        for array in arrays:
            if not isinstance(array.source, int):
                self._make(ON_THE_TEMPLATE, replace(array, strides=(0,) * array.ndim))
            elif array.ndim and array.is_like(self._arrays[array.source]):  # so not a number
                self._made.append([*Made(array.source, dtype=0, ndim=0, slot=0)])
            else:
                self._make(array.source, array)

    def finish(self, in_place: bool, returns_scalars: bool, label: object) -> list[Record]:
        """The record, and one for the same call with `out=` if it makes the outputs of a plan.

        With `in_place`, an output may be an input that is laid out like it. A call with a window
        has a record only with `out=`.
        """
        count, made_count = len(self._arguments), len(self._new_outputs)
        inputs, outputs = self._arrays[:count], self._arrays[count:]
        arguments = [
            expected._replace(may_be=_same_layouts(array, outputs) if in_place else 0)
            for expected, array in zip(self._arguments, inputs, strict=True)
        ]
        has_a_form_with_out = made_count > 0 and self._function is None
        same_shapes = self._guards_for_out(outputs) if has_a_form_with_out else []
        header = self._header(returns_scalars)
        self.close()
        prologue, body = self.tape.prologue.words, linked(self.tape.body.words)

        forms = []
        if self._window_axes == NO_WINDOW or not made_count:
            expected = arguments + self._given_outputs
            forms.append(_words(header, expected, self._made, prologue, body))
        if has_a_form_with_out:
            header = header._replace(given_outputs=made_count, new_outputs=0)
            expected = arguments + self._new_outputs
            forms.append(_words(header, expected, [], prologue + same_shapes, body))
        return [Record(words, self._function, TEMPLATE, label, self.kept) for words in forms]

    def _guards_for_out(self, outputs: Sequence[Strided]) -> list[Word]:
        """Instructions which check that the arrays in `out=` have the new outputs' shapes."""
        words: list[Word] = []
        for expected, output in zip(self._new_outputs, outputs, strict=True):
            for slot, size in enumerate(output.shape, start=expected.slot + 1):
                words += Op.REQUIRE_EQUAL, 0, slot_word(slot), self.word(size)
        return words

    def _header(self, returns_scalars: bool) -> Header[int]:
        """The header, but for the offsets of the record's parts."""
        sizes = [array.size for array in reversed(self._arrays)]
        # The count decides whether the GIL is released. It must be if the caller may wait for a
        # worker, however small the arrays, since that worker may be calling back into Python.
        elements = self.word(
            _MANY if self.may_use_workers else functools.reduce(most, sizes or [0])
        )
        workspace = self.word(self.workspace_bytes)
        return Header(
            arguments=len(self._arguments),
            given_outputs=len(self._given_outputs),
            window_axes=self._window_axes,
            window_slot=self._window_slot,
            slots=self.tape.slot_count,
            new_outputs=len(self._new_outputs),
            views=len(self._made) - len(self._new_outputs),
            is_python=self._function is not None,
            returns_scalars=returns_scalars,
            workspace=workspace,
            elements=elements,
            made=0,
            prologue=0,
            body=0,
            end=0,
        )

    def _size(self, slot: int, fixed: int | None, value: int | None) -> Int:
        """An argument's size. An open one is at least 1, unless the example's is not."""
        if fixed is not None:
            return self._pinned(variable(self.tape, self.tape.prologue, slot, fixed), fixed)
        return self._varying(slot, value, low=int(self.tape.ranges is not None and value != 0))

    def _varying(self, slot: int, value: int | None, low: int) -> Int:
        size = variable(self.tape, self.tape.prologue, slot, value)
        if low:
            self.tape.require(Op.REQUIRE_AT_MOST, low, size)
        if self.tape.ranges and isinstance(size, SizeNode):
            self.tape.ranges.declare(size, low)
        return size

    def _pinned(self, size: Int, value: int) -> int:
        self.tape.require(Op.REQUIRE_EQUAL, size, value)
        return value

    def _added(self, array: Strided) -> Strided:
        self.keep(array.dtype)  # the record has its address, and its scalar type's
        self._arrays.append(replace(array, source=len(self._arrays)))
        return self._arrays[-1]

    def _make(self, base: int, array: Strided, slot: int = 0) -> None:
        made = Made(base, id(self.keep(array.dtype)), array.ndim, slot)
        strides = [0] * array.ndim if base == ALLOCATED else array.strides  # NumPy works those out
        self._made.append([*made, *map(self.word, (*array.shape, *strides))])


def _expected_array(
    slot: int, array: Strided, is_contiguous: bool, is_output: bool
) -> Expected[int]:
    required = python.ALIGNED | (python.WRITEABLE if is_output else 0)
    return BLANK._replace(
        type=id(np.ndarray),
        slot=slot,
        scalar_type=id(array.dtype.type),
        byte_order=ord(array.dtype.byteorder),
        ndim=array.ndim,
        flags_tested=required | python.CONTIGUOUS,
        flags=required | (python.CONTIGUOUS if is_contiguous else 0),
    )


def _same_layouts(array: Strided, outputs: Sequence[Strided]) -> int:
    """A bit for each output that is laid out like this array."""
    return sum(array.is_like(out) << k for k, out in enumerate(outputs))


def _words(
    header: Header[int],
    expected: Sequence[Expected[int]],
    made: Sequence[Sequence[int]],
    prologue: Sequence[Word],
    body: bytes,
) -> bytes:
    """A whole record."""
    parts = [*map(linked, (itertools.chain(*expected), itertools.chain(*made), prologue)), body]
    _, *ends = itertools.accumulate(map(len, parts), initial=WORD_BYTES * len(header))
    header = header._replace(made=ends[0], prologue=ends[1], body=ends[2], end=ends[3])
    return b"".join([linked(header), *parts])


def _strides_of_the_same_kind(
    example: Array, sizes: Sequence[Int], strides: Sequence[Int]
) -> list[Int]:
    """The strides of an open array, with guards that it is laid out as the example is.

    The innermost stride is pinned. Each other one either follows from the axis inside it, or
    stays open with its sign and its place in the order. So a plan can prove what it could of a
    contiguous array, and one tape serves a view at every length.
    """
    found: list[Int] = [0] * example.ndim
    inner: list[int] = []  # the axes that have been placed, from the inside out
    for axis in sorted(range(example.ndim - 1, -1, -1), key=lambda k: abs(example.strides[k])):
        stride = strides[axis]
        is_never_taken = type(sizes[axis]) is int and sizes[axis] == 1
        if is_never_taken or stride == 0:
            continue
        if not inner:
            found[axis] = int(stride)
        elif stride == (packed := found[inner[-1]] * sizes[inner[-1]]):
            found[axis] = packed
        else:
            found[axis] = stride
            bool(stride > 0)  # each answer leaves a guard
            for other in inner:
                bool(abs(stride) > abs(found[other]))
        inner.append(axis)
    return found


def _guard_against_overlap(out: Strided) -> None:
    """Admit only outputs whose elements are distinct, as those of this one are known to be."""
    reach = out.itemsize
    axes = [(abs(stride), size) for stride, size in zip(out.strides, out.shape, strict=True)]
    for stride, size in sorted([axis for axis in axes if axis[1] > 1], key=lambda axis: axis[0]):
        if stride < reach:  # interleaved axes, which only this exact layout is known to keep apart
            for value in (*out.shape, *out.strides):
                int(value)
            return
        reach += stride * (size - 1)
