"""Layers of the kinds in ResNet-18 and MobileNet, with a bias and "same" padding; and Sobel's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import ukernel as uk
from benchmarks.arrays import random
from benchmarks.contest import contest
from benchmarks.peers import convolutions
from benchmarks.tables import Table
from benchmarks.task import Task


class Layer(NamedTuple):
    """With no `filters`, it is depthwise."""

    height: int
    width: int
    channels: int
    filters: int | None
    size: int = 3
    stride: int = 1
    batch: int = 1

    def __str__(self) -> str:
        shape = "x".join(map(str, [self.batch] * (self.batch > 1) + [*self[:3]]))
        kind = "depthwise" if self.filters is None else f"to {self.filters}"
        return f"{shape} {kind}, {self.size}x{self.size}" + f"/{self.stride}" * (self.stride > 1)


THREE_BY_THREE = [
    *(Layer(side, side, c, c) for side, c in [(56, 64), (28, 128), (14, 256), (7, 512)]),
    Layer(75, 101, 24, 40),
    Layer(37, 53, 48, 72),
    Layer(19, 23, 100, 150),
    Layer(9, 13, 320, 200),
]
STEMS = [Layer(224, 224, 3, 64, size=7, stride=2), Layer(224, 224, 3, 32, stride=2)]
STRIDED = [
    Layer(56, 56, 64, 128, stride=2),
    Layer(14, 14, 256, 512, stride=2),
    Layer(56, 56, 64, 128, size=1, stride=2),
]
POINTWISE = [
    Layer(112, 112, 16, 96, size=1),
    Layer(56, 56, 144, 24, size=1),
    Layer(14, 14, 512, 512, size=1),
    Layer(7, 7, 960, 160, size=1),
    Layer(2, 2, 32, 32, size=1, batch=4096),
]
DEPTHWISE = [
    Layer(112, 112, 32, None),
    Layer(112, 112, 96, None, stride=2),
    Layer(14, 14, 512, None),
    Layer(28, 28, 120, None, size=5),
    Layer(7, 7, 960, None, size=5),
]
OTHERS = [*STEMS, *STRIDED, *POINTWISE, *DEPTHWISE]


def _task(layer: Layer, dtype: str) -> Task:
    groups = 1 if layer.filters else layer.channels
    shape = layer.filters or groups, layer.size, layer.size, layer.channels // groups
    x, spread = random((layer.batch, *layer[:3]), dtype), np.sqrt(np.prod(shape[1:]))
    params = {"stride": layer.stride, "groups": groups, "padding": "same"}
    if dtype == "float32":
        params |= {"weights": random(shape) / np.float32(spread), "bias": random(shape[0])}
        task = Task(uk.conv2d, [x], params)
        task.slack = 2e-5 * np.abs(task.expected).max()
        return task
    scales = np.linspace(0.5, 1, shape[0]) / (74 * spread)
    params |= {
        "weights": np.maximum(random(shape, dtype), -127),
        "bias": random(shape[0], "int16").astype(np.int32) // 8,
        "weights_quant": uk.Quantization(scales, axis=0),
    }
    task = Task(uk.conv2d, [x], params, (uk.Quantization(0.02, 5), None), slack=1)
    task.output = uk.TensorInfo(task.output.shape, dtype, uk.Quantization(0.04, -3))
    return task


def _sobel(height: int, width: int) -> Task:
    weights = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32).reshape(1, 3, 3, 1)
    return Task(uk.conv2d, [random((1, height, width, 1))], {"weights": weights, "padding": 1})


def _layers(layers: list[Layer], dtype: str) -> dict[str, Callable[[], Task]]:
    return {f"{dtype} {layer}": partial(_task, layer, dtype) for layer in layers}


TABLES = [
    ("3×3 convolution", _layers(THREE_BY_THREE, "float32"), convolutions.FLOAT),
    ("Other convolutions", _layers(OTHERS, "float32"), convolutions.FLOAT),
    ("int8 convolution", _layers(THREE_BY_THREE[:4:2] + OTHERS, "int8"), convolutions.QUANTIZED),
    (
        "Sobel's filter",
        {f"Sobel {h}x{w}": partial(_sobel, h, w) for h, w in [(480, 640), (1080, 1920)]},
        convolutions.SOBEL,
    ),
]


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for title, tasks, peers in TABLES:
        table = Table(f"{title} (ms, one thread)")
        for name in filter(wanted, tasks):
            table.rows.append(contest(name, tasks[name](), peers, table.notes, 1e-3))
        if table.rows:
            table.summarise("speed-up")
            if peers is convolutions.FLOAT:
                table.notes.append(
                    "PyTorch allocates its output. ONNX Runtime's input and output are NCHW, and "
                    "its time includes any change to its own layout."
                )
            yield table
