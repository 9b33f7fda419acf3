"""3×3 convolutions with a bias, at batch 1. Each library gets the layout that it likes best."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import ukernel as uk
from benchmarks.arrays import aligned, empty, random
from benchmarks.contest import contest
from benchmarks.peers import Entry, Peer, onnx_runtime, pytorch
from benchmarks.tables import Table
from benchmarks.task import Task

#: Height, width, input channels and filters.
LAYERS = {
    "ResNet-18": [(56, 56, 64, 64), (28, 28, 128, 128), (14, 14, 256, 256), (7, 7, 512, 512)],
    "uneven": [(75, 101, 24, 40), (37, 53, 48, 72), (19, 23, 100, 150), (9, 13, 320, 200)],
}


def _layer(height: int, width: int, channels: int, filters: int) -> Task:
    weights = random((filters, 3, 3, channels)) / np.float32(np.sqrt(9 * channels))
    params = {"weights": weights, "bias": random(filters), "padding": 1}
    task = Task(uk.conv2d, [random((1, height, width, channels))], params)
    task.slack = 2e-5 * np.abs(task.expected).max()  # conv2d's stated accuracy
    return task


def _channels_first(task: Task) -> list[np.ndarray]:
    """Views of the image and the weights."""
    return [array.transpose(0, 3, 1, 2) for array in (*task.inputs, task.params["weights"])]


def _torch_entry(run: Callable[[], torch.Tensor], form: str) -> Entry:
    return Entry(run, lambda: run().to_dense().numpy().transpose(0, 2, 3, 1), form)


def _torch(task: Task, form: str, lay_out: Callable[[np.ndarray], np.ndarray]) -> Entry:
    operands = map(pytorch.tensor, [*map(lay_out, _channels_first(task)), task.params["bias"]])
    return _torch_entry(partial(torch.nn.functional.conv2d, *operands, padding=1), form)


def _torch_prepacked(task: Task) -> Entry:
    """What `torch.compile` calls for frozen weights: they are laid out once, as ours are."""
    x, weights, bias = map(pytorch.tensor, [*_channels_first(task), task.params["bias"]])
    geometry = [1, 1], [1, 1], [1, 1], 1  # padding, stride, dilation, groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, x.shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return _torch_entry(partial(convolve, x, packed, bias, *geometry, "none", [], ""), "prepacked")


def _onnx_runtime(task: Task) -> Entry:
    x, weights = map(aligned, _channels_first(task))
    out = empty(task.out.transpose(0, 3, 1, 2).shape, "float32")
    constants = {"weights": weights, "bias": task.params["bias"]}
    run = onnx_runtime.bound("out = Conv<pads=[1, 1, 1, 1]>(a, weights, bias)", [x], out, constants)
    return Entry(run, lambda: out.transpose(0, 2, 3, 1))


PEERS = [
    Peer(pytorch.NAME, partial(_torch, form="contiguous", lay_out=aligned)),
    Peer(pytorch.NAME, partial(_torch, form="channels_last", lay_out=np.asarray)),
    Peer(pytorch.NAME, _torch_prepacked),
    Peer(onnx_runtime.NAME, _onnx_runtime),
]


def _pinned_rows(task: Task) -> dict[str, Callable[[], object]]:
    """Every row that the chosen row's backend has for this layer, on the same target."""
    target = task.configure().name.partition("conv2d_")[0] + "conv2d_"
    return {
        row.name.removeprefix(target): task.checked_call(task.configure(row.name))
        for row in uk.conv2d.rows()
        if row.name.startswith(target)
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    table = Table("3×3 convolution, batch 1 (ms, one thread)")
    for group, shapes in LAYERS.items():
        for shape in shapes:
            if wanted(name := "{} {}x{}x{} to {}".format(group, *shape)):
                with threadpool_limits(1):
                    task = _layer(*shape)
                    row = contest(name, task, PEERS, table.notes, 1e-3, _pinned_rows(task))
                table.rows.append(row)
    if table.rows:
        table.summarise("speed-up")
        table.notes.append(
            "PyTorch allocates its output. ONNX Runtime's input and output are NCHW."
        )
        yield table
