"""Any call gives the reference's result or a `ValidationError`, and `validate` knows which.

Set CASES to run more than the quick number, and SEED to run others.
"""

import math
import os

import numpy as np
import pytest
from helpers import FLOATS
from hypothesis import HealthCheck, Phase, event, given, seed, settings
from hypothesis import strategies as st

import ukernel as uk
from ukernel.core.dtypes import INTEGERS, QUANTIZED, resolve
from ukernel.testing.values import disagreement, extremes, ordinary

OPERATORS = sorted(name for name, op in uk.operators().items() if "." not in name)
DTYPES = ["float32", "float32", *FLOATS, *QUANTIZED, *INTEGERS, "complex64", "bool"]
LAYOUTS = ["plain", "plain", "plain", "strided", "reversed", "fortran", "unaligned", "swapped"]
JUNK = [
    None,
    "text",
    math.nan,
    math.inf,
    -1,
    0,
    2.5,
    1e300,
    10**400,
    [],
    (1, 2),
    1j,
    True,
    np.ones(2),
]


class Draws:
    """Builds one call. Hypothesis picks its outline, and a seed for the many small choices."""

    def __init__(self, number):
        self.random = np.random.default_rng(number)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, shape, name, layout="plain", special=True):
        dtype = resolve(name)
        values = ordinary(self.random, dtype, shape)
        if special and self.chance(0.4):
            rare = self.random.choice(extremes(dtype), shape)
            values = np.where(self.random.random(shape) < 0.3, rare, values)
        memory = {
            "strided": lambda: np.empty((*shape, 2), dtype)[..., 1],
            "reversed": lambda: np.empty(math.prod(shape), dtype)[::-1].reshape(shape),
            "fortran": lambda: np.empty(shape, dtype, order="F"),
            "unaligned": lambda: np.ndarray(shape, dtype, bytearray(values.nbytes + 1), 1),
            "swapped": lambda: np.empty(shape, dtype if "bfloat" in name else dtype.newbyteorder()),
        }.get(layout, lambda: np.empty(shape, dtype))()
        memory[...] = values
        return memory

    def quant(self, shape, zero=None):
        axis = int(self.random.integers(len(shape))) if shape and self.chance(0.25) else None
        count = () if axis is None else shape[axis]
        zeros = self.random.integers(0, 100, count) if zero is None else zero
        return uk.Quantization(10 ** self.random.uniform(-3.5, 1, count), zeros, axis)

    def parameter(self, op, name, shape):
        if self.chance(0.03):
            return self.pick(JUNK)
        channels = shape[-1] if shape else 1
        window = self.pick([(3, 3), (1, 2)]) if op is uk.conv2d else ()
        features = channels if op is uk.layer_norm else 5
        return {
            "overflow": lambda: self.pick(["saturate", "wrap"]),
            "rounding": lambda: self.pick(["even", "away"]),
            "activation": lambda: self.pick([None, "relu", "relu6"]),
            "dtype": lambda: self.pick([*DTYPES, *[None] * 20 * (not op.elementwise)]),
            "quant": lambda: self.quant(shape),
            "block": lambda: self.pick([4, 8, 16]),
            "channels": lambda: (shape or (1,))[0] * channels - self.pick([0, 1, 3]),
            "weights": lambda: self.array((5, *window, channels), "float32", special=False) / 9,
            "bias": lambda: self.pick([None, np.linspace(1, 2, features, dtype="f4")]),
            "stride": lambda: self.pick([1, 1, 2]),
            "padding": lambda: self.pick([0, 1, (2, 0)]),
            "stop": lambda: self.pick([100, 256, -40.5, 7]),
            "high": lambda: self.pick([6, 2.5, math.inf]),
            "approximate": lambda: self.pick(["none", "tanh"]),
            "axis": lambda: self.pick([None, 0, -1, -1, 1, (0, -1)]),
            "keepdims": lambda: self.chance(0.5),
            "largest": lambda: self.chance(0.5),
            "eps": lambda: 1e-5,
            "weight": lambda: self.pick([None, np.linspace(1, 2, channels, dtype="f4")]),
            "weights_quant": lambda: None,
            "quantize_input": lambda: False,
            "groups": lambda: 1,
            "dilation": lambda: self.pick([1, 1, 2]),
            "size": lambda: self.pick([1, 2, (3, 2)]),
        }.get(name, lambda: self.pick([1, 1, 0, -1, 3, 0.3, -1.7]))()

    def shapes(self, op, shape):
        """Shapes that mostly suit the operator."""
        ranks = {
            "conv2d": 4,
            "max_pool2d": 4,
            "avg_pool2d": 4,
            "pack_channels": 2,
            "unpack_channels": 3,
            "winograd_left": 3,
            "winograd_right": 3,
        }
        if op.name in ranks and self.chance(0.9):
            shape = (*shape, 3, 4, 5, 6)[: ranks[op.name]]
        if op is uk.unpack_channels:
            return [(*shape[:2], self.pick([4, 8, 16, 5]))]
        if op is uk.matmul and shape:
            return [shape, (shape[-1], self.pick([1, 3, 40]))]
        if op.name.startswith("winograd"):
            return [shape, ((*shape, 1, 1)[op is uk.winograd_right], 3)]
        smaller = tuple(
            self.pick([n, n, n, n, 1, 1, 1, 2]) for n in shape[self.pick([0, 0, 1, 9]) :]
        )
        return self.pick([[shape, shape], [shape, smaller], [shape, smaller]])[
            : len(op.signature.inputs)
        ][:: self.pick([1, -1])]


