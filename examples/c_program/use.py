"""Runs the exported package, which must be beside this file or on the path."""

import level
import numpy as np

frames = np.array([[3, -3, 3, -3], [0, 0, 0, 8]], np.float32)
print(level.target)
print(level.run(frames, 0.5, threads=2))
