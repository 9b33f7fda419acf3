"""The headline speed-ups as a picture."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import Table

COLOURS = "#1f5fa8", "#f0a030"


def draw(tables: Sequence[Table], cpu: str, path: Path) -> None:
    """Bars start at 1× on a logarithmic axis, so that a loss points the other way."""
    series = {
        table.rows[0]["_size"]: {row["case"]: row["speed-up"] for row in table.rows}
        for table in tables
        if table.rows
    }
    first_ratio = {
        name: ratio for ratios in reversed(series.values()) for name, ratio in ratios.items()
    }
    names = sorted(first_ratio, key=first_ratio.__getitem__, reverse=True)
    figure = Figure((8, 1.6 + 0.34 * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    for place, (size, ratios) in enumerate(series.items()):
        bars = axes.barh(
            [names.index(name) - 0.4 + (place + 0.5) * height for name in ratios],
            [ratio - 1 for ratio in ratios.values()],
            height,
            left=1,
            color=COLOURS[place],
            label=f"{size:,} elements",
        )
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=8)

    every = np.log2([1, *(ratio for ratios in series.values() for ratio in ratios.values())])
    low, high = every.min() - 0.4, every.max() + 0.4
    ticks = 2 ** np.arange(np.ceil(low), high)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(2**low, 2**high), ylim=(len(names) - 0.4, -0.6), axisbelow=True)
    axes.set_xlabel(f"Right of 1×, ukernel is faster. {cpu}.")
    axes.set_title("ukernel's speed over the fastest peer's, on one thread", loc="left")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="0.9")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text as text keeps the file small
        figure.savefig(path)
