import ast
import graphlib
import re
from pathlib import Path

import pytest
from helpers import python

import ukernel
import ukernel.toolkit

PACKAGE = Path(ukernel.__file__).parent

# Each imports only from those before it, inside functions too.
FRAMEWORK = [
    "process",
    "core",
    "interop",
    "host",
    "selectors",
    "registry",
    "runtime",
    "testing",
    "tuning",
    "reporting",
]
COMPILER = ["codegen", "replay", "planning", "vector"]
BUILT_ON_BOTH = ["ops", "fusion", "toolkit", "exporting", "cli", "__init__", "backends"]
ORDER = [*FRAMEWORK, *COMPILER, *BUILT_ON_BOTH, "__main__", "_pyinstaller"]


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


def test_no_modules_import_each_other():
    def name_of(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )

    modules = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    needs = {
        name: {m if m in modules else m.rpartition(".")[0] for m in imports(path)}
        & set(modules) - {name}
        for name, path in modules.items()
    }
    assert "ukernel.core.dtypes" in needs["ukernel.core.tensor_info"]
    graphlib.TopologicalSorter(needs).prepare()  # which raises with the circle


PUBLIC = {
    module.__name__: module
    for module in (ukernel, ukernel.selectors, ukernel.vector, ukernel.toolkit)
}


def names_from_the_library(path):
    """What a file imports from outside `backends/`, or takes from a module that it imports."""
    tree, modules = ast.parse(path.read_text("utf-8")), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    names = set(modules.values())
    for node in ast.walk(tree):
        owner = modules.get(getattr(getattr(node, "value", None), "id", None))
        if isinstance(node, ast.Attribute) and owner in PUBLIC:
            names.add(f"{owner}.{node.attr}")
    return {name for name in names if re.match(r"ukernel\.(?!backends\.)", name)} - set(PUBLIC)


def test_backends_use_only_public_names():
    public = {f"{name}.{each}" for name, module in PUBLIC.items() for each in module.__all__}
    files = PACKAGE.glob("backends/**/*.py")
    used = {(path.name, name) for path in files for name in names_from_the_library(path)}
    assert ("reductions.py", "ukernel.vector.kernel") in used
    assert {(file, name) for file, name in used if name not in public} == set()


def test_one_module_imports_llvmlite():
    users = [p for p in PACKAGE.rglob("*.py") if any(m.startswith("llvmlite") for m in imports(p))]
    assert users == [PACKAGE / "codegen" / "jit.py"]


def test_without_llvmlite_an_operator_in_python_imports_no_planner():
    program = """
        import sys

        sys.modules["llvmlite"] = None
        import numpy as np, ukernel as uk

        twice = uk.operator("tests.twice", elementwise=True)(lambda x: x * 2)
        x = np.ones(3, "float32")
        with uk.use(backends=["portable", "reference"]):
            print(twice(x).sum(), twice.configure(x).run(x).sum())
        print(sorted({name.split(".")[1] for name in sys.modules if name.startswith("ukernel.")}))
    """
    results, imported = python(program).splitlines()
    assert results == "6.0 6.0"
    assert not {"replay", "planning", "vector", "ops", "fusion"} & set(ast.literal_eval(imported))
