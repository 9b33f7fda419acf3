"""How a product loads its weights, and how it multiplies them.

Weights lie in panels, each a few registers wide. A panel has a line for each step along the depth,
and a line has, column by column, the `group` consecutive weights that one instruction takes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ukernel import vector as v
from ukernel.toolkit import FLOAT_RUN, INPUT_BLOCK
from ukernel.vector import Span, Target, Tile, Vec, View

#: Those of the targets that have integer rows of their own.
INTEGER_CAPABILITIES = (v.BYTE_DOT_PRODUCTS, v.BYTE_MATRICES)


_CHAINS = 4  # registers of sums for a single row, which keep up with memory
_HEIGHT_OF_NARROW_TILES = 8  # more would need more addresses than x86 has registers for


@dataclass(frozen=True)
class Arithmetic:
    """A way to multiply. `add(tile, rows, step, line)` takes one step along the depth.

    The left operand is read as `left`, and weights that were not packed ahead are copied as
    `right`. An instruction takes `rows` rows at once. The depth is done a `run` at a time.

    With `of_blocks`, a block of the depth is summed in that integer dtype, and then scaled into
    the float `sums`. Its weights are multiplied as if they were greater by `excess`.
    """

    add: Callable[[Tile, Sequence[Any], Any, Vec], None]
    left: str
    right: str = "int8"
    sums: str = "int32"
    group: int = 1
    rows: int = 1
    run: int = 1024
    of_blocks: str | None = None
    excess: int = 0
    by_lane: bool = False  # NEON has an instruction for it that takes one lane of a register

    @property
    def is_integer(self) -> bool:
        return self.sums == "int32"

    @property
    def block_pitch(self) -> int:
        """A left block's elements: its codes, then a word each for its scale and its excess."""
        return INPUT_BLOCK + (8 if self.left == "int8" else 4)


