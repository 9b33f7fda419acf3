"""The other libraries' convolutions. Each gets the layout and the codes that it likes best."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

import ukernel as uk
from benchmarks.arrays import aligned, empty
from benchmarks.peers import Entry, Peer, litert, onnx_runtime, pytorch
from benchmarks.task import Task
from ukernel.toolkit import slides

cv2.setNumThreads(1)


def _margins(task: Task) -> list[tuple[int, int]]:
    window, (x,) = slides(task.configure("reference").problem.params), task.infos
    return [axis.margins(length) for axis, length in zip(window, x.shape[1:3], strict=True)]


def _channels_first(array: np.ndarray) -> np.ndarray:
    return array.transpose(0, 3, 1, 2)


def _channels_last(array: np.ndarray) -> np.ndarray:
    return array.transpose(0, 2, 3, 1)


def _flipped(codes: np.ndarray, dtype: str) -> np.ndarray:
    """From int8 to uint8, or back."""
    return aligned((codes.view(np.uint8) ^ 128).view(dtype))


def _for_torch(task: Task) -> tuple[np.ndarray, list]:
    """The image; and the stride, padding, dilation and groups. Uneven padding is done for it."""
    (x,), margins, quant = task.inputs, _margins(task), task.infos[0].quant
    if any(before != after for before, after in margins):
        x = aligned(
            np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=quant.zero_point if quant else 0)
        )
        margins = [(0, 0)] * 2
    padding = [before for before, _ in margins]
    return x, [[task.params["stride"]] * 2, padding, [1, 1], task.params["groups"]]


def _torch_entry(run: Callable[[], torch.Tensor], form: str) -> Entry:
    return Entry(run, lambda: _channels_last(run().to_dense().numpy()), form)


def _torch(task: Task, form: str, lay_out: Callable[[np.ndarray], np.ndarray]) -> Entry:
    x, geometry = _for_torch(task)
    arrays = [lay_out(_channels_first(array)) for array in (x, task.params["weights"])]
    operands = map(pytorch.tensor, [*arrays, task.params["bias"]])
    return _torch_entry(partial(torch.nn.functional.conv2d, *operands, *geometry), form)


def _torch_prepacked(task: Task) -> Entry:
    """What `torch.compile` calls for frozen weights: they are laid out once, as ours are."""
    x, (stride, padding, *rest) = _for_torch(task)
    x, weights = (pytorch.tensor(_channels_first(array)) for array in (x, task.params["weights"]))
    geometry, bias = (padding, stride, *rest), pytorch.tensor(task.params["bias"])
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, x.shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return _torch_entry(partial(convolve, x, packed, bias, *geometry, "none", [], ""), "prepacked")


def _torch_quantized(task: Task, engine: str) -> Entry:
    torch.backends.quantized.engine = engine
    (x, geometry), given, wanted = _for_torch(task), task.infos[0].quant, task.output.quant
    scales = torch.tensor(task.params["weights_quant"].scale).double()
    codes = pytorch.tensor(_channels_first(task.params["weights"]))
    weights = torch._make_per_channel_quantized_tensor(codes, scales, (0 * scales).long(), 0)
    bias = (pytorch.tensor(task.params["bias"]) * scales * given.scale).float()
    packed = torch.ops.quantized.conv2d_prepack(weights, bias, *geometry)
    image = pytorch.tensor(_channels_first(_flipped(x, "uint8")))
    image = torch._make_per_tensor_quantized_tensor(image, given.scale, given.zero_point + 128)
    run = partial(
        torch.ops.quantized.conv2d.new, image, packed, wanted.scale, wanted.zero_point + 128
    )
    return Entry(run, lambda: _flipped(_channels_last(run().int_repr().numpy()), "int8"), engine)


def _onnx_attributes(task: Task) -> str:
    (top, bottom), (left, right) = _margins(task)
    strides, groups = [task.params["stride"]] * 2, task.params["groups"]
    return f"pads={[top, left, bottom, right]}, strides={strides}, group={groups}"


def _onnx_runtime(task: Task) -> Entry:
    x, weights = (aligned(_channels_first(a)) for a in (*task.inputs, task.params["weights"]))
    out = empty(_channels_first(task.out).shape, "float32")
    constants = {"weights": weights, "bias": task.params["bias"]}
    node = f"out = Conv<{_onnx_attributes(task)}>(a, weights, bias)"
    return Entry(onnx_runtime.bound(node, [x], out, constants), lambda: _channels_last(out))


def _onnx_runtime_quantized(task: Task) -> Entry:
    given, wanted, params = task.infos[0].quant, task.output.quant, task.params
    constants = {
        "a_scale": np.float32(given.scale),
        "a_zero": np.uint8(given.zero_point + 128),
        "w": aligned(_channels_first(params["weights"])),
        "w_scale": np.float32(params["weights_quant"].scale),
        "w_zero": np.int8(params["weights_quant"].zero_point),
        "out_scale": np.float32(wanted.scale),
        "out_zero": np.uint8(wanted.zero_point + 128),
        "bias": params["bias"],
    }
    attributes = f"{_onnx_attributes(task)}, channels_last=1"
    node = f"out = com.microsoft.QLinearConv<{attributes}>(a, {', '.join(constants)})"
    out = empty(task.out.shape, "uint8")
    run = onnx_runtime.bound(node, [_flipped(task.inputs[0], "uint8")], out, constants)
    return Entry(run, lambda: _flipped(out, "int8"))


def _litert(task: Task) -> Entry:
    params, given = task.params, task.infos[0].quant
    weights, quant, bias_quant = params["weights"], params.get("weights_quant"), None
    settings = {
        "strideH": params["stride"],
        "strideW": params["stride"],
        "padding": schema.Padding.SAME,
    }
    names = "CONV_2D", "Conv2DOptions"
    if quant:
        bias_quant = uk.Quantization(np.multiply(quant.scale, given.scale), axis=0)
    if params["groups"] > 1:
        names = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        weights, settings["depthMultiplier"] = aligned(weights.swapaxes(0, 3)), 1
        quant = quant and uk.Quantization(quant.scale, axis=3)
    constants = weights, params["bias"]
    infos = [*task.infos, *map(uk.TensorInfo.of, constants, (quant, bias_quant)), task.output]
    return litert.loaded(*names, infos, task.inputs, constants, **settings)


def _opencv(task: Task, form: str) -> Entry:
    x, out, border = task.inputs[0][0], task.out[0], cv2.BORDER_CONSTANT
    if form == "Sobel":
        run = partial(cv2.Sobel, x, cv2.CV_32F, 1, 0, out, borderType=border)
    else:
        run = partial(
            cv2.filter2D, x, -1, task.params["weights"][0, ..., 0], out, borderType=border
        )
    return Entry(run, lambda: task.out, form)


FLOAT = [
    Peer(pytorch.NAME, partial(_torch, form="contiguous", lay_out=aligned)),
    Peer(pytorch.NAME, partial(_torch, form="channels_last", lay_out=np.asarray)),
    Peer(pytorch.NAME, _torch_prepacked),
    Peer(onnx_runtime.NAME, _onnx_runtime),
    Peer(litert.NAME, _litert),
]
QUANTIZED = [
    *(
        Peer(pytorch.NAME, partial(_torch_quantized, engine=engine))
        for engine in ("x86", "onednn")
        if engine in torch.backends.quantized.supported_engines
    ),
    Peer(onnx_runtime.NAME, _onnx_runtime_quantized),
    Peer(litert.NAME, _litert),
]
SOBEL = [Peer("OpenCV", partial(_opencv, form=form)) for form in ("Sobel", "filter2D")]
