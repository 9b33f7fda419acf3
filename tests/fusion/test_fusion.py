"""The forms in which people write functions, and the lifecycle of a fused one."""

import collections
import copy
import itertools
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import FLOATS, HALF_FLOATS, HAS_SIMD, assert_same, every, kernels, needs_simd

import ukernel as uk
from ukernel import vector as v
from ukernel.core import dtypes

pytestmark = pytest.mark.usefixtures("tracing_all")

RANDOM = np.random.default_rng(7)
FRAME = RANDOM.integers(0, 256, (40, 50, 3), np.uint8)
MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
X = RANDOM.normal(0, 3, (700, 3)).astype(np.float32)
WHOLE = RANDOM.integers(-9, 10, (20, 20)).astype(np.float32)  # whose sums are exact in any order
BYTES = np.uint8([0, 100, 250])

Pair = collections.namedtuple("Pair", "low high")


def assert_equal(given, expected, label=""):
    assert type(given) is type(expected), label
    if isinstance(expected, dict):
        given, expected = list(given.items()), list(expected.items())
    if isinstance(expected, tuple | list):
        for pair in zip(given, expected, strict=True):
            assert_equal(*pair, label)
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same(np.asarray(given), np.asarray(expected), label)
    else:
        assert given == expected, label


def plainly(function, *args, **kw):
    with np.errstate(all="ignore"):
        return function(*args, **kw)


def assert_as_plain(function, *inputs, vector=True, **params):
    """A call, a repeat of it and each kernel give the plain bits. Returns the kernels' names."""
    fused, names = uk.fuse(function), []
    for _ in range(3):
        assert_equal(fused(*inputs, **params), plainly(function, *inputs, **params))
    for kernel in kernels(fused, *inputs, vector=vector, **params):
        with uk.use(backends=["reference"] if kernel.name == "reference" else None):
            expected = plainly(function, *inputs, **params)
        assert_equal(kernel.run(*inputs), expected, kernel.name)
        names.append(kernel.name)
    return names


@uk.fuse
def to_model_input(frame, mean, std):
    return uk.quantize((frame - mean) / std, quant=uk.Quantization(0.02, -5), dtype="int8")


def counted(x, gain):
    counted.calls += 1
    return x * (1 - gain) + counted.offset


def divmod_of(a, b):
    return divmod(a, b)


def in_place(x):
    y = alias = x * 2
    y += 1
    np.maximum(y, 0, out=y)
    y **= 2
    return alias


def refilled(x):
    buffer = np.ones(3, np.float32)
    y = x * buffer
    buffer += 1
    return y + buffer


