"""The noise that `measure` reads from given runs, and the tolerances that follow from it."""

import numpy as np
import pytest

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.moved import Unreached
from pytest_numgold.noise import chaos, tolerance
from pytest_numgold.noise.measure import Method, Scale, measure
from pytest_numgold.noise.probes import Probe, Trial, trials_for, unreached_by_all
from pytest_numgold.runtime.rounding import can_direct_rounding
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf

USUAL = 1e-11
STEP = 2.0**-40


def leaf(numbers):
    return Leaf(np.asarray(numbers, float), "float64")


def noise_of(plain, *, dtype="float64", unreached=(), by_element=False, serial=None, **runs):
    """Each keyword names a probe, and gives its runs."""
    probed = {Probe[name.upper()]: list(map(leaf, own)) for name, own in runs.items()}
    scale = Scale.of(float_format(dtype), float(np.abs(plain)[np.isfinite(plain)].max(initial=0)))
    options = {"unreached": unreached, "by_element": by_element, "serial": serial and leaf(serial)}
    return measure(leaf(plain), probed, scale, **options)


def steps(*counts):
    return [[1 + count * STEP] for count in counts]


def passes(value, reference, allowance):
    return Pair(leaf(value), leaf(reference)).measure("", allowance, np.max(reference)).tolerated


@pytest.mark.parametrize(
    ("runs", "method", "centred", "lean", "spread"),
    [
        ({"down": steps(-100), "up": steps(106)}, Method.PROBES, 3, 106, 0),
        ({"up": steps(6)}, Method.PROBES, 6, 6, 0),
        ({"down": steps(-6)}, Method.PROBES, 6, 6, 0),
        ({"down": steps(-1, 7), "up": steps(3, 7)}, Method.PROBES, 5, 7, 0),
        ({"random": steps(2, -5)}, Method.PROBES, 5, 5, 0),
        ({"down": steps(-2), "up": steps(4), "random": steps(-3)}, Method.PROBES, 3, 4, 0),
        ({"down": steps(6), "up": steps(12), "portable": steps(8)}, Method.PROBES, 1, 4, 8),
        ({"down": steps(6), "up": steps(12), "serial": steps(8)[0]}, Method.PROBES, 1, 4, 8),
        ({"up": steps(1), "plain_": steps(-7), "repeat": steps(2)}, Method.PROBES, 1, 1, 7),
        ({"up": steps(1), "repeat": steps(2)}, Method.PROBES, 1, 1, 2),
        ({"up": steps(1), "sample": steps(50)}, Method.SAMPLES, 1, 1, 0),
        ({"float64": steps(-9)}, Method.FLOAT64, 9, 9, 0),
        ({"random": steps(2), "repeat": steps(2)}, Method.NONE, 0, 0, 0),
    ],
)
def test_the_figures_of_one_number(runs, method, centred, lean, spread):
    probed = {x.rstrip("_").upper(): y for x, y in runs.items() if x != "serial"}
    found = measure(
        leaf([1]),
        {Probe[name]: list(map(leaf, own)) for name, own in probed.items()},
        Scale.of(float_format("float64"), 1.0),
        serial=leaf(runs["serial"]) if "serial" in runs else None,
    )
    assert found.method is method
    figures = np.array([found.centred, found.rms, found.lean, found.lean_rms, found.spread]) / STEP
    assert figures.tolist() == pytest.approx([centred, centred, lean, lean, spread])


@pytest.mark.parametrize(
    ("plain", "down", "up", "is_jump"),
    [
        (1, 0.9, 1, True),
        (1, 1, 1 + 1e-7, True),
        (1, 1, 1 + 1e-9, False),
        (1, 1 - 1e-9, 1 + 1e-7, False),
        (1, 1 - 1e-9, 1.1, True),
        (1, 1 - 1e-3, 1.1, False),
        (1e-16, 1e-16, 1e-13, False),
        (0, 0, 1e-3, True),
    ],
)
def test_a_far_move_in_one_direction_alone_is_a_flipped_branch(plain, down, up, is_jump):
    for runs in ({"down": [[down]], "up": [[up]]}, {"random": [[down], [up]]}):
        found = noise_of([plain], **runs)
        assert found.jumping == is_jump == (found.lean < abs(up - down) / 10)


def test_blocks_give_the_same_figures_as_the_whole():
    plain, down, up = 1 + np.random.default_rng(0).standard_normal((3, 2 * BLOCK_SIZE + 9)) * 1e-13
    plain[[3, BLOCK_SIZE]] = np.nan, np.inf
    flat, whole = (noise_of(plain, down=[down], up=[up], by_element=x) for x in (False, True))
    assert flat.elements is None and flat.moving == whole.moving > plain.size - 9
    assert (flat.centred, flat.lean, flat.smallest) == (whole.centred, whole.lean, whole.smallest)
    assert flat.rms == pytest.approx(whole.rms, abs=0) == pytest.approx(1.5**0.5 * 1e-13, 0.02, 0)


