"""Core dimensions: which axes of each operand an implementation needs whole, and which are a batch.

They are stated as for NumPy's generalized ufuncs. An implementation always finds them last, so this
module also moves them there from wherever a caller's `axis` has them.
"""

import dataclasses
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.forms import as_count, is_integer
from ukernel.core.problem import Problem
from ukernel.core.strided import Axis, Strided, as_one_dimension
from ukernel.core.tensor_info import Shape, TensorInfo, broadcast_shape

Dimensions: TypeAlias = tuple[str | int, ...]
_Size: TypeAlias = int | None
_Params: TypeAlias = Mapping[str, Any]

_ONE_DIMENSION: Dimensions = ("n",)
_OPERAND = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = re.compile(rf"({_OPERAND}(?:,{_OPERAND})*)->({_OPERAND}(?:,{_OPERAND})*)")


@dataclass(frozen=True)
class Cores:
    """Each operand's core dimensions. With no signature there are none: that is elementwise.

    Where no operand has more than one core dimension, the parameter `axis` says where it lies. It
    may be split over several axes, or over all with `None`. `keepdims` leaves those axes, with a
    length of 1, in the outputs that lack the dimension.
    """

    signature: str = ""
    inputs: tuple[Dimensions, ...] = ()
    outputs: tuple[Dimensions, ...] = ()

    @classmethod
    def parse(cls, signature: object) -> "Cores":
        """Read the signature of a generalized ufunc."""
        match = isinstance(signature, str) and _SIGNATURE.fullmatch("".join(signature.split()))
        if not match:
            raise RegistrationError(f'wanted a signature like "(n),(n)->()"; given {signature!r}')
        inputs, outputs = (
            tuple(map(_parse_operand, re.findall(_OPERAND, side))) for side in match.groups()
        )
        return cls(match[0], inputs, outputs)

    @property
    def takes_axis(self) -> bool:
        """Whether `axis` and `keepdims` apply."""
        return any(self.inputs) and all(len(each) <= 1 for each in self.inputs + self.outputs)

    @property
    def is_rowwise(self) -> bool:
        """Whether there is just one core dimension, which any operand has at most once."""
        names = {name for operand in self.inputs + self.outputs for name in operand}
        return self.takes_axis and len(names) == 1

    def dimensions(self, inputs: int, outputs: int) -> list[Dimensions]:
        """The core dimensions of each operand, where this many inputs and outputs are given."""
        return [*self.inputs[:inputs], *self.outputs] or [()] * (inputs + outputs)

    def output_shapes(
        self, inputs: Sequence[TensorInfo], params: _Params, stored: Sequence[ArrayLike | None] = ()
    ) -> list[Shape]:
        """The outputs' shapes, if the inputs' fit the signature.

        `stored` has the values of the optional inputs after these, which were given as parameters.
        """
        if not self.signature:
            return [broadcast_shape(info.shape for info in inputs)]
        sizes: dict[str | int, _Size] = {}
        cores: dict[str | int, list[_Size]] = {}  # the lengths of the axes that hold each dimension
        batches = []
        shapes = [*(x.shape for x in inputs), *(x if x is None else np.shape(x) for x in stored)]
        for position, (names, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            if shape is None:
                continue
            axes = self._axes(names, len(shape), params)
            if axes is None or (position >= len(inputs) and len(shape) != len(names)):
                raise self._misfit(shapes)
            core = [shape[axis] for axis in axes]
            batches.append(tuple(size for axis, size in enumerate(shape) if axis not in axes))
            for name, size in zip(names, self._sizes(names, core), strict=True):
                known = sizes.get(name, name if isinstance(name, int) else None)
                if known is not None and size is not None and known != size:
                    raise self._misfit(shapes)
                sizes[name] = size if known is None else known
                first = cores.setdefault(name, core)
                if len(names) == 1 and not _agree(first, core):
                    raise self._misfit(shapes)
        batch = broadcast_shape(batches)
        return [self._output(names, batch, sizes, cores, params) for names in self.outputs]

    def as_prepared(self, problem: Problem) -> Problem:
        """The problem with its core dimensions last, as implementations see it."""
        if not self.takes_axis:
            return problem
        count, params = len(problem.inputs), problem.params
        infos = self.moved_last(problem.inputs, problem.outputs, params)
        usual = {"axis": -1, "keepdims": False}
        params = {name: usual.get(name, value) for name, value in params.items()}
        return dataclasses.replace(
            problem, inputs=infos[:count], outputs=infos[count:], params=params
        )

    def moved_last(
        self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], params: _Params
    ) -> tuple[TensorInfo, ...]:
        """The inputs and then the outputs, each with its core dimension as its last axis."""

        def moved(info: TensorInfo, names: Dimensions, is_output: bool) -> TensorInfo:
            batch, core = self.split_axes(names, info.ndim, params, is_output)
            shape = [info.shape[axis] for axis in batch]
            shape += self._sizes(names, [info.shape[axis] for axis in core])
            quant, order = info.quant, [*batch, *core]
            if quant and quant.axis is not None:
                quant = dataclasses.replace(quant, axis=order.index(quant.axis % info.ndim))
            contiguous = info.contiguous and order == sorted(order)
            return dataclasses.replace(info, shape=tuple(shape), quant=quant, contiguous=contiguous)

        return (
            *(moved(x, names, False) for x, names in zip(inputs, self.inputs, strict=False)),
            *(moved(x, names, True) for x, names in zip(outputs, self.outputs, strict=False)),
        )

    def moved_back(
        self, info: TensorInfo, position: int, shape: Shape, params: _Params
    ) -> TensorInfo:
        """Undo `moved_last` for an output. `shape` is the one that `output_shapes` gave it."""
        batch, core = self.split_axes(self.outputs[position], len(shape), params, is_output=True)
        sizes, quant = list(shape), info.quant
        if len(core) == 1 and info.ndim:
            sizes[core[0]] = info.shape[-1]
        if quant and quant.axis is not None:
            quant = dataclasses.replace(quant, axis=[*batch, *core][quant.axis % info.ndim])
        return TensorInfo(sizes, info.dtype, quant)

    def batch_axes(self, problem: Problem) -> list[int]:
        """The axes of the first output that are its batch."""
        names = self.outputs[0] if self.outputs else ()
        return self.split_axes(names, problem.output.ndim, problem.params, is_output=True)[0]

    def input_sizes(self, problem: Problem) -> tuple[int | None, ...]:
        """The sizes of the inputs' core dimensions, in order."""
        sizes: list[int | None] = []
        for info, names in zip(problem.inputs, self.inputs, strict=False):
            _, core = self.split_axes(names, info.ndim, problem.params, is_output=False)
            sizes += self._sizes(names, [info.shape[axis] for axis in core])
        return tuple(sizes)

    def arrange(
        self, inputs: Sequence[Strided], outputs: Sequence[Strided], params: _Params
    ) -> list[Strided]:
        """The operands with one batch shape, and then their core dimensions."""
        if not self.signature:
            shape = outputs[0].shape or (1,)
            return [x.broadcast_to(shape) for x in (*inputs, *outputs)]
        arrays, dimensions = [*inputs, *outputs], self.dimensions(len(inputs), len(outputs))
        splits = [
            self.split_axes(names, array.ndim, params, is_output=position >= len(inputs))
            for position, (array, names) in enumerate(zip(arrays, dimensions, strict=True))
        ]
        output_batch, _ = splits[len(inputs)]
        shape = tuple([outputs[0].shape[axis] for axis in output_batch])
        return [
            _with_core(array.with_axes(batch).broadcast_to(shape), array, core, len(names))
            for array, names, (batch, core) in zip(arrays, dimensions, splits, strict=True)
        ]

    def axis_keys(self, ndims: Sequence[int], params: _Params) -> list[list[Hashable]]:
        """For each input, a key per axis, such that axes with one key meet each other."""
        keys: list[list[Hashable]] = []
        for names, ndim in zip(self.dimensions(len(ndims), 0), ndims, strict=False):
            batch, core = self.split_axes(names, ndim, params, is_output=False)
            found: dict[int, Hashable] = dict(zip(batch, range(-len(batch), 0), strict=True))
            if len(core) == len(names):
                found |= {axis: str(name) for axis, name in zip(core, names, strict=True)}
            keys.append([found.get(axis, (names, axis - ndim)) for axis in range(ndim)])
        return keys

    def _axes(self, names: Dimensions, ndim: int, params: _Params) -> list[int] | None:
        """The axes that hold these dimensions; `None` if the operand has too few."""
        axis = params.get("axis", -1) if self.takes_axis else -1
        if not names or axis == -1:
            return list(range(ndim - len(names), ndim)) if ndim >= len(names) else None
        if axis is None or (ndim == 1 and isinstance(axis, int) and len(self.inputs) > 1):
            return list(range(ndim))  # a weight has only its core dimension, wherever x has it
        named = axis if isinstance(axis, tuple) else (axis,)
        for each in named:
            if not -ndim <= each < ndim:
                raise ValidationError(f"axis {each} is out of range for an array of {ndim} axes")
        axes = sorted({each % ndim for each in named})
        if len(axes) < len(named):
            raise ValidationError(f"wanted each axis once; given axis={axis}")
        return axes

    def split_axes(
        self, names: Dimensions, ndim: int, params: _Params, is_output: bool
    ) -> tuple[list[int], list[int]]:
        """An operand's batch axes and core axes. Axes that `keepdims` left are in neither."""
        is_kept = is_output and not names and self.takes_axis and params.get("keepdims")
        axes = self._axes(_ONE_DIMENSION if is_kept else names, ndim, params) or []
        return [axis for axis in range(ndim) if axis not in axes], [] if is_kept else axes

    def _sizes(self, names: Dimensions, core: Sequence[_Size]) -> list[_Size]:
        """The dimensions' sizes. One dimension may be split over any number of axes."""
        if len(core) == len(names):
            return list(core)
        known = [size for size in core if size is not None]
        return [math.prod(known) if len(known) == len(core) else None]

    def _output(
        self,
        names: Dimensions,
        batch: Shape,
        sizes: Mapping[str | int, _Size],
        cores: Mapping[str | int, list[_Size]],
        params: _Params,
    ) -> Shape:
        """The shape of an output that has these core dimensions, placed where `axis` says."""
        core = [sizes[name] if name in sizes else _stated(name, params) for name in names]
        if not self.takes_axis:
            return (*batch, *core)
        if not names:
            reduced = next(iter(cores.values()))
            core = [1] * len(reduced) if params.get("keepdims") else []
        elif names[0] in cores and len(cores[names[0]]) != 1:  # the inputs have it split
            core = cores[names[0]]
        elif isinstance(params.get("axis"), tuple) and len(params["axis"]) != 1:
            raise ValidationError(f"wanted one axis; given axis={params['axis']}")
        if not core:
            return batch
        shape = list(batch)
        axes = self._axes(_ONE_DIMENSION, len(batch) + len(core), params)
        for axis, size in zip(axes or (), core, strict=True):
            shape.insert(axis, size)
        return tuple(shape)

    def _misfit(self, shapes: Sequence[Shape | None]) -> ValidationError:
        given = " and ".join(str(shape) for shape in shapes if shape is not None)
        return ValidationError(f"wanted shapes that fit {self.signature}; given {given}")


