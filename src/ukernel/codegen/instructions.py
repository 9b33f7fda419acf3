"""The few operations that a target's own instruction does better than portable IR."""

import math
from collections.abc import Iterator

import numpy as np

from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import instruction, join, split
from ukernel.codegen.memory import Pointer
from ukernel.codegen.operations import rint
from ukernel.codegen.values import Vec, constant, llvm_type, where
from ukernel.core.dtypes import bits

ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves no bits for a fraction

#: (bits of fraction, the exponent's bias, the unsigned integer of the same size)
FLOAT_LAYOUTS = {"float32": (23, 127, "uint32"), "float64": (52, 1023, "uint64")}


def nearest(x: Vec) -> Vec:
    """float32 to the nearest int32, ties to even.

    By target, what is out of range saturates or gives the lowest int32, and NaN gives that or 0.
    """
    if x.dtype != "float32":
        raise TypeError(f"nearest takes float32; given {x.dtype}")
    if x.lanes and "nearest" in x.fn.target.intrinsics:
        return instruction("nearest", "int32", x)
    shape = "" if x.lanes is None else f"v{x.lanes}"
    kind, name = llvm_type("int32", x.lanes), f"llvm.fptosi.sat.{shape}i32.{shape}f32"
    return Vec(x.fn, "int32", x.lanes, x.fn.call(kind, name, rint(x), pure=True))


def scale_by_power_of_two(x: Vec, n: Vec) -> Vec:
    """x·2ⁿ, rounded once. x is near 1, and n is whole: within ±250 in float32, or else ±2000."""
    if x.lanes and f"scale {x.dtype}" in x.fn.target.intrinsics:
        return instruction(f"scale {x.dtype}", x.dtype, x, n)
    # In two steps, since 2ⁿ itself may not be a normal number. The first is exact.
    fraction_bits, bias, unsigned = FLOAT_LAYOUTS[x.dtype]
    biased = (n + (1.5 * (1 << fraction_bits) + 2 * bias)).view(unsigned)
    half = biased >> 1
    first, second = ((part << fraction_bits).view(x.dtype) for part in (half, biased - half))
    return x * first * second


def scale_by_any_power_of_two(x: Vec, n: Vec) -> Vec:
    """The same in float32 for any whole n. If n is infinite, the result is infinite or 0."""
    if x.lanes and "scale float32" in x.fn.target.intrinsics:
        return instruction("scale float32", "float32", x, n)
    return where(n > 250, math.inf, where(n < -250, 0, scale_by_power_of_two(x, n)))


