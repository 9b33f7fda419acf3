"""The 17 headline cases."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import ukernel as uk
from benchmarks.arrays import random
from benchmarks.cases import Case, compare, flat
from benchmarks.peers import Entry, Peer, allocating, by_hand, numpy, numpy_table
from benchmarks.peers import litert as lite
from benchmarks.peers import onnx_runtime as ort
from benchmarks.peers import pytorch as pt
from benchmarks.peers.litert import litert
from benchmarks.peers.onnx_runtime import onnx_runtime
from benchmarks.peers.pytorch import pytorch
from benchmarks.tables import Table
from benchmarks.task import Task
from ukernel import Quantization

CODES = Quantization(0.047, -5)
ADDED = Quantization(0.021, 3), Quantization(0.034, -7), Quantization(0.047, -5)
EXP_QUANTS = {
    "int8": (Quantization(0.02, 3), Quantization(0.05, -128)),
    "int16": (Quantization(1e-4), Quantization(8.1e-4)),
}
# Exact in float32 at both sizes, so that peers that count by repeated addition are right too.
START, STEP = -3.0, 0.25

ACTIVATIONS = {
    "exp": (numpy(np.exp), pytorch(torch.exp), onnx_runtime("out = Exp(a)"), litert("EXP")),
    "sigmoid": (
        numpy(by_hand.sigmoid, "by hand"),
        pytorch(torch.sigmoid),
        onnx_runtime("out = Sigmoid(a)"),
        litert("LOGISTIC"),
    ),
    "tanh": (numpy(np.tanh), pytorch(torch.tanh), onnx_runtime("out = Tanh(a)"), litert("TANH")),
}
GELU = pytorch(torch.nn.functional.gelu), onnx_runtime("out = Gelu(a)"), litert("GELU")
MULTIPLY = (
    numpy(np.multiply),
    pytorch(torch.mul),
    onnx_runtime("out = Mul(a, b)"),
    litert("MUL", "MulOptions"),
)
WIDENING_ADD = """
    x = Cast<to=6>(a)  y = Cast<to=6>(b)  sum = Add(x, y)
    fitted = Clip(sum, low, high)  out = Cast<to=5>(fitted)
"""
QUANTIZED_ADD = """
    out = com.microsoft.QLinearAdd(a, a_scale, a_zero, b, b_scale, b_zero, out_scale, out_zero)
"""
QUANTIZED_EXP = """
    x = DequantizeLinear(a, a_scale, a_zero)  y = Exp(x)
    out = QuantizeLinear(y, out_scale, out_zero)
"""


def _range_inputs(task: Task) -> list[np.ndarray]:
    """As inputs: given constants, a runtime would compute the range once, when it loads."""
    return [np.array(task.params[name], np.float32) for name in ("start", "stop", "step")]


def _onnx_range(task: Task) -> Entry:
    return Entry(
        ort.bound("out = Range(a, b, c)", _range_inputs(task), task.out, {}), lambda: task.out
    )


def _litert_range(task: Task) -> Entry:
    inputs = _range_inputs(task)
    return lite.loaded("RANGE", "", [*map(uk.TensorInfo.of, inputs), task.output], inputs)


def _torch_range(task: Task) -> Entry:
    run = partial(torch.arange, START, task.params["stop"], STEP, out=pt.tensor(task.out))
    return Entry(run, lambda: task.out)


CASES = {
    "add f32": Case(
        flat(uk.add, "float32", "float32"),
        [
            numpy(np.add),
            pytorch(torch.add),
            onnx_runtime("out = Add(a, b)"),
            litert("ADD", "AddOptions"),
        ],
    ),
    "cast f32 to f16": Case(
        flat(uk.cast, "float32", dtype="float16"),
        [
            numpy(by_hand.copy),
            pytorch(lambda x, out: out.copy_(x)),
            onnx_runtime("out = Cast<to=10>(a)"),
            litert("CAST", "CastOptions"),
        ],
    ),
    "(N, 3) minus (3,) f32": Case(
        lambda n: Task(uk.subtract, [random((n // 3, 3)), random(3)]),
        [
            numpy(np.subtract),
            numpy(by_hand.subtract_by_columns, "by columns"),
            pytorch(torch.sub),
            onnx_runtime("out = Sub(a, b)"),
            litert("SUB", "SubOptions"),
        ],
    ),
    "saturating add int16": Case(
        flat(uk.add, "int16", "int16"),
        [
            numpy(by_hand.widening_add, "widening", ["int32"]),
            numpy(partial(by_hand.clamping_add, np), "clamping", ["int16"]),
            pytorch(partial(by_hand.clamping_add, torch), "clamping", ["int16"]),
            onnx_runtime(WIDENING_ADD, "widening", low=np.int32(-32768), high=np.int32(32767)),
            litert("ADD", "AddOptions", Quantization(1)),  # only its quantized add saturates
        ],
    ),
    "multiply f16": Case(flat(uk.multiply, "float16", "float16"), MULTIPLY),
    "quantized add int8": Case(
        flat(uk.add, "int8", "int8", quants=ADDED, slack=1),
        [
            numpy(partial(by_hand.quantized_add, ADDED), "by hand", ["float32", "float32"]),
            pt.quantized_add,
            onnx_runtime(QUANTIZED_ADD),
            litert("ADD", "AddOptions"),
        ],
    ),
    **{
        f"{name} f32": Case(flat(getattr(uk, name), "float32"), peers)
        for name, peers in ACTIVATIONS.items()
    },
    **{
        f"quantized exp {dtype}": Case(
            # The int16 form interpolates, and so is a few steps from the real exponential.
            flat(uk.exp, dtype, quants=quants, slack={"int8": 1, "int16": 8}[dtype]),
            [numpy_table, onnx_runtime(QUANTIZED_EXP, "through f32"), litert("EXP")],
        )
        for dtype, quants in EXP_QUANTS.items()
    },
    **{
        f"{name} f16": Case(flat(getattr(uk, name), "float16"), [numpy_table, *peers])
        for name, peers in ACTIVATIONS.items()
    },
    "quantize f32 to int8": Case(
        flat(uk.quantize, "float32", quant=CODES, dtype="int8", slack=1),
        [
            numpy(partial(by_hand.quantize, *CODES.arrays(1)), "by hand", ["float32"]),
            pt.quantize,
            onnx_runtime("out = QuantizeLinear(a, out_scale, out_zero)"),
            litert("QUANTIZE"),
        ],
    ),
    "gelu f16": Case(flat(uk.gelu, "float16"), [numpy_table, *GELU]),
    "arange f32": Case(
        lambda n: flat(uk.arange, start=START, stop=START + n * STEP, step=STEP, dtype="float32")(
            n
        ),
        [
            allocating("NumPy", lambda task: np.arange(**task.params), "allocating"),
            Peer(pt.NAME, _torch_range),
            Peer(ort.NAME, _onnx_range),
            Peer(lite.NAME, _litert_range),
        ],
    ),
}


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    rows = []
    for table in compare("Headline operators", CASES, wanted):
        rows += [{**row, "case": f"{row['case']} at {row['_size']:,}"} for row in table.rows]
        yield table
    if len({row["_size"] for row in rows}) > 1:
        overall = Table("Headline operators at both sizes", rows)
        overall.summarise("speed-up")
        yield Table(overall.title, notes=overall.notes)
