"""Python's own numbers: their arithmetic, and the conversions of every kind of scalar.

Where Python would raise, or an int would outgrow 64 bits, a guard fails and Python does the
statement. Arithmetic on NumPy's scalars is in `steps.py`, with that on arrays.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.codegen.control import Variable, as_long_as, when
from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import lane
from ukernel.codegen.operations import at_most, fma
from ukernel.codegen.values import Vec, constant, where
from ukernel.core.dtypes import DType, limits
from ukernel.fusion.graph.bodies import body_of
from ukernel.fusion.graph.table import COMPARISONS, python_operator
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.joins import as_float, for_each_type
from ukernel.fusion.loops.values import (
    MAX_INT,
    MIN_INT,
    Items,
    LoopValue,
    Mixed,
    Scalar,
    Unsupported,
    described,
    is_none,
    literal,
    part_dtype,
)

#: The prefix of the symbols by which generated code calls C's mathematical functions.
LIBM = "libm_"
# Up to this, a float64 holds every integer.
_MAX_EXACT_INT = 2**53
# From 3.14, a real operand is not made complex first, which matters to the signs of zeros.
_REALS_STAY_REAL = sys.version_info >= (3, 14)
# C's `pow` is off by under 0.512 of the last place, for a base within these bounds.
_POW_MARGIN, _POW_BOUND = 1.025, 2.0**60


def as_scalar(value: object, use: str) -> Scalar:
    """A value that must be a number."""
    if not isinstance(value, Scalar):
        raise Unsupported(f"{use} of {described(value)}")
    return value


def truth(emitter: Emitter, value: LoopValue) -> Vec | bool:
    """What `bool` gives."""
    if isinstance(value, Mixed):

        def of_one_type(x: LoopValue) -> Scalar:
            return as_bool(emitter, truth(emitter, x))

        value = for_each_type(emitter, of_one_type, value)
    if is_none(value):
        return False
    if isinstance(value, Items):
        return bool(value.items)
    number = as_scalar(value, "the truth")
    if number.known is not None:
        return bool(number.known)
    real, *imaginary = (x if x.dtype == "bool" else x != 0 for x in number.parts)
    return real | imaginary[0] if imaginary else real


def as_bool(emitter: Emitter, condition: Vec | bool) -> Scalar:
    """A condition as a Python bool."""
    if isinstance(condition, bool):
        return literal(emitter.fn, condition)
    return Scalar(bool, (condition,))


def as_index(emitter: Emitter, value: LoopValue) -> Scalar:
    """What `operator.index` gives, but that a bool is refused, as it is no index to NumPy."""

    def of_one_type(x: LoopValue) -> Scalar:
        if not isinstance(x, Scalar) or x.dtype.kind not in "iu":
            raise Unsupported(f"{described(x)} as an integer")
        return as_int(emitter, x)

    return as_scalar(for_each_type(emitter, of_one_type, value), "an index")


def as_int(emitter: Emitter, number: Scalar) -> Scalar:
    """What `int` gives."""
    if number.type is int:
        return number
    if isinstance(number.known, bool):
        return literal(emitter.fn, int(number.known))
    (value,) = cast_scalar(emitter, number, np.dtype(np.int64)).parts
    if number.dtype.kind == "f":
        return Scalar(int, (value,))
    low, high = (0, 1) if number.dtype.kind == "b" else limits(part_dtype(number.dtype))
    return Scalar(int, (value,), low=low, high=min(high, MAX_INT))


def converted_scalar(emitter: Emitter, value: LoopValue, dtype: DType) -> Scalar:
    """`cast_scalar`, for a value that may be of several types, or no number at all."""

    def of_one_type(x: LoopValue) -> Scalar:
        return cast_scalar(emitter, as_scalar(x, f"a conversion to {dtype}"), dtype)

    return as_scalar(for_each_type(emitter, of_one_type, value), "a conversion")


def cast_scalar(emitter: Emitter, number: Scalar, dtype: DType) -> Scalar:
    """A number as an element of an array. One that does not fit is left to NumPy."""
    name, source = part_dtype(dtype), number.dtype
    if source == dtype:
        return Scalar(dtype.type, number.parts)
    if dtype.kind == "b":
        return Scalar(dtype.type, as_bool(emitter, truth(emitter, number)).parts)
    if source.kind == "c" and dtype.kind != "c":
        raise Unsupported("a conversion of a complex number to a real one")
    if dtype.kind in "iu":
        return Scalar(dtype.type, (_as_integer(emitter, number, name),))
    if source.kind in "iu" and source.itemsize == 8 and name == "float32":
        _check_is_exact_as_float(emitter, number)  # NumPy may round twice, or once
    real = as_float(number, name)
    imaginary = number.parts[1].to(name) if source.kind == "c" else constant(emitter.fn, 0, name)
    return Scalar(dtype.type, (real, imaginary) if dtype.kind == "c" else (real,))


def _as_integer(emitter: Emitter, number: Scalar, dtype: str) -> Vec:
    value, (low, high) = number.vec, limits(dtype)
    if value.is_float:
        return truncated(emitter, value, dtype)
    if value.dtype != "bool":
        lowest, highest = (number.low, number.high) if number.is_python else limits(value.dtype)
        emitter.guard(lowest <= high and highest >= low, f"an integer that {dtype} cannot hold")
        emitter.guard(lowest >= low or value >= low)
        emitter.guard(highest <= high or value <= high)
    return value.wrap(dtype)


def truncated(emitter: Emitter, x: Vec, dtype: str) -> Vec:
    """A float as an integer. NaN, and a value that does not fit, are side exits."""
    low, high = limits(dtype)
    is_above_low = x > -1 if low == 0 else x >= low
    emitter.guard(is_above_low & (x < min(high + 1, 2**63)))
    whole = x.cast("fptosi", "int64")
    return whole.emit(f"freeze {typed(whole)}").wrap(dtype)


def _check_is_exact_as_float(emitter: Emitter, number: Scalar) -> None:
    if number.dtype == np.uint64:
        emitter.guard(number.vec <= _MAX_EXACT_INT)
    elif number.dtype.kind == "i" and max(-number.low, number.high) > _MAX_EXACT_INT:
        emitter.guard((number.vec + _MAX_EXACT_INT).view("uint64") <= 2 * _MAX_EXACT_INT)


def libm(name: str, *operands: Vec) -> Vec:
    """A function of C's library, which is the one that Python calls."""
    fn = operands[0].fn
    return Vec(fn, "float64", None, fn.call("double", LIBM + name, *operands, pure=True))


