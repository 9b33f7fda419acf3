"""What a plan is written with: native calls, loops and branches around them, and memory."""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar, overload

import numpy as np

from ukernel.codegen.alignment import CACHE_LINE, aligned
from ukernel.codegen.jit import Program
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError
from ukernel.core.sizes import (
    Bool,
    Int,
    changes_in_a_run,
    concrete,
    lazy_select,
    least,
    maybe,
    most,
    negated,
    select,
)
from ukernel.core.sizes.nodes import Op, Section, SizeNode, Symbol, Word
from ukernel.core.sizes.proxies import as_condition, plain, proved, variable
from ukernel.core.sizes.tape import Tape
from ukernel.core.strided import Strided
from ukernel.core.window import Bounds
from ukernel.planning.destination import THIS_PROCESS, Destination
from ukernel.process.lock import built_once
from ukernel.process.threads import MAX_THREADS
from ukernel.replay import entry, python, walker
from ukernel.runtime.compiler import POISON, Plan
from ukernel.runtime.prepared import Address, address_of, function_address

_Value = TypeVar("_Value")

WORTH_SHARING = 12_000  # ns; a hand-off takes about 1 µs, and waking a worker several


class Callee(Symbol):
    """A function in a program that is built only if a finished tape calls it."""

    def __init__(self, program: "LazyProgram", name: str | None) -> None:
        self.program, self.name = program, name

    def address(self) -> int:
        """Where the function starts. This builds and links its program."""
        return self.program.built().address(self.name)


class LazyProgram:
    """The program `build(*key)`."""

    def __init__(self, build: Callable[..., Program], key: Sequence[Hashable]) -> None:
        self._build, self._key = build, key
        self._program: Program | None = None

    def built(self) -> Program:
        self._program = self._program or self._build(*self._key)
        return self._program


class _Team(NamedTuple):
    """The threads that run one point of a plan: whether a loop around it is shared, their greatest
    number, and which of them this is."""

    is_shared: Bool = False
    size: Int = 1
    member: Int = 0


