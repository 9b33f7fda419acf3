"""Each call that the tracer knows, against NumPy, over keywords, dtypes, layouts and errors."""

import functools
import itertools
import linecache
import re
import warnings

import numpy as np
import pytest

import ukernel as uk
from ukernel.fusion.arrays.recipes import numpy_calls
from ukernel.fusion.graph import table

# In each template, every `{}` stands for one of the choices on an indented line below it. A line
# that is indented further goes on from the one before, and `-` is for nothing. a and b are matrices
# of one dtype, v is a vector of it, m is a mask and i has indices.
TABLE = """
np.{}(a, {})
    sum | prod | mean | var | std | max | min | amax | amin | ptp | any | all | argmax | argmin
        count_nonzero | average | nansum | nanmean | nanvar | nanstd | nanmax | nanmin
    - | 0 | -1 | axis=(0, 1) | axis=None | axis=() | axis=np.int8(1), keepdims=True
a.{}({})
    sum | prod | mean | var | std | max | min | any | all | argmax | argmin
    - | 0 | -1 | 2 | 1.0 | True | (0, 0) | [0] | 0, axis=0 | keepdims=None | nonsense=1
np.{}(a, {})
    sum | prod | mean | nansum | nanmean | var | max
    dtype='f4' | 0, 'i2' | dtype=bool | dtype='c16' | 0, None, b[0] | where=m | initial=1
np.{}(a, {})
    var | std | nanvar | nanstd
    ddof=1 | 1, None, None, 2, True | ddof=99 | ddof=0.5 | correction=1
a.{}(0, {})
    any | all
    None, None, True | bool | None, m[0]
np.linalg.norm(a, {})
    - | 'fro' | 1, 0 | np.inf, 1 | 2, -1, True | 3, 0 | 'nuc' | 1
np.average(a, {})
    weights=b | 1, v | 0, v | weights=b * 0 | 1, v, True | 1, v, keepdims=True | 0, m
np.{}.reduce(a, {})
    add | multiply | maximum | subtract
    - | None | 1, keepdims=True | 0, 'f8' | initial=2
np.{}.outer({})
    add | less | divmod
    a, v | v, a | v, 2 | v, v, dtype='f4'
np.add({})
    a, b, out=b | a, 1, b | a, b, out=(b,) | a, v, out=v | a, 1, b, out=b | a | a, None
        a, 0.5, out=b | a, 1, out=b, where=m | a, 1, b, where=m[0] | a, b, dtype='f4'
        a, 300, out=b.T | a, b, casting='no' | a, b, order='F' | a, 1, out=None | a, [1] * 6
        a, 1, out=b, where=False | a, 1, out=[b] | a, 1, out=b[::-1] | v, 1, out=b
{}
    divmod(a, b) | divmod(3, a) | np.modf(a) | abs(a) | -a | +a | ~a | a == None | a == 'x'
        a < 300 | a >> 1 | a << np.int8(2) | a * 1j | a / b | a * b | a != b | len(a)
        np.size(a, 0) | np.size(a) | np.shape(a) | np.ndim(a) | sum(a) | np.result_type(a, 1.0)
        np.isscalar(a.sum()) | np.iscomplexobj(a) | np.isrealobj(a) | np.iterable(a.max())
        isinstance(a.max(), float) | len(a.max()) | sum([a, b], v) | a.real | a.imag | np.real(a)
        np.imag(a) | a.conj() | a.conjugate() | np.conj(a) | np.angle(a) | np.angle(a, True)
        np.exp(a) | a.sum().real | a.sum().conj() | a.sum().astype('f4') | a.sum().T | a.sum()[...]
        a.sum().clip(0, 1) | a.max().copy()
{} ** {}
    a | 2 | a.max()
    2 | 3 | 0.5 | -1 | 2.0 | b | np.float32(2) | True
np.power(a, {})
    2 | -1 | 0.5 | 2, out=b | 2, dtype='f4'
np.where({})
    m, a, b | a, 1, 0.5 | m, a, 300 | a > 1 | m, a | m, x=a, y=b | m[0], v, a
np.select({})
    [m, a > 2], [a, b] | [m], [a], 0.5 | [a], [b] | [m], [a, b] | [], [] | (m,), (1,), a
{}{})
    a.clip( | np.clip(a,
    1, 2 | None, 2 | 2, 1 | 1 | - | v, b | min=1 | a_min=1, a_max=2 | -500, 500 | 0.5, 2, out=b
        1, 2, b | None, None | 1, 2, max=3 | np.nan, 2
np.{}(a / 7, {})
    round | around
    - | 1 | -1 | 1.0 | decimals=2, out=b | 400 | 23
a.round({})
    - | 1 | -1
np.nan_to_num(a / (b - 1), {})
    - | nan=1, posinf=2 | False | nan=-0.0 | neginf=v
np.{}_like(a, {})
    zeros | ones
    - | 'f4' | dtype=bool | order='C' | shape=3 | 'U1'
np.full_like(a, {})
    2.5 | 300 | v | np.nan | 1, 'i1' | a.max() | 1j | None
np.empty_like(a, {}).strides
    - | 'f4' | 'U2' | order='C'
a.astype({})
    'f4' | bool | 'c8' | a.dtype, copy=False | 'f8', 'C' | 'f8', 'F' | '>f8' | object
        'i1', casting='safe' | a.dtype, 'C', copy=False | 'f4', casting='any' | None | 'U5'
        a.dtype, casting='any', copy=False | float, subok=False | dtype='f2'
np.astype(a, {})
    'f4' | a.dtype, copy=False
np.{}({})
    array | asarray | asanyarray | ascontiguousarray | copy | atleast_1d
    a | a.T | a, 'f4' | a, order='C' | a, copy=True | a, copy=False | [a, b] | a.max() | a[None]
        a, ndmin=3 | (a, v) | a, None, 'F'
a.copy({})
    - | 'K' | 'F' | order='A'
np.transpose(a, {})
    - | (0, 1) | [1, 0] | (0,) | axes=(1, 0)
np.{}(a[:, None], {})
    swapaxes | moveaxis
    0, 2 | 1, -1 | 0, 3
np.{}(a[None], {})
    expand_dims | squeeze | flip
    0 | -1 | (0, 2) | 5 | None
a.{}
    transpose(1, 0) | swapaxes(0, 1) | squeeze() | reshape(1, 6, 6) | reshape(-1) | T.T
        reshape((6, 1, -1)) | reshape(5, 7) | reshape(6, 6, order='F') | take(i, 0) | dot(v)
np.reshape(a, {})
    (6, 6, 1) | 36 | (6, 6), 'F'
a[{}]
    1: | ::-2, 3 | None, ..., 1 | 6 | 1, 2 | 1.5: | ::0 | ..., ... | 1, 2, 3 | True | i | i, i
        i + 9 | i - 6 | i, 1 | i * 1.0 | m | m[0] | m[1:] | [0, 1] | () | 2:2 | i.argmax()
        i.min(): | i[:, None], i | i, i[:2] | i.astype('u8')
a[{}].{}
    m | a != 9 | a == 9
    sum() | mean() | var(ddof=1) | std() | max() | min() | sum(0) | sum(dtype='f4') | T
{}(a[m] * {})
    np.mean | np.sort
    2 | b[m] | b[m.copy()] | b[~~m] | a[m].max() | v
store(b, {})
    m, 1 | m, 2.5 | m, 300 | m, np.nan | m, a[m] | m, a[m] * b[m] | m, a[m] * 0.5 | m, v | m, a[m.T]
        m, a[m][::-1] | 0, v * 2 | ..., a * 0.5 | ..., b.T * 2 | 0, a + 1 | m, a.max()
        (0, 0), a.max() | i, a + 1 | m[0], 1 | m, b.T[m]
np.take({})
    v, i | a, i, 0 | a, i, 1 | a, i | v, i + 9 | v, i, mode='clip' | v, m[0]
np.{}([{}], {})
    concatenate | stack
    a, b | a, b * 0.5 | a, v | a, b[1:] | v, v, v | a | a, 1
    - | 1 | -1 | 3 | None | dtype='f4'
np.{}(({}))
    vstack | hstack | dstack | column_stack
    a, b | v, v | a, v | a, b[1:]
np.roll({})
    a, 1 | v, -2 | a, 1, 0 | a, np.int64(7), np.int8(1) | a, (1, 2), (0, 1) | a, 0, 0 | a, (1, 2), 0
        a, 1, (0, 0) | a, 1, 2 | a, 1.5, 0 | a, i[:2], (0, 1) | a, (1,), ()
np.pad(a, {})
    1 | (1, 2) | ((1, 0), (0, 2)) | ((1,), (2,)) | 0 | -1 | 1.0 | 9, 'wrap' | (1, 2, 3) | 2, 'edge'
        (2, 0), 'reflect' | (0, 3), 'symmetric' | 5, 'reflect' | 2, 'wrap' | 1, constant_values=2.5
        1, constant_values=-1 | 1, 'mean' | 1, 'edge', constant_values=1
np.diff(a, {})
    - | 2 | 0 | 1, 0 | -1 | axis=2 | prepend=0 | 4, 0 | 1.0
np.gradient({})
    a | v | a, 2 | a, 2, 0.5 | a, axis=1 | a, v, axis=0 | a, edge_order=2
np.outer({})
    v, v | a, v | v, 2
{} @ {}
    a | v | a[:, :3] | a[None, :, :3] | a.T[:, None]
    b | v | b[:3] | v[:3] | 2
np.{}({})
    dot | matmul
    a, v | v, v | a[:, :2], b[:2] | a, 2 | a, v, out=v
np.einsum({})
    'ij,ij->i', a, b | 'ij,ij', a, b | 'ij,j', a, v | 'ij,jk->ki', a, b | 'ij->j', a | 'ii', a
        '...j,...j', a, b | 'ij->ji', a | 'ij,kj->ik', a, b | 'ij,j->k', a, v | 'i,i,i', v, v, v
        'ij,j->i', a, v[1:] | 'ij,j->i', a, v[:1] | '...j,...j->...', a, v | 'i', a | 'i->ii', v
        'ij,ij->', a, b, optimize=True | 'ij,ji->i', a, b | '...j->', a | a, [0, 1], [0]
"""
CASES = [
    block.split("\n") for block in re.split(r"\n(?=\S)", TABLE.strip().replace("\n        ", " | "))
]
DTYPES = ["float64", "float32", "float16", "int64", "int8", "uint8", "bool", "complex128", ">f4"]
LAYOUTS = {
    "C": lambda x: x,
    "F": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[::-1, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}
SOURCE = """
def store(x, index, value):
    x[index] = value

def f(a, b, v, m, i):
    {}
    return {}, a, b, v
"""
STARTS = {"at hand": "pass", "pending": "a, b, v = a.copy('K'), b.copy('K'), v.copy()"}
VARIANTS = [
    *(("pending", dtype, "C") for dtype in DTYPES),
    *(("at hand", dtype, "C") for dtype in ("float32", "int8", ">f4")),
    *(("at hand", "float64", layout) for layout in ("F", "strided", "broadcast")),
    ("pending", "float64", "F"),
]


def expressions(case):
    template, *lines = case
    choices = [["" if x == "-" else x for x in line.strip().split(" | ")] for line in lines]
    return [template.format(*choice) for choice in itertools.product(*choices)]


def arguments(dtype, layout):
    generator = np.random.default_rng(0)
    numbers = generator.integers(0, 4, (3, 6, 6))
    if np.dtype(dtype).kind == "c":
        numbers = numbers + 1j * numbers[::-1]
    a, b, c = numbers.astype(dtype)
    mask = generator.random((6, 6)) < 0.6
    return LAYOUTS[layout](a), LAYOUTS[layout](b), c[0], mask, generator.integers(0, 6, 6)


def outcome(function, given):
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return function(*given)
    except Exception as error:
        return repr(error)


def leaves(x):
    return [y for item in x for y in leaves(item)] if isinstance(x, tuple | list) else [x]


def assert_alike(given, expected):
    assert type(given) is type(expected), [x for x in (given, expected) if type(x) is str]
    given, expected = leaves(given), leaves(expected)
    for x, y in zip(given, expected, strict=True):
        assert type(x) is type(y), (type(x), type(y))
        if not isinstance(y, np.ndarray | np.generic):
            assert x == y, (x, y)
            continue
        assert (x.dtype, x.shape) == (y.dtype, y.shape), (x.dtype, x.shape, y.dtype, y.shape)
        assert (x.flags.c_contiguous, x.flags.f_contiguous, x.flags.writeable) == (
            (y.flags.c_contiguous, y.flags.f_contiguous, y.flags.writeable)
        ), f"strides {x.strides}, not {y.strides}"
        if y.dtype.kind in "fc":
            tolerance = 8 * np.finfo(y.dtype).eps
            np.testing.assert_allclose(x, y, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(x, y)

    def aliases(items):
        arrays = [x for x in items if isinstance(x, np.ndarray)]
        return [(x is y, np.shares_memory(x, y)) for x, y in itertools.combinations(arrays, 2)]

    assert aliases(given) == aliases(expected), "what shares memory differs"


@functools.lru_cache(2)
def fused_form(start, expression):
    text, scope = SOURCE.format(STARTS[start], expression), {"np": np}
    name = f"<recipe {hash(text)}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), scope)
    return uk.fuse(scope["f"])


def differences(expression, variants, pin):
    for start, dtype, layout in variants:
        fused = fused_form(start, expression)
        given = outcome(functools.partial(fused, kernel=pin), arguments(dtype, layout))
        try:
            assert_alike(given, outcome(fused.__wrapped__, arguments(dtype, layout)))
        except AssertionError as error:
            yield f"{expression}, {start}, {dtype}, {layout}: {' '.join(str(error).split())[:200]}"
            return


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_every_dtype_and_layout_has_numpys_meaning(case, tracing_all):
    """On the reference, which compiles nothing, but runs the graph's own steps."""
    found = [x for each in expressions(case) for x in differences(each, VARIANTS, "reference")]
    assert not found, "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_generated_code_has_numpys_meaning(case, tracing_all):
    variants = [("pending", "float64", "C"), ("at hand", "float64", "F")]
    found = [x for each in expressions(case) for x in differences(each, variants, None)]
    assert not found, "\n".join(found)


def test_the_sweep_names_every_function_and_method():
    text = " ".join(x for case in CASES for x in expressions(case))
    known = numpy_calls.FUNCTIONS.keys() | table.FUNCTIONS.keys()
    named = {id(x) for name, x in vars(np).items() if f"np.{name}(" in text}
    assert len(named) > 60
    assert not [name for name, x in vars(np).items() if id(x) in known - named]
    assert not [name for name in (*numpy_calls.METHODS, *table.METHODS) if f".{name}(" not in text]
