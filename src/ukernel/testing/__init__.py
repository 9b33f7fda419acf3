"""The conformance kit: forces each row that can run here, and compares it with the reference.

ukernel.testing.check(rmsnorm)                        # raises ConformanceError on a failure
test_rows = ukernel.testing.tests_for(backend="acme")  # for pytest, one test per row
"""

from ukernel.testing.conformance import check, subjects, tests_for
from ukernel.testing.harness import Trial
from ukernel.testing.reproduction import ConformanceError, replay
from ukernel.testing.subject import Result, Subject, check_each

__all__ = [
    "ConformanceError",
    "Result",
    "Subject",
    "Trial",
    "check",
    "check_each",
    "replay",
    "subjects",
    "tests_for",
]
