"""Implementations here work at once, and advance a made-up clock by what they are said to cost."""
# ruff: noqa: F811  # the fixture `cli` is imported

import json
import os
import sys
from textwrap import dedent

import numpy as np
import pytest
from helpers import needs_simd
from test_cli import as_json, cli  # noqa: F401

import ukernel as uk
from ukernel.registry.profile import current as profiles
from ukernel.registry.selectable import Selectable
from ukernel.selectors import dtype, size
from ukernel.testing.samples import of_size, problem_of, typical_cases
from ukernel.tuning import problems, timing

pytestmark = pytest.mark.skipif(
    not hasattr(os, "fork"), reason="implementations made in a test need fork"
)

VECTOR = uk.TensorInfo((None,), "float32")
CASES = [uk.Case(VECTOR)]


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


class Clock:
    """Each reading is a millisecond on, which is all that a call costs unless it `spend`s more."""

    def __init__(self):
        self.now, self.last = 0.0, None

    def __call__(self):
        self.now += 1e-3
        return self.now

    def spend(self, name, milliseconds):
        self.now += milliseconds * 1e-3
        self.last = name


@pytest.fixture
def kit():
    """Asks for the real conformance kit, which takes a second for each implementation."""


@pytest.fixture
def clock(request, profile_file, scratch_table, monkeypatch):
    if "kit" not in request.fixturenames:
        passed = uk.testing.Result("", "", "", "passed")
        monkeypatch.setattr(uk.testing.Subject, "check", lambda subject: passed)
    monkeypatch.setattr(timing, "perf_counter", clock := Clock())
    monkeypatch.setattr(timing, "_ROUNDS", 3)
    monkeypatch.setattr(problems, "MAX_SIZE", 16384)
    return clock


@pytest.fixture(params=["operator", "function"])
def make(request, clock):
    """Makes a function that doubles, with an implementation for each cost (ms, by size)."""

    def make(reference=lambda n: 90, options=None, **costs):
        def doubling(name, cost):
            def twice(x, mode="a"):
                clock.spend(name, cost(np.size(x)))
                return x + x + (name == "wrong" and np.size(x) == 77)

            return twice

        cases = {"cases": lambda: CASES}
        if request.param == "operator":
            twice = uk.operator("t.twice", elementwise=True, **cases)(
                doubling("reference", reference)
            )
        else:
            twice = uk.dispatch("t.twice", **cases)(doubling("reference", reference))
        for name, cost in costs.items():
            twice.implementation(name, **(options or {}).get(name, {}))(doubling(name, cost))
        return twice

    return make


@pytest.fixture
def ran(clock):
    def ran(function, *args, **kwargs):
        """The implementation that a call runs, however often it is made. `explain` must agree."""
        names = set()
        for _ in range(3):
            function(*args, **kwargs)
            names.add(clock.last)
        assert names == {function.explain(*args, **kwargs).chosen}
        return clock.last

    return ran


def test_a_slow_first_match_loses_at_once(make, ran):
    twice = make(slow=lambda n: 23, quick=lambda n: 1)
    assert ran(twice, ones(1024)) == "slow"
    assert "any size: quick, 2 ms against 24 ms for slow" in str(uk.tune(twice))
    assert [ran(twice, ones(n)) for n in (1, 1024, 100_000)] == ["quick"] * 3
    assert twice.configure(VECTOR).name == "quick"

    why, figures = twice.explain(ones(1024)), "2 ms against 24 ms for slow at 1,024 elements"
    assert why.measured == figures and f"by measurement, {figures}" in str(why)
    assert "the first match, but it lost" in str(why)
    report = uk.report()
    assert "2 ms against 24 ms" in report.as_dict()["operators"]["t.twice"]["float32"]["measured"]
    assert "any size: quick, 2 ms against 24 ms" in " ".join(report.full().split())


def test_a_wrong_threshold_is_put_right_on_both_sides(make, ran):
    options = {"light": {"prefer": size(min=1000)}}
    twice = make(light=lambda n: n / 200, heavy=lambda n: 5, options=options)
    sizes = [10, 200, 5000, 30_000] * 2
    assert [ran(twice, ones(n)) for n in sizes] == ["heavy", "heavy", "light", "light"] * 2
    uk.tune(twice)
    assert [ran(twice, ones(n)) for n in sizes] == ["light", "light", "heavy", "heavy"] * 2
    assert [ran(twice, ones(n)) for n in (700, 1400)] == ["light", "heavy"]
    assert twice.configure(VECTOR).name == "light"  # neither is better at every size


