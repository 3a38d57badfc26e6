import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pytest_numgold import (
    assert_reproducible,
    deterministic,
    trace,
)
from support import normal

X = torch.from_numpy(normal(10**6))
pytestmark = pytest.mark.filterwarnings("ignore:.*didn't reach")


def scatter():
    places = torch.arange(len(X)) % 10
    return torch.zeros(10).index_put_((places,), X, accumulate=True)


def test_a_real_race_is_caught_and_deterministic_mode_cures_it():
    with pytest.raises(AssertionError, match=r"(?s)varies from run to run.*width 8.*deterministic"):
        assert_reproducible(scatter, widths=[8], repeats=200)
    with deterministic():
        assert_reproducible(scatter, repeats=5)


def test_rounding_between_widths_passes_unless_equal_bits_are_demanded():
    def sums():
        return [X[start:].sum() for start in range(8)]

    assert_reproducible(sums)
    with pytest.raises(AssertionError, match="depends on the width: width 8 differs from width 1"):
        assert_reproducible(sums, bitwise_across_widths=True)


def test_a_dropped_tail_depends_on_the_width():
    with pytest.raises(AssertionError, match="depends on the width"):
        assert_reproducible(
            lambda: X[: 1001 // torch.get_num_threads() * torch.get_num_threads()].sum()
        )


def test_a_reused_buffer_hides_nothing():
    buffer = np.zeros(3)
    with pytest.raises(AssertionError, match="varies from run to run"):
        assert_reproducible(lambda: np.add(buffer, 1, out=buffer))


def test_a_trace_names_the_layer_that_varies():
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 8))

    def run():
        with trace(model) as points:
            model(torch.ones(8))
        return points

    with pytest.raises(AssertionError, match="first point that diverges is 1:"):
        assert_reproducible(run)


def test_hypothesis_shrinks_to_the_smallest_size_that_depends_on_the_width():
    sizes = []

    def chunked_sum(size):
        # Serial below 40 elements. Each thread's 1e16 swallows the ones that follow it.
        terms = np.array([1e16, *[1.0] * size])
        chunks = np.array_split(terms, torch.get_num_threads() if size >= 40 else 1)
        return math.fsum(np.cumsum(chunk)[-1] for chunk in chunks)

    @given(st.integers(0, 1000))
    def same_bits(size):
        sizes.append(size)
        assert_reproducible(lambda: chunked_sum(size), bitwise_across_widths=True)

    with pytest.raises(AssertionError, match="depends on the width"):
        same_bits()
    assert sizes[-1] == 40


@pytest.mark.parametrize(
    ("fn", "options"),
    [(lambda: None, {}), (float, {"repeats": 1, "widths": [1]}), (float, {"widths": []})],
)
def test_a_reproducibility_check_that_could_not_fail_is_refused(fn, options):
    with pytest.raises((TypeError, ValueError)):
        assert_reproducible(fn, **options)


@pytest.mark.filterwarnings("ignore:thread_width")
@pytest.mark.parametrize(("library", "name"), [("jax.numpy", "JAX"), ("polars", "polars")])
def test_widths_that_a_library_cant_follow_are_refused(library, name):
    module = pytest.importorskip(library)
    make = getattr(module, "Series", None) or module.array

    def compute():
        return {"parts": [np.ones(2), make([1.5, 2.5])]}

    with pytest.raises(Exception, match=f"can't change the width of {name}, so"):
        assert_reproducible(compute)
    assert_reproducible(compute, widths=[1])
