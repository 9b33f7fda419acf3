"""What one core can do at best: fused multiply-adds from registers, and reads from memory."""

import functools
from collections.abc import Callable

import numpy as np

import ukernel as uk
from benchmarks import timing
from ukernel import vector as v

_STEPS = 200_000
_CHAINS = 12  # enough to hide the latency on two pipes
_BYTES = 256 << 20


@v.routine
def _multiply_adds(out, *, target):
    whole = v.Span(0, target.lanes("float32"))
    factor, chains = out[0, whole], [v.Variable(out[k, whole]) for k in range(_CHAINS)]
    for _ in v.loop(_STEPS):
        for chain in chains:
            chain.value = v.fma(factor, factor, chain.value)
    for k, chain in enumerate(chains):
        out[k, whole] = chain.value


@v.routine
def _read(x, out, *, streams, target):
    whole = v.Span(0, target.lanes("int32"))
    seen = v.Variable(out[0, whole])
    for i in v.loop(0, x.shape[1], whole.lanes):
        for stream in range(streams):
            seen.value |= x[stream, whole + i]
    out[0, whole] = seen.value


def _seconds(plan: Callable[..., None], *arrays: np.ndarray) -> float:
    """The least of several runs. Tracing the plan again is not worth counting beside these."""
    run = functools.partial(v.run_plan, plan, *arrays)
    return min(timing.once(run) for _ in range(12))


@functools.cache
def multiply_adds_per_second() -> float:
    target = next(target for target, _ in v.targets() if target.runs_on(uk.host_cpu()))
    repeats = 40

    def plan(planner, out):
        for _ in planner.repeat(repeats):
            _multiply_adds(planner, out)

    count = repeats * _STEPS * _CHAINS * target.lanes("float32")
    return count / _seconds(plan, np.zeros((_CHAINS, 16), np.float32))


@functools.cache
def bytes_per_second() -> float:
    """The best of reading 1, 2, 4 and 8 places at once."""
    memory, out = np.ones(_BYTES // 4, np.int32), np.zeros((1, 16), np.int32)

    def seconds(streams: int) -> float:
        def plan(planner, x, out):
            for _ in planner.repeat(4):
                _read(planner, x, out, streams=streams)

        return _seconds(plan, memory.reshape(streams, -1), out) / 4

    return _BYTES / min(map(seconds, (1, 2, 4, 8)))


def description() -> str:
    return (
        f"One core's peak is {2 * multiply_adds_per_second() / 1e9:.0f} GFLOP/s in float32, and it "
        f"reads memory at {bytes_per_second() / 1e9:.0f} GB/s."
    )
