"""What an earlier release found by tuning still holds.

The tuners of 0.2.0 and 0.3.0 wrote the two profiles, for implementations of the names and dtypes
below: a wrong `softplus`, a slow `softmax`, and a wrong vector body for `tanh`.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import needs_simd, python

import ukernel as uk
from ukernel import vector
from ukernel.registry.profile.current import adopt
from ukernel.registry.profile.likeness import outline_of_cpu
from ukernel.selectors import dtype

DATA = Path(__file__).parents[1] / "data"
X = np.linspace(-2, 2, 256)
SQUARE = X.reshape(16, 16)

needs_avx2 = pytest.mark.skipif(not uk.host_cpu().has("avx2"), reason="AVX2's body was tuned")


@pytest.fixture(params=["0.2.0", "0.3.0"])
def release(request):
    return request.param


@pytest.fixture
def stored(release, profile_file, scratch_table):
    """The release's entries, by operator. They are in use, as if it had run on this CPU."""
    uk.softplus.implementation("wrong", when=dtype("float32", "float64"))(lambda x: np.abs(x))
    uk.softmax.implementation("slow", when=dtype("float64"))(lambda x, axis: x * 0)
    vector.body(uk.tanh, "float32", name="negated")(lambda x, alpha, beta: -x)
    entries = json.loads((DATA / f"outsiders-tuned-by-{release}.json").read_bytes())["entries"]
    with uk.use(threads=1, disable_features=["avx512f"]):
        cpu = outline_of_cpu(uk.exp.problem(X).cpu)
        write(profile_file, *[entry | {"cpu": cpu} for entry in entries])
        yield {entry["operator"]: entry | {"cpu": cpu} for entry in entries}


def write(path, *entries):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"format": 1, "entries": entries}))
    adopt(None)


def first_built_in(operator, x):
    with uk.use(exclude=["local"]):
        return operator.explain(x).chosen


@needs_simd
def test_a_built_ins_win_passes_to_todays_first_built_in_match(stored, release):
    why = uk.softmax.explain(SQUARE)
    assert why.chosen == first_built_in(uk.softmax, SQUARE) == uk.softmax.configure(SQUARE).name
    assert why.chosen != "reference" and "ms for slow at 256 elements" in why.measured
    assert release != "0.2.0" or "earlier built-in" in why.measured
    np.testing.assert_allclose(uk.softmax(SQUARE).sum(-1), 1)
    assert uk.softmax.explain(np.ones((99, 99))).chosen == "slow"  # no such size was timed


@needs_simd
def test_it_passes_on_from_one_that_has_been_renamed(stored, profile_file):
    write(profile_file, json.loads(json.dumps(stored["softmax"]).replace("avx2_softmax", "gone")))
    assert uk.softmax.explain(SQUARE).chosen == first_built_in(uk.softmax, SQUARE)


@needs_simd
def test_it_passes_to_one_that_did_not_take_this_size_then(stored, profile_file):
    heir, entry = first_built_in(uk.softmax, SQUARE), stored["softmax"]
    listed = {heir: {"backend": "simd", "version": "0.2.0"}}
    write(profile_file, entry | {"rows": entry["rows"] | listed})
    assert uk.softmax.explain(SQUARE).chosen == heir


def test_it_does_not_pass_down_to_a_fallback(stored, release):
    with uk.use(exclude=["simd", "portable"]):
        assert uk.softmax.explain(SQUARE).chosen == {"0.2.0": "reference", "0.3.0": "slow"}[release]


@pytest.mark.parametrize(
    "x", [X, X[:3], np.resize(X, 9999), X[::2], SQUARE.T, X.astype("f4")], ids=lambda x: x.shape
)
def test_a_failure_counts_for_every_problem(stored, x):
    np.testing.assert_allclose(uk.softplus(x), np.logaddexp(0, x), rtol=1e-6)
    why = uk.softplus.explain(x)
    assert why.chosen == first_built_in(uk.softplus, x)
    assert why.measured == "since wrong failed the conformance kit"
    assert uk.softplus.configure(uk.TensorInfo((None,), x.dtype)).name != "wrong"