sizes = st.sampled_from([1, 2, 3, 4, 5, 7, 0])
shapes = st.builds(
    lambda small, long, at: (*small[:at], *long, *small[at:]),
    st.lists(sizes, max_size=3),
    st.lists(st.integers(1, 300), max_size=1),
    st.integers(0, 3),
)


@seed(int(os.environ.get("SEED", "0")))
@settings(
    max_examples=int(os.environ.get("CASES", "1500")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)
@given(
    name=st.sampled_from(OPERATORS),
    dtype=st.sampled_from(DTYPES),
    shape=shapes,
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    output=st.sampled_from(["new", "given", "windows", "in place", "shifted", "wrong"]),
    number=st.integers(0, 2**32),
)
@pytest.mark.medium
def test_generated_cases(name, dtype, shape, layouts, output, number):
    op, draws = getattr(uk, name), Draws(number)
    if not op.elementwise and op is not uk.arange and draws.chance(0.7):
        dtype = "float32"
    inputs = [
        draws.array(
            size, dtype if draws.chance(0.98) else draws.pick(DTYPES), layout, op.elementwise
        )
        for size, layout in zip(draws.shapes(op, shape), layouts, strict=False)
    ]
    shape = inputs[0].shape if inputs else ()
    params = {
        key: draws.parameter(op, key, shape)
        for key in op.signature.parameters
        if draws.chance(0.97)
    }
    if len(inputs) == 2 and op.elementwise and draws.chance(0.1):
        inputs[1] = draws.pick([1, -3, 0.5, 300, *JUNK])
    described, originals = (
        list(inputs),
        [np.array(x) if isinstance(x, np.ndarray) else x for x in inputs],
    )
    if (
        all(getattr(x, "dtype", np.dtype("f4")).name in QUANTIZED for x in inputs)
        and inputs
        and draws.chance(0.5)
    ):
        zero = draws.pick([0, None])
        described = [uk.TensorInfo.of(x, draws.quant(x.shape, zero)) for x in inputs]
        rank = max(x.ndim for x in inputs)
        params["out"] = uk.TensorInfo([None] * rank, inputs[0].dtype, draws.quant((), zero))

    status = op.validate(*described, **params)
    try:
        kernel = op.configure(*described, **params)
    except uk.ValidationError as error:
        event("refused")
        assert not status and status.reason == str(error)
        return
    assert status and op.explain(*described, **params).chosen == kernel.name
    event(f"ran on {kernel.backend}")
    expected = op.configure(*described, kernel="reference", **params).run(*originals)
    if isinstance(expected, tuple):
        assert all(map(np.array_equal, kernel.run(*inputs), expected))
        return
    expected = np.asarray(expected)

    out = None if output == "new" else draws.array(expected.shape, expected.dtype.name, layouts[2])
    can_share = inputs and (inputs[0].shape, inputs[0].dtype) == (expected.shape, expected.dtype)
    if output == "in place" and can_share:
        out = inputs[0]
    if output == "shifted" and can_share:
        memory = np.empty(expected.size + 1, expected.dtype)
        inputs[0], out = (part.reshape(expected.shape) for part in (memory[:-1], memory[1:]))
        inputs[0][...] = originals[0]
    if output == "wrong":
        wrong = np.zeros((2, *expected.shape), expected.dtype)
        try:
            kernel.run(*inputs, out=wrong)
        except uk.ValidationError:
            assert not wrong.any()
        else:
            raise AssertionError("an out of another shape was accepted")

    for window in kernel.window(*inputs).split(3) if output == "windows" else [None]:
        result = kernel.run(*inputs, out=out, window=window)
    accuracy = op.definition.accuracy(kernel.problem)
    arrays = [np.asarray(x, i.dtype) for x, i in zip(originals, kernel.problem.inputs, strict=True)]
    assert not disagreement(result.astype(expected.dtype), expected, accuracy, *arrays).any()
