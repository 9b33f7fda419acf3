"""Python's built-in functions, and those of `math`."""

import cmath
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.codegen import operations
from ukernel.codegen.control import Variable, when
from ukernel.codegen.memory import Index
from ukernel.codegen.values import Vec, where
from ukernel.fusion.loops import scalars, text
from ukernel.fusion.loops.arrays import kernels, steps
from ukernel.fusion.loops.boundary import callbacks
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.joins import for_each_type, one_of
from ukernel.fusion.loops.values import (
    NONE,
    NUMPY_NUMBERS,
    AnyArray,
    Character,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    Scalar,
    Unsupported,
    described,
    literal,
    size_as_int,
)

# A sum of squares within these bounds has lost nothing to overflow or underflow.
_SQUARES_BOUND = 2.0**800
# Near overflow, `cmath.exp` has another formula.
_MAX_EXPONENT = 700
# The functions of `math` that only call C's, and those that have algorithms of their own.
_IN_LIBM = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh".split()  # noqa: SIM905
_ONLY_IN_PYTHON = "asinh acosh atanh erf erfc gamma lgamma exp2 cbrt".split()  # noqa: SIM905
_ONLY_IN_PYTHON += ["degrees", "radians", "fmod"]


def _on_numbers(function: Callable[..., LoopValue]) -> Callable[..., LoopValue]:
    """Let a function of scalars take mixed numbers, and refuse anything else."""

    @functools.wraps(function)
    def call(emitter: Emitter, /, *args: LoopValue) -> LoopValue:
        def of_one_type(*values: LoopValue) -> LoopValue:
            return function(emitter, *(scalars.as_scalar(x, "a number's function") for x in values))

        return for_each_type(emitter, of_one_type, *args)

    return call


def _float(emitter: Emitter, x: Scalar, /) -> Scalar:
    return Scalar(float, scalars.cast_scalar(emitter, x, np.dtype(float)).parts)


def _complex(emitter: Emitter, real: Scalar, imag: Scalar, /) -> Scalar:
    return Scalar(complex, (_float(emitter, real).vec, _float(emitter, imag).vec))


def _sqrt(emitter: Emitter, x: Scalar, /) -> Scalar:
    value = _float(emitter, x).vec
    emitter.guard(value >= 0)
    return Scalar(float, (operations.sqrt(value),))


def _rounding(how: Callable[[Vec], Vec]) -> Callable[..., LoopValue]:
    def to_an_int(emitter: Emitter, x: Scalar, /) -> Scalar:
        if x.type is int:
            return x
        if x.dtype.kind != "f":
            raise Unsupported(f"rounding {described(x)}")
        return Scalar(int, (scalars.truncated(emitter, how(x.vec), "int64"),))

    return _on_numbers(to_an_int)


def _numpy_scalar(kind: type) -> Callable[..., LoopValue]:
    def convert(emitter: Emitter, x: Scalar, /) -> Scalar:
        dtype = np.dtype(kind)
        if not x.is_python and x.dtype.kind in "iu" and dtype.kind in "iu":
            return Scalar(kind, (x.vec.wrap(dtype.name),))
        return scalars.cast_scalar(emitter, x, dtype)

    return _on_numbers(convert)


def _of_floats(function: Callable[..., Vec], count: int = 1) -> Callable[..., LoopValue]:
    """A function of `math`. It is left to Python unless its result is finite, or a bool."""

    def call(emitter: Emitter, /, *args: Scalar) -> Scalar:
        if len(args) != count:
            raise Unsupported("a function of math with these arguments")
        result = function(*(_float(emitter, x).vec for x in args))
        if result.dtype == "bool":
            return Scalar(bool, (result,))
        return Scalar(float, (scalars.finite(emitter, result),))

    return _on_numbers(call)


def _by_python(function: Callable[..., object], kind: type) -> Callable[..., LoopValue]:
    """A function of `math` whose result only Python's own has, so that it is called."""

    def call(emitter: Emitter, /, *args: LoopValue) -> Scalar:
        if not all(isinstance(x, Scalar | Mixed) for x in args):
            raise Unsupported(f"{function.__name__} of anything but numbers")
        return callbacks.number_from(emitter, Opaque(function), kind, args)

    return call


