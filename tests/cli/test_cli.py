import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import ukernel as uk
from ukernel.cli import main
from ukernel.process.packages import is_installed
from ukernel.selectors import cpu, dtype
from ukernel.tuning import timing

PI = {"arch_string_raw": "aarch64", "brand_raw": "Cortex-A72", "flags": ["fp", "asimd"]}


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(timing, "_ROUNDS", 1)

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def as_json(cli, line, status=0):
    given, out, err = cli(f"{line} --json")
    assert given == status, err
    return json.loads(out)


@pytest.fixture
def implementations(scratch_table):
    @uk.operator("cli.twice", elementwise=True)
    def twice(x):
        return x + x

    def register(name, run):
        twice.register(name, when=dtype("float32"))(lambda problem: run)

    register("right", lambda x, out: np.add(x, x, out=out))
    register("idle", lambda x, out: None)
    twice.register("nowhere", when=cpu("neon") & cpu("avx2"))(print)


def test_report(cli, monkeypatch):
    monkeypatch.setenv("UKERNEL_CACHE", "off")  # which other tests are filling
    assert as_json(cli, "report") == uk.report().as_dict()


@pytest.mark.skipif(not is_installed("llvmlite"), reason="needs llvmlite")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_another_machines_dump_as_any_shell_saves_it(cli, tmp_path, encoding):
    (tmp_path / "pi.json").write_bytes((json.dumps(PI) + "\r\n").encode(encoding))
    assert as_json(cli, "explain exp --cpu pi.json")["chosen"] == "neon_f32_exp"


@pytest.mark.parametrize(
    "dump",
    [b"", b"Python Version: 3.11", b"{}", b"[]", b"\xff\x00\xfe", b"[" * 99999, b"null"],
    ids=lambda dump: repr(dump[:8]),
)
def test_a_file_that_is_no_dump(cli, tmp_path, dump):
    (tmp_path / "cpu.json").write_bytes(dump)
    status, out, err = cli("report --cpu cpu.json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "cpu.json is not the output of 'python -m cpuinfo --json'" in err


def test_every_operator_can_be_explained_with_no_options(cli):
    for name in uk.operators():
        if "." not in name:
            status, out, _ = cli(f"explain {name}")
            assert status == 0 and out.startswith(f"{name}(") and "  chosen " in out


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("exp", "exp(float32[65536]) -> float32[65536]"),
        ("exp --dtype f16 --size 1,000", "exp(float16[1000])"),
        ("add --dtype int16 --shape 9x3 --shape 3", "add(int16[9, 3], int16[3], "),
        ("add --size 5 --param overflow=wrap", "(float32[5], float32[5], overflow=wrap)"),
        ("exp --quant .5,3 --out-quant 2,-9 --shape 2,2", "int8[2, 2] (scale 2, zero point -9)"),
        ("exp --dtype quint8 --quant .5,3", "exp(uint8[65536] (scale 0.5, zero point 3))"),
        ("quantize --quant .5,3 --param dtype=uint8", "-> uint8[65536] (scale 0.5, zero point 3)"),
        ("arange --dtype int16 --param start=0 --param stop=7", "-> int16[7]"),
        ("clamp --param low=-inf --param high=2", "low=-inf, high=2"),
        ("conv2d --shape 1,8,8,2 --param weights=w.npy --param bias=None", "float32[1, 8, 8, 5]"),
    ],
)
def test_options_describe_the_problem(cli, options, problem):
    np.save("w.npy", np.ones((5, 3, 3, 2), "float32"))
    assert problem in as_json(cli, f"explain {options}")["problem"]


