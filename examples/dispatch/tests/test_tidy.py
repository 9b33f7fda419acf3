import numpy as np
import pytest
from tidy import fill_nan, nanmean, unique

import ukernel as uk

test_nanmean_implementations = uk.testing.tests_for(nanmean)
test_unique_implementations = uk.testing.tests_for(unique)
test_fill_nan_implementations = uk.testing.tests_for(fill_nan)

TABLE = np.array([[1, np.nan], [3, 8]])


@pytest.mark.parametrize(
    ("x", "implementation", "mean"),
    [
        (TABLE, "bottleneck_nanmean", [2, 8]),
        (TABLE.astype(np.float32), "reference", [2, 8]),
        (TABLE.tolist(), "reference", [2, 8]),
        (np.ma.masked_equal(TABLE, 3), "reference", [1, 8]),  # Bottleneck ignores masks
    ],
)
def test_bottleneck_gets_only_what_it_is_right_for(x, implementation, mean):
    assert nanmean.explain(x, 0).chosen == implementation
    assert nanmean(x, 0).tolist() == mean


def test_the_size_of_the_result_depends_on_the_data():
    codes = np.uint8([7, 200, 7, 0])
    assert unique.explain(codes).chosen == "by_counting"
    assert unique(codes).tolist() == [0, 7, 200]


def test_a_view_is_changed_in_place():
    table = TABLE.copy()
    assert fill_nan.explain(table[:, 1], 5).chosen == "bottleneck_replace"
    fill_nan(table[:, 1], 5)
    assert table.tolist() == [[1, 5], [3, 8]]
