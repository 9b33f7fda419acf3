"""What `dense` and `conv2d` share: the checks of a linear layer, its reference and its error."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import BYTES, FLOATS, NARROW_FLOATS, Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import data_beside
from ukernel.interop.rounding import convert
from ukernel.ops.common import ACTIVATION_BOUNDS, require_dtype
from ukernel.ops.conversion import to_codes
from ukernel.registry.implementations import REFERENCE
from ukernel.registry.policy import current_policy, under
from ukernel.runtime.operator import Operator

#: Floats are summed in runs of at most this many terms. The bound on the error rests on that.
FLOAT_RUN = 256

#: With `quantize_input`, weights that are quantized by block must have blocks of this length.
INPUT_BLOCK = 32

_UNIT = 2.0**-24  # the relative error of one rounding to float32
_ANY_FLOAT32 = TensorInfo([None], "float32")

#: A function that multiplies float32 matrices, as `np.matmul` does.
Multiply: TypeAlias = Callable[[Array, Array], Array]


def error_per_magnitude(depth: int, block: int | None = None) -> float:
    """The bound on a float32 sum's error, over the sum of its terms' magnitudes."""
    block = min(block or depth, depth) or 1
    runs = math.ceil(depth / block) * math.ceil(block / FLOAT_RUN)
    return (min(depth, FLOAT_RUN) + runs + 3) * _UNIT


def array_parameter(value: object) -> Array | None:
    """The normal form of weights or a bias. A list of numbers is float32."""
    if value is None:
        return None
    array = data_beside(_ANY_FLOAT32, value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_activation(value: object) -> str | Operator[..., Any] | None:
    """Check the parameter `activation`."""
    if value is None or (isinstance(value, str) and value in ACTIVATION_BOUNDS):
        return value
    if not (isinstance(value, Operator) and value.elementwise):
        raise ValidationError(
            "activation must be None, 'relu', 'relu6' or an elementwise operator, such as uk.gelu "
            f"or one from uk.fuse; given {value!r}"
        )
    wanted = "an activation takes one float32 array and gives one like it"
    try:
        problem = value.problem(_ANY_FLOAT32)
    except ValidationError as error:
        raise ValidationError(
            f"{wanted}; wrap it with uk.fuse to fix its arguments. {error}"
        ) from None
    if value.definition_for(problem).cores is None:
        raise ValidationError(f"an activation is elementwise; {value.name} reduces")
    if (outputs := problem.outputs) != (_ANY_FLOAT32,):
        raise ValidationError(f"{wanted}; {value.name} gives {', '.join(map(str, outputs))}")
    return value


def require_exact_depth(depth: int | None, a: TensorInfo, b: TensorInfo) -> None:
    """Refuse a depth at which a sum of products of codes, less zero points, could overflow."""

    def largest(info: TensorInfo) -> int:
        low, high = dtypes.limits(info.dtype_name)
        zeros = np.asarray(info.quant.zero_point if info.quant else 0)
        return max(high - int(zeros.min(initial=high)), int(zeros.max(initial=low)) - low, 1)

    max_depth = (2**31 - 1) // (largest(a) * largest(b))
    if depth is not None and depth > max_depth:
        raise ValidationError(
            f"a sum of {depth} products of these integers could overflow int32; "
            f"split the depth into parts of at most {max_depth}"
        )


def infer_linear(
    x: TensorInfo,
    weights: TensorInfo,
    bias: TensorInfo | None,
    out: TensorInfo | None,
    weights_quant: Quantization | None,
    quantize_input: bool = False,
) -> TensorInfo:
    """Check a layer whose weights are (out, depth). Give its output's dtype and quantization."""
    if weights.quant or (bias and bias.quant):
        raise ValidationError("give the weights' Quantization as weights_quant=; a bias has none")
    if x.dtype_name in BYTES and not x.quant:
        raise ValidationError(
            f"{x.dtype_name} x needs a TensorInfo with its Quantization; for plain integers, use "
            "uk.matmul"
        )
    require_dtype(x, BYTES if x.quant else FLOATS, "x")
    is_integer = bool(x.quant or quantize_input)
    if x.quant and quantize_input:
        raise ValidationError("quantize_input is for float x; this x is quantized already")
    floats = FLOATS if x.dtype_name == "float64" else NARROW_FLOATS
    require_dtype(weights, (*floats, "int8"), "weights")
    if is_integer or weights_quant is not None or weights.dtype_name == "int8":
        _require_codes(weights, weights_quant, quantize_input)
    if bias is not None:
        require_dtype(bias, (*floats, "int32") if x.quant else floats, "bias")
    is_by_block = weights_quant is not None and weights_quant.block is not None
    if x.quant and is_by_block:
        raise ValidationError("weights that are quantized by block need float x")
    if is_integer and not is_by_block:
        codes = x if x.quant else TensorInfo((), "int8")
        require_exact_depth(weights.shape[1], codes, replace(weights, quant=weights_quant))
    if not x.quant:
        return TensorInfo((), x.dtype)

    if any(info and info.quant and info.quant.axis is not None for info in (x, out)):
        raise ValidationError("x and out must be quantized per tensor; given a scale per channel")
    if out is None or out.quant is None:
        if out is not None and out.dtype_name in BYTES:
            raise ValidationError("integer out= must be a TensorInfo with its Quantization")
        return TensorInfo((), "float32")
    require_dtype(out, BYTES, "quantized out")
    return TensorInfo((), out.dtype, out.quant)