def test_explain_hides_bfloat16_implementations_without_ml_dtypes():
    script = """
import sys
sys.modules["ml_dtypes"] = None
from ukernel.cli import main
main(["explain", "exp"])
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "neon_f32_exp" in out and "bf16" not in out


def test_bench_is_brief_when_no_implementation_matches(cli):
    with uk.use(backends=["simd"]):
        status, _, err = cli("bench exp --dtype complex64")
    assert status == 2 and "'ukernel explain' says why" in err and len(err) < 200


def test_explain_hides_only_generated_implementations_for_other_dtypes(cli):
    assert "neon_f16_exp_lut" not in cli("explain exp")[1]
    assert "neon_f16_exp_lut" in cli("explain exp --all")[1]
    status, out, _ = cli("explain exp --kernel neon_f16_exp_lut")
    assert status == 1 and "needs float16; given float32" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("explain epx", "did you mean 'exp'"),
        ("explain exp --dtype flaot32", "did you mean 'float32'"),
        ("explain exp --dtype int8", "given int8"),
        ("explain exp --dtype qfloat32", "quantized data is"),
        ("explain exp --shape 3,a", "wanted sizes"),
        ("explain exp --size -1", "number of elements"),
        ("explain exp --size 1 --size 2", "exp has 1 input"),
        ("explain exp --param kernel=1", "unknown parameter"),
        ("explain exp --param alpha", "NAME=VALUE"),
        ("explain tanh --param alpha=big", "must be a real number"),
        ("explain tanh --param alpha=no.npy", "cannot load no.npy"),
        ("explain exp --quant 0", "positive scale"),
        ("explain exp --quant 1,300", "zero point that fits int8"),
        ("explain exp --kernel avx2_f32_epx", "did you mean 'avx2_f32_exp'"),
        ("explain add --shape 2 --shape 3", "broadcast"),
        ("explain exp --cpu missing.json", "cannot read missing.json"),
        ("explain exp --import no_such_module", "cannot import no_such_module"),
        ("list --backend smid", "did you mean 'simd'"),
        ("check --backend smid", "did you mean 'simd'"),
        ("check --kernel 'zzz*'", "no implementation is named like"),
        ("check exp --backend local", "no such implementation"),
        ("check --jobs 0", "from 1 up"),
        ("bench exp --kernel neon_f16_exp_lut", "needs float16"),
        ("bench exp --size 1000000000000000000", "too large"),
    ],
)
def test_bad_input_is_one_line(cli, line, cause):
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("command", ["report", "list", "explain", "check", "bench", "tune", "demo"])
def test_help_has_examples(cli, command):
    status, out, _ = cli(f"{command} --help")
    assert status == 0 and f"examples:\n  ukernel {command}" in out


def test_list(cli, implementations):
    listed = as_json(cli, "list cli.twice")["cli.twice"]
    assert [implementation["kernel"] for implementation in listed] == [
        "right",
        "idle",
        "nowhere",
        "reference",
    ]
    assert "3 local, 1 reference" in cli("list")[1]
    assert "nowhere  local  neon and avx2" in cli("list --backend local")[1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork")
def test_check(cli, implementations):
    status, out, _ = cli("check cli.twice --jobs 2")
    assert status == 1 and out.endswith("1 passed, 1 failed, 1 skipped\n")
    assert "skipped: needs" in out and "uk.testing.replay('cli.twice', 'idle'" in out
    (result,) = as_json(cli, "check --backend local --kernel 'r*'")["results"]
    assert (result["kernel"], result["status"]) == ("right", "passed")


def test_bench_times_only_implementations_that_are_right(cli, implementations):
    right, idle, reference = as_json(cli, "bench cli.twice --size 100", status=1)["rows"]
    assert right["seconds"] > 0 and reference["seconds"] > 0
    assert idle["seconds"] is None and "100 of 100 elements wrong" in idle["error"]
    status, out, _ = cli("bench cli.twice --size 0 --kernel right")
    assert status == 0 and "* right" in out and "idle" not in out


def test_demo(cli):
    jobs = as_json(cli, "demo")["jobs"]
    x = np.ones(65536, "float32")
    kernels = uk.exp.configure(x), uk.sigmoid.configure(x.astype("float16"))
    assert [(job["chosen"], job["wrong"]) for job in jobs] == [(k.name, 0) for k in kernels]


def test_the_demo_notices_a_wrong_result(cli, scratch_table):
    uk.exp.register("rough", when=dtype("float32"))(lambda problem: np.exp2)
    status, out, _ = cli("demo")
    assert status == 1 and "WRONG" in out


def test_import_finds_a_library_in_the_current_folder(cli, tmp_path, scratch_table):
    source = "import ukernel as uk\nuk.operator('here.same', elementwise=True)(lambda x: x)"
    (tmp_path / "a_library_here.py").write_text(source)
    assert as_json(cli, "explain here.same --import a_library_here")["chosen"] == "reference"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes")
def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ukernel", "list"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("name", ["vecdot", "layer_norm"])
def test_one_shape_serves_the_inputs_that_are_like_the_first(cli, name):
    problem = as_json(cli, f"explain {name} --shape 8,16")["problem"]
    assert problem.startswith(f"{name}(float32[8, 16], float32[8, 16]")


def test_an_imported_fused_function_shows_its_steps_and_its_prints_spare_the_json(cli, tmp_path):
    source = "import ukernel as uk\nprint('hello')\nhalf = uk.fuse(lambda x: x * 0.5)\n"
    (tmp_path / "chatty.py").write_text(source)
    found = as_json(cli, "explain chatty.half --import chatty")
    assert [step[0] for step in found["steps"]] == ["multiply"]
    assert "1 step in 1 loop" in cli("explain chatty.half --import chatty")[1]


@pytest.mark.medium
def test_bench_refuses_a_function_that_does_not_repeat_its_result(cli, scratch_table):
    @uk.dispatch("cli.noisy")
    def noisy(x):
        return x + np.random.default_rng().random()

    status, _, err = cli("bench cli.noisy --size 8")
    assert status == 2 and "the reference is not repeatable" in err


@pytest.mark.medium
def test_a_command_imports_no_other():
    script = """
import sys
from ukernel.cli import main
main(["cache"])
print({"ukernel.cli.cache", "ukernel.cli.tune", "ukernel.exporting", "rich"} & sys.modules.keys())
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert out.splitlines()[-1] == "{'ukernel.cli.cache'}"
