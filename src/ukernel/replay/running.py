"""The part of the fast path that replays a record: it makes the arrays, runs, and returns them."""

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.control import Variable, counting, when
from ukernel.codegen.memory import Index, Pointer, choose, stack, word
from ukernel.codegen.values import Vec, where
from ukernel.core.lists import MAX_AXES
from ukernel.replay import python
from ukernel.replay.python import Globals, item, owned, release
from ukernel.replay.records import ALLOCATED, Made, Replay
from ukernel.replay.walker import operand, words_at
from ukernel.runtime.fast_path import Record

_WORTH_RELEASING_THE_GIL = 500  # elements, as in NumPy
_MAX_SPARE_BYTES = 8 << 20
_FUNCTION, _TEMPLATE, _LABEL = map(Record._fields.index, ("function", "template", "label"))


def run(replay: Replay, out: Pointer) -> Pointer:
    """The call's result, or null with an exception set. A watcher's hooks may raise too."""
    fn = replay.words.fn
    hooks, null = replay.known["watcher"].pointer(), Pointer(fn, "null")
    is_watched, started, result = hooks.number() != 0, Variable(null), Variable(null)
    with when(is_watched, rarely=True):
        started.value = python.call(fn, "PyObject_CallNoArgs", item(hooks, 0))
    with when(~is_watched | (started.value.number() != 0)):
        result.value = _run_unwatched(replay, out)
    with when(is_watched, rarely=True):
        with when(result.value.number() != 0):
            pair = stack(fn, 16)
            pair.store(item(replay.record, _LABEL))
            (pair + 8).store(started.value)
            noted = python.call(fn, "PyObject_Vectorcall", item(hooks, 1), pair, "i64 2", null)
            release(choose(noted.number() == 0, result.value, noted))
            result.value = choose(noted.number() == 0, null, result.value)
        release(started.value)
    return result.value


def _run_unwatched(replay: Replay, out: Pointer) -> Pointer:
    fn, header, objects = replay.words.fn, replay.header, replay.objects
    null = Pointer(fn, "null")
    first_made = header.arguments + header.given_outputs
    first_view = first_made + header.new_outputs
    cursor, ok = Variable(replay.words + header.made), Variable(word(fn, 0) == 0)
    for k in counting(first_view + header.views, start=first_made):
        (objects + k * 8).store(null)
        with when(ok.value):
            (objects + k * 8).store(_make_array(replay, cursor))
            ok.value = objects.word(k) != 0

    result = Variable(null)
    with when(ok.value & (header.is_python != 0)):
        function, views = item(replay.record, _FUNCTION), objects + first_view * 8
        result.value = python.call(fn, "PyObject_Vectorcall", function, views, header.views, null)
        ok.value = result.value.number() != 0
    with when(ok.value & (header.is_python == 0)):
        ok.value = _run_the_body(replay)
    with when(ok.value & (first_view > header.arguments)):
        release(result.value)
        result.value = _outputs(replay, out)
    for k in counting(first_view + header.views, start=first_made):
        release(objects.pointer(k))
    return result.value


def _make_array(replay: Replay, cursor: Variable[Pointer]) -> Pointer:
    """The array that the `Made` at the cursor describes, or null. The cursor moves past it."""
    fn, made = replay.words.fn, Made(*words_at(cursor.value, Made._fields))
    null, sizes = Pointer(fn, "null"), stack(fn, 8 * 2 * MAX_AXES)
    operands = cursor.value + 8 * len(Made._fields)
    cursor.value = operands + made.ndim * 16
    for k in counting(made.ndim * 2):
        (sizes + k * 8).store(operand(replay.frame, operands.word(k)))
    in_the_call = replay.objects.pointer(where(made.base < 0, 0, made.base))
    base = choose(made.base < 0, item(replay.record, _TEMPLATE), in_the_call)
    array, is_view = Variable(owned(base)), made.base != ALLOCATED
    with when(~replay.known.is_type_of(base, "ndarray")):  # a number
        options = "i32 0", "i32 0", f"i32 {python.FORCE_CAST}", null
        dtype = owned(python.object_at(made.dtype))
        array.value = python.call(fn, "PyArray_FromAny", base, dtype, *options)
        release(base)
    owner = array.value
    with when((made.dtype != 0) & (owner.number() != 0)):
        array.value = python.call(
            fn,
            "PyArray_NewFromDescr",
            replay.known["ndarray"],
            owned(python.object_at(made.dtype)),
            made.ndim.wrap("int32"),
            sizes,
            choose(is_view, sizes + made.ndim * 8, null),
            choose(is_view, (owner + python.DATA).pointer(), null),
            (owner + python.FLAGS).load("int32") & python.WRITEABLE,
            null,
        )
        with when(array.value.number() != 0):
            with when(is_view):
                fn.call("i32", "PyArray_SetBaseObject", array.value, owned(owner))
            with when(~is_view):
                (replay.frame + made.slot * 8).store((array.value + python.DATA).word())
        release(owner)
    return array.value


