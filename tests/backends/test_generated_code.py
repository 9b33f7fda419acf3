"""What LLVM makes of every vector implementation, on every target. Any machine compiles them."""

import functools
import re

import numpy as np
import pytest

import ukernel as uk
from ukernel.codegen.control import counting
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import pointer_parameters
from ukernel.codegen.targets import (
    AVX2,
    AVX512,
    AVX512_VBMI,
    AVX512_VNNI,
    NEON,
    NEON_DOT,
    NEON_FP16,
    NEON_I8MM,
    TARGETS,
)
from ukernel.codegen.values import intrinsic
from ukernel.planning.copy_kernels import shuffle_bytes
from ukernel.testing import subjects

pytest.importorskip("llvmlite")

# A label, and the code up to a branch back to it.
LOOP = re.compile(r"^(\.?LBB\w+):.*\n((?:(?:\t.*|\.?LBB\w+:.*)\n)*?\t[jbct].*\s\1\n)", re.MULTILINE)
# A call, or a jump to anything but a label of the same function.
CALL = re.compile(r"^\t(?:call\w*|bl|blr|br|(?:jmp\w*|b)(?=\s+(?!\.?LBB)))\s.*", re.MULTILINE)
# The one call that is allowed, which Windows needs for a frame over 4 KB.
STACK_PROBE = re.compile(r"\$__chkstk, %r11\n\tcallq\t\*%r11|\tbl\t__chkstk")
# NEON names the lanes of a whole register, or the register as q. The second is what loads do.
# The packer's kernels that may go element by element.
SCALAR_COPY = re.compile(r"^_?(list_offsets|copy_runs):", re.MULTILINE)
FULL_REGISTER = {16: r"\bv\d+\.(16b|8h|4s|2d)\b|\bq\d+\b", 32: r"%ymm", 64: r"%zmm"}
HALF_ARITHMETIC = re.compile(r"\tf(?!cvt|mov)\w+\t(v\d+\.[48]h|h\d+)\b")

assembly = functools.cache(Program.assembly)


@functools.cache
def simd_subjects():
    return subjects(backend="simd")


@functools.cache
def programs_by_implementation(target):
    """Each of the target's implementations, with the programs that its cases need."""
    board = uk.Cpu(target.arch, frozenset(target.features))

    @functools.cache
    def problems(operator, *cases):
        return [operator.problem(*case.inputs, cpu=board, **case.keywords) for case in cases]

    return {
        s.implementation.name: {
            program
            for problem in filter(s.implementation.when, problems(s.operator, *s.cases))
            for program in s.implementation.prepare.programs(problem)
        }
        for s in simd_subjects()
        if s.implementation.prepare.target is target
    }


def loops(target, stem):
    """The code of the innermost loops of one implementation."""
    programs = programs_by_implementation(target)[f"{target.name}_{stem}"]
    return "".join(loop for program in programs for loop in innermost_loops(assembly(program)))


def innermost_loops(text):
    found = [m for at in re.finditer(r"^\.?LBB", text, re.M) if (m := LOOP.match(text, at.start()))]
    return [
        loop[2]
        for loop in found
        if not any(loop.start() < other.start() and other.end() <= loop.end() for other in found)
    ]


def stems(target):
    names = (
        s.implementation.name for s in simd_subjects() if s.implementation.prepare.target is target
    )
    return {name.removeprefix(f"{target.name}_") for name in names}


def test_every_vector_implementation_exists_for_neon_avx2_and_avx512():
    everything = set().union(*map(stems, TARGETS))
    assert {"f32_exp", "f16_add", "i16_arange", "f32_cast", "fused"} <= everything
    assert stems(NEON) == stems(AVX2) == stems(AVX512) == everything


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.slow
def test_every_implementation_compiles_to_a_vector_loop_with_no_calls(target):
    faults = []
    for name, programs in programs_by_implementation(target).items():
        assert programs or "bf16" in name, f"no case reaches {name}"  # ml_dtypes is optional
        texts = list(map(assembly, programs))
        for text in texts:
            calls = CALL.findall(STACK_PROBE.sub("", text))
            faults += [f"{name} calls a helper: {call}" for call in calls]
        # Tables of wide entries are read lane by lane, into the lanes of a register.
        # A block of channels may be narrower than a register.
        narrow = r"|%[xy]mm" if name.endswith(("_lut", "pack_channels")) else ""
        register = re.compile(FULL_REGISTER[target.width] + narrow)
        own = [text for text in texts if not SCALAR_COPY.search(text)]
        vectorised = [any(map(register.search, innermost_loops(text))) for text in own]
        # Implementations on images also have programs for fewer channels than fill a register.
        if not (any if "2d" in name else all)(vectorised):
            faults.append(f"{name} has no loop on vector registers")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("target", [AVX2, NEON], ids=lambda target: target.name)
