"""Measures the float64 functions, and `power`, against mpmath on hard and random inputs.

    python scripts/hard_cases.py [--count N] [NAME ...]

Each function gets N inputs from each of its regions. The reference is measured too, since it is
the oracle of the conformance kit. The exit status is 1 if any bound is broken.

The regions cover the whole range, and where the methods are weakest: subnormals, the edges of
overflow and of each range reduction, and for every exponent the angle nearest to a multiple of π/2.
"""

import argparse
import math
import sys

import numpy as np
from mpmath import mp
from vector_functions import log2, log10, vector_kernel

import ukernel as uk


def anywhere(rng, count, dtype="float64"):
    """Positive numbers, with every exponent as likely as any other."""
    x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.abs(x[np.isfinite(x)])


def between(low, high):
    # Multiplied, because a uniform number near 0 ends in zeros.
    return lambda rng, count: rng.uniform(low, high, count) * rng.uniform(0.999, 1, count)


def around(*centres):
    """On both sides of each centre, from a fraction of its size down to its last bit."""

    def draw(rng, count):
        centre = rng.choice(centres, count)
        distance = rng.choice([-1, 1], count) * 2 ** rng.uniform(-54, -1, count)
        return centre + distance * np.where(centre == 0, 1, centre)

    return draw


def either_sign(rng, count):
    x = anywhere(rng, count)
    return x * rng.choice([-1, 1], len(x))


def subnormal(rng, count):
    return 2 ** rng.uniform(-1074, -1020, count)


def large_angles(rng, count):
    return 2 ** rng.uniform(3, 60, count)


def near_right_angles(rng, count):
    """For each exponent, the float64 nearest to a multiple of π/2, by continued fractions."""
    found = [6381956970095103 * 2.0**797]  # the nearest of all
    with mp.workprec(1400):
        for exponent in [*range(-52, 0), *rng.permutation(971)[:count].tolist()]:
            rest, before, mantissa = mp.frac(mp.ldexp(2 / mp.pi, exponent)), 0, 1
            while (following := int(1 / rest) * mantissa + before) < 2**53:
                rest, before, mantissa = mp.frac(1 / rest), mantissa, following
            found.append(math.ldexp(mantissa, exponent))
    return np.array(found)


def gelu_tanh(x):
    u = mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)
    return x / (1 + mp.exp(-2 * tame(u)))


def tame(x):
    """x, held to where mpmath is quick. Each function is at its limit beyond that."""
    return max(min(x, 1000), -1000)


# Where one power of two gives way to the next, in an exponential and in a logarithm.
SEAMS = [(n + 0.5) * math.log(2) for n in range(-4, 4)]
EXPONENTIAL = [either_sign, between(-2, 2), between(-40, 40), between(-750, 712), around(0, *SEAMS)]
LOGARITHM = [anywhere, subnormal, between(0.3, 3.5), around(0.75, 1, 1.5, 2)]
ANGLES = [either_sign, between(-7, 7), large_angles, around(0, math.pi / 2, 2.0**40)]
GAUSSIAN = [either_sign, between(-1, 1), between(-7, 7), between(-40, 10), around(0)]

# name: (operator, parameters, the real value, the regions that inputs come from)
FUNCTIONS = {
    "exp": (uk.exp, {}, lambda x: mp.exp(tame(x)), EXPONENTIAL),
    "expm1": (uk.expm1, {}, lambda x: mp.expm1(tame(x)), [*EXPONENTIAL, between(708, 710)]),
    "log": (uk.log, {}, mp.log, LOGARITHM),
    "log2": (log2, {}, lambda x: mp.log(x, 2), LOGARITHM),
    "log10": (log10, {}, mp.log10, LOGARITHM),
    "log1p": (uk.log1p, {}, mp.log1p, [anywhere, subnormal, between(-1, 2), around(-0.25, 0, 0.5)]),
    "sin": (uk.sin, {}, mp.sin, [*ANGLES, near_right_angles]),
    "cos": (uk.cos, {}, mp.cos, [*ANGLES, near_right_angles]),
    "erf": (uk.erf, {}, lambda x: mp.erf(tame(x)), [*GAUSSIAN, subnormal]),
    "sigmoid": (uk.sigmoid, {}, lambda x: 1 / (1 + mp.exp(-tame(x))), EXPONENTIAL),
    "tanh": (uk.tanh, {}, lambda x: mp.tanh(tame(x)), [*EXPONENTIAL, between(0.1, 0.6)]),
    "gelu": (uk.gelu, {}, lambda x: x * mp.ncdf(tame(x)), GAUSSIAN),
    "gelu_tanh": (uk.gelu, {"approximate": "tanh"}, gelu_tanh, GAUSSIAN),
}
POWERS = {"power_float32": "float32", "power_float64": "float64"}


