"""An exported kernel, as Python and C call it."""

import ctypes
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, needs_simd, python

import ukernel as uk

pytestmark = [
    needs_simd,
    pytest.mark.medium,
    pytest.mark.skipif(sys.platform != "linux", reason="an exported library is for Linux"),
]
pytest.importorskip("ziglang")
OK, BAD_SIZES, BAD_INDEX, BAD_CPU, BAD_ARGUMENT = range(5)
MATRIX = uk.TensorInfo((None, None), "float32")


def integers(*shape):
    """Their products and sums are exact, so NumPy's are the right bits."""
    return np.random.default_rng(0).integers(-8, 8, shape).astype("float32")


@pytest.fixture(scope="module")
def product(exported):
    return exported(uk.matmul.configure(MATRIX, MATRIX))


def library_of(package):
    folder, name = Path(package.__file__).parent, package.__name__
    return folder / platform.machine() / f"lib{name}.so"


@pytest.mark.parametrize("threads", [1, 2, 7, 10**9])
def test_every_size_and_number_of_threads(product, threads):
    for m, k, n in (1, 1, 1), (3, 700, 2), (1, 300, 900), (257, 130, 65):
        a, b = integers(m, k), integers(k, n)
        assert_same(product.run(a, b, threads=threads), a @ b + 0, signed_zeros=False)


def test_other_layouts_and_lists(product):
    a, b = integers(6, 8), integers(8, 3)
    unaligned = np.frombuffer(b"\0" + a.tobytes(), "f4", offset=1).reshape(a.shape)
    for given in (
        np.asfortranarray(a),
        a.astype(">f4"),
        unaligned,
        a.tolist(),
        a.repeat(2, 1)[:, ::2],
    ):
        assert (product.run(given, b) == a @ b).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([integers(2, 3)], "takes 2 inputs"),
        ([integers(2, 3), integers(4, 2)], "does not take the shapes"),
        ([integers(0, 3), integers(3, 2)], "does not take the shapes"),
        ([integers(3), integers(3, 2)], r"input 0; given shape \(3,\)"),
        ([integers(2, 3), np.ones((3, 2))], "input 1; given float64"),
        ([integers(2, 3), "text"], "input 1; given <U4"),
    ],
)
def test_wrong_inputs(product, inputs, message):
    with pytest.raises(ValueError, match=message):
        product.run(*inputs)


def test_c_refuses_wrong_arguments_and_writes_only_where_it_may(product):
    library, name = ctypes.CDLL(library_of(product)), product.__name__
    a, b, size = integers(70, 300), integers(300, 50), ctypes.c_size_t()

    def plan(*shapes, threads=2):
        arrays = [(ctypes.c_int64 * 2)(*shape) for shape in shapes]
        return library[f"{name}_plan"](*arrays, threads, None, ctypes.byref(size))

    for shapes in [(-1, 3), (3, 2)], [(2**62, 4), (4, 1)], [(2**32, 1), (1, 2**32)]:
        assert plan(*shapes) == BAD_SIZES
    assert plan((1, 2**46), (2**46, 1)) == BAD_SIZES  # no overflow, but more than any process has
    assert plan(a.shape, b.shape, threads=0) == BAD_ARGUMENT
    assert plan(a.shape, b.shape) == OK and size.value
    memory = np.full(64 + 70 * 50 * 4 + 65 + size.value + 64, 0xEE, "uint8")
    out, workspace = memory[64 : 64 + 70 * 50 * 4], memory[-64 - size.value : -64]

    def run(shape=a.shape, out=out.ctypes.data, workspace=workspace.ctypes.data, less=0):
        inputs = [
            ctypes.c_void_p(a.ctypes.data),
            (ctypes.c_int64 * 2)(*shape),
            ctypes.c_void_p(b.ctypes.data),
            b.ctypes.shape,
        ]
        places = map(ctypes.c_void_p, (out, workspace))
        return library[f"{name}_run"](*inputs, 2, *places, ctypes.c_size_t(size.value - less))

    assert run(shape=(70, 299)) == BAD_SIZES
    faults = [{"less": 1}, {"workspace": 0}, {"workspace": out.ctypes.data}]
    faults += [{"out": x} for x in (0, out.ctypes.data + 1, a.ctypes.data)]
    assert [run(**fault) for fault in faults] == [BAD_ARGUMENT] * 6
    assert (memory == 0xEE).all()
    assert run() == OK and (out.view("f4") == (a @ b).ravel()).all()
    out[:] = workspace[:] = 0xEE
    assert (memory == 0xEE).all()


def test_callers_on_many_threads(product):
    def is_right(size):
        a = integers(size, 200)
        return (product.run(a, a.T, threads=2) == a @ a.T).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(100, 140)))


