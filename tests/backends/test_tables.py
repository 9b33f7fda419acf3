import weakref

import numpy as np
import pytest

import ukernel as uk
from ukernel.ops import tables

X = np.ones(5, np.float16)


def tables_added_by(configure):
    before = list(tables._tables.values())
    kernels = configure()
    after = list(tables._tables.values())
    return kernels, [weakref.ref(t) for t in after if not any(t is b for b in before)]


def test_equal_parameters_share_a_table_that_dies_with_its_last_user():
    def configure():
        with uk.use(backends=["portable"]):
            portable = uk.elu.configure(X[:2], alpha=np.float32(3))
        return [uk.elu.configure(X, alpha=3), uk.elu.configure(X, alpha=3.0), portable]

    kernels, (table,) = tables_added_by(configure)
    assert table().size == 65536 and not table().flags.writeable
    while kernels:
        assert table() is not None
        kernels.pop()
    assert table() is None


@pytest.mark.parametrize("other", [(0.5, 1, 0.1), (0.25, 0, 0.1), (0.5, 0, 0.2)])
def test_other_quantization_gets_another_table(other):
    def configure(scale, zero, out_scale):
        x, out = (
            uk.TensorInfo((4,), "int8", uk.Quantization(*q)) for q in [(scale, zero), [out_scale]]
        )
        return uk.softplus.configure(x, out=out)

    _, tables = tables_added_by(lambda: [configure(0.5, 0, 0.1), configure(*other)])
    assert len(tables) == 2


def test_the_one_shot_cache_is_a_user():
    _, (table,) = tables_added_by(lambda: uk.elu(X, alpha=4))
    assert table() is not None
    uk.clear_cache()
    assert table() is None
