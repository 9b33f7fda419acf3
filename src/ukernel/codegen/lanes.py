"""Operations that move values between lanes, and a target's own instructions."""

from collections.abc import Callable, Sequence

from ukernel.codegen.ir import typed
from ukernel.codegen.memory import Index, word
from ukernel.codegen.values import Vec, alike, llvm_type
from ukernel.core.dtypes import bits

# Every target interleaves lanes cheaply within this many bits of a register.
_SEGMENT_BITS = 128


def join(*parts: Vec) -> Vec:
    """Concatenate vectors of one dtype and width. A scalar counts as one lane."""
    pieces = alike(*parts)
    total = len(pieces) * (pieces[0].lanes or 1)
    pieces = [piece.spread(1) for piece in pieces]
    while len(pieces) > 1:
        both = range(2 * (pieces[0].lanes or 1))
        if len(pieces) % 2:  # a shuffle takes two vectors; the extra lanes are dropped at the end
            pieces.append(pieces[-1])
        pieces = [low.pick(both, high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0] if pieces[0].lanes == total else pieces[0].pick(range(total))


def split(x: Vec, lanes: int) -> list[Vec]:
    """Split a vector into consecutive parts of `lanes` each."""
    if x.lanes is None or x.lanes % lanes:
        raise TypeError(f"cannot split {x.lanes or 'a scalar'} lanes into parts of {lanes}")
    if x.lanes == lanes:
        return [x]
    return [x.pick(range(first, first + lanes)) for first in range(0, x.lanes, lanes)]


def lane(x: Vec, index: Index) -> Vec:
    """Extract one lane of a vector, as a scalar."""
    if x.lanes is None:
        return x
    ref = x.fn.compute(f"extractelement {typed(x)}, {typed(word(x.fn, index))}")
    return Vec(x.fn, x.dtype, None, ref)


def fold(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Reduce 2ᵏ lanes to a scalar, by repeatedly combining the low half with the high half."""
    while x.lanes is not None and x.lanes > 1:
        x = combine(*split(x, x.lanes // 2))
    return lane(x, 0)


def mask_bits(mask: Vec) -> Vec:
    """Convert a mask of up to 64 lanes to a uint64, with lane 0 in the lowest bit."""
    lanes = mask.lanes or 1
    if mask.dtype != "bool" or lanes > 64:
        raise TypeError(f"wanted a mask of up to 64 lanes; given {lanes} of {mask.dtype}")
    ref = mask.fn.compute(f"bitcast {typed(mask)} to i{lanes}")
    ref = ref if lanes == 64 else mask.fn.compute(f"zext i{lanes} {ref} to i64")
    return Vec(mask.fn, "uint64", None, ref)


def any_lane(mask: Vec) -> Vec:
    """Whether a mask is true in any lane, as a condition for `when`."""
    if mask.dtype != "bool":
        raise TypeError(f"wanted a mask, such as x > 0; given {mask.dtype}")
    if mask.lanes is None:
        return mask
    ref = mask.fn.call("i1", f"llvm.vector.reduce.or.v{mask.lanes}i1", mask, pure=True)
    return Vec(mask.fn, "bool", None, ref)


def lowest_bit(x: Vec) -> Vec:
    """Return the position of a uint64's lowest set bit as an int64, or 64 if there is none."""
    return Vec(x.fn, "int64", None, x.fn.call("i64", "llvm.cttz.i64", x, "i1 false", pure=True))


def reinterpret(x: Vec, dtype: str) -> Vec:
    """View the same bytes as a vector of another dtype, with more or fewer lanes."""
    lanes, rest = divmod((x.lanes or 1) * bits(x.dtype), bits(dtype))
    if rest or "bool" in (dtype, x.dtype):
        raise TypeError(f"{x.lanes or 1} of {x.dtype} are no whole number of {dtype}")
    return Vec(x.fn, dtype, lanes, x.fn.compute(f"bitcast {typed(x)} to {llvm_type(dtype, lanes)}"))


def transpose(rows: Sequence[Vec]) -> list[Vec]:
    """Transpose a square of 2ᵏ vectors. Longer vectors hold several squares, side by side."""
    side, lanes = len(rows), rows[0].lanes or 1
    if side.bit_count() != 1 or lanes % side or any(row.lanes != lanes for row in rows):
        raise TypeError(f"wanted 2ᵏ vectors of n·2ᵏ lanes; given {[row.lanes for row in rows]}")
    # First transpose the small squares that fit a segment, and then swap whole blocks of them.
    small = min(side, _SEGMENT_BITS // bits(rows[0].dtype))
    vectors: list[Vec] = []
    for top in range(0, side, small):
        vectors += _transpose_by_interleaving(rows[top : top + small])
    for level in range(small.bit_length() - 1, side.bit_length() - 1):
        bit = 1 << level
        lows = [lanes + i - bit if i & bit else i for i in range(lanes)]
        highs = [lanes + i if i & bit else i + bit for i in range(lanes)]
        for upper in (i for i in range(side) if not i & bit):
            a, b = vectors[upper], vectors[upper + bit]
            vectors[upper], vectors[upper + bit] = a.pick(lows, b), a.pick(highs, b)
    return vectors


def _transpose_by_interleaving(rows: Sequence[Vec]) -> Sequence[Vec]:
    """Transpose each square along these rows, by interleaving their first half with the second."""
    side, lanes = len(rows), rows[0].lanes or 1
    lows = []
    for i in range(lanes):
        square, place = divmod(i, side)
        operand = i % 2
        lows.append(operand * lanes + square * side + place // 2)
    highs = [i + side // 2 for i in lows]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [a.pick(half, b) for a, b in pairs for half in (lows, highs)]
    return rows


def instruction(name: str, dtype: str, *operands: Vec) -> Vec:
    """Apply the target's intrinsic of this name, a register at a time, giving lanes of `dtype`.

    The operands may differ in dtype, as in a widening dot product. The result has as many bytes
    as the largest of them. One that is shorter, or that ends within a register, is repeated.
    """
    fn = operands[0].fn
    if name not in fn.target.intrinsics:
        raise TypeError(f"{fn.target.name} has no {name!r}; test `name in target.intrinsics` first")
    intrinsic = fn.target.intrinsics[name]
    size = max((x.lanes or 1) * bits(x.dtype) // 8 for x in operands)
    lanes = 8 * intrinsic.width // bits(dtype)
    total = 8 * size // bits(dtype)
    result_type = llvm_type(dtype, lanes)
    by_operand = [_registers(x, intrinsic.width, size) for x in operands]
    results = [
        fn.call(result_type, intrinsic.name, *registers, *intrinsic.trailing, pure=True)
        for registers in zip(*by_operand, strict=True)
    ]
    result = join(*(Vec(fn, dtype, lanes, ref) for ref in results))
    return result if result.lanes == total else result.pick(range(total))


def _registers(x: Vec, width: int, size: int) -> list[Vec]:
    """Split x into registers of `width` bytes, repeating it if it has fewer than `size` bytes."""
    lanes = 8 * width // bits(x.dtype)
    count = (size + width - 1) // width
    if x.lanes == lanes:
        return [x] * count
    x = x.spread(1)
    return [x.pick([(k * lanes + i) % (x.lanes or 1) for i in range(lanes)]) for k in range(count)]
