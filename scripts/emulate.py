"""Runs the conformance kit on emulated CPUs, and checks that each picks the right kernels.

    python scripts/emulate.py                  # a few kernels on each CPU
    python scripts/emulate.py --full           # every kernel, on the least CPU that can run it
    python scripts/emulate.py --cpu cortex-a53 --kernels '*_cast'
    python scripts/emulate.py --windows        # the quick tests, on Windows under Wine
    python scripts/emulate.py --windows -n 2 tests/selectors/test_cpu.py

The first run sets up the emulators in `.emulators/`.

It needs Debian's `apt-get` and pip, but not root. It unpacks QEMU, a Python for each architecture
and the dependencies' wheels (about 800 MB), and installs nothing elsewhere. `.emulators/bin/CPU` is
then a `python` command on that CPU. It holds NumPy's OpenBLAS to its generic kernels, since two of
the others fault there.

`--windows` also needs x86-64 and `micromamba`. It runs conda-forge's Python for Windows under
Debian's Wine, and `--checkout` tests another checkout with it. There the kit starts a Python for
each implementation, which takes about 3 seconds. Tests that need `fork` are skipped, as are Dask's
cluster and `scripts/sweep.py`, which hang.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulators
import wine

GUEST = Path(__file__).with_name("emulated_check.py")

_NEON = {"float32": "neon_f32_add", "float16": "neon_f16_add"}
_PORTABLE = {"float32": "numpy_add", "float16": "numpy_add"}

# The implementation of `add` that each CPU must pick, by dtype.
PICKS = {
    "cortex-a53": _NEON,
    "neoverse-n1": _NEON | {"float16": "neonfp16_f16_add"},
    "max": _NEON | {"float16": "neonfp16_f16_add"},
    "max,sve256=on": {"float32": "sve256_f32_add", "float16": "neonfp16_f16_add"},
    "Nehalem": _PORTABLE,
    "Haswell,-xsave": _PORTABLE,
}

QUICK = {
    "cortex-a53": [
        "neon_f16_add",
        "neon_qi8_add_folded",
        "neon_f32_exp",
        "neon_qi8_sigmoid_lut",
        "neon_f32_quantize",
        "neon_i16_arange",
        "neon_int8_matmul",
        "neon_f32_pack_channels",
        "neon_f32_winograd_left",
    ],
    "neoverse-n1": [
        "neonfp16_f16_multiply",
        "neonfp16_f16_relu6",
        "neonfp16_fused",
        "neondot_int8_matmul",
    ],
    "max": ["neoni8mm_int8_matmul"],
    "max,sve256=on": ["sve256_f32_exp"],
    "Nehalem": ["numpy_exp_lut"],
    "Haswell,-xsave": ["numpy_add"],
}

# A kernel's machine code is the same on every CPU, so a better one checks only those that it adds.
FULL = {cpu: ["*"] for cpu in PICKS} | {
    "neoverse-n1": ["neonfp16_*", "neondot_*"],
    "max": ["neoni8mm_*"],
    "max,sve256=on": ["sve256_*"],
}


def check(cpu: str, patterns: list[str], share: int, shares: int) -> bool:
    """Run one share of the kernels in an emulated Python, and pass on what it prints."""
    picks = [f"--pick={dtype}={name}" for dtype, name in PICKS[cpu].items()]
    # Both of these have SVE. Plain "max" has 512-bit registers, and must refuse the SVE target.
    backends = [f"--path={emulators.SVE_BACKEND}"] if cpu.startswith("max") else []
    options = [*picks, *backends, f"--share={share}", f"--of={shares}"]
    command = [emulators.launcher(cpu), GUEST, *options, *patterns]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=emulators.HOME
    ) as guest:
        for line in guest.stdout or ():
            if "TCG doesn't support requested feature" not in line:  # none that Python uses
                print(f"{cpu}: {line}", end="", flush=True)
    return guest.returncode == 0


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cpu", action="append", choices=emulators.CPUS, help="only this CPU")
    parser.add_argument("--jobs", type=int, help="emulators at once; by default, one per core")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--full", action="store_true", help="check every kernel")
    what.add_argument("--kernels", nargs="+", metavar="PATTERN", help="check those so named")
    what.add_argument("--set-up", action="store_true", help="only set up the emulators")
    what.add_argument(
        "--windows", nargs=argparse.REMAINDER, help="run pytest under Wine, with what follows"
    )
    parser.add_argument("--checkout", type=Path, help="before --windows: test another checkout")
    options = parser.parse_args()
    if options.windows is not None:
        wine.set_up()
        checkout = options.checkout or emulators.REPO
        return wine.run_python(checkout, ["-m", "pytest", "-q", *options.windows])
    if options.checkout:
        parser.error("--checkout needs --windows")
    if options.jobs is not None and options.jobs < 1:
        parser.error(f"--jobs must be at least 1; given {options.jobs}")

    emulators.set_up()
    version = subprocess.check_output([*emulators.qemu("aarch64"), "--version"], text=True)
    print(version.splitlines()[0], flush=True)
    if options.set_up:
        return 0

    cores = options.jobs or len(os.sched_getaffinity(0))
    shares = cores if options.full else 1  # an emulated Python is slow to start
    patterns = FULL if options.full else QUICK
    jobs = [
        (cpu, options.kernels or patterns[cpu], share, shares)
        for cpu in options.cpu or emulators.CPUS
        for share in range(shares)
    ]
    with ThreadPoolExecutor(cores) as pool:
        passed = list(pool.map(lambda job: check(*job), jobs))
    failed = sorted({cpu for (cpu, *_), ok in zip(jobs, passed, strict=True) if not ok})
    print(f"FAILED on {' and '.join(failed)}" if failed else "passed on every CPU")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
