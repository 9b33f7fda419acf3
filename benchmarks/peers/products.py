"""The peers of `matmul` and `dense`. Those that can pack constant weights ahead do so."""

from functools import partial

import numkong
import numpy as np
import torch

import ukernel as uk
from benchmarks.arrays import aligned, empty
from benchmarks.peers import Entry, Peer, Unsupported, litert, onnx_runtime, pytorch
from benchmarks.task import Task


def _real_weights(task: Task) -> np.ndarray:
    """As float32, which is what a peer without the format must use."""
    weights, quant = task.params["weights"], task.params.get("weights_quant")
    return aligned(uk.dequantize(weights, quant=quant) if quant else weights.astype(np.float32))


def _numpy_dense(task: Task) -> Entry:
    (x,), weights, bias, out = task.inputs, _real_weights(task).T, task.params["bias"], task.out
    return Entry(lambda: np.add(np.matmul(x, weights, out=out), bias, out=out), lambda: out)


def _torch_dense(task: Task) -> Entry:
    arrays = *task.inputs, _real_weights(task), task.params["bias"], task.out
    x, weights, bias, out = map(pytorch.tensor, arrays)
    return Entry(partial(torch.addmm, bias, x, weights.T, out=out), lambda: task.out)


def _torch_prepacked(task: Task) -> Entry:
    x, weights, bias = map(pytorch.tensor, [*task.inputs, _real_weights(task), task.params["bias"]])
    packed = torch.ops.mkldnn._reorder_linear_weight(weights, len(x))
    run = partial(torch.ops.mkldnn._linear_pointwise.default, x, packed, bias, "none", [], "")
    return Entry(run, lambda: run().numpy(), "prepacked")


def _onnx_dense(task: Task) -> Entry:
    constants = {"weights": _real_weights(task).T.copy(), "bias": task.params["bias"]}
    return onnx_runtime.onnx_runtime("out = Gemm(a, weights, bias)", **constants).enter(task)


def _onnx_blocks(task: Task) -> Entry:
    """Its default keeps x in float32, as we do."""
    codes, quant = task.params["weights"], task.params["weights_quant"]
    bits = 4 if codes.max() <= 7 else 8
    packed = (codes.astype(np.int16) + (1 << bits - 1)).astype(np.uint8)
    packed = packed[:, ::2] | packed[:, 1::2] << 4 if bits == 4 else packed
    sizes = f"K={codes.shape[1]}, N={len(codes)}, bits={bits}, block_size={quant.block}"
    peer = onnx_runtime.onnx_runtime(
        f"y = com.microsoft.MatMulNBits<{sizes}>(a, weights, scales) out = Add(y, bias)",
        "MatMulNBits",
        weights=packed.reshape(*quant.scale.shape, -1),
        scales=quant.scale,
        bias=task.params["bias"],
    )
    return peer.enter(task)


def _litert_dense(task: Task) -> Entry:
    quant, bias = task.params.get("weights_quant"), task.params["bias"]
    if task.output.quant:
        constants = task.params["weights"], bias
        bias_quant = uk.Quantization(np.multiply(quant.scale, task.infos[0].quant.scale), axis=0)
        infos = map(uk.TensorInfo.of, constants, (quant, bias_quant))
    else:
        constants = _real_weights(task), bias
        infos = map(uk.TensorInfo.of, constants)
    operands = [*task.infos, *infos, task.output]
    names = "FULLY_CONNECTED", "FullyConnectedOptions"
    return litert.loaded(*names, operands, task.inputs, constants)


def _numkong_dense(task: Task) -> Entry:
    (x,), bias, out = task.inputs, task.params["bias"], task.out
    packed = numkong.dots_pack(_real_weights(task))

    def run() -> None:
        np.add(np.asarray(numkong.dots_packed(x, packed)), bias, out=out, casting="same_kind")

    return Entry(run, lambda: out)


def _onnx_quantized(task: Task) -> Entry:
    """With x and the result as uint8, which is its fast form on x86."""
    (info,), quant = task.infos, task.params["weights_quant"]
    x, out = aligned(task.inputs[0].view(np.uint8) ^ 128), empty(task.out.shape, "uint8")
    constants = {
        "a_scale": np.float32(info.quant.scale),
        "a_zero": np.uint8(info.quant.zero_point + 128),
        "weights": task.params["weights"].T.copy(),
        "scales": np.float32(quant.scale),
        "zeros": np.int8(quant.zero_point),
        "bias": task.params["bias"],
        "out_scale": np.float32(task.output.quant.scale),
        "out_zero": np.uint8(task.output.quant.zero_point + 128),
    }
    nodes = f"out = com.microsoft.QGemm(a, {', '.join(constants)})"
    return Entry(onnx_runtime.bound(nodes, [x], out, constants), lambda: (out ^ 128).view(np.int8))


