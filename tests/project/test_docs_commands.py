"""The manual's `ukernel` commands work as they are written."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import needs_simd

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = DOCS / "guides" / "backend.md"
# What the manual's commands mean by `mylib` and `myapp`.
LIBRARY = """
import numpy as np, ukernel as uk

@uk.dispatch
def nanmean(x, axis=None):
    return np.nanmean(x, axis)

@nanmean.implementation(when=uk.selectors.dtype("float32"))
def again(x, axis=None):
    return np.nanmean(x, axis)
"""

pytestmark = [needs_simd, pytest.mark.skipif(os.name == "nt", reason="the commands are for sh")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if re.match(r"(\w+=\S+ )*(ukernel|python -m cpuinfo) ", line)]


def outputs(page, folder):
    """What each of a page's commands prints, when they are run in turn."""
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "UKERNEL_PROFILE": str(folder / "tuned.json")}
    for line in commands(page):
        program = re.sub(r"\b(ukernel|python -m) ", lambda name: launcher(name[1]), line, count=1)
        done = subprocess.run(
            program, shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        yield " ".join(done.stdout.split())


def launcher(name):
    return f"'{sys.executable}' -m {'ukernel ' if name == 'ukernel' else ''}"


@pytest.mark.medium
def test_the_backend_guide(tmp_path):
    project = tomllib.loads(blocks(GUIDE, "toml")[0])["project"]
    ((backend, module),) = project["entry-points"]["ukernel"].items()
    (tmp_path / f"{module}.py").write_text(blocks(GUIDE, "python")[0])
    metadata = tmp_path / f"{module}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (metadata / "entry_points.txt").write_text(f"[ukernel]\n{backend} = {module}\n")

    chosen, turned_down, checked, timed, *_ = outputs(GUIDE, tmp_path)
    assert "chosen acme_f32_exp" in chosen
    assert "chosen acme_f32_exp" not in turned_down and "acme_f32_exp" in turned_down
    assert "1 passed" in checked
    assert "acme_f32_exp" in timed


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(commands, DOCS.glob("*.md"))), ids=lambda p: p.name)
def test_the_reference_pages(page, tmp_path):
    (tmp_path / "mylib.py").write_text(LIBRARY)
    (tmp_path / "myapp.py").write_text("import mylib")
    shutil.copy(DOCS.parent / "examples" / "c_program" / "model.py", tmp_path)
    assert any(list(outputs(page, tmp_path)))
