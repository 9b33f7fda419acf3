"""A problem from options: one of the operator's cases, amended by whatever is given."""

import argparse
import ast
import contextlib
import functools
import itertools
import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ukernel.core import dtypes
from ukernel.core.errors import ValidationError, summary, unknown
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.registry.cases import Case
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.testing.samples import (
    AnyFunction,
    AnyOperator,
    ArrayOperator,
    core_dimensions,
    is_valid,
    typical_cases,
)
from ukernel.tuning.problems import steps

_Value = TypeVar("_Value")

_LONG_NAMES = {dtypes.short_name(name): name for name in dtypes.ALL}


def add_operator(parser: argparse.ArgumentParser) -> None:
    """Add the operator's name, and `--kernel`."""
    parser.add_argument("operator", metavar="OPERATOR", help="a name from 'ukernel list'")
    parser.add_argument("--kernel", metavar="NAME", help="pin this implementation")


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `case_from` reads."""
    add = parser.add_argument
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


def add_sizes_option(parser: argparse.ArgumentParser) -> None:
    """Add `--sizes`, which gives a list of numbers of elements."""
    parser.add_argument(
        "--sizes", metavar="MIN:MAX", type=_sizes, help="numbers of elements, in steps of 4 times"
    )


def is_stated(args: argparse.Namespace) -> bool:
    """Whether any option that `case_from` reads was given."""
    return bool(args.dtype or args.shapes or args.params or args.quants or args.out_quant)


def case_from(operator: AnyOperator, args: argparse.Namespace) -> Case:
    """The arguments to configure with. Sizes that are not given may be left open."""
    if isinstance(operator, Dispatched):
        return _call_from(operator, args)
    return _configuration_from(operator, args)


def _call_from(function: AnyFunction, args: argparse.Namespace) -> Case:
    """A dispatched function's case. A new dtype goes to the arrays that share the first one's."""
    dtype, is_quantized = _dtype(args.dtype)
    if is_quantized or args.quants or args.out_quant:
        raise ValidationError(f"{function.name} is a dispatched function, so nothing is quantized")
    case = _nearest_case(function, dtype, False) or Case()
    bound = function.python_signature.bind_partial(*case.inputs, **case.keywords)
    values, params = bound.arguments, dict(args.params)
    arrays = [
        name
        for name, value in values.items()
        if isinstance(value, TensorInfo | np.ndarray) and name not in params
    ]
    if len(args.shapes) > len(arrays):
        raise ValidationError(f"{function.name} has {len(arrays)} input(s); given more shapes")
    first_dtype = values[arrays[0]].dtype.name if arrays else None
    for name, shape in itertools.zip_longest(arrays, args.shapes):
        was = values[name]
        is_retyped = dtype not in (None, first_dtype) and was.dtype.name == first_dtype
        if shape is None and args.shapes and None in was.shape:
            shape = args.shapes[-1]
        if is_retyped or shape not in (None, was.shape):
            values[name] = TensorInfo(shape or was.shape, dtype if is_retyped else was.dtype)
    extra: dict[str, object] = {}
    for name, value in params.items():
        if function.argument_names is not None and name not in function.argument_names:
            raise ValidationError(unknown("parameter", name, function.argument_names))
        (values if name in function.python_signature.parameters else extra)[name] = value
    return Case(*bound.args, **bound.kwargs | extra)


def _configuration_from(operator: ArrayOperator, args: argparse.Namespace) -> Case:
    """An operator's case. `--quant` describes the inputs, unless it is a parameter's value."""
    quant_is_a_parameter = "quant" in operator.signature.parameters
    quants = [] if quant_is_a_parameter else args.quants
    dtype, is_quantized = _dtype(args.dtype)
    case = _nearest_case(operator, dtype, is_quantized or bool(quants or args.out_quant))
    case = case or _plain_case(operator)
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
    inputs = _amended_inputs(operator, case, dtype, args.shapes, quants)

    out_quant = args.out_quant or getattr(case.out, "quant", None)
    if out_quant is None:
        return Case(*inputs, **params)
    described = [x for x in inputs if isinstance(x, TensorInfo)]
    if not any(x.quant for x in described):
        raise ValidationError("--out-quant needs quantized inputs; give --quant or --dtype qint8")
    ndim = max(x.ndim for x in described)
    out_dtype = described[0].dtype if operator.elementwise else getattr(case.out, "dtype", dtype)
    return Case(*inputs, out=TensorInfo([None] * ndim, out_dtype, out_quant), **params)


def _amended_inputs(
    operator: ArrayOperator,
    case: Case,
    dtype: str | None,
    shapes: Sequence[Shape],
    quants: Sequence[Quantization | None],
) -> list[object]:
    """The case's inputs, with the dtype, the shapes and the quantizations that were given."""
    for option, given in (("--shape or --size", shapes), ("--quant", quants)):
        if len(given) > len(case.inputs):
            raise ValidationError(
                f"{operator.name} has {len(case.inputs)} input(s); given {len(given)} of {option}. "
                f"Its parameters, for --param, are: {operator.signature.parameters}"
            )
    first_dtype = next((x.dtype.name for x in case.inputs if hasattr(x, "dtype")), None)

    def amended(position: int, value: object) -> object:
        if not isinstance(value, TensorInfo | np.ndarray):
            return value  # a Python scalar, which takes the others' dtype
        was = value if isinstance(value, TensorInfo) else TensorInfo.of(value)
        applicable = shapes
        if not operator.elementwise and position >= len(shapes):
            applicable = shapes[:1] if _is_like_the_first(operator, case, position) else []
        now = TensorInfo(
            _for_input(applicable, position, was.shape),
            was.dtype if dtype in (None, first_dtype) else dtype,
            _for_input(quants, position, was.quant),
        )
        return value if now == was else now

    return [amended(position, value) for position, value in enumerate(case.inputs)]


