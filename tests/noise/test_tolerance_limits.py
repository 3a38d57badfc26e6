"""The figures of each calibrated tolerance, from made-up noise on both sides of every limit."""

import math

import numpy as np
import pytest
from scipy import stats

from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.moved import Unreached
from pytest_numgold.noise import chaos, tolerance
from pytest_numgold.noise.backends import norm
from pytest_numgold.noise.measure import Elements, Method, Noise, Scale, measure, stays_within
from pytest_numgold.noise.probes import Probe
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaf

TOL, EPS, TINY = 1e-11, 2.0**-52, 2.0**-1022
BELOW, ABOVE = 1 - 5e-4, 1 + 5e-4
WHOLE = Allowance(tolerance.SOURCE, 1.0)


def scale(magnitude=1.0, dtype="float64"):
    return Scale.of(float_format(dtype), magnitude)


def noise(magnitude=1.0, dtype="float64", **figures):
    return Noise(method=Method.PROBES, scale=scale(magnitude, dtype), **figures)


def with_moves(moves, magnitude=1.0, dtype="float64", second=None):
    """Return a noise in which two runs moved each element so far."""
    moves = np.ravel(moves).astype(float)
    zeros = np.zeros(moves.size)
    second = moves if second is None else np.ravel(second)
    directed = np.array([zeros, zeros])
    elements = Elements(zeros + magnitude, moves, moves, zeros, moves, second, zeros > 0, directed)
    return noise(magnitude, dtype, elements=elements, runs=directed)


def leaf(numbers, dtype="float64"):
    return Leaf(np.asarray(numbers, dtype), dtype)


def around(limit, decide):
    return bool(decide(limit * BELOW)), bool(decide(limit * ABOVE))


@pytest.mark.parametrize(
    ("found", "usual", "limit"),
    [
        (noise(), 0.5, 0.5),
        (noise(3.0), 0, 48 * EPS),
        (noise(3.0, "bfloat16"), 0, 3 * 2**-3.5),
        (noise(centred=1, lean=1, moving=10**4), 0, 8),
        (noise(centred=1, lean=50), 0, 50),
        (noise(centred=1, lean=500), 0, 100),
        (noise(centred=1, lean=500, moving=2), 0, 25),
        (noise(centred=1, lean=1e5 * BELOW), 0, 100),
        (noise(centred=1, lean=1e5 * ABOVE, moving=3), 0, 1e5 * ABOVE / 9),
    ],
)
def test_how_far_rounding_may_part_two_widths(found, usual, limit):
    assert tolerance.explained_spread(found, usual) == pytest.approx(limit, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("facts", "samples"),
    [
        ({}, 1),
        ({"moving": 5}, 5),
        ({"moving": 5, "pairs": 3}, 15),
        ({"moving": 5, "pairs": 3, "is_one_mode": True}, 3),
    ],
)
def test_the_samples_of_a_noise(facts, samples):
    assert noise(**facts).samples == samples
    assert tolerance.widened(noise(spread=2, **facts), 0).atol == round_up(24 / samples**0.25)


@pytest.mark.parametrize(("dtype", "limit"), [("float64", 2**-26), ("float16", 1e-3)])
def test_which_results_may_be_zero(dtype, limit):
    assert scale(limit, dtype).may_be_zero and not scale(limit * ABOVE, dtype).may_be_zero


def tightened(**figures):
    found = tolerance.tightened(noise(**{"lean": 1e-9, "smallest": 1e-30} | figures), WHOLE)
    return None if found is WHOLE else (found.atol, found.rtol, found.cap)


def test_the_figures_of_a_tightened_allowance():
    flushed = round_up(16 * TINY)
    assert tightened() == (flushed, round_up(TOL), 1.0)
    assert tightened(relative=1e-9) == (flushed, round_up(16e-9), 1.0)
    assert tightened(relative=1, residue=1e-9) == (round_up(16e-9), TOL, 1.0)
    assert tightened(relative=1) == (flushed, TOL, 1.0)
    for facts in ({"lean": 0}, {"jumping": 1}, {"unreached": {Unreached.GPU}}):
        assert tightened(**facts) is None
    assert around(100, lambda x: tightened(smallest=x)) == (True, False)
    assert around(math.sqrt(TOL) / 16, lambda x: tightened(relative=x, residue=1)) == (True, False)
    assert around(1 / 1600, lambda x: tightened(relative=1, residue=x)) == (True, False)


