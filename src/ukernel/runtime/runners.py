"""Runners: the one form in which the runtime runs whatever `prepare` returned."""

import abc
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard, cast

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError
from ukernel.core.sizes import Int, maybe
from ukernel.core.strided import Strided
from ukernel.core.tensors import untraced
from ukernel.core.window import Bounds, Window
from ukernel.interop.rounding import convert
from ukernel.process.lock import cached_property
from ukernel.process.threads import CHUNKS_PER_THREAD, MAX_THREADS, share
from ukernel.runtime.fast_path import Recording
from ukernel.runtime.prepared import NeedsContiguous

# A function like the reference makes wide temporaries. In blocks of this size, they stay small.
_ELEMENTS_PER_BLOCK = 1 << 16
# The cheapest functions get through this in about 300 µs, which repays starting a thread.
_BYTES_PER_CHUNK = 16 << 20
# With this much each, threads take several chunks, so that a slow one holds nobody up.
_BYTES_PER_FURTHER_CHUNK = 128 << 20


class NotRecordable(Exception):
    """This call needs Python's help, so the fast path cannot take it."""


@dataclass(frozen=True)
class Terms:
    """How the runtime must treat an implementation.

    `batch` are the output's axes that the runtime may cut, each with its place among the arranged
    arrays' axes. An implementation with `own_axes` divides the work itself. With `in_place`, an
    output may be an input.
    """

    label: str
    inputs: int
    find_batch: Callable[[], dict[int, int]]
    own_axes: tuple[int, ...] | None
    in_place: bool
    assembly: Callable[[], str] | None

    @cached_property
    def batch(self) -> dict[int, int]:
        return self.find_batch()

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes along which a window may be cut."""
        return tuple(self.batch) if self.own_axes is None else self.own_axes


class Runner(abc.ABC):
    """Runs an implementation on arranged arrays, inputs first. No output overlaps an input."""

    can_make_outputs = False
    is_a_plan = False

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @abc.abstractmethod
    def record(self, recording: Recording, arrays: Sequence[Strided]) -> None:
        """Trace the run. Raises `NeedsContiguous` or `NotRecordable` if Python must take part."""

    def cut(self, arrays: Sequence[Strided], bounds: Bounds) -> Sequence[Strided]:
        """The parts of the arrays that a window covers, unless the implementation cuts them."""
        if self.terms.own_axes is not None:
            return arrays
        for axis, place in self.terms.batch.items():
            start, stop = bounds[axis]
            if maybe(stop - start != arrays[-1].shape[place]):
                arrays = [array.sliced(place, start, stop - start) for array in arrays]
        return arrays

    def run(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        """Do the work in `window`."""
        self._run_part(arrays, window, threads)

    def makes_outputs(self, arrays: Sequence[Strided], threads: int) -> bool:
        """Whether `make` can serve in place of `run`, where the caller gives no outputs."""
        return False

    def make(self, *arrays: Array) -> Array | tuple[Array, ...]:
        """The outputs, from the inputs and placeholders for the outputs."""
        raise NotImplementedError

    @abc.abstractmethod
    def _run_as_is(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        """Raises `NeedsContiguous`, before any write, for a layout that it cannot take."""

    def _run_part(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        arrays = self.cut(arrays, window.bounds)
        try:
            self._run_on_copies(arrays, window, threads, _is_plain)
        except NeedsContiguous:
            self._run_on_copies(arrays, window, threads, _is_packed)

    def _run_on_copies(
        self,
        arrays: Sequence[Strided],
        window: Window,
        threads: int,
        is_usable: Callable[[Strided], bool],
    ) -> None:
        count = self.terms.inputs
        copies = [
            x if is_usable(x) else _copy(x, is_input=k < count, may_repeat=is_usable is _is_plain)
            for k, x in enumerate(arrays)
        ]
        self._run_as_is(copies, window, threads)
        for out, copy in zip(arrays[count:], copies[count:], strict=True):
            if copy is not out:
                written = window.slices if self.terms.own_axes else ()
                out.array()[written] = copy.array().reshape(out.shape)[written]


class PythonRunner(Runner):
    """Runs `write(*inputs, *outputs)`, with the window last if it divides its own work."""

    def __init__(
        self,
        terms: Terms,
        write: Callable[..., object],
        takes_strides: bool,
        cost: int = 1,
    ) -> None:
        super().__init__(terms)
        self._takes_strides, self._cost = takes_strides, cost
        self._call = np.errstate(all="ignore")(write)

    def record(self, recording: Recording, arrays: Sequence[Strided]) -> None:
        if self._count_chunks(arrays, recording.threads) > 1:
            raise NotRecordable
        self._require_layout(arrays)
        if arrays[-1].source is None:
            recording.call_python(untraced(self.make), arrays)
        elif self.terms.own_axes is None:
            recording.call_python(untraced(self._call), arrays)
        else:
            recording.call_python(untraced(self._call_on_the_whole), arrays)

    def run(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        count = self._count_chunks(arrays, threads)
        parts = window.split(count) if count > 1 else [window]
        # There may be more parts than are worth a thread, to keep temporaries small.
        worth_a_thread = _chunks_for_threads(_bytes_in(arrays) * self._cost, threads)
        jobs = [functools.partial(self._run_part, arrays, part, threads=1) for part in parts]
        share(jobs, helpers=min(threads, worth_a_thread, len(parts), MAX_THREADS) - 1)

    def _count_chunks(self, arrays: Sequence[Strided], threads: int) -> int:
        if not self.terms.axes:
            return 1
        return _chunks_for_threads(_bytes_in(arrays) * self._cost, threads)

    def _call_on_the_whole(self, *arrays: Array) -> None:
        self._call(*arrays, Window.whole(arrays[self.terms.inputs].shape, self.terms.own_axes))

    def _run_as_is(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        self._require_layout(arrays)
        extra = () if self.terms.own_axes is None else (window,)
        self._call(*[array.array() for array in arrays], *extra)

    def _require_layout(self, arrays: Sequence[Strided]) -> None:
        if any(x.has_split_core for x in arrays):
            raise NeedsContiguous
        if not (self._takes_strides or all(x.is_contiguous for x in arrays)):
            raise NeedsContiguous


class ReturningRunner(PythonRunner):
    """Runs `compute(*inputs)`. Its results become the outputs, where nothing else has them."""

    can_make_outputs = True

    def __init__(self, terms: Terms, compute: Callable[..., object], takes_strides: bool) -> None:
        super().__init__(terms, self._write, takes_strides, cost=8)
        self._compute = compute

    def makes_outputs(self, arrays: Sequence[Strided], threads: int) -> bool:
        try:
            self._require_layout(arrays)
        except NeedsContiguous:
            return False
        return self._count_chunks(arrays, threads) == 1

    @np.errstate(all="ignore")
    def make(self, *arrays: Array) -> Array | tuple[Array, ...]:
        count = self.terms.inputs
        results = self._as_promised(self._compute(*arrays[:count]), arrays)
        unshared = [object()]  # its count of references is that of a result which only we hold
        for k in range(len(results)):
            is_ours = sys.getrefcount(results[k]) <= sys.getrefcount(unshared[0])
            if not (is_ours and results[k].flags.owndata and results[k].flags.carray):
                results[k] = results[k].copy()
        return results[0] if len(results) == 1 else tuple(results)

    def _count_chunks(self, arrays: Sequence[Strided], threads: int) -> int:
        largest = max(array.size for array in arrays)
        is_large = self.terms.axes and largest >= 2 * _ELEMENTS_PER_BLOCK
        blocks = int(largest) // _ELEMENTS_PER_BLOCK if is_large else 1
        return max(super()._count_chunks(arrays, threads), blocks)

    def _write(self, *arrays: Array) -> None:
        count, out = self.terms.inputs, arrays[-1]
        returned = self._compute(*arrays[:count])
        if len(arrays) == count + 1 and _is_like(returned, out):
            out[...] = returned
            return
        results = self._as_promised(returned, arrays)
        if len(results) > 1:  # one may be an input, which writing an earlier output would change
            results = [result.copy() for result in results]
        for out, result in zip(arrays[count:], results, strict=True):
            out[...] = result

    def _as_promised(self, returned: object, arrays: Sequence[Array]) -> list[Array]:
        results = list(returned) if isinstance(returned, tuple) else [returned]
        outputs, label = arrays[self.terms.inputs :], self.terms.label
        if len(results) != len(outputs):
            raise BackendError(
                f"{label} returned {len(results)} results; its infer promised {len(outputs)}"
            )
        pairs = zip(results, outputs, strict=True)
        return [x if _is_like(x, out) else _converted(x, out, label) for x, out in pairs]


def _is_like(value: object, out: Array) -> TypeGuard[Array]:
    return type(value) is np.ndarray and value.dtype is out.dtype and value.shape == out.shape


def _converted(returned: object, out: Array, label: str) -> Array:
    result = np.asarray(returned)
    if result.shape != out.shape or result.dtype.hasobject:
        shown = repr(returned) if result.dtype.hasobject else f"shape {result.shape}"
        raise BackendError(f"{label} returned {shown}; its infer promised shape {out.shape}")
    if dtypes.kind_of(result.dtype) != dtypes.kind_of(out.dtype):
        raise BackendError(
            f"{label} returned {result.dtype} for an output of {out.dtype}; give the operator an "
            "infer that says the output's dtype, or convert the result in the function"
        )
    return convert(result, out.dtype)


def checked(write: Callable[..., object], terms: Terms) -> Callable[..., None]:
    """An implementation's function, which must not return its result in place of writing it."""

    def call(*arguments: object) -> None:
        returned = write(*arguments)
        if returned is not None and returned is not arguments[-1]:
            _refuse_a_result(returned, arguments[terms.inputs :], terms.label)

    return call


