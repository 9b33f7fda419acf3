"""Python's built-in functions, `math`, and the things that a `for` iterates over.

An iterable is held as a tuple that describes it, such as `("range", 0, n, 1)`, with a count of the
items taken. So it can pass through a side exit, where `remaining` makes a real iterator of it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ukernel.codegen import operations
from ukernel.codegen.control import Variable
from ukernel.codegen.memory import Index
from ukernel.codegen.values import Vec, where
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import indexing, kernels, steps
from ukernel.fusion.loops.boundary import callbacks
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.joins import for_each_type, one_of
from ukernel.fusion.loops.values import (
    NONE,
    NUMPY_NUMBERS,
    AnyArray,
    ArrayView,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    Scalar,
    SliceOf,
    Unsupported,
    described,
    literal,
    size_as_int,
)
from ukernel.replay import python

# A range's bounds are within this, so that its length and its items cannot overflow.
_MAX_BOUND = 2**60
# The functions of `math` that only call C's, and those that have algorithms of their own.
_IN_LIBM = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh".split()  # noqa: SIM905
_ONLY_IN_PYTHON = "hypot asinh acosh atanh erf erfc gamma lgamma exp2 cbrt".split()  # noqa: SIM905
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


def _len(emitter: Emitter, x: LoopValue, /) -> Scalar:
    if is_bytes(x):
        return size_as_int(emitter.fn, bytes_as_array(emitter, x).shape[0])
    length = x.shape[0] if isinstance(x, AnyArray) else len(items_of(emitter, x))
    return size_as_int(emitter.fn, length)


def is_bytes(x: LoopValue) -> bool:
    """Whether a value is a `bytes` object."""
    return isinstance(x, Opaque) and type(x.sample) is bytes


def bytes_as_array(emitter: Emitter, x: Any) -> ArrayView:
    """The contents of a `bytes` object. Python gives its items as ints."""
    owner = emitter.address_of(x)
    shape, data = (python.length(owner),), python.contents(owner)
    return ArrayView(np.dtype(np.uint8), shape, (0,), (1,), data, owner, 0, 1, frozenset(), True)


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
    min: _extreme("lt"),
    max: _extreme("gt"),
    abs: lambda emitter, x, /: steps.operate(emitter, "abs", x),
    pow: lambda emitter, x, y, /: steps.operate(emitter, "pow", x, y),
    divmod: lambda emitter, x, y, /: Items(
        tuple(steps.operate(emitter, name, x, y) for name in ("floordiv", "mod"))
    ),
    bool: lambda emitter, x, /: scalars.as_bool(emitter, scalars.truth(emitter, x)),
    int: _on_numbers(scalars.as_int),
    float: _float_of,
    sum: _sum,
    complex: _on_numbers(_complex),
    round: _rounding(operations.rint),
    math.floor: _rounding(operations.floor),
    math.ceil: _rounding(lambda x: -operations.floor(-x)),
    math.sqrt: _on_numbers(_sqrt),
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


def remaining(description: Any, taken: int) -> Iterable[Any]:
    """The items of a described iterable, after the first few."""
    if isinstance(description, np.ndarray):
        return description[taken:]
    kind, *parts = description
    if kind == "range":
        return range(*parts)[taken:]
    if kind == "enumerate":
        return enumerate(remaining(parts[0], taken), parts[1] + taken)
    if kind == "zip":
        return zip(*(remaining(part, taken) for part in parts), strict=False)
    return itertools.islice(parts[0], taken, None)


def described_iterable(emitter: Emitter, x: LoopValue) -> LoopValue:
    """The description of a value that is iterated over."""
    if isinstance(x, AnyArray):
        return kernels.materialized(emitter, x)  # type: ignore[no-any-return]
    if isinstance(x, Opaque) and type(x.sample) is range:
        bounds = (emitter.inputs.read(x, f".{name}") for name in ("start", "stop", "step"))
        return described_range(emitter, *bounds)
    # A list from outside stays itself, since Python may add to it after a side exit.
    return Items((Opaque("items"), kernels.materialized(emitter, x)))


def described_range(emitter: Emitter, *args: LoopValue) -> Items:
    """The description of `range(*args)`."""
    if not 1 <= len(args) <= 3:
        raise Unsupported("range with these arguments")
    zero, one = literal(emitter.fn, 0), literal(emitter.fn, 1)
    bounds = ((zero, *args, one), (*args, one), args)[len(args) - 1]
    return Items((Opaque("range"), *(scalars.as_index(emitter, x) for x in bounds)))


def described_reversal(emitter: Emitter, description: LoopValue) -> LoopValue:
    """The description of the same items in the opposite order."""
    if isinstance(description, ArrayView):
        return indexing.view(emitter, description, [SliceOf(NONE, NONE, literal(emitter.fn, -1))])
    head, *parts = items_of(emitter, description)
    if emitter.inputs.pinned(head) == "items":
        if not isinstance(parts[0], Items):
            raise Unsupported(f"reversing {described(parts[0])}")
        return Items((head, Items(parts[0].items[::-1])))
    if emitter.inputs.pinned(head) != "range":
        raise Unsupported("reversing an iterator")
    calculate = functools.partial(steps.operate, emitter)
    start, stop, step = parts
    if not (isinstance(step, Scalar) and step.known in (1, -1)):
        count = size_as_int(emitter.fn, iteration(emitter, description).length, 2 * _MAX_BOUND)
        stop = calculate("add", start, calculate("mul", count, step))
    ends = calculate("sub", stop, step), calculate("sub", start, step)
    return Items((head, *ends, calculate("neg", step)))


class Iteration(NamedTuple):
    """The number of an iterable's items, and the function that gives the one at a position."""

    length: Index
    item: Callable[[Vec], LoopValue]


