"""Gives ukernel a target for Arm CPUs whose SVE registers have 256 bits, such as Graviton 3."""

import ctypes
import sys

import ukernel as uk
from ukernel import vector

REGISTER_BYTES = 32

_PR_SVE_GET_VL = 51
_PR_SVE_VL_LEN_MASK = 0xFFFF


def has_that_vector_length() -> bool:
    """Whether Linux gives this process registers of the length that the code is compiled for.

    At any other length that code gives wrong results in silence, so having SVE is not enough.
    """
    if sys.platform != "linux":
        return False
    answer = ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)
    return answer >= 0 and answer & _PR_SVE_VL_LEN_MASK == REGISTER_BYTES


@uk.hookimpl
def ukernel_register(registry: uk.Registry) -> None:
    uk.define_feature("sve256", has_that_vector_length, needs=["sve"])
    units = REGISTER_BYTES // 16  # LLVM counts a register's length in units of 128 bits
    target = vector.Target(
        "sve256",
        "aarch64",
        features=("neon", "sve", "sve256"),
        width=REGISTER_BYTES,
        registers=32,
        tiles={"float32": (6, 4)},
        attributes=(f"vscale_range({units},{units})",),
    )
    registry.add_target(target, before="neon")
