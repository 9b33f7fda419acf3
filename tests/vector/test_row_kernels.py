"""`vector.kernel`, as a backend's author uses it."""

import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd

import ukernel as uk
from ukernel import vector as v
from ukernel.codegen.targets import best_target

pytestmark = [needs_simd, pytest.mark.usefixtures("scratch_table")]

# Short, across, along, through buffers, and in parts. Whole numbers make every sum exact.
SHAPES = [(20, 4), (70, 32), (3, 2048), (1, 131_072)]


def layouts(x):
    return x, np.asfortranarray(x), x.repeat(2, -1)[..., ::2]


def vector_kernel(operator, *inputs, **params):
    kernel = operator.configure(*inputs, **params)
    assert kernel.backend == "local"
    return kernel


def test_inputs_and_outputs_of_both_kinds_in_every_layout():
    def infer(x, gain, floor):
        return x.dtype, np.dtype("int64"), np.dtype(bool)

    @uk.operator("test.gate", infer, signature="(n),()->(n),(),(n)")
    def gate(x, gain, *, floor):
        centred = (x - x.min(-1, keepdims=True)) * gain[..., None]
        passes = centred > floor
        return np.where(passes, centred, np.arange(x.shape[-1])), passes.sum(-1), passes

    @v.kernel(gate, "float32")
    def body(x, gain, floor):
        centred = v.kept((x - v.min(x)) * gain)
        passes = centred > floor
        return v.where(passes, centred, v.position().to("float32")), v.sum(passes), passes

    random = np.random.default_rng(0)
    for shape in SHAPES:
        x, gain = (random.integers(1, 50, s).astype(np.float32) for s in (shape, shape[0]))
        expected = gate.configure(x, gain, floor=99, kernel="reference").run(x, gain)
        for given in layouts(x):
            out = tuple(
                np.empty_like(given, each.dtype) if each.ndim == 2 else np.empty_like(each)
                for each in expected
            )
            with uk.use(threads=2):
                vector_kernel(gate, given, gain, floor=99).run(given, gain, out=out)
            for result, wanted in zip(out, expected, strict=True):
                assert_same(result, wanted, shape)


@pytest.mark.parametrize("rereads", [False, True])
def test_in_place_with_a_kept_value(rereads):
    @uk.operator("test.lift", signature="(n)->(n)")
    def lift(x):
        return 2 * x + 2 * x.max(-1, keepdims=True) + x * rereads

    @v.kernel(lift, "float32")
    def body(x):
        twice = v.kept(2 * x)
        return twice + v.max(twice) + x if rereads else twice + v.max(twice)

    for shape in SHAPES:
        for x in layouts(np.random.default_rng(0).integers(0, 50, shape).astype(np.float32)):
            expected, x = lift(x, kernel="reference"), x.copy("K")
            with uk.use(threads=2):
                assert_same(vector_kernel(lift, x).run(x, out=x), expected, shape)


def spread_by(body):
    @uk.operator("test.spread", signature="(n)->()")
    def spread(x, *, gain=1.0):
        return (x.max(-1) - x.min(-1)) * gain

    v.kernel(spread, "float32", "float16")(body)
    return spread


def test_independent_reductions_share_a_pass_and_a_new_number_compiles_nothing():
    traces = []

    def body(x, gain):
        traces.append(x.dtype)
        return (v.max(x) - v.min(x)) * gain

    spread, x = spread_by(body), np.arange(300, dtype=np.float16).reshape(3, 100)
    assert vector_kernel(spread, x, gain=1e-7).run(x)[0] == np.float16(99e-7)
    # To find the passes; for a group, a vector and a tail of the one pass; and for the output.
    # A group takes two traces where registers have 32 bytes, and four where they have 16.
    assert traces == ["float32"] * (4 + 64 // best_target(uk.host_cpu()).width)
    traces.clear()
    assert vector_kernel(spread, x[:2, 1:], gain=2).run(x[:2, 1:]).tolist() == [196, 196]
    assert not traces


def test_a_rare_path_may_depend_on_a_reduction():
    def body(x):
        top = v.max(x)
        return v.max(v.usually(x < 0, top - x, lambda: top - x))

    x = np.arange(-20, 100, dtype=np.float32).reshape(3, 40)
    spread = spread_by(body)
    for kernel in kernels(spread, x, vector=False):
        assert kernel.run(x).tolist() == [39] * 3


@pytest.mark.parametrize(
    "body",
    [
        lambda x: v.sum(x * v.length().to("float32")),
        lambda x: v.sum(x) * v.length().to("float32"),
    ],
)
def test_the_length_is_that_of_the_whole_row_when_lines_go_first(body):
    @uk.operator("test.scaled_sum", signature="(n)->()")
    def scaled_sum(x, *, axis=-1):
        return x.sum(axis) * x.shape[axis]

    v.kernel(scaled_sum, "float32")(body)
    x = np.ones((8, 128), np.float32, order="F")
    assert vector_kernel(scaled_sum, x, axis=None).run(x) == 1024**2


def divides_integers(x):
    return v.sum(x) * (v.length() / 2)  # here


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (divides_integers, r"test_row_kernels.py, line \d+.*/ does not take int64.*\n.*# here"),
        (lambda x: x - v.min(x), "one value for each row, but the body returns a row"),
        (lambda x: (v.min(x), v.max(x)), "must return 1 vector"),
        (lambda x: v.first(x), "needs a mask"),
    ],
)
def test_a_mistake_is_named_at_configure(body, cause):
    with pytest.raises(uk.BackendError, match=cause):
        spread_by(body).configure(np.ones(3, np.float32))


def test_a_kernel_needs_an_operator_with_rows_and_a_reduction_needs_a_kernel():
    for operator in (uk.add, uk.top_k, uk.conv2d):
        with pytest.raises(uk.RegistrationError, match="one core dimension"):
            v.kernel(operator, "float32")
    v.body(uk.relu, "float32")(lambda x: v.sum(x))
    with pytest.raises(uk.BackendError, match=r"only in a vector\.kernel"):
        uk.relu.configure(np.ones(3, np.float32))


def test_a_square_is_written_as_in_numpy_and_other_powers_are_pointed_elsewhere():
    @uk.operator("test.power_sum", signature="(n)->()")
    def power_sum(x, *, squares=True):
        return (x ** (2 if squares else 0.5)).sum(-1)

    v.kernel(power_sum, "float32")(lambda x, squares: v.sum(x ** (2 if squares else 0.5)))
    x = np.float32([3, -4])
    assert vector_kernel(power_sum, x).run(x) == 25
    with pytest.raises(uk.BackendError, match=r"vector\.sqrt, vector\.power"):
        power_sum(x, squares=False)
