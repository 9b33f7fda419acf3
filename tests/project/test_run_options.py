"""The options on which CI relies."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.medium


def pytest_output(folder, *options):
    plugin = ["-o", f"pythonpath={Path(__file__).parents[1].as_posix()}", "-p", "run_options"]
    command = [sys.executable, "-m", "pytest", "-q", *plugin, *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_only_an_unexpected_skip_fails(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_foreseen(): pytest.skip('needs Windows')\n"
        "def test_surprise(): pytest.skip('needs a package')\n"
    )
    strict = "--expected-skips=Windows", "--continue-on-collection-errors"
    assert "1 failed, 1 skipped, 1 error" in pytest_output(tmp_path, *strict)
    assert "3 skipped" in pytest_output(tmp_path)


def test_a_sample_depends_on_its_seed_alone(tmp_path):
    (tmp_path / "test_many.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', range(200))\ndef test(n): pass"
    )
    options = "--collect-only", "--sample=0.1"
    first, again, other = (
        re.findall(r"test\[\d+\]", pytest_output(tmp_path, *options, f"--sample-seed={seed}"))
        for seed in "aab"
    )
    assert first == again != other and 10 <= len(first) <= 30
