"""What a type checker and Sphinx make of a library's operators and dispatched functions."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

LIBRARY = '''
import ukernel as uk

@uk.dispatch
def mean(x: list[float], axis: int | None = None) -> float:
    """The dispatched function."""
    return 0.0

@uk.operator("library.scale", elementwise=True)
def scale(x: complex, *, by: int = 1) -> complex:
    """The operator."""
    return x

class Model:
    """A class."""

    @uk.dispatch
    def predict(self, x: int) -> bytes:
        """The method."""
        return b""

def _use() -> None:
    reveal_type(mean([1.0], 0))
    reveal_type(scale(1j, by=2))
    reveal_type(Model().predict(1))
    mean([1.0], "rows")
    scale(1j, by="two")
    Model().predict("one")
'''


OVERLOADED = """
from typing import overload
import ukernel as uk

@overload
def norm(x: int) -> int: ...
@overload
def norm(x: str) -> str: ...
@uk.dispatch
def norm(x: int | str) -> int | str:
    return x

@uk.Dispatched.of(norm).implementation(when=uk.selectors.always(), priority=1)
def quicker(x: int | str) -> bytes:
    return b""

reveal_type(norm(1))
reveal_type(quicker(1))
uk.Dispatched.of(norm).register("misspelt", prioity=1)
"""


def run(tool, folder, *arguments, source=LIBRARY):
    pytest.importorskip(tool)
    (folder / "library.py").write_text(source)
    command = [sys.executable, "-m", tool, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_mypy_sees_arguments_and_results(tmp_path):
    out = run("mypy", tmp_path, "--follow-imports=silent", "library.py")
    assert re.findall(r'type is "(?:builtins\.)?(\w+)"', out) == ["float", "complex", "bytes"]
    assert out.count(": error:") == 3


def test_an_overloaded_function_gets_implementations_and_keeps_its_types(tmp_path):
    options = "--strict", "--follow-imports=silent"
    out = run("mypy", tmp_path, *options, "library.py", source=OVERLOADED)
    assert re.findall(r'type is "(?:builtins\.)?(\w+)"', out) == ["int", "bytes"]
    assert re.findall(r": error: (.*?) for", out) == ['Unexpected keyword argument "prioity"']
    assert out.count(": error:") == 1


def test_automodule_lists_them_with_their_annotations(tmp_path):
    (tmp_path / "conf.py").write_text("extensions = ['sphinx.ext.autodoc']")
    (tmp_path / "index.rst").write_text(".. automodule:: library\n   :members:\n")
    run("sphinx", tmp_path, "-b", "text", ".", "out")
    page = (tmp_path / "out" / "index.txt").read_text()
    assert "mean(x: list[float], axis: int | None = None) -> float" in page
    assert "scale(x: complex, *, by: int = 1, " in page and "predict(x: int) -> bytes" in page
    assert "The operator." in page and "The dispatched function." in page
