"""Random functions, as source code, whose fused form must give what the plain one does."""

import contextlib
import linecache
import random

import numpy as np
import pytest
from helpers import FLOATS, HAS_SIMD, assert_same, wide

import ukernel as uk
from ukernel.core import dtypes

pytestmark = pytest.mark.usefixtures("tracing_all")

DTYPES = [*FLOATS, "float32", "float64", *dtypes.INTEGERS, "bool"]
NUMBERS = (
    *("0", "1", "2", "3", "-1", "7", "100", "255", "-300", "70000", "True"),
    *("0.5", "-0.0", "0.1", "2.5", "-1e-3", "1e30", "np.inf", "np.nan", "(1 - 0.9999)"),
    *("np.float32(0.3)", "np.float64(1.7)", "np.int8(-3)", "np.uint16(9)", "np.array(2.5, 'e')"),
)
# Which of two equal zeros is the lower depends on NumPy's build, so `+ False` takes the sign off.
EXACT = (
    *(f"{{a}} {symbol} {{b}}" for symbol in "+ - * / // % & | ^ << >> < <= > >= == !=".split()),  # noqa: SIM905
    *("{b} - {a}", "{b} / {a}", "{b} // {a}", "{b} % {a}", "{b} << {a}", "{b} >= {a}"),
    *("-{a}", "+{a}", "~{a}", "abs({a})", "{a} ** 2", "({a} * 0.5) ** -1", "divmod({a}, {b})[1]"),
    *(f"np.{name}({{a}})" for name in ("sqrt", "square", "sign", "floor", "ceil", "trunc", "rint")),
    *(f"np.{name}({{a}})" for name in ("isnan", "isinf", "isfinite", "logical_not", "fabs")),
    *(f"np.{name}({{a}}, {{b}}) + False" for name in ("minimum", "maximum")),
    *(f"np.{name}({{a}}, {{b}})" for name in ("logical_and", "logical_or", "logical_xor")),
    *("np.clip({a}, {b}, {c}) + False", "{a}.clip(max={b}) + False", "np.fmod({a}, {b})"),
    *("np.where({a} > {b}, {a}, {c})", "np.where({a}, {b}, {c})", "np.copysign({a}, x)"),
    *("np.round({a})", "{a}.round(1)", "np.radians({a})", "np.degrees({a})", "np.zeros_like({a})"),
    *("defined({a}).astype('{dtype}')", "{a}.astype('float32')", "{a}.astype(bool)"),
    *("np.nextafter({a}, {b})", "np.modf({a})[1]", "np.gcd({a}, {b})", "np.heaviside({a}, {b})"),
    *("uk.add({a}, {b})", "uk.multiply({a}, {b})", "uk.cast({a}, '{dtype}')", "uk.abs({a})"),
    *("in_place({a}, {b})", "{a}.max(-1, keepdims=True) + False", "np.min({a}) + False"),
    *("({a} > 0).sum(-1, keepdims=True)", "({a} > 0).mean()", "{a}.any(-1)", "{a}.all()"),
)
SHAPES = (
    ((70,), (70,), ()),
    ((5, 37), (37,), (5, 1)),
    ((19, 19), (19, 19), (19,)),
    ((2, 40, 3), (3,), (2, 1, 1)),
    ((130, 140), (130, 1), (130, 140)),
    ((0, 4), (4,), (1,)),
)


def defined(x):
    """Values for which NumPy defines every conversion."""
    return np.where((x > 0) & (x < 100), x, np.zeros_like(x)) if x.dtype.kind in "fV" else x


def in_place(a, b):
    result = alias = a.copy()
    result += b
    result *= a
    return alias