def _run_the_body(replay: Replay) -> Vec:
    """Run the tape with its workspace. Returns false if it has set an exception."""
    fn, header = replay.words.fn, replay.header
    size, null = operand(replay.frame, header.workspace), Pointer(fn, "null")
    workspace, thread = Variable(null), Variable(null)
    with when(size != 0):
        workspace.value = _take_workspace(size + CACHE_LINE, replay.known)
    with when(workspace.value.number() != 0):
        data = (workspace.value + python.DATA).pointer()
        start = data + (-data.number() & (CACHE_LINE - 1))
        replay.frame.store(start)
        with when(replay.known["poison"].word() != 0, rarely=True):
            for offset in counting(size, step=8):
                (start + offset).store(word(fn, -1))
    ok = Variable((size == 0) | (workspace.value.number() != 0))
    with when(ok.value):
        releases_gil = operand(replay.frame, header.elements) > _WORTH_RELEASING_THE_GIL
        with when(releases_gil):
            thread.value = python.call(fn, "PyEval_SaveThread")
        ok.value = replay.walk(header.body, header.end)
        with when(releases_gil):
            fn.call("void", "PyEval_RestoreThread", thread.value)
        with when(size != 0):
            with when(size <= _MAX_SPARE_BYTES):
                workspace.value = _swap_with_the_spare(workspace.value, replay.known)
            release(workspace.value)
        with when(~ok.value, rarely=True):
            error = replay.known["IndexError"], replay.known["bad index"]
            fn.call("void", "PyErr_SetObject", *error)
    return ok.value


def _take_workspace(size: Vec, known: Globals) -> Pointer:
    """An array of at least so many bytes, or null. NumPy asks for huge pages for a large one.

    The last run's is used again: memory that is freed with an output may go back to the system,
    and every run would then fault on its pages.
    """
    fn, null = size.fn, Pointer(size.fn, "null")
    array, is_enough = Variable(_swap_with_the_spare(null, known)), Variable(word(fn, 0) != 0)
    with when((array.value.number() != 0) & (size > 0)):
        is_enough.value = (array.value + python.SHAPE).pointer().word() >= size
    with when(~is_enough.value):
        release(array.value)
        shape = stack(fn, 8)
        shape.store(size)
        kind = known["ndarray"], "i32 1", shape, f"i32 {python.BYTES}"
        array.value = python.call(fn, "PyArray_New", *kind, null, null, "i32 0", "i32 0", null)
    return array.value


def _swap_with_the_spare(array: Pointer, known: Globals) -> Pointer:
    fn, spare = array.fn, known["spare"]
    return Pointer(fn, fn.emit(f"atomicrmw xchg ptr {spare.ref}, ptr {array.ref} acq_rel"))


def _outputs(replay: Replay, out: Pointer) -> Pointer:
    """What the call returns: one array, or a tuple."""
    fn, header = out.fn, replay.header
    count = header.given_outputs + header.new_outputs

    def output(k: Index) -> Pointer:
        array = Variable(owned(replay.objects.pointer(header.arguments + k)))
        with when((header.returns_scalars != 0) & (header.given_outputs == 0)):
            array.value = python.call(fn, "PyArray_Return", array.value)
        return array.value

    result = Variable(out)
    with when(count == 1):
        result.value = output(0)
    with when(header.given_outputs > 1):
        owned(out)
    with when(header.new_outputs > 1):
        result.value = python.call(fn, "PyTuple_New", count)
        for k in counting(where(result.value.number() != 0, count, 0)):
            fn.call("i32", "PyTuple_SetItem", result.value, k, output(k))
    return result.value
