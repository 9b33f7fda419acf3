"""Functions that native code calls through Python, so that the loop around them still compiles.

They keep their own results and their own speed. Each is known to change none of its arguments, and
to keep none. If a call raises, Python makes it again, from the user's line.
"""

import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ukernel.codegen.control import when
from ukernel.codegen.memory import Index, Pointer, stack
from ukernel.codegen.values import Vec
from ukernel.fusion.loops.arrays import creation, kernels
from ukernel.fusion.loops.emitter import CALLBACK_ERROR, Emitter
from ukernel.fusion.loops.joins import with_type
from ukernel.fusion.loops.simplifying import DRAWS
from ukernel.fusion.loops.values import (
    LARGE,
    NONE,
    NUMPY_NUMBERS,
    ArrayView,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    Scalar,
    Unsupported,
    arrays_within,
    is_none,
    part_dtype,
    random_generators,
)
from ukernel.replay import python

Keywords = Mapping[str, LoopValue]

#: NumPy's functions, each with the position of the argument whose shape its result has, if any.
IN_NUMPY: dict[object, int | None] = {
    **dict.fromkeys([np.median, np.nanmedian, np.percentile, np.quantile, np.linalg.det]),
    **dict.fromkeys([np.sort, np.argsort, np.interp, np.linalg.inv, np.linalg.cholesky], 0),
    **dict.fromkeys([np.searchsorted, np.linalg.solve], 1),
}
# A call takes at least as long as so many elements do.
_WORK_PER_CALL = 64


def in_numpy(
    emitter: Emitter, function: Callable[..., object], args: Sequence[LoopValue], keywords: Keywords
) -> LoopValue:
    """A call of one of the functions `IN_NUMPY`."""
    if emitter.large < LARGE:
        raise Unsupported(f"{function.__name__} outside a loop, where it would gain nothing")
    if any(list(x.order) != sorted(x.order) for x in args if hasattr(x, "order")):
        raise Unsupported(f"{function.__name__} of an array that is not in C order")
    like = IN_NUMPY[function]
    shape = getattr(args[like], "shape", ()) if like is not None and like < len(args) else ()
    return _like_a_trial(emitter, Opaque(function), function, args, keywords, shape)


def is_a_draw(callee: Opaque) -> bool:
    """Whether a function is a method of a random generator's that native code can call."""
    is_of_a_generator = type(getattr(callee.sample, "__self__", None)) in random_generators()
    return is_of_a_generator and callee.sample.__name__ in DRAWS


def draw(
    emitter: Emitter, method: Opaque, args: Sequence[LoopValue], keywords: Keywords
) -> LoopValue:
    """A random draw, which counts as a store. The code serves any generator of the same class."""
    emitter.inputs.read(method, ".__self__")
    name = emitter.inputs.pinned(emitter.inputs.read(method, ".__name__"))
    kind, position = type(method.sample.__self__), DRAWS[name]
    size = keywords.get("size", NONE)
    if kind is not random.Random and position is None and args:
        size = Items(tuple(args))
    elif kind is not random.Random and position is not None and position < len(args):
        size = args[position]
    sizes = [] if is_none(size) else creation.sizes_of(emitter, size)
    shape = [creation.as_length(emitter, each) for each in sizes]
    if name != "choice" and any(hasattr(x, "shape") for x in (*args, *keywords.values())):
        raise Unsupported(f"{name} with an array among its arguments")
    spare = np.random.default_rng(0) if kind.__name__ == "Generator" else kind(0)
    result = _like_a_trial(emitter, method, getattr(spare, name), args, keywords, shape)
    emitter.before_store(None)
    return result


