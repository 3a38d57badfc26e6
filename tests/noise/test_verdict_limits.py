"""Where each verdict ends, shown with made-up runs on both sides of every limit."""

import math

import ml_dtypes
import numpy as np
import pytest

from pytest_numgold.moved import Ground, Unreached, Verdict
from pytest_numgold.noise import gaps
from pytest_numgold.noise.probes import Probe
from pytest_numgold.noise.verdict import (
    Side,
    by_float64,
    by_form,
    by_last_bits,
    by_names,
    by_probes,
)
from pytest_numgold.runtime.float64 import Widening

EPS, EPS32 = 2.0**-52, 2.0**-23
UNIT = 2.0**-36
BELOW, ABOVE = 1 - 5e-4, 1 + 5e-4


def side(value, centred=0.0, lean=0.0, count=400, unreached=(), dtype=float):
    """Return a version whose pair of probes has this mean, and moves this far."""
    plain = np.resize(value, count)
    means = np.resize([centred, -centred], count)
    half_spans = np.resize([1, 1, -1, -1], count) * (lean - centred)
    down, up = ({"": (plain + means + sign * half_spans).astype(dtype)} for sign in (-1, 1))
    probed = {Probe.DOWN: [down], Probe.UP: [up]}
    return Side({"": plain.astype(dtype)}, probed, frozenset(unreached))


def outcome(found):
    return found.ground.name if found.verdict is Verdict.UNDECIDED else found.verdict.value


def around(limit, judge):
    return outcome(judge(limit * BELOW)), outcome(judge(limit * ABOVE))


@pytest.mark.parametrize(
    ("centred", "lean", "count", "explained", "clear"),
    [
        (1, 2, 400, 4, 32),
        (1, 1, 400, 3, 24),
        (0, 1, 400, 3, 24),
        (2**-6, 2**8, 400, 4 * 2**-4, 2),
        (1, 2, 16, 6, 48),
        (1, 5, 1, 12, 96),
        (1, 40, 1, 12, 120),
    ],
    ids=["margin", "lean", "cancelled", "many roundings", "few", "one", "one that leans far"],
)
@pytest.mark.parametrize("size", [1.0, 2.0**70])
def test_the_moves_that_noise_explains(centred, lean, count, explained, clear, size):
    def judge(move):
        noise = centred * UNIT * size, lean * UNIT * size, count
        return by_probes(side(size, *noise), side(size * (1 + move * UNIT), *noise))

    assert around(explained, judge) == ("rounding", "TOO_NEAR")
    assert around(clear, judge) == ("TOO_NEAR", "changed")
    assert judge(3).move == pytest.approx(3 * UNIT, rel=1e-6, abs=0)


@pytest.mark.parametrize("is_new", [False, True])
def test_the_noisier_version_explains_the_move(is_new):
    def judge(move):
        sides = [side(1.0, UNIT, 9 * UNIT), side(1 + move * UNIT, 2 * UNIT, 9 * UNIT)]
        return by_probes(*(sides if is_new else sides[::-1]))

    assert around(8, judge) == ("rounding", "TOO_NEAR")
    found = judge(1)
    assert (found.before / UNIT, found.after / UNIT) == pytest.approx((1, 2) if is_new else (2, 1))


@pytest.mark.parametrize(
    ("steps", "expected"), [(4, "rounding"), (5, "TOO_NEAR"), (32, "TOO_NEAR"), (33, "changed")]
)
def test_without_noise_only_the_last_bits_may_move(steps, expected):
    old, new = side(1.0), side(1 + steps * EPS)
    assert outcome(by_probes(old, new)) == expected
    found = by_last_bits(old.arrays, new.arrays)
    assert (found and found.ground) == (Ground.LAST_BITS if expected == "rounding" else None)


def test_the_last_bits_are_those_of_each_range_of_sizes():
    old = {"": np.array([1e20, 3.0]), "same": np.arange(3)}
    found = by_last_bits(old, old | {"": np.array([1e20, 3 + 2 * EPS])})
    assert found.move == pytest.approx(2 * EPS / 1e20, rel=1e-6, abs=0)
    assert by_last_bits(old, old | {"": np.array([1e20, 3.1])}) is None
    assert by_last_bits(old, old | {"same": np.array([0, 1, 2**53])}) is None
    assert by_last_bits(old, old | {"": np.ones(3)}) is None