def test_the_figures_of_an_unmoved_array():
    found = tolerance.of_unmoved(noise(smallest=1e-5), TOL)
    assert (found.atol, found.rtol, found.cap) == (round_up(1e-16), TOL, round_up(TOL))
    assert tolerance.of_unmoved(noise(smallest=1e-305), TOL).atol == round_up(16 * TINY)
    assert around(0.01, lambda x: tolerance.of_unmoved(noise(smallest=x), TOL)) == (True, False)
    for facts in ({"jumping": 1}, {"unreached": {Unreached.XLA}}):
        assert tolerance.of_unmoved(noise(smallest=1e-5, **facts), TOL) is None


def region_of(noisy, shape=(8, 8), loud=1e-3, quiet=1e-12, usual=TOL, whole=WHOLE):
    moves = np.full(shape, quiet)
    moves[noisy] = loud
    found = tolerance.confined(with_moves(moves), shape, whole, usual)
    return found and found.region


@pytest.mark.parametrize(
    ("noisy", "shape", "region"),
    [
        (np.s_[:4], (8, 8), ((0, 1, 2, 3), None)),
        (np.s_[:5], (9, 8), None),
        (np.s_[:5, :1], (9, 8), (None, (0,))),
        (np.s_[:64], (200,), (tuple(range(64)),)),
        (np.s_[:65], (200,), None),
        ((range(4), range(4)), (8, 8), ((0, 1, 2, 3), (0, 1, 2, 3))),
        ((range(5), range(5)), (10, 10), None),
        (np.s_[:0], (8, 8), None),
    ],
)
def test_a_region_is_small_and_mostly_noisy(noisy, shape, region):
    assert region_of(noisy, shape) == region


def test_a_region_stands_out_and_is_worth_having():
    assert around(1e-9, lambda x: region_of(0, loud=x)) == (False, True)
    assert around(1e-6, lambda x: region_of(0, loud=x, usual=1e-6)) == (False, True)
    gain = 100 * round_up(TOL)
    assert around(gain, lambda x: region_of(0, whole=Allowance("", x))) == (False, True)


@pytest.mark.parametrize(
    ("arrays", "tol", "floor"),
    [
        ([(1e-6, 0, 0, 2)], 2e-6, None),
        ([(0, 3e-6, 0, 2), (0, 0, 1e-6, 2)], 6e-6, None),
        ([(0, 0, 3e-6, 2)], 6e-6, None),
        ([(1e-9, 0, 0, 123), (1e-3 * BELOW, 0, 0, 1)], 4e-3 * BELOW, None),
        ([(1e-9, 0, 0, 123), (1e-3 * ABOVE, 0, 0, 1)], 4e-3 * ABOVE / 120, 120),
        ([(0, 0, 0, 10), (0.01, 0, 0, ABOVE)], 0.04 / ABOVE, None),
        ([(0, 0, 0, 10), (0.01, 0, 0, BELOW)], 0.004, 10),
        ([(1e-9, 0, 0, 0)], 4e-9, 1),
    ],
)
def test_the_tolerance_that_is_advised_for_two_values(arrays, tol, floor):
    given = [(gap, *(noise(size, centred=x) for x in own)) for gap, *own, size in arrays]
    assert tolerance.agreement_tolerance(given) == (round_up(tol), floor)


@pytest.mark.parametrize(
    ("magnitude", "dtype", "coarsest", "count", "limit", "expected"),
    [
        (3.0, "float64", 0, 1, 1e-6, (False, True)),
        (3.0, "float32", 0, 1, 2**-11.5, (False, True)),
        (3.0, "float64", 2**-10, 4096, 2**-5, (False, True)),
        (3.0, "float64", 0, 4097, 1e-6, (False, False)),
        (1e-12, "float64", 0, 1, 1e-4, (False, True)),
        (1e-12, "float64", 0, 1, 0.1, (True, False)),
        (3.0, "float64", 0, 100, 0.5, (True, False)),
        (3.0, "float64", 0, 99, 0.5, (True, True)),
    ],
)
def test_where_chaos_begins_and_ends(magnitude, dtype, coarsest, count, limit, expected):
    def is_chaotic(share):
        found = with_moves(np.full(count, share * magnitude), magnitude, dtype)
        return chaos.is_chaotic(found, coarsest)

    assert around(limit, is_chaotic) == expected
    assert not chaos.is_chaotic(noise(), 0)
    assert not chaos.is_chaotic(with_moves([0.1], second=[0]), 0)


