"""Every built-in row, through the kit. To be registered is to be tested.

The quick set takes a sample of each row's lengths, on the widest vectors.
"""

import dataclasses

import pytest

import ukernel as uk

THINNING = 23
LONGEST = ("_layer_norm", "_rms_norm")  # tests/ops has quicker tests of them, and CI runs these


def param(subject):
    is_narrower = subject.row.name.startswith("avx2_") and "avx512f" in uk.host_cpu().features
    is_slow = is_narrower or subject.row.name.endswith(LONGEST)
    return pytest.param(subject, id=str(subject), marks=[pytest.mark.slow] * is_slow)


SUBJECTS = [each for name in ("simd", "portable") for each in uk.testing.subjects(backend=name)]


@pytest.mark.parametrize("subject", [param(each) for each in SUBJECTS])
def test_a_built_in_row(subject):
    result = dataclasses.replace(subject, thinning=THINNING).check()
    if result.status == "skipped":
        pytest.skip(result.detail)
    assert result.status == "passed", str(result)
