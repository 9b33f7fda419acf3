"""Measures each float32 function's worst error over all 2³² inputs.

    python scripts/sweep.py [--every N] [--jobs N] [NAME ...]

It also checks the cast to float16 and `quantize` against NumPy. The real value is taken from the
float64 reference. The exit status is 1 if any bound is broken.

A function takes from half a minute to four minutes of one core. The tests run every 1,021st input.
"""

import argparse
import functools
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from vector_functions import log2, log10, vector_kernel

import ukernel as uk

# name: (operator, parameters, bound in ULP)
FUNCTIONS = {
    "exp": (uk.exp, {}, 1),
    "expm1": (uk.expm1, {}, 4),
    "log": (uk.log, {}, 4),
    "log2": (log2, {}, 4),
    "log10": (log10, {}, 4),
    "log1p": (uk.log1p, {}, 4),
    "sin": (uk.sin, {}, 4),
    "cos": (uk.cos, {}, 4),
    "erf": (uk.erf, {}, 4),
    "sigmoid": (uk.sigmoid, {}, 4),
    "tanh": (uk.tanh, {}, 4),
    "tanh_scaled": (uk.tanh, {"alpha": 1.7159, "beta": 2 / 3}, 4),
    "elu": (uk.elu, {}, 4),
    "softplus": (uk.softplus, {}, 4),
    "hard_swish": (uk.hard_swish, {}, 4),
    "leaky_relu": (uk.leaky_relu, {}, 4),
    "linear": (uk.linear, {"alpha": -1.3, "beta": 0.7}, 4),
    "swish": (uk.swish, {}, 4),
    "gelu": (uk.gelu, {}, 4),
    "gelu_tanh": (uk.gelu, {"approximate": "tanh"}, 4),
    "sqrt": (uk.sqrt, {}, 0.5),
    "square": (uk.square, {}, 0.5),
}
# For these, an error counts in ULP or in units of 2⁻²⁴·|x|, whichever is less.
RELATIVE_TO_INPUT = {"swish", "gelu", "gelu_tanh"}

CODES = uk.Quantization(0.047, -5)


def quantized(x):
    steps = np.rint(np.nan_to_num(x / np.float32(CODES.scale)))
    return np.clip(steps + CODES.zero_point, -128, 127).astype(np.int8)


# name: (operator, parameters, what it must equal)
EXACT = {
    "cast": (uk.cast, {"dtype": "float16"}, lambda x: x.astype(np.float16)),
    "quantize": (uk.quantize, {"quant": CODES, "dtype": "int8"}, quantized),
}

BATCH = 1 << 13  # small enough that the float64 temporaries stay in cache
PARTS = 64


def batches(part, every):
    """One part of the bit patterns, as float32."""
    first, stop = (n * (1 << 32) // PARTS for n in (part, part + 1))
    offsets = np.arange(BATCH, dtype=np.uint32) * np.uint32(every)
    for start in range(first, stop, BATCH * every):
        count = len(range(start, stop, every))
        yield (offsets[:count] + np.uint32(start)).view(np.float32)


def agrees(y, real):
    """Where y is the real value, correctly rounded."""
    nearest = real.astype(np.float32)
    return (y == nearest) | (np.isnan(y) & np.isnan(nearest))


def errors(name, x, y, real):
    """Each element's error. A NaN or an infinity where there should be none counts as infinite."""
    exponent = np.abs(real).view(np.int64) & 0x7FF << 52
    unit = np.maximum(exponent.view(np.float64), 2.0**-126) * 2.0**-23
    if name in RELATIVE_TO_INPUT:
        unit = np.maximum(unit, np.abs(x, dtype=np.float64) * 2.0**-24)
    error = np.abs(y - real) / unit
    if not np.isfinite(error.sum()):
        error = np.where(np.isfinite(error), error, np.where(agrees(y, real), 0, np.inf))
    return error


def worst_in_part(name, every, part):
    """(the worst error, its input, the kernel that ran)."""
    op, params, _ = FUNCTIONS[name]
    numbers = {key: value for key, value in params.items() if not isinstance(value, str)}
    rounded = params | {key: float(np.float32(value)) for key, value in numbers.items()}
    if op is uk.leaky_relu:
        rounded["alpha"] = float(np.float32(0.01))
    kernel = vector_kernel(op, uk.TensorInfo((None,), "float32"), **params)
    worst = 0.5, 0.0  # a result that is correctly rounded counts as half an ULP
    with np.errstate(all="ignore"):
        for x in batches(part, every):
            y, real = kernel.run(x), op.__wrapped__(x.astype(np.float64), **rounded)
            if agrees(y, real).all():  # as most batches do, which are of tiny or huge numbers
                continue
            error = errors(name, x, y, real)
            at = error.argmax()
            worst = max(worst, (float(error[at]), float(x[at])), key=lambda pair: pair[0])
    return *worst, kernel.name


def mismatches(name, every, part):
    """How many results differ from NumPy's. Any NaN equals any other."""
    op, params, oracle = EXACT[name]
    kernel = vector_kernel(op, uk.TensorInfo((None,), "float32"), **params)
    count = 0
    with np.errstate(all="ignore"):
        for x in batches(part, every):
            ours, theirs = kernel.run(x), oracle(x)
            differs = ours.view(f"u{ours.itemsize}") != theirs.view(f"u{ours.itemsize}")
            count += np.count_nonzero(~(np.isnan(ours[differs]) & np.isnan(theirs[differs])))
    return count


def main():
    names = [*FUNCTIONS, *EXACT]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among: {', '.join(names)}")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth input")
    parser.add_argument("--jobs", type=int, help="processes to use; by default, one per core")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown function {unknown.pop()!r}")

    broken = False
    with ProcessPoolExecutor(options.jobs) as pool:
        for name in options.names or names:
            if name in EXACT:
                wrong = sum(
                    pool.map(functools.partial(mismatches, name, options.every), range(PARTS))
                )
                broken |= wrong > 0
                print(f"{name}: {wrong} results differ from NumPy's", flush=True)
                continue
            parts = pool.map(functools.partial(worst_in_part, name, options.every), range(PARTS))
            (error, x, kernel), bound = max(parts), FUNCTIONS[name][2]
            broken |= error > bound
            worst = f"{error:.3f} at x = {x:.9g}" if error > 0.5 else "0.5"
            print(f"{name}: {worst} (bound {bound}, kernel {kernel})", flush=True)
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
