"""A ukernel backend with two kernels in C: an elementwise loop, and a dense layer."""

import ukernel as uk
from ukernel.selectors import contiguous, cpu, dtype, ndim, param, quantized
from ukernel_c_example import _loops
from ukernel_c_example.dense import prepare_dense

CPUS = {"avx2": cpu("avx2", "fma", arch="x86_64"), "neon": cpu("neon", arch="aarch64")}


@uk.hookimpl
def ukernel_register(registry):
    saturating_int16 = dtype("int16") & ~quantized() & param(overflow="saturate")
    # Only weights that come by keyword are known at configure. Others are a second input.
    plain_layer = ~ndim(2, operand=1) & param(activation=None, weights_quant=None)
    for name, runs_here in CPUS.items():
        registry.add(
            uk.add,
            f"c_{name}_i16_add",
            when=saturating_int16 & runs_here & contiguous(),
            prepare=lambda problem: uk.NativeLoop(_loops.add_int16),
        )
        registry.add(
            uk.dense,
            f"c_{name}_f32_dense",
            when=dtype("float32") & plain_layer & runs_here,
            prepare=prepare_dense,
        )
