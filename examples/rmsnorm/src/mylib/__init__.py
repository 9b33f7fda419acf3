"""A library with one operator, and two implementations of it."""

import numpy as np

import ukernel as uk
from ukernel.selectors import contiguous, dtype, importable, size


def infer(x, weight, *, eps):
    if x.dtype.kind != "f" or x.dtype != weight.dtype:
        raise uk.ValidationError(f"wanted floats of one dtype; given {x} and {weight}")
    return x.dtype


@uk.operator("mylib.rmsnorm", infer, signature="(n),(n)->(n)")
def rmsnorm(x, weight, *, eps=1e-6):
    """x over its root mean square along the last axis, times weight."""
    x = x.astype(np.float64)
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + eps) * weight


@rmsnorm.register(
    "numba_f32_rmsnorm",
    when=dtype("float32") & contiguous() & importable("numba"),
    prefer=size(min=4096),  # less is not worth importing Numba for
    any_size=True,
)
def prepare(problem):
    from mylib.jit import rmsnorm_loop  # imports Numba, so only once this is chosen

    eps = np.array([problem.params["eps"]], np.float64)
    return uk.NativeLoop(rmsnorm_loop.address, data=eps.ctypes.data, keepalive=eps)
