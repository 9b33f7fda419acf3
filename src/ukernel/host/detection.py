"""This machine's CPU: listed by py-cpuinfo, checked by the operating system."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterable

from ukernel.core.cpu import Cpu, listed_features
from ukernel.core.errors import RegistrationError, is_an_interruption, summary
from ukernel.core.features import (
    DEFINED,
    FEATURES,
    HIDDEN_BY_LINUX,
    DefinedFeature,
    feature_name,
    standard_name,
)
from ukernel.core.toolchain import toolchain
from ukernel.host.listing import ask_py_cpuinfo
from ukernel.host.names import cpu_name
from ukernel.host.system import system_features
from ukernel.process.architecture import interpreter_architecture
from ukernel.process.lock import BUILD_LOCK, built_once


def host_cpu() -> Cpu:
    """The CPU that this process runs on, before any feature is disabled by policy."""
    return host_without(frozenset())


@functools.cache
def host_without(disabled: frozenset[str]) -> Cpu:
    """The CPU that this process runs on, less these features and all that depend on them."""
    return _detected().with_defined(lambda name: _ask(DEFINED[name].detect)).without(disabled)


def define_feature(name: str, detect: Callable[[], object], needs: Iterable[str] = ()) -> None:
    """Add a CPU feature, for `selectors.cpu` to ask for and a policy to disable.

    `detect()` says whether this machine has it. It is called at most once, and only on a CPU that
    has all the features that it `needs`.
    """
    if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise RegistrationError(f'wanted a lower-case name such as "acme_matrix"; given {name!r}')
    if not callable(detect):
        raise RegistrationError(f"wanted a function with no arguments as detect; given {detect!r}")
    wanted = [needs] if isinstance(needs, str) else needs
    feature = DefinedFeature(detect, tuple(feature_name(x, RegistrationError) for x in wanted))
    with BUILD_LOCK:
        earlier = DEFINED.get(name)
        is_redefinition = earlier and _module_of(earlier.detect) == _module_of(detect)
        if (taken := standard_name(name)) and not is_redefinition:
            raise RegistrationError(f"there is a CPU feature {taken!r} already; use it as it is")
        DEFINED[name] = feature
        host_without.cache_clear()


def detect_cpu() -> Cpu:
    """Ask py-cpuinfo and the system."""
    arch = interpreter_architecture()
    info, system = ask_py_cpuinfo(arch), system_features(sys.platform, arch)
    name = cpu_name(sys.platform, str(info.get("brand_raw", "")))
    listed = listed_features(info, arch)
    cpu = Cpu.from_evidence(arch, name, listed, system)
    if arch != "x86_64":
        return cpu
    # LLVM reads CPUID for itself, but takes long to load. So it is asked last, and only on demand.
    unlistable = HIDDEN_BY_LINUX if listed else FEATURES[arch].keys()
    undetermined = frozenset(unlistable - listed - system.keys())
    return dataclasses.replace(cpu, undetermined=undetermined, probe=_llvm_finds)


def _llvm_finds(feature: str) -> bool:
    return feature in toolchain().host_features()


_detected = built_once(detect_cpu)
_answers: dict[object, tuple[bool, str]] = {}


def _ask(detect: Callable[[], object]) -> tuple[bool, str]:
    """Whether a defined feature's test passes, and a note on that. Each test runs only once."""
    with BUILD_LOCK:
        if detect not in _answers:
            _answers[detect] = False, "not found by its own test"  # also if that asks for the CPU
            try:
                if detect():
                    _answers[detect] = True, "found by its own test"
            except BaseException as error:
                if is_an_interruption(error):
                    del _answers[detect]  # the next selection asks again
                    raise
                _answers[detect] = False, f"its test raised {summary(error)}"
            finally:
                host_without.cache_clear()
        return _answers[detect]


def _module_of(function: object) -> object:
    return getattr(function, "__module__", None)
