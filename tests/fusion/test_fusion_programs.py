"""Random programs, which must do the same fused as plain: to results, arguments and globals."""

import importlib.util
import itertools
import os
import random
import textwrap
import warnings
import weakref

import numpy as np
import pytest

import ukernel as uk
from ukernel.fusion.arrays import control, costs, guards, joins
from ukernel.fusion.arrays.materializing import Materializer
from ukernel.fusion.arrays.proxies import Proxy

SIDE = 6  # arrays are square, so that transposes and reductions fit anywhere
PRELUDE = """
import functools
import numpy as np

G = np.arange(36.0).reshape(6, 6) % 7
TABLE = np.arange(5.0) * 3
ESCAPED = []

class Box:
    def __init__(self):
        self.held, self.__secret = None, 2
    def scaled(self, x):
        return x * self.__secret
    @property
    def bumped(self):
        G[0] += 1
        return 3

def helper(x, k=2, *rest, **more):
    return x * k + sum(rest) + more.get("plus", 0)

def writer(x):
    G[1:3] -= 1
    return x + G

def descend(x, depth):
    return descend(x + 1, depth - 1) - 1 if depth else x

partly = functools.partial(helper, k=3)

def stream(n):
    for k in range(n):
        G[k] += 1
        yield k
"""
# Each gives a square array from {a}, {b} and {c}. All are exact on whole numbers.
SQUARES = """
    {a} + {b} | {a} - {b} | {a} * 2 | {a} * n | n - {a} | -{a} | abs({a}) | {a} % 5 | {a} // 2
    {a} * ({b} > 2) | np.maximum({a}, {b}) | np.where({a} > {b}, {a}, {c}) | np.clip({a}, 1, 9)
    {a}.T | {a}[::-1] | {a}[:, ::-1] | np.swapaxes({a}, 0, 1) | {a}[...] | {a} | G | G.T
    np.asarray({a}) | np.array({a}) | {a}.copy() | np.copy({a}) | np.ascontiguousarray({a})
    {a}.astype("float64") | {a}.astype("int64", copy=False) | np.zeros_like({a}) | +{a}
    np.asarray({a}, dtype=float) | np.full_like({a}, n) | {a}.reshape(6, 6) | {a}[None][0]
    {a} + {b}[2] | {a} - {b}[:, 1:2] | {a} * {b}[3, 4] % 9 | {a}[:, None, 0] + {b}[None, 1]
    {a} - {b}.sum(0) | {a} + {b}.max(axis=1, keepdims=True) | {a} - {b}.min() | {a} + {b}.sum()
    {a} + {b}.argmax(0) | {a} + np.ptp({b}, axis=1)[:, None] | {a} * ({b} > 3).any(1)
    ({a}[:, None] - {b}[None]).max(-1) | abs({a}[:, :, None] - {b}[:, None, :3]).sum(2)
    ({a}[:, None, :2] * {b}[None, :, :2]).sum(-1) % 11 | {a}[:, :3] @ {b}[:3] % 7 | {a} @ {b} % 7
    np.roll({a}, 1, 0) | np.roll({a}, (2, -1), (0, 1)) | np.roll(np.roll({a}, 1, 1), n, 0)
    np.concatenate([{a}[:2], {b}[2:]]) | np.hstack(({a}[:, 3:], {b}[:, :3] * 2))
    np.stack([{a}[k] + k for k in range(6)], axis=1) | np.stack([{a}, {b}], -1).sum(-1)
    np.pad({a}, 1)[2:, :-2] | np.pad({a}, 2, "reflect")[1:7, 4:]
    np.pad({a}[1:], ((1, 0), (0, 0)), "edge")
    np.pad(np.diff({a}, axis=1), ((0, 0), (0, 1)), "wrap") | np.gradient({a} * 2.0, axis=0) // 1
    TABLE[({a} % 5).astype(int)] | TABLE[{a}.astype(int) % 7 - 2] | np.outer({a}[0], {b}[1]) % 5
    G[{a}.astype(int) % 6, {b}.astype(int) % 6] | np.cumsum({a}, axis=1) | np.sort({a}, axis=0)
    np.select([{a} > 4, {b} > 2], [{b}, {c}], 1)
    np.nan_to_num({a} / ({b} % 3), posinf=1, neginf=2) // 1
    {a} + np.nansum(np.where({b} > 3, np.nan, {b}), axis=0) | {a} + np.count_nonzero({b}, axis=1)
    helper({a}) | helper({a}, n, {b}, plus={c}) | writer({a}) | box.scaled({a}) | {a} + box.bumped
    inner({a}) | (lambda v: v + {b})({a}) | sum(x for x in ({a}, {b}))
    sum([{a} * k for k in range(3)])
    {a} if {b}.sum() > 90 else {c} | {a} + float({b}.max()) | {a} + len({b}) + {c}.shape[1]
    {a} + ({a} is {b}) + np.iterable({c})
    {a} + (type({b}) is np.ndarray) + isinstance({c}, np.ndarray)
    [{a}, {b} + 1][n % 2] | dict(k={a} + 1)["k"] | {{"k": {a} - 1}}["k"] | {a} + np.diag({b})
    {a} + {b}[:5] | 2 ** ({a}.astype(int) % 4 - n % 2) | np.add({a}, 1, dtype="float64")
    divmod({a}, 3)[1]
    {a} + {b}[{c} > 1].sum() | {a} - ({b} * 2)[{b} >= 0].size
    {a} + ({b}[{c} != 1] + 1).max()
    (({a} + 1j * {b}) * ({c} - 2j)).real % 7 | np.conj({a} * 1j + {b}).imag | ({a} + 0j).real
    np.einsum("ij,kj->ik", {a} % 3.0, {b} % 3.0) | {a} + ({b} % 3.0) @ ({c}[0] % 2.0)
    {a} + {b}.max() * 2 | {a} + len([1] * ({b} > 2).sum()) | np.roll({a}, np.int64(n), 1)
    {{k: {a} + k for k in range(3)}}[2] | [v - {b} for v in ({a} * 2, {c}) if n][0]
    sum({a} * k + j for k in range(2) for j in (1, n)) | descend({a} + 1, 14) | partly({a})
    sum({a}[k % 6] * G.T[k % 5] for k in range(120)) % 7 + {b}
"""
EXPRESSIONS = [x.strip() for line in SQUARES.strip().splitlines() for x in line.split(" | ")]
WRITES = (
    *("{a} += {b}", "{a} -= {e}", "{a} *= 2", "{a}[1:-1] = ({e})[2:]", "{a}[:, 0] = n"),
    *("{a}[...] = {e}", "{a}[1:] += {a}[:-1] + 1", "{a}[{b} > 3] = 0", "{a}[{b} > 3] += 1"),
    *(
        "{a}[2, 3] = {b}[0, 0]",
        "np.add({b}, {c}, out={a})",
        "np.subtract({b}, 1, {a}, where={c} > 2)",
    ),
    *(
        "G[:] = {e}",
        "G[2] -= 1",
        "{a}.fill(n)",
        "np.copyto({a}, {b})",
        "{a}[0], {a}[1] = 1, {b}[0] + 1",
    ),
    *("box.held = {e}", "ESCAPED.append({e})", "{e}", "{a}.T[::2] %= 3", "{a}[[0, 2]] = 5"),
    *("m = {b} > 1; {a}[m] = {c}[m] * 2 + {a}[m]", "{a}[{b} > 1] = ({e})[{b} > 1]"),
    *("{b} = {c} + 1; {a}[...] = {b}", "{b} = {e}; G[:] = {b}; G[0] += 1"),
    *("np.median({a}, None, None, True)", "({a} + 1j).imag[0] = 2", "{b} = {a}.real; {b} += 1"),
    *("np.clip({b}, 0, 5, out={a})", "{a}.sort()", "box.held = {b} + 1; box.held += {c}"),
)
BLOCKS = (
    "if {a}.max() > 6:\n{body}\nelse:\n{other}",
    "for k in range(3):\n{body}",
    "for k in range(4):\n    if k == 1:\n        continue\n{body}\nelse:\n{other}",
    "{i} = 0\nwhile ({i} := {i} + 1) < 2 + n:\n{body}\n"
    "    if {i} > 3:\n        break\nelse:\n{other}",
    "for v in ({a} + 1, {b} * 2, {c}):\n{body}\n    q = q - v",
    "for k in stream(2):\n{body}",
    "for k, row in enumerate(({a} + 1)[:2]):\n{body}\n    if k:\n        break",
    "try:\n{body}\nexcept Exception:\n{other}",
    "try:\n{body}\nfinally:\n{other}",
    "with np.errstate(all='ignore'):\n{body}",
    "with np.errstate(divide='raise'):\n{body}\n    {a} // ({b} % 3)",
)


