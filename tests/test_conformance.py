"""Every built-in row, through the kit. To be registered is to be tested."""

import ukernel.testing

test_simd = ukernel.testing.tests_for(backend="simd")
test_portable = ukernel.testing.tests_for(backend="portable")