def _require_codes(weights: TensorInfo, quant: object, quantize_input: bool) -> None:
    """Check int8 weights and their quantization."""
    if weights.dtype_name != "int8" or not isinstance(quant, Quantization):
        raise ValidationError(
            "wanted int8 weights with a uk.Quantization as weights_quant; given "
            f"{weights.dtype_name} and {quant}. Convert floats with uk.quantize"
        )
    quant.fit(weights.shape, "int8")
    if quant.axis is not None and quant.axis % 2 != (1 if quant.block else 0):
        raise ValidationError(
            "weights are quantized per tensor, per output (axis=0), or per block of the depth "
            f"(axis=1 with block=); given {quant}"
        )
    if not (quant.block and quantize_input):
        return
    has_zero_points = np.any(quant.zero_point)
    if quant.block != INPUT_BLOCK or has_zero_points:
        given = f"{quant}, with zero points" if has_zero_points else str(quant)
        raise ValidationError(
            f"quantize_input takes blocks of {INPUT_BLOCK} with a zero point of 0; given {given}. "
            "Leave it out for these"
        )


def _quantized(x: Array) -> tuple[Array, Array]:
    """Quantize each row at its own scale, and give the codes and the scales."""
    x = convert(x, np.dtype(np.float32))
    largest = np.abs(x).max(axis=-1, keepdims=True, initial=0)
    scale = np.where(np.isfinite(largest), largest / np.float32(127), np.float32("nan"))
    return convert(x / scale, np.dtype(np.int8)), scale


def _rounded_by_block(x: Array) -> Array:
    """The real values of x's codes, once each of its blocks is quantized."""
    depth = x.shape[-1]
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -depth % INPUT_BLOCK)])
    codes, scale = _quantized(padded.reshape(-1, INPUT_BLOCK))
    real: Array = np.maximum(codes, -127) * scale.astype(np.float64)
    return real.reshape(padded.shape)[..., :depth]


