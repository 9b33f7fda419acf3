"""The conformance kit: forces each row that can run here, and compares it with the reference.

ukernel.testing.check(rmsnorm)                        # raises ConformanceError on a failure
test_rows = ukernel.testing.tests_for(backend="acme")  # for pytest, one test per row
"""

from ukernel.testing.conformance import (
    ConformanceError,
    Result,
    Subject,
    check,
    subjects,
    tests_for,
)

__all__ = ["ConformanceError", "Result", "Subject", "check", "subjects", "tests_for"]
