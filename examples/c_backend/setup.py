from setuptools import Extension, setup

SOURCES = [f"src/ukernel_c_example/{name}.c" for name in ("module", "add", "dense")]

# At -O3 the compiler unrolls a tile's loops, and so keeps its sums in registers.
setup(ext_modules=[Extension("ukernel_c_example._loops", SOURCES, extra_compile_args=["-O3"])])
