"""Operators for the functions of `ukernel.vector` that have none, so that they can be measured."""

import numpy as np

import ukernel as uk
from ukernel import vector


@uk.operator("measured.log2", elementwise=True)
def log2(x):
    return np.log2(x)


@uk.operator("measured.log10", elementwise=True)
def log10(x):
    return np.log10(x)


vector.body(log2, "float32", "float64")(vector.log2)
vector.body(log10, "float32", "float64")(vector.log10)


def vector_kernel(operator, *inputs, **params):
    """The kernel that runs by default, which must be a vector kernel and not a fallback."""
    with uk.use(threads=1):
        kernel = operator.configure(*inputs, **params)
    if kernel.name == "reference" or kernel.backend == "portable":
        raise SystemExit(f"{operator.name} has no vector kernel on this CPU; it runs {kernel.name}")
    return kernel
