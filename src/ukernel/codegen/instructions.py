"""The few operations that a target's own instruction does better than portable IR."""

from collections.abc import Sequence

from ukernel.codegen.ir import typed
from ukernel.codegen.memory import Pointer
from ukernel.codegen.operations import rint
from ukernel.codegen.values import Vec, constant, llvm_type, where
from ukernel.core.dtypes import bits


def nearest(x: Vec) -> Vec:
    """float32 to the nearest int32, ties to even. x must be within that range."""
    if x.lanes and "nearest" in x.fn.target.intrinsics:
        return by_register("nearest", "int32", x)
    return rint(x).cast("fptosi", "int32")


def scale_by_power_of_two(x: Vec, n: Vec) -> Vec:
    """x·2ⁿ, rounded once. x is a float32 near 1, and n a whole float32 within ±250."""
    if x.lanes and "scale" in x.fn.target.intrinsics:
        return by_register("scale", "float32", x, n)
    # In two steps, since 2ⁿ itself may not be a normal number. The first is exact.
    biased = (n + (1.5 * 2**23 + 2 * 127)).view("int32")
    first = biased >> 1
    return x * (first << 23).view("float32") * (biased - first << 23).view("float32")


def shuffle(source: Vec, pattern: Vec) -> Vec:
    """Bytes of one register, in an order that is known only at run time."""
    return by_register("shuffle", "uint8", source, pattern)


def lookup(table: Pointer, dtype: str, x: Vec) -> Vec:
    """The entries of `table` at the bit patterns of x, which has 8 or 16 bits."""
    index = x.view(f"uint{bits(x.dtype)}").spread(x.lanes or 1)
    if bits(x.dtype) == bits(dtype) == 8:
        for name, method in _BYTE_LOOKUPS.items():
            if name in x.fn.target.intrinsics:
                return method(table, index).view(dtype)
    return _gather(table, dtype, index)


def by_register(name: str, dtype: str, *operands: Vec) -> Vec:
    """Apply a target's intrinsic to values of any width, one register at a time."""
    fn, total = operands[0].fn, max(x.lanes or 1 for x in operands)
    intrinsic = fn.target.intrinsics[name]
    lanes = intrinsic.width * 8 // bits(dtype)
    results = []
    for start in range(0, total, lanes):
        registers = [
            x if x.lanes == lanes else x.pick([(start + i) % (x.lanes or 1) for i in range(lanes)])
            for x in operands
        ]
        ref = fn.call(llvm_type(dtype, lanes), intrinsic.name, *registers, *intrinsic.trailing)
        results.append(Vec(fn, dtype, lanes, ref))
    return _trimmed(_joined(results), total)


def _joined(parts: Sequence[Vec]) -> Vec:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.pick(range(2 * (low.lanes or 1)), high)


def _slices(table: Pointer, size: int) -> list[Vec]:
    with table.fn.prologue():
        return [(table + start).load("uint8", size) for start in range(0, 256, size)]


def _trimmed(result: Vec, lanes: int | None) -> Vec:
    return result if result.lanes == lanes else result.pick(range(lanes or 1))


def _lookup_by_128(table: Pointer, index: Vec) -> Vec:
    a, b, c, d = _slices(table, 64)
    low, high = (
        _trimmed(by_register("lookup128", "uint8", first, index, second), index.lanes)
        for first, second in ((a, b), (c, d))
    )
    return where(index >= 128, high, low)


def _lookup_by_64(table: Pointer, index: Vec) -> Vec:
    slices = _slices(table, 16)
    result = constant(index.fn, 0, "uint8", index.lanes)
    for quarter in range(4):  # each leaves alone the lanes whose index is out of its reach
        registers = slices[4 * quarter : 4 * quarter + 4]
        result = by_register("lookup64", "uint8", result, *registers, index - 64 * quarter)
    return _trimmed(result, index.lanes)


def _lookup_by_16(table: Pointer, index: Vec) -> Vec:
    low_bits = index & 15
    found = [
        _trimmed(by_register("lookup16", "uint8", part, low_bits), index.lanes)
        for part in _slices(table, 16)
    ]
    for bit in range(4, 8):
        is_set = (index << 7 - bit) >= 128
        found = [
            where(is_set, odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)
        ]
    return found[0]


_BYTE_LOOKUPS = {"lookup128": _lookup_by_128, "lookup64": _lookup_by_64, "lookup16": _lookup_by_16}


def _gather(table: Pointer, dtype: str, index: Vec) -> Vec:
    fn = index.fn
    result = Vec(fn, dtype, index.lanes, "poison")
    for lane in range(index.lanes or 1):
        one = Vec(fn, index.dtype, None, fn.emit(f"extractelement {typed(index)}, i32 {lane}"))
        entry = (table + one.wrap("int64") * (bits(dtype) // 8)).load(dtype)
        result = result.emit(f"insertelement {typed(result)}, {typed(entry)}, i32 {lane}")
    return result