def program(pick):
    names = ["x", "y", "z", "p", "q"]

    def filled(template, **more):
        operands = {key: pick.choice(names) for key in "abc"}
        return template.format(**operands, **more)

    def expression():
        text = filled(pick.choice(EXPRESSIONS))
        return f"({text}) + {filled(pick.choice(EXPRESSIONS))}" if pick.random() < 0.2 else text

    def statements(count, depth):
        lines = []
        for chance in (pick.random() for _ in range(count)):
            if chance < 0.55:
                lines.append(f"{pick.choice(names)} = {expression()}")
            elif chance < 0.6:
                lines.append(f"{', '.join(pick.sample(names, 2))} = {expression()}, {expression()}")
            elif chance < 0.85 or depth > 1:
                lines.append(filled(pick.choice(WRITES), e=expression()))
            else:
                body, other = (statements(2 - depth, depth + 1) for _ in range(2))
                lines.append(filled(pick.choice(BLOCKS), body=body, other=other, i="ij"[depth]))
        return textwrap.indent("\n".join(lines), "    ")

    start = "    p, q = x + y, y * 2\n    def inner(v):\n        return v - n\n"
    results = f"{', '.join(pick.sample(names, 2))}, [{expression()}]"
    body = statements(pick.randint(2, 8), 0)
    return f"{PRELUDE}\ndef f(x, y, z, n, box):\n{start}{body}\n    return {results}\n"


