"""The function being written, with its side exits, its allocations and its polls.

Every check is a `guard`. A guard that fails leaves native code for the last *checkpoint*: a
statement from which Python can go on, with the variables as they were there. A store to an array
ends the checkpoint, and a guard without one is an error. So nothing is ever undone or done twice.
"""

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ukernel.codegen.control import Variable, give_back, when
from ukernel.codegen.ir import typed
from ukernel.codegen.lanes import lowest_bit
from ukernel.codegen.memory import Index, Pointer, pointer_parameters, stack, word
from ukernel.codegen.spans import is_known
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.core.dtypes import DType
from ukernel.fusion.loops.arrays.elements import HoistedChecks, LastStore, LoopFunction
from ukernel.fusion.loops.boundary import runtime
from ukernel.fusion.loops.boundary.inputs import LoopInputs, input_at
from ukernel.fusion.loops.boundary.slots import (
    CAPACITY,
    DATA,
    FIELD_OFFSETS,
    SIZE,
    SLOT_BYTES,
    SlotWriter,
    array_format,
    store_all,
)
from ukernel.fusion.loops.simplifying import HIDDEN
from ukernel.fusion.loops.syntax import Region
from ukernel.fusion.loops.values import (
    LARGE,
    MAX_RANK,
    ArrayView,
    Items,
    LoopValue,
    Opaque,
    Scalar,
    Unsupported,
    arrays_within,
    is_same,
    normal_order,
)

#: The calls that lead to a helper, from the outermost.
CallPath = tuple[ast.AST, ...]
#: A variable of the loop's own function, or of a helper.
VariableKey = tuple[CallPath, str]

#: The first slots: how the loop ended, the value that goes with that, and the work done.
ENDING_SLOT, VALUE_SLOT, WORK_SLOT = FIXED_SLOTS = range(3)
#: In place of an `Ending`, a side exit gives this plus its number.
FIRST_SIDE_EXIT = 4
ATTRIBUTES = f"{HIDDEN}attributes"
#: What a function that native code called has raised.
CALLBACK_ERROR: VariableKey = (), f"{HIDDEN}error"
# A unit of work is an iteration or an element, so this is about a millisecond.
_WORK_PER_POLL = 1 << 20
_RARELY_FALSE = '!prof !{!"branch_weights", i32 100000, i32 1}'


class ResumePoint(NamedTuple):
    """Where Python goes on in one function: at a statement, or at a loop's next iteration.

    There is no statement if nothing has been done yet.
    """

    region: Region
    path: CallPath
    statement: ast.stmt | None
    is_at_head: bool = False


@dataclass(eq=False)
class Checkpoint:
    """The variables at a side exit. `points` has a place in each function, from the outermost.

    Variables that do not change within a loop or a helper are in a `parent`, which has no points.
    """

    variables: dict[VariableKey, LoopValue]
    parent: "Checkpoint | None"
    points: tuple[ResumePoint, ...] = ()
    label: str = ""

    def everything(self) -> dict[VariableKey, LoopValue]:
        """Its variables and its parents'."""
        return (self.parent.everything() if self.parent else {}) | self.variables


@dataclass(eq=False)
class HeldValues:
    """The values that a function holds: in variables, and within the current statement."""

    variables: dict[str, LoopValue]
    temporaries: list[LoopValue] = field(default_factory=list)


@dataclass
class Lessons:
    """What one pass over the source has learned for the next. Keys are places in the source."""

    kinds: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    peeled_loops: set[Hashable] = field(default_factory=set)
    polled_loops: set[Hashable] = field(default_factory=set)
    #: By the identity of the object, and the attribute's name.
    assigned_attributes: set[tuple[int, str]] = field(default_factory=set)
    storing_calls: set[Hashable] = field(default_factory=set)
    #: The variables whose slots may hold buffers.
    holders: dict[str, None] = field(default_factory=dict)
    #: Whether a list is given an array that is in a buffer, which may change afterwards.
    appends_buffers: bool = False
    input_names: dict[str, str] = field(default_factory=dict)
    constants: dict[str, object] = field(default_factory=dict)
    left_to_python: dict[Hashable, Unsupported] = field(default_factory=dict)


class StartAgain(Exception):
    """This pass cannot go on, and the `Lessons` now say how the next must differ."""


class HelperStores(Unsupported):
    """A helper has stored to its caller's array, where Python could not go on from within it."""


