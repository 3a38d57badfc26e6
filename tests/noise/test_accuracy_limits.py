"""Where each limit of `assert_accurate` lies, shown with made-up noise on both sides of it."""

import math

import numpy as np
import pytest
from scipy import stats

from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.shifts import Shifts
from pytest_numgold.noise import accuracy
from pytest_numgold.noise.accuracy import Fault, Reference, assess, ratio_within_rounding
from pytest_numgold.noise.measure import Errors, Method, Noise, Scale
from pytest_numgold.noise.running import RunningNoise, Trends
from pytest_numgold.noise.tolerance import with_shifts
from pytest_numgold.values.dtypes import float_format

HALF, SINGLE = float_format("float16"), float_format("float32")
SIZE = 1024
EXACT = 1 + np.arange(SIZE) / SIZE
SIGNS = np.resize([1.0, -1, -1, 1], SIZE)  # which follow no trend
ROUNDING = HALF.eps / math.sqrt(12)
NOISE = 0.01
ONE = np.arange(SIZE) == 500


def reference(own=0.0, exact=EXACT, **facts):
    usual = {"limits": HALF, "shape": (32, 32), "longest_sum": 1, "has_narrow_inputs": True}
    return Reference(exact, exact + own, trends=Trends(exact), **usual | facts)


def assessed(error, given=None, **facts):
    given = given or reference()
    usual = Errors(np.full(SIZE, NOISE), np.ones(SIZE, bool), 32, 1e-9, np.zeros(7), np.zeros(7))
    errors = usual._replace(**facts)
    noise = Noise(method=Method.FLOAT64, scale=Scale.of(HALF, 2), rms=NOISE, errors=errors)
    return assess(given.exact + error, given, noise, given.exact)


def ends_at(error, fault, *arguments, **facts):
    found = [assessed(error * share, *arguments, **facts).fault for share in (0.97, 1.03)]
    return found == [None, fault]


def bound(count, runs):
    return stats.t.isf(1 / (2e4 * count), runs - 1)


@pytest.mark.parametrize(("count", "runs"), [(1, 8), (1, 32), (1000, 32), (10**6, 10**6)])
def test_the_bound_is_a_quantile_of_students_t(count, runs):
    assert accuracy._bound(count, runs) == pytest.approx(bound(count, runs), rel=0.02)


def test_overall_it_may_have_twice_the_noise_or_twice_what_the_plain_run_had():
    assert ends_at(2 * NOISE * SIGNS, Fault.OVERALL)
    assert ends_at(3.2 * NOISE * SIGNS, Fault.OVERALL, variation=0.1)
    assert ends_at(3 * NOISE * SIGNS, Fault.OVERALL, reference(1.5 * NOISE * SIGNS))
    assert assessed(1.5 * NOISE * SIGNS).ratio == pytest.approx(1.5)
    assert assessed(1.5 * NOISE * SIGNS, reference(3 * NOISE * SIGNS)).ratio == pytest.approx(0.5)


def test_no_noise_is_less_than_a_rounding_and_another_order_of_summation():
    assert ends_at(2 * ROUNDING * SIGNS, Fault.OVERALL, deviation=np.zeros(SIZE))
    for terms, factor in ((1, 16), (90**2, 30), (10**9, 256 / 3)):
        single = reference(limits=SINGLE, has_narrow_inputs=False, longest_sum=terms)
        assert ends_at(2e-5 * factor * SIGNS, Fault.OVERALL, single, deviation=np.full(SIZE, 1e-5))
    ones = reference(exact=SIGNS, limits=SINGLE, longest_sum=100**2)
    floor = SINGLE.eps * (100 / 5 + 1 / math.sqrt(12))
    assert ends_at(2 * floor * np.roll(SIGNS, 1), Fault.OVERALL, ones, deviation=np.zeros(SIZE))


