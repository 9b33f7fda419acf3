"""What a plan is written with: calls of native functions, loops around them, and memory."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.codegen.alignment import CACHE_LINE, aligned
from ukernel.codegen.jit import Program
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError
from ukernel.core.sizes import Int, Op, Section, Tape, least, most, word
from ukernel.core.strided import Strided
from ukernel.core.window import Bounds
from ukernel.host.cores import cpus_in_affinity
from ukernel.planning.variants import Variants
from ukernel.process.lock import built_once
from ukernel.process.threads import MAX_THREADS
from ukernel.replay import entry, pool, python, walker

WORTH_SHARING = 12_000  # ns; a hand-off takes about 1 µs, and waking a worker several


class Launch:
    """Records a run. A plan is a function `plan(launch, *arrays)` that calls these methods.

    It is traced once for a kind of layout, on sizes that record their use, and is then replayed
    in generated code. So it must do nothing but describe the run.

    `threads` is the most that may take part. `window` has a (start, stop) for each axis of the
    first output, for a plan that has declared axes to be cut along.
    """

    def __init__(self, threads: int = 1, variants: Variants | None = None) -> None:
        self.variants = variants or Variants()
        self.tape, self.threads = Tape(), min(threads, MAX_THREADS)
        self.window: Bounds = ()
        self.kept: list[object] = []
        self.memory_bytes: Any = 0
        #: The address of a one-shot call's own parameters, where a loop takes them as its data.
        self.numbers: Any = None
        self._memory = self.tape.body.variable()  # slot 0
        self._sections, self._thread = [self.tape.body], None

    def call(
        self,
        function: int,
        addresses: Sequence[Int],
        dims: Sequence[Int] = (),
        steps: Sequence[Int] = (),
        data: Int = 0,
    ) -> None:
        """Call `void function(char **addresses, int64 *dims, int64 *steps, void *data)`."""
        operands = [word(value) for value in (*addresses, *dims, *steps)]
        if len(operands) + 2 > walker.MAX_OPERANDS:
            raise BackendError(f"a native call has {len(operands)} operands, which is too many")
        head = [Op.CALL, 8 * (6 + len(operands)), word(function), word(data)]
        self._sections[-1].words += [*head, len(addresses), len(dims), *operands]

    def function(self, build: Callable[..., Program], *key: Any, name: str | None = None) -> int:
        """The address of a function in the program `build(*key)`."""
        program = self.keep(self.variants.program(build, *key))
        return program.address(name) if program else 0

    def read(self, address: Int) -> Any:
        """The int64 there at this point of the run. Like an index, it cannot be compared."""
        value = self._sections[-1].variable()
        self._sections[-1].words += [Op.READ, 32, word(address), value.slot]
        return value

    def repeat(self, count: Int, shared: bool = False) -> Iterator[Any]:
        """`for i in launch.repeat(n)` traces its body once. `shared` turns run on any thread."""
        if type(count) is int and count <= 1 and not shared:
            yield from range(count)
            return
        shared = shared and self.threads > 1 and self._thread is None
        inside = Section(self.tape, self._sections[-1].depth + 1)
        index, outer_thread = inside.variable(), self._thread
        head = [word(count), index.slot]
        if shared:
            self._thread = thread = inside.variable()  # type: ignore[assignment]
        self._sections.append(inside)
        yield index
        self._sections.pop()
        inside.is_open, self._thread = False, outer_thread
        if shared:
            helpers = min(self.threads, cpus_in_affinity()) - 1
            head += [thread.slot, self.tape.slots, helpers, *pool.addresses()]
        size = 8 * (2 + len(head) + len(inside.words))
        self._sections[-1].words += [Op.SHARE if shared else Op.REPEAT, size, *head, *inside.words]

    def blocks(self, total: Int, size: Int, shared: bool = False) -> Iterator[tuple[Any, Any]]:
        """(first, count) for each block of up to `size` among `total` items."""
        for index in self.repeat((total + (size - 1)) // size, shared):
            yield index * size, least(size, total - index * size)

    def is_worth_sharing(self, nanoseconds: Int) -> bool:
        """Whether work of about this length gains from threads. A float would pin the sizes."""
        return self.threads > 1 and self._thread is None and nanoseconds >= WORTH_SHARING

    def memory(self, size: Int) -> Any:
        """The address of `size` bytes for this run. In a shared loop, each thread has its own."""
        size = (most(size, 1) + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE
        if getattr(size, "value", size) is None:
            raise TypeError("the size of a plan's memory must not change inside a loop")
        start = self._memory + self.memory_bytes
        self.memory_bytes += size if self._thread is None else size * self.threads
        return start if self._thread is None else start + self._thread * size

    def keep(self, value: Any) -> Any:
        """Hold an object as long as the plan. For an array, returns its `Strided`."""
        self.kept.append(value)
        return Strided.of(value) if isinstance(value, np.ndarray) else value

    def close(self) -> None:
        """End the tracing."""
        self.tape.guards.is_open = False
        if self.tape.slots > walker.MAX_SLOTS:
            raise BackendError(f"a plan has {self.tape.slots} values, which is too many")


class FixedPlan:
    """A plan for exactly one layout, which is run from Python on arrays that were checked there."""

    def __init__(
        self, plan: Callable[..., None], arrays: Sequence[Strided], window: Bounds, launch: Launch
    ) -> None:
        self._launch, launch.window = launch, window
        plan(
            launch, *[replace(x, address=launch.tape.body.variable(), source=None) for x in arrays]
        )
        launch.close()
        self._words = np.array(launch.tape.body.words, np.int64).tobytes()
        self._first = ctypes.cast(self._words, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

    def run(self, arrays: Sequence[Strided]) -> None:
        """Run without the GIL."""
        size = self._launch.memory_bytes
        memory = aligned((size,), np.dtype(np.uint8)) if size else None
        start = 0 if memory is None else memory.ctypes.data
        frame = (ctypes.c_int64 * self._launch.tape.slots)(start, *[x.address for x in arrays])
        interpreter()(self._first, self._first + len(self._words), frame)


def run_once(plan: Callable[..., None], *arrays: Array, threads: int = 1) -> None:
    """Trace a plan and run it, with no checks. This is for trying a plan by itself."""
    strided = [Strided.of(array) for array in arrays]
    whole = [(0, size) for size in arrays[-1].shape]
    FixedPlan(plan, strided, whole, Launch(threads)).run(strided)


@built_once
def interpreter() -> Callable[..., int]:
    """The function that walks a tape, which every plan shares."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
    if entry.is_available():
        return kind(entry.program().address("walk"))
    return kind(python.program(walker.walk(python.baseline())).address())
