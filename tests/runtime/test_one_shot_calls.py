"""One-shot calls keep what they have configured, and tell parameters apart."""

import random

import numpy as np
import pytest

import ukernel as uk

pytest.importorskip("llvmlite")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int16", "uint8"])
def test_new_bounds_find_the_same_kernel_and_keep_their_checks(dtype, monkeypatch):
    x, draws = np.arange(40).astype(dtype), random.Random(2)
    bounds = [sorted(draws.sample(range(1, 50), 2)) for _ in range(50)]
    for low, high in bounds[:4]:
        uk.clamp(x, low, high)
    with monkeypatch.context() as patch:
        patch.setattr(uk.Operator, "_choose", None)
        for low, high in bounds:
            assert np.array_equal(uk.clamp(x, low, high), np.clip(x, low, high))
    for low, high in [(None, 7), (3, None), (0, 9), (None, 8), (4, None), (-300, 70000)] * 3:
        assert np.array_equal(uk.clamp(x, low, high), np.clip(x.astype(float), low, high))
    for low, high in [(9, 3), (float("nan"), 3)]:
        with pytest.raises(uk.ValidationError):
            uk.clamp(x, low, high)


def test_arrays_among_the_parameters_are_compared_and_a_zero_keeps_its_sign():
    x, weight = np.ones((2, 5), "float32"), np.ones(5, "float32")
    for gain in (1, 2, 1, 3, 2):
        weight[-1] = gain
        assert (
            uk.conv2d(x.reshape(1, 1, 2, 5), weights=weight.reshape(1, 1, 1, 5)).max() == 4 + gain
        )
    for zero in (0.0, -0.0) * 4:
        assert np.signbit(uk.linear(-x * 0, alpha=1.0, beta=zero)).all() == np.signbit(zero)


def test_an_implementation_that_is_added_during_a_call_serves_the_next(scratch_table):
    @uk.operator("tests.same", elementwise=True)
    def same(x):
        return x.copy()

    class AsIfByAnotherThread(dict):
        def get(self, key):
            same.calls.records = dict(self)
            same.implementation("zeros")(np.zeros_like)
            return super().get(key)

    x = np.ones(3)
    for _ in range(2):
        same(x)
    same.calls.latest, same.calls.records = (None, 0, None), AsIfByAnotherThread(same.calls.records)
    assert [same(x)[0], same(x)[0]] == [1, 0]