FORMS = {
    "bytes over an int": (lambda x: x / 255, BYTES),
    "wrap-around": (lambda x: (x * 2 - 7, -x, x // 0, x % 7, x**3), BYTES),
    "an int out of range": (lambda x: (x < 300, x > -1), BYTES),
    "Python's own arithmetic": (lambda x, b: x * (1 - b), np.float16([1000]), 0.9999),
    "a branch on a number": (lambda x, n: x * n if n > 1 else x + math.sqrt(n), X, 0.3),
    "the type of a number": (lambda x, n: x * (2 if type(n) is float else 3), X, 0.3),
    "an infinite number": (lambda x, n: x * n, X, 1e40),
    "lists": (lambda x, m, s: (x - m) / s[0] * len(m), X, [1, 2, 3], [0.1]),
    "NumPy scalars": (lambda x, a, b: x * a + b, X, np.float64(0.1), np.int8(3)),
    "a narrow scalar": (lambda x, a: x * a, X, np.float16(3)),
    "no axes": (lambda x, y: x * y + 1, np.array(2, "int8"), np.array(0.5, "float16")),
    "an argument as it is": (lambda x, y: (x, y, x), X, BYTES),
    "results of two shapes": (lambda x, m: (x - m, m * 2), X, MEAN),
    "an unused argument": (lambda x, y: x + 1, X, WHOLE),
    "empty": (lambda x: (x * 2, x.sum(-1), x.sum()), np.ones((3, 0), "float32")),
    "zeros and NaN": (lambda x: (x**0.5, 0 - x, x * -0.0), np.array([-0.0, 0, -np.inf, np.nan])),
    "transposed": (lambda x, y: x * y - x, WHOLE.T, np.broadcast_to(WHOLE[0], (20, 20))),
    "swapped bytes": (lambda x: x + 1, X.astype(X.dtype.newbyteorder())),
    "in place": (in_place, X),
    "a buffer that is refilled": (refilled, X),
    "sizes": (lambda x: (x + 1).sum(-1) / x.shape[-1] + len(x) * (x * 2).size + x.ndim, WHOLE),
    "dtypes": (lambda x: x.astype(x.dtype) + np.finfo(x.dtype).eps, X),
    "isinstance": (lambda x: x + 1 if isinstance(x, np.ndarray) else 0 * x, X),
    "a reduction across the rows' grain": (lambda x: x - x.sum(-1), WHOLE),
    "a reduction and its use": (lambda x: (top := x.max(-1), x - top, top * 2), WHOLE),
    "rows and then all": (lambda x, w: ((x * x).sum(-1) * w).max() + x, WHOLE, WHOLE[0]),
    "a nested function": (lambda x: to_model_input(x, MEAN, STD) + 1, FRAME),
    "saturation": (lambda x: uk.subtract(uk.multiply(x, 2), x), np.int8([100, 20])),
    "a wide number": (lambda x, n: uk.add(uk.multiply(x, 1.5), n), BYTES, -300),
    "a list beside an operator": (lambda x, m: uk.subtract(x, m) * 2, X, [1, 2, 3]),
    "a sum beside an operator": (lambda x: uk.multiply(x, (x > 0).sum()), WHOLE),
    "row-wise operators": (lambda x: uk.argmax(x * 2, -1) + uk.vecdot(x, x), WHOLE),
}
if np.lib.NumpyVersion(np.__version__) >= "2.1.0":  # before which it raises
    FORMS["a bound out of range"] = (lambda x, n: np.clip(x, -5, n), BYTES, 300)


@pytest.mark.parametrize("form", FORMS)
def test_the_answer_is_the_plain_functions(form):
    assert_as_plain(*FORMS[form])


def test_containers_keywords_and_other_arguments():
    def function(x, mode, y=MEAN, *, scale=2):
        low = np.minimum(x, y) if mode == "low" else x
        return {"pair": Pair(low * scale, [y * 2, None]), "count": x.size}

    fused = uk.fuse(function)
    for args, kw in [((X, "low"), {}), ((X, "", STD), {}), ((), {"x": X, "mode": "low", "y": 1})]:
        assert_equal(fused(*args, **kw, scale=0.5), function(*args, **kw, scale=0.5))
    assert uk.fuse(lambda a, b: a / b)(1, 4) == 0.25


def test_a_call_sees_what_the_function_reads_now():
    weights, gain = np.float32([1, 2, 3]), 2

    def function(x, bias=np.zeros(3, np.float32)):  # noqa: B008
        return x * gain * weights + bias * x

    fused = uk.fuse(function)
    for gain in (2, 2, 3, 0.0, -0.0, 1e40, np.nan, np.float64(0.1), 2**40, 2):  # noqa: B007
        weights += 1
        function.__defaults__[0][1] += 1
        assert_equal(fused(X), plainly(function, X))
        assert_equal(fused(X[:9]), plainly(function, X[:9]))


def test_numpys_errors_are_raised_for_every_number():
    fused = uk.fuse(lambda x, n: x + n)
    for n in (1, 2, 200):
        assert_equal(fused(BYTES, n), BYTES + n)
    for n in (256, -1):
        with pytest.raises(OverflowError):
            fused(BYTES, n)
    assert "OverflowError" in fused.explain(BYTES, 256).reason
    with pytest.raises(ValueError, match="broadcast"):
        fused(X, WHOLE)
    with pytest.raises(ValueError, match="broadcast"):
        uk.fuse(lambda x, y: np.hypot(x, y))(X, WHOLE)
    with pytest.raises(ValueError, match="negative"):
        uk.fuse(lambda x: 2**x)(np.int8([-1]))
    assert uk.fuse(lambda x: 2**x)(np.int8([3])).tolist() == [8]


def test_a_kernel_is_a_snapshot_and_so_are_its_copies():
    counted.calls, counted.offset = 0, np.float32([1, 2, 3])
    kernel = uk.fuse(counted).configure(uk.TensorInfo((None, 3), "float32"), 0.5)
    counted.offset += 1
    calls = counted.calls
    copies = kernel, copy.copy(kernel), copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))
    for run in [each.run for each in copies] + [pickle.loads(pickle.dumps(kernel.run))]:
        for x, gain in ((X, 0.5), (X[:5], 0.9999)):
            assert_same(run(x, gain), x * (1 - gain) + np.float32([1, 2, 3]))
    assert counted.calls == calls


