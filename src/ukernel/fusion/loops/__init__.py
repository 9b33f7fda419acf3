"""The loop compiler's entry points. So far it refuses every loop and every function."""

from typing import Any

_REASON = "loops are not compiled"


class LoopSite:
    """One loop of a function's source."""

    is_refused, is_exact = True, True
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    def __init__(self, node: object, source: object) -> None:
        pass

    def __call__(self, *values: Any) -> tuple[Any, ...] | None:
        return None

    def explain(self) -> str:
        return _REASON


def compiled_function(*call: object) -> Any:
    """The whole function as native code, or the reason why not."""
    return _REASON
