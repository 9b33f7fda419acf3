"""Prints the lines of a text file that are nearest in meaning to a query.

It downloads 91 MB of weights from the Hugging Face hub, and needs the `examples` extra.
"""

import argparse
import io
import json
import sys
from collections import defaultdict
from pathlib import Path

import charset_normalizer
import numpy as np
from huggingface_hub import hf_hub_download
from minilm import MODEL, MiniLM
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

import ukernel as uk

#: The model knows English. Among all encodings, a guess at a short text is often wrong.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
LONGEST_LINE = 256  # in tokens, as the model's authors cut them


def read_lines(path, encoding=None):
    """The lines that are not blank, by their numbers."""
    data = path.read_bytes()
    if encoding:
        text = data.decode(encoding)
    else:
        text = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS).best()
    if text is None:
        raise ValueError("it does not look like Unicode or Windows-1252 text; give --encoding")
    lines = io.StringIO(str(text).removeprefix("\N{BYTE ORDER MARK}"), newline=None)
    return {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}


def embed(model, sentences):
    """int8 codes for each list of tokens. Those of one length make a batch, with no padding."""
    by_length = defaultdict(list)
    for index, tokens in enumerate(sentences):
        by_length[len(tokens)].append(index)
    codes = np.empty((len(sentences), model.words.shape[1]), np.int8)
    for batch in by_length.values():
        vectors = model(np.array([sentences[index] for index in batch]))
        # A cosine does not depend on a vector's scale, so none is kept.
        scale = np.abs(vectors).max(axis=1, keepdims=True) / 127
        codes[batch] = uk.cast(vectors / scale, "int8")
    return codes


def best_matches(codes, query, count):
    """The highest cosines with the query's codes, and the rows that have them."""
    lengths = np.sqrt(uk.vecdot(codes, codes)) * np.sqrt(uk.vecdot(query, query))
    return uk.top_k(uk.vecdot(codes, query) / lengths, min(count, len(codes)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a text file")
    parser.add_argument("query", help="what to look for, in your own words")
    parser.add_argument("--top", type=int, default=5, help="how many lines to print")
    parser.add_argument("--encoding", help="the file's, if it is not Unicode or Windows-1252")
    parser.add_argument("--int8", action="store_true", help="faster, and slightly less exact")
    args = parser.parse_args()
    if args.top < 1 or not args.query.strip():
        parser.error("wanted a query that is not blank, and a --top of at least 1")
    try:
        lines = read_lines(args.file, args.encoding)
    except (OSError, ValueError, LookupError) as error:
        parser.error(f"cannot read {args.file}: {error}")
    if not lines:
        parser.error(f"there is no text in {args.file}")

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    model = MiniLM(config, load_file(hf_hub_download(MODEL, "model.safetensors")), args.int8)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()

    encoded = tokenizer.encode_batch(
        [args.query, *lines.values()], padding=None, truncation=Truncation(LONGEST_LINE)
    )
    codes = embed(model, [sentence.ids for sentence in encoded])
    numbers = list(lines)
    sys.stdout.reconfigure(errors="replace")  # the console may lack some of the file's characters
    for cosine, row in zip(*best_matches(codes[1:], codes[0], args.top), strict=True):
        print(f"{cosine:.2f}  {numbers[row]}: {lines[numbers[row]]}")


if __name__ == "__main__":
    main()
