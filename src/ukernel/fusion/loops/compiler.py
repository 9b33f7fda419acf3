"""The passes over a piece of source, and linking what the last of them has written."""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ukernel.codegen.jit import Program
from ukernel.codegen.targets import Target
from ukernel.fusion.loops.boundary import runtime
from ukernel.fusion.loops.boundary.entry import entry_of
from ukernel.fusion.loops.boundary.inputs import ArrayLayout, InputReader, layout_of
from ukernel.fusion.loops.emitter import (
    Emitter,
    Lessons,
    ResumePoint,
    StartAgain,
    VariableKey,
)
from ukernel.fusion.loops.scalars import LIBM
from ukernel.fusion.loops.values import (
    Unsupported,
)
from ukernel.vector.tracing import writing

_MAX_PASSES = 40
# LLVM takes about a second for so many instructions.
_MAX_INSTRUCTIONS = 16_000


@dataclass(eq=False)
class Variant:
    """The code for one set of types and layouts, or else the `refusal` of them.

    `enter(read(*arguments))` gives the slots' objects, or `None` if the inputs do not fit.
    """

    read: Callable[..., Any]
    enter: Callable[[object], Any] | None = None
    refusal: Unsupported | None = None
    exits: Sequence[tuple[ResumePoint, ...]] = ()
    slots: Mapping[VariableKey, int] = field(default_factory=dict)
    left_to_python: Sequence[Unsupported] = ()
    is_exact: bool = True
    reader: InputReader | None = None
    #: The layout of each array among the inputs, by its position.
    layouts: Mapping[int, ArrayLayout] = field(default_factory=dict)

    def was_made_for(self, inputs: Sequence[Any]) -> bool:
        """Whether the arrays that `read` has given have just the layouts of those that it saw."""
        return all(layout_of(inputs[k]) == layout for k, layout in self.layouts.items())


def compile_variant(
    write: Callable[[Emitter], None],
    target: Target,
    arguments: Sequence[object],
    results: Sequence[str],
) -> Variant:
    """Go over the source until a pass learns nothing new, and compile what that pass wrote."""
    lessons = Lessons()
    for passes_left in reversed(range(_MAX_PASSES)):
        emitter = Emitter(target, arguments, results, lessons)
        try:
            if variant := _one_pass(write, emitter, is_the_last=not passes_left):
                return variant
        finally:
            emitter.inputs.forget_samples()
    raise AssertionError("the last pass always gives a variant")


def _one_pass(
    write: Callable[[Emitter], None], emitter: Emitter, is_the_last: bool
) -> Variant | None:
    """The variant, or `None` if there has to be another pass."""
    refusal = Unsupported("types that keep changing")
    try:
        with writing(emitter.fn):
            write(emitter)
        if not emitter.is_stale:
            emitter.write_endings()
            if len(emitter.fn.lines()) > _MAX_INSTRUCTIONS:
                raise Unsupported("it is too long")
            return _linked(emitter)
    except StartAgain:
        emitter.is_stale = True
    except Unsupported as error:
        refusal = error.with_traceback(None)
    if emitter.is_stale and not is_the_last:
        return None
    return Variant(emitter.inputs.reader(checks_arrays=True).function(), refusal=refusal)


def _linked(emitter: Emitter) -> Variant:
    entry = entry_of(emitter)
    declared = {*entry.declarations, *emitter.fn.declarations}
    addresses = dict(runtime.routines())
    for name in declared:
        if name.startswith(("Py", LIBM)):
            library = _c_library() if name.startswith(LIBM) else ctypes.pythonapi
            function = library[name.removeprefix(LIBM)]
            addresses[name] = ctypes.cast(function, ctypes.c_void_p).value or 0
    program = Program(entry, emitter.fn, imports={x: addresses[x] for x in declared & {*addresses}})
    reader = emitter.inputs.reader()
    read = reader.function()
    constants = *emitter.constants, program, emitter.inputs.change_detector(read)
    enter = runtime.as_builtin(program.address(), constants)
    if emitter.attributes:
        enter = functools.partial(_setting_attributes, enter, emitter.attributes_slot)
    layouts = {reader.passed.index(name): x for name, x in emitter.inputs.layouts.items()}
    left = [error.with_traceback(None) for error in emitter.lessons.left_to_python.values()]
    return Variant(
        read, enter, None, emitter.exits, emitter.slots, left, emitter.is_exact, reader, layouts
    )


def _setting_attributes(enter: Callable[[object], Any], slot: int, inputs: object) -> Any:
    """Run native code, and then set the attributes that it has assigned."""
    results = enter(inputs)
    if results is None:
        return None
    for owner, name, value in results[slot]:
        setattr(owner, name, value)
    return results if type(results[0]) is int else results[:slot]


@functools.cache
def _c_library() -> ctypes.CDLL:
    """The one whose mathematical functions Python calls."""
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
