"""Random loops, fused and plain: `python tests/loops/fuzz_loops.py FIRST_SEED COUNT`.

They must agree in values, types, layouts, aliasing, arguments afterwards, exceptions with their
messages and lines, and variables after a caught exception. Every array lies against a guard page.
"""

import collections
import ctypes
import gc
import linecache
import mmap
import os
import random
import sys
import traceback
import warnings

import numpy as np
import random_loops

import ukernel as uk

DTYPES = ["float64"] * 6 + ["float32", "float32", "int64", "int64", "int32", "uint8"]
DTYPES = DTYPES * 3 + ["bool", "int8", "uint64"]
PAGE = mmap.PAGESIZE
FILE = "<random loop>"


class Settings:
    def __init__(self, field):
        self.field, self.rate, self.count, self.log = field, 0.5, 3, []
        self.rng, self.dice = np.random.default_rng(0), random.Random(0)
        self.legacy = np.random.RandomState(np.random.PCG64(1))

    def scaled(self, x):
        return x * self.rate


class GuardedPages:
    """Pages that lie between pages which cannot be read or written."""

    def __init__(self, count):
        self.memory = mmap.mmap(-1, (2 * count + 1) * PAGE)
        start = np.frombuffer(self.memory, np.uint8).ctypes.data
        for page in range(0, 2 * count + 1, 2) if os.name == "posix" else ():
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + page * PAGE), PAGE, 0) == 0

    def array(self, page, values, at_end):
        offset = (2 * page + 1) * PAGE + (PAGE - values.nbytes if at_end else 0)
        array = np.frombuffer(self.memory, values.dtype, values.size, offset).reshape(values.shape)
        array[...] = values
        return array


def arguments(pages, seed, call):
    """The arguments of a call, and all the memory that they are in. Only sizes vary by the call."""
    pick, data = random.Random(seed), np.random.default_rng([seed, call])
    n = int(data.choice([0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 11])) if call else pick.randint(4, 9)
    usual, owners = pick.choice(DTYPES), []

    def new(shape, values=None):
        dtype = np.dtype(usual if pick.random() < 0.8 else pick.choice(DTYPES))
        if values is None:
            values = data.integers(-20, 20, shape) * (0.37 if dtype.kind == "f" else 1)
            if dtype.kind == "f" and values.size and data.random() < 0.1:
                values.flat[data.integers(values.size)] = data.choice([np.nan, np.inf, -0.0, 1e30])
            values = values.astype(dtype)
        owners.append(pages.array(len(owners), values, at_end=data.random() < 0.6))
        return owners[-1]

    def vector():
        step = pick.choice([1, 1, 1, 1, -1, 2, 3])
        return new(max((n - 1) * abs(step) + 1, 0))[::step]

    def matrix():
        layout = pick.choice(["C", "C", "C", "F", "gaps", "backwards"])
        if layout == "gaps":
            return new((n, 2 * n))[:, 1::2]
        return {"C": np.asarray, "F": np.transpose, "backwards": np.flip}[layout](new((n, n)))

    a, b, first, second = vector(), vector(), matrix(), matrix()
    sharing = pick.random()
    if sharing < 0.07:
        b = a
    elif sharing < 0.2:
        both = new(n + 1)
        a, b = pick.sample([both[1:], both[:-1]], 2)
    elif sharing < 0.26:
        second = pick.choice([first, first.T])
    elif sharing < 0.3 and n:
        b = first[:, -1]
    elif sharing < 0.32:
        b.flags.writeable = False
    elif sharing < 0.34:
        second = np.broadcast_to(b, (n, n))
    beyond = data.random() < 0.1
    indices = new(n, data.integers(-1, n + beyond, n).astype(pick.choice(["int64", "int32"])))
    x = pick.choice([1.25, 1.25, 3, np.float64(0.3), np.float32(2.5), True])
    return (a, b, indices, first, second, n, x, Settings(vector())), owners


def described(error):
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == FILE]
    names = [x.name for x in frames if not x.name.startswith("<")]  # a generator becomes a loop
    # Python 3.11 joins a store to the next load once code is warm, and then names the store's line.
    has_a_line = sys.version_info >= (3, 12) or type(error) is not UnboundLocalError
    return type(error).__name__, str(error), names[-1], has_a_line and frames[-1].lineno


