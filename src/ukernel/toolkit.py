"""What a backend needs to know about dtypes, and about the built-in operators' parameters.

Tuples of dtypes' names:

- `FLOATS` and `INTEGERS`; `NARROW_FLOATS` and `NARROW_INTEGERS`, which have up to 32 bits.
- `HALF_FLOATS`, which have 16 bits, and `BYTES`, which have 8.
- `REAL`: all but the complex dtypes.
- `QUANTIZED`: those of quantized arithmetic. `CODES`: all that can be dequantized.

Selectors:

- `PER_TENSOR`: each quantized tensor has one scale. `BY_BLOCK`: it has one for each block.
- `WIDE_NUMBERS`: an input is a Python number that the integers beside it cannot hold.
- `SUITS_WINOGRAD`: the problems of `conv2d` that may have Winograd's bound on their error.
- `ELEMENTWISE`, `HAS_BODIES`, `ONE_BYTE_IN` and `WORTH_A_TABLE` test the *chain* of steps in a
  problem of `Fused`. `chain_formula` needs the first two, `chain_plan` the second, and
  `chain_table` the third.

Other constants:

- `ACTIVATIONS`: for each activation, its `Activation`.
- `ACTIVATION_BOUNDS`: the low and high bounds of `None`, `"relu"` and `"relu6"`.
- `Array`: a NumPy array, for annotations.
- `CACHE_LINE`: the bytes in a cache line.
- `FLOAT_RUN`: the most terms that a float product sums in one run.
- `INPUT_BLOCK`: the length of the blocks that `quantize_input` takes.
- `WINOGRAD_CONTRAST`: the ratio of inputs above which a tile is summed directly.
"""

from typing import TYPE_CHECKING

from ukernel.core.dtypes import (
    BYTES,
    CODES,
    FLOATS,
    HALF_FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    QUANTIZED,
    REAL,
    Array,
    bits,
    limits,
    short_name,
    widened,
)
from ukernel.ops.arithmetic import WIDE_NUMBERS
from ukernel.ops.common import ACTIVATION_BOUNDS
from ukernel.ops.conversion import BY_BLOCK, quantized_input, scale_and_zero
from ukernel.ops.convolution import (
    SUITS_WINOGRAD,
    WINOGRAD_CONTRAST,
    conv2d_in_numpy,
    enough_tiles,
    of_weights,
)
from ukernel.ops.linear import FLOAT_RUN, INPUT_BLOCK
from ukernel.ops.products import dense_in_numpy
from ukernel.ops.sliding import Slide, slides
from ukernel.ops.unary import ACTIVATIONS, PER_TENSOR, Activation, rounded_parameters
from ukernel.process.lock import imported

# A backend that needs neither the compiler nor fusion does not wait for them to be imported.
_ON_USE = {
    "ukernel.codegen.alignment": ["CACHE_LINE", "aligned"],
    "ukernel.fusion.lowering.plans": ["chain_formula", "chain_plan"],
    "ukernel.fusion.lowering.operators": ["Fused", "chain_table", "stepwise"],
    "ukernel.fusion.lowering.problem": [
        "ELEMENTWISE",
        "HAS_BODIES",
        "ONE_BYTE_IN",
        "WORTH_A_TABLE",
    ],
}

if TYPE_CHECKING:
    from ukernel.codegen.alignment import CACHE_LINE, aligned
    from ukernel.fusion.lowering.operators import Fused, chain_table, stepwise
    from ukernel.fusion.lowering.plans import chain_formula, chain_plan
    from ukernel.fusion.lowering.problem import ELEMENTWISE, HAS_BODIES, ONE_BYTE_IN, WORTH_A_TABLE
else:

    def __getattr__(name: str) -> object:
        for module, names in _ON_USE.items():
            if name in names:
                return getattr(imported(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "ACTIVATIONS",
    "ACTIVATION_BOUNDS",
    "BYTES",
    "BY_BLOCK",
    "CACHE_LINE",
    "CODES",
    "ELEMENTWISE",
    "FLOATS",
    "FLOAT_RUN",
    "HALF_FLOATS",
    "HAS_BODIES",
    "INPUT_BLOCK",
    "INTEGERS",
    "NARROW_FLOATS",
    "NARROW_INTEGERS",
    "ONE_BYTE_IN",
    "PER_TENSOR",
    "QUANTIZED",
    "REAL",
    "SUITS_WINOGRAD",
    "WIDE_NUMBERS",
    "WINOGRAD_CONTRAST",
    "WORTH_A_TABLE",
    "Activation",
    "Array",
    "Fused",
    "Slide",
    "aligned",
    "bits",
    "chain_formula",
    "chain_plan",
    "chain_table",
    "conv2d_in_numpy",
    "dense_in_numpy",
    "enough_tiles",
    "limits",
    "of_weights",
    "quantized_input",
    "rounded_parameters",
    "scale_and_zero",
    "short_name",
    "slides",
    "stepwise",
    "widened",
]
