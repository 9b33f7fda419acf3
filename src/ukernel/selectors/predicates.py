"""The standard selectors."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ukernel.core import dtypes
from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.features import FEATURES, feature_name
from ukernel.core.forms import normal_form
from ukernel.core.problem import Problem, shown
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.calls import PLAIN_ARRAYS, Call
from ukernel.process.packages import is_installed
from ukernel.selectors.base import CLASS, DTYPE, HOST, LAYOUT, NOTHING, RANK, SIZE, Reads, Selector
from ukernel.selectors.values import same_value

Operand: TypeAlias = int | str | None


def always() -> Selector:
    """Holds for every problem."""
    return Selector("any problem", lambda _: True, lambda _: "this is one", NOTHING)


def dtype(*wanted: DTypeLike, operand: Operand = None) -> Selector:
    """Every input has one of these dtypes (the output, if there are no inputs).

    `operand` narrows the test to one input by position, or to the outputs with `"out"`. For a
    dispatched function it may be an argument's name.
    """
    if not wanted:
        raise RegistrationError("dtype() needs at least one dtype")
    names = [_dtype_name(spec) for spec in wanted]
    reads = DTYPE if dtypes.available(names) else DTYPE | HOST
    return _each_among("/".join(names), names, _dtype_of, operand, reads)


def ndim(*wanted: int, operand: Operand = None) -> Selector:
    """Every input, or the one that `operand` names, has one of these numbers of axes."""
    if not wanted or not all(isinstance(count, int) and count >= 0 for count in wanted):
        raise RegistrationError(f"ndim() needs integers from 0 up; given {wanted}")
    names = [f"{count}-d" for count in wanted]
    selector = _each_among("/".join(names), names, lambda info: f"{info.ndim}-d", operand, RANK)
    return dataclasses.replace(selector, wanted=wanted)


def array_type(*paths: str, operand: Operand = None) -> Selector:
    """Every input, or the one that `operand` names, is of one of these classes or a subclass.

    A class goes by its path, such as `"scipy.sparse.csr_array"`, and is not imported.
    `"numpy.ndarray"` means plain arrays and memory maps only.
    """
    if not paths or not all(isinstance(path, str) and "." in path for path in paths):
        raise RegistrationError(f'wanted paths such as "scipy.sparse.csr_array"; given {paths}')
    where = _where(operand)

    def kinds(problem: Problem) -> list[type]:
        if isinstance(problem, Call) and operand in problem.params:  # such as a list
            return [type(problem.params[str(operand)])]
        return [getattr(info, "kind", np.ndarray) for info in problem.operands_at(operand)]

    def test(problem: Problem) -> bool:
        given = kinds(problem)
        return bool(given) and all(any(_is_a(kind, path) for path in paths) for kind in given)

    def found(problem: Problem) -> str:
        return _given(kind.__name__ for kind in kinds(problem))

    return Selector("/".join(paths) + where, test, found, CLASS, operand=operand, wanted=paths)


def cpu(*features: str, arch: str | None = None) -> Selector:
    """The CPU has all of these features, and is of this architecture if one is given."""
    names = [feature_name(feature, RegistrationError) for feature in features]
    if not names and not arch:
        raise RegistrationError("cpu() needs at least one feature")
    if arch and arch not in FEATURES:
        raise RegistrationError(f"arch must be among {sorted(FEATURES)}; given {arch!r}")

    def test(problem: Problem) -> bool:
        return arch in (None, problem.cpu.arch) and all(map(problem.cpu.has, names))

    def found(problem: Problem) -> str:
        missing = [name for name in names if not problem.cpu.has(name)]
        if arch not in (None, problem.cpu.arch):
            return f"this CPU is {problem.cpu.arch}"
        if not missing:
            return f"this CPU has {', '.join(names)}"
        note = problem.cpu.notes.get(missing[0], "")
        if note.startswith(("disabled", "denied")):
            return f"{missing[0]} is {note}"
        return "this CPU has none" if missing == names else f"this CPU lacks {', '.join(missing)}"

    return Selector("+".join(names) or str(arch), test, found, HOST, wanted=(*names,))


def contiguous() -> Selector:
    """Every input and output is C-contiguous. The implementation is given nothing else."""

    def test(problem: Problem) -> bool | None:
        kinds = (getattr(info, "kind", np.ndarray) for info in problem.inputs)
        if problem.not_plain or not all(kind in PLAIN_ARRAYS for kind in kinds):
            return None
        return all(info.contiguous for info in problem.operands)

    def found(problem: Problem) -> str:
        answers = {
            True: "all are contiguous",
            False: "given a strided array",
            None: problem.not_plain or "that can be told only of plain arrays",
        }
        return answers[test(problem)]

    return Selector("contiguous arrays", test, found, LAYOUT)


def size(min: int = 0, max: int | None = None) -> Selector:
    """The largest operand has from `min` to `max` elements, both included."""
    if (
        not isinstance(min, int)
        or not isinstance(max, int | None)
        or (max is not None and min > max)
    ):
        raise RegistrationError(f"size() needs integers with min <= max; given {min!r}, {max!r}")

    def test(problem: Problem) -> bool | None:
        count = None if problem.not_plain else problem.size
        return None if count is None else min <= count and (max is None or count <= max)

    def found(problem: Problem) -> str:
        usual = "the size is unknown" if problem.size is None else f"given {problem.size:,}"
        return problem.not_plain or usual

    span = f"at least {min:,}" if max is None else f"{min:,} to {max:,}"
    changes_at = (min,) if max is None else (min, max + 1)
    return Selector(f"{span} elements", test, found, SIZE, sizes=changes_at)


def quantized() -> Selector:
    """An input carries a `Quantization`. Write `~quantized()` for plain integers."""

    def test(problem: Problem) -> bool:
        return any(info.quant for info in problem.inputs)

    def found(problem: Problem) -> str:
        return "given quantized data" if test(problem) else "given plain data"

    return Selector("quantized", test, found, DTYPE)


def param(**wanted: object) -> Selector:
    """The operator's parameters have these values, once both are normalised."""

    def matches(problem: Problem, name: str, value: object) -> bool:
        if name in problem.forms:
            try:
                value = normal_form(problem.forms[name], value, problem.params)
            except (ValueError, TypeError):
                return False
        return name in problem.params and same_value(problem.params[name], value)

    def test(problem: Problem) -> bool:
        return all(matches(problem, name, value) for name, value in wanted.items())

    def found(problem: Problem) -> str:
        return "given " + ", ".join(
            _setting(name, problem.params[name])
            if name in problem.params
            else f"no value of {name}"
            for name in wanted
        )

    description = ",".join(_setting(name, value) for name, value in wanted.items())
    return Selector(description, test, found, NOTHING, values=tuple(wanted.items()))


