"""A ukernel backend with one hand-written C kernel."""

import ukernel as uk
from ukernel.selectors import contiguous, cpu, dtype, param, quantized
from ukernel_c_example import _loops


@uk.hookimpl
def ukernel_register(registry):
    saturating_int16 = dtype("int16") & ~quantized() & param(overflow="saturate")
    for feature, arch in (("avx2", "x86_64"), ("neon", "aarch64")):
        registry.add(
            uk.add,
            name=f"c_{feature}_i16_add",
            when=saturating_int16 & cpu(feature, arch=arch) & contiguous(),
            prepare=lambda problem: uk.NativeLoop(_loops.add_int16),
        )
