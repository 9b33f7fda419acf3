"""The families of operators that the headline leaves out. They do not count towards its mean."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import ukernel as uk
from benchmarks.arrays import aligned, random
from benchmarks.cases import Case, compare, flat
from benchmarks.peers import by_hand, numpy, numpy_table
from benchmarks.peers import pytorch as pt
from benchmarks.peers.litert import litert
from benchmarks.peers.onnx_runtime import onnx_runtime
from benchmarks.peers.pytorch import pytorch
from benchmarks.suites.operators import ACTIVATIONS, CODES, GELU, MULTIPLY
from benchmarks.tables import Table
from benchmarks.task import Task

CHANNELS, BLOCK = 64, 8
PER_CHANNEL = uk.Quantization(np.linspace(0.03, 0.07, CHANNELS), axis=1)
# Winograd's output transform for 4×4 tiles: powers of the points 0, ±1, ±2 and ∞.
TRANSFORM = np.vstack([np.vander([0, 1, -1, 2, -2], 4, increasing=True), [0, 0, 0, 1]])

PACK = "blocks = Reshape(a, shape)  out = Transpose<perm=[1, 0, 2]>(blocks)"
UNPACK = """
    blocks = Transpose<perm=[1, 0, 2]>(a)  rows = Reshape(blocks, shape)
    biased = Add(rows, b)  out = Relu(biased)
"""


def _division(n: int) -> Task:
    divisors = random(n, "int16") | 1  # peers trap on a zero
    return Task(uk.divide, [random(n, "int32"), aligned(divisors.astype(np.int32))])


def _positive(n: int, dtype: str) -> np.ndarray:
    return aligned(np.abs(random(n, dtype)) + 0.125)


def _log(dtype: str, n: int) -> Task:
    return Task(uk.log, [_positive(n, dtype)])


def _power(dtype: str, n: int) -> Task:
    return Task(uk.power, [_positive(n, dtype), random(n, dtype)])


def _root(n: int) -> Task:
    return Task(uk.power, [_positive(n, "float32"), np.array(0.5, np.float32)])


LOG = numpy(np.log), pytorch(torch.log), onnx_runtime("out = Log(a)"), litert("LOG")
SIN = numpy(np.sin), pytorch(torch.sin), onnx_runtime("out = Sin(a)"), litert("SIN")
POWER = numpy(np.power), pytorch(torch.pow), onnx_runtime("out = Pow(a, b)"), litert("POW")
ERF = pytorch(torch.erf), onnx_runtime("out = Erf(a)")

CASES = {
    "log f32": Case(partial(_log, "float32"), LOG),
    "log f64": Case(partial(_log, "float64"), LOG),
    "exp f64": Case(flat(uk.exp, "float64"), ACTIVATIONS["exp"]),
    "sin f32": Case(flat(uk.sin, "float32"), SIN),
    "sin f64": Case(flat(uk.sin, "float64"), SIN),
    "erf f32": Case(flat(uk.erf, "float32"), ERF),
    "power f32": Case(partial(_power, "float32"), POWER),
    "power f64": Case(partial(_power, "float64"), POWER),
    "power f32, of 0.5": Case(_root, POWER),
    "gelu f32": Case(flat(uk.gelu, "float32"), GELU),
    "softplus f32": Case(
        flat(uk.softplus, "float32"),
        [
            numpy(by_hand.softplus, "by hand"),
            pytorch(torch.nn.functional.softplus),
            onnx_runtime("out = Softplus(a)"),
        ],
    ),
    "relu f32": Case(
        flat(uk.relu, "float32"),
        [
            numpy(lambda x, out: np.maximum(x, 0, out=out), "maximum"),
            numpy(lambda x, out: x.clip(0, np.inf, out=out), "clip"),
            pytorch(partial(torch.clamp_min, min=0)),
            onnx_runtime("out = Relu(a)"),
            litert("RELU"),
        ],
    ),
    "multiply bf16": Case(flat(uk.multiply, "bfloat16", "bfloat16"), MULTIPLY),
    "sigmoid bf16": Case(flat(uk.sigmoid, "bfloat16"), [numpy_table, *ACTIVATIONS["sigmoid"]]),
    "flooring divide int32": Case(
        _division,
        [  # ONNX's Div truncates
            numpy(np.floor_divide),
            pytorch(partial(torch.div, rounding_mode="floor")),
            litert("FLOOR_DIV"),
        ],
    ),
    "wrapping multiply int32": Case(flat(uk.multiply, "int32", "int32", overflow="wrap"), MULTIPLY),
    "dequantize int8 to f32": Case(
        flat(uk.dequantize, "int8", quants=(CODES, None)),
        [
            numpy(partial(by_hand.dequantize, *CODES.arrays(1)), "by hand"),
            pt.dequantize,
            onnx_runtime("out = DequantizeLinear(a, a_scale, a_zero)"),
            litert("DEQUANTIZE"),
        ],
    ),
    "per-channel quantize (N, 64) to int8": Case(
        lambda n: Task(
            uk.quantize,
            [random((n // CHANNELS, CHANNELS))],
            {"quant": PER_CHANNEL, "dtype": "int8"},
            slack=1,
        ),
        [
            numpy(partial(by_hand.quantize, *PER_CHANNEL.arrays(2)), "by hand", ["float32"]),
            pt.quantize_per_channel,
            onnx_runtime("out = QuantizeLinear<axis=1>(a, out_scale, out_zero)"),
            litert("QUANTIZE"),
        ],
    ),
    "pack_channels (N, 64) by 8": Case(
        lambda n: Task(uk.pack_channels, [random((n // CHANNELS, CHANNELS))], {"block": BLOCK}),
        [
            numpy(by_hand.pack),
            pytorch(by_hand.pack),
            onnx_runtime(PACK, shape=[-1, CHANNELS // BLOCK, BLOCK]),
        ],
    ),
    "unpack_channels with bias and relu": Case(
        lambda n: Task(
            uk.unpack_channels,
            [random((CHANNELS // BLOCK, n // CHANNELS, BLOCK)), random(CHANNELS)],
            {"channels": CHANNELS, "activation": "relu"},
        ),
        [
            numpy(partial(by_hand.unpack, np)),
            pytorch(partial(by_hand.unpack, torch)),
            onnx_runtime(UNPACK, shape=[-1, CHANNELS]),
        ],
    ),
    "winograd_left 6 to 4": Case(
        lambda n: Task(
            uk.winograd_left,
            [random((6, 6, n // 24)), aligned(TRANSFORM.astype(np.float32))],
            slack=2e-5,  # its sums cancel
        ),
        [
            numpy(partial(by_hand.winograd_left, np), "matmul"),
            pytorch(partial(by_hand.winograd_left, torch), "matmul"),
            onnx_runtime('out = Einsum<equation="iy,ixl->yxl">(b, a)'),
        ],
    ),
}


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    return compare("Other families", CASES, wanted)