def _like_a_trial(
    emitter: Emitter,
    callee: Opaque,
    twin: Callable[..., object],
    args: Sequence[LoopValue],
    keywords: Keywords,
    shape: Sequence[Index],
) -> LoopValue:
    """A call whose result has this shape, and the type that its `twin` gives on made-up data."""
    given = [
        with_type(emitter, x, x.types[-1]) if isinstance(x, Mixed) else x
        for x in kernels.materialized(emitter, Items((*args, *keywords.values()))).items
    ]
    samples = [_made_up(emitter, x, position) for position, x in enumerate(given)]
    # An option such as an axis decides the result's type, so a constant stays as it is.
    named = {
        name: sample if getattr(x, "known", None) is None else emitter.inputs.pinned(x)
        for (name, x), sample in zip(keywords.items(), samples[len(args) :], strict=True)
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            trial = twin(*samples[: len(args)], **named)
    except (TypeError, ValueError, IndexError, ArithmeticError):
        trial = None
    is_an_array = type(trial) is np.ndarray
    dtype, rank = np.asarray(trial).dtype, np.asarray(trial).ndim
    fits = rank == len(shape) and is_an_array == bool(shape)
    if not (fits and dtype.kind in "iuf" and dtype.type in NUMPY_NUMBERS):
        raise Unsupported(f"{twin.__name__} with these arguments")
    if not is_an_array:
        return number_from(emitter, callee, type(trial), given, tuple(keywords))
    out = creation.new_array(emitter, dtype, shape)
    python.release(_call(emitter, callee, np.ndarray, given, tuple(keywords), out))
    return out


def _made_up(emitter: Emitter, value: LoopValue, position: int) -> object:
    """An argument of the same type that any of these functions takes. Later ints are larger."""
    if isinstance(value, Items):
        return tuple(_made_up(emitter, x, position) for x in value.items)
    if isinstance(value, ArrayView):
        return np.ones((1,) * len(value.shape), value.dtype)
    if isinstance(value, Scalar):
        return value.type(position + 1 if value.dtype.kind in "iu" else 1)
    constant = emitter.inputs.pinned(value)
    if not (constant is None or isinstance(constant, str | type | np.dtype)):
        raise Unsupported(f"an argument that is a {type(constant).__name__}")
    return constant


def number_from(
    emitter: Emitter,
    callee: Opaque,
    kind: type,
    args: Sequence[LoopValue],
    names: tuple[str, ...] = (),
) -> Scalar:
    """A call that gives a real number of this type. The last of `args` have the `names`."""
    fn, result = emitter.fn, _call(emitter, callee, kind, args, names)
    if kind is not int:
        value = (result + object.__basicsize__).load(part_dtype(np.dtype(kind)))
        python.release(result)
        return Scalar(kind, (value,))
    overflow = stack(fn, 8)
    value = Vec(fn, "int64", None, fn.call("i64", "PyLong_AsLongLongAndOverflow", result, overflow))
    python.release(result)
    emitter.guard(overflow.load("int32") == 0)
    return Scalar(int, (value,))


def _call(
    emitter: Emitter,
    callee: Opaque,
    kind: type,
    args: Sequence[LoopValue],
    names: tuple[str, ...],
    *out: ArrayView,
) -> Pointer:
    """A new reference to a call's result, of this type. An array is also copied to `out`."""
    sizes = (emitter.count_of(x.shape) for x in arrays_within(*args, *out))
    emitter.charge(sum(sizes, _WORK_PER_CALL))
    borrowed = (_borrowed(emitter, x, is_writeable=x in out) for x in (*args, *out))
    fn, address_of = emitter.fn, emitter.address_of
    result = python.call(
        fn,
        "call_back",
        address_of(callee),
        emitter.writer.written(Items(tuple(borrowed))),
        emitter.word(len(args) - len(names)),
        address_of(Opaque(names)) if names else Pointer(fn, "null"),
        address_of(Opaque(kind)),
        emitter.constants_at,
    )
    with when(result.number() == 0, rarely=True):
        fn.call("void", "keep_exception", emitter.slot_of(CALLBACK_ERROR))
    emitter.guard(result.number() != 0)
    return result


def _borrowed(emitter: Emitter, value: LoopValue, is_writeable: bool) -> LoopValue:
    """A value whose arrays are views that own nothing, and last only for one call."""
    if isinstance(value, Items):
        return replace(value, items=tuple(_borrowed(emitter, x, is_writeable) for x in value.items))
    if not isinstance(value, ArrayView):
        return value
    nobody = emitter.address_of(NONE)
    return replace(value, base=nobody, buffer=0, is_view=1, is_writeable=is_writeable)
