"""The example in C and the guide's steps: on this CPU, and on emulated ones."""

import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import needs_emulators, needs_simd

import ukernel as uk
from ukernel.codegen.targets import TARGETS

pytestmark = [
    needs_simd,
    pytest.mark.medium,
    pytest.mark.skipif(sys.platform != "linux", reason="an exported library is for Linux"),
]
pytest.importorskip("ziglang")
ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/c_program"
EMULATORS = runpy.run_path(str(ROOT / "scripts/emulators.py"))
RESULT = "0.5 -0.5 0.5 -0.5 0 0 0 1"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build") / "level"
    command = sys.executable, "-m", "ukernel", "export", "model:kernel", folder
    done = run(*command, "--targets", "x86_64,aarch64", cwd=EXAMPLE)
    assert done.returncode == 0, done.stderr
    assert "aarch64/liblevel.so" in done.stdout
    return folder


def built(folder, arch):
    program, libraries = folder.parent / f"main-{arch}", folder / arch
    cross = [sys.executable, "-m", "ziglang", "cc", "-target", f"{arch}-linux-gnu"]
    if not program.exists():
        done = run(
            *(["cc", "-std=c99", "-pedantic"] if arch == platform.machine() else cross),
            *("-O2", "-Wall", "-Wextra", "-Werror", EXAMPLE / "main.c", f"-I{folder}"),
            *(f"-L{libraries}", "-llevel", f"-Wl,-rpath,{libraries}", "-o", program),
        )
        assert done.returncode == 0, done.stderr
    return program


def emulated(folder, cpu):
    arch = EMULATORS["CPUS"].get(cpu, "x86_64")
    root = EMULATORS["HOME"] / arch / "root"
    return run(*EMULATORS["qemu"](arch), "-L", root, "-cpu", cpu, built(folder, arch))


def use_from_python(folder, cpu):
    script = f"import sys; sys.path.append({str(folder.parent)!r}); import use"
    return run(EMULATORS["launcher"](cpu), "-B", "-c", script, cwd=EXAMPLE)


def test_on_this_cpu(folder):
    target, numbers = run(built(folder, platform.machine())).stdout.strip().split(": ")
    assert numbers == RESULT
    assert target in [x.name for x in TARGETS if x.runs_on(uk.host_cpu())]
    done = run(
        sys.executable, EXAMPLE / "use.py", env=os.environ | {"PYTHONPATH": str(folder.parent)}
    )
    assert done.stdout.startswith(f"{target}\n[[ 0.5 -0.5")


@needs_emulators
@pytest.mark.parametrize(
    ("cpu", "target"),
    [("cortex-a53", "neon"), ("neoverse-n1", "neondot"), ("max", "neoni8mm"), ("Haswell", "avx2")],
)
def test_each_emulated_cpu_takes_its_best_target(folder, cpu, target):
    assert emulated(folder, cpu).stdout == f"{target}: {RESULT}\n"


@needs_emulators
@pytest.mark.slow
def test_the_package_on_arm(folder):
    assert use_from_python(folder, "cortex-a53").stdout.startswith("neon\n[[ 0.5 -0.5")


@needs_emulators
@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell,-xsave"])
def test_a_cpu_with_none_of_the_targets_gets_an_error(folder, cpu):
    done = emulated(folder, cpu)
    assert done.returncode == 1 and "level_plan failed with status 3" in done.stderr


@needs_emulators
@pytest.mark.slow
def test_the_package_refuses_such_a_cpu(folder):
    assert "this CPU has none of those targets" in use_from_python(folder, "Nehalem").stderr
