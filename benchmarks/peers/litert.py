"""LiteRT on one thread, on one-operator models. XNNPACK runs those that it accepts."""

from collections.abc import Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.peers import Entry, Peer, Unsupported
from benchmarks.task import Task
from ukernel import Quantization, TensorInfo

NAME = "LiteRT"


def litert(operator: str, options: str = "", quant: Quantization | None = None) -> Peer:
    """`options` names the operator's table of options. `quant` is given to every operand."""

    def enter(task: Task) -> Entry:
        infos = [TensorInfo(x.shape, x.dtype, quant or x.quant) for x in (*task.infos, task.output)]
        return loaded(operator, options, infos, task.inputs)

    return Peer(NAME, enter)


def loaded(
    operator: str,
    options: str,
    operands: Sequence[TensorInfo],
    inputs: Sequence[np.ndarray],
    constants: Sequence[np.ndarray] = (),
    **settings: int,
) -> Entry:
    """An interpreter with the inputs already in its tensors, so that only `invoke` is timed.

    `operands` describe the inputs, the constants and the output, in that order. `settings` are the
    options' fields.
    """
    try:
        model = _model(operator, options, operands, constants, settings)
        interpreter = Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
        for index, array in enumerate(inputs):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
    except RuntimeError as error:
        raise Unsupported(" ".join(str(error).partition("Node number")[0].split())) from error
    is_delegated = any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
    form = "XNNPACK" if is_delegated else "built-in"
    return Entry(interpreter.invoke, lambda: interpreter.get_tensor(len(operands) - 1), form)


def _model(
    name: str,
    options: str,
    operands: Sequence[TensorInfo],
    constants: Sequence[np.ndarray],
    settings: dict[str, int],
) -> bytes:
    *inputs, output = range(len(operands))
    number = getattr(schema.BuiltinOperator, name)
    code = schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127))
    operator = schema.OperatorT(inputs=inputs, outputs=[output])
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = getattr(schema, f"{options}T")(**settings)
    tensors, buffers = list(map(_tensor, operands)), [schema.BufferT()]
    given = inputs[: len(inputs) - len(constants)]
    for tensor, array in zip(tensors[len(given) : output], constants, strict=True):
        tensor.buffer = len(buffers)
        buffers.append(schema.BufferT(data=array.ravel().view(np.uint8)))
    graph = schema.SubGraphT(tensors=tensors, inputs=given, outputs=[output], operators=[operator])
    model = schema.ModelT(version=3, operatorCodes=[code], subgraphs=[graph], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _tensor(info: TensorInfo) -> schema.TensorT:
    kind = getattr(schema.TensorType, info.dtype_name.upper())
    tensor = schema.TensorT(shape=list(info.shape), type=kind)
    if info.quant:
        tensor.quantization = schema.QuantizationParametersT(
            scale=np.ravel(info.quant.scale).tolist(),
            zeroPoint=np.ravel(info.quant.zero_point).tolist(),
            quantizedDimension=info.quant.axis or 0,
        )
    return tensor
