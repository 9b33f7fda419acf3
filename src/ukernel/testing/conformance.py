"""Which implementations to check, and how to ask for it: by a function, or by tests for pytest."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from ukernel.core.errors import ValidationError, unknown
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.plugins import backend_names
from ukernel.registry.policy import current_policy, under
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.registry.table import TABLE
from ukernel.testing.lookup import import_for_waiting
from ukernel.testing.reproduction import ConformanceError
from ukernel.testing.samples import AnyOperator, cases_of, sample_chains
from ukernel.testing.subject import Result, Subject, check_each

_MAX_HINT_LENGTH = 200  # a list of every implementation's name would help nobody


def subjects(
    operator: AnyOperator | None = None,
    *,
    backend: str | None = None,
    kernel: str | None = None,
    cases: Iterable[object] | None = None,
) -> list[Subject]:
    """The implementations of one operator, or of all, narrowed to a backend and a name or a glob.

    The policy hides none of them, and one that is opt-in need not be enabled.
    """
    if backend is not None and backend not in backend_names():
        raise ValidationError(unknown("backend", backend, backend_names()))
    if cases is not None and operator is None:
        raise ValidationError("cases= needs the operator that they are for")
    tables = _load(operator, backend)

    def is_wanted(implementation: Implementation) -> bool:
        name = implementation.name
        if name == REFERENCE and REFERENCE not in (kernel, backend):
            return False
        has_the_name = kernel is None or name == kernel or fnmatchcase(name, kernel)
        return has_the_name and backend in (None, implementation.backend, implementation.owner)

    found = []
    for each, table in tables.items():
        if wanted := list(filter(is_wanted, table)):
            chosen = cases_of(each, cases)
            found += [Subject(each, one, chosen, cases is not None) for one in wanted]
    if operator is None:
        chains = sample_chains()
        TABLE.complete(chains.Fused)
        for shared in filter(is_wanted, chains.Fused.own_implementations.values()):
            chain, samples = chains.sample_for(shared)
            found.append(Subject(chain, shared, samples))
    if kernel is not None and not found:
        everything = (one for table in tables.values() for one in table)
        hint = unknown(
            "kernel", kernel, {x.name for x in everything if backend in (None, x.backend)}
        )
        if len(hint) >= _MAX_HINT_LENGTH:
            hint = f"no implementation is named like {kernel!r}"
        raise ValidationError(hint)
    return found


def _load(
    operator: AnyOperator | None, backend: str | None
) -> dict[AnyOperator, list[Implementation]]:
    """The table of one operator, or of each. Raises if the backend turns out to be broken."""
    with under(current_policy().allowing_all()):
        if operator is None:
            import_for_waiting(backend)
        chosen = operators().values() if operator is None else [operator]
        # An implementation that was added by name shows its faults only when its table is read.
        tables = {each: each.implementations() for each in chosen}
        for loaded in TABLE.backends():
            if loaded.name == backend and loaded.error:
                raise ConformanceError(f"backend {backend!r} failed to load: {loaded.error}")
    return tables


def check(
    operator: AnyOperator, kernel: str | None = None, cases: Iterable[object] | None = None
) -> list[Result]:
    """Check one implementation, or all of an operator's. Raises `ConformanceError` if any fails.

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
    cases: Iterable[object] | None = None,
) -> Callable[..., None]:
    """A pytest function with a test for each implementation. Give it a name that starts `test_`."""
    import pytest

    found = subjects(operator, backend=backend, cases=cases)
    if operator is None and backend:
        for waiting in waiting_implementations():
            if waiting.backend == backend:
                which = f"implementation {waiting.name} is for {waiting.operator}"
                raise ConformanceError(f"{which}, which cannot be found")
    if not found:  # pytest would skip an empty list, and the run would pass
        way_out = "import the module that registers them"
        raise ConformanceError(f"there are no implementations to check; {way_out}")

    @pytest.mark.parametrize("subject", found, ids=str)
    def test_conformance(subject: Subject) -> None:
        result = subject.check()
        if result.status == "skipped":
            pytest.skip(result.detail)
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)

    return test_conformance


tests_for.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name
