import subprocess
import sys

import numpy as np
import pytest
from mylib import rmsnorm

import ukernel as uk

test_implementations = uk.testing.tests_for(rmsnorm)


@pytest.mark.parametrize(
    ("x", "implementation"),
    [
        (np.full((64, 512), 3, np.float32), "numba_f32_rmsnorm"),
        (np.full((64, 512), 3, np.float64), "reference"),
        (np.full((64, 512), 3, np.float32, order="F"), "reference"),
        (np.full((2, 512), 3, np.float32), "reference"),
    ],
)
def test_the_implementation_depends_on_dtype_layout_and_size(x, implementation):
    weight = np.linspace(1, 2, 512, dtype=x.dtype)
    kernel = rmsnorm.configure(x, weight, eps=7)
    assert kernel.name == implementation
    np.testing.assert_allclose(kernel.run(x, weight), np.tile(0.75 * weight, (len(x), 1)), 1e-6)


def test_a_weight_of_the_wrong_length_is_refused():
    with pytest.raises(uk.ValidationError, match=r"given \(4, 8\) and \(7,\)"):
        rmsnorm(np.ones((4, 8)), np.ones(7))


@pytest.mark.parametrize(("rows", "is_imported"), [(2, False), (64, True)])
def test_numba_is_imported_only_when_its_implementation_is_chosen(rows, is_imported):
    script = f"""
import sys, numpy as np, mylib
mylib.rmsnorm.configure(np.ones(({rows}, 512), "float32"), np.ones(512, "float32"))
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"%r" % is_imported]
