"""The description of an array, without its data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

from ukernel.core import dtypes
from ukernel.core.arrays import as_array
from ukernel.core.dtypes import DType
from ukernel.core.errors import ValidationError
from ukernel.core.lists import MAX_AXES
from ukernel.core.quantization import Quantization
from ukernel.core.sizes import Size, usually

Shape: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True, slots=True, init=False)
class TensorInfo:
    """Shape, dtype, quantization and layout. A size of `None` means any size.

    `contiguous` is C order. It guides selection only: a kernel runs on any layout. A `weak` input
    stands for Python numbers that the dtype of the array beside them could not hold.
    """

    shape: Shape
    dtype: DType
    quant: Quantization | None
    contiguous: bool
    device: str
    weak: bool
    #: Such as `"float32"`.
    dtype_name: str = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        shape: int | Iterable[int | None] | None,
        dtype: Any,
        quant: Quantization | None = None,
        *,
        contiguous: bool = True,
        device: str = "cpu",
        weak: bool = False,
    ):
        sizes, dtype = _sizes(shape), dtypes.resolve(dtype)
        if quant is not None:
            if not isinstance(quant, Quantization):
                raise ValidationError(f"quant must be a uk.Quantization; given {quant!r}")
            sizes = quant.fit(sizes, dtypes.name_of(dtype))
        assign = object.__setattr__
        assign(self, "shape", sizes)
        assign(self, "dtype", dtype)
        assign(self, "dtype_name", dtypes.name_of(dtype))
        assign(self, "quant", quant)
        assign(self, "contiguous", bool(contiguous))
        assign(self, "device", device)
        assign(self, "weak", bool(weak))

    @classmethod
    def of(cls, array: object, quant: Quantization | None = None) -> "TensorInfo":
        """Describe an array or a tensor, optionally as quantized data."""
        data = as_array(array)
        return cls(data.shape, data.dtype, quant, contiguous=data.flags.c_contiguous)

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
        if not self.contiguous:
            notes.append("strided")
        if self.weak:
            notes.append("a number")
        return f"{self.dtype_name}[{sizes}]" + (f" ({'; '.join(notes)})" if notes else "")


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    """NumPy's broadcasting, with unknown sizes."""
    first, *others = given = list(shapes) or [()]
    is_traced = others and any(type(size) is Size for shape in given for size in shape)
    if not is_traced and all(shape == first for shape in others):
        return first
    result: list[int | None] = []
    for axis in range(-max(map(len, given)), 0):
        sizes = [shape[axis] for shape in given if len(shape) >= -axis]
        known = [size for size in sizes if size is not None and (type(size) is Size or size != 1)]
        # `configure` takes open sizes that meet to be equal, so it need not ask which are 1.
        if not all(usually(size == known[0]) for size in known[1:]):
            known = [size for size in known if size != 1]
            if any(size != known[0] for size in known):
                shown = " and ".join(dict.fromkeys(map(str, given)))
                raise ValidationError(f"wanted shapes that broadcast together; given {shown}")
        if known:
            result.append(next((size for size in known if type(size) is int), known[0]))
        else:
            result.append(None if None in sizes else 1)
    return tuple(result)


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    """Whether an array of this shape can be repeated to fill `whole`, as far as that is known."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(b is None or (a == 1) | (a == b) for a, b in pairs)


def _sizes(shape: Any) -> Shape:
    sizes: list[Any] = []
    for size in shape if hasattr(shape, "__iter__") else [shape]:
        if size is None or (type(size) is Size and size >= 0):
            sizes.append(size)
        elif isinstance(size, (int, Integral)) and int(size) >= 0:
            sizes.append(int(size))
        else:
            raise ValidationError(f"a shape holds sizes from 0 up, or None; given {shape!r}")
    if len(sizes) > MAX_AXES:
        raise ValidationError(f"an array has at most {MAX_AXES} axes; given {len(sizes)}")
    return tuple(sizes)