def arguments(seed, scale):
    pick, generator = random.Random(seed), np.random.default_rng(seed)
    dtype = pick.choice(["float64", "float64", "int64"])
    memory = generator.integers(0, 9, (3 * SIDE, 2 * SIDE)).astype(dtype) * scale
    shared = [memory[:SIDE, :SIDE], memory[3 : 3 + SIDE, 2 : 2 + SIDE], memory[::3, ::-2].T]
    own = [memory[k : k + SIDE, :SIDE].copy(order) for k, order in enumerate("CCCF")]
    return memory, pick.choices([*shared, *own], k=3)


def outcomes(path, wrap, seed, calls, scale=1):
    """All that each call can be seen to do. `calls` has their n."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function, start = wrap(module.f), module.G.copy()
    for n in calls:
        (memory, given), box, seen = arguments(seed, scale), module.Box(), []
        module.G[:], module.ESCAPED[:] = start, []
        try:
            first, second, (third,) = function(*given, n, box)
            arrays = [first, second, third]
        except Exception as error:
            seen.append(repr(error))
            arrays = []
        arrays += [
            x for x in (*given, memory, module.G, box.held, *module.ESCAPED) if x is not None
        ]
        for x in arrays:
            order = np.argsort(np.abs(x.strides)).tolist()
            seen.append((type(x), x.dtype, order, repr((x + 0).tolist())))
        pairs = itertools.combinations(arrays, 2)
        seen.append([(a is b, np.shares_memory(a, b)) for a, b in pairs])
        yield seen


def vary_the_limits(pick, monkeypatch):
    """Cut graphs at small random sizes, and let loops and graphs fall back at random points."""
    # The squares are deferred and their lines are not, as with large arrays.
    monkeypatch.setattr(costs, "LARGE", 64)
    monkeypatch.setattr(joins, "_BYTES_PER_VIEW", 0)
    monkeypatch.setattr(guards, "MAX_LOAD", pick.choice([20, 50, 90, 150, 1200]))
    monkeypatch.setattr(control, "MAX_LOAD_OF_A_LOOP", pick.choice([0, 60, 240]))
    monkeypatch.setattr(costs, "MAX_KEPT_BYTES", pick.choice([0, 1 << 20]))
    monkeypatch.setattr(costs, "PER_GRAPH", pick.choice([-1e9, -1e9, -1, 20]))
    monkeypatch.setattr(costs, "PER_GUARD", pick.choice([0, 0, 1]))
    monkeypatch.setattr(costs, "LOOP_ALLOWANCE", pick.choice([-1e30, 30, 1e30]))


@pytest.fixture
def launches(monkeypatch, tracing_all):
    """The graphs that have run. Before each step, it checks that no proxy has been forgotten."""
    proxies, found = weakref.WeakValueDictionary(), []
    make, launch, apply = Proxy.__init__, Materializer._launch, guards.Guards.apply

    def made(proxy, *given):
        proxies[id(proxy)] = proxy
        make(proxy, *given)

    def checked(trace, *given):
        known = {id(reference()) for reference in trace.pending}
        for proxy in list(proxies.values()):
            if proxy.trace is trace and proxy.is_pending() and id(proxy) not in known:
                pytest.fail("a live proxy is neither computed nor pending")
        return apply(trace, *given)

    monkeypatch.setattr(Proxy, "__init__", made)
    monkeypatch.setattr(guards.Guards, "apply", checked)
    monkeypatch.setattr(Materializer, "_launch", lambda *given: found.append(1) or launch(*given))
    warnings.simplefilter("ignore")
    return found


# For a longer run, set PROGRAMS to the first seed and their number.
FIRST, COUNT = (int(x) for x in os.environ.get("PROGRAMS", "0 20").split())
SEEDS = [
    *(range(first, first + 20) for first in range(FIRST, FIRST + COUNT, 20)),
    *(pytest.param(range(first, first + 100), marks=pytest.mark.slow) for first in (1000, 1100)),
]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_a_random_program_does_the_same_fused(seeds, tmp_path, monkeypatch, launches):
    for seed in seeds:
        text, path = program(random.Random(seed)), tmp_path / f"program{seed}.py"
        path.write_text(text)
        vary_the_limits(random.Random(seed), monkeypatch)
        plain, fused = (outcomes(path, wrap, seed, (2, 3)) for wrap in (lambda f: f, uk.fuse))
        pairs = itertools.zip_longest(*map(itertools.chain.from_iterable, (fused, plain)))
        for k, pair in enumerate(pairs):
            assert pair[0] == pair[1], f"seed {seed}, item {k}:{text.removeprefix(PRELUDE)}"
    assert len(launches) > len(seeds)


@pytest.mark.medium
@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_a_random_program_repeats_its_own_bits(seeds, tmp_path, monkeypatch, launches):
    """With inexact steps, across a verdict and its next check."""
    for seed in seeds[::3]:
        text = program(random.Random(seed)).replace("x + y, y * 2", "np.exp(x / 9) + y, np.tanh(y)")
        (path := tmp_path / f"program{seed}.py").write_text(text)
        vary_the_limits(random.Random(seed), monkeypatch)
        first, *others = outcomes(path, uk.fuse, seed, [2] * 5, scale=0.7)
        assert all(each == first for each in others), f"seed {seed}:{text.removeprefix(PRELUDE)}"
