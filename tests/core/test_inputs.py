"""What people really pass."""

import array
import contextlib
import warnings
from fractions import Fraction

import numpy as np
import pytest
from helpers import FLOATS, assert_same

import ukernel as uk
from ukernel.core.dtypes import resolve
from ukernel.ops.unary import ACTIVATIONS
from ukernel.testing.values import extremes

X = np.array([[-1, 2, -3], [4, -5, 6]], np.float32)
RELU = np.maximum(X, 0)


def test_lists_take_the_dtype_beside_them():
    assert_same(uk.relu(X.tolist()), RELU.astype(np.float64))
    assert_same(uk.add(X, [1, 2, 0.1]), X + np.array([1, 2, 0.1], np.float32))
    assert_same(uk.relu(list(X)), RELU)
    assert uk.add(2, 0.5) == 2.5


def test_memory_maps_buffers_and_read_only_arrays(tmp_path):
    X.tofile(tmp_path / "x")
    out = np.memmap(tmp_path / "y", np.float32, "w+", shape=X.shape)
    assert uk.relu(np.memmap(tmp_path / "x", np.float32, "r", shape=X.shape), out=out) is out
    out.flush()
    assert_same(np.fromfile(tmp_path / "y", np.float32), RELU.ravel())
    buffer = array.array("f", X.ravel())
    uk.relu(buffer, out=buffer)
    assert list(buffer) == RELU.ravel().tolist()
    assert_same(uk.relu(np.broadcast_to(X[0], X.shape)), RELU[[0, 0]])


class OnTheGpu:
    """Converts without complaint, as some GPU arrays do."""

    def __array__(self, *args, **kwargs):
        return X


class WithCudaInterface(OnTheGpu):
    __cuda_array_interface__ = None


class WithDlpackDevice(OnTheGpu):
    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.ma.masked_less(X, 0), "masked array"),
        (list(np.ma.masked_less(X, 0)), "masked array"),
        (X.astype(object), "object"),
        (X.astype(str), "given .*(U|str)"),
        (None, "NoneType"),
        ([[1, 2], [3]], "list"),
        (WithCudaInterface(), "GPU"),
        (WithDlpackDevice(), "GPU"),
        (uk.TensorInfo(X.shape, "float32", device="cuda"), "cuda|TensorInfo"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_be_misread_is_refused_by_name(value, cause):
    assert not uk.relu.validate(value)
    for call in (uk.relu, uk.relu.configure(X).run):
        call(X)
        with pytest.raises(uk.ValidationError, match=cause):
            call(value)


def test_a_masked_out_is_refused():
    uk.relu(X, out=X.copy())
    with pytest.raises(uk.ValidationError, match="masked array"):
        uk.relu(X, out=np.ma.masked_less(X, 0))


def test_an_out_with_interleaved_strides_is_not_mistaken_for_overlapping():
    out = np.lib.stride_tricks.as_strided(np.zeros(8, np.float32), X.shape, (12, 8))
    assert_same(uk.relu(X, out=out), RELU)


@pytest.mark.parametrize("backend", ["simd", "portable", "reference"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_defined_results_raise_no_floating_point_warning(dtype, backend):
    x = extremes(resolve(dtype))
    calls = [(op, (x,), dict(how.examples[0])) for op, how in ACTIVATIONS.items()]
    calls += [(op, (x[:, None], x), {}) for op in (uk.divide, uk.power, uk.multiply, uk.minimum)]
    calls += [(uk.cast, (x,), {"dtype": name}) for name in ("float16", "int8", "uint64")]
    calls += [(uk.quantize, (x,), {"dtype": "int8", "quant": uk.Quantization(1e-30)})]
    with uk.use([backend, "reference"]), np.errstate(all="raise"), warnings.catch_warnings():
        warnings.simplefilter("error")
        for op, inputs, params in calls:
            assert op(*inputs, **params).size >= x.size


def test_python_numbers_alone_do_not_depend_on_earlier_calls():
    uk.clear_cache()
    with pytest.raises(uk.ValidationError, match="beside int64"):
        uk.add(2**63, 1)
    assert uk.add(2**53, 1).item() == 2**53 + 1


@pytest.mark.parametrize(
    ("op", "x", "keywords", "is_valid"),
    [
        (uk.exp, np.ones(2), {"out": ()}, False),
        (uk.tanh, np.ones(2), {"alpha": np.ma.masked}, False),
        (uk.tanh, np.ones(2), {"alpha": Fraction(10**400)}, False),
        (uk.unpack_channels, np.ones((1, 2, 4), "f4"), {"channels": True}, False),
        (uk.pack_channels, np.ones((2, 300), "f4"), {"block": np.uint8(16)}, True),
    ],
)
def test_validate_foresees_the_call_for_odd_parameters(op, x, keywords, is_valid):
    assert bool(op.validate(x, **keywords)) == is_valid
    with contextlib.nullcontext() if is_valid else pytest.raises(uk.ValidationError):
        op(x, **keywords)


def test_a_number_takes_the_dtype_of_the_data_and_not_of_a_mask(scratch_table):
    @uk.operator("tests.choose", lambda mask, a, b: a.dtype, elementwise=True)
    def choose(mask, a, b):
        return np.where(mask, a, b)

    assert_same(choose(X > 0, X, 0.5), np.where(X > 0, X, np.float32(0.5)))


def test_a_number_beside_a_mask_is_widened_as_the_data_says(scratch_table):
    def wider(data, params):
        return ["int16"] if data.dtype == np.int8 else []

    @uk.operator("tests.fill", lambda mask, a, b: np.int16, elementwise=True, widens=wider)
    def fill(mask, a, b):
        return np.where(mask, a, b)

    data = X.astype(np.int8)
    for number in 300, 300, 300, 5:
        assert_same(fill(X > 0, data, number), np.where(X > 0, data, np.int16(number)))