def sampled(runs, usual=0.0):
    runs = np.asarray(runs, float)
    return chaos.sampled(noise(runs=runs.reshape(len(runs), -1)), usual)


@pytest.mark.parametrize(("count", "independent"), [(5, 1), (12, 1), (26, 1), (26, 8), (26, 40)])
def test_the_allowance_is_students_for_one_false_alarm_in_a_thousand(count, independent):
    draws = np.random.default_rng(0).standard_normal((count, independent))
    draws /= draws.std(axis=0, ddof=1)
    expected = stats.t.isf(1 / 2000 / independent, count - 1) * math.sqrt(2)
    assert 1 <= sampled(draws + 100).atol / expected < (1.1 if count > 5 else 1.2)


def test_only_noisy_elements_that_move_apart_need_a_wider_allowance():
    draws = np.random.default_rng(0).standard_normal((26, 40))
    draws /= draws.std(axis=0, ddof=1)
    one, many = sampled(draws[:, 0]).atol, sampled(draws).atol
    assert sampled(draws[:, :1].repeat(40, 1)).atol == one < many
    for factor, expected in ((0.5 * BELOW, one), (0.5 * ABOVE, many)):
        assert sampled(draws * np.r_[1, [factor] * 39]).atol == expected
    assert sampled(draws, 1e3).atol == round_up(1e3)


def test_few_statistics_each_get_twice_their_share():
    draws = 100 + np.linspace(-1, 1, 25)[:, None] * np.r_[1, 0.1, [0.6] * 30]
    found = sampled(draws)
    assert found.atols[0] == found.atols[2] == found.atol
    assert found.atols[1] == pytest.approx(found.atol / 5, rel=0.04)
    assert sampled(draws, 2.0).atols[1] == round_up(2.0)
    assert not sampled(draws[:, [0, 2]]).atols and not sampled(draws[:, [*range(32), 1]]).atols


def test_which_samples_are_wild_or_too_few():
    steady = np.arange(-6.0, 7.0)[np.r_[:6, 7:13]]

    def is_left_out(far, others=steady):
        return sampled([*others, far]).atol == sampled(others).atol

    assert around(1 + 12 * 4, is_left_out) == (False, True)
    assert not is_left_out(1e3, steady[1:])
    assert sampled([1, 2, 3, 4, 4]) is None and sampled([1, 2, 3, 4, 5])


def growth_of(moves, whole=1e9, usual=1.0):
    moves = np.asarray(moves, float) / 16
    found = chaos.growing(with_moves(moves), moves.shape, Allowance("", whole, atols=(1,)), usual)
    assert not (found and found.atols)
    return found and (found.growth.axis, found.growth.stops, found.growth.atols)


def test_each_step_allows_for_the_noise_of_slightly_later_ones():
    decades = np.repeat([0.5, 9.9, 10.1, 999], 100)
    atols = tuple(round_up(10.0**n) for n in range(4))
    assert growth_of(decades) == (0, (92, 192, 292, 400), atols)
    assert growth_of(decades, whole=1000) == (0, (92, 192, 292), atols[:3])
    assert growth_of(decades, whole=100) is None
    assert growth_of(np.r_[decades[::10], [1e9] * 960])[1] == (5, 15, 25, 35)
    assert growth_of(decades * 3, usual=3.0)[2] == tuple(round_up(3 * 10.0**n) for n in range(4))
    assert growth_of(np.r_[decades[:300], [np.nan] * 100])[1] == (92, 192, 292)


def test_noise_grows_along_the_axis_that_stays_checked_longest():
    steps = 10.0 ** np.arange(8) * 0.9
    assert growth_of(steps) and growth_of(steps[:7]) is None
    moves = np.minimum.outer(np.r_[steps[:4], [1e9] * 12], np.r_[steps[:7], 1e9])
    assert (growth_of(moves)[0], growth_of(moves.T)[0]) == (1, 0)


def test_the_16_bit_type_that_any_array_fits():
    numbers = np.arange(1, 99) / 7
    sources = [leaf(numbers), leaf(numbers.astype("f2"), "float32"), leaf([1], "int64")]
    assert chaos.coarsest_eps(sources) == 2**-10 and chaos.coarsest_eps(sources[::2]) == 0
    assert chaos.coarsest_eps([leaf([1], "float16")]) == 2**-10
    assert chaos.coarsest_eps([leaf(numbers.astype("f4"))]) == 0