def _extreme(comparison: str) -> Callable[..., LoopValue]:
    """`min` or `max`, which give the first of their best arguments, with its own type."""

    def choose(emitter: Emitter, first: LoopValue, /, *others: LoopValue) -> LoopValue:
        best, *rest = (first, *others) if others else items_of(emitter, first) or [NONE]
        if best is NONE:
            raise Unsupported("min or max of nothing")
        for x in rest:
            is_better = scalars.truth(emitter, steps.operate(emitter, comparison, x, best))
            if isinstance(is_better, bool):
                best = x if is_better else best
                continue
            choice = one_of(emitter, [(is_better, x), (is_better, best)])
            if isinstance(x, Scalar) and isinstance(best, Scalar) and x.type is best.type is int:
                pick = min if comparison == "lt" else max
                assert isinstance(choice, Scalar)
                choice = replace(choice, low=pick(x.low, best.low), high=pick(x.high, best.high))
            best = choice
        return best

    return choose


def _hypot(emitter: Emitter, x: Scalar, y: Scalar, /) -> Scalar:
    """Python's own algorithm rounds correctly, but perhaps near a tie. There it is called."""
    floats = _float(emitter, x), _float(emitter, y)
    a, b = (abs(each.vec) for each in floats)
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    p, q = larger * larger, smaller * smaller
    total = p + q
    lost = (q - (total - p)) + operations.fma(larger, larger, -p)
    lost += operations.fma(smaller, smaller, -q)
    root = operations.sqrt(total)
    correction = (operations.fma(-root, root, total) + lost) / (2 * root)
    is_clear = root + correction * 0.9999 == root + correction * 1.0001
    is_moderate = (total < _SQUARES_BOUND) & (total > 1 / _SQUARES_BOUND)
    result = Variable(root + correction)
    with when(~(is_clear & is_moderate), rarely=True), emitter.scope():
        result.value = callbacks.number_from(emitter, Opaque(math.hypot), float, floats).vec
    return Scalar(float, (result.value,))


def _complex_exp(emitter: Emitter, z: Scalar, /) -> Scalar:
    real, imag = scalars.cast_scalar(emitter, z, np.dtype(complex)).parts
    emitter.guard((abs(real) < _MAX_EXPONENT) & (abs(imag) < math.inf))
    radius = scalars.libm("exp", real)
    return Scalar(complex, tuple(radius * scalars.libm(name, imag) for name in ("cos", "sin")))


def _round(emitter: Emitter, x: LoopValue, digits: LoopValue | None = None, /) -> LoopValue:
    if digits is None:
        return _rounding(operations.rint)(emitter, x)
    if not isinstance(x, Scalar) or x.dtype.kind != "f":
        raise Unsupported(f"rounding {described(x)} to some digits")
    return _by_python(round, x.type)(emitter, x, digits)


def _by_count(forms: Mapping[int, Callable[..., LoopValue]]) -> Callable[..., LoopValue]:
    """A function that has a form for each number of arguments."""

    def call(emitter: Emitter, /, *args: LoopValue) -> LoopValue:
        if len(args) not in forms:
            raise Unsupported(f"this function of {len(args)} arguments")
        return forms[len(args)](emitter, *args)

    return call


def _len(emitter: Emitter, x: LoopValue, /) -> Scalar:
    if text.is_text(x):
        return size_as_int(emitter.fn, text.length_of(emitter, x))
    length = x.shape[0] if isinstance(x, AnyArray) else len(items_of(emitter, x))
    return size_as_int(emitter.fn, length)


def _sum(emitter: Emitter, x: LoopValue, /) -> LoopValue:
    """The built-in `sum` of a vector, which adds in order."""
    if not isinstance(x, AnyArray) or len(x.shape) != 1 or x.dtype.kind not in "iuf":
        raise Unsupported(f"sum of {described(x)}")
    emitter.guard(x.shape[0] > 0, "the sum of no elements")  # which is the int 0
    emitter.charge(emitter.count_of(x.shape))
    total = Variable(scalars.cast_scalar(emitter, literal(emitter.fn, 0), x.dtype).vec)
    for position in kernels.counted(emitter, x.shape[0]):
        total.value += kernels.element(x, [position])[0]
    return Scalar(x.dtype.type, (total.value,))


