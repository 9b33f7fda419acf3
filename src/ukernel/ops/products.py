"""The definitions of `matmul` and `dense`: their checks, references, accuracies and cases."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import BYTES, FLOATS, HALF_FLOATS, Array, available
from ukernel.core.errors import ValidationError
from ukernel.core.forms import as_flag
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo, broadcast_shape
from ukernel.interop.rounding import convert
from ukernel.ops import activations
from ukernel.ops.common import (
    EXACT,
    as_optional_dtype,
    require_dtype,
    sample_quantization,
    samples,
)
from ukernel.ops.conversion import SIGNED_SCALES
from ukernel.ops.linear import (
    Linear,
    Multiply,
    array_parameter,
    as_activation,
    error_per_magnitude,
    infer_linear,
    require_exact_depth,
)
from ukernel.registry.cases import Accuracy, Case, Resizable
from ukernel.runtime.define import operator
from ukernel.selectors import Selector
from ukernel.selectors.base import DTYPE


def _infer_matmul(a: TensorInfo, b: TensorInfo, dtype: str | None) -> TensorInfo:
    if a.quant or b.quant:
        raise ValidationError("wanted plain data; given quantized. Use uk.dense, or uk.dequantize")
    if not (a.ndim and b.ndim):
        raise ValidationError(f"wanted at least one axis each; given {a.shape} and {b.shape}")
    depths = [size for size in (a.shape[-1], b.shape[-min(b.ndim, 2)]) if size is not None]
    if depths and depths[0] != depths[-1]:
        raise ValidationError(
            f"wanted shapes (..., m, k) and (..., k, n); given {a.shape} and {b.shape}"
        )
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))

    require_dtype(a, (*FLOATS, *BYTES))
    if a.dtype_name in BYTES and b.dtype_name in BYTES:
        require_exact_depth(depths[0] if depths else None, a, b)
        results = ["int32"]
    elif a.dtype_name == b.dtype_name:
        results = [a.dtype_name, "float32"] if a.dtype_name in HALF_FLOATS else [a.dtype_name]
    else:
        raise ValidationError(
            f"wanted floats of one dtype, or 8-bit integers; given {a.dtype_name} and "
            f"{b.dtype_name}. Convert with uk.cast"
        )
    if dtype not in (None, *results):
        raise ValidationError(
            f"for {a.dtype_name}, dtype must be {' or '.join(results)}; given {dtype}"
        )
    return TensorInfo(shape, dtype or results[0])


def _matmul_axes(ndim_a: int, ndim_b: int) -> list[list[int | str]]:
    """A key for each axis of each operand. Axes that have the same key meet each other."""

    def keys(ndim: int, *matrix: str) -> list[int | str]:
        return [*range(2 - ndim, 0), *matrix] if ndim > 1 else ["depth"]

    return [keys(ndim_a, "rows", "depth"), keys(ndim_b, "depth", "columns")]


def _matmul(a: Array, b: Array, out: Array) -> None:
    """Integer sums fit int32, so float64 holds them exactly."""
    out[...] = convert(np.asarray(a.astype(np.float64) @ b.astype(np.float64)), out.dtype)


def _matmul_accuracy(problem: Problem) -> Accuracy:
    if problem.output.dtype_name == "int32":
        return EXACT

    def slack(expected: Array, a: Array, b: Array) -> Array:
        magnitude: Array = np.abs(a.astype(np.float64)) @ np.abs(b.astype(np.float64))
        if a.dtype == np.float64:  # both the implementation and the reference sum in any order
            return np.asarray(2 * a.shape[-1] * 2.0**-53 * magnitude)
        bound = error_per_magnitude(a.shape[-1]) * magnitude
        return np.asarray(bound + np.spacing(np.abs(expected)).astype(np.float64))

    return Accuracy(ulps=1, slack=slack)


def _matmul_case(names: Sequence[str], *shapes: Sequence[str], **sizes: int) -> Case:
    """`shapes` name each operand's axes."""
    shaped = ([sizes[axis] for axis in shape] for shape in shapes)
    return Case(*map(TensorInfo, shaped, names))


