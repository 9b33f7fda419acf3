"""`cast`, `quantize` and `dequantize`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import FLOATS, QUANTIZED, REAL, Array, available
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.rounding import convert, round_away
from ukernel.ops.common import (
    EXACT,
    any_length,
    as_dtype_name,
    require_choice,
    require_dtype,
    sample_per_channel,
    sample_quantization,
)
from ukernel.registry.cases import Case, Resizable
from ukernel.runtime import oneshot
from ukernel.runtime.define import operator, shared_plain_dtype
from ukernel.selectors import Selector
from ukernel.selectors import dtype as of_dtype
from ukernel.selectors.base import DTYPE

_WRITTEN_CODES = (*QUANTIZED, "uint16")

ROUNDINGS: dict[str, Callable[[Array], Array]] = {"even": np.rint, "away": round_away}


def scale_and_zero(info: TensorInfo) -> tuple[Array, Array]:
    """A quantized tensor's scale and zero point, as floats that broadcast against it."""
    assert info.quant is not None
    return info.quant.spread(info.shape, "float64" if info.dtype_name == "int32" else "float32")  # type: ignore[arg-type]


def to_real(codes: Array, info: TensorInfo) -> Array:
    """The real values of codes, (q − z)·s, in float32."""
    scale, zero = scale_and_zero(info)
    real: Array = (codes.astype(zero.dtype) - zero).astype(np.float32) * scale
    return real


def to_codes(steps: Array, info: TensorInfo) -> Array:
    """The saturated codes that lie so many whole steps from the zero point. NaN is zero steps."""
    return convert(np.where(np.isnan(steps), 0, steps) + scale_and_zero(info)[1], info.dtype)


def quantized_input(problem: Problem) -> TensorInfo:
    """The input of `dequantize` with its quantization, which may have come as a parameter."""
    (q,) = problem.inputs
    return TensorInfo(q.shape, q.dtype, problem.params["quant"] or q.quant)


def _is_by_block(problem: Problem) -> bool:
    quants = problem.params.get("quant"), *(info.quant for info in problem.operands)
    return any(quant and quant.block for quant in quants)


#: Selects problems whose `Quantization` has a `block`.
BY_BLOCK = Selector(
    "scales by block",
    _is_by_block,
    lambda problem: f"given {'' if _is_by_block(problem) else 'no '}blocks",
    DTYPE,
)


def _of_scales(description: str, test: Callable[[Problem], bool]) -> Selector:
    return Selector(
        description, test, lambda problem: "given some" if test(problem) else "given none", DTYPE
    )


def _has_signed_scales(problem: Problem) -> bool:
    params = problem.params
    quants = params.get("quant"), params.get("weights_quant"), problem.inputs[0].quant
    return any(quant and not quant.is_positive for quant in quants)


def _has_zero_scales(problem: Problem) -> bool:
    quant = problem.params.get("quant")
    return quant is not None and quant.min_scale == 0


SIGNED_SCALES = _of_scales("a scale that is negative or zero", _has_signed_scales)
_ZERO_SCALES = _of_scales("a scale of zero", _has_zero_scales)


def _sized(info: TensorInfo, array: Array) -> TensorInfo:
    """`info` with the array's own shape, if it has scales by block. Other scales broadcast."""
    is_by_block = info.quant and info.quant.block
    return TensorInfo(array.shape, info.dtype, info.quant) if is_by_block else info


def _block_case(
    given: str, codes: str, axis: int, block: int, rows: int, columns: int, zeroed: bool = False
) -> Case:
    """A case with scales by block. If it is `zeroed`, every third scale is zero."""
    random, blocks = np.random.default_rng(0), [rows, columns]
    blocks[axis] = math.ceil(blocks[axis] / block)
    middle = sum(dtypes.limits(codes)) // 2
    zeros = middle + random.integers(-9, 9, blocks)
    scales = random.uniform(0.01, 0.5, blocks)
    if zeroed:
        scales.flat[::3] = 0
    quant = Quantization(scales, zeros, axis, block)
    params = {} if given == codes else {"dtype": codes}
    return Case(TensorInfo((rows, columns), given), quant=quant, **params)


def _block_cases(given: str, codes: str) -> Iterator[Case]:
    yield Resizable(functools.partial(_block_case, given, codes, -1, 32), rows=3, columns=70)
    yield Resizable(functools.partial(_block_case, given, codes, 0, 2), rows=7, columns=19)


def _reference(compute: Callable[[Array, Problem], Array]) -> Callable[[Problem], object]:
    return lambda problem: lambda x, out: np.copyto(out, compute(x, problem))


_conversion = functools.partial(
    operator, elementwise=True, accuracy=EXACT, params={"dtype": as_dtype_name}, inputs=1
)


def _infer_cast(x: TensorInfo, dtype: str) -> TensorInfo:
    shared_plain_dtype(x)
    output = TensorInfo(x.shape, dtype)
    require_dtype(x, REAL)
    require_dtype(output, REAL, "dtype")
    return output


def _cast_cases() -> Iterator[Case]:
    for source, target in itertools.product(available(REAL), repeat=2):
        yield Case(any_length(source), dtype=target)


