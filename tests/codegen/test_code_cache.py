"""The cache of machine code. Nothing that is in it, or wrong with it, changes a result."""

import json
import os
import random
import subprocess
import sys
import textwrap
import types

import pytest
from helpers import python

from ukernel.cli import main
from ukernel.codegen import cache, jit
from ukernel.codegen.control import give_back
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import word
from ukernel.codegen.targets import AVX2, BASELINES, NEON
from ukernel.host.detection import host_cpu

pytest.importorskip("llvmlite")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs modes and pipes")

PROGRAM = """
    import numpy as np, ukernel as uk
    from ukernel.codegen import jit

    compiled, optimised = [], jit.Program._optimised
    jit.Program._optimised = lambda *args: compiled.append(args) or optimised(*args)
    assert uk.add(np.ones(99, "float32"), 2.0).sum() == 297
    print(len(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UKERNEL_CACHE", str(tmp_path / "code"))
    return tmp_path / "code"


@pytest.fixture
def compiled(monkeypatch):
    programs, optimised = [], jit.Program._optimised
    monkeypatch.setattr(jit.Program, "_optimised", lambda *x: programs.append(x) or optimised(*x))
    return programs


def returning(number, target=None):
    fn = Function(target or BASELINES[host_cpu().arch], "f", returns="i64")
    give_back(fn, word(fn, number))
    return jit.Program(fn)


def answer(number):
    import ctypes

    program = returning(number)
    return ctypes.CFUNCTYPE(ctypes.c_int64)(program.address())()


def test_a_second_process_compiles_nothing(folder):
    assert [int(python(PROGRAM, os.environ)) > 0 for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:32],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
        lambda data: b"#!/bin/sh\n" * 99,
    ],
)
def test_a_damaged_file_is_compiled_again_and_replaced(spoil, folder, compiled):
    answer(7)
    (path,) = folder.iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert [answer(7), answer(7)] == [7, 7] and len(compiled) == 2


def test_one_file_cannot_pass_for_another(folder):
    answer(7)
    (seven,) = folder.iterdir()
    answer(8)
    (eight,) = set(folder.iterdir()) - {seven}
    eight.write_bytes(seven.read_bytes())
    assert answer(8) == 8


def test_another_target_ukernel_or_llvm_has_its_own_files(folder, compiled, monkeypatch):
    for target in (AVX2, NEON, BASELINES["x86_64"]):
        returning(7, target)._code()
    monkeypatch.setattr(jit, "__version__", "9")
    returning(7, AVX2)._code()
    monkeypatch.setattr(jit._llvm(), "llvm_version_info", (99, 0, 0))
    returning(7, AVX2)._code()
    returning(7, AVX2)._code()
    assert len(compiled) == len(list(folder.iterdir())) == 5


@on_posix
@pytest.mark.parametrize("what", ["folder", "file", "owner", "pipe", "directory"])
def test_nothing_is_loaded_that_another_user_could_have_written(
    what, folder, compiled, monkeypatch
):
    answer(7)
    (path,) = folder.iterdir()
    if what in ("folder", "file"):
        (folder if what == "folder" else path).chmod(0o777)
    elif what == "owner" and os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    elif what == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    else:
        path.unlink()
        (os.mkfifo if what == "pipe" else os.mkdir)(path)
    assert answer(7) == 7 and len(compiled) == 2


@pytest.mark.parametrize("broken", ["boltons.fileutils.atomic_rename", "pathlib.Path.mkdir"])
def test_a_full_or_read_only_disk_still_serves_what_it_has(broken, folder, compiled, monkeypatch):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    answer(7)
    monkeypatch.setattr(broken, refuse)
    assert [answer(7), answer(8)] == [7, 8] and len(compiled) == 2
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_place_of_the_folder_or_off(folder, compiled, monkeypatch):
    folder.write_text("mine")
    assert answer(7) == 7 and folder.read_text() == "mine"
    monkeypatch.setenv("UKERNEL_CACHE", "off")
    assert [answer(7), answer(7)] == [7, 7] and len(compiled) == 3 and cache.folder() is None


@pytest.mark.medium
def test_processes_fill_it_at_once_and_one_is_killed_as_it_writes(folder):
    dies = "import os; os.fsync = lambda *_: os._exit(9)\n"
    text = textwrap.dedent(PROGRAM)
    children = [
        subprocess.Popen([sys.executable, "-c", x]) for x in (dies + text, text, text, text)
    ]
    assert {child.wait() for child in children[1:]} == {0} and children[0].wait() in (0, 9)
    assert python(PROGRAM, os.environ) == "0"
    assert main(["cache", "--clear"]) == 0 and not list(folder.iterdir())


def test_it_is_bounded_and_leaves_other_files_alone(folder, monkeypatch, capsys):
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    monkeypatch.setattr(os, "urandom", random.Random(0).randbytes)
    for number in range(400):
        cache.store(str(number), bytes(968))
    own = ["my.code", "unfinished-novel.code", "x" * 64 + ".code"]
    for name in own:
        (folder / name).write_text("mine")
    assert 10 <= len(cache.contents()) <= 200 and cache.load("399")
    main(["cache", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert (facts["path"], facts["bytes"]) == (str(folder), 1000 * facts["files"])
    main(["cache", "--clear"])
    assert sorted(path.name for path in folder.iterdir()) == own


@on_posix
@pytest.mark.medium
def test_forked_workers_that_each_write_little_trim_it(folder):
    program = """
        import os
        from ukernel.codegen import cache

        cache.MAX_BYTES = 1000
        cache.store("the parent's", b"code")
        for worker in range(100):
            if not (pid := os.fork()):
                for number in range(15):
                    cache.store(f"{worker} {number}", bytes(968))
                os._exit(0)
            os.waitpid(pid, 0)
        print(len(cache.contents()))
    """
    # The chance of no trim in 1,400 writes is 3e-10.
    assert int(python(program, os.environ)) < 1400


def test_a_folder_that_denies_writing_is_tried_only_once(folder, monkeypatch):
    """On Windows, `tempfile` takes that error for a name in use, and tries 2**31 others."""
    attempts = []

    def deny(path, *_):
        attempts.append(path)
        assert len(attempts) == 1
        raise PermissionError(13, "Access is denied")

    folder.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        patch.setattr("tempfile._os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
        cache.store("recipe", b"code")
    assert len(attempts) == 1 and not list(folder.iterdir())


def test_a_library_that_only_dispatches_loads_neither_llvm_nor_the_operators():
    program = """
        import sys, numpy as np, ukernel as uk

        function = uk.dispatch(lambda x: 1)
        function.implementation("mine", when=uk.selectors.dtype("float32"))(lambda x: 2)
        print(function(np.ones(3, "f")), {"llvmlite", "ukernel.ops"} & set(sys.modules))
    """
    assert python(program) == "2 set()"
