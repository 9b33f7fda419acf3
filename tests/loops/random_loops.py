"""The source of random functions with loops, for the fuzzer.

Only `rough` is given results whose rounding may differ, and nothing reads it. All else is exact.
"""

import random
import re

HELPERS = """
import cmath
import itertools
import math
import numpy as np

GAIN, WORD, LETTER = 0.75, "banana \\u20ac\\U0001f34c", "a"

def blend(x, y, weight=0.25):
    return x * weight + y * GAIN

def limited(x, bound):
    if x > bound:
        return bound
    if x < -bound:
        return -bound
    return x

def divide_both(x, y):
    return x // y, x % y

def steps_to_one(n):
    count = 0
    while n > 1 and count < 20:
        n = 3 * n + 1 if n % 2 else n // 2
        count += 1
    return count

def padded(x):
    out = np.zeros(len(x))
    out[1:] = x[:-1]
    return out

def swap(x, p, q):
    x[p], x[q] = x[q], x[p]

def bump(x, p, amount):
    for r in range(2):
        x[p + r] += amount
    return x[p]
"""

PARAMETERS = "a", "b", "idx", "M", "N", "n", "x", "o"
INITIAL = {"i": 0, "j": 0, "k": 1, "m": "n", "s": 0, "t": "x", "z": 0.5j, "rough": 0.0}
INITIAL |= {"u": "a * 1", "v": "b[::-1]", "W": "N.copy()"}

