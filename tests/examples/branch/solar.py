"""A small model of a solar cell, for the review that ends `make demo`."""

import numpy as np


def cosd(degrees):
    return np.cos(np.radians(degrees))


def irradiance(direct, zenith):
    return direct * np.maximum(cosd(zenith), 0)


def current(voltage, light, temperature):
    thermal = 8.617333e-5 * temperature
    return 9e-3 * light - 1e-10 * np.expm1(voltage / thermal)


def snow_loss(depth):
    return min(depth / 0.1, 1.0)
