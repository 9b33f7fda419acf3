"""Loading and storing some consecutive elements, at any stride, with no effect beyond them."""

import math
from dataclasses import dataclass

from ukernel.codegen.control import Variable, counting, when
from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import join, lane
from ukernel.codegen.memory import Index, Pointer, stack, word
from ukernel.codegen.operations import at_most, clamp
from ukernel.codegen.values import Operand, Vec, constant, lane_numbers, llvm_type, where
from ukernel.core.dtypes import bits

# LLVM 20 needs this operand in a masked load or store. Later ones drop it as they parse.
_UNALIGNED = "i32 1"
_SMALLEST_PAGE = 4096
_MOST_GATHERED = 16  # lanes of a partial span; more take a loop

#: Strides, in elements, at which whole registers are loaded and their lanes picked out.
QUICK_STEPS = (-1, 2, 3, 4)


@dataclass(frozen=True, eq=False)
class Span:
    """An index for a vector: `lanes` consecutive elements from `start`.

    With a `count`, from 0 to `lanes`, only that many exist. The others load as 0, and are not
    stored.
    """

    start: Index
    lanes: int
    count: Index | None = None

    def __add__(self, offset: Index) -> "Span":
        return Span(self.start + offset, self.lanes, self.count)

    def parts(self, lanes: int) -> list["Span"]:
        """The same elements, as consecutive spans of `lanes` each."""

        def count_from(first: int) -> Index | None:
            if isinstance(self.count, int):
                return min(max(self.count - first, 0), lanes)
            return None if self.count is None else clamp(self.count - first, 0, lanes)

        return [Span(self.start + k, lanes, count_from(k)) for k in range(0, self.lanes, lanes)]

    def filled(self, x: Vec, filler: Operand) -> Vec:
        """x in the lanes that exist, and `filler` in the others."""
        if self.count is None:
            return x.spread(self.lanes)
        return where(_first_lanes(word(x.fn, self.count), self.lanes), x, filler)


def load(at: Pointer, stride: Index, dtype: str, span: Span) -> Vec:
    """The span's elements, of which the first is `at`. The stride is in bytes."""
    fn, size, lanes = at.fn, bits(dtype) // 8, span.lanes
    zeros = constant(fn, 0, f"uint{8 * size}", lanes).view(dtype)
    if is_known(stride, 0):
        return span.filled(at.load(dtype), zeros)
    if span.count is None and is_known(stride, size):
        return at.load(dtype, lanes)
    if span.count is None:
        step = next((k for k in QUICK_STEPS if is_known(stride, k * size)), None)
        return _picked(at, step, dtype, lanes) if step and lanes > 1 else _gather(at, stride, zeros)
    if is_known(stride, size) and size in fn.target.masked:
        mask = _first_lanes(word(fn, span.count), lanes)
        ref = fn.call(zeros.type, f"llvm.masked.load.{_suffix(zeros)}", at, _UNALIGNED, mask, zeros)
        return Vec(fn, dtype, lanes, ref)
    count, loaded = word(fn, span.count), Variable(zeros)
    if not is_known(stride, size) and lanes <= _MOST_GATHERED:
        with when(count > 0):
            loaded.value = span.filled(_gather(at, stride, zeros, last=count - 1), zeros)
        return loaded.value
    # A whole vector within the first element's page cannot fault, and its excess is dropped.
    spare = stack(fn, lanes * size)
    room = _SMALLEST_PAGE - lanes * size if is_known(stride, size) else -1
    is_safe = (at.number() & _SMALLEST_PAGE - 1 <= room) & (count > 0)
    with when(is_safe):
        loaded.value = span.filled(at.load(dtype, lanes), zeros)
    with when(~is_safe & (count > 0)):
        spare.store(zeros)
        _copy(at, stride, spare, size, dtype, count, lanes)
        loaded.value = spare.load(dtype, lanes)
    return loaded.value


def store(at: Pointer, stride: Index, x: Vec, span: Span) -> None:
    """Store x in the span's elements."""
    fn, size, lanes = at.fn, bits(x.dtype) // 8, span.lanes
    if span.count is None and is_known(stride, size):
        at.store(x)
    elif span.count is None and is_known(stride, -size):
        (at + (1 - lanes) * size).store(x.pick(range(lanes)[::-1]))
    elif span.count is None:
        for index in range(lanes):
            (at + stride * index).store(lane(x, index))
    elif is_known(stride, size) and size in fn.target.masked:
        mask = _first_lanes(word(fn, span.count), lanes)
        fn.call("void", f"llvm.masked.store.{_suffix(x)}", x, at, _UNALIGNED, mask)
    else:
        spare = stack(fn, lanes * size)
        spare.store(x)
        _copy(spare, size, at, stride, x.dtype, word(fn, span.count), lanes)


def is_known(value: Index, number: int) -> bool:
    """Whether a value is this number whenever the code runs."""
    return isinstance(value, int) and value == number


def _first_lanes(count: Vec, lanes: int) -> Vec:
    fn = count.fn
    if 1 not in fn.target.masked or lanes > 64:
        return lane_numbers(fn, "int32", lanes) < count.wrap("int32")
    # Where masks have registers of their own, they are cheaper made from bits.
    ones = ~(constant(fn, -1, "int64") << (count & 63)) | -(count >> 6)
    ref = ones.ref if lanes == 64 else fn.compute(f"trunc {typed(ones)} to i{lanes}")
    return Vec(
        fn, "bool", lanes, fn.compute(f"bitcast i{lanes} {ref} to {llvm_type('bool', lanes)}")
    )


def _suffix(x: Vec) -> str:
    kind = "f" if x.dtype in ("float32", "float64") else "i"
    return f"v{x.lanes}{kind}{bits(x.dtype)}.p0"


def _picked(at: Pointer, step: int, dtype: str, lanes: int) -> Vec:
    """A register at a time. The last load of each is moved back, to end with the last element."""
    size, side = bits(dtype) // 8, math.gcd(lanes, at.fn.target.lanes(dtype))
    if step < 0:
        return (at + (1 - lanes) * size).load(dtype, lanes).pick(range(lanes)[::-1])
    starts = [min(k * side, (side - 1) * step + 1 - side) for k in range(step)]
    places = [k for start in starts for k in range(start, start + side)]
    wanted = [places.index(k * step) for k in range(side)]
    registers = (
        join(*((at + (first + start) * size).load(dtype, side) for start in starts)).pick(wanted)
        for first in range(0, lanes * step, side * step)
    )
    return join(*registers)


def _gather(at: Pointer, stride: Index, result: Vec, last: Vec | None = None) -> Vec:
    """Lanes beyond the `last` repeat it."""
    for index in range(result.lanes or 1):
        element = (at + stride * (index if last is None else at_most(last, index))).load(
            result.dtype
        )
        result = result.emit(f"insertelement {typed(result)}, {typed(element)}, i32 {index}")
    return result


def _copy(
    source: Pointer, read: Index, sink: Pointer, write: Index, dtype: str, count: Vec, most: int
) -> None:
    """Copy `count` elements, at these two strides: if they are contiguous, a piece for each bit."""
    size = bits(dtype) // 8
    if not (is_known(read, size) and is_known(write, size)):
        for index in counting(count):
            (sink + index * write).store((source + index * read).load(dtype))
        return
    for piece in (1 << bit for bit in range(most.bit_length())):
        with when(count & piece != 0):
            offset = (count & -2 * piece) * size
            (sink + offset).store((source + offset).load(dtype, piece))
