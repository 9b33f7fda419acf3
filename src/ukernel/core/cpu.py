"""CPU features: one spelling for each, and what each depends on."""

import platform
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ukernel.core.errors import ValidationError, unknown


class Feature(NamedTuple):
    """Where a feature can exist, what it builds on, and what else it is called."""

    architectures: tuple[str, ...]
    needs: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


_X86, _ARM64 = ("x86_64", "x86"), ("aarch64",)

# Every feature comes after those it needs.
FEATURES = {
    "sse2": Feature(_X86),
    "ssse3": Feature(_X86, ("sse2",)),
    "sse4_1": Feature(_X86, ("sse2",), ("sse4.1",)),
    "sse4_2": Feature(_X86, ("sse4_1",), ("sse4.2",)),
    "avx": Feature(_X86, ("sse4_1",), ("avx1.0",)),
    "f16c": Feature(_X86, ("avx",)),
    "fma": Feature(_X86, ("avx",)),
    "avx2": Feature(_X86, ("avx",)),
    "avx512f": Feature(_X86, ("avx2", "fma", "f16c")),
    "avx512bw": Feature(_X86, ("avx512f",)),
    "avx512dq": Feature(_X86, ("avx512f",)),
    "avx512vl": Feature(_X86, ("avx512f",)),
    "avx512vnni": Feature(_X86, ("avx512f",), ("avx512_vnni",)),
    "avx512vbmi": Feature(_X86, ("avx512bw",), ("avx512_vbmi",)),
    "avx512bf16": Feature(_X86, ("avx512bw",), ("avx512_bf16",)),
    "avx512fp16": Feature(_X86, ("avx512bw",), ("avx512_fp16",)),
    "neon": Feature(("aarch64", "arm"), (), ("asimd",)),
    "fp16": Feature(("aarch64", "arm"), ("neon",), ("asimdhp",)),
    "dotprod": Feature(("aarch64", "arm"), ("neon",), ("asimddp",)),
    "i8mm": Feature(_ARM64, ("neon",)),
    "bf16": Feature(_ARM64, ("neon",)),
    "sve": Feature(_ARM64, ("fp16",)),
    "sve2": Feature(_ARM64, ("sve",)),
}

_SPELLINGS = {
    spelling: name for name, feature in FEATURES.items() for spelling in (name, *feature.aliases)
}

# By prefix, so the longer names come first.
_ARCHITECTURES = {
    "x86_64": ("x86_64", "amd64", "x64"),
    "x86": ("x86", "i386", "i486", "i586", "i686"),
    "aarch64": ("aarch64", "arm64"),
    "arm": ("arm",),
}


@dataclass(frozen=True)
class Cpu:
    """A CPU as selection sees it. `notes` gives each feature's source, or why it is absent."""

    arch: str
    features: frozenset[str]
    name: str = ""
    notes: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_cpuinfo(cls, info: Mapping[str, Any]) -> "Cpu":
        """Any machine, from what py-cpuinfo's `get_cpu_info()` returned there."""
        machine = info.get("arch_string_raw") if isinstance(info, Mapping) else None
        if not isinstance(machine, str) or not machine:
            raise ValidationError("wanted py-cpuinfo's output, which has an 'arch_string_raw'")
        arch = architecture(machine)
        return cls.from_evidence(arch, str(info.get("brand_raw", "")), listed_features(info, arch))

    @classmethod
    def from_evidence(
        cls, arch: str, name: str, listed: frozenset[str], system: Mapping[str, bool] | None = None
    ) -> "Cpu":
        """Combine py-cpuinfo's list with the operating system's answers.

        What the system denies is absent. Where nothing is listed, the system's word stands.
        """
        system = system or {}
        present: set[str] = set()
        notes = {}
        for feature, (architectures, needs, _) in FEATURES.items():
            if arch not in architectures:
                continue
            missing = [need for need in needs if need not in present]
            if system.get(feature) is False:
                notes[feature] = "denied by the OS" if feature in listed else "not on this CPU"
            elif feature == "neon" and arch == "aarch64" and not listed and not system:
                notes[feature] = "part of every AArch64 CPU"
                present.add(feature)
            elif feature not in listed and (listed or feature not in system):
                notes[feature] = "not listed by py-cpuinfo"
            elif missing:
                notes[feature] = f"needs {missing[0]}"
            else:
                sources = {"py-cpuinfo": listed, "the OS": system}
                notes[feature] = "found by " + " and ".join(
                    source for source, found in sources.items() if feature in found
                )
                present.add(feature)
        return cls(arch, frozenset(present), name, notes)

    def without(self, disabled: Iterable[str]) -> "Cpu":
        """This CPU, less the given features and all that depend on them."""
        causes = {feature: feature for feature in disabled}
        for feature, (_, needs, _) in FEATURES.items():
            for need in needs:
                if need in causes:
                    causes.setdefault(feature, causes[need])
        notes = {
            feature: "disabled" if cause == feature else f"disabled along with {cause}"
            for feature, cause in causes.items()
            if feature in self.features
        }
        return Cpu(self.arch, self.features.difference(notes), self.name, {**self.notes, **notes})


def architecture(machine: str) -> str:
    """One spelling for what `platform.machine()` returns on different systems."""
    machine = machine.lower()
    return next(
        (arch for arch, ways in _ARCHITECTURES.items() if machine.startswith(ways)), machine
    )


def interpreter_architecture() -> str:
    """The architecture of this Python, which may be narrower than the machine's, or emulated."""
    if sys.platform == "win32":
        import sysconfig

        return architecture(sysconfig.get_platform().replace("win32", "x86").removeprefix("win-"))
    arch = architecture(platform.machine())
    return arch if sys.maxsize > 2**32 else {"x86_64": "x86", "aarch64": "arm"}.get(arch, arch)


def listed_features(info: Mapping[str, Any], arch: str) -> frozenset[str]:
    """The features of `arch` among py-cpuinfo's flags."""
    flags = info.get("flags", [])
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise ValidationError("wanted py-cpuinfo's output, in which 'flags' is a list of strings")
    names = (_SPELLINGS.get(flag.lower()) for flag in flags)
    return frozenset(name for name in names if name and arch in FEATURES[name].architectures)


def feature_name(spelling: str, error: type[ValueError] = ValidationError) -> str:
    """The standard name of a feature that a user has written."""
    if not isinstance(spelling, str) or spelling.lower() not in _SPELLINGS:
        raise error(unknown("CPU feature", spelling, FEATURES))
    return _SPELLINGS[spelling.lower()]
