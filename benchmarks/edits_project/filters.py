"""A bank of damped oscillators in NumPy's float32, for benchmarks/edits.py to edit."""

import numpy as np

STEPS = 4000
STEP = np.float32(1e-3)
DAMPING = np.float32(2.5)
GAIN = np.float32(9.81e-4)


def frequencies():
    return np.linspace(3, 9, 64, dtype=np.float32)


def force(time):
    return np.sin(np.float32(5) * time) + np.float32(0.3)


def acceleration(position, velocity, time):
    spring = frequencies() ** 2 * position
    return force(time) - DAMPING * velocity - spring


def decibels(power):
    return np.log1p(power * np.float32(1e-4)) * np.float32(4.343)


def result():
    position, velocity, exposure = np.zeros((3, 64), np.float32)
    for step in range(STEPS):
        velocity = velocity + STEP * acceleration(position, velocity, step * STEP)
        position = position + STEP * velocity
        exposure = exposure + GAIN * (1 + position)
    return {"position": position, "exposure": exposure, "level": decibels(exposure)}
