"""The functions of a whole row that a row-wise body may call, such as `vector.sum`.

A body is traced again for each loop of each pass, on the vectors that the loop loads. A reduction
records its operand, and returns its result if an earlier pass has found it. If not, it returns a
placeholder, and whatever is computed from that is dead code.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from ukernel.codegen.ir import typed
from ukernel.codegen.operations import isnan
from ukernel.codegen.values import Vec, where
from ukernel.core.dtypes import INTEGERS
from ukernel.vector.rowwise.order import Extreme, Mean, Reduction, Search, Sum, WrappingSum


@dataclass
class Trace:
    """One trace of a body.

    `result_of(number, reduction)` gives the result of each reduction that the body calls.
    `recalled` is the value that the body passes to `kept`, if an earlier pass has stored it.
    """

    position: Vec
    length: Vec
    result_of: Callable[[int, Reduction], Vec]
    recalled: Vec | None = None
    reductions: list[Reduction] = field(default_factory=list)
    operands: list[Vec] = field(default_factory=list)
    #: For each reduction, a mask of the rows that need it. `None` means all of them.
    conditions: list[Vec | None] = field(default_factory=list)
    #: That mask for the reductions that are called next, which `only_where` sets.
    condition: Vec | None = None
    kept: Vec | None = None
    outputs: tuple[Vec, ...] = ()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Make this the trace that the functions of this module record in."""
        token = _TRACE.set(self)
        try:
            yield
        finally:
            _TRACE.reset(token)

    def term(self, number: int) -> Vec:
        """Return what the traced elements contribute to a reduction."""
        return self.reductions[number].term(self.operands[number], self.position)


_TRACE: ContextVar[Trace] = ContextVar("trace")


def sum(x: Vec, wrap: bool = False) -> Vec:
    """Return the sum of the row. 16-bit floats give float32, and integers or a mask 64 bits.

    With `wrap`, integers are added in their own dtype, which is faster.
    """
    return reduced(WrappingSum if wrap and x.dtype in INTEGERS else Sum, x)


def mean(x: Vec) -> Vec:
    """Return the row's mean. 16-bit floats give float32, and integers or masks float64."""
    return reduced(Mean, x)


def max(x: Vec, keep_nan: bool = True) -> Vec:
    """Return the row's highest value, or NaN if it has one; without `keep_nan`, any value then."""
    return reduced(Extreme, x, True, keep_nan)


def min(x: Vec, keep_nan: bool = True) -> Vec:
    """Return the row's lowest value, or NaN if it has one; without `keep_nan`, any value then."""
    return reduced(Extreme, x, False, keep_nan)


def first(mask: Vec) -> Vec:
    """Return the first position at which a mask holds, or else the row's length, as an int64."""
    if getattr(mask, "dtype", None) != "bool":
        raise TypeError(f"first needs a mask, such as x > 0; given {getattr(mask, 'dtype', mask)}")
    return reduced(Search, mask)


def argmax(x: Vec) -> Vec:
    """Return the first position of the highest value in the row, or of a NaN, as an int64."""
    return _first_of(x, max(x))


def argmin(x: Vec) -> Vec:
    """Return the first position of the lowest value in the row, or of a NaN, as an int64."""
    return _first_of(x, min(x))


def _first_of(x: Vec, extreme: Vec) -> Vec:
    number_of_extreme = len(_trace().reductions) - 1
    return reduced(Search, (x == extreme) | isnan(x), number_of_extreme)


def position() -> Vec:
    """Return each element's place in its row, as an int64."""
    return _trace().position


def length() -> Vec:
    """Return the number of elements in a row, as an int64."""
    return _trace().length


def kept(x: Vec) -> Vec:
    """Return x, with a hint that it costs more to compute again in a later pass than to store.

    One value can be kept, in an output of its dtype, if later passes need nothing else of the rows.
    """
    trace = _trace()
    if trace.kept is not None:
        return x
    # A copy with its own name lets `passes` tell uses of the kept value from other uses of x.
    trace.kept = replace(x, ref=x.fn.emit(f"bitcast {typed(x)} to {x.type}"))
    return trace.kept if trace.recalled is None else trace.recalled


@contextlib.contextmanager
def only_where(condition: Vec) -> Iterator[None]:
    """Give rare rows a slow path. `condition` is a mask with one value for each row.

    The enclosed reductions give 0 for a row in which it is false. Their passes are skipped if
    none of the rows that are being processed together needs them.
    """
    trace = _trace()
    if getattr(condition, "dtype", None) != "bool":
        raise TypeError("only_where needs a mask, such as vector.max(x) > 1")
    outer = trace.condition
    trace.condition = condition if outer is None else outer & condition
    yield
    trace.condition = outer


def reduced(kind: Callable[..., Reduction], x: Vec, *options: int) -> Vec:
    """Return the result of `kind(x.dtype, *options)` along the row."""
    trace = _trace()
    if not isinstance(x, Vec):
        raise TypeError(f"a reduction needs a vector; given {x!r}")
    trace.reductions.append(kind(x.dtype, *options))
    trace.operands.append(x)
    trace.conditions.append(trace.condition)
    result = trace.result_of(len(trace.operands) - 1, trace.reductions[-1])
    return result if trace.condition is None else where(trace.condition, result, 0)


def _trace() -> Trace:
    if (trace := _TRACE.get(None)) is None:
        raise TypeError("this is about a whole row, so it can be used only in a vector.kernel")
    return trace
