"""How a product loads its weights, and which instructions multiply them.

Weights are packed in panels, each a few registers wide. A panel has a line for each step along the
depth. A line holds, column by column, the `group` consecutive weights that one instruction takes.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ukernel import vector as v
from ukernel.backends.simd.counts import ceil_div
from ukernel.toolkit import FLOAT_RUN, INPUT_BLOCK
from ukernel.vector import Bool, Int, Span, Target, Tile, Vec, View

#: A target that extends another with one of these gets integer products of its own.
INTEGER_CAPABILITIES = (v.BYTE_DOT_PRODUCTS, v.BYTE_MATRICES)

_MIN_ACCUMULATORS = 4  # registers of sums; fewer would wait for each other
_HEIGHT_OF_NARROW_TILES = 8  # more would need more addresses than x86 has registers for
_TOLERATED_PADDING = 8  # one register in so many; a narrower tile would lose more than that
_WHOLE_DEPTH = 1 << 40  # a run that is never cut


class RowInRegister(NamedTuple):
    """A few steps of a left row, loaded at once. Its steps are indexed by Python ints."""

    words: Vec
    dtype: str


LeftRow: TypeAlias = View | RowInRegister
Step: TypeAlias = Vec | int


@dataclass(frozen=True)
class Arithmetic:
    """A way to multiply. `add(tile, rows, step, line)` takes one step along the depth.

    The left operand is read in the dtype `left`, and weights that were not packed ahead are copied
    to the dtype `right`. One instruction takes `group` terms of each of `rows` rows. The depth is
    summed in runs of up to `run` terms.

    With `block_sums`, each block of the depth is summed in that integer dtype, and is then scaled
    and added to the float `sums`. Its weights are multiplied as if they were greater by `excess`.
    """

    add: Callable[[Tile, Sequence[LeftRow], Step, Vec], None]
    left: str
    right: str = "int8"
    sums: str = "int32"
    group: int = 1
    rows: int = 1
    run: int = 1024
    block_sums: str | None = None
    excess: int = 0
    by_lane: bool = False  # whether NEON's instruction can take one lane of a register

    @property
    def is_integer(self) -> bool:
        """Whether the sums of the whole depth are exact integers."""
        return self.sums == "int32"

    @property
    def block_pitch(self) -> int:
        """The elements of a left block: its codes, and a word each for its scale and its excess."""
        return INPUT_BLOCK + (8 if self.left == "int8" else 4)


@dataclass(frozen=True)
class Format:
    """An arithmetic, and the register tile that it works on.

    The tile has `height` rows of `registers` registers of `lanes` sums. With `nibbles`, a weight is
    stored in 4 bits. `steps_per_load` steps of a left row are loaded into one register.
    """

    arithmetic: Arithmetic
    height: int
    registers: int
    lanes: int
    nibbles: bool = False
    steps_per_load: int = 1

    @classmethod
    def candidates(
        cls, target: Target, arithmetic: Arithmetic, columns: Int, nibbles: bool = False
    ) -> Iterator[tuple["Format", Bool]]:
        """Formats for so many columns, each with its condition. The first that holds is best.

        The last is the target's own tile. The others are narrower, and so have less padding.
        """
        lanes = target.lanes(arithmetic.sums)
        # SVE multiplies by a lane only within each 16 bytes, so this is for NEON's own width.
        is_neon = "neon" in target.features and target.width == 16
        steps_per_load = lanes if arithmetic.by_lane and is_neon else 1

        def tile(height: int, registers: int) -> Format:
            height = max(height // arithmetic.rows, 1) * arithmetic.rows
            return cls(arithmetic, height, registers, lanes, nibbles, steps_per_load)

        if arithmetic.block_sums:  # both the integer and the float sums need registers
            yield tile(6 if target.width > 32 else 4, 2), True
            return
        height, registers = target.tiles.get(arithmetic.sums, target.tiles["float32"])
        if nibbles:  # a nibble for each register makes an element of 8 or 16 bits
            registers = 4 if registers >= 4 else 2
        else:
            yield tile(_HEIGHT_OF_NARROW_TILES, 1), columns <= lanes
        if registers > 2:
            needed = ceil_div(columns, lanes)
            spared = (-needed % registers) // 2 * 2  # registers of padding that pairs would save
            yield tile(_HEIGHT_OF_NARROW_TILES, 2), spared * _TOLERATED_PADDING > needed
        yield tile(height, registers), True

    @property
    def width(self) -> int:
        """The columns of a panel."""
        return self.registers * self.lanes

    @property
    def line(self) -> int:
        """The elements of a line. An element of nibbles has one for each register."""
        return (self.lanes if self.nibbles else self.width) * self.arithmetic.group

    @property
    def heights(self) -> list[int]:
        """The heights of tile that get code. One with too few sums would be no quicker."""
        lower = (height for height in (1, 2, 4) if height < self.height)
        return [*(h for h in lower if h * self.registers >= _MIN_ACCUMULATORS), self.height]

    @property
    def panels_for_one_row(self) -> int:
        """How many panels a single row takes at once, to have enough independent sums."""
        if self.arithmetic.block_sums:  # the sums of blocks are independent already
            return 1
        return max(_MIN_ACCUMULATORS // (self.registers * self.arithmetic.rows), 1)

    def load(self, line: View, target: Target) -> Vec:
        """Load a line of weights, in the form that the arithmetic takes."""
        stored: Vec = line[Span(0, self.line)]
        if self.arithmetic.block_sums and self.nibbles:
            return v.join(stored & 15, stored >> 4).view("int8")
        if self.arithmetic.block_sums:
            return stored ^ -128 if self.arithmetic.excess else stored
        if self.nibbles:
            words = stored.wrap("int32")
            return v.join(*(_nibble(words, place, target) for place in range(self.registers)))
        return stored if self.arithmetic.is_integer else stored.to(self.arithmetic.sums)


def _nibble(words: Vec, place: int, target: Target) -> Vec:
    """One nibble of each word, less 8, as a float."""
    if "lookup16 floats" in target.intrinsics:
        values = (v.lane_numbers("int32", 16) - 8).to("float32")
        return v.instruction("lookup16 floats", "float32", values, words >> (4 * place))
    # In the mantissa of this power of two, the nibble's bits count whole units where they are.
    power = 2.0 ** (23 - 4 * place)
    bits = (words & (15 << (4 * place))) | v.constant(power, "float32").view("int32")
    return bits.view("float32") - (power + 8)


def _add_floats(tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    for r, row in enumerate(rows):
        tile[r] = v.fma(_word(row, step), line, tile[r])


def _add_widened(tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    """This needs no special instruction, so it serves any target."""
    for r, row in enumerate(rows):
        assert isinstance(row, View)
        tile[r] += row[step].spread(line.lanes).wrap("int32") * line.wrap("int32")


def _add_pairs(tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    """x86's product of bytes saturates at 16 bits, so the bytes are widened first."""
    for r, row in enumerate(rows):
        tile[r] += v.instruction("dot pairs", "int32", _broadcast(row, step, line), v.widen(line))


