"""Sets up `.venv` in this checkout, then runs the demonstration or the tests.

    python3 scripts/run.py demo
    python3 scripts/run.py test [pytest's arguments]    # the quick tests
    python3 scripts/run.py slow [pytest's arguments]    # all the others

It needs only Python and pip. The slow tests also need gcc, and those on emulated CPUs are skipped
without Debian's apt-get.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PYTEST = ["pytest", "-q", "-n", "auto", "--dist", "worksteal"]

# What to install, and what to run.
JOBS = {
    "demo": (["."], ["ukernel", "demo"]),
    "test": ([".[bfloat16,export]", "--group", "test"], PYTEST),
    "slow": ([".[examples,export]", "--group", "slow"], [*PYTEST, "-m", "medium or slow"]),
}


def call(*command):
    return subprocess.call(command, cwd=ROOT)


def main(job=None, *more):
    if job not in JOBS:
        return __doc__
    requirements, command = JOBS[job]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", symlinks=os.name != "nt")
    # An older pip does not know dependency groups.
    status = call(sys.executable, "-m", "pip", "--python", PYTHON, "install", "-q", "pip>=25.1")
    status = status or call(PYTHON, "-m", "pip", "install", "-q", "-e", *requirements)
    if job == "slow" and not status:
        call(PYTHON, "scripts/emulate.py", "--set-up")  # if it cannot, it says why
    return status or call(PYTHON, "-m", *command, *more)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
