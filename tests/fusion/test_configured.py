"""A configured function as one plan, against the plain function."""

import contextlib
import copy
import math
import pickle
import re
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel.planning.launch import run_once

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.integers(-9, 9, (40, 6)).astype(np.float32)
SQUARE = TABLE[:6].copy()
ROWS = uk.TensorInfo((None, 6), "float32")
INDICES = uk.TensorInfo([None], "int64")


def whole_numbers(*shape):
    """Their sums and products are exact, in any order."""
    return RANDOM.integers(-9, 9, shape).astype(np.float32)


def without_python(kernel, *inputs, **options):
    """The result of a run that calls no Python function."""
    called, run = [], kernel.run
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        result = run(*inputs, **options)
    finally:
        sys.setprofile(None)
    assert not called
    return result


def layer(**options):
    return uk.dense.configure(ROWS, weights=SQUARE, **options)


def shifted_in_place(x):
    y = x * 2
    y[1:] = y[:-1]
    y[0, ::2] = 7
    return y


def halves_by_out(x):
    y = np.empty_like(x)
    uk.add(x[:, :3], x[:, 3:], out=y[:, :3])
    np.multiply(x[:, :3], 3, out=y[:, 3:])
    return y


def product_over_its_input(x):
    y = x + 1
    return uk.matmul(y, SQUARE, out=y)


def rows_under_a_mask(x):
    y = x @ SQUARE
    y[x[:, 0] > 0] = -1
    y[x[:, 1] > 0] = x[0]
    y[x > 5] = x.max()
    y.T[TABLE[0] > 0] = 4
    return y


def an_element_is_a_copy(x):
    y = x + 1
    corner = y[0, 0]
    y[0] = 100
    return y + corner


def padded(x):
    y = np.zeros((len(x) + 2, 6), np.float32)
    y[1:-1] = x
    return y


def two_outputs(x):
    values, _ = uk.top_k(x, 2)
    return values + x[:, :1]


