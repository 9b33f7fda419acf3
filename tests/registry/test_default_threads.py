"""The default number of threads."""

import sys
from types import SimpleNamespace

import pytest
from helpers import python

from ukernel.host import cores as cpus


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


HIERARCHIES = {
    "v2 container": ("0::/", {"cpu.max": "200000 100000\n"}, [2]),
    "v2 unlimited": ("0::/", {"cpu.max": "max 100000\n"}, []),
    "v2 part of a CPU": ("0::/", {"cpu.max": "5000 100000\n"}, [1]),
    "v2 ancestor": ("0::/a/b", {"a/b/cpu.max": "max 1000", "a/cpu.max": "2500 1000"}, [3]),
    "v2 sibling": ("0::/a", {"b/cpu.max": "1000 1000"}, []),
    "v1 container": ("5:memory:/x\n4:cpu,cpuacct:/docker/f00\n0::/", v1("cpu", 150000), [2]),
    "v1 host": ("4:cpu,cpuacct:/a", v1("cpu", -1) | v1("cpu/a", 400000), [4]),
    "v1 other controller": ("4:cpuset:/a", v1("cpu/a", 100000), []),
    "nonsense": ("what\n0::/", {"cpu.max": "1 2 3"}, []),
}


@pytest.mark.parametrize("name", HIERARCHIES)
def test_quotas_are_read_from_the_control_groups(name, tmp_path):
    membership, files, quotas = HIERARCHIES[name]
    files = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert list(cpus.cpu_quotas(tmp_path)) == quotas


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert list(cpus.cpu_quotas(tmp_path)) == []


@pytest.mark.parametrize(
    ("quotas", "settings", "threads"),
    [
        ([], {}, 16),
        ([8, 3], {}, 3),
        ([64], {}, 16),
        ([3], {"PYTHON_CPU_COUNT": "5"}, 5),
        ([3], {"PYTHON_CPU_COUNT": "default"}, 3),
        ([], {"PYTHON_CPU_COUNT": "5", "OMP_NUM_THREADS": "4,2"}, 4),
        ([], {"PYTHON_CPU_COUNT": "0", "OMP_NUM_THREADS": "many"}, 16),
        ([], {"PYTHON_CPU_COUNT": "5", "cpu_count": "7"}, 7),
    ],
)
def test_the_default_on_sixteen_cpus(quotas, settings, threads, monkeypatch):
    monkeypatch.setattr(cpus, "cpus_in_affinity", lambda: 16)
    monkeypatch.setattr(cpus, "cpu_quotas", lambda: quotas)
    monkeypatch.setattr(sys, "_xoptions", {"cpu_count": settings.get("cpu_count")})
    for name in ("PYTHON_CPU_COUNT", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, settings.get(name, ""))
    assert cpus.default_threads() == threads


@pytest.mark.parametrize(
    ("system", "answer", "threads"),
    [
        ("darwin", 4, 4),
        ("darwin", 0, 96),
        ("win32", (0b10110, 2**48 - 1), 3),
        ("win32", (2**48 - 1, 2**48 - 1), 96),  # one of two groups
        ("win32", (0, 0), 96),
    ],
)
def test_the_default_on_other_systems(system, answer, threads, monkeypatch):
    monkeypatch.setattr(cpus, "sys", SimpleNamespace(platform=system, _xoptions={}))
    monkeypatch.setattr(cpus, "os", SimpleNamespace(cpu_count=lambda: 96, environ={}))
    monkeypatch.setattr(cpus, "cpu_quotas", list)
    monkeypatch.setattr(cpus, "affinity_masks", lambda: answer)
    monkeypatch.setattr(cpus.system, "sysctl", {"hw.perflevel0.physicalcpu": answer}.get)
    assert cpus.default_threads() == threads


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_is_asked_for_the_affinity():
    program = """
        import ctypes
        from ukernel.host.cores import default_threads

        assert ctypes.windll.kernel32.SetProcessAffinityMask(*map(ctypes.c_ssize_t, (-1, 1)))
        print(default_threads())
    """
    assert python(program) == "1"
