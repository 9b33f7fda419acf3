"""Image networks for the models suite: MobileNetV2 on ukernel, and the graphs of the peer."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from examples import resnet18

#: MobileNetV2's stages: expansion, output channels, blocks, and the first block's stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class Block(NamedTuple):
    """The keywords of some `conv2d` calls, and whether their input is added to their result."""

    layers: list[dict[str, Any]]
    is_residual: bool = False


def mobilenet_blocks() -> Iterator[Block]:
    """With random weights, scaled to keep activations near 1. The last block is the classifier."""
    random = np.random.default_rng(0)

    def layer(inputs, outputs, size=1, stride=1, groups=1, activation="relu6"):
        weights = random.standard_normal((outputs, size, size, inputs // groups), np.float32)
        return {
            "weights": weights / np.sqrt(np.float32(weights[0].size)),
            "bias": random.standard_normal(outputs, np.float32) / 10,
            "stride": stride,
            "padding": size // 2,
            "groups": groups,
            "activation": activation,
        }

    yield Block([layer(3, channels := 32, size=3, stride=2)])
    for expansion, outputs, count, first_stride in STAGES:
        for stride in [first_stride] + [1] * (count - 1):
            wide = channels * expansion
            layers = [layer(channels, wide)] if expansion > 1 else []
            layers += [layer(wide, wide, 3, stride, wide), layer(wide, outputs, activation=None)]
            yield Block(layers, is_residual=stride == 1 and channels == outputs)
            channels = outputs
    yield Block([layer(channels, 1280)])
    yield Block([layer(1280, 1000, activation=None)])


def mobilenet(blocks: list[Block], image: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    *body, ((last,), _) = blocks
    configured, x = [], image
    for layers, is_residual in body:
        kernels = []
        for layer in layers:
            kernels.append(uk.conv2d.configure(x, **layer))
            x = kernels[-1].output
        configured.append((kernels, is_residual))
    features = uk.TensorInfo((None, x.shape[-1]), "float32")
    classify = uk.dense.configure(features, weights=last["weights"][:, 0, 0], bias=last["bias"])

    def forward(x: np.ndarray) -> np.ndarray:
        for kernels, is_residual in configured:
            y = x
            for kernel in kernels:
                y = kernel.run(y)
            x = uk.add(x, y, out=y) if is_residual else y
        return classify.run(uk.mean(x, axis=(1, 2)))

    return forward


class Graph:
    """ONNX nodes in its text syntax, from an NCHW image `a` to the logits `out`."""

    def __init__(self) -> None:
        self.nodes = ""
        self.constants: dict[str, np.ndarray] = {}
        self._names = (f"value{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: str | np.ndarray, output: str = "", **attributes) -> str:
        """Returns the name of the node's output."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        settings = ", ".join(f"{key}={value}" for key, value in attributes.items())
        output = output or next(self._names)
        self.nodes += f"{output} = {operator}{settings and f'<{settings}>'}({', '.join(names)})\n"
        return output

    def conv(self, x: str, weights: np.ndarray, *bias, stride: int, groups: int = 1) -> str:
        pads = [weights.shape[2] // 2] * 4
        return self.add("Conv", x, weights, *bias, strides=[stride] * 2, pads=pads, group=groups)

    def classify(self, x: str, weights: np.ndarray, bias: np.ndarray) -> None:
        features = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.add("Gemm", features, weights, bias, output="out", transB=1)

    def _constant(self, array: np.ndarray) -> str:
        self.constants[name := next(self._names)] = array
        return name


def mobilenet_graph(blocks: list[Block]) -> Graph:
    *body, ((last,), _) = blocks
    graph, x = Graph(), "a"
    for layers, is_residual in body:
        y = x
        for layer in layers:
            arrays = layer["weights"].transpose(0, 3, 1, 2), layer["bias"]
            y = graph.conv(y, *arrays, stride=layer["stride"], groups=layer["groups"])
            if layer["activation"]:
                y = graph.add("Clip", y, np.float32(0), np.float32(6))
        x = graph.add("Add", x, y) if is_residual else y
    graph.classify(x, last["weights"][:, 0, 0], last["bias"])
    return graph


def resnet18_graph(state: dict[str, np.ndarray]) -> Graph:
    """As it was trained. ONNX Runtime folds the batch norms itself."""
    graph = Graph()

    def layer(x: str, name: str, norm: str, stride: int = 1) -> str:
        parts = [state[f"{norm}.{k}"] for k in ("weight", "bias", "running_mean", "running_var")]
        x = graph.conv(x, state[f"{name}.weight"], stride=stride)
        return graph.add("BatchNormalization", x, *parts, epsilon=resnet18.EPSILON)

    x = graph.add("Relu", layer("a", "conv1", "bn1", 2))
    x = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name, stride in resnet18.BLOCKS:
        y = graph.add("Relu", layer(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = layer(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = graph.add("Relu", graph.add("Add", y, x))
    graph.classify(x, state["fc.weight"], state["fc.bias"])
    return graph
