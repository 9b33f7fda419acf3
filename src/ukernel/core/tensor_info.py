"""The description of an array, without its data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from ukernel.core import dtypes
from ukernel.core.dtypes import Array, DType
from ukernel.core.errors import ValidationError
from ukernel.core.quantization import Quantization

Shape: TypeAlias = tuple[int | None, ...]

_MOST_AXES = 64  # NumPy's limit


@dataclass(frozen=True, slots=True, init=False)
class TensorInfo:
    """Shape, dtype, quantization and layout. A size of `None` means any size.

    `contiguous` is C order. It guides selection only: a kernel runs on any layout.
    """

    shape: Shape
    dtype: DType
    quant: Quantization | None
    contiguous: bool
    device: str

    def __init__(
        self,
        shape: int | Iterable[int | None] | None,
        dtype: Any,
        quant: Quantization | None = None,
        *,
        contiguous: bool = True,
        device: str = "cpu",
    ):
        sizes, dtype = _sizes(shape), dtypes.resolve(dtype)
        if quant is not None:
            if not isinstance(quant, Quantization):
                raise ValidationError(f"quant must be a uk.Quantization; given {quant!r}")
            sizes = quant.fit(sizes, dtypes.name_of(dtype))
        assign = object.__setattr__
        assign(self, "shape", sizes)
        assign(self, "dtype", dtype)
        assign(self, "quant", quant)
        assign(self, "contiguous", bool(contiguous))
        assign(self, "device", device)

    @classmethod
    def of(cls, array: Array, quant: Quantization | None = None) -> "TensorInfo":
        """Describe a NumPy array, optionally as quantized data."""
        return cls(array.shape, array.dtype, quant, contiguous=array.flags.c_contiguous)

    @property
    def dtype_name(self) -> str:
        """Such as `"float32"`."""
        return dtypes.name_of(self.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements, or `None` if any size is unknown."""
        return None if None in self.shape else math.prod(self.shape)  # type: ignore[arg-type]

    def admits(self, shape: Shape) -> bool:
        """Whether one array could have both this shape and `shape`."""
        return shape == self.shape or (
            len(shape) == self.ndim
            and all(
                a is None or b is None or a == b for a, b in zip(self.shape, shape, strict=True)
            )
        )

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        notes = [str(self.quant)] if self.quant else []
        notes += [] if self.contiguous else ["strided"]
        return f"{self.dtype_name}[{sizes}]" + (f" ({'; '.join(notes)})" if notes else "")


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    """NumPy's broadcasting, with unknown sizes."""
    distinct = list(dict.fromkeys(shapes))
    if len(distinct) == 1:
        return distinct[0]
    result: list[int | None] = []
    for axis in range(-max(map(len, distinct), default=0), 0):
        sizes = {shape[axis] for shape in distinct if len(shape) >= -axis}
        known = sizes - {1, None}
        if len(known) > 1:
            given = " and ".join(map(str, distinct))
            raise ValidationError(f"wanted shapes that broadcast together; given {given}")
        result.append(known.pop() if known else None if None in sizes else 1)
    return tuple(result)


def _sizes(shape: Any) -> Shape:
    sizes = []
    for size in shape if hasattr(shape, "__iter__") else [shape]:
        if size is not None and not (isinstance(size, (int, Integral)) and int(size) >= 0):
            raise ValidationError(f"a shape holds sizes from 0 up, or None; given {shape!r}")
        sizes.append(size if size is None else int(size))
    if len(sizes) > _MOST_AXES:
        raise ValidationError(f"an array has at most {_MOST_AXES} axes; given {len(sizes)}")
    return tuple(sizes)
