"""Decodes the int8 head of a YOLO-style detector, straight from strided slices of it.

Each of the head's rows is a box: its centre (2 codes), its size (2), and 81 scores.
"""

import timeit

import numpy as np

import ukernel as uk

CODES = uk.Quantization(scale=0.04, zero_point=12)
GRID, CELL_PIXELS = 80, 8
ANCHOR_SIZES = np.array([[12, 16], [20, 36], [40, 28]], np.float32)

# For each box, its cell's column and row, and its anchor's width and height.
anchor, row, column = np.indices((len(ANCHOR_SIZES), GRID, GRID)).reshape(3, -1)
CELLS, ANCHORS = np.column_stack([column, row]).astype(np.float32), ANCHOR_SIZES[anchor]


@uk.fuse
def centres(codes, cells):
    return (uk.sigmoid(uk.dequantize(codes, quant=CODES)) + cells) * CELL_PIXELS


@uk.fuse
def sizes(codes, anchors):
    return uk.exp(uk.dequantize(codes, quant=CODES)) * anchors


@uk.fuse
def scores(codes):  # depends on one byte only, so it becomes a table
    return uk.sigmoid(uk.dequantize(codes, quant=CODES))


def decode(head, boxes):
    centres(head[:, :2], CELLS, out=boxes[:, :2])
    sizes(head[:, 2:4], ANCHORS, out=boxes[:, 2:4])
    scores(head[:, 4:], out=boxes[:, 4:])


def decode_in_numpy(head, boxes):
    x = (head.astype(np.float32) - CODES.zero_point) * CODES.scale
    boxes[:, :2] = (1 / (1 + np.exp(-x[:, :2])) + CELLS) * CELL_PIXELS
    boxes[:, 2:4] = np.exp(x[:, 2:4]) * ANCHORS
    boxes[:, 4:] = 1 / (1 + np.exp(-x[:, 4:]))


def milliseconds(function):
    return 1e3 * min(timeit.repeat(function, number=1, repeat=10))


head = np.random.default_rng(0).integers(-128, 128, (len(CELLS), 85), np.int8)
boxes, expected = np.zeros((2, *head.shape), np.float32)

ours = milliseconds(lambda: decode(head, boxes))
numpy = milliseconds(lambda: decode_in_numpy(head, expected))
np.testing.assert_allclose(boxes, expected, rtol=2e-6)
print(f"The scores run on {scores.explain(head[:, 4:]).chosen}")
print(f"{len(head):,} boxes: ukernel {ours:.2f} ms, NumPy {numpy:.2f} ms")
