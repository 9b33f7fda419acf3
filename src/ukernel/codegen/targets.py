"""The instruction sets that code is generated for. A new target is one entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import bits


class Intrinsic(NamedTuple):
    """One instruction on registers of `width` bytes, with any constant last operands."""

    name: str
    width: int
    trailing: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Target:
    """An instruction set for which vector kernels are compiled.

    Args:
        name: What the names of its implementations start with.
        arch: `"x86_64"` or `"aarch64"`.
        features: The CPU features that it needs, which may include some from `uk.define_feature`.
            They give both a kernel's selector and the compiler's flags.
        width: The bytes in a vector register.
        registers: The number of vector registers.
        intrinsics: Its own instructions by name, as `Intrinsic`s. They never change a result.
        masked: The sizes of the elements that it can load and store under a mask.
        tiles: For each kind of product, the rows of a tile of sums, and the registers in a row.
        capabilities: What it adds to a target that it extends. It gets only the kernels whose
            `capabilities=` include them all.
        llvm_features: What LLVM must be told besides the built-in features, such as `"sve"`.
        attributes: Attributes for its functions, such as `"vscale_range(2,2)"`.
    """

    name: str
    arch: str
    features: tuple[str, ...]
    width: int
    registers: int
    intrinsics: Mapping[str, Intrinsic] = field(default_factory=dict)
    masked: tuple[int, ...] = ()
    tiles: Mapping[str, tuple[int, int]] = field(default_factory=lambda: {"float32": (6, 2)})
    capabilities: frozenset[str] = frozenset()
    llvm_features: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()

    def lanes(self, dtype: str) -> int:
        """How many elements of this dtype a register holds."""
        return 8 * self.width // bits(dtype)

    def runs_on(self, cpu: Cpu) -> bool:
        """Whether `cpu` can execute this target's code."""
        return self.arch == cpu.arch and all(map(cpu.has, self.features))

    def extended(self, name: str, feature: str, capability: str, **more: Intrinsic) -> "Target":
        """This target with one more feature."""
        return replace(
            self,
            name=name,
            features=(*self.features, feature),
            intrinsics={**self.intrinsics, **more},
            capabilities=self.capabilities | {capability},
        )


HALF_ARITHMETIC = "half arithmetic"
BYTE_TABLES = "byte tables"
BYTE_DOT_PRODUCTS = "byte dot products"
BYTE_MATRICES = "byte matrices"

_UNMASKED = ("i16 -1", "i32 4")  # all lanes, and the current rounding mode
_ALL_FLOAT32 = ("<16 x float> zeroinitializer", *_UNMASKED)
_ALL_FLOAT64 = ("<8 x double> zeroinitializer", "i8 -1", "i32 4")
_NEAR_ONE = "i32 15"  # a mantissa from 3/4 to 3/2, or NaN for a negative number
_FCVTNS = Intrinsic("llvm.aarch64.neon.fcvtns.v4i32.v4f32", 16)  # saturates; NaN gives 0

AVX2 = Target(
    "avx2",
    "x86_64",
    ("avx2", "fma", "f16c"),
    32,
    16,
    {
        "nearest": Intrinsic("llvm.x86.avx.cvt.ps2dq.256", 32),
        "pack to int16": Intrinsic("llvm.x86.avx2.packssdw", 32),
        "pack to int8": Intrinsic("llvm.x86.avx2.packsswb", 32),
        "pack to uint8": Intrinsic("llvm.x86.avx2.packuswb", 32),
        "lookup16": Intrinsic("llvm.x86.avx2.pshuf.b", 32),
        "dot pairs": Intrinsic("llvm.x86.avx2.pmadd.wd", 32),
        "dot byte pairs": Intrinsic("llvm.x86.avx2.pmadd.ub.sw", 32),
        "shuffle": Intrinsic("llvm.x86.ssse3.pshuf.b.128", 16),
        "stream fence": Intrinsic("llvm.x86.sse.sfence", 0),
    },
    masked=(4, 8),
)

AVX_VNNI = AVX2.extended(
    "avxvnni",
    "avxvnni",
    BYTE_DOT_PRODUCTS,
    dot_uint8=Intrinsic("llvm.x86.avx512.vpdpbusd.256", 32),
)