def test_a_kernels_number_may_become_zero_or_cease_to_be():
    scaled = uk.fuse(lambda x, gain: x * gain)
    for first, later in [(0.0, 2.0), (2.0, 0.0)]:
        assert_same(scaled.configure(X, first).run(X, later), X * later)
    assert uk.fuse(lambda x: np.abs(x)).configure([1, 2]).run([0, -3]).tolist() == [0, 3]


def test_a_kernel_refuses_a_number_whose_class_would_take_another_path():
    kernel = uk.fuse(lambda x, k: x * (k / 255 if isinstance(k, int) else k)).configure(X, 51)
    assert_same(kernel.run(X, 102), X * 0.4)
    with pytest.raises(uk.ValidationError, match="configure again"):
        kernel.run(X, 0.5)


def test_a_kernel_refuses_a_number_that_would_take_another_path():
    kernel = uk.fuse(lambda x, n: x / n if n else x).configure(X, 2.0)
    assert_same(kernel.run(X, 3.0), X / 3.0)
    with pytest.raises(uk.ValidationError, match=r"(?s)was True.*test_fusion\.py"):
        kernel.run(X, 0.0)
    with pytest.raises(uk.ValidationError, match="configure again"):
        uk.fuse(lambda x, n: x < n).configure(BYTES, 300).run(BYTES, 5)
    with pytest.raises(uk.ValidationError, match="wanted shape"):
        uk.fuse(lambda x, y: x / len(y)).configure(X, MEAN).run(X, MEAN[:2])
    powers = uk.fuse(lambda x, n: x**n).configure(X, 2.0).run(X, -1.0)
    np.testing.assert_array_max_ulp(powers, X**-1.0, 0 if HAS_SIMD else 4)


@pytest.mark.parametrize(
    ("function", "first", "second", "message"),
    [
        (lambda x, p: x**p, 3, -1, "now it is 'negative'"),
        (lambda x, p: np.power(x, p), 3, -1, "now it is 'negative'"),
        (lambda x, flag: -x if flag is True else x + 1, False, True, "now it is True"),
        (lambda x, limit: x < limit, 300, 3, "was 'an int from 256 to 32767'"),
    ],
)
def test_a_kernel_refuses_a_number_that_its_steps_are_wrong_for(function, first, second, message):
    x = np.int8([2, -3])
    kernel = uk.fuse(function).configure(x, first)
    assert_same(kernel.run(x, first), function(x, first))
    with pytest.raises(uk.ValidationError, match=message):
        kernel.run(x, second)


def test_a_kernels_flag_may_change_if_it_is_only_data():
    x = np.float32([2, -3])
    assert_same(uk.fuse(lambda x, off: x * (1 - off)).configure(x, True).run(x, False), x)


def test_a_kernel_fills_integers_with_a_fraction_as_numpy_does():
    x = np.int16([2, -3])
    kernel = uk.fuse(lambda x, value: np.full_like(x, value)).configure(x, 1.5)
    assert_same(kernel.run(x, -2.7), np.int16([-2, -2]))


