"""Mixes int16 audio in blocks of 256 samples, where the cost of the call is nearly all there is.

NumPy's own `+` wraps around on a loud passage, which is heard as a crack. `uk.add` saturates.
"""

import timeit

import numpy as np

import ukernel as uk

RATE, BLOCK, BLOCKS = 48_000, 256, 1_000


def tone(hertz):
    wave = 24_000 * np.sin(2 * np.pi * hertz / RATE * np.arange(BLOCKS * BLOCK))
    return wave.astype(np.int16).reshape(BLOCKS, BLOCK)


voice, music = tone(220), tone(277)
mixed, expected = np.zeros((2, BLOCKS, BLOCK), np.int16)

# Choose and compile once, before the stream starts.
add = uk.add.configure(voice[0], music[0])


def mix(blocks):
    for a, b, out in blocks:
        add.run(a, b, out=out)


def mix_in_numpy(blocks):
    for a, b, out in blocks:
        out[:] = np.clip(a.astype(np.int32) + b, -32768, 32767)


def microseconds_per_block(function, output):
    blocks = list(zip(voice, music, output, strict=True))
    return 1e6 * min(timeit.repeat(lambda: function(blocks), number=1, repeat=10)) / BLOCKS


ours, numpy = microseconds_per_block(mix, mixed), microseconds_per_block(mix_in_numpy, expected)
np.testing.assert_array_equal(mixed, expected)
print(f"{add.name} saturates the {np.mean(mixed != voice + music):.0%} of samples that + wraps")
print(f"One block: ukernel {ours:.2f} µs, NumPy {numpy:.2f} µs")
