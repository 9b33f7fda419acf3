"""The profile: where its file is, and which of its measurements hold for today's rows."""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ukernel.core.errors import ProfileWarning
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry.implementations import LOCAL, REFERENCE, Implementation
from ukernel.registry.plugins import BUILT_IN
from ukernel.registry.profile.measurements import Measurement, Source
from ukernel.registry.table import TABLE


class Profile(NamedTuple):
    """A file's measurements, newest first. `fault` says what could not be read, if anything."""

    path: Path
    measurements: tuple[Measurement, ...] = ()
    fault: str = ""

    def about(
        self, operator: str, module: str, implementations: Sequence[Implementation]
    ) -> tuple[Measurement, ...]:
        """An operator's measurements, but for those of another version of one of its rows."""

        def is_current(measurement: Measurement) -> bool:
            measured = [
                implementation
                for implementation in implementations
                if implementation.name in measurement.implementations
            ]
            return all(
                _is_from(measurement.implementations[implementation.name], implementation, module)
                for implementation in measured
            )

        return tuple(m for m in self.measurements if m.operator == operator and is_current(m))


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


def profile_path() -> Path:
    """`UKERNEL_PROFILE`, or else a file in the user's configuration folder."""
    if stated := os.environ.get("UKERNEL_PROFILE", "").strip():
        return Path(os.path.expanduser(stated))  # noqa: PTH111  # Path's raises if there is no home
    import platformdirs

    return platformdirs.user_config_path("ukernel", appauthor=False) / "profile.json"


def read_profile(path: Path) -> Profile:
    """What can be used of a file. This takes no lock, since a file is only ever replaced whole."""
    if not os.path.exists(path):  # noqa: PTH110  # Path's raises in a folder that is closed to us
        return Profile(path)
    from ukernel.registry.profile import file_format  # and so json, which few programs need

    try:
        entries = file_format.document_from(path.read_bytes())["entries"]
    except (OSError, ValueError) as error:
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


def _is_from(source: Source, implementation: Implementation, module: str) -> bool:
    """ukernel's own rows count as the same in every release, so that an upgrade loses no tuning."""
    is_our_reference = implementation.backend == REFERENCE and module.partition(".")[0] == "ukernel"
    if is_our_reference or implementation.backend in BUILT_IN:
        return source.backend == implementation.backend
    return source == source_of(implementation, module)


def source_of(implementation: Implementation, module: str) -> Source:
    """A row's backend and its version. `module` is the one that defines the operator.

    A row that no backend added has the `__version__` of the package that it is written in.
    """
    if implementation.backend not in (LOCAL, REFERENCE):
        version = next(
            (each.version for each in TABLE.backends() if each.name == implementation.backend), ""
        )
        return Source(implementation.backend, version or "")
    if implementation.backend == LOCAL:
        module = getattr(implementation.prepare, "__module__", module)
    package = sys.modules.get(str(module).partition(".")[0])
    return Source(implementation.backend, str(getattr(package, "__version__", "")))
