"""The 2D Ising model by the tensor renormalisation group (Levin and Nave, 2007)."""

import math

import pytest
import torch

from pytest_numgold import assert_golden

BETA = 0.3
STEPS = 20
BOND = 12

pytestmark = pytest.mark.golden(across="device")


def split(matrix, side):
    """Two three-legged halves of `matrix`, keeping its largest singular values."""
    u, s, vh = torch.linalg.svd(matrix)
    # A cut through equal singular values would let rounding choose which of them stay.
    cutoff = 1.001 * s[BOND] if len(s) > BOND else 0
    keep = (s > cutoff) & (s > 1e-10 * s[0])
    root = s[keep].sqrt()
    return (u[:, keep] * root).reshape(side, side, -1), (vh[keep].T * root).reshape(side, side, -1)


def log_partition_per_site(beta, device):
    even, odd = math.sqrt(math.cosh(beta)), math.sqrt(math.sinh(beta))
    bond = torch.tensor([[even, odd], [even, -odd]], dtype=torch.float64, device=device)
    tensor = torch.einsum("su,sl,sd,sr->uldr", bond, bond, bond, bond)
    total = 0.0
    for step in range(STEPS):
        scale = tensor.abs().max()
        total += scale.log() / 2**step
        tensor, side = tensor / scale, len(tensor)
        up_left, down_right = split(tensor.reshape(side**2, -1), side)
        left_down, right_up = split(tensor.permute(1, 2, 3, 0).reshape(side**2, -1), side)
        top = torch.einsum("wxa,xzb->wabz", down_right, left_down)
        bottom = torch.einsum("zyc,ywd->zcdw", up_left, right_up)
        tensor = torch.einsum("wabz,zcdw->adcb", top, bottom)
    return total + torch.einsum("ulul", tensor).log() / 2**STEPS


def test_log_partition_function(device):
    ln_z = log_partition_per_site(BETA, device)

    assert ln_z.item() == pytest.approx(0.7905590710, abs=1e-5)  # Onsager's solution
    assert_golden(ln_z, tol=1e-14, floor=1)


def test_derivative(device):
    h = 1e-4
    above, below = (log_partition_per_site(BETA + step, device) for step in (h, -h))
    derivative = (above - below) / (2 * h)

    assert derivative.item() == pytest.approx(0.7044991, abs=2e-4)
    assert_golden(derivative, tol=1e-14 / h, floor=1)
