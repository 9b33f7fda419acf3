"""Backends load whatever else is installed, and whatever interrupts them."""

import pytest
from helpers import HAS_SIMD
from test_plugins import hook, install, printed

CALL = """
import warnings
with warnings.catch_warnings(record=True, action="always") as caught:
    print(uk.exp.configure(np.ones(2, "f4")).name)
for warning in caught:
    print(warning.category.__name__, warning.message)
"""


def package(site, name, entry_points, version="1.0"):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_bytes(entry_points)
    return folder


def test_malformed_metadata_harms_only_its_own_package(tmp_path):
    install(tmp_path, "acme", hook("add(registry, 'acme_exp')"))
    package(tmp_path, "no_value", b"[console_scripts]\nbroken\n")
    package(tmp_path, "latin", b"[console_scripts]\ncaf\xe9 = cafe:main\n")
    package(tmp_path, "hyphen", b"[console_scripts]\na = my-pkg.cli:main\n")
    package(tmp_path, "no_name", b"").joinpath("METADATA").write_bytes(b"\xff")
    package(tmp_path, "ours", b"[ukernel]\nbroken\n")
    package(tmp_path, "wide", "[ukernel]\nwide = wide\n".encode("utf-16"))
    chosen, *warned = printed(tmp_path, CALL)
    assert chosen == "acme_exp" and len(warned) == 2
    for name, warning in zip(["ours", "wide"], warned, strict=True):
        assert warning.startswith(f"BackendWarning ukernel backend '{name}'")
        assert "entry_points.txt" in warning


def test_a_shadowed_version_of_a_package_is_no_backend(tmp_path):
    package(tmp_path, "acme", b"[console_scripts]\nacme = acme:main\n", version="2.0")
    install(tmp_path / "older", "acme", hook("add(registry, 'acme_exp')"))
    (chosen,) = printed(tmp_path, f"sys.path.append({str(tmp_path / 'older')!r})" + CALL)
    assert chosen != "acme_exp"


INTERRUPTED = """
import signal, warnings
warnings.simplefilter("error")

class SoftTimeLimit(Exception):
    pass

def handler(number, frame):
    raise next(errors)

class Alarm:
    "Sends the signal when one of these modules is imported, once for each."
    modules = ["ukernel.backends.portable", "ukernel.backends.simd", "acme"]
    modules += ["ukernel.backends.simd.activations", "ukernel.backends.simd.arithmetic"]

    def find_spec(self, name, *rest):
        if name in self.modules:
            self.modules.remove(name)
            signal.raise_signal(signal.SIGINT)

errors = iter([ERROR] * 5)
signal.signal(signal.SIGINT, handler)
sys.meta_path.insert(0, Alarm())
x, caught = np.ones(2, "f4"), 0
while True:
    try:
        print(uk.exp.configure(x).name, uk.add.configure(x, x).backend, uk.tanh(x.astype("f2"))[0])
        break
    except ERROR:
        caught += 1
from ukernel.registry.table import TABLE
print(caught, [backend.name for backend in TABLE.backends() if backend.error])
"""


@pytest.mark.parametrize(
    "error",
    [
        "TimeoutError",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ["SoftTimeLimit", "SystemExit"]),
    ],
)
def test_what_a_signals_handler_raises_reaches_the_caller_and_loses_no_backend(tmp_path, error):
    install(tmp_path, "acme", hook("add(registry, 'acme_exp')"))
    assert printed(tmp_path, INTERRUPTED.replace("ERROR", error)) == [
        f"acme_exp {'simd' if HAS_SIMD else 'portable'} 0.7617",
        "5 []",
    ]
