"""Each example checks its own result, so a wrong one shows here as a failed process."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import not_under_wine

import ukernel as uk

EXAMPLES = Path(__file__).parents[2] / "examples"
BESIDE_NUMPY = r"ukernel [\d.]+ (?:ms|µs), NumPy [\d.]+ (?:ms|µs)"


def output_of(name, *args):
    command = [sys.executable, "-X", "utf8", EXAMPLES / f"{name}.py", *args]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(("name", "timings"), [("camera", 2), ("detector", 1), ("audio", 1)])
@pytest.mark.medium
def test_example_is_right_and_prints_its_time_beside_numpy(name, timings):
    assert len(re.findall(BESIDE_NUMPY, output_of(name))) == timings


@not_under_wine
@pytest.mark.medium
def test_dask_workers_choose_their_own_kernels_and_are_right():
    pytest.importorskip("distributed")
    here = uk.exp.configure(uk.TensorInfo((None,), "float16"))
    if here.backend != "simd":
        pytest.skip("the workers can differ only where there are vector kernels")

    lines = re.findall(
        rf"(\w+) on worker (\w+) chooses (\w+): {BESIDE_NUMPY}", output_of("dask_cluster")
    )

    chosen = {(job, worker): kernel for job, worker, kernel in lines}
    target = re.match("avx2|avx512|neon", here.name)[0]
    for job in ("operator", "kernel", "chain"):
        assert chosen[job, "0"].startswith(target)
        assert not chosen[job, "older"].startswith(("avx", "neon"))


def needs_trained_models(test):
    packages = "huggingface_hub safetensors skimage tokenizers charset_normalizer ml_dtypes"
    missing = [name for name in packages.split() if not importlib.util.find_spec(name)]
    return pytest.mark.slow(pytest.mark.skipif(bool(missing), reason=f"needs {missing}")(test))


@needs_trained_models
def test_resnet18_sees_a_cat():
    assert "cat" in output_of("resnet18").splitlines()[0]


@needs_trained_models
def test_search_finds_a_line_that_shares_no_word_with_the_query(tmp_path):
    lines = ["Stocks fell sharply.", "", "Knead dough, then bake it. " * 99, "My café has a cat."]
    (tmp_path / "notes.txt").write_text("\r\n".join(lines), "utf-16", newline="")
    found = output_of("search", tmp_path / "notes.txt", "kitten in the coffee shop").splitlines()
    assert len(found) == 3 and re.fullmatch(r"0\.\d\d  4: My café has a cat\.", found[0])


@needs_trained_models
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_chat_answers_and_stops(bits):
    answer = output_of("chat", "What is the capital of France?", f"--bits={bits}")
    assert "Paris" in answer and "<|" not in answer and len(answer) < 600


@needs_trained_models
def test_chat_repeats_a_sampled_answer_only_for_its_seed():
    options = "Tell me a story.", "--temperature=1", "--tokens=30"
    first, again, other = (output_of("chat", *options, f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other
