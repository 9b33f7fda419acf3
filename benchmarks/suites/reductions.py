"""Reductions and norms beside their peers, on short and long rows, in cache and out."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numkong
import numpy as np
import onnx
import torch
from threadpoolctl import threadpool_limits

import ukernel as uk
from benchmarks import arrays, timing
from benchmarks.contest import contest
from benchmarks.peers import Peer, allocating, in_place, numpy
from benchmarks.peers.onnx_runtime import onnx_runtime, session_for
from benchmarks.peers.pytorch import pytorch, tensor
from benchmarks.tables import Table
from benchmarks.task import Task

SIZES = {"in cache": 100_000, "out of cache": 16_000_000}  # elements
LENGTHS = (3, 10, 64, 768, 4096, 50_000)
LEADING = (3, 21, 1000)
PEERS = ("NumPy", "PyTorch", "ONNX Runtime", "NumKong")

_ONNX_NAMES = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}
_ONNX_NAMES |= {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


def _torch_function(function: Callable[..., Any], *args: Any) -> Peer:
    """For PyTorch's functions that have no `out=`."""

    def call(task: Task) -> np.ndarray:
        x, *rest = map(tensor, task.inputs)
        return function(x, x.shape[-1:], *rest, *args).numpy()

    return allocating("PyTorch", call, "allocating")


def _numpy_softmax(x: np.ndarray, out: np.ndarray, axis: int) -> None:
    np.exp(np.subtract(x, x.max(axis, keepdims=True), out=out), out=out)
    out /= out.sum(axis, keepdims=True)


def peers_for(name: str, axis: int, dtype: str) -> list[Peer]:
    """Every library that has this operator."""
    if name in ("sum", "mean", "max"):
        in_torch = getattr(torch, "amax" if name == "max" else name)
        peers = [
            numpy(functools.partial(getattr(np, name), axis=axis)),
            pytorch(functools.partial(in_torch, dim=axis)),
        ]
        if (name, dtype) != ("sum", "uint8"):  # ONNX's sum keeps its input's type
            peers += [onnx_runtime(f"out = {_ONNX_NAMES[name]}<keepdims=0>(a, axes)", axes=[axis])]
        return peers
    if name == "argmax":
        return [
            numpy(functools.partial(np.argmax, axis=axis)),
            pytorch(functools.partial(torch.argmax, dim=axis)),
            onnx_runtime(f"out = ArgMax<axis={axis}, keepdims=0>(a)"),
        ]
    if name in ("softmax", "log_softmax"):
        return [
            *([numpy(functools.partial(_numpy_softmax, axis=axis))] if name == "softmax" else []),
            pytorch(functools.partial(getattr(torch, name), dim=axis)),
            onnx_runtime(f"out = {_ONNX_NAMES[name]}<axis={axis}>(a)"),
        ]
    if name == "vecdot":
        kong = in_place("NumKong", np.asarray, numkong.dot)
        return [kong] if dtype == "int8" else [numpy(np.vecdot), pytorch(torch.linalg.vecdot), kong]
    if name == "layer_norm":
        in_onnx = "out = LayerNormalization<epsilon=1e-5>(a, b, c)"
        return [_torch_function(torch.nn.functional.layer_norm), onnx_runtime(in_onnx)]
    in_onnx = "out = SimplifiedLayerNormalization<epsilon=1e-6>(a, b)"
    return [_torch_function(torch.nn.functional.rms_norm, 1e-6), onnx_runtime(in_onnx)]


def layouts() -> Iterator[tuple[str, str, int, int]]:
    """(operator, dtype, axis, the length of that axis)."""
    names = "sum", "max", "argmax", "softmax", "log_softmax"
    for name in (*names, "vecdot", "layer_norm", "rms_norm"):
        yield from ((name, "float32", -1, length) for length in LENGTHS)
        yield from ((name, "float32", 0, length) for length in LEADING if name in names)
    others = [("mean", "float32"), ("sum", "float64"), ("max", "uint8"), ("argmax", "uint8")]
    others += [(name, "float16") for name in ("mean", "softmax", "layer_norm", "vecdot")]
    for (name, dtype), length in itertools.product([*others, ("vecdot", "int8")], (64, 4096)):
        yield name, dtype, -1, length


def inputs_for(name: str, dtype: str, axis: int, length: int, size: int) -> list[np.ndarray]:
    shape = (size // length, length) if axis else (length, size // length)
    more = {"vecdot": [shape], "layer_norm": [length, length], "rms_norm": [length]}
    return [arrays.random(each, dtype) for each in (shape, *more.get(name, []))]


def _top_k(x: np.ndarray, k: int, axis: int) -> dict[str, Any]:
    kernel = uk.top_k.configure(x, k=k, axis=axis)
    out = kernel.run(x)
    rival = tuple(tensor(np.empty_like(each)) for each in out)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> case (float[A, B] x) => (values, indices) '
        f"<int64[1] k = {{{k}}}> {{ values, indices = TopK<axis={axis}>(x, k) }}"
    )
    calls = {
        "ukernel": functools.partial(kernel.run, x, out=out),
        "PyTorch": functools.partial(torch.topk, tensor(x), k, axis, out=rival),
        "ONNX Runtime": functools.partial(session_for(model).run, None, {"x": x}),
    }
    assert all(np.array_equal(call()[0], out[0]) for call in calls.values())
    times = {key: value * 1e9 / x.size for key, value in timing.race(calls).items()}
    fastest = min(["PyTorch", "ONNX Runtime"], key=times.__getitem__)
    speed_up = times[fastest] / times["ukernel"]
    return times | {"fastest peer": fastest, "speed-up": speed_up, "kernel": kernel.name}


def _rows(size: int, notes: list[str], wanted: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    def label(name: str, dtype: str, axis: int, length: int) -> str:
        return f"{name} {dtype} ({f'N, {length}' if axis else f'{length}, N'})"

    for name, dtype, axis, length in layouts():
        if wanted(f"{(case := label(name, dtype, axis, length))} {size}"):
            inputs = inputs_for(name, dtype, axis, length, size)
            params = {} if name in ("vecdot", "layer_norm", "rms_norm") else {"axis": axis}
            slack = 1e-5 * length if name in ("sum", "vecdot") else 1e-4 * (name == "layer_norm")
            task = Task(getattr(uk, name), inputs, params, slack=slack)
            yield contest(case, task, peers_for(name, axis, dtype), notes, inputs[0].size * 1e-9)
    for k, axis, length in [(1, -1, 3), (2, -1, 64), (5, -1, 1000), (50, -1, 50_000), (3, 0, 21)]:
        if wanted(f"{(case := label(f'top_{k}', 'float32', axis, length))} {size}"):
            (x,) = inputs_for("top_k", "float32", axis, length, size)
            yield {"case": case} | _top_k(x, k, axis)


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for place, size in SIZES.items():
        table = Table(f"Reductions {place}, at {size:,} elements (ns per element, one thread)")
        with threadpool_limits(1):
            for row in _rows(size, table.notes, wanted):
                table.rows.append(dict.fromkeys(["case", "ukernel", *PEERS]) | row)
        if table.rows:
            table.summarise("speed-up")
            yield table
