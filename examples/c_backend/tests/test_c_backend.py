import numpy as np
import pytest

import ukernel as uk

test_rows = uk.testing.tests_for(backend="c_example")

FEATURES = uk.host_cpu().features & {"avx2", "neon"}
SAMPLES = uk.TensorInfo((None,), "int16")


@pytest.mark.skipif(not FEATURES, reason="needs AVX2 or NEON")
@pytest.mark.parametrize("shapes", [(1000, 1000), ((50, 3), 3), ((40, 33), (40, 1)), (99, ())])
def test_the_c_row_is_chosen_and_saturates(shapes):
    random = np.random.default_rng(0)
    a, b = (random.integers(-32768, 32768, shape, np.int16) for shape in shapes)
    kernel = uk.add.configure(a, b)
    assert kernel.backend == "c_example"
    expected = np.clip(a.astype(np.int32) + b, -32768, 32767)
    np.testing.assert_array_equal(kernel.run(a, b), expected)


def test_it_leaves_wrapping_to_other_rows():
    assert uk.add.configure(SAMPLES, SAMPLES, overflow="wrap").backend != "c_example"


@pytest.mark.parametrize(
    ("machine", "flags", "row"),
    [
        ("aarch64", ["asimd"], "c_neon_i16_add"),
        ("x86_64", ["sse2", "sse4_1", "avx", "avx2"], "c_avx2_i16_add"),
        ("x86_64", ["sse2"], "reference"),
    ],
)
def test_each_cpu_gets_its_own_row(machine, flags, row):
    board = uk.Cpu.from_cpuinfo({"arch_string_raw": machine, "flags": flags})
    assert uk.add.explain(SAMPLES, SAMPLES, cpu=board).chosen == row
