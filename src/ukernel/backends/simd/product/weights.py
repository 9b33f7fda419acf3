"""The right operand of a product, which is called the weights even in `matmul`.

Weights that a kernel stores are packed once, in NumPy. Others are packed by generated code while
the product runs, one run of one panel at a time.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format
from ukernel.toolkit import Array, aligned
from ukernel.vector import Span, Strided, Vec, View

if TYPE_CHECKING:
    from ukernel.backends.simd.product.runs import DepthRun

#: What a plan passes as a `Strided` array or a size, its routine receives as a `View` or a `Vec`.
AnyArray = TypeVar("AnyArray", Strided, View)
AnySize = TypeVar("AnySize", int, Vec)

# The layouts of a matrix of (depth, columns).
PACKED, ROW_MAJOR, COLUMN_MAJOR = "packed", "row-major", "column-major"

# The first cache holds a run of this many lines at any stride, or one that spans this many bytes.
_LINES_IN_CACHE, _BYTES_IN_CACHE = 8, 32 << 10
_MAX_TILES_WITHOUT_PACKING = 8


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
    panels, steps = -(-columns // width), -(-depth // group)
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
        words |= (codes[..., place, :] + np.uint8(8)).astype(words.dtype) << 4 * place
    return words


def _from_nibbles(values: Array, form: Format) -> Array:
    words = values.reshape(-1, form.line)
    nibbles = [(words >> 4 * place & 15).astype(np.int8) - 8 for place in range(form.registers)]
    return np.stack(nibbles, axis=1)


def pack_run(
    weights: WeightViews,
    batch: Vec,
    first_column: Vec,
    out: View,
    run: "DepthRun",
    buffer: View,
    form: Format,
) -> View:
    """In a routine, the lines of one run of one panel: in `buffer`, or in place if that is as good.

    The columns beyond those of `out` may hold any value.
    """
    matrix, lines = weights.values[batch], buffer.reshaped(run.steps, form.line)
    width = v.at_most(out.shape[2] - first_column, form.width)
    if weights.layout == COLUMN_MAJOR:
        _pack_columns(matrix[first_column:, run.start :], width, run.length, lines, form)
        return lines
    source: View = matrix[run.start :, first_column:]
    if not (source.is_contiguous and source.dtype == lines.dtype and form.arithmetic.group == 1):
        _pack_rows(source, width, run.length, lines, form)
        return lines

    # A copy pays if many tiles read it, or if the lines would evict each other between two tiles.
    pitch, rows = matrix.strides[0], out.shape[1]
    fits_in_cache = (run.length <= _LINES_IN_CACHE) | (run.length * abs(pitch) <= _BYTES_IN_CACHE)
    has_few_tiles = fits_in_cache & (rows <= _MAX_TILES_WITHOUT_PACKING * form.height)
    is_quick_in_place = has_few_tiles | (rows <= form.height)
    # A partial panel may read on into the next lines, if there are enough and no gap between them.
    has_no_gaps = pitch == matrix.shape[1] * (toolkit.bits(source.dtype) // 8)
    has_lines_after = run.start + run.length + form.width <= weights.depth
    stays = is_quick_in_place & ((width == form.width) | (has_no_gaps & has_lines_after))
    with v.when(~stays):
        _pack_rows(source, width, run.length, lines, form)
    return lines.unless(stays, source)


def _pack_rows(source: View, width: Vec, length: Vec, lines: View, form: Format) -> None:
    """Each group of rows is interleaved into one line."""
    group = form.arithmetic.group
    by_column = [row * form.width + column for column in range(form.width) for row in range(group)]
    for span in v.over(width, form.width):
        for step in v.loop(lines.shape[0]):
            rows = []
            for index in (step * group + row for row in range(group)):
                values = _as_packed(source[v.at_most(index, length - 1), span], lines.dtype)
                rows.append(values if group == 1 else v.where(index < length, values, 0))
            lines[step, Span(0, form.line)] = v.join(*rows).pick(by_column)


def _pack_columns(source: View, width: Vec, length: Vec, lines: View, form: Format) -> None:
    """A square of groups at a time is transposed in registers."""
    group, side = form.arithmetic.group, form.lanes
    word = f"uint{toolkit.bits(lines.dtype) * group}"
    for first in v.loop(0, form.width, side):
        columns = [source[v.at_most(first + column, width - 1)] for column in range(side)]
        for span in v.over(length, side * group):
            square = [_as_packed(column[span], lines.dtype) for column in columns]
            if source.dtype == "uint8":  # the zeros that pad it have become −128
                square = [span.filled(values, 0) for values in square]
            transposed = v.transpose([v.reinterpret(values, word) for values in square])
            for step, words in enumerate(transposed):
                place = Span(first * group, side * group)
                lines[span.start // group + step, place] = v.reinterpret(words, lines.dtype)


def _as_packed(values: Vec, dtype: str) -> Vec:
    """Unsigned codes are stored less 128."""
    return (values ^ 128).view(dtype) if values.dtype == "uint8" else values.to(dtype)
