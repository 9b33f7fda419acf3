"""MiniLM, exported: its size, start, memory and speed, beside ONNX Runtime and ukernel itself.

`BASELINE` may name a checkout of another version, whose own MiniLM is then timed too.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import ukernel as uk
from benchmarks import timing
from benchmarks.tables import Table
from examples import minilm
from ukernel.codegen.targets import best_target

ROOT = Path(__file__).parents[2]
MINILM_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
SHAPES, THREADS, ROUNDS = ((1, 16), (4, 128)), (1, 2), 3

# Each defines `embed(tokens, mask)`. Its arguments are the number of threads, and files.
_EXPORTED = """
sys.path.append(sys.argv[2])
import embed as package
embed = lambda tokens, mask: package.run(tokens, mask, threads=threads)
"""
_CONFIGURED = """
import safetensors.numpy, ukernel as uk
from examples.minilm import MiniLM
uk_policy = uk.use(threads=threads)
uk_policy.__enter__()
model = MiniLM(json.load(open(sys.argv[3])), safetensors.numpy.load_file(sys.argv[4]))
embed = lambda tokens, mask: model(tokens)
"""
_ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(sys.argv[5], options)
embed = lambda tokens, mask: session.run(None, {
    "input_ids": tokens, "attention_mask": mask.astype("int64"), "token_type_ids": tokens * 0
})
"""
_BEFORE = """
import json, sys, time, timeit
import numpy as np
started, threads = time.perf_counter(), int(sys.argv[1])
def sentences(*shape):
    return np.arange(1000, 1000 + np.prod(shape)).reshape(shape), np.ones(shape, bool)
"""
_FIRST_RESULT = """
embed(*sentences(1, 16))
seconds = time.perf_counter() - started
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, int(peak.split()[1]) * 1024]))
"""
_STEADY = f"""
time.sleep(0.5)  # an export is ready while OpenBLAS's threads still spin from NumPy's import
calls = [lambda inputs=sentences(*shape): embed(*inputs) for shape in {SHAPES}]
print(json.dumps([min(timeit.repeat(call, number=1, repeat=15)) for call in calls]))
"""


def _measured(script: str, threads: int, files: list[str], checkout: Path = ROOT) -> list[float]:
    """What a new process prints."""
    command = [sys.executable, "-c", _BEFORE + script, str(threads), *files]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def _exporting(folder: Path, config: str, weights: str) -> Table:
    table, state = Table("Exporting MiniLM"), load_file(weights)
    kernel = minilm.MiniLM(json.loads(Path(config).read_bytes()), state).kernel
    # The kernel uses neither the pooler nor the segments' own table.
    unused = ("pooler.", "embeddings.position_ids", "embeddings.token_type")
    used_bytes = sum(x.nbytes for name, x in state.items() if not name.startswith(unused))
    own = best_target(uk.host_cpu()).name
    for name, targets in ("embed", own), ("for_all", None):
        seconds = timing.once(lambda: uk.export(kernel, folder / name, targets))  # noqa: B023
        size = sum(path.stat().st_size for path in (folder / name).rglob("*") if path.is_file())
        beyond = (size - used_bytes) / 1e6
        table.rows.append({"targets": targets or "all", "s": seconds, "MB beyond weights": beyond})
    table.notes.append("With UKERNEL_CACHE=off, the times include compiling all the code.")
    return table


def _first_result(files: list[str]) -> Table:
    table = Table("From after `import numpy` to MiniLM's first result, for 16 tokens on one thread")
    for name, script in ("exported", _EXPORTED), ("ONNX Runtime", _ONNX_RUNTIME):
        runs = [_measured(script + _FIRST_RESULT, 1, files) for _ in range(5)]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        table.rows.append({"form": name, "ms": seconds * 1e3, "peak MB": peak / 1e6})
    return table


def _steady(files: list[str]) -> Table:
    table = Table("MiniLM's steady time (ms)")
    forms = {"exported": (_EXPORTED, ROOT), "configured": (_CONFIGURED, ROOT)}
    if baseline := os.environ.get("BASELINE"):
        forms["baseline"] = _CONFIGURED, Path(baseline).resolve()
    for threads in THREADS:
        runs = {name: [] for name in forms}
        for _ in range(ROUNDS):
            for name, (script, checkout) in forms.items():
                runs[name].append(_measured(script + _STEADY, threads, files, checkout))
        for index, (batch, length) in enumerate(SHAPES):
            times = {name: 1e3 * min(x[index] for x in each) for name, each in runs.items()}
            table.rows.append({"case": f"{batch} x {length}", "threads": threads, **times})
    return table


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    measures = {"export first result": _first_result, "export steady": _steady}
    if not any(map(wanted, ["export size", *measures])):
        return
    model = [hf_hub_download(minilm.MODEL, x) for x in ("config.json", "model.safetensors")]
    with tempfile.TemporaryDirectory() as folder:
        yield _exporting(Path(folder), *model)
        files = [folder, *model, hf_hub_download(MINILM_IN_ONNX, "onnx/model.onnx")]
        yield from (measure(files) for label, measure in measures.items() if wanted(label))
