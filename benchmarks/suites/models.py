"""Whole models: the examples' own code, beside ONNX Runtime and llama.cpp."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import onnx
import skimage.data
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from PIL import Image
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import ukernel as uk
from benchmarks import networks, timing
from benchmarks.arrays import aligned, empty, random
from benchmarks.peers import onnx_runtime
from benchmarks.tables import Table
from examples import minilm, resnet18, smollm

EXAMPLES = Path(resnet18.__file__).parent
THREADS = (1, 2)
MINILM_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
PROMPTS, NEW_TOKENS, COMPARED_TOKENS = (64, 2000), 16, 800
PASSAGE = (EXAMPLES.parent / "docs/lifecycle.md").read_text(encoding="utf-8")
#: Each example's arguments.
COMMANDS = {
    "ResNet-18": ["resnet18.py"],
    "MiniLM": ["search.py", EXAMPLES.parent / "LICENSE", "who pays if it breaks?"],
    **{f"SmolLM2 {bits}-bit": ["chat.py", "Hello", f"--bits={bits}"] for bits in (16, 8, 4)},
}

#: Ours, and the peer's forms. Each call gives the model's output.
Rivals = tuple[Callable[[], np.ndarray], dict[str, Callable[[], np.ndarray]]]


@functools.cache
def _load(model: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
    return config, load_file(hf_hub_download(model, "model.safetensors"))


def _on_an_image(
    network: Callable, graph: networks.Graph, image: np.ndarray, threads: int
) -> Rivals:
    planes, out = aligned(image.transpose(0, 3, 1, 2)), empty((1, 1000), "float32")
    run = onnx_runtime.bound(graph.nodes, [planes], out, graph.constants, threads)
    return lambda: network(image), {"all optimisations": lambda: run() or out}


def _resnet18(threads: int) -> Rivals:
    _, state = _load(resnet18.MODEL)
    image = aligned(resnet18.model_input(Image.fromarray(skimage.data.coffee())))
    return _on_an_image(resnet18.build(state), networks.resnet18_graph(state), image, threads)


def _mobilenet(threads: int) -> Rivals:
    blocks, image = list(networks.mobilenet_blocks()), random((1, 224, 224, 3))
    network = networks.mobilenet(blocks, image)
    return _on_an_image(network, networks.mobilenet_graph(blocks), image, threads)


@functools.cache
def _minilm_graphs() -> dict[str, onnx.ModelProto]:
    path = hf_hub_download(MINILM_IN_ONNX, "onnx/model.onnx")
    fused = optimize_model(onnx.load(path), "bert", num_heads=12, hidden_size=384, opt_level=0)
    return {"all optimisations": onnx.load(path), "its transformer optimiser": fused.model}


def _embed_with(session: Any, tokens: np.ndarray) -> np.ndarray:
    feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    pooled = session.run(None, feed)[0].mean(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def _minilm(shape: tuple[int, int], threads: int) -> Rivals:
    tokens = np.random.default_rng(0).integers(1000, 30000, shape)
    return functools.partial(minilm.MiniLM(*_load(minilm.MODEL)), tokens), {
        form: functools.partial(_embed_with, onnx_runtime.session_for(graph, threads), tokens)
        for form, graph in _minilm_graphs().items()
    }


NETWORKS = {
    "ResNet-18": _resnet18,
    "MobileNetV2": _mobilenet,
    "MiniLM 1 x 16": functools.partial(_minilm, (1, 16)),
    "MiniLM 16 x 128": functools.partial(_minilm, (16, 128)),
}


def _minilm_in_int8(wanted: Callable[[str], bool]) -> Table:
    table = Table("MiniLM in int8, on one thread (ms)")
    if not wanted("int8 MiniLM"):
        return table
    graph = onnx.load(hf_hub_download(MINILM_IN_ONNX, "onnx/model_quantized.onnx"))
    session, weights = onnx_runtime.session_for(graph, 1), _load(minilm.MODEL)
    tokenizer = Tokenizer.from_file(hf_hub_download(minilm.MODEL, "tokenizer.json")).compile()
    text = [x for line in PASSAGE.splitlines() for x in tokenizer.encode(line, padding=None).ids]
    with uk.use(threads=1):
        exact, model = minilm.MiniLM(*weights), minilm.MiniLM(*weights, int8=True)
    for shape in (1, 16), (16, 128):
        tokens = np.resize(text, shape).astype(np.int64)
        calls = {
            "ukernel": functools.partial(model, tokens),
            onnx_runtime.NAME: functools.partial(_embed_with, session, tokens),
        }
        with uk.use(threads=1):
            seconds = timing.race_in_turns(calls)
        row = {"case": "{} x {}".format(*shape), **{k: x * 1e3 for k, x in seconds.items()}}
        row["speed-up"] = seconds[onnx_runtime.NAME] / seconds["ukernel"]
        for name, call in calls.items():
            row[f"{name}: 1 − cosine"] = 1 - float(np.vecdot(call(), exact(tokens)).mean())
        table.rows.append(row)
    return table


def _beside_onnx_runtime(ours: Callable, forms: dict[str, Callable]) -> dict[str, Any]:
    for theirs in forms.values():
        expected = theirs()
        np.testing.assert_allclose(ours(), expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    seconds = timing.race_in_turns({"ukernel": ours, **forms})
    fastest = min(forms, key=seconds.__getitem__)
    return {
        "ukernel": seconds["ukernel"] * 1e3,
        onnx_runtime.NAME: seconds[fastest] * 1e3,
        "speed-up": seconds[fastest] / seconds["ukernel"],
        "its fastest form": fastest,
    }


def _networks(wanted: Callable[[str], bool]) -> Table:
    table = Table("Whole networks in float32 (ms)")
    for name, rivals in NETWORKS.items():
        for threads in (n for n in THREADS if wanted(f"network {name} threads {n}")):
            with uk.use(threads=threads):
                row = _beside_onnx_runtime(*rivals(threads))
            table.rows.append({"case": name, "threads": threads, **row})
    table.notes.append("Images are 224×224, at batch 1. ResNet-18 sees a photograph.")
    table.notes.append("MobileNetV2 has random weights.")
    return table


def _predictions(model: Callable, tokens: list[int]) -> np.ndarray:
    steps = enumerate(tokens[:COMPARED_TOKENS])
    return uk.log_softmax(np.array([model([token], start).copy() for start, token in steps]))


def _divergence(given: np.ndarray, exact: np.ndarray) -> float:
    """The mean Kullback-Leibler divergence of predictions from the exact ones."""
    return float((np.exp(exact) * (exact - given)).sum(axis=1).mean())


def _best_of_two(calls: dict[str, Callable]) -> dict[str, float]:
    turns = [{name: timing.once(call) for name, call in calls.items()} for _ in range(2)]
    return {name: min(turn[name] for turn in turns) for name in calls}


def _beside_llama_cpp(ours: Callable, forms: dict[str, Callable], tokens: list[int]) -> dict:
    length = len(tokens) - NEW_TOKENS

    def generate(model: Callable) -> None:
        for position in range(length, len(tokens)):
            model([tokens[position]], position)

    def read(model: Callable) -> None:
        model(tokens[:length], 0)

    row, models = {}, {"ukernel": ours, **forms}
    for phase, work, count in [("prompt", read, length), ("new", generate, NEW_TOKENS)]:
        calls = {name: functools.partial(work, model) for name, model in models.items()}
        race = timing.race_in_turns if count < 1000 else _best_of_two
        rates = {name: count / seconds for name, seconds in race(calls).items()}
        best = max(rates[form] for form in forms)
        row |= {
            f"{phase}: ukernel": rates["ukernel"],
            f"{phase}: llama.cpp": best,
            f"{phase}: speed-up": rates["ukernel"] / best,
        }
    return row


def _generation(wanted: Callable[[str], bool]) -> Table:
    table = Table("SmolLM2-135M (tokens a second)")
    for bits in (16, 8, 4):
        if counts := [n for n in THREADS if wanted(f"generation {bits}-bit threads {n}")]:
            with tempfile.TemporaryDirectory() as folder:
                _generate_with(bits, counts, Path(folder, "model.gguf"), table)
    return table


def _generate_with(bits: int, thread_counts: list[int], path: Path, table: Table) -> None:
    from benchmarks.peers import llama_cpp  # has to be built, so only this table asks for it

    config, state = _load(smollm.MODEL)
    tokenizer = Tokenizer.from_file(hf_hub_download(smollm.MODEL, "tokenizer.json")).compile()
    tokens = list(tokenizer.encode(PASSAGE).ids[: max(PROMPTS) + NEW_TOKENS])
    llama_cpp.write(path, config, state, bits)
    for threads in thread_counts:
        forms = {
            form: llama_cpp.Model(path, len(tokens), threads, flash_attention)
            for form, flash_attention in [("plain", False), ("flash attention", True)]
        }
        with uk.use(threads=threads):
            ours = smollm.SmolLM(config, state, bits, len(tokens))
            for length in PROMPTS:
                row = _beside_llama_cpp(ours, forms, tokens[: length + NEW_TOKENS])
                table.rows.append({"bits": bits, "threads": threads, "prompt": length, **row})

    exact = _predictions(smollm.SmolLM(config, state, 16, len(tokens)), tokens)
    own, theirs = (
        _divergence(_predictions(model, tokens), exact) for model in (ours, forms["plain"])
    )
    if not max(own, theirs) < 1:
        raise AssertionError(f"the {bits}-bit models disagree: divergences {own} and {theirs}")
    table.notes.append(
        f"With {bits} bits, the weights take {path.stat().st_size / 1e6:.0f} MB. Predictions "
        f"diverge from our 16-bit model's by {own:.4f} nats for ukernel, and {theirs:.4f} for "
        f"llama.cpp (llama-cpp-python {version('llama-cpp-python')})."
    )


def _first_output(script: str, *arguments: Any, offline: bool) -> float:
    """The seconds until a new process prints something."""
    environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    command, start = [sys.executable, EXAMPLES / script, *arguments], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode())
    return seconds


def _start_up(wanted: Callable[[str], bool]) -> Table:
    table = Table("From process start to the first result (s)")
    for name, command in COMMANDS.items():
        if wanted(f"start {name}"):
            _first_output(*command, offline=False)  # downloads what is missing
            seconds = statistics.median(_first_output(*command, offline=True) for _ in range(3))
            table.rows.append({"case": name, "seconds": seconds})
    table.notes.append("The median of three runs of the example, with its weights on disk.")
    return table


# Each reads its weights, and embeds 16 tokens.
_STARTS = {
    "ukernel": """
