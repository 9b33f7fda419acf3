"""A kernel to export: `ukernel export model:kernel build/level`."""

import numpy as np

import ukernel as uk


@uk.fuse
def level(frames, loudness):
    """Scale each frame of audio to the same root mean square."""
    power = (frames * frames).mean(axis=-1, keepdims=True)
    return frames / np.sqrt(power + 1e-12) * loudness


kernel = level.configure(uk.TensorInfo((None, None), "float32"), 0.5)
