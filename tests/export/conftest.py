import importlib.util
import itertools
import sys

import pytest

import ukernel as uk
from ukernel.codegen.targets import best_target

_numbers = itertools.count()


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Export a kernel, by default for this CPU's own target, and import the package."""

    def export(kernel, targets=None):
        folder = tmp_path_factory.mktemp("export") / f"kernel{next(_numbers)}"
        uk.export(kernel, folder, targets or [best_target(uk.host_cpu()).name])
        spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
        sys.modules[folder.name] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        return package

    return export