# In these, a capital word in braces stands for a random expression of that sort.
EXPRESSIONS = {
    "INDEX": [
        *("i", "i", "i", "i", "j", "j", "j", "i - 1", "-1", "0", "idx[i]", "k % n", "-i"),
        *("(i + j) % n", "(i + 1) % n", "n - 1 - i", "i + 1", "len(a) - 1 - j", "abs(k) % n + j"),
    ],
    "INT": [
        ["i", "j", "k", "m", "n", "1", "2", "3", "-2", "idx[{INDEX}]", "len(u)", "M.shape[1]"],
        *("({INT} + {INT})", "({INT} - {INT})", "({INT} * {INT})", "({INT} // {DIVISOR})"),
        *("({INT} % {DIVISOR})", "({INT} & {INT})", "({INT} ^ {INT})", "({INT} | {INT})"),
        *("({INT} << j)", "({INT} >> 1)", "({INT} ** 2)", "(2 ** i)", "abs({INT})", "(-{INT})"),
        *("(~{INT})", "min({INT}, {INT})", "max({INT}, {INT})", "int({NUMBER})", "round({NUMBER})"),
        *(
            "(k * 3037000493)",
            "((k * 2**61 + {INT}) & {INT})",
            "(((m << 61) ^ {INT}) % 256)",
            "((k * 2**62 - {INT}) % 7)",
            "(k + 2**62)",
            "math.floor({NUMBER})",
            "steps_to_one({INT})",
        ),
        *("idx[:i].sum()", "np.argmax({VECTOR})", "np.count_nonzero({MASK})", "{MASK}.sum()"),
        *(
            "(3, 1, 2)[{INT} % 3]",
            "np.int32({INT})",
            "({INT} + {TEST})",
            "idx.min()",
            "o.count",
            "b'abcdefgh'[{INT}]",
        ),
        *("math.gcd({INT}, 12)", "np.searchsorted(np.sort(a), {NUMBER})", "o.dice.randint(0, i)"),
        *("o.rng.integers(n)", "o.legacy.randint(-1, high={INT})", "(idx ** 5)[i]"),
        *(
            "sum(q * {INT} for q in range(i) if q != j)",
            "ord(WORD[{INT}])",
            "pow({INT}, i, 7)",
            "len(WORD)",
        ),
    ],
    "DIVISOR": ["3", "3", "7", "-2", "n", "(i + 1)", "(j - 1)", "idx[i]"],
    "NUMBER": [
        ["s", "t", "x", "0.5", "-1.5", "i", "k", "a[{INDEX}]", "b[{INDEX}]", "M[{INDEX}, {INDEX}]"],
        *("({NUMBER} + {NUMBER})", "({NUMBER} - {NUMBER})", "({NUMBER} * {NUMBER})", "{INT}"),
        *("({NUMBER} / {DIVISOR})", "({NUMBER} / {NUMBER})", "({NUMBER} % 1.5)", "u[{INDEX}]"),
        *("({NUMBER} // {DIVISOR})", "abs({NUMBER})", "(-{NUMBER})", "float({NUMBER})", "o.rate"),
        *("(float({NUMBER}) ** 2)", "(abs(float({NUMBER})) ** 1.5)", "min({NUMBER}, {NUMBER})"),
        *("max({NUMBER}, 0)", "({NUMBER} if {TEST} else {NUMBER})", "({NUMBER} or {NUMBER})"),
        *("math.sqrt(abs({NUMBER}))", "math.sin({NUMBER})", "math.log({NUMBER})", "N[i][j]"),
        *("math.hypot({NUMBER}, {NUMBER})", "round({NUMBER}, j)", "cmath.exp(z * {NUMBER}).imag"),
        *("math.hypot({NUMBER}, 1)", "np.sqrt(abs({NUMBER} * 1.0))", "np.float32({NUMBER})"),
        *(
            "blend({NUMBER}, {NUMBER})",
            "limited({NUMBER}, 2)",
            "({VECTOR}.max() + 0)",
            "z.real",
            "sum({VECTOR})",
        ),
        *(
            "(np.min({MATRIX}) + 0)",
            "(np.maximum({NUMBER}, 1) + 0)",
            "o.scaled({NUMBER})",
            "abs(z)",
        ),
        *("({NUMBER} % {DIVISOR})", "o.rng.normal({NUMBER})", "o.legacy.rand()", "o.dice.random()"),
        *("(np.median({VECTOR}) + 0)", "sum([a[i] * {NUMBER} for i in range(i)])"),
        *("sum(p * q for p in b[:i] for q in (1, {NUMBER}))", "o.rng.choice({VECTOR})"),
    ],
    "TEST": [
        ["i % 2", "i > j", "s < t", "a[{INDEX}] > 0", "i == 3", "k"],
        *("({NUMBER} < {NUMBER})", "({INT} == {INT})", "({NUMBER} >= {INT})", "(not {TEST})"),
        *("({TEST} and {TEST})", "({TEST} or {TEST})", "(0 <= {INT} < n)", "{MASK}.any()"),
        *("np.all({MASK})", "math.isnan({NUMBER})", "({NUMBER} in (1, 0.5, k))"),
        *("((i, {NUMBER}) != (j, s))", "np.allclose({VECTOR}, {VECTOR}, atol=5)"),
        *("np.array_equal({VECTOR}, a)", "(o.dice.random() < {NUMBER})"),
        *("(WORD[i] == WORD[{INDEX}])", "(WORD[j] != LETTER)", "('b' < WORD[{INDEX}] <= WORD)"),
        "(WORD[{INDEX}] not in 'an')",
    ],
    "VECTOR": [
        ["a", "b", "u", "v", "M[{INDEX}]", "M[:, {INDEX}]", "N[{INDEX}, :]", "a[::-1]", "idx"],
        *("({VECTOR} + {VECTOR})", "({VECTOR} - {VECTOR})", "({VECTOR} * {NUMBER})", "(-{VECTOR})"),
        *("({NUMBER} - {VECTOR})", "({VECTOR} / 2)", "({VECTOR} // 2)", "np.abs({VECTOR})"),
        *("np.where({MASK}, {VECTOR}, {NUMBER})", "(np.minimum({VECTOR}, {VECTOR}) + 0)"),
        *("{VECTOR}[idx]", "{VECTOR}.copy()", "np.cumsum({VECTOR})", "np.roll({VECTOR}, {INT})"),
        *("({MATRIX}.max(axis=0) + 0)", "({MATRIX} > 0).sum(axis=1)", "blend({VECTOR}, {VECTOR})"),
        *(
            "padded({VECTOR})",
            "np.zeros(n)",
            "np.diag({MATRIX})",
            "{MATRIX}.flatten()[:n]",
            "np.arange(n)",
            "np.full(n, 2.5)",
            "M[idx, i]",
        ),
        *("{VECTOR}.astype(np.int32)", "(np.clip({VECTOR}, 0, 2) + 0)", "({VECTOR} ** 2)"),
        *("np.concatenate((a[i:], b[:i]))", "{MATRIX}.argmin(axis=0)", "np.ones_like({VECTOR})"),
        *(
            "(np.sort({VECTOR}) + 0)",
            "np.argsort({VECTOR})",
            "o.rng.random(n)",
            "o.legacy.randn(n)",
        ),
        *("np.gradient({VECTOR}, {NUMBER})", "np.append({VECTOR}, {NUMBER})[1:]"),
        *("np.pad({VECTOR}, j, 'wrap')[:n]", "np.append(a[i:], {VECTOR}[:i])"),
        *("np.bincount(idx % n, minlength=n)", "np.bincount(abs(idx), {VECTOR}, {INT} % 9)"),
        *("np.hstack([a[i:], b[:i]])", "np.linalg.solve({MATRIX} + 9 * np.eye(n), {VECTOR})"),
    ],
    "MASK": [
        "({VECTOR} > 0)",
        "({VECTOR} < {NUMBER})",
        "((a > 0) & (b != {VECTOR}))",
        "np.isclose({VECTOR}, {NUMBER}, rtol=0.5)",
    ],
    "MATRIX": [
        ["M", "N", "W", "M.T", "N[::-1]"],
        *("({MATRIX} + {MATRIX})", "({MATRIX} * {VECTOR})", "({MATRIX} - {VECTOR}[:, None])"),
        *("({MATRIX} * {NUMBER})", "np.outer({VECTOR}, {VECTOR})", "{MATRIX}[idx]", "M[:, idx]"),
        *("np.roll({MATRIX}, 1, axis=1)", "{MATRIX}.copy()", "np.zeros_like({MATRIX})"),
        *("(M - N[:, i : i + 1])", "np.cumsum({MATRIX}, axis=0)", "np.eye(n)", "np.diag({VECTOR})"),
        *("np.triu({MATRIX}, {INT})", "np.tril({MATRIX})", "np.subtract.outer({VECTOR}, b)"),
        *("np.vstack((M[i:], N[:i]))", "o.rng.uniform(size=(n, n))"),
        *("np.gradient({MATRIX})[1]", "np.gradient({MATRIX}, 0.5, axis=0)"),
        *("np.pad({MATRIX}, 1)[2:, :n]", "np.pad({MATRIX}, j, mode='edge')[:n, -n:]"),
        *("np.roll({MATRIX}, ({INT}, 1), axis=(1, 0))", "np.roll({MATRIX}, i, (0, -1))"),
    ],
    "SLICE": [
        ":i",
        "i:",
        "1:",
        ":-1",
        "j:i",
        "::2",
        "i::-1",
        "-i:",
        "{INT}:{INT}",
        "::-2",
        "::j + 1",
    ],
    "ROUGH": [
        "np.average(np.abs(a * 1.0), weights=np.abs({VECTOR} * 1.0))",
        "(np.abs({VECTOR} * 1.0) ** 1.5)[j]",
        *("np.abs({VECTOR} * 1.0).sum()", "np.abs({MATRIX} * 1.0).mean()", "np.exp(-abs(x * i))"),
        *("np.abs(a * 1.0) @ np.abs({VECTOR})", "(np.abs(M * 1.0) @ np.abs({VECTOR}))[i]"),
        *("(np.abs(M * 1.0) @ np.abs({MATRIX}))[i, j]", "np.linalg.norm(a[{SLICE}])"),
        *("np.tanh(np.abs({VECTOR} * 1.0))[j]", "np.abs({MATRIX} * 1.0).sum(axis=0)[i]"),
        *("np.abs(a * (1 + 2j) + z)[i]", "(np.abs({VECTOR}) @ np.abs(N * 1.0))[j]"),
    ],
    "OP": ["+=", "+=", "-=", "*="],
    "TARGET": ["a", "a", "b", "u", "v"],
}

