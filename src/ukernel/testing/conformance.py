"""Which rows to check, and the ways to ask for it: a function, or one pytest test per row."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from ukernel.core.errors import ValidationError, unknown
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.plugins import backend_names
from ukernel.registry.policy import current_policy, under
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.registry.table import TABLE
from ukernel.testing.chains import sample_chains
from ukernel.testing.lookup import import_for_waiting
from ukernel.testing.reproduction import ConformanceError
from ukernel.testing.samples import AnyOperator, cases_of
from ukernel.testing.subject import Result, Subject, check_each


def subjects(
    operator: AnyOperator | None = None,
    *,
    backend: str | None = None,
    kernel: str | None = None,
    cases: Iterable[Any] | None = None,
) -> list[Subject]:
    """The rows of one operator, or of all, narrowed to a backend and a name or a glob."""
    if backend is not None and backend not in backend_names():
        raise ValidationError(unknown("backend", backend, backend_names()))
    if cases is not None and operator is None:
        raise ValidationError("cases= needs the operator that they are for")
    with under(current_policy().allowing_all()):
        if operator is None:
            import_for_waiting(backend)
        for each in operators().values() if operator is None else [operator]:
            each.implementations()  # so that rows by name have shown their faults
        for loaded in TABLE.backends():
            if loaded.name == backend and loaded.error:
                raise ConformanceError(f"backend {backend!r} failed to load: {loaded.error}")

    def is_wanted(implementation: Implementation) -> bool:
        if implementation.name == REFERENCE and REFERENCE not in (kernel, backend):
            return False
        return backend in (None, implementation.backend) and (
            kernel in (None, implementation.name) or fnmatchcase(implementation.name, str(kernel))
        )

    found, names = [], set()
    for each in operators().values() if operator is None else [operator]:
        names |= {
            implementation.name
            for implementation in each.implementations()
            if backend in (None, implementation.backend)
        }
        if implementations := list(filter(is_wanted, each.implementations())):
            own = cases_of(each, cases)
            found += [
                Subject(each, implementation, own, cases is not None)
                for implementation in implementations
            ]
    TABLE.complete(sample_chains().Fused)
    for implementation in filter(
        is_wanted, sample_chains().Fused.own_implementations.values() if operator is None else []
    ):
        chain, samples = sample_chains().sample_for(implementation)
        found.append(Subject(chain, implementation, samples))
    if kernel is not None and not found:
        hint = unknown("kernel", kernel, names)
        raise ValidationError(hint if len(hint) < 200 else f"no row is named like {kernel!r}")
    return found


def check(
    operator: AnyOperator, kernel: str | None = None, cases: Iterable[Any] | None = None
) -> list[Result]:
    """Check one row, or all of an operator's. Raises `ConformanceError` if any fails.

    A case is a `uk.Case`, or a tuple of inputs. Without any, some are guessed.
    """
    results = list(check_each(subjects(operator, kernel=kernel, cases=cases)))
    failures = [str(result) for result in results if result.status == "failed"]
    if failures:
        raise ConformanceError("\n".join(failures))
    return results


def tests_for(
    operator: AnyOperator | None = None,
    *,
    backend: str | None = None,
    cases: Iterable[Any] | None = None,
) -> Callable[..., None]:
    """A pytest function with one test per row. Assign it to a name that starts with `test_`."""
    import pytest

    found = subjects(operator, backend=backend, cases=cases)
    for implementation in waiting_implementations() if operator is None and backend else ():
        if implementation.backend == backend:
            raise ConformanceError(
                f"row {implementation.name} is for {implementation.operator}, which cannot be found"
            )
    if not found:  # pytest would skip an empty list, and the run would pass
        raise ConformanceError("there are no rows to check; import the module that registers them")

    @pytest.mark.parametrize("subject", found, ids=str)
    def test_conformance(subject: Subject) -> None:
        result = subject.check()
        if result.status == "skipped":
            pytest.skip(result.detail)
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)

    return test_conformance


tests_for.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name
