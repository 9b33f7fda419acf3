"""Whole functions, as people write them in NumPy. Each has a maker of about n elements of input."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RANDOM = np.random.default_rng(0)


class Program(NamedTuple):
    function: Callable
    inputs: Callable[[int], list[np.ndarray]]
    was_tuned_on: bool


PROGRAMS: dict[str, Program] = {}


def program(inputs: Callable[[int], list[np.ndarray]], was_tuned_on: bool = True) -> Callable:
    def add(function: Callable) -> Callable:
        PROGRAMS[function.__name__] = Program(function, inputs, was_tuned_on)
        return function

    return add


def uniform(*shape: int) -> np.ndarray:
    return RANDOM.uniform(0.1, 1, shape)


def grid(n: int, *channels: int) -> np.ndarray:
    side = math.isqrt(n // math.prod(channels))
    return uniform(side, side, *channels)


def with_gaps(x: np.ndarray) -> np.ndarray:
    return np.where(RANDOM.random(x.shape) < 0.1, np.nan, x)


@program(lambda n: [grid(n)])
def heat(u):
    new = u.copy()
    new[1:-1, 1:-1] += 0.1 * (
        u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    )
    return new


def laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


@program(lambda n: [grid(n), grid(n)])
def gray_scott(u, v):
    reaction = u * v * v
    du = 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
    return u + du, v + 0.08 * laplacian(v) + reaction - 0.095 * v


@program(lambda n: [uniform(n)])
def burgers(u):
    for _ in range(4):
        flux = 0.5 * u**2
        u = 0.5 * (u[2:] + u[:-2]) - 0.1 * (flux[2:] - flux[:-2])
    return u


@program(lambda n: [(grid(n) > 0.6).astype(np.uint8)])
def life(board):
    around = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - board
    return ((around == 3) | ((board == 1) & (around == 2))).astype(np.uint8)


@program(lambda n: [grid(n)])
def sobel(image):
    p = np.pad(image, 1, mode="edge")
    gx = p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:] - p[:-2, :-2] - 2 * p[1:-1, :-2] - p[2:, :-2]
    gy = p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:] - p[:-2, :-2] - 2 * p[:-2, 1:-1] - p[:-2, 2:]
    return np.hypot(gx, gy), np.arctan2(gy, gx)


@program(lambda n: [grid(n, 3)])
def saturate(rgb):
    gray = 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]
    return np.clip(gray[..., None] + 1.4 * (rgb - gray[..., None]), 0, 1)


@program(lambda n: [grid(n, 3)])
def to_ycbcr(rgb):
    r, g, b = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    y = 0.299 * r + 0.587 * g + 0.114 * b
    return np.stack([y, 0.5 + 0.564 * (b - y), 0.5 + 0.713 * (r - y)], axis=-1)


@program(lambda n: [uniform(256), (grid(n) * 255).astype(np.uint8)])
def tone_curve(table, image):
    return np.sqrt(table[image]) * 0.9 + 0.05


@program(lambda n: [uniform(n // 500, 500)])
def frame_features(frames):
    emphasised = frames[:, 1:] - 0.97 * frames[:, :-1]
    crossings = (np.diff(np.sign(emphasised), axis=1) != 0).mean(axis=1)
    return crossings, 10 * np.log10(np.mean(emphasised**2, axis=1))


@program(lambda n: [uniform(math.isqrt(n // 3), 3), uniform(math.isqrt(n // 3))])
def gravity(positions, masses):
    d = positions[None, :, :] - positions[:, None, :]
    r2 = (d**2).sum(-1) + 0.01
    return (d * (masses / (r2 * np.sqrt(r2)))[:, :, None]).sum(axis=1)


@program(lambda n: [np.sort(uniform(math.isqrt(n // 2), 4), axis=1) for _ in "ab"])
def box_overlap(a, b):
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = np.prod(np.clip(sides, 0, None), axis=2)
    area_a, area_b = np.prod(a[:, 2:] - a[:, :2], axis=1), np.prod(b[:, 2:] - b[:, :2], axis=1)
    return shared / (area_a[:, None] + area_b - shared)


@program(lambda n: [uniform(n // 3, 3), uniform(3, 3)])
def project(points, rotation):
    camera = points @ rotation.T + 2
    return camera[:, :2] / camera[:, 2:]


@program(lambda n: [uniform(n // 128, 8), uniform(16, 8)])
def assign_clusters(x, centres):
    distances = ((x[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    return distances.argmin(axis=1), distances.min(axis=1).mean()


@program(lambda n: [uniform(n // 250, 250)])
def sharpe(prices):
    returns = np.diff(np.log(prices), axis=0)
    return returns.mean(axis=0) / returns.std(axis=0) * 252**0.5


@program(lambda n: [with_gaps(uniform(n // 40, 40))])
def impute(x):
    mean, deviation = np.nanmean(x, axis=0), np.nanstd(x, axis=0)
    return np.where(np.isnan(x), 0, (x - mean) / deviation)


@program(lambda n: [RANDOM.integers(0, 2**32, (math.isqrt(n // 4), 4), np.uint32) for _ in "ab"])
def hamming(a, b):
    return np.bitwise_count(a[:, None] ^ b[None]).sum(-1).min(axis=1)


@program(lambda n: [uniform(n // 64, 2), uniform(2, 64), uniform(64), uniform(64)])
def tiny_network(x, w1, b1, w2):
    return 1 / (1 + np.exp(-(np.tanh(x @ w1 + b1) * w2).mean(axis=1)))


@program(lambda n: [uniform(16, 16, math.isqrt(n // 256), math.isqrt(n // 256)), uniform(16)])
def batch_norm(x, gain):
    mean, var = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return np.maximum((x - mean) / np.sqrt(var + 1e-5) * gain[:, None, None], 0)


# Those below were written after the tuning.


@program(lambda n: [grid(n), grid(n), grid(n)], was_tuned_on=False)
def wave(u, previous, speed):
    inner = u[1:-1, 1:-1]
    curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner
    return 2 * inner - previous[1:-1, 1:-1] + (0.3 * speed[1:-1, 1:-1]) ** 2 * curvature


@program(lambda n: [uniform(n // 3, 3)], was_tuned_on=False)
def lorenz_step(state):
    def slope(s):
        x, y, z = s.T
        return np.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)

    return state + 0.01 * slope(state + 0.005 * slope(state))


@program(lambda n: [grid(n)], was_tuned_on=False)
def hillshade(height):
    dy, dx = np.gradient(height * 30)
    slope, aspect = np.arctan(np.hypot(dx, dy)), np.arctan2(-dx, dy)
    return 0.7 * np.cos(slope) + 0.7 * np.sin(slope) * np.cos(2.3 - aspect)


@program(lambda n: [grid(n // 2, 4), grid(n // 2, 4)], was_tuned_on=False)
def composite(top, bottom):
    alpha = top[..., 3:] + bottom[..., 3:] * (1 - top[..., 3:])
    colour = top[..., :3] * top[..., 3:] + bottom[..., :3] * bottom[..., 3:] * (1 - top[..., 3:])
    return np.concatenate([colour / alpha, alpha], axis=-1)


@program(lambda n: [uniform(n // 1000), uniform(1000)], was_tuned_on=False)
def density(points, samples):
    z = (points[:, None] - samples) / 0.05
    return np.exp(-0.5 * z**2).mean(axis=1) / (0.05 * math.sqrt(2 * math.pi))


@program(lambda n: [uniform(math.isqrt(n), 2), uniform(math.isqrt(n), 2)], was_tuned_on=False)
def nearest_city(here, cities):
    half = (cities[None] - here[:, None]) / 2
    cosines = np.cos(here[:, 0, None]) * np.cos(cities[:, 0])
    a = np.sin(half[..., 0]) ** 2 + cosines * np.sin(half[..., 1]) ** 2
    return (12742 * np.arcsin(np.sqrt(a))).min(axis=1)


@program(lambda n: [with_gaps(uniform(n // 365, 365))], was_tuned_on=False)
def anomalies(readings):
    usual = np.nanmean(readings, axis=0)
    excess = readings - usual
    return np.nanmax(excess, axis=1), np.count_nonzero(excess > 0.3, axis=1)


@program(lambda n: [RANDOM.integers(0, 2**63, n, np.uint64)], was_tuned_on=False)
def splitmix(z):
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return np.bitwise_count(z ^ (z >> 31))


@program(lambda n: [uniform(n // 10, 10), uniform(n // 10, 10)], was_tuned_on=False)
def cross_entropy(logits, targets):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(targets * log_p).sum(axis=1).mean(), np.exp(log_p) - targets


@program(lambda n: [uniform(n // 252, 252) - 0.55], was_tuned_on=False)
def asian_option(shocks):
    paths = 100 * np.exp(np.cumsum(0.0002 + 0.02 * shocks, axis=1))
    return np.maximum(paths.mean(axis=1) - 100, 0).mean()
