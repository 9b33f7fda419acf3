"""Routines: generated functions of arrays and numbers, which a plan calls by name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Pointer, pointer_parameters
from ukernel.codegen.targets import Target
from ukernel.codegen.views import View
from ukernel.core.dtypes import name_of
from ukernel.core.sizes import Int, surely
from ukernel.core.strided import Strided
from ukernel.process.lock import built_once
from ukernel.vector.formula import Arguments, maker_of, rebuilt
from ukernel.vector.planner import Planner
from ukernel.vector.tracing import naming_the_line, writing

_PROGRAMS_KEPT = 1024


class Routine:
    """What `@vector.routine` makes. A plan calls it as `routine(planner, **arguments)`."""

    def __init__(self, body: Callable[..., None]) -> None:
        functools.update_wrapper(self, body)
        self.body = body
        parameters = dict(inspect.signature(body).parameters)
        self._wants_target = parameters.pop("target", None) is not None
        self._signature = inspect.Signature(list(parameters.values()))

    def __call__(self, planner: Planner, /, *args: object, **kwargs: object) -> None:
        if not isinstance(planner, Planner):
            raise TypeError("a routine's first argument is the planner; in a routine, call .body")
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        arguments, shapes = _CallArguments(), []
        for name, value in given.arguments.items():
            is_static = self._signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
            shape = arguments.static(value) if is_static else arguments.varying(value)
            shapes.append((name, shape))
        if self._wants_target:
            shapes.append(("target", arguments.static(planner.target)))
        if arguments.constants.streams:
            raise TypeError("a routine takes an array as planner.keep(array), not in a Formula")
        recipe = _program, planner.target, self.body, tuple(shapes)
        planner._call(recipe, arguments.addresses, arguments.integers, arguments.constants)


def routine(body: Callable[..., None]) -> Routine:
    """Make a function of views and numbers into generated code, for a plan to call.

        @vector.routine
        def scale(x, out, gain, *, target):
            for row in vector.loop(x.shape[0]):
                for i in vector.over(x.shape[1], target.lanes(x.dtype)):
                    out[row, i] = x[row, i] * gain

        def plan(planner, x, out):
            scale(planner, x=x, out=out, gain=np.float32(3))

    What the body gets depends on what the plan passes:

    - A `Strided` array becomes a `View`. Its shape and strides are read when the code runs.
    - An int or a size becomes an int64 `Vec`, and a float a float64 one.
    - A NumPy scalar becomes a `Vec` of its dtype.
    - A `Formula` or a `Lookup` becomes a function of vectors, whose numbers are read at run time.
    - A tuple or a named tuple is taken item by item. Anything else is passed as it is.

    After the `*`, ints and floats stay Python numbers. A parameter named `target` is filled in.

    The body is traced and compiled when a plan first calls it, and again for another target, dtype,
    number of axes or static value, or if an array's last stride changes between 1, 0 and any other.
    """
    return Routine(body)


class _CallArguments:
    """The arguments of one call, sorted into the lists that the generated function reads.

    Each method takes a value in, and returns its structure: what the code is specialised for.
    """

    def __init__(self) -> None:
        self.addresses: list[Int] = []
        self.integers: list[Int] = []
        self.constants = Arguments()

    def static(self, value: object) -> tuple[Any, ...]:
        if isinstance(value, int) and not isinstance(value, bool):
            value = int(value)  # which pins a size
        return self.constants.shape_of(value)

    def varying(self, value: object) -> tuple[Any, ...]:
        if isinstance(value, Strided):
            return self._view(value)
        if isinstance(value, tuple):
            return "several", maker_of(value), *map(self.varying, value)
        if isinstance(value, int) and not isinstance(value, bool):
            return self._integer(value)
        return self.static(np.float64(value) if isinstance(value, float) else value)

    def _integer(self, value: Int) -> tuple[str, int]:
        self.integers.append(value)
        return "integer", len(self.integers) - 1

    def _view(self, array: Strided) -> tuple[Any, ...]:
        self.addresses.append(array.address)
        shape = tuple(map(self._integer, array.shape))
        strides: list[Any] = [self._integer(stride) for stride in array.strides[:-1]]
        for last in array.strides[-1:]:
            is_special = surely(last == array.itemsize) or surely(last == 0)
            strides.append(self.static(last) if is_special else self._integer(last))
        return "view", name_of(array.dtype), len(self.addresses) - 1, shape, tuple(strides)


def _build(target: Target, body: Callable[..., None], shapes: Any) -> Program:
    fn = Function(target, "routine", "ptr", "ptr", "ptr", "ptr")
    addresses, integers, _, data = pointer_parameters(fn, 4)
    with fn.prologue():
        arguments = {name: _argument(shape, addresses, integers, data) for name, shape in shapes}
    with writing(fn), naming_the_line(body):
        body(**arguments)
        return Program(fn)


_program = built_once(_build, _PROGRAMS_KEPT)


def _argument(shape: Any, addresses: Pointer, integers: Pointer, data: Pointer) -> Any:
    """What a routine's body is given for an argument of this structure."""

    def each(shapes: Any) -> tuple[Any, ...]:
        return tuple(_argument(item, addresses, integers, data) for item in shapes)

    match shape:
        case "view", dtype, index, sizes, strides:
            return View(addresses.pointer(index), dtype, each(sizes), each(strides))
        case "integer", index:
            return integers.word(index)
        case "several", make, *items:
            return make(each(items))
    return rebuilt(shape, data)
