"""A long sum, whose last bits depend on how many threads share it."""

import math

import pytest
import torch

from pytest_numgold import assert_golden


@pytest.mark.golden(across="device")
def test_sum(device):
    terms = (7919 * torch.arange(10**6) % 1000003).double() / 1000003 - 0.5
    exact = math.fsum(terms.tolist())
    total = terms.to(device).sum()

    assert exact == -1.95248614254157249
    assert total.item() == pytest.approx(exact, abs=1e-11)
    assert_golden(total)