NATIVE = {
    "a product": lambda x: (x @ SQUARE + 1) @ x.T,
    "slices": lambda x: x[1:, ::2] - x[:-1, 1::2] * x[::-1][1:, 3:],
    "a clipped slice": lambda x: x[:3] + 1,
    "an open bound": lambda x: x + TABLE[: len(x)] - TABLE[-x.shape[0] :],
    "reshapes": lambda x: (x + 1).reshape(len(x), 2, -1).transpose(1, 0, 2).reshape(-1, 3) * 2,
    "ravel": lambda x: (x.T + 1).ravel() * 2,
    "broadcast_to": lambda x: np.broadcast_to(x * 2, (3, len(x), 6)).reshape(-1, 6) + 1,
    "a size as data": lambda x: x.sum(0) / len(x) + (x.size // 4 - min(len(x), 5)),
    "the size of a pending value": lambda x: x * (x + 1).shape[0],
    "take": lambda x: np.take(x, np.array([[0, -1]]), axis=0) * 2,
    "a gather from a temporary": lambda x: (x * 2)[(x[:, 0] > 0).astype(np.int8) - 1],
    **{f.__name__: f for f in (shifted_in_place, halves_by_out, product_over_its_input, padded)},
    **{f.__name__: f for f in (rows_under_a_mask, an_element_is_a_copy, two_outputs)},
}


@needs_simd
@pytest.mark.medium
@pytest.mark.parametrize("name", NATIVE)
def test_a_function_is_one_plan_for_every_size(name):
    function = NATIVE[name]
    kernel = uk.fuse(function).configure(ROWS)
    assert kernel.is_native, kernel.execution.coverage.obstacle
    for x in (whole_numbers(rows, 6) for rows in (2, 3, 17, 40)):
        expected = function(x)
        assert_same(without_python(kernel, x), expected)
        assert_same(
            without_python(kernel, x, out=np.full_like(expected, np.nan, order="C")), expected
        )
        assert_same(kernel.run(np.asfortranarray(x)), expected)


@needs_simd
@pytest.mark.medium
def test_kernels_are_steps_and_may_be_such_functions_themselves():
    first = layer()
    inner = uk.fuse(lambda x, gain: first.run(first.run(x) * gain)).configure(ROWS, 2.0)
    outer = uk.fuse(lambda x, gain: inner.run(inner.run(x, gain), 0.5) - x).configure(ROWS, 2.0)
    x = whole_numbers(5, 6)
    expected = first.run(first.run(first.run(first.run(x) * 3)) * 0.5) - x
    for kernel in (outer, copy.deepcopy(outer), pickle.loads(pickle.dumps(outer))):
        assert kernel.is_native
        assert_same(without_python(kernel, x, 3.0), expected)
    assert_same(outer.run(x, 3), expected)


@pytest.mark.medium
def test_sizes_that_a_guard_excludes_have_numpys_meaning():
    kernel = uk.fuse(lambda x: TABLE[: len(x)].sum(0) + x[1:].sum(0)).configure(ROWS)
    for x in (whole_numbers(1, 6), whole_numbers(50, 6)):
        assert_same(kernel.run(x), TABLE[: len(x)].sum(0) + x[1:].sum(0))
    with pytest.raises(IndexError):
        uk.fuse(lambda x: x[5] + 1).configure(ROWS).run(whole_numbers(5, 6))
    with pytest.raises(uk.ValidationError, match="wanted float32"):
        kernel.run(np.ones((2, 6)))


@needs_simd
@pytest.mark.parametrize("threads", [1, 2])
def test_a_bad_index_is_an_error_on_any_thread_and_a_negative_one_wraps(threads):
    with uk.use(threads=threads):
        kernel = uk.fuse(lambda at: TABLE[at] + 1).configure(INDICES)
    good = RANDOM.integers(-40, 40, 100_000)
    for place, index in [(0, 40), (50_000, -41), (-1, 1 << 62), (-1, -(1 << 63))]:
        bad = good.copy()
        bad[place] = index
        with pytest.raises(IndexError, match="gathers rows"):
            kernel.run(bad)
        assert_same(without_python(kernel, good), TABLE[good] + 1)


@needs_simd
def test_temporaries_share_memory_by_their_lifetimes():
    step = uk.relu.configure(ROWS)

    def deep(x):
        for _ in range(30):
            x = step.run(x)
        return x

    kernel, x = uk.fuse(deep).configure(ROWS), whole_numbers(200_000, 6)
    for given in (x, np.asfortranarray(x)):  # in the plan, and then in Python
        tracemalloc.start()
        result = kernel.run(given)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_same(result, np.maximum(x, 0))
        assert kernel.is_native and peak < 3.1 * x.nbytes


@needs_simd
@pytest.mark.medium
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64", "complex128"])
def test_rows_of_any_dtype_and_width_are_gathered(dtype):
    table, at = RANDOM.integers(0, 3, (9, 37)).astype(dtype), np.int32([[8, -9], [3, 3]])
    kernel = uk.fuse(lambda x, at: x[:, 1:][at] == 1).configure(
        uk.TensorInfo((None, None), dtype), at
    )
    assert kernel.is_native == (dtype != "complex128"), kernel.execution.coverage.obstacle
    for width in (2, 6, 37):
        x = table[:, :width].copy()
        assert_same(kernel.run(x, at), x[:, 1:][at] == 1)


@needs_simd
@pytest.mark.parametrize("shared", [False, True])
def test_a_tape_fails_from_inside_nested_loops(shared):
    def plan(launch, flags):
        for row in launch.repeat(8, shared):
            for column in launch.repeat(2):
                launch.check_indices(launch.read(flags.at(0, row).at(0, column).address) == 0)

    flags = np.zeros((8, 2), np.int64)
    for place in np.ndindex(flags.shape):
        run_once(plan, flags * 0, threads=2)
        flags[place] = 1
        with pytest.raises(IndexError):
            run_once(plan, flags, threads=2)
        flags[place] = 0


def writes_through_a_reshape(x, gain):
    y = x * gain
    y.T.reshape(-1)[0] = 5  # to y itself, if that has one row
    return y


@needs_simd
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, gain: np.roll(x, 1) * gain, r"roll is not native.*\n.*test_configured\.py"),
        (lambda x, gain: x[1:] * (1 - gain), "Python does sub"),
        (lambda x, gain: x[1:] * gain if gain else x, "depends on a number"),
        (lambda x, gain: np.nextafter(x[1:], gain), "nextafter has no vector body"),
        (writes_through_a_reshape, "may or may not have copied"),
    ],
)
@pytest.mark.medium
def test_what_is_not_native_still_runs_and_says_why(function, reason):
    kernel = uk.fuse(function).configure(ROWS, 2.0)
    assert not kernel.is_native
    assert re.search(reason, kernel.execution.coverage.obstacle)
    for x in (whole_numbers(1, 6), whole_numbers(4, 6)):
        assert_same(kernel.run(x, 3.0), function(x, 3.0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x * k for k in range(len(x))),
        lambda x: x if x.shape[0] > 5 else -x,
        lambda x: x / math.sqrt(len(x)),
    ],
)
def test_python_cannot_have_the_value_of_an_open_size(function):
    with pytest.raises(uk.ValidationError, match=r"(?s)a size that is None.*test_configured\.py"):
        uk.fuse(function).configure(ROWS)


