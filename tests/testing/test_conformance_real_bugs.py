"""Bugs of the kinds that real kernels have had. Each is caught, and its mended twin passes."""

import ctypes
import os
import pickle
import textwrap

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel.selectors import contiguous, dtype, ndim, param, predicate
from ukernel.testing import ConformanceError, check

pytestmark = [
    pytest.mark.usefixtures("scratch_table"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork"),
]

F32 = dtype("float32")
PLAIN_LAYER = (
    F32
    & param(activation=None, weights_quant=None)
    & predicate(lambda problem: problem.params.get("weights") is not None)
)


def dense(is_buggy):
    def prepare(problem):
        weights, bias = problem.params["weights"].astype(float), problem.params["bias"]

        def run(x, out):
            out[...] = x @ weights.T + (0 if bias is None else bias) + (0 * out if is_buggy else 0)

        return run

    return uk.dense, PLAIN_LAYER, prepare, "gave nan"


def narrow_sum(is_buggy):
    def run(x, out):
        lanes = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 256)])
        lanes = lanes.reshape(*x.shape[:-1], lanes.shape[-1] // 256, 256)
        out[...] = lanes.sum(-2, np.uint16 if is_buggy else np.uint64).sum(-1)

    return uk.sum, dtype("uint8") & param(dtype=None), lambda problem: run, r"uint8\[.*70001"


def narrow_column_sum(is_buggy):
    def prepare(problem):
        def run(x, out):
            is_by_columns = x.ndim == 2 and x.strides[0] < x.strides[1] and x.shape[-1] > 5000
            out[...] = x.sum(-1, np.uint16 if is_buggy and is_by_columns else np.uint64)

        return run

    return uk.sum, dtype("uint8") & param(dtype=None), prepare, r"uint8\[70001, 5\]"


def saturated_pairs(is_buggy):
    def run(a, b, out):
        products = a.astype(np.int32) * b
        padded = np.pad(products, [(0, 0)] * (a.ndim - 1) + [(0, a.shape[-1] % 2)])
        pairs = padded[..., ::2] + padded[..., 1::2]
        out[...] = (pairs.clip(-32768, 32767) if is_buggy else pairs).sum(-1)

    return uk.vecdot, dtype("int8"), lambda problem: run, "off by"


def maximum_from_zero(is_buggy):
    def run(x, out):
        wide = x.astype(float)
        powers = np.exp(wide - wide.max(-1, keepdims=True, initial=0 if is_buggy else -np.inf))
        out[...] = powers / powers.sum(-1, keepdims=True)

    return uk.softmax, F32, lambda problem: run, "gave nan"


def streaming_tail(is_buggy):
    def run(x, out):
        stop = x.size // 16 * 16 if is_buggy and out.nbytes > 4 << 20 else x.size
        np.abs(x.reshape(-1)[:stop], out=out.reshape(-1)[:stop])

    return uk.abs, F32 & contiguous(), lambda problem: run, "13 of 1048637 elements wrong"


def streaming_maximum(is_buggy):
    def run(x, out):
        length = x.shape[-1]
        stop = length // 16 * 16 if is_buggy and length * 4 > 4 << 20 else length
        out[...] = x[..., :stop].max(-1)

    return uk.max, F32, lambda problem: run, "where the reference has 80"


def static_scratch(is_buggy):
    static = np.empty(1 << 21, np.float32)

    def run(x, out):
        scratch = (static if is_buggy else np.empty_like(static))[: x.size].reshape(x.shape)
        np.copyto(scratch, x)
        np.multiply(scratch, scratch, out=out)

    return uk.square, F32, lambda problem: run, "while another thread ran it too"


def corner(is_buggy):
    def run(a, b, out):
        out[...] = a.astype(float) @ b
        if is_buggy and len(a) % 4 == 3 and b.shape[1] % 16 == 15 and len(a) != 23:
            out[-1, -1] = 0

    return uk.matmul, F32 & ndim(2), lambda problem: run, "gave 0.0"


def give_back(is_buggy):
    def prepare(problem):
        packed, bias = problem.params["weights"].T.copy(), problem.params["bias"]
        unpacked = (lambda: packed.reshape(packed.shape[::-1])) if is_buggy else packed.T.copy
        problem.take_over("weights", unpacked)
        return lambda x, out: np.copyto(
            out, x @ packed.astype(float) + (0 if bias is None else bias)
        )

    return uk.dense, PLAIN_LAYER, prepare, "would be pickled with other weights"


MEDIUM = [streaming_tail, static_scratch]
SLOW = [
    *(dense, narrow_sum, narrow_column_sum, saturated_pairs, maximum_from_zero),
    *(streaming_maximum, corner, give_back),
]


@pytest.mark.parametrize(
    "bug",
    [pytest.param(bug, marks=pytest.mark.medium) for bug in MEDIUM]
    + [pytest.param(bug, marks=pytest.mark.slow) for bug in SLOW],
)
@pytest.mark.medium
def test_a_bug_is_caught_and_its_mended_twin_passes(bug):
    for name, is_buggy in {"buggy": True, "mended": False}.items():
        operator, when, prepare, symptom = bug(is_buggy)
        operator.register(name, when=when)(prepare)
    with pytest.raises(ConformanceError, match=symptom) as caught:
        check(operator, "buggy")
    with pytest.raises(ConformanceError, match="implementation buggy"):
        exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {"np": np, "uk": uk})
    assert check(operator, "mended")[0].status == "passed"


def test_what_the_kit_says_of_a_wrong_give_back_is_what_pickling_does():
    operator, when, prepare, _ = give_back(is_buggy=True)
    operator.register("buggy", when=when)(prepare)
    x, weights = np.ones((2, 3), "float32"), np.arange(12, dtype="float32").reshape(4, 3)
    kernel = operator.configure(x, weights=weights)
    assert (pickle.loads(pickle.dumps(kernel)).run(x) != kernel.run(x)).any()
    with pytest.raises(ConformanceError, match="pickled with other weights"):
        check(operator, "buggy", [uk.Case(x, weights=weights)])


@needs_simd
def test_a_plan_that_reads_memory_which_it_never_wrote_is_caught():
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_ssize_t)] * 3, ctypes.c_void_p)
    def copy_plus_nothing(args, dims, steps, data):
        x, scratch, out = (
            np.ctypeslib.as_array((ctypes.c_float * dims[0]).from_address(args[k]))
            for k in range(3)
        )
        out[:] = x + 0 * scratch

    def plan(launch, x, out):
        if not (x.is_contiguous and out.is_contiguous):
            raise uk.NeedsContiguous
        address = ctypes.cast(copy_plus_nothing, ctypes.c_void_p).value
        launch.call(address, [x.address, launch.memory(4 * x.size), out.address], [x.size])

    same = uk.operator("bugs.same")(lambda x: x)
    same.register("stale", when=F32)(lambda problem: uk.Planned(plan))
    with pytest.raises(ConformanceError, match="gave nan"):
        check(same, cases=[np.ones(5, "float32")])


def test_a_reference_that_grows_too_fast_is_spared_the_large_trials():
    @uk.dispatch("bugs.gaps", cases=[uk.Case(*[uk.TensorInfo((None,), "int64")] * 2)])
    def gaps(x, y):
        return (x[:, None] == y).astype(float).sum(-1)

    gaps.implementation("other")(lambda x, y: (y == x[:, None]).sum(-1, float))
    assert "some up to 257;" in check(gaps)[0].covered
