"""Matrix products on one thread, beside their peers and the machine's own limits."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from threadpoolctl import threadpool_limits

import ukernel as uk
from benchmarks import limits, timing
from benchmarks.arrays import aligned
from benchmarks.contest import contest
from benchmarks.peers import products as peers
from benchmarks.tables import Table
from benchmarks.task import Task

BLOCK = 32
FAR = 4096, 8192  # depth and outputs: 128 MB of float32, and 16 MB in 4 bits
FARTHER = 4096, 49152  # so that 4-bit weights, too, are far out of the last cache

_random = np.random.default_rng(0)


def _floats(*shape: int, scale: float = 1, dtype: str = "float32") -> np.ndarray:
    values = _random.standard_normal(shape, np.float32) * np.float32(scale)
    return aligned(uk.cast(values, dtype))


def _codes(*shape: int, limit: int = 127) -> np.ndarray:
    return aligned(_random.integers(-limit, limit, shape, np.int8, endpoint=True))


def _layer(kind: str, rows: int, depth: int, outputs: int) -> Task:
    """Outputs are of about 1, whatever the kind of weights."""
    x, params = _floats(rows, depth), {"bias": _floats(outputs)}
    if "float" in kind:
        params["weights"] = _floats(outputs, depth, scale=depth**-0.5, dtype=kind)
        return Task(uk.dense, [x], params, slack=2e-5)
    limit = 7 if kind == "4-bit" else 127
    shape = (outputs, depth // BLOCK) if kind.endswith("-bit") else (outputs,)
    scales = (_random.uniform(1, 2, shape) / limit / math.sqrt(depth)).astype(np.float16)
    layout = {"axis": 1, "block": BLOCK} if len(shape) == 2 else {"axis": 0}
    params["weights"] = _codes(outputs, depth, limit=limit)
    params["weights_quant"] = uk.Quantization(scales, **layout)
    if kind != "quantized":
        return Task(uk.dense, [x], params, slack=2e-5)
    params["bias"] = _random.integers(-9999, 9999, outputs, np.int32)
    task = Task(uk.dense, [_codes(rows, depth)], params, (uk.Quantization(1 / 64, 3), None), 1)
    task.output = uk.TensorInfo((rows, outputs), "int8", uk.Quantization(1 / 32, -5))
    return task


def _matmul(dtype: str, rows: int, depth: int, columns: int) -> Task:
    if dtype == "int8":
        return Task(uk.matmul, [_codes(rows, depth), _codes(depth, columns)])
    b = _floats(depth, columns, scale=depth**-0.5, dtype=dtype)
    return Task(uk.matmul, [_floats(rows, depth, dtype=dtype), b], slack=2e-5)


def _attention(step: str, sentences: int, tokens: int) -> Task:
    """Twelve heads of 32, as views of arrays of (sentences, tokens, 384)."""

    def heads(scale: float) -> np.ndarray:
        return _floats(sentences, tokens, 12, 32, scale=scale).transpose(0, 2, 1, 3)

    if step == "scores":
        return Task(uk.matmul, [heads(1), heads(32**-0.5).swapaxes(2, 3)], slack=2e-5)
    weights = _floats(sentences, 12, tokens, tokens, scale=tokens**-0.5)
    return Task(uk.matmul, [weights, heads(1)], slack=2e-5)


def _cases(name: str, make: Callable[..., Task], *listed: tuple) -> dict[str, Callable[[], Task]]:
    return {
        f"{name} {kind} {'×'.join(map(str, sizes))}": functools.partial(make, kind, *sizes)
        for kind, *sizes in listed
    }


_LAYERS = [(1, 256, 256), (1, 576, 1536), (1, *FAR), (10, 384, 1536), (10, *FAR)]
_LAYERS += [(128, 384, 1536), (128, 1536, 384), (128, *FAR), (2048, 384, 384)]

#: Sizes are rows, depth and columns; or sentences and tokens.
CASES = {
    **_cases("dense", _layer, *(("float32", *sizes) for sizes in _LAYERS)),
    **_cases("dense", _layer, *(("quantized", *sizes) for sizes in _LAYERS[1:6])),
    **_cases(
        "dense",
        _layer,
        *((kind, rows, 576, 1536) for kind in ("float16", "8-bit", "4-bit") for rows in (1, 128)),
    ),
    **_cases(
        "matmul",
        _matmul,
        *(("float32", size, size, size) for size in (64, 384, 1024)),
        *(("float32", *sizes) for sizes in [(1, 384, 384), (1, *FAR), (10, 384, 1536), (10, *FAR)]),
        *((dtype, 384, 384, 384) for dtype in ("float16", "int8")),
    ),
    **_cases(
        "attention",
        _attention,
        *((step, *sizes) for step in ("scores", "values") for sizes in [(1, 16), (16, 128)]),
    ),
}
ALONG_THE_DEPTH = _cases(
    "matmul",
    _matmul,
    ("float32", 384, 384, 1),
    ("float32", *FAR[::-1], 1),
    ("float32", 1, 100_000, 1),
)


def _shares(task: Task, microseconds: float) -> dict[str, float | None]:
    """Percentages of what the machine can do, where that limit is the one that applies."""
    x = task.inputs[0]
    weights = max(x, task.params.get("weights", task.inputs[-1]), key=np.size)
    products = task.out.size * x.shape[-1]
    is_far = weights.nbytes >= 1 << 25 and products == weights.size
    return {
        "% of FMA peak": (
            1e8 * products / microseconds / limits.multiply_adds_per_second()
            if x.dtype == np.float32 and products > weights.size
            else None
        ),
        "% of bandwidth": (
            1e8 * weights.nbytes / microseconds / limits.bytes_per_second() if is_far else None
        ),
    }


def _beside_peers(title: str, cases: dict[str, Callable[[], Task]], wanted) -> Iterator[Table]:
    table = Table(f"{title} (µs)")
    for name in filter(wanted, cases):
        task = cases[name]()
        row = contest(name, task, peers.of(task), table.notes, 1e-6)
        table.rows.append(row | _shares(task, row["ukernel"]))
    if table.rows:
        table.summarise("speed-up")
        table.notes.append(limits.description())
        yield table


def _small_weights(wanted: Callable[[str], bool]) -> Iterator[Table]:
    """The peers have float32 weights of the same shape."""
    table = Table(f"One row against {'×'.join(map(str, FARTHER))} weights (ms)")
    bytes_each = {"float16": 2, "bfloat16": 2, "int8": 1, "8-bit": 1 + 2 / BLOCK}
    bytes_each["4-bit"] = 0.5 + 2 / BLOCK
    kinds = [kind for kind in bytes_each if wanted(f"small weights {kind}")]
    if not kinds:
        return
    # In slices, so that neither the reference nor a peer needs gigabytes at once.
    slices = FARTHER[1] // FAR[1]
    plain = _layer("float32", 1, *FAR)
    race = contest("float32", plain, peers.of(plain), table.notes, 1e-3)
    best = race["ukernel"] * race["speed-up"] * slices
    table.notes.append(
        f"The weights are {slices} layers; the peer's time is that of one, multiplied."
    )
    for kind in kinds:
        task = _layer(kind, 1, *FAR)
        calls = [task.checked_call(task.configure()) for _ in range(slices)]
        seconds = timing.race({kind: lambda calls=calls: [call() for call in calls]})[kind]
        rate = math.prod(FARTHER) * bytes_each[kind] / seconds
        table.rows.append(
            {
                "case": kind,
                "ukernel": seconds * 1e3,
                f"{race['fastest peer']}, float32": best,
                "speed-up": best / seconds / 1e3,
                "% of bandwidth": 100 * rate / limits.bytes_per_second(),
            }
        )
    yield table


def _on_two_threads(wanted: Callable[[str], bool]) -> Iterator[Table]:
    table = Table("Products on two threads (µs)")
    layers = [("float32", 16, 384, 1536), ("float32", 192, 384, 1536), ("8-bit", 1, 576, 1536)]
    cases = _cases("two threads", _layer, *layers)
    for name in filter(wanted, cases):
        task, calls = cases[name](), {}
        for threads in (1, 2):
            with uk.use(threads=threads):
                calls[threads] = task.checked_call(task.configure())
        one, two = timing.race(calls).values()
        table.rows.append({"case": name, "one": one * 1e6, "two": two * 1e6, "speed-up": one / two})
    if table.rows:
        yield table


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    with threadpool_limits(1):
        yield from _beside_peers("Products", CASES, wanted)
        yield from _beside_peers("One column, along contiguous depth", ALONG_THE_DEPTH, wanted)
        yield from _small_weights(wanted)
    yield from _on_two_threads(wanted)
