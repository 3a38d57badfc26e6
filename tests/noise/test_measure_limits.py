"""The corners of measuring and judging noise: masks, zeros, overflow and ties."""

import math

import numpy as np
import pytest

from pytest_numgold.compare.differences import Allowance
from pytest_numgold.moved import Ground, Verdict
from pytest_numgold.noise import chaos, gaps
from pytest_numgold.noise.backends import norm
from pytest_numgold.noise.measure import Method, Noise, Scale, measure, stays_within
from pytest_numgold.noise.probes import Probe
from pytest_numgold.noise.verdict import Side, by_float64, by_form, by_last_bits, by_probes
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaf

STEP, EPS32 = 2.0**-45, 2.0**-23
FLOAT64 = float_format("float64")


def leaf(numbers):
    return Leaf(np.asarray(numbers, float), "float64")


def measured(plain, magnitude=1.0, **runs):
    probed = {Probe[name.upper()]: list(map(leaf, own)) for name, own in runs.items()}
    return measure(leaf(plain), probed, Scale.of(FLOAT64, magnitude), by_element=True)


def test_without_probes_every_figure_is_zero():
    found = measured([1.0])
    figures = found.centred, found.lean, found.spread, found.rms, found.lean_rms, found.relative
    assert found.method is Method.NONE and figures == (0,) * 6
    assert (found.residue, found.moving, found.jumping) == (0, 0, 0)


def test_the_elements_are_kept_only_on_request():
    found = measure(leaf([1]), {Probe.UP: [leaf([1 + STEP])]}, Scale.of(FLOAT64, 1.0))
    assert (found.lean, found.elements, found.runs) == (STEP, None, None)


def test_a_mask_has_neither_a_size_nor_a_move():
    plain, moved = [4, FLOAT64.largest, np.inf], [4, 0, 0]
    found = measured(plain, 4.0, random=[moved, moved])
    assert (found.elements.sizes.tolist(), found.smallest, found.moving) == ([4, 0, 0], 4, 0)


def test_only_the_first_run_in_float64_counts():
    found = measured([1], float64=[[1 + STEP], [2]])
    assert (found.centred, found.exact.tolist()) == (STEP, [1 + STEP])


def test_a_chosen_jump_counts_fully_as_lean_and_half_as_error():
    found = measured([1, 1, 1], down=[[0.25, 0.25, 1]], up=[[1, 1, 1]])
    elements = found.with_jumps(np.array([True, False, True])).elements
    assert (elements.lean.tolist(), elements.centred.tolist()) == ([0.75, 0, 0], [0.375, 0, 0])


@pytest.mark.parametrize(("moves", "jumping"), [((1e-9, 0), 0), ((0, 1e-9), 1)])
def test_a_random_run_is_held_to_the_first_pair(moves, jumping):
    downs, ups = ([[1 + sign * move] for move in moves] for sign in (-1, 1))
    assert measured([1], down=downs, up=ups, random=[[1 + 1e-6]]).jumping == jumping


def test_a_move_of_just_half_of_the_digits_is_no_jump():
    assert not measured([1], down=[[1]], up=[[1 + 2**-26]]).jumping


@pytest.mark.parametrize("size", [2.0**-900, 2.0**900])
def test_squares_neither_overflow_nor_underflow(size):
    assert norm(np.array([3, 4]) * size) == 5 * size
    found = measured([size], size, down=[[size * (1 - STEP)]], up=[[size * (1 + 3 * STEP)]])
    assert found.is_one_mode and (found.rms, found.lean_rms) == (size * STEP, 3 * size * STEP)


def sampled(runs):
    scale = Scale.of(FLOAT64._replace(largest=1e9), 1.0)
    return chaos.sampled(Noise(method=Method.SAMPLES, scale=scale, runs=np.c_[runs]), 0.0)


@pytest.mark.parametrize("mask", [1e9, -2e9, np.inf, np.nan])
def test_a_masked_sample_counts_as_zero(mask):
    assert sampled([1, 2, 3, 4, mask]) == sampled([1, 2, 3, 4, 0])


def test_a_sample_is_wild_only_beyond_the_limit_and_among_many():
    steady = np.arange(-6.0, 7.0)[np.r_[:6, 7:13]]
    assert sampled([*steady, 49]).atol > sampled(steady).atol
    assert sampled([*steady[:6], 1e3]).atol > 1e3


