"""What cannot be exported is refused before anything is linked or written."""

import ctypes
import dataclasses

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel import vector as v
from ukernel.cli import main
from ukernel.exporting.boards import selecting_for, targets_named
from ukernel.exporting.constants import Constants
from ukernel.vector.formula import Arguments

pytestmark = needs_simd
pytest.importorskip("ziglang")
ROW = uk.TensorInfo((None,), "float32")
TABLE = np.ones(4, "float32")
NOTHING = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(lambda *arguments: None)


@v.routine
def copy_one(x, out):
    out[0] = x[0]


def reads_by_address(launch, x, out):
    planner = v.Planner(launch, targets_named("neon")[0])
    copy_one(planner, dataclasses.replace(x, address=TABLE.ctypes.data), out)


@pytest.mark.parametrize(
    ("prepared", "reason"),
    [
        (lambda x, out: None, "it runs in Python; operator.explain"),
        (uk.NativeLoop(NOTHING), "native code that only this process has"),
        (uk.Planned(lambda launch, x, out: int(x.size)), "exact value.*with fixed sizes"),
    ],
)
def test_an_implementation_that_cannot_leave_the_process(prepared, reason, scratch_table, tmp_path):
    uk.exp.register("mine")(lambda problem: prepared)
    kernel = uk.exp.configure(ROW, kernel="mine")
    with pytest.raises(uk.ValidationError, match=f"exp for neon, where .* is mine: .*{reason}"):
        uk.export(kernel, tmp_path / "mine", "neon")
    assert not [*tmp_path.iterdir()]


def test_a_fused_function_that_is_not_native(tmp_path):
    kernel = uk.fuse(lambda x, gain: x * (2 * gain)).configure(ROW, 2.0)
    with pytest.raises(uk.ValidationError, match=r"not native: Python does mul.*outside"):
        uk.export(kernel, tmp_path / "mine")


def test_an_address_that_was_not_kept(scratch_table, tmp_path):
    def prepare(problem):
        is_here = problem.cpu == uk.host_cpu()
        return (lambda x, out: None) if is_here else uk.Planned(reads_by_address)

    uk.exp.register("mine")(prepare)
    with pytest.raises(uk.ValidationError, match=r"holds only in this process.*planner\.keep"):
        uk.export(uk.exp.configure(ROW, kernel="mine"), tmp_path / "mine", "neon")


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("my-model", None, "must suit Python and C"),
        ("class", None, "must suit Python and C"),
        ("taken", None, "not an earlier export"),
        ("model", ["noen"], "neon"),
        ("model", [], "at least one target"),
    ],
)
def test_bad_arguments(name, targets, message, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/__init__.py").write_text("mine")
    with pytest.raises(uk.ValidationError, match=message):
        uk.export(uk.exp.configure(ROW), tmp_path / name, targets)
    assert [x.read_text() for x in tmp_path.rglob("*.*")] == ["mine"]


def test_the_command_wants_a_kernel(tmp_path, capsys):
    assert main(["export", "ukernel:exp", str(tmp_path / "a")]) == 2
    assert "as configure returns" in capsys.readouterr().err
    assert main(["export", "ukernel.core:absent", str(tmp_path / "a")]) == 2
    assert "cannot load ukernel.core:absent" in capsys.readouterr().err


def test_targets_are_tried_the_best_first():
    names = [target.name for target in targets_named("neon,avx2 neondot,avx512")]
    assert names == ["avx512", "avx2", "neondot", "neon"]
    assert [x.name for x in targets_named("aarch64")] == ["neoni8mm", "neondot", "neonfp16", "neon"]


def test_equal_constants_are_stored_once_and_only_real_addresses_are_relocated(tmp_path):
    constants, table = Constants(tmp_path / "file"), np.arange(256, dtype="uint8")
    assert constants.offset_of(table) == constants.offset_of(table.copy()) == 0
    assert constants.offset_of(table[::-1]) == 255
    arguments = Arguments()
    arguments.shape_of((np.uint64(table.ctypes.data), v.Lookup(table)))
    assert constants.offset_of(arguments.data()) == 256
    assert np.fromfile(tmp_path / "file", "uint64")[32:34].tolist() == [table.ctypes.data, 0]
    assert '"file", 0, 264\n.quad uk_constants + 0\n' in constants.assembly()


def test_a_call_from_a_prepare_for_another_cpu_runs_on_this_one():
    foreign = "avx2" if uk.host_cpu().arch == "aarch64" else "neon"
    with selecting_for(*targets_named(foreign)):
        assert uk.add.configure(ROW, ROW).name.startswith(foreign)
        assert uk.add(TABLE, TABLE).tolist() == [2] * 4