def test_workers_block_signals_and_start_again_after_a_fork(product):
    program = f"""
        import os, pathlib, re, signal, sys
        sys.path.append({str(Path(product.__file__).parents[1])!r})
        import numpy as np, {product.__name__} as product

        def workers():
            before, a = set(os.listdir("/proc/self/task")), np.ones((300, 300), "f4")
            assert (product.run(a, a, threads=3) == 300).all()
            return set(os.listdir("/proc/self/task")) - before

        started = workers()
        assert len(started) == 2 and not workers()
        for worker in started:
            status = pathlib.Path(f"/proc/self/task/{{worker}}/status").read_text()
            for mask in re.findall(r"SigBlk:\\s*(\\w+)", status):
                assert int(mask, 16) >> (signal.SIGINT - 1) & 1
        if not os.fork():
            os._exit(len(workers()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(program) == "2"


# A seccomp filter under which only a file can be mapped as code, and never writable.
_DENY_A_JIT = """
import ctypes, mmap, platform, struct
MMAP, MPROTECT = {"x86_64": (9, 10), "aarch64": (222, 226)}[platform.machine()]
LOAD, IF_EQUAL, IF_ANY, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, PROTECTION, FLAGS = 0, 32, 40
rules = [
    (LOAD, 0, 0, PROTECTION), (IF_ANY, 0, 7, mmap.PROT_EXEC),
    (LOAD, 0, 0, NUMBER), (IF_EQUAL, 6, 0, MPROTECT), (IF_EQUAL, 0, 4, MMAP),
    (LOAD, 0, 0, PROTECTION), (IF_ANY, 3, 0, mmap.PROT_WRITE),
    (LOAD, 0, 0, FLAGS), (IF_ANY, 1, 0, mmap.MAP_ANONYMOUS),
    (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x50001),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
assert prctl(38, ctypes.c_long(1), zero, zero, zero) == 0  # no new privileges
assert prctl(22, ctypes.c_long(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
try:
    mmap.mmap(-1, 4096, prot=mmap.PROT_WRITE | mmap.PROT_EXEC)
except PermissionError:
    print("denied")
"""


def test_with_only_numpy_from_a_read_only_folder_and_with_no_jit(product, tmp_path):
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / path.name).symlink_to(path)
    folder = Path(product.__file__).parent
    program = f"""{_DENY_A_JIT}
import importlib.util, sys
sys.path += {[str(tmp_path), str(folder.parent)]}
assert not any(map(importlib.util.find_spec, ["ukernel", "llvmlite"]))
import numpy as np, {product.__name__} as product
a = np.ones((200, 200), "f4")
print(product.run(a, a, threads=2).mean())
"""
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        command = [sys.executable, "-I", "-S", "-B", "-c", program]
        assert subprocess.check_output(command, text=True, env={}).split() == ["denied", "200.0"]
        assert {folder, *folder.rglob("*")} == set(modes)  # root could have written there
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


def test_numbers_several_outputs_and_a_table(exported):
    quant = uk.Quantization(0.05, 3)

    @uk.fuse
    def function(x, shift, scale):
        return x + shift, (x * scale).sum()

    row = uk.TensorInfo((None,), "int16")
    package = exported(function.configure(row, np.int16(1), np.float32(1)))
    x = np.arange(100, dtype="int16")
    shifted, total = package.run(x, -7, 0.5)
    assert_same(shifted, x - 7)
    assert type(total) is np.float32 and total == 2475
    for number in (40_000, 1.5):
        with pytest.raises(ValueError, match="wanted int16"):
            package.run(x, number, 0.5)

    chain = uk.fuse(lambda x: uk.tanh(uk.sigmoid(uk.dequantize(x))))
    kernel = chain.configure(uk.TensorInfo((None,), "int8", quant))
    codes = np.arange(-128, 128, dtype="int8")
    assert_same(exported(kernel).run(codes), kernel.run(codes))


@pytest.mark.slow
def test_exporting_again_replaces_the_weights(tmp_path):
    program = f"import sys; sys.path.append({str(tmp_path)!r}); import layer; "
    program += "print(layer.run([[1, 1]]).item())"
    for weight, targets in (1, ["avx2", "neon"]), (4, None):
        weights = np.full((1, 2), weight, "f4")
        kernel = uk.dense.configure(uk.TensorInfo((None, 2), "f4"), weights=weights)
        uk.export(kernel, tmp_path / "layer", targets)
        assert float(python(program)) == 2 * weight
    assert [x.parent.name for x in tmp_path.rglob("*.so")] == [platform.machine()]
