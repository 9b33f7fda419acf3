"""Generates the loop around an elementwise body.

It has the signature of a NumPy ufunc's inner loop, with a second dimension: `dims[1]` rows, whose
steps follow the elements' steps. An input's step is its item size, or 0 to broadcast one element.
`dims[2]` counts the bytes that the whole run reads and writes; this call may be one part of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.control import Variable, as_long_as, counting, when
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Index, Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, constant, where
from ukernel.core.dtypes import bits

Body = Callable[..., Vec | tuple[Vec, ...]]

# Aligning the stores takes a second sweep, which only a row with this many bytes of output repays.
_MIN_BYTES_TO_ALIGN = 4096
# A run that touches this many bytes is unlikely to be in the last cache, so its loads prefetch.
_MIN_BYTES_TO_PREFETCH = 16 << 20
# Below this, the output's next reader gains more from finding it cached than streaming would save.
_MIN_BYTES_TO_STREAM = 24 << 20
# A cache line that two rows share is slow to stream, so short rows use ordinary stores.
_MIN_ROW_BYTES_TO_STREAM = 32 << 10
# The CPU's own prefetcher stops at the end of each page, so software looks two pages ahead.
_PREFETCH_DISTANCE = 8192


def lanes_for(target: Target, dtypes: Sequence[str]) -> int:
    """Return the elements in one iteration: a register of bytes, or else of 16-bit elements.

    So float32 takes two registers at a time, which hides some of a body's latency.
    """
    narrowest = min(bits(dtype) // 8 for dtype in dtypes)
    return target.width // min(narrowest, 2)


def elementwise_loop(
    target: Target,
    lanes: int,
    inputs: Sequence[str],
    outputs: Sequence[str],
    bind: Callable[[Pointer], Body],
) -> Function:
    """Generate the loop for these dtypes. `bind` reads the data pointer, and returns the body."""
    fn = Function(target, "loop", "ptr", "ptr", "ptr", "ptr")
    fn.lanes = lanes
    arrays, dims, steps, data = pointer_parameters(fn, 4)
    dtypes = [*inputs, *outputs]
    with fn.prologue():
        body = bind(data)
        length, rows, touched = dims.word(0), dims.word(1), dims.word(2)
        prefetches = touched >= _MIN_BYTES_TO_PREFETCH
        may_stream = touched >= _MIN_BYTES_TO_STREAM
        starts = [arrays.pointer(k) for k in range(len(dtypes))]
        pitches = [steps.word(len(dtypes) + k) for k in range(len(dtypes))]
        strides = [steps.word(k) for k in range(len(inputs))]
        strides += [word(fn, bits(dtype) // 8) for dtype in outputs]
    scratches = [stack(fn, lanes * bits(dtype) // 8) for dtype in dtypes]

    fence = target.intrinsics.get("stream fence") if len(outputs) == 1 else None
    hints = _CacheHints(prefetches, may_stream)
    for row in counting(rows):
        operands = [
            _Operand(dtype, lanes, start + row * pitch, stride, scratch)
            for dtype, start, pitch, stride, scratch in zip(
                dtypes, starts, pitches, strides, scratches, strict=True
            )
        ]
        sources = [source.broadcast_if_scalar() for source in operands[: len(inputs)]]
        _row(body, sources, operands[len(inputs) :], length, hints, uses_hints=fence is not None)
    if fence:
        with when(may_stream):
            fn.call("void", fence.name)
    return fn


class _CacheHints(NamedTuple):
    """Whether loads prefetch, and if so whether stores bypass the caches too."""

    prefetches: Vec
    streams: Vec


@dataclass(frozen=True)
class _Operand:
    """One operand's elements in a row, and a vector's worth of scratch memory on the stack."""

    dtype: str
    lanes: int
    start: Pointer
    stride: Vec
    scratch: Pointer

    @property
    def itemsize(self) -> int:
        return bits(self.dtype) // 8

    def at(self, index: Index) -> Pointer:
        return self.start + self.stride * index

    def after(self, count: Vec) -> "_Operand":
        return replace(self, start=self.at(count))

    def broadcast_if_scalar(self) -> "_Operand":
        """With a stride of 0, read the operand from a vector that is filled with its element."""
        is_scalar = self.stride == 0
        with when(is_scalar):
            self.scratch.store(self.start.load(self.dtype).spread(self.lanes))
        return replace(self, start=choose(is_scalar, self.scratch, self.start))


def _row(
    body: Body,
    sources: Sequence[_Operand],
    sinks: Sequence[_Operand],
    length: Vec,
    hints: _CacheHints,
    uses_hints: bool,
) -> None:
    """Compute one row. A long one takes two sweeps, so that the second stores whole cache lines."""
    fn, out = length.fn, sinks[-1]
    bytes_to_boundary = -out.start.number() & (CACHE_LINE - 1)
    head = bytes_to_boundary >> (out.itemsize.bit_length() - 1)
    is_long = length >= _MIN_BYTES_TO_ALIGN // out.itemsize
    streams = hints.streams & (length >= _MIN_ROW_BYTES_TO_STREAM // out.itemsize)
    for source in sources:  # in place, the output's lines are in the cache already
        streams &= source.start.number() != out.start.number()
    done = Variable(word(fn, 0))
    next_count = Variable(where(is_long & (head != 0), head, length))
    with as_long_as(fn, lambda: next_count.value > 0):
        start, count = done.value, next_count.value
        moved_sources = [source.after(start) for source in sources]
        moved_sinks = [sink.after(start) for sink in sinks]
        is_aligned = (out.at(start).number() & (CACHE_LINE - 1)) == 0
        sweep_hints = hints._replace(streams=streams & is_aligned) if uses_hints else None
        _sweep(body, moved_sources, moved_sinks, count, sweep_hints)
        done.value, next_count.value = start + count, length - start - count


def _sweep(
    body: Body,
    sources: Sequence[_Operand],
    sinks: Sequence[_Operand],
    count: Vec,
    hints: _CacheHints | None,
) -> None:
    """Compute `count` elements, touching nothing beyond them.

    The last vector ends with the last element, and so overlaps the one before it. It is computed
    first, in case the output is an input. Fewer elements than a vector go through scratch memory.
    """
    lanes = sinks[0].lanes
    last = count - lanes
    is_short = last < 0

    def compute(addresses: Sequence[Pointer]) -> list[tuple[_Operand, Vec]]:
        loaded = [at.load(x.dtype, lanes) for at, x in zip(addresses, sources, strict=True)]
        returned = body(*loaded)
        results = returned if isinstance(returned, tuple) else (returned,)
        return [(sink, x.spread(lanes)) for sink, x in zip(sinks, results, strict=True)]

    with when(is_short):
        _copy_to_scratch(sources, count)
    final = compute([choose(is_short, source.scratch, source.at(last)) for source in sources])
    for i in counting(last, step=lanes):
        for sink, result in compute([source.at(i) for source in sources]):
            if hints is None:
                sink.at(i).store(result)
            else:
                _store_with_hints(result, sink, sources, i, hints)
    for sink, result in final:
        choose(is_short, sink.scratch, sink.at(last)).store(result)
    with when(is_short):
        for i in counting(count):
            for sink in sinks:
                sink.at(i).store((sink.scratch + i * sink.itemsize).load(sink.dtype))


def _copy_to_scratch(sources: Sequence[_Operand], count: Vec) -> None:
    for source in sources:
        with when(source.stride != 0):  # stale lanes could be subnormal, and so slow
            source.scratch.store(constant(count.fn, 0, "uint8", source.lanes * source.itemsize))
    for i in counting(count):
        for source in sources:
            (source.scratch + i * source.itemsize).store(source.at(i).load(source.dtype))


def _store_with_hints(
    result: Vec, sink: _Operand, sources: Sequence[_Operand], i: Vec, hints: _CacheHints
) -> None:
    with when(hints.prefetches):
        for source in sources:
            for line in range(0, source.lanes * source.itemsize, CACHE_LINE):
                (source.at(i) + _PREFETCH_DISTANCE + line).prefetch()
        with when(hints.streams):
            sink.at(i).stream(result)
        with when(~hints.streams):
            sink.at(i).store(result)
    with when(~hints.prefetches):
        sink.at(i).store(result)
