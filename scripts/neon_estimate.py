"""Estimates how busy NEON's inner loops keep the vector units, in llvm-mca's models of Arm cores.

It needs an `llvm-mca` of version 17 or later on the path, such as that of conda-forge's llvm-tools.
The models know nothing of caches, so these are estimates and not measurements.
"""

import argparse
import re
import subprocess

import numpy as np

import ukernel as uk

#: The vector instructions that each core can start in a cycle.
PIPES = {"neoverse-n1": 2, "neoverse-v2": 4}
CPU = uk.Cpu("aarch64", frozenset({"neon", "dotprod"}))
TURNS = 200

# A label, and straight code up to a branch back to it.
LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?)\t(?:b\.\w+|cbn?z)\t.*\1\n", re.MULTILINE)
ARITHMETIC = r"\t(?!ld|st|prfm|mov|dup)\w+\tv\d+"


def problems():
    """Each one's name, the instructions that count as its work, its operator and its arguments."""
    rows, line = uk.TensorInfo((48, 2048), "float32"), uk.TensorInfo((4096,), "float32")
    codes = uk.TensorInfo(rows.shape, "int8", uk.Quantization(0.1))
    weights = np.full((128, 2048), 100, np.int8)
    by_block = uk.Quantization(np.ones((128, 64)), axis=1, block=32)
    image, taps = uk.TensorInfo((1, 56, 56, 64), "float32"), np.ones((64, 3, 3, 1), np.float32)

    yield "float32 product", "fmla", uk.dense, [rows], {"weights": weights.astype(np.float32)}
    quantized = {"weights": weights, "weights_quant": codes.quant}
    yield "int8 product", "sdot", uk.dense, [codes], quantized
    blocks = {"weights": weights, "weights_quant": by_block, "quantize_input": True}
    yield "int8 product by block", "sdot", uk.dense, [rows], blocks
    yield "depthwise 3×3", "fmla", uk.conv2d, [image], {"weights": taps, "groups": 64}
    yield "add", ARITHMETIC, uk.add, [line, line], {}
    for operator in (uk.tanh, uk.sigmoid, uk.gelu):
        yield operator.name, ARITHMETIC, operator, [line], {}


def busiest_loop(work, operator, inputs, keywords):
    """The innermost loop that has the most of the work, and how much that is."""
    chosen = operator.explain(*inputs, cpu=CPU, **keywords).chosen
    (kernel,) = (each for each in operator.implementations() if each.name == chosen)
    programs = kernel.prepare.programs(operator.problem(*inputs, cpu=CPU, **keywords))
    loops = [found[0] for program in programs for found in LOOP.finditer(program.assembly())]
    loop = max(loops, key=lambda loop: len(re.findall(work, loop)))
    return loop, len(re.findall(work, loop))


def cycles(loop, core):
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / TURNS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--show", metavar="NAME", help="also print the loops with this in their name"
    )
    args = parser.parse_args()
    print(f"{'':24}" + "".join(f"{core:>14}" for core in PIPES))
    for name, *problem in problems():
        loop, count = busiest_loop(*problem)
        shares = [count / pipes / cycles(loop, core) for core, pipes in PIPES.items()]
        print(f"{name:24}" + "".join(f"{share:14.0%}" for share in shares))
        if args.show and args.show in name:
            print(loop)


if __name__ == "__main__":
    main()
