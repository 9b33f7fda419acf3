"""A call's signature: a hash of all that its arguments can cheaply say about what it will do.

That is the function's code and defaults, the policy, and for each argument its class. An array adds
its dtype and the bit length of each size; or the sizes themselves if it is large, since the cost
model's decisions then depend on them. An integer adds its bit length, and a container that of its
length. Python would take microseconds over this, so it is generated code.

A signature only chooses among forms of a function that mean the same, so a collision is harmless.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ukernel.codegen.control import Variable, as_long_as, counting, give_back, when
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Pointer, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, where
from ukernel.fusion.arrays import costs
from ukernel.process.lock import built_once
from ukernel.replay import entry, python

#: `sign(function, policy, args, keywords)`
Sign = Callable[[Any, object, tuple[Any, ...], Mapping[str, Any]], int]

# Generated code finds these in the tuple that it is bound to.
_KNOWN = np.ndarray, int, bool, list, tuple, dict, str, types.FunctionType
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, with well mixed bits
_METH_FASTCALL = 0x80


@built_once
def signer() -> Sign:
    """The function that gives a call's signature in this process."""
    if not entry.is_available():
        return _sign_in_python
    program = python.program(*functions(python.baseline()))
    sign: Sign = python.builtin(b"sign", program.address(), _METH_FASTCALL)(_KNOWN)
    return sign


def functions(target: Target) -> list[Function]:
    """The generated code."""
    return [_sign(target), _describe(target)]


def _sign_in_python(
    function: Any, policy: object, args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> int:
    def described(x: Any) -> object:
        if type(x) is np.ndarray:
            is_large = x.nbytes >= costs.LARGE
            return x.dtype, x.nbytes.bit_length(), x.shape if is_large else x.ndim
        if type(x) in (list, tuple, dict, str):
            return type(x), len(x).bit_length()
        return x.bit_length() if type(x) in (int, bool) else id(type(x))

    names = "__code__", "__defaults__", "__kwdefaults__"
    parts = (id(getattr(function, name, None)) for name in names)
    return hash((*parts, policy, *keywords, *map(described, (*args, *keywords.values()))))


def _sign(target: Target) -> Function:
    fn = Function(target, "sign", "ptr", "ptr", "i64", returns="ptr")
    known, arguments = pointer_parameters(fn, 2)
    function, policy, args, keywords = (arguments.pointer(k) for k in range(4))
    total = Variable(_integer(fn, "PyObject_Hash", policy))

    def add(value: Pointer) -> None:
        total.value = _mixed(total.value, _integer(fn, "describe", known, value, "i64 1"))

    with when(_has_class(known, function, types.FunctionType)):
        for part in ("Code", "Defaults", "KwDefaults"):
            found = python.call(fn, f"PyFunction_Get{part}", function)
            total.value = _mixed(total.value, found.number())
    for k in counting(python.length(args)):
        add(python.item(args, k))
    place, name, value = stack(fn, 8), stack(fn, 8), stack(fn, 8)
    place.store(word(fn, 0))

    def has_another() -> Vec:
        return (
            Vec(fn, "int32", None, fn.call("i32", "PyDict_Next", keywords, place, name, value)) != 0
        )

    with as_long_as(fn, has_another):
        total.value = _mixed(total.value, _integer(fn, "PyObject_Hash", name.pointer()))
        add(value.pointer())
    with when(python.call(fn, "PyErr_Occurred").number() != 0, rarely=True):
        give_back(fn, Pointer(fn, "null"))
    give_back(fn, python.call(fn, "PyLong_FromLongLong", total.value))
    return fn


def _describe(target: Target) -> Function:
    """One argument's part of the hash. With a `depth`, a list's first item counts too."""
    fn = Function(target, "describe", "ptr", "ptr", "i64", returns="i64")
    known, x = pointer_parameters(fn, 2)
    depth, kind = Vec(fn, "int64", None, "%p2"), (x + python.TYPE).word()
    with when(_has_class(known, x, np.ndarray)):
        give_back(fn, _of_an_array(x))
    with when(_has_class(known, x, bool)):
        give_back(fn, x.number())
    with when(_has_class(known, x, int)):
        value = _integer(fn, "PyLong_AsLongLongAndOverflow", x, stack(fn, 8))
        give_back(fn, _mixed(kind, _bit_length(value)))
    is_a_sequence = _has_class(known, x, list) | _has_class(known, x, tuple)
    with when(is_a_sequence | _has_class(known, x, dict) | _has_class(known, x, str)):
        length = _integer(fn, "PyObject_Size", x)
        total = Variable(_mixed(kind, _bit_length(length)))
        with when(is_a_sequence & (length > 0) & (depth > 0)):
            first = python.call(fn, "PySequence_GetItem", x, "i64 0")
            with when(first.number() != 0):
                inner = _integer(fn, "describe", known, first, "i64 0")
                total.value = _mixed(total.value, inner)
            python.release(first)
        give_back(fn, total.value)
    give_back(fn, kind)
    return fn


def _of_an_array(x: Pointer) -> Vec:
    dtype, shape = (x + python.DTYPE).pointer(), (x + python.SHAPE).pointer()
    ndim = (x + python.NDIM).load("int32").wrap("int64")
    nbytes = Variable((dtype + python.ITEM_SIZE).word())
    for axis in counting(ndim):
        nbytes.value = nbytes.value * shape.word(axis)
    total = Variable(_mixed((dtype + python.SCALAR_TYPE).word(), _bit_length(nbytes.value)))
    for axis in counting(ndim):
        size = shape.word(axis)
        total.value = _mixed(
            total.value, where(nbytes.value >= costs.LARGE, size, _bit_length(size))
        )
    return total.value


def _has_class(known: Pointer, x: Pointer, kind: type) -> Vec:
    return (x + python.TYPE).word() == python.item(known, _KNOWN.index(kind)).number()


def _integer(fn: Function, name: str, *arguments: Any) -> Vec:
    return Vec(fn, "int64", None, fn.call("i64", name, *arguments))


def _bit_length(value: Vec) -> Vec:
    return 64 - _integer(value.fn, "llvm.ctlz.i64", abs(value), "i1 false")


def _mixed(total: Vec, value: Vec) -> Vec:
    product = (total ^ value) * _MULTIPLIER + 1
    return product ^ (product >> 29)