def _torch_quantized(task: Task) -> Entry:
    (info,), out_quant = task.infos, task.output.quant
    scales = torch.tensor(task.params["weights_quant"].scale, dtype=torch.float64)
    weights = torch._make_per_channel_quantized_tensor(
        pytorch.tensor(task.params["weights"]), scales, torch.zeros(len(scales), dtype=int), 0
    )
    bias = (pytorch.tensor(task.params["bias"]) * scales * info.quant.scale).float()
    codes = pytorch.tensor(task.inputs[0].view(np.uint8) ^ 128)
    x = torch._make_per_tensor_quantized_tensor(
        codes, info.quant.scale, info.quant.zero_point + 128
    )
    packed = torch.ops.quantized.linear_prepack(weights, bias)
    run = partial(
        torch.ops.quantized.linear, x, packed, out_quant.scale, out_quant.zero_point + 128
    )
    return Entry(run, lambda: (run().int_repr().numpy() ^ 128).view(np.int8))


def _numpy_matmul(task: Task) -> Entry:
    """Its own loops for 16-bit floats and integers are far slower than going through float32."""
    (a, b), out = task.inputs, task.out
    if a.dtype == np.float32:
        return Entry(partial(np.matmul, a, b, out=out), lambda: out)

    def run() -> None:
        out[...] = a.astype(np.float32) @ b.astype(np.float32)

    return Entry(run, lambda: out, "through float32")


def _torch_matmul(task: Task) -> Entry:
    a, b, out = map(pytorch.tensor, [*task.inputs, task.out])
    multiply = torch._int_mm if a.dtype == torch.int8 else torch.matmul
    return Entry(partial(multiply, a, b, out=out), lambda: task.out)


def _onnx_matmul(task: Task) -> Entry:
    """It takes no strides, so it is given contiguous copies, which are not timed."""
    name = "MatMulInteger" if task.out.dtype == np.int32 else "MatMul"
    run = onnx_runtime.bound(f"out = {name}(a, b)", list(map(aligned, task.inputs)), task.out, {})
    return Entry(run, lambda: task.out)


def _litert_matmul(task: Task) -> Entry:
    """Likewise."""
    if task.out.dtype != np.float32:
        raise Unsupported("only float32 is tried")
    inputs = list(map(aligned, task.inputs))
    return litert.loaded("BATCH_MATMUL", "BatchMatMulOptions", [*task.infos, task.output], inputs)


def _numkong_matmul(task: Task) -> Entry:
    """It takes only packed matrices, and by columns."""
    (a, b), out = task.inputs, task.out

    def run() -> None:
        out[...] = np.asarray(numkong.dots_packed(a, numkong.dots_pack(columns)))

    columns = aligned(b.T)
    return Entry(run, lambda: out)


def of(task: Task) -> list[Peer]:
    """Those that can do a task."""
    if task.operator is uk.matmul:
        entries = [
            (onnx_runtime.NAME, _onnx_matmul),
            (litert.NAME, _litert_matmul),
            (pytorch.NAME, _torch_matmul),
            ("NumPy", _numpy_matmul),
        ]
        entries += [("NumKong", _numkong_matmul)] * (task.out.ndim == 2)
    elif task.output.quant:
        entries = [
            (onnx_runtime.NAME, _onnx_quantized),
            (litert.NAME, _litert_dense),
            (pytorch.NAME, _torch_quantized),
        ]
    else:
        entries = [
            (onnx_runtime.NAME, _onnx_dense),
            (litert.NAME, _litert_dense),
            (pytorch.NAME, _torch_dense),
            (pytorch.NAME, _torch_prepacked),
            ("NumPy", _numpy_dense),
            ("NumKong", _numkong_dense),
        ]
        quant = task.params.get("weights_quant")
        entries += [(onnx_runtime.NAME, _onnx_blocks)] * bool(quant and quant.block)
    return [Peer(name, enter) for name, enter in entries]