import json, sys, numpy, safetensors.numpy
from examples.minilm import MiniLM
model = MiniLM(json.load(open(sys.argv[1])), safetensors.numpy.load_file(sys.argv[2]))
model(numpy.arange(1000, 1016)[None])
""",
    onnx_runtime.NAME: """
import sys, numpy, onnxruntime
ids = numpy.arange(1000, 1016)[None]
feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
onnxruntime.InferenceSession(sys.argv[3]).run(None, feed)
""",
}


def _warm_start(wanted: Callable[[str], bool]) -> Table:
    table = Table("From process start to MiniLM's first result, with a warm cache (s)")
    if wanted("warm start"):
        files = [hf_hub_download(minilm.MODEL, x) for x in ("config.json", "model.safetensors")]
        files.append(hf_hub_download(MINILM_IN_ONNX, "onnx/model.onnx"))
        start = functools.partial(subprocess.run, check=True, cwd=EXAMPLES.parent)
        commands = {name: [sys.executable, "-c", text, *files] for name, text in _STARTS.items()}
        seconds = timing.race({name: functools.partial(start, x) for name, x in commands.items()})
        table.rows.append({**seconds, "ratio": seconds["ukernel"] / seconds[onnx_runtime.NAME]})
    return table


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for measure in (_networks, _minilm_in_int8, _generation, _start_up, _warm_start):
        if (table := measure(wanted)).rows:
            yield table