@pytest.mark.parametrize(("count", "before"), [(16, 1), (15, 2)])
def test_an_error_that_grows_tenfold_is_less_accurate(count, before):
    old = side(1.0, UNIT, 2 * UNIT, count)

    def by_noise(after):
        return by_probes(old, side(1 + 30 * UNIT, after * UNIT, 2 * after * UNIT, count))

    def by_move(move):
        return by_probes(old, side(1 + move * UNIT, 30 * UNIT, 60 * UNIT, count))

    assert around(10 * before, by_noise) == around(10 * before, by_move)
    assert around(10 * before, by_move) == ("rounding", "less accurate")


def test_an_exact_result_may_gain_the_error_of_ten_roundings():
    def judge(steps):
        return outcome(by_probes(side(1.0), side(1 + steps * EPS, 64 * EPS, 128 * EPS)))

    assert (judge(10), judge(11)) == ("rounding", "less accurate")


def test_noise_explains_no_move_that_takes_half_of_the_digits():
    def judge(move):
        return by_probes(side(1.0, 1e-6, 3e-6), side(1 + move, 1e-6, 3e-6))

    assert around(10 * math.sqrt(EPS), judge) == ("rounding", "SATURATED")


def test_a_result_that_is_all_noise_may_move_by_its_size():
    def judge(share):
        return by_probes(*(side(x * 1e-12, share * 1e-12, share * 3e-12) for x in (0.8, 1)))

    assert around(0.1, judge) == ("SATURATED", "rounding")


def test_where_no_probe_reaches_only_a_large_move_is_a_change():
    def judge(move):
        return by_probes(side(1.0), side(1 + move, unreached=[Unreached.XLA]))

    assert around(10 * math.sqrt(EPS), judge) == ("UNREACHED", "changed")


@pytest.mark.parametrize(("unreached", "expected"), [([Unreached.GPU], "UNREACHED"), ([], None)])
def test_a_small_element_may_be_the_residue_of_code_out_of_reach(unreached, expected):
    def judge(move):
        return by_probes(side([4.0, 0], unreached=unreached), side([4.0, move]))

    assert around(4e-11, judge) == (expected or "changed", "changed")


def test_a_jump_explains_only_a_move_like_it():
    old = side(1.0)
    old.probed[Probe.DOWN][0][""][:] = 0.5

    def judge(move):
        return by_probes(old, side(1 - move))

    assert around(0.5 / 100, judge) == ("changed", "FLIPPED")
    assert around(1.0, lambda move: by_probes(old, side(1 - move))) == ("FLIPPED", "TOO_NEAR")


@pytest.mark.parametrize(("move", "expected"), [(6, "FLIPPED"), (7, "changed"), (-7, "changed")])
@pytest.mark.parametrize("is_new", [False, True])
def test_integers_may_move_thrice_as_far_as_a_probe_moves_them(move, expected, is_new):
    sides = [side(100, 0, 2, dtype=int), side(100 + move, dtype=int)]
    found = by_probes(*(sides[::-1] if is_new else sides))
    assert outcome(found) == expected
    assert found.move == pytest.approx(abs(move) / max(100, 100 + move))


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("is_new", [False, True])
def test_one_version_without_probes_decides_nothing(dtype, is_new):
    sides = [Side({"": np.full(400, 8, dtype)}), side(10, dtype=dtype)]
    found = by_probes(*(sides[::-1] if is_new else sides))
    assert (outcome(found), found.move) == ("NO_PROBE", pytest.approx(0.2))


def test_a_nan_under_a_probe_counts_as_a_flipped_branch():
    old = side(4.0)
    old.probed[Probe.UP][0][""][:] = np.nan
    assert around(4 / 100, lambda move: by_probes(old, side(4 - move))) == ("changed", "FLIPPED")


def widened(value, exact, count=16, dtype=np.float32):
    wide = {"": np.resize(np.asarray(exact, float), count)}
    return Side({"": np.resize(value, count).astype(dtype)}, {Probe.FLOAT64: [wide]})


@pytest.mark.parametrize(
    ("dtype", "count", "growth", "expected"),
    [
        (np.float32, 16, 10, ("rounding", "less accurate")),
        (np.float32, 15, 10, ("rounding", "FEW_ELEMENTS")),
        (np.float32, 15, 100, ("FEW_ELEMENTS", "less accurate")),
        (ml_dtypes.bfloat16, 16, 3, ("rounding", "less accurate")),
        (ml_dtypes.bfloat16, 15, 30, ("FEW_ELEMENTS", "less accurate")),
    ],
)
def test_how_far_an_error_against_float64_may_grow(dtype, count, growth, expected):
    move = 0.5 if dtype is ml_dtypes.bfloat16 else 1024 * EPS32

    def judge(growth):
        exact = 4 * (1 - move / (growth - 1))
        return by_float64(*(widened(4 * x, exact, count, dtype) for x in (1, 1 + move)))

    assert around(growth, judge) == expected
    found = judge(growth)
    assert (found.after / found.before, found.apart) == (pytest.approx(growth), 0)
    assert found.move == pytest.approx(move / (1 + move))


