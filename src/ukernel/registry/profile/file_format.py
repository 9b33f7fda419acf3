"""Measurements as JSON. `docs/tuning.md` specifies the format, and every release must read it."""

import itertools
import json
import math
from typing import Any

from ukernel.registry.profile.measurements import Measurement, SizeRange, Source, Timing

FORMAT = 1
_POOLING = ("max_pool2d", "avg_pool2d")


class Damaged(ValueError):
    """The text is not a profile, or an entry is not a measurement."""


class TooNew(ValueError):
    """The profile is in a format that a later release introduced."""


def document_from(text: bytes) -> dict[str, Any]:
    """A whole file, with whatever it holds that this release does not know."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not JSON: {error}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) not in (int, float) or not version >= 1:  # type: ignore[operator]
        raise Damaged('it has no "format" number')
    if version != FORMAT:
        raise TooNew(f"it is in format {version}, and this release knows only {FORMAT}")
    if not isinstance(document.get("entries"), list):
        raise Damaged('it has no list of "entries"')
    return dict(document)


def measurement_from(entry: Any) -> Measurement:
    """One of a document's entries. Unknown keys are passed over."""
    try:
        problem = {key: _a(dict, entry["problem"])[key] for key in ("inputs", "outputs", "params")}
        cpu, threads = _a(dict, entry["cpu"]), entry["threads"]
        for operand in _a(list, problem["inputs"]) + _a(list, problem["outputs"]):
            _a(str, operand)
        params = _a(dict, problem["params"])
        if entry["operator"] in _POOLING and params.get("stride", 0) is None:  # as 0.2.0 wrote it
            problem["params"] = params | {"stride": params["size"]}
        measurement = Measurement(
            operator=_a(str, entry["operator"]),
            cpu={key: cpu.get(key) for key in ("name", "arch", "features")},
            problem=problem,
            threads=None if threads is None else _count(threads, least=1),
            implementations={
                name: Source(_a(str, implementation["backend"]), _a(str, implementation["version"]))
                for name, implementation in entry["rows"].items()
            },
            failed=frozenset(_a(str, name) for name in _a(list, entry["failed"])),
            spans=tuple(map(_span_from, _a(list, entry["sizes"]))),
        )
    except KeyError as error:
        raise Damaged(f"it lacks {error}") from None
    except (TypeError, AttributeError, OverflowError) as error:
        raise Damaged(f"a part has the wrong type ({error})") from None
    spans = measurement.spans
    if not spans or any(
        a.stop != b.start or a.start >= b.start for a, b in itertools.pairwise(spans)
    ):
        raise Damaged("its ranges of sizes do not follow one another")
    if any(span.timings.keys() - measurement.implementations.keys() for span in spans):
        raise Damaged('it has times for a row that is not among its "rows"')
    return measurement


def entry_for(measurement: Measurement) -> dict[str, Any]:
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
                "seconds": {name: timing._asdict() for name, timing in span.timings.items()},
                "first_match": span.first_match,
                "winner": span.winner,
            }
            for span in measurement.spans
        ],
    }


def _span_from(span: Any) -> SizeRange:
    return SizeRange(
        start=_count(span["from"]),
        stop=None if span["below"] is None else _count(span["below"]),
        size=_count(span["measured_at"]),
        timings={
            name: Timing(_seconds(timing["best"]), _seconds(timing["median"]))
            for name, timing in span["seconds"].items()
        },
        first_match=_a(str | None, span.get("first_match")),
        winner=_a(str | None, span.get("winner")),
    )


def _a(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise Damaged(f"{value!r:.40} has the wrong type")
    return value


def _count(value: Any, least: int = 0) -> int:
    if not least <= _a(int | float, value) < 2**60 or value % 1:
        raise Damaged(f"wanted a whole number from {least} up; it has {value}")
    return int(value)


def _seconds(value: Any) -> float:
    if not 0 < _a(int | float, value) < math.inf:
        raise Damaged(f"wanted a time above 0; it has {value}")
    return float(value)