def test_a_helper_and_a_scalar_loop_would_be_noticed(target):
    fn = Function(target, "sines", "ptr", "ptr")
    x, sizes = pointer_parameters(fn, 2)
    for i in counting(sizes.word()):
        (x + i * 4).store(intrinsic("sin", (x + i * 4).load("float32")))
    text = Program(fn).assembly()
    assert "sinf" in text and CALL.search(text)  # Windows calls through a register
    (loop,) = innermost_loops(text)
    assert not re.search(FULL_REGISTER[target.width], loop)


# abs clears a bit, which takes no arithmetic.
@pytest.mark.parametrize("stem", sorted(stems(NEON_FP16) - {"f16_abs"}))
def test_neonfp16_implementations_compute_in_half_precision(stem):
    code = loops(NEON_FP16, stem)
    assert HALF_ARITHMETIC.search(code)
    assert stem == "fused" or "fcvt" not in code  # the sample chain ends with a cast


@pytest.mark.slow
def test_neon_implementations_have_no_half_arithmetic_which_a_cortex_a53_lacks():
    for name, programs in programs_by_implementation(NEON).items():
        assert not any(HALF_ARITHMETIC.search(assembly(program)) for program in programs), name


@pytest.mark.parametrize(
    ("target", "stem", "instructions"),
    [
        (NEON, "qi8_sigmoid_lut", "tbx"),
        (NEON, "i16_add", "sqadd"),
        (NEON, "u8_subtract", "uqsub"),
        (NEON, "i16_multiply", "smull sqxtn"),
        (NEON, "i32_cast", "sqxtn sqxtun"),
        (NEON, "f32_quantize", "fcvtns sqxtn"),
        (NEON, "qi8_add_folded", "fmla fcvtns sqxtn"),
        (NEON, "f16_add", "fcvtl fcvtn"),
        (AVX2, "qi8_sigmoid_lut", "vpshufb"),
        (AVX2, "i16_add", "vpaddsw"),
        (AVX2, "f32_quantize", "vcvtps2dq vpackssdw"),
        (AVX2, "f16_add", "vcvtph2ps vcvtps2ph"),
        (AVX512, "f32_exp", "vscalefps"),
        (AVX512_VBMI, "qi8_sigmoid_lut", "vperm[it]2b"),
        (NEON, "int8_matmul", "smlal"),
        (NEON_DOT, "int8_matmul", "sdot"),
        (NEON_I8MM, "int8_matmul", "smmla"),
        (AVX2, "int8_matmul", "vpmaddwd"),
        (AVX512_VNNI, "int8_matmul", "vpdpbusd"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.medium
def test_implementations_use_their_targets_own_instructions(target, stem, instructions):
    code = loops(target, stem)
    assert [name for name in instructions.split() if not re.search(rf"\t{name}\b", code)] == []


@pytest.mark.parametrize("target", [AVX512_VNNI, NEON_DOT], ids=lambda target: target.name)
def test_a_products_sums_stay_in_their_registers(target):
    quant, cpu = uk.Quantization(0.1), uk.Cpu(target.arch, frozenset(target.features))
    x, out = (uk.TensorInfo((50, n), "int8", quant) for n in (2048, 128))
    weights = np.ones((128, 2048), np.int8)
    problem = uk.dense.problem(x, weights=weights, weights_quant=quant, out=out, cpu=cpu)
    by_name = {each.name: each for each in uk.dense.implementations()}
    implementation = by_name[f"{target.name}_int8_dense"]
    found = innermost_loops(assembly(implementation.prepare.programs(problem)[-1]))
    count = 80 if target is NEON_DOT else 24
    (loop,) = (loop for loop in found if len(re.findall(r"\t(vpdpbusd|sdot)\t", loop)) == count)
    assert not re.search(r"%r[sb]p|\[sp|vmov\w+\t%zmm\d+, %zmm|\tmov\tv", loop)


def test_neon_shuffles_strided_data_with_tbl():
    assert re.search(r"\ttbl\b", shuffle_bytes(NEON).assembly())


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_kernel_shows_its_assembly(target):
    if not target.runs_on(uk.host_cpu()):
        pytest.skip(f"this CPU cannot run {target.name}")
    subject = next(s for s in simd_subjects() if s.implementation.prepare.target is target)
    operator, name = subject.operator, subject.implementation.name
    case = next(c for c in subject.cases if operator.validate(*c.inputs, kernel=name, **c.keywords))
    text = operator.configure(*case.inputs, kernel=name, **case.keywords).assembly()
    assert any(assembly(program) in text for program in programs_by_implementation(target)[name])


def test_a_kernel_that_is_not_generated_has_no_assembly():
    kernel = uk.exp.configure(np.ones(3, np.float32), kernel="reference")
    with pytest.raises(uk.BackendError, match="not generated code"):
        kernel.assembly()


def test_code_for_another_architecture_refuses_to_load():
    foreign = AVX2 if uk.host_cpu().arch == NEON.arch else NEON
    with pytest.raises(uk.BackendError, match=f"cannot run {foreign.name}"):
        shuffle_bytes(foreign).address()
