"""The few operations that a target's own instruction does better than portable IR.

Each asks whether the target lists the intrinsic, and otherwise gives the same bits without it.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import instruction, join, split
from ukernel.codegen.memory import Pointer
from ukernel.codegen.operations import rint
from ukernel.codegen.values import Vec, constant, llvm_type, where
from ukernel.core.dtypes import bits

ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves no bits for a fraction

#: By dtype: the bits of fraction, the exponent's bias, and the unsigned integer of the same size.
FLOAT_LAYOUTS = {"float32": (23, 127, "uint32"), "float64": (52, 1023, "uint64")}

# Two normal float32 factors can make any power of two up to this.
_MAX_FLOAT32_SCALING = 250
# x86 packs integers within each 128 bits of a register, and its byte shuffles reach that far.
_SEGMENT_BYTES = 16


def nearest(x: Vec) -> Vec:
    """Round float32 to the nearest int32, with ties to even.

    Depending on the target, a value that is out of range saturates or gives the lowest int32, and
    NaN gives the lowest int32 or 0.
    """
    if x.dtype != "float32":
        raise TypeError(f"nearest takes float32; given {x.dtype}")
    if x.lanes and "nearest" in x.fn.target.intrinsics:
        return instruction("nearest", "int32", x)
    shape = "" if x.lanes is None else f"v{x.lanes}"
    name = f"llvm.fptosi.sat.{shape}i32.{shape}f32"
    ref = x.fn.call(llvm_type("int32", x.lanes), name, rint(x), pure=True)
    return Vec(x.fn, "int32", x.lanes, ref)


def scale_by_power_of_two(x: Vec, n: Vec) -> Vec:
    """Return x·2ⁿ, rounded once.

    x must be near 1, and n a whole number within ±250 in float32, or ±2000 in float64.
    """
    if x.lanes and f"scale {x.dtype}" in x.fn.target.intrinsics:
        return instruction(f"scale {x.dtype}", x.dtype, x, n)
    # 2ⁿ itself may not be a normal number, so it is split in two. The first product is exact.
    fraction_bits, bias, unsigned = FLOAT_LAYOUTS[x.dtype]
    biased = (n + (1.5 * (1 << fraction_bits) + 2 * bias)).view(unsigned)
    half = biased >> 1
    first, second = ((part << fraction_bits).view(x.dtype) for part in (half, biased - half))
    return x * first * second


def scale_by_any_power_of_two(x: Vec, n: Vec) -> Vec:
    """Return x·2ⁿ, for a float32 x near 1 and any whole n.

    If n is infinite, the result is infinite or 0.
    """
    if x.lanes and "scale float32" in x.fn.target.intrinsics:
        return instruction("scale float32", "float32", x, n)
    overflows, underflows = n > _MAX_FLOAT32_SCALING, n < -_MAX_FLOAT32_SCALING
    return where(overflows, math.inf, where(underflows, 0, scale_by_power_of_two(x, n)))


def mantissa_and_exponent(x: Vec) -> tuple[Vec, Vec]:
    """Return (m, k) such that x = m·2ᵏ, with m from 3/4 up to 3/2, and k whole.

    Unless x is positive and finite, k is log₂ x (−∞, ∞ or NaN), and m depends on the target.
    """
    if x.lanes and f"mantissa {x.dtype}" in x.fn.target.intrinsics:
        m = instruction(f"mantissa {x.dtype}", x.dtype, x)
        exponent_of_x = instruction(f"exponent {x.dtype}", x.dtype, x)
        exponent_of_m = instruction(f"exponent {x.dtype}", x.dtype, m)
        return m, exponent_of_x - exponent_of_m
    fraction_bits, bias, unsigned = FLOAT_LAYOUTS[x.dtype]
    unit = 1 << fraction_bits  # the lowest bit of the exponent's field
    is_subnormal = x < 2.0 ** (1 - bias)
    # Adding half a unit carries into the exponent if the mantissa is 3/2 or more.
    word = where(is_subnormal, x * float(unit), x).view(unsigned) + unit // 2
    m = ((word & (unit - 1)) + (bias * unit - unit // 2)).view(x.dtype)
    # Not every target converts int64, so the exponent becomes the low bits of a large float.
    field = ((word >> fraction_bits) | ((bias + fraction_bits) * unit)).view(x.dtype)
    k = field - float(unit + bias)
    below_normal = where(x == 0, -math.inf, k - fraction_bits)
    k = where(is_subnormal, below_normal, where(x < math.inf, k, x))
    return m, where(x < 0, math.nan, k)


def shuffle(source: Vec, pattern: Vec) -> Vec:
    """Permute the bytes of one register, by a pattern that is known only at run time."""
    return instruction("shuffle", "uint8", source, pattern)


def packed(x: Vec, dtype: str) -> tuple[Vec, list[int]] | None:
    """Saturate integers to a narrower dtype by the target's pack instructions, if it has them.

    Those take two registers at once and leave the lanes out of order. So the result comes with a
    list of the lane that each of x's has gone to. Without such instructions, it is `None`.
    """
    target, total = x.fn.target, x.lanes or 1
    packs = _PACKS.get((x.dtype, dtype))
    if packs is None or f"pack to {packs[0]}" not in target.intrinsics:
        return None
    if total % target.lanes(dtype):
        return None
    registers = split(x, target.lanes(x.dtype))
    source_lanes = np.arange(total)
    segments = target.width // _SEGMENT_BYTES
    for narrower in packs:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [instruction(f"pack to {narrower}", narrower, *pair) for pair in pairs]
        # A pack takes one segment from each of its two operands in turn.
        source_lanes = source_lanes.reshape(len(registers), 2, segments, -1).swapaxes(1, 2).ravel()
    return join(*registers), np.argsort(source_lanes).tolist()


# For each conversion, the dtypes that it is packed to, one after the other.
_PACKS = {
    ("int32", "int16"): ["int16"],
    ("int16", "int8"): ["int8"],
    ("int16", "uint8"): ["uint8"],
    ("int32", "int8"): ["int16", "int8"],
    ("int32", "uint8"): ["int16", "uint8"],
}


def lookup(table: Pointer, dtype: str, size: int, x: Vec) -> Vec:
    """Return the entries of a table at the low bits of x. Its `size` is a power of two."""
    index = (x.view(f"uint{bits(x.dtype)}") & (size - 1)).spread(x.lanes or 1)
    for name, method in _LOOKUPS_IN_REGISTERS.items():
        suits = bits(x.dtype) == bits(dtype) == method.entry_bits and size in method.sizes
        if suits and name in x.fn.target.intrinsics:
            return method.look_up(name, table, size, index).view(dtype)
    return gather(table, dtype, index)


def _load_table(table: Pointer, size: int, dtype: str, lanes: int) -> list[Vec]:
    """Load a whole table as vectors of `lanes` each, once, at the start of the function."""
    with table.fn.prologue():
        return [(table + i * bits(dtype) // 8).load(dtype, lanes) for i in range(0, size, lanes)]


def _trimmed(result: Vec, lanes: int | None) -> Vec:
    return result if result.lanes == lanes else result.pick(range(lanes or 1))


def _select_by_bits(candidates: list[Vec], index: Vec, first_bit: int) -> Vec:
    """In each lane, select the candidate that the index's bits number, from `first_bit` up."""
    width, bit = bits(index.dtype), first_bit
    while len(candidates) > 1:
        is_set = (index << (width - 1 - bit)).view(f"int{width}") < 0  # a blend reads the sign bit
        pairs = zip(candidates[::2], candidates[1::2], strict=True)
        candidates = [where(is_set, odd, even) for even, odd in pairs]
        bit += 1
    return candidates[0]


