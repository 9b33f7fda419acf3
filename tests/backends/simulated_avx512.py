"""A pytest plugin that runs the tests as if an AVX2 machine had AVX-512, VBMI and VNNI.

    pytest -p backends.simulated_avx512 tests/ops

Selection, plans and IR are those of such a CPU. Only then is the IR compiled for AVX2, with each
intrinsic that AVX2 lacks defined as Intel's manual describes it. So this tests all but LLVM's own
code for AVX-512. Other processes that a test starts, and exported libraries, see the real CPU.
"""

import copy
import ctypes
import dataclasses
import math
import re

from ukernel.codegen.control import counting, give_back, when
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.lanes import instruction, lane
from ukernel.codegen.memory import Pointer, stack, word
from ukernel.codegen.operations import clamp, floor, isnan
from ukernel.codegen.targets import AVX2, AVX512_VBMI, AVX512_VNNI, AVX_VNNI
from ukernel.codegen.values import Vec, where
from ukernel.core.dtypes import bits
from ukernel.host import detection

FEATURES = {*AVX512_VBMI.features, *AVX512_VNNI.features, *AVX_VNNI.features} - {*AVX2.features}

# LLVM would unroll a masked load or store of narrow elements, which takes long to compile.
DECLARATION = re.compile(
    r"^declare (.+) @(llvm\.(?:x86\.avx512|masked(?=\.\w+\.v\d+i(?:8|16)\.))\.\S+)\((.*)\)$", re.M
)
VECTOR_TYPE = re.compile(r"<(\d+) x (\w+)>")
DTYPES = {"float": "float32", "double": "float64", "i1": "bool"}
LIBM = ("ldexp", "logb")


def by_lane(like, element_at):
    """A vector like this one, from a function of the lane's number."""
    size = bits(like.dtype) // 8
    result = stack(like.fn, like.lanes * size)
    for k in counting(word(like.fn, like.lanes)):
        (result + k * size).store(element_at(k).to(like.dtype))
    return result.load(like.dtype, like.lanes)


def libm(name, x, *more):
    return Vec(x.fn, "float64", None, x.fn.call("double", name, x.to("float64"), *more))


def in_halves(name, dtype, operands):
    """The instruction works on each 128 bits by themselves, as AVX2's does."""
    return lambda *given: instruction(name, dtype, *given[:operands])


def permute(table, index):
    return by_lane(table, lambda k: lane(table, lane(index, k).wrap("int64") & (table.lanes - 1)))


def permute_two(low, index, high):
    return where((index & low.lanes) == 0, permute(low, index), permute(high, index))


def scale(x, n, *_):
    whole = floor(clamp(n, -5000, 5000)).to("int32")
    result = by_lane(x, lambda k: libm("ldexp", lane(x, k), lane(whole, k)))
    result = where(n == math.inf, where(isnan(x), math.inf, x * math.inf), result)
    result = where(n == -math.inf, where(isnan(x), 0, x * 0), result)
    return where(isnan(n), n, result)


def exponent(x, *_):
    return by_lane(x, lambda k: libm("logb", lane(x, k)))


def mantissa(x, *_):
    from_one = scale(abs(x), -exponent(x))
    result = where(from_one >= 1.5, from_one * 0.5, from_one)
    result = where((x == 0) | (x == math.inf), 1, result)
    return where(x < 0, math.nan, result)


def dot_bytes(total, unsigned, signed):
    for shift in (0, 8, 16, 24):
        total += ((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24)
    return total


def copy_lanes(source, sink, mask, dtype):
    size, flags = bits(dtype) // 8, mask.wrap("uint8")
    for k in counting(word(mask.fn, mask.lanes)):
        with when(lane(flags, k) != 0):
            (sink + k * size).store((source + k * size).load(dtype))


def masked_load(address, _, mask, others):
    buffer = stack(mask.fn, others.lanes * bits(others.dtype) // 8)
    buffer.store(others)
    copy_lanes(address, buffer, mask, others.dtype)
    return buffer.load(others.dtype, others.lanes)


def masked_store(x, address, _, mask):
    buffer = stack(mask.fn, x.lanes * bits(x.dtype) // 8)
    buffer.store(x)
    copy_lanes(buffer, address, mask, x.dtype)


# The keys are parts of the intrinsics' names.
MEANINGS = {
    ".cvtps2dq.": in_halves("nearest", "int32", operands=1),
    ".packssdw.": in_halves("pack to int16", "int16", operands=2),
    ".packsswb.": in_halves("pack to int8", "int8", operands=2),
    ".packuswb.": in_halves("pack to uint8", "uint8", operands=2),
    ".pshuf.b.": in_halves("lookup16", "uint8", operands=2),
    ".pmaddw.d.": in_halves("dot pairs", "int32", operands=2),
    ".pmaddubs.w.": in_halves("dot byte pairs", "int16", operands=2),
    ".permvar.": permute,
    ".vpermi2var.": permute_two,
    ".scalef.": scale,
    ".getexp.": exponent,
    ".getmant.": mantissa,
    ".vpdpbusd.": dot_bytes,
    ".masked.load.": masked_load,
    ".masked.store.": masked_store,
}


def parameter(fn, index, kind):
    """An address or a vector. The scalars are constants, which the meanings take for granted."""
    if found := VECTOR_TYPE.fullmatch(kind):
        dtype = DTYPES.get(found[2]) or f"int{found[2][1:]}"
        return Vec(fn, dtype, int(found[1]), f"%p{index}")
    return Pointer(fn, f"%p{index}") if kind == "ptr" else None


def definition(returns, name, parameters):
    kinds = parameters.split(", ")
    fn = Function(AVX2, f"simulated.{name}", *kinds, returns=returns)
    (meaning,) = (meaning for part, meaning in MEANINGS.items() if part in name)
    give_back(fn, meaning(*(parameter(fn, *each) for each in enumerate(kinds))))
    return fn


def for_avx2(program):
    """A copy of a program that this machine can run."""
    twin, libraries = copy.copy(program), ctypes.CDLL("libm.so.6")
    twin.target, twin.ir = AVX2, DECLARATION.sub("", program.ir)
    for returns, name, parameters in DECLARATION.findall(program.ir):
        fn = definition(returns, name, parameters)
        missing = [line for line in fn.declarations.values() if line not in twin.ir]
        twin.ir = "\n".join([twin.ir.replace(f"@{name}(", f"@{fn.name}("), fn.text(), *missing])
    addresses = {name: ctypes.cast(libraries[name], ctypes.c_void_p).value for name in LIBM}
    twin._imports = {**addresses, **program._imports}
    return twin


def pytest_configure():
    real, link = detection.host_cpu(), Program._link
    assert AVX2.runs_on(real), "the simulation needs AVX2"
    simulated = dataclasses.replace(
        real, features=real.features | FEATURES, undetermined=real.undetermined - FEATURES
    )
    detection._detected = lambda: simulated
    detection.host_without.cache_clear()
    Program._link = lambda self: link(
        for_avx2(self) if FEATURES & {*self.target.features} else self
    )
