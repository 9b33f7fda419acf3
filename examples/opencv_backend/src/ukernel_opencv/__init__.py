"""Two of OpenCV's kernels for ukernel. OpenCV itself is imported only if one of them is chosen."""

import numpy as np

import ukernel as uk
from ukernel.selectors import contiguous, dtype, ndim, param, predicate, size

CHANNELS_AT_ONCE = 128  # the most that one of OpenCV's images can have


def prepare_max_pool(problem):
    import cv2

    height, width = problem.params["size"]
    window = np.ones((height, width), np.uint8)

    def run(images, out):
        _, rows, columns, channels = out.shape
        for image, pooled in zip(images, out, strict=True):
            for first in range(0, channels, CHANNELS_AT_ONCE):
                some = np.s_[..., first : first + CHANNELS_AT_ONCE]
                maxima = cv2.dilate(np.ascontiguousarray(image[some]), window, anchor=(0, 0))
                pooled[some] = np.atleast_3d(maxima)[:rows, :columns]

    return run


def has_a_wide_window(problem):
    return min(problem.params["size"]) >= 5


def prepare_fill_nan(problem):
    import cv2

    def fill_nan(x, value=0.0):
        if not x.flags.writeable:
            raise ValueError("assignment destination is read-only")
        cv2.patchNaNs(x.reshape(1, -1), float(value))

    return fill_nan


@uk.hookimpl
def ukernel_register(registry):
    registry.add(
        "max_pool2d",
        "opencv_dilate",
        when=dtype("uint8") & param(stride=1, padding=0),
        prefer=predicate(has_a_wide_window),
        prepare=prepare_max_pool,
    )
    registry.add(
        "tidy.fill_nan",  # by name, so tidy is not imported and need not be installed
        "opencv_patch_nans",
        when=dtype("float32") & ndim(1, 2, 3) & contiguous() & size(1, 2**31 - 1),
        prepare=prepare_fill_nan,
        cases=[uk.Case(np.float32([[1, np.nan], [np.inf, -np.nan]]), value=-1)],
    )
