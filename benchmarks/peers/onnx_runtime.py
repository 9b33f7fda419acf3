"""ONNX Runtime, with all its graph optimisations and with bound buffers."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.peers import Entry, Peer, Unsupported
from benchmarks.task import Task

NAME = "ONNX Runtime"

_HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'

onnxruntime.disable_telemetry_events()


def onnx_runtime(nodes: str, form: str = "", **constants: Any) -> Peer:
    """`nodes`, in ONNX's text syntax, compute `out` from `a`, `b`, `c` and the constants.

    A quantized operand such as `a` also brings the constants `a_scale` and `a_zero`.
    """

    def enter(task: Task) -> Entry:
        known = dict(constants)
        for name, info in [*zip("abc", task.infos, strict=False), ("out", task.output)]:
            if info.quant:
                known[f"{name}_scale"] = np.array(info.quant.scale, np.float32)
                known[f"{name}_zero"] = np.array(info.quant.zero_point, info.dtype)
        return Entry(bound(nodes, task.inputs, task.out, known), lambda: task.out, form)

    return Peer(NAME, enter)


def bound(
    nodes: str,
    inputs: Sequence[np.ndarray],
    out: np.ndarray,
    constants: dict[str, Any],
    threads: int = 1,
) -> functools.partial[None]:
    """A call that runs the nodes on these very arrays."""
    named = dict(zip("abc", inputs, strict=False))
    model = onnx.parser.parse_model(f"{_HEADER} case () => () {{ {nodes} }}")
    graph = model.graph
    graph.input.extend(_value_info(name, array) for name, array in named.items())
    graph.output.append(_value_info("out", out))
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    session = session_for(model, threads)
    binding = session.io_binding()
    for name, array in named.items():
        binding.bind_input(name, "cpu", 0, _element_type(array), array.shape, array.ctypes.data)
    binding.bind_output("out", "cpu", 0, _element_type(out), out.shape, out.ctypes.data)
    run = functools.partial(session.run_with_iobinding, binding)
    run.arrays = inputs, out  # the binding holds only their addresses
    return run


def session_for(model: onnx.ModelProto, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise Unsupported(str(error).rpartition(" : ")[2]) from error


def _element_type(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _value_info(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(array), array.shape)