def power_inputs(rng, count, dtype):
    """Bases of every kind, with exponents that spread the results over the whole range."""
    regions = [between(0.7, 1.55), around(0.75, 1, 1.5), between(0, 100)]
    bases = [anywhere(rng, count, dtype), *(region(rng, count) for region in regions)]
    x, info = np.concatenate(bases).astype(dtype), np.finfo(dtype)
    x = x[(x != 1) & (x != 0)]
    log2_of_result = rng.uniform(info.minexp - info.nmant - 2, info.maxexp + 1, len(x))
    spread = log2_of_result / np.log2(x, dtype=np.float64)
    common = rng.choice([-1, 0.5, 1, 2, 3, 4], len(x))
    y = np.where(rng.random(len(x)) < 0.1, common, spread).astype(dtype)
    is_negative = rng.random(len(x)) < 0.2
    return np.where(is_negative, -x, x), np.where(is_negative, np.rint(y), y)


def problem(name, count):
    """(the operator, its parameters, its inputs, the real results)."""
    rng = np.random.default_rng(0)
    if name in POWERS:
        operator, params, real = uk.power, {}, mp.power
        inputs = power_inputs(rng, count, POWERS[name])
    else:
        operator, params, real, regions = FUNCTIONS[name]
        inputs = [np.concatenate([region(rng, count) for region in regions])]
    with mp.workprec(120):
        elements = zip(*(x.tolist() for x in inputs), strict=True)
        return operator, params, inputs, [real(*map(mp.mpf, element)) for element in elements]


def errors(operator, inputs, results, reals):
    """Each result's error, in ULP. For gelu the unit is 2⁻⁵³·|x| if that is larger."""
    info = np.finfo(results.dtype)
    overflow, found = mp.ldexp(1, info.maxexp), []
    for x, result, real in zip(inputs[0].tolist(), results.tolist(), reals, strict=True):
        if not math.isfinite(result):
            is_right = abs(real) >= overflow and result == mp.sign(real) * math.inf
            found.append(0 if is_right else math.inf)
            continue
        exponent = max(mp.frexp(real)[1] - 1, info.minexp) if real else info.minexp
        unit = mp.ldexp(1, exponent - info.nmant)
        if operator is uk.gelu:
            unit = max(unit, mp.ldexp(abs(x), -53))
        found.append(float(abs(real - result) / unit))
    return np.array(found)


def main():
    names = [*FUNCTIONS, *POWERS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among: {', '.join(names)}")
    parser.add_argument("--count", type=int, default=20_000, help="inputs from each region")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown function {unknown.pop()!r}")

    broken = False
    for name in options.names or names:
        operator, params, inputs, reals = problem(name, options.count)
        reference = operator.configure(*inputs, kernel="reference", **params)
        for kernel in vector_kernel(operator, *inputs, **params), reference:
            found = errors(operator, inputs, kernel.run(*inputs), reals)
            at = ", ".join(str(x[found.argmax()]) for x in inputs)
            broken |= found.max() > (1 if operator is uk.exp else 4)
            print(f"{name}: {found.max():.3f} at {at} (kernel {kernel.name})", flush=True)
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
