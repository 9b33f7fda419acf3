"""The one matrix product under `matmul`, `dense` and convolution.

`formats` has the ways to load weights and to multiply them, `runs` the order of the sums, and
`tiles`, `few_rows` and `few_sums` the loops around those. `weights` and `rows` bring the operands
into a format, `epilogue` turns sums into outputs, and `parts` divides the work. `plan` puts them
together.
"""

from ukernel.backends.simd.product.epilogue import HAS_A_BODY
from ukernel.backends.simd.product.few_sums import dots
from ukernel.backends.simd.product.formats import INTEGER_CAPABILITIES
from ukernel.backends.simd.product.left import Gathered
from ukernel.backends.simd.product.plan import MatrixProduct
from ukernel.backends.simd.product.weights import PackedWeights

__all__ = [
    "HAS_A_BODY",
    "INTEGER_CAPABILITIES",
    "Gathered",
    "MatrixProduct",
    "PackedWeights",
    "dots",
]