def test_configure_says_what_to_do_about_a_word_or_an_open_size():
    rows = uk.TensorInfo([None], "float32")
    assert "keyword-only" in str(uk.fuse(lambda x, mode: -x).validate(rows, "fast"))
    message = str(uk.fuse(lambda x: sum(x * k for k in range(len(x)))).validate(rows))
    assert "cannot fuse a size that is None" in message


def test_containers_go_to_an_inner_function_and_keep_their_class():
    x, inner = np.float32([2, -3]), uk.fuse(lambda parts: parts[0] * parts[1])
    result = uk.fuse(lambda x: collections.OrderedDict(y=inner([x, x + 1])))(x)
    assert type(result) is collections.OrderedDict
    assert_same(result["y"], np.float32([6, 6]))


GAIN = [2.0]


@uk.fuse
def amplified(y):
    return y * GAIN[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_copies_of_a_layer_keep_its_activation_as_it_was(dtype, monkeypatch):
    x = np.ones((1, 3), dtype)
    layer = uk.dense.configure(x, weights=x, activation=amplified)
    monkeypatch.setitem(globals(), "GAIN", [5.0])
    for kernel in (layer, copy.copy(layer), pickle.loads(pickle.dumps(copy.deepcopy(layer)))):
        assert (kernel.name, kernel.run(x).item()) == (layer.name, 6)
    assert uk.dense(x, x, activation=amplified).item() == 15


def test_a_frame_to_a_model_input_in_windows():
    steps = np.rint((FRAME.astype(np.float32) - MEAN) / STD / np.float32(0.02))
    expected = np.clip(steps - 5, -128, 127).astype(np.int8)
    for kernel in kernels(to_model_input, FRAME, MEAN, STD):
        out = np.empty_like(expected)
        for part in kernel.window(FRAME, MEAN, STD).split(7):
            kernel.run(FRAME, MEAN, STD, out=out, window=part)
        assert_same(out, expected, kernel.name)


@pytest.mark.parametrize("function", [lambda x: (x + 1, x * x), lambda x: (x - x.max(), x + 1)])
def test_an_output_may_be_an_input(function):
    for kernel in kernels(uk.fuse(function), X):
        x, other = X.copy(), np.empty_like(X)
        assert_equal(kernel.run(x, out=(x, other)), function(X), kernel.name)


@pytest.mark.parametrize("dtype", ["float32", *HALF_FLOATS])
def test_every_operator_rounds_as_it_does_alone(dtype):
    def chain(a, b, *, slope):
        gate = uk.sigmoid(uk.add(uk.multiply(a, b), 0.1))
        return uk.leaky_relu(uk.divide(uk.gelu(a), gate), alpha=slope), uk.exp(uk.minimum(a, b))

    a = uk.cast(X, dtype=dtype)
    assert_as_plain(chain, a, a[:, :1], slope=0.3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_of_floats_are_exact(dtype):
    size = dtypes.resolve(dtype).itemsize
    a, b = RANDOM.integers(0, 256, (2, 500 * size), np.uint8).view(dtypes.resolve(dtype))
    assert_as_plain(lambda a, b: (a % b, a // b, np.fmod(a, b)), a, b)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_integer_division_is_exact_at_and_beside_every_multiple(dtype):
    low, high = dtypes.limits(dtype)
    shifts = np.sort(RANDOM.integers(0, dtypes.bits(dtype), 4096)).astype(dtype)
    a = RANDOM.integers(low, high, 4096, dtype, endpoint=True) >> shifts
    b = RANDOM.integers(low, high, 4096, dtype) >> np.maximum(shifts, RANDOM.permutation(shifts))
    a[:2], b[:2] = (low, high), max(low, -1)
    multiples = plainly(lambda: a // b * b)
    assert_as_plain(divmod_of, np.stack([a, multiples, multiples - 1, multiples + 1]), b)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64"])
def test_a_conversion_that_numpy_leaves_undefined_saturates(dtype):
    x, (low, high) = np.array([np.nan, -np.inf, 1e30, -0.9, 2.9]), dtypes.limits(dtype)
    for kernel in kernels(uk.fuse(lambda x: x.astype(dtype)), x):
        assert kernel.run(x).tolist() == [0, low, high, 0, 2], kernel.name


def test_per_channel_steps():
    quant = uk.Quantization([0.1, 0.2, 0.3], [1, 2, 3], axis=-1)

    def there_and_back(codes):
        return uk.quantize(uk.tanh(uk.dequantize(codes, quant=quant)), quant=quant, dtype="uint8")

    assert not any("lut" in name for name in assert_as_plain(there_and_back, FRAME))
    assert_as_plain(lambda q: uk.dequantize(q, quant=quant).max(-1), FRAME, vector=False)


@pytest.mark.parametrize("dtype", ["int8", "bool", "float16", "float64"])
def test_a_costly_function_of_one_byte_becomes_a_table(dtype):
    def curve(q):
        x = uk.sigmoid(uk.dequantize(q, quant=uk.Quantization(0.05, 3)))
        return uk.cast(np.floor(uk.power(x, 2.2) * 100), dtype=dtype)

    assert assert_as_plain(curve, every("int8").reshape(8, 32))[0].endswith("fused_lut")
    assert "lut" not in uk.fuse(lambda x: x + 1).explain(BYTES).chosen


def test_a_table_keeps_the_signs_of_the_steps_zeros():
    def steps(q):
        return uk.divide(1, uk.relu(uk.multiply(uk.dequantize(q, quant=uk.Quantization(0.1)), -1)))

    q = every("int8")
    assert_same(uk.fuse(steps)(q), steps(q))


@needs_simd
def test_a_softmax_and_a_cosine_are_one_kernel_each():
    def softmax(x):
        powers = np.exp(x - x.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def cosine(a, b):
        return (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.sqrt((b**2).sum(-1)))

    a, b = RANDOM.normal(0, 1, (2, 9, 300)).astype(np.float32)
    for function, inputs in ((softmax, [a]), (cosine, [a, b])):
        fused = uk.fuse(function)
        np.testing.assert_allclose(fused(*inputs), function(*inputs), rtol=1e-5, atol=1e-7)
        row = next(
            row for row in fused.implementations() if row.name == fused.explain(*inputs).chosen
        )
        assert len(row.prepare.programs(fused.problem(*inputs))) == 1


def test_a_step_without_a_vector_body_runs_and_is_named():
    def chain(x):
        return np.nextafter(x * 2 + 1, x) - 1

    assert assert_as_plain(chain, X, vector=False) == ["stepwise", "reference"]
    (left,) = uk.fuse(chain).explain(X).exits
    assert left.reason == "nextafter is not a step here: it has no vector body"
    why = uk.fuse(chain).explain(uk.TensorInfo.of(X))
    assert [not step.reason for step in why.steps] == [HAS_SIMD, HAS_SIMD, False, HAS_SIMD]
    line = chain.__code__.co_firstlineno + 1
    assert f"nextafter -> float32  test_fusion.py, line {line}  no vector body" in str(why)


def test_a_graph_follows_the_policy():
    fused = uk.fuse(lambda x: x * 2 + 1)
    assert_same(fused(X), X * 2 + 1)
    with uk.use(backends=[]), pytest.raises(uk.ValidationError, match="policy"):
        fused(X)


def test_scipys_ufuncs():
    special = pytest.importorskip("scipy.special")
    assert_as_plain(lambda x: special.gammaln(x * 2) + 1, X, vector=False)
    fused = uk.fuse(lambda x: special.erf(x) * special.expit(x))
    assert fused.explain(X).chosen.endswith("fused") == HAS_SIMD
    np.testing.assert_allclose(fused(X), special.erf(X) * special.expit(X), rtol=1e-6)


@pytest.mark.parametrize("backends", [None, ["portable"]])
@pytest.mark.parametrize("shape", [(1 << 19,), (1 << 13, 64)])
@pytest.mark.medium
def test_memory_does_not_grow_with_the_steps(backends, shape):
    def long(x):
        y = x
        for k in range(20):
            y = np.nextafter(y * 0.5 + k, x)
        return y - y.max(-1, keepdims=True)

    x = RANDOM.random(shape)
    with uk.use(backends=backends, threads=1):
        fused = uk.fuse(long).configure(x).run
        assert_same(fused(x), long(x))
        tracemalloc.start()
        fused(x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < (3.2 if len(shape) == 1 else 2.2) * x.nbytes


def test_an_array_that_many_steps_read_is_copied_once():
    x, weights = RANDOM.random((2, 1 << 16))
    fused = uk.fuse(lambda x: sum(x * weights for _ in range(20)))
    fused(x)
    tracemalloc.start()
    fused(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


def test_an_activation_is_seen_as_it_is_now_and_cannot_reduce():
    gain, weights = 2, np.eye(20, dtype=np.float32)
    scaled = uk.fuse(lambda y: y * gain)
    for gain in (2, 2, 2, 3):
        assert np.array_equal(uk.dense(WHOLE, weights, activation=scaled), WHOLE * gain)
    centred = uk.fuse(lambda y: y - y.max())
    assert "reduces" in uk.dense.validate(WHOLE, weights, activation=centred).reason


def test_more_arrays_than_one_loop_takes():
    def weighted(x):
        return sum(x * np.float32([k, 1, 2]) for k in range(70))

    assert assert_as_plain(weighted, X, vector=False) == ["stepwise", "reference"]


@needs_simd
def test_the_policy_chooses_the_steps():
    fused = uk.fuse(lambda x: uk.exp(x) + 1)
    assert fused.explain(X).chosen.endswith("fused")
    with uk.use(exclude=["*_exp"]):
        why = fused.explain(X)
        assert why.chosen == "stepwise" and "reference" in why.steps[0].reason
        assert_same(fused(X), uk.exp(X, kernel="reference") + 1)
    assert not np.array_equal(fused(X), uk.exp(X, kernel="reference") + 1)
    with uk.use(backends=["portable"]):
        assert all(step.reason for step in fused.explain(X).steps)
    with pytest.raises(uk.ValidationError, match="unknown kernel"):
        fused(X, kernel="none")


@needs_simd
def test_an_outside_vector_body_is_an_implementation_and_a_step(scratch_table):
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
    assert_as_plain(lambda x: uk.exp(softsign(x, knee=3)), X)


def test_an_implementation_of_the_function_itself_gets_its_arguments():
    fused = uk.fuse(lambda x, n: x * (1 - n))
    fused.implementation("marked", when=uk.selectors.dtype("float32"))(lambda x, n: x + n)
    assert_same(fused(X, 0.25), X + 0.25)
    assert_same(fused.configure(X, 0.25).run(X, 0.5), X + 0.5)
    assert_same(fused(BYTES, 0.25), BYTES * 0.75)


@needs_simd
def test_new_constants_shapes_and_scales_compile_nothing():
    def programs(x, factor):
        quant = uk.Quantization(factor)
        chain = uk.fuse(lambda x: uk.quantize(x * factor, quant=quant, dtype="int8"))
        row = next(row for row in chain.implementations() if row.name == chain.explain(x).chosen)
        return row.prepare.programs(chain.problem(x))

    assert programs(X, 0.1) == programs(X[0], 7.0)


@needs_simd
def test_a_number_that_keeps_changing_prepares_no_more_kernels(caplog):
    fused, x = uk.fuse(lambda x, rate: x - rate * x + 1), np.tile(X, 40)
    for rate in (0.1, 0.2):
        fused(x, rate)
    with caplog.at_level("DEBUG", "ukernel"):
        for rate in (0.3, -np.inf, 0.0):
            assert_same(fused(x, rate), plainly(lambda: x - rate * x + 1))  # noqa: B023
        assert not caplog.records
        fused(x.astype(float), 0.5)
        assert caplog.records


def changes_its_argument(x):
    x += 1
    return x


def swallows(x):
    try:
        return x * float(x.max())
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.max() > 0 else -x, "a branch"),
        (lambda x: x * math.exp(x.max()), "Python number"),
        (lambda x: x[x > 0], "getitem"),
        (lambda x: np.sum(x, where=x > 0), "sum with these arguments"),
        (lambda x: np.cumsum(x), "cumsum"),
        (lambda x: np.where(x > 0), "where with these arguments"),
        (lambda x: np.add(x, 1, out=X.copy()), "a real array"),
        (lambda x: np.add(x.T[1:], 1, out=x.T[1:]), "a change to an argument"),
        (changes_its_argument, "a change to an argument"),
        (swallows, "Python number"),
        (lambda x: uk.exp(x, out=X.copy()), "a write to a real array"),
    ],
)
def test_what_a_kernel_cannot_hold_is_refused_at_its_line_but_a_call_does_it(function, cause):
    line = function.__code__.co_firstlineno + {changes_its_argument: 1, swallows: 2}.get(
        function, 0
    )
    fused = uk.fuse(function)
    assert not fused.validate(uk.TensorInfo.of(X)) and fused.validate(X)
    with pytest.raises(uk.ValidationError, match=rf"(?s){cause}.*test_fusion\.py, line {line}: "):
        fused.configure(X)
    np.testing.assert_allclose(fused(X.copy()), function(X.copy()), 1e-5)


def stencil(u):
    v = np.asarray(u) * 2
    edge = v[0]
    v[1:-1] = u[2:] + u[:-2]
    v[u > 3] = 0
    v += 1
    return v.T, edge + np.roll(u, 1, 0).sum(0)


@pytest.mark.parametrize(
    "function",
    [
        stencil,
        lambda x: (x[:, None] - x[None]).max(-1).argmin(0),
        lambda x: np.concatenate([np.diff(x * x, axis=0), np.pad(x, ((1, 0), (0, 0)))]) + 1,
        lambda x: x[:, :3] @ WHOLE[:3] + (x @ x.T).sum(),
        lambda x: WHOLE[0][x.astype(int)] - x.reshape(-1, 4, 5).min((0, 2)).sum(),
    ],
)
@pytest.mark.medium
def test_a_kernel_takes_views_joins_and_writes_to_its_own_values(function):
    kernel = uk.fuse(function).configure(uk.TensorInfo((None, 20), "float32"))
    for run, x in itertools.product(
        (kernel.run, pickle.loads(pickle.dumps(kernel)).run), (WHOLE, WHOLE[:7])
    ):
        given, expected = (y if type(y) is tuple else [y] for y in (run(x), function(x)))
        assert all(np.array_equal(*pair) for pair in zip(given, expected, strict=True))


@needs_simd
def test_the_first_implementation_that_has_a_body_is_inlined(scratch_table):
    x, weights = np.float32([[-1, 2]]), np.eye(2, dtype=np.float32)
    chain = uk.fuse(lambda x: uk.relu(x * 2) + 1)
    uk.relu.register("bodiless")(lambda problem: lambda x, out: out.fill(7))
    assert chain(x).tolist() == [[1, 5]] and chain.explain(x).chosen.endswith("_fused")
    assert "passed over bodiless, which has no vector body" in str(chain.explain(x))

    uk.vector.body(uk.relu, "float32", name="negating")(lambda x: -x)
    assert chain(x).tolist() == [[3, -3]]
    assert uk.dense(x, weights, activation=uk.relu).tolist() == [[1, -2]]


@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.parametrize(
    "function", [lambda x, y: (x + y, x * 2), lambda x, y: (y, x), lambda x, y: (y[::-1] + 1, x)]
)
def test_a_call_may_write_its_results_over_its_arguments(function, size):
    x, y = np.arange(size, dtype=np.float32), np.arange(size, dtype=np.float32) % 7
    expected = function(x.copy(), y.copy())
    first, second = uk.fuse(function)(x, y, out=(x, y))
    assert first is x and second is y
    assert_same(x, expected[0])
    assert_same(y, expected[1])
