"""A small network of every kind of layer. As a script, it pickles what `run` returns."""

import pickle
import sys

import numpy as np

import ukernel as uk


def run(targets=None):
    """Each layer's kernel and output. With `targets`, a layer runs on the first that has it."""
    random, layers = np.random.default_rng(0), []

    def numbers(*shape):  # from integers, so that they are the same on every machine
        return random.integers(-1000, 1000, shape).astype(np.float32) / np.float32(4999)

    def layer(operator, x, x_quant=None, **params):
        info = uk.TensorInfo.of(x, x_quant)
        name = operator.explain(info, **params).chosen
        if targets:
            names = {each.name for each in operator.implementations()}
            name = next(n for t in targets if (n := f"{t}_{name.partition('_')[2]}") in names)
        kernel = operator.configure(info, kernel=name, **params)
        layers.append((kernel.name, kernel.run(x)))
        return layers[-1][1]

    def conv(x, filters, size, groups=1, **params):
        weights = numbers(filters, size, size, x.shape[3] // groups)
        params |= {"bias": numbers(filters), "groups": groups, "padding": "same"}
        return layer(uk.conv2d, x, weights=weights, **params)

    def conv_int8(codes, filters, size, groups=1):
        shape = filters, size, size, codes.shape[3] // groups
        weights = random.integers(-127, 128, shape, np.int8)
        scales = uk.Quantization(random.integers(5, 20, filters) / 7000, axis=0)
        params = {"weights_quant": scales, "bias": random.integers(-999, 999, filters, np.int32)}
        params["out"] = uk.TensorInfo((*codes.shape[:3], filters), "int8", quant)
        return layer(
            uk.conv2d, codes, quant, weights=weights, groups=groups, padding="same", **params
        )

    quant = uk.Quantization(0.01, -7)
    x = conv(numbers(2, 27, 25, 3) * 50, 3, 3, groups=3)
    x = conv(x, 20, 5, stride=2, activation="relu")
    x = conv(x, 20, 3, activation="relu")
    x = layer(uk.max_pool2d, x, size=3, stride=2, padding=1)
    x = conv(x, 20, 3, activation="relu")
    x = conv(x, 20, 3, groups=20, activation=uk.hard_swish)
    codes = layer(uk.quantize, x, quant=quant, dtype="int8")
    codes = conv_int8(conv_int8(codes, 20, 3), 20, 3, groups=20)
    x = layer(uk.dequantize, codes, quant)
    x = conv(x, 20, 1, activation="relu")
    x = layer(uk.avg_pool2d, x, size=3, stride=4, padding="same").reshape(2, -1)
    x = layer(uk.layer_norm, x)
    x = layer(uk.dense, x, weights=numbers(20, 80), bias=numbers(20), activation="relu")
    layer(uk.softmax, x)
    return layers


if __name__ == "__main__":
    pickle.dump(run(), sys.stdout.buffer)
