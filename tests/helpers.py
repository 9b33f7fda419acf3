"""What many tests need: every kernel that matches a problem, and exact comparisons."""

import ctypes
import subprocess
import sys
import textwrap
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import ukernel as uk
from ukernel.codegen.targets import TARGETS
from ukernel.core import dtypes
from ukernel.core.dtypes import available
from ukernel.process.packages import is_installed

HAS_SIMD = is_installed("llvmlite") and any(target.runs_on(uk.host_cpu()) for target in TARGETS)
needs_simd = pytest.mark.skipif(not HAS_SIMD, reason="needs llvmlite and a vector target")
LAUNCHERS = Path(__file__).parents[1] / ".emulators/bin"
needs_emulators = pytest.mark.skipif(
    sys.platform != "linux" or not LAUNCHERS.exists(),
    reason="needs `python scripts/emulate.py --set-up`",
)
not_under_wine = pytest.mark.skipif(
    sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version"),
    reason="under Wine, Dask's cluster and the sweep's pool of processes hang",
)

FLOATS = available(dtypes.FLOATS)
HALF_FLOATS = available(dtypes.HALF_FLOATS)

# (bits of precision, exponent of the least subnormal, exponent at which it overflows)
_FORMATS = {
    "float16": (11, -24, 16),
    "bfloat16": (8, -133, 128),
    "float32": (24, -149, 128),
    "float64": (53, -1074, 1024),
}


def shuffled_in_memory(random, values):
    """A copy whose axes lie in any order, and are reversed, strided or cut from more at random."""
    order = random.permutation(values.ndim)
    steps = random.choice([1, 1, 1, -1, 2, 3], values.ndim)
    margins = random.choice([0, 0, 0, 2], values.ndim)
    whole = np.empty((np.multiply(values.shape, abs(steps)) + margins)[order], values.dtype)
    view = whole.transpose(np.argsort(order))[tuple(map(slice, margins, [None] * 9, [1] * 9))]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view


def kernels(op, *args, vector=True, **kw):
    """A kernel for each implementation that matches. If `vector`, the first must be simd's."""
    verdicts = uk.Operator.explain(
        op, *args, **kw
    ).verdicts  # of a fused function's kernel, not its call
    matching = [v for v in verdicts if v.status not in ("rejected", "excluded")]
    assert matching, op.validate(*args, **kw).reason
    if vector and HAS_SIMD:
        assert matching[0].backend == "simd"
    for verdict in matching:
        kernel = op.configure(*args, kernel=verdict.name, **kw)
        assert (kernel.name, kernel.backend) == (verdict.name, verdict.backend)
        yield kernel


def assert_same(given, expected, label="", signed_zeros=True):
    """The same dtype, shape and values. Any NaN equals any other."""
    assert (given.dtype, given.shape) == (expected.dtype, expected.shape), label
    with np.errstate(invalid="ignore"):
        same = given == expected
        if given.dtype.name in _FORMATS:
            if signed_zeros:
                same &= np.signbit(given) == np.signbit(expected)
            same |= np.isnan(given) & np.isnan(expected)
    wrong = np.flatnonzero(~same)[:3]
    assert not wrong.size, f"{label} at {wrong}: {given.flat[wrong]} != {expected.flat[wrong]}"


def rounded(values, name):
    """float64 values rounded once to a float type, by scaling: not how the library does it."""
    precision, least, overflow = _FORMATS[name]
    with np.errstate(all="ignore"):
        values = np.asarray(values, np.float64)
        unit = np.maximum(np.frexp(values)[1] - precision, least)
        near = np.ldexp(np.rint(np.ldexp(values, -unit)), unit)
        near = np.where(np.abs(near) >= np.ldexp(1.0, overflow), values * np.inf, near)
        return near.astype(dtypes.resolve(name))


def rounded_int(value, name):
    """A Python int rounded once to a float type."""
    unit = 2 ** max(abs(value).bit_length() - _FORMATS[name][0], 0)
    return rounded(float(round(Fraction(value, unit)) * unit), name)


def every(name):
    """Every value of an 8- or 16-bit dtype."""
    return dtypes.every_value(dtypes.resolve(name))


def wide(values):
    """As float64. A signalling NaN would warn."""
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def python(source, env=None, timeout=120):
    """Run code in a fresh interpreter, and return what it printed."""
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
