"""`uk.fuse` on other people's functions, where they lie. Each must give its own answer."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

import ukernel as uk

pytestmark = pytest.mark.slow

CALLS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "libraries.py"))["CALLS"]


def assert_alike(given, expected):
    assert type(given) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(given, expected, strict=True):
            assert_alike(*pair)
        return
    assert np.asarray(given).dtype == np.asarray(expected).dtype
    assert np.asarray(given).strides == np.asarray(expected).strides
    np.testing.assert_allclose(
        given, expected, 1e-9, 1e-11 * np.nanmax(np.abs(expected), initial=0)
    )


def check(call, side):
    """Returns whether any of its steps ran in a loop."""
    function = getattr(pytest.importorskip(call.module), call.name)
    warnings.simplefilter("ignore")
    given, plain = call.arguments(side), call.arguments(side)
    with uk.watch() as seen:
        result = uk.fuse(function)(*given)
    assert_alike(result, function(*plain))
    assert all(map(np.array_equal, given, plain))
    return any(each.backend != "numpy" for each in seen.calls)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call.module}.{call.name}")
def test_a_librarys_function_gives_its_own_answer(call, request):
    check(call, side=200)
    request.getfixturevalue("tracing_all")
    check(call, side=20)


def test_most_of_them_have_steps_in_loops(tracing_all):
    assert len(CALLS) > 200 and sum(check(call, side=20) for call in CALLS) > len(CALLS) * 3 / 4
