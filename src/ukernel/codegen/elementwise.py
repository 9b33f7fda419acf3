"""The loop around an elementwise body.

It has the signature of a NumPy ufunc's inner loop, with a second dimension: `dims[1]` rows, whose
steps follow the elements' steps. An input's step is its item size, or 0 to repeat one element.
`dims[2]` is the bytes read and written by the whole run, of which this call may be a part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.control import Variable, as_long_as, counting, when
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Index, Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, constant, where
from ukernel.core.dtypes import bits

Body = Callable[..., Vec | tuple[Vec, ...]]

_WORTH_ALIGNING = 4096  # bytes of output in a row
_WORTH_PREFETCHING = 16 << 20  # bytes in the whole run
_WORTH_STREAMING = 24 << 20  # below this, an output's next reader gains more from finding it cached
_LONG_ENOUGH_TO_STREAM = 32 << 10  # bytes; a line that a row's ends share is slow to stream
_PREFETCH_AHEAD = 8192  # bytes; the CPU's own prefetcher stops at the end of each page


def lanes_for(target: Target, dtypes: Sequence[str]) -> int:
    """Elements per iteration: a whole register of the narrowest dtype, and two of float32."""
    return target.width // min(2, *(bits(dtype) // 8 for dtype in dtypes))


def elementwise_loop(
    target: Target,
    lanes: int,
    inputs: Sequence[str],
    outputs: Sequence[str],
    bind: Callable[[Pointer], Body],
) -> Function:
    """The loop for these dtypes. `bind` reads the data pointer, and returns the body."""
    fn = Function(target, "loop", "ptr", "ptr", "ptr", "ptr")
    fn.lanes = lanes
    arrays, dims, steps, data = pointer_parameters(fn, 4)
    dtypes = [*inputs, *outputs]
    with fn.prologue():
        body = bind(data)
        length, rows, touched = dims.word(0), dims.word(1), dims.word(2)
        is_large, is_huge = touched >= _WORTH_PREFETCHING, touched >= _WORTH_STREAMING
        starts = [arrays.pointer(k) for k in range(len(dtypes))]
        pitches = [steps.word(len(dtypes) + k) for k in range(len(dtypes))]
        strides = [steps.word(k) for k in range(len(inputs))]
        strides += [word(fn, bits(dtype) // 8) for dtype in outputs]
    spares = [stack(fn, lanes * bits(dtype) // 8) for dtype in dtypes]

    fence = target.intrinsics.get("stream fence") if len(outputs) == 1 else None

    for row in counting(rows):
        operands = [
            _Operand(dtype, lanes, start + row * pitch, stride, spare)
            for dtype, start, pitch, stride, spare in zip(
                dtypes, starts, pitches, strides, spares, strict=True
            )
        ]
        sources = [source.repeated_if_scalar() for source in operands[: len(inputs)]]
        sinks, out = operands[len(inputs) :], operands[-1]
        # A long row is done in two spans, so that the second stores whole cache lines.
        misfit = (-out.start.number() & CACHE_LINE - 1) >> (out.itemsize.bit_length() - 1)
        is_long = length >= _WORTH_ALIGNING // out.itemsize
        streams = is_huge & (length >= _LONG_ENOUGH_TO_STREAM // out.itemsize)
        for source in sources:  # in place, the output's lines are in the cache already
            streams &= source.start.number() != out.start.number()
        done = Variable(word(fn, 0))
        count = Variable(where(is_long & (misfit != 0), misfit, length))
        with as_long_as(fn, lambda: count.value > 0):  # noqa: B023 (traced at once)
            start, span = done.value, count.value
            here = [s.after(start) for s in sources], [s.after(start) for s in sinks]
            is_aligned = out.at(start).number() & CACHE_LINE - 1 == 0
            _span(body, *here, span, (is_large, streams & is_aligned) if fence else None)
            done.value, count.value = start + span, length - start - span
    if fence:
        with when(is_huge):
            fn.call("void", fence.name)
    return fn


@dataclass(frozen=True)
class _Operand:
    """One operand's elements in a row, and a spare vector on the stack."""

    dtype: str
    lanes: int
    start: Pointer
    stride: Vec
    spare: Pointer

    @property
    def itemsize(self) -> int:
        return bits(self.dtype) // 8

    def at(self, index: Index) -> Pointer:
        return self.start + self.stride * index

    def after(self, count: Vec) -> "_Operand":
        return _Operand(self.dtype, self.lanes, self.at(count), self.stride, self.spare)

    def repeated_if_scalar(self) -> "_Operand":
        is_scalar = self.stride == 0
        with when(is_scalar):
            self.spare.store(self.start.load(self.dtype).spread(self.lanes))
        start = choose(is_scalar, self.spare, self.start)
        return _Operand(self.dtype, self.lanes, start, self.stride, self.spare)


def _span(
    body: Body,
    sources: Sequence[_Operand],
    sinks: Sequence[_Operand],
    count: Vec,
    cache_hints: tuple[Vec, Vec] | None,
) -> None:
    """Do `count` elements, touching nothing beyond them.

    The last vector ends with the span, and so overlaps the one before it. It is computed first,
    in case the output is an input. A span shorter than a vector goes through the spares.
    `cache_hints` say whether to prefetch, and if so whether to store around the caches too.
    """
    lanes, last = sinks[0].lanes, count - sinks[0].lanes
    is_short = last < 0

    def compute(addresses: Sequence[Pointer]) -> list[tuple[_Operand, Vec]]:
        loaded = [at.load(s.dtype, lanes) for at, s in zip(addresses, sources, strict=True)]
        returned = body(*loaded)
        results = returned if isinstance(returned, tuple) else (returned,)
        return [(sink, x.spread(lanes)) for sink, x in zip(sinks, results, strict=True)]

    with when(is_short):
        for source in sources:
            with when(source.stride != 0):  # stale lanes could be subnormal, and slow
                source.spare.store(constant(count.fn, 0, "uint8", lanes * source.itemsize))
        for i in counting(count):
            for source in sources:
                (source.spare + i * source.itemsize).store(source.at(i).load(source.dtype))
    final = compute([choose(is_short, source.spare, source.at(last)) for source in sources])
    for i in counting(last, step=lanes):
        for sink, result in compute([source.at(i) for source in sources]):
            if cache_hints is None:
                sink.at(i).store(result)
                continue
            prefetches, streams = cache_hints
            with when(prefetches):
                for source in sources:
                    for line in range(0, lanes * source.itemsize, CACHE_LINE):
                        (source.at(i) + _PREFETCH_AHEAD + line).prefetch()
                with when(streams):
                    sink.at(i).stream(result)
                with when(~streams):
                    sink.at(i).store(result)
            with when(~prefetches):
                sink.at(i).store(result)
    for sink, result in final:
        choose(is_short, sink.spare, sink.at(last)).store(result)
    with when(is_short):
        for i in counting(count):
            for sink in sinks:
                sink.at(i).store((sink.spare + i * sink.itemsize).load(sink.dtype))