@dataclass(frozen=True)
class Format:
    """An arithmetic, and the tile that it works on. With `nibbles`, a weight takes 4 bits."""

    arithmetic: Arithmetic
    height: int
    registers: int
    lanes: int
    nibbles: bool = False
    steps_held: int = 1  # of a row, in one register

    @classmethod
    def choose(
        cls, target: Target, arithmetic: Arithmetic, columns: Any, nibbles: bool = False
    ) -> "Format":
        """The target's tile, or a narrower one if too much of that would be padding."""
        lanes = target.lanes(arithmetic.sums)
        held = lanes if arithmetic.by_lane and target.arch == "aarch64" else 1
        if arithmetic.of_blocks:  # both the integer and the float sums want registers
            return cls(arithmetic, 6 if target.width > 32 else 4, 2, lanes, nibbles, held)
        height, registers = target.tiles.get(arithmetic.sums, target.tiles["float32"])
        needed = (columns + (lanes - 1)) // lanes
        if registers > 2 and (-needed % registers) // 2 * 16 > needed:
            height, registers = _HEIGHT_OF_NARROW_TILES, 2
        if needed <= 1 and not nibbles:
            height, registers = _HEIGHT_OF_NARROW_TILES, 1
        return cls(arithmetic, height, registers, lanes, nibbles, held)

    @property
    def width(self) -> int:
        """The columns of a panel."""
        return self.registers * self.lanes

    @property
    def line(self) -> int:
        """The elements of a line. Nibbles share an element, one for each register."""
        return (self.lanes if self.nibbles else self.width) * self.arithmetic.group

    @property
    def heights(self) -> list[int]:
        """Those that there is code for. A tile of under four sums would be no quicker."""
        return sorted({h for h in (1, 2, 4) if h * self.registers >= _CHAINS} | {self.height})

    @property
    def panels_for_one_row(self) -> int:
        """How many a single row takes at once."""
        if self.arithmetic.of_blocks:  # whose sums do not wait for each other
            return 1
        return max(_CHAINS // (self.registers * self.arithmetic.rows), 1)

    def load(self, line: View, target: Target) -> Vec:
        """A line of weights, as the arithmetic takes it."""
        stored: Vec = line[Span(0, self.line)]
        if self.arithmetic.of_blocks and self.nibbles:
            return v.join(stored & 15, stored >> 4).view("int8")
        if self.arithmetic.of_blocks:
            return stored ^ -128 if self.arithmetic.excess else stored
        if self.nibbles:
            words = stored.wrap("int32")
            return v.join(*(_nibble(words, place, target) for place in range(self.registers)))
        return stored if self.arithmetic.is_integer else stored.to(self.arithmetic.sums)


def _nibble(words: Vec, place: int, target: Target) -> Vec:
    """One nibble of each word, less 8, as a float."""
    if "lookup16 floats" in target.intrinsics:
        values = (v.lane_numbers("int32", 16) - 8).to("float32")
        return v.instruction("lookup16 floats", "float32", values, words >> 4 * place)
    # Where it lies, the nibble is the units of a float of this size.
    size = 2.0 ** (23 - 4 * place)
    bits = words & 15 << 4 * place | v.constant(size, "float32").view("int32")
    return bits.view("float32") - (size + 8)


def _fused(tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    for r, row in enumerate(rows):
        tile[r] = v.fma(_word(row, step), line, tile[r])


def _widening(tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    for r, row in enumerate(rows):
        tile[r] += row[step].spread(line.lanes).wrap("int32") * line.wrap("int32")


def _pairs(tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    """x86's product of bytes saturates at 16 bits, so they are widened first."""
    for r, row in enumerate(rows):
        tile[r] += v.instruction("dot pairs", "int32", _repeated(row, step, line), v.widen(line))


def _quads(wanted: str, tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    for r, row in enumerate(rows):
        operands = [line, _shifted(_repeated(row, step, line), wanted)]
        if wanted == "uint8":  # LLVM 20 takes x86's bytes only as words; later ones take either
            operands = [v.reinterpret(x, "int32") for x in reversed(operands)]
        tile[r] = v.instruction(f"dot_{wanted}", "int32", tile[r], *operands)


def _unsigned_quads(tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    """Here the weights are the operand that x86 takes as unsigned."""
    for r, row in enumerate(rows):
        operands = (v.reinterpret(x, "int32") for x in (line, _repeated(row, step, line)))
        tile[r] = v.instruction("dot_uint8", "int32", tile[r], *operands)


def _nibble_pairs(tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    """Sums of 16 bits. Half a block of products of nibbles and codes cannot overflow them."""
    for r, row in enumerate(rows):
        tile[r] += v.instruction("dot byte pairs", "int16", line, _repeated(row, step, line))


def _matrices(tile: Tile, rows: Sequence[View], step: Vec, line: Vec) -> None:
    """Each instruction gives 2×2 sums, so a pair of rows is held as `in_rows` describes."""
    for r in range(0, len(rows), 2):
        pair = _shifted(v.join(*(row[Span(8 * step, 8)] for row in rows[r : r + 2])), "int8")
        pairs = v.join(*[pair] * ((line.lanes or 0) // 16))
        sums = v.instruction("matrix_int8", "int32", v.join(tile[r], tile[r + 1]), pairs, line)
        tile[r], tile[r + 1] = v.split(sums, (sums.lanes or 0) // 2)


def in_rows(tile: Tile, arithmetic: Arithmetic) -> list[Vec]:
    """A tile's sums, row by row. Two rows that were done at once take turns, two columns each."""
    held = list(tile)
    if arithmetic.rows == 1:
        return held
    columns = range(held[0].lanes or 0)
    return [
        first.pick([column // 2 * 4 + 2 * row + column % 2 for column in columns], second)
        for first, second in zip(held[::2], held[1::2], strict=True)
        for row in range(2)
    ]


def _shifted(codes: Vec, dtype: str) -> Vec:
    """Bytes of the other signedness, moved by 128. For few columns, that beats a copy."""
    return codes if codes.dtype == dtype else (codes ^ 128).view(dtype)


class Held(NamedTuple):
    """Some steps of a row, in a register. It stands in for the row, with Python ints as steps."""

    words: Vec
    dtype: str


def as_words(row: View) -> View:
    """A row with one element for each step."""
    return row if "float" in row.dtype else row.reshaped(row.shape[0], dtype="int32")


def _word(row: View | Held, step: Any) -> Vec:
    word: Vec = v.lane(row.words, step) if isinstance(row, Held) else as_words(row)[step]
    return word


def _repeated(row: View, step: Vec, line: Vec) -> Vec:
    """A step's 32 bits of a row, once for each column."""
    group = 2 if row.dtype == "int16" else 4
    return v.reinterpret(_word(row, step).spread((line.lanes or 0) // group), row.dtype)


def floats(name: str) -> Arithmetic:
    """For outputs of this dtype."""
    name = name if name == "float64" else "float32"
    return Arithmetic(_fused, left=name, right=name, sums=name, run=FLOAT_RUN, by_lane=True)


# By the instruction that each needs, best first.
_INTEGERS = {
    "matrix_int8": Arithmetic(_matrices, left="int8", group=8, rows=2),
    "dot_int8": Arithmetic(functools.partial(_quads, "int8"), left="int8", group=4, by_lane=True),
    "dot_uint8": Arithmetic(functools.partial(_quads, "uint8"), left="uint8", group=4),
    "dot pairs": Arithmetic(_pairs, left="int16", group=2),
}
_ANY_INTEGERS = Arithmetic(_widening, left="int16")


def integers_on(target: Target) -> Arithmetic:
    """The target's best way to multiply bytes. Each is exact."""
    return next((a for name, a in _INTEGERS.items() if name in target.intrinsics), _ANY_INTEGERS)


def blocks_on(target: Target, nibbles: bool) -> Arithmetic:
    """The same, where each block of both operands has a scale."""
    names, sums, excess = target.intrinsics, "int32", 8 * nibbles
    integers = next((_INTEGERS[x] for x in ("dot_int8", "dot pairs") if x in names), _ANY_INTEGERS)
    if "dot_uint8" in names:
        integers, excess = Arithmetic(_unsigned_quads, left="int8", group=4), excess or 128
    elif nibbles and "dot byte pairs" in names:
        integers, sums = Arithmetic(_nibble_pairs, left="int8", group=4), "int16"
    return replace(integers, sums="float32", run=1 << 40, of_blocks=sums, excess=excess)