def iteration(emitter: Emitter, description: LoopValue) -> Iteration:
    """How to iterate over what has been described."""
    if isinstance(description, ArrayView):
        return Iteration(description.shape[0], functools.partial(_row, emitter, description))
    head, *parts = items_of(emitter, description)
    kind = emitter.inputs.pinned(head)
    if kind == "range":
        return _over_a_range(emitter, *(_bounded(emitter, x) for x in parts))
    if kind == "enumerate":
        inner, start = iteration(emitter, parts[0]), _bounded(emitter, parts[1])

        def numbered(position: Vec) -> Items:
            value = emitter.linear(operator.add, start.vec, position)
            number = Scalar(int, (value,), low=start.low, high=4 * _MAX_BOUND)
            return Items((number, inner.item(position)))

        return Iteration(inner.length, numbered)
    if kind == "zip":
        each = [iteration(emitter, part) for part in parts]
        count = functools.reduce(operations.at_most, (emitter.word(x.length) for x in each))
        return Iteration(count, lambda position: Items(tuple(x.item(position) for x in each)))
    if is_bytes(parts[0]):
        data = bytes_as_array(emitter, parts[0])
        return Iteration(data.shape[0], lambda k: scalars.as_index(emitter, _row(emitter, data, k)))
    if not (items := items_of(emitter, parts[0])):
        raise Unsupported("a loop over an empty tuple or list")
    return Iteration(len(items), functools.partial(item_at, emitter, items))


def _row(emitter: Emitter, x: ArrayView, position: Vec) -> LoopValue:
    return indexing.get_item(emitter, x, [size_as_int(emitter.fn, position)])


def _bounded(emitter: Emitter, value: LoopValue) -> Scalar:
    x = scalars.as_index(emitter, value)
    if max(-x.low, x.high) > _MAX_BOUND:
        emitter.guard((x.vec + _MAX_BOUND).view("uint64") <= 2 * _MAX_BOUND)
    return replace(x, low=max(x.low, -_MAX_BOUND), high=min(x.high, _MAX_BOUND))


def _over_a_range(emitter: Emitter, start: Scalar, stop: Scalar, step: Scalar) -> Iteration:
    emitter.guard(step.vec != 0 if step.known is None else step.known != 0, "a step of 0")
    if step.low >= 0:
        span, low, high = stop.vec - start.vec, start.low, stop.high - 1
    elif step.high <= 0:
        span, low, high = start.vec - stop.vec, stop.low + 1, start.high
    else:
        span = where(step.vec > 0, stop.vec - start.vec, start.vec - stop.vec)
        low, high = -_MAX_BOUND, _MAX_BOUND
    count = operations.at_least(span, 0)
    if step.known not in (1, -1):
        count = scalars.floor_quotient(count + abs(step.vec) - 1, abs(step.vec), is_natural=True)

    def item(position: Vec) -> Scalar:
        value = emitter.linear(lambda k, first, by: first + k * by, position, start.vec, step.vec)
        return Scalar(int, (value,), low=low, high=max(high, low))

    return Iteration(count, item)
