from setuptools import Extension, setup

SOURCES = ["src/ukernel_c_example/module.c", "src/ukernel_c_example/add.c"]

setup(ext_modules=[Extension("ukernel_c_example._loops", SOURCES)])