def are_equal(emitter: Emitter, a: LoopValue, b: LoopValue) -> Vec:
    """`a == b` within a tuple, where Python takes a NaN to equal itself if it is one object."""
    if isinstance(a, Items) and isinstance(b, Items) and a.is_list == b.is_list:
        is_alike = scalars.as_bool(emitter, len(a.items) == len(b.items)).vec
        pairs = (are_equal(emitter, *pair) for pair in zip(a.items, b.items, strict=False))
        return functools.reduce(operator.and_, pairs, is_alike)
    emitter.guard(scalars.truth(emitter, steps.operate(emitter, "eq", a, a)))
    return scalars.as_bool(emitter, scalars.truth(emitter, steps.operate(emitter, "eq", a, b))).vec


def is_among(emitter: Emitter, x: LoopValue, container: LoopValue) -> Vec:
    """`x in container`."""
    if isinstance(x, Character) and text.is_text(container):
        return text.is_among(emitter, x, container)
    matches = (are_equal(emitter, x, each) for each in items_of(emitter, container))
    return functools.reduce(operator.or_, matches, literal(emitter.fn, False).vec)


def _float_of(emitter: Emitter, x: LoopValue, /) -> LoopValue:
    if isinstance(x, Opaque) and type(x.sample) is str and x.sample in ("inf", "-inf", "nan"):
        return literal(emitter.fn, float(emitter.inputs.pinned(x)))
    return _on_numbers(_float)(emitter, x)


def items_of(emitter: Emitter, x: LoopValue) -> Sequence[LoopValue]:
    """The items of a tuple or list."""
    x = emitter.inputs.items_of(x) if isinstance(x, Opaque) else x
    if not isinstance(x, Items):
        raise Unsupported(f"the items of {described(x)}")
    return x.items


def item_at(emitter: Emitter, items: Sequence[LoopValue], position: Index) -> LoopValue:
    """One of some items, by a position that is in range."""
    if isinstance(position, int):
        return items[position]
    return one_of(emitter, [(position == k, x) for k, x in enumerate(items)])


#: By Python's function.
PYTHON_FUNCTIONS: dict[Any, Callable[..., LoopValue]] = {
    len: _len,
    ord: text.code_of,
    min: _extreme("lt"),
    max: _extreme("gt"),
    abs: lambda emitter, x, /: steps.operate(emitter, "abs", x),
    pow: _by_count(
        {2: lambda emitter, x, y: steps.operate(emitter, "pow", x, y), 3: _by_python(pow, int)}
    ),
    divmod: lambda emitter, x, y, /: Items(
        tuple(steps.operate(emitter, name, x, y) for name in ("floordiv", "mod"))
    ),
    bool: lambda emitter, x, /: scalars.as_bool(emitter, scalars.truth(emitter, x)),
    int: _on_numbers(scalars.as_int),
    float: _float_of,
    sum: _sum,
    complex: _on_numbers(_complex),
    round: _round,
    math.floor: _rounding(operations.floor),
    math.ceil: _rounding(lambda x: -operations.floor(-x)),
    math.sqrt: _on_numbers(_sqrt),
    math.hypot: _by_count({2: _on_numbers(_hypot), 3: _by_python(math.hypot, float)}),
    cmath.exp: _on_numbers(_complex_exp),
    math.fabs: _of_floats(abs),
    math.copysign: _of_floats(operations.copysign, 2),
    math.isnan: _of_floats(operations.isnan),
    math.isinf: _of_floats(lambda x: abs(x) == math.inf),
    math.isfinite: _of_floats(lambda x: abs(x) < math.inf),
    **{getattr(math, x): _of_floats(functools.partial(scalars.libm, x)) for x in _IN_LIBM},
    **{
        getattr(math, x): _of_floats(functools.partial(scalars.libm, x), 2)
        for x in ("atan2", "pow")
    },
    **{getattr(math, x): _by_python(getattr(math, x), float) for x in _ONLY_IN_PYTHON},
    **{x: _by_python(x, int) for x in (math.gcd, math.isqrt, math.comb, math.factorial)},
    **{kind: _numpy_scalar(kind) for kind in NUMPY_NUMBERS},
}
