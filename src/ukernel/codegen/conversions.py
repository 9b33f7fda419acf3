"""`Vec.to`: conversions that round once and saturate, with no call to a helper."""

import functools

from ukernel.codegen.control import usually
from ukernel.codegen.instructions import nearest, packed
from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import instruction
from ukernel.codegen.operations import at_least, at_most, isnan, rint
from ukernel.codegen.values import Vec, llvm_type, shaped, where
from ukernel.core.dtypes import FLOATS, HALF_FLOATS, bits, limits


def convert(x: Vec, dtype: str) -> Vec:
    """x as `dtype`."""
    llvm_type(dtype)  # refuses a dtype that vectors cannot hold
    if x.dtype == dtype:
        return x
    if x.dtype == "bool":
        return convert(x.wrap("uint8"), dtype)
    if x.dtype in HALF_FLOATS:
        return convert(_widen_half(x), dtype)
    if dtype in HALF_FLOATS:
        return _narrow_to_half(x, dtype)
    if dtype not in FLOATS:
        return _round_to_integer(x, dtype) if x.is_float else _saturate(x, dtype)
    if x.is_float:
        return x.cast("fpext" if dtype == "float64" else "fptrunc", dtype)
    x = x.wrap("int32") if bits(x.dtype) < 32 else x
    converted = functools.partial(x.cast, "sitofp" if x.is_signed else "uitofp", dtype)
    if x.dtype != "int64" or not x.lanes or x.fn.target.name != "avx2":
        return converted()
    # AVX2 converts these a lane at a time, and most fit 32 bits.
    return usually((x + 2**31).view("uint64") >> 32, x.wrap("int32").to(dtype), converted)


def in_any_order(x: Vec, dtype: str) -> tuple[Vec, list[int]]:
    """`(y, places)` such that `y.pick(places)` is `x.to(dtype)`. Some targets give y more quickly.

    Neighbouring lanes stay together, in aligned groups of four.
    """
    return packed(x, dtype) or (x.to(dtype), list(range(x.lanes or 1)))


def _widen_half(x: Vec) -> Vec:
    if x.dtype == "bfloat16":
        return (x.view("uint16").wrap("uint32") << 16).view("float32")
    half = shaped("half", x.lanes)
    ref = x.fn.compute(f"bitcast {typed(x)} to {half}")
    return x.emit(f"fpext {half} {ref} to {llvm_type('float32', x.lanes)}", "float32")


def _narrow_to_half(x: Vec, dtype: str) -> Vec:
    if not x.is_float and bits(x.dtype) == 64:
        raise TypeError(f"{x.dtype} to {dtype} would round twice; go by way of float64")
    exact_in_float32 = x.dtype == "float32" or bits(x.dtype) < 32
    x = x.to("float32") if exact_in_float32 else _float32_to_odd(x.to("float64"))
    if dtype == "float16":
        half = shaped("half", x.lanes)
        ref = x.fn.compute(f"fptrunc {typed(x)} to {half}")
        return x.emit(f"bitcast {half} {ref} to {llvm_type(dtype, x.lanes)}", dtype)
    word = x.view("uint32")
    rounded = word + 0x7FFF + (word >> 16 & 1)
    return (where(isnan(x), word | 0x400000, rounded) >> 16).wrap("uint16").view(dtype)


def _float32_to_odd(x: Vec) -> Vec:
    """Keep "there was a remainder" in the last bit, so that the next rounding is right."""
    rounded = x.to("float32")
    overshot, fell_short = abs(rounded.to("float64")) > abs(x), abs(rounded.to("float64")) < abs(x)
    toward_zero = rounded.view("uint32") - overshot.wrap("uint32")
    return (toward_zero | (overshot | fell_short).wrap("uint32")).view("float32")


def _round_to_integer(x: Vec, dtype: str) -> Vec:
    low, high = limits(dtype)
    intrinsics = x.fn.target.intrinsics
    fits_int32 = x.dtype == "float32" and high < 2**31
    if fits_int32 and x.lanes and "saturating_nearest" in intrinsics:
        return _saturate(instruction("saturating_nearest", "int32", x), dtype)
    if x.dtype == "float32" and bits(dtype) <= 16 and x.lanes and "nearest" in intrinsics:
        # x86 gives the lowest int32 for what is out of range, so only the top needs a bound.
        return _saturate(where(isnan(x), 0, nearest(at_most(x, high))), dtype)
    whole = rint(at_least(where(isnan(x), 0, x), low))
    return where(whole >= high + 1, high, whole.cast("fptosi" if low else "fptoui", dtype))


def _saturate(x: Vec, dtype: str) -> Vec:
    if out_of_order := packed(x, dtype):
        return Vec.pick(*out_of_order)
    if x.dtype == "int32" and bits(dtype) == 8:  # NEON saturates only to half the width
        x = _saturate(x, "int16")
    (low, high), (lowest, highest) = limits(dtype), limits(x.dtype)
    x = at_least(x, low) if low > lowest else x
    x = at_most(x, high) if high < highest else x
    return x.wrap(dtype)


Vec._convert = convert