def data(generator, name, shape):
    dtype = dtypes.resolve(name)
    if name in FLOATS:
        special = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 255, 1e-6, 6e4, np.inf, -np.inf, np.nan]
        usual = generator.normal(0, 10, shape)
    elif name == "bool":
        special, usual = [True], generator.random(shape) < 0.4
    else:
        low, high = dtypes.limits(name)
        special = np.array([0, 1, 2, 3, 8, 31, 64, low, high, high // 3, max(low, -1)], dtype)
        usual = generator.integers(max(low, -100), 100, shape).astype(dtype)
    values = np.where(generator.random(shape) < 0.3, generator.choice(special, shape), usual)
    values = values.astype(dtype)
    return np.asfortranarray(values) if values.ndim > 1 and generator.random() < 0.3 else values


def random_function(seed):
    """Its source, the function, and arguments. A step that NumPy refuses is drawn again."""
    pick, generator = random.Random(seed), np.random.default_rng(seed)
    names = pick.choices(DTYPES, k=2)
    arguments = [data(generator, pick.choice(names), shape) for shape in pick.choice(SHAPES)]
    scope = {"np": np, "uk": uk, "defined": defined, "in_place": in_place}
    values, lines = dict(zip("xyz", arguments, strict=True)), []
    while len(lines) < 8:
        arrays = [*values, *list(values)[-2:]]
        b, c = (pick.choice(pick.choice([arrays, NUMBERS])) for _ in "bc")
        code = pick.choice(EXACT).format(a=pick.choice(arrays), b=b, c=c, dtype=pick.choice(DTYPES))
        try:
            value = eval(code, scope | values)
        except (TypeError, ValueError, OverflowError):
            continue
        # The operators' own treatment of a NumPy scalar depends on its value.
        if not (
            "uk." in code and any(isinstance(values.get(x), np.generic) for x in code_names(code))
        ):
            lines.append(f"    v{len(lines)} = {code}")
            values[f"v{len(lines) - 1}"] = value
    unused = [f"v{k}" for k in range(8) if f"v{k}" not in "".join(lines[k + 1 :])]
    results = unused if seed % 3 else unused[-1:]
    source = "\n".join(["def f(x, y, z):", *lines, f"    return {', '.join(results)},"])
    define(source, scope)
    return source, scope["f"], arguments


def define(source, scope):
    """As a notebook does, so that the source can be found."""
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)


def code_names(code):
    return compile(code, "", "eval").co_names


@np.errstate(all="ignore")
def check_exact(seed):
    with np.errstate(all="ignore"):
        source, function, arguments = random_function(seed)
        expected = function(*arguments)
    fused = uk.fuse(function)
    chosen = fused.explain(*arguments).chosen
    ways = {
        "call": lambda: fused(*arguments),
        "reference": lambda: fused(*arguments, kernel="reference"),
    }
    for way, run in ways.items():
        for given, wanted in zip(run(), expected, strict=True):
            label = f"{way}, on {[(x.dtype.name, x.shape) for x in arguments]}:\n{source}\n"
            assert_same(np.asarray(given), np.asarray(wanted), label)
    return chosen


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
def test_exact_steps_give_numpys_bits(first):
    rows = {check_exact(seed) for seed in range(first, first + (400 if first else 30))}
    assert any("fused" in row for row in rows) == HAS_SIMD


QUICK = ("float32", "float16", "int8", "uint32", "bool")


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in sorted({*DTYPES})],
)
@np.errstate(all="ignore")
def test_each_step_is_vector_code_with_numpys_bits(dtype):
    generator = np.random.default_rng(0)
    arguments = {name: data(generator, dtype, (400,)) for name in "xyz"}
    scope, codes = {"np": np, "defined": defined, "in_place": in_place}, []
    left_out = ("uk.", "nextafter", "modf", "gcd", "heaviside", "fmod")
    for template in (each for each in EXACT if not any(name in each for name in left_out)):
        code = template.format(a="x", b="y", c="z", dtype="int16")
        with contextlib.suppress(TypeError):
            eval(code, scope | arguments)
            codes.append(code)
    for some in (codes[::2], codes[1::2]):  # one loop takes only so many outputs
        function = eval(f"lambda x, y, z: ({', '.join(some)})", scope)
        kernel = uk.fuse(function).configure(**arguments)
        assert (kernel.backend == "simd") == HAS_SIMD
        results = zip(some, kernel.run(*arguments.values()), function(**arguments), strict=True)
        for code, given, wanted in results:
            assert_same(np.asarray(given), np.asarray(wanted), code)