class Emitter:
    """One pass's function, `body(inputs, slots, item_slots, pool, constants)`.

    It returns 1 after a side exit. A pass that `is_stale` is only finished for its lessons.
    """

    def __init__(
        self, target: Target, arguments: Sequence[object], results: Sequence[str], lessons: Lessons
    ) -> None:
        self.fn = fn = LoopFunction(target, "body", *["ptr"] * 5, returns="i64")
        self._inputs, slots, item_slots, self._pool, self.constants_at = pointer_parameters(fn, 5)
        self.writer = SlotWriter(slots, item_slots, self.address_of)
        self.inputs = LoopInputs(self._inputs, arguments, lessons.input_names, lessons.constants)
        self.lessons = lessons
        self.slots: dict[VariableKey, int] = {
            ((), name): len(FIXED_SLOTS) + k for k, name in enumerate(results)
        }
        #: The slot after the results has each `AssignedAttribute`'s object, name and value.
        self.attributes: dict[tuple[int, str], Any] = {}
        self.attributes_slot = self.slots[(), ATTRIBUTES] = len(FIXED_SLOTS) + len(results)
        self.allocations = self.charges = 0
        self.exits: list[tuple[ResumePoint, ...]] = []
        self.constants: list[object] = [*runtime.FIRST_CONSTANTS]
        self.activations: list[HeldValues] = []
        self.checkpoint: Checkpoint | None = None
        self.last_store: LastStore | None = None
        #: Those of the innermost loop, if it can have any.
        self.loop_checks: HoistedChecks | None = None
        #: Arrays that a call shallower than this can see must not be stored to.
        self.private_depth = 0
        #: A statement of so many elements is left to the tracer. Within a loop, it takes more.
        self.large = LARGE
        self.is_stale, self.is_exact = False, True
        self._predicate: Vec | None = None
        self._memos: list[dict[Hashable, Any]] = [{}]
        self._budget = Variable(self.word(_WORK_PER_POLL))
        self._endings = fn.label(), fn.label()
        self._held_by_slots: dict[str, Pointer] = {}
        self._work_done = self.writer.at(WORK_SLOT) + FIELD_OFFSETS["int64"]
        self._work_done.store(self.word(0))

    def word(self, value: Index) -> Vec:
        """An int64 value."""
        return word(self.fn, value)

    @contextlib.contextmanager
    def scope(self, is_loop: bool = False) -> Iterator[None]:
        """Enclose code whose values and checks do not hold for what follows it."""
        self._memos.append({})
        with self.fn.scope(is_loop):
            yield
        self._memos.pop()

    @property
    def memo(self) -> dict[Hashable, Any]:
        """Where to keep a result that holds for the rest of the current scope."""
        return self._memos[-1] if self._predicate is None else {}

    def recall(self, key: Hashable) -> Any:
        """What the `memo` of this scope or an enclosing one has, or `None`."""
        return next((memo[key] for memo in self._memos if key in memo), None)

    def jump(self, label: str) -> None:
        """Go to a label. What is written next is unreachable."""
        self.fn.write(f"br label %{label}\n{self.fn.label()}:")

    def branch(self, condition: Vec) -> tuple[str, str]:
        """Go to one of two new labels."""
        if_true, if_false, dead = (self.fn.label() for _ in range(3))
        self.fn.write(f"br {typed(condition)}, label %{if_true}, label %{if_false}\n{dead}:")
        return if_true, if_false

    def start(self, label: str) -> None:
        """Go on writing at a label, after unreachable code."""
        self.fn.write(f"unreachable\n{label}:")

    @contextlib.contextmanager
    def only_if(self, condition: Vec) -> Iterator[None]:
        """The code inside always runs, but its guards count only if the condition holds."""
        outer = self._predicate
        self._predicate = condition if outer is None else outer & condition
        try:
            yield
        finally:
            self._predicate = outer

    @property
    def hoisted(self) -> HoistedChecks | None:
        """What can take over a check from here, if every iteration of a `for` would make it."""
        checks = self.loop_checks
        return checks if checks and checks.is_always_reached and self._predicate is None else None

    def linear(self, function: Callable[..., Vec], *operands: Vec) -> Vec:
        """A sum or difference, or an item of a range, which may move in step with a loop."""
        result = function(*operands)
        if self.loop_checks:
            self.loop_checks.note_step(result, function, *operands)
        return result

    def guard(self, condition: Vec | bool, otherwise: str = "", is_large: bool = False) -> None:
        """Leave for the checkpoint unless a condition holds. `otherwise` names the failure."""
        if condition is False:
            raise Unsupported(otherwise or "an operation that always fails")
        if condition is True or self.recall(condition.ref):
            return
        if self.hoisted and not is_large and self.hoisted.take(condition):
            return
        if self.checkpoint is None:
            raise Unsupported("a check after a store, within one statement")
        self.memo[condition.ref] = True
        if self._predicate is not None:
            condition |= ~self._predicate
        passed, failed = self.fn.label(), self.fn.label()
        branch = f"br {typed(condition)}, label %{passed}, label %{failed}, {_RARELY_FALSE}"
        self.fn.write(f"{branch}\n{failed}:")
        # This costs nothing, and keeps LLVM from joining guards into conditions that it computes.
        self.fn.call("void", "llvm.sideeffect")
        if is_large:
            self.writer.write(VALUE_SLOT, Opaque(True))
        self.leave()
        self.start(passed)

    def leave(self) -> None:
        """Take the side exit. Its code is written at its first use, and shared by the others."""
        checkpoint = self.checkpoint
        while checkpoint and not checkpoint.label and not self.is_stale:
            checkpoint.label = self.fn.label()
            self.fn.write(f"br label %{checkpoint.label}\n{checkpoint.label}:")
            if checkpoint.points:
                number = self.word(FIRST_SIDE_EXIT + len(self.exits))
                self.writer.write(ENDING_SLOT, Scalar(int, (number,)))
                self.exits.append(checkpoint.points)
            for key, value in checkpoint.variables.items():
                self.writer.describe(self.slot_of(key), value)
            checkpoint = checkpoint.parent
        self.jump(checkpoint.label if checkpoint else self._endings[1])

    def finish(self, ending: object, value: LoopValue) -> None:
        """End the native code in the ordinary way."""
        self.writer.write(ENDING_SLOT, Opaque(ending))
        self.writer.write(VALUE_SLOT, value)
        self.jump(self._endings[0])

    def write_endings(self) -> None:
        """Complete the function."""
        for is_side_exit, label in enumerate(self._endings):
            with self.scope():
                self.start(label)
                total = self._work_done.word() + _WORK_PER_POLL - self._budget.value
                self.writer.write(WORK_SLOT, Scalar(int, (total,)))
                if self.attributes:
                    each = ((x.owner, Opaque(x.name), x.get()) for x in self.attributes.values())
                    self.writer.write(self.attributes_slot, Items(tuple(map(Items, each))))
                give_back(self.fn, self.word(is_side_exit))

    def write_back(self, name: str, value: LoopValue) -> None:
        """Put a variable of the loop's own function in its slot, where it outlives its uses."""
        self.writer.write(self.slots[(), name], value)
        self.hold(name, value)

    def hold(self, name: str, value: LoopValue) -> None:
        """Keep a value's buffers from reuse, until another value is held under the same name."""
        buffers = self._buffers_of([value])
        if not is_known(buffers, 0):
            self._holder(name).store(self.word(buffers))

    def _holder(self, name: str) -> Pointer:
        """The word that has the buffers which a slot holds. All allocations must know of it."""
        if name not in self._held_by_slots:
            self._held_by_slots[name] = stack(self.fn, 8)
            with self.fn.prologue():
                self._held_by_slots[name].store(self.word(0))
        holders = self.lessons.holders
        self.is_stale |= name not in holders
        holders[name] = None
        return self._held_by_slots[name]

    def address_of(self, value: Opaque) -> Pointer:
        """An object's address, from among the inputs or the constants."""
        if value.name:
            return self.inputs.pointer(value.name)
        return input_at(self.constants_at, self.position_of(value.sample))

    def position_of(self, constant: object) -> int:
        """An object's place among the constants, to which it is added if it is new."""
        if not any(x is constant for x in self.constants):
            self.constants.append(constant)
        return next(k for k, x in enumerate(self.constants) if x is constant)

    def append(self, items: Opaque, value: LoopValue) -> None:
        """Add a value to a list from outside."""
        if not (self.lessons.appends_buffers or is_known(self._buffers_of([value]), 0)):
            self.lessons.appends_buffers = self.is_stale = True
        operands = self.address_of(items), self.writer.written(value), self._pool, self.constants_at
        self.guard(Vec(self.fn, "int64", None, self.fn.call("i64", "append", *operands)) != 0)
        self.before_store(None)

    def slot_of(self, key: VariableKey) -> Pointer:
        """The slot in which a side exit leaves a variable."""
        return self.writer.at(self.slots.setdefault(key, len(FIXED_SLOTS) + len(self.slots)))

    def charge(self, work: Index) -> None:
        """Count work towards the next poll."""
        self.charges += 1
        self._budget.value = self._budget.value - work

    def poll(self) -> None:
        """Count an iteration, and now and then let Python handle signals and switch threads."""
        self.charge(1)
        with when(self._budget.value < 0, rarely=True), self.scope():
            self._work_done.store(self._work_done.word() + _WORK_PER_POLL - self._budget.value)
            self._budget.value = self.word(_WORK_PER_POLL)
            self._forget_last_store()
            result = self.fn.call(
                "i64", "poll", self.constants_at, self._inputs, self.writer.at(VALUE_SLOT)
            )
            self.guard(Vec(self.fn, "int64", None, result) != 0)

    def equal_sizes(self, first: Index, second: Index) -> Index:
        """Check that two sizes are equal, and give the one that is known better."""
        if not is_same(first, second):
            self.guard(first == second, "shapes that do not match")
        return second if isinstance(second, int) else first

    def count_of(self, shape: Sequence[Index]) -> Index:
        """The number of elements. If it is large, the statement is left to the tracer."""
        count: Index = 1
        for size in shape:
            if not is_known(size, 1):
                count = size if is_known(count, 1) else count * size
                if isinstance(count, Vec) or count >= self.large:
                    self.guard(self.word(count) < self.large, is_large=True)
        return count

    def allocate(self, dtype: DType, shape: Sequence[Index], order: Sequence[int]) -> ArrayView:
        """A new array, in the first buffer that no live array is in."""
        if not 0 < len(shape) <= MAX_RANK:
            raise Unsupported(f"an array of {len(shape)} axes")
        size = self.word(self.count_of(shape) * dtype.itemsize)
        strides: list[Index] = [0] * len(shape)
        stride: Index = dtype.itemsize
        for axis in reversed(order):
            strides[axis], stride = stride, stride * shape[axis]

        held = self.word(self._buffers_in_use())
        index = lowest_bit((~held).view("uint64"))
        entry = self._pool + index * SLOT_BYTES
        if self.lessons.appends_buffers:
            runtime.update_escaped(entry, self.constants_at)
            runtime.forget_escaped(entry)
        with when((entry + CAPACITY).word() <= size, rarely=True), self.scope():
            has_grown = self.fn.call("i64", "grow", self._pool, index, size)
            self.guard(Vec(self.fn, "int64", None, has_grown) != 0)
        self.allocations += 1
        self._forget_last_store()
        array = ArrayView(
            dtype,
            tuple(shape),
            normal_order(order, shape),
            tuple(strides),
            data=(entry + DATA).pointer(),
            base=Pointer(self.fn, "null"),
            buffer=~held & held + 1,
            is_view=0,
            memory=frozenset([f"buffer {self.allocations}"]),
            is_dense=True,
            depth=len(self.activations) - 1,
        )
        store_all(entry, {**array_format(array), SIZE: size})
        self.activations[-1].temporaries.append(array)
        return array

    def _buffers_in_use(self) -> Index:
        values = [*(self.checkpoint.everything().values() if self.checkpoint else ())]
        for activation in self.activations:
            values += [*activation.variables.values(), *activation.temporaries]
        in_slots = (self._holder(name).word() for name in self.lessons.holders)
        return functools.reduce(operator.or_, list(in_slots), self._buffers_of(values))

    def _buffers_of(self, values: Sequence[LoopValue]) -> Index:
        masks = {
            x.buffer.ref: x.buffer for x in arrays_within(*values) if isinstance(x.buffer, Vec)
        }
        return functools.reduce(operator.or_, masks.values()) if masks else 0

    def before_store(self, array: ArrayView | None) -> None:
        """Call this after a statement's last guard, and before it stores to an array or object."""
        if array and not array.is_writeable:
            raise Unsupported("a store to an array that is read-only")
        if (array.depth if array else 0) < self.private_depth:
            raise HelperStores("a helper that stores to its arguments, called within an expression")
        if not self.private_depth:
            self.checkpoint = None
        self._forget_last_store()

    def _forget_last_store(self) -> None:
        if self.last_store:
            self.last_store.forget()
