"""Showing how far a long job has come."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_Item = TypeVar("_Item")

_SECONDS_BETWEEN_LOG_LINES = 10


def with_progress(items: Iterable[_Item], total: int, doing: str) -> Iterator[_Item]:
    """The items, counted on stderr: by a bar on a terminal, or else by a line now and then."""
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        auto_refresh=False,  # a thread would disturb timings, and is unsafe beside fork
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    with contextlib.nullcontext() if bar.disable else bar:  # stopping a bar may print a blank line
        task, logged = bar.add_task(doing, total=total), bar.get_time()
        for done, item in enumerate(items, 1):
            bar.update(task, completed=done, refresh=True)
            if bar.disable and bar.get_time() > logged + _SECONDS_BETWEEN_LOG_LINES:
                print(f"{doing}: {done} of {total}", file=sys.stderr)
                logged = bar.get_time()
            yield item
