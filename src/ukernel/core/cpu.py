"""A CPU: its architecture, and the features that it has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ukernel.core.errors import ValidationError
from ukernel.core.features import DEFINED, FEATURES, needs_on, standard_name
from ukernel.process.architecture import architecture

# A feature that every modern CPU of a family lists, and no CPU of another does.
_HALLMARKS = {"sse2": ("x86_64", "x86"), "neon": ("aarch64", "arm")}


@dataclass(frozen=True)
class Cpu:
    """A CPU as selection sees it. `notes` gives each feature's source, or why it is absent.

    `features` are those that detection found at once. A few others cost more to find, and are
    looked for only when `has` is asked about them.

    `arch` is the architecture, such as `"x86_64"` or `"aarch64"`.
    """

    arch: str
    features: frozenset[str]
    name: str = ""
    notes: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    #: As py-cpuinfo gave them, for features that have yet to be defined.
    flags: tuple[str, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    #: The features that nothing has confirmed or denied, and the function that can.
    undetermined: frozenset[str] = field(default=frozenset(), repr=False, kw_only=True)
    probe: Callable[[str], bool] | None = field(default=None, repr=False, kw_only=True)

    @classmethod
    def from_cpuinfo(cls, info: Mapping[str, object]) -> "Cpu":
        """Any machine, from what py-cpuinfo's `get_cpu_info()` returned there."""
        machine = info.get("arch_string_raw") if isinstance(info, Mapping) else None
        if not isinstance(machine, str) or not machine:
            raise ValidationError("wanted py-cpuinfo's output, which has an 'arch_string_raw'")
        arch = architecture(machine)
        cpu = cls.from_evidence(arch, str(info.get("brand_raw", "")), listed_features(info, arch))
        return replace(cpu, flags=_flags_in(info)).with_defined()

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
        for feature, needs in FEATURES.get(arch, {}).items():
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

    def with_defined(self, find: Callable[[str], tuple[bool, str]] | None = None) -> "Cpu":
        """This CPU, with a verdict on each defined feature whose needs it has.

        `find(name)` says whether one is there, and how that is known. By default, the flags say.
        """
        present, notes = set(self.features), dict(self.notes)
        for feature, needs in needs_on(self.arch).items():
            if feature not in DEFINED or feature in present:
                continue
            if missing := [need for need in needs if not (need in present or self.has(need))]:
                notes[feature] = f"needs {missing[0]}"
                continue
            is_there, notes[feature] = (find or self._among_the_flags)(feature)
            if is_there:
                present.add(feature)
        return replace(self, features=frozenset(present), notes=notes)

    def _among_the_flags(self, feature: str) -> tuple[bool, str]:
        is_listed = feature in map(standard_name, self.flags)
        return is_listed, "found by py-cpuinfo" if is_listed else "not listed by py-cpuinfo"

    def has(self, feature: str) -> bool:
        """Whether the CPU has the feature of this standard name."""
        if feature not in self.undetermined or self.probe is None:
            return feature in self.features
        return all(map(self.has, FEATURES[self.arch][feature])) and self.probe(feature)

    def note(self, feature: str) -> str:
        """How the feature was found, or why it is absent."""
        if feature in self.undetermined and self.has(feature):
            return "found by LLVM"
        return self.notes.get(feature, "as stated" if feature in self.features else "not stated")

    def without(self, disabled: Iterable[str]) -> "Cpu":
        """This CPU, less the given features and all that depend on them."""
        causes = {feature: feature for feature in disabled}
        for feature, needs in needs_on(self.arch).items():
            for need in needs:
                if need in causes:
                    causes.setdefault(feature, causes[need])
        notes = {
            feature: "disabled" if cause == feature else f"disabled along with {cause}"
            for feature, cause in causes.items()
            if feature in self.features or feature in self.undetermined
        }
        return replace(
            self,
            features=self.features.difference(notes),
            undetermined=self.undetermined.difference(notes),
            notes={**self.notes, **notes},
        )


def listed_features(info: Mapping[str, object], arch: str) -> frozenset[str]:
    """The features of `arch` among py-cpuinfo's flags.

    An emulator may show the flags of the machine that it runs on. Those say nothing, although
    some names, such as `aes`, are in both architectures.
    """
    names = {name for name in map(standard_name, _flags_in(info)) if name}
    described = [each for hallmark in names & _HALLMARKS.keys() for each in _HALLMARKS[hallmark]]
    if described and arch not in described:
        return frozenset()
    return frozenset(names & FEATURES.get(arch, {}).keys())


def _flags_in(info: Mapping[str, object]) -> tuple[str, ...]:
    flags = info.get("flags", [])
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise ValidationError("wanted py-cpuinfo's output, in which 'flags' is a list of strings")
    return tuple(flags)
