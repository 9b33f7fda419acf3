"""An application that PyInstaller has frozen, with no options."""

import json
import subprocess

import pytest
from helpers import needs_simd
from test_plugins import hook, install, python

APP = """
import json, numpy as np, ukernel as uk

x = np.zeros(100, "float16")
print(json.dumps({
    "gelu": uk.gelu.configure(x).backend,
    "sigmoid": float(uk.sigmoid(x).sum()),
    "exp": uk.exp.configure(x.astype("float32")).name,
    "backends": {each["name"]: each["version"] for each in uk.report().as_dict()["backends"]},
    "notes": dict(uk.host_cpu().notes),
}))
"""


@pytest.mark.slow
@needs_simd
def test_a_frozen_application_keeps_every_backend(tmp_path, monkeypatch):
    pytest.importorskip("PyInstaller")
    monkeypatch.chdir(tmp_path)
    site = install(tmp_path / "site", "acme", hook("add(registry, 'acme_exp')"))
    (tmp_path / "app.py").write_text(APP)
    build = python([site], "-m", "PyInstaller", "app.py")
    assert build.returncode == 0, build.stderr

    frozen = json.loads(subprocess.check_output([tmp_path / "dist/app/app"]))
    assert (frozen["gelu"], frozen["sigmoid"], frozen["exp"]) == ("simd", 50, "acme_exp")
    assert frozen == json.loads(python([site], "app.py").stdout)
