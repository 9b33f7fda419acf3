"""Fits polynomials for `ukernel.vector.functions`, and prints their coefficients.

    python scripts/fit.py [NAME ...]

Each is a weighted minimax fit. Its coefficients are rounded one at a time, lowest first, and the
rest are fitted again to make up for that.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp

mp.dps = 60
POINTS = 160


class Fit(NamedTuple):
    """`function` on an interval. `weight` turns its error into the relative error of a result.

    `terms` has, for each dtype, how many coefficients are above and below the fraction's line.
    The polynomial below starts with a 1, which is not counted.
    """

    function: Callable
    weight: Callable
    interval: tuple[float, float]
    terms: dict[str, tuple[int, int]]


def atanh_ratio(z):
    return mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def sin_ratio(z):
    return mp.sin(mp.sqrt(z)) / mp.sqrt(z)


def tanh_ratio(z):
    return mp.tanh(mp.sqrt(z)) / mp.sqrt(z)


def mills(a):
    return mp.ncdf(-a) * mp.exp(a * a / 2)


def erf_fit(end, terms):
    return Fit(
        lambda a: -mp.log(mp.erfc(a)) / a - 1, lambda a: a * mp.erfc(a) / mp.erf(a), (0, end), terms
    )


def sin_fit(end, terms):
    def weight(z):  # heavier at π/2, so that cos 0 is 1
        return z / sin_ratio(z) * (1 + 10 * mp.sin(mp.sqrt(z)) ** 1000)

    return Fit(lambda z: (sin_ratio(z) - 1) / z, weight, (0, end**2), terms)


def odd_fit(function, end, terms):
    """(f(t) − t) / t³ in t²."""
    return Fit(
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z, (0, end**2), terms
    )


FITS = {
    "expm1": Fit(
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        (-0.3466, 0.3466),
        {"float32": (6, 0), "float64": (10, 0)},
    ),
    "arctan": odd_fit(mp.atan, 0.4143, {"float32": (5, 0), "float64": (11, 0)}),
    "arcsin": odd_fit(mp.asin, 0.5, {"float32": (5, 0), "float64": (12, 0)}),
    "tan": odd_fit(mp.tan, 0.7855, {"float32": (7, 0), "float64": (15, 0)}),
    "cbrt": Fit(mp.cbrt, lambda t: 1 / mp.cbrt(t), (0.75, 6), {"float32": (6, 0)}),
    "tanh": Fit(lambda z: (tanh_ratio(z) - 1) / z, lambda z: z, (0, 0.03003), {"float64": (6, 0)}),
    "log": Fit(
        lambda z: 2 * (atanh_ratio(z) - 1) / z,
        lambda z: z / 2,
        (0, 0.04),
        {"float32": (3, 0), "float64": (7, 0)},
    ),
    "sin32": sin_fit(1.67, {"float32": (4, 0)}),
    "sin64": sin_fit(1.571, {"float64": (8, 0)}),
    "erf32": erf_fit(4, {"float32": (8, 0)}),
    "erf64": erf_fit(6, {"float64": (9, 7)}),
    "mills": Fit(mills, lambda a: 1 / mills(a), (0, 39), {"float64": (10, 11)}),
    "power": Fit(
        lambda z: (atanh_ratio(z / 4) - 1 - z / 12) / z**2,
        lambda z: z**2,
        (0, 0.16),
        {"float32": (3, 0), "float64": (8, 0)},
    ),
}


def minimax(columns, wanted):
    """The combination of columns whose largest distance from `wanted` is least."""
    # Powers of x are nearly parallel. In an orthonormal basis, float64 is enough for the search.
    basis, triangle = mp.qr(mp.matrix(columns).T, mode="skinny")
    nearest = basis.T * mp.matrix(wanted)
    missed = np.array((mp.matrix(wanted) - basis * nearest).tolist(), float).ravel()
    directions, emphasis = np.array(basis.tolist(), float), np.ones(len(wanted))
    for _ in range(200):  # Lawson's method: least squares, with more weight where they do worst
        root = np.sqrt(emphasis / emphasis.sum())
        step = np.linalg.lstsq(directions * root[:, None], missed * root)[0]
        emphasis = root**2 * np.abs(missed - directions @ step)
    return list(mp.lu_solve(triangle, nearest + mp.matrix(step.tolist())))


def coefficients(fit, dtype):
    """(those above the line, those below it, the worst weighted error)."""
    (low, high), (above, below) = fit.interval, fit.terms[dtype]
    nodes = [(1 - mp.cospi(mp.mpf(2 * k + 1) / (2 * POINTS))) / 2 for k in range(POINTS)]
    xs = np.array([low + (high - low) * node for node in nodes])
    ys, weights = (np.array([f(x) for x in xs]) for f in (fit.function, fit.weight))
    # P / Q = y is linear as P − y·(Q − 1) = y, if it is weighted by the last round's Q.
    terms = [xs**k for k in range(above)] + [-ys * xs ** (k + 1) for k in range(below)]

    def solve(fixed, scale):
        rest = ys - sum(mp.mpf(float(c)) * term for c, term in zip(fixed, terms, strict=False))
        return minimax([list(term * scale) for term in terms[len(fixed) :]], list(rest * scale))

    def at_nodes(values):
        return sum(xs**k * mp.mpf(float(c)) for k, c in enumerate(values))

    scale, rounded = weights, []
    for _ in range(6 if below else 0):
        scale = weights / at_nodes([1, *solve([], scale)[above:]])
    for _ in terms:
        rounded.append(np.dtype(dtype).type(float(solve(rounded, scale)[0])))
    numerator, denominator = rounded[:above], [1, *rounded[above:]]
    errors = (at_nodes(numerator) / at_nodes(denominator) - ys) * weights
    return numerator, denominator, float(max(abs(errors)))


if __name__ == "__main__":
    for name in sys.argv[1:] or FITS:
        for dtype in FITS[name].terms:
            *polynomials, error = coefficients(FITS[name], dtype)
            print(f"{name} in {dtype}, within 2^{np.log2(error):.1f}:")
            for polynomial in polynomials:
                if len(polynomial) > 1:
                    print(f"    ({', '.join(map(str, polynomial))})", flush=True)
