"""The profile as a stored file: it opens in every release, and rewriting it loses nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import python

import ukernel as uk
from ukernel.registry.profile.current import read_profile
from ukernel.registry.profile.file_format import entry_for
from ukernel.registry.profile.likeness import is_the_same_cpu
from ukernel.tuning.saving import save

SAMPLE = Path(__file__).parents[1] / "data" / "profile-format-1.json"
TEXT = SAMPLE.read_text("utf-8")
MEASURED = read_profile(SAMPLE).measurements
NEW = MEASURED[0]._replace(operator="sample.new")
CPU = uk.Cpu("x86_64", frozenset({"sse2", "avx"}), "Sample CPU")
EXPECTED = ["first", "second", "reference", "reference"]
UNTUNED = ["first"] * 4


@pytest.fixture
def path(profile_file):
    profile_file.parent.mkdir()
    return profile_file


@pytest.fixture
def choices(scratch_table):
    """The implementations chosen on each side of the sample's two crossings."""

    @uk.operator("sample.scale", elementwise=True, infer=lambda *_, **__: "float32")
    def scale(a, b, c, *, mode="fast", window_size=(3, 3), limit=np.inf, table=None):
        return a * b * c

    @uk.dispatch("sample.total")
    def total(x, axis=None):
        return x.sum(axis)

    for name in ("first", "second"):
        scale.register(name)(lambda problem: print)
    total.register("first")(lambda problem: print)

    def scaled(rows):
        a = uk.TensorInfo((rows, 2), "int8", uk.Quantization(0.5))
        b, c = np.ones(4, "float32")[::2], np.float32(2)
        return scale.explain(a, b, c, table=np.ones(4, "int16"), cpu=CPU).chosen

    def choices():
        with uk.use(threads=4):
            totals = [total.explain(np.ones((n, 1)), 0, cpu=CPU).chosen for n in (200, 201)]
            return [scaled(255), scaled(256), *totals]

    return choices


def entries(path):
    return json.loads(path.read_bytes())["entries"]


def test_the_sample_is_read_whole():
    assert list(map(entry_for, MEASURED)) == entries(SAMPLE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(json.loads(TEXT, parse_int=float), sort_keys=True, indent="\t").encode(),
    ],
    ids=["as written", "BOM", "UTF-16 and CRLF", "through another tool"],
)
def test_the_sample_decides_however_it_was_saved(path, choices, content):
    path.write_bytes(content)
    assert choices() == EXPECTED
    save(path, [NEW])
    assert entries(path) == [entry_for(NEW), *entries(SAMPLE)]


@pytest.mark.parametrize(
    "content",
    [b"", TEXT[:-99].encode(), b"[]", b"\xff\x00\xfe", b"[" * 99999, b'{"format": 1}', b"{}"],
    ids=lambda content: repr(content[:13]),
)
def test_a_damaged_file_gives_one_warning_and_is_kept(path, choices, content):
    path.write_bytes(content)
    with pytest.warns(uk.ProfileWarning) as warned:
        assert choices() == choices() == UNTUNED
    assert len(warned) == 1 and str(path) in str(warned[0].message)
    for number in (1, 2):
        path.write_bytes(content)
        with pytest.warns(uk.ProfileWarning, match=f"damaged-{number}"):
            save(path, [NEW])
        assert Path(f"{path}.damaged-{number}").read_bytes() == content
    assert entries(path) == [entry_for(NEW)]


def test_no_wrong_value_in_an_entry_breaks_selection(path, choices):
    def with_one_changed(value, junk):
        yield junk
        keys = (
            value
            if isinstance(value, dict)
            else range(len(value))
            if isinstance(value, list)
            else ()
        )
        for key in keys:
            for changed in with_one_changed(value[key], junk):
                copy = value.copy()
                copy[key] = changed
                yield copy

    junk = [None, "x", -1, 10**400, float("nan"), [], {}]
    spoilt = [
        each for value in junk for old in entries(SAMPLE) for each in with_one_changed(old, value)
    ]
    path.write_text(json.dumps({"format": 1, "entries": entries(SAMPLE) + spoilt}))
    with pytest.warns(uk.ProfileWarning, match="entry 3") as warned:
        assert choices()[:3] == EXPECTED[:3]
        assert "entries that are not used" in " ".join(str(uk.report(CPU)).split())
    assert len(warned) == 1


def test_a_newer_format_is_left_alone(path, choices):
    path.write_text(newer := TEXT.replace('"format": 1', '"format": 2'))
    with pytest.warns(uk.ProfileWarning, match="format 2"):
        assert choices() == UNTUNED
    with pytest.raises(uk.ValidationError, match="upgrade ukernel"):
        save(path, [NEW])
    assert path.read_text() == newer


def test_what_this_release_does_not_know_is_kept(path):
    document = json.loads(TEXT) | {"comment": "für das Image"}
    document["entries"][0]["sizes"][0]["joules"] = 3
    document["entries"].append({"kind": "from a later release"})
    path.write_text(json.dumps(document, ensure_ascii=False), "utf-8")
    save(path, MEASURED)
    annotated, _, unknown = document["entries"]
    expected = document | {"entries": [*entries(SAMPLE)[::-1], annotated, unknown]}
    assert json.loads(path.read_bytes()) == expected


