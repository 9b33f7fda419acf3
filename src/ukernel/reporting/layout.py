"""Laying out text for a terminal of 80 columns."""

import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 80


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Rows of cells as lines, in columns as wide as they need to be."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def wrapped(label: str, text: str) -> list[str]:
    """Text after a label, in lines that fit a terminal. No name is broken."""
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def labelled(label: str, paragraphs: Iterable[str]) -> list[str]:
    """Paragraphs beside one label, each starting a line of its own."""
    lines: list[str] = []
    for paragraph in paragraphs:
        lines += wrapped(" " * len(label) if lines else label, paragraph)
    return lines


def in_columns(names: Sequence[str], room: int) -> list[str]:
    """Names side by side, in as many columns as fit so many characters."""
    width = max(map(len, names), default=0) + 1
    across = max((room + 1) // width, 1)
    rows = [names[start : start + across] for start in range(0, len(names), across)]
    return ["".join(name.ljust(width) for name in row).rstrip() for row in rows]
