"""Conversions of vectors whose lanes are not a power of two, which LLVM has aborted on."""

import pytest
from helpers import needs_simd, python

pytestmark = [needs_simd, pytest.mark.medium]

# An abort would end the interpreter, so each target has one of its own.
EVERY_CONVERSION = """
    import itertools
    from ukernel.codegen import conversions
    from ukernel.codegen.ir import Function
    from ukernel.codegen.jit import Program
    from ukernel.codegen.memory import pointer_parameters
    from ukernel.codegen.targets import AVX2, AVX512, NEON, NEON_FP16, Target

    SVE = Target("sve", "aarch64", ("neon", "sve"), 32, 32, attributes=("vscale_range(2,2)",))
    integers = ["int8", "uint8", "int16", "int32", "int64"]
    floats = ["float16", "bfloat16", "float32", "float64"]
    functions = []
    for lanes, source, dtype in itertools.product(LANES, integers + floats, integers + floats):
        if source == "int64" and dtype in floats[:2]:  # refused, since it would round twice
            continue
        fn = Function(TARGET, f"from_{source}_to_{dtype}_{lanes}", "ptr", "ptr", "ptr")
        x, converted, wrapped = pointer_parameters(fn, 3)
        value = x.load(source, lanes)
        converted.store(value.to(dtype))
        if source in integers and dtype in integers:
            wrapped.store(value.wrap(dtype))
        functions.append(fn)
    text = Program(*functions).assembly()
    print(sum(f"{fn.name}:" in text for fn in functions))
"""


@pytest.mark.parametrize("target", ["AVX2", "AVX512", "NEON", "NEON_FP16", "SVE"])
def test_every_conversion_compiles(target):
    lanes = (3, 6, 24)
    source = EVERY_CONVERSION.replace("TARGET", target).replace("LANES", str(lanes))
    assert int(python(source)) == (9 * 9 - 2) * len(lanes)