def test_a_narrow_measurement_does_not_replace_a_wide_one(path):
    narrow = NEW._replace(spans=NEW.spans[:1])
    save(path, [NEW, narrow])
    assert read_profile(path).measurements == (narrow, NEW)
    save(path, [NEW])
    assert read_profile(path).measurements == (NEW,)


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_stays_a_link_and_the_file_keeps_its_mode(path, tmp_path, choices):
    (real := tmp_path / "real.json").write_text(TEXT)
    real.chmod(0o640)
    path.symlink_to(real)
    assert choices() == EXPECTED
    save(path, [NEW])
    assert path.is_symlink() and len(entries(real)) == 3 and real.stat().st_mode & 0o777 == 0o640


def test_reading_writes_nothing(path, choices):
    path.write_text(TEXT)
    assert choices() == EXPECTED and list(path.parent.iterdir()) == [path]


def test_a_path_that_cannot_be_written_is_refused_before_any_timing(profile_file, scratch_table):
    profile_file.parent.write_text("a file, where a folder is needed")
    function = uk.dispatch("sample.same")(lambda x: x)
    function.implementation("other")(lambda x: pytest.fail("it was timed"))
    with pytest.raises(OSError, match=r"cannot write the profile .* set UKERNEL_PROFILE"):
        uk.tune(function)


def test_a_write_that_fails_leaves_the_file_as_it_was(path):
    path.write_text(TEXT)
    with pytest.raises(TypeError):
        save(path, [NEW._replace(cpu={"name": object()})])
    assert path.read_text() == TEXT


def test_two_processes_lose_nothing(path):
    script = f"""
import pathlib, sys
from ukernel.registry.profile.current import read_profile
from ukernel.tuning.saving import save
sample = read_profile(pathlib.Path({str(SAMPLE)!r})).measurements[1]
print(flush=True), input()
for number in range(25):
    new = sample._replace(operator=sys.argv[1] + str(number))
    save(pathlib.Path({str(path)!r}), [new])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    both = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "ab"]
    for process in both:
        process.stdout.readline()
    for process in both:
        os.write(process.stdin.fileno(), b"\n")
    for process in both:
        process.communicate()
    assert [process.returncode for process in both] == [0, 0] and len(entries(path)) == 50


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CONFIG_HOME is Linux's")
@pytest.mark.medium
def test_with_no_profile_nothing_is_loaded_or_made_for_one(tmp_path):
    script = """
        import sys, ukernel as uk
        assert "platformdirs" not in sys.modules
        uk.exp([1.0])
        unwanted = {"filelock", "ukernel.registry.profile.file_format"}
        assert not unwanted & sys.modules.keys()
        print(uk.report().as_dict()["profile"]["path"])
    """
    env = os.environ | {"UKERNEL_PROFILE": "", "XDG_CONFIG_HOME": str(tmp_path)}
    assert python(script, env) == str(tmp_path / "ukernel" / "profile.json")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("part", ["cpu", "problem"])
def test_an_unknown_key_at_any_depth_is_ignored_and_kept(path, choices, part):
    document = json.loads(TEXT)
    for entry in document["entries"]:
        entry[part]["later"] = 1
    path.write_text(json.dumps(document))
    assert choices() == EXPECTED
    save(path, MEASURED)
    assert entries(path)[len(MEASURED) :] == document["entries"]


@pytest.mark.parametrize(
    ("stored", "name", "applies"),
    [
        ("Arm part 0xd0c", "Arm part 0xd0c", True),
        ("Arm part 0xd0b", "Arm part 0xd0c", False),
        ("", "Arm part 0xd0c", True),  # as 0.2.0 wrote them
        ("", "Apple M2", True),
        ("ARMv8 Processor rev 1", "Arm part 0xd0c; ARMv8 Processor rev 1", True),
    ],
)
def test_which_entries_apply_to_an_arm_cpu(stored, name, applies):
    outline = {"name": stored, "arch": "aarch64", "features": ["neon"]}
    assert is_the_same_cpu(outline, uk.Cpu("aarch64", frozenset({"neon"}), name)) == applies


def test_what_0_2_0_tuned_is_still_used(path, scratch_table):
    """That release wrote this file. It knew 23 features, and pooling's default stride as None."""
    path.write_bytes((SAMPLE.parent / "profile-by-0.2.0.json").read_bytes())
    (entry,) = entries(path)
    assert entry["problem"]["params"]["stride"] is None
    features = frozenset([*entry["cpu"]["features"], "bmi2", "avxvnni"])
    cpu = uk.Cpu(entry["cpu"]["arch"], features, entry["cpu"]["name"])
    for name in ("slow", "quick"):
        uk.max_pool2d.register(name)(lambda problem: print)
    with uk.use(threads=1, backends=["local", "reference"]):
        explanation = uk.max_pool2d.explain(np.ones((1, 8, 8, 4), "float32"), size=2, cpu=cpu)
    assert explanation.chosen == "quick" and explanation.measured
