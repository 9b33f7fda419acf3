"""A library with one operator, and two implementations of it."""

import numpy as np

import ukernel as uk
from ukernel.selectors import contiguous, dtype, importable, size


def infer(x, weight, *, eps):
    if x.dtype.kind != "f" or x.dtype != weight.dtype or weight.shape != x.shape[-1:] or not x.ndim:
        raise uk.ValidationError(f"wanted floats [..., N] and [N] alike; given {x} and {weight}")
    return x


SHAPES = [(64, 512), (3, 5, 333), (1, 7)]
CASES = [uk.Case(uk.TensorInfo(s, "float32"), uk.TensorInfo(s[-1], "float32")) for s in SHAPES]


@uk.operator("mylib.rmsnorm", infer, cases=CASES)
def rmsnorm(x, weight, *, eps=1e-6):
    """x over its root mean square along the last axis, times weight."""
    x = x.astype(np.float64)
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + eps) * weight


@rmsnorm.register(
    "numba_f32_rmsnorm",
    when=dtype("float32") & contiguous() & importable("numba"),
    prefer=size(min=4096),  # less is not worth importing Numba for
)
def prepare(problem):
    from mylib.jit import rmsnorm_rows  # imports Numba, so only once this row is chosen

    eps = float(problem.params["eps"])
    return lambda x, weight, out: rmsnorm_rows(x.ravel(), weight, eps, out.ravel())
