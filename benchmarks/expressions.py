"""Expressions as people write them in NumPy, each with its form for numexpr and for Numba.

A Numba loop is given `T`, the dtype's own class, so that its constants do not widen float32.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numexpr import evaluate
from scipy.special import erf

ROW = 1000


class Expression(NamedTuple):
    """`ranges` bound each input's values. `loop(T, *inputs, out)` is for Numba to compile."""

    plain: Callable[..., Any]
    numexpr: Callable[..., Any] | None
    loop: Callable[..., None]
    ranges: list[tuple[float, float]]
    has_rows: bool = False


def _numexpr(text: str, names: str, **constants: float) -> Callable[..., Any]:
    """Constants are passed in the arrays' dtype, since a literal would be a float64."""

    def run(*arrays: np.ndarray) -> np.ndarray:
        typed = {name: arrays[0].dtype.type(value) for name, value in constants.items()}
        return evaluate(text, dict(zip(names.split(), arrays, strict=True)) | typed)

    return run


def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    a = (
        np.sin((lat2 - lat1) / 2) ** 2
        + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    )
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


def _haversine(T, lat1, lon1, lat2, lon2, out):
    k, half = T(math.pi / 180), T(math.pi / 360)
    for i in range(len(out)):
        north, east = math.sin((lat2[i] - lat1[i]) * half), math.sin((lon2[i] - lon1[i]) * half)
        a = north * north + math.cos(lat1[i] * k) * math.cos(lat2[i] * k) * east * east
        out[i] = T(12742) * math.asin(math.sqrt(a))


def black_scholes(spot, strike, years, rate=0.02, sigma=0.3):
    def cdf(d):
        return 0.5 * (1 + erf(d / math.sqrt(2)))

    spread = sigma * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + sigma**2 / 2) * years) / spread
    return spot * cdf(d1) - strike * np.exp(-rate * years) * cdf(d1 - spread)


def _black_scholes(T, spot, strike, years, out):
    for i in range(len(out)):
        spread = T(0.3) * math.sqrt(years[i])
        d1 = (math.log(spot[i] / strike[i]) + T(0.065) * years[i]) / spread
        n1 = T(0.5) * (T(1) + math.erf(d1 * T(0.5**0.5)))
        n2 = T(0.5) * (T(1) + math.erf((d1 - spread) * T(0.5**0.5)))
        out[i] = spot[i] * n1 - strike[i] * math.exp(T(-0.02) * years[i]) * n2


def log_loss(y, p):
    p = np.clip(p, 1e-6, 1 - 1e-6)
    return -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))


def _log_loss_in_numexpr(y, p):
    p = _numexpr("where(p < a, a, where(p > b, b, p))", "p", a=1e-6, b=1 - 1e-6)(p)
    return -evaluate("y * log(p) + (1 - y) * log(1 - p)").mean()  # its own sum is slower


def _log_loss(T, y, p, out):
    total = 0.0
    for i in range(len(y)):
        q = min(max(p[i], T(1e-6)), T(1 - 1e-6))
        total += y[i] * math.log(q) + (T(1) - y[i]) * math.log(T(1) - q)
    out[()] = -total / len(y)


def mu_law(x, mu=255):
    return np.sign(x) * np.log1p(mu * np.abs(x)) / math.log1p(mu)


def _mu_law(T, x, out):
    for i in range(len(out)):
        out[i] = math.copysign(math.log1p(T(255) * abs(x[i])), x[i]) / T(math.log(256))


def bicubic(x):
    t = np.abs(x)
    near = 1.5 * t**3 - 2.5 * t**2 + 1
    far = -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2
    return np.where(t < 1, near, np.where(t < 2, far, 0))


def _bicubic(T, x, out):
    for i in range(len(out)):
        t = abs(x[i])
        near = T(1.5) * t * t * t - T(2.5) * t * t + T(1)
        far = T(-0.5) * t * t * t + T(2.5) * t * t - T(4) * t + T(2)
        out[i] = near if t < 1 else far if t < 2 else T(0)


def z_score(x):
    return (x - x.mean()) / x.std()


def _z_score(T, x, out):
    total = squares = 0.0
    for i in range(len(x)):
        total += x[i]
    mean = T(total / len(x))
    for i in range(len(x)):
        squares += (x[i] - mean) * (x[i] - mean)
    std = T(math.sqrt(squares / len(x)))
    for i in range(len(x)):
        out[i] = (x[i] - mean) / std


def squared_distance(a, b):
    return ((a - b) ** 2).sum(axis=-1)


