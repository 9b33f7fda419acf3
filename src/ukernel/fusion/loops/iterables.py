"""The things that a `for` iterates over.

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
from ukernel.codegen.memory import Index
from ukernel.codegen.values import Vec, where
from ukernel.fusion.loops import scalars, text
from ukernel.fusion.loops.arrays import creation, indexing, kernels, steps
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.python_calls import item_at, items_of
from ukernel.fusion.loops.values import (
    NONE,
    AnyArray,
    ArrayView,
    Items,
    LoopValue,
    Opaque,
    Scalar,
    SliceOf,
    Unsupported,
    described,
    literal,
    size_as_int,
)

# A range's bounds are within this, so that its length and its items cannot overflow.
_MAX_BOUND = 2**60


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
    if kind == "product":
        return _rest_of_a_product([range(*part[1:]) for part in parts], taken)
    return itertools.islice(parts[0], taken, None)


def _rest_of_a_product(ranges: Sequence[range], taken: int) -> Iterable[tuple[int, ...]]:
    first, *others = ranges
    if not others:
        return zip(first[taken:], strict=True)
    row, within = divmod(taken, max(math.prod(map(len, others)), 1))
    ends = _rest_of_a_product(others, within)
    begun = ((x, *end) for x in first[row : row + 1] for end in ends)
    return itertools.chain(begun, itertools.product(first[row + 1 :], *others))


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


def described_product(emitter: Emitter, descriptions: Sequence[LoopValue]) -> Items:
    """The description of `itertools.product`, of some described ranges."""
    heads = (x.items[0] if isinstance(x, Items) else NONE for x in descriptions)
    if not descriptions or any(emitter.inputs.pinned(x) != "range" for x in heads):
        raise Unsupported("a product of anything but ranges")
    return Items((Opaque("product"), *descriptions))


def described_indices(emitter: Emitter, *args: LoopValue) -> Items:
    """The description of `np.ndindex(*args)`."""
    is_a_shape = len(args) == 1 and isinstance(args[0], Items) and not args[0].is_list
    sizes = creation.sizes_of(emitter, args[0] if is_a_shape else Items(args))
    for size in sizes:
        creation.as_length(emitter, size)
    return described_product(emitter, [described_range(emitter, size) for size in sizes])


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
    if kind == "product":
        return _over_a_product(emitter, [iteration(emitter, part) for part in parts])
    if text.is_text(parts[0]):
        item = functools.partial(text.item_at, emitter, parts[0])
        return Iteration(text.length_of(emitter, parts[0]), item)
    if not (items := items_of(emitter, parts[0])):
        raise Unsupported("a loop over an empty tuple or list")
    return Iteration(len(items), functools.partial(item_at, emitter, items))


def _over_a_product(emitter: Emitter, factors: Sequence[Iteration]) -> Iteration:
    lengths = [size_as_int(emitter.fn, x.length, 2 * _MAX_BOUND) for x in factors]
    total = functools.reduce(functools.partial(scalars.python_arithmetic, emitter, "mul"), lengths)

    def item(position: Vec) -> Items:
        later: list[LoopValue] = []
        for factor, length in zip(factors[:0:-1], lengths[:0:-1], strict=True):
            row = scalars.floor_quotient(position, length.vec, is_natural=True)
            later.insert(0, factor.item(position - row * length.vec))
            position = row
        return Items((factors[0].item(position), *later))

    return Iteration(total.vec, item)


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
