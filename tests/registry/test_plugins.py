"""Backends that are really installed, as dist-info folders, and loaded by a fresh interpreter."""

import json
import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import ukernel as uk
from ukernel.selectors import cpu, dtype

HEADER = """
import numpy as np, ukernel as uk
from ukernel.selectors import cpu, dtype

def exp(x, out):
    np.exp(x, out, dtype="float64")  # in float32, NumPy's is not within 1 ULP

def add(registry, name, when=dtype("float32"), **options):
    registry.add(uk.exp, name, when=when, prepare=lambda problem: exp, **options)
"""

SURVEY = """
import json, sys, warnings, numpy as np, ukernel as uk
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    kernel = uk.exp.configure(np.ones(3, "float32"))
    uk.sqrt(np.ones(3))
    report = uk.report() if "--report" in sys.argv else None
print(json.dumps({
    "chosen": kernel.name,
    "result": kernel.run(np.ones(3, "float32")).tolist(),
    "names": [each.name for each in uk.exp.implementations() if each.priority > -100],
    "warnings": [str(w.message) for w in caught if w.category is uk.BackendWarning],
    "backends": report and report.as_dict()["backends"],
    "text": report and " ".join(report.full().split()),
}))
"""


def hook(*lines, name="ukernel_register", argument="registry"):
    return f"@uk.hookimpl\ndef {name}({argument}):\n" + "".join(f"    {x}\n" for x in lines)


def install(site, package, source, backend=None):
    metadata = site / f"{package}-1.2.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    (metadata / "entry_points.txt").write_text(f"[ukernel]\n{backend or package} = {package}\n")
    (site / f"{package}.py").write_text(HEADER + source)
    return site


