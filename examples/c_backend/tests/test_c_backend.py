import pickle

import numpy as np
import pytest

import ukernel as uk

test_conformance = uk.testing.tests_for(backend="c_example")

FEATURES = uk.host_cpu().features & {"avx2", "neon"}
SAMPLES = uk.TensorInfo((None,), "int16")


@pytest.mark.skipif(not FEATURES, reason="needs AVX2 or NEON")
@pytest.mark.parametrize("shapes", [(1000, 1000), ((50, 3), 3), ((40, 33), (40, 1)), (99, ())])
def test_the_c_kernel_is_chosen_and_saturates(shapes):
    random = np.random.default_rng(0)
    a, b = (random.integers(-32768, 32768, shape, np.int16) for shape in shapes)
    kernel = uk.add.configure(a, b)
    assert kernel.backend == "c_example"
    expected = np.clip(a.astype(np.int32) + b, -32768, 32767)
    np.testing.assert_array_equal(kernel.run(a, b), expected)


def test_it_leaves_wrapping_to_other_implementations():
    assert uk.add.configure(SAMPLES, SAMPLES, overflow="wrap").backend != "c_example"


@pytest.mark.parametrize(
    ("machine", "flags", "name"),
    [
        ("aarch64", ["asimd"], "c_neon_i16_add"),
        ("x86_64", ["sse2", "sse4_1", "avx", "avx2", "fma"], "c_avx2_i16_add"),
        ("x86_64", ["sse2"], "reference"),
    ],
)
def test_each_cpu_gets_its_own_implementation(machine, flags, name):
    board = uk.Cpu.from_cpuinfo({"arch_string_raw": machine, "flags": flags})
    assert uk.add.explain(SAMPLES, SAMPLES, cpu=board).chosen == name


@pytest.mark.skipif(not FEATURES, reason="needs AVX2 or NEON")
@pytest.mark.parametrize("stored_as", ["float32", "float16"])
def test_one_layer_serves_any_rows_in_any_layout_and_survives_pickling(stored_as):
    random = np.random.default_rng(0)
    weights = random.normal(size=(50, 300)).astype(stored_as)
    bias = random.normal(size=50).astype("float32")
    layer = uk.dense.configure(uk.TensorInfo((None, 300), "float32"), weights=weights, bias=bias)
    assert layer.backend == "c_example"
    for rows in (1, 7, 400):
        x = random.normal(size=(rows, 300)).astype("float32")
        expected = x.astype(float) @ weights.T + bias
        np.testing.assert_allclose(layer.run(x), expected, atol=1e-4)
        np.testing.assert_array_equal(layer.run(np.asfortranarray(x)), layer.run(x))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer)).run(x), layer.run(x))


def test_it_leaves_weights_that_are_an_input_to_other_implementations():
    x, weights = np.ones((2, 3), "float32"), np.ones((4, 3), "float32")
    assert uk.dense.configure(x, weights).backend != "c_example"