@needs_simd  # without the fast path, an operator selects once for each shape
def test_calls_do_not_select_again_for_new_sizes(make, ran, monkeypatch):
    twice = make(light=lambda n: n / 200, heavy=lambda n: 5)
    uk.tune(twice)
    for n in range(2, 20_000, 23):
        twice(ones(n))
    monkeypatch.delattr(Selectable, "select")
    for n in (3, 77, 500, 3001, 19_999, 4):
        assert twice(ones(n)).tolist() == [2] * n


def test_an_implementation_is_timed_on_its_side_of_its_own_threshold(make, ran, kit):
    options = {"slow": {"when": size(1100, 1200)}}
    twice = make(slow=lambda n: 20, reference=lambda n: 1, options=options)
    uk.tune(twice)
    assert {ran(twice, ones(n)) for n in (1099, 1100, 1150, 1200, 1201)} == {"reference"}


@pytest.mark.parametrize("costs", [[9.3], [1, 30, 30]], ids=["within the margin", "erratic"])
def test_a_win_within_the_noise_does_not_count(make, ran, costs):
    calls = iter(costs * 100_000)
    twice = make(first=lambda n: 10, second=lambda n: next(calls))
    assert "the first match stands" in str(uk.tune(twice))
    assert ran(twice, ones(1024)) == "first"


@pytest.mark.medium
def test_an_implementation_that_fails_the_kit_cannot_win(make, ran, kit):
    twice = make(slow=lambda n: 20, wrong=lambda n: 0, reference=lambda n: 5)
    assert list(uk.tune(twice).faults["t.twice"]) == ["wrong"]
    assert ran(twice, ones(1024)) == "reference"


@pytest.mark.medium
def test_a_first_match_that_fails_the_kit_gives_way(make, ran, kit):
    twice = make(wrong=lambda n: 0)
    uk.tune(twice)
    assert ran(twice, ones(1024)) == "reference"
    assert twice.explain(ones(5)).measured == "since wrong failed the conformance kit"


def test_an_implementation_that_crashes_is_never_run_here(make, kit):
    twice = make(crashes=lambda n: os._exit(3))
    assert "crashed" in uk.tune(twice).faults["t.twice"]["crashes"]


def test_a_pin_and_the_policy_come_first(make, ran):
    twice = make(slow=lambda n: 20, quick=lambda n: 1, reference=lambda n: 5)
    uk.tune(twice)
    assert ran(twice, ones(9), kernel="slow") == "slow"
    with uk.use(exclude=["quick"]):
        assert ran(twice, ones(9)) == "reference"
    with uk.use(exclude=["quick"], backends=["local", "reference"]):
        assert ran(twice, ones(9)) == "slow"


def test_only_like_problems_are_decided(make, ran):
    twice = make(slow=lambda n: 20, quick=lambda n: 1)
    uk.tune(twice)
    assert ran(twice, ones(64)) == "quick"
    assert ran(twice, ones(64, dtype="float64")) == "slow"
    assert ran(twice, ones(128)[::2]) == "slow"
    assert ran(twice, ones(64), mode="b") == "slow"
    assert ran(twice, ones(8, 8)) == ("quick" if twice.elementwise else "slow")
    other = uk.Cpu(uk.host_cpu().arch, uk.host_cpu().features, "another")
    assert twice.explain(ones(64), cpu=other).chosen == "slow"
    twice.implementation("newer", priority=1)(lambda x, mode="a": x + x)
    assert twice.explain(ones(64)).chosen == "newer"


@pytest.mark.parametrize(
    "mode", ["b", (1, 2), float("inf"), np.sum], ids=lambda x: type(x).__name__
)
def test_a_users_problem_speaks_for_sizes_near_it(make, ran, mode):
    twice = make(slow=lambda n: 20, quick=lambda n: 1)
    assert ran(twice, ones(2000)[::2], mode=mode) == "slow"
    uk.tune(twice, [uk.Case(ones(2000)[::2], mode=mode)])
    chosen = [ran(twice, ones(2 * n)[::2], mode=mode) for n in (499, 500, 2000, 2001)]
    assert chosen == ["slow", "quick", "quick", "slow"]
    assert ran(twice, ones(2000)[::2], mode=(1, 3)) == ran(twice, ones(1000), mode=mode) == "slow"


