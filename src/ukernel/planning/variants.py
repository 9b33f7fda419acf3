"""The code that a configured kernel may need at any size, found by tracing its plan beforehand."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ukernel.codegen.jit import Program

_Variant = TypeVar("_Variant")


class Variants:
    """Until it is rehearsed, as a one-shot call's never is, a plan gets all that it asks for."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}
        self._best: dict[str, set[Any]] = {}
        self._wanted: dict[tuple[Any, ...], None] | None = None
        self._turn: int | None = None
        self._turns = 0

    def rehearse(self, trace_the_samples: Callable[[], None]) -> None:
        """Build what the plan asks for, on sizes that span those which the kernel may be given."""
        self._wanted = {}
        trace_the_samples()
        known = None
        # The best variants differ, so a few must serve for all. Those may lead to other choices.
        while self._turns and known != self._best:
            self._wanted, known = {}, {name: set(seen) for name, seen in self._best.items()}
            for self._turn in range(self._turns):  # noqa: B020
                trace_the_samples()
        wanted, self._wanted, self._turn = self._wanted, None, None
        for build, *key in wanted:
            self._programs[build, *key] = program = build(*key)
            program.address()

    def program(self, build: Callable[..., Program], *key: Hashable) -> Program | None:
        """`build(*key)`; or during a rehearsal, which only notes it, `None`."""
        if self._wanted is None:
            return self._programs.get((build, *key)) or build(*key)
        self._wanted[build, *key] = None
        return None

    def variant(self, name: str, best: _Variant, few: Sequence[Any]) -> _Variant:
        """See `Planner.variant`."""
        if self._wanted is not None:
            self._best.setdefault(name, set()).add(best)
            if len(self._best[name]) > 1:
                self._turns = max(self._turns, len(few))
        if self._wanted is not None and self._turn is None:
            return best
        if self._best.get(name, {best}) == {best}:
            return best
        if self._turn is not None:
            return few[min(self._turn, len(few) - 1)]  # type: ignore[no-any-return]
        return next((x for x in few[:-1] if x <= best), few[-1])  # type: ignore[no-any-return]
