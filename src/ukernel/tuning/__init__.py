"""Timing the rows that match a problem, and saving in the profile which is fastest where."""

from ukernel.tuning.tuner import Tuning, tune

__all__ = ["Tuning", "tune"]