STATEMENTS = [
    *("np.fill_diagonal(W, {NUMBER})", "W = np.pad({MATRIX}, {INT}, 'wrap')"),
    *("o.log.append(WORD[{INDEX}])", "late = WORD[i]\nk += late == 'a'", "v = np.bincount(idx)"),
    *("o.log.append(u)", "u = u + {VECTOR}\no.log.append(u)\nu[i] = {NUMBER}\no.log.append(u[1:])"),
    *(
        "W = np.column_stack((a, {VECTOR}))",
        "v = np.flatnonzero({MASK})",
        "a[i + 1] += o.rng.random()",
    ),
    *("a[b > 0] = {VECTOR}[b > 0]", "v = {MATRIX}[{MATRIX} > 0]", "M[{MASK}] = {NUMBER}"),
    *("W[M > 0] = W[M > 0] * 2 + N[M > 0]", "s = i and o.dice.random() or o.legacy.rand()"),
    *(
        "k = {INT}",
        "m = {INT}",
        "k {OP} {INT}",
        "k, m = m, {INT}",
        "o.log.append(({NUMBER}, {VECTOR} * 2))",
        "if {TEST}:\n    o.log.extend([k])",
        "u[:3] = np.cross(a[:3] * 1.0, a[-3:] * 1.0)",
        "k, m = divide_both(k, {DIVISOR})",
    ),
    *("s = {NUMBER}", "t = {NUMBER}", "s {OP} {NUMBER}", "s += a[i]", "s, t = t, s + {NUMBER}"),
    *(
        "s = t = {NUMBER}",
        "if {TEST}:\n    k += m\nelse:\n    s = s - k",
        "a[i] = a[i - 1] + {NUMBER}",
        "b[j] = b[j - 1] * 2\na[j] = {NUMBER}",
        "z = z * z + {NUMBER}",
        "z = complex({NUMBER}, 1) / (z - 2)",
    ),
    *("{TARGET}[{INDEX}] = {NUMBER}", "{TARGET}[{INDEX}] {OP} {NUMBER}", "idx[i] = {INT} % n"),
    *("M[{INDEX}, {INDEX}] = {NUMBER}", "W[i][j] {OP} {NUMBER}", "a[i], b[j] = b[j], {NUMBER}"),
    *("u = {VECTOR}", "v = {VECTOR}", "u, v = v, u", "W = {MATRIX}", "{TARGET} {OP} {VECTOR}"),
    *("w = {VECTOR} * 2\nu = w + w * {NUMBER}", "w = a + b\ny = w - {VECTOR}\nb[:] = y"),
    *("{TARGET}[:] = {VECTOR}", "{TARGET}[{SLICE}] = {NUMBER}", "a[1:] {OP} {VECTOR}[:-1]"),
    *("a[i:] = {VECTOR}[: n - i]", "b[{SLICE}] = {VECTOR}[{SLICE}]", "v = u[{SLICE}]"),
    *(
        "M[{INDEX}] = {VECTOR}",
        "M[:, {INDEX}] {OP} {VECTOR}",
        "W {OP} {MATRIX}",
        "N[...] = {MATRIX}",
    ),
    *("M[1:-1, 1:-1] = {MATRIX}[2:, 1:-1] + N[1:-1, :-2]", "M[[i, j]] = 1", "s, t = a[:2]"),
    *("{TARGET}[{MASK}] = {NUMBER}", "a[a > 0] {OP} 2", "v = {VECTOR}[{MASK}]", "M[M < 0] = i"),
    *("{TARGET}[idx] = {VECTOR}", "a[idx] += 1", "np.add.at(a, idx, a[::-1])", "M[idx] = N"),
    *("np.add(a, {VECTOR}, out=b)", "u.fill({NUMBER})", "u[:3] = np.array([s, {NUMBER}, 1.0])"),
    *(
        "swap({TARGET}, {INDEX}, {INDEX})",
        "s = bump(a, {INDEX}, {NUMBER})",
        "o.field {OP} {VECTOR}",
    ),
    *(
        "rough += {ROUGH}",
        "rough += {ROUGH}",
        "late = {NUMBER}",
        "if i > 1:\n    t = late\nlate = s",
    ),
    *("if {TEST}:\n    s = None\nif s is None:\n    s = 1", "assert {TEST} or i < 4, 'no'"),
    *(
        "if {TEST}:\n    o.log.append(s)",
        "o.rate {OP} {NUMBER}",
        "o.count = {INT}",
        "o.field = {VECTOR}",
    ),
]
JUMPS = ["break", "continue", "break", "continue", "return s, u", "raise ValueError(f'at {{i}}')"]
HEADS = [
    *["for {name} in range(n):"] * 5,
    *("for {name} in range(1, n - 1):", "for {name} in range(n - 1, -1, -1):"),
    *("for {name} in range(i):", "for {name} in range(n + 1):", "for {name} in range(j, n, 2):"),
    *(
        "for {name} in reversed(range(n)):",
        "for {name} in range(0, n, n // 2):",
        "for {name} in idx:",
        "for {name} in b'\\0\\2\\1':",
    ),
    *("for {name} in range(1, n, 3):", "for {name} in range(n, 0, -2):"),
    *("for {name}, t in enumerate(a):", "for {name}, (s, t) in enumerate(zip(a, reversed(b))):"),
    *("for {name}, v in enumerate(M):", "for {name}, t in ((0, 1.5), (1, 2), (-1, 0.5)):"),
    *("for {name}, m in np.ndindex(M.shape):", "for m, k, {name} in np.ndindex(2, n - 2, 3):"),
    "for k, {name} in itertools.product(range(n, 0, -3), range(1, n)):",
    "for {name}, late in enumerate(WORD):",
    "count_{name} = 0\nwhile count_{name} < n:\n    {name} = count_{name}\n    count_{name} += 1",
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def filled(self, template, depth=2):
        """A template, with an expression at each place for one."""
        writer = self

        class Sorts(dict):
            def __missing__(self, sort):
                return writer.expression(sort, depth)

        return template.format_map(Sorts())

    def expression(self, sort, depth):
        first, *others = choices = EXPRESSIONS[sort]
        if isinstance(first, list):
            choices = first if depth <= 0 or self.random.random() < 0.45 else others
        return self.filled(self.random.choice(choices), depth - 1)

    def loop(self, name):
        head = self.random.choice(HEADS).format(name=name)
        lines = [head, indented(self.block(name, self.random.choice([1, 1, 2, 2, 3])))]
        if self.random.random() < 0.1:
            lines += ["else:", indented(self.filled(self.random.choice(STATEMENTS)))]
        return "\n".join(lines)

    def block(self, name, count):
        return "\n".join(self.statement(name) for _ in range(count))

    def statement(self, name):
        chance = self.random.random()
        if chance < 0.12 and name == "i":
            return self.loop("j")
        if chance < 0.2:
            return self.filled(f"if {{TEST}}:\n    {self.random.choice(JUMPS)}")
        if chance < 0.3:
            lines = [self.filled("if {TEST}:"), indented(self.block(name, 1))]
            if chance < 0.26:
                lines += ["else:", indented(self.block(name, 1))]
            return "\n".join(lines)
        return self.filled(self.random.choice(STATEMENTS))

    def function(self):
        """A function that is compiled whole; or one with a `try`, whose loop is compiled alone."""
        loop = self.loop("i")
        words = set(re.findall(r"\w+", loop))
        start = "".join(f"{x} = {value}\n" for x, value in INITIAL.items() if x in words)
        shown = [x for x in ("rough", "late", *"ijkmstzuvW") if x in words]
        shown = [x for x in shown if self.random.random() < (0.4 if x == "late" else 0.8)]
        if self.random.random() < 0.45:
            body = f"{loop}\nreturn ({''.join(f'{x}, ' for x in shown)})"
        else:
            body = f"try:\n{indented(loop)}\nexcept Exception as error:\n"
            body += "    o.log.append(described(error))\n"
            body += f"return dict({', '.join(f'{x}={x}' for x in shown)})"
        used = [x for x in PARAMETERS if re.search(rf"\b{x}\b", start + body)]
        return f"def f({', '.join(used)}):\n{indented(start + body)}\n"


def indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


def source(seed):
    """A module that defines `f`."""
    return HELPERS + "\n" + Writer(seed).function()
