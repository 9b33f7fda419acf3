"""docs/operators.md gives the core signature that each built-in operator really has."""

import re
from pathlib import Path

import ukernel as uk

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"


def test_the_table_of_inputs_has_every_core_signature():
    section = PAGE.read_text(encoding="utf-8").split("## What an implementation is given")[1]
    rows = re.findall(r"^\| (.*?) \| (.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    stated = {name: text for names, text in rows for name in re.findall(r"`(\w+)`", names)}
    for name in uk.ops.__all__:
        op = getattr(uk, name)
        if op.elementwise:
            assert stated.get(name, "Elementwise") == "Elementwise", name
        else:
            assert stated[name] == (f"`{op.cores.signature}`" if op.cores else "None"), name
