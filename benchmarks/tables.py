"""Results, and their Markdown."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Table:
    """Each row maps columns to values. A column whose name starts with `_` is for JSON only."""

    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def summarise(self, column: str, worst: Any = min) -> None:
        """Note the geometric mean of a column of ratios, and its worst case."""
        mean = statistics.geometric_mean(row[column] for row in self.rows)
        loser = worst(self.rows, key=lambda row: row[column])
        summary = f"geometric mean {mean:.2f}×, worst {loser[column]:.2f}× ({loser['case']})"
        title = column[0].upper() + column[1:]
        self.notes.insert(0, f"{title} over {len(self.rows)} cases: {summary}.")

    def markdown(self) -> str:
        columns = dict.fromkeys(key for row in self.rows for key in row if key[0] != "_")
        rule = [
            "---" if any(isinstance(row.get(key), str) for row in self.rows) else "---:"
            for key in columns
        ]
        body = [[_cell(row.get(key)) for key in columns] for row in self.rows]
        grid = [f"| {' | '.join(cells)} |" for cells in (columns, rule, *body) if cells]
        notes = [f"- {note}" for note in self.notes]
        return "\n\n".join(filter(None, [f"### {self.title}", "\n".join(grid), "\n".join(notes)]))


def _cell(value: Any) -> str:
    if isinstance(value, float) and value:
        return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"  # three figures
    if isinstance(value, int):
        return f"{value:,}"
    return "–" if value is None else str(value)