def mantissa_and_exponent(x: Vec) -> tuple[Vec, Vec]:
    """(m, k) such that x = m·2ᵏ, with m from 3/4 up to 3/2, and k whole.

    Unless x is positive and finite, k is log₂ x (−∞, ∞ or NaN), and m depends on the target.
    """
    if x.lanes and f"mantissa {x.dtype}" in x.fn.target.intrinsics:
        m = instruction(f"mantissa {x.dtype}", x.dtype, x)
        of_x, of_m = (instruction(f"exponent {x.dtype}", x.dtype, value) for value in (x, m))
        return m, of_x - of_m
    fraction_bits, bias, unsigned = FLOAT_LAYOUTS[x.dtype]
    unit = 1 << fraction_bits  # of the exponent's field
    is_subnormal = x < 2.0 ** (1 - bias)
    # Half a unit more carries into the exponent from 3/2 up.
    word = where(is_subnormal, x * float(unit), x).view(unsigned) + unit // 2
    m = ((word & unit - 1) + (bias * unit - unit // 2)).view(x.dtype)
    # As the low bits of a float that has no fraction, since AVX2 cannot convert 64-bit integers.
    field = (word >> fraction_bits | (bias + fraction_bits) * unit).view(x.dtype)
    k = field - float(unit + bias)
    below_normal = where(x == 0, -math.inf, k - fraction_bits)
    k = where(is_subnormal, below_normal, where(x < math.inf, k, x))
    return m, where(x < 0, math.nan, k)


def shuffle(source: Vec, pattern: Vec) -> Vec:
    """Bytes of one register, in an order that is known only at run time."""
    return instruction("shuffle", "uint8", source, pattern)


def packed(x: Vec, dtype: str) -> tuple[Vec, list[int]] | None:
    """Integers saturated to a smaller dtype, if the target packs two registers at once.

    That leaves them out of order, so the list has the lane that each of x's has gone to.
    """
    target, total = x.fn.target, x.lanes or 1
    steps = _PACKS.get((x.dtype, dtype), [""])
    if steps[0] not in target.intrinsics or total % target.lanes(dtype):
        return None
    registers, sources = split(x, target.lanes(x.dtype)), np.arange(total)
    for step in steps:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [instruction(step, step.split()[-1], *pair) for pair in pairs]
        # A pack takes 16 bytes from each operand in turn.
        sources = sources.reshape(len(registers), 2, target.width // 16, -1).swapaxes(1, 2).ravel()
    return join(*registers), np.argsort(sources).tolist()


_PACKS = {
    ("int32", "int16"): ["pack to int16"],
    ("int16", "int8"): ["pack to int8"],
    ("int16", "uint8"): ["pack to uint8"],
    ("int32", "int8"): ["pack to int16", "pack to int8"],
    ("int32", "uint8"): ["pack to int16", "pack to uint8"],
}


def lookup(table: Pointer, dtype: str, size: int, x: Vec) -> Vec:
    """The entries of a table, whose size is a power of two, at the low bits of x."""
    index = (x.view(f"uint{bits(x.dtype)}") & size - 1).spread(x.lanes or 1)
    for name, (entry_bits, sizes, method) in _IN_REGISTERS.items():
        suits = bits(x.dtype) == bits(dtype) == entry_bits and size in sizes
        if suits and name in x.fn.target.intrinsics:
            return method(name, table, size, index).view(dtype)
    return gather(table, dtype, index)


def _slices(table: Pointer, size: int, dtype: str, lanes: int) -> list[Vec]:
    with table.fn.prologue():
        return [(table + i * bits(dtype) // 8).load(dtype, lanes) for i in range(0, size, lanes)]


def _trimmed(result: Vec, lanes: int | None) -> Vec:
    return result if result.lanes == lanes else result.pick(range(lanes or 1))


def _chosen(found: list[Vec], index: Vec, bit: int) -> Vec:
    """The candidate that the index's bits pick, from `bit` up."""
    while len(found) > 1:
        is_set = (index << bits(index.dtype) - 1 - bit).view(f"int{bits(index.dtype)}") < 0
        pairs = zip(found[::2], found[1::2], strict=True)
        found, bit = [where(is_set, odd, even) for even, odd in pairs], bit + 1
    return found[0]


def _by_register_pairs(name: str, table: Pointer, size: int, index: Vec) -> Vec:
    lanes = index.fn.target.width * 8 // bits(index.dtype)
    slices = _slices(table, size, index.dtype, lanes)
    found = [
        _trimmed(instruction(name, index.dtype, first, index, second), index.lanes)
        for first, second in zip(slices[::2], slices[1::2], strict=True)
    ]
    return _chosen(found, index, bit=lanes.bit_length())


def _by_64_bytes(name: str, table: Pointer, size: int, index: Vec) -> Vec:
    slices = _slices(table, size, "uint8", 16)
    result = constant(index.fn, 0, "uint8", index.lanes)
    for quarter in range(4):  # each leaves alone the lanes whose index is out of its reach
        registers = slices[4 * quarter : 4 * quarter + 4]
        result = instruction(name, "uint8", result, *registers, index - 64 * quarter)
    return _trimmed(result, index.lanes)


def _by_16_bytes(name: str, table: Pointer, size: int, index: Vec) -> Vec:
    found = [
        _trimmed(instruction(name, "uint8", part, index & 15), index.lanes)
        for part in _slices(table, size, "uint8", 16)
    ]
    return _chosen(found, index, bit=4)


# For each intrinsic, best first: the bits of an entry, the sizes of table, and how it is used.
_IN_REGISTERS = {
    "lookup128": (8, [256], _by_register_pairs),
    "lookup64": (8, [256], _by_64_bytes),
    "lookup16": (8, [256], _by_16_bytes),
    "lookup64 words": (16, [64, 128, 256, 512], _by_register_pairs),
}


def gather(table: Pointer, dtype: str, index: Vec) -> Vec:
    """A table's entries at unsigned indices, by scalar loads: they beat AMD's gathers."""
    result = Vec(index.fn, dtype, index.lanes, "poison")
    for lane, one in enumerate(_each_lane(index)):
        entry = (table + one * (bits(dtype) // 8)).load(dtype)
        result = result.emit(f"insertelement {typed(result)}, {typed(entry)}, i32 {lane}")
    return result


def _each_lane(x: Vec) -> Iterator[Vec]:
    """The lanes as int64. Leaving the vector registers is costly, so it is done 64 bits at once."""
    size, lanes = bits(x.dtype), x.lanes or 1
    together = min(64 // size, lanes)
    dtype = f"uint{together * size}"
    words = llvm_type(dtype, lanes // together)
    words += " " + x.fn.emit(f"bitcast {typed(x)} to {words}")
    for position in range(lanes // together):
        word = Vec(x.fn, dtype, None, x.fn.emit(f"extractelement {words}, i32 {position}"))
        word = word.emit(f"freeze {typed(word)}").wrap("int64")  # or LLVM goes back to lanes
        for k in range(together):
            yield word >> k * size & (1 << size) - 1