def test_a_strided_problem_is_timed_on_strided_data(clock, make):
    twice = make(first=lambda n: 5)

    @twice.implementation
    def fussy(x, mode="a"):
        clock.spend("fussy", 1 if x.flags.c_contiguous else 50)
        return x + x

    strided = uk.TensorInfo((None,), "float32", contiguous=False)
    tuning = uk.tune(twice, [VECTOR, strided, ones(60)[::2]])
    assert [bool(each.wins()) for each in tuning.measurements] == [True, False, False]


def test_on_other_threads_a_win_must_be_more_than_they_could_explain(make):
    twice = make(slow=lambda n: 9, quick=lambda n: 1)
    with uk.use(threads=2):
        uk.tune(twice)
    chosen = []
    for threads in (1, 2, 8, 16):
        with uk.use(threads=threads):
            chosen.append(twice.explain(ones(999)).chosen)
    assert chosen == ["quick"] * 3 + ["slow" if twice.elementwise else "quick"]


@pytest.mark.medium
def test_another_version_is_kept_but_not_used(make, ran, profile_file, monkeypatch):
    twice = make(slow=lambda n: 20, quick=lambda n: 1)
    uk.tune(twice)
    monkeypatch.setitem(globals(), "__version__", "2.0")
    profiles.adopt(None)
    assert ran(twice, ones(9)) == "slow"
    assert uk.report().as_dict()["profile"]["entries"]["for another version of a row"] == 1
    for _ in range(2):
        uk.tune(twice)
    entries = json.loads(profile_file.read_text())["entries"]
    assert [entry["rows"]["quick"]["version"] for entry in entries] == ["2.0", ""]


def test_ctrl_c_leaves_the_profile_as_it_was(make, ran, profile_file):
    tuner = os.getpid()
    twice = make(slow=lambda n: 20, quick=lambda n: 1)
    uk.tune(twice)
    before = profile_file.read_bytes()

    @twice.implementation(priority=-1)
    def interrupted(x, mode="a"):
        if os.getpid() == tuner and x.size > 1000:
            raise KeyboardInterrupt
        return x + x

    with pytest.raises(KeyboardInterrupt):
        uk.tune(twice)
    assert profile_file.read_bytes() == before and ran(twice, ones(9)) == "quick"


@needs_simd
def test_a_backend_loses_to_the_usual_built_in_implementation_only(clock, profile_file):
    @uk.relu6.implementation(when=dtype("float32"))
    def slow(x):
        clock.spend("slow", 12)
        return np.clip(x, 0, 6)

    with uk.use(exclude=["slow"]):
        usual = uk.relu6.configure(ones(64)).name
    uk.tune(uk.relu6, CASES, sizes=[64])
    assert uk.relu6.configure(ones(8, 8)).name == usual

    document = json.loads(profile_file.read_text())
    (entry,) = document["entries"]
    assert "reference" not in entry["rows"]
    entry["rows"]["reference"] = {"backend": "reference", "version": uk.__version__}
    entry["sizes"][0]["seconds"]["reference"] = {"best": 1e-9, "median": 1e-9}
    profile_file.write_text(json.dumps(document))
    profiles.adopt(None)
    assert uk.relu6.configure(ones(64)).name == usual


@needs_simd
def test_built_in_contenders_give_the_same_bits():
    random, compared = np.random.default_rng(0), set()
    for operator in filter(lambda each: "." not in each.name, uk.operators().values()):
        for name, case in typical_cases(operator).items():
            case = of_size(operator, case, 300)
            problem = problem_of(operator, case)
            implementations = problems.contenders(operator, problem)
            assert len({implementation.backend for implementation in implementations}) == 1
            # tests/backends/test_same_bits.py compares targets. These differ in method too.
            if (
                len({implementation.name.partition("_")[2] for implementation in implementations})
                > 1
            ):
                data = uk.testing.trials.inputs_for(case, problem, random)
                pinned = (
                    operator.configure(*case.inputs, kernel=r.name, **case.keywords)
                    for r in implementations
                )
                assert len({np.asarray(kernel.run(*data)).tobytes() for kernel in pinned}) == 1
                compared.add((operator.name, name))
    assert ("tanh", "float16") in compared


def test_a_fused_function_is_tuned_and_explained(clock):
    @uk.fuse
    def halved(x):
        return x * 0.5

    @halved.implementation
    def slow(x):
        clock.spend("slow", 12)
        return x * 0.5

    uk.tune(halved, CASES, sizes=[64])
    why, clock.last = halved.explain(ones(64)), None
    assert why.chosen != "slow" and "against 13 ms for slow" in why.measured
    assert halved(ones(64)).tolist() == [0.5] * 64 and clock.last is None


