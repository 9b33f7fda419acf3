"""What an author's function, `infer` or implementation gets wrong is an error, not a result."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_same

import ukernel as uk
from ukernel import vector
from ukernel.selectors import dtype, param

pytestmark = pytest.mark.usefixtures("scratch_table")
X = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "x"),
    [(lambda x: x / 2, np.arange(5)), (lambda x: x * 1j, X), (lambda x: x > 1, X)],
)
def test_a_change_of_kind_points_to_infer(function, x):
    op = uk.operator("tests.changes", elementwise=True)(function)
    for out in (None, np.zeros_like(x)):
        with pytest.raises(uk.BackendError, match="an infer that says the output's dtype"):
            op(x, out=out)
    stated = uk.operator("tests.stated", lambda _: function(x).dtype, elementwise=True)(function)
    assert_same(stated(x), function(x))


def test_numbers_are_read_as_numpy_does_where_infer_is_the_operators_own():
    @uk.operator("tests.take", lambda x, indices: uk.TensorInfo(indices.shape, x.dtype))
    def take(x, indices):
        return x[indices]

    @uk.operator("tests.find", lambda x, value: uk.TensorInfo((), "int64"))
    def find(x, value):
        return np.searchsorted(x.astype(np.float64), value)

    for _ in range(3):
        assert take(X, [4, 1]).tolist() == [4, 1]
        assert find(np.float16([0, 1, 2]), 1.0001) == 2


@pytest.mark.parametrize(
    "returned", [lambda x: x + 1, lambda x: (x + 1,), lambda x: NotImplemented]
)
def test_an_implementation_that_returns_its_result_points_to_implementation(returned):
    uk.exp.register("returns")(lambda problem: lambda x, out: returned(x))
    for _ in range(3):
        with pytest.raises(uk.BackendError, match=r"'returns'.*implementation"):
            uk.exp(X)


@pytest.mark.parametrize("returned", [lambda out: out, lambda out: out.ravel()[1:], lambda out: 0])
def test_other_returned_values_are_ignored(returned):
    uk.sqrt.register("writes")(lambda problem: lambda x, out: returned(np.sqrt(x, out=out)))
    assert_same(uk.sqrt(X), np.sqrt(X))


def test_validate_foresees_what_cannot_run():
    unique = uk.operator("tests.unique", lambda x: uk.TensorInfo((None,), x.dtype))(lambda x: x)
    assert "uk.dispatch" in unique.validate(X).reason and unique.validate(X, out=X.copy())

    def infer(x, axis):
        return uk.TensorInfo(
            np.delete(x.shape, np.lib.array_utils.normalize_axis_index(axis, 1)), "f4"
        )

    total = uk.operator("tests.total", infer)(lambda x, *, axis: x.sum(axis))
    assert "AxisError: axis 3 is out of bounds" in total.validate(X, axis=3).reason


def test_the_call_follows_a_predicate_whose_answer_changes():
    enabled = []
    uk.relu.implementation("zero", when=lambda problem: bool(enabled))(np.zeros_like)
    for is_enabled in (False, False, False, True, True, True, False):
        enabled[:] = [1] * is_enabled
        assert (uk.relu.explain(X).chosen == "zero") == is_enabled == (not uk.relu(X).any())


def test_an_infer_that_refuses_some_sizes_is_obeyed_by_the_fast_path():
    def infer(x):
        if isinstance(x.shape[0], int) and x.shape[0] % 2:
            raise uk.ValidationError("wanted an even length")
        return uk.TensorInfo([x.shape[0] and x.shape[0] // 2], x.dtype)

    pairs = uk.operator("tests.pairs", infer)(lambda x: x[::2] + x[1::2])
    for call in (pairs, pairs.configure(uk.TensorInfo((None,), "float64")).run):
        for length in (4, 6, 8, 2, 0, 10):
            assert call(np.ones(length)).tolist() == [2] * (length // 2)
        with pytest.raises(uk.ValidationError, match="even length"):
            call(np.ones(7))


def test_an_implementation_that_reads_the_sizes_is_prepared_for_each():
    uk.exp.register("sized")(lambda problem: lambda x, out: out.fill(problem.size))
    assert [uk.exp(np.ones(n))[0] for n in (2, 2, 2, 3, 3, 3, 2)] == [2, 2, 2, 3, 3, 3, 2]


def test_the_references_result_is_not_copied():
    running = uk.operator("tests.running")(lambda x: np.cumsum(x))
    x = np.ones(1 << 18)
    for _ in range(3):
        tracemalloc.start()
        assert running(x)[-1] == len(x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


KEPT = np.zeros(6, np.float32)


@pytest.mark.parametrize(
    "function", [lambda x: x, lambda x: KEPT, lambda x: x[::-1], lambda x: KEPT[:]]
)
def test_a_result_that_someone_else_has_is_copied(function):
    op = uk.operator("tests.shares")(function)
    for _ in range(3):
        assert not any(np.shares_memory(op(X), other) for other in (X, KEPT))


def test_parameters_have_one_form():
    image, weights = np.ones((1, 4, 4, 1), "f4"), np.ones((1, 3, 3, 1), "f4")
    for stride in (1, (1, 1), [1, 1], np.int64(1)):
        problem = uk.conv2d.problem(image, weights=weights, stride=stride)
        assert problem.params["stride"] == (1, 1) and param(stride=1)(problem)
    for spec in (np.float16, "f2", np.dtype("float16")):
        problem = uk.cast.problem(X, spec)
        assert problem.params["dtype"] == "float16" and param(dtype=np.float16)(problem)


@pytest.mark.parametrize(
    ("op", "arguments", "keywords"),
    [
        (uk.gelu, [X], {"approximate": "tanh"}),
        (uk.clamp, [X, None, 2], {}),
        (uk.add, [np.uint8([1]), -30], {}),
        (uk.multiply, [np.uint8([1]), 1.5], {}),
        (uk.cast, [X > 1, "float32"], {}),
        (uk.cast, [X, "bool"], {}),
        (uk.quantize, [X], {"quant": uk.Quantization(1), "dtype": "uint16"}),
        (uk.dequantize, [np.uint16([1])], {"quant": uk.Quantization(1)}),
        (uk.dequantize, [np.int32([1])], {"quant": uk.Quantization(1)}),
        (uk.arange, [0, 0.9, 0.3], {"dtype": "float32"}),
    ],
)
def test_an_implementation_is_not_offered_what_was_added_after_it_was_written(
    op, arguments, keywords
):
    op.register("old")(lambda problem: 1 / 0)
    why = op.explain(*arguments, **keywords)
    assert why.chosen not in ("old", None) and "does not say takes=" in str(why)


def test_an_old_body_is_not_given_a_new_parameter():
    vector.body(uk.gelu, "float32")(lambda x: x)
    uk.gelu.implementation("old", when=dtype("float64"))(lambda x: x + 0)
    assert uk.gelu(np.ones(1)).tolist() == [1]
    assert uk.gelu.configure(X).run(X).shape == X.shape
