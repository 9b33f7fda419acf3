"""How an operator is tested: example problems, and how close a row must come to the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ukernel.core.dtypes import Array


class Case:
    """The arguments of one `configure` call. Inputs are arrays, or `TensorInfo`s to be filled."""

    def __init__(self, *inputs: Any, out: Any = None, **params: Any) -> None:
        self.inputs, self.out, self.params = inputs, out, params

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments: `op.configure(*case.inputs, **case.keywords)`."""
        return self.params if self.out is None else {"out": self.out, **self.params}


@dataclass(frozen=True)
class Accuracy:
    """How far a row's floats may be from the reference's.

    An element passes if it is within `ulps` units in the last place, or within the absolute
    error that `slack(expected, *inputs)` allows. Integers have only the slack.
    """

    ulps: int = 0
    slack: Callable[..., Array | float] | None = None
    signed_zeros: bool = False
