"""Feature detection, against real machines' flags and each system's recorded answers."""

import inspect
import json
import os
import pickle
import platform
import sys
import sysconfig
import types
from pathlib import Path

import pytest
from helpers import python

import ukernel as uk
from ukernel.codegen import jit, toolchain
from ukernel.core.cpu import listed_features
from ukernel.core.features import FEATURES
from ukernel.host import detection as host
from ukernel.host import listing, names, system
from ukernel.process import architecture as architectures
from ukernel.process.architecture import architecture
from ukernel.selectors import cpu

DATA = Path(__file__).parents[3] / "shared/data/cpus.json"
MACHINES = {m["name"]: m for m in json.loads(DATA.read_text())} if DATA.exists() else {}
ORDINARY = [name for name, m in MACHINES.items() if not m["flags_miss"] + m["flags_overclaim"]]
needs_data = pytest.mark.skipif(not MACHINES, reason=f"needs {DATA}")

AVX2_FLAGS = ["sse2", "ssse3", "sse4_1", "sse4_2", "avx", "f16c", "fma", "avx2"]
AVX512_FLAGS = [*AVX2_FLAGS, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vbmi"]
HASWELL = {"brand_raw": "Haswell", "flags": AVX2_FLAGS}
# NumPy's table for that CPU; and with AVX turned off by the OS, when F16C and FMA3 stay true.
NUMPY_HASWELL = dict.fromkeys(
    ["SSE2", "SSSE3", "SSE41", "SSE42", "AVX", "F16C", "FMA3", "AVX2"], True
)
NUMPY_WITHOUT_XSAVE = NUMPY_HASWELL | {"AVX": False, "AVX2": False}


def cpuinfo_of(machine):
    flags = {"flags": machine["flags"]} if machine["flags_key_present"] else {}
    return {"arch_string_raw": machine["arch_string_raw"], **flags}


def assert_expected(cpu, machine):
    assert {feature: feature in cpu.features for feature in machine["expect"]} == machine["expect"]


def described(arch, flags):
    return uk.Cpu.from_cpuinfo({"arch_string_raw": arch, "flags": flags})


def chosen(cpu, dtype="float16"):
    operand = uk.TensorInfo((1000,), dtype)
    return uk.add.explain(operand, operand, cpu=cpu).chosen


class Computer:
    """A made-up host: by default, a Haswell under Linux."""

    def __init__(self, monkeypatch):
        self.patch = monkeypatch
        self.system, self.machine, self.bits, self.build = "linux", "x86_64", 64, ""
        self.cpuinfo = HASWELL
        self.answers(numpy_features=lambda: NUMPY_HASWELL, proc_cpuinfo=str)
        self.answers(sysctl_bytes=lambda key: {"machdep.cpu.brand_string": b"Apple M2\0"}[key])
        monkeypatch.setattr(names, "registry_name", lambda: "Snapdragon X  ")

    def answers(self, **functions):
        for name, function in functions.items():
            self.patch.setattr(system, name, function)

    def detect(self):
        """What a new process would find."""
        with self.patch.context() as patch:
            fake_sys = {"platform": self.system, "maxsize": 2 ** (self.bits - 1) - 1}
            for module in (host, architectures):
                patch.setattr(module, "sys", types.SimpleNamespace(**fake_sys))
            patch.setattr(platform, "machine", lambda: self.machine)
            patch.setattr(sysconfig, "get_platform", lambda: self.build)
            patch.setattr(host, "ask_py_cpuinfo", lambda arch: self.cpuinfo)
            return host.detect_cpu()


@pytest.fixture
def computer(monkeypatch):
    uk.host_cpu()  # found before anything is faked, because it is kept for the process
    return Computer(monkeypatch)


@needs_data
def test_27_machines_are_ordinary():
    assert (len(ORDINARY), len(MACHINES)) == (27, 30)


@needs_data
@pytest.mark.parametrize("name", ORDINARY)
def test_flags_alone_describe_an_ordinary_machine(name):
    assert_expected(uk.Cpu.from_cpuinfo(cpuinfo_of(MACHINES[name])), MACHINES[name])


@needs_data
@pytest.mark.parametrize("name", ["apple-m1-macos", "apple-m2-macos"])
def test_sysctl_supplies_what_py_cpuinfo_misses_on_apple_silicon(name, computer):
    mac = MACHINES[name]
    assert uk.Cpu.from_cpuinfo(cpuinfo_of(mac)).features == {"neon"}
    computer.answers(sysctl=lambda key: mac["sysctl"].get(key, 0))
    answers = system.system_features("darwin", "aarch64")
    assert_expected(uk.Cpu.from_evidence("aarch64", name, frozenset(), answers), mac)
    computer.system, computer.machine, computer.cpuinfo = "darwin", "arm64", cpuinfo_of(mac)
    assert_expected(computer.detect(), mac)


@needs_data
def test_the_system_can_deny_a_flag_that_only_the_little_cores_have(computer):
    phone = MACHINES["exynos-9810-galaxy-s9"]
    listed = listed_features(phone, "aarch64")
    assert "fp16" in listed
    # No auxiliary vector was recorded. This is that of a kernel that reports what all cores share.
    computer.answers(getauxval={16: 0xFF, 26: 0}.get)
    cpu = uk.Cpu.from_evidence("aarch64", "", listed, system.system_features("linux", "aarch64"))
    assert_expected(cpu, phone)
    assert cpu.notes["fp16"] == "denied by the OS"


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "features"),
    [
        (0x8FB, 0, "neon"),
        (0x119FFB, 0, "neon fp16 dotprod"),
        (0x415FFF, 0, "neon fp16 sve"),
        (0x519FFB, 0x6002, "neon fp16 dotprod sve sve2 i8mm bf16"),
        (0x119FFB, 0x2002, "neon fp16 dotprod i8mm"),  # sve2 without sve
        (0x1, 0, ""),
    ],
)
def test_linux_on_arm_goes_by_the_auxiliary_vector(hwcap, hwcap2, features, computer):
    computer.machine = "aarch64"  # and py-cpuinfo lists x86 flags, as it does under QEMU
    computer.answers(getauxval={16: hwcap, 26: hwcap2}.get)
    watched = {"neon", "fp16", "dotprod", "sve", "sve2", "i8mm", "bf16"}
    assert computer.detect().features & watched == set(features.split())


