"""The tuner: it times the implementations that match a problem, and saves which is fastest where.

`problems.py` and `program.py` find what to time, `contest.py` measures one operator over a range
of sizes, and `saving.py` adds the measurements to the profile, which selection then reads.
"""

from ukernel.tuning.tuner import Tuning, tune, tune_program

__all__ = ["Tuning", "tune", "tune_program"]