def reciprocal_or_zero(x, a):
    try:
        scale = 1 / a
    except ZeroDivisionError:
        scale = 0
    return x * scale


def suppressed(x, a):
    scale = 0
    with contextlib.suppress(ZeroDivisionError):
        scale = 1 / a
    return x * scale


def is_true(a):
    return a is True


def without_source(text):
    return eval(text, {"np": np, "is_true": is_true})


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (reciprocal_or_zero, 0, 2),
        (reciprocal_or_zero, 2, 0),
        (suppressed, 0, 2),
        (lambda x, a: x + a if type(a) is int else x - a, 0.5, 2),
        (lambda x, a: x + a[0] if type(a[0]) is int else x - a[0], [0.5], [2]),
        (lambda x, a: x + a if a is True else x - a, False, True),
        (lambda x, a: x + a if a is True else x - a, 2.0, True),
        (lambda x, a: x + a if is_true(a) else x - a, False, True),
        (without_source("lambda x, a: x + a if is_true(a) else x - a"), False, True),
        (lambda x, a: x + a if f"{a}" == "2" else x - a, 1, 2),
    ],
)
def test_a_number_that_would_take_another_branch_is_refused(function, first, second):
    kernel = uk.fuse(function).configure(SQUARE, first)
    assert_same(kernel.run(SQUARE, first), function(SQUARE, first))
    with pytest.raises(uk.ValidationError, match="configure again"):
        kernel.run(SQUARE, second)


@pytest.mark.parametrize("activation", [lambda y: y / len(y), lambda y: y[::-1] + 1])
def test_an_activation_cannot_depend_on_where_an_element_is(activation):
    assert not uk.dense.validate(ROWS, weights=SQUARE, activation=uk.fuse(activation))


def test_an_exception_that_nothing_catches_is_the_plain_functions():
    kernel = uk.fuse(lambda x, a: x * (1 / a)).configure(SQUARE, 2)
    with pytest.raises(ZeroDivisionError):
        kernel.run(SQUARE, 0)


def test_an_array_has_its_own_type_at_configure():
    kernel = uk.fuse(lambda x: x + 1 if type(x) is np.ndarray else x - 1).configure(ROWS)
    assert_same(kernel.run(SQUARE), SQUARE + 1)
    blind = without_source("lambda x: x + 1 if type(x) is np.ndarray else x - 1")
    with pytest.raises(uk.ValidationError, match="write isinstance"):
        uk.fuse(blind).configure(ROWS)


def test_a_reduction_of_complex_numbers_can_be_configured():
    def centred(x):
        return (x - x.max(-1, keepdims=True)) * 0.5

    x = np.array([1 + 2j, 3 - 1j], np.complex64)
    kernel = uk.fuse(centred).configure(uk.TensorInfo((None,), "complex64"))
    assert kernel.run(x).tolist() == [-1 + 1.5j, 0]


@needs_simd
def test_the_windows_of_a_function_with_several_steps_make_up_its_result():
    def function(x):
        return (x @ SQUARE)[::-1] + 1

    kernel, x = uk.fuse(function).configure(ROWS), whole_numbers(40, 6)
    out, parts = np.full_like(x, np.nan), kernel.window(x).split(3)
    assert len(parts) == 3
    for part in parts:
        assert np.isnan(out).any()
        kernel.run(x, out=out, window=part)
    assert_same(out, function(x))


@pytest.mark.parametrize(
    "function",
    [lambda x, a: x * a.real, lambda x, a: x * a.is_integer(), lambda x, a: x * sum(divmod(7, a))],
)
def test_a_number_that_is_inspected_gives_the_plain_result_or_an_error(function):
    kernel, x = uk.fuse(function).configure(ROWS, 2.0), whole_numbers(4, 6)
    assert_same(kernel.run(x, 2.0), function(x, 2.0))
    with contextlib.suppress(uk.ValidationError):
        assert_same(kernel.run(x, 2.5), function(x, 2.5))