def _squared_distance(T, a, b, out):
    for i in range(len(out)):
        total = T(0)
        for j in range(a.shape[1]):
            total += (a[i, j] - b[i, j]) * (a[i, j] - b[i, j])
        out[i] = total


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _softmax_in_numexpr(x):
    powers = _numexpr("exp(x - top)", "x top")(x, x.max(axis=-1, keepdims=True))
    return _numexpr("powers / total", "powers total")(powers, powers.sum(axis=-1, keepdims=True))


def _softmax(T, x, out):
    for i in range(len(out)):
        top, total = x[i].max(), T(0)
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


def cosine(a, b):
    return (a * b).sum(axis=-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))


def _cosine_in_numexpr(a, b):
    ab, aa, bb = (_numexpr("a * b", "a b")(*pair).sum(-1) for pair in ((a, b), (a, a), (b, b)))
    return ab / np.sqrt(aa * bb)


def _cosine(T, a, b, out):
    for i in range(len(out)):
        ab = aa = bb = T(0)
        for j in range(a.shape[1]):
            ab, aa, bb = ab + a[i, j] * b[i, j], aa + a[i, j] * a[i, j], bb + b[i, j] * b[i, j]
        out[i] = ab / math.sqrt(aa * bb)


def magnitude(a, b):
    return np.sqrt(a**2 + b**2)


def _magnitude(T, a, b, out):
    for i in range(len(out)):
        out[i] = math.sqrt(a[i] * a[i] + b[i] * b[i])


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _gelu(T, x, out):
    for i in range(len(out)):
        inner = T(math.sqrt(2 / math.pi)) * (x[i] + T(0.044715) * x[i] * x[i] * x[i])
        out[i] = T(0.5) * x[i] * (T(1) + math.tanh(inner))


def to_linear_light(c):
    return np.where(c <= 0.04045, c / 12.92, ((c + 0.055) / 1.055) ** 2.4)


def _to_linear_light(T, c, out):
    for i in range(len(out)):
        x = c[i]
        out[i] = x / T(12.92) if x <= T(0.04045) else ((x + T(0.055)) / T(1.055)) ** T(2.4)


EXPRESSIONS = {
    "haversine": Expression(
        haversine,
        _numexpr(
            "d * arcsin(sqrt(sin((c - a) * h)**2 + cos(a * k) * cos(c * k) * sin((e - b) * h)**2))",
            "a b c e",
            d=12742,
            k=math.pi / 180,
            h=math.pi / 360,
        ),
        _haversine,
        [(-60, 60)] * 4,
    ),
    "Black-Scholes": Expression(black_scholes, None, _black_scholes, [(50, 150)] * 2 + [(0.2, 3)]),
    "clipped log-loss": Expression(log_loss, _log_loss_in_numexpr, _log_loss, [(0, 1)] * 2),
    "mu-law": Expression(
        mu_law,
        _numexpr("where(x < 0, -1, 1) * log1p(255 * abs(x)) / k", "x", k=math.log(256)),
        _mu_law,
        [(-1, 1)],
    ),
    "piecewise cubic": Expression(
        bicubic,
        _numexpr(
            "where(abs(x) < 1, a * abs(x)**3 - b * x**2 + 1,"
            " where(abs(x) < 2, b * x**2 - c * abs(x)**3 - 4 * abs(x) + 2, 0))",
            "x",
            a=1.5,
            b=2.5,
            c=0.5,
        ),
        _bicubic,
        [(-3, 3)],
    ),
    "z-score": Expression(
        z_score,
        lambda x: _numexpr("(x - m) / s", "x m s")(x, x.mean(), x.std()),
        _z_score,
        [(0, 10)],
    ),
    "squared distance": Expression(
        squared_distance,
        lambda a, b: evaluate("(a - b)**2").sum(axis=-1),
        _squared_distance,
        [(-1, 1)] * 2,
        has_rows=True,
    ),
    "softmax": Expression(softmax, _softmax_in_numexpr, _softmax, [(-5, 5)], has_rows=True),
    "cosine similarity": Expression(
        cosine, _cosine_in_numexpr, _cosine, [(-1, 1)] * 2, has_rows=True
    ),
    "magnitude": Expression(
        magnitude, _numexpr("sqrt(a**2 + b**2)", "a b"), _magnitude, [(-1, 1)] * 2
    ),
    "gelu": Expression(
        gelu,
        _numexpr(
            "h * x * (1 + tanh(k * (x + c * x**3)))",
            "x",
            h=0.5,
            k=math.sqrt(2 / math.pi),
            c=0.044715,
        ),
        _gelu,
        [(-4, 4)],
    ),
    "sRGB to linear": Expression(
        to_linear_light,
        _numexpr(
            "where(c <= t, c / s, ((c + a) / b)**g)",
            "c",
            t=0.04045,
            s=12.92,
            a=0.055,
            b=1.055,
            g=2.4,
        ),
        _to_linear_light,
        [(0, 1)],
    ),
}
