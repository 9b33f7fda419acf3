"""One architecture's shared library: each target's tapes, the code that they call, and the link."""

import hashlib
import importlib.resources
import os
import string
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ukernel.codegen.jit import Program
from ukernel.codegen.targets import BASELINES, Target
from ukernel.core.errors import BackendError
from ukernel.core.sizes.nodes import Word
from ukernel.exporting.constants import CONSTANTS, Constants
from ukernel.exporting.interface import Interface
from ukernel.exporting.tapes import ExportedTape, LibrarySymbol
from ukernel.planning.launch import Callee
from ukernel.replay import pool, walker

_GLIBC = "2.17"
_C_SOURCES = importlib.resources.files("ukernel.exporting") / "c"

# A model's tapes have few distinct words, so the file has each once, and an index for each use.
# The addresses that are operands come first. An operand is doubled, which no relocation can do.
_TAPES = string.Template("""\
static const int64_t *unpack_$target(void) {
    static const int64_t distinct[] = {$distinct};
    static const $index_type indices[] = {$indices};
    static int64_t words[$length];
    for (size_t k = 0; k < $length; k++)
        words[k] = distinct[indices[k]] * (indices[k] < $addresses ? 2 : 1);
    return words;
}

static int has_$target(void) { return $features; }
""")


class SharedLibrary:
    """Add the targets, the best first, and then `link`. All its files are made in `folder`."""

    def __init__(self, arch: str, folder: Path) -> None:
        self.arch, self._folder = arch, folder
        folder.mkdir()
        self.constants = Constants(folder / "constants.bin")
        self._prefixes: dict[Program, str] = {}
        self._functions: dict[str, None] = {}
        self._tables: list[str] = []
        self._variants: list[str] = []

    def add(self, target: Target, tapes: Sequence[ExportedTape]) -> None:
        """Add a target's tapes, and compile what they call."""
        words, name = [word for tape in tapes for word in tape.words], target.name
        spelt = list(map(self._in_c, words))
        pairs = zip(spelt, words, strict=True)
        addresses = dict.fromkeys(text for text, word in pairs if _is_an_address_operand(word))
        indices = {text: k for k, text in enumerate(addresses | dict.fromkeys(spelt))}
        table = _TAPES.substitute(
            target=name,
            distinct=",".join(indices),
            index_type="uint16_t" if len(indices) <= 1 << 16 else "uint32_t",
            indices=",".join(str(indices[text]) for text in spelt),
            length=len(words),
            addresses=len(addresses),
            features=" && ".join(f"HAS_{feature}" for feature in target.features),
        )
        self._tables.append(table)
        self._variants.append(f'{{"{name}", has_{name}, unpack_{name}, {len(words)}}},')
        self.constants.release_arrays()

    def link(self, interface: Interface) -> Path:
        """Build the library, which shows only the functions of its header."""
        baseline, folder, name = BASELINES[self.arch], self._folder, interface.name
        self._compile(Program(*walker.functions(baseline), *pool.functions(baseline)), "uk_")
        self._compile(Program(*walker.functions(baseline, checks_overflow=True)), "uk_checked_")
        files = {source.name: source.read_text("utf-8") for source in _C_SOURCES.iterdir()}
        shown = "".join(f"{name}_{function}; " for function in ("target", "plan", "run"))
        files |= {
            "kernel.c": self._source(interface),
            "constants.s": self.constants.assembly(),
            "symbols.map": f"{{ global: {shown}local: *; }};\n",
        }
        for file, text in files.items():
            (folder / file).write_text(text, "utf-8")
        library = f"lib{name}.so"
        _zig_cc(
            folder,
            *("-target", f"{self.arch}-linux-gnu.{_GLIBC}", "-mcpu=baseline", "-O2", "-s"),
            *("-shared", "-fPIC", "-fvisibility=hidden", "-pthread", f"-Wl,-soname,{library}"),
            # Workers never end, so their code must stay.
            *("-Wl,-z,nodelete", "-Wl,-z,defs", "-Wl,--version-script=symbols.map"),
            *sorted(x.name for x in folder.iterdir() if x.suffix in (".c", ".s", ".o")),
            *("-o", library),
        )
        return folder / library

    def _source(self, interface: Interface) -> str:
        lines = [
            '#include "engine.h"',
            '#include "cpu_features.h"',
            f"extern const char {CONSTANTS}[];",
            *(f"void {function}(void);" for function in ("uk_share", *self._functions)),
            *self._tables,
            f"const struct uk_variant uk_variants[] = {{{' '.join(self._variants)} {{0}}}};",
            interface.definitions(),
        ]
        return "\n".join(lines)

    def _in_c(self, word: Word) -> str:
        if isinstance(word, int):
            return f"{word:d}"
        if isinstance(word, LibrarySymbol):
            return f"(int64_t){word.name}"
        assert isinstance(word, Callee)
        program = word.program.built()
        if program not in self._prefixes:
            # A name that follows from the code lets the cache on disk serve the next export.
            digest = hashlib.sha256(f"{program.target.name} {program.ir}".encode()).hexdigest()
            self._compile(program, f"uk_{digest[:24]}_")
        function = self._prefixes[program] + (word.name or program.names[0])
        self._functions[function] = None
        return f"(int64_t){function}"

    def _compile(self, program: Program, prefix: str) -> None:
        self._prefixes[program] = prefix
        (self._folder / f"{prefix}.o").write_bytes(program.object_for_linux(prefix))


def _is_an_address_operand(word: Word) -> bool:
    return word.is_operand if isinstance(word, LibrarySymbol) else not isinstance(word, int)


def _zig_cc(folder: Path, *arguments: str) -> None:
    # Zig's cache would not notice that the weights have changed, so each build has its own.
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "ziglang", "cc", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    if done.returncode:
        raise BackendError(
            f"Zig could not link the library: {done.stderr.decode(errors='replace')}"
        )
