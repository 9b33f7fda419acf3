"""A camera frame to a model's input, in one pass: normalised per channel, then narrowed."""

import timeit

import numpy as np

import ukernel as uk

MEAN = np.array([123.675, 116.28, 103.53], np.float32)
STD = np.array([58.395, 57.12, 57.375], np.float32)
CODES = uk.Quantization(scale=0.02, zero_point=-5)


def normalised(frame, mean, std):
    return (frame - mean) / std


@uk.fuse
def to_int8(frame, mean, std):
    return uk.quantize(normalised(frame, mean, std), quant=CODES, dtype="int8")


@uk.fuse
def to_float16(frame, mean, std):
    return normalised(frame, mean, std).astype(np.float16)


def to_int8_in_numpy(frame):
    steps = np.rint((frame - MEAN) / STD / np.float32(CODES.scale))
    return np.clip(steps + CODES.zero_point, -128, 127).astype(np.int8)


def to_float16_in_numpy(frame):
    return ((frame - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float16, order="C")


def milliseconds(function):
    return 1e3 * min(timeit.repeat(function, number=1, repeat=10))


frame = np.random.default_rng(0).integers(0, 256, (1, 720, 1280, 3), np.uint8)

codes = to_int8(frame, MEAN, STD)
np.testing.assert_array_equal(codes, to_int8_in_numpy(frame))
ours = milliseconds(lambda: to_int8(frame, MEAN, STD, out=codes))
numpy = milliseconds(lambda: to_int8_in_numpy(frame))
print(f"720p frame to int8 NHWC: ukernel {ours:.2f} ms, NumPy {numpy:.2f} ms")

# Writing through a transposed view changes the layout in the same call.
planes = np.empty((1, 3, 720, 1280), np.float16)
as_pixels = planes.transpose(0, 2, 3, 1)
to_float16(frame, MEAN, STD, out=as_pixels)
np.testing.assert_array_equal(planes, to_float16_in_numpy(frame))
ours = milliseconds(lambda: to_float16(frame, MEAN, STD, out=as_pixels))
numpy = milliseconds(lambda: to_float16_in_numpy(frame))
print(f"720p frame to float16 NCHW: ukernel {ours:.2f} ms, NumPy {numpy:.2f} ms")
