"""Masks: the positions and the elements that they choose, and stores to those elements.

Another thread may change a mask after it has been counted, so no loop here trusts that count.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ukernel.codegen.control import Variable, when
from ukernel.codegen.memory import Index, choose, stack
from ukernel.codegen.values import Vec
from ukernel.fusion.loops.arrays import kernels, steps
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.values import AnyArray, ArrayView, Scalar


def whole_mask(emitter: Emitter, x: ArrayView, key: Sequence[object]) -> AnyArray | None:
    """The mask, if a subscript is one for all of an array's axes. Its shape is checked."""
    mask = key[0] if len(key) == 1 else None
    if not (isinstance(mask, AnyArray) and mask.dtype == bool and len(mask.shape) == len(x.shape)):
        return None
    for sizes in zip(mask.shape, x.shape, strict=True):
        emitter.equal_sizes(*sizes)
    return mask


def count(emitter: Emitter, mask: ArrayView) -> Vec:
    """The number of true elements."""
    total: Scalar = steps.step(emitter, np.sum, mask)
    return total.vec


def _walk(emitter: Emitter, mask: ArrayView, total: Vec) -> Iterator[tuple[list[Index], Vec, Vec]]:
    """A loop in C order: each index, whether it is chosen, and how many were chosen before it."""
    found = Variable(emitter.word(0))
    for index in kernels.positions(emitter, mask.shape, range(len(mask.shape))):
        before, is_set = found.value, kernels.element(mask, index)[0]
        yield index, is_set & (before < total), before
        found.value = before + is_set.wrap("int64")


def _store_if(test: Vec, out: ArrayView, index: Sequence[Index], parts: Sequence[Vec]) -> None:
    """A mask is hard to predict, so a store that is not wanted goes to the stack."""
    data = choose(test, out.address(index), stack(test.fn, out.dtype.itemsize))
    kernels.set_element(replace(out, data=data, shape=(), strides=(), order=()), [], parts)


def nonzero(emitter: Emitter, x: AnyArray) -> list[ArrayView]:
    """`np.nonzero`."""
    mask = kernels.materialized(emitter, steps.as_dtype(emitter, x, np.dtype(bool)))
    total = count(emitter, mask)
    results = [emitter.allocate(np.dtype(np.int64), [total], [0]) for _ in x.shape]
    for index, is_chosen, place in _walk(emitter, mask, total):
        for out, position in zip(results, index, strict=True):
            _store_if(is_chosen, out, [place], [emitter.word(position)])
    return results


def selected(emitter: Emitter, x: ArrayView, given: AnyArray) -> ArrayView:
    """`x[mask]`."""
    mask = kernels.materialized(emitter, given)
    total = count(emitter, mask)
    out = emitter.allocate(x.dtype, [total], [0])
    for index, is_chosen, place in _walk(emitter, mask, total):
        _store_if(is_chosen, out, [place], kernels.element(x, index))
    return out


def fill(emitter: Emitter, x: ArrayView, mask: ArrayView, number: Scalar) -> None:
    """`x[mask] = number`."""
    emitter.before_store(x)
    for index in kernels.positions(emitter, x.shape, x.order):
        _store_if(kernels.element(mask, index)[0], x, index, number.parts)


def expand(emitter: Emitter, x: ArrayView, mask: ArrayView, values: ArrayView, total: Vec) -> None:
    """`x[mask] = values`, where there are `total` of those."""
    emitter.before_store(x)
    for index, is_chosen, place in _walk(emitter, mask, total):
        with when(is_chosen):
            kernels.set_element(x, index, kernels.element(values, [place]))
