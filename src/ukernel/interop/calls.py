"""A call of a dispatched function, as selectors see it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ukernel.core.arrays import is_array_class
from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import name_of
from ukernel.core.errors import tolerating
from ukernel.core.problem import Problem, shown
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.core.tensors import Foreign

PLAIN_ARRAYS = (np.ndarray, np.memmap)
_NEVER_INPUTS = frozenset({bool, int, float, str, tuple, list, type(None)})  # common, so told first


class Argument(TensorInfo):
    """An input of a dispatched function, with its `name` and its class, `kind`.

    Unlike an operator's, it may be any library's array, and have any dtype.
    """

    name: str
    kind: type
    quant, device, weak = None, "cpu", False

    def __init__(
        self, name: str, kind: type, shape: Shape, dtype: object, contiguous: bool
    ) -> None:
        assign = object.__setattr__
        assign(self, "name", name)
        assign(self, "kind", kind)
        assign(self, "shape", shape)
        assign(self, "dtype", dtype)
        assign(self, "contiguous", contiguous)

    @classmethod
    def reading(cls, name: str, value: Foreign) -> "Argument | None":
        """The value's description if it is an input."""
        kind = type(value)
        if kind in PLAIN_ARRAYS:
            flags = value.flags
            return cls(name, kind, value.shape, value.dtype, flags.c_contiguous and flags.aligned)
        if not is_an_input(value):
            return None
        sizes = tuple(int(size) if isinstance(size, Integral) else None for size in value.shape)
        if hasattr(kind, "columns") and hasattr(kind, "dtypes"):  # a data frame
            shared = set(value.dtypes)
            return cls(name, kind, sizes, shared.pop() if len(shared) == 1 else "mixed", False)
        return cls(name, kind, sizes, getattr(value, "dtype", "unknown"), False)

    @property
    def dtype_name(self) -> str:
        """Such as `"float32"` or `"torch.float32"`."""
        return name_of(self.dtype) if isinstance(self.dtype, np.dtype) else str(self.dtype)

    def __str__(self) -> str:
        if self.kind in PLAIN_ARRAYS:
            return super().__str__()
        return f"{self.kind.__name__} of {TensorInfo.__str__(self).removesuffix(' (strided)')}"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Argument, (self.name, self.kind, self.shape, self.dtype, self.contiguous)


class Obstacle(NamedTuple):
    """An argument that is not a plain array, where a selector might take it for one."""

    name: str
    kind: type
    reason: str


@dataclass(frozen=True)
class Call(Problem):
    """The problem of a dispatched function. It has no outputs: nothing is known of the result."""

    inputs: tuple[Argument, ...]
    obstacles: tuple[Obstacle, ...] = field(default=(), repr=False, kw_only=True)

    @classmethod
    def of(
        cls, operator: str, arguments: Mapping[str, object], settings: Collection[str], cpu: Cpu
    ) -> "Call":
        """Sort the arguments into inputs and parameters.

        A list is a parameter. But it may well stand for an array, unless its argument is among the
        `settings`, which have a default other than `None`.
        """
        inputs, params, obstacles = [], {}, []
        for name, value in arguments.items():
            info = value if type(value) is Argument else Argument.reading(name, value)
            if info is None:
                params[name] = value
                if is_like_an_array(value) and name not in settings:
                    obstacles.append(Obstacle(name, type(value), f"is a {type(value).__name__}"))
                continue
            inputs.append(info)
            if info.kind not in PLAIN_ARRAYS:
                reason = f"is a {info.kind.__name__}, not a plain array"
                obstacles.append(Obstacle(name, info.kind, reason))
            if isinstance(info.dtype, np.dtype) and not info.dtype.isnative:
                obstacles.append(Obstacle(name, np.dtype, "is not in native byte order"))
        call = cls(operator, tuple(inputs), (), params, cpu, obstacles=tuple(obstacles))
        return call.admitting(lambda name, kind: False)

    def admitting(self, is_asked_for: Callable[[str, type], bool]) -> "Call":
        """The call as it is seen by an implementation that has asked for some of the obstacles."""
        for obstacle in self.obstacles:
            if not is_asked_for(obstacle.name, obstacle.kind):
                return dataclasses.replace(self, not_plain=f"{obstacle.name} {obstacle.reason}")
        return dataclasses.replace(self, not_plain="" if self.inputs else "given no array")

    @property
    def size(self) -> int | None:
        """The number of elements in the largest input; 0 unless all are plain arrays."""
        return 0 if self.not_plain else super().size

    def operands_at(self, operand: int | str | None) -> tuple[TensorInfo, ...]:
        """As for any problem, except that a string is an argument's name."""
        if isinstance(operand, str):
            return tuple([info for info in self.inputs if info.name == operand])
        return super().operands_at(operand)

    def of_any_size(self, params: Mapping[str, object], contiguous: bool) -> "Call":
        """All the calls with these classes, dtypes and ranks, and with these parameters."""
        inputs = [
            Argument(info.name, info.kind, (None,) * info.ndim, info.dtype, contiguous)
            for info in self.inputs
        ]
        return dataclasses.replace(self, inputs=tuple(inputs), params=params)

    def __str__(self) -> str:
        params = (f"{name}={shown(value)}" for name, value in self.params.items())
        return f"{self.operator}({', '.join([*map(str, self.inputs), *params])})"


def is_an_input(value: Foreign) -> bool:
    """Whether a value has a shape, and a dtype or an array's protocols. Scalars do not count."""
    kind: type = type(value)
    if kind in _NEVER_INPUTS:
        return False
    with tolerating(Exception):  # there is no shape, or a property fails: the function's affair
        return (
            (hasattr(value, "dtype") or is_array_class(kind))
            and not isinstance(value, np.generic | type)
            and hasattr(value.shape, "__len__")
        )
    return False


def is_like_an_array(value: Foreign) -> bool:
    """Whether a parameter is a list, or something else that NumPy would read as data."""
    kind: type = type(value)
    return isinstance(value, list) or (is_array_class(kind) and not isinstance(value, np.generic))
