"""The part of `emulate.py` that runs on the emulated CPU."""

import argparse
import collections
import dataclasses
import sys
from fnmatch import fnmatchcase

import ukernel as uk
from ukernel.testing import Subject, subjects


def picks_rightly(dtype: str, wanted: str) -> bool:
    """Whether `add` chooses the implementation that it should on this CPU."""
    operand = uk.TensorInfo((1000,), dtype)
    chosen = uk.add.explain(operand, operand).chosen
    print(f"{dtype} add picks {chosen}" + ("" if chosen == wanted else f"; FAILED: not {wanted}"))
    return chosen == wanted


def can_run(subject: Subject) -> bool:
    """False for a generated kernel whose target this CPU lacks."""
    target = getattr(subject.implementation.prepare, "target", None)
    return target is None or target.runs_on(uk.host_cpu())


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="+")
    parser.add_argument("--pick", action="append", default=[], metavar="DTYPE=KERNEL")
    parser.add_argument("--share", type=int, default=0)
    parser.add_argument("--of", type=int, default=1)
    parser.add_argument("--thinning", type=int, default=11)  # an emulator is slow
    parser.add_argument("--path", action="append", default=[], help="a folder of backends")
    options = parser.parse_args()
    sys.path += options.path

    uk.operators()  # which loads the backends, and so the features that they define
    print("features:", *sorted(uk.host_cpu().features))
    picks = [picks_rightly(*pick.split("=")) for pick in options.pick]
    runnable, chosen = list(filter(can_run, subjects())), {}
    for pattern in options.patterns:
        matches = {str(s): s for s in runnable if fnmatchcase(s.implementation.name, pattern)}
        if not matches:
            sys.exit(f"no kernel that can run here is named {pattern!r}")
        chosen |= matches

    tally: collections.Counter[str] = collections.Counter()
    for subject in list(chosen.values())[options.share :: options.of]:
        result = dataclasses.replace(subject, thinning=options.thinning).check()
        print(result, flush=True)
        tally[result.status] += 1
    print(", ".join(f"{count} {status}" for status, count in tally.items()))
    return 0 if all(picks) and set(tally) <= {"passed"} else 1  # none has cause to skip


if __name__ == "__main__":
    sys.exit(main())