@pytest.mark.parametrize(
    ("count", "steps", "expected"),
    [
        (16, 2, "rounding"),
        (16, 3, "less accurate"),
        (15, 4, "rounding"),
        (15, 6, "FEW_ELEMENTS"),
        (15, 49, "FEW_ELEMENTS"),
        (15, 51, "less accurate"),
    ],
)
def test_a_lucky_old_version_counts_as_rounded_once(count, steps, expected):
    exact = 1 + 2**-45
    found = by_float64(widened(1, exact, count), widened(1 + steps * EPS32, exact, count))
    assert outcome(found) == expected


@pytest.mark.parametrize(
    ("error", "moved", "limit"),
    [
        (2**-16, 1, 1000 * 2**-29 * 2**-16),
        (2**-27, 1, 1000 * 2**-29 * EPS32),
        (2**-8, 1 / 1024, 1e-3 * EPS32 / 32),
    ],
    ids=["by the error", "at least by eps", "by the move"],
)
def test_how_far_the_versions_may_lie_apart_in_float64(error, moved, limit):
    new = np.where(np.arange(1024) < 1024 * moved, 1 + EPS32, 1) * 4
    exact = 4 * (1 + error + EPS32 / 8)

    def judge(apart):
        return by_float64(widened(4, exact, 1024), widened(new, exact + 4 * apart, 1024))

    assert (outcome(judge(limit * 0.99)), outcome(judge(limit * 1.01))) == ("rounding", "changed")
    assert judge(limit * 2).apart == pytest.approx(limit * 2, rel=0.01, abs=0)


def test_errors_as_large_as_the_result_say_nothing():
    def judge(error):
        return by_float64(widened(1, 1 - error), widened(0.5, 0.5 - error))

    assert around(0.1, judge) == ("changed", "SATURATED")


@pytest.mark.parametrize(
    ("steps", "verdict"), [(3, "rounding"), (5, "undecided"), (31, "undecided"), (33, "changed")]
)
def test_what_a_kernel_leaves_in_float64_is_held_against_the_noise_around_it(steps, verdict):
    sides = [widened(x, x + EPS32 / 4) for x in (1, 1 + steps * EPS32)]
    assert by_float64(*sides).verdict is Verdict.CHANGED
    assert by_float64(*sides, Widening(is_partial=True)).verdict.value == verdict


def test_a_loss_of_accuracy_beside_a_kernel_is_no_rounding():
    sides = widened(1, 1 + EPS32 / 4), widened(1 + 1000 * EPS32, 1 + 2 * EPS32)
    assert by_float64(*sides, Widening(is_partial=True)).verdict is Verdict.LESS_ACCURATE


def test_after_a_draw_in_float64_a_large_error_is_no_evidence():
    def judge(error, **facts):
        return by_float64(*(widened(x, 1 - error) for x in (1, 1 + EPS32)), Widening(**facts))

    limit = math.sqrt(EPS32)
    assert judge(limit * BELOW, has_wide_draws=True) and judge(limit * ABOVE)
    assert judge(limit * ABOVE, has_wide_draws=True) is None


@pytest.mark.parametrize(
    ("old", "new", "ground"),
    [
        (Side({"": np.ones(16, "f4")}), widened(2, 2.1), None),
        (widened(1, 1), widened(2, 2.1), None),
        (widened(1, 1, dtype=float), widened(2, 2, dtype=float), None),
        (widened(1, 1, dtype=float), widened(2, 2.1, dtype=float), Ground.FLOAT64),
        (widened(1, 1.1), widened(2, 2.1, 17), Ground.SHAPE),
        (widened(1, 1.1), widened(2, 2.1)._replace(arrays={"": np.ones(17, "f4")}), None),
        (widened(1, 1.1), widened(2, 2.1, 17)._replace(arrays={"": np.zeros(16, "f4")}), None),
        (
            widened(1, 1.1),
            Side({"": np.zeros(16, "f4")}, {Probe.FLOAT64: [{"": np.ones(16, "f4")}]}),
            None,
        ),
    ],
    ids=["no run", "cast", "unmoved", "moved", "shape", "shape by rounding", "its shape", "narrow"],
)
def test_a_run_in_float64_counts_only_if_it_widened_the_value(old, new, ground):
    found = by_float64(old, new)
    assert (found and found.ground) == ground