def test_one_element_is_held_to_its_row_and_to_its_own_noise():
    wide = {"scatter": np.ones(7)}
    pooled = bound(SIZE, 32 * SIZE) + 1
    assert ends_at(pooled * NOISE * ONE, Fault.ELEMENTS, **wide)
    assert ends_at(4 * pooled * NOISE * ONE, Fault.ELEMENTS, reference(is_gradient=True), **wide)
    assert ends_at(
        20 * NOISE * ONE, Fault.ELEMENTS, reference(10 * NOISE * np.roll(ONE, 1)), **wide
    )
    assert ends_at(11.8 * NOISE * ONE, Fault.ELEMENTS, reference(5.9 * NOISE * ONE), **wide)
    quiet = wide | {"deviation": np.where(ONE, NOISE / 10, NOISE)}
    assert ends_at((bound(SIZE, 32) + 1) * NOISE / 10 * ONE, Fault.ELEMENTS, **quiet)
    assert ends_at(pooled * NOISE * ONE, Fault.ELEMENTS, has_erred=~ONE, **quiet)
    assert ends_at(pooled * NOISE * ONE, Fault.ELEMENTS, variation=0, deviation=quiet["deviation"])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("trend", range(7))
def test_each_trend_may_have_the_references_bias_and_scatter(trend, sign):
    shapes = [np.ones(SIZE), *np.repeat(np.eye(4), SIZE // 4, 1), np.ones(SIZE), EXACT - 1.5]
    unit = shapes[trend] / Trends(EXACT).of(shapes[trend])[trend] * sign
    scatter = np.where(np.arange(7) == trend, 0.3, 99)
    margin = bound(1, 32) * 0.3
    assert ends_at(margin * unit, Fault.TREND, scatter=scatter)
    assert ends_at((margin + 1) * unit, Fault.TREND, scatter=scatter, bias=np.full(7, sign))
    assert ends_at(margin * unit, Fault.TREND, scatter=scatter, bias=np.full(7, -sign))
    assert ends_at(2 * unit, Fault.TREND, reference(2 * unit), scatter=scatter)
    closeness = [assessed(x * margin * unit, scatter=scatter, runs=8).is_close for x in (0.6, 0.7)]
    assert closeness == [False, True]
    assert not assessed(0.9 * margin * unit, scatter=scatter).is_close


def test_elements_of_one_value_share_their_error():
    assert accuracy._repeats(np.repeat(np.arange(9.0), 4)) == pytest.approx(1 + 96 / 36)
    assert accuracy._repeats(np.ones(1)) == accuracy._repeats(EXACT) == 1


def test_a_factor_is_named_only_if_the_error_is_nothing_else():
    found = assessed(0.05 * EXACT)
    assert (found.is_factor, found.factor) == (True, pytest.approx(0.05))
    assert not assessed(0.05 * EXACT + 3 * NOISE * SIGNS).is_factor
    assert not assessed(0 * EXACT).is_factor


def test_noise_as_large_as_the_values_checks_nothing():
    faults = [assessed(0.0, reference(exact=SIGNS * NOISE * x)).fault for x in (0.97, 1.03)]
    assert faults == [Fault.SATURATED, None]


@pytest.mark.parametrize(
    ("error", "own"),
    [
        (2 * ROUNDING * SIGNS, 0),
        (bound(1, 32) * ROUNDING * ONE, 0),
        (0.67 * bound(1, 32) * ROUNDING / 32 + 16 * 1.5 * 2.0**-23 / 5, 0),
        (0, 0.1 * math.sqrt(np.mean(EXACT**2)) * SIGNS),
    ],
)
def test_an_error_within_rounding_needs_no_measured_noise(error, own):
    near, far = (ratio_within_rounding(EXACT + x * error, reference(x * own)) for x in (0.96, 1.04))
    assert far is None
    assert near == pytest.approx(0.96 * math.sqrt(np.mean(np.square(error))) / ROUNDING)


def test_running_sums_give_the_deviation_the_variation_and_the_trends():
    running = RunningNoise(np.array([1.0, -2, 3, np.inf]))
    for errors in ([1.0, -1, 0, np.nan], [-3.0, -3, 6, 4]):
        running.add(np.array(errors))
    noise = running.noise(Scale.of(HALF, 3))
    size = math.sqrt(math.pi / 2)
    assert noise.errors.deviation / size == pytest.approx([2, 2, 3, 2])
    assert noise.errors.has_erred.tolist() == [True, True, False, False]
    assert (noise.rms / size, noise.errors.variation) == pytest.approx((2.25, 1.75 / 2.25))
    assert noise.errors.bias[:6] == pytest.approx([4, -1, 2, 3, 0, 2])
    assert noise.errors.scatter[0] == pytest.approx(math.sqrt(8))


def test_a_trend_by_chance_is_the_deviation_of_its_sum():
    trends, deviation = Trends(EXACT - 1.2), EXACT**3
    draws = np.random.default_rng(0).standard_normal((3000, SIZE)) * deviation
    sums = np.array([trends.of(errors) for errors in draws])
    assert trends.by_chance(deviation) == pytest.approx(sums.std(axis=0), rel=0.05)
    assert trends.by_chance(deviation * 1e-200) * 1e200 == pytest.approx(
        trends.by_chance(deviation)
    )
    assert not trends.by_chance(deviation * 0).any()
    assert trends.at_most(np.ones(SIZE)) == pytest.approx([SIZE, *[256] * 4, SIZE, 887], rel=1e-3)


@pytest.mark.parametrize(
    ("ratios", "excess"),
    [
        ({0.89: 101}, -101),
        ({0.89: 100}, 0),
        ({0.91: 900}, 0),
        ({1.12: 101}, 101),
        ({1.11: 900}, 0),
        ({0.0: 300, 2.0: 150}, -150),
        ({0.0: 400, 2.0: 260}, 0),
        ({2.0: 300, -1.0: 250}, 0),
    ],
)
def test_elements_that_change_their_size_count_only_as_a_clear_majority(ratios, excess):
    actual = np.concatenate([np.full(count, ratio) for ratio, count in ratios.items()])
    shifts = Shifts(HALF, 1.0)
    shifts.add(actual, np.ones(actual.size), np.abs(actual - 1))
    assert shifts.excess(1000, 0.1) == excess


@pytest.mark.parametrize(
    ("limits", "shaky", "share"),
    [(HALF, 0, 0.1), (HALF, 0.2, 0.42), (HALF, 0.5, 0), (SINGLE, 0, 0)],
)
def test_a_calibration_allows_as_many_shifts_as_its_noise_may_make(limits, shaky, share):
    noise = Noise(method=Method.PROBES, scale=Scale.of(limits, 1), shaky=shaky)
    assert with_shifts(noise, Allowance("", 1)).most_shifted == share


def test_an_element_takes_the_noise_of_its_row_its_column_or_its_size():
    deviation = np.array([[0.0, 0, 6], [0, 0, 0], [0, 0, 3]]).ravel()
    sizes = np.array([0.0, 0, 0, 0, 18, 0, 0, 0, 0])
    pooled = accuracy._pooled(deviation, sizes, (3, 1, 3, 1))
    assert pooled.tolist() == [2, 2, 6, 0, 9, 3, 1, 1, 3]
    assert accuracy._pooled(deviation[:1], sizes[:1], ()).tolist() == [0]


def test_a_small_element_takes_the_usual_error_of_summation():
    term = accuracy._order_term(reference(), np.array([0.0, 0, 0, 1, 5, 50]), None)
    assert term * 2.0**23 * 5 / 16 == pytest.approx([5, 5, 5, 5, 5, 50])
    assert not accuracy._order_term(reference(), np.zeros(2), None).any()


@pytest.mark.parametrize(
    ("actual", "fault"),
    [
        ((np.inf, np.nan, 1), None),
        ((-np.inf, np.nan, 1), Fault.NOT_FINITE),
        ((np.inf, 1, 1), Fault.NOT_FINITE),
        ((np.inf, np.nan, np.nan), Fault.NOT_FINITE),
        ((np.inf, np.nan, 2), Fault.ELEMENTS),
    ],
)
def test_nans_and_infinities_are_those_of_the_exact_result(actual, fault):
    exact = np.r_[np.inf, np.nan, 1, EXACT[3:]]
    given = reference()._replace(exact=exact, plain=np.r_[exact[:2], np.inf, exact[3:]])
    error = np.r_[0, 0, 0, NOISE * SIGNS[3:]]
    errors = Errors(np.full(SIZE, NOISE), np.ones(SIZE, bool), 32, 1e-9, np.zeros(7), np.ones(7))
    noise = Noise(method=Method.FLOAT64, scale=Scale.of(HALF, 2), rms=NOISE, errors=errors)
    assert assess(np.r_[actual, exact[3:]] + error, given, noise, exact).fault is fault
