"""The fast path: a `METH_FASTCALL` function that replays whichever record fits its arguments.

It hands every other call to Python, which checks it fully and may add a record. `matching.py`
decides whether a record fits, and `running.py` replays it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import NamedTuple, cast

from ukernel.codegen.control import Variable, counting, give_back, when
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.toolchain import can_run_code
from ukernel.codegen.values import Vec, where
from ukernel.process.lock import built_once
from ukernel.replay import matching, python, running, walker
from ukernel.replay.python import Globals, item, length
from ukernel.replay.records import MAX_ARRAYS, NO_WINDOW, Header, Replay
from ukernel.runtime.fast_path import Record, Run

_RECORDS_KEPT = 64
_MISSES_PER_REPLACEMENT = 32
_SLOTS_ON_THE_STACK = 2048  # the caller's thread may have as little as 64 KB
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x02
_DOC = b"run(*inputs, out=None, window=None)\n--\n\nSee help(ukernel.Kernel)."


class Entry:
    """The records of one kernel or operator, and the functions that replay them."""

    def __init__(self) -> None:
        self._permanent: tuple[Record, ...] = ()
        self._recent: tuple[Record, ...] = ()
        # Both, as a tuple in a list, so that generated code takes them all with one safe read.
        self._records: list[tuple[Record, ...]] = [()]
        self._misses = 0
        #: `attempt(*inputs, out=None, window=None)` runs and returns the output, or returns None.
        self.attempt = self.function(None)

    def function(self, on_miss: Run | None) -> Run:
        """`run(*inputs, out=None, window=None)`, which calls `on_miss` where no record fits."""
        return _bind()(_Binding(on_miss, self._records, python.GLOBALS))

    def has_room(self) -> bool:
        """Whether a call that missed should be recorded. Once there are too many, few should."""
        self._misses += 1
        return len(self._recent) < _RECORDS_KEPT or self._misses % _MISSES_PER_REPLACEMENT == 0

    def add(self, record: Record) -> bool:
        """Try this record before the other recent ones. Returns whether it is new."""
        known = self._recent
        others = [other for other in known if other[:2] != record[:2]]
        self._recent = record, *others[: _RECORDS_KEPT - 1]
        self._records[0] = self._permanent + self._recent
        return len(others) == len(known)

    def add_permanent(self, *records: Record) -> None:
        """Keep these records for good, and try them first."""
        self._permanent += records
        self._records[0] = self._permanent + self._recent


@built_once
def is_available() -> bool:
    """Whether the fast path can be used in this process."""
    return sys.implementation.name == "cpython" and can_run_code() and python.layout_is_as_assumed()


class _Binding(NamedTuple):
    """The `self` of a generated function."""

    on_miss: Run | None
    records: list[tuple[Record, ...]]
    globals: bytes

    def __reduce__(self) -> str | tuple[object, ...]:
        """Python pickles the function as an attribute of this, so it stands for the kernel."""
        return cast("MethodType", self.on_miss).__self__.__reduce__()


_ON_MISS, _RECORDS, _GLOBALS = range(len(_Binding._fields))


def functions(target: Target) -> list[Function]:
    """The fast path, with the interpreter of tapes."""
    return [_run(target), _try_records(target), *walker.functions(target)]


@built_once
def program() -> Program:
    """Those functions for this process."""
    return python.program(*functions(python.baseline()))


@built_once
def _bind() -> Callable[[object], Run]:
    return python.builtin(b"run", program().address(), _METH_FASTCALL | _METH_KEYWORDS, _DOC)


def _run(target: Target) -> Function:
    """It is apart from `try_records`, whose large frame must be gone when Python takes over."""
    fn = Function(target, "run", "ptr", "ptr", "i64", "ptr", returns="ptr")
    binding, arguments, _, keywords = pointer_parameters(fn, 4)
    call = arguments, Vec(fn, "int64", None, "%p2"), keywords
    result = python.call(fn, "try_records", binding, *call)
    with when(result.number() != binding.number()):
        give_back(fn, result)
    on_miss = item(binding, _ON_MISS)
    with when(Globals(item(binding, _GLOBALS)).is_(on_miss, "None")):
        give_back(fn, python.owned(on_miss))
    give_back(fn, python.call(fn, "PyObject_Vectorcall", on_miss, *call))
    return fn


def _try_records(target: Target) -> Function:
    """It returns the binding itself if no record fits."""
    fn = Function(target, "try_records", "ptr", "ptr", "i64", "ptr", returns="ptr")
    binding, arguments, _, keywords = pointer_parameters(fn, 4)
    count, known = Vec(fn, "int64", None, "%p2"), Globals(item(binding, _GLOBALS))
    objects, small_frame = stack(fn, 8 * 2 * MAX_ARRAYS), stack(fn, 8 * _SLOTS_ON_THE_STACK)

    def decline_if(condition: Vec) -> None:
        with when(condition):
            give_back(fn, binding)

    out, window = _keyword_values(keywords, arguments + count * 8, known, decline_if)
    outputs = Variable(where(out.number() != 0, word(fn, 1), 0))
    has_several = Variable(word(fn, 0) != 0)
    with when(out.number() != 0), when(known.is_type_of(out, "tuple")):
        outputs.value, has_several.value = length(out), word(fn, 0) == 0
        decline_if(outputs.value == 0)
    decline_if(count + outputs.value > MAX_ARRAYS)
    for k in counting(count):
        (objects + k * 8).store(arguments.pointer(k))
    for k in counting(outputs.value):
        (objects + (count + k) * 8).store(out)
        with when(has_several.value):
            (objects + (count + k) * 8).store(item(out, k))

    bounds, window_axes = Variable(Pointer(fn, "null")), Variable(word(fn, NO_WINDOW))
    with when(window.number() != 0):
        bounds.value = _words_of(window, known, decline_if)
        window_axes.value = length(bounds.value) >> 4  # two words for each axis

    result = Variable(binding)
    records = python.call(fn, "PySequence_GetItem", item(binding, _RECORDS), "i64 0")
    for index in counting(length(records)):
        record = item(records, index)
        words = python.contents(item(record, 0))
        header = Header(*walker.words_at(words, Header._fields))
        is_alike = (header.arguments == count) & (header.given_outputs == outputs.value)
        with when(is_alike & (header.window_axes == window_axes.value)):
            with _frame(header.slots, small_frame) as frame:
                for k in counting(window_axes.value * 2):
                    bound = python.contents(bounds.value).word(k)
                    (frame + (header.window_slot + k) * 8).store(bound)
                replay = Replay(record, words, header, objects, frame, known)
                with when(matching.fits(replay)):
                    result.value = running.run(replay, out)
            with when(result.value.number() != binding.number()):
                _release(records, bounds.value)
                give_back(fn, result.value)
    _release(records, bounds.value)
    give_back(fn, binding)
    return fn


@contextlib.contextmanager
def _frame(slots: Vec, small_frame: Pointer) -> Iterator[Pointer]:
    """Room for a tape's slots. The code inside is skipped if there is no memory for them."""
    fn, frame, is_large = slots.fn, Variable(small_frame), slots > _SLOTS_ON_THE_STACK
    with when(is_large, rarely=True):
        frame.value = python.call(fn, "PyMem_Malloc", slots * 8)
    with when(frame.value.number() != 0):
        yield frame.value
    with when(is_large, rarely=True):
        fn.call("void", "PyMem_Free", frame.value)


