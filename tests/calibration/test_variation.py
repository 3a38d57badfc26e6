"""What a recording makes of a value that varies from run to run."""

import itertools

import numpy as np
import pytest
import torch
from faked_cuda import atomic_add
from recording import TORCH, Recording

from one_golden import KEY, OneGolden
from pytest_numgold.calibration.probed import VariationCause
from pytest_numgold.calibration.variation import settle_variation
from pytest_numgold.check.capture import stage
from pytest_numgold.compare.findings import Fault, Finding, Site
from pytest_numgold.errors import GoldenError
from support import normal

TERMS = normal(2000, 16) + 1
RACE = VariationCause([Finding(fault=Fault.RUN, site=Site(), operator="aten.index_add")])


@pytest.fixture
def golden(tmp_path):
    return OneGolden(tmp_path)


@pytest.fixture
def staged(golden):
    def staged(value, machine="a", **options):
        return stage(golden.capture(value, machine, **options), golden.staging, KEY)

    return staged


@pytest.fixture
def refusal(golden):
    def refusal(first, *repeats, cause=VariationCause()):  # noqa: B008
        try:
            settle_variation([first], repeats, cause, golden.opened)
        except GoldenError as error:
            return str(error)
        return ""

    return refusal


def test_only_other_bits_in_one_environment_are_refused(staged, refusal):
    one, two, varying = staged(1.0), staged(2.0), staged(2.0, bitwise=False)
    assert refusal(one, two) and refusal(two, staged(3.0, "b"), one)
    assert not refusal(one, staged(1.0)) and not refusal(one, staged(2.0, "b"))
    assert not refusal(one, varying) and not refusal(varying, one)
    assert "ignore=" not in refusal(one, two)


@pytest.mark.parametrize(("count", "is_listed"), [(1, True), (10, True), (11, False)])
def test_up_to_ten_varying_parts_are_listed_to_ignore(staged, refusal, count, is_listed):
    keys = list("abcdefghijk"[:count])
    runs = (staged({"same": 0.5} | dict.fromkeys(keys, x)) for x in (1.0, 2.0))
    text = refusal(*runs)
    assert (f"add ignore={keys}." in text) == ("ignore=" in text) == is_listed


def test_a_part_that_only_one_run_has_varies(staged, refusal):
    runs = staged({"same": 0.5, "a": 1.0}), staged({"same": 0.5, "b": 1.0})
    assert "ignore=['a', 'b']" in refusal(*runs)


@pytest.mark.parametrize(
    ("first", "second", "alone", "with_operator"),
    [
        (np.float32(1.1), np.float32(1.1002), True, True),
        (np.float32(1.1), np.float32(1.101), False, True),
        (np.float32(1.1), np.float32(1.2), False, False),
        (1.1, 1.1 + 1e-12, True, True),
        (1.7e9 + 0.1, 1.7e9 + 0.3, False, True),
        (1.1, 1.101, False, False),
        (10**6, 10**6 + 1, False, False),
        (np.float32(1.1), np.float32("nan"), False, False),
        (np.ones(2), np.ones(3), False, False),
        (1.1e-17, 2.3e-17, False, True),
        ({"zero": 1.1e-17, "x": 1.1}, {"zero": 2.3e-17, "x": 1.1 + 1e-15}, True, True),
        ({"seconds": 0.11, "x": 1.1}, {"seconds": 0.23, "x": 1.1 + 1e-15}, False, False),
    ],
)
def test_only_the_order_of_sums_may_vary(staged, refusal, first, second, alone, with_operator):
    runs = staged(first), staged(second)
    assert (not refusal(*runs), not refusal(*runs, cause=RACE)) == (alone, with_operator)


def in_any_order(seed):
    return np.random.default_rng(seed).permutation(TERMS).cumsum(0)[-1]


def test_the_variation_is_stored_as_noise(tmp_path):
    seeds = itertools.count()
    golden = Recording(tmp_path, lambda _: in_any_order(next(seeds)))
    assert golden.notes.count("can't be bitwise") == 1 and "deterministic" not in golden.notes
    assert [(x.bits, x.varies) for x in golden.entry.records] == [(None, True)]
    assert all(golden.passes(in_any_order(seed)) for seed in range(100, 150))
    assert not golden.passes(in_any_order(99) * 1.0001)
    assert all(conditions.may_fork for conditions in golden.batches)


def test_a_width_that_repeats_stays_bitwise(tmp_path):
    seeds = itertools.count(1)
    golden = Recording(tmp_path, lambda width: in_any_order((width > 1) * next(seeds)), (1, 8))
    assert [(x.width, x.varies) for x in golden.entry.records] == [(1, False), (8, True)]


def pooled(_):
    total, index, terms = torch.zeros(1, 16), torch.zeros(2000, dtype=int), torch.tensor(TERMS)
    if torch.are_deterministic_algorithms_enabled():
        return total.index_add(0, index, terms)
    return atomic_add(total, 0, index, terms)


def test_the_operator_is_named_and_deterministic_mode_is_tried(tmp_path):
    notes = Recording(tmp_path, pooled, fields=TORCH).notes
    assert "The cause is faked.index_add at" in notes and "which was tried" in notes


def test_a_test_that_asks_for_equal_bits_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Recording, "must_repeat", True)
    with pytest.raises(GoldenError, match=r"(?s)faked\.index_add .* varies from run to run"):
        Recording(tmp_path, pooled, fields=TORCH)


def test_a_tolerance_below_the_variation_is_refused(tmp_path):
    seeds = itertools.count()
    with pytest.raises(GoldenError, match="by more than its tolerance allows"):
        Recording(tmp_path, lambda _: in_any_order(next(seeds)), tol=1e-9)