def test_a_noise_says_what_was_not_reached():
    runs = {"down": steps(-1), "up": steps(3)}
    assert not noise_of([1], **runs).unreached
    assert noise_of([1], unreached=[Unreached.GPU], **runs).unreached == {Unreached.GPU}
    assert noise_of([1], dtype="float16", **runs).unreached == {Unreached.NARROW_TYPES}
    assert not noise_of([1], dtype="float16", random=steps(1, 2)).unreached
    assert noise_of([1]).unreached == set(Unreached)
    assert unreached_by_all([{Unreached.GPU, Unreached.XLA}, {Unreached.XLA}]) == {Unreached.XLA}


@pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")
@pytest.mark.parametrize(
    ("dtypes", "has_torch", "has_gpu", "probes"),
    [
        (["float32"], True, False, "down up"),
        (["int64"], True, False, "down up"),
        (["float16"], False, False, "down up"),
        (["bfloat16", "int64"], True, False, "random random"),
        (["bfloat16", "float32"], True, False, "down random random up"),
        (["float32"], True, True, "down random random up"),
        (["float32"], False, True, "down up"),
    ],
)
def test_the_probes_that_can_move_a_value(dtypes, has_torch, has_gpu, probes):
    trials = trials_for(dtypes, has_torch=has_torch, has_gpu=has_gpu)
    assert " ".join(sorted(x.probe.value for x in trials)) == probes
    assert Trial() not in trials


@pytest.mark.parametrize(("count", "margin"), [(1, 12), (16, 6), (81, 4), (10_000, 4)])
def test_few_errors_get_a_wider_margin(count, margin):
    signs = np.resize([1, 1, -1, -1], count) * 2.0**-30
    means = np.resize([1, -1], count) * 2.0**-31
    found = noise_of(np.ones(count), down=[1 + means - signs], up=[1 + means + signs])
    assert found.margin == pytest.approx(margin)
    assert 1 <= tolerance.widened(found, USUAL).atol / (margin * 2.0**-31) < 1.11
    assert tolerance.widened(found, 1.0).atol == pytest.approx(1.05, abs=0.051)
    assert tolerance.explained_spread(found, USUAL) == pytest.approx(2 * margin * 2.0**-31, abs=0)


@pytest.mark.parametrize(("mean", "allowed"), [(0, 2**20), (2**8, 100 * 2**8), (2**16, 2**20)])
def test_the_two_directions_of_one_number_may_cancel_by_chance(mean, allowed):
    found = noise_of([1], down=steps(mean - 2**20), up=steps(mean + 2**20))
    assert 1 <= tolerance.widened(found, 0).atol / (allowed * STEP) < 1.2


@pytest.mark.parametrize(("other", "is_one_mode"), [(0.3, True), (-0.02, True), (0.002, False)])
def test_a_move_in_one_direction_alone_is_no_amplified_error(other, is_one_mode):
    shape = np.random.default_rng(0).standard_normal(500) * 1e-5
    found = noise_of(np.ones(500), up=[1 + shape], down=[1 + other * shape])
    assert found.is_one_mode == is_one_mode
    assert tolerance.widened(found, USUAL).atol > 1.5 * np.abs(shape).max()


@pytest.mark.parametrize(
    ("small", "noise", "facts", "catches"),
    [
        (1e-20, 1e-35, {}, 1e-30),
        (1e-20, 1e-29, {}, 1e-27),
        (1e-20, 1e-19, {}, 1e-17),
        (1e-20, 1e-13, {}, None),
        (1e-8, 1e-24, {}, None),
        (1e-20, 1e-35, {"unreached": [Unreached.PROGRAMS]}, None),
    ],
)
def test_small_elements_are_checked_as_far_as_they_held_steady(small, noise, facts, catches):
    plain, moves = np.array([1, small]), np.array([2e-16, noise])
    found = noise_of(plain, down=[plain - moves], up=[plain + moves / 2], **facts)
    scaled = tolerance.widened(found, USUAL)
    tight = tolerance.tightened(found, scaled)
    assert passes(plain + 10 * moves, plain, tight)
    if catches:
        assert not passes(plain + [0, catches], plain, tight)  # noqa: RUF005
    else:
        assert tight == scaled


