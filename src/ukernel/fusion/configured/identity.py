"""Finding what code does that no proxy sees: `type`, `is`, and catching exceptions."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

from ukernel.fusion.arrays.callees import CodeOrigin, callee_of, origin_of

_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")


def questions_in(function: Any) -> set[str]:
    """Which of `type`, `is` and `try` a function uses, or any that it names, but for `is None`."""
    found: set[str] = set()
    seen, waiting = set(), [function]
    while waiting:
        helper = callee_of(waiting.pop()).function
        if type(helper) is not types.FunctionType or helper in seen:
            continue
        seen.add(helper)
        is_numpys = str(helper.__module__).partition(".")[0] == "numpy"
        if not is_numpys and origin_of(helper.__code__.co_filename) is not CodeOrigin.SYSTEM:
            questions, names = _scanned(helper.__code__)
            found |= questions
            waiting += filter(callable, [*map(helper.__globals__.get, names), *_cells_of(helper)])
    return found


def identity_of(value: object) -> object:
    """All that `type` and `is` can tell of a number, or of a list of them."""
    if isinstance(value, list | tuple):
        return type(value)(map(identity_of, value))
    return value if type(value) is bool else f"of type {type(value).__name__}"


@functools.lru_cache(1024)
def _scanned(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The questions that this code and any inside it ask, and the globals that they read."""
    questions, names = set[str](), set[str]()
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in _LOADS_OF_GLOBALS:
            names.add(instruction.argval)
        elif instruction.opname == "IS_OP" and not _loads_none(before):
            questions.add("is")
        elif instruction.opname == "PUSH_EXC_INFO":  # which a `with` has too
            questions.add("try")
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        more_questions, more_names = _scanned(inner)
        questions |= more_questions
        names |= more_names
    return frozenset(questions | (names & {"type"})), frozenset(names)


def _loads_none(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith("LOAD_") and instruction.argrepr == "None"


def _cells_of(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it has yet to be assigned
            continue