@pytest.mark.parametrize(
    ("codes", "features"),
    [((), "neon"), ((43,), "neon dotprod"), ((43, 66, 67, 68), "neon dotprod i8mm fp16 bf16")],
)
def test_windows_on_arm_ignores_the_x86_names_from_py_cpuinfo(codes, features, computer):
    computer.system, computer.machine, computer.build = "win32", "ARM64", "win-arm64"
    computer.answers(processor_feature=lambda code: code in codes)
    cpu = computer.detect()
    assert (cpu.arch, cpu.features) == ("aarch64", set(features.split()))


@needs_data
@pytest.mark.parametrize(
    ("name", "platform_name"),
    [("haswell-i5-4300u-windows", "win32"), ("haswell-i7-4980hq-macos", "darwin")],
)
def test_windows_and_macos_on_x86(name, platform_name, computer):
    machine = MACHINES[name]
    computer.system, computer.build = platform_name, "win-amd64"
    computer.machine, computer.cpuinfo = machine["arch_string_raw"], {}
    assert_expected(computer.detect(), machine)


@pytest.mark.parametrize(
    ("platform_name", "machine", "build", "bits", "arch"),
    [
        ("win32", "ARM64", "win-amd64", 64, "x86_64"),
        ("win32", "AMD64", "win32", 32, "x86"),
        ("linux", "x86_64", "", 32, "x86"),
        ("linux", "aarch64", "", 32, "arm"),
    ],
)
def test_the_architecture_is_the_interpreters(platform_name, machine, build, bits, arch, computer):
    computer.system, computer.machine = platform_name, machine
    computer.build, computer.bits = build, bits
    assert computer.detect().arch == arch


