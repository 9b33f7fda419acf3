"""`uk.report`: the CPU, backends, policy and profile, and the row chosen for each dtype."""

import copy
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import short_name
from ukernel.core.errors import summary
from ukernel.core.features import needs_on
from ukernel.core.toolchain import toolchain
from ukernel.core.version import __version__
from ukernel.registry.implementations import REFERENCE
from ukernel.registry.plugins import Backend
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.profile.current import current_profile
from ukernel.registry.profile.likeness import is_the_same_cpu
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.registry.table import TABLE
from ukernel.selectors.base import HOST
from ukernel.testing.samples import TYPICAL_SIZE, AnyOperator, of_size, problem_of, typical_cases

_WIDTH = 80


class Report:
    """What ukernel does on one CPU. Print it, or take `as_dict()` or `to_json()`."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data."""
        return copy.deepcopy(self._facts)

    def to_json(self) -> str:
        """`as_dict()`, as JSON text."""
        return json.dumps(self._facts, indent=2)

    def __repr__(self) -> str:
        facts = self._facts
        sections = [
            [f"ukernel {facts['version']}", *machine_lines(facts)],
            _backend_lines(facts["backends"], facts["waiting"]),
            _policy_lines(facts["policy"]),
            _profile_lines(facts["profile"]),
            cache_lines(facts["cache"]),
            _row_lines(facts["operators"], facts["unreported"]),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections)


def report(cpu: Cpu | None = None) -> Report:
    """The features, backends and chosen rows of this machine, or of `cpu`. Nothing is compiled."""
    policy = current_policy()
    chosen, unreported = {}, {}
    for name, operator in sorted(operators().items()):
        try:
            chosen[name] = _choices(operator, policy, cpu)
        except Exception as error:  # an outsider's cases must not take the report down
            chosen[name], unreported[name] = {}, f"its cases raised {summary(error)}"
        if not chosen[name]:
            unreported.setdefault(name, "it has no cases to take a problem from")
    backends = [*TABLE.backends(), Backend(REFERENCE, __version__)]
    return Report(
        {
            "version": __version__,
            **machine_facts(cpu),
            "backends": [
                {"name": each.name, "version": each.version, "error": each.error or None}
                | ({"left_out": True} if each.is_left_out else {})
                for each in backends
            ],
            "waiting": [
                {
                    "operator": implementation.operator,
                    "kernel": implementation.name,
                    "backend": implementation.backend,
                }
                for implementation in waiting_implementations()
            ],
            "policy": {
                "backends": None if policy.backends is None else list(policy.backends),
                "excluded": list(policy.excluded),
                "disabled_features": sorted(policy.disabled_features),
                "threads": policy.threads,
            },
            "profile": _profile_facts(policy.cpu(cpu)),
            "cache": toolchain().cache_facts(),
            "operators": chosen,
            "unreported": unreported,
        }
    )


def machine_facts(board: Cpu | None = None) -> dict[str, Any]:
    """The report's `cpu`, `features` and `vector` entries."""
    cpu = current_policy().cpu(board)
    implementations = [
        *waiting_implementations(),
        *(
            implementation
            for each in operators().values()
            for implementation in each.implementations()
        ),
    ]
    selectors = {
        each
        for implementation in implementations
        for each in (implementation.when, implementation.prefer)
        if each is not None
    }
    asked_for = {name for selector in selectors for name in selector.named(HOST)}
    features = {
        name: {"present": name in cpu.features, "note": cpu.note(name), "used": name in asked_for}
        for name in needs_on(cpu.arch)
    }
    obstacle = _why_no_vectors(cpu)
    targets = [] if obstacle else toolchain().vector_targets(cpu)
    return {
        "cpu": {"name": cpu.name, "arch": cpu.arch, "is_host": board is None},
        "features": features,
        "vector": {"targets": targets, "reason": obstacle or None},
    }


def machine_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    """`machine_facts`, for reading."""
    cpu, vector = facts["cpu"], facts["vector"]
    whose = "" if cpu["is_host"] else ", not this machine"
    yield from wrapped("CPU: ", f"{cpu['name'] or 'unnamed'} ({cpu['arch']}{whose})")
    groups, unused = defaultdict(list), []
    for name, feature in facts["features"].items():
        if feature["used"] or feature["note"] == "disabled":
            groups[not feature["present"], feature["note"]].append(name)
        elif feature["present"]:
            unused.append(name)
    for (is_absent, note), names in sorted(groups.items()):
        yield from wrapped("  lacks  " if is_absent else "  has    ", f"{' '.join(names)}: {note}")
    if unused:
        yield from wrapped("  also   ", f"{' '.join(unused)}: no row asks for these")
    none = f"none, because {vector['reason']}; rows come from portable, or else the reference"
    yield from wrapped("Vector targets: ", ", ".join(vector["targets"]) or none)


def cache_lines(facts: Mapping[str, Any]) -> list[str]:
    """`cache_facts`, for reading."""
    if facts["path"] is None:
        return ["Cache of machine code", "  off, as UKERNEL_CACHE says"]
    limit = toolchain().MAX_CACHE_BYTES >> 20
    size = f"{facts['files']} files, {facts['bytes'] / 2**20:.1f} MB of {limit}"
    state = f"not used, because {facts['fault']}" if facts["fault"] else size
    return ["Cache of machine code", f"  {facts['path']}", f"  {state}"]


