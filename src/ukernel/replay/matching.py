"""The part of the fast path that decides whether a record fits a call, and fills the frame."""

from typing import NamedTuple

from ukernel.codegen.control import Variable, counting, when
from ukernel.codegen.memory import Pointer, stack, word
from ukernel.codegen.values import Vec, where
from ukernel.replay import python
from ukernel.replay.records import MAX_ARRAYS, Expected, Header, Replay
from ukernel.replay.walker import words_at


class _Extent(NamedTuple):
    """An array's address, and the bounds of its bytes. All are 0 for a number or an empty array."""

    address: Vec
    low: Vec
    high: Vec


_EXTENT_BYTES = 8 * len(_Extent._fields)


def fits(replay: Replay) -> Vec:
    """Whether the arguments are as the record expects, and pass its guards."""
    fn, header = replay.words.fn, replay.header
    numbers, extents = stack(fn, 8 * MAX_ARRAYS), stack(fn, _EXTENT_BYTES * MAX_ARRAYS)
    total, ok = header.arguments + header.given_outputs, Variable(word(fn, 0) == 0)

    def expected_at(position: Vec) -> Expected[Vec]:
        offset = position * (8 * len(Expected._fields)) + 8 * len(Header._fields)
        return Expected(*words_at(replay.words + offset, Expected._fields))

    def extent_at(position: Vec) -> _Extent:
        return _Extent(*words_at(extents + position * _EXTENT_BYTES, _Extent._fields))

    for k in counting(total):
        value, expected = replay.objects.pointer(k), expected_at(k)
        slots, extent = replay.frame + expected.slot * 8, extents + k * _EXTENT_BYTES
        ok.value &= (value + python.TYPE).word() == expected.type
        _store(_Extent(*[word(fn, 0)] * 3), extent)
        with when(ok.value & (expected.dtype == 0)):
            ok.value = _load_array(value, expected, slots, extent)
        with when(ok.value & (expected.dtype != 0)):
            ok.value = _load_number(value, expected, numbers + k * 8)
            slots.store(numbers + k * 8)

    # An output must be apart from every array before it, or be one that the record lets it be.
    for k in counting(where(ok.value, total, 0), start=header.arguments):
        output = extent_at(k)
        for position in counting(k):
            other = extent_at(position)
            may_be = ((expected_at(position).may_be >> (k - header.arguments)) & 1) != 0
            is_apart = (other.high <= output.low) | (output.high <= other.low)
            ok.value &= is_apart | (may_be & (other.address == output.address))
    with when(ok.value):
        ok.value = replay.walk(header.prologue, header.body)
    return ok.value


def _load_array(array: Pointer, expected: Expected[Vec], slots: Pointer, extent: Pointer) -> Vec:
    """Store an array's address, shape and strides in `slots`, and its `_Extent` at `extent`."""
    dtype, flags = (array + python.DTYPE).pointer(), _int32(array + python.FLAGS)
    ok: Vec = (
        ((dtype + python.SCALAR_TYPE).word() == expected.scalar_type)
        & ((dtype + python.BYTE_ORDER).load("uint8").wrap("int64") == expected.byte_order)
        & (_int32(array + python.NDIM) == expected.ndim)
        & ((flags & expected.flags_tested) == expected.flags)
    )
    address = (array + python.DATA).word()
    low, high = Variable(address), Variable(address + (dtype + python.ITEM_SIZE).word())
    is_empty = Variable(~ok)
    slots.store(address)
    for axis in counting(where(ok, expected.ndim, 0)):
        size = (array + python.SHAPE).pointer().word(axis)
        stride = (array + python.STRIDES).pointer().word(axis)
        (slots + (axis + 1) * 8).store(size)
        (slots + (axis + 1 + expected.ndim) * 8).store(stride)
        reach = (size - 1) * stride
        low.value += where(reach < 0, reach, 0)
        high.value += where(reach < 0, 0, reach)
        is_empty.value |= size == 0
    with when(~is_empty.value):
        _store(_Extent(address, low.value, high.value), extent)
    return ok


def _load_number(number: Pointer, expected: Expected[Vec], place: Pointer) -> Vec:
    """Store a number at `place` in the expected dtype, if it is in the expected range."""
    fn = number.fn
    value = Vec(fn, "float64", None, fn.call("double", "PyFloat_AsDouble", number))
    ok: Variable[Vec] = Variable(
        (value >= expected.lowest.view("float64"))
        & (value <= expected.highest.view("float64"))
        & (python.call(fn, "PyErr_Occurred").number() == 0)
    )
    with when(ok.value):
        status = fn.call("i32", "PyArray_Pack", python.object_at(expected.dtype), place, number)
        ok.value = Vec(fn, "int32", None, status) == 0
    with when(~ok.value):
        fn.call("void", "PyErr_Clear")
    return ok.value


def _store(extent: _Extent, place: Pointer) -> None:
    for index, value in enumerate(extent):
        (place + 8 * index).store(value)


def _int32(place: Pointer) -> Vec:
    return place.load("int32").wrap("int64")
