"""The one matrix product under `matmul`, `dense` and convolution.

- `plan` has `MatrixProduct`, with which an operator's plan packs weights and multiplies.
- `strategies` has the table that chooses how, from the `operands`.
- `chunks` divides the work, for the caches and for threads.
- `left`, `weights` and `panel_packing` bring the operands into one of the `formats`.
- `tiles`, `few_rows` and `few_sums` have the strategies' loops, and `runs` the order of their sums.
- `epilogue` turns the sums into outputs.
"""

from ukernel.backends.simd.product.epilogue import HAS_A_BODY
from ukernel.backends.simd.product.formats import INTEGER_CAPABILITIES
from ukernel.backends.simd.product.left import Gathered
from ukernel.backends.simd.product.plan import MatrixProduct
from ukernel.backends.simd.product.weights import PackedWeights

__all__ = ["HAS_A_BODY", "INTEGER_CAPABILITIES", "Gathered", "MatrixProduct", "PackedWeights"]