@_conversion(
    "cast",
    _infer_cast,
    reference=_reference(lambda x, problem: convert(x, problem.output.dtype)),
    cases=_cast_cases,
    new={"bool": of_dtype("bool") | of_dtype("bool", operand="out")},
)
def cast(x: Any, dtype: Any) -> Any:
    """x as another dtype, rounded once to nearest with ties to even.

    To a float dtype, overflow gives infinity, and signed zeros, subnormals and NaN survive.
    Integers saturate, and take NaN as 0. A bool is 0 or 1, and only zero becomes false.
    """


def _infer_quantize(
    x: TensorInfo, quant: Quantization | None, dtype: str, rounding: object
) -> TensorInfo:
    require_dtype(x, FLOATS)
    require_choice("rounding", rounding, ROUNDINGS)
    if quant is None:
        raise ValidationError("quant must be a uk.Quantization; given None")
    output = TensorInfo(x.shape, dtype, quant)
    if quant.min_scale < 0:
        raise ValidationError(
            f"wanted positive scales; given {np.min(quant.scale)}. "
            "A block's scale may be zero, but only dequantize and dense take negative ones"
        )
    require_dtype(output, _WRITTEN_CODES, "dtype")
    return output


def _quantize(x: Array, problem: Problem) -> Array:
    codes = _sized(problem.output, x)
    scale = scale_and_zero(codes)[0]
    steps = np.where(scale == 0, 0, convert(x, np.dtype(np.float32)) / scale)
    return to_codes(ROUNDINGS[problem.params["rounding"]](steps), codes)


def _quantize_cases() -> Iterator[Case]:
    for source, target in itertools.product(available(FLOATS), _WRITTEN_CODES):
        halves = Quantization(0.5, dtypes.limits(target)[0] + 3)  # so that ties are common
        per_channel = TensorInfo((None, 3), source)
        yield Case(any_length(source), quant=sample_quantization(target, 12, 5), dtype=target)
        yield Case(any_length(source), quant=halves, dtype=target, rounding="away")
        yield Case(per_channel, quant=sample_per_channel(target), dtype=target)
    yield from _block_cases("float32", "int8")
    zeroed = functools.partial(_block_case, "float32", "int8", -1, 32, zeroed=True)
    yield Resizable(zeroed, rows=3, columns=70)


def _scale_as_numbers(keywords: Mapping[str, Any]) -> tuple[Sequence[Any], Hashable]:
    """The scale and zero point as numbers to pass at run time, and a key for the other parameters.

    A one-shot call with a new scale then stays on the fast path.
    """
    quant = keywords.get("quant")
    if type(quant) is not Quantization or quant.axis is not None:
        return (), None
    rest = {**keywords, "quant": None}
    return (quant.scale, quant.zero_point), (*rest, *map(oneshot.frozen, rest.values()))


@_conversion(
    "quantize",
    _infer_quantize,
    reference=_reference(_quantize),
    cases=_quantize_cases,
    blocks=True,
    new={
        "uint16": of_dtype("uint16", operand="out"),
        "block": BY_BLOCK,
        "zero_scales": _ZERO_SCALES,
    },
)
def quantize(x: Any, *, quant: Quantization, dtype: Any, rounding: str = "even") -> Any:
    """The codes round(x / scale) + zero_point, saturated.

    NaN gives the zero point, and so does all of a block whose scale is zero. Ties go to `"even"`,
    as in ONNX and LiteRT, or `"away"` from zero, as in LiteRT's reference kernels.
    """


def _infer_dequantize(q: TensorInfo, quant: Quantization | None, dtype: str) -> TensorInfo:
    if quant is None and q.quant is None:
        raise ValidationError("wanted quant=, or a TensorInfo with a Quantization; given neither")
    described = TensorInfo(q.shape, q.dtype, q.quant if quant is None else quant)
    if q.quant not in (None, described.quant):
        raise ValidationError(f"the input has {q.quant}, but quant= has {quant}")
    output = TensorInfo(described.shape, dtype)
    require_dtype(output, FLOATS, "dtype")
    return output


def _dequantize(q: Array, problem: Problem) -> Array:
    return convert(to_real(q, _sized(quantized_input(problem), q)), problem.output.dtype)


def _dequantize_cases() -> Iterator[Case]:
    for source, target in itertools.product(dtypes.CODES, available(("float32", *FLOATS))):
        yield Case(any_length(source), quant=sample_quantization(source, 12, 5), dtype=target)
        yield Case(TensorInfo((None, 3), source), quant=sample_per_channel(source), dtype=target)
    yield from _block_cases("uint8", "uint8")


@_conversion(
    "dequantize",
    _infer_dequantize,
    reference=_reference(_dequantize),
    cases=_dequantize_cases,
    blocks=True,
    new={
        "uint16": of_dtype("uint16"),
        "int32": of_dtype("int32"),
        "block": BY_BLOCK,
        "signed_scales": SIGNED_SCALES,
    },
)
def dequantize(q: Any, *, quant: Quantization | None = None, dtype: Any = "float32") -> Any:
    """The real values (q − zero_point)·scale, computed in float32."""


quantize.definition = dataclasses.replace(quantize.definition, as_numbers=_scale_as_numbers)
dequantize.definition = dataclasses.replace(dequantize.definition, as_numbers=_scale_as_numbers)