def _is_like_the_first(operator: AnyOperator, case: Case, position: int) -> bool:
    """Whether an input has the first one's core dimensions, and in this case its batch too."""
    cores, first = core_dimensions(operator), case.inputs[0]
    is_same_shape = getattr(first, "shape", None) == case.inputs[position].shape
    return cores is not None and cores[position] == cores[0] and is_same_shape


def _nearest_case(operator: AnyOperator, dtype: str | None, is_quantized: bool) -> Case | None:
    """The operator's case for this dtype. Failing that another, to be refused in its own words."""
    try:
        cases = typical_cases(operator)
    except Exception as error:
        raise ValidationError(f"the cases of {operator.name} raised {summary(error)}") from error
    wanted = [f"q{dtype}", "qint8", dtype] if is_quantized else [dtype]
    best_first = (*wanted, "float32", *cases)
    return next((cases[name] for name in best_first if name in cases), None)


def _plain_case(operator: ArrayOperator) -> Case:
    """For an operator that has no cases: float32 inputs, of the lowest rank that it accepts."""
    count = len(operator.signature.inputs)
    cases = [Case(*[TensorInfo([None] * rank, "float32")] * count) for rank in (1, 2, 3, 4)]
    return next((case for case in cases if is_valid(operator, case)), cases[0])


def _for_input(given: Sequence[_Value], position: int, default: _Value) -> _Value:
    """An option's value for one input. The last that is given serves the rest."""
    return given[min(position, len(given) - 1)] if given else default


def _dtype(text: str | None) -> tuple[str | None, bool]:
    """The name of the dtype that `--dtype` gives, and whether it is quantized."""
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


def _sizes(text: str) -> list[int]:
    ends = [_size(end)[0] for end in text.split(":")]
    if len(ends) != 2 or not 0 < ends[0] <= ends[1]:
        raise argparse.ArgumentTypeError(f"wanted a range such as 16:1000000; given {text!r}")
    return steps(*ends)


def _parameter(text: str) -> tuple[str, object]:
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
