import ast
from pathlib import Path

import pytest

import ukernel

PACKAGE = Path(ukernel.__file__).parent

# Each imports only from those before it.
ORDER = [
    "core",
    "selectors",
    "registry",
    "codegen",
    "native",
    "runtime",
    "vector",
    "ops",
    "toolkit",
    "reporting",
    "testing",
    "cli",
    "__init__",
    "backends",
    "__main__",
    "_pyinstaller",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@pytest.mark.parametrize("name", ORDER)
def test_a_folder_imports_only_from_those_above_it(name):
    files = [path for path in PACKAGE.rglob("*.py") if layer(path) == name]
    used = {
        (*module.split("."), "__init__")[1]
        for path in files
        for module in imports(path)
        if module.split(".")[0] == "ukernel"
    }
    assert files and used <= set(ORDER[: ORDER.index(name) + 1])


def test_every_folder_has_a_place_in_the_order():
    assert {layer(path) for path in PACKAGE.rglob("*.py")} == set(ORDER)


def test_one_module_imports_llvmlite():
    users = [p for p in PACKAGE.rglob("*.py") if any(m.startswith("llvmlite") for m in imports(p))]
    assert users == [PACKAGE / "codegen" / "jit.py"]
