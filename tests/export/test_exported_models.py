"""Whole models, and the other fused functions that are several steps."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import LAUNCHERS, assert_same, needs_emulators, needs_simd, python

import ukernel as uk
from ukernel.codegen.targets import best_target

pytestmark = [
    needs_simd,
    pytest.mark.medium,
    pytest.mark.skipif(sys.platform != "linux", reason="an exported library is for Linux"),
]
pytest.importorskip("ziglang")
ROOT = Path(__file__).parents[2]
MINILM = runpy.run_path(str(ROOT / "examples/minilm.py"))
FUNCTIONS = runpy.run_path(str(ROOT / "tests/fusion/test_configured.py"))
WORDS, POSITIONS, SIZE = 100, 300, 64


@pytest.fixture(scope="module")
def kernel():
    """MiniLM's own code, on small random weights."""
    shapes = {
        "embeddings.word_embeddings": (WORDS, SIZE),
        "embeddings.position_embeddings": (POSITIONS, SIZE),
        "embeddings.token_type_embeddings": (2, SIZE),
        "embeddings.LayerNorm": (SIZE,),
    }
    layer = {
        **{f"attention.self.{name}": (SIZE, SIZE) for name in ("query", "key", "value")},
        "attention.output.dense": (SIZE, SIZE),
        "attention.output.LayerNorm": (SIZE,),
        "intermediate.dense": (2 * SIZE, SIZE),
        "output.dense": (SIZE, 2 * SIZE),
        "output.LayerNorm": (SIZE,),
    }
    shapes |= {f"encoder.layer.{k}.{name}": x for k in range(2) for name, x in layer.items()}
    random, state = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        state[f"{name}.weight"] = random.normal(0, 0.2, shape).astype("f4")
        state[f"{name}.bias"] = random.normal(0, 0.2, shape[0]).astype("f4")
    config = {"hidden_size": SIZE, "num_attention_heads": 4, "num_hidden_layers": 2}
    return MINILM["MiniLM"](config | {"layer_norm_eps": 1e-12}, state).kernel


@pytest.fixture(scope="module")
def embed(kernel, exported):
    return exported(kernel, [best_target(uk.host_cpu()).name, "neon"])


def sentences(batch, length):
    random = np.random.default_rng(length)
    tokens = random.integers(-WORDS, WORDS, (batch, length))
    return tokens, np.arange(length) < random.integers(1, length + 1, (batch, 1))


def test_the_bits_at_every_length(kernel, embed):
    for length in range(1, POSITIONS + 1):
        inputs = sentences(1 + length % 3, length)
        expected = kernel.run(*inputs)
        assert np.isfinite(expected).all()
        for threads in (1, 2 + length % 4):
            assert_same(embed.run(*inputs, threads=threads), expected, f"{length} on {threads}")


@pytest.mark.parametrize("threads", [1, 3])
def test_a_bad_index_or_length(kernel, embed, threads):
    tokens, mask = sentences(40, 200)
    for bad in (WORDS, -WORDS - 1, 2**62):
        spoiled = tokens.copy()
        spoiled[-1, -1] = bad
        with pytest.raises(IndexError, match="out of range"):
            embed.run(spoiled, mask, threads=threads)
    for inputs in sentences(1, POSITIONS + 1), (tokens, mask[:, 1:]):
        with pytest.raises(ValueError, match="does not take the shapes"):
            embed.run(*inputs, threads=threads)
    assert_same(embed.run(tokens[:2], mask[:2], threads=threads), kernel.run(tokens[:2], mask[:2]))


@needs_emulators
@pytest.mark.slow
def test_the_bits_on_emulated_arm(kernel, embed, tmp_path):
    cases = [sentences(*shape) for shape in [(1, 1), (1, 16), (3, 7), (2, 33), (1, 130)]]
    for number, (tokens, mask) in enumerate(cases):
        np.savez(tmp_path / f"{number}.npz", tokens, mask)
    program = f"""
import sys
sys.path.append({str(Path(embed.__file__).parents[1])!r})
import numpy as np, {embed.__name__} as embed
for number in range({len(cases)}):
    for threads in (1, 2):
        print(embed.run(*np.load(f"{{number}}.npz").values(), threads=threads).tobytes().hex())
"""
    printed = subprocess.check_output([LAUNCHERS / "cortex-a53", "-c", program], cwd=tmp_path)
    expected = [kernel.run(*inputs).tobytes().hex() for inputs in cases for _ in range(2)]
    assert printed.decode().split() == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS["NATIVE"])
def test_each_kind_of_step(name, exported):
    function = FUNCTIONS["NATIVE"][name]
    package = exported(uk.fuse(function).configure(FUNCTIONS["ROWS"]))
    for rows in (2, 17, 40):
        x = FUNCTIONS["whole_numbers"](rows, 6)
        assert_same(np.asarray(package.run(x, threads=2)), np.asarray(function(x)))


def test_the_stack_that_the_header_states_is_enough(embed):
    folder, name = Path(embed.__file__).parent, embed.__name__
    stated = re.search(r"STACK_BYTES (\d+)", (folder / f"{name}.h").read_text())[1]
    program = f"""
        import sys, threading
        sys.path.append({str(folder.parent)!r})
        import numpy as np, {name} as embed
        tokens = np.ones((3, 100), "int64")
        threading.stack_size({stated})
        threading.Thread(target=lambda: print(embed.run(tokens, tokens > 0).shape)).start()
    """
    assert python(program) == f"(3, {SIZE})"
