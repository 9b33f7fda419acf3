"""The report for reading: a summary of one screen, and the full text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ukernel.core.dtypes import short_name
from ukernel.core.features import VECTOR_UNITS, prerequisites
from ukernel.core.toolchain import CacheFacts, toolchain
from ukernel.registry.implementations import REFERENCE
from ukernel.reporting.choices import ChoiceFacts
from ukernel.reporting.facts import BackendFacts, Facts, PolicyFacts, ProfileFacts
from ukernel.reporting.layout import WIDTH, in_columns, labelled
from ukernel.reporting.machine import CpuFacts, MachineFacts
from ukernel.testing.samples import TYPICAL_SIZE

MAX_SUMMARY_LINES = 50
_LABEL_WIDTH = 12
_NAME_WIDTH = 15
_FALLBACKS = {"portable": "to NumPy", REFERENCE: "to the reference", None: "nothing is allowed"}
_WHERE_THE_REST_IS = "'ukernel report --all' shows the implementation chosen for each dtype."

# The keys of the JSON are fixed, and this one is not in the words of the text.
_ENTRY_WORDS = {"for another version of a row": "for another version of an implementation"}


def summary_text(facts: Facts) -> str:
    """The report in at most `MAX_SUMMARY_LINES`. If need be, the longest sections are cut short."""
    sections = _sections(facts)
    limit = max(map(len, sections))
    while sum(min(len(lines), limit) for lines in sections) >= MAX_SUMMARY_LINES:
        limit -= 1
    lines = [line for section in sections for line in _shortened(section, limit)]
    return "\n".join([*lines, _WHERE_THE_REST_IS])


def full_text(facts: Facts) -> str:
    """Every section whole, every feature, and the table of choices."""
    lines = [line for section in _sections(facts) for line in section]
    present = [name for name, feature in facts["features"].items() if feature["present"]]
    lines += _section("All flags", [" ".join(present) or "none"])
    return "\n".join([*lines, "", *_table_of_choices(facts)])


def machine_lines(facts: MachineFacts) -> list[str]:
    """The CPU, its features and its vector targets."""
    return [line for section in _machine_sections(facts) for line in section]


def cache_lines(facts: CacheFacts) -> list[str]:
    """Where compiled code is kept, and how much."""
    if facts["path"] is None:
        return _section("Code cache", ["none: UKERNEL_CACHE is off, or the user has no home"])
    limit = toolchain().MAX_CACHE_BYTES >> 20
    size = f"{facts['files']} files, {facts['bytes'] / 2**20:.1f} MB of {limit}"
    state = f"not used, because {facts['fault']}" if facts["fault"] else size
    return _section("Code cache", [facts["path"], state])


def _sections(facts: Facts) -> list[list[str]]:
    versions = {"ukernel": facts["version"], **facts["versions"]}
    return [
        _section("Versions", [", ".join(map(" ".join, versions.items()))]),
        *_machine_sections(facts),
        _section("Backends", _backends(facts)),
        _section("Policy", [_policy(facts["policy"])]),
        _section("Profile", _profile(facts["profile"])),
        cache_lines(facts["cache"]),
        _section("Falls back", _fallbacks(facts)),
        _section("Unreported", map(": ".join, facts["unreported"].items())),
    ]


def _machine_sections(facts: MachineFacts) -> list[list[str]]:
    features, arch, vector = facts["features"], facts["cpu"]["arch"], facts["vector"]
    wanted = [name for name, each in features.items() if each["used"] or each["note"] == "disabled"]
    in_use = [name for name in wanted if features[name]["present"]]
    implied = {need for name in in_use for need in prerequisites(arch, name)}
    unused = [
        name
        for name, feature in features.items()
        if feature["present"] and not feature["used"] and name not in implied
        if VECTOR_UNITS & {name, *prerequisites(arch, name)}
    ]

    def by_note(names: Iterable[str]) -> list[str]:
        groups = defaultdict(list)
        for name in names:
            groups[features[name]["note"]].append(name)
        return [f"{' '.join(group)}: {note}" for note, group in groups.items()]

    return [
        _section("CPU", _cpu(facts["cpu"])),
        _section("  in use", by_note(in_use)),
        _section("  unused", [" ".join(unused)]),
        _section("  missing", by_note(name for name in wanted if name not in in_use)),
        _section("Targets", [", ".join(vector["targets"]) or f"none, because {vector['reason']}"]),
    ]


def _section(title: str, paragraphs: Iterable[str]) -> list[str]:
    """A title with its paragraphs beside it; or no lines, if they are all empty."""
    return labelled(title.ljust(_LABEL_WIDTH), paragraphs)


def _shortened(lines: list[str], limit: int) -> list[str]:
    if len(lines) <= limit:
        return lines
    return [*lines[: limit - 1], f"{'':{_LABEL_WIDTH}}... and {len(lines) - limit + 1} more lines"]


def _cpu(cpu: CpuFacts) -> Iterator[str]:
    whose = "" if cpu["is_host"] else ", not this machine"
    yield f"{cpu['name'] or 'unnamed'} ({cpu['level'] or cpu['arch']}{whose})"
    cores = [f"{cpu['cores']} core{'s' * (cpu['cores'] != 1)}"] if cpu["cores"] else []
    caches = [
        f"{name} {size / 2**20:g} MB" if size >= 2**20 else f"{name} {size >> 10} KB"
        for name, size in cpu["caches"].items()
    ]
    yield ", ".join([*cores, *caches])


def _backends(facts: Facts) -> Iterator[str]:
    """Those with something to report have a paragraph each, and the others share the first."""
    remarks = [(backend, "; ".join(_remarks(backend))) for backend in facts["backends"]]
    yield ", ".join(_named(backend) for backend, remark in remarks if not remark)
    yield from (f"{_named(backend)} {remark}" for backend, remark in remarks if remark)
    for each in facts["waiting"]:
        yield f"{each['backend']}: {each['kernel']} waits for {each['operator']} to be defined"


def _named(backend: BackendFacts) -> str:
    return f"{backend['name']} {backend['version']}".strip()


def _remarks(backend: BackendFacts) -> Iterator[str]:
    if backend["error"]:
        yield f"FAILED to load: {backend['error']}"
    if "left_out" in backend:
        yield "is not loaded, since the policy leaves it out"
    if "set_aside" in backend:
        yield f"has FAILED: {'; '.join(backend['set_aside'])}"
    if "targets" in backend:
        yield f"adds the target {', '.join(backend['targets'])}"


def _policy(policy: PolicyFacts) -> str:
    allowed = "all" if policy["backends"] is None else ", ".join(policy["backends"]) or "none"
    settings = {
        "backends": allowed,
        "excluded": ", ".join(policy["excluded"]),
        "enabled": ", ".join(policy["enabled"]),
        "disabled features": ", ".join(policy["disabled_features"]),
        "threads": str(policy["threads"]),
    }
    return "; ".join(f"{name}: {value}" for name, value in settings.items() if value)


def _profile(profile: ProfileFacts) -> Iterator[str]:
    yield profile["path"] or "none: the user has no home"
    if profile["fault"]:
        yield f"The file {profile['fault']}"
    counts = [
        f"{count} {_ENTRY_WORDS.get(state, state)}"
        for state, count in profile["entries"].items()
        if count
    ]
    yield f"entries: {', '.join(counts)}" if counts else "no entries, so the first match wins"
    for win in profile["wins"]:
        threads = f", threads: {win['threads']}" if win["threads"] else ""
        yield f"{win['problem']}{threads}; {'; '.join(win['sizes'])}"


def _fallbacks(facts: Facts) -> Iterator[str]:
    """The operators that most often get no compiled kernel, grouped by the dtypes that do not."""
    for backend, heading in _FALLBACKS.items():
        groups = defaultdict(list)
        for name, choices in facts["operators"].items():
            dtypes = [dtype for dtype, choice in choices.items() if choice["backend"] == backend]
            if dtypes:
                is_all = len(dtypes) == len(choices)
                groups["every dtype" if is_all else " ".join(map(_short, dtypes))].append(name)
        for dtype_names, names in sorted(groups.items(), key=lambda group: -len(group[1])):
            yield f"{heading}, for {dtype_names}: {' '.join(names)}"


def _table_of_choices(facts: Facts) -> Iterator[str]:
    yield f"Chosen, by input dtype (q: quantized), for about {TYPICAL_SIZE:,} elements"
    for name, choices in facts["operators"].items():
        label = f"  {name} ".ljust(_NAME_WIDTH)
        if len(label) > _NAME_WIDTH:
            yield label.rstrip()
            label = " " * _NAME_WIDTH
        yield from labelled(label, _choices(choices) if choices else [facts["unreported"][name]])


def _choices(choices: dict[str, ChoiceFacts]) -> Iterator[str]:
    usual, occasional = defaultdict(list), defaultdict(list)
    for dtype, choice in choices.items():
        usual[choice["kernel"] or "nothing"].append(_short(dtype))
        for name in choice.get("others", ()):
            occasional[name].append(_short(dtype))
    # A name such as avx2_f32_exp says which dtype it serves, and can share a line.
    evident = [name for name, served in usual.items() if f"_{' '.join(served)}_" in name]
    yield from in_columns(evident, WIDTH - _NAME_WIDTH)
    for name, served in usual.items():
        if name not in evident:
            yield f"{name} for {' '.join(served)}"
    for name, served in occasional.items():
        yield f"{name} for some problems of {' '.join(served)}"
    for dtype, choice in choices.items():
        if "measured" in choice:
            yield f"{dtype} by measurement: {choice['measured']}"


def _short(dtype: str) -> str:
    return "q" + short_name(dtype[1:]) if dtype.startswith("q") else short_name(dtype)
