"""Every built-in implementation, through the kit. To be registered is to be tested.

These take a sample of each implementation's lengths. The quick set has a few of the
implementations, and CI the rest.
"""

import dataclasses
import zlib

import pytest

import ukernel as uk

THINNING = 23


def param(subject):
    is_narrower = subject.implementation.name.startswith("avx2_") and uk.host_cpu().has("avx512f")
    name_without_target = subject.implementation.name.partition("_")[2]
    is_slow = is_narrower or zlib.crc32(name_without_target.encode()) % 32 > 0
    return pytest.param(subject, id=str(subject), marks=[pytest.mark.slow] * is_slow)


SUBJECTS = [each for name in ("simd", "portable") for each in uk.testing.subjects(backend=name)]


@pytest.mark.parametrize("subject", [param(each) for each in SUBJECTS])
def test_a_built_in_implementation(subject):
    result = dataclasses.replace(subject, thinning=THINNING).check()
    if result.status == "skipped":
        pytest.skip(result.detail)
    assert result.status == "passed", str(result)
