"""Shows that MiniLM's vectors have the same bits on the host's targets and on emulated Arm CPUs.

It needs the `examples` extra. The first run sets up the emulators in `.emulators/`.
"""

import hashlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import emulators

import ukernel as uk

sys.path.append(str(emulators.REPO / "examples"))
from minilm import MODEL, MiniLM

SENTENCE = "A server and a Raspberry Pi read this sentence, and agree on every bit of its meaning."
ARM_CPUS = [cpu for cpu, arch in emulators.CPUS.items() if arch == "aarch64"]


def digest(config, state, tokens, **policy) -> str:
    """The kernel of the products, and a hash of the vector. Only vector kernels may run."""
    with uk.use(backends=["simd"], **policy):
        vector = MiniLM(config, state)(tokens)
        kernel = uk.matmul.configure(vector, vector.T).name
    return f"{kernel} {hashlib.sha256(vector.tobytes()).hexdigest()[:32]}"


def problem() -> tuple:
    # The emulated Pythons have none of these packages.
    import numpy as np
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = np.array([tokenizer.encode(SENTENCE, padding=None).ids])
    return config, load_file(hf_hub_download(MODEL, "model.safetensors")), tokens


def main() -> int:
    """Returns the exit status."""
    given, hashes = problem(), set()

    def show(where: str, result: str) -> None:
        kernel, value = result.split()
        hashes.add(value)
        print(f"{where:22} {kernel:22} {value}", flush=True)

    for name, policy in [
        ("host, one thread", {"threads": 1}),
        ("host, two threads", {"threads": 2}),
        ("host without AVX-512", {"disable_features": ["avx512f"]}),
    ]:
        show(name, digest(*given, **policy))
    emulators.set_up()
    for cpu in ARM_CPUS:
        command = [emulators.launcher(cpu), Path(__file__).resolve(), "--guest"]
        show(cpu, subprocess.check_output(command, input=pickle.dumps(given)).decode())
    print("the bits are the same" if len(hashes) == 1 else "FAILED: the bits differ")
    return len(hashes) != 1


if __name__ == "__main__":
    if sys.argv[1:] == ["--guest"]:
        print(digest(*pickle.load(sys.stdin.buffer)))
    else:
        sys.exit(main())
