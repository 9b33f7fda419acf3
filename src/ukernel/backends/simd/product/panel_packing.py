"""Packing weights inside a routine, one run of one panel at a time, when they are an input."""

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.runs import DepthRun
from ukernel.backends.simd.product.weights import COLUMN_MAJOR, WeightViews
from ukernel.vector import Span, Vec, View

# The first cache holds a run of this many lines at any stride, or one that spans this many bytes.
_LINES_IN_CACHE, _BYTES_IN_CACHE = 8, 32 << 10
_MAX_TILES_WITHOUT_PACKING = 8


def pack_run(
    weights: WeightViews,
    batch: Vec,
    first_column: Vec,
    out: View,
    run: DepthRun,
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