STAGED = {
    "rows": lambda x, y: (x - (x * y).sum(-1, keepdims=True), (x + y).max(-1) * 2),
    "all": lambda x, y: (x * (x + y).sum(), y - y.min(keepdims=True)),
    "alone": lambda x, y: (np.gcd(x, 6) * y - np.gcd(x, y).sum(-1, keepdims=True), np.gcd(y, 4)),
}


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.medium
def test_any_sizes_may_follow_any_others(name):
    """How a chain is cut depends on its sizes, and what is remembered of that must not mislead."""
    pick, generator, function = random.Random(0), np.random.default_rng(0), STAGED[name]
    with uk.use(threads=2):
        fused = uk.fuse(function)
        kernel = fused.configure(*[uk.TensorInfo((None, None), "int32")] * 2)
        for _ in range(12):
            full = pick.choice([(5, 5), (40, 3), (300, 400), (2, 70_000)])
            shapes = [[pick.choice([n, n, 1]) for n in full] for _ in "xy"]
            x, y = (generator.integers(-99, 99, shape, np.int32) for shape in shapes)
            for run in (fused, fused, kernel.run):
                for given, wanted in zip(run(x, y), function(x, y), strict=True):
                    assert_same(given, wanted, f"{shapes}")


INEXACT = (
    *(f"np.{name}({{a}})" for name in ("sin", "cos", "tanh", "arctan")),
    *(f"np.{name}(abs({{a}}) + 0.5)" for name in ("log", "log2", "log10", "log1p")),
    *("np.exp(-abs({a}))", "np.expm1(-abs({a}))", "uk.sigmoid({a})", "uk.softmax({a} + x)"),
    *("np.tanh({a}) ** 3", "np.tanh({a}) ** 4", "(abs({a}) + 1) ** 0.3", "1.2 ** np.cos({a})"),
    *("{a} * np.sin({b})", "{a} - {b}", "{a} / (1 + {b} * {b})", "np.hypot({a}, {b})"),
    *(f"({{a}} + x).{name}(-1, keepdims=True)" for name in ("mean", "var", "std", "max")),
    *(f"np.{name}({{a}} + x)" for name in ("mean", "var", "std", "min")),
    *("({a} * x).sum(axis=-1, keepdims=True) / x.shape[-1]", "np.sum({a} + x) / x.size"),
    "uk.mean({a} + x, -1, keepdims=True)",
)


def check_inexact(seed):
    pick, generator = random.Random(seed), np.random.default_rng(seed)
    dtype, shapes = pick.choice(["float32", "float64"]), pick.choice(SHAPES[:-1])
    arguments = [np.asarray(generator.normal(0, 1, shape), dtype) for shape in shapes]
    names, lines = ["x", "y", "z + x"], []
    for k in range(5):
        code = pick.choice(INEXACT).format(a=f"({names[-1]})", b=f"({pick.choice(names)})")
        lines.append(f"    v{k} = {code}")
        names.append(f"v{k}")
    source = "\n".join(["def f(x, y, z):", *lines, "    return v4, (v3 + x).mean(-1)"])
    define(source, scope := {"np": np, "uk": uk})
    fused, tolerance = uk.fuse(scope["f"]), 300 * np.finfo(dtype).eps
    for given, wanted in zip(fused(*arguments), scope["f"](*arguments), strict=True):
        assert (given.dtype, given.shape) == (wanted.dtype, wanted.shape), source
        np.testing.assert_allclose(wide(given), wide(wanted), tolerance, tolerance, err_msg=source)
    return fused.explain(*arguments).chosen


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.medium
def test_functions_and_sums_are_close_to_numpys(first):
    rows = {check_inexact(seed) for seed in range(first, first + (100 if first else 8))}
    assert any("fused_stages" in row for row in rows) == HAS_SIMD
