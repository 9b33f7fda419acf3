"""Vector loads and stores of consecutive elements at any stride, with no effect beyond them.

`View` uses these for an index that is a `Span`. A span with a `count` is the tail of a loop.
"""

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
# A strided tail of up to this many lanes is gathered by unrolled code. A wider one takes a loop.
_MAX_GATHERED_LANES = 16

#: Strides, in elements, at which whole registers are loaded and then shuffled, with no gather.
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
        """Split the span into consecutive spans of `lanes` each."""

        def count_from(first: int) -> Index | None:
            if isinstance(self.count, int):
                return min(max(self.count - first, 0), lanes)
            return None if self.count is None else clamp(self.count - first, 0, lanes)

        return [Span(self.start + k, lanes, count_from(k)) for k in range(0, self.lanes, lanes)]

    def filled(self, x: Vec, filler: Operand) -> Vec:
        """Return x in the lanes that exist, and `filler` in the others."""
        if self.count is None:
            return x.spread(self.lanes)
        return where(_first_lanes(word(x.fn, self.count), self.lanes), x, filler)


def load(at: Pointer, stride: Index, dtype: str, span: Span) -> Vec:
    """Load the span's elements, of which the first is `at`. The stride is in bytes."""
    fn, size, lanes = at.fn, bits(dtype) // 8, span.lanes
    zeros = constant(fn, 0, f"uint{8 * size}", lanes).view(dtype)
    if is_known(stride, 0):
        return span.filled(at.load(dtype), zeros)
    if span.count is not None:
        return _load_tail(at, stride, span, word(fn, span.count), zeros)
    if is_known(stride, size):
        return at.load(dtype, lanes)
    step = next((k for k in QUICK_STEPS if is_known(stride, k * size)), None)
    if step and lanes > 1:
        return _load_by_shuffles(at, step, dtype, lanes)
    return _gather(at, stride, zeros)


def _load_tail(at: Pointer, stride: Index, span: Span, count: Vec, zeros: Vec) -> Vec:
    """Load a span of which only `count` elements exist, without a fault on the others."""
    fn, dtype, lanes = at.fn, zeros.dtype, span.lanes
    size = bits(dtype) // 8
    is_contiguous = is_known(stride, size)
    if is_contiguous and size in fn.target.masked:
        mask = _first_lanes(count, lanes)
        ref = fn.call(zeros.type, f"llvm.masked.load.{_suffix(zeros)}", at, _UNALIGNED, mask, zeros)
        return Vec(fn, dtype, lanes, ref)
    loaded = Variable(zeros)
    if not is_contiguous and lanes <= _MAX_GATHERED_LANES:
        with when(count > 0):
            loaded.value = span.filled(_gather(at, stride, zeros, last=count - 1), zeros)
        return loaded.value
    # A whole vector within the first element's page cannot fault, and its excess is dropped.
    scratch = stack(fn, lanes * size)
    max_safe_offset = _SMALLEST_PAGE - lanes * size if is_contiguous else -1
    offset_in_page = at.number() & (_SMALLEST_PAGE - 1)
    is_safe = (offset_in_page <= max_safe_offset) & (count > 0)
    with when(is_safe):
        loaded.value = span.filled(at.load(dtype, lanes), zeros)
    with when(~is_safe & (count > 0)):
        scratch.store(zeros)
        for index in counting(count):
            (scratch + index * size).store((at + index * stride).load(dtype))
        loaded.value = scratch.load(dtype, lanes)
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
        scratch = stack(fn, lanes * size)
        scratch.store(x)
        _copy_out(scratch, at, stride, x.dtype, word(fn, span.count), max_count=lanes)


def is_known(value: Index, number: int) -> bool:
    """Whether a value is this number whenever the code runs."""
    return isinstance(value, int) and value == number


def _first_lanes(count: Vec, lanes: int) -> Vec:
    """Return a mask that holds in the first `count` lanes."""
    fn = count.fn
    has_mask_registers = 1 in fn.target.masked  # only such targets can mask single bytes
    if not has_mask_registers or lanes > 64:
        return lane_numbers(fn, "int32", lanes) < count.wrap("int32")
    # A mask register is filled fastest from an integer. A shift by 64 is undefined, hence the or.
    ones = ~(constant(fn, -1, "int64") << (count & 63)) | -(count >> 6)
    ref = ones.ref if lanes == 64 else fn.compute(f"trunc {typed(ones)} to i{lanes}")
    ref = fn.compute(f"bitcast i{lanes} {ref} to {llvm_type('bool', lanes)}")
    return Vec(fn, "bool", lanes, ref)


def _suffix(x: Vec) -> str:
    kind = "f" if x.dtype in ("float32", "float64") else "i"
    return f"v{x.lanes}{kind}{bits(x.dtype)}.p0"


def _load_by_shuffles(at: Pointer, step: int, dtype: str, lanes: int) -> Vec:
    """Load every `step`-th element, by loading whole registers and shuffling them."""
    size = bits(dtype) // 8
    if step < 0:
        return (at + (1 - lanes) * size).load(dtype, lanes).pick(range(lanes)[::-1])
    # Each register of the result takes `step` loads. The last is moved back, so that it ends with
    # the last wanted element and cannot fault.
    width = math.gcd(lanes, at.fn.target.lanes(dtype))
    last_wanted = (width - 1) * step
    starts = [min(k * width, last_wanted + 1 - width) for k in range(step)]
    loaded_elements = [k for start in starts for k in range(start, start + width)]
    wanted = [loaded_elements.index(k * step) for k in range(width)]
    registers = []
    for first in range(0, lanes * step, width * step):
        loads = [(at + (first + start) * size).load(dtype, width) for start in starts]
        registers.append(join(*loads).pick(wanted))
    return join(*registers)


def _gather(at: Pointer, stride: Index, result: Vec, last: Vec | None = None) -> Vec:
    """Fill the lanes of `result` by scalar loads. Any lanes beyond the `last` repeat that one."""
    for index in range(result.lanes or 1):
        position = index if last is None else at_most(last, index)
        element = (at + stride * position).load(result.dtype)
        result = result.emit(f"insertelement {typed(result)}, {typed(element)}, i32 {index}")
    return result


def _copy_out(
    source: Pointer, sink: Pointer, stride: Index, dtype: str, count: Vec, max_count: int
) -> None:
    """Copy `count` elements. To a contiguous sink they go in pieces, one for each bit of that."""
    size = bits(dtype) // 8
    if not is_known(stride, size):
        for index in counting(count):
            (sink + index * stride).store((source + index * size).load(dtype))
        return
    for bit in range(max_count.bit_length()):
        piece = 1 << bit
        with when((count & piece) != 0):
            offset = (count & (-2 * piece)) * size  # after all the larger pieces
            (sink + offset).store((source + offset).load(dtype, piece))
