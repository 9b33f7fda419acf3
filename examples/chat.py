"""SmolLM2 answers a prompt, and each word is printed as it comes.

It downloads 269 MB of weights from the Hugging Face hub, and needs the `examples` extra.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy the weights' bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from smollm import MODEL, SmolLM
from tokenizers import Tokenizer

import ukernel as uk

#: The form of a conversation that the model was trained on.
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
TOKENS_AT_ONCE = 256  # of a prompt; attention's scores grow with this
CANDIDATES = 40


def choose(logits, temperature, random):
    if temperature == 0:
        return int(uk.argmax(logits))
    best, tokens = uk.top_k(logits, CANDIDATES)
    return int(random.choice(tokens, p=uk.softmax((best - best[0]).astype(float) / temperature)))


def generate(model, prompt, limit, end, temperature=0, seed=None):
    """Up to `limit` tokens that follow the prompt's, until the model gives `end`."""
    random = np.random.default_rng(seed)
    for start in range(0, len(prompt), TOKENS_AT_ONCE):
        logits = model(prompt[start : start + TOKENS_AT_ONCE], start)
    for position in range(len(prompt), len(prompt) + limit):
        if (token := choose(logits, temperature, random)) == end:
            return
        yield token
        logits = model([token], position)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", help="a question or a request")
    add("--bits", type=int, choices=(16, 8, 4), default=8, help="of a weight; 16 is bfloat16")
    add("--tokens", type=int, default=256, help="the longest answer")
    add("--temperature", type=float, default=0, help="0 always takes the likeliest token")
    add("--seed", type=int, help="repeats an answer at a temperature above 0")
    args = parser.parse_args()
    if not (args.tokens >= 1 and args.temperature >= 0 and (args.seed or 0) >= 0):
        parser.error("--tokens must be at least 1, and --temperature and --seed at least 0")

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(TEMPLATE.format(args.prompt)).ids
    context, longest = len(prompt) + args.tokens, config["max_position_embeddings"]
    if context > longest:
        parser.error(f"the prompt's {len(prompt)} tokens and --tokens must fit in {longest}")
    state = load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = SmolLM(config, state, args.bits, context)
    del state  # the kernels have their own copies

    text, times = tokenizer.decode_stream(), []  # a character may span tokens
    sys.stdout.reconfigure(errors="replace")
    end = config["eos_token_id"]
    for token in generate(model, prompt, args.tokens, end, args.temperature, args.seed):
        print(text.step(token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 1:
        rate = 1 / np.median(np.diff(times))
        print(f"{len(times)} tokens, {rate:.0f} a second", file=sys.stderr)


if __name__ == "__main__":
    main()
