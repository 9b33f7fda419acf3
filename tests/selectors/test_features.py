"""The open list of CPU features, and `uk.define_feature`."""

import numpy as np
import pytest

import ukernel as uk
from ukernel.host import system
from ukernel.selectors import cpu

pytestmark = pytest.mark.usefixtures("scratch_table")
X = np.ones(3, np.float32)


def board(arch, flags):
    return uk.Cpu.from_cpuinfo({"arch_string_raw": arch, "flags": flags.split()})


@pytest.mark.parametrize(
    ("arch", "flags", "spellings"),
    [
        ("x86_64", "sse2 bmi2 popcnt aes pni abm", "BMI2 popcnt aesni sse3 lzcnt"),
        ("x86_64", "sse2 sse4_1 avx avx2 avx_vnni amx_tile amx_int8", "avxvnni amx-int8"),
        ("aarch64", "fp asimd aes atomics sme sme2", "aes lse sme2"),
        ("riscv64", "v zba", "rvv zba"),
        ("ppc64le", "altivec vsx arch_3_00", "vsx vsx3"),
    ],
)
def test_an_implementation_can_ask_for_any_flag(arch, flags, spellings):
    uk.exp.register("special", when=cpu(*spellings.split(), arch=arch))(print)
    assert uk.exp.explain(X, cpu=board(arch, flags)).chosen == "special"
    assert uk.exp.explain(X, cpu=board(arch, flags.rpartition(" ")[0])).chosen != "special"


def test_riscv_and_power_are_asked_through_linux(monkeypatch):
    monkeypatch.setattr(system, "proc_cpuinfo", lambda: "hart\t: 0\nisa\t\t: rv64imacv_zba_xacme\n")
    assert {*system.system_features("linux", "riscv64")} == {
        *["zba", "rvi", "rvm", "rva", "rvc", "rvv"]
    }
    monkeypatch.setattr(system, "getauxval", {16: 0x1000_0080, 26: 0x0080_0000}.get)
    answers = system.system_features("linux", "ppc64le")
    assert set(filter(answers.get, answers)) == {"altivec", "vsx", "arch_3_00"}


def test_a_defined_feature_is_like_any_other():
    base, asked = "sse2" if uk.host_cpu().arch == "x86_64" else "neon", []
    uk.define_feature("acme_matrix", lambda: asked.append(uk.host_cpu()) or True, needs=[base])
    uk.exp.register("acme", when=cpu("acme_matrix"))(print)
    assert uk.exp.explain(X).chosen == "acme"
    for disabled in ("acme_matrix", base):
        with uk.use(disable_features=[disabled]):
            assert "acme_matrix is disabled" in str(uk.exp.explain(X))
    arch = uk.host_cpu().arch
    assert uk.exp.explain(X, cpu=board(arch, base)).chosen != "acme"
    assert uk.exp.explain(X, cpu=board(arch, f"{base} acme_matrix")).chosen == "acme"
    assert "acme_matrix: found by its own test" in str(uk.report())
    assert len(asked) == 1


def test_a_test_runs_only_where_its_needs_are_met_and_may_fail():
    uk.define_feature("acme_far", pytest.fail, needs=["neon", "sse2"])
    uk.define_feature("acme_faulty", lambda: 1 / 0)
    assert not uk.host_cpu().features & {"acme_far", "acme_faulty"}
    assert "ZeroDivisionError" in uk.host_cpu().notes["acme_faulty"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cpu("bmi22"), "did you mean 'bmi2'"),
        (lambda: cpu("acme_unheard_of"), "uk.define_feature can add one"),
        (lambda: uk.define_feature("avx_vnni", bool), "'avxvnni' already"),
        (lambda: uk.define_feature("acme", True), "a function"),
        (lambda: uk.define_feature("acme", bool, needs=["noen"]), "did you mean 'neon'"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(uk.RegistrationError, match=message):
        mistake()


def test_the_report_sorts_features_by_whether_they_are_asked_for():
    machine = board("x86_64", "sse2 sse4_1 avx avx2 bmi2 popcnt gfni")
    uk.exp.register("counting", when=cpu("popcnt", "aes"))(print)
    lines = str(uk.report(machine)).splitlines()
    assert "  in use    popcnt avx2: found by py-cpuinfo" in lines
    assert "  unused    gfni" in lines
    assert any(line.startswith("  missing   aes") for line in lines) and "amx" not in "".join(lines)


def test_a_timeout_in_a_test_or_a_predicate_reaches_the_caller_and_is_forgotten():
    def times_out_once():
        outcomes = iter([TimeoutError()])

        def test(*_):
            for error in outcomes:
                raise error
            return True

        return test

    uk.define_feature("acme_slow", times_out_once())
    uk.exp.register("acme", when=cpu("acme_slow") & times_out_once())(print)
    for _ in range(2):
        with pytest.raises(TimeoutError):
            uk.exp.explain(X)
    assert uk.exp.explain(X).chosen == "acme"