def finite(emitter: Emitter, x: Vec) -> Vec:
    """A result, which is left to Python if it is not finite, since Python may raise instead."""
    emitter.guard(abs(x) < math.inf)
    return x


def python_arithmetic(emitter: Emitter, name: str, *operands: Scalar) -> Scalar:
    """The operator with this name in `operator`, on numbers that Python treats as its own."""
    function = python_operator(name)
    try:
        kind = type(function(*(x.type(1) for x in operands)))
        known = [x.known for x in operands]
        # A huge power or shift would take long to compute, only to be refused.
        is_huge = name in ("pow", "lshift") and abs(known[1] or 0) > 2000
        if None not in known and not is_huge:
            return literal(emitter.fn, function(*known))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise Unsupported(f"an operation that raises {type(error).__name__}") from None
    kinds = {x.dtype.kind for x in operands}
    if "c" in kinds:
        return _complex_arithmetic(emitter, name, *operands)
    if "f" in kinds or name == "truediv" or (name == "pow" and operands[1].high < 0):
        return _float_arithmetic(emitter, name, *operands)
    if name == "invert" and kinds == {"b"}:
        raise Unsupported("~ of a bool")
    if kind is bool and name not in COMPARISONS:
        return Scalar(bool, (function(*(x.vec for x in operands)),))
    return _int_arithmetic(emitter, name, *(as_int(emitter, x) for x in operands))


def _int_arithmetic(emitter: Emitter, name: str, a: Scalar, b: Scalar | None = None) -> Scalar:
    zero = literal(emitter.fn, 0)
    if b is None:
        if name == "pos":
            return a
        negated = _checked(emitter, "sub", literal(emitter.fn, -1) if name == "invert" else zero, a)
        if name == "abs":
            return Scalar(int, (where(a.vec < 0, negated.vec, a.vec),), low=0)
        return negated
    if name in COMPARISONS:
        return Scalar(bool, (python_operator(name)(a.vec, b.vec),))
    if name in ("add", "sub", "mul"):
        return _checked(emitter, name, a, b)
    if name in ("floordiv", "mod"):
        return _divided(emitter, name, a, b)
    if name == "pow":
        return _int_power(emitter, a, b)
    if name in ("lshift", "rshift"):
        return _shifted(emitter, name, a, b)
    value = python_operator(name)(a.vec, b.vec)
    highs = [x.high for x in (a, b) if x.low >= 0]
    if name == "and" and highs:
        return Scalar(int, (value,), low=0, high=min(highs))
    if len(highs) == 2:
        return Scalar(int, (value,), low=0, high=2 ** max(highs).bit_length() - 1)
    return Scalar(int, (value,))