def importable(package: str) -> Selector:
    """The top-level package is installed. It is not imported."""
    if not isinstance(package, str) or not package.isidentifier():
        raise RegistrationError(f"wanted the name of a top-level package; given {package!r}")

    def found(_: Problem) -> str:
        return f"{package} is {'' if is_installed(package) else 'not '}installed"

    return Selector(package, lambda _: is_installed(package), found, HOST)


def admitting(when: Selector) -> Callable[[Selector], Selector]:
    """A function that lets selectors see the classes other than arrays that `when` asks for.

    A dispatched function's implementation asks with `array_type`, or by naming an argument in
    `param`. Any other class is hidden from it.
    """
    asking = [leaf for leaf in when.asking() if leaf.reads == CLASS or leaf.values]

    def is_asked_for(call: Call, name: str, kind: type) -> bool:
        for leaf in asking:
            names = [leaf.operand, *(x.name for x in call.operands_at(leaf.operand))]  # type: ignore[attr-defined]
            if name in names and any(_is_a(kind, path) for path in leaf.wanted):
                return True
        return name in call.params and any(leaf.reads_parameter(name) for leaf in asking)

    def admitted(call: Call) -> Call:
        return call.admitting(functools.partial(is_asked_for, call)) if call.not_plain else call

    return lambda selector: selector.seeing(admitted) if asking else selector


def _dtype_of(info: TensorInfo) -> str:
    return info.dtype_name.removeprefix("torch.")


def _each_among(
    description: str,
    wanted: Iterable[str],
    read: Callable[[TensorInfo], str],
    operand: Operand,
    reads: Reads,
) -> Selector:
    """A selector that holds if what `read` gives for each of the operands is among the `wanted`."""
    allowed = frozenset(wanted := tuple(wanted))

    def test(problem: Problem) -> bool | None:
        if problem.not_plain:
            return None  # so that the opposite does not hold either
        infos = problem.operands_at(operand)
        for info in infos:
            if read(info) not in allowed:
                return False
        return bool(infos)

    def found(problem: Problem) -> str:
        return problem.not_plain or _given(map(read, problem.operands_at(operand)))

    return Selector(
        description + _where(operand), test, found, reads, operand=operand, wanted=wanted
    )


def _where(operand: Operand) -> str:
    if not isinstance(operand, int | str | None):
        raise RegistrationError(f"operand must be an input's position or name; given {operand!r}")
    if isinstance(operand, int):
        return f" as input {operand}"
    return {None: "", "out": " output"}.get(operand, f" as {operand}")


def _given(findings: Iterable[str]) -> str:
    return f"given {' and '.join(dict.fromkeys(findings)) or 'no such input'}"


def _is_a(kind: type, path: str) -> bool:
    module, _, name = path.rpartition(".")
    wanted = getattr(sys.modules.get(module), name, None)  # with no module, there is no instance
    if wanted is np.ndarray:
        return kind in PLAIN_ARRAYS
    return isinstance(wanted, type) and issubclass(kind, wanted)


def _setting(name: str, value: object) -> str:
    return f"{name}={repr(value) if isinstance(value, str) else shown(value)}"


def _dtype_name(spec: DTypeLike) -> str:
    if isinstance(spec, str) and spec in dtypes.ALL:  # bfloat16 has a name without ml_dtypes
        return spec
    try:
        return dtypes.name_of(dtypes.resolve(spec))
    except ValidationError as error:
        raise RegistrationError(str(error)) from None