@pytest.mark.parametrize(("share", "is_one_mode"), [(0.89, False), (0.91, True)])
def test_samples_are_in_step_if_one_mode_has_nine_tenths_of_their_variance(share, is_one_mode):
    angles = np.arange(12) * math.pi / 6
    common, own = math.sqrt(share) * np.cos(angles), math.sqrt(1 - share) * np.sin(angles)
    both = sampled(np.c_[common + own, common - own] * 3)
    assert (both.atol == sampled(np.cos(angles + 0.1) * 3).atol) == is_one_mode


def test_from_a_hundred_elements_on_no_sample_helps_a_result_that_is_all_noise():
    plain = np.ones(300)
    assert not chaos.is_chaotic(measured(plain, random=[plain * 0.4, plain * 1.6]), 0)
    assert chaos.is_chaotic(measured(plain, random=[plain * 0.6, plain * 1.4]), 0)


def growth_of(moves, whole=1e9):
    moves = np.asarray(moves, float) / 16
    found = measured(0 * moves.ravel(), 1e30, random=[moves.ravel(), -moves.ravel()])
    return chaos.growing(found, moves.shape, Allowance("", whole), 1.0).growth


def test_the_last_step_that_is_checked_chooses_the_axis():
    late, early = np.repeat([1, 9, 90, 1e9], [2, 2, 10, 2]), np.repeat([1, 9, 90, 1e9], 4)
    moves = np.where(np.logical_and.outer(late > 90, early > 90), 1e9, 0)
    moves = np.maximum(moves, np.minimum.outer(late, early))
    assert (growth_of(moves).axis, growth_of(moves.T).axis) == (0, 1)


def test_a_short_growth_looks_ahead_by_an_eighth_of_its_steps():
    assert growth_of(np.repeat([1, 9, 90, 1e9], [24, 24, 24, 928]), 101).stops == (15, 39, 63)


def steady(value):
    arrays = {"": np.asarray(value)}
    return Side(arrays, {Probe.DOWN: [arrays], Probe.UP: [arrays]})


@pytest.mark.parametrize("order", [1, -1])
def test_an_integer_that_became_a_float_is_judged_as_a_float(order):
    old, new = [steady([3]), steady([3 + 2.0**-51])][::order]
    assert by_last_bits(old.arrays, new.arrays).ground is Ground.LAST_BITS
    assert by_probes(old, new).verdict is Verdict.ROUNDING


@pytest.mark.parametrize("order", [1, -1])
def test_numbers_that_fit_float32_have_its_last_bits_only_if_a_probe_moves_them(order):
    old, new = steady([1 + EPS32]), steady([1 + 2 * EPS32])
    assert by_last_bits(old.arrays, new.arrays) is None
    assert by_probes(old, new).verdict is Verdict.CHANGED
    old.probed[Probe.UP][0] = {"": np.array([1 + EPS32 + 2.0**-50])}
    assert by_probes(*[old, new][::order]).verdict is Verdict.ROUNDING


def around(value, move):
    plain = np.full(400, float(value))
    return Side({"": plain}, {Probe.DOWN: [{"": plain - move}], Probe.UP: [{"": plain + move}]})


@pytest.mark.parametrize(
    ("old", "gain", "is_worse"), [(1e-9, 1e-15, True), (0, 1e-15, False), (0, 1e-3, True)]
)
def test_only_a_zero_that_stays_tiny_has_no_digits_to_lose(old, gain, is_worse):
    found = by_probes(around(old, 0), around(old + 10 * gain, 10 * gain))
    assert (found.verdict is Verdict.LESS_ACCURATE) == is_worse


def test_a_move_of_just_the_small_limit_is_rounding():
    move = 10 * 2.0**-26
    assert by_probes(around(1, move), around(1 - move, move)).verdict is Verdict.ROUNDING


def test_a_nan_under_a_probe_moves_an_array_of_zeros_by_one():
    side = Side({"": np.zeros(1)}, {Probe.RANDOM: [{"": np.array([np.nan])}] * 2})
    assert side.noise("", Scale.of(FLOAT64, 0.0)).elements.farthest.tolist() == [1]