def _add_quads(left: str, tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    """One instruction adds four products of signed weights and codes of the dtype `left`."""
    for r, row in enumerate(rows):
        operands = [line, _shifted(_broadcast(row, step, line), left)]
        if left == "uint8":  # LLVM 20 takes x86's bytes only as words; later ones take either
            operands = [v.reinterpret(x, "int32") for x in reversed(operands)]
        tile[r] = v.instruction(f"dot_{left}", "int32", tile[r], *operands)


def _add_unsigned_quads(tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    """Here the weights are the operand that x86 takes as unsigned."""
    for r, row in enumerate(rows):
        operands = (v.reinterpret(x, "int32") for x in (line, _broadcast(row, step, line)))
        tile[r] = v.instruction("dot_uint8", "int32", tile[r], *operands)


def _add_nibble_pairs(tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    """The sums have 16 bits, which half a block of products of nibbles and codes cannot exceed."""
    for r, row in enumerate(rows):
        tile[r] += v.instruction("dot byte pairs", "int16", line, _broadcast(row, step, line))


def _add_matrices(tile: Tile, rows: Sequence[LeftRow], step: Step, line: Vec) -> None:
    """Each instruction gives 2×2 sums, so the tile holds pairs of rows interleaved."""
    views = [row for row in rows if isinstance(row, View)]
    for r in range(0, len(rows), 2):
        pair = _shifted(v.join(*(row[Span(8 * step, 8)] for row in views[r : r + 2])), "int8")
        pairs = v.join(*[pair] * ((line.lanes or 0) // 16))
        sums = v.instruction("matrix_int8", "int32", v.join(tile[r], tile[r + 1]), pairs, line)
        tile[r], tile[r + 1] = v.split(sums, (sums.lanes or 0) // 2)


def rows_of(tile: Tile, arithmetic: Arithmetic) -> list[Vec]:
    """A tile's sums, row by row. Two rows that were done at once alternate, two columns each."""
    vectors = list(tile)
    if arithmetic.rows == 1:
        return vectors
    columns = range(vectors[0].lanes or 0)
    return [
        first.pick([column // 2 * 4 + 2 * row + column % 2 for column in columns], second)
        for first, second in zip(vectors[::2], vectors[1::2], strict=True)
        for row in range(2)
    ]


def _shifted(codes: Vec, dtype: str) -> Vec:
    """Move bytes of the other signedness by 128. For few columns, that is quicker than a copy."""
    return codes if codes.dtype == dtype else (codes ^ 128).view(dtype)


def as_words(row: View) -> View:
    """View a left row with one element for each step."""
    return row if "float" in row.dtype else row.reshaped(row.shape[0], dtype="int32")


def _word(row: LeftRow, step: Step) -> Vec:
    if isinstance(row, RowInRegister):
        return v.lane(row.words, step)
    word: Vec = as_words(row)[step]
    return word


def _broadcast(row: LeftRow, step: Step, line: Vec) -> Vec:
    """A step's 32 bits of a left row, repeated for each column of the line."""
    group = 2 if row.dtype == "int16" else 4
    return v.reinterpret(_word(row, step).spread((line.lanes or 0) // group), row.dtype)


def floats(output: str) -> Arithmetic:
    """The arithmetic for float outputs of this dtype."""
    name = "float64" if output == "float64" else "float32"
    return Arithmetic(_add_floats, left=name, right=name, sums=name, run=FLOAT_RUN, by_lane=True)


# The keys are the intrinsics that each needs. The best comes first.
_INTEGERS = {
    "matrix_int8": Arithmetic(_add_matrices, left="int8", group=8, rows=2),
    "dot_int8": Arithmetic(
        functools.partial(_add_quads, "int8"), left="int8", group=4, by_lane=True
    ),
    "dot_uint8": Arithmetic(functools.partial(_add_quads, "uint8"), left="uint8", group=4),
    "dot pairs": Arithmetic(_add_pairs, left="int16", group=2),
}
_ANY_INTEGERS = Arithmetic(_add_widened, left="int16")


def integers_on(target: Target) -> Arithmetic:
    """The target's best way to multiply bytes. Every one of them is exact."""
    available = (each for name, each in _INTEGERS.items() if name in target.intrinsics)
    return next(available, _ANY_INTEGERS)


def blocks_on(target: Target, nibbles: bool) -> Arithmetic:
    """The target's best way to multiply bytes where each block of both operands has a scale."""
    sums, excess = "int32", 8 if nibbles else 0
    if "dot_uint8" in target.intrinsics:
        integers = Arithmetic(_add_unsigned_quads, left="int8", group=4)
        excess = 8 if nibbles else 128
    elif nibbles and "dot byte pairs" in target.intrinsics:
        integers, sums = Arithmetic(_add_nibble_pairs, left="int8", group=4), "int16"
    else:
        names = (name for name in ("dot_int8", "dot pairs") if name in target.intrinsics)
        integers = next((_INTEGERS[name] for name in names), _ANY_INTEGERS)
    return replace(integers, sums="float32", run=_WHOLE_DEPTH, block_sums=sums, excess=excess)
