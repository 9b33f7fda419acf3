"""`uk.report`: what was detected on a machine, and what is chosen for it."""

from ukernel.reporting.layout import aligned, wrapped
from ukernel.reporting.report import Report, report

__all__ = ["Report", "aligned", "report", "wrapped"]
