"""The right operand of a product, which is called the weights even in `matmul`.

Weights that a kernel stores are packed once, here. `panel_packing` does those that are an input.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

import ukernel as uk
from ukernel.backends.simd.counts import AnySize, ceil_div
from ukernel.backends.simd.product.formats import Format
from ukernel.toolkit import Array, aligned
from ukernel.vector import Strided, Vec, View

#: What a plan passes as a `Strided` array, its routine receives as a `View`.
AnyArray = TypeVar("AnyArray", Strided, View)

# The layouts of a matrix of (depth, columns).
PACKED, ROW_MAJOR, COLUMN_MAJOR = "packed", "row-major", "column-major"


class Slab(NamedTuple, Generic[AnySize]):
    """Where a part of the depth lies in the whole. The totals of the terms before it are kept."""

    terms_before: AnySize
    terms_after: AnySize


class Weights(NamedTuple, Generic[AnyArray, AnySize]):
    """The weights as a routine reads them.

    | `layout`       | The shape of `values`     |
    |----------------|---------------------------|
    | `PACKED`       | (batch, panels, elements) |
    | `ROW_MAJOR`    | (batch, depth, columns)   |
    | `COLUMN_MAJOR` | (batch, columns, depth)   |

    `scales` and `zeros` are (batch, panels, blocks, width), for blocks of `block` terms along the
    depth. `offsets` are (batch, panels, width): each column's sum times the left's zero point.
    With a `slab`, `depth` is only a part of the product's.
    """

    values: AnyArray
    depth: AnySize
    block: AnySize
    scales: AnyArray | None = None
    zeros: AnyArray | None = None
    offsets: AnyArray | None = None
    layout: str = PACKED
    slab: Slab[AnySize] | None = None


WeightArrays: TypeAlias = Weights[Strided, int]
WeightViews: TypeAlias = Weights[View, Vec]


def lines_of(weights: WeightViews, batch: Vec, panel: Vec, form: Format) -> View:
    """In a routine, the lines of a packed panel."""
    elements: View = weights.values[batch, panel]
    return elements.reshaped(weights.depth, form.line)


def panel_of(weights: WeightViews, batch: Vec, panel: Vec) -> WeightViews:
    """In a routine, the weights with only one panel's scales, zeros and offsets."""
    arrays = weights.scales, weights.zeros, weights.offsets
    scales, zeros, offsets = (None if x is None else x[batch, panel] for x in arrays)
    return weights._replace(scales=scales, zeros=zeros, offsets=offsets)


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """Weights of shape (batch, columns, depth), packed in panels. `Weights` explains the arrays."""

    shape: tuple[int, int, int]
    form: Format
    values: Array
    scales: Array | None
    zeros: Array | None
    offsets: Array | None

    def unpack(self) -> Array:
        """The weights as they were given."""
        (batch, columns, depth), form = self.shape, self.form
        group, panels = form.arithmetic.group, self.values.shape[1]
        steps = self.values.shape[2] // form.line
        values = _from_nibbles(self.values, form) if form.nibbles else self.values
        lines = values.reshape(batch, panels, steps, form.width, group)
        padded = lines.swapaxes(2, 3).reshape(batch, panels * form.width, steps * group)
        return padded[:, :columns, :depth].copy()


def in_panels(array: Array, width: int, group: int = 1) -> Array:
    """Pack (batch, columns, depth) as (batch, panels, steps, width·group), padded with zeros."""
    batch, columns, depth = array.shape
    panels, steps = ceil_div(columns, width), ceil_div(depth, group)
    if columns % width or depth % group:
        array = np.pad(array, [(0, 0), (0, -columns % width), (0, -depth % group)])
    packed = aligned((batch, panels, steps, width * group), array.dtype)
    # NumPy moves unsigned integers much faster than short runs, or a dtype that is not its own.
    word = f"u{array.itemsize * group}"
    words = np.ascontiguousarray(array).view(word)
    packed.view(word)[...] = words.reshape(batch, panels, width, steps).swapaxes(2, 3)
    return packed


@np.errstate(all="ignore")
def scales_and_zeros(
    quant: uk.Quantization | None, left_quant: uk.Quantization | None, batch: int, form: Format
) -> tuple[Array | None, Array | None]:
    """Pack the weights' scales, times the left operand's, and any zero points but 0."""
    if quant is None:
        return None, None
    scales: Array = np.asarray(quant.scale, np.float32)
    if left_quant:
        scales = np.asarray(scales * left_quant.arrays(0)[0])
    if quant.block and np.array_equal(halves := scales.astype(np.float16), scales):
        scales = halves
    zeros = None
    if np.any(quant.zero_point):
        given = np.asarray(quant.zero_point, np.int8)
        zeros = per_column(np.broadcast_to(given, scales.shape), batch, form)
    return per_column(scales, batch, form), zeros


def per_column(values: Array, batch: int, form: Format) -> Array:
    """Pack scales or zero points of (batch·columns, blocks). A single one makes a single panel."""
    if not (values.ndim and values.size):
        return np.full((1, 1, 1, form.width), values if values.size else 1, values.dtype)
    return in_panels(values.reshape(batch, len(values) // batch, -1), form.width)


def as_nibbles(panels: Array, form: Format) -> Array:
    """Store codes from −8 to 7, plus 8. An element has a nibble for each register of its line."""
    codes = panels.view(np.uint8).reshape(*panels.shape[:3], form.registers, form.line)
    words = aligned((*panels.shape[:3], form.line), np.dtype(f"u{form.registers // 2}"))
    words[...] = 0
    for place in range(form.registers):
        words |= (codes[..., place, :] + np.uint8(8)).astype(words.dtype) << (4 * place)
    return words


def _from_nibbles(values: Array, form: Format) -> Array:
    words = values.reshape(-1, form.line)
    nibbles = [(words >> (4 * place)) & 15 for place in range(form.registers)]
    return np.stack(nibbles, axis=1).astype(np.int8) - 8
