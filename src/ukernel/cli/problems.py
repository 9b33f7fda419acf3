"""A problem from options: one of the operator's cases, amended by whatever is given."""

import argparse
import ast
import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.errors import ValidationError, summary, unknown
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.reporting import TYPICAL_SIZE, typical_cases
from ukernel.runtime.cases import Case
from ukernel.runtime.operator import Operator

_LONG_NAMES = {dtypes.short_name(name): name for name in dtypes.ALL}


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    """Add the operator, and the options that `case_from` reads."""
    add = parser.add_argument
    add("operator", metavar="OPERATOR", help="a name from 'ukernel list'")
    add("--dtype", help="the inputs' dtype, such as float16 or f16; qint8 is quantized int8")
    each = functools.partial(add, action="append", default=[])
    each("--shape", dest="shapes", metavar="N,N", type=_shape, help="of each input in turn")
    each("--size", dest="shapes", metavar="N", type=_size, help="a shape of one axis")
    each(
        "--param",
        dest="params",
        metavar="NAME=VALUE",
        type=_parameter,
        help="a parameter: a Python literal, a word, or a .npy file",
    )
    each(
        "--quant",
        dest="quants",
        metavar="SCALE[,ZERO]",
        type=_quantization,
        help="the quantization of each input in turn, or that which quantize applies",
    )
    add("--out-quant", metavar="SCALE[,ZERO]", type=_quantization, help="that of the output")
    add("--kernel", metavar="NAME", help="pin this row")


def case_from(operator: Operator[...], args: argparse.Namespace) -> Case:
    """The arguments to configure with."""
    quant_is_a_parameter = "quant" in operator.signature.parameters
    quants = [] if quant_is_a_parameter else args.quants
    dtype, is_quantized = _dtype(args.dtype)
    case = _nearest_case(operator, dtype, is_quantized or bool(quants or args.out_quant))
    if is_quantized and not quants and not quant_is_a_parameter and case.out is None:
        raise ValidationError(f"{operator.name} has no quantized case; give --quant")

    params = dict(case.params)
    if quant_is_a_parameter and args.quants:
        params["quant"] = args.quants[-1]
    if dtype and not case.inputs and "dtype" in params:
        params["dtype"] = dtype
    for name, value in args.params:
        if name not in operator.signature.parameters:
            raise ValidationError(unknown("parameter", name, operator.signature.parameters))
        params[name] = value
    for option, given in (("--shape or --size", args.shapes), ("--quant", quants)):
        if len(given) > len(case.inputs):
            raise ValidationError(
                f"{operator.name} has {len(case.inputs)} input(s); given {len(given)} of {option}. "
                f"Its parameters, for --param, are: {operator.signature.parameters}"
            )

    def amended(position: int, value: Any) -> Any:
        if not isinstance(value, TensorInfo | np.ndarray):
            return value  # a Python scalar, which takes the others' dtype
        was = value if isinstance(value, TensorInfo) else TensorInfo.of(value)
        shapes = args.shapes if operator.elementwise or position < len(args.shapes) else []
        now = TensorInfo(
            _in_turn(shapes, position, was.shape),
            was.dtype if dtype in (None, first_dtype) else dtype,
            _in_turn(quants, position, was.quant),
        )
        return value if now == was else now

    first_dtype = next((x.dtype.name for x in case.inputs if hasattr(x, "dtype")), None)
    inputs = [amended(position, value) for position, value in enumerate(case.inputs)]
    out_quant = args.out_quant or getattr(case.out, "quant", None)
    if out_quant is None:
        return Case(*inputs, **params)
    described = [x for x in inputs if isinstance(x, TensorInfo)]
    if not any(x.quant for x in described):
        raise ValidationError("--out-quant needs quantized inputs; give --quant or --dtype qint8")
    ndim = max(x.ndim for x in described)
    out_dtype = described[0].dtype if operator.elementwise else getattr(case.out, "dtype", dtype)
    return Case(*inputs, out=TensorInfo([None] * ndim, out_dtype, out_quant), **params)


def _nearest_case(operator: Operator[...], dtype: str | None, is_quantized: bool) -> Case:
    """The operator's case for this dtype. Failing that another, to be refused in its own words."""
    try:
        cases = typical_cases(operator)
    except Exception as error:
        raise ValidationError(f"the cases of {operator.name} raised {summary(error)}") from error
    wanted = [f"q{dtype}", "qint8", dtype] if is_quantized else [dtype]
    plain = Case(*[TensorInfo(TYPICAL_SIZE, "float32")] * len(operator.signature.inputs))
    name = next((name for name in (*wanted, "float32", *cases) if name in cases), None)
    return plain if name is None else cases[name]


def _in_turn(given: Sequence[Any], position: int, default: Any) -> Any:
    """An option's value for one input. The last that is given serves the rest."""
    return given[min(position, len(given) - 1)] if given else default


def _dtype(text: str | None) -> tuple[str | None, bool]:
    if text is None:
        return None, False
    name = text.removeprefix("q")
    return dtypes.resolve(_LONG_NAMES.get(name, name)).name, name != text


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.findall(r"[^,x×()\[\]\s]+", text)
    if not sizes or not all(re.fullmatch("0|[1-9](_?[0-9])*", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"wanted sizes such as 65536 or 64,3; given {text!r}")
    return tuple(map(int, sizes))


def _size(text: str) -> tuple[int, ...]:
    if not re.fullmatch("[0-9]+([,_][0-9]{3})*", text):
        raise argparse.ArgumentTypeError(f"wanted a number of elements; given {text!r}")
    return (int(text.replace(",", "")),)


def _parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"wanted NAME=VALUE; given {text!r}")
    if value.endswith(".npy"):
        try:
            return name, np.load(value)
        except (OSError, ValueError, EOFError) as error:
            raise argparse.ArgumentTypeError(f"cannot load {value}: {error}") from None
    for parse in (ast.literal_eval, float):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return name, parse(value)
    return name, value


def _quantization(text: str) -> Quantization:
    scale, _, zero_point = text.partition(",")
    try:
        return Quantization(float(scale), int(zero_point or 0))
    except ValueError:
        wanted = "a positive scale and a whole zero point, such as 0.02,-5"
        raise argparse.ArgumentTypeError(f"wanted {wanted}; given {text!r}") from None
