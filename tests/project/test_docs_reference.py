"""The API reference describes every public name, and so every name that the manual uses.

These tests read the Markdown that goes to mkdocstrings. The strict build fails if that cannot
render an entry.
"""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

import ukernel as uk

ROOT = Path(__file__).parents[2]
HOOK = runpy.run_path(str(ROOT / "docs" / "hooks" / "reference.py"))
MODULES = ["ukernel", *(f"ukernel.{x}" for x in ("selectors", "testing", "toolkit", "vector"))]


def text_of(*patterns):
    return "\n".join(page.read_text("utf-8") for each in patterns for page in ROOT.glob(each))


def described(module_name):
    """The names that have an entry on a module's page, or are in the docstring at its top."""
    assert f"<!-- reference: {module_name} -->" in text_of("docs/api/*.md")
    page = HOOK["reference"](module_name)
    entries = re.findall(r"^(?:::: [\w.]+\.|## )(\w+)$", page, re.M)
    return {*entries, *re.findall(r"`(\w+)`", importlib.import_module(module_name).__doc__)}


def has_a_docstring(value):
    # A dataclass or a named tuple with no docstring is given its signature as one.
    is_made_up = inspect.isclass(value) and str(value.__doc__).startswith(f"{value.__name__}(")
    return bool(value.__doc__) and not is_made_up


def public_members(name, cls):
    if name in HOOK["PUBLIC_MEMBERS"]:
        keys = HOOK["PUBLIC_MEMBERS"][name].split()
        return {key: inspect.getattr_static(cls, key) for key in keys}
    return {
        key: member
        for key, member in vars(cls).items()
        if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property))
    }


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_in_the_reference(name):
    module = importlib.import_module(name)
    found = described(name) | (described("ukernel.ops") if module is uk else set())
    public = {each for each in module.__all__ if f"{name}.{each}" not in MODULES}
    assert public - found == set()


@pytest.mark.parametrize("name", [*MODULES, "ukernel.ops"])
def test_every_entry_has_a_docstring(name):
    entries = {}
    for key, value in HOOK["public_names"](importlib.import_module(name)).items():
        if HOOK["has_its_own_entry"](value):
            members = public_members(key, value) if inspect.isclass(value) else {}
            entries |= {key: value} | {f"{key}.{each}": members[each] for each in members}
    assert entries and [key for key, value in entries.items() if not has_a_docstring(value)] == []


@pytest.mark.parametrize(
    ("prefix", "owner"),
    [
        ("uk", "ukernel"),
        ("uk.testing", "ukernel.testing"),
        ("vector", "ukernel.vector"),
    ],
)
def test_the_manual_uses_only_public_names(prefix, owner):
    pages = text_of("README.md", "SECURITY.md", "docs/**/*.md")
    used = set(re.findall(rf"(?<![\w./]){re.escape(prefix)}\.([A-Za-z]\w*)", pages))
    assert used and used - set(importlib.import_module(owner).__all__) == set()


@pytest.mark.parametrize(
    ("variable", "cls"),
    [
        ("kernel", uk.Kernel),
        ("launch", uk.Launch),
        ("planner", uk.vector.Planner),
        ("problem", uk.Problem),
        ("registry", uk.Registry),
    ],
)
def test_the_members_that_the_manual_uses_are_in_the_reference(variable, cls):
    used = set(re.findall(rf"(?<![\w./]){variable}\.(?!py\b)(\w+)", text_of("docs/**/*.md")))
    in_the_docstring = re.findall(r"(?:`|^ +(?=\w+: ))(\w+)", cls.__doc__, re.M)
    assert used and used - {*public_members(cls.__name__, cls), *in_the_docstring} == set()
