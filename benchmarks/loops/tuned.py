"""The functions on which the loop compiler was tuned."""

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


@program(ELEMENTS, lambda s: (integers(4, side(40, s, 2)), integers(4, side(40, s, 2), seed=1)))
def edit_distance(a, b):
    n, m = len(a), len(b)
    table = np.zeros((n + 1, m + 1), dtype=np.int64)
    for i in range(n + 1):
        table[i, 0] = i
    for j in range(m + 1):
        table[0, j] = j
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[n, m]


@program(ELEMENTS, lambda s: (integers(20, 20) + 1, uniform(20), 100 * s))
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for i in range(len(weights)):
        for room in range(capacity, weights[i] - 1, -1):
            best[room] = max(best[room], best[room - weights[i]] + values[i])
    return best[capacity]


@program(ELEMENTS, lambda s: (*sparse(250 * s), uniform(250 * s)))
def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y


@program(ELEMENTS, lambda s: sparse(250 * s)[:2])
def breadth_first_search(starts, neighbours):
    n = len(starts) - 1
    distance = np.full(n, -1)
    queue = np.empty(n, dtype=np.int64)
    distance[0] = 0
    queue[0] = 0
    head, tail = 0, 1
    while head < tail:
        node = queue[head]
        head += 1
        for k in range(starts[node], starts[node + 1]):
            other = neighbours[k]
            if distance[other] < 0:
                distance[other] = distance[node] + 1
                queue[tail] = other
                tail += 1
    return distance


@program(ELEMENTS, lambda s: (uniform(2000 * s), 0.2, 0.4, 0.2, -0.4, 0.2))
def biquad(x, b0, b1, b2, a1, a2):
    y = np.empty_like(x)
    z1 = z2 = 0.0
    for i in range(len(x)):
        y[i] = b0 * x[i] + z1
        z1 = b1 * x[i] - a1 * y[i] + z2
        z2 = b2 * x[i] - a2 * y[i]
    return y


@program(ELEMENTS, lambda s: (integers(256, 250 * s).astype(np.uint8),))
def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ 0xEDB88320 if crc & 1 else crc >> 1
    return crc ^ 0xFFFFFFFF


@program(ELEMENTS, lambda s: (2000 * s, 12345))
def monte_carlo_pi(samples, state):
    inside = 0
    for _ in range(samples):
        state = (1103515245 * state + 12345) % 2147483648
        x = state / 2147483648
        state = (1103515245 * state + 12345) % 2147483648
        y = state / 2147483648
        if x * x + y * y < 1.0:
            inside += 1
    return 4.0 * inside / samples


@program(ELEMENTS, lambda s: (uniform(side(30, s, 2), 3), uniform(side(30, s, 2))))
def potential_energy(positions, masses):
    energy = 0.0
    for i in range(len(masses)):
        for j in range(i + 1, len(masses)):
            squared = 0.0
            for k in range(3):
                squared += (positions[i, k] - positions[j, k]) ** 2
            energy -= masses[i] * masses[j] / math.sqrt(squared)
    return energy


@program(ELEMENTS, lambda s: (side(12, s, 2), 50))
def mandelbrot(n, limit):
    counts = np.zeros((n, n), dtype=np.int32)
    for i in range(n):
        for j in range(n):
            c = complex(3.0 * j / n - 2.0, 2.0 * i / n - 1.0)
            z = 0j
            k = 0
            while k < limit and z.real * z.real + z.imag * z.imag <= 4.0:
                z = z * z + c
                k += 1
            counts[i, j] = k
    return counts


@program(ELEMENTS, lambda s: (uniform(side(30, s, 2), side(30, s, 2)), 3))
def gauss_seidel(start, sweeps):
    u = start.copy()
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@program(SLICES, lambda s: (positive_definite(side(20, s, 3)),))
def lu(matrix):
    a = matrix.copy()
    n = a.shape[0]
    for k in range(n - 1):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a


@program(SLICES, lambda s: (positive_definite(side(20, s, 3)),))
def cholesky(a):
    n = len(a)
    lower = np.zeros_like(a)
    for j in range(n):
        lower[j, j] = np.sqrt(a[j, j] - np.dot(lower[j, :j], lower[j, :j]))
        for i in range(j + 1, n):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return lower


@program(SLICES, lambda s: (uniform(side(24, s, 3), side(24, s, 3)),))
def floyd_warshall(lengths):
    distance = lengths.copy()
    for k in range(len(distance)):
        for i in range(len(distance)):
            distance[i, :] = np.minimum(distance[i, :], distance[i, k] + distance[k, :])
    return distance


@program(SLICES, lambda s: (uniform(side(40, s, 2), side(40, s, 2)), 20))
def heat(start, steps):
    u = start.copy()
    for _ in range(steps):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        u[1:-1, 1:-1] += 0.2 * laplacian
    return u