AVX512 = Target(
    "avx512",
    "x86_64",
    ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    64,
    32,
    {
        "nearest": Intrinsic(
            "llvm.x86.avx512.mask.cvtps2dq.512", 64, ("<16 x i32> zeroinitializer", *_UNMASKED)
        ),
        "scale float32": Intrinsic("llvm.x86.avx512.mask.scalef.ps.512", 64, _ALL_FLOAT32),
        "scale float64": Intrinsic("llvm.x86.avx512.mask.scalef.pd.512", 64, _ALL_FLOAT64),
        "exponent float32": Intrinsic("llvm.x86.avx512.mask.getexp.ps.512", 64, _ALL_FLOAT32),
        "exponent float64": Intrinsic("llvm.x86.avx512.mask.getexp.pd.512", 64, _ALL_FLOAT64),
        "mantissa float32": Intrinsic(
            "llvm.x86.avx512.mask.getmant.ps.512", 64, (_NEAR_ONE, *_ALL_FLOAT32)
        ),
        "mantissa float64": Intrinsic(
            "llvm.x86.avx512.mask.getmant.pd.512", 64, (_NEAR_ONE, *_ALL_FLOAT64)
        ),
        "pack to int16": Intrinsic("llvm.x86.avx512.packssdw.512", 64),
        "pack to int8": Intrinsic("llvm.x86.avx512.packsswb.512", 64),
        "pack to uint8": Intrinsic("llvm.x86.avx512.packuswb.512", 64),
        "lookup16": Intrinsic("llvm.x86.avx512.pshuf.b.512", 64),
        "lookup16 floats": Intrinsic("llvm.x86.avx512.permvar.sf.512", 64),
        "dot pairs": Intrinsic("llvm.x86.avx512.pmaddw.d.512", 64),
        "dot byte pairs": Intrinsic("llvm.x86.avx512.pmaddubs.w.512", 64),
        "lookup64 words": Intrinsic("llvm.x86.avx512.vpermi2var.hi.512", 64),
        "stream fence": AVX2.intrinsics["stream fence"],
        "shuffle": AVX2.intrinsics["shuffle"],
    },
    masked=(1, 2, 4, 8),
    tiles={"float32": (6, 4)},
)

AVX512_VBMI = AVX512.extended(
    "avx512vbmi",
    "avx512vbmi",
    BYTE_TABLES,
    lookup128=Intrinsic("llvm.x86.avx512.vpermi2var.qi.512", 64),
    shuffle=Intrinsic("llvm.x86.avx512.permvar.qi.512", 64),
)

AVX512_VNNI = AVX512.extended(
    "avx512vnni",
    "avx512vnni",
    BYTE_DOT_PRODUCTS,
    dot_uint8=Intrinsic("llvm.x86.avx512.vpdpbusd.512", 64),
)

NEON = Target(
    "neon",
    "aarch64",
    ("neon",),
    16,
    32,
    {
        "nearest": _FCVTNS,
        "saturating_nearest": _FCVTNS,
        "lookup64": Intrinsic("llvm.aarch64.neon.tbx4.v16i8", 16),
        "shuffle": Intrinsic("llvm.aarch64.neon.tbl1.v16i8", 16),
    },
    tiles={"float32": (5, 4)},
)

NEON_FP16 = NEON.extended("neonfp16", "fp16", HALF_ARITHMETIC)

NEON_DOT = NEON.extended(
    "neondot",
    "dotprod",
    BYTE_DOT_PRODUCTS,
    dot_int8=Intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", 16),
)

NEON_I8MM = replace(
    NEON.extended(
        "neoni8mm",
        "i8mm",
        BYTE_MATRICES,
        matrix_int8=Intrinsic("llvm.aarch64.neon.smmla.v4i32.v16i8", 16),
    ),
    tiles={**NEON.tiles, "int32": (8, 2)},
)

# Best first. Those with capabilities lead, so that a general kernel never hides a specialised one.
# `outside_targets.py` adds those of plugins.
TARGETS = [
    *(AVX512_VBMI, AVX512_VNNI, AVX_VNNI, AVX512, AVX2),
    *(NEON_FP16, NEON_I8MM, NEON_DOT, NEON),
]

# For the code around kernels, which has to run on any CPU of its architecture.
BASELINES = {arch: Target(arch, arch, (), 16, 16) for arch in ("x86_64", "aarch64")}


def best_target(cpu: Cpu) -> Target:
    """The first target that `cpu` can run, or else its architecture's baseline."""
    return next((target for target in TARGETS if target.runs_on(cpu)), BASELINES[cpu.arch])
