"""The manual's code runs, its links lead somewhere, and what is generated is up to date."""

import inspect
import pydoc
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jedi
import pytest
from helpers import FLOATS, needs_simd

import ukernel as uk

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@needs_simd
@pytest.mark.parametrize("page", sorted(filter(python_blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.medium
def test_code_blocks(page, tmp_path, monkeypatch):
    """A block that starts with a file's path is an excerpt of it. The rest run as one script."""
    monkeypatch.setenv("UKERNEL_PROFILE", str(tmp_path / "profile.json"))
    script = []
    for block in python_blocks(page):
        if excerpt := re.match(r"# (\S+\.py)\n", block):
            assert block[excerpt.end() :].strip() in (ROOT / excerpt[1]).read_text("utf-8")
        else:
            script.append(block)
    (tmp_path / "page.py").write_text("\n".join(script), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links():
    links = [
        (page.parent / (path or page.name), anchor)
        for page in [*PAGES, *ROOT.glob("examples/*/README.md")]
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    assert links and [path for path, _ in links if not path.exists()] == []
    assert [
        (path, anchor) for path, anchor in links if anchor and anchor not in anchors(path)
    ] == []


@needs_simd
@pytest.mark.skipif("bfloat16" not in FLOATS, reason="the table lists bfloat16")
def test_the_table_of_operators_and_the_stub_match_the_registry():
    generate = runpy.run_path(str(ROOT / "scripts" / "generate.py"))
    hint = "run python scripts/generate.py"
    assert generate["table"]() in generate["PAGE"].read_text("utf-8"), hint
    assert generate["stub"]() == generate["STUB"].read_text("utf-8"), hint


def test_help_and_editors_show_the_real_parameters():
    assert "alpha: float = 1.0, beta: float = 1.0, out=None" in pydoc.render_doc(uk.tanh)
    assert "channels" in inspect.signature(uk.unpack_channels).parameters
    for call in ("uk.tanh(", "uk.tanh.configure("):
        script = jedi.Script(
            f"import ukernel as uk\n{call}", environment=jedi.InterpreterEnvironment()
        )
        assert {"alpha=", "beta=", "out="} <= {completion.name for completion in script.complete()}
