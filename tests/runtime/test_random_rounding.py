import pytest
import torch
from torch import nn

from pytest_numgold.runtime.random_rounding import RandomRounding
from support import normal

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
X = torch.from_numpy(normal(20_000))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_result_is_a_neighbour_of_the_exact_one_without_bias(dtype):
    x = (X.abs() + 1).to(dtype)
    with RandomRounding(0):
        rounded = x / 3
    exact = x.double() / 3
    steps = (rounded.double() - exact) / (torch.finfo(dtype).eps * 2 ** exact.log2().floor())
    assert steps.abs().max() < 1 and steps.abs().max() > 0.6
    assert steps.mean().abs() < 0.05


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.complex64])
def test_it_repeats_by_its_seed_and_leaves_exact_results(dtype):
    x, whole, state = X.to(dtype), torch.arange(50).to(dtype), torch.get_rng_state()

    def run(seed):
        with RandomRounding(seed):
            assert (whole * 2 + 1).tolist() == list(range(1, 100, 2))
            return x * 0.3

    assert run(0).equal(run(0)) and not run(0).equal(run(1))
    assert torch.get_rng_state().equal(state) and x.equal(X.to(dtype))


def test_masks_and_infinities_stay():
    x = torch.tensor([torch.finfo(torch.float16).min] * 99 + [-torch.inf, torch.nan]).half()
    shift = torch.linspace(0, 15, 101).half()
    with RandomRounding(0):
        moved = x - shift
    torch.testing.assert_close(moved, x, rtol=0, atol=0, equal_nan=True)


def test_a_training_step_moves_by_rounding_alone():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout())
        optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
        for _ in range(2):
            model(X.reshape(-1, 20)).square().mean().backward()
            optimiser.step()
        return torch.cat([x.flatten() for x in model.state_dict().values()])

    with torch.random.fork_rng(devices=[]):
        plain = train()
        with RandomRounding(0):
            probed = train()
    assert 0 < (probed - plain).abs().max() < 1e-5


def test_a_large_result_is_rounded_like_its_parts():
    x = torch.rand(3, 200, 300).permute(2, 0, 1)
    with RandomRounding(0):
        whole, parts = x / 3, [part / 3 for part in x]
    assert torch.equal(whole, torch.stack(parts)) and not torch.equal(whole, x / 3)
