"""Other libraries' arrays keep their meaning, or are refused with a way out."""

import numpy as np
import pytest
from helpers import FLOATS, assert_same

import ukernel as uk

X = np.array([[-1, 2, -3], [4, -5, 6]], np.float32)


def assert_refused(op, *arguments, cause, **keywords):
    """By `validate`, by a one-shot call, and by a kernel whose cheap call is ready."""
    assert not op.validate(*arguments, **keywords)
    plain = [np.ones(np.shape(x), np.float64) for x in arguments]
    for call in (op, op.configure(*plain).run):
        call(*plain), call(*plain)
        with pytest.raises(uk.ValidationError, match=cause):
            call(*arguments, **keywords)


def test_pandas_labels_must_be_equal():
    pd = pytest.importorskip("pandas")
    s = pd.Series([1.0, 2, 3], list("abc"))
    frame = pd.DataFrame({"device": s, "unit": 2 * s, "mask": s, "dims": s})
    assert uk.subtract(frame["unit"], frame["device"]).tolist() == [1, 2, 3]
    assert uk.subtract(s, s.to_numpy()[::-1]).tolist() == [-2, 0, 2]
    assert_same(uk.subtract(frame, frame.mean()), (frame - frame.mean()).to_numpy())
    square = frame.iloc[:, :3]
    for a, b in [(s, s[::-1]), (square, square.iloc[:, ::-1]), (square, s), (s, s[:1])]:
        assert_refused(uk.subtract, a, b, cause="different labels.*to_numpy")


def test_missing_values_are_not_turned_into_numbers():
    pd = pytest.importorskip("pandas")
    assert uk.relu(pd.Series([-1, 2], dtype="Int64")).tolist() == [0, 2]
    assert np.isnan(uk.relu(pd.Series([np.nan]))[0])
    assert_refused(uk.relu, pd.Series([None, 2], dtype="Int64"), cause="missing values")


def test_xarray_dimensions_and_coordinates_must_be_equal():
    xr = pytest.importorskip("xarray")
    a = xr.DataArray(np.arange(4.0).reshape(2, 2), {"x": [1, 2]}, ("x", "y"), attrs={"units": "K"})
    for b in (a, a.mean("x"), a.variable):
        assert_same(uk.subtract(a, b), (a - b).to_numpy())
    assert_refused(uk.subtract, a, a.T, cause="'x' and 'y'.*transpose")
    assert_refused(uk.subtract, a, a.mean("y"), cause="'y' and 'x'")
    assert_refused(uk.subtract, a, a[::-1], cause="different labels")
    assert_refused(uk.relu, a, out=a.T.copy(), cause="'x' and 'y'")


def test_a_stored_weights_labels_count_too():
    s = pytest.importorskip("pandas").Series([1.0, 2, 4], list("abc"))
    assert_same(uk.layer_norm(s, None, s), uk.layer_norm(s.to_numpy(), None, s.to_numpy()))
    for call in (uk.layer_norm, uk.layer_norm.configure):
        with pytest.raises(uk.ValidationError, match="different labels"):
            call(s, bias=s[::-1])


def test_labels_meet_along_core_dimensions(scratch_table):
    pd = pytest.importorskip("pandas")
    product = uk.operator("tests.product", signature="(m,k),(k,n)->(m,n)")(lambda a, b: a @ b)
    frame = pd.DataFrame(np.arange(4.0).reshape(2, 2), columns=["p", "q"])
    assert_same(product(frame, frame.T), (frame @ frame.T).to_numpy())
    assert_refused(product, frame, frame.T[::-1], cause="different labels")


def test_labels_meet_where_there_is_no_signature(scratch_table):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(np.arange(4.0).reshape(2, 2), ["m", "n"], ["p", "q"])
    series = pd.Series([10.0, 1.0], ["p", "q"])
    for a, b in (frame, frame.T), (frame, series), (series, frame.T), (series, series):
        assert_same(np.asarray(uk.matmul(a, b)), np.asarray(a @ b))
        assert_refused(uk.matmul, a, b[::-1], cause="different labels")
    running = uk.operator("tests.running")(lambda a, b: np.cumsum(a * b))
    assert np.max(running(series, series)) == 101
    assert_refused(running, series, series[::-1], cause="different labels")
    assert uk.fuse(lambda a, b: (a * b).sum())(series, series[::-1]) == 101  # pandas lines them up


def test_units_and_masks_are_not_dropped():
    units = pytest.importorskip("astropy.units")
    from astropy.utils.masked import Masked

    assert_refused(uk.add, [1.0] * units.km, [1.0] * units.m, cause="unit, km.*to_value")
    assert_refused(uk.exp, [50.0] * units.percent, cause="unit, %")
    assert_refused(uk.relu, Masked([1.0, 2.0], [True, False]), cause="lose its mask")
    assert uk.relu([-1, 2] * units.dimensionless_unscaled).tolist() == [0, 2]


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)


def test_an_object_that_has_only_dlpack():
    assert_same(uk.relu(OnlyDlpack(X)), np.maximum(X, 0))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", FLOATS)
def test_tensors_and_their_dtypes(torch, name):
    tensor = torch.from_numpy(X).to(getattr(torch, name)).T
    assert uk.TensorInfo.of(tensor) == uk.TensorInfo((3, 2), name, contiguous=False)
    for _ in range(3):
        out = torch.empty_like(tensor)
        assert uk.relu(tensor, out=out) is out and torch.equal(out, tensor.relu())
        assert uk.cast(X, tensor.dtype).dtype.name == name


def test_a_write_to_a_saved_tensor_is_noticed_by_autograd(torch):
    kernel = uk.relu.configure(X)
    for call in [uk.relu] * 4 + [
        kernel.run,
        lambda x, out: kernel.run(x, out=out, window=kernel.window()),
    ]:
        w, x = torch.ones(2, 3, requires_grad=True), torch.tensor(X)
        y = (w * x).sum()
        call(x, out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()


def test_pytorchs_rules_for_writing(torch):
    x, leaf = torch.tensor(X), torch.zeros(2, 3, requires_grad=True)
    with torch.inference_mode():
        frozen = torch.zeros(2, 3)
        for _ in range(3):
            assert uk.relu(x, out=frozen)[1, 2] == 6
    for out, cause in [(frozen, "inference tensor"), (leaf, "detach")]:
        before = out.clone()
        with pytest.raises(uk.ValidationError, match=cause):
            uk.relu(-x, out=out)
        assert torch.equal(out, before)
    with torch.no_grad():
        assert uk.relu(x, out=leaf)[1, 2] == 6


def test_tensors_with_no_plain_memory_are_refused(torch):
    ones = torch.ones(2, 3)
    for tensor, cause in [
        (ones.to("meta"), "meta"),
        (ones.to_mkldnn(), "dense"),
        (ones.bfloat16().to_sparse(), "dense"),
        (torch.ones(3, requires_grad=True), "detach"),
        (torch.ones(3, dtype=torch.bfloat16, requires_grad=True), "detach"),
    ]:
        for call in (uk.relu, uk.TensorInfo.of):
            with pytest.raises(uk.ValidationError, match=cause):
                call(tensor)
    with pytest.raises(uk.ValidationError, match="vmap"):
        torch.vmap(uk.relu)(ones)