@pytest.mark.parametrize(
    ("arch", "flags", "kernel"),
    [
        ("aarch64", ["asimd"], "neon_f16_add"),
        ("aarch64", ["asimd", "asimdhp"], "neonfp16_f16_add"),
        ("AMD64", AVX2_FLAGS, "avx2_f16_add"),
        ("x86_64", AVX512_FLAGS, "avx512_f16_add"),
        ("x86_64", AVX2_FLAGS[:-1], "numpy_add"),
        ("i686", AVX2_FLAGS, "numpy_add"),
        ("armv7l", ["neon", "half"], "numpy_add"),
        ("riscv64", [], "numpy_add"),
    ],
)
def test_each_kind_of_cpu_gets_its_kernel(arch, flags, kernel):
    pytest.importorskip("llvmlite")
    assert chosen(described(arch, flags)) == kernel


@pytest.mark.parametrize(
    ("arch", "flags", "features"),
    [
        ("x86_64", ["sse2", "SSE4.1", "AVX1.0"], "sse2 sse4_1 avx"),
        ("x86_64", ["sse2", "sse4_1", "avx2", "fma", "avx512f"], "sse2 sse4_1"),
        ("x86_64", ["sse2", "asimd", "neon", "bf16"], "sse2"),
        ("aarch64", ["asimd", "asimdhp", "sve2", "avx"], "neon fp16"),
        ("aarch64", ["asimdhp", "asimddp"], ""),
    ],
)
def test_a_feature_counts_with_its_prerequisites_on_its_own_architecture(arch, flags, features):
    assert described(arch, flags).features == set(features.split())


def test_every_feature_is_listed_after_its_prerequisites():
    for features in FEATURES.values():
        for position, needs in enumerate(features.values()):
            assert set(needs) <= set(list(features)[:position])


@pytest.mark.parametrize(
    "info", [{}, [], {"arch_string_raw": 3}, {"arch_string_raw": "x86_64", "flags": "avx2"}]
)
def test_something_else_is_not_taken_for_py_cpuinfos_output(info):
    with pytest.raises(uk.ValidationError, match="py-cpuinfo's output"):
        uk.Cpu.from_cpuinfo(info)


def test_disabling_a_feature_disables_its_dependents():
    cpu = described("x86_64", AVX512_FLAGS).without(["fma"])
    assert cpu.features == set(AVX2_FLAGS) - {"fma"}
    assert cpu.notes["fma"] == "disabled"
    assert cpu.notes["avx512vbmi"] == "disabled along with fma"


@pytest.mark.parametrize(
    ("disabled", "kernel"), [("asimdhp", "neon_f16_add"), ("neon", "numpy_add")]
)
def test_a_disabled_feature_loses_its_kernels(disabled, kernel):
    pytest.importorskip("llvmlite")
    with uk.use(disable_features=[disabled]):
        assert chosen(described("aarch64", ["asimd", "asimdhp"])) == kernel


def test_this_machine_has_what_llvm_finds():
    llvm = pytest.importorskip("llvmlite.binding")
    if architecture(platform.machine()) != "x86_64":
        pytest.skip("LLVM omits features on Arm")
    found = llvm.get_host_cpu_features()
    used = ["avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vbmi"]
    assert uk.host_cpu().features.intersection(used) == set(filter(found.get, used))


def test_the_system_vetoes_what_py_cpuinfo_lists(computer):
    computer.answers(numpy_features=lambda: NUMPY_WITHOUT_XSAVE)
    cpu = computer.detect()
    assert cpu.features == {"sse2", "ssse3", "sse4_1", "sse4_2"}
    assert (cpu.notes["avx2"], cpu.notes["fma"]) == ("denied by the OS", "needs avx")


on_x86 = pytest.mark.skipif(uk.host_cpu().arch != "x86_64", reason="needs x86-64")


