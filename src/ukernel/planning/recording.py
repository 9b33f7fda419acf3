"""Records a call, from its arguments to its last step, for the entry to replay."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.sizes import most, word
from ukernel.core.strided import Strided
from ukernel.planning.launch import Launch
from ukernel.replay import python
from ukernel.replay.records import ALLOCATED, ON_THE_TEMPLATE, Expected, Header, Made
from ukernel.runtime.fast_path import TEMPLATE, Record


class Recording(Launch):
    """Add the inputs, then the outputs; trace the run; and `finish`.

    The `source` of each array here is its position among those.
    """

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._arrays: list[Strided] = []
        self._expected: list[Expected] = []
        self._made: list[list[int]] = []
        self._given_outputs = self._new_outputs = 0
        self._function: Callable[..., Any] | None = None

    def array(self, value: Array, may_vary: Sequence[bool], is_output: bool = False) -> Strided:
        """An argument like `value`. Its strides may vary too, if any of its sizes may."""
        address, guards = self.tape.body.variable(), self.tape.guards
        shape: list[Any] = [guards.variable(size) for size in value.shape]
        strides = [guards.variable(stride) for stride in value.strides]
        shape = [
            size if varies else int(size) for size, varies in zip(shape, may_vary, strict=True)
        ]
        array = Strided.packed(address, shape, value.dtype)
        if not value.flags.c_contiguous:
            array = replace(array, strides=tuple(strides if any(may_vary) else map(int, strides)))
            if is_output:
                _guard_against_overlap(array)

        required = python.ALIGNED | (python.WRITEABLE if is_output else 0)
        expected = Expected(
            id(np.ndarray),
            address.slot,
            scalar_type=id(value.dtype.type),
            byte_order=ord(value.dtype.byteorder),
            ndim=value.ndim,
            flags_tested=required | python.CONTIGUOUS,
            flags=required | (python.CONTIGUOUS if value.flags.c_contiguous else 0),
        )
        self._expected.append(expected)
        self._given_outputs += is_output
        return self._added(array)

    def number(self, kind: type, dtype: DType, lowest: float, highest: float) -> Strided:
        """An argument that is a number of this type and range. Numbers lie 8 bytes apart."""
        address = self.tape.body.variable()
        low, high = struct.unpack("qq", struct.pack("dd", lowest, highest))
        self._expected.append(
            Expected(id(kind), address.slot, dtype=id(self.keep(dtype)), lowest=low, highest=high)
        )
        return self._added(Strided(address, (), (), dtype))

    def new_output(self, shape: Sequence[Any], dtype: DType) -> Strided:
        """An output for the entry to allocate."""
        array = Strided.packed(self.tape.body.variable(), shape, dtype)
        self._make(Made(ALLOCATED, slot=array.address.slot), array)
        self._new_outputs += 1
        return self._added(array)

    def call_python(self, function: Callable[..., Any], arrays: Sequence[Strided]) -> None:
        """Make the run a call of `function`, on these views of whole arguments and outputs.

        An array without a source is a placeholder. If the call has no outputs but those, it
        returns what the function does.
        """
        self._function = function
        for array in arrays:
            if array.source is None:
                self._make(Made(ON_THE_TEMPLATE), replace(array, strides=(0,) * array.ndim))
            elif array.ndim and array.is_like(self._arrays[array.source]):  # so not a number
                self._made.append([*Made(array.source)])
            else:
                self._make(Made(array.source), array)

    def finish(self, in_place: bool, returns_scalars: bool, label: object) -> Record:
        """The record. With `in_place`, an output may be an input that is laid out like it."""
        arguments = len(self._expected) - self._given_outputs
        outputs = self._arrays[arguments : len(self._expected)] if in_place else []
        for position, array in enumerate(self._arrays[:arguments]):
            alike = sum(array.is_like(out) << k for k, out in enumerate(outputs))
            self._expected[position] = self._expected[position]._replace(may_be=alike)
        elements = functools.reduce(most, [array.size for array in self._arrays], 0)
        parts = [
            [value for expected in self._expected for value in expected],
            [value for made in self._made for value in made],
            self.tape.guards.words,
            self.tape.body.words,
        ]
        ends = [8 * (len(Header._fields) + end) for end in itertools.accumulate(map(len, parts))]
        header = Header(
            arguments,
            self._given_outputs,
            self._new_outputs,
            len(self._made) - self._new_outputs,
            self._function is not None,
            returns_scalars,
            word(self.memory_bytes),
            word(elements),
            *ends,
        )
        self.close()
        words = np.array([*header, *(value for part in parts for value in part)], np.int64)
        return words.tobytes(), self._function, TEMPLATE, label, self.kept

    def _added(self, array: Strided) -> Strided:
        self._arrays.append(replace(array, source=len(self._arrays)))
        return self._arrays[-1]

    def _make(self, how: Made, array: Strided) -> None:
        how = how._replace(dtype=id(self.keep(array.dtype)), ndim=array.ndim)
        self._made.append([*how, *map(word, array.shape), *map(word, array.strides)])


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
