"""Measurements as JSON. `docs/tuning.md` specifies the format, and every release must read it."""

import itertools
import json
import math
from typing import Any, TypeAlias, TypeVar

from ukernel.registry.profile.likeness import CpuOutline, ProblemOutline
from ukernel.registry.profile.measurements import Measurement, SizeRange, Source, Timing

FORMAT = 1
_POOLING = ("max_pool2d", "avg_pool2d")
_MAX_COUNT = 2**60

_Kind = TypeVar("_Kind")
#: An object as the file has it. Nothing is known of its values until they have been checked.
JsonObject: TypeAlias = dict[str, Any]


class Damaged(ValueError):
    """The text is not a profile, or an entry is not a measurement."""


class TooNew(ValueError):
    """The profile is in a format that a later release introduced."""


def document_from(text: bytes) -> JsonObject:
    """A whole file, with whatever it holds that this release does not know."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not JSON: {error}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int | float) or isinstance(version, bool) or not version >= 1:
        raise Damaged('it has no "format" number')
    if version != FORMAT:
        raise TooNew(f"it is in format {version}, and this release knows only {FORMAT}")
    if not isinstance(document.get("entries"), list):
        raise Damaged('it has no list of "entries"')
    return dict(document)


def measurement_from(entry: JsonObject) -> Measurement:
    """One of a document's entries, which may be damaged in any way. Unknown keys are ignored."""
    try:
        operator, threads = _checked(str, entry["operator"]), entry["threads"]
        measurement = Measurement(
            operator=operator,
            cpu=_cpu_from(entry["cpu"]),
            problem=_problem_from(entry["problem"], operator),
            threads=None if threads is None else _count(threads, minimum=1),
            implementations={
                name: Source(_checked(str, source["backend"]), _checked(str, source["version"]))
                for name, source in entry["rows"].items()
            },
            failed=frozenset(_strings(entry["failed"])),
            spans=tuple(map(_span_from, _checked(list, entry["sizes"]))),
        )
    except KeyError as error:
        raise Damaged(f"it lacks {error}") from None
    except (TypeError, AttributeError, OverflowError) as error:
        raise Damaged(f"a part has the wrong type ({error})") from None
    spans = measurement.spans
    adjoin = all(a.stop == b.start and a.start < b.start for a, b in itertools.pairwise(spans))
    if not (spans and adjoin):
        raise Damaged("its ranges of sizes do not follow one another")
    if any(span.timings.keys() - measurement.implementations.keys() for span in spans):
        raise Damaged('it has times for an implementation that is not among its "rows"')
    return measurement


def entry_for(measurement: Measurement) -> JsonObject:
    """The inverse of `measurement_from`."""
    return {
        "operator": measurement.operator,
        "problem": measurement.problem,
        "cpu": measurement.cpu,
        "threads": measurement.threads,
        "rows": {name: source._asdict() for name, source in measurement.implementations.items()},
        "failed": sorted(measurement.failed),
        "sizes": [
            {
                "from": span.start,
                "below": span.stop,
                "measured_at": span.size,
                **({"core": list(span.core)} if span.core else {}),
                "seconds": {name: timing._asdict() for name, timing in span.timings.items()},
                "first_match": span.first_match,
                "winner": span.winner,
            }
            for span in measurement.spans
        ],
    }


def _cpu_from(cpu: JsonObject) -> CpuOutline:
    return {
        "name": _checked(str, cpu["name"]),
        "arch": _checked(str, cpu["arch"]),
        "features": _strings(cpu["features"]),
    }


def _problem_from(problem: JsonObject, operator: str) -> ProblemOutline:
    params = _checked(dict, problem["params"])
    # 0.2.0 wrote a pooling's default stride as null. Later releases write the window's size.
    if operator in _POOLING and "stride" in params and params["stride"] is None:
        params = params | {"stride": params["size"]}
    inputs, outputs = _strings(problem["inputs"]), _strings(problem["outputs"])
    return {"inputs": inputs, "outputs": outputs, "params": params}


def _span_from(span: JsonObject) -> SizeRange:
    first_match, winner = span.get("first_match"), span.get("winner")
    return SizeRange(
        start=_count(span["from"]),
        stop=None if span["below"] is None else _count(span["below"]),
        size=_count(span["measured_at"]),
        timings={
            name: Timing(_seconds(timing["best"]), _seconds(timing["median"]))
            for name, timing in span["seconds"].items()
        },
        first_match=None if first_match is None else _checked(str, first_match),
        winner=None if winner is None else _checked(str, winner),
        core=tuple(map(_count, _checked(list, span.get("core", [])))),
    )


def _checked(kind: type[_Kind], value: object) -> _Kind:
    if not isinstance(value, kind):
        raise Damaged(f"{value!r:.40} has the wrong type")
    return value


def _strings(value: object) -> list[str]:
    return [_checked(str, item) for item in _checked(list, value)]


def _count(value: object, minimum: int = 0) -> int:
    if not (isinstance(value, int | float) and minimum <= value < _MAX_COUNT and value % 1 == 0):
        raise Damaged(f"wanted a whole number from {minimum} up; it has {value!r:.40}")
    return int(value)


def _seconds(value: object) -> float:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise Damaged(f"wanted a time above 0; it has {value!r:.40}")
    return float(value)
