"""An implementation of a dispatched function returns `NotImplemented` to pass one call on."""

import warnings

import numpy as np
import pytest

import ukernel as uk
from ukernel.selectors import dtype

X = np.ones(3)


@pytest.fixture
def which(scratch_table):
    """`first` takes a limit below 1, and `second` one below 2."""

    @uk.dispatch("tests.which")
    def which(x, limit, *rest, **more):
        if "warns" in more:
            warnings.warn("from the body", UserWarning, stacklevel=2)
        return "reference", rest, more

    for bound, name in enumerate(["first", "second"], 1):

        @which.implementation(name, when=dtype("float64"))
        def fussy(x, limit, *rest, bound=bound, name=name, **more):
            return (name, rest, more) if limit < bound else NotImplemented

    which.implementation("other", when=dtype("int8"))(lambda *_, **__: 1 / 0)
    return which


def test_the_next_match_gets_that_call_and_no_other(which):
    for call in (which, which.configure(X, 0).run):
        names = [call(X, limit)[0] for limit in (2, 0, 1, 2, 2, 0, 1, 0)]
        assert names == [["first", "second", "reference"][k] for k in (2, 0, 1, 2, 2, 0, 1, 0)]
        assert call(X, 2, 5, key=6) == ("reference", (5,), {"key": 6})
    assert which.explain(X, 2).chosen == "first"


def test_passing_on_does_not_select_again_each_time(which, monkeypatch):
    which(X, 2)
    monkeypatch.setattr(which, "select", None)
    assert which(np.ones(9), 7)[0] == "reference"


def test_it_is_an_error_if_pinned_or_if_nothing_else_is_allowed(which):
    assert which.pinned("first")(X, 0)[0] == "first"
    with pytest.raises(uk.ValidationError, match=r"'first'.*NotImplemented.*pinned"):
        which.pinned("first")(X, 1)
    with uk.use(backends=["local"]), pytest.raises(uk.ValidationError, match="NotImplemented"):
        which(X, 2)


def test_a_kernel_passes_on_under_its_own_policy_unless_it_was_pinned(which):
    with uk.use(exclude=["second"]):
        kernel = which.configure(X, 0)
    assert (kernel.run(X, 1)[0], which(X, 1)[0]) == ("reference", "second")

    same = uk.dispatch("tests.same")(lambda x: x)
    same.implementation("never")(lambda x: NotImplemented)
    with pytest.raises(uk.ValidationError, match="pinned"):
        same.configure(X, kernel="never").run(X)


def test_an_implementation_that_is_added_later_is_tried_too(which):
    assert which(X, 2)[0] == "reference"
    which.implementation("third", priority=-1)(lambda x, limit, *rest, **more: ["third"])
    assert which(X, 2)[0] == "third"


def test_the_bodys_own_not_implemented_is_its_result(scratch_table):
    class Money:
        @uk.dispatch
        def __add__(self, other):
            return NotImplemented

        __add__.implementation("never")(lambda self, other: NotImplemented)

    assert Money().__add__(1) is Money.__add__.pinned("reference")(Money(), 1) is NotImplemented
    with pytest.raises(TypeError, match="unsupported operand"):
        Money() + 1


def test_warnings_point_at_the_caller_and_a_watch_counts_what_ran(which):
    with uk.watch() as seen, pytest.warns(UserWarning, match="from the body") as warned:
        which(X, 2, warns=True)
    assert warned[0].filename == __file__
    (call,) = (call for call in seen.calls if call.count)
    assert (call.row, call.reason) == ("reference", "first: it returned NotImplemented")
