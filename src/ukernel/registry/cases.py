"""How an operator is tested: example problems, and how near the reference a result must be."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ukernel.core.dtypes import Array, is_inexact
from ukernel.core.errors import RegistrationError
from ukernel.core.problem import Problem


class Case:
    """The arguments of one `configure` call. Inputs are arrays, or `TensorInfo`s to be filled."""

    def __init__(self, *inputs: Any, out: Any = None, **params: Any) -> None:
        self.inputs, self.out, self.params = inputs, out, params

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments: `op.configure(*case.inputs, **case.keywords)`."""
        return self.params if self.out is None else {"out": self.out, **self.params}


class Resizable(Case):
    """The case `make(**sizes)`, which the kit also makes at other sizes, varying one at a time.

    A size such as a window's, which is always small, is given as a pair: its usual value, and
    its largest.
    """

    def __init__(self, make: Callable[..., Case], /, **sizes: int | tuple[int, int]) -> None:
        self.make, self.sizes = make, sizes
        self.usual = {name: n[0] if isinstance(n, tuple) else n for name, n in sizes.items()}
        self.largest = {name: n[1] for name, n in sizes.items() if isinstance(n, tuple)}
        case = make(**self.usual)
        super().__init__(*case.inputs, **case.keywords)


@dataclass(frozen=True)
class Accuracy:
    """How far an implementation's results may be from the reference's.

    An element passes if it is within `ulps` units in the last place, or within the absolute error
    `slack`. That is a number, or a function `slack(expected, *inputs)`. Integers have only the
    slack. With `finite_only`, nothing is promised where an input or the reference is not finite.
    """

    ulps: int = 0
    slack: Callable[..., Array | float] | float | None = None
    signed_zeros: bool = False
    finite_only: bool = False

    def __post_init__(self) -> None:
        if not _is_a_bound(self.ulps):
            raise RegistrationError(f"wanted a number from 0 up as ulps; given {self.ulps!r}")
        if not (self.slack is None or callable(self.slack) or _is_a_bound(self.slack)):
            raise RegistrationError(
                f"wanted a number from 0 up, or a function, as slack; given {self.slack!r}"
            )

    def slack_for(self, expected: Array, *inputs: Array) -> Array | float | None:
        """The absolute error that is allowed of this result; `None` if there is no slack."""
        return self.slack(expected, *inputs) if callable(self.slack) else self.slack


#: What `accuracy=` takes.
StatedAccuracy: TypeAlias = Accuracy | Callable[[Problem], Accuracy]


def slack_for_sums(expected: Array, *inputs: Array) -> float:
    """What summing in another order may cost, where nothing more is known of the function.

    That is a few ULP of the largest result, not of each. Where an input has more elements than the
    result, its terms may also cancel, so a few roundings of their summed magnitudes are added.
    """
    if not expected.size or not is_inexact(expected):
        return 0.0
    largest = _finite_magnitudes(expected).max(initial=0)
    reduced = [x for x in inputs if x.size > expected.size and is_inexact(x)]
    summed = max((_finite_magnitudes(x).sum(dtype=np.float64) for x in reduced), default=0)
    accumulator = np.float64 if largest.itemsize >= 8 else np.float32
    cancellation = float(np.finfo(accumulator).eps) * float(summed) / expected.size
    return 16 * float(np.spacing(largest)) + 4 * cancellation


def _is_a_bound(value: object) -> bool:
    return isinstance(value, Real) and float(value) >= 0


def _finite_magnitudes(array: Array) -> Array:
    magnitudes: Array = np.abs(array[np.isfinite(array)])
    return magnitudes
