"""Implements `Vec.to`. Conversions round once, saturate, and call no run-time library."""

import functools

from ukernel.codegen.control import usually
from ukernel.codegen.instructions import nearest, packed
from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import instruction
from ukernel.codegen.operations import at_least, at_most, isnan, rint
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, llvm_type, shaped, where
from ukernel.core.dtypes import FLOATS, HALF_FLOATS, bits, limits

_FLOAT32_QUIET_BIT = 0x400000


def convert(x: Vec, dtype: str) -> Vec:
    """Convert x to `dtype`."""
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
    return _integer_to_float(x, dtype)


def in_any_order(x: Vec, dtype: str) -> tuple[Vec, list[int]]:
    """Convert x to `dtype`, leaving its lanes in whichever order is fastest on this target.

    Returns `(y, places)` such that `y.pick(places)` is `x.to(dtype)`. Neighbouring lanes stay
    together, in aligned groups of four.
    """
    return packed(x, dtype) or (x.to(dtype), list(range(x.lanes or 1)))


def _integer_to_float(x: Vec, dtype: str) -> Vec:
    if bits(x.dtype) < 32:
        x = x.wrap("int32")
    convert_exactly = functools.partial(x.cast, "sitofp" if x.is_signed else "uitofp", dtype)
    if x.dtype != "int64" or not x.lanes or _converts_int64_vectors(x.fn.target):
        return convert_exactly()
    # The target would convert one lane at a time, but most such values fit 32 bits.
    bits_beyond_int32 = (x + 2**31).view("uint64") >> 32
    return usually(bits_beyond_int32, x.wrap("int32").to(dtype), convert_exactly)


def _converts_int64_vectors(target: Target) -> bool:
    """Whether one instruction converts a vector of int64 to floats. On x86 that is AVX-512DQ's."""
    return target.arch != "x86_64" or "avx512dq" in target.features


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
        wide = x._padded()
        half = shaped("half", wide.lanes)
        ref = x.fn.compute(f"fptrunc {typed(wide)} to {half}")
        narrow = wide.emit(f"bitcast {half} {ref} to {llvm_type(dtype, wide.lanes)}", dtype)
        return narrow._unpadded(x.lanes)
    word = x.view("uint32")
    # bfloat16 is the high half of a float32. Adding its last bit makes a tie round to even.
    rounded = word + 0x7FFF + ((word >> 16) & 1)
    # A NaN whose payload is all in the low half would become infinite, so it is made quiet.
    word = where(isnan(x), word | _FLOAT32_QUIET_BIT, rounded)
    return (word >> 16).wrap("uint16").view(dtype)


def _float32_to_odd(x: Vec) -> Vec:
    """Round to odd: an inexact result has its last bit set, so a second rounding is correct."""
    rounded = x.to("float32")
    magnitude = abs(rounded.to("float64"))
    overshot, fell_short = magnitude > abs(x), magnitude < abs(x)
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
    to_integer = "fptosi" if low < 0 else "fptoui"
    return where(whole >= high + 1, high, whole.cast(to_integer, dtype))


def _saturate(x: Vec, dtype: str) -> Vec:
    if out_of_order := packed(x, dtype):
        saturated, places = out_of_order
        return saturated.pick(places)
    if x.dtype == "int32" and bits(dtype) == 8:  # NEON saturates only to half the width
        x = _saturate(x, "int16")
    low, high = limits(dtype)
    source_low, source_high = limits(x.dtype)
    if low > source_low:
        x = at_least(x, low)
    if high < source_high:
        x = at_most(x, high)
    return x.wrap(dtype)


Vec._convert = convert
