"""PyTorch, eager, on one thread."""

import functools
import warnings

import numpy as np
import torch

from benchmarks.peers import Entry, Peer, in_place
from benchmarks.task import Task
from ukernel import Quantization

NAME = "PyTorch"

torch.set_num_threads(1)
torch.set_grad_enabled(False)
warnings.filterwarnings("ignore", message=".*quantize_per_tensor.*deprecated")


def tensor(array: np.ndarray) -> torch.Tensor:
    """A view of the same memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


pytorch = functools.partial(in_place, NAME, tensor)


def _quantized(codes: np.ndarray, quant: Quantization) -> torch.Tensor:
    return torch._make_per_tensor_quantized_tensor(tensor(codes), quant.scale, quant.zero_point)


def _enter_quantized_add(task: Task) -> Entry:
    a, b, out = map(_quantized, [*task.inputs, task.out], task.quants)
    run = functools.partial(torch.ops.quantized.add.out, a, b, out)
    return Entry(run, lambda: out.int_repr().numpy())


def _enter_quantize(task: Task) -> Entry:
    out = _quantized(task.out, task.output.quant)
    run = functools.partial(out.copy_, tensor(task.inputs[0]))
    return Entry(run, lambda: out.int_repr().numpy())


def _enter_quantize_per_channel(task: Task) -> Entry:
    quant = task.output.quant
    channels = torch.tensor(quant.scale).double(), torch.tensor(quant.zero_point), quant.axis
    x = tensor(task.inputs[0])
    run = functools.partial(torch.quantize_per_channel, x, *channels, torch.qint8)
    return Entry(run, lambda: run().int_repr().numpy(), "allocating")


def _enter_dequantize(task: Task) -> Entry:
    codes = _quantized(task.inputs[0], task.quants[0])
    return Entry(codes.dequantize, lambda: codes.dequantize().numpy(), "allocating")


# These use quantized tensors, whose memory is PyTorch's own.
quantized_add = Peer(NAME, _enter_quantized_add)
quantize = Peer(NAME, _enter_quantize)
quantize_per_channel = Peer(NAME, _enter_quantize_per_channel)
dequantize = Peer(NAME, _enter_dequantize)
