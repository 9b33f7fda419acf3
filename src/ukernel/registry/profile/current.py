"""This process's profile: where its file is, and what it says of today's implementations."""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ukernel.core.cpu import Cpu
from ukernel.core.errors import ProfileWarning, is_an_interruption
from ukernel.process.folders import stated_path, user_folder
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry.implementations import BUILT_IN, LOCAL, REFERENCE, Implementation
from ukernel.registry.profile.likeness import is_the_same_cpu
from ukernel.registry.profile.measurements import Measurement, Source
from ukernel.registry.table import TABLE

# These releases gave a local vector kernel their own version, not that of its package.
_RELEASES_THAT_GAVE_THEIR_VERSION = ("0.2.0", "0.3.0")


class Findings(NamedTuple):
    """What the profile has on one operator's present implementations.

    `measurements` are those whose times still hold. `suspects` has each implementation, other than
    the built-in ones, that has failed at its present version, with all its tunings, newest first.
    """

    measurements: tuple[Measurement, ...] = ()
    suspects: tuple[tuple[Implementation, tuple[Measurement, ...]], ...] = ()

    def failed_on(self, cpus: Sequence[Cpu]) -> list[Implementation]:
        """The implementations that failed their latest tuning on any of these CPUs."""
        failed = []
        for suspect, tunings in self.suspects:
            here = (x for x in tunings if any(is_the_same_cpu(x.cpu, cpu) for cpu in cpus))
            latest = next(here, None)
            if latest is not None and suspect.name in latest.failed:
                failed.append(suspect)
        return failed


class Profile(NamedTuple):
    """A file's measurements, newest first. `fault` says what could not be read, if anything.

    The `path` is `None` if the user has no home folder, and has not named a file.
    """

    path: Path | None
    measurements: tuple[Measurement, ...] = ()
    fault: str = ""

    def about(
        self, operator: str, module: str, implementations: Sequence[Implementation]
    ) -> Findings:
        """The findings for an operator, which is defined in `module`."""

        def is_unchanged(implementation: Implementation, measurement: Measurement) -> bool:
            source = measurement.implementations.get(implementation.name)
            return source is None or _is_from(source, implementation, module)

        own = [each for each in self.measurements if each.operator == operator]
        current = [each for each in own if all(is_unchanged(x, each) for x in implementations)]
        suspects = []
        # A failure stands whatever has become of the other implementations since.
        for suspect in implementations:
            tunings = [x for x in own if x.has_judged(suspect.name) and is_unchanged(suspect, x)]
            if suspect.backend not in BUILT_IN and any(suspect.name in x.failed for x in tunings):
                suspects.append((suspect, tuple(tunings)))
        return Findings(tuple(current), tuple(suspects))


_in_use: Profile | None = None


def current_profile() -> Profile:
    """This process's profile, which is read at the first selection."""
    global _in_use
    if (profile := _in_use) is None:
        with BUILD_LOCK:
            if _in_use is not None:
                return _in_use
            profile = _in_use = read_profile(profile_path())
        if profile.fault:
            message = f"ukernel's profile {profile.path} {profile.fault}"
            warnings.warn(message, ProfileWarning, stacklevel=2)
    return profile


def adopt(profile: Profile | None) -> None:
    """Select by this profile from now on. With `None`, the file is read again."""
    global _in_use
    with BUILD_LOCK:
        _in_use = profile
        TABLE.note_a_change()


def profile_path() -> Path | None:
    """`UKERNEL_PROFILE`, or else a file in the user's configuration folder, if there is one."""
    if stated := os.environ.get("UKERNEL_PROFILE", "").strip():
        return stated_path(stated)
    folder = user_folder("config")
    return None if folder is None else folder / "profile.json"


def read_profile(path: Path | None) -> Profile:
    """What can be used of a file. This takes no lock, since a file is only ever replaced whole."""
    if path is None or not os.path.exists(path):  # noqa: PTH110  # Path's raises if access is denied
        return Profile(path)
    from ukernel.registry.profile import file_format  # and so json, which few programs need

    try:
        entries = file_format.document_from(path.read_bytes())["entries"]
    except (OSError, ValueError) as error:
        if is_an_interruption(error):
            raise
        cause = error.strerror if isinstance(error, OSError) else error
        return Profile(path, fault=f"is not used, so the first match wins: {cause}")
    measurements, faults = [], []
    for number, entry in enumerate(entries, 1):
        try:
            measurements.append(file_format.measurement_from(entry))
        except file_format.Damaged as error:
            faults.append(f"entry {number}: {error}")
    fault = f"has entries that are not used, {len(faults)} in all; {faults[0]}" if faults else ""
    return Profile(path, tuple(measurements), fault)


def source_of(implementation: Implementation, module: str) -> Source:
    """An implementation's backend and version. `module` is the one that defines its operator.

    One that no backend added has the `__version__` of the package that it is written in.
    """
    backend = implementation.backend
    if backend not in (LOCAL, REFERENCE):
        version = next((each.version for each in TABLE.backends() if each.name == backend), "")
        return Source(backend, version or "")
    if backend == LOCAL and _is_a_vector_kernel(implementation):
        module = implementation.registered_in
    elif backend == LOCAL:
        module = getattr(implementation.prepare, "__module__", module)
    package = sys.modules.get(_package_of(module))
    return Source(backend, str(getattr(package, "__version__", "")))


def _is_from(source: Source, implementation: Implementation, module: str) -> bool:
    """Whether a stored source is this implementation's, at its present version.

    ukernel's own count as the same in every release, so that an upgrade loses no tuning.
    """
    backend = implementation.backend
    if source.backend != backend:
        return False
    is_ours = _package_of(module) == "ukernel" if backend == REFERENCE else backend in BUILT_IN
    has_lost_its_version = (
        backend == LOCAL
        and _is_a_vector_kernel(implementation)
        and source.version in _RELEASES_THAT_GAVE_THEIR_VERSION
    )
    return is_ours or has_lost_its_version or source == source_of(implementation, module)


def _is_a_vector_kernel(local: Implementation) -> bool:
    """Whether ukernel made the `prepare`, from code that is written elsewhere."""
    return _package_of(getattr(local.prepare, "__module__", "")) == "ukernel"


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
