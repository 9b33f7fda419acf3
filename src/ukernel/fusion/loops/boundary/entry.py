"""The native function that Python calls: it checks the inputs, runs the body, and makes objects."""

import functools
import itertools
import operator
import sys
from collections.abc import Sequence

from ukernel.codegen.control import give_back
from ukernel.codegen.ir import Function, typed
from ukernel.codegen.memory import Index, Pointer, pointer_parameters, stack, word
from ukernel.codegen.values import Vec, where
from ukernel.fusion.loops.arrays import indexing
from ukernel.fusion.loops.boundary import runtime
from ukernel.fusion.loops.boundary.inputs import ArrayLayout, array_input, field_of, input_at
from ukernel.fusion.loops.boundary.slots import SLOT_BYTES, UNSET
from ukernel.fusion.loops.emitter import (
    FIXED_SLOTS,
    Emitter,
)
from ukernel.fusion.loops.values import (
    MAX_LENGTH,
)
from ukernel.replay import python


def entry_of(emitter: Emitter) -> Function:
    """`enter(constants, inputs)`: check the arrays and ints, run the body, and make its results."""
    fn = Function(emitter.fn.target, "enter", "ptr", "ptr", returns="ptr")
    (constants, inputs), found = pointer_parameters(fn, 2), emitter.inputs
    objects = {name: input_at(inputs, position) for position, name in enumerate(found.passed)}

    misfit = fn.label()

    def require(condition: Vec) -> None:
        passed = fn.label()
        fn.write(f"br {typed(condition)}, label %{passed}, label %{misfit}\n{passed}:")

    overflow = stack(fn, 8)
    for name in found.integers:
        fn.call("i64", "PyLong_AsLongLongAndOverflow", objects[name], overflow)
        require(overflow.load("int32") == 0)
    arrays = {}
    for name, layout in found.layouts.items():
        scalar_type = python.item(constants, emitter.position_of(layout.dtype.type))
        require(_has_format(objects[name], layout, scalar_type))
        rank = len(layout.shape)
        shape, strides = (_words(objects[name], x, rank) for x in (python.SHAPE, python.STRIDES))
        require(_has_layout(shape, strides, layout))
        arrays[name] = array_input(objects[name], layout, name, shape, strides)
    for pair in found.apart:
        (low, high), (other_low, other_high) = (indexing.extent(arrays[name]) for name in pair)
        are_empty = [word(fn, size) == 0 for name in pair for size in arrays[name].shape]
        require(
            functools.reduce(operator.or_, are_empty, (high <= other_low) | (other_high <= low))
        )

    slot_count = len(FIXED_SLOTS) + len(emitter.slots)
    slots = stack(fn, (slot_count + emitter.writer.item_count) * SLOT_BYTES)
    for index in range(slot_count):
        (slots + index * SLOT_BYTES).store(word(fn, UNSET))
    pool = Pointer(fn, "null")
    if emitter.allocations:
        pool = runtime.take_pool(constants)
        require(pool.number() != 0)
    item_slots = slots + slot_count * SLOT_BYTES
    is_side_exit = fn.call("i64", "body", inputs, slots, item_slots, pool, constants)
    result_count = emitter.attributes_slot + bool(emitter.attributes)
    count = where(Vec(fn, "int64", None, is_side_exit) != 0, word(fn, slot_count), result_count)
    if emitter.allocations and emitter.lessons.appends_buffers:
        for entry in runtime.used_entries(pool):
            runtime.update_escaped(entry, constants)
    results = python.call(fn, "results", slots, count, pool, constants)
    if emitter.allocations:
        fn.call("void", "release", pool, constants)
    fn.write(f"ret {typed(results)}\n{misfit}:")
    give_back(fn, python.owned(python.item(constants, runtime.NONE_AT)))
    return fn


def _words(array: Pointer, offset: int, count: int) -> tuple[Vec, ...]:
    """An array's sizes or strides, loaded only here, where its rank has been checked."""
    return tuple(field_of(array, offset).word(axis) for axis in range(count))


def _has_format(array: Pointer, layout: ArrayLayout, scalar_type: Pointer) -> Vec:
    dtype = field_of(array, python.DTYPE)
    swapped = ord(">" if sys.byteorder == "little" else "<")
    writeable = (array + python.FLAGS).load("int32") & python.WRITEABLE
    return (
        ((dtype + python.SCALAR_TYPE).word() == scalar_type.number())
        & ((dtype + python.BYTE_ORDER).load("uint8") != swapped)
        & ((array + python.NDIM).load("int32") == len(layout.shape))
        & ((writeable != 0) if layout.is_writeable else (writeable == 0))
    )


def _has_layout(sizes: Sequence[Vec], all_strides: Sequence[Vec], layout: ArrayLayout) -> Vec:
    """Whether `layout_of` would give this layout, and no two writeable elements overlap."""
    tests = [size < MAX_LENGTH for size in sizes]
    if len(sizes) > 1:
        tests += [n == 1 if one else n != 1 for n, one in zip(sizes, layout.shape, strict=True)]
    strides = {axis: all_strides[axis] for axis in layout.order if layout.shape[axis] != 1}
    is_empty = functools.reduce(operator.or_, (size == 0 for size in sizes))
    reach: Index = layout.dtype.itemsize
    dense: Index = layout.dtype.itemsize
    for axis, stride in reversed(strides.items()):
        known = layout.strides[axis]
        if known is not None:
            tests.append(stride == known)
        elif axis == [*strides][-1]:
            tests.append(stride != layout.dtype.itemsize)
        if known is None:
            tests.append(stride != 0)
        if layout.is_dense:
            tests.append(stride == dense)
        elif layout.is_writeable:
            tests.append((abs(stride) >= reach) | is_empty | (sizes[axis] == 1))
        reach, dense = reach + abs(stride) * (sizes[axis] - 1), dense * sizes[axis]
    if not layout.is_dense:
        for (slow, slower), (fast, faster) in itertools.pairwise(strides.items()):
            tests.append(abs(slower) >= abs(faster) + int(slow > fast))
    return functools.reduce(operator.and_, tests)