def widened(value, exact, dtype=float):
    return Side({"": np.full(16, value, "f4")}, {Probe.FLOAT64: [{"": np.full(16, exact, dtype)}]})


def test_a_run_that_stayed_in_16_bits_is_no_run_in_float64():
    assert by_float64(widened(1, 1.5, "f2"), widened(2, 2.5, "f2")) is None


def test_errors_as_large_as_the_result_say_nothing_although_the_versions_lie_far_apart():
    assert by_float64(widened(1, 0.85), widened(-1, -0.85)).ground is Ground.SATURATED


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        (np.array([0.5 + 1], object), np.array([0.25 * 6], object), True),
        (np.array(["ab"], object), np.array(["AB".lower()], object), True),
        (np.array([1], "M8[s]"), np.array([1], "M8[ms]"), False),
        (np.array([1], "M8[ms]"), np.array([1], "M8[s]"), False),
        (np.array([1], "m8[s]"), np.array([1000], "m8[ms]"), True),
    ],
)
def test_contents_are_compared_by_what_they_mean(old, new, is_same):
    assert (by_form({"": old}, {"": new}) is not None) == is_same


def test_a_caller_may_have_made_floating_point_errors_raise():
    def side(last):
        plain = np.array([np.inf, 0, 1e-320, last])
        probed = {x: [{"": plain + 1e-15}] for x in (Probe.DOWN, Probe.UP, Probe.FLOAT64)}
        return Side({"": plain}, probed)

    old, new = side(3.0), side(3 + 2.0**-51)
    runs = np.c_[np.arange(9) * 1e-320, np.arange(9.0)]
    with np.errstate(all="raise"):
        assert by_last_bits(old.arrays, new.arrays).verdict is Verdict.ROUNDING
        assert by_probes(old, new).verdict is Verdict.ROUNDING
        assert by_float64(old, new).ground is Ground.FLOAT64
        assert sampled(runs).atol > 0


@pytest.mark.parametrize("shape", [(1,), (9,)])
def test_masks_and_zeros_raise_no_floating_point_error(shape):
    masks, zeros = np.full(shape, np.inf), np.zeros(shape)
    with np.errstate(all="raise"):
        assert not measured(masks, random=[masks, masks]).moving
        assert not stays_within(1, leaf(masks), [leaf(masks)])
        found = measured(zeros, 0.0, down=[zeros - 1e-20], up=[zeros + 3e-20])
        assert found.within(zeros == 0).relative == math.inf
        assert gaps.size_ranges(zeros, zeros)[0].all()


def test_a_noise_is_many_samples_unless_its_first_pair_moved_in_step():
    assert Noise(method=Method.PROBES, scale=Scale.of(FLOAT64, 1.0), moving=5).samples == 5
    downs, ups = [[-STEP, 0], [0, 0]], [[3 * STEP, 0], [0, 3 * STEP]]
    assert measured([0, 0], down=downs, up=ups).is_one_mode
    assert measured([0], 0.0, down=[[-STEP]], up=[[3 * STEP]]).is_one_mode


def test_two_samples_need_no_lean_to_show_a_change():
    def side(value):
        plain, mean, span = np.full(2, value), np.array([STEP, -STEP]), 100 * STEP
        return Side(
            {"": plain},
            {Probe.DOWN: [{"": plain + mean - span}], Probe.UP: [{"": plain + mean + span}]},
        )

    assert by_probes(side(1.0), side(1 + 200 * STEP)).verdict is Verdict.CHANGED


def test_a_16_bit_result_that_was_only_cast_is_no_run_in_float64():
    old = Side({"": np.ones(16, "f2")}, {Probe.FLOAT64: [{"": np.ones(16)}]})
    assert by_float64(old, widened(2, 2.1)) is None


def test_truth_values_are_real_numbers():
    assert gaps.flat_numbers(np.array([True]))[0].dtype == float


def test_errors_may_overflow_without_a_floating_point_error():
    with np.errstate(all="raise"):
        assert measured([0, 1], random=[[1e-20, 1], [0, 1]]).relative == math.inf
        assert not stays_within(1, leaf([1e308]), [leaf([-1e308])])