def as_axis(value: object) -> int | tuple[int, ...] | None:
    """The normal form of `axis`."""
    if value is None:
        return None
    axes: Sequence[Any] = value if isinstance(value, tuple | list) else [value]
    if not all(map(is_integer, axes)):
        raise ValidationError(f"axis must be an integer, a tuple of them or None; given {value!r}")
    return int(axes[0]) if len(axes) == 1 else tuple(map(int, axes))


def _parse_operand(text: str) -> Dimensions:
    return tuple(int(name) if name.isdecimal() else name for name in re.findall(r"\w+", text))


def _agree(first: Sequence[_Size], second: Sequence[_Size]) -> bool:
    """Whether two operands that split one dimension over as many axes have the same lengths."""
    if len(first) != len(second) or len(first) == 1:
        return True
    return all(a is None or b is None or a == b for a, b in zip(first, second, strict=True))


def _stated(name: str | int, params: _Params) -> int | None:
    """The size of a dimension that no input has: a number, or the parameter of that name."""
    size = name if isinstance(name, int) else params.get(name)
    return None if size is None else as_count(str(name), size)


def _with_core(batch: Strided, array: Strided, core: Sequence[int], dimensions: int) -> Strided:
    """`batch`, followed by the `core` axes of `array`, which hold this many dimensions."""
    axes = [Axis(array.shape[axis], (array.strides[axis],)) for axis in core]
    line = axes[-1].length if len(axes) > dimensions else 0
    if len(axes) != dimensions:
        axes = as_one_dimension(axes, array.itemsize)
    return dataclasses.replace(
        batch,
        shape=(*batch.shape, *(axis.length for axis in axes)),
        strides=(*batch.strides, *(axis.strides[0] for axis in axes)),
        core=len(axes),
        has_split_core=len(axes) > dimensions,
        line=line,
    )
