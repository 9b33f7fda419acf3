"""What a caller sees of an exported kernel: the C functions, and the Python package."""

import string
from dataclasses import dataclass
from typing import NamedTuple

from ukernel.core.tensor_info import TensorInfo

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "bool": "uint8_t",
    # These are passed as their bits, since few compilers have a type for them.
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
}

_HEADER = string.Template("""\
/* $name: a kernel that ukernel has exported, for the targets $targets.

$operands

   Arrays are in C order with no gaps, and aligned to their elements. A `?` is any size from 1 up.
   Any thread may call these functions at any time, with its own outputs and workspace. They
   allocate nothing, but for the workers that the first run on several threads starts. */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The stack that a call may use. */
#define ${NAME}_STACK_BYTES $stack

enum {
    ${NAME}_OK,
    /* The kernel does not take these sizes, or they overflow. Nothing was written. */
    ${NAME}_BAD_SIZES,
    /* An index in an input is out of range. The outputs are undefined. */
    ${NAME}_BAD_INDEX,
    /* This CPU has none of the targets. Nothing was written. */
    ${NAME}_BAD_CPU,
    /* An array is null or misaligned, memory to be written overlaps another argument, the workspace
       is too small, or `threads` is below 1. Nothing was written. */
    ${NAME}_BAD_ARGUMENT
};

/* The name of the target that runs on this CPU, or NULL if there is none. */
$target;

/* Stores the outputs' shapes and the workspace's size, for a run on such inputs and so many
   threads. Any of the places for them may be NULL. */
$plan;

/* Runs the kernel. The workspace's contents and alignment do not matter. */
$run;

#ifdef __cplusplus
}
#endif
#endif
""")

_DEFINITIONS = string.Template("""\
const int uk_inputs = $inputs, uk_outputs = $outputs;
const struct uk_operand uk_operands[] = {$operands};

#pragma GCC visibility push(default)
$target { return uk_target_name(); }

$plan {
    const int64_t *shapes[] = {$shapes};
    int64_t *output_shapes[] = {$output_shapes};
    return uk_sizes(shapes, threads, output_shapes, workspace_bytes);
}

$run {
    const int64_t *shapes[] = {$shapes};
    const void *arrays[] = {$arrays};
    return uk_call(arrays, shapes, threads, workspace, workspace_bytes);
}
#pragma GCC visibility pop
""")

_PACKAGE = string.Template('''\
"""$name: a kernel that ukernel has exported. It needs only NumPy.

`run(*inputs, threads=1)` returns its outputs, and `target` names the code that this CPU runs.

$operands
"""

from ._loader import LoadedKernel

_kernel = LoadedKernel(
    name="$name",
    targets=$targets,
    inputs=$inputs,
    outputs=$outputs,
    returns_scalars=$scalars,
)
run, target = _kernel.run, _kernel.target
''')


class _Parameter(NamedTuple):
    """An operand in C. An input with no axis is passed by value."""

    name: str
    info: TensorInfo

    @property
    def type(self) -> str:
        return _C_TYPES.get(self.info.dtype_name, f"{self.info.dtype_name}_t")

    @property
    def shape(self) -> str:
        return f"{self.name}_shape" if self.info.ndim else "NULL"

    def shape_parameter(self, qualifier: str = "") -> list[str]:
        return [f"{qualifier}int64_t {self.shape}[{self.info.ndim}]"] if self.info.ndim else []

    def as_an_input(self) -> list[str]:
        if not self.info.ndim:
            return [f"{self.type} {self.name}"]
        return [f"const {self.type} *{self.name}", *self.shape_parameter("const ")]


@dataclass(frozen=True)
class Interface:
    """An exported kernel's name and operands, and the names of its targets."""

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    returns_scalars: bool
    targets: tuple[str, ...]

    def header(self, stack_bytes: int) -> str:
        """The C header."""
        return _HEADER.substitute(
            self._prototypes(),
            name=self.name,
            NAME=self.name.upper(),
            targets=", ".join(self.targets),
            operands=self._listed_operands("   "),
            stack=stack_bytes,
        )

    def definitions(self) -> str:
        """The C source of the header's functions."""
        inputs, outputs = self._parameters()
        arrays = [x.name if x.info.ndim else f"&{x.name}" for x in inputs]
        operands = [f"{{{x.ndim}, {x.dtype.itemsize}}}" for x in (*self.inputs, *self.outputs)]
        return _DEFINITIONS.substitute(
            self._prototypes(),
            inputs=len(inputs),
            outputs=len(outputs),
            operands=", ".join(operands),
            shapes=", ".join([*(x.shape for x in inputs), "NULL"]),
            output_shapes=", ".join(x.shape for x in outputs),
            arrays=", ".join([*arrays, *(x.name for x in outputs)]),
        )

    def package(self) -> str:
        """The source of `__init__.py`."""
        return _PACKAGE.substitute(
            name=self.name,
            operands=self._listed_operands(""),
            targets=self.targets,
            inputs=[(x.dtype_name, x.shape) for x in self.inputs],
            outputs=[(x.dtype_name, x.shape) for x in self.outputs],
            scalars=self.returns_scalars,
        )

    def _parameters(self) -> tuple[list[_Parameter], list[_Parameter]]:
        return (
            [_Parameter(f"input{k}", info) for k, info in enumerate(self.inputs)],
            [_Parameter(f"output{k}", info) for k, info in enumerate(self.outputs)],
        )

    def _listed_operands(self, indent: str) -> str:
        inputs, outputs = self._parameters()
        return "\n".join(f"{indent}{x.name}: {x.info}" for x in (*inputs, *outputs))

    def _prototypes(self) -> dict[str, str]:
        inputs, outputs = self._parameters()
        plan = [
            *(shape for x in inputs for shape in x.shape_parameter("const ")),
            "int threads",
            *(shape for x in outputs for shape in x.shape_parameter()),
            "size_t *workspace_bytes",
        ]
        run = [
            *(parameter for x in inputs for parameter in x.as_an_input()),
            "int threads",
            *(f"{x.type} *{x.name}" for x in outputs),
            "void *workspace",
            "size_t workspace_bytes",
        ]
        separator = ",\n    "
        return {
            "target": f"const char *{self.name}_target(void)",
            "plan": f"int {self.name}_plan(\n    {separator.join(plan)})",
            "run": f"int {self.name}_run(\n    {separator.join(run)})",
        }
