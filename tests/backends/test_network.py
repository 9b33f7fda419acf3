"""A whole network gives the same bits, layer by layer, on every CPU."""

import functools
import pickle
import subprocess

import network
import numpy as np
import pytest
from helpers import LAUNCHERS, assert_same, needs_emulators, needs_simd

import ukernel as uk
from ukernel.codegen.targets import TARGETS

pytestmark = needs_simd

ON_THE_HOST = [target.name for target in TARGETS if target.runs_on(uk.host_cpu())]

expected = functools.cache(network.run)


def assert_agrees(layers, target):
    assert any(name.startswith(f"{target}_") for name, _ in layers)
    for (name, given), (own_name, own) in zip(layers, expected(), strict=True):
        assert name.partition("_")[2] == own_name.partition("_")[2]
        assert_same(given, own, name)


def test_it_has_every_algorithm_and_loses_no_information():
    names = " ".join(name for name, _ in expected())
    for part in ("narrow", "depthwise", "4x4", "2x2", "float_conv2d", "int8_conv2d"):
        assert part in names
    for name, output in expected():
        assert np.isfinite(output).all() and len(np.unique(output)) > 15, name


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
def test_on_the_hosts_targets(target):
    if target not in ON_THE_HOST:
        pytest.skip(f"this CPU cannot run {target}")
    assert_agrees(network.run([target]), target)


@needs_emulators
@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "target"), [("cortex-a53", "neon"), ("neoverse-n1", "neondot")])
def test_on_emulated_arm(cpu, target):
    done = subprocess.run([LAUNCHERS / cpu, network.__file__], stdout=subprocess.PIPE, check=True)
    assert_agrees(pickle.loads(done.stdout), target)