def _refuse_a_result(returned: object, outputs: Sequence[object], label: str) -> None:
    arrays = [out for out in outputs if isinstance(out, np.ndarray)]
    for value in returned if isinstance(returned, tuple) else [returned]:
        is_apart = isinstance(value, np.ndarray) and not any(
            value is out or np.may_share_memory(value, out) for out in arrays
        )
        if is_apart or value is NotImplemented:
            raise BackendError(
                f"{label} returned {'a new array' if is_apart else value}, but must write to its "
                "outputs; add a function that returns its result with @operator.implementation, "
                "and say what it can do with when="
            )


def _chunks_for_threads(bytes_touched: Int, threads: int) -> int:
    """How many chunks to cut a Python function's work into; 1 if sharing it would not pay."""
    if threads == 1 or bytes_touched < 2 * _BYTES_PER_CHUNK:
        return 1
    if bytes_touched < threads * _BYTES_PER_CHUNK:
        return bytes_touched // _BYTES_PER_CHUNK
    further = bytes_touched // threads // _BYTES_PER_FURTHER_CHUNK
    return threads * min(1 + further, CHUNKS_PER_THREAD)


def _bytes_in(arrays: Sequence[Strided]) -> Int:
    return sum(array.size * array.itemsize for array in arrays)


def _is_plain(array: Strided) -> bool:
    return bool(array.dtype.isnative and cast("Array", array.source).flags.aligned)


def _is_packed(array: Strided) -> bool:
    return _is_plain(array) and array.is_contiguous and not array.has_split_core


def _copy(array: Strided, is_input: bool, may_repeat: bool) -> Strided:
    """A contiguous array of the same shape, but with one axis for each core dimension.

    If it `may_repeat`, what is broadcast over the batch, such as weights, is copied only once.
    """
    batch = range(array.ndim - array.core) if is_input and may_repeat and array.core else ()
    if repeated := [k for k in batch if array.strides[k] == 0 and array.shape[k] > 1]:
        once = _copy(array.sliced(repeated[0], 0, 1), is_input, may_repeat)
        return once.broadcast_to((*array.shape[: -array.core], *once.shape[-once.core :]))
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    copy = array.array().astype(dtype, order="C") if is_input else np.empty(array.shape, dtype)
    if array.has_split_core:
        copy = copy.reshape(*array.shape[: -array.core], math.prod(array.shape[-array.core :]))
    return replace(
        Strided.of(copy), core=1 if array.has_split_core else array.core, line=array.line
    )
