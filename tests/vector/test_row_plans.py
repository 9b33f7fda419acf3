"""The plans of row-wise kernels: how often they are traced, and the memory that they take."""

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel import vector

pytestmark = needs_simd


@pytest.fixture
def traces(monkeypatch):
    """Has an entry for each time that a row-wise plan is traced."""
    traced, plan = [], vector.RowPlan.__call__
    monkeypatch.setattr(vector.RowPlan, "__call__", lambda *given: traced.append(1) or plan(*given))
    return traced


@pytest.mark.parametrize("op", [uk.softmax, uk.layer_norm, uk.sum], ids=lambda op: op.name)
def test_a_new_number_of_rows_is_not_planned_again(op, traces):
    x = np.random.default_rng(0).normal(size=(60, 768)).astype(np.float32)
    with uk.use(threads=1):
        kernel = op.configure(uk.TensorInfo((None, 768), "float32"), axis=-1)
        expected = kernel.run(x)
        op(x[:19], axis=-1), op(x, axis=-1)
        assert traces
        traces.clear()
        for rows in range(20, 60):
            assert np.array_equal(kernel.run(x[:rows]), expected[:rows])
            assert np.array_equal(op(x[:rows], axis=-1), expected[:rows])
    assert not traces