def test_broadcasting_is_timed_apart(clock, ran):
    @uk.operator("t.plus", elementwise=True, cases=lambda: [uk.Case(VECTOR, VECTOR)])
    def plus(a, b):
        clock.spend("reference", 9)
        return a + b

    @plus.register("other")
    def prepare(problem):
        def run(a, b, out):
            clock.spend("other", 1 if problem.inputs[1].ndim else 30)
            np.add(a, b, out=out)

        return run

    assert len(uk.tune(plus).measurements) == 3
    assert [ran(plus, ones(9, 3), b) for b in (ones(9, 3), ones(3), 2.0)] == [
        "other",
        "other",
        "reference",
    ]


def test_a_case_of_fixed_shapes_is_tried_at_other_sizes(clock):
    @uk.operator("t.negate", elementwise=True, cases=lambda: [uk.Case(ones(5, 3))])
    def negate(x):
        return -x

    negate.implementation("slow")(lambda x: clock.spend("slow", 12) or -x)
    assert "any size: reference" in str(uk.tune(negate))


def test_an_operator_with_core_dimensions_is_timed_in_each_rank(clock):
    cases = [uk.Case(uk.TensorInfo((None, None), "float32"))]

    @uk.operator("t.peak", signature="(n)->()", cases=lambda: cases)
    def peak(x):
        return x.max(-1)

    peak.implementation("slow")(lambda x: clock.spend("slow", 12) or x.max(-1))
    uk.tune(peak)
    chosen = [peak.explain(ones(*[3] * rank)).chosen for rank in range(1, 6)]
    assert chosen == ["reference"] * 4 + ["slow"]


def test_bench_shows_where_implementations_cross_and_that_the_choice_is_slow(make, cli):
    make(light=lambda n: n / 200, heavy=lambda n: 5)
    line = "bench t.twice --sizes 16:16384"
    crossing = {"between": [1024, 4096], "below": "light", "above": "heavy"}
    assert as_json(cli, line)["crossings"] == [crossing]
    text = " ".join(cli(line)[1].split())
    assert "heavy overtakes light between 1,024 and 4,096 elements" in text
    assert "not the fastest at 2 of 6 sizes: heavy is 13.8x as fast as light at 16,384" in text
    assert "ukernel tune t.twice" in cli("bench t.twice --size 9000")[1]

    assert len(as_json(cli, "tune t.twice")["entries"]) == 1
    assert "not the fastest" not in cli(line)[1]
    assert "by measurement" in cli("explain t.twice --size 9000")[1]


@pytest.mark.medium
def test_the_command_fails_if_an_implementation_does(make, cli, kit):
    make(wrong=lambda n: 0)
    status, out, _ = cli("tune t.twice --size 100")
    assert status == 1 and "t.twice: wrong FAILED: gave" in out


