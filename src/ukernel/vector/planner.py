"""The `Planner`, with which a plan calls routines, loops over them, and moves their data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ukernel.codegen.jit import Program
from ukernel.codegen.targets import Target, best_target
from ukernel.core import dtypes
from ukernel.core.sizes import Bool, Int, concrete, is_open, surely
from ukernel.core.strided import Axis, Strided
from ukernel.host.detection import host_cpu
from ukernel.planning.batches import batches, blocks_of
from ukernel.planning.copies import plan_copy
from ukernel.planning.elementwise import plan_elementwise
from ukernel.planning.launch import Launch, run_once
from ukernel.planning.packer import Packer
from ukernel.planning.partition import partition
from ukernel.vector.formula import Arguments, Compiled, Formula, in_native_order

_Variant = TypeVar("_Variant")

_LARGE_TILE = (1 << 20, 1 << 20)  # a packer that is made for this takes a matrix of any size


class Planner:
    """The first argument of a plan, `plan(planner, *inputs, *outputs)`, which calls routines.

    A plan is traced, and is then replayed in generated code. The sizes that it sees are proxies for
    ints: `+ - * // %`, `least`, `most` and `select` are recorded. `cases` puts a branch on the
    tape, and after an `if` the plan is traced again for the other side. Any other use pins a size.

    `target` is the instruction set, and `threads` the most that may take part. If the
    implementation names `axes`, the plan must write only `window`: a (start, stop) for each axis of
    the first output.
    """

    def __init__(self, launch: Launch, target: Target) -> None:
        self.target, self.threads, self.window = target, launch.threads, launch.window
        self._launch = launch

    def repeat(self, count: Int, shared: Bool = False) -> Iterator[Int]:
        """A loop, whose body is traced once. Threads share the iterations of a `shared` one."""
        return self._launch.repeat(count, shared)

    def blocks(self, total: Int, size: Int, shared: Bool = False) -> Iterator[tuple[Int, Int]]:
        """A loop that gives (first, count) for each block of up to `size` among `total` items."""
        return self._launch.blocks(total, size, shared)

    def shares(self, total: Int, nanoseconds: Int) -> Iterator[tuple[Int, Int]]:
        """Give (first, count) for all the items, or for threads' chunks if the work is long."""
        items, shared = Axis(total, (1,)), self.is_worth_sharing(nanoseconds)
        for (first,), (count,) in partition(self._launch, [0], [items], [None], shared):
            yield first, count

    def parts(self, axis: int, nanoseconds: Int) -> Iterator[tuple[Int, Int]]:
        """Like `shares`, for the places of the window along an axis."""
        start, stop = self.window[axis]
        for first, count in self.shares(stop - start, nanoseconds):
            yield start + first, count

    def batches(self, *arrays: Strided, nanoseconds: Int = 0) -> Iterator[list[Strided]]:
        """Go through a batch of any axes. The arrays come back as (rows, core axes...).

        Threads share the rows if the whole work, of about so many `nanoseconds`, is long enough.
        """
        return batches(self._launch, arrays, nanoseconds)

    def partition(
        self, arrays: Sequence[Strided], block: Sequence[Int | None], shared: Bool = False
    ) -> Iterator[list[Strided]]:
        """Go through the arrays' batch axes in their order, giving each array's part of a block.

        `block` has a block's greatest length along each of the last batch axes, or `None` for no
        limit. The axes before those are taken one place at a time, and are gone from the parts.
        If the work is `shared`, each thread takes a few chunks of whole blocks.
        """
        batch = range(arrays[-1].ndim - arrays[-1].core)
        axes = [Axis(arrays[-1].shape[k], tuple(x.strides[k] for x in arrays)) for k in batch]
        return blocks_of(self._launch, arrays, axes, block, shared)

    def is_worth_sharing(self, nanoseconds: Int) -> Bool:
        """Whether work that takes about this long gains from threads.

        The answer may be an open condition, which the loops take as `shared`.
        """
        return self._launch.is_worth_sharing(nanoseconds)

    def cases(self, condition: Bool) -> Iterator[bool]:
        """A branch: `for holds in planner.cases(n < 4)` is traced for each possible side."""
        return self._launch.cases(condition)

    def first_of(self, options: Iterable[tuple[_Variant, Bool]]) -> Iterator[_Variant]:
        """A chain of branches, which gives the value of the first (value, condition) that holds."""
        return self._launch.first_of(options)

    def variant(self, name: str, best: _Variant, *few: _Variant) -> _Variant:
        """A static argument: `best`, unless that is an open size or condition.

        Then it is the first of the `few` that is no greater, or else the last, which must suit all.

        Each value that is reached gets a tape of its own.
        """
        if not (few and isinstance(best, int) and is_open(best)):
            return concrete(best)
        return next((x for x in few[:-1] if best >= x), few[-1])  # type: ignore[operator]

    def workspace(self, dtype: str, *shape: Int) -> Strided:
        """An array with stale contents, on a cache line. In a shared loop, each thread has one."""
        kind = dtypes.resolve(dtype)
        address = self._launch.memory(math.prod(shape, start=kind.itemsize))
        return Strided.packed(address, shape, kind)

    def workspace_like(self, x: Strided, order: Sequence[int] | None = None) -> Strided:
        """A workspace of x's shape and dtype, whose axes lie in this order, outermost first."""
        order = range(x.ndim) if order is None else order
        workspace = self.workspace(dtypes.name_of(x.dtype), *(x.shape[k] for k in order))
        strides = workspace.with_axes([order.index(k) for k in range(x.ndim)]).strides
        return replace(x, address=workspace.address, strides=strides, source=None)

    def packed(self, x: Strided, order: Sequence[int] | None = None) -> Strided:
        """A copy of x in a workspace, whose axes lie in this order, outermost first."""
        workspace = self.workspace_like(x, order)
        self.copy(x, workspace)
        return workspace

    def contiguous(self, x: Strided, axes: int, order: Sequence[int] | None = None) -> Strided:
        """x itself if its last `axes` axes are in C order, or else a packed copy in this `order`.

        Where x is broadcast along an earlier axis, so is the copy.
        """
        outer = x.ndim - axes
        inner = x.with_axes(range(outer, x.ndim))
        if inner.is_contiguous or surely(x.size == 0):
            strides = Strided.packed(0, inner.shape, x.dtype).strides
            return replace(x, strides=(*x.strides[:outer], *strides))
        distinct = x
        for axis in range(outer):
            if surely(x.strides[axis] == 0):
                distinct = distinct.sliced(axis, 0, 1)
        return self.packed(distinct, order).broadcast_to(x.shape)

    def read(self, array: Strided) -> Int:
        """An array's first int64, which a routine has just stored, as a size for what follows.

        Like a loop's index, it has no value while the plan is traced.
        """
        if array.dtype != np.int64:
            raise TypeError(f"a plan can read only int64; given {array.dtype}")
        return self._launch.read(array.address)

    def keep(self, array: dtypes.Array) -> Strided:
        """A constant array, such as packed weights, for a routine to read.

        It is not copied, unless its bytes are in the other order than this machine's.
        """
        return self._launch.keep(in_native_order(array))

    def elementwise(
        self, formula: Formula, inputs: Sequence[Strided], outputs: Sequence[Strided]
    ) -> None:
        """Run an elementwise formula over arrays of one shape, in any layout."""
        read, written = ([dtypes.name_of(x.dtype) for x in each] for each in (inputs, outputs))
        compiled = Compiled(self.target, formula, read, written)
        function = self._launch.function(_already_built, compiled.program)
        loop = self._launch.keep(compiled.loop(function))
        arrays = (replace(x, core=0, has_split_core=False) for x in (*inputs, *outputs))
        plan_elementwise(loop, self.target, len(outputs), True, self._launch, *arrays)

    def copy(self, source: Strided, sink: Strided) -> None:
        """Copy an array to one of the same shape and dtype, in any layout."""
        plan_copy(self._launch, self.target, source, sink)

    def turn_over(self, source: Strided, sink: Strided) -> None:
        """Copy a matrix whose columns are contiguous to one whose rows are, as a single tile."""
        tile = Strided(0, _LARGE_TILE, (source.itemsize, source.strides[1]), source.dtype)
        packer = self.packer(tile, sink.strides[0], is_cut=True)
        packer.copy(source.address, sink.address, *source.shape)

    def packer(
        self, tile: Strided, pitch: Int, *, is_cut: bool = False, unpacks: bool = False
    ) -> Packer:
        """A packer of such tiles, to or from a buffer whose rows are `pitch` bytes apart.

        Its `copy(source, destination, rows, width=None)` packs one tile, or with `unpacks` does the
        reverse. Only if the tile `is_cut` may the width vary.
        """
        return Packer(self._launch, self.target, tile, pitch, is_cut=is_cut, unpacks=unpacks)

    def _call(
        self, recipe: Sequence[Any], addresses: Sequence[Int], sizes: Sequence[Int], rest: Arguments
    ) -> None:
        """Call a routine. `recipe` is the function that builds its program, and its arguments."""
        self._launch.keep(rest.tables)
        function = self._launch.function(*recipe)
        self._launch.call(function, addresses, sizes, data=self.keep(rest.data()).address)


def _already_built(program: Program) -> Program:
    return program


def run_plan(
    plan: Callable[..., None], *arrays: dtypes.Array, target: Target | None = None, threads: int = 1
) -> None:
    """Try a plan by itself, with no operator and no checks. The target defaults to the best."""
    chosen = target or best_target(host_cpu())

    def traced(launch: Launch, *given: Strided) -> None:
        plan(Planner(launch, chosen), *given)

    run_once(traced, *arrays, threads=threads)
