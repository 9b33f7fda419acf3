import json
import subprocess
import sys

import numpy as np
import pytest

import ukernel as uk
from ukernel.codegen import jit
from ukernel.process.packages import is_installed
from ukernel.registry.table import TABLE
from ukernel.reporting.machine import machine_facts

needs_llvmlite = pytest.mark.skipif(not is_installed("llvmlite"), reason="needs llvmlite")


def board(machine, *flags):
    return uk.Cpu.from_cpuinfo({"arch_string_raw": machine, "flags": flags})


@pytest.fixture(scope="module")
def report():
    return uk.report()


def test_the_choices_are_those_that_configure_makes(report):
    operators = report.as_dict()["operators"]
    codes = uk.TensorInfo(65536, "int8", uk.Quantization(0.1))
    kernels = {
        ("exp", "float32"): uk.exp.configure(np.ones(65536, "float32")),
        ("exp", "complex64"): uk.exp.configure(np.ones(65536, "complex64")),
        ("tanh", "qint8"): uk.tanh.configure(codes, out=codes),
        ("cast", "int64"): uk.cast.configure(np.ones(65536, "int64"), dtype="float32"),
        ("sum", "float64"): uk.sum.configure(np.ones(65536)),
        ("add", "float64"): uk.add.configure(np.ones(65536), np.ones(65536)),
        ("arange", "uint8"): uk.arange.configure(0, 9, dtype="uint8"),
    }
    for (name, dtype), kernel in kernels.items():
        choice = operators[name][dtype]
        assert (choice["kernel"], choice["backend"]) == (kernel.name, kernel.backend)
    assert operators.keys() == uk.operators().keys()
    assert "int8" not in operators["exp"]


def test_the_full_text_fits_80_columns_with_every_name_whole(report):
    text, facts = report.full(), report.as_dict()
    paths = facts["cache"]["path"], facts["profile"]["path"]
    assert max(len(line) for line in text.splitlines() if not line.endswith(paths)) <= 80
    names = {each["kernel"] for table in facts["operators"].values() for each in table.values()}
    assert names <= set(text.split())
    assert json.loads(report.to_json()) == facts


def test_the_summary_is_one_screen_however_much_there_is_to_say(scratch_table):
    for number in range(80):
        uk.Registry("acme", TABLE._accept).add(f"absent.function{number}", "mine", prepare=print)
    report = uk.report(board("riscv64"))
    lines = str(report).splitlines()
    titles = [line[:12].strip() for line in lines[:-1] if line[0] != " "]
    assert len(lines) <= 50 and "more lines" in str(report)
    assert "function79" in report.full()
    assert titles == [
        *("Versions", "CPU", "Targets", "Backends", "Policy", "Profile", "Code cache", "Falls back")
    ]


def test_the_summary_has_the_level_and_what_falls_back():
    v2 = "sse2 cx16 lahf_lm popcnt pni ssse3 sse4_1 sse4_2"
    v3 = f"{v2} avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
    assert "(x86-64-v2, not this machine)" in str(uk.report(board("x86_64", *v2.split())))
    text = " ".join(str(uk.report(board("x86_64", *v3.split()))).split())
    assert "(x86-64-v3, " in text and f"NumPy {np.__version__}" in text
    assert "to the reference, for c64 c128: exp" in text or not is_installed("llvmlite")


def test_features_have_a_source_or_a_reason(report):
    features, cpu = report.as_dict()["features"], uk.host_cpu()
    assert {name for name in features if features[name]["present"]} >= cpu.features
    assert all(features[name]["note"] == cpu.notes[name] for name in cpu.features)
    assert all(entry["note"] for entry in features.values())


@needs_llvmlite
def test_another_cpu_gets_its_own_choices_and_nothing_is_compiled(monkeypatch):
    monkeypatch.delattr(jit.Program, "__init__")
    facts = uk.report(board("aarch64", "asimd", "asimdhp")).as_dict()
    assert facts["operators"]["add"]["float16"]["kernel"] == "neonfp16_f16_add"
    assert facts["vector"] == {"targets": ["neonfp16", "neon"], "reason": None}
    dotprod = {"present": False, "note": "not listed by py-cpuinfo", "used": True}
    assert facts["features"]["dotprod"] == dotprod


@pytest.mark.parametrize(
    ("cpu", "reason"),
    [
        (board("riscv64"), "there is no vector target for the riscv64 architecture"),
        (board("x86_64", "sse2", "sse4_1", "avx", "f16c"), "the avx2 target needs avx2 (not"),
    ],
)
def test_it_says_why_a_cpu_falls_to_portable(cpu, reason):
    report = uk.report(cpu)
    assert f"none, because {reason}" in " ".join(str(report).split())
    assert report.as_dict()["operators"]["sigmoid"]["float16"]["backend"] == "portable"


def test_it_says_when_llvmlite_is_missing(monkeypatch):
    monkeypatch.setattr(jit, "obstacle", lambda: "llvmlite is not installed")
    facts = machine_facts(board("aarch64"))
    assert facts["vector"] == {"targets": [], "reason": "llvmlite is not installed"}


def test_the_policy_is_shown_and_obeyed():
    with uk.use(backends=["simd"], disable_features=["neon"], threads=3):
        facts = uk.report(board("aarch64", "asimd", "asimdhp")).as_dict()
    assert facts["policy"]["backends"] == ["simd"] and facts["policy"]["threads"] == 3
    assert facts["features"]["fp16"]["note"] == "disabled along with neon"
    assert facts["vector"]["reason"] == "the neon target needs neon (disabled)"
    assert facts["operators"]["exp"]["float32"] == {"kernel": None, "backend": None}


def test_outside_operators_with_cases_that_are_missing_or_broken(scratch_table):
    uk.operator("lib.same", elementwise=True)(lambda x: x)
    uk.operator("lib.flip")(lambda x: x[::-1])
    uk.operator("lib.broken", cases=lambda: 1 / 0)(lambda x: x)
    report = uk.report()
    facts = report.as_dict()
    assert facts["operators"]["lib.same"]["int8"]["kernel"] == "reference"
    assert "no cases" in facts["unreported"]["lib.flip"]
    assert "ZeroDivisionError" in str(report)


def test_a_cpu_must_be_a_cpu():
    with pytest.raises(uk.ValidationError, match=r"must be a uk\.Cpu"):
        uk.report("aarch64")


def test_the_report_and_the_kit_are_imported_on_first_use():
    script = """
import sys, ukernel as uk
heavy = {"rich", "llvmlite", "cpuinfo", "importlib.metadata", "ukernel.testing"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert uk.testing.check and uk.report and "report" in dir(uk) and not hasattr(uk, "nothing")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
