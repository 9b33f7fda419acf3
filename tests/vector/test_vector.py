"""The public vector layer, as a backend's author uses it."""

from collections import namedtuple

import numpy as np
import pytest
from helpers import assert_same, every, kernels, needs_simd

import ukernel as uk
from ukernel import vector
from ukernel.registry.table import TABLE
from ukernel.selectors import dtype

pytestmark = [needs_simd, pytest.mark.usefixtures("scratch_table")]


@pytest.mark.parametrize(
    ("name", "gain", "is_vector"),
    [("int16", 2, True), ("int16", 0.5, False), ("float16", 0.5, True), ("float16", 1e5, False)],
)
def test_a_body_is_turned_down_for_a_parameter_that_its_dtype_cannot_hold(name, gain, is_vector):
    @uk.operator("test.amplify", elementwise=True)
    def amplify(x, *, gain):
        return (x.astype(np.float64) * gain).astype(x.dtype)

    vector.body(amplify, name)(lambda x, gain: x * gain)
    x = np.array([100, 0] if name == "int16" else [0.125, 0], name)
    kernel = amplify.configure(x, gain=gain)
    assert (kernel.name != "reference") == is_vector
    assert_same(kernel.run(x), (x.astype(np.float64) * gain).astype(name))


def look_up(x, table):
    return table(x)


@pytest.mark.parametrize(
    ("name", "size"), [("int8", 16), ("uint8", 256), *(("int16", 2**k) for k in (5, 6, 9, 10, 16))]
)
def test_a_table_is_indexed_by_the_low_bits(name, size):
    table = np.random.default_rng(size).integers(0, 127, size).astype(name)

    @uk.operator("test.decode", elementwise=True)
    def decode(x):
        raise AssertionError("the reference is not the oracle here")

    formula = vector.Formula(look_up, table=vector.Lookup(table))
    vector.add_rows(TABLE.local, decode, "table", dtype(name), lambda problem: formula)
    x = every(name)
    *implementations, _ = kernels(decode, x, vector=False)
    assert implementations
    for kernel in implementations:
        assert_same(kernel.run(x), table[x.astype(int) % size], kernel.name)


def test_usually_takes_the_exact_way_for_doubt_in_any_lane():
    @uk.operator("test.fix", elementwise=True)
    def fix(x):
        return np.where(x == 7, -x, x)

    @vector.body(fix, "int32")
    def body(x):
        return vector.usually((x == 7).wrap("int32"), x, lambda: vector.where(x == 7, -x, x))

    x = 7 * np.eye(100, dtype=np.int32) + 2 * (1 - np.eye(100, dtype=np.int32))
    for kernel in kernels(fix, x, vector=False):
        assert_same(kernel.run(x), np.where(np.eye(100), -7, x), kernel.name)


def offset_by(body):
    @uk.operator("test.offset", elementwise=True)
    def offset(x, *, k=2):
        return x + k

    vector.body(offset, "float32")(body)
    return offset


@pytest.mark.parametrize("doubt", [lambda x, k: x, lambda x, k: x != 0, lambda x, k: k])
def test_usually_takes_parameters_and_masks(doubt):
    offset = offset_by(lambda x, k: vector.usually(doubt(x, k), k, lambda: x + k))
    x = np.arange(100, dtype=np.float32)
    for kernel in kernels(offset, x, vector=False):
        assert_same(kernel.run(x), x + 2, kernel.name)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda x, k: vector.usually(x, x, lambda: x.to("int32")), "one dtype"),
        (lambda x, k: vector.where(x, x, k), "needs a mask"),
        (lambda x, k: x.view("int16"), "same size"),
        (lambda x, k: vector.nearest(x.to("float64")), "takes float32"),
        (lambda x, k: vector.saturating_add(x, k), "only integers"),
        (lambda x, k: x.to("int32") << 40, "cannot shift int32 by 40"),
    ],
)
def test_a_mistake_in_a_body_is_named(body, cause):
    with pytest.raises(uk.BackendError, match=cause):
        offset_by(body).configure(np.ones(3, np.float32))


def test_a_constant_of_minus_zero_has_its_own_code():
    @uk.operator("test.times", elementwise=True)
    def times(x, *, factor):
        return x * factor

    def body(x, factor):
        return x * factor

    vector.add_rows(
        TABLE.local, times, "f32", dtype("float32"), lambda p: vector.Formula(body, **p.params)
    )
    x = np.ones(3, np.float32)
    for factor in (0.0, -0.0):
        kernel = times.configure(x, factor=factor)
        assert kernel.name.endswith("_f32")
        assert_same(kernel.run(x), x * factor)


@pytest.mark.parametrize("shape", [(2,), (0,), (3, 3), (2, 2, 3)])
def test_an_array_parameter_that_does_not_broadcast_is_refused(shape):
    @uk.operator("test.weigh", elementwise=True)
    def weigh(x, *, weight):
        return x * weight

    vector.body(weigh, "float32")(lambda x, weight: x * weight)
    x = np.ones((2, 3), np.float32)
    assert weigh(x, weight=np.float32([1, 2, 3])).tolist() == [[1, 2, 3]] * 2
    with pytest.raises(uk.ValidationError, match=r"broadcasts to the output's \(2, 3\)"):
        weigh(x, weight=np.ones(shape, np.float32), out=x)
    assert (x == 1).all()


def test_a_named_tuple_keeps_its_names():
    @uk.operator("test.line", elementwise=True)
    def line(x, *, terms):
        raise AssertionError("the body should serve")

    vector.body(line, "float32")(lambda x, terms: x * terms.slope + terms.offset)
    terms = namedtuple("Terms", "slope offset")(np.float32(2), np.float32(1))
    assert line(np.float32([1, 2]), terms=terms).tolist() == [3, 5]


@pytest.mark.parametrize("add_rows", [vector.body, vector.kernel])
def test_a_list_as_a_parameter_goes_to_another_implementation(add_rows):
    kind = {"elementwise": True} if add_rows is vector.body else {"signature": "(n)->(n)"}

    @uk.operator("test.weigh", **kind)
    def weigh(x, *, weight):
        return x * weight

    add_rows(weigh, "float32")(lambda x, weight: x * weight)
    x = np.float32([1, 2])
    assert weigh.configure(x, weight=x).backend == "local"
    assert weigh(x, weight=[3, 4]).tolist() == [3, 8]
    assert "weight is a list" in str(weigh.explain(x, weight=[3, 4]))