@pytest.mark.parametrize(
    ("noisy", "region"),
    [
        (np.s_[:, 3:5], (None, (3, 4))),
        (np.s_[2], ((2,), None)),
        (np.s_[:, :11], None),
        ((np.arange(9), np.arange(9)), None),
    ],
)
def test_noise_in_a_few_rows_or_columns_widens_only_those(noisy, region):
    sizes = np.full((20, 20), 1e-15)
    sizes[noisy] = 1e-6
    down, up = 1 + sizes * np.random.default_rng(0).uniform(1, 2, (2, 20, 20)) * [[[-1]], [[1]]]
    found = noise_of(np.ones((20, 20)), down=[down], up=[up], by_element=True)
    whole = tolerance.widened(found, USUAL)
    allowance = tolerance.confined(found, (20, 20), whole, USUAL)
    assert (allowance and allowance.region) == region
    assert not region or (allowance.atol < 2 * USUAL and allowance.region_atol == whole.atol)


def logistic(x, rate=3.9):
    return np.array([x := rate * x * (1 - x) for _ in range(5000)])


def test_the_first_steps_of_a_long_path_stay_checked():
    first, down, up = (logistic(0.3 + ulps * 2.0**-54) for ulps in (0, -3, 3))
    found = noise_of(first, down=[down], up=[up], by_element=True)
    allowance = chaos.growing(found, first.shape, Allowance(tolerance.SOURCE, 4.0), USUAL)
    assert allowance.growth.atols[np.searchsorted(allowance.growth.stops, 20, "right")] <= 1e-6
    assert passes(logistic(0.3 + 2.0**-54), first, allowance)
    assert not passes(logistic(0.3, rate=3.9 + 1e-9), first, allowance)


def test_noise_that_appears_at_once_does_not_count_as_growing():
    moves = np.r_[np.zeros(50), np.full(50, 1e-3)]
    found = noise_of(np.ones(100), down=[1 - moves], up=[1 + 2 * moves], by_element=True)
    assert chaos.growing(found, (100,), Allowance(tolerance.SOURCE, 1.0), USUAL) is None


@pytest.mark.parametrize(
    ("size", "count", "down", "up", "coarsest", "expected"),
    [
        (1, 1, 1e-5, 1e-4, 0, True),
        (1, 1, 1e-7, 1e-4, 0, False),
        (1, 1, 1e-5, 1e-4, 2**-7, False),
        (1, 99, 0.9, 0.9, 0, True),
        (1, 100, 0.9, 0.9, 0, False),
        (1, 100, 0.4, 0.4, 0, True),
        (1, 5000, 0.1, 0.1, 0, False),
        (1e-12, 1, 0.01, 0.01, 0, True),
        (1e-12, 1, 1e-5, 1e-5, 0, False),
        (1e-12, 1, 0.5, 0.5, 0, False),
    ],
)
def test_which_results_are_chaotic(size, count, down, up, coarsest, expected):
    plain = np.full(count, float(size))
    found = noise_of(plain, down=[plain * (1 - down)], up=[plain * (1 + up)], by_element=True)
    assert chaos.is_chaotic(found, coarsest) is expected


def sampled(draws, usual=0.0):
    first, down, up, *samples = draws
    return chaos.sampled(
        noise_of(first, down=[down], up=[up], sample=samples, by_element=True), usual
    )


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_each_of_several_statistics_has_its_own_allowance(unit):
    draws = np.random.default_rng(0).normal([700, 0.5, 0.4, 0], [1, 0.01, 0, 0], (30, 4)) * unit
    allowance = sampled(draws[:-1], 1e-8 * unit)

    def tolerates(shift):
        return passes(draws[-1] + np.array(shift) * unit, draws[0], allowance)

    assert tolerates(0) and tolerates([0, 0, 0, 1])
    assert not tolerates([0, 0.5, 0, 0]) and not tolerates([0, 0, 1e-6, 0])


def test_a_wild_sample_is_left_out_and_too_few_give_nothing():
    draws = np.random.default_rng(0).normal(100, 1, (28, 1))
    assert sampled(np.r_[draws, [[1e4]]]).atol == sampled(draws).atol
    assert sampled(np.resize(draws[:4], (28, 1))) is None


def test_the_rate_of_false_alarms_for_normal_noise():
    draws = np.random.default_rng(0).normal(100, 1, (500, chaos.SAMPLES + 4, 1))
    limits = np.array([sampled(own).atol for own in draws])
    gaps = np.abs(np.random.default_rng(1).standard_normal((500, 500)) * 2**0.5 + [[[0]], [[10]]])
    alarms = (gaps > limits[:, None]).mean(axis=(1, 2))
    assert alarms[0] < 1 / 500 and alarms[1] > 0.99


@pytest.mark.parametrize(
    ("down", "up", "jumps"), [(0.9, 0.9, 1), (0.9, 0.91, 0), (1 + 1e-7, 1 + 1e-7, 0)]
)
def test_both_directions_may_flip_the_same_branch(down, up, jumps):
    assert noise_of([1], down=[[down]], up=[[up]]).jumping == jumps
    assert noise_of([1], up=[[up]]).jumping == 0
