"""Every algorithm of the convolution, on both sides of each threshold and in every layout.

The workspace is full of NaN, and the images lie against guard pages. The data are small integers,
so every algorithm but Winograd's must be exact.
"""

import numpy as np
import pytest
from helpers import needs_simd
from images import convolved, pooled
from products import guarded

import ukernel as uk
from ukernel.backends.simd.convolution import bands
from ukernel.testing.memory import CONTIGUOUS, LAYOUTS

pytestmark = needs_simd

GENERAL = "float_conv2d"

# The image's shape, the weights', any other parameters, and the algorithm that this takes.
LAYERS = [
    ((2, 5, 40, 1), (4, 3, 3, 1), {}, "narrow"),
    ((2, 5, 40, 1), (5, 3, 3, 1), {}, "planar"),
    ((2, 5, 40, 1), (4, 3, 3, 1), {"stride": (1, 2)}, "depthwise"),
    ((1, 17, 19, 1), (1, 16, 16, 1), {}, "narrow"),
    ((1, 17, 19, 1), (1, 16, 17, 1), {}, "depthwise"),
    # Each width of a vector along the line, from none at all.
    *(((1, 3, 2 + n, 1), (1, 3, 3, 1), {}, "narrow") for n in (0, 1, 2, 3, 4, 8, 15, 16, 32, 64)),
    # Each number of pixels in a strip.
    *(((2, 4, n, 9), (9, 3, 3, 1), {"groups": 9}, "depthwise") for n in (3, 4, 6, 7)),
    ((1, 2, 70, 5), (5, 1, 63, 1), {"groups": 5}, "depthwise"),
    ((1, 2, 70, 5), (5, 1, 64, 1), {"groups": 5}, GENERAL),
    ((1, 4, 9, 16), (16, 3, 3, 8), {"groups": 2}, "depthwise"),
    ((1, 4, 9, 18), (16, 3, 3, 9), {"groups": 2}, GENERAL),
    ((1, 4, 9, 16), (6, 3, 3, 8), {"groups": 2}, GENERAL),
    ((2, 9, 9, 8), (8, 3, 3, 8), {}, "winograd4x4"),
    ((2, 9, 8, 8), (8, 3, 3, 8), {}, "winograd2x2"),
    ((2, 3, 3, 8), (8, 3, 3, 8), {}, "winograd2x2"),
    ((2, 3, 2, 8), (8, 3, 3, 8), {}, GENERAL),
    ((2, 9, 9, 7), (8, 3, 3, 7), {}, "planar"),
    ((2, 9, 9, 8), (7, 3, 3, 8), {}, "planar"),
    ((2, 9, 8, 7), (8, 3, 3, 7), {}, GENERAL),
    ((1, 12, 12, 3), (8, 2, 2, 3), {}, "planar"),
    ((1, 12, 12, 3), (9, 2, 2, 3), {}, GENERAL),
    ((1, 12, 12, 3), (24, 3, 3, 3), {}, "planar"),
    ((1, 12, 12, 3), (25, 3, 3, 3), {}, GENERAL),
    ((1, 12, 12, 3), (32, 3, 4, 3), {}, GENERAL),
    ((1, 12, 12, 3), (56, 3, 4, 3), {}, "planar"),
    ((1, 12, 12, 3), (57, 3, 4, 3), {}, GENERAL),
    ((1, 25, 24, 2), (2, 1, 1, 2), {"stride": 2}, "planar"),
    ((1, 25, 24, 2), (3, 1, 1, 2), {"stride": 2}, GENERAL),
    # Patches that are read in place, and pieces of a patch on each side of being unrolled.
    ((2, 3, 5, 19), (21, 1, 1, 19), {"padding": 0}, GENERAL),
    ((2, 3, 1, 19), (21, 1, 1, 19), {"padding": 0}, GENERAL),
    *(((1, 3, 9, n), (21, 2, 1, n), {}, GENERAL) for n in (16, 17, 32, 33)),
    *(((1, 13, 4, 3), (21, n, 2, 3), {}, GENERAL) for n in (11, 12)),
    # Patches as the one row of a product, and as the right operand of a transposed one.
    ((1, 3, 3, 9), (21, 3, 3, 9), {"padding": 0}, GENERAL),
    ((1, 3, 7, 512), (1, 3, 3, 512), {"padding": 0}, GENERAL),
    ((1, 5, 9, 40), (2, 3, 3, 40), {"padding": 0}, GENERAL),
]


def whole_numbers(shape, dtype):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def check(image, shape, params, algorithm, layouts, dtype="float32"):
    x, weights = whole_numbers(image, dtype), whole_numbers(shape, dtype)
    params = {"padding": 1} | params
    stride = np.broadcast_to(params.get("stride", 1), 2).tolist()
    padding = np.broadcast_to(params["padding"], (2, 2)).tolist()
    expected = convolved(x, weights, params.get("groups", 1), stride=stride, padding=padding)
    kernel = uk.conv2d.configure(x, weights=weights, **params)
    assert kernel.name.endswith(algorithm)
    for layout in layouts:
        out = guarded(np.full(expected.shape, np.nan, dtype), layout)
        kernel.run(guarded(x, layout), out=out)
        tolerance = 1e-3 if "winograd" in algorithm else 0
        np.testing.assert_allclose(out, expected.astype(dtype), 0, tolerance, err_msg=layout)


@pytest.mark.slow
@pytest.mark.parametrize(("image", "shape", "params", "algorithm"), LAYERS, ids=str)
def test_each_side_of_each_threshold_in_every_layout(image, shape, params, algorithm):
    check(image, shape, params, algorithm, LAYOUTS)
    if "winograd" not in algorithm:
        check(image, shape, params, algorithm, list(LAYOUTS)[:3], "float16")


def test_the_layers_name_every_algorithm_for_floats():
    names = {each.name for each in uk.conv2d.implementations() if each.backend == "simd"}
    named = tuple(algorithm for *_, algorithm in LAYERS)
    assert {name for name in names if not name.endswith(named)} == {n for n in names if "int8" in n}


@pytest.mark.parametrize(
    ("size", "params"),
    [
        ((1, 5), {"padding": 0}),
        pytest.param((3, 5), {"padding": ((1, 0), (4, 2))}, marks=pytest.mark.slow),
        pytest.param((5, 4), {"padding": ((1, 3), (3, 0)), "stride": 2}, marks=pytest.mark.slow),
        pytest.param((2, 3), {"padding": ((40, 50), (300, 250))}, marks=pytest.mark.slow),
    ],
)
def test_a_wide_image_is_cut_into_bands_along_both_axes(size, params, monkeypatch):
    monkeypatch.setattr(bands, "_MAX_BAND_BYTES", 1)  # which makes an image of this size wide
    monkeypatch.setattr(bands, "_BAND_BYTES", 1)
    for threads in (1, 3):
        with uk.use(threads=threads):
            check((2, 19, 301, 3), (5, *size, 3), params, "planar", [CONTIGUOUS])


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7, 8, 16, 31, 32, 63, 64, 65])
def test_pooling_at_each_width_of_vector_in_every_layout(channels):
    x, window = whole_numbers((2, 4, 5, channels), "float32"), {"size": (2, 3), "stride": (1, 2)}
    expected = pooled(x, np.max, **window, padding=((1, 1), (1, 1)))
    for described in (x, uk.TensorInfo([None] * 4, "float32")):
        kernel = uk.max_pool2d.configure(described, **window, padding=1)
        assert kernel.backend == "simd"
        for layout in LAYOUTS:
            assert (kernel.run(guarded(x, layout)) == expected).all(), layout
