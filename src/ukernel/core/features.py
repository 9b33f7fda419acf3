"""The names of CPU features, and what each builds on. A new one is a word in a table here."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ukernel.core.errors import ValidationError, unknown

# For each family, the features that need those in the key. Each comes after all that it needs.
_X86 = {
    "": """
        cmov cx8 cx16 mmx mmxext 3dnow 3dnowext 3dnowprefetch fxsr sse sse2 lahf_lm movbe popcnt
        abm bmi1 bmi2 tbm adx rdrand rdseed rdtscp rdpid rdpru fsgsbase erms fsrm xsave xsaveopt
        xsavec xsaves xgetbv1 clflush clflushopt clwb clzero cldemote movdiri movdir64b enqcmd
        serialize waitpkg monitor mwaitx hle rtm tsxldtrk mpx pku lwp apx amx_tile
    """,
    "sse2": "sse3 ssse3 sse4_1 sse4a aes pclmulqdq sha_ni gfni",
    "sse4_1": "sse4_2 avx",
    "avx": "f16c fma fma4 xop avx2 vaes vpclmulqdq",
    "avx2": "avxvnni avxvnniint8 avxvnniint16 avxifma avxneconvert",
    "avx2 fma f16c": "avx512f",
    "avx512f": """
        avx512bw avx512dq avx512vl avx512cd avx512er avx512pf avx512ifma avx512vnni
        avx512vpopcntdq avx5124vnniw avx5124fmaps avx512vp2intersect
    """,
    "avx512bw": "avx512vbmi avx512vbmi2 avx512bitalg avx512bf16 avx512fp16 avx10_1",
    "avx10_1": "avx10_2",
    "amx_tile": "amx_int8 amx_bf16 amx_fp16 amx_fp8 amx_complex",
}
_ARM = {
    "": "neon crc32 half thumb thumbee edsp vfp vfpv3 vfpv3d16 vfpv4 vfpd32 idiva idivt iwmmxt",
    "neon": "fp16 dotprod aes pmull sha1 sha2 fphp asimdfhm asimdbf16",
}
_AARCH64 = {
    "": """
        fp neon crc32 atomics lse128 uscat lrcpc ilrcpc lrcpc3 dcpop dcpodp flagm flagm2 dit ssbs sb
        paca pacg dgh rng bti mte mte3 ecv wfxt cssc rprfm mops hbc poe gcs cmpbr ls64
    """,
    "neon": """
        fp16 dotprod i8mm bf16 fphp asimdfhm asimdrdm jscvt fcma frint afp rpres aes pmull sha1
        sha2 sha3 sha512 sm3 sm4 fpmr lut faminmax fprcvt lsfe f8cvt f8fma f8dp2 f8dp4 f8e4m3 f8e5m2
        f8mm4 f8mm8 sme
    """,
    "bf16": "ebf16",
    "fp16": "sve",
    "sve": "sve2 svei8mm svef16mm svef32mm svef64mm svebf16 sveebf16",
    "sve2": """
        sve2p1 sve2p2 sveaes sveaes2 svepmull svebitperm svesha3 svesm4 sveb16b16 svebfscale
        sveeltperm
    """,
    "sme": """
        sme2 smefa64 smei16i64 smef64f64 smei8i32 smef16f32 smeb16f32 smef32f32 smei16i32
        smebi32i32 smeb16b16 smef16f16 smelutv2 smef8f16 smef8f32 smesf8fma smesf8dp2 smesf8dp4
        smesbitperm smeaes smesfexpa smestmop smesmop4
    """,
    "sme2": "sme2p1 sme2p2",
}
_RISCV = {
    "": """
        rvi rvm rva rvf rvd rvq rvc rvb rvh rvv zicsr zifencei zicntr zihpm zicond zicbom zicbop
        zicboz ziccrse zihintntl zihintpause zimop zaamo zalrsc zabha zacas zawrs zfa zfh zfhmin
        zfbfmin zca zcb zcd zcf zcmop zba zbb zbc zbs zbkb zbkc zbkx zk zkn zknd zkne zknh zkr zks
        zksed zksh zkt ztso zve32x zve32f zve64x zve64f zve64d zvbb zvbc zvfh zvfhmin zvfbfmin
        zvfbfwma zvkb zvkg zvkn zvknc zvkned zvkng zvknha zvknhb zvks zvksc zvksed zvksg zvksh zvkt
    """,
}
_POWER = {
    "": "altivec dfp htm isel darn arch_2_05 arch_2_06 arch_2_07 arch_3_00 arch_3_1",
    "altivec": "vsx vcrypto",
    "vsx": "ieee128 mma",
}
_FAMILIES = {
    ("x86_64", "x86"): _X86,
    ("aarch64",): _AARCH64,
    ("arm",): _ARM,
    ("riscv64", "riscv32"): _RISCV,
    ("ppc64le", "ppc64", "ppc"): _POWER,
}

#: For each architecture, its features and what each needs.
FEATURES = {
    arch: {name: tuple(needs.split()) for needs, names in table.items() for name in names.split()}
    for architectures, table in _FAMILIES.items()
    for arch in architectures
}

#: Those that Linux leaves out of /proc/cpuinfo, even on a CPU that has them.
HIDDEN_BY_LINUX = frozenset(
    {"avxvnniint8", "avxvnniint16", "avxifma", "avxneconvert", "avx10_1", "avx10_2", "apx"}
    | {"amx_fp16", "amx_fp8", "amx_complex"}
)

#: The features on which all the vector features of their architectures build.
VECTOR_UNITS = frozenset({"sse2", "amx_tile", "neon", "rvv", "altivec"})

#: Each architecture's levels, lowest first, with the features that each adds.
LEVELS = {
    "x86_64": {
        "x86-64": "sse2",
        "x86-64-v2": "cx16 lahf_lm popcnt sse3 ssse3 sse4_1 sse4_2",
        "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
        "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
    },
    "aarch64": {
        "armv8-a": "neon",
        "armv8.1-a": "atomics asimdrdm",
        "armv8.2-a": "dcpop",
        "armv8.3-a": "lrcpc jscvt fcma",
        "armv8.4-a": "dotprod ilrcpc flagm",
        "armv8.5-a": "frint flagm2 sb",
        "armv8.6-a": "i8mm bf16",
    },
}

# Other spellings. Besides these, case, underscores and hyphens make no difference.
_ALIASES = {
    "sse3": "pni",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "avx": "avx1.0",
    "avx10_1": "avx10 avx10.1 avx10.1512",
    "avx10_2": "avx10.2 avx10.2512",
    "apx": "apxf egpr",
    "fma": "fma3",
    "abm": "lzcnt",
    "bmi1": "bmi",
    "aes": "aesni",
    "pclmulqdq": "pclmul",
    "sha_ni": "sha",
    "rdrand": "rdrnd",
    "lahf_lm": "lahf sahf",
    "neon": "asimd",
    "fp16": "asimdhp fullfp16",
    "dotprod": "asimddp",
    "asimdfhm": "fhm fp16fml",
    "asimdrdm": "rdm",
    "atomics": "lse",
    "crc32": "crc",
    "lrcpc": "rcpc",
    "arch_2_07": "vsx2 power8",
    "arch_3_00": "vsx3 power9",
    "arch_3_1": "vsx4 power10",
    **{f"rv{letter}": letter for letter in "imafdqcbhv"},
}


class DefinedFeature(NamedTuple):
    """A feature that `uk.define_feature` has added."""

    detect: Callable[[], object]
    needs: tuple[str, ...]


DEFINED: dict[str, DefinedFeature] = {}


def _normalised(spelling: str) -> str:
    return re.sub("[-_]", "", spelling.lower())


_BUILT_IN = {name for table in FEATURES.values() for name in table}
_SPELLINGS = {name.replace("_", ""): name for name in _BUILT_IN}
_SPELLINGS |= {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


def standard_name(spelling: str) -> str | None:
    """The name of the feature that is spelt so; `None` if there is none."""
    wanted = _normalised(spelling)
    defined = (name for name in DEFINED if _normalised(name) == wanted)
    return _SPELLINGS.get(wanted) or next(defined, None)


def feature_name(spelling: str, error: type[ValueError] = ValidationError) -> str:
    """The standard name of a feature that a user has written."""
    if isinstance(spelling, str) and (name := standard_name(spelling)):
        return name
    way_out = "uk.define_feature can add one"
    raise error(unknown("CPU feature", spelling, [*_BUILT_IN, *DEFINED], way_out))


def needs_on(arch: str) -> dict[str, tuple[str, ...]]:
    """The features that can exist on an architecture, the defined ones last, with their needs."""
    needs = dict(FEATURES.get(arch, {}))
    for name, defined in list(DEFINED.items()):
        if all(need in needs for need in defined.needs):
            needs[name] = defined.needs
    return needs


def prerequisites(arch: str, feature: str) -> set[str]:
    """All the features that this one needs on an architecture, directly or through others."""
    needs = needs_on(arch)[feature]
    return set(needs).union(*(prerequisites(arch, need) for need in needs))
