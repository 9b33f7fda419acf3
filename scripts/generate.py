"""Rewrites what derives from the registry: the operators' type stub, and their table in the docs.

    python scripts/generate.py

Run it after adding an operator or a kernel. A test fails until then.
"""

import inspect
import re
from pathlib import Path

import ukernel as uk
from ukernel.codegen.targets import TARGETS
from ukernel.core.dtypes import ALL, short_name

ROOT = Path(__file__).parents[1]
STUB = ROOT / "src" / "ukernel" / "ops" / "__init__.pyi"
PAGE = ROOT / "docs" / "operators.md"

STUB_HEAD = """\
# Written by scripts/generate.py, so that editors can show each operator's own parameters.
# ruff: noqa: E501
# fmt: off
# mypy: disable-error-code="override"
from typing import Any

from ukernel.core.cpu import Cpu as _Cpu
from ukernel.core.errors import Status as _Status
from ukernel.core.quantization import Quantization as _Quantization
from ukernel.registry.selection import Explanation as _Explanation
from ukernel.runtime.kernel import Kernel as _Kernel
from ukernel.runtime.operator import Operator as _Operator
"""
METHODS = {
    "__call__": ("", "Any"),
    "validate": ("", "_Status"),
    "configure": ("", "_Kernel"),
    "explain": (", cpu: _Cpu | None = None", "_Explanation"),
}

GROUPS = {
    "floats": "f16 bf16 f32 f64",
    "integers": "i8 u8 i16 u16 i32 u32 i64 u64",
    "8- to 32-bit integers": "i8 u8 i16 u16 i32 u32",
    "quantized": "qi8 qu8 qi16",
    "complex": "c64 c128",
    "bool": "bool",
    "qu16": "qu16",
}
ORDER = " ".join(GROUPS.values()).split()


def operators():
    return [getattr(uk, name) for name in sorted(uk.ops.__all__)]


def stub():
    lines = [STUB_HEAD]
    for op in operators():
        declared = str(op.signature.python.replace(return_annotation=inspect.Signature.empty))
        arguments = re.sub(r"[\w.]*\.(?=Quantization)", "_", declared[1:-1]).replace("'", '"')
        arguments += "" if "*" in arguments else ", *"
        summary = inspect.getdoc(op.__wrapped__).splitlines()[0]
        lines += [f"class _{op.name}(_Operator[..., Any]):", f'    """{summary}"""']
        lines += [
            f"    def {method}(self, {arguments}, out: Any = None, kernel: str | None = None{more})"
            f" -> {returns}: ..."
            for method, (more, returns) in METHODS.items()
        ]
        lines += [f"{op.name}: _{op.name}", ""]
    names = ", ".join(f'"{op.name}"' for op in operators())
    return "\n".join([*lines, f"__all__ = [{names}]", ""])


def listed(labels):
    names = []
    for group, members in GROUPS.items():
        if labels >= set(members.split()):
            names, labels = [*names, group], labels - set(members.split())
    first = {group: members.split()[0] for group, members in GROUPS.items()}
    return ", ".join(sorted([*names, *labels], key=lambda n: ORDER.index(first.get(n, n)))) or "–"


def cases(op):
    """An operator's cases. One with a signature has few, so its first is tried in every dtype."""
    first, *_ = own = list(op.definition.cases())
    for name in ALL if op.definition.cores and op.definition.cores.signature else ():
        inputs = [uk.TensorInfo(x.shape, name) for x in first.inputs]
        if op.validate(*inputs, **first.keywords):
            own.append(uk.Case(*inputs, **first.keywords))
    return own


def table():
    """For each operator, the input dtypes that each kind of kernel takes."""
    everything = {t.arch: frozenset(f for u in TARGETS for f in u.features) for t in TARGETS}
    general = [target.name for target in TARGETS if not target.capabilities]
    special = [target.name for target in TARGETS if target.capabilities]
    lines = [["Operator", "Takes", ", ".join(general), *special, "portable"]]
    lines.append(["---"] * len(lines[0]))
    alike = {}
    for op in operators():
        takes = {kind: set() for kind in ("reference", "portable", *general, *special)}
        for case in cases(op):
            for arch, features in everything.items():
                problem = op.problem(*case.inputs, cpu=uk.Cpu(arch, features), **case.keywords)
                first = problem.operands[0]
                for kernel in filter(lambda kernel: kernel.when(problem), op.implementations()):
                    kind = (
                        kernel.prepare.target.name if kernel.backend == "simd" else kernel.backend
                    )
                    takes.get(kind, set()).add(
                        "q" * bool(first.quant) + short_name(first.dtype_name)
                    )
        (vector,) = {listed(takes[name]) for name in general}  # the targets must not differ
        others = [listed(takes[kind]) for kind in (*special, "portable")]
        alike.setdefault((listed(takes["reference"]), vector, *others), []).append(f"`{op.name}`")
    lines += [[", ".join(names), *cells] for cells, names in alike.items()]
    headings = {}  # targets that have the same kernels share a column
    for heading, *cells in zip(*lines, strict=True):
        headings.setdefault(tuple(cells), []).append(heading)
    columns = [[", ".join(names), *cells] for cells, names in headings.items()]
    lines = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page():
    text = PAGE.read_text("utf-8")
    return re.sub(r"^\| Operator \| Takes .*?(?=\n\n|\n\Z)", table(), text, flags=re.M | re.S)


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
    PAGE.write_text(page(), "utf-8")
