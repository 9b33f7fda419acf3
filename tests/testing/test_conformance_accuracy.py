"""An implementation's own accuracy, and what a failure says of how far off it was."""

import os
import re

import numpy as np
import pytest
from helpers import python

import ukernel as uk
from ukernel.process.packages import is_installed
from ukernel.selectors import dtype
from ukernel.testing import ConformanceError, Trial, replay

pytestmark = [
    pytest.mark.usefixtures("scratch_table"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork"),
]

F32 = dtype("float32")
FINITE_ONLY = uk.Accuracy(finite_only=True)


@pytest.fixture
def same(scratch_table):
    return uk.operator("accuracy.same", elementwise=True)(lambda x: x)


def six_ulps_nearer_to_zero(x):
    return np.where(np.isfinite(x) & (abs(x) > 1), (x.view("i4") - 6).view("f4"), x)


def fault(operator, *inputs, **params):
    """What is wrong with the implementation `other` on these arguments, or `None`."""
    try:
        replay(operator, "other", Trial(inputs, params))
    except ConformanceError as error:
        return str(error)
    return None


@pytest.mark.medium
def test_a_near_miss_can_be_told_from_a_broken_tail(same):
    def loses_one_tail(x):
        return np.where((np.arange(x.size) >= 112).reshape(x.shape) & (x.size == 115), x + 9, x)

    same.implementation("near", when=F32)(six_ulps_nearer_to_zero)
    same.implementation("tail", when=F32)(loses_one_tail)
    near, tail = (subject.check().detail for subject in uk.testing.subjects(same))
    assert "it is off by 6 ULP, and the bound is 4 ULP" in near
    totals = r"bound: ([\d,]+) elements in (\d+) of (\d+) trials. The worst is off by (\S+) ULP"
    elements, failed, trials, worst = re.search(totals, near).groups()
    assert (
        int(elements.replace(",", "")) > 900_000
        and 150 < int(failed) < int(trials)
        and worst == "6"
    )
    elements, failed, all_trials, worst = re.search(totals, tail).groups()
    assert (elements, failed, all_trials) == ("3", "1", trials) and len(worst) > len("1,000,000")


@pytest.mark.parametrize(
    ("accuracy", "bound"),
    [
        (uk.Accuracy(ulps=6), None),
        (uk.Accuracy(ulps=5), "5 ULP ("),
        (uk.Accuracy(slack=2e-6), None),
        (uk.Accuracy(slack=1e-6), "0 ULP or an absolute error of 1e-06"),
        (uk.Accuracy(slack=lambda expected, x: x * 1e-7), "0 ULP or an absolute error of 3e-07"),
        (lambda problem: uk.Accuracy(ulps=problem.size), "2 ULP ("),
    ],
)
@pytest.mark.parametrize("define", [uk.dispatch("accuracy.same"), uk.operator("accuracy.same")])
def test_an_implementation_is_held_to_its_own_accuracy(define, accuracy, bound):
    same = define(lambda x: x + 0)
    same.implementation("other", accuracy=accuracy)(six_ulps_nearer_to_zero)
    found = fault(same, np.float32([3, 3]))
    assert found is None if bound is None else f"off by 6 ULP, and the bound is {bound}" in found


def test_a_stricter_accuracy_than_the_operators_counts_too():
    rough = uk.operator("accuracy.rough", accuracy=uk.Accuracy(ulps=99))(lambda x: x)
    rough.implementation("other", accuracy=uk.Accuracy(ulps=1))(six_ulps_nearer_to_zero)
    assert "the bound is 1 ULP" in fault(rough, np.float32([3]))


@pytest.mark.parametrize(
    ("x", "given", "error"),
    [
        (np.int64([-(2**63)]), np.int64([2**63 - 1]), f"off by {2**64 - 1:,}, and the bound is 0"),
        (np.int8([-3]), np.int8([4]), "off by 7,"),
        (np.float16([-6e-8]), np.float16([3e-7]), "off by 6 ULP"),
        (np.complex64([1 + 1j]), np.complex64([1 + 2j]), f"off by {2**23:,} ULP"),
        (np.float32([1]), np.float32([np.inf]), "has 1.0 (1 of 1 elements wrong)"),
    ],
)
def test_the_error_is_counted_in_values_of_the_dtype(same, x, given, error):
    same.implementation("other")(lambda x: given)
    assert error in fault(same, x)


@pytest.mark.medium
def test_finite_only_passes_over_single_elements(same):
    same.implementation("other", when=F32, accuracy=FINITE_ONLY)(lambda x: np.nan_to_num(x))
    same.implementation("plain", when=F32)(lambda x: np.nan_to_num(x))
    same.implementation("spreads", when=F32, accuracy=FINITE_ONLY)(
        lambda x: x + 0 * x.max(initial=0)
    )
    results = {
        subject.implementation.name: subject.check() for subject in uk.testing.subjects(same)
    }
    assert results["other"].status == "passed"
    assert re.search(r"For [\d,]+ of them, a result is NaN or infinite", results["plain"].detail)
    assert "gave nan" in results["spreads"].detail


@pytest.mark.parametrize("params", [{"axis": -1}, {"axis": 0, "keepdims": True}, {"axis": (0, 2)}])
def test_finite_only_passes_over_items_of_a_batch(params):
    @uk.operator("accuracy.both", signature="(n)->(),(n)")
    def both(x, *, axis=-1, keepdims=False):
        return x.max(-1), x + x

    @both.implementation(accuracy=FINITE_ONLY)
    def other(x, **params):
        is_spoilt = ~np.isfinite(x + x).all(-1) | (x == 7).any(-1)
        return x.max(-1) + is_spoilt, np.where(is_spoilt[..., None], 0, x + x)

    x = np.ones((2, 3, 4), "float32")
    for unusual in (np.nan, -np.inf, 3e38):  # the last is not finite in the reference alone
        x[0, 0, 0] = unusual
        assert fault(both, x, **params) is None
    x[1, 2, 3] = 7
    assert "where the reference has 7.0" in fault(both, x, **params)


@pytest.mark.parametrize("define", [uk.dispatch("accuracy.log"), uk.operator("accuracy.log")])
def test_finite_only_passes_over_a_whole_trial_where_there_is_no_batch(define):
    log = define(lambda x: np.log(x))
    log.implementation("other", accuracy=FINITE_ONLY)(lambda x: np.zeros_like(x))
    assert fault(log, np.float32([1, 1])) is None and fault(log, np.float32([1, 2]))
    for unusual in (np.inf, 0):
        with pytest.raises(uk.ValidationError, match="for finite values only"):
            fault(log, np.float32([unusual, 2]))


@pytest.mark.medium
@pytest.mark.skipif(not is_installed("torch"), reason="needs PyTorch")
def test_pytorch_passes_at_a_stated_accuracy_after_openmp_and_runs_only_once_it_is_enabled():
    printed = python(
        """
        import numpy as np, torch, ukernel as uk
        from ukernel.selectors import contiguous, dtype

        torch.set_num_threads(2)
        torch.ones(1 << 22).sigmoid()  # starts OpenMP's threads, which a fork does not copy
        uk.testing.subject._PATIENCE = 30
        calls = []

        def softmax_slack(expected, x):  # its sums are taken in order, in eight lanes or more
            return (128 + max(x.shape) / 8) * 2.0**-24 * expected + 1e-38

        def gelu(x):  # with AVX-512, PyTorch's overflows above half of the largest float
            return torch.where(x > 1e38, x, torch.nn.functional.gelu(x))

        def gelu_slack(expected, x):
            return 1e-6 * np.maximum(np.abs(x), 1)

        wrappers = {
            uk.sigmoid: (torch.sigmoid, 1e-6),
            uk.gelu: (gelu, gelu_slack),
            uk.softmax: (lambda x: torch.softmax(x, -1), softmax_slack),
        }
        x = np.linspace(-3, 3, 600, dtype="float32").reshape(20, 30)
        for operator, (function, slack) in wrappers.items():
            def by_torch(x, function=function, **params):
                calls.append(function)
                return function(torch.tensor(x)).numpy()

            accuracy = uk.Accuracy(ulps=8, slack=slack, finite_only=True)
            when = dtype("float32") & contiguous()
            operator.implementation("by_torch", when=when, accuracy=accuracy)(by_torch)
            (result,) = uk.testing.check(operator, "by_torch")
            usual = operator(x)
            assert not calls and "enable" in str(operator.explain(x))
            with uk.use(enable=["by_torch"]):
                np.testing.assert_allclose(operator(x), usual, atol=1e-5)
            assert calls.pop() is function
            print(result.status, "1,048,637" in result.covered)
        """,
        timeout=600,
    )
    assert printed.splitlines() == ["passed True"] * 3
