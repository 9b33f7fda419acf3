"""Sets up `.venv` in this checkout, then runs the demonstration or the tests.

    python3 scripts/run.py demo
    python3 scripts/run.py test [pytest's arguments]

It needs only Python and pip.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# What to install, and what to run.
JOBS = {
    "demo": (".", ["ukernel", "demo"]),
    "test": (".[bfloat16,test]", ["pytest", "-q", "-n", "auto", "--dist", "worksteal"]),
}


def main(job=None, *more):
    if job not in JOBS:
        return __doc__
    requirement, command = JOBS[job]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", symlinks=os.name != "nt")
    install = [sys.executable, "-m", "pip", "--python", PYTHON, "install", "-q", "-e", requirement]
    status = subprocess.call(install, cwd=ROOT)
    return status or subprocess.call([PYTHON, "-m", *command, *more], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
