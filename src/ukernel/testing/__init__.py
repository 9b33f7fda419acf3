"""The conformance kit, which compares each implementation that can run here with the reference.

ukernel.testing.check(rmsnorm)                         # raises ConformanceError on a failure
test_acme = ukernel.testing.tests_for(backend="acme")  # for pytest, one test per implementation

A *subject* is an implementation with its cases. Its operator's *harness* turns the cases into
*trials*, and examines each in a child process.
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
