"""The report as its callers see it: a summary, a full text, and plain data."""

import copy
import json
from typing import Any, cast

from ukernel.core.cpu import Cpu
from ukernel.reporting.facts import Facts, gather
from ukernel.reporting.text import full_text, summary_text


class Report:
    """What ukernel does on one CPU. Printed, it is one screen, to be pasted into a bug report."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def full(self) -> str:
        """The report with nothing left out, and the implementation chosen for each dtype."""
        return full_text(self._facts)

    def as_dict(self) -> dict[str, Any]:
        """All of the report, as plain data."""
        return cast("dict[str, Any]", copy.deepcopy(self._facts))

    def to_json(self) -> str:
        """`as_dict()`, as JSON text."""
        return json.dumps(self._facts, indent=2)

    def __repr__(self) -> str:
        return summary_text(self._facts)


def report(cpu: Cpu | None = None) -> Report:
    """The features, backends and choices of this machine, or of `cpu`. Nothing is compiled."""
    return Report(gather(cpu))