@program(SLICES, lambda s: (*(uniform(side(51, s, 2), side(51, s, 2), seed=k) for k in (0, 1)), 10))
def gray_scott(u0, v0, steps):
    u, v = u0.copy(), v0.copy()
    for _ in range(steps):
        uc, vc = u[1:-1, 1:-1], v[1:-1, 1:-1]
        lap_u = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * uc
        lap_v = v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:] - 4 * vc
        reaction = uc * vc * vc
        feed = 0.035 * (1 - uc)
        kill = 0.1 * vc
        du = 0.16 * lap_u - reaction + feed
        dv = 0.08 * lap_v + reaction - kill
        u[1:-1, 1:-1] += 0.5 * du
        v[1:-1, 1:-1] += 0.5 * dv
    return u + v


@program(SLICES, lambda s: (1 + uniform(side(32, s, 2), side(32, s, 2)), 10))
def shallow_water(height, steps):
    h = height.copy()
    u, v = np.zeros_like(h), np.zeros_like(h)
    dt = 0.01
    for _ in range(steps):
        dh_dx = (h[1:-1, 2:] - h[1:-1, :-2]) * 0.5
        dh_dy = (h[2:, 1:-1] - h[:-2, 1:-1]) * 0.5
        speed = np.sqrt(u[1:-1, 1:-1] ** 2 + v[1:-1, 1:-1] ** 2)
        drag = 0.1 * speed / h[1:-1, 1:-1]
        u[1:-1, 1:-1] -= dt * (9.81 * dh_dx + drag * u[1:-1, 1:-1])
        v[1:-1, 1:-1] -= dt * (9.81 * dh_dy + drag * v[1:-1, 1:-1])
        flux_x = h * u
        flux_y = h * v
        divergence = flux_x[1:-1, 2:] - flux_x[1:-1, :-2] + flux_y[2:, 1:-1] - flux_y[:-2, 1:-1]
        h[1:-1, 1:-1] -= 0.5 * dt * divergence
    return h


def lorenz(state):
    x, y, z = state
    return np.array([10.0 * (y - x), x * (28.0 - z) - y, x * y - 8.0 / 3.0 * z])


@program(SLICES, lambda s: (uniform(3), 0.001, 30 * s))
def runge_kutta(start, dt, steps):
    path = np.empty((steps, 3))
    y = start
    for i in range(steps):
        k1 = lorenz(y)
        k2 = lorenz(y + 0.5 * dt * k1)
        k3 = lorenz(y + 0.5 * dt * k2)
        k4 = lorenz(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[i] = y
    return path


@program(SLICES, lambda s: (uniform(side(16, s, 2), 3), uniform(side(16, s, 2)), 3))
def gravity(start, masses, steps):
    x = start.copy()
    v = np.zeros_like(x)
    for _ in range(steps):
        for i in range(len(x)):
            offsets = x - x[i]
            squared = (offsets * offsets).sum(axis=1) + 0.01
            weights = masses / (squared * np.sqrt(squared))
            v[i] += 0.001 * (weights @ offsets)
        x += 0.001 * v
    return x


@program(SLICES, lambda s: (uniform(20 * s, 8), uniform(20 * s).round(), 50))
def logistic_regression(features, labels, steps):
    w = np.zeros(features.shape[1])
    velocity = np.zeros_like(w)
    for _ in range(steps):
        p = 1.0 / (1.0 + np.exp(-(features @ w)))
        gradient = features.T @ (p - labels) / len(labels)
        velocity = 0.9 * velocity - 0.1 * gradient
        w = w + velocity
    return w


@program(SLICES, lambda s: (uniform(12, 12), uniform(20 * s, 12)))
def viterbi(transitions, emissions):
    score = emissions[0].copy()
    back = np.zeros(emissions.shape, dtype=np.int64)
    for t in range(1, len(emissions)):
        new = np.empty_like(score)
        for state in range(len(score)):
            candidates = score + transitions[:, state]
            back[t, state] = np.argmax(candidates)
            new[state] = candidates[back[t, state]] + emissions[t, state]
        score = new
    return score


@program(PARTLY, lambda s: (uniform(20 * s, 4),))
def short_loops_under_a_dict(rows):
    totals = {}
    for i in range(len(rows)):
        total = 0.0
        for j in range(4):
            total += rows[i, j] * j
        totals[i % 7] = totals.get(i % 7, 0.0) + total
    return totals[0]


@program(PARTLY, lambda s: (20 * s,))
def shortest_loops_under_a_list(n):
    results = []
    for i in range(n):
        digits = 0
        while i:
            i //= 10
            digits += 1
        results.insert(i, digits)
    return sum(results)


@program(SMALL, lambda s: (uniform(max(3, s)), uniform(max(3, s), seed=1), 0.3))
def oscillators(x, v, mu):
    stiffness = 1.0 + 0.1 * x * x
    damping = mu * (1.0 - x * x) * v
    return damping - stiffness * x + 0.5 * np.sin(x)


@program(SMALL, lambda s: (uniform(max(3, s)), uniform(max(3, s), seed=1)))
def cross_entropy(logits, target):
    shifted = logits - logits.max()
    exponentials = np.exp(shifted)
    log_p = shifted - np.log(exponentials.sum())
    return -(target * log_p).sum() / target.sum()