def _matmul_cases() -> Iterator[Case]:
    def resizable(name: str, a: str, b: str, **sizes: Any) -> Case:
        return Resizable(functools.partial(_matmul_case, [name] * 2, a.split(), b.split()), **sizes)

    for name in ("float32", "float64", "int8"):
        yield resizable(name, "rows depth", "depth columns", rows=23, depth=300, columns=61)
    for name in (*available(HALF_FLOATS), "uint8"):
        sizes = {"batch": (3, 9), "rows": 5, "depth": 37, "columns": 9}
        yield resizable(name, "batch rows depth", "batch depth columns", **sizes)
    yield Case(TensorInfo((2, 23, 300), "float32"), TensorInfo((300, 61), "float32"))
    yield resizable("float32", "depth", "depth columns", depth=37, columns=61)
    yield resizable("float32", "rows depth", "depth", rows=61, depth=37)
    yield resizable("float32", "depth", "depth", depth=4500)


@operator(
    "matmul",
    _infer_matmul,
    reference=lambda problem: _matmul,
    accuracy=_matmul_accuracy,
    cases=_matmul_cases,
    params={"dtype": as_optional_dtype},
    inputs=2,
    numbers="beside",
    scalars=True,
    axis_keys=_matmul_axes,
)
def matmul(a: Any, b: Any, dtype: Any = None) -> Any:
    """The matrix product, with NumPy's shapes and broadcasting.

    16-bit floats are summed in float32, which `dtype="float32"` keeps. int8 and uint8, in any mix,
    give the exact int32.

    Transposed and strided operands are read where they lie. For the dot products of one vector with
    the contiguous rows of a matrix, `vecdot` is faster, since it may sum in another order.
    """


def _infer_dense(
    x: TensorInfo, *given: TensorInfo, out: TensorInfo | None, **params: Any
) -> TensorInfo:
    stored = [params[name] for name in ("weights", "bias") if name in params]
    operands = [*given, *(None if array is None else TensorInfo.of(array) for array in stored)]
    weights, bias = operands
    if weights is None:
        raise ValidationError("wanted weights of shape (out, in); give weights=")
    if weights.ndim != 2 or (bias is not None and bias.ndim != 1):
        shapes = " and ".join(str(info.shape) for info in (weights, bias) if info is not None)
        raise ValidationError(f"wanted weights of (out, in) and a bias of (out,); given {shapes}")
    result = infer_linear(x, weights, bias, out, params["weights_quant"], params["quantize_input"])
    return TensorInfo((*x.shape[:-1], weights.shape[0]), result.dtype, result.quant)


def _weights_and_bias(
    given: Sequence[Array], params: Mapping[str, Any]
) -> tuple[Array, Array | None]:
    """Each is stored or is an input. An input may have been repeated for each row of x."""
    if not given:
        return params["weights"], params["bias"]
    weights = given[0][(0,) * (given[0].ndim - 2)]
    if len(given) == 1:
        return weights, params["bias"]
    return weights, given[1][(0,) * (given[1].ndim - 1)]


def dense_in_numpy(problem: Problem, multiply: Multiply | None = None) -> Callable[..., None]:
    """A `prepare` for `dense`. It sums in float64, or else in float32 by `multiply(a, b)`."""
    linear, params = Linear(problem, multiply), problem.params

    def run(x: Array, *arrays: Array) -> None:
        *given, out = arrays
        out[...] = linear(x, *_weights_and_bias(given, params))

    return run


def _dense_accuracy(problem: Problem) -> Accuracy:
    def slack(expected: Array, x: Array, *given: Array) -> Array | int:
        return Linear(problem).slack(expected, x, *_weights_and_bias(given, problem.params))

    return Accuracy(ulps=1, slack=slack)


def _dense_case(
    name: str, kind: str, as_inputs: bool, *, rows: int, depth: int, outputs: int, **params: Any
) -> Case:
    """`name` is x's dtype. `kind` is the weights' dtype, "codes", "blocks" or a GGUF format."""
    random = np.random.default_rng(0)
    weights = samples(random, kind if kind in FLOATS else "int8", outputs, depth)
    x, bias = TensorInfo((rows, depth), name), samples(random, "float32", outputs)
    if kind == "codes":
        params["weights_quant"] = Quantization(random.uniform(1e-4, 1e-3, outputs), axis=0)
    elif kind == "blocks":
        scales = random.uniform(0.01, 0.1, (outputs, math.ceil(depth / 32)))
        zeros, weights = random.integers(-3, 3, scales.shape), weights >> 4
        params["weights_quant"] = Quantization(scales, zeros, axis=1, block=32)
    elif kind in ("Q4_0", "Q8_0"):
        scales = random.uniform(-0.01, 0.01, (outputs, math.ceil(depth / 32)))
        weights = weights >> 4 if kind == "Q4_0" else weights
        params["weights_quant"] = Quantization(scales, axis=1, block=32)
    if name in BYTES:
        x = TensorInfo(x.shape, name, sample_quantization(name, 8, 5))
        params["out"] = TensorInfo((rows, outputs), name, sample_quantization(name, 12, -20))
        bias = samples(random, "int16", outputs).astype(np.int32)
    if as_inputs:
        return Case(x, weights, bias, **params)
    return Case(x, weights=weights, bias=bias, **params)