def _checked(emitter: Emitter, name: str, a: Scalar, b: Scalar) -> Scalar:
    """A sum, difference or product, checked for overflow unless its operands' bounds exclude it."""
    function = python_operator(name)
    corners = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = min(corners), max(corners)
    if low < MIN_INT or high > MAX_INT:
        emitter.guard(~_overflows(name, a.vec, b.vec))
    value = a.vec * b.vec if name == "mul" else emitter.linear(function, a.vec, b.vec)
    return Scalar(int, (value,), low=max(low, MIN_INT), high=min(high, MAX_INT))


def wrapping(emitter: Emitter, name: str, a: Scalar, b: Scalar) -> tuple[Scalar, Vec]:
    """The low 64 bits of `+`, `-`, `*`, `^` or `<<` of two ints, and whether others are lost."""
    if name == "lshift":
        emitter.guard(b.vec.view("uint64") < 64)
        result = a.vec << (b.vec & 63)
        return Scalar(int, (result,)), result >> (b.vec & 63) != a.vec
    is_lost = constant(emitter.fn, 0, "bool") if name == "xor" else _overflows(name, a.vec, b.vec)
    return Scalar(int, (python_operator(name)(a.vec, b.vec),)), is_lost


def _overflows(name: str, a: Vec, b: Vec) -> Vec:
    pair = a.fn.call("{i64, i1}", f"llvm.s{name}.with.overflow.i64", a, b, pure=True)
    return a.emit(f"extractvalue {{i64, i1}} {pair}, 1", "bool")


def _divided(emitter: Emitter, name: str, a: Scalar, b: Scalar) -> Scalar:
    emitter.guard(b.known != 0, "a division by zero")
    if b.low <= 0:
        emitter.guard(b.vec != 0)
        emitter.guard(a.low > MIN_INT or a.vec != MIN_INT)
    divide = remainder if name == "mod" else floor_quotient
    result = divide(a.vec, b.vec, is_natural=a.low >= 0 and b.low >= 0)
    if b.low < 0:
        return Scalar(int, (result,))
    if name == "mod":
        return Scalar(int, (result,), low=0, high=max(b.high - 1, 0))
    return Scalar(int, (result,), low=min(a.low, 0), high=max(a.high, 0))


def _is_a_power_of_two(x: Vec) -> bool:
    return x.ref.isdigit() and int(x.ref).bit_count() == 1 and int(x.ref) < limits(x.dtype)[1]


