"""Each example checks its own result, so a wrong one shows here as a failed process."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ukernel as uk

EXAMPLES = Path(__file__).parent.parent / "examples"
BESIDE_NUMPY = r"ukernel [\d.]+ (?:ms|µs), NumPy [\d.]+ (?:ms|µs)"


def output_of(name, *args):
    command = [sys.executable, "-X", "utf8", EXAMPLES / f"{name}.py", *args]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(("name", "timings"), [("camera", 2), ("detector", 1), ("audio", 1)])
def test_example_is_right_and_prints_its_time_beside_numpy(name, timings):
    assert len(re.findall(BESIDE_NUMPY, output_of(name))) == timings


@pytest.mark.skipif(
    sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version"),
    reason="under Wine, Dask never finishes calibrating its clock",
)
def test_dask_workers_choose_their_own_rows_and_are_right():
    pytest.importorskip("distributed")
    here = uk.exp.configure(uk.TensorInfo((None,), "float16"))
    if here.backend != "simd":
        pytest.skip("the workers can differ only where there are vector rows")

    lines = re.findall(
        rf"(\w+) on worker (\w+) chooses (\w+): {BESIDE_NUMPY}", output_of("dask_cluster")
    )

    rows = {(job, worker): row for job, worker, row in lines}
    target = re.match("avx2|avx512|neon", here.name)[0]
    for job in ("operator", "kernel", "chain"):
        assert rows[job, "0"].startswith(target)
        assert not rows[job, "older"].startswith(("avx", "neon"))


@pytest.mark.slow
def test_resnet18_sees_a_cat_and_matches_torch():
    for package in ("huggingface_hub", "safetensors", "skimage", "torch"):
        pytest.importorskip(package)

    output = output_of("resnet18", "--check")

    assert "cat" in output.splitlines()[0]
    assert re.search(BESIDE_NUMPY, output)
    assert float(re.search(r"PyTorch's logits: (\S+)", output)[1]) < 1e-3