@on_x86
@pytest.mark.parametrize("source", ["raise Exception('this CPU is not supported')", ""])
def test_when_py_cpuinfo_fails_the_system_stands(source, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").mkdir()
    (tmp_path / "cpuinfo/__init__.py").touch()
    (tmp_path / "cpuinfo/cpuinfo.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cpuinfo", raising=False)
    assert host.detect_cpu().notes["sse2"] == "found by the OS"


@pytest.mark.parametrize("platform_name", ["win32", "darwin"])
def test_py_cpuinfo_runs_no_machine_code_of_its_own(platform_name, monkeypatch):
    loaded = []
    monkeypatch.setattr(listing, "sys", types.SimpleNamespace(platform=platform_name))
    monkeypatch.setattr(listing, "_private_copy", loaded.append)
    assert listing.ask_py_cpuinfo("x86_64") == {} and not loaded


def cores(*kinds):
    lines = "processor\t: 0\nCPU implementer\t: {}\nCPU variant\t: 0x3\nCPU part\t: {}\n\n"
    return "".join(lines.format(*kind.split()) for kind in kinds)


@pytest.mark.parametrize(
    ("platform_name", "text", "name"),
    [
        ("linux", cores("0x41 0xd0c", "0x41 0xd0c"), "Arm part 0xd0c"),
        ("linux", cores("0x41 0xd0b", "0x41 0xd05"), "Arm part 0xd05 + Arm part 0xd0b"),
        ("linux", cores("0x70 0x003") + "CPU implementer\t: 0x7", "implementer 0x70 part 0x003"),
        ("darwin", "", "Apple M2"),
        ("win32", "", "Snapdragon X"),
    ],
)
def test_an_arm_cpu_has_a_name(platform_name, text, name, computer):
    computer.system, computer.machine, computer.build = platform_name, "arm64", "win-arm64"
    computer.cpuinfo = {}
    computer.answers(proc_cpuinfo=lambda: text, getauxval=int, sysctl=bool, processor_feature=bool)
    assert computer.detect().name == name


@on_x86
def test_the_first_call_asks_py_cpuinfo_but_starts_no_process_and_writes_no_file(tmp_path):
    program = """
        import sys, numpy as np

        started = []
        starts = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec")
        sys.addaudithook(lambda event, given: event in starts and started.append(given))
        import ukernel as uk

        uk.exp(np.ones(3, "float32"))
        print(started, uk.host_cpu().notes["sse2"], "cpuinfo.cpuinfo" in sys.modules)
    """
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(tmp_path))
    sources = "py-cpuinfo and the OS" if sys.platform == "linux" else "the OS"
    assert python(program, os.environ | homes) == f"[] found by {sources} False"
    assert not list(tmp_path.iterdir())


def test_an_amd64_container_on_an_arm_mac_goes_by_the_system(computer):
    computer.cpuinfo = {"flags": ["fp", "asimd", "aes", "pmull", "sha1", "sha2", "crc32"]}
    assert computer.detect().features >= {"avx2", "fma", "f16c"}


@pytest.mark.parametrize(
    ("asked_for", "llvms_name"),
    [
        ("avxifma", "avxifma"),
        ("amx_fp16", "amx-fp16"),
        ("apx", "egpr"),
        ("avx_vnni_int8", "avxvnniint8"),
        ("avx10", "avx10.1"),
        ("avx10", "avx10.1-512"),
        ("AVX10.2", "avx10.2"),
    ],
)
def test_llvm_is_asked_on_demand_for_what_linux_hides(asked_for, llvms_name, computer, monkeypatch):
    computer.cpuinfo = {"flags": [*AVX512_FLAGS, "amx_tile"]}
    answers, questions = {"avx10.1": llvms_name == "avx10.2", llvms_name: True}, []
    llvm = types.SimpleNamespace(get_host_cpu_features=lambda: questions.append(1) or answers)
    monkeypatch.setattr(jit, "_llvm", lambda: llvm)
    monkeypatch.setattr(toolchain, "host_features", inspect.unwrap(jit.host_features))
    machine = computer.detect()

    def holds(name, on=machine):
        return cpu(name)(uk.exp.problem(uk.TensorInfo(3, "float32"), cpu=on))

    assert holds("avx2") and not holds("avx512vnni") and not questions
    assert holds(asked_for) and not holds("avxvnniint16")
    assert not holds(asked_for, machine.without(["avx2", "amx_tile", "apx"]))
    assert pickle.loads(pickle.dumps(machine)) == machine


def test_where_nothing_lists_features_llvm_knows_the_rest(computer):
    pytest.importorskip("llvmlite")
    if uk.host_cpu().arch != "x86_64" or "bmi2" not in uk.host_cpu().features:
        pytest.skip("needs an x86 CPU with bmi2")
    computer.cpuinfo = {}
    machine = computer.detect()
    assert machine.has("bmi2") and machine.note("bmi2") == "found by LLVM"
