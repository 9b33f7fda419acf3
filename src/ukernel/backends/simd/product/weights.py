"""The right operand of a product: packed once in NumPy, or copied in passing by generated code."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format
from ukernel.toolkit import Array, aligned
from ukernel.vector import Span, Vec, View

_FEW_LINES, _COMPACT = 8, 32 << 10  # what a first cache holds: lines at any stride, and bytes


class Weights(NamedTuple):
    """What the product reads. Its arrays start with the batch; all but `values` may be `None`.

    By `layout`, `values` are packed "panels", (batch, panels, elements); or they lie as "lines",
    (batch, depth, columns), or as "columns", (batch, columns, depth). `scales` and `zeros` are
    (batch, panels, blocks, width), for blocks of `block` along the depth. `offsets`, (batch,
    panels, width), are the sums of a row of the left operand's zero point.
    """

    values: Any
    depth: Any
    block: Any
    scales: Any = None
    zeros: Any = None
    offsets: Any = None
    layout: str = "panels"

    def lines(self, batch: Vec, panel: Vec, form: Format) -> View:
        """A packed panel."""
        panel_values: View = self.values[batch, panel]
        return panel_values.reshaped(self.depth, form.line)

    def of_panel(self, batch: Vec, panel: Vec) -> "Weights":
        """With the scales, zeros and offsets of one panel."""
        arrays = {name: getattr(self, name) for name in ("scales", "zeros", "offsets")}
        return self._replace(**{k: x[batch, panel] for k, x in arrays.items() if x is not None})


@dataclass(frozen=True, eq=False)
class Packed:
    """Weights of shape (batch, columns, depth), in panels. See `Weights` for the arrays."""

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
        whole = lines.swapaxes(2, 3).reshape(batch, panels * form.width, steps * group)
        return whole[:, :columns, :depth].copy()


def in_panels(array: Array, width: int, group: int = 1) -> Array:
    """(batch, columns, depth) as (batch, panels, steps, width·group), padded with zeros."""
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


def per_column(values: Array, batch: int, form: Format) -> Array:
    """Scales or zero points, (all the batch's columns, any blocks), in panels. Or one for all."""
    if not (values.ndim and values.size):
        return np.full((1, 1, 1, form.width), values if values.size else 1, values.dtype)
    return in_panels(values.reshape(batch, len(values) // batch, -1), form.width)


def as_nibbles(panels: Array, form: Format) -> Array:
    """Codes from −8 to 7, plus 8, with those of a line's registers side by side in one element."""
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


def lines_of_run(
    weights: Weights, batch: Vec, left_edge: Vec, out: View, run: Any, spare: View, form: Format
) -> View:
    """In a routine, one run of one panel. Columns beyond those of `out` get any value."""
    matrix, lines = weights.values[batch], spare.reshaped(run.steps, form.line)
    width = v.at_most(out.shape[2] - left_edge, form.width)
    if weights.layout == "columns":
        _copy_columns(matrix[left_edge:, run.start :], width, run.length, lines, form)
        return lines
    source: View = matrix[run.start :, left_edge:]
    if not (source.is_contiguous and source.dtype == lines.dtype and form.arithmetic.group == 1):
        _copy_lines(source, width, run.length, lines, form)
        return lines
    # A copy pays if many tiles read it, and its lines would otherwise evict each other.
    pitch: Any = source.strides[0]
    is_cheap = (run.length <= _FEW_LINES) | (run.length * abs(pitch) <= _COMPACT)
    is_cheap = is_cheap & (out.shape[1] <= 8 * form.height) | (out.shape[1] <= form.height)
    # A part of a panel reads on into the next lines, if that is all that lies there.
    is_dense = pitch == matrix.shape[1] * (toolkit.bits(source.dtype) // 8)
    has_more = run.start + run.length + form.width <= weights.depth
    stays = is_cheap & ((width == form.width) | is_dense & has_more)
    with v.when(~stays):
        _copy_lines(source, width, run.length, lines, form)
    return lines.unless(stays, source)


def _copy_lines(source: View, width: Vec, length: Vec, lines: View, form: Format) -> None:
    group = form.arithmetic.group
    by_column = [row * form.width + column for column in range(form.width) for row in range(group)]
    for span in v.over(width, form.width):
        for step in v.loop(lines.shape[0]):
            rows = []
            for index in (step * group + row for row in range(group)):
                values = _converted(source[v.at_most(index, length - 1), span], lines.dtype)
                rows.append(values if group == 1 else v.where(index < length, values, 0))
            lines[step, Span(0, form.line)] = v.join(*rows).pick(by_column)


def _copy_columns(source: View, width: Vec, length: Vec, lines: View, form: Format) -> None:
    """A square of groups at a time is transposed in registers."""
    group, side = form.arithmetic.group, form.lanes
    word = f"uint{toolkit.bits(lines.dtype) * group}"
    for first in v.loop(0, form.width, side):
        columns = [source[v.at_most(first + column, width - 1)] for column in range(side)]
        for span in v.over(length, side * group):
            square = [_converted(column[span], lines.dtype) for column in columns]
            if source.dtype == "uint8":  # whose zeros of padding have become −128
                square = [span.filled(values, 0) for values in square]
            turned = v.transpose([v.reinterpret(values, word) for values in square])
            for step, words in enumerate(turned):
                place = Span(first * group, side * group)
                lines[span.start // group + step, place] = v.reinterpret(words, lines.dtype)


def _converted(values: Vec, dtype: str) -> Vec:
    """Unsigned codes are stored less 128."""
    return (values ^ 128).view(dtype) if values.dtype == "uint8" else values.to(dtype)