def outline(value, seen):
    """All that a program can tell of a value, but for a NaN's sign. `seen` has earlier arrays."""
    if isinstance(value, Settings):
        return outline(vars(value), seen)
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return value.random()  # which shows how many numbers have been drawn
    if isinstance(value, dict):
        return {name: outline(x, seen) for name, x in value.items() if name != "rough"}
    if isinstance(value, tuple | list):
        return [type(value).__name__, *(outline(x, seen) for x in value)]
    if not isinstance(value, np.ndarray):
        return f"{type(value).__name__} {value!r}"
    is_whole = [k for k, other in enumerate(seen) if other is value and value.base is None]
    shared = [k for k, other in enumerate(seen) if np.shares_memory(other, value)]
    strides = [s for s, n in zip(value.strides, value.shape, strict=True) if n > 1 and value.size]
    seen.append(value)
    facts = value.dtype, value.shape, strides, value.flags.owndata, value.flags.writeable
    return f"{facts} is {is_whole[:1]}, shares {shared}: {value.tolist()}"


def outcome(function, text, args, owners):
    """What a call did, and apart from that its one rough result."""
    rough, given = 0, dict(zip(random_loops.PARAMETERS, args, strict=True))
    code = function.__code__
    try:
        result = function(*map(given.get, code.co_varnames[: code.co_argcount]))
        if isinstance(result, dict):
            rough = result.get("rough", 0)
        elif "return (rough," in text:
            rough, *result = result
    except Exception as error:
        result = described(error)
    seen = []
    return [outline(x, seen) for x in (owners, args, result)], rough


def is_close(got, expected):
    is_huge = not abs(expected) < 1e25  # where float32 may overflow in one order and not in another
    return type(got) is type(expected) and (is_huge or np.isclose(got, expected, 1e-4, 1e-30))


def check(seed, pages):
    """Compare one function over three calls. Returns whether native code ran in the first."""
    text = random_loops.source(seed)
    linecache.cache[FILE] = len(text), None, text.splitlines(keepends=True), FILE
    scope = {"__name__": "random_loop", "described": described}
    exec(compile(text, FILE, "exec"), scope)
    fused, ran_natively = uk.fuse(scope["f"]), False
    for call in range(3):
        expected, rough = outcome(scope["f"], text, *arguments(pages, seed, call))
        args, owners = arguments(pages, seed, call)
        if call == 0:
            with uk.watch() as watch:
                got, got_rough = outcome(fused, text, args, owners)
            ran_natively = any(x.row.endswith("_loop") and x.count for x in watch.calls)
        else:
            got, got_rough = outcome(fused, text, args, owners)
        if got != expected or not is_close(got_rough, rough):
            lines = [f"seed {seed}, call {call}", text.removeprefix(random_loops.HELPERS)]
            lines += differences([*got, got_rough], [*expected, rough])
            raise AssertionError("\n".join(lines))
    return ran_natively


def differences(got, expected):
    if isinstance(got, dict) and isinstance(expected, dict):
        got, expected = [list(x) for x in got.items()], [list(x) for x in expected.items()]
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        return [line for pair in zip(got, expected, strict=True) for line in differences(*pair)]
    return [] if got == expected else [f"fused: {got}", f"plain: {expected}"]


def run(seeds):
    """Yields, for each seed, whether native code ran; or the difference that was found."""
    pages = GuardedPages(8)
    with warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            try:
                yield check(seed, pages)
            except AssertionError as difference:
                yield difference


def main(first, count):
    os.environ["UKERNEL_CACHE"] = "off"
    gc.set_threshold(200_000)  # the compiler's caches make each collection slow
    tally = collections.Counter()
    for result in run(range(first, first + count)):
        if isinstance(result, AssertionError):
            print(result, end="\n\n", flush=True)
        tally["differed" if isinstance(result, Exception) else f"agreed, native: {result}"] += 1
    print(f"seeds {first} to {first + count - 1}: {dict(tally)}")
    return bool(tally["differed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