class Linear:
    """A layer in NumPy, for x of (..., depth) and weights of (out, depth).

    It sums in float64, unless it is given a function that will `multiply` float32 matrices. With
    `groups`, x has that many depths side by side, each for its share of the outputs.
    """

    def __init__(self, problem: Problem, multiply: Multiply | None = None) -> None:
        params, self._output = problem.params, problem.output
        self._x_quant, self._quant = problem.inputs[0].quant, params["weights_quant"]
        self._quantizes_input = params.get("quantize_input", False)
        self._block = self._quant and self._quant.block
        # By block, x is rounded to its codes' values, and the product is then one of floats.
        self._is_integer = bool(self._x_quant or self._quantizes_input) and not self._block
        is_double = self._output.dtype_name == "float64"
        self._real = np.dtype(np.float64 if is_double else np.float32)
        self._precision = np.float32 if multiply else np.float64
        self._multiply, self._groups = multiply or np.matmul, params.get("groups", 1)
        self._activation = activation = params["activation"]
        if isinstance(activation, Operator):
            pin = None if multiply else REFERENCE
            with under(current_policy().with_reference()):
                self._activation = activation.configure(TensorInfo([None], self._real), kernel=pin)

    def __call__(self, x: Array, weights: Array, bias: Array | None) -> Array:
        y = self._activated(self._sums(x, weights, bias))
        if self._output.quant is None:
            return convert(y, self._output.dtype)
        steps = y.astype(np.float32) / self._output.quant.arrays(0)[0]
        return to_codes(np.rint(steps), self._output)

    def slack(
        self, expected: Array, x: Array, weights: Array, bias: Array | None, extra: Array | int = 0
    ) -> Array | int:
        """How far an output may be from `expected`, if its sum may have an `extra` error too."""
        if self._output.quant:
            return 1
        if self._is_integer:  # the sum is exact, and then meets a few roundings
            sums = self._sums(x, weights, None)
            bound = 6 * _UNIT * (np.abs(sums) + np.abs(self._sums(x, weights, bias) - sums))
        else:
            real = np.abs(_rounded_by_block(x) if self._quantizes_input else x.astype(np.float64))
            magnitude = self._product(real, np.abs(self._weights(weights)))
            magnitude += 0 if bias is None else np.abs(bias.astype(np.float64))
            error = error_per_magnitude(weights.shape[1], self._block)
            if self._real == np.float64 and not self._quantizes_input:
                # The unit is float64's, and the reference has an error of its own.
                error = error * 2.0**-29 + weights.shape[1] * 2.0**-53
            bound = error * magnitude + extra
        if self._activation is not None and not isinstance(self._activation, str):
            # The activation may magnify the sum's error, and adds its own.
            y = self._sums(x, weights, bias)
            low, middle, high = (self._activated(y + side * bound) for side in (-1, 0, 1))
            own_error = 2.0**-20 * np.maximum(np.abs(middle), 1)
            bound = np.maximum(np.abs(low - middle), np.abs(high - middle)) + own_error
        return np.asarray(bound + np.spacing(np.abs(expected)).astype(np.float64))

    def _weights(self, weights: Array) -> Array:
        """The weights' real values, or for an integer product their codes less the zero point."""
        values = weights.astype(self._precision, copy=False)
        if self._quant is None:
            return values
        scale, zero = self._quant.spread(weights.shape)
        real: Array = values - zero if self._is_integer else (values - zero) * scale
        return real

    def _product(self, x: Array, weights: Array) -> Array:
        if self._groups == 1:
            return self._multiply(x, weights.T)
        groups, (outputs, depth) = self._groups, weights.shape
        left = x.reshape(len(x), groups, depth).swapaxes(0, 1)
        right = weights.reshape(groups, outputs // groups, depth).swapaxes(1, 2)
        return self._multiply(left, right).swapaxes(0, 1).reshape(len(x), outputs)

    def _sums(self, x: Array, weights: Array, bias: Array | None) -> Array:
        """The sums plus the bias. Integer sums fit int32, so float64 holds them exactly."""
        scale: Any = 1
        if self._x_quant:
            scale, zero = self._x_quant.arrays(0, "float64")
            x = x - zero
        elif self._quantizes_input and self._block:
            x = _rounded_by_block(x)
        elif self._quantizes_input:
            x, scale = _quantized(x)
        sums = self._product(x.astype(self._precision, copy=False), self._weights(weights))
        if self._is_integer:
            scale = scale.astype(np.float64) * self._quant.arrays(1)[0]
            sums = sums * scale
        if bias is not None:
            sums += bias.astype(self._precision) * (scale if bias.dtype.kind == "i" else 1)
        return sums

    def _activated(self, y: Array) -> Array:
        if self._activation is None:
            return y
        if isinstance(self._activation, str):
            return np.clip(y, *ACTIVATION_BOUNDS[self._activation])
        result: Array = self._activation.run(y.astype(self._real).ravel())
        return result.reshape(y.shape)