def _by_register_pairs(name: str, table: Pointer, size: int, index: Vec) -> Vec:
    """Use an instruction that permutes two registers, such as AVX-512's `vpermi2b`."""
    lanes = index.fn.target.lanes(index.dtype)
    slices = _load_table(table, size, index.dtype, lanes)
    candidates = [
        _trimmed(instruction(name, index.dtype, first, index, second), index.lanes)
        for first, second in zip(slices[::2], slices[1::2], strict=True)
    ]
    return _select_by_bits(candidates, index, first_bit=lanes.bit_length())


def _by_64_bytes(name: str, table: Pointer, size: int, index: Vec) -> Vec:
    """Use NEON's `tbx`, which leaves alone the lanes whose index is beyond its four registers."""
    slices = _load_table(table, size, "uint8", _SEGMENT_BYTES)
    result = constant(index.fn, 0, "uint8", index.lanes)
    for quarter in range(4):
        registers = slices[4 * quarter : 4 * quarter + 4]
        result = instruction(name, "uint8", result, *registers, index - 64 * quarter)
    return _trimmed(result, index.lanes)


def _by_16_bytes(name: str, table: Pointer, size: int, index: Vec) -> Vec:
    """Use `pshufb` on each 16 entries by the index's low four bits, and select by the others."""
    candidates = [
        _trimmed(instruction(name, "uint8", part, index & 15), index.lanes)
        for part in _load_table(table, size, "uint8", _SEGMENT_BYTES)
    ]
    return _select_by_bits(candidates, index, first_bit=4)


class _LookupMethod(NamedTuple):
    """The tables that an intrinsic suits, and the function that uses it."""

    entry_bits: int
    sizes: tuple[int, ...]
    look_up: Callable[[str, Pointer, int, Vec], Vec]


# By the name of the intrinsic, best first.
_LOOKUPS_IN_REGISTERS = {
    "lookup128": _LookupMethod(8, (256,), _by_register_pairs),
    "lookup64": _LookupMethod(8, (256,), _by_64_bytes),
    "lookup16": _LookupMethod(8, (256,), _by_16_bytes),
    "lookup64 words": _LookupMethod(16, (64, 128, 256, 512), _by_register_pairs),
}


def gather(table: Pointer, dtype: str, index: Vec) -> Vec:
    """Load a table's entries at unsigned indices. Scalar loads beat AMD's gather instructions."""
    result = Vec(index.fn, dtype, index.lanes, "poison")
    for lane, position in enumerate(_each_lane(index)):
        entry = (table + position * (bits(dtype) // 8)).load(dtype)
        result = result.emit(f"insertelement {typed(result)}, {typed(entry)}, i32 {lane}")
    return result


def _each_lane(x: Vec) -> Iterator[Vec]:
    """Give each lane as an int64. Extracting is costly, so it is done 64 bits at a time."""
    lane_bits, lanes = bits(x.dtype), x.lanes or 1
    lanes_per_word = min(64 // lane_bits, lanes)
    word_dtype = f"uint{lanes_per_word * lane_bits}"
    words_type = llvm_type(word_dtype, lanes // lanes_per_word)
    words = x.fn.emit(f"bitcast {typed(x)} to {words_type}")
    for position in range(lanes // lanes_per_word):
        ref = x.fn.emit(f"extractelement {words_type} {words}, i32 {position}")
        word = Vec(x.fn, word_dtype, None, ref)
        # Without the freeze, LLVM would go back to extracting each lane by itself.
        word = word.emit(f"freeze {typed(word)}").wrap("int64")
        for k in range(lanes_per_word):
            yield (word >> (k * lane_bits)) & ((1 << lane_bits) - 1)
