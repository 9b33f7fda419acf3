import pickle

import numpy as np
import pytest
from helpers import HALF_FLOATS, HAS_SIMD, assert_same, every, kernels, needs_simd

import ukernel as uk
from ukernel import vector as v

RANDOM = np.random.default_rng(7)
FRAME = RANDOM.integers(0, 256, (40, 50, 3), np.uint8)
MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
X = RANDOM.normal(0, 3, (700, 3)).astype(np.float32)


@uk.fuse
def to_model_input(frame, mean, std):
    x = uk.divide(uk.subtract(uk.cast(frame, dtype="float32"), mean), std)
    return uk.quantize(x, quant=uk.Quantization(0.02, -5), dtype="int8")


def assert_as_step_by_step(function, *inputs, vector=True, **params):
    """Each row gives the bits that the steps give, on simd rows or on their references."""
    names = []
    for kernel in kernels(uk.fuse(function), *inputs, vector=vector, **params):
        with uk.use(backends=["reference"] if kernel.name == "reference" else None):
            expected = function(*inputs, **params)
        results = kernel.run(*inputs)
        for pair in (
            zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
        ):
            assert_same(*pair, kernel.name, signed_zeros=False)
        names.append(kernel.name)
    return names


@pytest.mark.parametrize("statistics", [(MEAN, STD), (127.5, 58)])
def test_a_frame_to_a_model_input(statistics):
    mean, std = map(np.float32, statistics)
    steps = np.rint((FRAME.astype(np.float32) - mean) / std / np.float32(0.02))
    expected = np.clip(steps - 5, -128, 127).astype(np.int8)
    for kernel in kernels(to_model_input, FRAME, *statistics):
        assert_same(kernel.run(FRAME, *statistics), expected, kernel.name)
    assert_same(pickle.loads(pickle.dumps(kernel)).run(FRAME, *statistics), expected)


@pytest.mark.parametrize("dtype", ["float32", *HALF_FLOATS])
def test_every_step_rounds_as_it_does_alone(dtype):
    def chain(a, b, *, slope):
        gate = uk.sigmoid(uk.add(uk.multiply(a, b), 0.1))
        return uk.leaky_relu(uk.divide(uk.gelu(a), gate), alpha=slope), uk.exp(uk.minimum(a, b))

    a = uk.cast(X, dtype=dtype)
    assert_as_step_by_step(chain, a, a[:, :1], slope=0.3)


def test_operators_constants_and_scalars():
    @uk.fuse
    def mix(a, b, gain):
        return MEAN * -a + (1 - gain) * b / 3

    for kernel in kernels(mix, X, X, 0.25):
        out = np.empty_like(X)
        for part in kernel.window(X, X, 0.5).split(1000):
            kernel.run(X, X[::-1], 0.5, out=out, window=part)
        assert_same(out, MEAN * -X + 0.5 * X[::-1] / 3, kernel.name)


def test_integers_saturate_at_each_step():
    assert uk.fuse(lambda x: x * 2 - x)(np.array([100, 20], "int8")).tolist() == [27, 20]


def test_per_channel_steps_and_chains_within_chains():
    quant = uk.Quantization([0.1, 0.2, 0.3], [1, 2, 3], axis=-1)

    def there_and_back(frame):
        x = uk.dequantize(to_model_input(frame, MEAN, STD), quant=quant)
        return uk.quantize(uk.tanh(x), quant=quant, dtype="uint8")

    assert not any("lut" in name for name in assert_as_step_by_step(there_and_back, FRAME))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_a_function_of_one_byte_becomes_a_table(dtype):
    def curve(q):
        x = uk.sigmoid(uk.dequantize(q, quant=uk.Quantization(0.05, 3)))
        return uk.cast(uk.multiply(uk.power(x, 2.2), 100), dtype=dtype)

    assert assert_as_step_by_step(curve, every("int8").reshape(8, 32))[0].endswith("fused_lut")


def test_a_step_without_a_vector_body_runs_and_is_named():
    def chain(x):
        return uk.relu(uk.softplus(uk.cast(x, dtype="float64")))

    assert assert_as_step_by_step(chain, X, vector=False) == ["stepwise", "reference"]
    assert ("step 2, softplus on float64, has none" in str(uk.fuse(chain).explain(X))) == HAS_SIMD


@needs_simd
def test_an_outside_vector_body_is_a_row_and_a_step(scratch_table):
    @uk.operator("tests.softsign", elementwise=True)
    def softsign(x, *, knee=1.0):
        return x / (knee + abs(x))

    @v.body(softsign, "float32", "float16")
    def softsign_body(x, knee):
        return x / (knee + abs(x))

    for x in (X, X.astype(np.float16)):
        kernel = softsign.configure(x, knee=0.5)
        assert kernel.name.endswith("softsign_body")
        assert_same(kernel.run(x), x / (0.5 + abs(x)))
    assert_as_step_by_step(lambda x: uk.exp(softsign(x, knee=3)), X)


@needs_simd
def test_new_constants_shapes_and_scales_compile_nothing():
    def programs(x, factor):
        chain = uk.fuse(
            lambda x: uk.quantize(x * factor, quant=uk.Quantization(factor), dtype="int8")
        )
        row = next(row for row in chain.rows() if row.name == chain.explain(x).chosen)
        return row.prepare.programs(chain.problem(x))

    assert programs(X, 0.1) == programs(X[0], 7.0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x > 0 else -x, "cannot branch"),
        (lambda x: x or x, "cannot branch"),
        (lambda x: np.exp(x), "passed to NumPy"),
        (lambda x: np.where(True, x, x), "passed to NumPy"),
        (lambda x: np.asarray(x), "passed to NumPy"),
        (lambda x: x[0], "indexed"),
        (lambda x: 1.0, "results computed from the inputs"),
        (lambda x: uk.pack_channels(x, block=4), "pack_channels is not one"),
        (lambda x: uk.elu(x, alpha=x), "parameter of elu"),
        (lambda x: uk.exp(x, out=X), "no array as out="),
        (lambda x: x + np.ones(3), "uk.cast"),
    ],
)
def test_what_a_chain_cannot_hold_is_refused(function, cause):
    assert cause in uk.fuse(function).validate(X).reason
    with pytest.raises(uk.ValidationError, match=cause):
        uk.fuse(function)(X)


def test_a_table_keeps_the_signs_of_the_steps_zeros():
    def steps(q):
        return uk.divide(1, uk.relu(uk.multiply(uk.dequantize(q, quant=uk.Quantization(0.1)), -1)))

    q = every("int8")
    assert_same(uk.fuse(steps)(q), steps(q))


def test_powers_of_constants_abs_and_unsigned_negation():
    x = np.float32([-1, 2, 3])
    assert uk.fuse(lambda a: np.float32(2) ** abs(+a))(x).tolist() == [2, 4, 8]
    assert uk.fuse(lambda a: -a)(np.uint16([0, 7])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a: a // 2, "may use"),
        (lambda a: a * a.shape[0], "used as an array"),
        (lambda a: uk.fuse(lambda b: b + 1)(a, kernel="reference"), "no kernel="),
    ],
)
def test_validate_names_what_a_chain_cannot_hold(function, cause):
    assert cause in uk.fuse(function).validate(np.ones(3, np.float32)).reason
