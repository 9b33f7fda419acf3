import functools
import math

import mpmath
import numpy as np
import pytest
from helpers import FLOATS, HALF_FLOATS, assert_same, every, kernels, rounded, wide

import ukernel as uk
from ukernel.core.dtypes import INTEGERS, limits
from ukernel.ops.unary import ACTIVATIONS
from ukernel.testing.values import extremes

INF = math.inf
SLOPE = float(np.float32(0.01))

# Each activation as its documentation states it, for a module `m` of mathematical functions.
FORMULAS = {
    "exp": lambda m, x: m.exp(x),
    "expm1": lambda m, x: m.expm1(x),
    "log": lambda m, x: m.log(x) if x > 0 else -INF if x == 0 else math.nan,
    "log1p": lambda m, x: m.log1p(x) if x > -1 else -INF if x == -1 else math.nan,
    "sin": lambda m, x: m.sin(x),
    "cos": lambda m, x: m.cos(x),
    "erf": lambda m, x: m.erf(x),
    "sigmoid": lambda m, x: 1 / (1 + m.exp(-x)),
    "tanh": lambda m, x, alpha=1, beta=1: alpha * m.tanh(beta * x),
    "relu": lambda m, x: max(x, 0),
    "relu6": lambda m, x: min(max(x, 0), 6),
    "clamp": lambda m, x, low, high: min(max(x, low), high),
    "linear": lambda m, x, alpha=1, beta=0: alpha * x + beta,
    "abs": lambda m, x: abs(x),
    "square": lambda m, x: x * x,
    "sqrt": lambda m, x: m.sqrt(x) if x >= 0 else math.nan,
    "leaky_relu": lambda m, x, alpha=SLOPE: x if x > 0 else alpha * x,
    "elu": lambda m, x, alpha=1: x if x >= 0 else alpha * m.expm1(x),
    "softplus": lambda m, x: m.log1p(m.exp(x)),
    "swish": lambda m, x, alpha=1: x / (1 + m.exp(-alpha * x)),
    "hard_swish": lambda m, x: x * min(max(x + 3, 0), 6) / 6,
    "gelu": lambda m, x, approximate="none": (
        x / (1 + m.exp(max(min(-m.sqrt(8 / m.pi) * (x + 0.044715 * x**3), 800), -800)))
        if approximate == "tanh"
        else x * m.erfc(max(min(-x / m.sqrt(2), 100), -100)) / 2
    ),
}

CASES = [
    *((name, {}) for name in FORMULAS if name != "clamp"),
    ("clamp", {"low": -0.3, "high": 2.7}),
    ("tanh", {"alpha": 1.9, "beta": 0.667}),
    ("tanh", {"alpha": -3001, "beta": 1e-4}),
    ("linear", {"alpha": -1.3, "beta": 0.7}),
    ("elu", {"alpha": 1.97}),
    ("gelu", {"approximate": "tanh"}),
    ("swish", {"alpha": -1.702}),
]
cases = pytest.mark.parametrize(("name", "params"), CASES, ids=str)


def real_values(name, params, x, module=math):
    """In float64, or in mpmath where that would overflow on the way."""
    params = {k: v if isinstance(v, str) else float(np.float32(v)) for k, v in params.items()}
    formula = functools.partial(FORMULAS[name], **params)

    def value(number):
        try:
            return float(formula(module, number if module is math else mpmath.mpf(number)))
        except OverflowError:
            return float(formula(mpmath, mpmath.mpf(number)))

    with mpmath.workprec(100):
        return np.array([value(number) for number in wide(x).tolist()])


def test_every_activation_has_a_formula_here():
    assert {op.name for op in ACTIVATIONS} == set(FORMULAS)


@cases
@pytest.mark.parametrize("dtype", HALF_FLOATS)
def test_every_finite_16_bit_input(dtype, name, params):
    x = every(dtype)
    x = x[np.isfinite(wide(x))]
    expected = rounded(real_values(name, params, x), dtype)
    for kernel in kernels(getattr(uk, name), x, **params):
        assert_same(kernel.run(x), expected, kernel.name, signed_zeros=False)


@cases
def test_float32_is_within_its_bound(name, params):
    random = np.random.default_rng(2)
    patterns = np.frombuffer(random.bytes(4000), np.float32)
    x = np.concatenate(
        [patterns, random.normal(0, 3, 2000), random.uniform(-105, 90, 1000)], dtype="f4"
    )
    x = x[np.isfinite(x)]
    real = real_values(name, params, x, mpmath)
    nearest = rounded(real, "float32")
    finite = np.isfinite(nearest)
    ulp = np.maximum(np.ldexp(1.0, np.frexp(real)[1] - 24) * (real != 0), 2.0**-149)
    allowed = ulp * {"exp": 1, "sqrt": 0.5, "square": 0.5}.get(name, 4)
    if name in ("gelu", "swish"):
        allowed = np.maximum(allowed, 2.0**-22 * np.abs(wide(x)))
    for kernel in kernels(getattr(uk, name), x, **params):
        y = kernel.run(x)
        assert (np.abs(y[finite] - real[finite]) <= allowed[finite]).all(), kernel.name
        assert_same(y[~finite], nearest[~finite], kernel.name)


