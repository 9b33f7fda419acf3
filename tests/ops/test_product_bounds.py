"""A product reads only its operands: neither stale workspace nor the memory after them."""

import numpy as np
import pytest
from helpers import needs_simd, python

import ukernel as uk

pytestmark = needs_simd


@pytest.mark.parametrize(("rows", "depth"), [(5, 4096), (5, 2048)])
def test_the_padding_of_a_copied_row_is_no_part_of_its_depth(rows, depth):
    longer = depth + 404
    vector = np.ones(longer, "f4")
    uk.matmul(np.ones((rows, 2 * longer), "f4")[:, ::2], vector)  # leaves ones in the workspace
    result = uk.matmul(np.ones((rows, 2 * depth), "f4")[:, ::2], vector[:depth])
    assert result.tolist() == [depth] * rows


def test_converted_patches_do_not_meet_an_earlier_workspace():
    x, weights = np.ones((1, 3, 7, 512), "f2"), np.full((1, 3, 3, 512), 0.25, "f2")
    kernel = uk.conv2d.configure(x, weights=weights)
    assert kernel.name.endswith("float_conv2d")
    uk.matmul(np.full((60, 20_000), np.nan, "f4")[:, ::2], np.ones((10_000, 9), "f4"))
    assert kernel.run(x).ravel().tolist() == [1152] * 5


@pytest.mark.slow
def test_a_vector_may_end_at_a_guard_page():
    source = """
        import numpy as np, ukernel as uk
        from ukernel.testing.memory import Guarded

        vector = Guarded((4096,), np.dtype("f4")).array
        vector[...] = 1
        print(uk.matmul(np.ones((5, 8192), "f4")[:, ::2], vector).tolist())
    """
    assert python(source) == str([4096.0] * 5)