TIMES = np.array(["2020-01-01", "NaT"], "M8[s]")


@pytest.mark.parametrize(
    ("old", "new", "ground"),
    [
        (np.ones(2, "f4"), np.ones(2), Ground.DTYPE),
        (np.ones(2), np.ones(2, "f4"), Ground.DTYPE),
        (np.ones(2, int), np.ones(2, "f4"), Ground.SAME_NUMBERS),
        (np.array([1, np.inf]), np.array([1, -np.inf]), Ground.NOT_FINITE),
        (np.array([np.nan, 0.0]), np.array([np.nan, -0.0]), Ground.SAME_NUMBERS),
        (TIMES, TIMES.copy(), Ground.SAME_NUMBERS),
        (TIMES, TIMES + 1, None),
        (np.array(["a"], object), np.array(["b"], object), None),
        (np.ones(2), np.ones(3), None),
        (np.ones(2), np.zeros(2), None),
    ],
)
def test_what_needs_no_probe(old, new, ground):
    first = {"a": np.array(["text"], object)}
    found = by_form(first | {"x": old}, first | {"x": new})
    assert (found and found.ground) == ground


@pytest.mark.parametrize(
    ("old", "new", "is_renamed"),
    [
        ({".a": 1, ".b": 2}, {".c": 1, ".d": 2}, True),
        ({".a": 1}, {".a": 1, ".b": 2}, True),
        ({".a": 1, ".b": 2}, {".a": 2, ".b": 1}, False),
        ({".a": 1}, {".b": 2}, False),
        ({"[0]": 1}, {"[0]": 1, "[1]": 2}, False),
        ({"[0]": 1, "[1]": 2}, {"": [2, 1]}, True),
        ({}, {".a": 1}, False),
    ],
)
def test_the_same_numbers_under_other_names(old, new, is_renamed):
    sides = ({path: np.array(x, float) for path, x in own.items()} for own in (old, new))
    assert (by_names(*sides) is not None) == is_renamed


@pytest.mark.parametrize(("number", "is_numeric"), [(2**53, True), (2**53 + 1, False)])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_integer_that_no_float_holds_is_no_number(number, is_numeric, sign):
    assert gaps.has_form_of(np.array([sign * number]), np.array([0])) == is_numeric


@pytest.mark.parametrize(("large", "ranges"), [(1023.0, 1), (1024.0, 2), (2.0**20 - 1, 2)])
def test_elements_within_ten_binades_are_judged_together(large, ranges):
    old = np.array([1.0, large, 0.0, 2.0**40])
    masks = gaps.size_ranges(old, old * [1.0001, 1.0000001, 1, 1])
    assert masks[0].all() and len(masks) == 1 + ranges
    assert sum(masks[1:]).tolist() == [1, 1, 0, 0]
    assert len(gaps.size_ranges(np.ones(2), np.ones(2) * 1.1)) == 1


@pytest.mark.parametrize(("steps", "is_near"), [(64, True), (65, False)])
def test_which_arrays_look_like_rounding(steps, is_near):
    old = {"a": np.zeros(0), "b": np.array([1.0, 0.0])}
    assert gaps.are_near(old, old | {"b": np.array([1, steps * EPS])}) == is_near
    assert not gaps.are_near(old, {"a": old["a"]})


def test_sizes_and_scales():
    assert gaps.size_of(np.zeros(2), np.array([np.nan])) == 1
    assert gaps.size_of(np.array([3, -4j, np.inf]), np.ones(1)) == pytest.approx(12.5**0.5)
    assert (gaps.eps_of(np.ones(1, int)), gaps.largest_gap(np.ones(0), np.ones(0))) == (0, 0)
    losses = (np.arange(1, 9, dtype="f4") / 70).astype(float)
    assert gaps.scale_of(losses, -losses / 2)[:2] == (gaps.scale_of(*[losses.astype("f4")] * 2)[:2])
    assert gaps.scale_of(losses, losses, as_computed=False).limits.eps == EPS
    assert gaps.scale_of(losses, losses.astype("f2")).limits.eps == 2**-10
    assert gaps.flat_numbers(np.ones(1, np.longdouble), np.ones(1))[1].dtype == np.longdouble
