"""Functions that were written after the loop compiler was tuned."""

import math

import numpy as np

from benchmarks.loops import (
    ELEMENTS,
    PARTLY,
    SLICES,
    SMALL,
    integers,
    listed_in,
    positive_definite,
    side,
    sparse,
    uniform,
)

PROGRAMS = []
program = listed_in(PROGRAMS)


@program(ELEMENTS, lambda s: (uniform(side(45, s, 2)), uniform(side(45, s, 2), seed=1)))
def time_warping(x, y):
    cost = np.full((len(x) + 1, len(y) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(len(x)):
        for j in range(len(y)):
            nearest = min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
            cost[i + 1, j + 1] = abs(x[i] - y[j]) + nearest
    return cost[-1, -1]


def root_of(parents, node):
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@program(ELEMENTS, lambda s: (600 * s, integers(600 * s, 600 * s, 2)))
def components(n, edges):
    parents = np.arange(n)
    count = n
    for k in range(edges.shape[0]):
        first = root_of(parents, edges[k, 0])
        second = root_of(parents, edges[k, 1])
        if first != second:
            parents[first] = second
            count -= 1
    return count


@program(ELEMENTS, lambda s: (*(uniform(1000 * s, seed=k) + 4 * (k == 1) for k in range(4)),))
def tridiagonal(lower, diagonal, upper, right):
    n = len(diagonal)
    b, d, x = diagonal.copy(), right.copy(), np.empty(n)
    for i in range(1, n):
        w = lower[i] / b[i - 1]
        b[i] -= w * upper[i - 1]
        d[i] -= w * d[i - 1]
    x[-1] = d[-1] / b[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (d[i] - upper[i] * x[i + 1]) / b[i]
    return x


@program(ELEMENTS, lambda s: (integers(256, 2000 * s).astype(np.uint8),))
def adler32(data):
    low, high = 1, 0
    for i in range(len(data)):
        low = (low + int(data[i])) % 65521
        high = (high + low) % 65521
    return high << 16 | low


@program(ELEMENTS, lambda s: (2 * integers(2, 24, 24) - 1, uniform(1000 * s, 3), 0.4))
def ising(start, draws, beta):
    spins, n = start.copy(), len(start)
    for k in range(len(draws)):
        i, j = int(draws[k, 0] * n), int(draws[k, 1] * n)
        around = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        change = 2 * spins[i, j] * around
        if change <= 0 or draws[k, 2] < math.exp(-beta * change):
            spins[i, j] = -spins[i, j]
    return spins.sum()


@program(SLICES, lambda s: (uniform(side(16, s, 3), side(16, s, 3)),))
def gram_schmidt(a):
    q = a.copy()
    for k in range(q.shape[1]):
        q[:, k] /= np.sqrt(np.sum(q[:, k] ** 2))
        for j in range(k + 1, q.shape[1]):
            q[:, j] -= np.sum(q[:, k] * q[:, j]) * q[:, k]
    return q


@program(SLICES, lambda s: (positive_definite(side(20, s, 2)), uniform(side(20, s, 2)), 12))
def conjugate_gradients(a, b, steps):
    x = np.zeros_like(b)
    residual = b.copy()
    direction = b.copy()
    norm = residual @ residual
    for _ in range(steps):
        product = a @ direction
        alpha = norm / (direction @ product)
        x += alpha * direction
        residual -= alpha * product
        new_norm = residual @ residual
        direction = residual + new_norm / norm * direction
        norm = new_norm
    return x


@program(SLICES, lambda s: (*sparse(40 * s), 5))
def page_rank(starts, columns, weights, steps):
    n = len(starts) - 1
    rank = np.ones(n) / n
    for _ in range(steps):
        new = np.empty(n)
        for row in range(n):
            first, last = starts[row], starts[row + 1]
            new[row] = 0.15 / n + 0.85 * np.sum(weights[first:last] * rank[columns[first:last]])
        rank = new / new.sum()
    return rank


@program(SLICES, lambda s: (uniform(side(48, s, 2), side(48, s, 2)), 10))
def burgers(start, steps):
    u, v = start.copy(), 1 - start
    dt, nu = 0.01, 0.1
    for _ in range(steps):
        un, vn = u.copy(), v.copy()
        uc, vc = un[1:-1, 1:-1], vn[1:-1, 1:-1]
        advection_u = uc * (uc - un[1:-1, :-2]) + vc * (uc - un[:-2, 1:-1])
        advection_v = uc * (vc - vn[1:-1, :-2]) + vc * (vc - vn[:-2, 1:-1])
        diffusion_u = un[1:-1, 2:] + un[1:-1, :-2] + un[2:, 1:-1] + un[:-2, 1:-1] - 4 * uc
        diffusion_v = vn[1:-1, 2:] + vn[1:-1, :-2] + vn[2:, 1:-1] + vn[:-2, 1:-1] - 4 * vc
        u[1:-1, 1:-1] = uc - dt * advection_u + nu * dt * diffusion_u
        v[1:-1, 1:-1] = vc - dt * advection_v + nu * dt * diffusion_v
    return u * v


@program(SLICES, lambda s: (uniform(40 * s), 40 * s, 0.95))
def least_mean_squares(noise, n, decay):
    signal = np.sin(0.1 * np.arange(n)) + 0.1 * noise
    taps = np.zeros(16)
    errors = np.zeros(n)
    for t in range(16, n):
        window = signal[t - 16 : t]
        errors[t] = signal[t] - np.dot(taps, window)
        taps = decay * taps + 0.01 * errors[t] * window
    return errors


@program(SLICES, lambda s: (100 * s, 100.0, 0.2))
def binomial_option(work, strike, volatility):
    n = int(4 * math.sqrt(work))
    up = math.exp(volatility / math.sqrt(n))
    p = (1 - 1 / up) / (up - 1 / up)
    prices = 100.0 * up ** (2.0 * np.arange(n + 1) - n)
    values = np.maximum(strike - prices, 0.0)
    for _ in range(n):
        prices = prices[:-1] * up
        values = np.maximum(p * values[1:] + (1 - p) * values[:-1], strike - prices)
    return values[0]


@program(PARTLY, lambda s: (uniform(10 * s, 12),))
def runs_under_a_set(rows):
    lengths = set()
    for row in rows:
        longest = current = 0
        for x in row:
            current = current + 1 if x > 0.5 else 0
            longest = max(longest, current)
        lengths.add(longest)
    return len(lengths)


@program(SMALL, lambda s: (uniform(max(3, s)), uniform(max(3, s), seed=1), 0.1))
def predators(prey, hunters, rate):
    meetings = prey * hunters / (1.0 + 0.5 * prey)
    growth = rate * prey * (1.0 - prey / 10.0)
    return np.concatenate((growth - meetings, 0.75 * meetings - 0.2 * hunters))