def python(sites, *arguments, **variables):
    path = os.pathsep.join([*map(str, sites), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def survey(*sites, flags=(), **variables):
    done = python(sites, "-c", SURVEY, *flags, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


BROKEN = {
    "on_import": ("import no_such_library", "No module named 'no_such_library'"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "half_way": (hook("add(registry, 'first', priority=9)", "1 / 0"), "ZeroDivisionError"),
    "sneaky": ("uk.exp.register('own')(lambda problem: np.exp)\n1 / 0", "ZeroDivisionError"),
    "hook": (hook("pass", name="ukernel_registr"), "did you mean 'ukernel_register'"),
    "unmarked": ("def ukernel_register(registry): pass", "marked with @uk.hookimpl"),
    "argument": (hook("pass", argument="table"), "must call its argument registry"),
    "twice": (
        hook("add(registry, 'a')", "add(registry, 'a')"),
        "already has an implementation 'a'",
    ),
    "built_in_name": (hook("add(registry, 'avx2_f32_exp')"), "from backend 'simd'"),
    "bad_dtype": (hook("add(registry, 'b', dtype('flaot32'))"), "did you mean 'float32'"),
    "bad_feature": (hook("add(registry, 'c', cpu('noen'))"), "did you mean 'neon'"),
}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, (source, _) in BROKEN.items():
        install(site, f"acme_{name}", source)
    install(site, "impostor", hook("add(registry, 'fake')"), backend="simd")
    return install(site, "sound", hook("add(registry, 'sound_exp')"))


@pytest.fixture(scope="module")
def crowd(crowded):
    return survey(crowded, flags=["--report"])


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_backend_warns_once_and_is_in_the_report(crowd, name):
    cause = BROKEN[name][1]
    (warning,) = (text for text in crowd["warnings"] if f"'acme_{name}' failed" in text)
    (entry,) = (backend for backend in crowd["backends"] if backend["name"] == f"acme_{name}")
    assert cause in warning and cause in entry["error"]
    assert f"acme_{name} 1.2 FAILED to load: {entry['error']}" in crowd["text"]


def test_broken_backends_add_no_implementations_and_harm_no_other(crowd):
    assert crowd["names"] == ["sound_exp", "reference"]
    assert crowd["chosen"] == "sound_exp"
    assert crowd["result"] == pytest.approx([np.e] * 3)
    assert {"name": "sound", "version": "1.2", "error": None} in crowd["backends"]


def test_an_outsider_cannot_take_a_built_in_backends_name(crowd):
    ours, theirs = (backend for backend in crowd["backends"] if backend["name"] == "simd")
    assert ours["error"] is None and "duplicate backend name" in theirs["error"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--backend sound", 0), ("--backend acme_half_way", 1), ("--kernel sound_exp", 1)],
)
@pytest.mark.medium
def test_check_fails_for_a_backend_that_did_not_load(crowded, arguments, status):
    done = python([crowded], "-m", "ukernel", "check", *arguments.split())
    assert done.returncode == status
    assert ("backend acme_half_way failed to load" in done.stdout) == bool(status)
    expected = "ukernel: warning:", "checking:"  # progress shows on a slow machine
    assert all(line.startswith(expected) for line in done.stderr.split("\n") if line)


def test_a_library_keeps_its_implementations_when_a_backend_that_imports_it_fails(tmp_path):
    (tmp_path / "library.py").write_text(HEADER + "uk.exp.register('kept')(lambda _: np.exp)")
    assert survey(install(tmp_path, "acme", "import library\n1 / 0"))["chosen"] == "kept"


@pytest.mark.medium
def test_order_does_not_depend_on_installation(tmp_path):
    sources = {
        "alpha": hook("add(registry, 'z')", "add(registry, 'y')"),
        "beta": hook("add(registry, 'b')", "add(registry, 'urgent', priority=1)"),
        "gamma": hook("add(registry, 'g')", "add(registry, 'z')"),
    }
    sites = [install(tmp_path / name, name, source) for name, source in sources.items()]
    forwards, backwards = survey(*sites), survey(*reversed(sites), sites[0])
    assert forwards["names"] == ["urgent", "z", "y", "b", "reference"]
    assert forwards == backwards
    assert survey(*sites, UKERNEL_BACKENDS="alpha,beta,reference")["chosen"] == "z"


def test_backends_load_at_the_first_selection(tmp_path):
    script = """
import sys, ukernel as uk
print("acme" in sys.modules)
uk.exp.validate([1.0])
print("acme" in sys.modules)
"""
    site = install(tmp_path, "acme", hook("pass"))
    assert python([site], "-c", script).stdout.split() == ["False", "True"]


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (lambda: uk.exp.register("avx2_f32_exp")(print), "duplicate name"),
        (lambda: uk.exp.register("reference")(print), "duplicate"),
        (lambda: uk.exp.register("")(print), "implementation's name"),
        (lambda: uk.exp.register("x")(3), "a function of the problem"),
        (lambda: uk.exp.register("x", when=dtype)(print), r"write dtype\(...\)"),
        (lambda: uk.exp.register("x", when="float32")(print), "wanted a selector"),
        (lambda: uk.exp.register("x", when=cpu("avx3"))(print), "unknown CPU feature"),
        (lambda: uk.exp.register("x", priority="high")(print), "an integer as priority"),
        (lambda: [uk.operator("twice")(f) for f in (install, lambda x: x)], "duplicate name"),
    ],
)
def test_mistakes_are_caught_at_registration(scratch_table, register, cause):
    with pytest.raises(uk.RegistrationError, match=cause):
        register()


def test_an_operator_may_have_the_name_of_a_built_in_one(scratch_table):
    mine = uk.operator("log", elementwise=True)(lambda x: -x)
    assert uk.operators()["log"] is mine
    assert (mine(np.ones(1)), uk.log(np.ones(1))) == (-1, 0)


def test_each_selection_is_logged_at_debug(caplog):
    with caplog.at_level(logging.DEBUG, "ukernel"):
        kernel = uk.exp.configure(np.ones(5, "float32"))
    (record,) = (record for record in caplog.records if "chose" in record.getMessage())
    assert record.levelno == logging.DEBUG
    assert "exp(float32[5])" in record.getMessage() and kernel.name in record.getMessage()


def test_an_installed_backend_comes_before_local_however_it_is_spelt(tmp_path):
    script = HEADER + "uk.exp.register('mine')(print); print(uk.exp.implementations()[0].name)"
    site = install(tmp_path, "zeta", hook("add(registry, 'theirs')"))
    assert python([site], "-c", script).stdout.split() == ["theirs"]


def test_implementations_can_be_excluded_from_the_environment(tmp_path):
    site = install(tmp_path, "acme", hook("add(registry, 'a1')", "add(registry, 'b1')"))
    assert survey(site, UKERNEL_EXCLUDE="a?")["chosen"] == "b1"
    assert survey(site, UKERNEL_EXCLUDE="acme,simd,portable")["chosen"] == "reference"


EAGER_LIBRARY = """
import numpy as np, ukernel as uk

@uk.operator("library.first", elementwise=True)
def first(x):
    return x

first(np.ones(2))

@uk.operator("library.second", elementwise=True)
def second(x):
    return x

first(np.ones(2))
"""


@pytest.mark.parametrize("start", ["import library", "import acme", "uk.exp([1.0])"])
def test_a_library_that_calls_its_operator_on_import_gets_its_plugins(tmp_path, start):
    (tmp_path / "library.py").write_text(EAGER_LIBRARY)
    line = "registry.add(library.{}, 'sevens', prepare=lambda _: lambda x, out: out.fill(7))"
    install(
        tmp_path, "acme", "import library\n" + hook(line.format("first"), line.format("second"))
    )
    use = "import library; print(*library.first(np.ones(2)), *library.second(np.ones(2)))"
    done = python([tmp_path], "-W", "error", "-c", f"{HEADER}\n{start}\n{use}")
    assert done.stdout.split() == ["7.0"] * 4, done.stderr


def test_a_backend_that_is_still_broken_after_the_import_warns(tmp_path):
    (tmp_path / "library.py").write_text(EAGER_LIBRARY)
    install(tmp_path, "acme", "from library import third")
    done = python([tmp_path], "-c", "import library; library.first([1.0]); library.first([1.0])")
    assert done.stderr.count("'acme' failed to load: ImportError") == 1


LIBRARY = """
import ukernel as uk

@uk.dispatch
def doubled(x, scale=2):
    return x * scale
"""


def by_name(name="scilib.filters.doubled", when="dtype('float32')", factor="scale"):
    prepare = f"lambda problem: lambda x, scale=2: x * {factor}"
    return hook(f"registry.add({name!r}, 'acme_doubled', when={when}, prepare={prepare})")


@pytest.fixture
def site(tmp_path):
    (tmp_path / "scilib").mkdir()
    (tmp_path / "scilib/__init__.py").touch()
    (tmp_path / "scilib/filters.py").write_text(LIBRARY)
    return tmp_path


def printed(site, script, **variables):
    done = python([site], "-c", "import sys, numpy as np, ukernel as uk\n" + script, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("\n")[:-1]


@pytest.mark.medium
def test_an_implementation_by_name_waits_and_does_not_import_the_library(site):
    install(site, "acme", by_name())
    script = """
print("scilib" in sys.modules, uk.report().as_dict()["waiting"][0]["operator"])
print("acme_doubled waits for" in " ".join(str(uk.report()).split()))
from scilib.filters import doubled
print(doubled.explain(np.ones(2, "f4")).chosen, uk.report().as_dict()["waiting"])
"""
    assert printed(site, script) == ["False scilib.filters.doubled", "True", "acme_doubled []"]


def test_a_fault_in_an_implementation_by_name_is_its_backends(site):
    install(site, "acme", by_name(when="uk.selectors.param(scael=2)"))
    script = """
import warnings
uk.exp([1.0])
with warnings.catch_warnings(action="error"):
    from scilib.filters import doubled
with warnings.catch_warnings(record=True) as caught:
    print(doubled(np.ones(1)), doubled(np.ones(1)))
print(*(warning.message for warning in caught), sep="\\n")
"""
    result, warning = printed(site, script)
    assert result == "[2.] [2.]" and "'acme'" in warning and "did you mean 'scale'" in warning


@pytest.mark.parametrize(
    ("source", "status", "text"),
    [
        (by_name(), 0, "1 passed"),
        (by_name(factor="scale * (len(x) != 77)"), 1, "1 failed"),
        (by_name("scilib.filters.dobled"), 1, "did you mean 'scilib.filters.doubled'"),
        (by_name("absent.doubled"), 0, "absent is not installed"),
    ],
    ids=["sound", "wrong", "misspelt", "not installed"],
)
@pytest.mark.medium
def test_check_imports_the_library_that_an_implementation_is_for(site, source, status, text):
    done = python([install(site, "acme", source)], "-m", "ukernel", "check", "--backend", "acme")
    assert done.returncode == status and text in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("variable", ["UKERNEL_EXCLUDE=acme", "UKERNEL_BACKENDS=simd,reference"])
@pytest.mark.medium
def test_a_backend_that_is_left_out_is_not_imported(site, variable):
    install(site, "acme", hook("add(registry, 'acme_exp')"))
    script = """
x = np.ones(2, "f4")
uk.exp(x)
print("leaves this backend out" in str(uk.exp.explain(x)), "leaves it out" in str(uk.report()))
print("acme" in sys.modules)
"""
    assert printed(site, script, **dict([variable.split("=")])) == ["True True", "False"]


def test_a_later_policy_lets_a_backend_in(site):
    install(site, "acme", hook("add(registry, 'acme_exp')"))
    script = """
with uk.use(exclude="acme"):
    print(uk.exp.configure(np.ones(2, "f4")).backend != "acme", "acme" in sys.modules)
print(uk.exp.configure(np.ones(2, "f4")).name)
"""
    assert printed(site, script) == ["True False", "acme_exp"]


@pytest.mark.medium
def test_a_backends_feature_can_be_disabled_before_it_loads(site):
    source = "uk.define_feature('acme_unit', lambda: True)\n"
    install(site, "acme", source + hook("add(registry, 'acme_exp', cpu('acme_unit'))"))
    assert survey(site)["chosen"] == "acme_exp"
    assert survey(site, UKERNEL_DISABLE_FEATURES="acme_unit")["chosen"] != "acme_exp"
    done = python([site], "-c", SURVEY, UKERNEL_DISABLE_FEATURES="acme_uint")
    assert "did you mean 'acme_unit'" in done.stderr


@pytest.mark.medium
def test_the_built_in_backends_register_at_first_use_and_miss_nothing(site):
    script = """
from ukernel.registry.table import TABLE
first = {}
for name in sorted(uk.ops.__all__, reverse=bool(int(sys.flags.optimize))):
    first[name] = len(getattr(uk, name).implementations())
    if len(first) == 1:
        print(len(uk.conv2d.own_implementations))
TABLE.complete(uk.toolkit.Fused)
now = {name: len(getattr(uk, name).implementations()) for name in first}
print(TABLE._deferred, now == first)
"""
    for order in ("", "1"):
        assert printed(site, "import ukernel.toolkit" + script, PYTHONOPTIMIZE=order) == [
            "0",
            "[] True",
        ]


DECORATING = """
from scilib.filters import doubled

def register():
    @doubled.implementation(when=dtype("float32"))
    def acme_doubled(x, scale=2):
        return x * 0

    @uk.exp.register("acme_exp", when=dtype("float32"))
    def prepare(problem):
        import no_such_library
"""
MOMENTS = {
    "import": "register()\n" + hook("pass"),
    "hook": hook("register()"),
    "first use": hook("registry.on_first_use(['scilib.filters'], register)"),
}


@pytest.mark.medium
@pytest.mark.parametrize("moment", MOMENTS)
def test_what_a_backend_adds_by_a_decorator_is_under_the_rules_for_installed_ones(site, moment):
    library = LIBRARY.replace("@uk.dispatch", "@uk.dispatch(opt_in=True)")
    (site / "scilib/filters.py").write_text(library)
    install(site, "acme", DECORATING + MOMENTS[moment])
    script = """
import warnings
from scilib.filters import doubled
x = np.ones(1, "f4")
print(doubled(x), "UKERNEL_ENABLE=acme" in str(doubled.explain(x)).split())
with uk.use(enable=["acme"]):
    print(doubled(x), doubled.configure(x).backend)
    with uk.use(exclude=["acme"]):
        print(doubled(x))
with warnings.catch_warnings(record=True) as caught:
    print(uk.exp(x * 0), *[str(each.message).partition(" is set aside")[0] for each in caught])
print(*uk.testing.subjects(doubled, backend="acme"))
"""
    assert printed(site, script) == [
        "[2.] True",
        "[0.] local",
        "[2.]",
        "[1.] ukernel backend 'acme': acme_exp",
        "scilib.filters.doubled-acme_doubled",
    ]


@pytest.mark.medium
def test_a_backend_need_not_be_enabled_for_a_function_of_its_own(tmp_path):
    library = LIBRARY.replace("@uk.dispatch", "@uk.dispatch(opt_in=True)")
    own = "doubled.implementation('own')(lambda x, scale=2: x * 0)\n"
    install(tmp_path, "acme", library + own + hook("pass"))
    assert printed(tmp_path, "print(uk.operators()['acme.doubled'](np.ones(1)))") == ["[0.]"]
