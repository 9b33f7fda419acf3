"""This machine's CPU: listed by py-cpuinfo, checked by the operating system."""

import functools
import re
import sys
from collections.abc import Callable, Iterable

from ukernel.core.cpu import Cpu, listed_features
from ukernel.core.errors import RegistrationError, summary
from ukernel.core.features import DEFINED, DefinedFeature, feature_name, standard_name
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
    """The same, less these features."""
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
        is_again = name in DEFINED and _home(DEFINED[name].detect) == _home(detect)
        if (taken := standard_name(name)) and not is_again:
            raise RegistrationError(f"there is a CPU feature {taken!r} already; use it as it is")
        DEFINED[name] = feature
        host_without.cache_clear()


def detect_cpu() -> Cpu:
    """Ask py-cpuinfo and the system."""
    arch = interpreter_architecture()
    info, system = ask_py_cpuinfo(arch), system_features(sys.platform, arch)
    name = cpu_name(sys.platform, info.get("brand_raw", ""))
    return Cpu.from_evidence(arch, name, listed_features(info, arch), system)


_detected = built_once(detect_cpu)
_answers: dict[object, tuple[bool, str]] = {}


def _ask(detect: Callable[[], object]) -> tuple[bool, str]:
    with BUILD_LOCK:
        if detect not in _answers:
            _answers[detect] = False, "not found by its own test"  # also if that asks for the CPU
            try:
                if detect():
                    _answers[detect] = True, "found by its own test"
            except Exception as error:
                _answers[detect] = False, f"its test raised {summary(error)}"
            host_without.cache_clear()
        return _answers[detect]


def _home(function: object) -> object:
    return getattr(function, "__module__", None)
