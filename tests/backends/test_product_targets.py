"""The products and convolutions give the same bits on targets that they were not written for."""

import dataclasses
import re

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel import vector
from ukernel.backends.simd.product.formats import Format, floats
from ukernel.codegen.targets import AVX2, AVX_VNNI, NEON, best_target
from ukernel.testing.samples import cases_of

pytestmark = needs_simd

HOST = best_target(uk.host_cpu())


def plain_target(width, tile):
    """LLVM splits wider vectors into the host's, so this runs what a plugin's target would."""
    tiles = {"float32": tile}
    return vector.Target(f"plain{width}", HOST.arch, HOST.features, width, 32, tiles=tiles)


def portable_dot_uint8(instruction):
    """`vector.instruction`, with VNNI's dot product spelt out in ordinary arithmetic."""

    def replaced(name, dtype, *operands):
        if name != "dot_uint8":
            return instruction(name, dtype, *operands)
        total, unsigned, signed = operands
        for shift in (0, 8, 16, 24):
            total += ((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24)
        return total

    return replaced


def values(info, random):
    if info.dtype.kind in "iu":
        return random.integers(0, 256, info.shape, np.uint8).astype(info.dtype)
    return random.normal(size=info.shape).astype(info.dtype)


def compare_with_the_host(operator, target, stem=""):
    """Run each case on the chosen implementation, and on the same plan for `target`."""
    random, registered, compared = np.random.default_rng(0), set(), 0
    for case in cases_of(operator):
        expected = operator.configure(*case.inputs, **case.keywords)
        if expected.backend != "simd" or stem not in expected.name:
            continue
        name = f"{target.name}_for_{expected.name}"
        if name not in registered:
            (own,) = (each for each in operator.implementations() if each.name == expected.name)
            prepare = dataclasses.replace(own.prepare, target=target)
            operator.register(name, when=own.when, takes=operator.new, priority=-1000)(prepare)
            registered.add(name)
        kernel = operator.configure(*case.inputs, **case.keywords, kernel=name)
        arrays = [x if isinstance(x, np.ndarray) else values(x, random) for x in case.inputs]
        assert_same(kernel.run(*arrays), expected.run(*arrays), f"{name} {case}")
        compared += 1
    assert compared >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("width", "tile"), [(32, (6, 2)), (64, (5, 4)), (16, (3, 3))])
@pytest.mark.parametrize("name", ["matmul", "dense", "conv2d", "max_pool2d"])
def test_a_target_with_no_intrinsics(name, width, tile, scratch_table):
    compare_with_the_host(getattr(uk, name), plain_target(width, tile))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "dense", "conv2d"])
def test_avxvnni_with_its_instruction_spelt_out(name, scratch_table, monkeypatch):
    if not AVX2.runs_on(uk.host_cpu()):
        pytest.skip("this CPU cannot run avx2")
    monkeypatch.setattr(vector, "instruction", portable_dot_uint8(vector.instruction))
    target = dataclasses.replace(AVX_VNNI, name="portablevnni", features=AVX2.features)
    compare_with_the_host(getattr(uk, name), target, stem="int8_")


def test_avxvnni_multiplies_bytes_with_its_own_instruction():
    cpu, x = uk.Cpu("x86_64", frozenset(AVX_VNNI.features)), uk.TensorInfo((64, 64), "int8")
    chosen = uk.matmul.explain(x, x, cpu=cpu).chosen
    assert chosen == "avxvnni_int8_matmul"
    (own,) = (each for each in uk.matmul.implementations() if each.name == chosen)
    programs = own.prepare.programs(uk.matmul.problem(x, x, cpu=cpu))
    assert re.search(r"\{vex\}\s+vpdpbusd\t.*%ymm", "".join(each.assembly() for each in programs))


def test_only_neons_own_width_multiplies_by_lane():
    sve = dataclasses.replace(NEON, name="sve256", features=("neon", "sve"), width=32)
    for target, steps in [(NEON, 4), (sve, 1), (AVX2, 1)]:
        candidates = Format.candidates(target, floats("float32"), columns=64)
        assert {form.steps_per_load for form, _ in candidates} == {steps}