def _keyword_values(
    names: Pointer, values: Pointer, known: Globals, decline_if: Callable[[Vec], None]
) -> tuple[Pointer, Pointer]:
    """The values of `out` and `window`. Each is null if it is left out, or is `None`."""
    null = Pointer(names.fn, "null")
    out, window = Variable(null), Variable(null)
    with when(names.number() != 0):
        for k in counting(length(names)):
            is_out, is_window = (known.is_(item(names, k), name) for name in ("out", "window"))
            decline_if(~(is_out | is_window))
            value = choose(known.is_(values.pointer(k), "None"), null, values.pointer(k))
            out.value = choose(is_out, value, out.value)
            window.value = choose(is_window, value, window.value)
    return out.value, window.value


def _words_of(window: Pointer, known: Globals, decline_if: Callable[[Vec], None]) -> Pointer:
    """A new reference to the bytes in which a `Window` keeps its bounds."""
    fn = window.fn
    decline_if(~known.is_type_of(window, "Window"))
    words = python.call(fn, "PyObject_GetAttr", window, known["words"])
    with when(words.number() == 0):
        fn.call("void", "PyErr_Clear")
    decline_if(words.number() == 0)
    return words


def _release(records: Pointer, bounds: Pointer) -> None:
    python.release(records)
    with when(bounds.number() != 0):
        python.release(bounds)
