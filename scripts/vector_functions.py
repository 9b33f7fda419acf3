"""The functions of `ukernel.vector` as kernels, so that they can be measured one by one."""

import functools

import ukernel as uk
from ukernel import vector


@functools.cache
def operator_for(name):
    """An operator whose vector rows are that function alone. Its reference must not be run."""

    def of_one(x):
        raise NotImplementedError(f"vector.{name} needs a CPU with a vector target")

    def of_two(base, exponent):
        return of_one(base)

    define = uk.operator(f"measured.{name}", elementwise=True)
    operator = define(of_two if name == "power" else of_one)
    vector.body(operator, "float32", "float64")(getattr(vector, name))
    return operator


def kernel_for(name, dtype, **options):
    """That operator, for one-dimensional inputs of any length."""
    inputs = [uk.TensorInfo((None,), dtype)] * (2 if name == "power" else 1)
    with uk.use(threads=1):
        return operator_for(name).configure(*inputs, **options)