@pytest.mark.parametrize(
    ("name", "params", "below", "above"),
    [
        ("exp", {}, 0, INF),
        ("sigmoid", {}, 0, 1),
        ("tanh", {}, -1, 1),
        ("tanh", {"alpha": 2, "beta": -1e-40}, 2, -2),
        ("tanh", {"beta": 0}, 0, 0),
        ("relu", {}, 0, INF),
        ("relu6", {}, 0, 6),
        ("clamp", {"low": -INF, "high": 2}, -INF, 2),
        ("linear", {"alpha": -2}, INF, -INF),
        ("linear", {"alpha": 0, "beta": 3}, 3, 3),
        ("abs", {}, INF, INF),
        ("square", {}, INF, INF),
        ("sqrt", {}, math.nan, INF),
        ("leaky_relu", {}, -INF, INF),
        ("leaky_relu", {"alpha": 0}, 0, INF),
        ("elu", {"alpha": 2}, -2, INF),
        ("softplus", {}, 0, INF),
        ("swish", {}, 0, INF),
        ("swish", {"alpha": -1}, -INF, 0),
        ("swish", {"alpha": 0}, -INF, INF),
        ("hard_swish", {}, 0, INF),
        ("gelu", {}, 0, INF),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_limits_and_nan(dtype, name, params, below, above):
    x, expected = rounded([-INF, INF, math.nan], dtype), rounded([below, above, math.nan], dtype)
    for kernel in kernels(getattr(uk, name), x, vector=dtype != "float64", **params):
        assert_same(kernel.run(x), expected, kernel.name, signed_zeros=False)


@pytest.mark.parametrize(
    "name", ["tanh", "elu", "swish", "gelu", "hard_swish", "leaky_relu", "sqrt"]
)
def test_zeros_keep_their_sign(name):
    x = np.array([0.0, -0.0], np.float32)
    for kernel in kernels(getattr(uk, name), x):
        assert_same(kernel.run(x), x, kernel.name)


@pytest.mark.parametrize("name", ["relu", "relu6", "clamp", "abs", "square"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_saturate(dtype, name):
    x = every(dtype) if dtype.endswith(("8", "16")) else extremes(np.dtype(dtype))
    params = {"low": -100, "high": 2**24 + 1} if name == "clamp" else {}
    low, high = limits(dtype)
    exact = [FORMULAS[name](math, n, **params) for n in x.tolist()]
    expected = np.array([min(max(n, low), high) for n in exact], dtype)
    for kernel in kernels(getattr(uk, name), x, **params):
        assert_same(kernel.run(x), expected, kernel.name)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_exp_of_wide_types(dtype):
    x = np.array([0.5 + 2j, -30 - 0.25j, 3] if "complex" in dtype else [0.5, -700, 700], dtype)
    expected = [complex(mpmath.exp(number)) for number in x.tolist()]
    y = uk.exp(x)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, expected, rtol=2 * np.finfo(dtype).eps)


def test_parameters_are_float32_except_beside_float64():
    assert uk.linear(np.ones(1), alpha=0.1)[0] == 0.1
    assert uk.linear(np.array([3], "f4"), alpha=0.1, beta=-0.3)[0] == 3 * float(
        np.float32(0.1)
    ) - float(np.float32(0.3))


@pytest.mark.parametrize(
    ("op", "dtype", "params", "cause"),
    [
        (uk.sigmoid, "int8", {}, "given int8"),
        (uk.sigmoid, "complex64", {}, "given complex64"),
        (uk.elu, "float32", {"alpha": math.nan}, "alpha must be a finite"),
        (uk.elu, "float32", {"alpha": 1e39}, "alpha must be a finite float32"),
        (uk.elu, "float32", {"alpha": "1"}, "alpha must be a real number"),
        (uk.elu, "float32", {"alhpa": 1}, "did you mean 'alpha'"),
        (uk.clamp, "float32", {"low": 2, "high": 1}, "low <= high"),
        (uk.clamp, "int8", {"low": 0.5, "high": 1}, "low must be whole"),
    ],
)
def test_refusals(op, dtype, params, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        op(np.ones(3, dtype), **params)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int64", "uint8"])
def test_clamp_with_one_bound_or_none(dtype):
    x = extremes(np.dtype(dtype))
    for bounds in ({"low": 2}, {"low": None, "high": 2}, {}):
        expected = np.clip(x, bounds.get("low"), bounds.get("high")) if bounds else x
        for kernel in kernels(uk.clamp, x, **bounds):
            assert_same(kernel.run(x), expected, kernel.name, signed_zeros=False)