def measured(plain, magnitude=None, **runs):
    probed = {Probe[name.upper()]: list(map(leaf, own)) for name, own in runs.items()}
    return measure(leaf(plain), probed, scale(magnitude or max(plain)), by_element=True)


@pytest.mark.parametrize(
    ("size", "other", "limit"),
    [
        (4.0, 0, 4 * 2**-26),
        (2.0**-20, 0, EPS ** (2 / 3)),
        (4.0, 1e-9, 4 * 2**-13),
        (4.0, 1e-5, 1e-2),
    ],
)
def test_from_which_size_a_move_in_one_direction_is_a_jump(size, other, limit):
    def jumps(far):
        return measured([size], down=[[size - other]], up=[[size + far]]).jumping

    assert around(limit, jumps) == (False, True)


def test_a_jump_is_alone_unless_another_run_moved_beyond_the_tolerance():
    def by_direction(other):
        return measured([0.0], 4.0, down=[[-other]], up=[[1e-6]]).jumping

    def by_width(other):
        return measured([0.0], 4.0, down=[[0]], up=[[1e-6]], repeat=[[other]]).jumping

    def by_random(other):
        return measured([0.0], 4.0, down=[[0]], up=[[1e-6]], random=[[other], [other]]).jumping

    def of_random(other):
        return measured([0.0], 4.0, down=[[-other]], up=[[2 * other]], random=[[1e-6]]).jumping

    for jumps in (by_direction, by_width, by_random, of_random):
        assert around(4 * TOL, jumps) == (True, False)


def test_the_figures_by_element():
    step = 2.0**-45
    plain = np.array([2.0, 2.0**-20, 0.0, np.inf])
    down, up = (plain + np.array([x, y, 0, 0]) * step for x, y in ((-1, -2), (3, 8)))
    found = measured(plain, 2.0, down=[down], up=[up], float64=[plain])
    assert (found.moving, found.smallest, found.relative) == (2, 2.0**-20, 8 * step * 2**20)
    assert found.residue == 8 * step and found.runs.shape == (5, 4)
    elements = found.elements
    assert (elements.farthest / step).tolist() == [3, 8, 0, 0]
    assert (elements.second_farthest / step).tolist() == [1, 2, 0, 0]
    assert (found.rms / step, found.lean_rms / step) == pytest.approx((10**0.5 / 2, 73**0.5 / 2))
    first = found.within(np.array([True, False, False, False]))
    assert (first.lean, first.residue, first.exact.tolist()) == (3 * step, 0, [2])


def test_a_residue_is_a_move_that_the_default_would_not_cover_by_element():
    def residue(move):
        return measured([1.0], down=[[1 - move]], up=[[1 + move]]).residue

    assert (residue(TOL / 16 * 0.99), residue(TOL / 16 * 1.01) > 0) == (0, True)


@pytest.mark.parametrize(
    ("correlation", "is_one_mode"), [(0.89, False), (0.91, True), (-0.91, True)]
)
def test_errors_that_correlate_are_one_sample(correlation, is_one_mode):
    mean = np.array([1, 0]) * 2.0**-40
    span = np.array([correlation, math.sqrt(1 - correlation**2)]) * 2.0**-38
    found = measured([1.0, 1.0], down=[1 + mean - span], up=[1 + mean + span])
    assert found.is_one_mode == is_one_mode


def test_a_direction_that_the_other_dwarfs_is_no_mode():
    def is_one_mode(share):
        return measured([0.0], 1.0, down=[[share * 1e-13]], up=[[1e-13]]).is_one_mode

    assert around(0.01, is_one_mode) == around(-0.01, is_one_mode) == (False, True)


def test_norms_and_quick_bounds():
    assert norm(np.array([3e200, 4e200])) == pytest.approx(5e200)
    assert (norm(np.zeros(0)), norm(np.array([1, np.inf]))) == (0, math.inf)
    plain, near, far = leaf([1, 2]), leaf([1.5, 2]), leaf([1, 1.25])
    assert stays_within(0.5, plain, [near]) and stays_within(0, plain, [])
    assert not stays_within(0.5, plain, [near, far])
    assert not stays_within(0.5, plain, [leaf([1, np.nan])])
    empty = measure(leaf([]), {Probe.UP: [leaf([])]}, scale(), by_element=True)
    assert (empty.moving, empty.rms, empty.runs.shape[1]) == (0, 0, 0)