def floor_quotient(a: Vec, b: Vec, is_natural: bool = False) -> Vec:
    """`a // b` of two integers that are scalars. A zero divisor gives zero."""
    if _is_a_power_of_two(b):
        return a // int(b.ref)
    return (a.view("uint64") // b.view("uint64")).view("int64") if is_natural else a // b


def remainder(a: Vec, b: Vec, is_natural: bool = False) -> Vec:
    """`a % b`, likewise. One that wraps an index or a sum needs no division."""
    if _is_a_power_of_two(b):
        return a & int(b.ref) - 1
    unsigned = "u" + a.dtype.removeprefix("u")
    is_moderate = (b > 0) & (b <= limits(b.dtype)[1] // 2)
    dividend, divisor = a.view(unsigned), b.view(unsigned)
    result = Variable(at_most(dividend, dividend - divisor).view(a.dtype))
    with when(dividend >= where(is_moderate, divisor + divisor, 0)):
        result.value = where(b == 0, 0, a - floor_quotient(a, b, is_natural) * b)
    return result.value


def _shifted(emitter: Emitter, name: str, a: Scalar, b: Scalar) -> Scalar:
    emitter.guard((b.low >= 0 and b.high < 64) or b.vec.view("uint64") < 64)
    count, longest = b.vec & 63, max(min(b.high, 63), 0)
    if name == "rshift":
        shortest = min(max(b.low, 0), 63)
        bounds = min(a.low >> shortest, 0), max(a.high >> shortest, 0)
        return Scalar(int, (a.vec >> count,), low=bounds[0], high=bounds[1])
    low, high = min(a.low << longest, 0), max(a.high << longest, 0)
    if low < MIN_INT or high > MAX_INT:
        emitter.guard(a.vec << count >> count == a.vec)
    return Scalar(int, (a.vec << count,), low=max(low, MIN_INT), high=min(high, MAX_INT))


def _int_power(emitter: Emitter, a: Scalar, b: Scalar) -> Scalar:
    if b.known in (2, 3):
        square = _checked(emitter, "mul", a, a)
        return square if b.known == 2 else _checked(emitter, "mul", square, a)
    emitter.guard(b.low >= 0 or b.vec >= 0)
    base, exponent, result = Variable(a.vec), Variable(b.vec), Variable(emitter.word(1))
    with as_long_as(emitter.fn, lambda: exponent.value > 0), emitter.scope():
        factor = where(exponent.value & 1 != 0, base.value, 1)
        exponent.value = exponent.value >> 1
        next_base = where(exponent.value > 0, base.value, 1)
        emitter.guard(~_overflows("mul", result.value, factor))
        emitter.guard(~_overflows("mul", next_base, next_base))
        result.value, base.value = result.value * factor, next_base * next_base
    return Scalar(int, (result.value,))


def _float_arithmetic(emitter: Emitter, name: str, *operands: Scalar) -> Scalar:
    # Python compares an int with a float, and divides two ints, without rounding either first.
    if name in COMPARISONS or (name == "truediv" and float not in (x.type for x in operands)):
        for number in operands:
            _check_is_exact_as_float(emitter, number)
    values = [as_float(x, "float64") for x in operands]
    if name in ("truediv", "floordiv", "mod"):
        divisor = operands[1].known
        emitter.guard(values[1] != 0 if divisor is None else divisor != 0, "a division by zero")
    if name in ("floordiv", "mod"):
        body = body_of(np.floor_divide if name == "floordiv" else np.remainder)
        assert body is not None
        result = lane(body.function(*(x.spread(1) for x in values)), 0)
    elif name == "pow" and operands[1].known == 2:
        result = _squared(emitter, values[0])
    elif name == "pow":
        result = finite(emitter, libm("pow", *values))
    else:
        result = values[0] if name == "pos" else python_operator(name)(*values)
    return Scalar(bool if name in COMPARISONS else float, (result,))


def _squared(emitter: Emitter, x: Vec) -> Vec:
    """`x ** 2`. Python calls `pow`, which can differ from the product only near a tie."""
    product = x * x
    is_clear = fma(fma(x, x, -product), _POW_MARGIN, product) == product
    is_moderate = (product < _POW_BOUND) & ((product > 1 / _POW_BOUND) | (x == 0))
    result = Variable(product)
    with when(~(is_clear & is_moderate), rarely=True), emitter.scope():
        power = emitter.fn.call("double", LIBM + "pow", x, constant(x.fn, 2, "float64"))
        result.value = finite(emitter, Vec(x.fn, "float64", None, power))
    return result.value


def _complex_arithmetic(emitter: Emitter, name: str, *operands: Scalar) -> Scalar:
    pairs = [cast_scalar(emitter, x, np.dtype(complex)).parts for x in operands]
    is_real = [x.dtype.kind != "c" and _REALS_STAY_REAL for x in operands]
    (a, b), (c, d) = pairs[0], pairs[-1]
    if name == "abs":
        return Scalar(float, (finite(emitter, libm("hypot", a, b)),))
    if name in ("eq", "ne"):
        for number in operands:
            _check_is_exact_as_float(emitter, number)
        is_equal = (a == c) & (b == d)
        return Scalar(bool, (is_equal if name == "eq" else ~is_equal,))
    if name in ("pos", "neg"):
        return Scalar(complex, (a, b) if name == "pos" else (-a, -b))
    if name in ("add", "sub"):
        combine: Callable[[Any, Any], Vec] = getattr(operator, name)
        from_second = d if name == "add" else -d
        imaginary = b if is_real[1] else from_second if is_real[0] else combine(b, d)
        return Scalar(complex, (combine(a, c), imaginary))
    if name == "mul" and any(is_real):
        parts = a * c, (a * d if is_real[0] else b * c)
    elif name == "mul":
        parts = _complex_product(a, b, c, d)
    elif name == "pow" and operands[1].known == 2:
        one, zero = literal(emitter.fn, 1 + 0j).parts
        parts = _complex_product(one, zero, *_complex_product(a, b, a, b))
    elif name == "truediv" and not is_real[0]:
        parts = (a / c, b / c) if is_real[1] else _complex_quotient(a, b, c, d)
    else:
        raise Unsupported(f"{name} of Python's complex numbers")
    # A division by zero gives no finite result either.
    finite(emitter, abs(parts[0]) + abs(parts[1]))
    return Scalar(complex, parts)


def _complex_product(a: Vec, b: Vec, c: Vec, d: Vec) -> tuple[Vec, Vec]:
    return a * c - b * d, a * d + b * c


def _complex_quotient(a: Vec, b: Vec, c: Vec, d: Vec) -> tuple[Vec, Vec]:
    """Python divides by Smith's denominator, where NumPy multiplies by its reciprocal."""
    is_wide = abs(c) >= abs(d)
    larger, smaller = where(is_wide, c, d), where(is_wide, d, c)
    ratio = smaller / larger
    denominator = larger + smaller * ratio
    real = where(is_wide, a + b * ratio, a * ratio + b)
    imaginary = where(is_wide, b - a * ratio, b * ratio - a)
    return real / denominator, imaginary / denominator
