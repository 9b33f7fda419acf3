import subprocess
import sys
from pathlib import Path

import pytest
from helpers import needs_simd, not_under_wine


@needs_simd
@not_under_wine
@pytest.mark.medium
def test_a_sample_of_all_float32_inputs_is_within_the_bounds():
    script = Path(__file__).parents[2] / "scripts" / "sweep.py"
    command = [sys.executable, script, "--every", "1021", "--jobs", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": 0 results differ") == 2
