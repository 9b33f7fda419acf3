"""Knows nothing of OpenCV. Run it as `ukernel watch examples/opencv_backend/program.py`."""

import numpy as np
import tidy

import ukernel as uk

random = np.random.default_rng(0)
frames = random.integers(0, 256, (10, 1, 480, 640, 1), np.uint8)
depths = np.where(random.random((480, 640)) < 0.1, np.nan, 1).astype(np.float32)
for frame in frames:
    brightest = uk.max_pool2d(frame, size=15, stride=1)
    tidy.fill_nan(depths.copy())
    tidy.nanmean(depths)
print(brightest.shape)