def test_and_under_every_policy_unless_it_is_pinned(stored):
    with uk.use(backends=["local", "reference"]):
        assert uk.softplus.explain(X).chosen == "reference"
    with uk.use(backends=["local"]):
        assert "failed the conformance kit" in uk.softplus.validate(X).reason
    assert (uk.softplus(X, kernel="wrong") == abs(X)).all()


def test_a_disabled_feature_does_not_make_another_cpu(stored, profile_file):
    write(profile_file, stored["softplus"] | {"cpu": outline_of_cpu(uk.host_cpu())})
    with uk.use(disable_features=["avx", "neon"]):
        assert uk.softplus.explain(X).chosen != "wrong"
    other = uk.Cpu(uk.host_cpu().arch, uk.host_cpu().features, "another")
    assert uk.softplus.explain(X, cpu=other).chosen == "wrong"


def test_only_its_own_new_version_lifts_a_failure(stored, profile_file, monkeypatch):
    entry = stored["softplus"]
    uk.softplus.register("rival", priority=-1000)(print)
    rival = {"rival": {"backend": "local", "version": "an older one"}}
    write(profile_file, entry | {"rows": entry["rows"] | rival})
    assert uk.softplus.explain(X).chosen != "wrong"
    monkeypatch.setitem(globals(), "__version__", "2.0")
    adopt(None)
    assert uk.softplus.explain(X).chosen == "wrong"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="an implementation made in a test needs fork")
def test_a_later_tuning_that_passes_it_lifts_it_too(stored, monkeypatch):
    passed = uk.testing.Result("", "", "", "passed")
    monkeypatch.setattr(uk.testing.Subject, "check", lambda subject: passed)
    unlike = X.astype("f4")[::2]
    assert uk.softplus.explain(unlike).chosen != "wrong"
    large = np.full(64, 99, "f4")  # where it agrees with the reference
    assert not uk.tune(uk.softplus, [uk.Case(large)], progress=False).faults
    assert uk.softplus.explain(unlike).chosen == "wrong"


@needs_simd
@needs_avx2
def test_a_body_that_failed_is_not_inlined(stored, profile_file):
    x = X.astype("f4")

    def results():
        yield uk.tanh(x[:5].copy())
        yield uk.fuse(lambda x: uk.tanh(x) * 1).configure(x).run(x)[:5]
        yield uk.dense(x[None, :5], weights=np.eye(5, dtype="f4"), activation=uk.tanh)[0]

    for result in results():
        np.testing.assert_allclose(result, np.tanh(x[:5]), rtol=1e-6)
    write(profile_file)
    assert all((result == -x[:5]).all() for result in results())


def test_the_files_apply_as_they_were_written(stored, release, profile_file):
    profile_file.write_bytes(text := (DATA / f"outsiders-tuned-by-{release}.json").read_bytes())
    adopt(None)
    outline = json.loads(text)["entries"][0]["cpu"]
    cpu = uk.Cpu(outline["arch"], frozenset(outline["features"]), outline["name"])
    assert uk.softplus.explain(X[:7], cpu=cpu).chosen != "wrong"
    assert uk.tanh.explain(X.astype("f4"), cpu=cpu).chosen != "avx2_f32_negated"


@pytest.mark.skipif(os.name != "posix", reason="needs a password database")
def test_with_no_home_there_is_no_profile():
    program = """
        import pwd
        pwd.getpwuid = lambda uid: {}[uid]
        import ukernel as uk
        from ukernel.registry.profile.current import current_profile

        print(uk.dispatch(lambda x: x + 1)(1), current_profile().path)
    """
    unset = "HOME", "XDG_CONFIG_HOME", "UKERNEL_PROFILE"
    homeless = {name: value for name, value in os.environ.items() if name not in unset}
    assert python(program, homeless) == "2 None"
    assert python(program, homeless | {"UKERNEL_PROFILE": "~/profile.json"}) == "2 None"