@pytest.mark.medium
def test_with_no_operator_every_one_is_tuned(make, ran):
    twice = make(slow=lambda n: 20, quick=lambda n: 1)
    with uk.use(backends=["local"]):
        uk.tune()
    assert ran(twice, ones(9)) == "quick"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"operator": "epx"}, "did you mean 'exp'"),
        ({"operator": np.exp}, "wanted an operator"),
        ({"cases": CASES}, "needs the operator"),
        ({"operator": uk.exp, "cases": ones(3)}, "takes a list"),
        ({"operator": uk.exp, "cases": [ones(3, dtype="int8")]}, "given int8"),
        ({"sizes": [0]}, "numbers of elements"),
        ({"sizes": 100}, "numbers of elements"),
    ],
)
def test_bad_arguments_write_nothing(profile_file, arguments, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        uk.tune(**arguments)
    assert not profile_file.parent.exists()


@pytest.fixture
def peak(clock):
    """An operator with a core dimension. Its first match is slow unless that is 1,024 long."""

    def costing(name, cost):
        return lambda x: clock.spend(name, cost(x.shape[-1])) or x.max(-1)

    matrices = [uk.Case(uk.TensorInfo((None, None), "float32"))]
    peak = uk.operator("t.peak", signature="(n)->()", cases=matrices)(
        costing("reference", lambda n: 5)
    )
    peak.implementation("first")(costing("first", lambda n: 1 if n == 1024 else 30))
    return peak


def test_a_measurement_speaks_only_for_like_core_dimensions(peak, ran):
    uk.tune(peak, [ones(91, 91)])
    shapes = [(91, 91), (8, 1024), (45, 182), (45, 183), (180, 46), (180, 45)] * 2
    assert [ran(peak, ones(*shape)) for shape in shapes] == ["reference", "first"] * 6
    assert "at 8,281 elements (core sizes 91)" in peak.explain(ones(91, 91)).measured


def test_the_ends_of_a_sweep_speak_for_core_dimensions_that_grow_with_the_size(peak, ran):
    uk.tune(peak)
    assert {ran(peak, ones(*shape)) for shape in [(1, 1), (64, 64), (600, 600)]} == {"reference"}
    assert {ran(peak, ones(*shape)) for shape in [(8, 1024), (2, 30_000), (9000, 3)]} == {"first"}
    for length, name in {None: "reference", 100: "reference", 1024: "first"}.items():
        assert peak.configure(uk.TensorInfo((None, length), "float32")).name == name


def test_a_core_dimension_that_was_fixed_does_not_stretch_with_the_size(peak, ran):
    uk.tune(peak, [uk.TensorInfo((None, 100), "float32")])
    assert {ran(peak, ones(rows, 100)) for rows in (1, 50, 5000)} == {"reference"}
    assert {ran(peak, ones(*shape)) for shape in [(1, 3), (500, 1024)]} == {"first"}


def test_problems_of_one_size_and_other_core_dimensions_keep_their_own_entries(peak, profile_file):
    for _ in range(2):
        uk.tune(peak, [ones(1024, 8), ones(8, 1024)])
    entries = json.loads(profile_file.read_text())["entries"]
    assert [entry["sizes"][0]["core"] for entry in entries] == [[1024], [8]]


def test_a_stored_measurement_without_core_dimensions_keeps_its_meaning(peak, ran, profile_file):
    uk.tune(peak, [ones(91, 91)])
    document = json.loads(profile_file.read_text())
    del document["entries"][0]["sizes"][0]["core"]
    profile_file.write_text(json.dumps(document))
    uk.tune(peak, [ones(91, 91)])
    assert json.loads(profile_file.read_text())["entries"][1:] == document["entries"]
    assert ran(peak, ones(8, 1024)) == "reference"


def test_a_decline_is_not_timed(clock, profile_file, cli):
    twice = uk.dispatch("t.twice", cases=CASES)(lambda x: clock.spend("reference", 9) or x + x)
    twice.implementation("short", priority=-1)(lambda x: x + x if x.size < 100 else NotImplemented)
    tuning = uk.tune(twice, sizes=[16, 4096])
    (entry,) = tuning.as_dict()["entries"]
    timed = [sorted(each["seconds"]) for each in entry["sizes"]]
    assert timed == [["reference", "short"], ["reference"]]
    assert not entry["failed"] and not tuning.faults
    status, out, _ = cli("bench t.twice --size 4096")
    assert status == 0 and "short (local) is not timed: it declined" in out


def test_an_opt_in_implementation_is_tuned_only_if_it_is_enabled(make):
    options = {"rough": {"accuracy": uk.Accuracy(ulps=9)}}
    twice = make(rough=lambda n: 50, usual=lambda n: 20, options=options)
    assert "rough" not in uk.tune(twice, sizes=[64]).measurements[0].implementations
    with uk.use(enable=["rough"]):
        assert twice.explain(ones(64)).chosen == "rough"
        assert "usual, 21 ms against 51 ms for rough" in str(uk.tune(twice, sizes=[64]))


def test_the_tuner_varies_no_defaults(clock, kit):
    scale = uk.dispatch("t.scale")(lambda x, gain=2.0: x * gain)
    scale.implementation("doubles", when=dtype("float32") & size(max=20))(lambda x, gain: x * 2)
    assert not uk.tune(scale, [ones(16)]).faults
    assert uk.testing.subjects(scale)[0].check().status == "failed"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a script, and gives the command that tunes it."""
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def program(source):
        script = tmp_path / "app.py"
        script.write_text("import sys\nimport numpy as np\nimport ukernel as uk\n" + dedent(source))
        monkeypatch.chdir(tmp_path)
        return "--program app.py"

    return program


def test_a_programs_layers_are_timed_with_their_weights(clock, program, cli):
    @uk.dense.register("slow", when=dtype("float32"))
    def prepare(problem):
        def run(x, *arrays):
            weights = problem.params["weights"] if len(arrays) == 1 else arrays[0][0]
            clock.spend("slow", 12)
            arrays[-1][...] = x @ weights.T.astype(float)

        return run

    def chosen(x, *shape):
        return uk.dense.explain(x, weights=ones(*shape)).chosen

    rows = uk.TensorInfo((None, 96), "float32")
    source = """
        width = int(sys.argv[2])
        rows = uk.TensorInfo((None, width), "float32")
        layer = uk.dense.configure(rows, weights=np.ones((40, width), "float32"))
        uk.dense(layer.run(np.ones((8, width), "float32")), weights=np.ones((24, 40), "float32"))
        print("the program's own output")
        sys.exit(0)
    """
    assert len(as_json(cli, f"tune --json {program(source)} --width 96")["entries"]) == 2
    assert "slow" not in {chosen(rows, 40, 96), chosen(ones(3, 96), 40, 96)}
    assert chosen(rows, 41, 96) == "slow"
    # A one-shot call's weights are an input.
    assert uk.dense.explain(ones(8, 40), ones(24, 40)).chosen != "slow"
    assert uk.dense.explain(ones(8, 4), ones(240, 4)).chosen == "slow"


def test_every_size_that_a_program_ran_is_timed_under_its_own_policy(make, program, cli):
    options = {"rough": {"accuracy": uk.Accuracy(ulps=9)}}
    twice = make(rough=lambda n: 200, options=options)
    source = """
        twice = uk.operators()["t.twice"]
        twice(np.ones(5, "float64"))
        with uk.use(enable=["rough"]):
            for n in (64, 64, 64, 65, 100, 3000):
                twice(np.ones(n, "float32"), mode="b")
            twice(np.ones(9, "float32"), kernel="rough")
            twice.explain(np.ones(300, "float32"))
    """
    entries = as_json(cli, f"tune --json {program(source)}")["entries"]
    assert sorted(entry["sizes"][0]["measured_at"] for entry in entries) == [64, 3000]
    with uk.use(enable=["rough"]):
        assert twice.explain(ones(127), mode="b").chosen == "reference"


def test_a_function_that_the_program_defines_is_called_as_it_was(clock, program, cli):
    source = """
        @uk.dispatch
        def mix(first, /, *more, gain=1, **options):
            return gain * (first + more[0]) + more[1] + options["bias"]

        mix.implementation("other")(mix.pinned("reference"))
        x = np.ones((4, 6), "float32")
        mix(x, x[:, ::-1], 5, gain=2, bias=x[0])
        mix(np.array(["a"], object), np.array(["b"], object), "c", bias="d")
    """
    (entry,) = as_json(cli, f"tune --json {program(source)}")["entries"]
    assert entry["problem"] == {
        "inputs": ["2-d float32", "2-d strided float32", "1-d float32"],
        "outputs": [],
        "params": {"more[1]": 5, "gain": 2},
    }


@pytest.mark.parametrize(
    ("line", "ending", "cause"),
    [
        ("--program app.py", "1 / 0", "app.py raised an exception, so nothing was tuned"),
        ("--program app.py", "sys.exit(3)", "app.py exited with 3"),
        ("--program -m app", "sys.exit('bad')", "app exited with 'bad'"),
        ("--program other.py", "", "there is no file other.py"),
        ("--program", "", "needs a script"),
        ("exp --program app.py", "", "give no OPERATOR"),
    ],
)
def test_nothing_is_saved_unless_the_program_succeeds(
    make, program, cli, profile_file, line, ending, cause
):
    make(slow=lambda n: 200)
    program(f"uk.operators()['t.twice'](np.ones(9, 'float32'))\n{ending}")
    status, _, errors = cli(f"tune {line}")
    assert status == 2 and cause in errors and not profile_file.exists()


def test_with_no_home_the_tuner_asks_for_a_path(monkeypatch):
    monkeypatch.setattr(uk.tuning.tuner, "profile_path", lambda: None)
    with pytest.raises(uk.ValidationError, match="set UKERNEL_PROFILE"):
        uk.tune(uk.exp)


@pytest.mark.parametrize("define", [uk.operator, uk.dispatch])
def test_a_finite_only_implementation_is_timed_on_data_that_has_no_finite_result(clock, define):
    log = define("t.log", cases=CASES)(lambda x: np.log(x))
    log.implementation("other", accuracy=uk.Accuracy(finite_only=True))(lambda x: np.log(abs(x)))
    with uk.use(enable=["other"]):
        (measurement,) = uk.tune(log, CASES, sizes=[64]).measurements
    assert measurement.spans[0].timings.keys() == {"other", "reference"}