def _dense_cases() -> Iterator[Case]:
    def resizable(name: str, kind: str, as_inputs: bool = False, **params: Any) -> Case:
        make = functools.partial(_dense_case, name, kind, as_inputs, **params)
        return Resizable(make, rows=13, depth=300, outputs=61)

    yield resizable("float32", "float32", activation=activations.gelu)
    yield resizable("float32", "float32", as_inputs=True, activation="relu")
    yield from (resizable(name, name) for name in available([*HALF_FLOATS, "float64"]))
    weights = samples(np.random.default_rng(0), "float32", 9, 37)
    yield Case(TensorInfo((2, 3, 37), "float32"), weights=weights)
    yield resizable("float32", "codes")
    yield resizable("float32", "blocks")
    yield resizable("float32", "codes", quantize_input=True)
    yield from (resizable("float32", kind, quantize_input=True) for kind in ("Q4_0", "Q8_0"))
    yield resizable("int8", "codes")
    yield resizable("uint8", "codes", as_inputs=True)


def _has_input_blocks(problem: Problem) -> bool:
    return bool(problem.params["quantize_input"] and problem.params["weights_quant"].block)


_INPUT_BLOCKS = Selector(
    "quantize_input with weights by block",
    _has_input_blocks,
    lambda problem: f"given {problem.params['weights_quant']}",
    DTYPE,
)


@operator(
    "dense",
    _infer_dense,
    signature="(k),(n,k),(n)->(n)",
    reference=dense_in_numpy,
    accuracy=_dense_accuracy,
    cases=_dense_cases,
    params={
        "weights": array_parameter,
        "bias": array_parameter,
        "activation": as_activation,
        "quantize_input": functools.partial(as_flag, "quantize_input"),
    },
    numbers="beside",
    new={"signed_scales": SIGNED_SCALES, "input_blocks": _INPUT_BLOCKS},
)
def dense(
    x: Any,
    weights: Any = None,
    bias: Any = None,
    *,
    activation: Any = None,
    weights_quant: Quantization | None = None,
    quantize_input: bool = False,
) -> Any:
    """activation(x · weightsᵀ + bias), over x's last axis. Weights are (out, in).

    Weights that `configure` is given by keyword are packed once, padded to whole panels of up to 64
    outputs. The kernel holds them only in that form, and unpacks them to be pickled. A one-shot
    call reads them where they lie, and gives the same bits.

    - **Float weights** are float32, float16 or bfloat16, kept at their own size; or float64, if x
      is. The result has x's dtype.
    - **int8 weights** need `weights_quant`, with a scale per tensor, per output (`axis=0`) or per
      block of the depth (`axis=1, block=`). For a float x, the result is the product with the
      dequantized weights. Codes that are all from −8 to 7 are kept in 4 bits, and scales by block
      in float16 if that holds them exactly.
    - **Quantized x** is int8 or uint8 with one scale, beside weights with a scale per tensor or per
      output. The exact int32 sum is multiplied by both scales, and the bias is added. After the
      activation, it is quantized as `out=` says, or else is float32. An int32 bias is in units of
      the two scales' product.
    - **`quantize_input`** quantizes each row of a float x to int8, at the scale max|row| / 127, and
      goes on as for quantized x, to x's dtype. A row of zeros gives the bias, and one that is not
      finite gives NaN.
    - **`quantize_input` with weights in blocks** needs blocks of 32 and a zero point of 0, as in
      GGUF's Q8_0 and Q4_0. Each block of x is quantized by itself, to codes within ±127. A block's
      exact sum is multiplied by the product of its two scales, and the blocks are added in order,
      by fused multiply-adds. This is the fastest way to use such weights.

    `activation` is `"relu"`, `"relu6"` or an elementwise operator of one input, which may be a
    fused function. It is given the sum, in float32 unless x is float64. The `simd` implementations
    need it to have a vector body. A bias is float32 or a 16-bit float, or float64 if x is.
    """