class Launch:
    """Records a run. A plan is a function `plan(launch, *arrays)` that calls these methods.

    It is traced on sizes that record their use, and is then replayed in generated code. So it must
    do nothing but describe the run.

    `threads` is the most that may take part, which is an open size in a kernel that is exported.
    `window` has a (start, stop) for each axis of the first output, for a plan that has declared
    axes to be cut along.
    """

    def __init__(
        self, threads: int = 1, tape: Tape | None = None, destination: Destination = THIS_PROCESS
    ) -> None:
        self.tape, self.threads = tape or Tape(), min(threads, MAX_THREADS)
        self.window: Bounds = ()
        #: Whether the pool's workers may take part in some run.
        self.may_use_workers = False
        self.kept: list[object] = []
        #: The address of a one-shot call's own parameters, where a loop takes them as its data.
        self.numbers: Int | None = None
        self._workspace = self.variable(self.tape.body)  # slot 0
        self.destination, self._constants = destination, destination.begin(self.tape)
        # The workspace's bytes so far: outside every branch, and then in each open side.
        self._reserved: list[Int] = [0]
        #: The programs that the plan has asked for, by what builds them.
        self.recipes: dict[tuple[Hashable, ...], LazyProgram] = {}
        self._team = _Team()

    @property
    def workspace_bytes(self) -> Int:
        """The memory that has been reserved up to this point of the run."""
        return sum(self._reserved)

    def call(
        self,
        function: "Symbol | Address",
        addresses: Sequence[Int],
        dims: Sequence[Int] = (),
        steps: Sequence[Int] = (),
        data: "Address | None" = 0,
    ) -> None:
        """Call `void function(char **addresses, int64 *dims, int64 *steps, void *data)`.

        `function` and `data` may be what a `NativeLoop` takes: ints or ctypes pointers.
        """
        operands = [self.word(value) for value in (*addresses, *dims, *steps)]
        if len(operands) + 2 > walker.MAX_OPERANDS:
            raise BackendError(
                f"a native call has {len(operands)} operands; at most {walker.MAX_OPERANDS - 2} fit"
            )
        self.kept += [x for x in (function, data) if not isinstance(x, int)]
        address = function_address(function)
        callee = address if isinstance(address, Symbol) else self.word(address)
        place = address_of("data", data)
        context = self.word(self.destination.data_for(self._constants, address, addresses, place))
        self.tape.append(Op.CALL, callee, context, len(addresses), len(dims), *operands)

    def function(
        self, build: Callable[..., Program], *key: Hashable, name: str | None = None
    ) -> Callee:
        """A function in the program `build(*key)`, for `call`; by default, its first."""
        key = tuple(map(concrete, key))
        return Callee(self.recipes.setdefault((build, *key), LazyProgram(build, key)), name)

    def programs(self) -> list[Program]:
        """The programs that the plan has asked for. They need not run on this CPU."""
        return list(dict.fromkeys(program.built() for program in self.recipes.values()))

    def read(self, address: Int) -> Int:
        """The int64 there at this point of the run. Like a loop's index, it has no value yet."""
        place, slot = self.word(address), self.tape.reserve()
        self.tape.append(Op.READ, place, slot)
        return variable(self.tape, self.tape.current, slot)

    def check_indices(self, are_valid: Bool) -> None:
        """End the run with an `IndexError`, unless this holds at this point of it."""
        operands = self.word(as_condition(are_valid)), self.word(1)
        self.tape.current.words += Op.REQUIRE_EQUAL, 0, *operands

    def repeat(self, count: Int, shared: Bool = False) -> Iterator[Int]:
        """`for i in launch.repeat(n)` traces its body once. Threads share a `shared` loop.

        A loop inside one that is shared is not shared again.
        """
        if type(count) is int and count <= 1 and not maybe(shared):
            yield from range(count)
            return
        tape, team = self.tape, self._team
        shared = maybe(shared) and self._may_share() & as_condition(shared)
        is_ever_shared = maybe(shared)
        max_helpers = self.destination.max_helpers(self.threads) if is_ever_shared else 0
        helpers = select(shared, max_helpers, 0)
        count_word, helpers_word = self.word(count), self.word(helpers)

        inside = tape.open_section()
        index_slot = thread_slot = tape.reserve()
        index = variable(self.tape, inside, index_slot)
        if tape.ranges and isinstance(index, SizeNode):
            tape.ranges.declare(index, low=0)
        if is_ever_shared:
            thread_slot = tape.reserve()
            # The workspace is laid out before the run, so it can heed only what is known by then.
            size = max_helpers + 1 if changes_in_a_run(helpers) else helpers + 1
            size = size if changes_in_a_run(count) else least(size, count)
            member = team.member + variable(self.tape, inside, thread_slot)
            self._team = _Team(team.is_shared | shared, most(team.size, size), member)
        yield index
        self._team = team
        tape.close_section(inside)

        needs_pool = maybe(max_helpers > 0)
        self.may_use_workers |= needs_pool
        share, workers = self.destination.pool() if needs_pool else (0, 0)
        head = count_word, index_slot, thread_slot, tape.next_slot, helpers_word, share, workers
        tape.append(Op.REPEAT, *head, *inside.words)

    def blocks(self, total: Int, size: Int, shared: Bool = False) -> Iterator[tuple[Int, Int]]:
        """(first, count) for each block of up to `size` among `total` items."""
        for index in self.repeat((total + (size - 1)) // size, shared):
            yield index * size, least(size, total - index * size)

    def cases(self, condition: Bool) -> Iterator[bool]:
        """A branch: `for holds in launch.cases(c)` is traced for each side that a run may take.

        The sides use the same part of the workspace.
        """
        condition, path = as_condition(condition), self.tape.path
        is_decided_here = path is not None and not changes_in_a_run(condition)
        if proved(condition) is not None or (path and is_decided_here and not path.enter_branch()):
            yield bool(condition)
            return
        assert isinstance(condition, SizeNode)
        needs = []
        for holds in self.tape.branch(condition):
            self._reserved.append(0)
            yield holds
            needs.append(self._reserved.pop())
        if path and is_decided_here:
            path.open_branches.pop()
        is_late = changes_in_a_run(condition)
        self._reserved[-1] += most(*needs) if is_late else lazy_select(condition, *needs)

    def first_of(self, options: Iterable[tuple[_Value, Bool]]) -> Iterator[_Value]:
        """A chain of branches, which gives the first of (value, condition) whose condition holds.

        The options are read lazily, so each condition knows that those before it are false.
        """
        rest = iter(options)
        for value, condition in rest:
            if not maybe(condition):
                continue
            for holds in self.cases(condition):
                if holds:
                    yield value
                else:
                    yield from self.first_of(rest)
            return

    @contextlib.contextmanager
    def on_actual_sizes(self) -> Iterator[None]:
        """Treat open sizes as concrete inside, if the plan is being traced for an actual run.

        That is for work whose general variant is far slower, and whose code is quick to build.
        """
        before = self.tape.follows_values
        self.tape.follows_values = self.tape.path is None
        try:
            yield
        finally:
            self.tape.follows_values = before

    def is_worth_sharing(self, nanoseconds: Int) -> Bool:
        """Whether work of about this length gains from threads. A float would pin the sizes."""
        may_share = self._may_share()
        return may_share & (nanoseconds >= WORTH_SHARING) if maybe(may_share) else False

    def memory(self, size: Int) -> Int:
        """The address of `size` bytes for this run. In a shared loop, each thread has its own."""
        if changes_in_a_run(size):
            raise TypeError("the size of a plan's memory must not change inside a loop")
        size = (most(size, 1) + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE
        start = self._workspace + self.workspace_bytes
        self._reserved[-1] += size * self._team.size
        return start + self._team.member * size

    @overload
    def keep(self, value: Array) -> Strided: ...
    @overload
    def keep(self, value: _Value) -> _Value: ...
    def keep(self, value: object) -> object:
        """Hold an object as long as the plan. For an array, returns its `Strided`."""
        self.kept.append(value)
        if isinstance(value, np.ndarray):
            return self.destination.constant(self._constants, value)
        return value

    def variable(self, section: Section) -> Int:
        """A size in a new slot, which is filled before this section runs."""
        return variable(self.tape, section, self.tape.reserve())

    def word(self, value: Int) -> int:
        """A size as an operand on the tape."""
        return 2 * value if type(value) is int else self.tape.word(plain(value))

    def close(self) -> None:
        """End the tracing."""
        self.tape.close()
        if self.tape.slot_count > walker.MAX_SLOTS:
            raise BackendError(
                f"a plan has {self.tape.slot_count} values; at most {walker.MAX_SLOTS} fit"
            )

    def _may_share(self) -> Bool:
        return self.threads > 1 and negated(self._team.is_shared)


def linked(words: Iterable[Word]) -> bytes:
    """Words as the interpreter reads them. This builds the code that they call."""
    numbers = [x if isinstance(x, int) else 2 * x.address() for x in words]
    return struct.pack(f"{len(numbers)}q", *numbers)


class FixedPlan:
    """A plan for exactly one layout, which is run from Python on arrays that were checked there."""

    def __init__(self, plan: Plan, arrays: Sequence[Strided], window: Bounds, threads: int) -> None:
        self._launch = launch = Launch(threads)
        launch.window = window
        body = launch.tape.body
        plan(launch, *[replace(x, address=launch.variable(body), source=None) for x in arrays])
        launch.close()
        self._words = np.frombuffer(linked(body.words), np.uint8)

    def run(self, arrays: Sequence[Strided]) -> None:
        """Run without the GIL."""
        size = self._launch.workspace_bytes
        workspace = aligned((size,), np.dtype(np.uint8)) if size else None
        if workspace is not None and POISON.value:
            workspace.fill(0xFF)
        addresses = [0 if workspace is None else workspace.ctypes.data]
        addresses += [x.address for x in arrays]
        frame = (ctypes.c_int64 * self._launch.tape.slot_count)(*addresses)
        first = self._words.ctypes.data
        if not interpreter()(first, first + self._words.size, frame):
            raise IndexError(python.BAD_INDEX)


def run_once(plan: Plan, *arrays: Array, threads: int = 1) -> None:
    """Trace a plan and run it, with no checks. This is for trying a plan by itself."""
    strided = [Strided.of(array) for array in arrays]
    whole = [(0, size) for size in arrays[-1].shape]
    FixedPlan(plan, strided, whole, threads).run(strided)


@built_once
def interpreter() -> Callable[..., int]:
    """The function that walks a tape, which every plan shares."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
    if entry.is_available():
        return kind(entry.program().address("walk"))
    return kind(python.program(*walker.functions(python.baseline())).address("walk"))
