"""Implicit steps of a reaction and diffusion equation, for benchmarks/edits.py to edit."""

import numpy as np

POINTS = 60
DIFFUSION = 0.51
STEP = 0.002


def grid():
    return np.linspace(0, 1, POINTS)


def start(x):
    return 1 + np.exp(-40 * (x - 0.4) ** 2)


def laplacian(spacing):
    second = np.eye(POINTS, k=1) + np.eye(POINTS, k=-1) - 2 * np.eye(POINTS)
    second[0, 0] = second[-1, -1] = -1
    return second / spacing**2


def reaction(u):
    return 3 * u * (1 - u / 2.3)


def source(x):
    return np.expm1(1e-7 * x) / 1e-7


def advance(u, x, matrix):
    right = u + STEP * (reaction(u) + source(x))
    return np.linalg.solve(matrix, right)


def spread(u):
    return np.mean((u - u.mean(axis=-1, keepdims=True)) ** 2, axis=-1)


def result():
    x = grid()
    matrix = np.eye(POINTS) - STEP * DIFFUSION * laplacian(x[1] - x[0])
    states = [start(x)]
    for _ in range(200):
        states.append(advance(states[-1], x, matrix))
    return {"field": states[-1], "spread": spread(np.array(states))}
