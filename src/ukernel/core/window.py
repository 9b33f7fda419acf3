"""A part of a kernel's output."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TypeAlias

from ukernel.core.errors import ValidationError
from ukernel.core.sizes import Int

#: A (start, stop) for each axis, as a plan sees a window.
Bounds: TypeAlias = Sequence[tuple[Int, Int]]

_BEYOND_ANY_AXIS = 1 << 60


@dataclass(frozen=True)
class Window:
    """A box in the output: one `(start, stop)` per axis. Get one from `kernel.window(...)`.

    `axes` are those along which the kernel's work can be divided; `None` means all of them.
    """

    bounds: tuple[tuple[int, int], ...]
    axes: tuple[int, ...] | None = None
    #: The start and the length along each axis, as int64s for generated code.
    words: bytes = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        try:
            bounds = tuple((start.__index__(), stop.__index__()) for start, stop in self.bounds)
        except (AttributeError, TypeError, ValueError):
            raise ValidationError(
                f"a window is one (start, stop) of integers per axis; given {self.bounds!r}"
            ) from None
        if not all(0 <= start <= stop for start, stop in bounds):
            raise ValidationError(f"a window needs 0 <= start <= stop; given {bounds}")
        object.__setattr__(self, "bounds", bounds)
        words = [min(n, _BEYOND_ANY_AXIS) for start, stop in bounds for n in (start, stop - start)]
        object.__setattr__(self, "words", struct.pack(f"{len(words)}q", *words))

    @staticmethod
    @functools.lru_cache(256)
    def whole(shape: tuple[int, ...], axes: tuple[int, ...] | None = None) -> "Window":
        """The window that covers an output of this shape."""
        return Window(tuple((0, size) for size in shape), axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent along each axis."""
        return tuple([stop - start for start, stop in self.bounds])

    @property
    def size(self) -> int:
        """The number of elements covered."""
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """`out[window.slices]` is what running on this window writes."""
        return tuple(itertools.starmap(slice, self.bounds))

    def split(self, parts: int) -> list["Window"]:
        """At most `parts` windows of near-equal size that cover this one without overlap.

        The cut is along the first axis that is long enough, or else the longest.
        """
        if not isinstance(parts, Integral) or parts < 1:
            raise ValidationError(f"wanted a number of parts from 1 up; given {parts!r}")
        shape = self.shape
        axes = range(len(shape)) if self.axes is None else self.axes
        if not axes or not self.size:
            return [self]
        axis = max(axes, key=lambda axis: min(shape[axis], parts))
        parts = min(parts, shape[axis])
        cuts = [self.bounds[axis][0] + shape[axis] * part // parts for part in range(parts + 1)]
        return [
            Window((*self.bounds[:axis], piece, *self.bounds[axis + 1 :]), self.axes)
            for piece in itertools.pairwise(cuts)
        ]