def aligned(implementations: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Rows of cells as lines, in columns as wide as they need to be."""
    widths = [max(map(len, column)) for column in zip(*implementations, strict=True)]
    return [
        (indent + "  ".join(map(str.ljust, implementation, widths))).rstrip()
        for implementation in implementations
    ]


def wrapped(label: str, text: str) -> list[str]:
    """Text after a label, in lines that fit a terminal. No name is broken."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _why_no_vectors(cpu: Cpu) -> str:
    if reason := toolchain().why_no_vector_target(cpu):
        return reason
    if any(backend.name == "simd" and backend.error for backend in TABLE.backends()):
        return "the simd backend failed to load"
    return toolchain().obstacle()


def _choices(operator: AnyOperator, policy: Policy, cpu: Cpu | None) -> dict[str, Any]:
    """For each dtype, the chosen row and its backend; both `None` if the policy leaves none."""
    found = {}
    for dtype, case in typical_cases(operator).items():
        problem = problem_of(operator, of_size(operator, case), cpu)
        selection = operator.select(problem, policy)
        implementation = selection.implementation
        found[dtype] = {
            "kernel": implementation and implementation.name,
            "backend": implementation and implementation.backend,
        }
        if selection.figures:
            found[dtype]["measured"] = selection.figures
    return found


def _profile_facts(cpu: Cpu) -> dict[str, Any]:
    profile, known = current_profile(), operators()
    here = [each for each in profile.measurements if is_the_same_cpu(each.cpu, cpu)]
    listed = [each for each in here if each.operator in known]
    used = [each for each in listed if each in known[each.operator].measurements()]
    return {
        "path": str(profile.path),
        "fault": profile.fault or None,
        "entries": {
            "in use": len(used),
            "for another CPU": len(profile.measurements) - len(here),
            "for another version of a row": len(listed) - len(used),
            "for fused chains or operators not imported": len(here) - len(listed),
        },
        "wins": [
            {"problem": str(each), "threads": each.threads, "sizes": each.wins()}
            for each in used
            if each.wins()
        ],
    }


def _backend_lines(
    backends: Sequence[Mapping[str, Any]], waiting: Sequence[Mapping[str, str]]
) -> Iterator[str]:
    yield "Backends"
    width = max(len(backend["name"]) for backend in backends)
    for backend in backends:
        error = f"FAILED to load: {backend['error']}" if backend["error"] else ""
        error = "not loaded, since the policy leaves it out" if "left_out" in backend else error
        state = f"{backend['version']} {error}".strip() or "no version"
        yield from wrapped(f"  {backend['name']:{width}}  ", state)
    for implementation in waiting:
        text = (
            f"row {implementation['kernel']} waits for {implementation['operator']} to be defined"
        )
        yield from wrapped(f"  {implementation['backend']:{width}}  ", text)


def _policy_lines(policy: Mapping[str, Any]) -> list[str]:
    allowed = "all" if policy["backends"] is None else ", ".join(policy["backends"]) or "none"
    settings = [
        ("backends", allowed),
        ("excluded", ", ".join(policy["excluded"]) or "none"),
        ("disabled features", ", ".join(policy["disabled_features"]) or "none"),
        ("threads", str(policy["threads"])),
    ]
    return ["Policy", *aligned(settings, "  ")]


def _profile_lines(profile: Mapping[str, Any]) -> Iterator[str]:
    yield "Profile"
    yield f"  {profile['path']}"
    if profile["fault"]:
        yield from wrapped("  ", f"The file {profile['fault']}")
    counts = [f"{count} {state}" for state, count in profile["entries"].items() if count]
    none = "none, so the first match wins; 'ukernel tune' adds some"
    yield from wrapped("  entries: ", ", ".join(counts) or none)
    for win in profile["wins"]:
        threads = f", threads: {win['threads']}" if win["threads"] else ""
        yield from wrapped("  ", win["problem"] + threads)
        for line in win["sizes"]:
            yield from wrapped("    ", line)


def _row_lines(chosen: Mapping[str, Any], unreported: Mapping[str, str]) -> Iterator[str]:
    yield f"Rows chosen, by input dtype (q: quantized; about {TYPICAL_SIZE:,} elements)"
    for name, choices in chosen.items():
        served = defaultdict(list)
        for dtype, choice in choices.items():
            short = "q" + short_name(dtype[1:]) if dtype[0] == "q" else short_name(dtype)
            served[choice["kernel"] or "no row"].append(short)
        # A name such as avx2_f32_exp says which dtype it serves, and can share a line.
        plain = [
            implementation
            for implementation, (first, *more) in served.items()
            if not more and f"_{first}_" in implementation
        ]
        others = [
            f"{implementation} for {' '.join(served[implementation])}"
            for implementation in served
            if implementation not in plain
        ]
        others += [
            f"{dtype} by measurement: {choice['measured']}"
            for dtype, choice in choices.items()
            if "measured" in choice
        ]
        label = f"  {name:12} "
        if len(label) > 15:
            yield label.rstrip()
            label = " " * 15
        for line in [*_in_columns(plain, _WIDTH - len(label)), *others] or [unreported[name]]:
            yield from wrapped(label, line)
            label = " " * len(label)


def _in_columns(names: Sequence[str], room: int) -> Iterable[str]:
    width = max(map(len, names), default=0) + 1
    across = max((room + 1) // width, 1)
    for start in range(0, len(names), across):
        yield "".join(name.ljust(width) for name in names[start : start + across]).rstrip()
