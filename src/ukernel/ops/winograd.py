"""`winograd_left` and `winograd_right`: a small matrix applied to a tile of long vectors."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops.common import require_float32
from ukernel.registry.cases import Accuracy, Case, Resizable
from ukernel.runtime.define import operator


def _along(axis: int) -> dict[str, Any]:
    """The definition of the transform that sums over this axis of s."""
    parts: dict[str, Any] = {
        "infer": _infer,
        "reference": _reference,
        "accuracy": _accuracy,
        "cases": _cases,
        "axis_keys": _axis_keys,
    }
    return {name: functools.partial(part, axis) for name, part in parts.items()}


def _infer(axis: int, s: TensorInfo, b: TensorInfo) -> TensorInfo:
    require_float32(s, "s", ("K, W, L", "H, K, L")[axis])
    require_float32(b, "b", ("K, H", "K, W")[axis])
    if not b.admits((s.shape[axis], None)):
        raise ValidationError(f"wanted b with {s.shape[axis]} rows, to match s; given {b.shape}")
    return TensorInfo((*s.shape[:axis], b.shape[1], *s.shape[axis + 1 :]), s.dtype)


def _axis_keys(axis: int, *ndims: int) -> list[list[int | str]]:
    return [[0, 1, 2], [axis, "new"]]


def _reference(axis: int, problem: Problem) -> Callable[[Array, Array, Array], None]:
    def run(s: Array, b: Array, out: Array) -> None:
        terms = np.moveaxis(s, axis, 0).astype(np.float64)
        for line, coefficients in zip(np.moveaxis(out, axis, 0), b.T, strict=True):
            pairs = zip(coefficients, terms, strict=True)
            line[...] = sum(float(factor) * term for factor, term in pairs if factor != 0)

    return run


def _accuracy(axis: int, problem: Problem) -> Accuracy:
    def rounding_of_a_sum(expected: Array, s: Array, b: Array) -> Array:
        magnitudes = np.empty(expected.shape)
        _reference(axis, problem)(abs(s), abs(b), magnitudes)
        return magnitudes * len(b) * 2.0**-24

    return Accuracy(ulps=4, slack=rounding_of_a_sum)


def _case(axis: int, length: int, terms: int, new: int, kept: int) -> Case:
    b = np.resize(np.array([1, 0, -2.5, 0.3, 0, 4, -1], np.float32), (terms, new))
    return Case(TensorInfo((kept, terms, length) if axis else (terms, kept, length), "float32"), b)


def _cases(axis: int) -> Iterator[Case]:
    make = functools.partial(_case, axis)
    yield Resizable(make, length=256, terms=(6, 9), new=(4, 9), kept=(6, 9))


@operator("winograd_left", numbers="beside", **_along(0))
def winograd_left(s: Any, b: Any) -> Any:
    """out[y, x, :] = Σᵢ b[i, y]·s[i, x, :]. A zero coefficient adds nothing, even against ∞.

    s is (K, W, L) and b is (K, H). Sums are taken in float64.
    """


@operator("winograd_right", numbers="beside", **_along(1))
def winograd_right(s: Any, b: Any) -> Any:
    """out[y, x, :] = Σᵢ s[y, i, :]·b[i, x]. A zero coefficient adds nothing, even against ∞.

    s is (H, K, L) and b is (K, W). Sums are taken in float64.
    """
