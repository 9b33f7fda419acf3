"""`registry.add_target`, from backends that are really installed."""

import dataclasses
import json
import os

import pytest
from helpers import needs_simd, python

import ukernel as uk
from ukernel import vector
from ukernel.codegen import outside_targets
from ukernel.codegen.targets import AVX2, NEON_DOT, TARGETS

pytestmark = needs_simd

SVE = vector.Target("sve", "aarch64", ("neon", "sve"), 32, 32, attributes=("vscale_range(2,2)",))

# It has the features of the host's plainest target, but half of AVX2's width and no intrinsics.
NARROW = """
import numpy as np, ukernel as uk
from ukernel import vector

@uk.hookimpl
def ukernel_register(registry):
    uk.exp.explain(np.ones(3, "float32"))  # so that exp has its kernels already
    last = [target for target, _ in vector.targets() if target.arch == uk.host_cpu().arch][-1]
    registry.add_target(vector.Target("narrow", last.arch, last.features, 16, 16, **OPTIONS))
    AFTERWARDS
"""

SURVEY = """
    import json, warnings, numpy as np, ukernel as uk

    x = np.linspace(-4, 4, 600, dtype="float32").reshape(20, 30)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fused = uk.fuse(lambda x: x * x + 1)
        calls = [(uk.exp, x), (uk.softmax, x), (uk.matmul, x, x.T), (fused, x)]
        kernels = [(op.configure(*inputs), inputs) for op, *inputs in calls]
    with uk.use(exclude=["narrow_*"]):
        usual = [op.configure(*inputs).run(*inputs) for op, *inputs in calls]
    print(json.dumps({
        "chosen": [[kernel.name.partition("_")[0], kernel.backend] for kernel, _ in kernels],
        "same": all((k.run(*inputs) == y).all() for (k, inputs), y in zip(kernels, usual)),
        "warnings": [str(each.message) for each in caught],
        "report": " ".join(str(uk.report()).split()),
    }))
"""


def survey(site, options="{}", afterwards="pass"):
    metadata = site / "acme-1.2.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.2\n")
    (metadata / "entry_points.txt").write_text("[ukernel]\nacme = acme\n")
    source = NARROW.replace("OPTIONS", options).replace("AFTERWARDS", afterwards)
    (site / "acme.py").write_text(source)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    # A specialised target, which stays ahead of the new one, would take the fused function.
    specialised = "avx512vbmi,fp16"
    settings = {"PYTHONPATH": path, "UKERNEL_DISABLE_FEATURES": specialised}
    return json.loads(python(SURVEY, os.environ | settings))


@pytest.fixture
def add():
    yield lambda target, before=None: outside_targets.add_target(target, before, "acme")
    outside_targets.remove_targets("acme")


@pytest.mark.medium
def test_it_gets_the_built_in_kernels_with_the_same_bits(tmp_path):
    found = survey(tmp_path)
    assert found["chosen"] == [["narrow", "simd"]] * 4
    assert found["same"] and not found["warnings"]
    assert "acme 1.2 adds the target narrow" in found["report"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "afterwards", "reason"),
    [
        ("{'attributes': ('no such',)}", "pass", "LLVM refuses its attributes"),
        ("{}", "uk.exp.implementations(); 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_target_or_hook_harms_only_its_own_backend(options, afterwards, reason, tmp_path):
    found = survey(tmp_path, options, afterwards)
    assert all(target != "narrow" and backend == "simd" for target, backend in found["chosen"])
    assert len(found["warnings"]) == 1 and reason in found["warnings"][0]
    assert "narrow" not in found["report"].partition("Backends")[0]


@pytest.mark.parametrize("before", [None, "neonfp16", "neon"])
def test_it_never_hides_a_specialised_kernel(before, add):
    add(SVE, before)
    add(dataclasses.replace(SVE, name="svedot", capabilities=NEON_DOT.capabilities), "neonfp16")
    names = [target.name for target in TARGETS if target.arch == "aarch64"]
    assert names == ["neonfp16", "neoni8mm", "svedot", "neondot", "sve", "neon"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "neon"}, "there is a target 'neon' already"),
        ({"name": "my_sve"}, "wanted a name such as"),
        ({"arch": "riscv64"}, "unknown architecture"),
        ({"features": ("sev",)}, "unknown CPU feature"),
        ({"features": AVX2.features}, "wanted features of aarch64"),
        ({"features": ()}, "wanted features of aarch64"),
        ({"attributes": "vscale_range(2,2)"}, "a tuple of strings as attributes"),
        ({"width": 48}, "a width of 16, 32 or 64"),
        ({"tiles": {}}, "tiles of rows and registers"),
    ],
)
def test_mistakes(change, message, add):
    with pytest.raises(uk.RegistrationError, match=message):
        add(dataclasses.replace(SVE, **change))
    with pytest.raises(uk.RegistrationError, match="unknown aarch64 target 'avx2'"):
        add(SVE, "avx2")
